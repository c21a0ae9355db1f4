"""Preparing recorded episodes for replay: normalisation, memory states and imitation labels."""

from collections.abc import Sequence
from math import inf

import numpy as np
import torch

from everlearn.core.env_step import Observations, RecordedEpisode
from everlearn.core.formats import LABEL
from everlearn.policies.actor import Actor
from everlearn.policies.memory import MEMORY_KEY
from everlearn.training.calibration import MIN_FINAL_CALIBRATION_STEPS, SAMPLE_COUNT
from everlearn.training.imitation import DATASET, create_labels

# The best episode's labels have a weight of 1, and the worst's of exp(-this).
_RETURN_WEIGHT_EXPONENT = 3.0
_EPISODES_PER_BATCH = 256


def sample_observations(episodes: Sequence[RecordedEpisode], row_count: int) -> Observations:
    """Return at most `row_count` observations, spread over the episodes."""
    lengths = [len(episode.rewards) for episode in episodes]
    ends = np.cumsum(lengths)
    # A regular stride could coincide with the episode length.
    indices = np.random.default_rng(0).permutation(ends[-1])[:row_count]
    owners = np.searchsorted(ends, indices, side="right")
    rows = list(zip(owners, indices - (ends - lengths)[owners], strict=True))
    return {
        name: np.array([episodes[owner].observations[name][offset] for owner, offset in rows])
        for name in episodes[0].observations
    }


def calibrate_preprocessor(
    actor: Actor, rollouts: Sequence[RecordedEpisode], dataset: Sequence[RecordedEpisode]
) -> None:
    """Fit an unfitted preprocessor. It stays open to another fit only after a few rollout steps."""
    preprocessor, episodes = actor.preprocessors[0], [*rollouts, *dataset]
    if not (episodes and preprocessor.awaiting_data):
        return
    preprocessor.fit_statistics(sample_observations(episodes, SAMPLE_COUNT))
    actor.refresh_preprocessors()
    if preprocessor.memory:
        subset = add_memory_states(actor, episodes[:: 1 + len(episodes) // _EPISODES_PER_BATCH])
        preprocessor.memory.fit_statistics(sample_observations(subset, SAMPLE_COUNT)[MEMORY_KEY])
        actor.refresh_preprocessors()
    step_count = sum(len(episode.rewards) for episode in episodes)
    preprocessor.awaiting_data.fill_(not dataset and step_count < MIN_FINAL_CALIBRATION_STEPS)


def add_memory_states(actor: Actor, episodes: Sequence[RecordedEpisode]) -> list[RecordedEpisode]:
    """Return `episodes` with the state of the actor's memory in their observations."""
    if actor.preprocessors[0].memory is None:
        return list(episodes)
    return [
        episode
        for start in range(0, len(episodes), _EPISODES_PER_BATCH)
        for episode in _run_memory(actor, episodes[start : start + _EPISODES_PER_BATCH])
    ]


def estimate_returns(episodes: Sequence[RecordedEpisode], step_limit: int | None) -> np.ndarray:
    """Return each episode's return as if it had run to its end, or to the task's `step_limit`.

    A log is often cut into fragments. Their missing steps get the dataset's mean reward.
    """
    lengths = np.array([len(episode.rewards) for episode in episodes])
    is_terminated = np.array([episode.terminated for episode in episodes])
    returns = np.array([episode.rewards[:step_limit].sum() for episode in episodes])
    mean_length = lengths.sum() / is_terminated.sum() if is_terminated.any() else inf
    expected_length = min(mean_length, step_limit or inf)
    if expected_length == inf:
        expected_length = lengths.max()
    mean_reward = sum(episode.rewards.sum() for episode in episodes) / lengths.sum()
    missing_steps = (expected_length - lengths).clip(min=0) * ~is_terminated
    return np.asarray(returns + mean_reward * missing_steps)


def compute_label_weights(
    episodes: Sequence[RecordedEpisode], step_limit: int | None
) -> tuple[np.ndarray, float]:
    """Return weights that favour a dataset's better episodes, and the weighted mean return."""
    returns = estimate_returns(episodes, step_limit)
    deficits = (returns.max() - returns) / (np.ptp(returns) or 1)
    weights = np.exp(-_RETURN_WEIGHT_EXPONENT * deficits)
    lengths = [len(episode.rewards) for episode in episodes]
    mean_return = float(np.average(returns, weights=weights))
    return weights / np.average(weights, weights=lengths), mean_return


def add_action_labels(
    actor: Actor, episodes: Sequence[RecordedEpisode], weights: Sequence[float] | np.ndarray
) -> list[RecordedEpisode]:
    """Return `episodes` with their own actions as labels, at each episode's weight."""
    labelled = []
    for episode, weight in zip(episodes, weights, strict=True):
        targets = actor.decoder.encode_actions(torch.from_numpy(episode.actions)).numpy()
        labels = np.pad(create_labels(targets, weight, DATASET), ((0, 1), (0, 0)))
        labelled.append(episode._replace(observations=episode.observations | {LABEL: labels}))
    return labelled


def _run_memory(actor: Actor, episodes: Sequence[RecordedEpisode]) -> list[RecordedEpisode]:
    """Advance the memory through all episodes as one batch. A finished one repeats its end."""

    def gather_rows(arrays: Sequence[np.ndarray], offset: int) -> np.ndarray:
        return np.array([array[min(offset, len(array) - 1)] for array in arrays])

    def gather_observations(offset: int) -> Observations:
        return {
            entry.name: gather_rows([e.observations[entry.name] for e in episodes], offset)
            for entry in actor.format.inputs
        }

    states = [
        {
            entry.name: np.empty((len(episode.rewards) + 1, *entry.shape), entry.dtype)
            for entry in actor.preprocessors[0].stored_memory_inputs
        }
        for episode in episodes
    ]
    current = actor.initialize_memory(gather_observations(0))
    for offset in range(max(len(episode.rewards) for episode in episodes) + 1):
        for row, own in enumerate(states):
            for name, array in own.items():
                array[offset : offset + 1] = current[name][row]
        current = actor.advance_memory(
            current,
            gather_rows([episode.actions for episode in episodes], offset),
            gather_rows([episode.rewards for episode in episodes], offset),
            np.ones(len(episodes), bool),
            gather_observations(offset + 1),
        )
    return [
        episode._replace(observations=episode.observations | own)
        for episode, own in zip(episodes, states, strict=True)
    ]
