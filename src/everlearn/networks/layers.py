"""Layer specifications, from which methods build modules and adapters."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TypeVar, final

import torch
from torch import Tensor, nn
from torch.nn import functional

ModuleT = TypeVar("ModuleT", nn.Linear, nn.Conv2d)

_ADAPTER_REDUCTION_FACTOR = 16
_MIN_ADAPTER_WIDTH = 4
_NARROW_OUTPUT_THRESHOLD = 16
_MAX_ACTIONS_FOR_DUELING_MATRIX = 256


@dataclass(frozen=True)
class Layer(ABC):
    """The specification of one layer of a base model.

    A subclass is a frozen dataclass whose fields are numbers, strings and booleans, because a
    saved agent stores them. Its modules always run in eval mode.

    Attributes:
        name: The layer's name, unique within its encoder and among the trunk and head.
    """

    name: str

    @abstractmethod
    def build(self) -> nn.Module:
        """Return a newly initialised module, which does not apply the activation."""

    @abstractmethod
    def build_adapter(self) -> nn.Module:
        """Return a small module whose output, initially zero, is added to a frozen module's."""

    def adapter_input(self, layer_input: Tensor, layer_output: Tensor) -> Tensor:
        """Return the adapter's input, by default `layer_input`.

        Args:
            layer_input: The frozen module's input, with a leading batch axis.
            layer_output: The frozen module's output, before the activation.
        """
        return layer_input

    def activate(self, output: Tensor) -> Tensor:
        """Apply the activation, by default ReLU. It must have no parameters.

        Args:
            output: A module's output, with a leading batch axis.
        """
        return output.relu()


@final
@dataclass(frozen=True)
class Conv(Layer):
    """A convolution with a square kernel. Its adapter is a 1x1 convolution of its output.

    Attributes:
        name: The layer's name.
        inputs: The number of input channels.
        outputs: The number of output channels.
        kernel: The kernel's height and width.
        stride: The stride in both directions.
        motion: For a frame stack, the fraction of the mean frame to subtract from each frame,
            which emphasises moving objects over the static background.
        padding: The zero padding on each side.
    """

    inputs: int
    outputs: int
    kernel: int
    stride: int = 1
    motion: float = 0.0
    padding: int = 0

    def build(self) -> nn.Module:
        conv = _Conv2d(self.inputs, self.outputs, self.kernel, self.stride, self.padding)
        conv.motion = self.motion
        conv.weight.data = conv.weight.data.contiguous(memory_format=torch.channels_last)
        return conv

    def build_adapter(self) -> nn.Module:
        return _zero_parameters(nn.Conv2d(self.outputs, self.outputs, 1))

    def adapter_input(self, layer_input: Tensor, layer_output: Tensor) -> Tensor:
        return layer_output

    def output_side(self, input_side: int) -> int:
        """Return the height or width of the output.

        Args:
            input_side: The height or width of the input.
        """
        return (input_side + 2 * self.padding - self.kernel) // self.stride + 1


@final
@dataclass(frozen=True)
class Dense(Layer):
    """A fully connected layer with ReLU. It flattens images.

    Attributes:
        name: The layer's name.
        inputs: The number of input features.
        outputs: The number of output features.
        normalize: Whether to apply LayerNorm, without parameters, before ReLU.
    """

    inputs: int
    outputs: int
    normalize: bool = False

    def build(self) -> nn.Module:
        return FlatLinear(self.inputs, self.outputs)

    def build_adapter(self) -> nn.Module:
        return _build_bottleneck(FlatLinear, self.inputs, self.outputs)

    def activate(self, output: Tensor) -> Tensor:
        return (torch.layer_norm(output, (self.outputs,)) if self.normalize else output).relu()


