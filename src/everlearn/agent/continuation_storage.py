"""Continuations on disk, so that resuming gives the result of an uninterrupted run."""

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from everlearn.agent.task_record import TaskRecord
from everlearn.backend.state_codec import StateDecoder, encode_state
from everlearn.core.files import create_directory, read_versioned_json, write_json
from everlearn.replay.retention import RetainedReplay
from everlearn.training import state_files
from everlearn.training.continuation import Continuation, TrainingState

_FORMAT = 1
_HEADER_FILE = "continuation.json"
_STATE_FILE = "continuation-state.zst"
# Separate from the state, whose encoding would copy them twice.
_FRAMES_FILE = "continuation-frames.zst"


class _Header(msgspec.Struct):
    format: int
    tasks: dict[str, dict[str, Any]]


def save_continuations(
    directory: Path, records: Mapping[str, TaskRecord], with_states: bool = True
) -> None:
    """Write the continuations of `records`, if they have any."""
    continuations = {name: r.continuation for name, r in records.items() if r.continuation}
    if not continuations:
        return
    create_directory(directory)
    states = {name: c.state for name, c in continuations.items() if c.state and with_states}
    if states:
        state_files.write_compressed(directory / _FRAMES_FILE, _get_frame_buffers(states.values()))
        encoded = encode_state({"tasks": {n: _convert_to_dict(s) for n, s in states.items()}})
        state_files.write_compressed(directory / _STATE_FILE, [encoded])
    tasks = {name: vars(c) | {"state": None} for name, c in continuations.items()}
    write_json(directory / _HEADER_FILE, _Header(_FORMAT, tasks))


def load_continuations(directory: Path, records: Mapping[str, TaskRecord]) -> None:
    """Give `records` the continuations in `directory`, with their states unless deleted."""
    if not (directory / _HEADER_FILE).exists():
        return
    header = read_versioned_json(directory / _HEADER_FILE, _Header, _FORMAT)
    with state_files.translate_state_errors(directory / _STATE_FILE):
        states = _read_states(directory) if (directory / _STATE_FILE).exists() else {}
        for name, fields in header.tasks.items():
            continuation = dataclasses.replace(Continuation(**fields), state=states.get(name))
            records[name].continuation = continuation


def delete_training_states(directory: Path) -> None:
    """Delete all but the header, which identifies the next call's checkpoint."""
    for name in (_STATE_FILE, _FRAMES_FILE):
        (directory / name).unlink(missing_ok=True)


def _convert_to_dict(state: TrainingState) -> dict[str, Any]:
    frame_formats = {name: [a.shape, a.dtype.str] for name, a in state.replay.frames.items()}
    return state._asdict() | {"replay": [state.replay.fields, frame_formats]}


def _read_states(directory: Path) -> dict[str, TrainingState]:
    encoded = b"".join(state_files.decompress_blocks(directory / _STATE_FILE))
    states = {}
    for task, values in StateDecoder(encoded, torch.device("cpu")).restore_entry("tasks").items():
        fields, frame_formats = values.pop("replay")
        frames = {name: np.empty(*frame_format) for name, frame_format in frame_formats.items()}
        states[task] = TrainingState(RetainedReplay(fields, frames), **values)
    state_files.read_compressed_into(directory / _FRAMES_FILE, _get_frame_buffers(states.values()))
    return states


def _get_frame_buffers(states: Iterable[TrainingState]) -> list[memoryview]:
    arrays = (array for state in states for array in state.replay.frames.values())
    return [array.data.cast("B") for array in arrays if array.size]
