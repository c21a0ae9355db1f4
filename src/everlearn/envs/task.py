"""The definition of a task: an env and its arguments."""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import cached_property, partial
from math import inf
from typing import Annotated, Any, Literal

import gymnasium as gym
import msgspec
import numpy as np
from gymnasium.envs.registration import EnvSpec

from everlearn.core.errors import UsageError, prefix_errors
from everlearn.core.formats import TaskFormat
from everlearn.core.imports import resolve_reference
from everlearn.core.settings import PositiveInt
from everlearn.core.validation import validate_value
from everlearn.envs.construction import apply_wrappers, create_base_env
from everlearn.envs.format_inference import read_task_format
from everlearn.envs.identity.binding import Binding
from everlearn.envs.identity.code_digest import compute_code_digest
from everlearn.envs.identity.fingerprint import compute_fingerprint, truncate_fingerprint
from everlearn.envs.identity.redaction import normalize_definition, recover_kwargs, redact_kwargs
from everlearn.envs.isolation.global_rng import IsolatedGlobalRng
from everlearn.envs.isolation.probing import EnvTraits, probe_env
from everlearn.envs.registry import (
    allows_many_instances,
    find_spec,
    has_suite_entry_point,
    is_atari,
)
from everlearn.envs.timing import EnvTiming
from everlearn.envs.wrappers import Env, RawObservationInfo

_FACTORY_PATTERN = re.compile(r"[\w.]+:[\w.]+")
_ARGUMENT_TYPES: dict[str, Any] = {
    "name": Annotated[str, msgspec.Meta(min_length=1, max_length=200)],
    "max_episode_steps": PositiveInt | None,
    "hide": tuple[int, ...],
    "shift_actions": int,
    "discretize": Annotated[int, msgspec.Meta(ge=2)] | None,
    "memory": Literal["none", "reservoir"],
    "action_mask": bool,
    "input_names": tuple[str, ...],
    "action_names": tuple[str, ...],
    "score_range": tuple[float, float] | None,
}
METADATA_FIELDS = ("name", "success", "score_range", "input_names", "action_names")
"""The arguments that describe a task without changing it."""


