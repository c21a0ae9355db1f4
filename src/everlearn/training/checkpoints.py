"""Saving and restoring a stage in progress. See docs/formats.md."""

import hashlib
import shutil
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, final
from uuid import uuid4

import msgspec
import torch

from everlearn.backend.state_codec import StateDecoder, encode_state
from everlearn.core.errors import UsageWarning
from everlearn.core.files import create_directory, read_versioned_json, write_json
from everlearn.training.diagnostics import require_no_nan_weights
from everlearn.training.stage_state import StageState
from everlearn.training.state_files import (
    decompress_blocks,
    read_compressed_into,
    translate_state_errors,
    write_compressed,
)
from everlearn.training.trainer import Trainer
from everlearn.training.training_envs import TrainingEnvs

CHECKPOINT_FORMAT = 2
_HEADER_FILE = "checkpoint.json"
_STATE_FILE = "state.zst"
_MIN_INTERVAL_SECONDS = 20.0
# By default, the interval is at least this many times the duration of a save.
_TRAIN_TO_SAVE_TIME_RATIO = 60


class _CheckpointHeader(msgspec.Struct):
    format: int


class _SavedState(NamedTuple):
    directory: Path
    decoder: StateDecoder


def has_checkpoint(directory: Path) -> bool:
    """Return whether `directory` holds a stage in progress."""
    return any(directory.glob(f"*/{_STATE_FILE}"))


def find_legacy_checkpoints(directory: Path) -> list[Path]:
    """Return the checkpoints in `directory` whose format is too old to resume."""
    paths = []
    for path in sorted(directory.glob(f"learning-*/{_HEADER_FILE}")):
        # Another call's checkpoint may be damaged, newer, or deleted at this moment.
        with suppress(OSError, msgspec.DecodeError):
            header = msgspec.json.decode(path.read_bytes(), type=_CheckpointHeader)
            if header.format < CHECKPOINT_FORMAT:
                paths.append(path.parent)
    return paths


