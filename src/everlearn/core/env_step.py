"""The observations, rewards and finished episodes of one step of batched envs."""

from collections.abc import Iterable
from typing import NamedTuple
from zlib import crc32

import numpy as np

Observations = dict[str, np.ndarray]
"""An array for each of a task's inputs."""


def hash_observation(observations: Observations, names: Iterable[str], env_index: int) -> int:
    """Return a checksum of the inputs `names` of one env's observation."""
    return crc32(b"".join(observations[name][env_index].tobytes() for name in names))


class Episode(NamedTuple):
    """A finished episode. `score` is the sum of the env's own rewards."""

    env: int
    seed: int
    score: float
    length: int
    terminated: bool
    last_observation: Observations | None
    """The final observation, if the episode was truncated rather than terminated."""
    success: bool | None = None
    """Whether the env reported success (see `Task.success`), if it reports that at all."""


class RecordedEpisode(NamedTuple):
    """An episode, or its first steps. It has one more observation than actions and rewards."""

    observations: Observations
    actions: np.ndarray
    rewards: np.ndarray
    terminated: bool


class ActionSelection(NamedTuple):
    """The actions for one step of every env."""

    actions: np.ndarray
    is_exploratory: np.ndarray | None = None
    """True where the action is not the greedy one. n-step returns are truncated there."""
    active_mask: np.ndarray | None = None
    """True for the envs that take the step; None if all do."""


class HindsightGoals(NamedTuple):
    """Goals for each of one env's latest steps, drawn from those achieved at or after that step.

    Attributes:
        env: The env's index.
        goals: An array with shape (step, goal, ...) for each input under `desired_goal`.
        rewards: Each step's reward for those goals, with shape (step, goal).
        reward_gaps: By how much these rewards are below the reward for the goal that the step
            itself achieved; minus infinity where `compute_terminated` is true.
        own_reward_gaps: The same for the env's own goal, with shape (step,).
        terminated: Whether the last step terminated the episode.
    """

    env: int
    goals: Observations
    rewards: np.ndarray
    reward_gaps: np.ndarray
    own_reward_gaps: np.ndarray
    terminated: bool


class EnvStep(NamedTuple):
    """The outcome of one step of every env.

    An env whose episode ended has been reset already, and its observation starts the next one.
    Only a vector env may defer that reset to its next step: the observation is then a placeholder.
    """

    observations: Observations
    rewards: np.ndarray
    finished_episodes: list[Episode]
    hindsight_goals: tuple[HindsightGoals, ...] = ()
    autoreset_mask: np.ndarray | None = None
    """True where the step only reset the env, and so is no transition; None if there is none."""