@final
@dataclass(frozen=True)
class Head(Layer):
    """The linear output layer, which always runs in float32.

    Attributes:
        name: The layer's name.
        inputs: The number of input features.
        outputs: The number of outputs: `actions.count` of the task's format.
        dueling: Whether the outputs are a state value plus mean-centred advantages.
    """

    inputs: int
    outputs: int
    dueling: bool = False

    def build(self) -> nn.Module:
        if self.dueling:
            return _zero_parameters(_DuelingLinear(self.inputs, self.outputs))
        return Float32Linear(self.inputs, self.outputs)

    def build_adapter(self) -> nn.Module:
        return _build_bottleneck(Float32Linear, self.inputs, self.outputs)

    def affine_map(self, module: nn.Module) -> tuple[Tensor, Tensor]:
        """Return the equivalent weight and bias, with shapes (outputs, inputs) and (outputs,).

        Args:
            module: A module that `build` returned.
        """
        assert isinstance(module, nn.Linear)
        weight, bias = module.weight.detach(), module.bias.detach()
        if isinstance(module, _DuelingLinear):
            combine = module.combine_value_and_advantages
            return combine(weight.T).T, combine(bias)
        return weight, bias

    def build_from(self, weight: Tensor, bias: Tensor) -> nn.Module:
        """Return a module of this layer that computes the given affine map.

        Args:
            weight: The weight, with shape (outputs, inputs).
            bias: The bias, with shape (outputs,).
        """
        if self.dueling:
            weight, bias = (
                torch.cat([x.mean(0, keepdim=True), x - x.mean(0)]) for x in (weight, bias)
            )
        module = self.build()
        module.load_state_dict({"weight": weight, "bias": bias})
        return module

    def activate(self, output: Tensor) -> Tensor:
        return output


class FlatLinear(nn.Linear):
    """A linear layer that flattens images in channels-last order, which avoids a copy."""

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        if x.dim() > weight.dim():
            x = x.movedim(1, -1).flatten(1)
        return apply_linear(x, weight, self.bias)


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Apply `functional.linear`, where all arguments may also have a leading seed axis."""
    if weight.dim() == 2:
        return functional.linear(x, weight, bias)
    if weight.shape[1] < _NARROW_OUTPUT_THRESHOLD:  # Batched kernels vectorise along the last axis.
        return torch.baddbmm(bias[:, :, None], weight, x.mT).mT
    return torch.baddbmm(bias[:, None], x, weight.mT)


class _Conv2d(nn.Conv2d):
    motion = 0.0

    def forward(self, x: Tensor) -> Tensor:
        weight: Tensor = self.weight
        if self.motion:  # Equivalent to subtracting the mean frame from `x`, and cheaper.
            weight = weight - self.motion * weight.mean(1, keepdim=True)
        return functional.conv2d(x, weight, self.bias, self.stride, self.padding)


class Float32Linear(FlatLinear):
    """Ignores autocast: for action gaps below bfloat16 resolution, or for very small layers."""

    def forward(self, x: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(x.device.type):
            return self._forward_float32(x)
        with torch.autocast(x.device.type, enabled=False):
            return self._forward_float32(x.float())

    def _forward_float32(self, x: Tensor) -> Tensor:
        return super().forward(x)


class _DuelingLinear(Float32Linear):
    combination: Tensor | None

    def __init__(self, input_size: int, action_count: int) -> None:
        super().__init__(input_size, 1 + action_count)
        combination = None
        # One matrix product is faster than four separate operations.
        if action_count <= _MAX_ACTIONS_FOR_DUELING_MATRIX:
            combination = torch.cat(
                [torch.ones(1, action_count), torch.eye(action_count) - 1 / action_count]
            )
        self.register_buffer("combination", combination, persistent=False)

    def combine_value_and_advantages(self, x: Tensor) -> Tensor:
        """Return the value plus the mean-centred advantages, along the last axis."""
        if self.combination is not None:
            return x @ self.combination
        return x[..., :1] + x[..., 1:] - x[..., 1:].mean(-1, keepdim=True)

    def _forward_float32(self, x: Tensor) -> Tensor:
        return self.combine_value_and_advantages(super()._forward_float32(x))


def _build_bottleneck(linear_type: type[nn.Linear], input_size: int, output_size: int) -> nn.Module:
    width = max(input_size // _ADAPTER_REDUCTION_FACTOR, _MIN_ADAPTER_WIDTH)
    return nn.Sequential(
        linear_type(input_size, width), nn.ReLU(), _zero_parameters(linear_type(width, output_size))
    )


def _zero_parameters(module: ModuleT) -> ModuleT:
    for parameter in module.parameters():
        nn.init.zeros_(parameter)
    return module
