"""Converting Gymnasium's spaces to formats, and an env's observations to arrays."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from everlearn.core.action_groups import ActionGroup, ActionPart
from everlearn.core.actions import (
    ActionFormat,
    Actions,
    ContinuousActions,
    HybridActions,
    MultiActions,
)
from everlearn.core.errors import UsageError
from everlearn.core.formats import Input

_MIN_IMAGE_SIDE = 5
_MIN_GRAYSCALE_IMAGE_SIDE = 10
_MIN_UNBOUNDED_IMAGE_SIDE = 48
_MAX_CATEGORIES = 100_000
# Envs write "no bound" as float32's largest number, or as some other huge one.
_MAX_FINITE_BOUND = 1e15


def read_actions(space: Space[Any]) -> ActionFormat:
    """Return the format of an action space."""
    is_composite = isinstance(space, spaces.Dict | spaces.Tuple)
    actions = _read_composite_actions(space) if is_composite else _read_array_actions(space)
    if actions.count > _MAX_CATEGORIES:
        raise UsageError(
            f"The env's actions need {actions.count:,} outputs, and the limit is "
            f"{_MAX_CATEGORIES:,}. Wrap the env so that it takes a MultiDiscrete of smaller sizes."
        )
    if not actions.count:
        raise UsageError("The env's action space is empty.")
    return actions


def _read_composite_actions(space: Space[Any]) -> ActionFormat:
    """Flatten a Dict or Tuple to its discrete entries and its continuous entries."""
    sizes: list[int] = []
    starts: list[int] = []
    low: list[float] = []
    high: list[float] = []

    def read_subspace(subspace: Space[Any], path: tuple[str | int, ...]) -> Any:
        if isinstance(subspace, spaces.Dict | spaces.Tuple):
            keys = tuple(subspace.spaces) if isinstance(subspace, spaces.Dict) else None
            if not all(isinstance(key, str | int) for key in keys or ()):
                raise UsageError(f"The keys of a Dict of actions must be strings: {subspace}.")
            indices: Any = range(len(subspace)) if keys is None else keys
            return ActionGroup(tuple(read_subspace(subspace[i], (*path, i)) for i in indices), keys)
        name = "/".join(map(str, path))
        actions = _read_array_actions(subspace, f"actions under {name!r}")
        if isinstance(actions, Actions):
            sizes.append(actions.count)
            starts.append(actions.start)
            return ActionPart(name, (), "int64", is_int=True)
        if isinstance(actions, MultiActions):
            sizes.extend(actions.sizes)
            starts.extend(actions.starts)
        else:
            low.extend(actions.low)
            high.extend(actions.high)
        return ActionPart(name, actions.env_shape, actions.dtype)

    group = read_subspace(space, ())
    if len({part.name for part in group.parts}) < len(group.parts):
        raise UsageError(f"Two parts of the env's actions have one path. Rename a key: {space}.")
    if not sizes:
        return ContinuousActions(tuple(low), tuple(high), (len(low),), "float64", group)
    if not low:
        return MultiActions(tuple(sizes), tuple(starts), (len(sizes),), "int64", group)
    return HybridActions(
        tuple(low),
        tuple(high),
        (len(low),),
        "float64",
        group,
        sizes=tuple(sizes),
        starts=tuple(starts),
    )


def _read_array_actions(space: Space[Any], subject: str = "actions") -> ActionFormat:
    if isinstance(space, spaces.Discrete):
        return Actions(int(space.n), int(space.start))
    if isinstance(space, spaces.MultiBinary):
        space = spaces.Box(0, 1, space.shape, np.int8)
    if isinstance(space, spaces.MultiDiscrete):
        space = spaces.Box(space.start, space.start + space.nvec - 1, dtype=space.nvec.dtype.type)
    if not isinstance(space, spaces.Box):
        raise UsageError(
            f"The env's {subject} are a {type(space).__name__} space, which is not supported: "
            f"{space}. Wrap the env so that it takes a Box, Discrete, MultiDiscrete or "
            "MultiBinary, or a Dict or Tuple of those."
        )
    low, high, dtype = space.low.ravel().tolist(), space.high.ravel().tolist(), space.low.dtype
    if not space.is_bounded() or None in _convert_bounds(low + high):
        raise UsageError(
            f"The env's {subject} are unbounded (infinite or huge bounds): {space}. Give its "
            "action_space finite bounds."
        )
    if dtype.kind == "f":
        return ContinuousActions(tuple(low), tuple(high), space.shape, dtype.name)
    sizes = tuple(maximum - minimum + 1 for minimum, maximum in zip(low, high, strict=True))
    return MultiActions(sizes, tuple(map(int, low)), space.shape, dtype.name)


def read_inputs(space: Space[Any], path: tuple[str | int, ...] = ()) -> Iterator[Input]:
    """Yield one input for each array in an observation space."""
    if isinstance(space, spaces.Dict):
        for key, entry in space.spaces.items():
            yield from read_inputs(entry, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, entry in enumerate(space.spaces):
            yield from read_inputs(entry, (*path, index))
    else:
        yield _read_array(space, path)


def extract_input(
    observation: Any, entry: Input, path: Sequence[str | int] | None = None
) -> np.ndarray:
    """Return the array at `path`, by default the entry's. It may be a view of the env's array."""
    try:
        value = observation
        for key in entry.path if path is None else path:
            value = value[key]
        array = np.asarray(value)
    except (LookupError, TypeError, ValueError):
        raise UsageError(
            f"The observation has no array {entry.name!r}: {_describe_mismatch(observation, entry)}"
        ) from None
    if array.shape != entry.env_shape or array.dtype.kind not in "biuf":
        raise UsageError(
            f"Expected {entry.name!r} to be numbers of shape {entry.env_shape}, as the "
            f"observation space says, but got {array.dtype} of shape {array.shape}."
        )
    if entry.kind == "categories" or array.dtype != entry.dtype:
        _require_representable(array, entry)
    return (np.moveaxis(array, -1, -3) if entry.channels_last else array).reshape(entry.shape)


def restore_observation(
    observations: Mapping[str, np.ndarray], inputs: Sequence[Input], row: int, depth: int = 0
) -> Any:
    """Return a copy of one row as the env returned it. `inputs` share `depth` path keys."""
    first = inputs[0]
    if len(first.path) == depth:
        array, shape = observations[first.name][row], first.env_shape
        if first.channels_last:
            array = np.moveaxis(array.reshape(*shape[:-3], shape[-1], *shape[-3:-1]), -3, -1)
        is_scalar = first.kind == "categories" and not shape
        return array.item() if is_scalar else array.reshape(shape).copy()
    parts = {
        key: restore_observation(observations, list(group), row, depth + 1)
        for key, group in groupby(inputs, lambda entry: entry.path[depth])
    }
    return tuple(parts.values()) if list(parts) == list(range(len(parts))) else parts


def extract_mask(info: Any, actions: ActionFormat) -> np.ndarray:
    """Return `info["action_mask"]` as one flag per network output."""
    if isinstance(actions, ContinuousActions):
        raise UsageError("action_mask needs discrete actions, with no continuous part; remove it.")
    if not isinstance(info, Mapping) or "action_mask" not in info:
        raise UsageError('With action_mask, reset() and step() must give info["action_mask"].')
    return actions.read_mask(info["action_mask"])


def require_valid_action(mask: np.ndarray, actions: ActionFormat) -> None:
    """Raise `UsageError` if `mask` allows no action in some branch."""
    assert not isinstance(actions, ContinuousActions)
    if not np.logical_or.reduceat(mask, np.cumsum((0, *actions.branches[:-1]))).all():
        raise UsageError("The action mask allows no action, although the episode has not ended.")


def _describe_mismatch(observation: Any, entry: Input) -> str:
    """Say what was received in place of an observation that contains `entry`."""
    if isinstance(observation, Mapping):
        return f"it is a dict with the keys {list(observation)}."
    found = f"it is of type {type(observation).__name__}"
    if isinstance(observation, tuple) and observation[1:] and isinstance(observation[-1], dict):
        return f"{found}. If it is the result of reset() or step(), use its first element."
    if entry.path and isinstance(entry.path[0], str):
        return f"{found}, but must be a dict with the key {entry.path[0]!r}."
    return f"{found}, and does not match the observation space."


def _require_representable(array: np.ndarray, entry: Input) -> None:
    """Reject values that an integer cast or one-hot encoding would silently change."""
    if entry.dtype.startswith("float"):
        return
    with np.errstate(invalid="ignore"):
        is_valid = array.dtype == entry.dtype or (array.astype(entry.dtype) == array).all()
    if entry.kind == "categories":
        ranges = zip(entry.low, array.ravel().tolist(), entry.high, strict=True)
        is_valid = is_valid and all(
            (low or 0) <= value <= (high or 0) for low, value, high in ranges
        )
    if not is_valid:
        raise UsageError(
            f"{entry.name!r} holds values that its observation space ({entry.dtype}) rules out."
        )


def _read_array(space: Space[Any], path: tuple[str | int, ...]) -> Input:
    name = "/".join(map(str, path)) or "observation"
    if isinstance(space, spaces.MultiBinary):
        space = spaces.Box(0, 1, space.shape, np.int8)
    if isinstance(space, spaces.Box):
        return _read_box(space, name, path)
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        hint = "List the other keys with observe=[...], or wrap" if path else "Wrap"
        raise UsageError(
            f"{name!r} is a {type(space).__name__} space, which is not supported. "
            f"{hint} the env so that it is given as numbers of a fixed shape."
        )
    counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    if counts.sum() > _MAX_CATEGORIES:
        raise UsageError(
            f"{name!r} has {counts.sum():,} categories, and the limit is {_MAX_CATEGORIES:,}. "
            "Wrap the env so that it gives a Box."
        )
    low = np.ravel(space.start)
    bounds: dict[str, Any] = {
        "low": _convert_bounds(low),
        "high": _convert_bounds(low + counts - 1),
    }
    return Input(name, "categories", counts.shape, "int64", space.shape or (), path, **bounds)


def _read_box(space: spaces.Box, name: str, path: tuple[str | int, ...]) -> Input:
    shape, low, high = space.shape, space.low, space.high
    if not low.size:
        raise UsageError(f"{name!r} is empty. Wrap the env to remove it.")
    image_shape, channels_last = (None, False) if _is_table(space) else _infer_image_layout(shape)
    if image_shape:
        low, high = low.min(), high.max()
    return Input(
        name,
        "image" if image_shape else "vector",
        image_shape or (low.size,),
        space.low.dtype.name,
        shape,
        path,
        channels_last,
        low=_convert_bounds(low),
        high=_convert_bounds(high),
    )


def _is_table(space: spaces.Box) -> bool:
    """Return whether a matrix may mix units, so that each entry needs its own normalisation."""
    if len(space.shape) != 2:
        return False
    if (space.low != space.low.min()).any() or (space.high != space.high.max()).any():
        return True
    has_pixel_range = space.low.min() >= -1 and space.high.max() <= 255
    return not has_pixel_range and min(space.shape) < _MIN_UNBOUNDED_IMAGE_SIDE


def _infer_image_layout(shape: tuple[int, ...]) -> tuple[tuple[int, ...] | None, bool]:
    """Return (channels, height, width), or None for a non-image, and whether channels are last."""
    if len(shape) == 2 and min(shape) >= _MIN_GRAYSCALE_IMAGE_SIDE:
        return (1, *shape), False
    if len(shape) == 4:  # The channels of stacked frames are concatenated.
        image_shape, channels_last = _infer_image_layout(shape[1:])
        return image_shape and (shape[0] * image_shape[0], *image_shape[1:]), channels_last
    if len(shape) != 3:
        return None, False
    first, middle, last = shape
    # Two equal adjacent axes are height and width. Otherwise the shorter outer axis is channels.
    channels_last = first == middle or (middle != last and last <= first)
    image_shape = (last, first, middle) if channels_last else shape
    return (
        (image_shape, channels_last) if min(image_shape[1:]) >= _MIN_IMAGE_SIDE else (None, False)
    )


def _convert_bounds(values: Any) -> tuple[float | None, ...]:
    numbers = np.ravel(values).astype(float).tolist()
    return tuple(number if abs(number) < _MAX_FINITE_BOUND else None for number in numbers)
