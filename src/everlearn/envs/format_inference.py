"""Deriving a task's format from its env: inputs, actions, their names and the step limit."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from gymnasium.wrappers import TimeLimit
from msgspec.structs import replace

from everlearn.core.actions import ActionFormat, Actions, MultiActions
from everlearn.core.errors import UsageError
from everlearn.core.formats import Input, TaskFormat
from everlearn.envs.goals import is_goal_conditioned
from everlearn.envs.spaces import extract_input, extract_mask, read_actions, read_inputs
from everlearn.envs.wrappers import Env, iterate_layers


def read_task_format(
    env: Env,
    *,
    is_atari: bool,
    has_memory: bool,
    is_masked: bool,
    is_discretized: bool,
    step_limit: int | None,
    hidden_indices: Sequence[int],
    input_names: Sequence[str],
    action_names: Sequence[str],
) -> TaskFormat:
    """Read the spaces of `env`, and validate the result of one `reset` against them."""
    if not (hasattr(env, "observation_space") and hasattr(env, "action_space")):
        raise UsageError("The env must define observation_space and action_space.")
    inputs = tuple(read_inputs(env.observation_space))
    if not inputs:
        raise UsageError("The env's observation space is empty.")
    actions = read_actions(env.action_space)
    try:
        observation, info = env.reset(seed=0)
    except Exception as error:
        raise UsageError(
            f"reset(seed=0) must return (observation, info), but failed: {error!r}"
        ) from error
    for entry in inputs:
        extract_input(observation, entry)
    if is_masked:
        extract_mask(info, actions)
    original_size = env.get_wrapper_attr("entries_before_hiding") if hidden_indices else 0
    if is_atari:
        # Shifted actions keep their names, so that transfer does not undo the shift.
        action_names = action_names or env.get_wrapper_attr("action_names")
        observation_type = env.get_wrapper_attr("observation_type")
        names = ["pixels", "ram"] if observation_type == "both" else [observation_type]
        inputs = tuple(
            replace(entry, name=name, stacked=name == "pixels")
            for entry, name in zip(inputs, names, strict=True)
        )
    return TaskFormat(
        inputs,
        actions,
        is_atari,
        has_memory,
        step_limit or _find_step_limit(env),
        is_masked,
        _resolve_input_names(inputs, input_names, hidden_indices, original_size),
        _resolve_action_names(actions, action_names),
        env.get_wrapper_attr("discretized_space") if is_discretized else None,
        is_goal_conditioned(env, observation),
    )


def _find_step_limit(env: Env) -> int | None:
    limits = (
        layer._max_episode_steps
        if isinstance(layer, TimeLimit)
        else vars(layer).get("atari_step_limit")
        for layer in iterate_layers(env)
    )
    return min(filter(None, limits), default=None)


def _resolve_input_names(
    inputs: Sequence[Input], names: Sequence[str], hidden_indices: Sequence[int], original_size: int
) -> tuple[str, ...]:
    """Return the name of each non-image entry, or none if the default names apply.

    `names` may include those of the hidden entries.
    """
    visible_size = sum(entry.shape[0] for entry in inputs if entry.kind != "image")
    if hidden_indices and len(names) != visible_size:
        all_names = _validate_names("input_names", names, original_size)
        all_names = all_names or tuple(inputs[0].entry_names(original_size))
        return tuple(np.delete(all_names, hidden_indices).tolist())
    return _validate_names("input_names", names, visible_size)


def _resolve_action_names(actions: ActionFormat, names: Sequence[str]) -> tuple[str, ...]:
    """Validate `names` against the number of actions or action entries. Dict keys are defaults."""
    if isinstance(actions, Actions):
        return _validate_names("action_names", names, actions.count)
    if group := actions.group:
        key_names = group.list_entry_names()
        default_names = tuple(key_names) if group.has_keys else ()
        return _validate_names("action_names", names, len(key_names)) or default_names
    entries = actions.sizes if isinstance(actions, MultiActions) else actions.low
    return _validate_names("action_names", names, len(entries))


def _validate_names(argument: str, names: Sequence[str], expected_count: int) -> tuple[str, ...]:
    if names and len(names) != expected_count:
        raise UsageError(f"{argument} has {len(names)} names, and the env needs {expected_count}.")
    for name, occurrences in Counter(names).items():
        if occurrences > 1:
            raise UsageError(
                f"{argument} has {name!r} {occurrences} times. Give each its own name."
            )
    return tuple(names)
