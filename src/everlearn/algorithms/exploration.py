"""How a task's envs act during training: epsilon-greedy for DQN, and noisy actions for SAC."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import final

import numpy as np

from everlearn.algorithms.action_noise import CycleDetector, EpsilonGreedy, PinkNoise
from everlearn.algorithms.random_linear_policy import RandomLinearExploration
from everlearn.core.actions import DiscreteActions
from everlearn.core.env_step import ActionSelection, EnvStep, Observations
from everlearn.core.errors import DivergenceError
from everlearn.core.formats import MASK
from everlearn.core.settings import ExplorationSettings
from everlearn.core.state import StateDict
from everlearn.policies.actor import Actor


class ExplorationStrategy(ABC):
    """Selects every env's training action through an `Actor`."""

    def __init__(
        self,
        actor: Actor,
        settings: ExplorationSettings,
        observations: Observations,
        generators: Sequence[np.random.Generator],
    ) -> None:
        self._actor = actor
        self._settings = settings
        self._linear_exploration = None
        if settings.clues and any(entry.is_measured for entry in actor.format.inputs):
            self._linear_exploration = RandomLinearExploration(
                settings, actor.format, observations, generators
            )

    @abstractmethod
    def select_actions(
        self,
        observations: Observations,
        step_count: int,
        episode_counts: np.ndarray,
        progress: float,
        epsilon_scale: float = 1.0,
    ) -> ActionSelection:
        """Select an action for each env. `progress` runs from 0 to 1 over the stage."""

    def record_step(self, step: EnvStep) -> None:
        """Observe the outcome of the selected actions."""
        if self._linear_exploration and self._linear_exploration.is_active:
            self._linear_exploration.record_step(step)

    def restart_episodes(self, env_mask: np.ndarray, observations: Observations) -> None:
        """Observe that the envs of `env_mask` show `observations` without having taken a step."""
        if self._linear_exploration:
            self._linear_exploration.restart_episodes(env_mask, observations)

    def compute_metrics(self, step_count: int, episode_counts: np.ndarray) -> dict[str, np.ndarray]:
        """Return diagnostics, with one value for each entry of `episode_counts`."""
        return {}

    def get_state(self) -> StateDict:
        return {"linear_exploration": self._linear_exploration}

    def load_state(self, state: StateDict) -> None:  # noqa: B027
        pass

    def _apply_linear_exploration(
        self, actions: np.ndarray, masks: np.ndarray | None
    ) -> np.ndarray:
        if self._linear_exploration and self._linear_exploration.is_active:
            return self._linear_exploration.select_actions(actions, masks)
        return actions


@final
class EpsilonGreedyExploration(ExplorationStrategy):
    """Epsilon-greedy, with a higher epsilon for an env that revisits an observation."""

    def __init__(
        self,
        actor: Actor,
        action_format: DiscreteActions,
        settings: ExplorationSettings,
        observations: Observations,
        generators: Sequence[np.random.Generator],
    ) -> None:
        self._epsilon_greedy = EpsilonGreedy(settings, action_format, generators)
        self._cycle_detector = CycleDetector(len(generators) * settings.envs)
        super().__init__(actor, settings, observations, generators)

    def select_actions(
        self,
        observations: Observations,
        step_count: int,
        episode_counts: np.ndarray,
        progress: float,
        epsilon_scale: float = 1.0,
    ) -> ActionSelection:
        masks = observations.get(MASK)
        greedy_actions = self._actor.select_greedy_actions(observations)
        greedy_actions = self._apply_linear_exploration(greedy_actions, masks)
        min_epsilon: np.ndarray | float = 0.0
        if cycle_epsilon := self._settings.loop_epsilon * (1 - progress):
            min_epsilon = cycle_epsilon * self._cycle_detector.detect_cycles(observations)
        actions = self._epsilon_greedy.select_actions(
            greedy_actions, step_count, episode_counts, masks, min_epsilon, epsilon_scale
        )
        if not self._settings.cut_returns:
            return ActionSelection(actions)
        differs = actions != greedy_actions
        return ActionSelection(actions, differs if differs.ndim == 1 else differs.any(axis=1))

    def record_step(self, step: EnvStep) -> None:
        super().record_step(step)
        for episode in step.finished_episodes:
            self._epsilon_greedy.end_episode(episode.env)
            self._cycle_detector.end_episode(episode.env)

    def compute_metrics(self, step_count: int, episode_counts: np.ndarray) -> dict[str, np.ndarray]:
        return {"epsilon": self._epsilon_greedy.compute_epsilon(step_count, episode_counts)}

    def get_state(self) -> StateDict:
        return super().get_state() | {
            "epsilon_greedy": self._epsilon_greedy,
            "cycle_detector": self._cycle_detector,
        }


@final
class GaussianExploration(ExplorationStrategy):
    """Samples the actor's Gaussian with pink noise. For `warm_up_steps`, the noise acts alone."""

    def __init__(
        self,
        actor: Actor,
        settings: ExplorationSettings,
        observations: Observations,
        generators: Sequence[np.random.Generator],
        warm_up_steps: int,
    ) -> None:
        self._noise = PinkNoise(settings, actor.decoder.encoded_size, generators)
        self._warm_up_steps = warm_up_steps
        super().__init__(actor, settings, observations, generators)

    def select_actions(
        self,
        observations: Observations,
        step_count: int,
        episode_counts: np.ndarray,
        progress: float,
        epsilon_scale: float = 1.0,
    ) -> ActionSelection:
        noise = self._noise.sample_noise()
        if step_count < self._warm_up_steps:
            actions = np.tanh(noise)
        else:
            actions = self._actor.sample_actions(observations, noise)
        if np.isnan(actions).any():  # An env must not be blamed for them.
            raise DivergenceError(step_count)
        return ActionSelection(self._apply_linear_exploration(actions, None))

    def get_state(self) -> StateDict:
        return super().get_state() | {"noise": self._noise}
