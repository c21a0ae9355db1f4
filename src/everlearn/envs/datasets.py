"""Reading and validating a user's episodes: a Minari dataset, or dicts with Minari's keys."""

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import Any

import numpy as np

from everlearn.core.action_groups import ActionGroup
from everlearn.core.actions import ActionFormat, ContinuousActions, get_action_group
from everlearn.core.env_step import Observations, RecordedEpisode
from everlearn.core.errors import UsageError, prefix_errors
from everlearn.core.formats import MASK
from everlearn.core.imports import require_extra
from everlearn.envs.batched import SerialEnv
from everlearn.envs.spaces import extract_input, extract_mask
from everlearn.envs.task import Task

MAX_DATASET_STEPS = 10_000_000
# The default clip_obs of VecNormalize.
_NORMALIZATION_CLIP = 10.0
_KEYS = ("observations", "actions", "rewards", "terminations", "truncations")


def read_dataset(dataset: Any, task: Task) -> list[RecordedEpisode]:
    """Return the episodes in the task's format, or raise a `UsageError` that names the fault."""
    if isinstance(dataset, str):
        dataset = _load_minari_dataset(dataset)
    if hasattr(dataset, "iterate_episodes"):
        _require_step_count(dataset.total_steps)
        dataset = dataset.iterate_episodes()
    if isinstance(dataset, Mapping) or not isinstance(dataset, Iterable):
        raise UsageError(
            "dataset must be a Minari dataset, its id, or a list with a dict for each episode, "
            f"not a {type(dataset).__name__}."
        )
    episodes, step_count = [], 0
    for index, episode in enumerate(dataset):
        with prefix_errors(f"Episode {index} of the dataset"):
            episodes.append(_read_episode(episode, task))
        _require_step_count(step_count := step_count + len(episodes[-1].rewards))
    if not episodes:
        raise UsageError("dataset has no episodes.")
    _require_unnormalized_observations(episodes, task)
    return episodes


def compute_dataset_digest(episodes: Iterable[RecordedEpisode], prefix: str = "") -> str:
    """Hash `prefix` and the contents of `episodes`."""
    digest = hashlib.sha256(prefix.encode())
    for episode in episodes:
        for array in (*episode.observations.values(), episode.actions, episode.rewards):
            digest.update(array.tobytes())
        digest.update(bytes([episode.terminated]))
    return digest.hexdigest()


def _load_minari_dataset(dataset_id: str) -> Any:
    require_extra("minari", "A Minari dataset", "minari")
    import minari

    try:
        return minari.load_dataset(dataset_id)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"The Minari dataset {dataset_id!r} could not be loaded: {error}"
        ) from None


def _require_step_count(step_count: int) -> None:
    if step_count > MAX_DATASET_STEPS:
        raise UsageError(f"dataset has more than {MAX_DATASET_STEPS:,} steps. Pass fewer episodes.")


def _require_unnormalized_observations(episodes: list[RecordedEpisode], task: Task) -> None:
    """Refuse a vector that looks standardised, if the env's first observation is far from it."""
    ranges = {}
    for entry in task.format.inputs:
        if entry.kind == "vector":
            arrays = [episode.observations[entry.name] for episode in episodes]
            low = np.min([array.min(0) for array in arrays], 0).astype(float)
            high = np.max([array.max(0) for array in arrays], 0).astype(float)
            is_centered = (low == high) | ((low < 0) & (high > 0))
            if is_centered.all() and np.abs([low, high]).max() <= _NORMALIZATION_CLIP:
                ranges[entry.name] = low, high
    if not ranges:
        return
    with closing(SerialEnv(task, task.format, 1)) as env:
        observations = env.reset_envs([range(1)])
    for name, (low, high) in ranges.items():
        values = observations[name][0].astype(float)
        is_far = (high - low >= 1) & (np.abs(values) > 2 * _NORMALIZATION_CLIP)
        if is_far.any():
            index = is_far.argmax()
            raise UsageError(
                f"The dataset's observations look normalised: entry {index} of {name!r} ranges "
                f"from {low[index]:.3g} to {high[index]:.3g}, but the env starts at "
                f"{values[index]:.3g}. Record them in the env's units. With VecNormalize, use "
                "get_original_obs() and get_original_reward()."
            )


def _read_episode(episode: Any, task: Task) -> RecordedEpisode:
    values = {
        key: episode.get(key) if isinstance(episode, Mapping) else getattr(episode, key, None)
        for key in (*_KEYS, "infos")
    }
    if missing_keys := [key for key in _KEYS if values[key] is None]:
        message = f"It has no {missing_keys[0]!r}. An episode is a dict with {', '.join(_KEYS)}."
        if isinstance(episode, Mapping) and "dones" in episode:
            message += " Split dones: truncations for time limits, and terminations for the rest."
        raise UsageError(message)
    rewards = _read_column(values, "rewards", None)
    terminations, truncations = (
        _read_column(values, key, len(rewards)) != 0 for key in ("terminations", "truncations")
    )
    if (early_ends := np.flatnonzero(terminations[:-1] | truncations[:-1])).size:
        raise UsageError(f"It ends at step {early_ends[0]}, before its last. Split it there.")
    observations = _read_observations(values["observations"], task, len(rewards) + 1)
    if task.format.masked:
        observations[MASK] = _read_masks(values["infos"], task.format.actions, len(rewards) + 1)
    actions = _read_actions(values["actions"], task.format.actions, len(rewards))
    if task.format.masked:
        _require_allowed_actions(actions, observations[MASK], task.format.actions)
    return RecordedEpisode(observations, actions, rewards, bool(terminations[-1]))


