"""Several envs of one task, stepped together."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, final

import numpy as np

from everlearn.core.env_step import EnvStep, Episode, Observations
from everlearn.core.errors import RunError, UsageError, prefix_errors
from everlearn.core.formats import MASK, Input, TaskFormat
from everlearn.envs.goals import GoalRecorder
from everlearn.envs.identity.code_digest import compute_state_digest
from everlearn.envs.identity.library_digest import compute_library_digest
from everlearn.envs.isolation.global_rng import call_preserving_state
from everlearn.envs.isolation.interleaving import Interleaver
from everlearn.envs.isolation.ownership import NEW_ENV_HINT
from everlearn.envs.spaces import extract_input, extract_mask, require_valid_action
from everlearn.envs.task import Task, get_env_source, get_timing
from everlearn.envs.timing import Workload
from everlearn.envs.wrappers import RAW_OBSERVATION, Env


class BatchedEnv(ABC):
    """A batch of envs. A step is split in two, so that the caller can work while it runs."""

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of envs."""

    @abstractmethod
    def reset_envs(self, seeds: Sequence[range], step_limit: int | None = None) -> Observations:
        """Reset each env with the first of its `seeds`. It is inactive after the last episode."""

    @abstractmethod
    def send_actions(self, actions: np.ndarray, active_mask: np.ndarray | None = None) -> None:
        """Begin a step with `actions` in replay's encoding. `active_mask` selects the envs."""

    @abstractmethod
    def receive_step(self) -> EnvStep:
        """Complete the step and return its result."""

    @abstractmethod
    def close(self) -> None:
        """Close every env."""

    def interleave_episodes(self, group_size: int) -> None:  # noqa: B027
        """If the env ignores its seed, divide its episodes among each `group_size` instances."""

    def record_goals(self) -> None:  # noqa: B027
        """From the next reset, fill `EnvStep.hindsight_goals` of a goal-conditioned env."""

    @property
    def can_repeat_episodes(self) -> bool:
        """Whether each env gets each of its episodes' seeds, and not only the first."""
        return True

    @property
    def can_move(self) -> bool:
        """Whether `move_to_workers` may still have an effect."""
        return False

    def move_to_workers(self, workload: Workload) -> bool:
        """Move to worker processes if that is faster. Return whether that lost the episodes.

        Episodes are lost only if their seeds and actions do not determine them.
        """
        return False

    def leave_workers(self) -> AbstractContextManager[None]:
        """After a `SharedStateError`, open new envs in this process.

        Within the block the shared values are the earlier ones, so that episodes can be replayed.
        """
        raise NotImplementedError


class _EnvState:
    """One env and the statistics of its current episode."""

    def __init__(self, env: Env) -> None:
        self.env = env
        self.seeds: Iterator[int] = iter(())
        self.seed: int | None = None
        self.episode_return = 0.0
        self.length = 0
        self.success: bool | None = None
        self.interleaver: Interleaver | None = None
        self.goal_recorder: GoalRecorder | None = None


