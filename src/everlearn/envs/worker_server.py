"""The processes behind `SubprocessEnv`: one server per task, which starts and supervises workers.

The server loads the task once and forks each worker, so imports cost their time and memory once.
It imports neither torch nor the user's script. If the task's imports start a thread or open a file,
forking is unsafe, and workers are spawned instead.
"""

import atexit
import faulthandler
import gc
import io
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Listener, wait
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle  # type: ignore[import-untyped]
import gymnasium as gym
import psutil

from everlearn.core.errors import RunError, UsageError
from everlearn.core.process import Connection
from everlearn.envs.batched import SerialEnv
from everlearn.envs.identity.code_digest import compute_code_digest, find_string_constants
from everlearn.envs.isolation.shared_state import SharedState
from everlearn.envs.registry import find_spec, is_builtin
from everlearn.envs.task import Task, get_env_source
from everlearn.envs.worker_logging import RecordCollector

STACK_SIGNAL = getattr(signal, "SIGUSR1", signal.SIGTERM)
"""Ends a worker. On POSIX it first records its stack."""

CLOSE_TIMEOUT_SECONDS = 5.0

_LOAD_TIMEOUT_SECONDS = 120
_PARENT_POLL_SECONDS = 0.2
_EXIT_TIMEOUT_SECONDS = 1.0
# The path of a Unix socket has at most 104 bytes on macOS, and 108 on Linux.
_MAX_TEMPORARY_PATH_BYTES = 64


class WorkerError(NamedTuple):
    """The response to a request that raised."""

    error: BaseException
    traceback: str


class WorkerExit(NamedTuple):
    """The server's report of a worker's death, with the stack at a fatal signal."""

    exit_code: int
    traceback: str


class SharedStateError(Exception):
    """A value that the envs share with the user's program has changed in one of the processes."""


class _Worker(NamedTuple):
    process: Any
    connection: Any
    stack_file: Path


def serialize_task(task: Task) -> bytes:
    """Return the task, the ids that its code names, and a hash of that code and its constants."""
    source = get_env_source(task)
    names = find_string_constants(source) | ({task.env} if isinstance(task.env, str) else set())
    specs = [gym.registry[name] for name in sorted(names) if name in gym.registry]
    _ = task.format, task.traits  # Cached, so that no worker probes the env.
    content: bytes = cloudpickle.dumps((task, specs, compute_code_digest(source)))
    return content


def _load_task(content: bytes) -> Task:
    with warnings.catch_warnings(action="ignore"):  # An import may register an id again.
        task, specs, expected_digest = pickle.loads(content)
        for spec in specs:
            if is_builtin(spec):
                find_spec(spec.id)  # It imports the suite.
            gym.registry[spec.id] = spec  # The user may have edited a built-in one too.
        digest = compute_code_digest(get_env_source(task))
    if digest != expected_digest:
        raise RunError("its modules have been changed since they were imported")
    assert isinstance(task, Task)
    return task


