"""Detection of modules and functions whose kernels cannot be captured and replayed."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, final

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from everlearn.backend import private_api
from everlearn.backend.private_api import Operator, OperatorInterceptor
from everlearn.backend.trees import list_arrays

_UNCAPTURABLE_TAGS = frozenset(
    {
        torch.Tag.data_dependent_output,
        torch.Tag.dynamic_output_shape,
        torch.Tag.nondeterministic_seeded,
    }
)
_TRUSTED_PACKAGES = ("everlearn.", "torch.nn.")
# Their fused kernels depend on the grad and autocast modes, which differ during replay.
_MODE_DEPENDENT_MODULES = (nn.RNNBase, nn.MultiheadAttention)
_HOST_CONVERSIONS = (Tensor.tolist, Tensor.numpy, Tensor.__array__)


def is_capturable(*networks: nn.Module) -> bool:
    """Return whether `networks` are free of user code, which may keep state outside tensors."""
    if not private_api.supports_graph_capture() or private_api.has_global_hooks():
        return False
    return all(_is_trusted_module(module) for network in networks for module in network.modules())


def _is_trusted_module(module: nn.Module) -> bool:
    return (
        type(module).__module__.startswith(_TRUSTED_PACKAGES)
        and not isinstance(module, _MODE_DEPENDENT_MODULES)
        and "forward" not in vars(module)
        and not private_api.has_hooks(module)
    )


@final
class HostConversionDetector(TorchFunctionMode):
    """Detects conversions of tensors to lists and arrays, which dispatch no operator."""

    is_capturable = True

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func in _HOST_CONVERSIONS:
            self.is_capturable = False
        return func(*args, **(kwargs or {}))


class CaptureValidator(OperatorInterceptor):  # type: ignore[no-untyped-call]
    """Runs every operator eagerly, and detects those that a graph would replay incorrectly.

    Attributes:
        is_capturable: False once a value has passed between a tensor and Python or between
            devices, a shape has depended on a value, or a random number has been drawn.
    """

    is_capturable = True

    def dispatch_operator(
        self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if self.is_capturable and not _prevents_capture(operator, args, kwargs):
            return self.run_operator(operator, args, kwargs)
        self.is_capturable = False
        return operator(*args, **kwargs)

    def run_operator(
        self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Run one operator of a function that has been capturable so far."""
        return operator(*args, **kwargs)


def _prevents_capture(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    is_host_constant = operator is torch.ops.aten.lift_fresh.default
    if is_host_constant or _UNCAPTURABLE_TAGS.intersection(operator.tags):
        return True
    if "rnn" in operator.__name__:  # It saves the tensors for its backward pass only in grad mode.
        return True
    device_types = {tensor.device.type for tensor in list_arrays((args, kwargs))}
    if kwargs.get("device"):
        device_types.add(kwargs["device"].type)
    return len(device_types) > 1
