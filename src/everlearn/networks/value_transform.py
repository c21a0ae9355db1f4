"""An invertible transform between values and network outputs, for rewards with outliers.

An output is `asinh(compression * value) / compression`: close to the value below
`1 / compression`, and logarithmic beyond. A `compression` of zero is the identity.
"""

import torch
from torch import Tensor

# Within it, sinh and its derivative are finite in float32.
_MAX_EXPONENT = 60.0


def compress_values(values: Tensor, compression: Tensor) -> Tensor:
    """Return the outputs that represent `values`. `compression` broadcasts against them."""
    outputs = (values * compression).asinh().clamp(-_MAX_EXPONENT, _MAX_EXPONENT) / compression
    return torch.where(compression > 0, outputs, values)


def expand_outputs(outputs: Tensor, compression: Tensor) -> Tensor:
    """Return the values that `outputs` represent. Its gradient is undefined without compression."""
    values = _compute_exponents(outputs, compression).sinh() / compression
    return torch.where(compression > 0, values, outputs)


def compute_slopes(outputs: Tensor, compression: Tensor) -> Tensor:
    """Return the derivative of `expand_outputs` with respect to `outputs`."""
    return _compute_exponents(outputs, compression).cosh()


def _compute_exponents(outputs: Tensor, compression: Tensor) -> Tensor:
    return (outputs * compression).clamp(-_MAX_EXPONENT, _MAX_EXPONENT)
