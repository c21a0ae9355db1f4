"""Envs in worker processes, which step in parallel and during gradient updates.

Each worker runs a `SerialEnv` in lockstep, so the worker count does not affect results.
"""

import os
import subprocess
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from math import ceil
from multiprocessing.connection import Client
from typing import Any, final
from weakref import WeakKeyDictionary

import numpy as np

from everlearn.core.env_step import EnvStep, Observations
from everlearn.core.errors import RunError, UsageError
from everlearn.core.formats import Input
from everlearn.core.process import WorkerProcess
from everlearn.envs import worker_server
from everlearn.envs.batched import BatchedEnv
from everlearn.envs.isolation.shared_state import SharedState
from everlearn.envs.task import Task, get_env_source, get_timing
from everlearn.envs.timing import EnvTiming
from everlearn.envs.worker_logging import emit_log_records, get_log_levels
from everlearn.envs.worker_server import SharedStateError, WorkerError, WorkerExit

WORKERS_VARIABLE = "EVERLEARN_ENV_WORKERS"
TIMEOUT_VARIABLE = "EVERLEARN_ENV_TIMEOUT"

_MIN_TIMEOUT_SECONDS = 60.0
_TIMEOUT_FACTOR = 20
_STACK_TIMEOUT_SECONDS = 2.0
_WORKER_ENVIRONMENT = {
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
    WORKERS_VARIABLE: "0",
}


class WorkerTraceback(Exception):  # noqa: N818  (it is the cause of an error)
    """The formatted traceback of an exception in a worker process."""


def read_limit(variable: str) -> float | None:
    """Return the non-negative number in an environment variable, or None if it is unset."""
    if not (text := os.environ.get(variable)):
        return None
    with suppress(ValueError):
        if 0 <= (value := float(text)) < float("inf"):
            return value
    raise UsageError(f"{variable} must be a non-negative number, not {text!r}.")


