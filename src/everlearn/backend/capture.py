"""Capture and replay of tensor functions as graphs."""

import gc
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, TypeVar, final

import numpy as np
import torch
from torch import Tensor

from everlearn.backend import private_api
from everlearn.backend.cpu_graph import CpuGraph
from everlearn.backend.tracing import CaptureValidator, HostConversionDetector
from everlearn.backend.trees import Array, list_arrays, map_arrays

T = TypeVar("T")

_MAX_CACHED_GRAPHS = 32
# Dispatch modes save and restore process-wide flags, which overlapping threads would leave set.
_dispatch_mode_lock = threading.RLock()


class _ThreadState(threading.local):
    is_capture_suspended = False
    is_replay_suspended = False


_state = _ThreadState()


@contextmanager
def suspend_capture(is_suspended: bool = True) -> Iterator[None]:
    """Within the block, functions without a graph run eagerly. Capturing one takes far longer."""
    previous, _state.is_capture_suspended = _state.is_capture_suspended, is_suspended
    try:
        yield
    finally:
        _state.is_capture_suspended = previous


@contextmanager
def suspend_replay() -> Iterator[None]:
    """Within the block, functions at most warm up, so that dispatch modes see every operator."""
    previous, _state.is_replay_suspended = _state.is_replay_suspended, True
    try:
        yield
    finally:
        _state.is_replay_suspended = previous


def release_cached_gpu_memory() -> None:
    """Empty torch's CUDA cache, which is an error while another thread captures a graph."""
    with _dispatch_mode_lock:
        torch.cuda.empty_cache()


def move_to_device(device: torch.device, tree: Any) -> Any:
    """Return `tree` with its arrays as tensors on `device`. On the CPU they share memory."""
    return map_arrays(lambda array: torch.as_tensor(array).to(device, non_blocking=True), tree)


@final
class GraphRunner:
    """Runs functions as CUDA graphs on a GPU, and as `CpuGraph`s on the CPU.

    A function is called twice per key and input shape: to warm up, and to capture. Later calls
    replay its kernels. It must therefore mutate only tensors, in place, and read no other mutable
    state. A function that passes values between tensors and Python always runs eagerly.
    """

    def __init__(self, device: torch.device, enabled: bool) -> None:
        self.enabled = enabled and private_api.supports_graph_capture(device.type)
        self._device = device
        self._graphs: dict[Hashable, _CapturedFunction] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphRunner, (self._device, self.enabled)  # Graphs refer to the original tensors.

    def run_function(self, key: Hashable, function: Callable[..., T], *inputs: Any) -> T:
        """Return `function(*inputs)`, with arrays as tensors on the device.

        The result is overwritten by the next call with the same `key`.
        """
        if not self.enabled:
            return function(*move_to_device(self._device, inputs))
        arrays = list_arrays(inputs)
        key = (key, *[(array.shape, array.dtype) for array in arrays])
        if (graph := self._graphs.get(key)) is None:
            if _state.is_capture_suspended:
                return function(*move_to_device(self._device, inputs))
            if len(self._graphs) == _MAX_CACHED_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            graph = self._graphs[key] = _CapturedFunction(self._device, inputs)
        result: T = graph.run_function(function, arrays)
        return result

    def clear_graphs(self) -> None:
        """Discard all graphs. Call this after replacing a tensor that they use."""
        self._graphs.clear()


class _CapturedFunction:
    def __init__(self, device: torch.device, inputs: Any) -> None:
        self._device = device
        with torch.inference_mode(False):
            self._inputs = map_arrays(partial(_allocate_static_input, device), inputs)
        self._input_writers = list(
            map(_create_input_writer, list_arrays(self._inputs), list_arrays(inputs))
        )
        self._is_capturable: bool | None = None
        self._replay_graph: Callable[[], None] | None = None

    def run_function(self, function: Callable[..., Any], arrays: list[Array]) -> Any:
        for write, array in zip(self._input_writers, arrays, strict=True):
            write(array)
        if self._replay_graph is not None and not _state.is_replay_suspended:
            self._replay_graph()
            return self._result
        with torch.set_grad_enabled(True), torch.inference_mode(False):
            run = partial(function, *self._inputs)
            if self._is_capturable is False or _state.is_capture_suspended:
                return run()
            if self._is_capturable and _state.is_replay_suspended:
                return run()
            with _dispatch_mode_lock:
                return self._capture_graph(run) if self._is_capturable else self._run_warm_up(run)

    def _run_warm_up(self, run: Callable[[], Any]) -> Any:
        """Run eagerly to create lazy state (optimiser moments, library handles) and validate."""
        with (
            _use_side_stream(self._device),
            CaptureValidator() as validator,  # type: ignore[no-untyped-call]
            HostConversionDetector() as detector,
        ):
            result = run()
        self._is_capturable = validator.is_capturable and detector.is_capturable
        return result

    def _capture_graph(self, run: Callable[[], Any]) -> Any:
        if self._device.type == "cuda":
            graph = torch.cuda.CUDAGraph()
            with _use_side_stream(self._device), _capture_cuda_graph(graph):
                self._result = run()
            self._replay_graph = graph.replay
            self._replay_graph()  # Capturing runs nothing.
        else:
            with CpuGraph() as cpu_graph:
                self._result = run()
            self._is_capturable = cpu_graph.is_capturable
            self._replay_graph = cpu_graph.replay_kernels if cpu_graph.is_capturable else None
        return self._result


def _allocate_static_input(device: torch.device, array: Array) -> Tensor:
    return torch.empty_like(torch.as_tensor(array), device=device)


def _create_input_writer(static_input: Tensor, example: Array) -> Callable[[Any], object]:
    if isinstance(example, Tensor):
        return static_input.copy_
    if static_input.is_cpu:
        return partial(np.copyto, static_input.numpy())
    return lambda array: static_input.copy_(torch.from_numpy(array), non_blocking=True)


@cache
def _get_side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


@contextmanager
def _use_side_stream(device: torch.device) -> Iterator[None]:
    """Switch to a side stream, because CUDA's default stream cannot be captured."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.synchronize(device)
    with torch.cuda.stream(_get_side_stream(device)):
        yield
    torch.cuda.synchronize(device)


@contextmanager
def _capture_cuda_graph(graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    """Capture example `torch.cuda.graph`, but without sharing memory between graphs."""
    with ExitStack() as cleanup:
        if gc.isenabled():  # Freeing an older graph during the capture would invalidate it.
            gc.disable()
            cleanup.callback(gc.enable)
        # Graphs would share cuBLAS's workspace, which is freed with the first of them.
        private_api.clear_cublas_workspaces()
        cleanup.callback(private_api.clear_cublas_workspaces)
        torch.cuda.empty_cache()
        graph.capture_begin(capture_error_mode="thread_local")
        cleanup.callback(graph.capture_end)
        yield
