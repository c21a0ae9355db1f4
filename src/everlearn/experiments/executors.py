"""Execution of jobs on this machine: serially in this process, or in parallel worker processes."""

import pickle
import threading
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from multiprocessing import current_process, spawn
from queue import Empty, SimpleQueue
from typing import Any

import torch

from everlearn.core import signals
from everlearn.core.errors import RunError, UsageError, UsageWarning, print_warning
from everlearn.core.process import Connection, WorkerProcess
from everlearn.experiments.job import Job, JobProgress

ProgressReporter = Callable[[JobProgress], None]

_TRACEBACK_FRAME_COUNT = 3
_POLL_INTERVAL_SECONDS = 0.2  # On Windows, Ctrl-C does not interrupt a wait without a timeout.


def execute_jobs(
    jobs: Sequence[Job], processes: int, report: ProgressReporter
) -> Iterator[tuple[Job, Exception | None]]:
    """Yield each job as it ends, with its error or None. A failure does not stop other jobs."""
    if processes == 1:
        return ((job, _try_run_job(job, report)) for job in jobs)
    return _execute_in_processes(jobs, processes, report)


def _try_run_job(job: Job, report: ProgressReporter) -> Exception | None:
    try:
        job.run_stages(report)
    except (UsageError, RunError) as error:
        return error
    except (OSError, MemoryError, torch.OutOfMemoryError) as error:
        return RunError(f"{type(error).__name__}: {error}")
    except (Exception, SystemExit) as error:  # A bug, possibly in user code: add the traceback.
        frames = "".join(traceback.format_tb(error.__traceback__, -_TRACEBACK_FRAME_COUNT))
        return RunError(f"{type(error).__name__}: {error}\n{frames.rstrip()}")
    return None


def _execute_in_processes(
    jobs: Sequence[Job], processes: int, report: ProgressReporter
) -> Iterator[tuple[Job, Exception | None]]:
    # As with "spawn", a worker gets this `sys.path` and the classes of the `__main__` module.
    preparation = spawn.get_preparation_data("job") | {"start_method": "spawn"}
    del preparation["authkey"]  # It cannot be pickled.
    pending = deque(jobs)
    running: dict[WorkerProcess, Job] = {}
    messages: SimpleQueue[tuple[WorkerProcess, Any]] = SimpleQueue()

    def relay_messages(process: WorkerProcess, pickled_job: bytes) -> None:
        with process:
            try:
                process.connection.send_message((preparation, pickled_job))
                while isinstance(message := process.connection.receive_message(), tuple):
                    messages.put((process, message))
                process.wait()  # Closing its stdin first would interrupt its cleanup.
            except EOFError:
                message = RunError(f"Its process ended with status {process.wait()}.")
            except Exception as error:  # The job's error cannot be unpickled.
                message = error
        messages.put((process, message))

    try:
        while pending or running:
            while pending and len(running) < processes:
                pickled_job = pickle.dumps(job := pending.popleft())
                with signals.defer_signals():  # A process outside `running` would not be stopped.
                    running[process := WorkerProcess(f"{__name__}:serve_job")] = job
                    arguments = process, pickled_job
                    threading.Thread(target=relay_messages, args=arguments, daemon=True).start()
            try:
                process, message = messages.get(timeout=_POLL_INTERVAL_SECONDS)
            except Empty:
                continue
            if isinstance(message, tuple):
                report(JobProgress(*message))
            else:
                yield running.pop(process), message
    finally:
        for process in running:
            process.request_stop()  # The job takes a checkpoint and exits.
        for process in running:
            process.wait()


def serve_job(connection: Connection) -> None:
    """Run one job in a `WorkerProcess`.

    It receives the argument of `multiprocessing.spawn.prepare` and the pickled job. It sends each
    `JobProgress` as a plain tuple, which needs no torch to unpickle, and then its error or None.
    """
    preparation, pickled_job = connection.receive_message()
    connection.forward_stop_request()
    # This flag makes a script without a `__main__` guard raise instead of starting jobs forever.
    vars(current_process())["_inheriting"] = True
    spawn.prepare(preparation)
    del vars(current_process())["_inheriting"]
    job = pickle.loads(pickled_job)
    warnings.simplefilter("once", UsageWarning)
    warnings.showwarning = print_warning
    error = _try_run_job(job, lambda progress: connection.send_message(tuple(progress)))
    connection.send_message(error)
