"""Reading a policy's arguments, and batching its results."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from operator import getitem
from typing import Any, final

import numpy as np

from everlearn.core.actions import ActionFormat
from everlearn.core.env_step import Observations
from everlearn.core.errors import UsageError
from everlearn.core.formats import MASK, Input, TaskFormat
from everlearn.envs.spaces import extract_input, extract_mask, require_valid_action

MISSING_REWARD_MESSAGE = (
    "This task's memory reads rewards (reservoir.sees_reward). Pass the last step's as reward= "
    "(rewards= for a batch) on every call but an episode's first."
)


@final
class CallLock:
    """Serializes a policy's calls, which share buffers. If not `blocking`, it refuses overlaps."""

    def __init__(self, blocking: bool) -> None:
        self._blocking = blocking
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return CallLock, (self._blocking,)  # A deep copy has its own buffers.

    def __enter__(self) -> None:
        if not self._lock.acquire(self._blocking):
            raise UsageError(
                "This policy holds the state of an episode (its memory or its belief), and another "
                "thread is calling it. Give each thread its own: agent.policy(...) or "
                "copy.deepcopy(policy)."
            )

    def __exit__(self, *_: object) -> None:
        self._lock.release()


def get_row(batch: Any, row: int) -> Any:
    """Return one element of a list, or of an array, dict or tuple as a vector env batches it."""
    if isinstance(batch, list):
        return batch[row]
    if isinstance(batch, Mapping):
        return {key: get_row(part, row) for key, part in batch.items()}
    if isinstance(batch, tuple) and not (batch and isinstance(batch[0], str)):
        return tuple(get_row(part, row) for part in batch)
    return batch[row]


def count_rows(name: str, batch: Any) -> int:
    """Return the length of a batch, or raise a `UsageError` that names the argument."""
    first = batch
    while isinstance(first, Mapping | tuple) and first:
        if isinstance(first, tuple) and isinstance(first[0], str):  # A batched Text space.
            break
        first = next(iter(first.values())) if isinstance(first, Mapping) else first[0]
    try:
        if row_count := len(first):
            get_row(batch, row_count - 1)
            return row_count
    except (TypeError, LookupError):
        pass
    raise UsageError(
        f"{name} must be a list with an element per row, or a batch as a vector env returns it, "
        "with at least one row."
    )


def split_rows(name: str, batch: Any, row_count: int) -> list[Any] | None:
    """Return the rows of an optional batch, which must have `row_count` of them."""
    if batch is None:
        return None
    if (count := count_rows(name, batch)) != row_count:
        raise UsageError(f"{name} has {count} rows, and observations has {row_count}.")
    return [get_row(batch, row) for row in range(row_count)]


def stack_actions(actions: Sequence[Any]) -> Any:
    """Batch env actions as a vector env takes them."""
    first = actions[0]
    if isinstance(first, dict):
        return {key: stack_actions([action[key] for action in actions]) for key in first}
    if isinstance(first, tuple):
        return tuple(map(stack_actions, zip(*actions, strict=True)))
    return np.array(actions)


def read_array(batch: Any, entry: Input) -> np.ndarray | None:
    """Return a copy of one input of every row, or None if it has another structure."""
    try:
        if isinstance(batch, list):
            array = np.array([reduce(getitem, entry.path, row) for row in batch])
        else:
            array = np.asarray(reduce(getitem, entry.path, batch)).copy()
    except (LookupError, TypeError, ValueError):
        return None
    is_valid = array.ndim > 0 and array.shape[1:] == entry.env_shape and array.dtype.kind in "biuf"
    return array if is_valid else None


