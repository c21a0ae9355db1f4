"""The CPU counterpart of a CUDA graph: a list of kernel calls on static tensors."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, final

import torch
from torch import Tensor

from everlearn.backend import private_api
from everlearn.backend.private_api import Operator
from everlearn.backend.tracing import CaptureValidator
from everlearn.backend.trees import list_arrays, map_arrays

KernelCall = Callable[[], object]

# Operators whose `out=` variants allocate a result and then copy it.
_OUT_CALL_OVERRIDES: dict[str, Callable[[Tensor, Tensor], KernelCall]] = {
    "_to_copy": lambda x, out: partial(out.copy_, x),
    "clone": lambda x, out: partial(out.copy_, x),
    "relu": lambda x, out: partial(torch.clamp_min, x, 0, out=out),
}


@final
class CpuGraph(CaptureValidator):
    """Captures each operator as a call that writes to the memory of its first result.

    Views therefore stay valid and are not captured. A replay runs the same kernels as eager
    execution, so its results are bitwise equal.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._calls: list[KernelCall] = []

    def replay_kernels(self) -> None:
        """Run the captured kernels on the current contents of their tensors."""
        with torch.inference_mode():
            for call in self._calls:
                call()

    def run_operator(
        self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        result = operator(*args, **kwargs)
        if torch.Tag.inplace_view in operator.tags:
            return result
        args, kwargs, out = map_arrays(Tensor.detach, (args, kwargs, result))
        if private_api.mutates_arguments(operator):
            self._calls.append(_bind_in_place_call(operator, args, kwargs))
        elif not _is_view(out, args) and "empty" not in operator.__name__:
            self._calls.append(_bind_out_call(out, operator, args, kwargs))
        return result


def _is_view(result: Any, args: Sequence[Any]) -> bool:
    input_addresses = {tensor.untyped_storage().data_ptr() for tensor in list_arrays(args)}
    return all(
        tensor.untyped_storage().data_ptr() in input_addresses for tensor in list_arrays(result)
    )


def _bind_in_place_call(
    operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> KernelCall:
    copies = map_arrays(Tensor.clone, (args, kwargs))
    for binding in private_api.find_python_bindings(operator):
        with suppress(TypeError):
            binding(*copies[0], **copies[1])
            return partial(binding, *args, **kwargs)
    return partial(operator, *args, **kwargs)


def _bind_out_call(
    out: Any, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> KernelCall:
    name = operator.overloadpacket.__name__
    if name in _OUT_CALL_OVERRIDES:
        return _OUT_CALL_OVERRIDES[name](args[0], out)
    if name.endswith("_like") or name.startswith("new_") or not list_arrays(args):
        return partial(out.copy_, out.clone())  # A constant, which may be changed in place later.
    for binding in private_api.find_python_bindings(operator):
        with suppress(TypeError):
            (call := partial(binding, *args, **kwargs, out=out))()
            return call
    if variant := private_api.find_out_variant(operator):
        kernel, out_name = variant
        return partial(kernel, *args, **kwargs, **{out_name: out})
    compute = partial(private_api.get_kernel(operator), *args, **kwargs)
    if isinstance(out, Tensor):
        return lambda: out.copy_(compute())
    return lambda: [dst.copy_(x) for dst, x in zip(out, compute(), strict=True) if x is not None]
