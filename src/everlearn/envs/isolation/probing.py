"""Detecting state that an env keeps across episodes, which `reset(seed=...)` does not restore.

The probe opens one instance at a time. It takes steps only if resets show a sign of such state, or
if the env has a custom wrapper.
"""

import copy
import inspect
import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from gymnasium.wrappers import NormalizeObservation, NormalizeReward

from everlearn.core.errors import UsageError
from everlearn.envs.identity.bytecode import read_instructions
from everlearn.envs.identity.introspection import MISSING
from everlearn.envs.isolation.global_rng import IsolatedGlobalRng
from everlearn.envs.isolation.ownership import NEW_ENV_HINT, is_reused
from everlearn.envs.isolation.sampling import sample_action
from everlearn.envs.vector import FirstSubEnv, VectorTraits
from everlearn.envs.wrappers import Env, iterate_layers

PROBE_STEP_LIMIT = 32
"""The maximum length of a probe episode."""

# The first two seeds show whether the seed matters, and the rest whether an episode repeats.
_SEEDS = (1, 2, 0, 0, 0, 0, 0)
_OTHER_SEEDS = (3, 4, *_SEEDS[2:])
_GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random)

# An episode's serialized observations and rewards.
_Trace = list[bytes]


class EnvTraits(NamedTuple):
    """The state that an env keeps across episodes."""

    has_episode_sequence: bool = False
    """Whether every new instance plays one sequence of episodes that the seed does not select."""
    normalizing_wrapper: str | None = None
    """The class name of a wrapper that keeps running statistics."""
    vector: VectorTraits | None = None
    """Set if the task's callable returns a vector env."""


def probe_env(make_env: Callable[[], Env], is_masked: bool) -> EnvTraits:
    """Observe new instances from `make_env`, one at a time."""
    with closing(make_env()) as env:
        if isinstance(env.unwrapped, FirstSubEnv):
            adapter = env.unwrapped.adapter
            return EnvTraits(False, adapter.find_normalizing_wrapper(), adapter.traits)
        if is_reused(env):
            _require_reusable(env, is_masked)
        layers = list(iterate_layers(env))
        for layer in layers:
            if isinstance(layer, NormalizeObservation | NormalizeReward) and (
                layer.update_running_mean
            ):
                return EnvTraits(normalizing_wrapper=type(layer).__name__)
        custom_wrappers = [
            type(layer).__name__
            for layer in layers[:-1]
            if not type(layer).__module__.startswith(("gymnasium.", "everlearn."))
        ]
        markers = _mark_counters(env.unwrapped)
        traces, generators, numbers = [], [], []
        for seed in _SEEDS:
            traces += _record_traces(env, [seed], 0, is_masked)
            generators.append(_serialize_attributes(layers, _GENERATOR_TYPES))
            numbers.append(_serialize_attributes(layers, (int, float, np.int64, np.float64)))
        has_cursor = any(
            value is markers.get(name, MISSING) or isinstance(value, Iterator)
            for name, value in vars(env.unwrapped).items()
        )
    is_start_constant = _are_equal(traces)
    # A generator or a scenario index may take effect too late for a probe episode to show it.
    has_unseeded_generator = bool(generators[0] & generators[1]) or not _are_equal(generators[2:])
    has_unseeded_state = has_unseeded_generator or (
        is_start_constant and not _are_equal(numbers[2:])
    )
    may_advance_in_step = is_start_constant and has_cursor
    if _are_equal(traces[2:]) and not (
        may_advance_in_step or has_unseeded_state or custom_wrappers
    ):
        return EnvTraits()

    def record_new_instance(seeds: Sequence[int], limit: int = PROBE_STEP_LIMIT) -> list[_Trace]:
        with closing(make_env()) as env:
            return _record_traces(env, seeds, limit, is_masked)

    traces = record_new_instance(_SEEDS)
    if _are_equal(traces[2:]):
        return EnvTraits(has_episode_sequence=has_unseeded_state)
    if record_new_instance(_SEEDS) != traces:  # Instances differ, so they duplicate nothing.
        return EnvTraits()
    if custom_wrappers and not has_unseeded_generator and traces[-1] != traces[-2]:
        # Statistics depend on the values of earlier episodes, and a sequence only on their
        # lengths. Two histories of equal length distinguish them.
        limit = min(map(len, traces[:2] + record_new_instance(_OTHER_SEEDS[:2]))) - 1
        last_traces = [record_new_instance(seeds, limit)[-1] for seeds in (_SEEDS, _OTHER_SEEDS)]
        if not _are_equal(last_traces) and _is_base_env_repeatable(make_env, is_masked):
            return EnvTraits(normalizing_wrapper=" or ".join(custom_wrappers))
    return EnvTraits(has_episode_sequence=True)


