"""How agents and tasks map to the runs and keys of an experiment tracker."""

import re
import zlib
from collections.abc import Sequence
from typing import TypeVar

from everlearn.core.errors import UsageError
from everlearn.core.results import Stage

RunT = TypeVar("RunT")

STEP_RANGE_KEY = "step_range"
_MAX_TASK_KEY_LENGTH = 150
# MLflow treats a key as a path, and Weights & Biases gives "." and "*" a meaning.
_INVALID_KEY_PATTERN = re.compile(r"[^\w/-]|^/|/$|(?<=/)/")


def validate_runs(
    runs: Sequence[RunT | None], run_type: type[RunT], start_function: str
) -> list[RunT]:
    """Return `runs`, or raise `UsageError` unless each is a result of `start_function`."""
    for run in runs:
        if not isinstance(run, run_type):
            problem = "There is no active run" if run is None else f"{run!r} is not a run"
            raise UsageError(
                f"{problem}. Call {start_function} before creating the callback, or pass the runs "
                "that it returned as separate arguments."
            )
    return [run for run in runs if run is not None]


def select_run(runs: Sequence[RunT], index: int) -> tuple[RunT, str]:
    """Return the run and key prefix of the agent at `index`. Without a run, it shares the first."""
    return (runs[index], "") if index < len(runs) else (runs[0], f"agent-{index}/")


def format_task_key(task: str) -> str:
    """Return `task` as a valid part of a key. A checksum keeps changed names distinct."""
    key = _INVALID_KEY_PATTERN.sub("_", task[:_MAX_TASK_KEY_LENGTH])
    return key if key == task else f"{key}-{zlib.crc32(task.encode()):08x}"


def collect_settings(result: Stage, prefix: str) -> dict[str, object]:
    """Return the stage's resolved settings, under the keys TASK/SETTING."""
    task_key = format_task_key(result.task)
    return {f"{prefix}{task_key}/{name}": value for name, value in result.settings.items()}
