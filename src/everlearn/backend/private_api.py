"""The only module that uses private torch APIs.

Each API is probed once, on import. If a probe fails, the first use warns and selects public
operators or eager execution. `EVERLEARN_EAGER=1` selects all fallbacks, without a warning.
"""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any, final

import torch
from torch import Tensor, nn

from everlearn.core.errors import UsageWarning

if TYPE_CHECKING:
    from torch._ops import OpOverload
    from torch.utils._python_dispatch import TorchDispatchMode

    Operator = OpOverload
else:
    Operator = Any
    try:
        from torch.utils._python_dispatch import TorchDispatchMode
    except ImportError:
        TorchDispatchMode = object  # `_probe_graph_capture` then fails.

_HOOK_DICTS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


@final
class _Feature:
    """A group of private APIs, and the result of probing them."""

    def __init__(self, name: str, fallback: str, probe: Callable[[], bool]) -> None:
        # Probing on first use could add the probe's operators to a graph that is being captured.
        self._name, self._fallback = name, fallback
        self._is_disabled = os.environ.get("EVERLEARN_EAGER") == "1"
        try:
            with torch.inference_mode(False):
                self._failure = None if self._is_disabled or probe() else "incorrect result"
        except Exception as error:
            self._failure = f"{type(error).__name__}: {error}"

    @cached_property
    def is_available(self) -> bool:
        if self._failure:
            warnings.warn(
                f"everlearn cannot use {self._name} with torch {torch.__version__} "
                f"({self._failure}). It falls back to {self._fallback}, which is slower.",
                UsageWarning,
                stacklevel=1,
            )
        return not (self._failure or self._is_disabled)


def supports_graph_capture(device_type: str = "cpu") -> bool:
    """Return whether graphs can be captured. Only then may the functions for capture be called."""
    return _graph_capture.is_available and (device_type != "cuda" or _cuda_graphs.is_available)


def has_native_bfloat16() -> bool:
    """Return whether the CPU is known to have the AVX-512 bfloat16 instructions."""
    return _bfloat16_detection.is_available and torch.cpu._is_avx512_bf16_supported()


def add_tensors(tensors: list[Tensor], addends: list[Tensor]) -> None:
    """Add `addends[i]` to `tensors[i]` in place."""
    if _foreach_operators.is_available:
        torch._foreach_add_(tensors, addends)
    else:
        for tensor, addend in zip(tensors, addends, strict=True):
            tensor.add_(addend)


def interpolate_tensors(tensors: list[Tensor], targets: list[Tensor], weight: float) -> None:
    """Add `weight * (targets[i] - tensors[i])` to `tensors[i]` in place."""
    if _foreach_operators.is_available:
        torch._foreach_lerp_(tensors, targets, weight)
    else:
        for tensor, target in zip(tensors, targets, strict=True):
            tensor.lerp_(target, weight)


def apply_adam_step(
    *tensor_lists: list[Tensor], learning_rate: Tensor, betas: tuple[float, float], epsilon: float
) -> None:
    """Apply one Adam step in place.

    Args:
        tensor_lists: Parameters, gradients, first moments, second moments, maximum second moments
            (empty except for AMSGrad), and step counts that include this step.
        learning_rate: A scalar tensor.
        betas: The decay rates of the two moments.
        epsilon: Added to the denominator.
    """
    apply_step = _apply_fused_adam if _fused_adam.is_available else _apply_unfused_adam
    apply_step(tensor_lists, learning_rate, betas, epsilon)


def _apply_fused_adam(
    tensor_lists: Sequence[list[Tensor]], rate: Tensor, betas: tuple[float, float], epsilon: float
) -> None:
    torch._fused_adam_(
        *tensor_lists,
        lr=rate,
        beta1=betas[0],
        beta2=betas[1],
        weight_decay=0.0,
        eps=epsilon,
        amsgrad=bool(tensor_lists[4]),
        maximize=False,
    )


def _apply_unfused_adam(
    tensor_lists: Sequence[list[Tensor]], rate: Tensor, betas: tuple[float, float], epsilon: float
) -> None:
    parameters, gradients, first_moments, second_moments, maxima, step_counts = tensor_lists
    for index, (parameter, gradient) in enumerate(zip(parameters, gradients, strict=True)):
        first = first_moments[index].lerp_(gradient, 1 - betas[0])
        second = second_moments[index].lerp_(gradient.square(), 1 - betas[1])
        if maxima:
            second = maxima[index].clamp_(min=second)
        corrections = [1 - beta ** step_counts[index].double() for beta in betas]
        denominator = (second / corrections[1]).sqrt_().add_(epsilon)
        parameter.sub_(first * (rate / corrections[0]) / denominator)


# Graph capture. These have no fallback: callers check `supports_graph_capture`.


