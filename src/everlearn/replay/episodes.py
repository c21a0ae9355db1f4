"""Presenting recorded episodes to a replay buffer as the steps of parallel envs."""

from collections.abc import Iterator, Sequence
from typing import final

import numpy as np

from everlearn.core.env_step import EnvStep, Episode, Observations, RecordedEpisode


@final
class EpisodeStream:
    """Cuts consecutive episodes into one part of equal length for each env.

    The last part is completed with steps from the start, so that no step is lost.

    Attributes:
        first_observations: The observation at which each env starts.
    """

    def __init__(self, episodes: Sequence[RecordedEpisode], env_count: int) -> None:
        self._episodes = episodes
        lengths = [len(episode.rewards) for episode in episodes]
        self._episode_indices = np.arange(len(episodes)).repeat(lengths)
        self._offsets = np.concatenate([np.arange(length) for length in lengths])
        self._row_count = -(-sum(lengths) // env_count)
        self._starts = np.arange(env_count) * self._row_count
        self.first_observations = self._gather_observations(self._locate_steps(0))

    def __iter__(self) -> Iterator[tuple[np.ndarray, EnvStep]]:
        """Yield the actions of all envs, and their outcome."""
        for row in range(self._row_count):
            steps, finished = self._locate_steps(row), []
            for env, (episode, offset) in enumerate(steps):
                if offset + 1 == len(episode.rewards):
                    last = {name: array[-1] for name, array in episode.observations.items()}
                    final_observation = None if episode.terminated else last
                    finished.append(
                        Episode(env, 0, 0.0, offset + 1, episode.terminated, final_observation)
                    )
            observations = self._gather_observations(self._locate_steps(row + 1))
            rewards = np.array([episode.rewards[offset] for episode, offset in steps], float)
            actions = np.array([episode.actions[offset] for episode, offset in steps])
            yield actions, EnvStep(observations, rewards, finished)

    def _locate_steps(self, row: int) -> list[tuple[RecordedEpisode, int]]:
        indices = (self._starts + row) % len(self._offsets)
        pairs = zip(self._episode_indices[indices], self._offsets[indices].tolist(), strict=True)
        return [(self._episodes[index], offset) for index, offset in pairs]

    def _gather_observations(self, steps: Sequence[tuple[RecordedEpisode, int]]) -> Observations:
        return {
            name: np.array([episode.observations[name][offset] for episode, offset in steps])
            for name in self._episodes[0].observations
        }
