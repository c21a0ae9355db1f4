"""Reservoir memory: a fixed filter between the env and replay. See docs/memory.md."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar, final

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from everlearn.core.formats import Input, TaskFormat
from everlearn.core.settings import ReservoirSettings
from everlearn.networks.outputs import create_decoder
from everlearn.policies.integrators import Integrators, IntegratorShape
from everlearn.policies.reservoir import Reservoir
from everlearn.policies.tapes import advance_tapes, find_tape_gates

T = TypeVar("T")

MEMORY_KEY = "<memory>"
"""The input name of the memory vector, in replay and in the network's inputs."""

_TAPES_KEY = "<tapes>"

_POOLED_SIDE = 3
_IMAGE_TRACE_LEAK = 0.5
_TRACE_TIME_RATIO = 8.0
_MAX_INPUT_MAGNITUDE = 10.0
_LINEAR_SUM_RANGE = 0.05
# Small byte images often hold codes such as 0 and 1, whose traces would be rounded off in uint8.
_MAX_FLOAT_TRACE_SIZE = 4_096


class _Segments(NamedTuple, Generic[T]):
    """The parts of the memory vector. Those that the settings disable are empty.

    Attributes:
        state: The reservoir's state.
        traces: Exponential moving averages of `reservoir_input`.
        reservoir_input: The observation's features, the previous action and the reward.
        difference: The latest change of the features.
        first_features: The features of the episode's first observation.
        tape_cells: The first cell of each tape.
        sums: The state of the integrators.
    """

    state: T
    traces: T
    reservoir_input: T
    difference: T
    first_features: T
    tape_cells: T
    sums: T


@dataclass(frozen=True)
class MemoryShape:
    """The sizes of a task's memory state: a vector, any tapes, and traces of unstacked images."""

    task: TaskFormat
    settings: ReservoirSettings

    @property
    def feature_count(self) -> int:
        """The number of observation features, with images average-pooled."""
        return sum(map(_count_features, self.task.inputs))

    @property
    def reservoir_input_size(self) -> int:
        """The length of the reservoir input."""
        return self.feature_count + self._action_size + self.settings.sees_reward

    @property
    def tape_gates(self) -> list[int]:
        """The index of the feature that moves each tape."""
        gates = find_tape_gates(self.task, list(map(_count_features, self.task.inputs)))
        return gates if self.settings.tape_length else []

    @property
    def input_groups(self) -> tuple[list[slice], list[slice], list[slice]]:
        """The reservoir input's one-hot features, one-hot actions and other entries."""
        categories: list[slice] = []
        choices: list[slice] = []
        reals: list[slice] = []
        offset = 0
        for entry in self.task.inputs:
            group = categories if entry.kind == "categories" else reals
            group.append(slice(offset, offset := offset + _count_features(entry)))
        actions = slice(offset, offset + self._action_size)
        if self.settings.sees_reward:
            reals.append(slice(actions.stop, actions.stop + 1))
        if self.settings.sees_action:
            (reals if self.task.is_continuous else choices).append(actions)
        return categories, choices, reals

    @property
    def integrator_shape(self) -> IntegratorShape | None:
        """The layout of the sums, or None without integrators."""
        sizes = (sum(part.stop - part.start for part in group) for group in self.input_groups)
        return IntegratorShape(*sizes) if self.settings.integrators else None

    @property
    def segment_sizes(self) -> _Segments[int]:
        """The lengths of the memory vector's segments."""
        settings = self.settings
        return _Segments(
            state=settings.units,
            traces=settings.traces * self.reservoir_input_size,
            reservoir_input=self.reservoir_input_size,
            difference=self.feature_count * settings.sees_change,
            first_features=self.feature_count * settings.sees_start,
            tape_cells=self.feature_count * len(self.tape_gates),
            sums=self.integrator_shape.size if self.integrator_shape else 0,
        )

    @property
    def traced_images(self) -> list[Input]:
        """The image inputs that are not frame stacks."""
        return [
            input_format
            for input_format in self.task.inputs
            if input_format.kind == "image" and not input_format.stacked
        ]

    @property
    def stored_inputs(self) -> tuple[Input, ...]:
        """The formats of the arrays that replay stores in addition to the observation."""
        vector = _create_vector_format(MEMORY_KEY, sum(self.segment_sizes))
        return (*map(_get_trace_format, self.traced_images), vector)

    @property
    def state_inputs(self) -> tuple[Input, ...]:
        """`stored_inputs` and the tapes, of which the network reads only a cell each."""
        size = self.segment_sizes.tape_cells * self.settings.tape_length
        return self.stored_inputs + ((_create_vector_format(_TAPES_KEY, size),) if size else ())

    @property
    def network_format(self) -> TaskFormat:
        """The network's input format: each image with its trace as channels, and the vector."""
        images = (
            msgspec.structs.replace(
                input_format, shape=(2 * input_format.shape[0], *input_format.shape[1:])
            )
            if input_format in self.traced_images
            else input_format
            for input_format in self.task.inputs
            if input_format.kind == "image"
        )
        count_features = self.integrator_shape.feature_count if self.integrator_shape else 0
        vector = _create_vector_format(MEMORY_KEY, sum(self.segment_sizes) + count_features)
        return msgspec.structs.replace(self.task, inputs=(*images, vector))

    @property
    def _action_size(self) -> int:
        return create_decoder(self.task.actions).encoded_size * self.settings.sees_action


