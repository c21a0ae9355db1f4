"""A batch whose rows are the sub-envs of vector envs, so that one call steps many rows."""

import time
from collections.abc import Callable, Sequence
from typing import Any, final

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import TimeLimit

from everlearn.core.env_step import EnvStep, Observations
from everlearn.core.formats import Input
from everlearn.envs.batched import SerialEnv, count_batched_sub_envs, make_additional_env
from everlearn.envs.construction import apply_wrappers
from everlearn.envs.isolation.global_rng import IsolatedGlobalRng
from everlearn.envs.task import Task
from everlearn.envs.vector import FirstSubEnv, Start, SubEnvStep
from everlearn.envs.wrappers import Env, RawObservationInfo, iterate_layers

_MIN_STEPS_PER_SUB_ENV = 1_000
_MIN_SUB_ENV_COUNT = 16
_MAX_SUB_ENV_COUNT = 1_024


def create_local_env(
    task: Task, count: int, raw_inputs: Sequence[Input] = (), group_size: int | None = None
) -> SerialEnv:
    """Create `count` envs in this process. Groups of `group_size` envs share no vector env."""
    if count_batched_sub_envs(task) > 1:
        return VectorBatch(task, count, raw_inputs, group_size or count)
    return SerialEnv(task, task.format, count, raw_inputs)