def read_observations(
    batch: Any, inputs: Sequence[Input], row_count: int
) -> tuple[Observations, np.ndarray | None]:
    """Return a batch as replay stores it, and the rows that the space rules out, if there are any.

    Those rows are replaced by valid values.
    """
    observations, is_invalid = {}, None
    for entry in inputs:
        array = read_array(batch, entry)
        if array is None or len(array) != row_count:
            _raise_row_error(batch, entry, row_count)
            raise UsageError(f"{entry.name!r} does not have {row_count} rows.")
        if array.dtype != entry.dtype and entry.dtype[0] == "f":
            with np.errstate(over="ignore"):  # An overflow gives infinity, which is refused.
                array = array.astype(entry.dtype)
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise UsageError("The observation holds NaN or infinity.")
        array = np.moveaxis(array, -1, -3) if entry.channels_last else array
        array = array.reshape(row_count, *entry.shape)
        if entry.kind == "categories" or array.dtype != entry.dtype:
            with np.errstate(invalid="ignore"):
                valid = array.astype(entry.dtype)
            if entry.kind == "categories":
                valid = valid.clip(np.array(entry.low, np.int64), np.array(entry.high, np.int64))
            if (differs := (valid != array).reshape(row_count, -1).any(axis=1)).any():
                is_invalid = differs if is_invalid is None else is_invalid | differs
            array = valid
        observations[entry.name] = np.ascontiguousarray(array, entry.dtype)
    return observations, is_invalid


def read_valid_observations(batch: Any, inputs: Sequence[Input], row_count: int) -> Observations:
    """Return a batch as replay stores it, or raise `UsageError` for an invalid row."""
    observations, is_invalid = read_observations(batch, inputs, row_count)
    if is_invalid is not None:
        for entry in inputs:
            _raise_row_error(batch, entry, row_count)
    return observations


def read_action_masks(masks: Sequence[Any] | None, task_format: TaskFormat) -> Observations:
    """Return the rows' action masks under their key in the observations, if there are any."""
    if masks is None:
        if task_format.masked:
            raise UsageError('This task has an action mask: pass action_mask=info["action_mask"].')
        return {}
    flags = [extract_mask({"action_mask": mask}, task_format.actions) for mask in masks]
    for row in flags:
        require_valid_action(row, task_format.actions)
    return {MASK: np.array(flags)}


def read_previous_action(action: Any, action_format: ActionFormat) -> np.ndarray:
    """Convert the argument `previous_action` to a stored action."""
    try:
        return action_format.from_env(action)
    except UsageError as error:
        raise UsageError(f"previous_action {error}") from None


def read_rewards(rewards: Any, is_needed: np.ndarray) -> np.ndarray:
    """Return a reward per row: finite where `is_needed`, and zero elsewhere."""
    try:
        array = np.array(rewards, float).ravel()
    except (TypeError, ValueError):
        array = np.zeros(0)
    if array.shape == is_needed.shape:
        array[~is_needed] = 0
        if np.isfinite(array).all():
            return array
    raise UsageError(
        f"reward must be a finite number for each of {len(is_needed)} rows, not {rewards!r}."
    )


def read_row_mask(rows: Any, row_count: int) -> np.ndarray:
    """Convert the argument `rows`, which holds indices or one boolean per row, to booleans."""
    array, mask = np.asarray(rows), np.zeros(row_count, bool)
    try:
        mask[array if array.size else []] = True
    except IndexError:
        raise UsageError(
            f"rows must be indices below {row_count}, or {row_count} booleans, not {rows!r}."
        ) from None
    if array.dtype != bool and mask.sum() < array.size:
        raise UsageError(
            f"rows repeats an index: {rows!r}. If it holds a flag for each row, convert it to bool."
        )
    return mask


def require_row_count(actual: int, expected: int) -> None:
    """Raise `UsageError` if a batch does not continue the episodes of the previous one."""
    if actual != expected:
        raise UsageError(
            f"The policy holds the state of {expected} episodes, and got {actual} observations. "
            "Call policy.reset() before changing the number of rows."
        )


def run_padded(
    function: Callable[[Observations], np.ndarray], observations: Observations, rows: np.ndarray
) -> np.ndarray:
    """Apply `function` to `rows`, repeated to one of a few sizes, as each size captures a graph."""
    shift = max(len(rows).bit_length() - 3, 0)
    padded = np.resize(rows, -(-len(rows) >> shift) << shift)
    return function({name: array[padded] for name, array in observations.items()})[: len(rows)]


def _raise_row_error(batch: Any, entry: Input, row_count: int) -> None:
    for row in range(row_count):
        extract_input(get_row(batch, row), entry)