@dataclass(frozen=True)
class Task:
    """A named env, with the transformations of its observations and actions.

    The values that `env` and `kwargs` refer to are bound when the task is constructed. A list or
    an object that the env writes to stays shared.

    Args:
        env: A Gymnasium id (or `module:Id-v0`), a callable that returns a new env, or
            `module:factory`. The callable may return a Gymnasium `VectorEnv` or a
            Stable-Baselines3 `VecEnv`.
        name: The task's name within an agent. Defaults to the id or the callable's name.
        kwargs: Keyword arguments for the env.
        max_episode_steps: A time limit in steps, which overrides that of the id.
        observe: `"pixels"` (the default), `"ram"` or `"both"` on Atari. For a Dict observation,
            the keys to keep.
        hide: Indices of the entries to remove from a vector observation.
        shift_actions: With k, the env receives action a + k, modulo the action count.
        discretize: With n, each continuous action entry is replaced by n evenly spaced values.
        memory: `"reservoir"` conditions the policy on the episode's earlier observations.
        success: The success criterion of an episode: a minimum return, `"terminated"` (it reached
            a terminal state), `"truncated"` (it reached the time limit) or `"last_step"` (the
            env's `info["success"]` or `info["is_success"]` is true at its last step). Defaults to
            that flag at any step.
        action_mask: Whether to select only the actions that `info["action_mask"]` allows.
        input_names: A name for each entry of the observation, excluding images.
        action_names: A name for each discrete action, or for each entry of a continuous action.
            Transfer between tasks matches inputs and actions by name.
        score_range: The returns that metrics normalise to 0 and 1.
    """

    env: str | Callable[..., Any]
    name: str = ""
    _: KW_ONLY
    kwargs: Mapping[str, Any] = field(default_factory=dict, hash=False)
    max_episode_steps: int | None = None
    observe: Literal["pixels", "ram", "both"] | Sequence[str] | None = None
    hide: Sequence[int] = ()
    shift_actions: int = 0
    discretize: int | None = None
    memory: Literal["none", "reservoir"] = "none"
    success: float | Literal["terminated", "truncated", "last_step"] | None = None
    action_mask: bool = False
    input_names: Sequence[str] = ()
    action_names: Sequence[str] = ()
    score_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.env, gym.Env) or not (isinstance(self.env, str) or callable(self.env)):
            raise UsageError(
                f"A task needs an id or a callable that makes a new env, not {self.env!r}. "
                "Pass the env's class, or `lambda: make_my_env()`."
            )
        set_field = partial(object.__setattr__, self)
        set_field("name", self.name or _get_default_name(self.env))
        if not isinstance(self.kwargs, Mapping | None):
            raise UsageError(f"kwargs must be a mapping of names to values, not {self.kwargs!r}.")
        # The env receives the user's objects. NumPy scalars are converted, to be serializable.
        kwargs = dict(self.kwargs or {})
        set_field(
            "kwargs", {k: v.item() if isinstance(v, np.generic) else v for k, v in kwargs.items()}
        )
        if (
            "max_episode_steps" in self.kwargs
            and isinstance(self.env, str)
            and self.max_episode_steps
        ):
            raise UsageError("max_episode_steps is given twice. Remove it from kwargs.")
        for key in ("hide", "input_names", "action_names"):
            set_field(key, () if getattr(self, key) is None else getattr(self, key))
        for key, annotation in _ARGUMENT_TYPES.items():
            set_field(key, validate_value(key, getattr(self, key), annotation))
        set_field("hide", tuple(sorted(set(self.hide))))
        if isinstance(self.observe, str):
            with prefix_errors('For the keys of a Dict, give a list such as observe=["image"]'):
                validate_value("observe", self.observe, Literal["pixels", "ram", "both"])
        elif self.observe is not None:
            keys = validate_value(
                "observe", self.observe, Annotated[list[str], msgspec.Meta(min_length=1)]
            )
            set_field("observe", tuple(sorted(set(keys))))
        if self.score_range and not -inf < self.score_range[0] < self.score_range[1] < inf:
            raise UsageError(f"score_range must be finite, with low < high: {self.score_range}.")
        if self.success is not None:
            criterion_type = (
                Literal["terminated", "truncated", "last_step"]
                if isinstance(self.success, str)
                else float
            )
            set_field("success", validate_value("success", self.success, criterion_type))
        # These are cached now, before a loop or the env changes what they refer to.
        _ = self.definition, self._object_digest, self._binding, self._timing

    def make_env(self) -> Env:
        """Create a new env with the task's arguments applied.

        Returns:
            The env whose observations and actions the task's policy uses. It has only the
            wrappers that the arguments require. Of a vector env, it is the first sub-env.
        """
        return self._make_wrapped_env(is_isolated=False)

    def make_isolated_env(self, with_raw_observation: bool = False) -> Env:
        """Create an env as training and evaluation do.

        Args:
            with_raw_observation: Whether `info` holds the observation before `observe` and `hide`.

        Returns:
            An env like that of `make_env`, with its own state of the global random generators,
            which `reset` seeds. If the callable returns a prebuilt env, `close` leaves it open.
        """
        return self._make_wrapped_env(is_isolated=True, with_raw_observation=with_raw_observation)

    @cached_property
    def format(self) -> TaskFormat:
        """The task's inputs and actions. The first access creates an env and validates `reset`."""
        with closing(self.make_isolated_env()) as env, prefix_errors(f"Task {self.name!r}"):
            return read_task_format(
                env,
                is_atari=self.is_atari,
                has_memory=self.memory != "none",
                is_masked=self.action_mask,
                is_discretized=bool(self.discretize),
                step_limit=self.max_episode_steps,
                hidden_indices=self.hide,
                input_names=self.input_names,
                action_names=self.action_names,
            )

    @cached_property
    def traits(self) -> EnvTraits:
        """The state that the env keeps across episodes. The first access probes the env."""
        if self.allows_many_instances:
            return EnvTraits()
        return probe_env(self.make_isolated_env, self.format.masked)

    def read_as(self, task_format: TaskFormat) -> "Task":
        """Copy this task with another format.

        Args:
            task_format: The format in which an agent learned the task.
        """
        task = copy.copy(self)
        # This depends on the env's methods, and older agents do not store it.
        task_format = msgspec.structs.replace(
            task_format, goal_conditioned=self.format.goal_conditioned
        )
        vars(task).update(format=task_format, traits=self.traits)
        return task

    @cached_property
    def definition(self) -> dict[str, str]:
        """The arguments that identify the task, as text that is equal across processes."""
        values = self._get_non_default_arguments()
        for key in METADATA_FIELDS:
            values.pop(key, None)
        if self.observe == "pixels":
            del values["observe"]
        return normalize_definition(
            {k: truncate_fingerprint(compute_fingerprint(v)) for k, v in values.items()}
        )

    @cached_property
    def code_digest(self) -> str | None:
        """A hash of the user's code behind the env and `kwargs`, or None if there is none."""
        id_digest = (
            compute_code_digest(self._resolve_env_source()) if isinstance(self.env, str) else None
        )
        return "".join(filter(None, [id_digest, self._object_digest])) or None

    @cached_property
    def _object_digest(self) -> str | None:
        """The part of `code_digest` that needs no import of the env's module."""
        return compute_code_digest([self.env if callable(self.env) else None, self.kwargs])

    @cached_property
    def _binding(self) -> Binding:
        return Binding(self.env, dict(self.kwargs))

    @cached_property
    def _timing(self) -> EnvTiming:
        return EnvTiming()

    def with_kwargs(self, **kwargs: Any) -> "Task":
        """Copy this task with its bound values.

        Args:
            **kwargs: Keyword arguments of the env to add or replace.
        """
        env, bound_kwargs = self._binding.restore_arguments()
        return replace(self, env=env, kwargs=bound_kwargs | kwargs)

    def with_observation(self, observe: str | Sequence[str] | None) -> "Task":
        """Copy this task with its bound values, and without `hide` and `input_names`.

        Args:
            observe: The copy's `observe`. None is the whole observation, on Atari too.
        """
        env, kwargs = self._binding.restore_arguments()
        observe = "both" if observe is None and self.is_atari else observe
        return replace(self, env=env, kwargs=kwargs, observe=observe, hide=(), input_names=())

    def recover_redacted_kwargs(self) -> "Task":
        """Return the original of a task that was constructed from `portable_arguments`."""
        return self.with_kwargs(**recover_kwargs(self.kwargs, self._resolve_env_source()))

    @property
    def portable_arguments(self) -> dict[str, Any] | None:
        """The arguments that rebuild this task from JSON, or None if it needs Python objects.

        Strings in the `kwargs` of a user's env may be secret, and are replaced by their hashes.
        """
        if not isinstance(self.env, str):
            return None
        _, bound_kwargs = self._binding.restore_arguments()
        try:
            kwargs = msgspec.json.decode(msgspec.json.encode(bound_kwargs))
            if kwargs != bound_kwargs:
                return None
        except (TypeError, ValueError):
            return None
        if not kwargs:
            return self._get_non_default_arguments()
        source = self._resolve_env_source()
        is_public = isinstance(source, EnvSpec) and has_suite_entry_point(source)
        return self._get_non_default_arguments() | {
            "kwargs": kwargs if is_public else redact_kwargs(kwargs)
        }

    @property
    def is_atari(self) -> bool:
        """Whether this is an Atari id, which gets the standard preprocessing."""
        source = self._resolve_env_source()
        return isinstance(source, EnvSpec) and is_atari(source)

    @property
    def allows_many_instances(self) -> bool:
        """Whether the env's suite supports concurrent instances."""
        source = self._resolve_env_source()
        return isinstance(source, EnvSpec) and allows_many_instances(source)

    @property
    def names_a_factory(self) -> bool:
        """Whether the env is given as `module:factory`."""
        return isinstance(self.env, str) and bool(_FACTORY_PATTERN.fullmatch(self.env))

    def succeeded(
        self, episode_return: float, terminated: bool, reported: bool | None
    ) -> bool | None:
        """Return whether an episode is a success, or None if no criterion applies.

        Args:
            episode_return: The sum of the episode's rewards.
            terminated: Whether the episode reached a terminal state.
            reported: The success flag in the env's `info`, which is used if `success` is None or
                `"last_step"`.
        """
        if self.success is None or self.success == "last_step":
            return reported
        if isinstance(self.success, str):
            return terminated == (self.success == "terminated")
        return episode_return >= self.success

    def _get_non_default_arguments(self) -> dict[str, Any]:
        """Return the non-default arguments, so that a new parameter changes no definition."""
        defaults: dict[str, Any] = {entry.name: entry.default for entry in fields(self)}
        defaults["kwargs"] = {}
        return {key: getattr(self, key) for key in defaults if getattr(self, key) != defaults[key]}

    def _resolve_env_source(self) -> EnvSpec | Callable[..., Env]:
        if not isinstance(self.env, str):
            return self.env
        if not self.names_a_factory:
            return find_spec(self.env)
        factory: Callable[..., Env] = resolve_reference(self.env)
        return factory

    def _make_wrapped_env(self, is_isolated: bool, with_raw_observation: bool = False) -> Env:
        has_both = with_raw_observation and self.is_atari

        def make_base_env(factory: str | Callable[..., Env], kwargs: dict[str, Any]) -> Env:
            source = factory if callable(factory) else self._resolve_env_source()
            observe = self.observe if isinstance(self.observe, str) else None
            observe = "both" if has_both else observe
            return create_base_env(source, kwargs, observe, self.max_episode_steps, is_isolated)

        with prefix_errors(f"Task {self.name!r}"):
            # The suites that allow many instances draw only from their own generators.
            if self.allows_many_instances:
                env = self._binding.make_env(make_base_env)
            else:
                isolated_env = IsolatedGlobalRng(partial(self._binding.make_env, make_base_env))
                env = isolated_env if is_isolated else isolated_env.env
            if with_raw_observation:
                entry = self.format.inputs[0]
                env = RawObservationInfo(env, entry.name if has_both and not entry.path else None)
            keys = self.observe if isinstance(self.observe, tuple) else None
            return apply_wrappers(env, keys, self.hide, self.discretize, self.shift_actions)


def get_timing(task: Task) -> EnvTiming:
    """Return what has been measured of the task's envs. Copies from `read_as` share it."""
    return task._timing


def get_env_source(task: Task) -> tuple[Any, dict[str, Any]]:
    """Return the callable or `EnvSpec`, and the keyword arguments, that create the task's envs."""
    env, kwargs = task._binding.restore_arguments()
    return env if callable(env) else task._resolve_env_source(), kwargs


def _get_default_name(env: Any) -> str:
    if isinstance(env, str):
        return env
    while isinstance(env, partial):
        env = env.func
    return str(getattr(env, "__name__", type(env).__name__))
