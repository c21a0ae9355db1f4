"""Gymnasium's `VectorEnv` and Stable-Baselines3's `VecEnv`, behind one interface.

A sub-env is one of the `num_envs` envs within a vector env. All of them step in every call.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple, final

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate
from gymnasium.wrappers import vector as vector_wrappers

from everlearn.core.actions import ContinuousActions
from everlearn.core.errors import UsageError
from everlearn.envs.isolation.sampling import sample_action
from everlearn.envs.spaces import read_actions

ResetMode = Literal["on request", "same step", "next step"]
Start = tuple[Any, dict[str, Any]]
"""An episode's first observation and `info`."""

_WRAPPERS_WITHOUT_PARTIAL_RESET = (vector_wrappers.NormalizeObservation,)


class VectorTraits(NamedTuple):
    """The size of a vector env, and when one of its sub-envs can start an episode."""

    env_count: int
    reset_mode: ResetMode


class SubEnvStep(NamedTuple):
    """The result of a step of one sub-env, as a single env would return it."""

    observation: Any
    reward: Any
    terminated: bool
    truncated: bool
    info: dict[str, Any]


def is_vector_env(env: object) -> bool:
    """Return whether `env` is a `VectorEnv`, or has the interface of a `VecEnv`."""
    return isinstance(env, VectorEnv) or all(
        hasattr(type(env), name) for name in ("step_async", "step_wait", "env_method", "seed")
    )


class VectorAdapter(ABC):
    """Steps a vector env with actions for some sub-envs, and splits the results by sub-env.

    Attributes:
        starts: For each sub-env that has not stepped since its reset, how its episode starts.
    """

    seeds_each_episode = False
    """Whether `reset_one` passes its seed on."""

    def __init__(
        self, env: Any, spaces: tuple[gym.Space[Any], gym.Space[Any]], reset_mode: ResetMode
    ) -> None:
        self.env = env
        self.traits = VectorTraits(int(env.num_envs), reset_mode)
        self.observation_space, self.action_space = spaces
        self.starts: dict[int, Start] = {}
        self._batched_space = batch_space(self.observation_space, env.num_envs)
        self._infos: list[dict[str, Any]] = []
        self._finished_indices: set[int] = set()
        self._idle_action_space = copy.deepcopy(self.action_space)

    def reset_all(self, seeds: Sequence[int]) -> None:
        """Reset every sub-env. Some vector envs derive all their seeds from the first."""
        self._idle_action_space.seed(seeds[0])
        observations, self._infos = self._reset_env(seeds)
        self.starts = dict(
            enumerate(zip(self._split_observations(observations), self._infos, strict=True))
        )
        self._finished_indices.clear()

    def reset_one(self, index: int, seed: int | None) -> None:
        """Reset one sub-env. This needs the reset mode "on request"."""
        observations, infos = self._reset_sub_env(index, seed)
        self._infos[index] = infos[index]
        self.starts[index] = self._split_observations(observations)[index], infos[index]
        self._finished_indices.discard(index)

    def step_all(self, actions: Mapping[int, Any]) -> list[SubEnvStep]:
        """Step every sub-env. Those that have no entry in `actions` take any valid action."""
        count, mode = self.traits
        for index in sorted(self._finished_indices) if mode == "on request" else ():
            self.reset_one(index, None)
        rows = [
            actions[index] if index in actions else self._select_idle_action(index, actions)
            for index in range(count)
        ]
        steps, self.starts = self._step_env(self._batch_actions(rows))
        if mode == "next step":
            self.starts = {i: (steps[i].observation, steps[i].info) for i in self._finished_indices}
        self._infos = [
            self.starts[i][1] if i in self.starts else step.info for i, step in enumerate(steps)
        ]
        self._finished_indices = {i for i, s in enumerate(steps) if s.terminated or s.truncated}
        return steps

    def find_step_limit(self) -> int | None:
        """Return the longest time limit of the sub-envs, if each declares one."""
        if limits := self._read_sub_env_attribute("_max_episode_steps"):
            return int(max(limits))
        base_env = self.env.unwrapped
        limit = getattr(base_env, "max_episode_steps", None)
        return limit if isinstance(limit, int) and limit > 0 else None

    def find_normalizing_wrapper(self) -> str | None:
        """Return the class name of a wrapper that updates running statistics, if there is one."""
        for layer in self._iterate_layers():
            if self._is_normalizing(layer):
                return type(layer).__name__
        if any(self._read_sub_env_attribute("update_running_mean")):
            return "NormalizeObservation or NormalizeReward"
        return None

    @abstractmethod
    def render_first(self) -> Any:
        """Render the first sub-env."""

    @abstractmethod
    def _reset_env(self, seeds: Sequence[int]) -> tuple[Any, list[dict[str, Any]]]:
        """Return the batched observations, and each sub-env's `info`."""

    def _reset_sub_env(self, index: int, seed: int | None) -> tuple[Any, list[dict[str, Any]]]:
        raise NotImplementedError

    @abstractmethod
    def _step_env(self, actions: Any) -> tuple[list[SubEnvStep], dict[int, Start]]:
        """Return each sub-env's step, and the starts of those that the same step has reset."""

    @abstractmethod
    def _call_sub_envs(self, method_name: str, argument: str) -> Sequence[Any]:
        """Call a method of each `gym.Env` within. Return nothing if there are none."""

    @abstractmethod
    def _iterate_layers(self) -> Iterator[Any]:
        """Yield the vector wrappers, from the outside in."""

    @abstractmethod
    def _is_normalizing(self, layer: Any) -> bool: ...

    def _batch_actions(self, rows: list[Any]) -> Any:
        batch: Any = create_empty_array(self.action_space, len(rows))
        return concatenate(self.action_space, rows, batch)

    def _read_sub_env_attribute(self, name: str) -> Sequence[Any]:
        # Reading a missing attribute would end the vector env's worker processes.
        is_present = all(self._call_sub_envs("has_wrapper_attr", name))
        return self._call_sub_envs("get_wrapper_attr", name) if is_present else []

    def _split_observations(self, observations: Any) -> list[Any]:
        """Return each sub-env's observation. They are copies, since the env may reuse its array."""
        return list(iterate(self._batched_space, _copy_arrays(observations)))

    def _select_idle_action(self, index: int, actions: Mapping[int, Any]) -> Any:
        if (mask := self._infos[index].get("action_mask")) is not None:
            with suppress(UsageError, ValueError):  # No action is valid, or it is no mask.
                if not isinstance(read_actions(self.action_space), ContinuousActions):
                    return sample_action(self._idle_action_space, mask)
        return next(iter(actions.values())) if actions else self._idle_action_space.sample()


