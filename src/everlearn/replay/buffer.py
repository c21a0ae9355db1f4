"""The replay buffer, which stores each frame once."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import prod
from typing import final

import numpy as np
import torch

from everlearn.core.actions import ActionFormat
from everlearn.core.env_step import EnvStep, Observations
from everlearn.core.formats import Input
from everlearn.core.state import StateDict
from everlearn.replay.batch import Transitions
from everlearn.replay.frame_storage import create_frame_storage, get_frame_shape
from everlearn.replay.n_step import NStepReturns
from everlearn.replay.priorities import CANDIDATES_PER_SAMPLE, PrioritySampler

_BYTES_PER_TRANSITION = 33
_MAX_REDRAW_COUNT = 64


FrameChunk = tuple[str, int, int]
"""A range of frame numbers in every env, as (name, first frame, end frame exclusive)."""


@final
class ReplayBuffer:
    """A circular buffer of transitions for several seeds, each with several envs.

    Arrays have a row per step and a column per env. Each env has a ring buffer of frames, which
    transitions refer to by frame number. The last observation of a truncated episode takes an
    extra frame, so frame numbers differ between envs.

    Attributes:
        priorities: The sampler for prioritised replay; None if `priority_exponent` is zero.
        chunks: The frame ranges that checkpoints have stored and the buffer still needs.
    """

    def __init__(
        self,
        inputs: Sequence[Input],
        first_observations: Observations,
        *,
        seeds: int,
        capacity: int,
        n_step: int,
        gamma: float,
        actions: ActionFormat,
        priority_exponent: float = 0.0,
        device: torch.device | None = None,
    ) -> None:
        """Allocate `capacity` transitions per seed. Images are stored on `device`, if given."""
        env_count = len(next(iter(first_observations.values())))
        self._inputs = inputs
        self._envs_per_seed = env_count // seeds
        self.frame_stack_size = max(
            input_format.shape[0] if input_format.stacked else 1 for input_format in inputs
        )
        self.row_capacity = max(-(-capacity // self._envs_per_seed), 1)
        self._ring_length = _compute_ring_length(self.row_capacity, self.frame_stack_size)
        self._columns = np.arange(env_count)

        self._frames = {
            input_format.name: create_frame_storage(
                input_format, self._ring_length * env_count, device
            )
            for input_format in inputs
        }
        shape = (self.row_capacity, env_count)
        self._frame_numbers = np.zeros(shape, np.int64)
        self._episode_steps = np.zeros(shape, np.int32)
        self._actions = actions.create_zeros(*shape)
        self._n_step = NStepReturns(shape, n_step, gamma)
        self.priorities = (
            PrioritySampler(shape, seeds, priority_exponent) if priority_exponent else None
        )

        self._extra_fields: dict[str, np.ndarray] = {}

        self._rows_added = 0
        self._oldest_row = np.zeros((seeds, 1), np.int64)
        self._current_frame = np.zeros(env_count, np.int64)
        self._current_episode_step = np.zeros(env_count, np.int32)
        self._store_frames(first_observations, self._columns)
        self.chunks: list[FrameChunk] = []
        self._checkpointed_frame = 0

    @staticmethod
    def estimate_bytes(inputs: Sequence[Input], actions: ActionFormat, capacity: int) -> int:
        """Return the memory use of one seed's full buffer."""
        frame_bytes = sum(
            prod(get_frame_shape(input_format)) * np.dtype(input_format.dtype).itemsize
            for input_format in inputs
        )
        metadata_bytes = _BYTES_PER_TRANSITION + actions.create_zeros().nbytes
        return frame_bytes * _compute_ring_length(capacity, 1) + metadata_bytes * capacity

    @property
    def fields(self) -> dict[str, np.ndarray]:
        """The arrays with an entry per transition, which have the axes (row, column)."""
        fields = self._get_core_fields() | self._n_step.fields | self._extra_fields
        return fields | ({"priorities": self.priorities.values} if self.priorities else {})

    def add_fields(self, dtypes: Mapping[str, np.dtype]) -> None:
        """Add arrays to `fields`, which the caller fills. A dtype may have a shape."""
        for name, dtype in dtypes.items():
            self._extra_fields[name] = np.zeros(self._frame_numbers.shape, dtype)

    def __len__(self) -> int:
        """Return the minimum number of stored transitions over the seeds."""
        return int(self._rows_added - self._oldest_row.max()) * self._envs_per_seed

    def add_step(
        self,
        actions: np.ndarray,
        step: EnvStep,
        is_exploratory: np.ndarray | None = None,
        cut_on_reward_change: bool = False,
    ) -> None:
        """Add one transition per env, from its current observation.

        n-step returns end before a step where `is_exploratory` is true. With
        `cut_on_reward_change`, they end after a step whose reward differs from the previous one,
        and span one step for the rest of that episode.
        """
        row = self._rows_added % self.row_capacity
        self._frame_numbers[row] = self._current_frame
        self._episode_steps[row] = self._current_episode_step
        self._actions[row] = actions
        if self.priorities:
            self.priorities.initialize_row(row)
        self._n_step.add_step(row, step, is_exploratory)
        if cut_on_reward_change:
            self._n_step.cut_on_reward_change(step.rewards)

        self._rows_added += 1
        self._current_frame += 1
        self._current_episode_step += 1
        for episode in step.finished_episodes:
            if episode.last_observation is not None:
                self._store_frames(episode.last_observation, episode.env)
                self._current_frame[episode.env] += 1
            self._current_episode_step[episode.env] = 0
            self._n_step.end_episodes(episode.env)
        self._store_frames(step.observations, self._columns)
        self._evict_overwritten_rows()

    def sample_transitions(
        self,
        generators: Mapping[int, np.random.Generator],
        row_count: int,
        uniformly: bool = False,
        single_step: bool = False,
    ) -> Transitions:
        """Sample `row_count` transitions for each seed in `generators`, with its generator.

        `uniformly` ignores priorities. With `single_step`, `next_observations` are one step ahead
        regardless of the return length, and `discounts` is one unless that step terminated.
        """
        priorities = None if uniformly else self.priorities
        candidate_count = row_count * (CANDIDATES_PER_SAMPLE if priorities else 1)
        indices = self._draw_indices(generators, candidate_count)
        if not (return_lengths := self._n_step.lengths.take(indices)).all():
            self._redraw_autoreset_steps(generators, indices, return_lengths == 0)
        weights = None
        if priorities:
            draws = np.array([generator.random(row_count) for generator in generators.values()])
            indices, weights = priorities.sample_indices(indices, draws)
        columns = indices % len(self._columns)
        frame_numbers, episode_steps, return_lengths = (
            self._frame_numbers.take(indices),
            self._episode_steps.take(indices),
            self._n_step.lengths.take(indices),
        )
        discounts = self._n_step.discounts.take(indices)
        if single_step:
            return_lengths = np.ones_like(return_lengths)
            discounts = self._n_step.not_terminated.take(indices).astype(np.float32)
        return Transitions(
            observations=self._gather_observations(frame_numbers, episode_steps, columns),
            actions=self._actions.reshape(-1, *self._actions.shape[2:]).take(indices, axis=0),
            next_observations=self._gather_observations(
                frame_numbers + return_lengths, episode_steps + return_lengths, columns
            ),
            returns=self._n_step.returns.take(indices),
            discounts=discounts,
            weights=weights,
            indices=indices,
        )

    def compute_max_return(self) -> float:
        """Return the largest magnitude of a stored n-step return."""
        return float(np.abs(self._n_step.returns).max())

    def restart_episodes(self, envs: np.ndarray, observations: Observations) -> None:
        """Truncate the episodes of `envs`, and start new ones from `observations`."""
        self._current_frame[envs] += self._current_episode_step[envs] > 0
        self._current_episode_step[envs] = 0
        self._n_step.end_episodes(envs)
        self._store_frames(observations, self._columns)
        self._evict_overwritten_rows()

    def get_columns(self, seed: int) -> range:
        """Return the columns of a seed's envs."""
        return range(seed * self._envs_per_seed, (seed + 1) * self._envs_per_seed)

    def get_rows(self, seed: int) -> np.ndarray:
        """Return the rows that hold a seed's transitions, from the oldest to the newest."""
        return np.arange(self._oldest_row[seed, 0], self._rows_added) % self.row_capacity

    def get_latest_rows(self, count: int) -> np.ndarray:
        """Return the rows of the last `count` steps in order, as far as the capacity allows."""
        return (np.arange(-min(count, self.row_capacity), 0) + self._rows_added) % self.row_capacity

    def read_next_observations(self, indices: np.ndarray) -> Observations:
        """Return the observations one step after the transitions at `indices`."""
        return self._gather_observations(
            self._frame_numbers.take(indices) + 1,
            self._episode_steps.take(indices) + 1,
            indices % len(self._columns),
        )

    def read_frames(self, column: int, frame_numbers: np.ndarray) -> dict[str, np.ndarray]:
        """Copy frames of one env to main memory."""
        indices = self._compute_frame_index(frame_numbers, column)
        return {
            name: torch.as_tensor(storage.read_frames(indices)).numpy(force=True)
            for name, storage in self._frames.items()
        }

    def write_frames(self, column: int, frames: Mapping[str, np.ndarray]) -> None:
        """Store frames of one env under the numbers from zero, as far as the ring holds them."""
        for name, array in frames.items():
            frame_numbers = np.arange(len(array))[-self._ring_length :]
            indices = self._compute_frame_index(frame_numbers, column)
            self._frames[name].write_frames(indices, array[-self._ring_length :])

    def continue_after(
        self, row_count: int, frame_counts: np.ndarray, observations: Observations
    ) -> None:
        """Start episodes at `observations`, after rows and frames that were written directly."""
        self._rows_added, self._current_frame = row_count, frame_counts
        self.restart_episodes(np.ones(len(self._columns), bool), observations)

    @contextmanager
    def add_chunk(self, name: str) -> Iterator[FrameChunk]:
        """Register the frames since the previous chunk as `name`, and drop overwritten chunks.

        If the block raises, the change is rolled back, so the next chunk includes these frames.
        """
        previous = self.chunks, self._checkpointed_frame
        end = int(self._current_frame.max()) + 1
        self.chunks = [chunk for chunk in self.chunks if chunk[2] > end - self._ring_length]
        self.chunks.append((name, max(self._checkpointed_frame, end - self._ring_length), end))
        self._checkpointed_frame = int(self._current_frame.min())
        try:
            yield self.chunks[-1]
        except BaseException:
            self.chunks, self._checkpointed_frame = previous
            raise

    @contextmanager
    def access_chunk_frames(
        self, chunk: FrameChunk, writing: bool = False
    ) -> Iterator[list[memoryview]]:
        """Yield the bytes of a chunk's frames. With `writing`, store them again on exit."""
        _, first_frame, end_frame = chunk
        start = first_frame % self._ring_length
        stop = start + end_frame - first_frame
        spans = [(start, stop)]
        if stop > self._ring_length:
            spans.append((0, stop - self._ring_length))
        env_count = len(self._columns)
        regions = [
            (storage, slice(span_start * env_count, span_stop * env_count))
            for storage in self._frames.values()
            for span_start, span_stop in spans
        ]
        arrays = [storage.read_host_frames(rows) for storage, rows in regions]
        yield [array.data.cast("B") for array in arrays]
        if writing:
            for (storage, rows), array in zip(regions, arrays, strict=True):
                storage.write_frames(rows, array)

    def get_state(self) -> StateDict:
        return {
            **self._get_core_fields(),
            "extra_fields": self._extra_fields,
            "rows_added": self._rows_added,
            "oldest_row": self._oldest_row,
            "current_frame": self._current_frame,
            "current_episode_step": self._current_episode_step,
            "n_step": self._n_step,
            "chunks": self.chunks,
            "checkpointed_frame": self._checkpointed_frame,
            "priorities": self.priorities,
        }

    def load_state(self, state: StateDict) -> None:
        self._frame_numbers = state["frame_numbers"]
        self._episode_steps = state["episode_steps"]
        self._actions = state["actions"]
        self._extra_fields = state["extra_fields"]
        self._rows_added = state["rows_added"]
        self._oldest_row = state["oldest_row"]
        self._current_frame = state["current_frame"]
        self._current_episode_step = state["current_episode_step"]
        self.chunks = state["chunks"]
        self._checkpointed_frame = state["checkpointed_frame"]

    def _draw_indices(
        self, generators: Mapping[int, np.random.Generator], count: int
    ) -> np.ndarray:
        """Draw `count` of each seed's entries uniformly."""
        draws = np.array([generator.random(count) for generator in generators.values()])
        seeds = np.array(list(generators))[:, None]
        oldest_row = self._oldest_row[seeds, 0]
        transition_counts = (self._rows_added - oldest_row) * self._envs_per_seed
        rows, envs = np.divmod((draws * transition_counts).astype(np.int64), self._envs_per_seed)
        indices: np.ndarray = (
            (rows + oldest_row) % self.row_capacity * len(self._columns)
            + seeds * self._envs_per_seed
            + envs
        )
        return indices

    def _redraw_autoreset_steps(
        self, generators: Mapping[int, np.random.Generator], indices: np.ndarray, mask: np.ndarray
    ) -> None:
        """Replace the `indices` in `mask` in place. At most every second entry is such a step."""
        for own_indices, own_mask, seed in zip(indices, mask, generators, strict=True):
            positions = np.flatnonzero(own_mask)
            for _ in range(_MAX_REDRAW_COUNT):
                if not positions.size:
                    break
                (drawn,) = self._draw_indices({seed: generators[seed]}, positions.size)
                own_indices[positions] = drawn
                positions = positions[self._n_step.lengths.take(drawn) == 0]

    def _get_core_fields(self) -> dict[str, np.ndarray]:
        return {
            "frame_numbers": self._frame_numbers,
            "episode_steps": self._episode_steps,
            "actions": self._actions,
        }

    def _store_frames(
        self, observations: Mapping[str, np.ndarray], columns: np.ndarray | int
    ) -> None:
        index = self._compute_frame_index(self._current_frame[columns], columns)
        for input_format in self._inputs:
            array = observations[input_format.name]
            self._frames[input_format.name].write_frames(
                index, array[..., -1, :, :] if input_format.stacked else array
            )

    def _gather_observations(
        self, frame_numbers: np.ndarray, episode_steps: np.ndarray, columns: np.ndarray
    ) -> Observations:
        observations = {}
        for input_format in self._inputs:
            storage = self._frames[input_format.name]
            if input_format.stacked:
                # A stack is padded with its episode's first frame.
                lags = np.minimum(np.arange(input_format.shape[0])[::-1, None, None], episode_steps)
                observations[input_format.name] = storage.read_frame_stacks(
                    self._compute_frame_index(frame_numbers - lags, columns)
                )
            else:
                observations[input_format.name] = storage.read_frames(
                    self._compute_frame_index(frame_numbers, columns)
                )
        return observations

    def _compute_frame_index(
        self, frame_numbers: np.ndarray, columns: np.ndarray | int
    ) -> np.ndarray:
        index: np.ndarray = frame_numbers % self._ring_length * len(self._columns) + columns
        return index

    def _evict_overwritten_rows(self) -> None:
        if (excess_row_count := self._rows_added - self.row_capacity) > 0:
            np.maximum(self._oldest_row, excess_row_count, out=self._oldest_row)
        oldest_frame = self._current_frame - (self._ring_length - self.frame_stack_size)
        if oldest_frame.max() <= 0:
            return
        while True:
            rows = self._oldest_row.repeat(self._envs_per_seed) % self.row_capacity
            is_stale = self._frame_numbers[rows, self._columns] < oldest_frame
            is_overwritten = is_stale.reshape(-1, self._envs_per_seed).any(axis=1, keepdims=True)
            if not is_overwritten.any():
                return
            self._oldest_row += is_overwritten


def _compute_ring_length(row_capacity: int, frame_stack_size: int) -> int:
    """Return a length that fits the extra frames of one truncation per 100 steps."""
    return row_capacity + row_capacity // 100 + frame_stack_size + 2
