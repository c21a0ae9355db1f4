"""The checkpoint directory's options, and its cache of agents that have finished a stage."""

import os
import re
import shutil
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec

from everlearn.core.errors import UsageError
from everlearn.core.files import acquire_file_lock, read_versioned_json, write_json
from everlearn.core.results import Stage
from everlearn.core.validation import validate_value

_STAGES_FORMAT = 2
STAGES_FILE = "stages.json"
_OWNED_DIRECTORY_PATTERN = re.compile(r"learn(ing|ed)-[0-9a-f]{16}(-\d+)?|continuation-\d+")
_OWNED_LOCK_PATTERN = re.compile(r"\.[0-9a-f]{16}-\d+\.lock")


@dataclass(frozen=True)
class Checkpointing:
    """The directory and interval of checkpoints, from which the same call resumes.

    Args:
        folder: The checkpoint directory. Any number of calls may share it.
        every: Seconds between checkpoints. By default 20, or more if saving is slow.
        keep_finished: Whether to save the agent at the end of a stage, so that the same call then
            returns at once. If False, the last checkpoint stays until `clear` is called.
        keep_continuation: Whether that agent is saved with the replay and optimiser state that the
            next call on the same task continues from. Pass False if no such call follows.
    """

    folder: str | os.PathLike[str]
    every: float | None = None
    keep_finished: bool = True
    keep_continuation: bool = True

    def __post_init__(self) -> None:
        validate_value(
            "The time between checkpoints", self.every, Annotated[float, msgspec.Meta(ge=0)] | None
        )
        if not isinstance(self.folder, str | os.PathLike):
            raise UsageError(f"checkpoints must be a directory, not {self.folder!r}.")

    @property
    def path(self) -> Path:
        """The checkpoint directory, with `~` expanded."""
        return Path(self.folder).expanduser()

    def clear(self) -> None:
        """Delete all checkpoints and finished agents, and the directory if it is then empty."""
        for path in self.path.glob("*"):
            if _OWNED_DIRECTORY_PATTERN.fullmatch(path.name):
                shutil.rmtree(path, ignore_errors=True)
            elif _OWNED_LOCK_PATTERN.fullmatch(path.name):
                path.unlink(missing_ok=True)
        with suppress(OSError):
            self.path.rmdir()


class FinishedStages(msgspec.Struct):
    """What a call returned. It is written last, so its presence marks a complete cache entry."""

    format: int
    stages: list[Stage]


def lock_stage_key(directory: Path, key: str) -> AbstractContextManager[None]:
    """Keep other processes from training the same stage in this checkpoint directory."""
    message = f"Another process is learning this task in {directory}."
    return acquire_file_lock(directory / f".{key}.lock", message)


def get_entry_directory(directory: Path, key: str) -> Path:
    """Return the directory of the agent that has finished the stage with this key."""
    return directory / f"learned-{key}"


def is_entry_complete(entry_directory: Path) -> bool:
    """Return whether both the agent and its stages have been written."""
    return (entry_directory / STAGES_FILE).exists()


def read_finished_stages(entry_directory: Path) -> FinishedStages:
    """Read the stages of a complete cache entry."""
    return read_versioned_json(entry_directory / STAGES_FILE, FinishedStages, _STAGES_FORMAT)


def write_finished_stages(entry_directory: Path, stages: list[Stage]) -> None:
    """Complete a cache entry whose agent has been saved."""
    write_json(entry_directory / STAGES_FILE, FinishedStages(_STAGES_FORMAT, stages))