@final
class ReservoirMemory(nn.Module):
    """Advances a task's memory state by one step, and normalises its vector for the network."""

    trace_leaks: Tensor
    centre: Tensor
    gain: Tensor

    def __init__(self, shape: MemoryShape) -> None:
        super().__init__()
        self.settings = shape.settings
        self.traced_images = shape.traced_images
        self._input_groups = shape.input_groups
        self._decoder = create_decoder(shape.task.actions)
        self._sizes = shape.segment_sizes
        self._feature_count = shape.feature_count
        self._tape_gates = shape.tape_gates
        self.reservoir = Reservoir(shape.reservoir_input_size, shape.settings.units)
        self.integrators = Integrators(shape.integrator_shape) if shape.integrator_shape else None
        time_constants = _TRACE_TIME_RATIO ** torch.arange(1, 1 + shape.settings.traces)
        self.register_buffer("trace_leaks", 1 / time_constants[:, None], persistent=False)
        self.register_buffer("centre", torch.zeros(1, sum(self._sizes)))
        self.register_buffer("gain", torch.ones(1, sum(self._sizes)))

    def advance_state(
        self,
        previous_observations: Mapping[str, Tensor],
        actions: Tensor,
        rewards: Tensor,
        continues_episode: Tensor,
        observations: Mapping[str, Tensor],
        normalized: Mapping[str, Tensor],
    ) -> dict[str, Tensor]:
        """Return the memory arrays after `actions` led to `observations`.

        `previous_observations` contains the previous memory arrays, which are reset where
        `continues_episode` is false. `normalized` is `observations` after normalisation.
        """
        settings, continues_episode = self.settings, continues_episode[..., None]
        old = _Segments(
            *torch.split(
                previous_observations[MEMORY_KEY] * continues_episode, list(self._sizes), -1
            )
        )
        parts = [_pool_to_vector(x) for x in normalized.values()]
        if settings.sees_action:
            parts.append(self._decoder.encode_actions(actions) * continues_episode)
        if settings.sees_reward:
            symlog_rewards = (rewards.sign() * rewards.abs().log1p()).float()
            parts.append(symlog_rewards[..., None] * continues_episode)
        reservoir_input = torch.cat(parts, -1)
        features = reservoir_input[..., : self._feature_count]
        old_features = old.reservoir_input[..., : self._feature_count]

        memory = {}
        segments = [self.reservoir(old.state, reservoir_input)]
        if settings.traces:
            traces = torch.unflatten(old.traces, -1, (settings.traces, -1))
            traces = torch.lerp(traces, reservoir_input[..., None, :], self.trace_leaks)
            segments.append(traces.flatten(-2))
        segments.append(reservoir_input)
        if settings.sees_change:
            segments.append((features - old_features) * continues_episode)
        if settings.sees_start:
            segments.append(torch.where(continues_episode, old.first_features, features))
        if gates := self._tape_gates:
            tapes = previous_observations[_TAPES_KEY] * continues_episode
            tapes = torch.unflatten(tapes, -1, (len(gates), -1, self._feature_count))
            tapes = advance_tapes(tapes, old_features, gates)
            memory[_TAPES_KEY] = tapes.flatten(-3)
            segments.append(tapes[..., 0, :].flatten(-2))
        if self.integrators:
            groups = ([reservoir_input[..., part] for part in g] for g in self._input_groups)
            segments.append(self.integrators.advance_sums(old.sums, *groups))
        memory[MEMORY_KEY] = torch.cat(segments, -1)
        for image in self.traced_images:
            image_trace = previous_observations[get_trace_name(image)]
            average = torch.lerp(
                image_trace.float(), previous_observations[image.name].float(), _IMAGE_TRACE_LEAK
            )
            average = torch.where(
                continues_episode[..., None, None], average, observations[image.name].float()
            )
            memory[get_trace_name(image)] = average.to(image_trace.dtype)
        return memory

    def forward(self, vector: Tensor) -> Tensor:
        """Return the normalised, clipped memory vector, and the features of any counts."""
        normalized = (vector - self.centre).mul_(self.gain)
        normalized.clamp_(-_MAX_INPUT_MAGNITUDE, _MAX_INPUT_MAGNITUDE)
        if not self.integrators:
            return normalized
        start = sum(self._sizes) - self._sizes.sums
        # Sums outgrow the warm-up's range when a better policy makes episodes longer.
        sums = (normalized[..., start:] / _LINEAR_SUM_RANGE).asinh() * _LINEAR_SUM_RANGE
        parts = [normalized[..., :start], sums]
        if self.integrators.shape.feature_count:
            parts.append(self.integrators(vector[..., start:]))
        return torch.cat(parts, -1)

    def fit_statistics(self, vectors: np.ndarray) -> None:
        """Standardise each entry, so that old and recent inputs have similar magnitudes."""
        std = vectors.std(axis=0, dtype=np.float64)
        is_constant = std <= 1e-6 * np.abs(vectors).max(axis=0)
        gain = 1 / np.where(is_constant, 1, std)
        gains = _Segments(*np.split(gain, np.cumsum(self._sizes[:-1])))
        # These are already normalised.
        for segment in (gains.reservoir_input, gains.first_features, gains.tape_cells):
            segment[:] = 1
        if self.integrators:
            self.integrators.fit_statistics(vectors[:, -self._sizes.sums :])
            np.minimum(gains.sums, 1, out=gains.sums)  # A rare event must not be amplified.
        # These have many more entries than the observation, and would dominate it.
        for segment in (gains.state, gains.traces, gains.first_features, gains.sums):
            segment *= self.settings.state_gain
        self.centre.copy_(torch.from_numpy(vectors.mean(axis=0, dtype=np.float64)))
        self.gain.copy_(torch.from_numpy(np.minimum(gain, 1e30)))


def get_trace_name(image: Input) -> str:
    """Return the input name of an image's trace."""
    return f"<trace>{image.name}"


def _get_trace_format(image: Input) -> Input:
    is_byte_image = image.dtype == "uint8" and image.high == (255,)
    dtype = "uint8" if is_byte_image and image.size > _MAX_FLOAT_TRACE_SIZE else "float32"
    return msgspec.structs.replace(image, name=get_trace_name(image), dtype=dtype)


def _create_vector_format(name: str, size: int) -> Input:
    return Input(name, "vector", (size,), "float32", (size,))


def _count_features(input_format: Input) -> int:
    is_image = input_format.kind == "image"
    return input_format.shape[0] * _POOLED_SIDE**2 if is_image else input_format.size


def _pool_to_vector(normalized: Tensor) -> Tensor:
    if normalized.dim() < 4:
        return normalized
    return nn.functional.adaptive_avg_pool2d(normalized, _POOLED_SIDE).flatten(1)
