"""Submission of jobs to a Dask cluster, one per worker."""

import pickle
import sys
import sysconfig
import time
import warnings
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, final
from uuid import uuid4

from distributed import Client, wait

from everlearn import __version__
from everlearn.core.errors import RunError, UsageError, UsageWarning
from everlearn.experiments.cluster import worker
from everlearn.experiments.executors import ProgressReporter
from everlearn.experiments.job import Job, JobProgress
from everlearn.experiments.scheduling import WorkerResources

_RESPONSE_TIMEOUT_SECONDS = 5
_STOP_TIMEOUT_SECONDS = 60
_POLL_INTERVAL_SECONDS = 0.2
_MAX_KILL_COUNT = 5
_KILLED_JOB_HINT = "Workers may lack memory, or be pre-empted. Run the same command to resume."
_MARKER_PREFIX = ".everlearn-shared-"
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


@contextmanager
def connect_to_cluster(address: str, out: Path) -> Iterator["Cluster"]:
    """Connect to the scheduler at `address`, wait for a worker, and check that all share `out`."""
    try:
        if not address.strip():  # Dask would start a cluster of its own.
            raise ValueError("it is empty")
        client = Client(address, timeout=_RESPONSE_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"No Dask scheduler answers at {address!r} ({error}). Give the address that it "
            "printed when it started, such as tcp://HOST:8786."
        ) from None
    for stale_marker in out.glob(f"{_MARKER_PREFIX}*"):
        stale_marker.unlink()
    with client, NamedTemporaryFile(dir=out.absolute(), prefix=_MARKER_PREFIX) as marker:
        Path(marker.name).chmod(0o644)  # Workers may run as another user.
        yield Cluster(
            client,
            worker.ClientContext(
                __version__, str(Path.cwd()), _get_user_module_paths(), marker.name
            ),
        )


@final
class Cluster:
    """Assigns jobs to workers, because Dask would assign one job per worker thread.

    Attributes:
        workers: The resources of the workers that were connected at the start.
    """

    def __init__(self, client: Client, context: worker.ClientContext) -> None:
        self._client: Any = client
        self._client_context = context
        self._was_empty = False
        while not (workers := self._list_workers()):
            time.sleep(_POLL_INTERVAL_SECONDS)
        for address, reason in client.run(
            worker.find_incompatibility, context, on_error="return"
        ).items():
            if isinstance(reason, Exception):
                reason = f"cannot run everlearn ({reason!r}). Install the same everywhere."
            if reason:
                raise UsageError(f"The worker {address} {reason}")
        self.workers = WorkerResources(
            len(workers),
            min(info["nthreads"] for info in workers.values()),
            min(info["memory_limit"] or sys.maxsize for info in workers.values()),
        )

    def execute_jobs(
        self, jobs: Sequence[Job], max_concurrent_jobs: int | None, report: ProgressReporter
    ) -> Iterator[tuple[Job, Exception | None]]:
        """Yield each job as it ends, with its error or None. A killed job is resubmitted."""
        topic = f"everlearn-{uuid4().hex}"
        progress_queue: deque[JobProgress] = deque()
        self._client.subscribe_topic(
            topic, lambda event: progress_queue.append(JobProgress(*event[1]))
        )
        pending = deque(jobs)
        running: dict[str, tuple[Job, Any]] = {}
        kill_counts: Counter[str] = Counter()
        try:
            while pending or running:
                workers = self._list_workers()
                for address in workers:
                    has_capacity = len(running) < (max_concurrent_jobs or len(jobs))
                    if pending and has_capacity and address not in running:
                        job = pending.popleft()
                        running[address] = job, self._submit_job(job, address, topic)
                time.sleep(_POLL_INTERVAL_SECONDS)
                while progress_queue:
                    progress = progress_queue.popleft()
                    if any(job.label == progress.label for job, _ in running.values()):
                        report(progress)
                for address, (job, future) in list(running.items()):
                    try:
                        error = _get_job_error(future, address, is_connected=address in workers)
                    except TimeoutError:
                        continue
                    del running[address]
                    if isinstance(error, worker.JobKilledError):
                        kill_counts[job.label] += 1
                        if kill_counts[job.label] < _MAX_KILL_COUNT:
                            pending.appendleft(job)
                            continue
                        error = RunError(
                            f"It was killed {_MAX_KILL_COUNT} times. {error} {_KILLED_JOB_HINT}"
                        )
                    if error is None:
                        report(job.final_progress)
                    yield job, error
        finally:
            self._cancel_jobs({address: future for address, (_, future) in running.items()})

    def _list_workers(self) -> dict[str, Any]:
        """Return the scheduler's information on each connected worker, by address."""
        client = self._client
        try:
            info = client.sync(client.scheduler.identity, n_workers=-1)
        except (OSError, AttributeError):  # The client drops a scheduler that it has lost.
            raise _create_scheduler_lost_error() from None
        workers: dict[str, Any] = info["workers"]
        if not (workers or self._was_empty):
            warnings.warn("The cluster has no workers. Waiting for one.", UsageWarning, 1)
        self._was_empty = not workers
        return workers

    def _submit_job(self, job: Job, address: str, topic: str) -> Any:
        key = f"everlearn-{uuid4().hex}"
        arguments = pickle.dumps(job), self._client_context, topic
        return self._client.submit(worker.run_job, *arguments, key=key, workers=[address])

    def _cancel_jobs(self, futures: dict[str, Any]) -> None:
        """Stop these workers' jobs, and wait for their checkpoints."""
        if futures and self._client.status == "running":
            with suppress(OSError, RunError):
                self._client.cancel(list(futures.values()))
                idle_futures = [
                    self._client.submit(worker.wait_until_idle, workers=[address], pure=False)
                    for address in futures.keys() & self._list_workers().keys()
                ]
                with self._client.as_current():
                    wait(idle_futures, _STOP_TIMEOUT_SECONDS)


def _get_user_module_paths() -> list[str]:
    """Return `sys.path` without installed packages, which each worker provides itself."""
    directories = (Path(directory).absolute() for directory in sys.path)
    return [
        str(directory)
        for directory in directories
        if "site-packages" not in directory.parts
        and not directory.is_relative_to(_STANDARD_LIBRARY)
    ]


def _create_scheduler_lost_error() -> RunError:
    return RunError(
        "The scheduler is unreachable. Run the same command on a new cluster to resume."
    )


def _get_job_error(future: Any, address: str, is_connected: bool) -> Exception | None:
    """Return a finished job's error or None. Raise `TimeoutError` if there is no result yet."""
    if not is_connected:
        future.cancel()
        return worker.JobKilledError(f"The worker {address} disconnected.")
    if future.cancelled():
        raise _create_scheduler_lost_error()
    if future.status not in ("finished", "error"):
        raise TimeoutError
    try:
        error: Exception | None = future.result(_RESPONSE_TIMEOUT_SECONDS)
    except TimeoutError:  # The result was lost with its worker.
        raise
    except Exception as failure:
        return RunError(f"The worker {address} failed with {failure!r}.")
    return error
