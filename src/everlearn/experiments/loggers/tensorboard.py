"""Callbacks that write returns and diagnostics to TensorBoard event files."""

import os
import struct
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, final

import msgspec
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import masked_crc32c

from everlearn.core.files import create_directory
from everlearn.experiments.loggers.base import LoggingCallback, ScalarLog, StepRange

_STEP_RANGE_FILE = "steps.json"
_STEP_RANGE_BYTES = 64


@final
class _EventFile(ScalarLog):
    """An event file, which is open only during a write."""

    WRITE_ERRORS = OSError

    def __init__(self, directory: Path, start_step: int | None = None) -> None:
        """Without `start_step`, a file in `directory` stores the step range."""
        create_directory(directory)
        super().__init__(f"the TensorBoard directory {directory.absolute()}")
        self._path = directory.absolute() / f"events.out.tfevents.{time.time_ns()}"
        self._range_path = self._path.with_name(_STEP_RANGE_FILE)
        self._start_step = start_step
        self._written_bytes = 0

    def _read_step_range(self) -> StepRange:
        if self._start_step is not None:
            return StepRange(self._start_step, self._start_step)
        content = self._range_path.read_bytes() if self._range_path.exists() else b""
        return msgspec.json.decode(content or b"[]", type=StepRange)

    def _write_step_range(self) -> None:
        if self._start_step is None:
            self._range_path.touch()
            with self._range_path.open("r+b") as file:  # Truncation would not survive a kill.
                file.write(msgspec.json.encode(self.step_range).ljust(_STEP_RANGE_BYTES))

    def _write_scalars(self, task: str, global_step: int, values: Mapping[str, float]) -> None:
        event = Event(wall_time=time.time(), step=global_step)
        for name, value in values.items():
            event.summary.value.add(tag=f"{name}/{task}", simple_value=value)
        events = [event]
        if not self._written_bytes:
            events[:0] = self._create_header()
        content = b"".join(map(_encode_record, events))
        with self._path.open("ab") as file:
            if self._has_failed:  # Readers stop at the partial record of a failed write.
                file.truncate(self._written_bytes)
            file.write(content)
        self._written_bytes += len(content)

    def _create_header(self) -> list[Any]:
        """The restart event makes readers drop earlier files' points from its step on."""
        step = max(self._get_global_step(stage, stage.resume_step) for stage in self.stages)
        restart = SessionLog(status=SessionLog.START)
        return [
            Event(wall_time=time.time(), file_version="brain.Event:2"),
            Event(wall_time=time.time(), step=step + 1 if step else 0, session_log=restart),
        ]


class TensorBoardCallback(LoggingCallback):
    """Writes the training return, the greedy curve and the diagnostics for TensorBoard.

    The tags are `training/TASK`, `greedy/TASK` and, for each name in `Stage.metrics`, `NAME/TASK`.
    A stage continues the step axis of the previous stage in `directory`. Points that a resumed
    stage repeats replace the earlier ones.

    Args:
        directory: Where to write the event files. With `learn_together`, the first agent writes
            there, and the others to the subdirectories `agent-1`, `agent-2` and so on.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        super().__init__()
        self._directory = Path(directory).expanduser().absolute()

    def _create_log(self, index: int) -> ScalarLog:
        return _EventFile(self._directory / f"agent-{index}" if index else self._directory)


@final
class RunTensorBoardCallback(LoggingCallback):
    """Logs one stage of an experiment's runs, whose records give the step that it starts at."""

    def __init__(self, directories: Sequence[Path], start_steps: Sequence[int]) -> None:
        super().__init__()
        self._directories = directories
        self._start_steps = start_steps

    def _create_log(self, index: int) -> ScalarLog:
        return _EventFile(self._directories[index], self._start_steps[index])


def _encode_record(event: Any) -> bytes:
    """Frame an event as a TFRecord. The writers of tensorboardX cannot append to a file."""
    payload = event.SerializeToString()
    parts = (struct.pack("<Q", len(payload)), payload)
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
