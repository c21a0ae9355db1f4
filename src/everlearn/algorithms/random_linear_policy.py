"""Exploration by random linear feedback policies, until the rewards are informative."""

from collections.abc import Sequence
from typing import final

import numpy as np
import torch

from everlearn.core.env_step import EnvStep, Observations
from everlearn.core.formats import TaskFormat
from everlearn.core.settings import ExplorationSettings
from everlearn.core.state import StateDict
from everlearn.networks.outputs import GaussianDecoder, create_decoder


@final
class RandomLinearExploration:
    """Acts by a random linear map of the change in the real-valued inputs, redrawn each episode.

    While every reward is equal and no episode terminates, all Q-values are equal and the greedy
    policy is noise. Feedback policies produce behaviour that random actions do not, such as
    pumping energy into a pendulum. A seed uses them until it has seen `clues` informative steps:
    steps that terminate, or whose reward differs from the first.
    """

    def __init__(
        self,
        settings: ExplorationSettings,
        task_format: TaskFormat,
        observations: Observations,
        generators: Sequence[np.random.Generator],
    ) -> None:
        self._envs_per_seed = settings.envs
        self._decoder = create_decoder(task_format.actions)
        self._generators = generators
        self._input_names = [entry.name for entry in task_format.inputs if entry.is_measured]
        self._features = self._concatenate_features(observations)
        self._feature_deltas = np.zeros_like(self._features)
        self._total_variation = np.full_like(self._features, 1e-300)
        self._weight_shape = (self._features.shape[1], task_format.actions.count)
        self._weights = np.array([self._sample_weights(i) for i in range(len(self._features))])
        self._remaining_informative_steps = np.full(len(generators), settings.clues)
        self._baseline_rewards: np.ndarray | None = None

    @property
    def is_active(self) -> bool:
        """Whether any seed still acts by a random linear policy."""
        return bool(self._remaining_informative_steps.max() > 0)

    def select_actions(self, policy_actions: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """Return `policy_actions`, replaced in the envs of the seeds that are still active."""
        outputs = np.einsum(
            "ei,eia->ea", self._feature_deltas / self._total_variation, self._weights
        )
        action_mask = None if masks is None else torch.from_numpy(masks)
        proposed = self._decoder.select_greedy_actions(torch.from_numpy(outputs), action_mask)
        if isinstance(self._decoder, GaussianDecoder):
            # At full magnitude, an action cost is constant and does not count as informative.
            proposed = self._decoder.saturate_actions(proposed)
        is_active = self._remaining_informative_steps.repeat(self._envs_per_seed) > 0
        actions = policy_actions.copy()
        actions[is_active] = proposed.numpy()[is_active]
        return actions

    def record_step(self, step: EnvStep) -> None:
        """Count informative steps, and redraw the policies whose episodes end without one."""
        features = self._concatenate_features(step.observations)
        self._feature_deltas, self._features = features - self._features, features
        rewards = step.rewards.reshape(-1, self._envs_per_seed)
        if self._baseline_rewards is None:
            self._baseline_rewards = rewards[:, :1]
        is_informative = (rewards != self._baseline_rewards).ravel()
        for episode in step.finished_episodes:
            env_index = episode.env
            is_informative[env_index] |= episode.terminated
            self._feature_deltas[env_index] = 0
            is_active = self._remaining_informative_steps[env_index // self._envs_per_seed] > 0
            if is_active and not is_informative[env_index]:
                self._weights[env_index] = self._sample_weights(env_index)
        self._total_variation += np.abs(self._feature_deltas)  # Normalises each feature's scale.
        self._remaining_informative_steps -= is_informative.reshape(rewards.shape).sum(axis=1)

    def restart_episodes(self, env_mask: np.ndarray, observations: Observations) -> None:
        """Measure the next change from `observations`, in the envs of `env_mask`."""
        self._features[env_mask] = self._concatenate_features(observations)[env_mask]

    def get_state(self) -> StateDict:
        return {
            "features": self._features,
            "feature_deltas": self._feature_deltas,
            "total_variation": self._total_variation,
            "weights": self._weights,
            "remaining_informative_steps": self._remaining_informative_steps,
            "baseline_rewards": self._baseline_rewards,
        }

    def load_state(self, state: StateDict) -> None:
        self._features = state["features"]
        self._feature_deltas = state["feature_deltas"]
        self._total_variation = state["total_variation"]
        self._weights = state["weights"]
        self._remaining_informative_steps = state["remaining_informative_steps"]
        self._baseline_rewards = state["baseline_rewards"]

    def _sample_weights(self, env_index: int) -> np.ndarray:
        """Heavy tails let a few features dominate, however many there are."""
        generator = self._generators[env_index // self._envs_per_seed]
        return generator.normal(size=self._weight_shape) ** 3

    def _concatenate_features(self, observations: Observations) -> np.ndarray:
        arrays = [observations[name] for name in self._input_names]
        return np.concatenate(arrays, axis=1, dtype=float)