def serve_workers(parent: Connection) -> None:
    """Load a task and start workers on request, in a `WorkerProcess`, until the parent is gone."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The parent may have a step to finish.
    parent_id, workers = os.getppid(), list[_Worker]()
    _set_alarm(_LOAD_TIMEOUT_SECONDS)
    content, authentication_key = parent.receive_message()
    resources = _count_resources()
    try:
        task = _load_task(content)
    except BaseException as error:
        parent.send_message(_describe_error(error))
        return
    can_fork = sys.platform == "linux" and _count_resources() == resources
    context: Any = multiprocessing.get_context("fork" if can_fork else "spawn")
    is_posix = os.name == "posix"
    is_too_long = is_posix and len(tempfile.gettempdirb()) > _MAX_TEMPORARY_PATH_BYTES
    with (
        tempfile.TemporaryDirectory("", "everlearn-", "/tmp" if is_too_long else None) as directory,
        Listener(
            f"{directory}/socket" if is_posix else None, authkey=authentication_key
        ) as listener,
    ):
        parent.send_message(listener.address)
        control = listener.accept()
        try:
            while os.getppid() == parent_id:
                _set_alarm(0)
                ready = wait(
                    [control, *(w.process.sentinel for w in workers)], _PARENT_POLL_SECONDS
                )
                workers = [worker for worker in workers if not _report_exit(worker)]
                if control in ready:
                    control.recv()
                    _set_alarm(_LOAD_TIMEOUT_SECONDS)
                    connection = listener.accept()
                    stack_file = Path(directory, str(time.monotonic_ns()))
                    inherited = [control, *(w.connection for w in workers)] if can_fork else []
                    arguments = task if can_fork else content, connection, stack_file, inherited
                    process = context.Process(target=_serve_envs, args=arguments)
                    process.start()
                    workers.append(_Worker(process, connection, stack_file))
                    control.send(process.pid)
        except (EOFError, OSError):
            pass
        finally:
            _stop_workers(workers)


def kill_process_tree(process_id: int) -> None:
    """Kill a process and its descendants, such as the simulators that its envs have started."""
    with suppress(psutil.Error):
        root = psutil.Process(process_id)
        for process in [*root.children(recursive=True), root]:
            with suppress(psutil.Error):
                process.kill()


def _set_alarm(seconds: int) -> None:
    """End this process after `seconds`, or never for 0. Unlike a thread, this permits forking."""
    if sys.platform != "win32":
        signal.alarm(seconds)


def _count_resources() -> tuple[int, int]:
    process = psutil.Process()
    return process.num_threads(), process.num_fds() if sys.platform == "linux" else 0


def _report_exit(worker: _Worker) -> bool:
    """If the worker has exited, answer its pending request. Return whether it has."""
    if (exit_code := worker.process.exitcode) is None:
        return False
    stack = worker.stack_file.read_text(errors="replace") if worker.stack_file.exists() else ""
    worker.stack_file.unlink(missing_ok=True)
    with suppress(OSError), worker.connection:
        worker.connection.send(WorkerExit(exit_code, stack))
    return True


def _stop_workers(workers: Sequence[_Worker]) -> None:
    """Let the workers close their envs, and kill those that are still in a call."""
    deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
    for worker in workers:
        worker.process.join(max(deadline - time.monotonic(), 0))
        if worker.process.exitcode is None:
            kill_process_tree(worker.process.pid)
            worker.process.join()


def _describe_error(error: BaseException) -> WorkerError:
    """Return `error` as a type that the parent can unpickle, with the traceback of its cause."""
    text = "".join(traceback.format_exception(error.__cause__ or error))
    known_types = (UsageError, RunError, SharedStateError, KeyboardInterrupt, SystemExit)
    if type(error) not in known_types:
        error = RunError(f"A worker process failed with {error!r}.")
    return WorkerError(error, text)


def _serve_envs(
    source: Task | bytes, connection: Any, stack_file: Path, inherited: Sequence[Any]
) -> None:
    for other_connection in inherited:
        other_connection.close()
    with stack_file.open("w") as file, suppress(EOFError, OSError):
        faulthandler.enable(file, all_threads=False)
        if sys.platform != "win32":
            faulthandler.register(STACK_SIGNAL, file, all_threads=False, chain=True)
        signal.signal(signal.SIGTERM, lambda *_: None)  # Unlike SIG_IGN, exec resets a handler.
        if isinstance(source, Task):  # The worker is forked, and will end with `os._exit`.
            with _run_exit_handlers():
                _answer_requests(source, connection)
        else:
            _answer_requests(_load_task(source), connection)


@contextmanager
def _run_exit_handlers() -> Iterator[None]:
    """After a block, run its `atexit` handlers and flush its files, as the interpreter would."""
    atexit._clear()
    gc.freeze()  # `get_objects` and `collect` then skip the server's objects.
    try:
        yield
    finally:
        atexit._run_exitfuncs()
        for value in gc.get_objects():
            if type(value) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
                with suppress(OSError, ValueError):  # The file is closed.
                    value.flush()
        gc.collect()


def _answer_requests(task: Task, connection: Any) -> None:
    envs: SerialEnv | None = None
    shared_state: SharedState | None = None
    collector = RecordCollector()
    try:
        while (message := connection.recv()) is not None:
            request, arguments = message
            response: Any = None
            try:
                if request == "open":
                    SharedState(get_env_source(task)).reseed_spaces()
                    envs = SerialEnv(task, task.format, *arguments)
                elif request == "take_over":
                    log_levels, needs_digest = arguments
                    collector.replace_handlers(log_levels)
                    shared_state = SharedState(get_env_source(task))
                    if needs_digest and envs:
                        response = envs.compute_process_digest(task)
                else:
                    response = getattr(envs, request)(*arguments)
                    if request == "send_actions":
                        assert envs is not None
                        response = envs.receive_step()
                    if shared_state and shared_state.poll_changes():
                        raise SharedStateError
            except BaseException as error:
                response = _describe_error(error)
            connection.send(collector.attach_records(response))
    finally:
        if envs is not None:
            envs.close()
