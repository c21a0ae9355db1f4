"""Batched execution of one module per seed."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar, final

import numpy as np
import torch
from torch import Tensor, nn

from everlearn.backend.optimizers import get_trainable_parameters
from everlearn.backend.private_api import interpolate_tensors

ModuleT = TypeVar("ModuleT", bound=nn.Module)


@final
class ModuleStack(Generic[ModuleT]):
    """Modules of equal architecture, whose inputs and outputs have a leading seed axis.

    A single module is called directly. Several run as one copy that holds their stacked tensors
    and broadcasts over the seed axis. Their parameters become views of the stacked ones.

    Attributes:
        module: The single module, or the stacked copy.
        parameters: The trainable parameters of `module`.
    """

    def __init__(self, modules: Sequence[ModuleT]) -> None:
        self.modules = list(modules)
        self.is_stacked = len(modules) > 1
        self.module = modules[0]
        if self.is_stacked:
            self._stack_modules()
        self.parameters = get_trainable_parameters(self.module)

    def __call__(self, *inputs: Any, **shared: Any) -> Any:
        """Call each seed's module on its slice of `inputs`: tensors, or dicts of tensors."""
        return self.apply_per_seed(self.module, *inputs, **shared)

    def apply_per_seed(self, function: Callable[..., Any], *inputs: Any, **shared: Any) -> Any:
        """Call `function`, a method of `module`, per seed. `shared` has no seed axis."""
        if self.is_stacked:
            return function(*inputs, **shared)
        return index_tensors(function(*(index_tensors(x, 0) for x in inputs), **shared), None)

    def copy_trainable_weights(self) -> "ModuleStack[ModuleT]":
        """Return a stack with copies of the trainable parameters. Frozen ones stay shared."""
        weights = (p for module in self.modules for p in module.parameters())
        copies = {
            id(p): nn.Parameter(p.detach().clone()) if p.requires_grad else p for p in weights
        }
        return ModuleStack(copy.deepcopy(self.modules, copies))

    @torch.no_grad()
    def interpolate_weights(self, other: "ModuleStack[ModuleT]", rates: float | np.ndarray) -> None:
        """Interpolate the parameters towards `other`'s by `rates`: a scalar, or one per seed."""
        if not self.parameters or not np.any(rates):
            return
        if not self.is_stacked or np.ndim(rates) == 0:
            interpolate_tensors(self.parameters, other.parameters, float(np.max(rates)))
            return
        for parameter, target in zip(self.parameters, other.parameters, strict=True):
            parameter.lerp_(
                target, parameter.new_tensor(rates).view(-1, *[1] * (parameter.dim() - 1))
            )

    def select_seeds(self, rows: Sequence[int]) -> None:
        """Keep only the seeds at `rows`. The other modules get copies of their parameters."""
        if not self.is_stacked:
            return
        for row, module in enumerate(self.modules):
            if row not in rows:
                for parameter in module.parameters():
                    parameter.data = parameter.data.clone()
        self.modules = [self.modules[row] for row in rows]
        if rows:
            self._stack_modules()
            self.parameters = get_trainable_parameters(self.module)

    def _stack_modules(self) -> None:
        stacked: dict[int, Any] = {}
        states = (module.state_dict(keep_vars=True).values() for module in self.modules)
        for tensors in zip(*states, strict=True):
            first, batched = tensors[0], torch.stack([tensor.detach() for tensor in tensors])
            if isinstance(first, nn.Parameter):
                for tensor, row in zip(tensors, batched, strict=True):
                    tensor.data = row
                batched = nn.Parameter(batched, first.requires_grad)
            stacked[id(first)] = batched
        self.module = copy.deepcopy(self.modules[0], stacked)


def index_tensors(value: Tensor | dict[str, Tensor], index: int | None) -> Any:
    """Index a tensor, or each tensor in a dict, along its first axis."""
    if isinstance(value, Tensor):
        return value[index]
    return {name: tensor[index] for name, tensor in value.items()}
