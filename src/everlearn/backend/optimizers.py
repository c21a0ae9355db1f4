"""Optimisers that take the parameters to update in each step, and run fused kernels.

`torch.optim` takes a second to import, and its step costs as much as a small network's whole
update. Methods such as Learn to Grow also train different parameters in successive steps.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import final

import torch
from torch import Tensor, nn

from everlearn.backend.private_api import add_tensors, apply_adam_step
from everlearn.core.state import StateDict


class Optimizer(ABC):
    """Gradient descent whose state for a parameter is created on that parameter's first step."""

    def __init__(self, learning_rate: float, moment_count: int) -> None:
        self._learning_rate = learning_rate
        self._learning_rate_tensor: Tensor | None = None
        self._moment_count = moment_count
        self._state: dict[Tensor, list[Tensor]] = {}

    @property
    def learning_rate(self) -> float:
        """The step size. Kernels read it from a tensor, so changes apply to captured steps."""
        return self._learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        if rate != self._learning_rate and self._learning_rate_tensor is not None:
            self._learning_rate_tensor.fill_(rate)
        self._learning_rate = rate

    @final
    def minimize_loss(self, loss: Tensor, parameters: Sequence[Tensor]) -> None:
        """Compute the gradients of `loss` and take one step.

        Args:
            loss: A scalar tensor.
            parameters: The tensors to update in place.
        """
        self.step(parameters, compute_gradients(loss, parameters))

    @final
    def step(self, parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        """Take one step with precomputed gradients.

        Args:
            parameters: The tensors to update in place.
            gradients: One tensor per parameter, with the same shape.
        """
        if self._learning_rate_tensor is None:
            device = parameters[0].device
            dtype = torch.float64 if device.type == "cpu" else torch.float32  # The kernel's dtype.
            self._learning_rate_tensor = torch.full(
                (), self._learning_rate, dtype=dtype, device=device
            )
        for parameter in parameters:
            if parameter not in self._state:
                count = torch.zeros((), device=parameter.device)
                moments = (torch.zeros_like(parameter) for _ in range(self._moment_count))
                self._state[parameter] = [count, *moments]
        # Fused kernels ignore strides, so a gradient needs the memory layout of its parameter.
        aligned = [
            g if g.stride() == p.stride() else torch.empty_like(p).copy_(g)
            for p, g in zip(parameters, gradients, strict=True)
        ]
        state = zip(*(self._state[parameter] for parameter in parameters), strict=True)
        with torch.no_grad():
            self._update_parameters(
                self._learning_rate_tensor, list(parameters), aligned, *map(list, state)
            )

    @final
    def select_seeds(
        self, rows: Sequence[int], old: Sequence[Tensor], new: Sequence[Tensor]
    ) -> None:
        """Transfer the state of stacked parameters after seeds were removed from a population.

        Args:
            rows: The indices of the remaining seeds.
            old: The previous parameters, with shape (seed, ...).
            new: Their replacements, with shape (len(rows), ...).
        """
        for old_parameter, new_parameter in zip(old, new, strict=True):
            if old_parameter is not new_parameter and old_parameter in self._state:
                count, *moments = self._state.pop(old_parameter)
                self._state[new_parameter] = [count, *(moment[list(rows)] for moment in moments)]

    def get_state(self) -> StateDict:
        """Return the learning rate, and each parameter's step count and moments."""
        return {"learning_rate": self.learning_rate, "moments": self._state}

    def load_state(self, state: StateDict) -> None:
        """Restore the optimiser from a checkpoint.

        Args:
            state: A result of `get_state`.
        """
        self.learning_rate = state["learning_rate"]
        self._state = state["moments"]

    @abstractmethod
    def _update_parameters(
        self, rate: Tensor, weights: list[Tensor], gradients: list[Tensor], *state: list[Tensor]
    ) -> None:
        """Update in place. `state` is the step counts, then each moment."""


@final
class Adam(Optimizer):
    """Adam, with an epsilon of 1e-8 and no weight decay.

    Args:
        learning_rate: The step size.
        betas: The decay rates of the first and second moments.
        amsgrad: Whether to divide by the running maximum of the second moment.
    """

    def __init__(
        self, learning_rate: float, betas: tuple[float, float] = (0.9, 0.999), amsgrad: bool = False
    ) -> None:
        super().__init__(learning_rate, moment_count=3 if amsgrad else 2)
        self._betas = betas

    def _update_parameters(
        self, rate: Tensor, weights: list[Tensor], gradients: list[Tensor], *state: list[Tensor]
    ) -> None:
        step_counts, first_moments, second_moments, *maxima = state
        add_tensors(step_counts, [torch.ones_like(step_counts[0])] * len(step_counts))
        moments = first_moments, second_moments, maxima[0] if maxima else []
        tensor_lists = weights, gradients, *moments, step_counts
        apply_adam_step(*tensor_lists, learning_rate=rate, betas=self._betas, epsilon=1e-8)


@final
class RMSprop(Optimizer):
    """RMSprop with a smoothing constant of 0.95 and an epsilon of 0.01."""

    def __init__(self, learning_rate: float) -> None:
        super().__init__(learning_rate, moment_count=1)

    def _update_parameters(
        self, rate: Tensor, weights: list[Tensor], gradients: list[Tensor], *state: list[Tensor]
    ) -> None:
        # RMSprop equals Adam without momentum, at a step count where bias correction is 1.
        step_counts, second_moments = state
        large_counts = [torch.full_like(step_counts[0], 1e6)] * len(step_counts)
        tensor_lists = weights, gradients, gradients, second_moments, list[Tensor](), large_counts
        apply_adam_step(*tensor_lists, learning_rate=rate, betas=(0, 0.95), epsilon=1e-2)


def compute_gradients(loss: Tensor, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return the gradient for each parameter, zero where `loss` does not depend on it."""
    return torch.autograd.grad(loss, parameters, materialize_grads=True)


def create_optimizer(name: str, learning_rate: float) -> Optimizer:
    """Create the optimiser that the `optimizer` setting names."""
    if name == "rmsprop":
        return RMSprop(learning_rate)
    return Adam(learning_rate, amsgrad=name == "amsgrad")


def get_trainable_parameters(module: nn.Module) -> list[Tensor]:
    """Return the parameters that require gradients.

    Args:
        module: A module, whose submodules are included.
    """
    return [parameter for parameter in module.parameters() if parameter.requires_grad]
