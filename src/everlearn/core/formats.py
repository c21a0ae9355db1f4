"""Serialisable descriptions of a task's observations and actions."""

from math import prod
from typing import Literal

import msgspec

from everlearn.core.actions import ActionFormat, ContinuousActions

MASK = "<mask>"
"""The key of the action mask in an observation."""

LABEL = "<label>"
"""The key of the action that the student should imitate, in an observation."""

ACHIEVED_GOAL, DESIRED_GOAL = "achieved_goal", "desired_goal"


class Input(msgspec.Struct, frozen=True, omit_defaults=True):
    """One array of an observation, as it is stored in replay.

    Attributes:
        name: Its key in a batch of observations.
        kind: "vector", "image" or "categories".
        shape: (entries,), or (channels, height, width) for an image.
        dtype: The NumPy dtype in which it is stored.
        env_shape: Its shape in the env's observation.
        path: The keys that index it in nested Dict and Tuple observations.
        channels_last: Whether the env's image has shape (..., height, width, channels).
        stacked: Whether the channels are a frame stack, so that replay stores each frame once.
        low: Inclusive lower bounds per entry (one for a whole image); None where unbounded.
        high: Inclusive upper bounds, like `low`.
    """

    name: str
    kind: Literal["vector", "image", "categories"]
    shape: tuple[int, ...]
    dtype: str
    env_shape: tuple[int, ...]
    path: tuple[str | int, ...] = ()
    channels_last: bool = False
    stacked: bool = False
    low: tuple[float | None, ...] = ()
    high: tuple[float | None, ...] = ()

    @property
    def category_counts(self) -> list[int]:
        """The number of categories of each entry of a categorical input."""
        return [int((hi or 0) - (lo or 0)) + 1 for lo, hi in zip(self.low, self.high, strict=True)]

    def entry_names(self, count: int) -> tuple[str, ...]:
        """Return default names for the entries.

        Args:
            count: The number of entries.
        """
        return tuple(f"{self.name}[{index}]" for index in range(count))

    @property
    def is_measured(self) -> bool:
        """Whether it is a vector of real numbers."""
        return self.kind == "vector" and self.dtype.startswith("float")

    @property
    def network_shape(self) -> tuple[int, ...]:
        """The shape that the network receives: categories are one-hot encoded."""
        return (sum(self.category_counts),) if self.kind == "categories" else self.shape

    @property
    def size(self) -> int:
        """The number of elements of `network_shape`."""
        return prod(self.network_shape)


class TaskFormat(msgspec.Struct, frozen=True, omit_defaults=True):
    """The description of a task from which recipes, networks and replay are configured.

    Attributes:
        inputs: The arrays of an observation.
        actions: The action format. `actions.count` is the number of network outputs.
        atari: Whether the env is an Atari game with the standard preprocessing.
        memory: Whether the policy has a reservoir memory.
        step_limit: The maximum episode length, if the env declares one.
        masked: Whether the env provides an action mask.
        input_names: A name for each entry of the non-image inputs; empty if they are unnamed.
        action_names: A name for each action, or for each entry of an action that has several.
        discretized_space: The env's action space, if `discretize` replaced it. Older agents do
            not store it.
        goal_conditioned: Whether the env can compute its reward for another goal than
            `desired_goal`.
    """

    inputs: tuple[Input, ...]
    actions: ActionFormat
    atari: bool = False
    memory: bool = False
    step_limit: int | None = None
    masked: bool = False
    input_names: tuple[str, ...] = ()
    action_names: tuple[str, ...] = ()
    discretized_space: ContinuousActions | None = None
    goal_conditioned: bool = False

    @property
    def goal_inputs(self) -> tuple[Input, ...]:
        """The inputs under `desired_goal`."""
        return tuple(entry for entry in self.inputs if entry.path[:1] == (DESIRED_GOAL,))

    @property
    def hindsight_goal_count(self) -> int:
        """How many hindsight goals replay stores per transition. Images get fewer."""
        return 2 if any(entry.kind == "image" for entry in self.goal_inputs) else 8

    @property
    def observed(self) -> tuple[Input, ...]:
        """The arrays that the env returns at each step: the inputs, and any action mask."""
        shape = (self.actions.count,)
        return self.inputs + (Input(MASK, "vector", shape, "bool", shape),) * self.masked

    @property
    def is_continuous(self) -> bool:
        """Whether the actions include real numbers, so that SAC trains the task."""
        return isinstance(self.actions, ContinuousActions)

    @property
    def has_images(self) -> bool:
        """Whether any input is an image."""
        return any(entry.kind == "image" for entry in self.inputs)
