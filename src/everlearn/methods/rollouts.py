"""The rollout interface, through which a method evaluates policies in the env."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from torch import nn

from everlearn.core.env_step import Observations
from everlearn.policies.preprocessor import Preprocessor
from everlearn.replay.batch import Transitions


class Path(NamedTuple):
    """A complete policy.

    Attributes:
        senses: The preprocessor, which normalises observations and holds the memory.
        network: The network that reads the preprocessor's outputs.
    """

    senses: Preprocessor
    network: nn.Module


class Trajectory(NamedTuple):
    """Consecutive env steps, with raw observations. Every array starts with the step axis.

    Attributes:
        observations: The observation of each step, by input name.
        actions: The action taken on that observation, as replay stores it.
        rewards: The unscaled reward for that action.
        continues_episode: False for the first step of an episode.
    """

    observations: Observations
    actions: np.ndarray
    rewards: np.ndarray
    continues_episode: np.ndarray

    @property
    def steps(self) -> Transitions:
        """The one-step transitions whose next observation is the following row."""
        rows = np.flatnonzero(self.continues_episode[1:])
        observations_before = {name: array[rows] for name, array in self.observations.items()}
        observations_after = {name: array[rows + 1] for name, array in self.observations.items()}
        return Transitions(observations_before, self.actions[rows], observations_after)


class RolloutResult(NamedTuple):
    """The result of `Arena.play`.

    Attributes:
        returns: The return of each finished episode.
        unfinished: The partial return of the episode that the last step interrupted.
        trajectory: The steps, if `record` was set.
    """

    returns: list[float]
    unfinished: float
    trajectory: Trajectory | None = None

    @property
    def scores(self) -> list[float]:
        """The returns, or the partial return if no episode finished."""
        return self.returns or [self.unfinished]


class Arena(ABC):
    """Runs policies in the env, with separate seeds. Every step counts against the budget.

    Attributes:
        senses: The preprocessor of the task being learned.
        known_senses: The preprocessor of each learned task, as of the start of the stage.
        episode_steps: The maximum length of the recent training episodes; 0 if there are none.
        has_env: False under `Agent.create_trainer`, where `steps_left` is always 0 and
            `Plan.reserve` is ignored.
    """

    senses: Preprocessor
    known_senses: Mapping[str, Preprocessor]
    episode_steps: int = 0
    has_env: bool = True

    @property
    @abstractmethod
    def steps_left(self) -> int:
        """The steps available to `play`. An early stop reduces `Plan.reserve` in proportion."""

    @property
    @abstractmethod
    def steps_used(self) -> int:
        """The number of env steps taken so far, in rollouts and in training."""

    @abstractmethod
    def play(
        self,
        path: Path | None,
        steps: int,
        first_episode: int = 0,
        record: bool = False,
        explore: bool = False,
    ) -> RolloutResult:
        """Run a policy for exactly `steps` env steps.

        Args:
            path: The policy, or None for uniformly random actions.
            steps: The number of env steps, at most `steps_left`.
            first_episode: The index of the first episode. Equal indices have equal seeds, which
                allows paired comparisons of policies.
            record: Whether to return the trajectory.
            explore: Whether the policy explores a little, as in training. Otherwise it is greedy.
        """

    @abstractmethod
    def recall(self, count: int) -> Transitions:
        """Sample one-step transitions from the replay buffer. Only `Method.finish` may call it.

        Args:
            count: The maximum number of transitions.
        """