@final
class CheckpointManager:
    """The checkpoint directory and timer of one call of `learn`.

    Attributes:
        has_failed: Whether the latest checkpoint could not be written.
    """

    def __init__(
        self, directory: Path, interval: float | None, save_finished_stages: Callable[[], None]
    ) -> None:
        """A checkpoint omits finished stages, so `save_finished_stages` runs before each one."""
        self.has_failed = False
        self._directory = directory
        self._interval = interval
        self._save_finished_stages = save_finished_stages
        self._outdated_directories: list[Path] = []
        self._schedule_next_save(save_seconds=0)

    @property
    def is_due(self) -> bool:
        """Whether the interval has elapsed."""
        return time.monotonic() >= self._next_save_time

    def save_checkpoint(self, trainer: Trainer, envs: Mapping[str, TrainingEnvs]) -> None:
        """Save the state between two iterations. The previous one stays until this is complete.

        A write that fails, as on a full disk, does not end training: the next one may succeed.
        """
        start_time = time.monotonic()
        for task in trainer.task_trainers.values():
            require_no_nan_weights(task.actor, task.step_count)
        try:
            self._save_finished_stages()
            self.discard_outdated()
            self._write_checkpoint(trainer, envs)
            self.has_failed = False
        except OSError as error:
            if not self.has_failed:
                warnings.warn(
                    f"A checkpoint could not be written ({error}). The previous one is intact, "
                    "and writing is retried at the next checkpoint.",
                    UsageWarning,
                    stacklevel=1,
                )
            self.has_failed = True
        self._schedule_next_save(time.monotonic() - start_time)

    def restore_stage_states(self, states: Sequence[StageState]) -> _SavedState | None:
        """Restore the methods' side, which a trainer is built from. None means no checkpoint."""
        directory = self._get_directory(states)
        if not (path := directory / _STATE_FILE).exists():
            return None
        read_versioned_json(directory / _HEADER_FILE, _CheckpointHeader, CHECKPOINT_FORMAT)
        decoder = StateDecoder(b"".join(decompress_blocks(path)), states[0].preprocessor.device)
        with translate_state_errors(path):
            decoder.restore_entry("stage_states", dict(enumerate(states)))
        return _SavedState(directory, decoder)

    def restore_trainer(
        self, saved_state: _SavedState, trainer: Trainer, envs: Mapping[str, TrainingEnvs]
    ) -> None:
        """Restore the rest into a new trainer, and return its envs to their episodes."""
        directory, decoder = saved_state
        with translate_state_errors(directory / _STATE_FILE):
            for name, active_seeds in decoder.restore_entry("active_seeds").items():
                trainer.task_trainers[name].scheduler.select_seeds(active_seeds)
            decoder.restore_entry("task_trainers", trainer.task_trainers)
            decoder.restore_entry("action_logs", {name: envs[name].action_log for name in envs})
        for name, task in trainer.task_trainers.items():
            replay = task.collector.replay
            for chunk in replay.chunks:
                with replay.access_chunk_frames(chunk, writing=True) as buffers:
                    read_compressed_into(directory / Path(chunk[0]).name, buffers)
            envs[name].restore_episodes(task)
        torch.set_rng_state(torch.from_numpy(decoder.restore_entry("torch_rng")))

    def mark_finished(self, states: Iterable[StageState]) -> None:
        """Mark the checkpoint of these stages for deletion, once their agents have been saved."""
        self._outdated_directories.append(self._get_directory(states))

    def discard_outdated(self) -> None:
        """Delete the marked checkpoints."""
        while self._outdated_directories:
            shutil.rmtree(self._outdated_directories.pop(), ignore_errors=True)

    def _schedule_next_save(self, save_seconds: float) -> None:
        default = max(_MIN_INTERVAL_SECONDS, _TRAIN_TO_SAVE_TIME_RATIO * save_seconds)
        self._next_save_time = time.monotonic() + (
            default if self._interval is None else self._interval
        )

    def _write_checkpoint(self, trainer: Trainer, envs: Mapping[str, TrainingEnvs]) -> None:
        tasks = trainer.task_trainers
        states = [state for task in tasks.values() for state in task.stage_states]
        create_directory(directory := self._get_directory(states))
        write_json(directory / _HEADER_FILE, _CheckpointHeader(CHECKPOINT_FORMAT))
        needed_files = {_HEADER_FILE, _STATE_FILE}
        with ExitStack() as pending_chunks:
            for index, task in enumerate(tasks.values()):
                replay = task.collector.replay
                path = directory / f"replay-{index}-{uuid4().hex[:12]}.zst"
                chunk = pending_chunks.enter_context(replay.add_chunk(path.name))
                with replay.access_chunk_frames(chunk) as buffers:
                    write_compressed(path, buffers)
                pending_chunks.push(partial(_delete_after_write_error, path))
                needed_files |= {name for name, *_ in replay.chunks}
            state = {
                "stage_states": {i: s for i, s in enumerate(states) if s.stage is None},
                "active_seeds": {name: task.actor.active_seeds for name, task in tasks.items()},
                "task_trainers": tasks,
                "action_logs": {name: envs[name].action_log for name in envs},
                "torch_rng": torch.get_rng_state().numpy(),
            }
            write_compressed(directory / _STATE_FILE, [encode_state(state)])
        for path in directory.iterdir():
            if path.name not in needed_files:
                path.unlink()

    def _get_directory(self, states: Iterable[StageState]) -> Path:
        key = msgspec.json.encode([CHECKPOINT_FORMAT, *(state.checkpoint_key for state in states)])
        return self._directory / f"learning-{hashlib.sha256(key).hexdigest()[:16]}"


def _delete_after_write_error(
    path: Path, _: object, error: BaseException | None, __: object
) -> None:
    if isinstance(error, OSError):
        path.unlink()
