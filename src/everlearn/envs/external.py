"""A task whose env the user steps: its definition by spaces, and the parsing of its steps."""

from collections.abc import Mapping, Sequence
from math import isfinite
from typing import Any, final

import gymnasium as gym
import numpy as np

from everlearn.core.env_step import EnvStep, Episode, Observations
from everlearn.core.errors import UsageError, create_unknown_name_error
from everlearn.core.formats import MASK, Input, TaskFormat
from everlearn.envs.spaces import extract_input, extract_mask, require_valid_action
from everlearn.envs.task import Task

_TASK_OPTIONS = (
    "max_episode_steps",
    "observe",
    "memory",
    "success",
    "action_mask",
    "input_names",
    "action_names",
    "score_range",
)
_WRAPPER_OPTIONS = ("hide", "shift_actions", "discretize")


@final
class ExternalTask(Task):
    """A task that has only spaces. Its env can be reset, to a placeholder, but not stepped."""

    @property
    def allows_many_instances(self) -> bool:
        """The placeholder env has no state to probe or isolate."""
        return True


@final
class _PlaceholderEnv(gym.Env[Any, Any]):
    def __init__(self, observation_space: gym.Space[Any], action_space: gym.Space[Any]) -> None:
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, **_: Any) -> tuple[Any, dict[str, Any]]:
        return _create_placeholder(self.observation_space), {
            "action_mask": np.ones(_count_mask_flags(self.action_space), bool)
        }


def _create_placeholder(space: gym.Space[Any]) -> Any:
    """Return the element closest to zero. Sampling would advance the space's generator."""
    if isinstance(space, gym.spaces.Dict):
        return {key: _create_placeholder(entry) for key, entry in space.spaces.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(map(_create_placeholder, space.spaces))
    if isinstance(space, gym.spaces.Box):
        return np.zeros_like(space.low).clip(space.low, space.high)
    if isinstance(space, gym.spaces.MultiBinary):
        return np.zeros(space.shape, space.dtype)
    return getattr(space, "start", None)


def _count_mask_flags(space: gym.Space[Any]) -> int:
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        parts = space.spaces.values() if isinstance(space, gym.spaces.Dict) else space.spaces
        return sum(map(_count_mask_flags, parts))
    if isinstance(space, gym.spaces.MultiBinary):
        return 2 * int(np.prod(space.shape))
    if isinstance(space, gym.spaces.Box):
        return int((space.high - space.low + 1).sum()) if space.low.dtype.kind in "iu" else 0
    return int(np.sum(getattr(space, "nvec", getattr(space, "n", 0))))


def create_external_task(
    name: str, observation_space: Any, action_space: Any, options: Mapping[str, Any]
) -> ExternalTask:
    """Validate the arguments of `Agent.create_trainer`. `options` are those of `Task`."""
    if not (isinstance(name, str) and name):
        raise UsageError(f"name must be a non-empty string, not {name!r}.")
    spaces = {"observation_space": observation_space, "action_space": action_space}
    for argument, space in spaces.items():
        if not isinstance(space, gym.Space):
            raise UsageError(f"{argument} must be a Gymnasium space, not {space!r}.")
    for key in options:
        if key in _WRAPPER_OPTIONS:
            raise UsageError(
                f"{key} wraps an env, and a trainer has none. Apply it in your loop, and pass the "
                "resulting spaces."
            )
        if key not in _TASK_OPTIONS:
            raise create_unknown_name_error("argument of create_trainer", key, _TASK_OPTIONS)
    return ExternalTask(_PlaceholderEnv, name, kwargs=spaces, **options)


@final
class StepParser:
    """Converts one env's results to arrays with one row. After a `UsageError` it is unchanged."""

    def __init__(self, task: Task, task_format: TaskFormat, raw_inputs: Sequence[Input]) -> None:
        """`raw_inputs` are what teachers read besides the task's inputs."""
        self._format = task_format
        self._inputs = (*task_format.inputs, *raw_inputs)
        self._step_limit = task.max_episode_steps
        self._judges_last_step = task.success == "last_step"
        self._episode_count = 0
        self.discard_episode()

    def discard_episode(self) -> None:
        """Forget the statistics of the current episode."""
        self._episode_return, self._length = 0.0, 0
        self._success: bool | None = None

    def parse_observation(self, observation: Any, action_mask: Any) -> Observations:
        """Return a copy of an observation on which an action is selected."""
        observations = self._copy_inputs(observation)
        if self._format.masked and action_mask is None:
            raise UsageError('This task has an action mask: pass action_mask=info["action_mask"].')
        if self._format.masked:
            observations[MASK] = self._parse_mask({"action_mask": action_mask}, True)
        elif action_mask is not None:
            raise UsageError("This task has no action mask. Create it with action_mask=True.")
        return observations

    def parse_step(
        self,
        observation: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Any,
        reset_observations: Observations,
    ) -> EnvStep:
        """Return the step. If it ends an episode, `reset_observations` start the next."""
        reward = _parse_reward(reward)
        terminated = _parse_flag("terminated", terminated)
        is_done = _parse_flag("truncated", truncated) or terminated
        is_done = is_done or self._length + 1 == self._step_limit
        if not isinstance(info, Mapping | None):
            raise UsageError(f"info must be a mapping or None, not {info!r}.")
        observations = self._copy_inputs(observation)
        if self._format.masked and not terminated:
            if "action_mask" not in (info or {}):
                raise UsageError('This task has an action mask: pass info={"action_mask": ...}.')
            observations[MASK] = self._parse_mask(info, requires_action=not is_done)
        success = info.get("success", info.get("is_success")) if info else None
        success = None if success is None else _parse_flag('info["success"]', success)

        if self._success and self._judges_last_step:
            self._success = False
        if success is not None:
            self._success = self._success or success
        self._episode_return += reward
        self._length += 1
        if not is_done:
            return EnvStep(observations, np.array([reward]), [])
        last = None if terminated else {name: array[0] for name, array in observations.items()}
        statistics = self._episode_count, self._episode_return, self._length
        episode = Episode(0, *statistics, terminated, last, self._success)
        self._episode_count += 1
        self.discard_episode()
        return EnvStep(reset_observations, np.array([reward]), [episode])

    def _copy_inputs(self, observation: Any) -> Observations:
        observations = {}
        for entry in self._inputs:
            with np.errstate(over="ignore"):
                array = np.array(extract_input(observation, entry)[None], entry.dtype, order="C")
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                raise UsageError(f"{entry.name!r} holds NaN or infinity.")
            observations[entry.name] = array
        return observations

    def _parse_mask(self, info: Any, requires_action: bool) -> np.ndarray:
        mask = extract_mask(info, self._format.actions)
        if requires_action:
            require_valid_action(mask, self._format.actions)
        return mask[None]


def _parse_reward(reward: Any) -> float:
    array = np.asarray(reward)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise UsageError(f"reward must be one number, not {reward!r}.")
    if not isfinite(value := float(array.item())):
        raise UsageError("reward is NaN or infinite.")
    return value


def _parse_flag(name: str, flag: Any) -> bool:
    array = np.asarray(flag)
    if array.size != 1 or array.item() not in (0, 1):
        raise UsageError(f"{name} must be True or False, not {flag!r}.")
    return bool(array.item())
