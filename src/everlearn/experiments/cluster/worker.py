"""The functions that run on a Dask worker. They do not import torch.

Each job runs in a `WorkerProcess`, which isolates torch's threads and generator, the working
directory and the user's modules.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from distributed import get_worker

from everlearn import __version__
from everlearn.core.errors import RunError, UsageError
from everlearn.core.process import WorkerProcess

_JOB_ENTRY_POINT = "everlearn.experiments.executors:serve_job"
_PROGRESS_INTERVAL_SECONDS = 0.5
_POLL_INTERVAL_SECONDS = 0.1
_SIGKILL = 9  # Windows has no name for it.

_job_lock = threading.Lock()


class JobKilledError(RunError):
    """A job's process was killed externally, for example by pre-emption of its worker."""


class ClientContext(NamedTuple):
    """The environment of the command that submits the jobs."""

    version: str
    working_directory: str
    module_paths: list[str]
    marker_path: str
    """A temporary file in the experiment directory, to test for shared storage."""


def find_incompatibility(context: ClientContext) -> str | None:
    """Return the reason why this worker cannot run the client's jobs, or None."""
    if context.version != __version__:
        return f"has everlearn {__version__}, not {context.version}. Install the same everywhere."
    marker, working_directory = Path(context.marker_path), Path(context.working_directory)
    for directory, required_path in (
        (marker.parent, marker),
        (working_directory, working_directory),
    ):
        if not os.access(required_path, os.R_OK):
            return (
                f"does not share {directory} with this machine. --out and the working directory "
                "must be on storage that every worker has under the same path."
            )
    return None


def run_job(job: bytes, context: ClientContext, topic: str) -> Exception | None:
    """Run a pickled job, publish its progress on `topic`, and return its error or None."""
    worker = get_worker()
    key = worker.get_current_task()
    if reason := find_incompatibility(context):
        return UsageError(f"The worker {worker.address} {reason}")

    def is_cancelled() -> bool:
        """Return whether the client, or the scheduler after losing the client, cancelled it."""
        return getattr(worker.state.tasks.get(key), "state", "cancelled") == "cancelled"

    environment = dict(os.environ)
    # Dask sets this, and glibc would then release every update's buffers to the system.
    environment.pop("MALLOC_TRIM_THRESHOLD_", None)
    module_paths = list(dict.fromkeys([*map(os.path.abspath, sys.path), *context.module_paths]))
    with (
        _job_lock,
        WorkerProcess(_JOB_ENTRY_POINT, environment, cwd=context.working_directory) as process,
    ):
        process.connection.send_message(({"sys_path": module_paths}, job))
        threading.Thread(target=_stop_on_cancel, args=(is_cancelled, process), daemon=True).start()
        next_report_time = 0.0
        with suppress(EOFError):
            while isinstance(message := process.connection.receive_message(), tuple):
                if time.monotonic() >= next_report_time:
                    worker.log_event(topic, message)
                    next_report_time = time.monotonic() + _PROGRESS_INTERVAL_SECONDS
            error: Exception | None = message
            process.wait()  # Closing its stdin first would interrupt its cleanup.
            return error
        status = process.wait()
        error_type = JobKilledError if -status in (signal.SIGTERM, _SIGKILL) else RunError
        return error_type(
            f"Its process ended with status {status}. The log of the worker "
            f"{worker.address} may have details."
        )


def wait_until_idle() -> None:
    """Return once this worker has no job."""
    with _job_lock:
        pass


def _stop_on_cancel(is_cancelled: Callable[[], bool], process: WorkerProcess) -> None:
    while process.poll() is None:
        if is_cancelled():
            process.request_stop()  # The job takes a checkpoint and exits.
            return
        time.sleep(_POLL_INTERVAL_SECONDS)