@final
class _GymnasiumAdapter(VectorAdapter):
    def __init__(self, env: Any) -> None:
        self.env = env
        declared_mode = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared_mode))
        self._has_single_envs = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        # At a partial reset, a user's wrapper may discard the state of all sub-envs.
        supports_reset_mask = self._has_single_envs and all(
            type(layer).__module__.startswith("gymnasium.")
            and not isinstance(layer, _WRAPPERS_WITHOUT_PARTIAL_RESET)
            for layer in self._iterate_layers()
        )
        self.seeds_each_episode = self._has_single_envs
        reset_mode: ResetMode = "on request"
        if not supports_reset_mask and self._mode != AutoresetMode.DISABLED:
            reset_mode = "same step" if self._mode == AutoresetMode.SAME_STEP else "next step"
        super().__init__(env, (env.single_observation_space, env.single_action_space), reset_mode)

    def render_first(self) -> Any:
        frames = self.env.render()
        return None if frames is None else frames[0]

    def _reset_env(self, seeds: Sequence[int]) -> tuple[Any, list[dict[str, Any]]]:
        observations, infos = self.env.reset(
            seed=list(seeds) if self._has_single_envs else seeds[0]
        )
        return observations, self._split_infos(infos)

    def _reset_sub_env(self, index: int, seed: int | None) -> tuple[Any, list[dict[str, Any]]]:
        mask = np.arange(self.traits.env_count) == index
        seeds = [seed] * len(mask) if self._has_single_envs else None
        observations, infos = self.env.reset(seed=seeds, options={"reset_mask": mask})
        return observations, self._split_infos(infos)

    def _step_env(self, actions: Any) -> tuple[list[SubEnvStep], dict[int, Start]]:
        observations, rewards, terminations, truncations, infos = self.env.step(actions)
        flags = (np.asarray(array, bool).tolist() for array in (terminations, truncations))
        columns = (
            self._split_observations(observations),
            np.array(rewards),
            *flags,
            self._split_infos(infos),
        )
        steps = [SubEnvStep(*row) for row in zip(*columns, strict=True)]
        starts = {}
        for index, step in enumerate(steps):
            if self._mode == AutoresetMode.SAME_STEP and (step.terminated or step.truncated):
                starts[index] = step.observation, step.info
                steps[index] = step._replace(
                    observation=_get_final_observation(step, "final_obs"),
                    info=step.info.get("final_info") or step.info,
                )
        return steps, starts

    def _call_sub_envs(self, method_name: str, argument: str) -> Sequence[Any]:
        return self.env.unwrapped.call(method_name, argument) if self._has_single_envs else []

    def _iterate_layers(self) -> Iterator[Any]:
        layer = self.env
        while isinstance(layer, gym.vector.VectorWrapper):
            yield layer
            layer = layer.env

    def _is_normalizing(self, layer: Any) -> bool:
        types = vector_wrappers.NormalizeObservation, vector_wrappers.NormalizeReward
        return isinstance(layer, types) and layer.update_running_mean

    def _split_infos(self, infos: Any) -> list[dict[str, Any]]:
        if isinstance(infos, list):  # From the wrapper DictInfoToList.
            return list(infos)
        count = self.traits.env_count
        return [_select_info(infos, index, count) for index in range(count)]