def choose_env_count(task: Task, steps: int, recipe_count: int) -> int:
    """Return the default of `envs`: a vector env's size, if each sub-env gets enough steps."""
    if (count := count_batched_sub_envs(task)) == 1:
        return recipe_count
    return min(count, max(steps // _MIN_STEPS_PER_SUB_ENV, _MIN_SUB_ENV_COUNT), _MAX_SUB_ENV_COUNT)


class _ActionReceived(Exception):  # noqa: N818  (it is control flow, not an error)
    """Carries an action that has passed through a row's wrappers."""


@final
class _VectorInstance:
    """One vector env, and the rows that use its first sub-envs."""

    def __init__(self, env: Env, rows: range) -> None:
        assert isinstance(env.unwrapped, FirstSubEnv)
        self.env, self.rows, self.adapter = env, rows, env.unwrapped.adapter
        self._rng = next(e for e in iterate_layers(env) if isinstance(e, IsolatedGlobalRng))

    def call_isolated(self, function: Callable[..., Any], *arguments: Any, seed: Any = None) -> Any:
        """Call `function` with this env's state of the global generators."""
        return self._rng.call_function(seed, lambda: function(*arguments))


@final
class _SubEnv(gym.Env[Any, Any]):
    """Passes one sub-env's results through the wrappers of a single env.

    Attributes:
        result: What the next `step` returns. Without it, `step` raises `_ActionReceived`.
        awaits_reset: Whether the vector env will use its next step to reset this sub-env.
    """

    def __init__(self, instance: _VectorInstance, index: int) -> None:
        self.instance, self.index = instance, index
        self.observation_space = instance.adapter.observation_space
        self.action_space = instance.adapter.action_space
        self.result: SubEnvStep | None = None
        self.awaits_reset = False
        self.is_seeded = False

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        adapter = self.instance.adapter
        if adapter.traits.reset_mode == "on request" and not self.is_seeded:
            self.instance.call_isolated(adapter.reset_one, self.index, seed)
        self.is_seeded = False
        self.awaits_reset = self.index not in adapter.starts
        if not self.awaits_reset:
            self._start = adapter.starts[self.index]
        return self._start  # Until the reset, the previous start is a valid placeholder.

    def step(self, action: Any) -> Any:
        result, self.result = self.result, None
        if result is None:
            raise _ActionReceived(action)
        return result


@final
class VectorBatch(SerialEnv):
    """Steps each vector env once, then processes its sub-envs' results as those of single envs.

    If sub-envs cannot be reset on request, only `reset_envs` seeds and truncates their episodes.
    """

    def __init__(
        self, task: Task, count: int, raw_inputs: Sequence[Input], group_size: int
    ) -> None:
        self._group_size = group_size
        self._instances: list[_VectorInstance] = []
        self._sub_envs: list[_SubEnv] = []
        self._idle_rows: set[int] = set()
        self._first_rewards = np.zeros(count)
        super().__init__(task, task.format, count, raw_inputs)
        self._resets_on_request = self._instances[0].adapter.traits.reset_mode == "on request"

    @property
    def can_repeat_episodes(self) -> bool:
        return self._resets_on_request and self._instances[0].adapter.seeds_each_episode

    def reset_envs(self, seeds: Sequence[range], step_limit: int | None = None) -> Observations:
        self._idle_rows.clear()
        for instance in self._instances:
            own_seeds = [seeds[row][0] for row in instance.rows if seeds[row]]
            if own_seeds:
                count = instance.adapter.traits.env_count
                own_seeds += range(own_seeds[0] + len(own_seeds), own_seeds[0] + count)
                self._call_env(instance, "reset", instance.adapter.reset_all, own_seeds)
            for row in instance.rows:
                self._sub_envs[row].is_seeded = bool(seeds[row])
        return super().reset_envs(seeds, step_limit)

    def interleave_episodes(self, group_size: int) -> None:
        """A vector env distributes its own episodes among its sub-envs."""

    def close(self) -> None:
        super().close()
        while self._instances:
            self._instances.pop().env.close()

    def _create_envs(self, task: Task, count: int) -> None:
        size = count_batched_sub_envs(task)
        keys = task.observe if isinstance(task.observe, tuple) else None
        for row in range(count):
            if not (index := row % self._group_size % size):
                group_end = min(row - row % self._group_size + self._group_size, count)
                rows = range(row, min(row + size, group_end))
                self._instances.append(_VectorInstance(make_additional_env(task, False), rows))
            self._sub_envs.append(_SubEnv(self._instances[-1], index))
            env: Env = self._sub_envs[-1]
            env = TimeLimit(env, task.max_episode_steps) if task.max_episode_steps else env
            env = RawObservationInfo(env, None) if self._raw_inputs else env
            self._add_env(apply_wrappers(env, keys, task.hide, task.discretize, task.shift_actions))

    def _step_pending(self) -> EnvStep:
        actions = dict(self._pending_actions)
        autoreset_mask = np.zeros(len(self), bool)
        for instance in self._instances:
            if rows := [row for row in instance.rows if row in actions]:
                self._step_instance(instance, {row: actions[row] for row in rows})
                self._idle_rows.update(row for row in instance.rows if row not in actions)
                autoreset_mask[rows] = [self._sub_envs[row].awaits_reset for row in rows]
        self._pending_actions = [item for item in actions.items() if not autoreset_mask[item[0]]]
        first_rows = [row for row, _ in self._pending_actions if not self._env_states[row].length]
        step = super()._step_pending()
        self._first_rewards[first_rows] = step.rewards[first_rows]
        if not autoreset_mask.any():
            return step
        for row in np.flatnonzero(autoreset_mask).tolist():
            self._sub_envs[row].result = None
            self._reset_env(row, step.observations)
        self._require_finite_observations(step.observations)
        # The env's zero would enter reward statistics, and count as a new reward in exploration.
        step.rewards[autoreset_mask] = self._first_rewards[autoreset_mask]
        return step._replace(autoreset_mask=autoreset_mask)

    def _step_instance(self, instance: _VectorInstance, actions: dict[int, Any]) -> None:
        env_actions = {}
        for row, action in actions.items():
            sub_env, state = self._sub_envs[row], self._env_states[row]
            if row in self._idle_rows:  # A resumed episode starts late, after unwanted steps.
                self._idle_rows.remove(row)
                self._reset_env(row, self._allocate_observations())
            if not sub_env.awaits_reset:
                try:
                    state.env.step(action)
                except _ActionReceived as received:
                    env_actions[sub_env.index] = received.args[0]
        start_time = time.perf_counter()
        results = self._call_env(instance, "step", instance.adapter.step_all, env_actions)
        seconds = (time.perf_counter() - start_time) / len(results)
        for row in actions:
            self._sub_envs[row].result = results[self._sub_envs[row].index]
            if self._timing.is_recording:
                self._timing.record_step(seconds, seconds, False)

    def _call_env(
        self, instance: _VectorInstance, name: str, function: Callable[..., Any], argument: Any
    ) -> Any:
        try:
            seed = argument[0] if name == "reset" else None
            return instance.call_isolated(function, argument, seed=seed)
        except Exception as error:
            raise self._create_env_error(f"{name}() failed with {error!r}") from error
