"""An emulated CUDA device, which computes on the CPU and enforces CUDA's placement rules.

It finds operators that mix devices, and conversions of device tensors to arrays. It runs neither
CUDA kernels nor CUDA graphs.
"""

from contextlib import contextmanager

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from everlearn.backend import private_api

GPU = torch.device("cuda", 0)
FREE_BYTES = 80 * 10**9
MIXED_DEVICE_FUNCTIONS = {"__set__", "_has_compatible_shallow_copy_type", "copy_", "grad"}


def get_storage(tensor):
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()


def is_on_gpu(tensor):
    return hasattr(get_storage(tensor), "is_on_gpu")


def list_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def mark_as_on_gpu(result):
    for tensor in list_tensors(result):
        get_storage(tensor).is_on_gpu = True
    return result


def convert_tensor(tensor, device, **arguments):
    """Follow `Tensor.to`, which copies if the device changes."""
    targets_gpu = is_on_gpu(tensor) if device is None else torch.device(device).type == "cuda"
    arguments["copy"] = arguments.get("copy", False) or targets_gpu != is_on_gpu(tensor)
    result = tensor.to(**arguments)
    return mark_as_on_gpu(result) if targets_gpu else result


def call_to(tensor, *args, copy=False, **kwargs):
    device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    if args and isinstance(args[0], Tensor) and is_on_gpu(args[0]):
        device = GPU
    memory_format = memory_format or torch.preserve_format
    return convert_tensor(tensor, device, dtype=dtype, memory_format=memory_format, copy=copy)


def select_checked_tensors(name, args, kwargs):
    """Return the arguments that must share a device. Indices may be on the CPU."""
    if name in MIXED_DEVICE_FUNCTIONS:
        return []
    if name not in ("__getitem__", "__setitem__"):
        return list_tensors((args, kwargs))
    indices = [leaf for leaf in tree_leaves(args[1]) if getattr(leaf, "ndim", 0)]
    checked = [args[0], *filter(is_on_gpu, list_tensors(indices))]
    return checked + list_tensors(args[2:]) * bool(indices)


class EmulatedGpu(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name == "to":
            return call_to(*args, **kwargs)
        if name == "cpu":
            return convert_tensor(args[0], "cpu")
        if name != "_parse_to" and (device := kwargs.get("device")) is not None:
            return convert_tensor(func(*args, **kwargs | {"device": "cpu"}), device)
        if not any(map(is_on_gpu, list_tensors((args, kwargs)))):
            return func(*args, **kwargs)
        if name in ("device", "is_cpu", "is_cuda"):
            return {"device": GPU, "is_cpu": False, "is_cuda": True}[name]
        if name in ("numpy", "__array__"):
            if not kwargs.get("force"):
                raise TypeError("Can't convert a cuda:0 tensor to numpy.")
            return args[0].numpy(force=True).copy()
        checked = select_checked_tensors(name, args, kwargs)
        if any(map(is_on_gpu, checked)) and any(t.dim() and not is_on_gpu(t) for t in checked):
            raise RuntimeError(f"{name} expected all tensors to be on the same device.")
        if name == "_fused_adam_":  # The CPU's kernel has another dtype.
            kwargs["lr"] = kwargs["lr"].double()
        result = func(*args, **kwargs)
        return result if name == "copy_" else mark_as_on_gpu(result)


@contextmanager
def emulate_gpu():
    """Within the block and this thread, torch reports one GPU."""
    supports_graph_capture = private_api.supports_graph_capture
    with pytest.MonkeyPatch.context() as patch, EmulatedGpu():
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "device_count", lambda: 1)
        patch.setattr(torch.cuda, "mem_get_info", lambda *_: (FREE_BYTES, FREE_BYTES))
        patch.setattr(
            private_api,
            "supports_graph_capture",
            lambda device_type="cpu": device_type == "cpu" and supports_graph_capture(),
        )
        yield GPU