@final
class _VecEnvAdapter(VectorAdapter):
    def __init__(self, env: Any) -> None:
        super().__init__(env, (env.observation_space, env.action_space), "same step")

    def render_first(self) -> Any:
        return self.env.get_images()[0]

    def _batch_actions(self, rows: list[Any]) -> Any:
        """A `VecEnv` indexes its actions by sub-env, even if each is a dict or a tuple."""
        is_composite = isinstance(self.action_space, gym.spaces.Dict | gym.spaces.Tuple)
        return rows if is_composite else super()._batch_actions(rows)

    def _reset_env(self, seeds: Sequence[int]) -> tuple[Any, list[dict[str, Any]]]:
        self.env.seed(seeds[0])
        return self.env.reset(), self._get_reset_infos()

    def _step_env(self, actions: Any) -> tuple[list[SubEnvStep], dict[int, Start]]:
        observations, rewards, dones, infos = self.env.step(actions)
        steps, starts = [], {}
        for index, observation in enumerate(self._split_observations(observations)):
            is_done, info = bool(dones[index]), infos[index]
            truncated = is_done and bool(info.get("TimeLimit.truncated"))
            step = SubEnvStep(observation, rewards[index], is_done != truncated, truncated, info)
            if is_done:
                starts[index] = observation, self._get_reset_infos()[index]
                step = step._replace(
                    observation=_get_final_observation(step, "terminal_observation")
                )
            steps.append(step)
        return steps, starts

    def _call_sub_envs(self, method_name: str, argument: str) -> Sequence[Any]:
        # Natively batched subclasses rarely implement `env_method`, and contain no `gym.Env`.
        if any(name in vars(self.env.unwrapped) for name in ("envs", "remotes")):
            with suppress(AttributeError, NotImplementedError):
                return list(self.env.env_method(method_name, argument) or [])
        return []

    def _iterate_layers(self) -> Iterator[Any]:
        layer = self.env
        while "venv" in vars(layer):
            yield layer
            layer = layer.venv

    def _is_normalizing(self, layer: Any) -> bool:
        attributes = vars(layer)
        is_enabled = attributes.get("norm_obs") or attributes.get("norm_reward")
        return bool(is_enabled and attributes.get("training"))

    def _get_reset_infos(self) -> list[dict[str, Any]]:
        infos = getattr(self.env.unwrapped, "reset_infos", None)
        return list(infos or [{}] * self.traits.env_count)


@final
class FirstSubEnv(gym.Env[Any, Any]):
    """The first sub-env of a vector env, as a single env. `reset` resets the others too."""

    def __init__(self, env: Any, is_borrowed: bool = False) -> None:
        """With `is_borrowed`, `close` leaves `env` open."""
        self.adapter = _GymnasiumAdapter(env) if isinstance(env, VectorEnv) else _VecEnvAdapter(env)
        self.observation_space = self.adapter.observation_space
        self.action_space = self.adapter.action_space
        self.metadata = dict(getattr(env, "metadata", None) or {})
        self.render_mode = getattr(env, "render_mode", None)
        self.is_closed = False
        self._is_borrowed = is_borrowed

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        super().reset(seed=seed)
        seed = int(self.np_random.integers(2**30)) if seed is None else seed
        self.adapter.reset_all(range(seed, seed + self.adapter.traits.env_count))
        return self.adapter.starts[0]

    def step(self, action: Any) -> Any:
        observation, reward, *rest = self.adapter.step_all({0: action})[0]
        return observation, np.asarray(reward).item(), *rest

    def render(self) -> Any:
        return self.adapter.render_first()

    def close(self) -> None:
        was_closed, self.is_closed = self.is_closed, True
        if not (was_closed or self._is_borrowed):
            self.adapter.env.close()


def _get_final_observation(step: SubEnvStep, key: str) -> Any:
    """Return the last observation of a sub-env that the same step has reset."""
    if (observation := step.info.get(key)) is not None:
        return _copy_arrays(observation)
    if not step.terminated:
        raise UsageError(f"A sub-env that is reset at its time limit must give info[{key!r}].")
    return step.observation  # No value is learned for a terminal state.


def _copy_arrays(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _copy_arrays(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_copy_arrays, value))
    return value if isinstance(value, str | int | np.generic) else np.asarray(value).copy()


def _select_info(infos: Mapping[str, Any], index: int, count: int) -> dict[str, Any]:
    """Return one sub-env's entries. The entry `_key` says which sub-envs have `key`."""
    info = {}
    for key, value in infos.items():
        is_mask = str(key).startswith("_") and str(key)[1:] in infos
        if is_mask or (f"_{key}" in infos and not infos[f"_{key}"][index]):
            continue
        if isinstance(value, Mapping):
            info[key] = _select_info(value, index, count)
        else:
            is_batched = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
            info[key] = value[index] if is_batched and len(value) == count else value
    return info