class OperatorInterceptor(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """A context manager that routes every ATen operator call through `dispatch_operator`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping would import torch.compile, which takes a second.

    def __torch_dispatch__(
        self,
        func: Operator,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        return self.dispatch_operator(func, args, kwargs or {})

    def dispatch_operator(
        self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Run `operator` and return its result."""
        raise NotImplementedError


def has_global_hooks() -> bool:
    """Return whether a forward or backward hook is registered for all modules."""
    return any(getattr(nn.modules.module, f"_global{name}") for name in _HOOK_DICTS)


def has_hooks(module: nn.Module) -> bool:
    """Return whether `module`, or a parameter that it directly owns, has a hook."""
    return any(getattr(module, name) for name in _HOOK_DICTS) or any(
        parameter._backward_hooks for parameter in module.parameters(recurse=False)
    )


def mutates_arguments(operator: Operator) -> bool:
    """Return whether `operator` writes to one of its arguments."""
    return bool(operator._schema.is_mutable)


def get_kernel(operator: Operator) -> Callable[..., Any]:
    """Return the C++ callable of `operator`, which skips its Python wrapper."""
    return operator._op


def find_python_bindings(operator: Operator) -> Iterator[Callable[..., Any]]:
    """Yield torch's functions of the same name, which parse arguments four times as fast."""
    name = operator.overloadpacket.__name__
    for namespace in (torch._C._VariableFunctions, torch._C._nn, torch._C.TensorBase):
        if hasattr(namespace, name):
            yield getattr(namespace, name)


@cache
def find_out_variant(operator: Operator) -> tuple[Callable[..., Any], str] | None:
    """Return the native kernel that takes an output tensor, and the name of that argument."""
    packet, signature = operator.overloadpacket, _get_signature(operator._schema.arguments)
    for variant in (getattr(packet, name) for name in packet.overloads()):
        *inputs, output = variant._schema.arguments
        is_native = output.is_out and torch.Tag.generated not in variant.tags
        if is_native and _get_signature(inputs) == signature:
            return get_kernel(variant), output.name
    return None


def _get_signature(arguments: Sequence[Any]) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in arguments]


def clear_cublas_workspaces() -> None:
    """Free cuBLAS's workspaces, so that the next matrix product allocates a new one."""
    torch._C._cuda_clearCublasWorkspaces()


# Probes. They draw no random numbers, and ignore the default dtype and device.

_create_ones = partial(torch.ones, (), dtype=torch.float32, device="cpu")


def _probe_foreach_operators() -> bool:
    tensor = _create_ones()
    torch._foreach_add_([tensor], [3 * _create_ones()])
    torch._foreach_lerp_([tensor], [2 * _create_ones()], 0.25)
    return tensor.item() == 3.5


def _probe_fused_adam() -> bool:
    fused, unfused = ([[value * _create_ones()] for value in range(1, 7)] for _ in range(2))
    _apply_fused_adam(fused, _create_ones().double(), (0.5, 0.75), 0.125)
    _apply_unfused_adam(unfused, _create_ones().double(), (0.5, 0.75), 0.125)
    return all(torch.allclose(a, b, atol=1e-5) for [a], [b] in zip(fused, unfused, strict=True))


def _probe_graph_capture() -> bool:
    operators = []

    class OperatorLog(OperatorInterceptor):  # type: ignore[no-untyped-call]
        def dispatch_operator(
            self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
        ) -> Any:
            operators.append(operator)
            return get_kernel(operator)(*args, **kwargs)

    tensor = _create_ones()
    with OperatorLog():  # type: ignore[no-untyped-call]
        tensor.add_(tensor).mul(tensor)
    return (
        list(map(mutates_arguments, operators)) == [True, False]
        and find_out_variant(operators[1]) is not None
        and bool(list(find_python_bindings(operators[1])))
        and _probe_hook_detection()
    )


def _probe_hook_detection() -> bool:
    module = nn.ParameterList([parameter := nn.Parameter(_create_ones())])
    registrations: list[Callable[..., Any]] = [
        module.register_forward_hook,
        module.register_forward_pre_hook,
        module.register_full_backward_hook,
        module.register_full_backward_pre_hook,
        parameter.register_hook,
    ]
    for register_hook in registrations:
        with register_hook(lambda *_: None):
            if not has_hooks(module):
                return False
    has_global_hooks()  # Raises if a dict is missing.
    return not has_hooks(module)


_fused_adam = _Feature("the fused Adam kernel", "public operators", _probe_fused_adam)
_foreach_operators = _Feature("foreach operators", "public operators", _probe_foreach_operators)
_graph_capture = _Feature("graph capture", "eager execution", _probe_graph_capture)
_cuda_graphs = _Feature(
    "CUDA graphs", "eager execution", lambda: callable(torch._C._cuda_clearCublasWorkspaces)
)
_bfloat16_detection = _Feature(
    "bfloat16 detection", "float32", lambda: isinstance(torch.cpu._is_avx512_bf16_supported(), bool)
)
