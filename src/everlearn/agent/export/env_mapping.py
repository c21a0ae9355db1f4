"""How a task's `hide`, `discretize` and `shift_actions` map its policy to the unwrapped env."""

import json
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

import numpy as np

from everlearn.agent.task_record import TaskRecord
from everlearn.core.actions import Actions
from everlearn.core.errors import prefix_errors
from everlearn.envs.task import Task
from everlearn.envs.wrappers import list_discretized_actions


class EnvMapping(NamedTuple):
    """Each field is None where the task changes nothing."""

    observation_indices: list[int] | None
    """The entries of the env's observation that the policy receives."""
    mask_indices: list[int] | None
    """The index in the env's action mask of each of the policy's actions."""
    env_actions: np.ndarray | None
    """The env's action for each of the policy's actions."""


def read_env_mapping(record: TaskRecord, get_task: Callable[[], Task]) -> EnvMapping:
    """Read the mapping from what the agent stores. `get_task` is called only for what it lacks."""
    task_format = record.preprocessor.format
    observation_indices = mask_indices = env_actions = None
    if "hide" in record.definition:
        hidden = _read_argument(record, "hide", get_task)
        size = _infer_observation_size(hidden, task_format.inputs[0].env_shape[0])
        if size is None:
            with (
                prefix_errors("Export needs the size of the env's observation for hide"),
                closing(get_task().make_isolated_env()) as env,
            ):
                size = env.get_wrapper_attr("entries_before_hiding")
        observation_indices = np.delete(np.arange(size), hidden).tolist()
    if "discretize" in record.definition:
        if (space := task_format.discretized_space) is None:
            with (
                prefix_errors("Export needs the env's action bounds for discretize"),
                closing(get_task().make_isolated_env()) as env,
            ):
                space = env.get_wrapper_attr("discretized_space")
        env_actions = list_discretized_actions(
            space, _read_argument(record, "discretize", get_task)
        )
    if "shift_actions" in record.definition:
        actions = task_format.actions
        assert isinstance(actions, Actions)
        shift = _read_argument(record, "shift_actions", get_task)
        indices = np.roll(np.arange(actions.count, dtype=np.int64), -shift)
        mask_indices = indices.tolist()
        env_actions = indices + actions.start if env_actions is None else env_actions[indices]
    return EnvMapping(observation_indices, mask_indices, env_actions)


def _read_argument(record: TaskRecord, name: str, get_task: Callable[[], Task]) -> Any:
    if record.arguments is not None:
        return record.arguments[name]
    with suppress(json.JSONDecodeError):  # A definition truncates long values.
        return json.loads(record.definition[name])
    with prefix_errors(f"Export needs the value of {name}"):
        return getattr(get_task(), name)


def _infer_observation_size(hidden: Sequence[int], kept_count: int) -> int | None:
    """Return the size before hiding, or None if negative indices make it ambiguous."""
    sizes = [
        size
        for size in range(kept_count + 1, kept_count + len(hidden) + 1)
        if -size <= min(hidden) <= max(hidden) < size
        and size - len({index % size for index in hidden}) == kept_count
    ]
    return sizes[0] if len(sizes) == 1 else None
