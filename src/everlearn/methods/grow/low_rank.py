"""Low-rank layers, trainable copies of stored modules, and the linear algebra to fit them."""

from typing import final

import torch
from torch import Tensor, nn

from everlearn import Dense, Layer


@final
class LowRankLinear(nn.Module):
    """A dense layer as a product of two low-rank factors, plus an optional frozen `base`.

    It is linear, so a later task can merge it into one dense layer. With a `selected_count`, the
    factors read only that many input features, at `input_indices`, and the module cannot be
    stacked over seeds.
    """

    input_indices: Tensor | None

    def __init__(
        self, layer: Layer, rank: int, base: nn.Module | None, selected_count: int = 0
    ) -> None:
        super().__init__()
        if not isinstance(layer, Dense):
            raise TypeError(f"{layer.name} is not a dense layer")
        self.rank, self.input_count, self.selected_count = rank, layer.inputs, selected_count
        self.base = base
        indices = torch.arange(selected_count) if selected_count else None
        self.register_buffer("input_indices", indices)
        self.down = Dense("down", selected_count or layer.inputs, rank).build()
        self.up = Dense("up", rank, layer.outputs).build()
        for parameter in self.up.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        indices = self.input_indices
        selected = x if indices is None else flatten_features(x).index_select(1, indices)
        output: Tensor = self.up(self.down(selected))
        return output if self.base is None else output + self.base(x)


def flatten_features(x: Tensor) -> Tensor:
    """Return a batch as rows, in the feature order of a dense layer: channels last."""
    return x.movedim(1, -1).flatten(1)


def get_base_module(module: nn.Module) -> nn.Module:
    """Return `module` without its adapter. Adapters are never nested, which bounds the depth."""
    return (module.base or module) if isinstance(module, LowRankLinear) else module


def get_weight_and_bias(module: nn.Module) -> tuple[Tensor, Tensor]:
    """Return the affine map that is equivalent to a dense layer's module."""
    if not isinstance(module, LowRankLinear):
        assert isinstance(module, nn.Linear)
        return module.weight.detach(), module.bias.detach()
    down, down_bias = get_weight_and_bias(module.down)
    if module.input_indices is not None:
        zeros = down.new_zeros(module.rank, module.input_count)
        down = zeros.index_copy(1, module.input_indices, down)
    up, up_bias = get_weight_and_bias(module.up)
    weight, bias = up @ down, up @ down_bias + up_bias
    if module.base is None:
        return weight, bias
    base, base_bias = get_weight_and_bias(module.base)
    return weight + base, bias + base_bias


def set_weight_and_bias(module: nn.Module, weight: Tensor, bias: Tensor) -> nn.Module:
    """Copy `weight` and `bias` into a linear module, and return the module."""
    module.load_state_dict({"weight": weight, "bias": bias})
    return module


def create_trainable_copy(layer: Layer, module: nn.Module) -> nn.Module:
    """Return a trainable full-rank module that computes the same function as `module`."""
    result = layer.build().eval().to(next(module.parameters(), torch.empty(0)).device)
    if isinstance(module, LowRankLinear):
        return set_weight_and_bias(result, *get_weight_and_bias(module))
    result.load_state_dict(module.state_dict())
    return result


def fit_ridge_regression(inputs: Tensor, targets: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of the ridge regression of `targets` on `inputs`."""
    inputs, targets = inputs.double(), targets.double()
    input_mean, target_mean = inputs.mean(0), targets.mean(0)
    inputs = inputs - input_mean
    row_count, column_count = inputs.shape
    # The primal and dual forms have the same solution. The smaller Gram matrix is the cheaper one.
    is_dual = row_count < column_count
    gram = inputs @ inputs.T if is_dual else inputs.T @ inputs
    gram.diagonal().add_(ridge * row_count)
    if is_dual:
        weight = torch.linalg.solve(gram, targets - target_mean).T @ inputs
    else:
        weight = torch.linalg.solve(gram, inputs.T @ (targets - target_mean)).T
    return weight.float(), (target_mean - weight @ input_mean).float()


def compute_principal_directions(samples: Tensor, count: int) -> Tensor:
    """Return `count` orthonormal columns that span the most variance of the rows of `samples`."""
    if not samples.is_cpu:  # CUDA's float32 solvers may not converge on a matrix of low rank.
        return compute_principal_directions(samples.cpu(), count).to(samples.device)
    row_count, column_count = samples.shape
    if row_count >= column_count:
        covariance = samples.T.cov().reshape(column_count, column_count)
        directions: Tensor = torch.linalg.eigh(covariance).eigenvectors[:, -count:]
        return directions
    leading = torch.linalg.svd(samples - samples.mean(0), full_matrices=False).Vh[:count].T
    # QR completes the basis if `count` exceeds `row_count`.
    basis: Tensor = torch.linalg.qr(nn.functional.pad(leading, (0, count - leading.shape[1]))).Q
    return basis
