"""Choosing where a task's envs run: in this process, or in workers if that is measurably faster.

Envs start in this process, where their first steps are timed. New workers then repeat every call so
far, and take over only if they reproduce the results.
"""

import logging
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, final

import numpy as np

from everlearn.core.env_step import EnvStep, Observations
from everlearn.core.formats import Input
from everlearn.envs.batched import BatchedEnv, SerialEnv
from everlearn.envs.isolation.shared_state import SharedState
from everlearn.envs.subprocess_env import WORKERS_VARIABLE, SubprocessEnv, has_server, read_limit
from everlearn.envs.task import Task, get_env_source, get_timing
from everlearn.envs.timing import MAX_WORKERS, Workload
from everlearn.envs.vector_batch import create_local_env
from everlearn.envs.worker_server import SharedStateError

_LOGGER = logging.getLogger("everlearn")
# Envs that have not moved after this many calls stay in this process.
_MAX_RECORDED_CALLS = 64
_MAX_EMULATOR_WORKERS = 16


class _Call(NamedTuple):
    method_name: str
    arguments: tuple[Any, ...]


def create_batched_env(
    task: Task,
    count: int,
    cores: int,
    raw_inputs: Sequence[Input] = (),
    group_size: int | None = None,
) -> BatchedEnv:
    """Create `count` envs of `task`. Groups of `group_size` envs share no vector env."""
    worker_limit = read_limit(WORKERS_VARIABLE)
    max_workers = MAX_WORKERS if worker_limit is None else int(worker_limit)
    if task.format.atari and not task.code_digest:  # Constructing emulators twice would be slow.
        if cores > 1 and max_workers:
            worker_count = min(cores, count, max_workers, _MAX_EMULATOR_WORKERS)
            return SubprocessEnv(task, count, worker_count, raw_inputs)
    elif max_workers and not (task.traits.vector or get_timing(task).is_negligible):
        return AdaptiveEnv(task, count, cores, max_workers, raw_inputs)
    return create_local_env(task, count, raw_inputs, group_size)


