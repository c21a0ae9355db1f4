"""Copying one seed's newest transitions out of a replay buffer, and into the next stage's."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from everlearn.core.env_step import Observations
from everlearn.core.formats import LABEL
from everlearn.replay.buffer import ReplayBuffer

# Frames are copied in blocks, so that no second full copy exists.
_FRAMES_PER_BLOCK = 1024


class RetainedReplay(NamedTuple):
    """Transitions in a form that is independent of the number of envs and of the capacity.

    Attributes:
        fields: The buffer's per-transition arrays, one env's transitions after another's. Their
            `frame_numbers` index `frames`.
        frames: The frames of each input.
    """

    fields: dict[str, np.ndarray]
    frames: dict[str, np.ndarray]

    @property
    def transition_count(self) -> int:
        """The number of transitions."""
        return len(self.fields["frame_numbers"])


def export_replay(buffer: ReplayBuffer, seed: int, max_bytes: int) -> RetainedReplay:
    """Copy as many of a seed's newest transitions as fit in `max_bytes`."""
    columns, rows, arrays = buffer.get_columns(seed), buffer.get_rows(seed), buffer.fields
    row_bytes = sum(array[0, columns].nbytes for array in arrays.values())
    first_frames = buffer.read_frames(columns[0], np.arange(1))
    frame_bytes = sum(array.nbytes for array in first_frames.values())

    def get_frame_ranges(start: int) -> list[tuple[int, int]]:
        return [
            _get_frame_range(arrays, (rows[start:], column), buffer.frame_stack_size)
            for column in columns
        ]

    def is_within_limit(start: int) -> bool:
        frame_count = sum(end - first for first, end in get_frame_ranges(start))
        return frame_count * frame_bytes + (len(rows) - start) * row_bytes <= max_bytes

    start = bisect_left(range(len(rows)), True, key=is_within_limit)
    ranges = get_frame_ranges(start)
    frame_count = sum(end - first for first, end in ranges)
    frames = {
        name: np.empty((frame_count, *array.shape[1:]), array.dtype)
        for name, array in first_frames.items()
    }
    parts, offset = [], 0
    for column, (first, end) in zip(columns, ranges, strict=True):
        parts.append({name: array[rows[start:], column] for name, array in arrays.items()})
        parts[-1]["frame_numbers"] += offset - first
        for block_start in range(first, end, _FRAMES_PER_BLOCK):
            frame_numbers = np.arange(block_start, min(block_start + _FRAMES_PER_BLOCK, end))
            for name, block in buffer.read_frames(column, frame_numbers).items():
                frames[name][offset : offset + len(block)] = block
            offset += len(frame_numbers)
    fields = {name: np.concatenate([part[name] for part in parts]) for name in arrays}
    return RetainedReplay(fields, frames)


def import_replay(
    buffer: ReplayBuffer, retained: Sequence[RetainedReplay], observations: Observations
) -> None:
    """Fill an empty buffer from each seed's `retained`, and start episodes at `observations`."""
    envs_per_seed = len(buffer.get_columns(0))
    share = min(own.transition_count for own in retained) // envs_per_seed
    row_count = min(share, buffer.row_capacity)
    max_length = max(own.fields["return_lengths"].max(initial=0) for own in retained)
    if not row_count or max_length > buffer.row_capacity:  # The ring could not hold one return.
        return
    frame_counts = []
    for seed, own in enumerate(retained):
        for index, column in enumerate(buffer.get_columns(seed), start=1):
            rows = slice(index * share - row_count, index * share)
            fields = {name: array[rows] for name, array in own.fields.items()}
            first, end = _get_frame_range(own.fields, rows, buffer.frame_stack_size)
            fields["frame_numbers"] = fields["frame_numbers"] - first
            for name in fields.keys() & buffer.fields.keys():
                buffer.fields[name][:row_count, column] = fields[name]
            if buffer.priorities and "priorities" not in fields:
                buffer.priorities.values[:row_count, column] = 1
            # A label refers to a teacher of the earlier call.
            frames = {name: array[first:end] for name, array in own.frames.items() if name != LABEL}
            buffer.write_frames(column, frames)
            frame_counts.append(end - first)
    buffer.continue_after(row_count, np.array(frame_counts), observations)


def _get_frame_range(
    fields: dict[str, np.ndarray], index: Any, frame_stack_size: int
) -> tuple[int, int]:
    """Return the first frame that the transitions at `index` read, and the one after their last."""
    frame_numbers = fields["frame_numbers"][index]
    if not len(frame_numbers):
        return 0, 0
    first = frame_numbers[0] - min(fields["episode_steps"][index][0], frame_stack_size - 1)
    return int(first), int((frame_numbers + fields["return_lengths"][index]).max()) + 1