class SerialEnv(BatchedEnv):
    """Envs that are stepped one after another in this process."""

    def __init__(
        self,
        task: Task,
        task_format: TaskFormat,
        count: int,
        raw_inputs: Sequence[Input] = (),
        first_index: int = 0,
    ) -> None:
        """`raw_inputs` are emitted too. They index the observation before `observe` and `hide`.

        `first_index` is the position of the first env, if these are part of a larger batch.
        """
        self._name = task.name
        self._first_index = first_index
        self._timing = get_timing(task)
        self._records_timing = count_batched_sub_envs(task) == 1
        self._has_episode_sequence = task.traits.has_episode_sequence
        self._isolates_global_rng = not task.allows_many_instances
        self._judges_last_step = task.success == "last_step"
        self._inputs = task_format.inputs
        self._format = task_format
        self._raw_inputs = raw_inputs
        self._observed = (*task_format.observed, *raw_inputs)
        self._step_limit: int | None = None
        self._pending_actions: list[tuple[int, Any]] = []
        self._env_states: list[_EnvState] = []
        try:
            self._create_envs(task, count)
            if len({id(state.env.unwrapped) for state in self._env_states}) < count:
                raise UsageError(
                    f"Task {task.name!r}: the callable returned the same env twice. "
                    f"{NEW_ENV_HINT} To use a single prebuilt env, set envs = 1."
                )
        except BaseException:
            self.close()
            raise

    def __len__(self) -> int:
        return len(self._env_states)

    def reset_envs(self, seeds: Sequence[range], step_limit: int | None = None) -> Observations:
        self._step_limit = step_limit
        observations = self._allocate_observations()
        for index, (state, episode_seeds) in enumerate(zip(self._env_states, seeds, strict=True)):
            state.seeds = iter(episode_seeds)
            self._start_episode(index, observations)
        self._require_finite_observations(observations)
        return observations

    def send_actions(self, actions: np.ndarray, active_mask: np.ndarray | None = None) -> None:
        self._pending_actions = [
            (index, action)
            for index, action in enumerate(self._format.actions.to_env(actions))
            if self._env_states[index].seed is not None
            and (active_mask is None or active_mask[index])
        ]

    def receive_step(self) -> EnvStep:
        if self._isolates_global_rng:  # Save the caller's state once, rather than once per env.
            return call_preserving_state(self._step_pending)
        return self._step_pending()

    def interleave_episodes(self, group_size: int) -> None:
        if self._has_episode_sequence:
            for index, state in enumerate(self._env_states, self._first_index):
                state.interleaver = state.interleaver or Interleaver(
                    state.env, index % group_size, group_size, self._format.masked
                )

    def record_goals(self) -> None:
        for index, state in enumerate(self._env_states):
            state.goal_recorder = GoalRecorder(
                state.env, self._format, index, self._create_env_error
            )

    def compute_process_digest(self, task: Task) -> str:
        """Hash the code and the shared values that the envs of `task` use in this process."""
        library_digest = compute_library_digest(self._env_states[0].env)
        return compute_state_digest(get_env_source(task)) + library_digest

    def _create_envs(self, task: Task, count: int) -> None:
        for _ in range(count):
            start_time = time.perf_counter()
            self._add_env(make_additional_env(task, bool(self._raw_inputs)))
            self._timing.record_construction(time.perf_counter() - start_time)

    def _add_env(self, env: Env) -> None:
        self._env_states.append(_EnvState(env))

    def _time_step(self, env: Env, action: Any) -> Any:
        start_time, start_cpu_time = time.perf_counter(), time.thread_time()
        result = env.step(action)
        cpu_seconds = time.thread_time() - start_cpu_time
        self._timing.record_step(time.perf_counter() - start_time, cpu_seconds, any(result[2:4]))
        return result

    def _step_pending(self) -> EnvStep:
        step = EnvStep(self._allocate_observations(), np.zeros(len(self._env_states)), [])
        is_timed = self._records_timing and self._timing.is_recording
        for index, action in self._pending_actions:
            state = self._env_states[index]
            try:
                observation, reward, terminated, truncated, info = (
                    self._time_step(state.env, action) if is_timed else state.env.step(action)
                )
                reward = reward.item() if isinstance(reward, np.ndarray) else float(reward)
                if state.success and self._judges_last_step:
                    state.success = False
                if info and (success := info.get("success", info.get("is_success"))) is not None:
                    state.success = state.success or bool(success)
            except Exception as error:
                raise self._create_env_error(f"step() failed with {error!r}") from error
            step.rewards[index] = reward
            state.episode_return += reward
            state.length += 1
            self._write_observation(observation, info, step.observations, index)
            is_done = terminated or truncated or state.length == self._step_limit
            if self._format.masked and not terminated:
                self._write_mask(info, step.observations, index, requires_action=not is_done)
            if state.goal_recorder and (
                goals := state.goal_recorder.record_step(
                    observation, reward, info, bool(terminated), is_done
                )
            ):
                step = step._replace(hindsight_goals=(*step.hindsight_goals, goals))
            if is_done:
                step.finished_episodes.append(
                    self._end_episode(index, bool(terminated), step.observations)
                )
        if not np.isfinite(step.rewards).all():
            raise self._create_env_error("a reward is NaN or infinite")
        self._require_finite_observations(step.observations)
        return step

    def close(self) -> None:
        while self._env_states:
            self._env_states.pop().env.close()

    def _end_episode(self, index: int, terminated: bool, observations: Observations) -> Episode:
        state, final_observation = self._env_states[index], None
        assert state.seed is not None
        if not terminated:
            final_observation = {name: array[index].copy() for name, array in observations.items()}
            self._require_finite_observations(final_observation)
        episode = Episode(
            index,
            state.seed,
            state.episode_return,
            state.length,
            terminated,
            final_observation,
            state.success,
        )
        self._start_episode(index, observations)
        return episode

    def _start_episode(self, index: int, observations: Observations) -> None:
        state = self._env_states[index]
        state.seed, state.episode_return, state.length = next(state.seeds, None), 0.0, 0
        state.success = None
        if state.seed is not None:
            self._reset_env(index, observations)

    def _reset_env(self, index: int, observations: Observations) -> None:
        state = self._env_states[index]
        assert state.seed is not None
        try:
            if state.interleaver:
                state.interleaver.skip_episodes(state.seed)
            start_time = time.perf_counter()
            observation, info = state.env.reset(seed=state.seed)
        except Exception as error:
            raise self._create_env_error(f"reset() failed with {error!r}") from error
        self._timing.record_reset(time.perf_counter() - start_time)
        self._write_observation(observation, info, observations, index)
        if self._format.masked:
            self._write_mask(info, observations, index, requires_action=True)
        if state.goal_recorder:
            state.goal_recorder.start_episode(state.seed, observation)

    def _allocate_observations(self) -> Observations:
        count = len(self._env_states)
        return {e.name: np.zeros((count, *e.shape), e.dtype) for e in self._observed}

    def _write_observation(
        self, observation: Any, info: Any, observations: Observations, index: int
    ) -> None:
        for entry in self._inputs:
            observations[entry.name][index] = extract_input(observation, entry)
        for entry in self._raw_inputs:
            observations[entry.name][index] = extract_input(info[RAW_OBSERVATION], entry)

    def _write_mask(
        self, info: Any, observations: Observations, index: int, requires_action: bool
    ) -> None:
        with prefix_errors(f"Task {self._name!r}"):
            observations[MASK][index] = mask = extract_mask(info, self._format.actions)
            if requires_action:
                require_valid_action(mask, self._format.actions)

    def _require_finite_observations(self, observations: Observations) -> None:
        for name, array in observations.items():
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                raise self._create_env_error(f"{name!r} holds NaN or infinity")

    def _create_env_error(self, cause: str) -> RunError:
        return RunError(f"The env of task {self._name!r} is at fault: {cause}.")


