"""Creating an env from a task's arguments."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import TimeLimit

from everlearn.core.errors import UsageError, create_unknown_name_error
from everlearn.core.imports import resolve_reference
from everlearn.envs import wrappers
from everlearn.envs.isolation.ownership import call_factory
from everlearn.envs.registry import is_atari, is_minatar
from everlearn.envs.vector import FirstSubEnv, is_vector_env
from everlearn.envs.wrappers import Env


def create_base_env(
    source: EnvSpec | Callable[..., Env],
    kwargs: dict[str, Any],
    observe: str | None,
    step_limit: int | None,
    tracks_ownership: bool,
) -> Env:
    """Create the env with its time limit and its suite's preprocessing.

    With `tracks_ownership`, a prebuilt env that `source` returns is wrapped to stay open.
    """
    if observe and not (isinstance(source, EnvSpec) and is_atari(source)):
        raise UsageError(
            f"observe={observe!r} applies to Atari ids only; remove it, or list a Dict's keys."
        )
    try:
        if not isinstance(source, EnvSpec):
            env = call_factory(source, kwargs) if tracks_ownership else source(**kwargs)
            env = FirstSubEnv(env) if is_vector_env(env) else env
            if isinstance(env, FirstSubEnv):
                limits = filter(None, [step_limit, env.adapter.find_step_limit()])
                step_limit = min(limits, default=None)
        elif is_atari(source):
            from everlearn.envs.atari import AtariPreprocessing

            env = AtariPreprocessing(source, observe, kwargs)
            step_limit = step_limit or source.max_episode_steps
        else:
            options = {"disable_env_checker": True, "max_episode_steps": step_limit, **kwargs}
            env = gym.make(source, **options)
            return wrappers.StickyActionReset(env) if is_minatar(source) else env
    except UsageError:
        raise
    except Exception as error:
        raise _create_construction_error(error, source) from error
    if not isinstance(env, gym.Env):
        raise UsageError(
            f"The callable must return a gymnasium.Env or a vector env, not {type(env)}."
        )
    return TimeLimit(env, step_limit) if step_limit else env


def apply_wrappers(
    env: Env,
    keys: Sequence[str] | None,
    hidden_indices: Sequence[int],
    level_count: int | None,
    action_shift: int,
) -> Env:
    """Apply `observe`, `hide`, `discretize` and `shift_actions`. Close `env` if one is invalid."""
    try:
        if keys:
            env = wrappers.select_keys(env, keys)
        if hidden_indices:
            env = wrappers.hide_entries(env, hidden_indices)
        if level_count:
            env = wrappers.discretize_actions(env, level_count)
        if action_shift:
            env = wrappers.ShiftedActions(env, action_shift)
    except UsageError:
        env.close()
        raise
    return env


def _create_construction_error(
    error: Exception, source: EnvSpec | Callable[..., Env]
) -> UsageError:
    if unexpected := re.search(r"unexpected keyword argument '(\w+)'", str(error)):
        creator = (source.entry_point if isinstance(source, EnvSpec) else source) or ""
        parameters = inspect.signature(
            resolve_reference(creator) if isinstance(creator, str) else creator
        )
        if unexpected[1] not in parameters.parameters:
            return create_unknown_name_error("key in kwargs", unexpected[1], parameters.parameters)
    return UsageError(f"The env could not be made. {type(error).__name__}: {error}")
