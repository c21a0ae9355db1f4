"""An echo state network: a fixed recurrent filter whose state summarises its past inputs."""

from typing import final

import torch
from torch import Tensor, nn

from everlearn.core.settings import ReservoirSettings
from everlearn.networks.layers import apply_linear


@final
class Reservoir(nn.Module):
    """Computes x <- (1 - leak) x + leak tanh(W x + W_in u + b), with fixed weights."""

    recurrent: Tensor
    input_weights: Tensor
    bias: Tensor
    leak: Tensor

    def __init__(self, input_size: int, units: int) -> None:
        super().__init__()
        self.register_buffer("recurrent", torch.zeros(units, units))
        self.register_buffer("input_weights", torch.zeros(units, input_size))
        self.register_buffer("bias", torch.zeros(units))
        self.register_buffer("leak", torch.ones(1, 1))

    def initialize_weights(self, settings: ReservoirSettings) -> None:
        """Sample the weights from torch's default generator."""
        units, input_size = self.input_weights.shape
        input_weights = _sample_uniform(units, input_size)
        if settings.connectivity == "cycle":
            recurrent = torch.eye(units).roll(1, dims=0)
            # Inputs enter at evenly spaced units, so each has its own segment of the cycle.
            input_weights = torch.zeros(units, input_size)
            input_weights[
                torch.arange(input_size) * units // input_size, torch.arange(input_size)
            ] = 1
        elif settings.connectivity == "orthogonal":
            recurrent = nn.init.orthogonal_(torch.empty(units, units))
            input_weights /= input_size**0.5
        else:
            recurrent = _sample_sparse_matrix(units, settings.connectivity)
        self.recurrent.copy_(recurrent * settings.spectral_radius)
        self.input_weights.copy_(input_weights * settings.input_scale)
        self.bias.copy_(_sample_uniform(units) * settings.bias_scale)
        self.leak.fill_(settings.leak)

    def forward(self, state: Tensor, reservoir_input: Tensor) -> Tensor:
        """Return the next state of each row."""
        pre_activation = (
            apply_linear(state, self.recurrent, self.bias) + reservoir_input @ self.input_weights.mT
        )
        return torch.lerp(state, pre_activation.tanh(), self.leak)


def _sample_uniform(*shape: int) -> Tensor:
    return torch.empty(shape).uniform_(-1, 1)


def _sample_sparse_matrix(units: int, density: float) -> Tensor:
    """Return a sparse matrix of spectral radius one. An acyclic sample gets a self-loop."""
    indices = torch.randperm(units * units)[: max(1, round(density * units * units))]
    matrix = torch.zeros(units * units, dtype=torch.float64)
    matrix[indices] = _sample_uniform(len(indices)).double()
    matrix = matrix.view(units, units)
    if _compute_spectral_radius(matrix) < 1e-3:
        matrix[0, 0] = 1
    return matrix / _compute_spectral_radius(matrix)


def _compute_spectral_radius(matrix: Tensor) -> float:
    return float(torch.linalg.eigvals(matrix).abs().max())