def count_batched_sub_envs(task: Task) -> int:
    """Return how many rows of a batch one result of the task's callable provides."""
    if not (vector := task.traits.vector):
        return 1
    # A time limit on the task must reset one sub-env while the others continue.
    can_truncate = vector.reset_mode == "on request" or not task.max_episode_steps
    return vector.env_count if can_truncate else 1


def make_additional_env(task: Task, with_raw_observation: bool) -> Env:
    """Create an env. `task.format` already created one, so a failure suggests an instance limit."""
    try:
        return task.make_isolated_env(with_raw_observation)
    except UsageError as error:
        hint = (
            "If the simulator allows one instance only, set envs = 1 and learn one task at a time."
        )
        raise UsageError(f"{error} {hint}") from error.__cause__


@final
class SingleInstanceEnv(SerialEnv):
    """The only instance that a simulator allows. Evaluation uses it between episodes."""

    def __init__(
        self, task: Task, on_episode_end: Callable[[], bool], raw_inputs: Sequence[Input] = ()
    ) -> None:
        """Create the env. `on_episode_end` returns whether it has used the env."""
        super().__init__(task, task.format, 1, raw_inputs)
        self._on_episode_end = on_episode_end

    def receive_step(self) -> EnvStep:
        step = super().receive_step()
        if not (step.finished_episodes and self._on_episode_end()):
            return step
        return step._replace(
            observations=self.reset_envs([range(step.finished_episodes[0].seed + 1, 2**31)])
        )
