"""Deletes the files that everlearn wrote for a run. Any other file in its directory is kept."""

import re
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from everlearn.agent.stage_cache import Checkpointing
from everlearn.core.files import acquire_file_lock
from everlearn.experiments.directory import ExperimentDirectory, RunResult, compute_job_name

# A job can outlive a killed command until it has written its checkpoint.
_LOCK_TIMEOUT_SECONDS = 60
# By subdirectory. run.json is last, so that an interrupted removal leaves no agent without it.
_GENERATED_FILES = {
    "logs": r"events\.out\.tfevents\.\d+",
    "agent": r"agent\.json|weights-[0-9a-f]{12}\.safetensors",
    ".": r"run\.json|\.lock",
}


def lock_run(run_directory: Path) -> AbstractContextManager[None]:
    """Hold the lock that keeps other processes from writing to `run_directory`."""
    message = f"Another process is training in {run_directory}."
    return acquire_file_lock(run_directory / ".lock", message, _LOCK_TIMEOUT_SECONDS)


def remove_runs(
    output: ExperimentDirectory, run_directories: Collection[Path], records: Collection[RunResult]
) -> None:
    """Delete the runs in `run_directories`. `records` are those of their records that are valid."""
    job_names = {record.under_way["job"] for record in records if record.under_way}
    job_names |= {  # A damaged record does not name its job.
        compute_job_name(group.runs)
        for group in output.read_groups()
        if any((output.path / agent).parent in run_directories for agent in group.runs)
    }
    for run_directory in run_directories:
        with lock_run(run_directory):  # Fails before the first deletion if a job is still running.
            pass
    for job_name in job_names:
        Checkpointing(output.get_checkpoint_directory(job_name)).clear()
    for run_directory in run_directories:
        Checkpointing(output.get_continuation_directory(run_directory)).clear()
        remove_partial_files(run_directory)
        for subdirectory, pattern in _GENERATED_FILES.items():
            for path in _find_files(run_directory / subdirectory, pattern):
                path.unlink()
            with suppress(OSError):  # The directory contains a user's files.
                (run_directory / subdirectory).rmdir()


def remove_partial_files(run_directory: Path) -> None:
    """Delete the temporary files of writes that were killed."""
    for subdirectory, pattern in _GENERATED_FILES.items():
        partial_pattern = rf"\.({pattern}|agent)\.(\d+|lock)\.partial"
        for path in _find_files(run_directory / subdirectory, partial_pattern):
            path.unlink()


def _find_files(directory: Path, pattern: str) -> Iterator[Path]:
    return (path for path in sorted(directory.glob("*")) if re.fullmatch(pattern, path.name))
