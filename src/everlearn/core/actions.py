"""Action formats, and conversion between an env's actions and stored actions.

Every format has `count`, the number of network outputs that it needs.
"""

from collections.abc import Hashable, Mapping, Sequence
from functools import reduce
from itertools import product
from math import prod
from typing import Any

import msgspec
import numpy as np

from everlearn.core.action_groups import ActionGroup
from everlearn.core.errors import UsageError

MAX_JOINT_ACTIONS = 64
"""The largest number of combined discrete actions for which each gets its own Q-value."""

ACTION_RANGE_SCALE = 1.05
"""tanh never reaches 1, so the outer few percent of its range are clipped to the bound."""


class Actions(msgspec.Struct, frozen=True, tag="discrete", omit_defaults=True):
    """A Discrete action space. Stored actions start at 0.

    Attributes:
        count: The number of actions.
        start: The env's first action.
    """

    count: int
    start: int = 0

    @property
    def branches(self) -> tuple[int, ...]:
        """The output count of each action branch."""
        return (self.count,)

    def create_zeros(self, *rows: int) -> np.ndarray:
        """Return zero-filled stored actions with leading shape `rows`."""
        return np.zeros(rows, np.int64)

    def sample_uniformly(self, samples: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """Return a random valid action per row of `samples`, which are uniform on [0, 1)."""
        return _sample_choices(self.branches, samples, masks)

    def to_env(self, stored: np.ndarray) -> list[Any]:
        """Convert each row of `stored` to an element of the env's action space."""
        actions: list[Any] = (stored + self.start).tolist()
        return actions

    def from_env(self, action: Any) -> np.ndarray:
        """Convert one element of the env's action space to a stored action."""
        return _validate_discrete_action(
            action, np.array(self.start), np.array(self.start + self.count - 1)
        )

    def read_mask(self, mask: Any) -> np.ndarray:
        """Convert an env's action mask to one boolean per output."""
        return _parse_mask_flags(mask, self.count)


class MultiActions(msgspec.Struct, frozen=True, tag="multi-discrete", omit_defaults=True):
    """A MultiDiscrete or MultiBinary action space, or a Dict or Tuple of discrete spaces.

    Up to `MAX_JOINT_ACTIONS` combinations are stored as one flat index. Larger spaces have one
    action branch per dimension, so the output count is the sum of `sizes`, not their product.

    Attributes:
        sizes: The number of values of each dimension.
        starts: The env's first value of each dimension.
        env_shape: The shape of an env action.
        dtype: The dtype of an env action.
        group: The structure of a Dict or Tuple. The other fields describe its flattened entries.
    """

    sizes: tuple[int, ...]
    starts: tuple[int, ...]
    env_shape: tuple[int, ...]
    dtype: str
    group: ActionGroup | None = None

    @property
    def branches(self) -> tuple[int, ...]:
        """The output count of each action branch."""
        return (prod(self.sizes),) if prod(self.sizes) <= MAX_JOINT_ACTIONS else self.sizes

    @property
    def count(self) -> int:
        """The number of network outputs."""
        return sum(self.branches)

    def create_zeros(self, *rows: int) -> np.ndarray:
        """Return zero-filled stored actions with leading shape `rows`."""
        return np.zeros(rows if len(self.branches) == 1 else (*rows, len(self.sizes)), np.int64)

    def sample_uniformly(self, samples: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """Return a random valid action per row of `samples`, which are uniform on [0, 1)."""
        return _sample_choices(self.branches, samples, masks)

    def to_env(self, stored: np.ndarray) -> list[Any]:
        """Convert each row of `stored` to an element of the env's action space."""
        if stored.ndim == 1:
            stored = np.stack(np.unravel_index(stored, self.sizes), axis=-1)
        actions = (stored + self.starts).astype(self.dtype).reshape(-1, *self.env_shape)
        return self.group.create_actions(actions, actions[:, :0]) if self.group else list(actions)

    def from_env(self, action: Any) -> np.ndarray:
        """Convert one element of the env's action space to a stored action."""
        if self.group:
            indices, _ = _flatten_action(action, self.group, self.sizes, self.starts)
        else:
            indices = _read_indices(action, self.sizes, self.starts, self.env_shape)
        if len(self.branches) > 1:
            return indices
        return np.asarray(np.ravel_multi_index(tuple(indices), self.sizes))

    def read_mask(self, mask: Any) -> np.ndarray:
        """Convert per-dimension flags, nested or concatenated, to one boolean per output."""
        if self.group and isinstance(mask, Mapping | tuple):
            mask = _flatten_mask(mask, self.group)
        flags = _parse_mask_flags(mask, sum(self.sizes))
        if len(self.branches) > 1:
            return flags
        return reduce(np.logical_and.outer, np.split(flags, np.cumsum(self.sizes[:-1]))).ravel()


class ContinuousActions(msgspec.Struct, frozen=True, tag="continuous", omit_defaults=True):
    """A Box action space, or a Dict or Tuple of them. Stored actions are scaled to [-1, 1].

    Attributes:
        low: The lower bound of each dimension.
        high: The upper bound of each dimension.
        env_shape: The shape of an env action.
        dtype: The dtype of an env action.
        group: The structure of a Dict or Tuple. The other fields describe its flattened entries.
    """

    low: tuple[float, ...]
    high: tuple[float, ...]
    env_shape: tuple[int, ...]
    dtype: str
    group: ActionGroup | None = None

    @property
    def count(self) -> int:
        """The number of network outputs: all means, then all log standard deviations."""
        return 2 * len(self.low)

    def create_zeros(self, *rows: int) -> np.ndarray:
        """Return zero-filled stored actions with leading shape `rows`."""
        return np.zeros((*rows, len(self.low)), np.float32)

    def sample_uniformly(self, samples: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """Return a random valid action per row of `samples`, which are uniform on [0, 1)."""
        return np.asarray(2 * samples - 1, np.float32)

    def to_env(self, stored: np.ndarray) -> list[Any]:
        """Convert each row of `stored` to an element of the env's action space."""
        actions = self._scale_to_bounds(stored)
        if self.group:
            return self.group.create_actions(actions[:, :0], actions)
        rows = actions.astype(self.dtype).reshape(-1, *self.env_shape)
        return [rows[index, ...] for index in range(len(rows))]

    def from_env(self, action: Any) -> np.ndarray:
        """Convert one element of the env's action space to a stored action."""
        if self.group:
            return self._scale_from_bounds(_flatten_action(action, self.group, (), ())[1])
        return self._scale_from_bounds(_read_reals(action, self.env_shape))

    def _scale_to_bounds(self, stored: np.ndarray) -> np.ndarray:
        low, high = np.array(self.low), np.array(self.high)
        actions: np.ndarray = low + (stored * ACTION_RANGE_SCALE + 1) * ((high - low) / 2)
        return actions.clip(low, high)

    def _scale_from_bounds(self, reals: np.ndarray) -> np.ndarray:
        low, high = np.array(self.low), np.array(self.high)
        fraction = (reals.clip(low, high) - low) / np.where(high > low, high - low, 1)
        stored: np.ndarray = ((2 * fraction - 1) / ACTION_RANGE_SCALE).astype(np.float32)
        return stored


class HybridActions(ContinuousActions, frozen=True, tag="hybrid", kw_only=True):
    """A Dict or Tuple action space with both discrete and continuous parts.

    A stored action has a one-hot vector for each discrete entry, then the continuous entries,
    which the inherited fields describe. The largest value of a one-hot vector is the choice, so
    noise that is added to a whole stored action changes only its continuous entries.

    Attributes:
        sizes: The number of options of each discrete entry.
        starts: The env's first value of each discrete entry.
    """

    sizes: tuple[int, ...]
    starts: tuple[int, ...]

    @property
    def count(self) -> int:
        """The number of network outputs, in the order of `list_output_names`."""
        return sum(self.sizes) + (1 + sum(self.sizes)) * 2 * len(self.low)

    def list_output_names(self, entry_names: Sequence[str]) -> list[Hashable]:
        """Name the outputs: each option's logit, a Gaussian, then each option's offset to it."""
        assert self.group
        is_real = [part.is_continuous for part in self.group.parts for _ in range(part.size)]
        choices, reals = (
            [name for name, flag in zip(entry_names, is_real, strict=False) if flag == kind]
            or range(is_real.count(kind))
            for kind in (False, True)
        )
        options = [
            ("option", name, value)
            for name, start, size in zip(choices, self.starts, self.sizes, strict=True)
            for value in range(start, start + size)
        ]
        gaussian = list(product(("mean", "spread"), reals))
        return [*options, *gaussian, *product(options, gaussian)]

    def create_zeros(self, *rows: int) -> np.ndarray:
        """Return zero-filled stored actions with leading shape `rows`."""
        return np.zeros((*rows, sum(self.sizes) + len(self.low)), np.float32)

    def sample_uniformly(self, samples: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """Return a random valid action per row of `samples`, which are uniform on [0, 1)."""
        indices, reals = self._split_stored(2 * samples - 1)
        return self._join_stored(indices, reals)

    def to_env(self, stored: np.ndarray) -> list[Any]:
        """Convert each row of `stored` to an element of the env's action space."""
        assert self.group
        indices, reals = self._split_stored(stored)
        return self.group.create_actions(indices + self.starts, self._scale_to_bounds(reals))

    def from_env(self, action: Any) -> np.ndarray:
        """Convert one element of the env's action space to a stored action."""
        assert self.group
        indices, reals = _flatten_action(action, self.group, self.sizes, self.starts)
        return self._join_stored(indices, self._scale_from_bounds(reals))

    def _split_stored(self, stored: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        *choices, reals = np.split(stored, np.cumsum(self.sizes), axis=-1)
        return np.stack([choice.argmax(-1) for choice in choices], -1), reals

    def _join_stored(self, indices: np.ndarray, reals: np.ndarray) -> np.ndarray:
        choices = [indices[..., [entry]] == np.arange(n) for entry, n in enumerate(self.sizes)]
        return np.concatenate([*choices, reals], -1, dtype=np.float32)


DiscreteActions = Actions | MultiActions
ActionFormat = Actions | MultiActions | ContinuousActions | HybridActions


def get_action_group(action_format: ActionFormat) -> ActionGroup | None:
    """Return the structure of a Dict or Tuple action space, or None for any other."""
    return None if isinstance(action_format, Actions) else action_format.group


def _flatten_action(
    action: Any, group: ActionGroup, sizes: Sequence[int], starts: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the option index of each discrete entry, and the value of each continuous one."""
    indices, reals = [np.zeros(0, np.int64)], [np.zeros(0)]
    values = group.flatten_values(action)
    for (part, columns), value in zip(group.locate_parts(), values, strict=True):
        try:
            if part.is_continuous:
                reals.append(_read_reals(value, part.shape))
            else:
                indices.append(_read_indices(value, sizes[columns], starts[columns], part.shape))
        except (UsageError, ValueError) as error:
            raise UsageError(f"has an invalid part {part.name!r}: it {error}") from None
    return np.concatenate(indices), np.concatenate(reals)


def _convert_to_array(action: Any) -> np.ndarray:
    """A ragged sequence becomes an object array, which the callers refuse with their message."""
    try:
        return np.asarray(action)
    except ValueError:
        return np.fromiter(action, object)


def _read_reals(action: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = _convert_to_array(action)
    if array.dtype.kind not in "iuf" or array.size != prod(shape) or not np.isfinite(array).all():
        raise UsageError(f"must be finite numbers of shape {shape}, not {action!r}.")
    return array.ravel()


def _read_indices(
    action: Any, sizes: Sequence[int], starts: Sequence[int], shape: tuple[int, ...]
) -> np.ndarray:
    low = np.reshape(starts, shape)
    return _validate_discrete_action(action, low, low + np.reshape(sizes, shape) - 1).ravel()


def _flatten_mask(mask: Any, group: ActionGroup) -> list[Any]:
    """Return the flags of each discrete entry or part, in the order of the action space."""

    def list_arrays(flags: Any) -> list[Any]:
        if isinstance(flags, tuple | list):
            return [array for item in flags for array in list_arrays(item)]
        return [np.ravel(flags)]

    try:
        return list_arrays(group.flatten_values(mask))
    except UsageError as error:
        raise UsageError(f"An action mask {error}") from None


def _sample_choices(
    branches: tuple[int, ...], samples: np.ndarray, masks: np.ndarray | None
) -> np.ndarray:
    if masks is None:
        choices: np.ndarray = (samples * branches).astype(np.int64)
    else:
        choices = np.empty(samples.shape, np.int64)
        for branch, is_valid in enumerate(np.split(masks, np.cumsum(branches[:-1]), axis=1)):
            ranks = is_valid.cumsum(axis=1)
            choices[:, branch] = (ranks > samples[:, branch, None] * ranks[:, -1:]).argmax(axis=1)
    return choices if choices.shape[1] > 1 else choices[:, 0]


def _validate_discrete_action(action: Any, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    array = _convert_to_array(action)
    is_integral = array.dtype.kind in "biu" and array.shape == low.shape
    if not is_integral or (array < low).any() or (array > high).any():
        raise UsageError(f"must be from {low} to {high}, not {array.tolist()!r}.")
    return np.asarray(array.astype(np.int64) - low)


def _parse_mask_flags(mask: Any, count: int) -> np.ndarray:
    try:
        is_nested = isinstance(mask, tuple | list) and np.ndim(mask[0]) > 0
        flags = np.concatenate(mask, axis=None) if is_nested else np.ravel(mask)
    except (ValueError, IndexError):
        flags = np.zeros(0)
    if flags.size != count or flags.dtype.kind not in "biuf" or not (flags == (flags != 0)).all():
        raise UsageError(f"An action mask must hold {count} zeros and ones, not {mask!r}.")
    return flags.astype(bool)
