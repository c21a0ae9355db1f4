"""Fixed features of observations and actions, which the env models of all tasks share.

Stored models depend on these definitions, so changing one changes the agent format.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import isqrt

import numpy as np

from everlearn.core.actions import ActionFormat, Actions, MultiActions
from everlearn.core.formats import Input, TaskFormat

_MAX_FEATURE_COUNT = 64
_MAX_ONE_HOT_SIZE = 32
_MAX_FEATURE_COUNT_WITH_HISTORY = 24


def encode_observations(
    inputs: Sequence[Input], observations: Mapping[str, np.ndarray]
) -> np.ndarray:
    """Return at most 64 float64 features for each row of `observations`."""
    parts = [_encode_input(entry, observations[entry.name]) for entry in inputs]
    return _reduce_columns(parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1))


def encode_actions(action_format: ActionFormat, actions: np.ndarray) -> np.ndarray:
    """Return features of stored actions. Those of a smaller Discrete space are a prefix."""
    if isinstance(action_format, Actions):
        size = min(action_format.count, _MAX_ONE_HOT_SIZE)
        return _get_identity_matrix(size).take(actions, axis=0, mode="wrap")
    if isinstance(action_format, MultiActions):
        return _encode_one_hot(actions.reshape(len(actions), -1), action_format.branches)
    return _reduce_columns(actions)


def create_model_inputs(
    features: np.ndarray,
    actions: np.ndarray,
    previous_changes: np.ndarray,
    previous_actions: np.ndarray,
) -> np.ndarray:
    """Join the features that predict a step. The previous step's are zero at an episode's start.

    With few features, the previous step is included, because it reveals hidden velocities. The
    actions come last, so that zero weights pad a model to a larger Discrete space.
    """
    if features.shape[1] > _MAX_FEATURE_COUNT_WITH_HISTORY:
        return np.concatenate([features, actions], axis=1)
    size = features.shape[1]
    inputs = np.empty((len(features), 2 * (size + actions.shape[1])))
    inputs[:, :size], inputs[:, size : 2 * size] = features, previous_changes
    inputs[:, 2 * size :: 2], inputs[:, 2 * size + 1 :: 2] = actions, previous_actions
    return inputs


def count_features(task_format: TaskFormat) -> tuple[int, int]:
    """Return a task's numbers of observation features and of model inputs."""
    zeros = {entry.name: np.zeros((1, *entry.shape), entry.dtype) for entry in task_format.inputs}
    features = encode_observations(task_format.inputs, zeros)
    actions = encode_actions(task_format.actions, task_format.actions.create_zeros(1))
    return features.shape[1], create_model_inputs(features, actions, features, actions).shape[1]


def _encode_input(entry: Input, array: np.ndarray) -> np.ndarray:
    if entry.kind == "categories":
        return _encode_one_hot(array - np.array(entry.low, np.int64), entry.category_counts)
    if entry.kind == "vector":
        return array.astype(np.float64)
    images = (array[:, -1:] if entry.stacked else array).astype(np.float32)
    # Polynomial moments are linear in an object's position, which pooled pixels are not.
    order = max(isqrt(_MAX_FEATURE_COUNT // images.shape[1]), 2)
    height, width = images.shape[2:]
    moments = _get_polynomials(height, order).T @ images @ _get_polynomials(width, order)
    return np.asarray(moments.reshape(len(array), -1), np.float64)


def _encode_one_hot(indices: np.ndarray, counts: Sequence[int]) -> np.ndarray:
    sizes = np.minimum(counts, _MAX_FEATURE_COUNT)
    encoded = np.zeros((len(indices), sizes.sum()))
    np.put_along_axis(encoded, indices % sizes + (sizes.cumsum() - sizes), 1, axis=1)
    return _reduce_columns(encoded)


def _reduce_columns(array: np.ndarray) -> np.ndarray:
    """Sum the columns whose indices are equal modulo the maximum feature count."""
    row_count, size = array.shape
    if size <= _MAX_FEATURE_COUNT:
        return array
    remainder = size % _MAX_FEATURE_COUNT
    sums: np.ndarray = array[:, remainder:].reshape(row_count, -1, _MAX_FEATURE_COUNT).sum(axis=1)
    sums[:, :remainder] += array[:, :remainder]
    return sums


@lru_cache
def _get_identity_matrix(size: int) -> np.ndarray:
    return np.eye(size)


@lru_cache
def _get_polynomials(length: int, order: int) -> np.ndarray:
    positions = np.linspace(-1, 1, length)
    return np.polynomial.legendre.legvander(positions, order - 1).astype(np.float32)
