"""Targets and losses as pure functions. The leading axes of every tensor are (seed, batch)."""

from collections.abc import Sequence
from math import exp
from statistics import fmean

import torch
from torch import Tensor
from torch.nn import functional

from everlearn.networks.outputs import QValueDecoder


def compute_n_step_target(returns: Tensor, discounts: Tensor, next_values: Tensor) -> Tensor:
    """Return G + discount * V(s'), with shape (seed, batch).

    Args:
        returns: The n-step returns G, with shape (seed, batch).
        discounts: gamma^n, or zero after termination, with the same shape.
        next_values: V(s'), with the same shape.
    """
    _require_equal_shapes(returns, discounts, next_values)
    return torch.addcmul(returns, discounts, next_values)


def compute_double_q_value(
    decoder: QValueDecoder,
    online_values: Tensor,
    target_values: Tensor,
    action_mask: Tensor | None = None,
) -> Tensor:
    """Return Q_target(s, argmax_a Q_online(s, a)), with shape (seed, batch).

    Args:
        decoder: The decoder of the discrete action space.
        online_values: Q_online(s, a), with shape (seed, batch, action).
        target_values: Q_target(s, a), with the same shape.
        action_mask: True for valid actions, with the same shape; None if all are valid.
    """
    greedy_actions = decoder.select_greedy_actions(online_values, action_mask)
    return decoder.gather_action_values(target_values, greedy_actions)


def compute_max_value(
    decoder: QValueDecoder, q_values: Tensor, action_mask: Tensor | None
) -> Tensor:
    """Return max_a Q(s, a), with shape (seed, batch).

    Args:
        decoder: The decoder of the discrete action space.
        q_values: Q(s, a), with shape (seed, batch, action).
        action_mask: True for valid actions, with the same shape; None if all are valid.
    """
    if action_mask is None and len(decoder.branches) == 1:
        return q_values.amax(-1)
    return compute_double_q_value(decoder, q_values, q_values, action_mask)


def compute_td_loss(values: Tensor, targets: Tensor, weights: Tensor | None, huber: bool) -> Tensor:
    """Return half the squared TD error, averaged over the last axis and summed over the others.

    Args:
        values: The predicted values.
        targets: Their targets, with the same shape.
        weights: Importance weights with the same shape, or None.
        huber: Whether the loss is linear in errors beyond one.
    """
    _require_equal_shapes(values, targets, values if weights is None else weights)
    losses = functional.huber_loss(values, targets, reduction="none", delta=1.0 if huber else 1e30)
    return (losses if weights is None else losses * weights).sum() / values.shape[-1]


def compute_task_weights(temperatures: Sequence[float | None]) -> list[float]:
    """Return softmax(-alpha) over joint tasks, scaled to a mean of one (thesis, equation 3.11).

    A task without a temperature has the weight one.
    """
    terms = [exp(-temperature) for temperature in temperatures if temperature is not None]
    return [1.0 if t is None else exp(-t) / fmean(terms) for t in temperatures]


def _require_equal_shapes(*tensors: Tensor) -> None:
    """(B,) against (B, 1) would silently broadcast to (B, B)."""
    if any(tensor.shape != tensors[0].shape for tensor in tensors):
        raise ValueError(f"Shapes differ: {[tuple(tensor.shape) for tensor in tensors]}")