class _MarkedInt(int):
    """An integer whose identity shows whether its attribute has been assigned since."""


def _mark_counters(env: Env) -> dict[str, object]:
    """Mark the integer attributes that a method assigns. Those that reset() leaves are cursors."""
    assigned_names = {
        instruction.argument
        for env_class in type(env).__mro__
        for name, method in vars(env_class).items()
        if inspect.isfunction(method) and name != "__init__"
        for instruction in read_instructions(method.__code__)
        if instruction.name == "STORE_ATTR"
    }
    markers: dict[str, object] = {
        name: _MarkedInt(value)
        for name, value in vars(env).items()
        if name in assigned_names and type(value) is int
    }
    vars(env).update(markers)
    return markers


def play_random_episode(env: Env, seed: int, step_limit: int, is_masked: bool) -> Iterator[Any]:
    """Yield the first observation, then each (observation, reward). `seed` fixes the actions."""
    observation, info = env.reset(seed=seed)
    yield observation
    if not step_limit:
        return
    action_space = copy.deepcopy(env.action_space)
    action_space.seed(seed)
    for _ in range(step_limit):
        action = sample_action(action_space, info["action_mask"] if is_masked else None)
        observation, reward, terminated, truncated, info = env.step(action)
        yield observation, reward
        if terminated or truncated:
            return


def _record_traces(
    env: Env, seeds: Sequence[int], step_limit: int, is_masked: bool
) -> list[_Trace]:
    traces: list[_Trace] = []
    for seed in seeds:
        traces.append([])
        try:
            traces[-1].extend(
                map(_serialize_value, play_random_episode(env, seed, step_limit, is_masked))
            )
        except Exception as error:  # Training reports an env's failure, with its context.
            traces[-1].append(type(error).__name__.encode())
    return traces


def _serialize_value(value: Any) -> bytes:
    if isinstance(value, dict):
        value = tuple(value.values())
    if isinstance(value, tuple):
        return b"".join(map(_serialize_value, value))
    return np.asarray(value).tobytes()


def _are_equal(values: Sequence[object]) -> bool:
    return all(value == values[0] for value in values)


def _is_base_env_repeatable(make_env: Callable[[], Env], is_masked: bool) -> bool:
    with closing(make_env()) as env:
        base_env = IsolatedGlobalRng(lambda: env.unwrapped)
        return _are_equal(_record_traces(base_env, _SEEDS[2:], PROBE_STEP_LIMIT, is_masked))


def _require_reusable(env: Env, is_masked: bool) -> None:
    try:
        list(play_random_episode(env, 0, 1, is_masked))
    except Exception as error:
        raise UsageError(
            f"The task's callable returned the same env twice, and after close() it failed with "
            f"{error!r}. {NEW_ENV_HINT}"
        ) from error


def _serialize_attributes(layers: Sequence[Env], types: tuple[type, ...]) -> set[object]:
    """Return the names and pickled values of the attributes of `layers` with one of `types`."""
    return {
        (name, pickle.dumps(value))
        for layer in layers
        for name, value in vars(layer).items()
        if type(value) in types
    }