@final
class AdaptiveEnv(BatchedEnv):
    """Envs that can move to workers early on, and back if they turn out to share state."""

    def __init__(
        self, task: Task, count: int, cores: int, max_workers: int, raw_inputs: Sequence[Input] = ()
    ) -> None:
        self._task, self._cores, self._max_workers = task, cores, max_workers
        self._raw_inputs = raw_inputs
        self._shared_state = SharedState(get_env_source(task))
        self._envs: BatchedEnv = SerialEnv(task, task.format, count, raw_inputs)
        self._calls: list[_Call] | None = []
        self._checksum = self._next_decision = 0
        self._records_goals = False

    def __len__(self) -> int:
        return len(self._envs)

    @property
    def has_workers(self) -> bool:
        """Whether the envs are in worker processes."""
        return isinstance(self._envs, SubprocessEnv)

    def reset_envs(self, seeds: Sequence[range], step_limit: int | None = None) -> Observations:
        if self.has_workers and self._shared_state.has_changed():
            raise SharedStateError
        observations = self._envs.reset_envs(seeds, step_limit)
        self._record_call("reset_envs", (seeds, step_limit), observations)
        return observations

    def send_actions(self, actions: np.ndarray, active_mask: np.ndarray | None = None) -> None:
        self._step_arguments = actions, active_mask
        self._envs.send_actions(actions, active_mask)

    def receive_step(self) -> EnvStep:
        if self.has_workers and self._shared_state.poll_changes():
            raise SharedStateError
        step = self._envs.receive_step()
        if self._calls is not None:
            arguments = tuple(a if a is None else a.copy() for a in self._step_arguments)
            self._record_call("send_actions", arguments, step)
        return step

    def interleave_episodes(self, group_size: int) -> None:
        self._envs.interleave_episodes(group_size)
        self._record_call("interleave_episodes", (group_size,), None)

    def record_goals(self) -> None:
        self._envs.record_goals()
        self._records_goals = True
        self._record_call("record_goals", (), None)

    def close(self) -> None:
        self._envs.close()

    @property
    def can_move(self) -> bool:
        return self._calls is not None

    def move_to_workers(self, workload: Workload) -> bool:
        task, timing, calls = self._task, get_timing(self._task), self._calls
        # A decision takes 0.1 ms, so it is repeated only when the number of calls has doubled.
        if not (calls and timing.is_measured) or len(calls) < self._next_decision:
            return False
        self._next_decision = 2 * len(calls)
        worker_count = timing.choose_worker_count(
            len(self), self._cores, workload, has_server(task), len(calls)
        )
        if not worker_count:
            return False
        self._calls = None
        worker_count = min(worker_count, self._max_workers)
        crash_count = timing.crash_count
        try:
            envs, is_exact = self._start_workers(worker_count, calls)
        except Exception as error:
            timing.crash_count = crash_count  # The same calls have succeeded in this process.
            _LOGGER.info("The envs of task %r stay in this process: %s", task.name, error)
            return False
        _LOGGER.info("The envs of task %r run in %d workers.", task.name, worker_count)
        local_envs, self._envs = self._envs, envs
        local_envs.close()
        return not is_exact

    @contextmanager
    def leave_workers(self) -> Iterator[None]:
        task, count = self._task, len(self)
        _LOGGER.info("The envs of task %r share state, and return to this process.", task.name)
        self._envs.close()
        with self._shared_state.restore_initial_values():
            self._envs = SerialEnv(task, task.format, count, self._raw_inputs)
            if self._records_goals:
                self._envs.record_goals()
            yield

    def _record_call(self, method_name: str, arguments: tuple[Any, ...], result: Any) -> None:
        if self._calls is not None:
            self._calls.append(_Call(method_name, arguments))
            self._checksum = _update_checksum(self._checksum, result)
            if len(self._calls) > _MAX_RECORDED_CALLS:
                self._calls = None

    def _start_workers(
        self, worker_count: int, calls: Sequence[_Call]
    ) -> tuple[SubprocessEnv, bool]:
        """Return workers that have repeated `calls`, and whether their results were equal."""
        if type_name := self._shared_state.local_type:
            raise SharedStateError(f"its code refers to a {type_name}, which cannot be copied")
        if self._shared_state.has_changed():
            raise SharedStateError("values that its code refers to have changed")
        envs = SubprocessEnv(self._task, len(self), worker_count, self._raw_inputs)
        try:
            checksum = _repeat_calls(envs, calls)
            # An env that no seed determines has no result to reproduce.
            if checksum != self._checksum and (
                self._task.traits.has_episode_sequence or _repeat_calls(envs, calls) == checksum
            ):
                raise SharedStateError("it gives other results in a worker")
            assert isinstance(self._envs, SerialEnv)
            envs.take_over(self._envs.compute_process_digest(self._task))
        except BaseException:
            with suppress(Exception):
                envs.close()
            raise
        return envs, checksum == self._checksum


def _repeat_calls(envs: BatchedEnv, calls: Sequence[_Call]) -> int:
    """Make the calls, and return the checksum of their results."""
    checksum = 0
    for method_name, arguments in calls:
        result = getattr(envs, method_name)(*arguments)
        result = envs.receive_step() if method_name == "send_actions" else result
        checksum = _update_checksum(checksum, result)
    return checksum


def _update_checksum(checksum: int, result: EnvStep | Observations | None) -> int:
    """Add a result's observations, rewards and episode ends to `checksum`."""
    arrays = list(result.values()) if isinstance(result, dict) else []
    if isinstance(result, EnvStep):
        ends = [(e.env, e.terminated, bool(e.success)) for e in result.finished_episodes]
        arrays = [*result.observations.values(), result.rewards, np.array(ends)]
    for array in arrays:
        checksum = zlib.crc32(array.tobytes(), checksum)
    return checksum
