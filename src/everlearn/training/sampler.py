"""Sampling batches from the replay buffer, and updating priorities."""

from collections.abc import Sequence
from typing import final

import numpy as np
import torch

from everlearn.backend.capture import move_to_device
from everlearn.backend.trees import list_arrays, map_arrays
from everlearn.core.env_step import Observations
from everlearn.core.formats import LABEL, MASK
from everlearn.policies.actor import Actor
from everlearn.replay.batch import Batch, Transitions, index_batch
from everlearn.replay.buffer import ReplayBuffer
from everlearn.training.collector import Collector


@final
class BatchSampler:
    """Samples one task's transitions, with returns divided by each seed's reward scale.

    Attributes:
        dataset: A single seed's offline data. It stands in for replay while that is empty.
        dataset_share: The fraction of the rows of a sample that come from `dataset`.
    """

    def __init__(
        self, actor: Actor, collector: Collector, generators: Sequence[np.random.Generator]
    ) -> None:
        self.generators = generators
        self.dataset: ReplayBuffer | None = None
        self.dataset_share = 0.0
        self._replay_rows: np.ndarray | slice = slice(None)
        self._is_prioritized = False
        self._actor = actor
        self._collector = collector
        self._sampled_indices = np.zeros(0)
        self._td_errors: list[torch.Tensor] = []

    def sample_transitions(
        self, row_count: int, importance_exponent: float, dataset_only: bool = False
    ) -> Transitions:
        """Sample `row_count` transitions for each active seed, by priority if that is enabled."""
        self.update_priorities()
        seeds = self._actor.active_seeds
        generators = {seed: self.generators[seed] for seed in seeds}
        replay, self._replay_rows = self._get_replay(dataset_only), slice(None)
        self._is_prioritized = replay.priorities is not None
        transitions = replay.sample_transitions(generators, row_count)
        if replay is not self.dataset and (relabeler := self._collector.relabeler):
            transitions = relabeler.relabel_transitions(transitions, generators)
        if replay is not self.dataset and self.dataset_share:
            self._mix_in_dataset(transitions)
        self._sampled_indices, weights = transitions.indices, transitions.weights
        if weights is not None:
            weights = (weights**importance_exponent).astype(np.float32)
        returns = self._scale_returns(seeds, transitions.returns)
        transitions = transitions._replace(returns=returns, weights=weights, indices=None)
        penalty = self._collector.cycle_penalty
        return penalty.transform_transitions(transitions, seeds) if penalty else transitions

    def sample_placeholders(self, row_count: int) -> Transitions:
        """Return arrays like those of `sample_transitions`, even while replay is empty."""
        sampler = BatchSampler(self._actor, self._collector, self.generators)
        return sampler.sample_transitions(row_count, importance_exponent=1.0)

    def record_td_errors(self, td_errors: torch.Tensor) -> None:
        """Queue the TD errors of the sample's next batch, without synchronising a GPU."""
        if self._is_prioritized:
            self._td_errors.append(td_errors.clone())

    def update_priorities(self) -> None:
        """Set the priorities of the latest sample from its TD errors."""
        if self._td_errors and (priorities := self._collector.replay.priorities):
            td_errors, self._td_errors = torch.cat(self._td_errors, 1).cpu().numpy(), []
            indices, rows = self._sampled_indices, self._replay_rows
            priorities.update_priorities(
                self._actor.active_seeds, indices[:, rows], td_errors[:, rows]
            )

    def sample_batch(
        self, seed: int, generator: np.random.Generator, actor: Actor, row_count: int
    ) -> Batch:
        """Sample one seed's transitions uniformly, preprocessed by `actor`, without a seed axis."""
        replay = self._get_replay()
        transitions = replay.sample_transitions({seed: generator}, row_count, uniformly=True)
        returns = self._scale_returns([seed], transitions.returns)
        transitions = move_to_device(
            actor.device, transitions._replace(returns=returns, indices=None)
        )
        return index_batch(preprocess_transitions(transitions, actor), 0)

    def sample_single_steps(
        self, seed: int, generator: np.random.Generator, row_count: int
    ) -> Transitions:
        """Sample up to `row_count` of one seed's raw steps uniformly. None of them terminates."""
        transitions = self._sample_on_host(seed, generator, row_count, single_step=True)
        steps = Transitions(
            transitions.observations, transitions.actions, transitions.next_observations
        )
        selected: Transitions = map_arrays(lambda array: array[transitions.discounts > 0], steps)
        return selected

    def sample_observations(self, seed: int, row_count: int) -> Observations:
        """Sample one seed's raw observations uniformly, with the goals that updates see."""
        transitions = self._sample_on_host(
            seed, self.generators[seed], row_count, single_step=False
        )
        if (relabeler := self._collector.relabeler) and len(self._collector.replay):
            transitions = relabeler.relabel_transitions(transitions, {seed: self.generators[seed]})
        return {name: array[0] for name, array in transitions.observations.items()}

    def _get_replay(self, dataset_only: bool = False) -> ReplayBuffer:
        replay = self._collector.replay
        if self.dataset is not None and (dataset_only or not len(replay)):
            return self.dataset
        return replay

    def _mix_in_dataset(self, transitions: Transitions) -> None:
        """Overwrite evenly spaced rows in place, so that each batch gets its share."""
        assert self.dataset is not None
        counts = (np.arange(transitions.indices.shape[1] + 1) * self.dataset_share).astype(int)
        if not counts[-1]:
            return
        rows = np.diff(counts) > 0
        offline = self.dataset.sample_transitions({0: self.generators[0]}, int(counts[-1]))
        for target, source in zip(
            list_arrays(transitions[:5]), list_arrays(offline[:5]), strict=True
        ):
            is_tensor = isinstance(target, torch.Tensor)  # Images may be on a GPU.
            source = torch.as_tensor(source, device=target.device if is_tensor else "cpu")
            target[:, rows] = source if is_tensor else source.numpy()
        if transitions.weights is not None:
            transitions.weights[:, rows] = 1
        self._replay_rows = ~rows

    def _sample_on_host(
        self, seed: int, generator: np.random.Generator, row_count: int, single_step: bool
    ) -> Transitions:
        transitions = self._get_replay().sample_transitions(
            {seed: generator}, row_count, uniformly=True, single_step=single_step
        )
        on_host: Transitions = map_arrays(
            lambda x: torch.as_tensor(x).numpy(force=True), transitions
        )
        return on_host

    def _scale_returns(self, seeds: list[int], returns: np.ndarray) -> np.ndarray:
        scaled: np.ndarray = returns / self._collector.reward_scaler.divisors[seeds, None]
        return scaled.astype(np.float32)


def preprocess_transitions(
    transitions: Transitions, actor: Actor, image_dtype: torch.dtype = torch.float32
) -> Batch:
    """Apply the actor's preprocessors to transitions that are on its device."""
    return Batch(
        inputs=actor.preprocess_observations(transitions.observations, image_dtype),
        actions=transitions.actions,
        returns=transitions.returns,
        discounts=transitions.discounts,
        next_inputs=actor.preprocess_observations(transitions.next_observations, image_dtype),
        weights=transitions.weights,
        masks=transitions.observations.get(MASK),
        next_masks=transitions.next_observations.get(MASK),
        labels=transitions.observations.get(LABEL),
    )