@final
class _Server:
    """The process that starts one task's workers. It runs while a `SubprocessEnv` uses it."""

    def __init__(self, task: Task) -> None:
        self.user_count = 0
        self.shared_state = SharedState(get_env_source(task))
        self._authentication_key = os.urandom(32)
        content = worker_server.serialize_task(task)
        self._process = WorkerProcess(
            f"{worker_server.__name__}:serve_workers",
            os.environ | _WORKER_ENVIRONMENT,
            process_group=0,  # The parent handles signals, and may have a step to finish.
        )
        try:
            self._process.connection.send_message((content, self._authentication_key))
            self._address = _raise_if_error(self._process.connection.receive_message())
            self._control = Client(self._address, authkey=self._authentication_key)
        except BaseException:
            with self._process:
                worker_server.kill_process_tree(self._process.pid)
            raise

    def start_worker(self) -> tuple[Any, int]:
        """Return a new worker's connection and process id."""
        self._control.send(None)
        return Client(self._address, authkey=self._authentication_key), self._control.recv()

    def close(self) -> None:
        self._control.close()
        with self._process:
            try:
                self._process.wait(worker_server.CLOSE_TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired:
                worker_server.kill_process_tree(self._process.pid)


# Copies of a task share their `EnvTiming`, which therefore identifies the task.
_servers: WeakKeyDictionary[EnvTiming, _Server] = WeakKeyDictionary()
_servers_lock = threading.RLock()


def has_server(task: Task) -> bool:
    """Return whether workers for `task` can start without imports."""
    return get_timing(task) in _servers


@final
class SubprocessEnv(BatchedEnv):
    """Envs partitioned among worker processes."""

    def __init__(
        self, task: Task, count: int, worker_count: int, raw_inputs: Sequence[Input] = ()
    ) -> None:
        boundaries = [count * worker // worker_count for worker in range(worker_count + 1)]
        self._worker_slices = [slice(start, stop) for start, stop in pairwise(boundaries)]
        self._name, self._timing = task.name, get_timing(task)
        self._fixed_timeout = read_limit(TIMEOUT_VARIABLE)
        call_seconds = self._timing.max_call_seconds * ceil(count / worker_count)
        self._timeout = max(_MIN_TIMEOUT_SECONDS, _TIMEOUT_FACTOR * call_seconds)
        self._connections: list[Any] = []
        self._process_ids: list[int] = []
        self._request = "open"
        self._unanswered_count = 0
        self._server: _Server | None = None
        try:
            with _servers_lock:
                self._start_workers(task)
            self._send_requests(
                "open", [(s.stop - s.start, raw_inputs, s.start) for s in self._worker_slices]
            )
        except BaseException:
            self.close()
            raise

    def __len__(self) -> int:
        return self._worker_slices[-1].stop

    def reset_envs(self, seeds: Sequence[range], step_limit: int | None = None) -> Observations:
        self._send_requests("reset_envs", [(seeds[s], step_limit) for s in self._worker_slices])
        return _concatenate_observations(self._receive_responses())

    def send_actions(self, actions: np.ndarray, active_mask: np.ndarray | None = None) -> None:
        self._send_requests(
            "send_actions",
            [
                (actions[s], None if active_mask is None else active_mask[s])
                for s in self._worker_slices
            ],
        )

    def receive_step(self) -> EnvStep:
        steps: list[EnvStep] = self._receive_responses()
        parts = list(zip(self._worker_slices, steps, strict=True))
        return EnvStep(
            _concatenate_observations([step.observations for step in steps]),
            np.concatenate([step.rewards for step in steps]),
            [e._replace(env=s.start + e.env) for s, step in parts for e in step.finished_episodes],
            tuple(
                g._replace(env=s.start + g.env) for s, step in parts for g in step.hindsight_goals
            ),
        )

    def interleave_episodes(self, group_size: int) -> None:
        self._send_requests("interleave_episodes", [(group_size,)] * len(self._connections))

    def record_goals(self) -> None:
        self._send_requests("record_goals", [()] * len(self._connections))

    def take_over(self, expected_digest: str) -> None:
        """From now on, forward log records, and raise `SharedStateError` if shared values change.

        It raises at once unless a worker's `compute_process_digest` is `expected_digest`.
        """
        levels = get_log_levels()
        self._send_requests("take_over", [(levels, s.start == 0) for s in self._worker_slices])
        if self._receive_responses()[0] != expected_digest:
            raise SharedStateError("values that its code refers to differ in a worker")

    def close(self) -> None:
        connections, self._connections = self._connections, []
        for connection in connections:
            with suppress(OSError):
                connection.send(None)
        # Closing a simulator may take long, but a worker that is in a call may never return.
        timeout = _STACK_TIMEOUT_SECONDS if self._unanswered_count else self._timeout
        deadline = time.monotonic() + timeout
        try:
            for connection, process_id in zip(connections, self._process_ids, strict=False):
                with connection:
                    if not _wait_for_exit(connection, deadline):
                        worker_server.kill_process_tree(process_id)
        finally:
            with _servers_lock:
                self._release_server()

    def _release_server(self) -> None:
        server, self._server = self._server, None
        if server:
            server.user_count -= 1
            if not server.user_count:
                del _servers[self._timing]
                server.close()

    def _start_workers(self, task: Task) -> None:
        try:
            if self._timing not in _servers:
                _servers[self._timing] = _Server(task)
            elif _servers[self._timing].shared_state.has_changed():
                raise SharedStateError("values that its code refers to have changed")
            self._server = _servers[self._timing]
            self._server.user_count += 1
            for _ in self._worker_slices:
                connection, process_id = self._server.start_worker()
                self._connections.append(connection)
                self._process_ids.append(process_id)
        except (EOFError, OSError) as error:
            raise RunError(f"Workers for task {task.name!r} did not start: {error!r}.") from error

    def _send_requests(self, request: str, arguments: Sequence[tuple[Any, ...]]) -> None:
        """Send one request to each worker, after the responses that no caller waits for."""
        if self._unanswered_count:
            self._receive_responses()
        self._request, self._unanswered_count = request, len(self._connections)
        for connection, worker_arguments in zip(self._connections, arguments, strict=True):
            with suppress(OSError):  # Receiving reports that the worker has exited.
                connection.send((request, worker_arguments))

    def _receive_responses(self) -> list[Any]:
        start_time = time.monotonic()
        responses = []
        for index in range(len(self._connections)):
            responses.append(self._receive_response(index))
            self._unanswered_count -= 1
        self._timeout = max(self._timeout, _TIMEOUT_FACTOR * (time.monotonic() - start_time))
        return list(map(_raise_if_error, list(map(emit_log_records, responses))))

    def _receive_response(self, index: int) -> Any:
        connection = self._connections[index]
        timeout = self._timeout if self._fixed_timeout is None else self._fixed_timeout or None
        if self._request == "open" and timeout:
            timeout = max(timeout, _MIN_TIMEOUT_SECONDS)
        has_timed_out, response = False, None
        with suppress(EOFError, OSError):
            if has_timed_out := not connection.poll(timeout):
                os.kill(self._process_ids[index], worker_server.STACK_SIGNAL)
            if not has_timed_out or connection.poll(_STACK_TIMEOUT_SECONDS):
                response = connection.recv()
                if not (has_timed_out or isinstance(response, WorkerExit)):
                    return response
        self._timing.crash_count += 1
        if has_timed_out:
            cause = (
                f"its worker process did not respond for {timeout:g} s. If a call may take that "
                f"long, set the environment variable {TIMEOUT_VARIABLE} to more seconds"
            )
        else:
            cause = f"its worker process died ({_describe_exit(response)})"
        stack = response.traceback.strip() if isinstance(response, WorkerExit) else ""
        raise RunError(f"The env of task {self._name!r} is at fault: {cause}.\n{stack}".strip())


def _describe_exit(report: WorkerExit | None) -> str:
    if report is None:
        return "status unknown"
    return f"signal {-report.exit_code}" if report.exit_code < 0 else f"status {report.exit_code}"


def _raise_if_error(response: Any) -> Any:
    if isinstance(response, WorkerError):
        raise response.error from WorkerTraceback(f"\n{response.traceback}")
    return response


def _wait_for_exit(connection: Any, deadline: float) -> bool:
    """Discard responses until the worker exits. Return False if `deadline` passes first."""
    try:
        while connection.poll(max(deadline - time.monotonic(), 0)):
            connection.recv_bytes()
    except (EOFError, OSError):
        return True
    return False


def _concatenate_observations(parts: Sequence[Observations]) -> Observations:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
