"""Valuing a state cycle as what a greedy policy makes of it: an endless repetition."""

from collections.abc import Sequence
from typing import final
from zlib import crc32

import numpy as np
import torch

from everlearn.core.env_step import EnvStep, Observations, hash_observation
from everlearn.core.state import StateDict
from everlearn.replay.batch import Transitions

_MIN_REPEAT_COUNT = 20
# States that look alike give a few different outcomes in a deterministic env too.
_MAX_MISMATCH_RATE = 0.03
_MAX_TRACKED_STEPS = 10_000
_TERMINAL = -1


@final
class CyclePenalty:
    """Moves the target of a transition that ends at its own observation towards G / (1 - discount).

    An idle action loses only 1 - gamma of the value, which is less than a network's error, and a
    greedy policy that takes it once takes it forever. In a deterministic env the value of that
    repetition is a lower bound, which is tight if the cycle is optimal. So the optimal policy is
    unchanged, and its action gaps grow.

    Elsewhere a cycle can be bad luck, or hide progress. The penalty therefore applies to a seed
    only while an action that is repeated on one observation within an episode has the same outcome.
    """

    def __init__(
        self, strength: float, input_names: Sequence[str], seed_count: int, envs_per_seed: int
    ) -> None:
        self._strength = strength
        self._input_names = input_names
        self._envs_per_seed = envs_per_seed
        self._outcomes: list[dict[int, int]] = [{} for _ in range(seed_count * envs_per_seed)]
        self._repeat_counts = np.zeros(seed_count, np.int64)
        self._mismatch_counts = np.zeros(seed_count, np.int64)
        self._is_refuted = np.zeros(seed_count, bool)

    @property
    def is_deterministic(self) -> np.ndarray:
        """Whether each seed's env has behaved deterministically, in enough repeated steps."""
        has_few_mismatches = self._mismatch_counts <= _MAX_MISMATCH_RATE * self._repeat_counts
        has_evidence: np.ndarray = self._repeat_counts >= _MIN_REPEAT_COUNT
        return np.asarray(has_evidence & has_few_mismatches & ~self._is_refuted)

    def record_step(self, observations: Observations, actions: np.ndarray, step: EnvStep) -> None:
        """Compare each env's step from `observations` with the earlier ones of its episode."""
        if self._is_refuted.all():
            return
        names = self._input_names
        ended = {episode.env: episode for episode in step.finished_episodes}
        for env, outcomes in enumerate(self._outcomes):
            if env in ended and not ended[env].terminated:
                continue
            start = hash_observation(observations, names, env)
            end = _TERMINAL if env in ended else hash_observation(step.observations, names, env)
            key, seed = crc32(actions[env].tobytes(), start), env // self._envs_per_seed
            if (earlier := outcomes.get(key)) is not None:
                self._repeat_counts[seed] += 1
                self._mismatch_counts[seed] += earlier != end
                # An action that is idle only sometimes may be the right one, as in waiting.
                self._is_refuted[seed] |= (earlier == start) != (end == start)
            elif len(outcomes) < _MAX_TRACKED_STEPS:
                outcomes[key] = end
        self.end_episodes(list(ended))

    def end_episodes(self, env_indices: Sequence[int]) -> None:
        """Forget the steps of these envs."""
        for env in env_indices:
            self._outcomes[env].clear()

    def transform_transitions(self, transitions: Transitions, seeds: Sequence[int]) -> Transitions:
        """Return `transitions`, which have scaled returns, with the penalty on their cycles."""
        returns, discounts = transitions.returns, transitions.discounts
        if not (is_cycle := self.is_deterministic[seeds, None]).any():
            return transitions
        # A cycle with large rewards has a clear action gap, and its repetition a huge value.
        is_cycle = is_cycle & (np.abs(returns) < 1 - discounts)
        for name in self._input_names:
            is_equal = transitions.observations[name] == transitions.next_observations[name]
            is_equal = torch.as_tensor(is_equal).reshape(*returns.shape, -1).all(-1)
            is_cycle &= is_equal.numpy(force=True)  # Images may be on a GPU.
        repeated_discounts = np.where(is_cycle, self._strength * discounts, 0)
        return transitions._replace(
            returns=returns * (1 + repeated_discounts / np.where(is_cycle, 1 - discounts, 1)),
            discounts=discounts - repeated_discounts,
        )

    def get_state(self) -> StateDict:
        return {
            "outcomes": [np.array(list(own.items()), np.int64) for own in self._outcomes],
            "repeat_counts": self._repeat_counts,
            "mismatch_counts": self._mismatch_counts,
            "is_refuted": self._is_refuted,
        }

    def load_state(self, state: StateDict) -> None:
        self._outcomes = [dict(pairs.tolist()) for pairs in state["outcomes"]]
        self._repeat_counts, self._mismatch_counts = (
            state["repeat_counts"],
            state["mismatch_counts"],
        )
        self._is_refuted = state["is_refuted"]
