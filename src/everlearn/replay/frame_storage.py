"""The replay buffer's storage for the frames of one input, in host or device memory."""

from abc import ABC, abstractmethod
from typing import Any, final

import numpy as np
import torch
from torch import Tensor

from everlearn.core.formats import Input

Index = np.ndarray | slice


def get_frame_shape(input_format: Input) -> tuple[int, ...]:
    """Return the shape stored per step. For a frame stack, that is only the latest frame."""
    return input_format.shape[1:] if input_format.stacked else input_format.shape


class FrameStorage(ABC):
    """An indexed array of frames. Reads return NumPy arrays, or tensors on its device."""

    @abstractmethod
    def write_frames(self, index: Index, frames: np.ndarray) -> None:
        """Store `frames` at `index`."""

    @abstractmethod
    def read_frames(self, index: np.ndarray) -> Any:
        """Return the frames at `index`, which may have any shape."""

    @abstractmethod
    def read_frame_stacks(self, index: np.ndarray) -> Any:
        """Return channels-last images, with the first axis of `index` as their channels."""

    @abstractmethod
    def read_host_frames(self, rows: slice) -> np.ndarray:
        """Return consecutive frames as a NumPy array."""


def create_frame_storage(
    input_format: Input, frame_count: int, device: torch.device | None
) -> FrameStorage:
    """Allocate storage. Vectors stay on the host: they transfer as fast as their indices."""
    shape = (frame_count, *get_frame_shape(input_format))
    if device is None or input_format.kind != "image":
        return _HostFrameStorage(shape, input_format.dtype)
    return _DeviceFrameStorage(shape, input_format.dtype, device)


@final
class _HostFrameStorage(FrameStorage):
    """Stores frames in a NumPy array, whose pages are allocated on the first write."""

    def __init__(self, shape: tuple[int, ...], dtype: str) -> None:
        self._array = np.zeros(shape, dtype)

    def write_frames(self, index: Index, frames: np.ndarray) -> None:
        self._array[index] = frames

    def read_frames(self, index: np.ndarray) -> Any:
        return self._array.take(index, axis=0)

    def read_frame_stacks(self, index: np.ndarray) -> Any:
        import cv2  # Interleaves ten times faster than NumPy or torch.

        planes = self.read_frames(index)
        interleaved = cv2.merge(list(planes.reshape(len(planes), -1, planes.shape[-1])))
        return np.moveaxis(interleaved.reshape(*planes.shape[1:], len(planes)), -1, -3)

    def read_host_frames(self, rows: slice) -> np.ndarray:
        return self._array[rows]


@final
class _DeviceFrameStorage(FrameStorage):
    """Stores frames as bytes, because torch cannot index every dtype."""

    def __init__(self, shape: tuple[int, ...], dtype: str, device: torch.device) -> None:
        empty_frame = torch.from_numpy(np.zeros(shape[1:], dtype))
        self._dtype, self._device = empty_frame.dtype, device
        self._bytes = torch.zeros(
            shape[0], *empty_frame.view(torch.uint8).shape, dtype=torch.uint8, device=device
        )

    def write_frames(self, index: Index, frames: np.ndarray) -> None:
        rows = index if isinstance(index, slice) else self._copy_to_device(np.atleast_1d(index))
        self._bytes[rows] = self._copy_to_device(frames).view(torch.uint8)

    def read_frames(self, index: np.ndarray) -> Any:
        return self._bytes[self._copy_to_device(index)].view(self._dtype)

    def read_frame_stacks(self, index: np.ndarray) -> Any:
        return self.read_frames(index).movedim(0, -1).contiguous().movedim(-1, -3)

    def read_host_frames(self, rows: slice) -> np.ndarray:
        return self._bytes[rows].to("cpu", copy=True).view(self._dtype).numpy()

    def _copy_to_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(self._device, non_blocking=True)