def _read_column(values: Mapping[str, Any], key: str, length: int | None) -> np.ndarray:
    try:
        array = np.asarray(values[key], float)
    except (TypeError, ValueError):
        raise UsageError(f"{key} must be numbers.") from None
    if not array.ndim or not array.size or array.size != len(array):
        raise UsageError(f"{key} must have one number for each step, not shape {array.shape}.")
    if length is not None and len(array) != length:
        raise UsageError(f"It has {len(array)} {key} and {length} rewards.")
    if not np.isfinite(array).all():
        raise UsageError(f"{key} holds NaN or infinity.")
    return array.ravel()


def _read_observations(observations: Any, task: Task, length: int) -> Observations:
    arrays = {}
    for entry in task.format.inputs:
        # Minari stores a Dict or a Tuple as one array for each of its entries.
        rows, path = observations, entry.path
        try:
            while path and isinstance(rows, Mapping | tuple):
                rows, path = rows[path[0]], path[1:]  # type: ignore[index]
            row_count = len(rows)
        except (LookupError, TypeError):
            raise UsageError(f"observations has no array {entry.name!r}.") from None
        if isinstance(rows, Mapping):
            raise UsageError("observations is a dict, but the task's observation is an array.")
        if row_count != length:
            raise UsageError(
                f"It has {row_count} observations and {length - 1} rewards. It needs one more "
                "observation than rewards: the one after the last step, which a Stable-Baselines3 "
                'VecEnv puts in info["terminal_observation"].'
            )
        if task.hide and np.shape(rows[0]) == (entry.shape[0] + len(task.hide),):
            rows = np.delete(rows, task.hide, axis=1)
        array = arrays[entry.name] = np.empty((length, *entry.shape), entry.dtype)
        for index, row in enumerate(rows):
            array[index] = extract_input(row, entry, path)
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise UsageError(f"{entry.name!r} holds NaN or infinity.")
    return arrays


def _read_actions(actions: Any, action_format: ActionFormat, length: int) -> np.ndarray:
    rows: Iterable[Any]
    if group := get_action_group(action_format):
        columns = [
            _read_action_array(
                values, f"actions[{part.name!r}]", (length, *part.shape), part.is_continuous
            )
            for part, values in zip(group.parts, _split_by_part(actions, group), strict=True)
        ]
        rows = (group.nest_values(iter(row)) for row in zip(*columns, strict=True))
    else:
        shape = (length, *getattr(action_format, "env_shape", ()))
        is_continuous = isinstance(action_format, ContinuousActions)
        rows = _read_action_array(actions, "actions", shape, is_continuous)
    try:
        return np.array([action_format.from_env(action) for action in rows])
    except UsageError as error:
        raise UsageError(f"Each action {error}") from None


def _split_by_part(actions: Any, group: ActionGroup) -> list[Any]:
    """Return each part's values at all steps, from Minari's nested arrays or a list of actions."""
    try:
        if isinstance(actions, Mapping | tuple) or not isinstance(actions, Iterable):
            return group.flatten_values(actions)
        steps = [group.flatten_values(action) for action in actions]
    except UsageError as error:
        raise UsageError(f"actions {error}") from None
    return [[step[index] for step in steps] for index in range(len(group.parts))]


def _read_action_array(
    values: Any, name: str, shape: tuple[int, ...], is_continuous: bool
) -> np.ndarray:
    try:
        array = np.asarray(values, float)
    except (TypeError, ValueError):
        raise UsageError(f"{name} must be numbers of shape {shape}.") from None
    if array.shape[:1] != shape[:1] or array.size != np.prod(shape):
        raise UsageError(f"{name} must have shape {shape}, not {array.shape}.")
    array = array.reshape(shape)
    return array if is_continuous or (array != array.round()).any() else array.astype(np.int64)


def _require_allowed_actions(
    actions: np.ndarray, masks: np.ndarray, action_format: ActionFormat
) -> None:
    assert not isinstance(action_format, ContinuousActions)
    columns = actions.reshape(len(actions), -1) + np.cumsum((0, *action_format.branches[:-1]))
    is_allowed = np.take_along_axis(masks[:-1], columns, axis=1).all(axis=1)
    if not is_allowed.all():
        raise UsageError(f"Its action_mask rules out the action at step {is_allowed.argmin()}.")


def _read_masks(infos: Any, action_format: ActionFormat, length: int) -> np.ndarray:
    masks = infos.get("action_mask") if isinstance(infos, Mapping) else None
    if masks is not None and get_action_group(action_format):
        masks = _list_rows(masks)
    if masks is None or len(masks) != length:
        raise UsageError('With action_mask, it needs infos["action_mask"] for each observation.')
    return np.array([extract_mask({"action_mask": mask}, action_format) for mask in masks])


def _list_rows(nested: Any) -> Any:
    """Convert Minari's dict or tuple of arrays to a list with a dict or tuple for each step."""
    if not isinstance(nested, Mapping | tuple):
        return nested if isinstance(nested, Iterable) else []
    if isinstance(nested, tuple):
        return list(zip(*map(_list_rows, nested), strict=False))
    return [dict(zip(nested, row, strict=True)) for row in _list_rows(tuple(nested.values()))]
