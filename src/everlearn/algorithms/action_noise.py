"""Sources of exploration noise: random actions, epsilon-greedy and pink noise."""

from collections.abc import Sequence
from typing import final

import numpy as np

from everlearn.core.actions import DiscreteActions
from everlearn.core.env_step import Observations, hash_observation
from everlearn.core.settings import ExplorationSettings
from everlearn.core.state import StateDict

_NOISE_TIME_SCALES = 3
_MAX_TRACKED_OBSERVATIONS = 10_000


@final
class EpsilonGreedy:
    """Temporally extended epsilon-greedy: a random action is repeated for a random duration.

    A duration is at least n steps with probability 1/n, up to `longest_hold`. Such heavy tails
    reach rewards that independent random actions never do.
    """

    def __init__(
        self,
        settings: ExplorationSettings,
        action_format: DiscreteActions,
        generators: Sequence[np.random.Generator],
    ) -> None:
        self._settings = settings
        self._action_format = action_format
        self._generators = generators
        env_count = len(generators) * settings.envs
        # The uniform samples are repeated, not the action, so that it follows a changing mask.
        self._repeated_samples = np.zeros((env_count, len(action_format.branches)))
        self._remaining_repeats = np.zeros(env_count, np.int64)

    def compute_epsilon(self, step_count: int, episode_counts: np.ndarray) -> np.ndarray:
        """Return each seed's epsilon: linear in steps, or geometric in episodes."""
        settings = self._settings
        start, end = settings.epsilon_start, settings.epsilon_end
        if settings.epsilon_episodes:
            progress = np.minimum(episode_counts / settings.epsilon_episodes, 1)
            return np.asarray(start ** (1 - progress) * end**progress)
        fraction = step_count / settings.epsilon_steps if step_count < settings.epsilon_steps else 1
        return np.full(len(episode_counts), start + (end - start) * fraction)

    def select_actions(
        self,
        greedy_actions: np.ndarray,
        step_count: int,
        episode_counts: np.ndarray,
        masks: np.ndarray | None = None,
        min_epsilon: np.ndarray | float = 0.0,
        epsilon_scale: float = 1.0,
    ) -> np.ndarray:
        """Return each env's action. One that is random due to `min_epsilon` is not repeated."""
        env_count, branch_count = self._settings.envs, self._repeated_samples.shape[1]
        samples = np.concatenate(
            [g.random((env_count, branch_count + 2)) for g in self._generators]
        )
        epsilon = self.compute_epsilon(step_count, episode_counts).repeat(env_count)
        epsilon = np.maximum(epsilon * epsilon_scale, min_epsilon)
        is_starting = (samples[:, 0] < epsilon) & (self._remaining_repeats <= 0)
        if is_starting.any():
            self._repeated_samples[is_starting] = samples[is_starting, 1:-1]
            durations = 1 / (1 - samples[is_starting, -1])
            max_durations = np.where(epsilon > min_epsilon, self._settings.longest_hold, 1)
            self._remaining_repeats[is_starting] = np.minimum(durations, max_durations[is_starting])
        is_random = self._remaining_repeats > 0
        self._remaining_repeats -= 1
        if not is_random.any():
            return greedy_actions
        actions = greedy_actions.copy()
        random_actions = self._action_format.sample_uniformly(self._repeated_samples, masks)
        actions[is_random] = random_actions[is_random]
        return actions

    def end_episode(self, env_index: int) -> None:
        """Stop repeating an env's action."""
        self._remaining_repeats[env_index] = 0

    def get_state(self) -> StateDict:
        return {"samples": self._repeated_samples, "remaining_repeats": self._remaining_repeats}

    def load_state(self, state: StateDict) -> None:
        self._repeated_samples = state["samples"]
        self._remaining_repeats = state["remaining_repeats"]


@final
class CycleDetector:
    """Detects an observation that repeats within an episode.

    A greedy policy in a deterministic env would stay in that cycle, and collect no new data.
    """

    def __init__(self, env_count: int) -> None:
        self._observation_hashes: list[set[int]] = [set() for _ in range(env_count)]

    def detect_cycles(self, observations: Observations) -> np.ndarray:
        """Return whether each env has seen its observation before in this episode."""
        is_repeated = np.zeros(len(self._observation_hashes), bool)
        for env_index, hashes in enumerate(self._observation_hashes):
            key = hash_observation(observations, observations.keys(), env_index)
            is_repeated[env_index] = key in hashes
            if len(hashes) < _MAX_TRACKED_OBSERVATIONS:
                hashes.add(key)
        return is_repeated

    def end_episode(self, env_index: int) -> None:
        """Forget an env's observations."""
        self._observation_hashes[env_index].clear()

    def get_state(self) -> StateDict:
        return {"observation_hashes": self._observation_hashes}

    def load_state(self, state: StateDict) -> None:
        self._observation_hashes = state["observation_hashes"]


@final
class PinkNoise:
    """Standard normal noise, correlated over time scales from one step to `noise_memory`.

    White noise averages out before it moves a system with inertia (Eberhard et al. 2023). Only a
    seed's first env gets pink noise, and the others white: correlated noise in every env drives
    locomotion tasks into poor local optima.
    """

    def __init__(
        self,
        settings: ExplorationSettings,
        action_size: int,
        generators: Sequence[np.random.Generator],
    ) -> None:
        self._generators = generators
        self._shape = (settings.envs, action_size, _NOISE_TIME_SCALES)
        time_constants = np.linspace(0, 1, _NOISE_TIME_SCALES) ** 3 * settings.noise_memory
        is_first = np.arange(len(generators) * settings.envs) % settings.envs == 0
        self._autocorrelation = is_first[:, None, None] * time_constants / (time_constants + 1)
        self._components = self._sample_white_noise()

    def sample_noise(self) -> np.ndarray:
        """Return the next noise, with shape (env, action)."""
        self._components *= self._autocorrelation
        self._components += np.sqrt(1 - self._autocorrelation**2) * self._sample_white_noise()
        total: np.ndarray = self._components.sum(axis=-1, dtype=np.float32)
        return total / _NOISE_TIME_SCALES**0.5  # type: ignore[no-any-return]

    def get_state(self) -> StateDict:
        return {"components": self._components}

    def load_state(self, state: StateDict) -> None:
        self._components = state["components"]

    def _sample_white_noise(self) -> np.ndarray:
        return np.concatenate([g.standard_normal(self._shape) for g in self._generators])
