"""Losses that train a student network to reproduce a teacher's outputs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import final

import torch
from torch import Tensor, nn

from everlearn.core.actions import ActionFormat, ContinuousActions, HybridActions
from everlearn.networks.outputs import (
    GaussianDecoder,
    HybridDecoder,
    QValueDecoder,
    decode_gaussian,
)

# Relative to the mean regret of a uniformly random action.
_SOFTMAX_TEMPERATURE = 0.25
_GAUSSIAN_LOSS_WEIGHT = 0.02
_CHOICE_LOSS_WEIGHT = 0.1
_OTHER_OPTIONS_LOSS_WEIGHT = 0.02
_MIN_ACTION_VARIANCE = 0.05
_MASKED_LOGIT = -1e9


@final
class DistillationLoss:
    """Compares a student with a teacher, on the scale of the teacher's validation outputs.

    Args:
        action_format: The `actions` of the task's format. It selects the loss.
        validation_outputs: The teacher's outputs on validation inputs, with shape (batch, output).
        validation_masks: True for valid actions, with the same shape; None if all are valid.
    """

    def __init__(
        self,
        action_format: ActionFormat,
        validation_outputs: Tensor,
        validation_masks: Tensor | None = None,
    ) -> None:
        self._criterion = _create_criterion(action_format, validation_outputs, validation_masks)

    def compute_loss(
        self, outputs: Tensor, teacher_outputs: Tensor, masks: Tensor | None = None
    ) -> Tensor:
        """Return the scalar training loss of one batch.

        Args:
            outputs: The student's outputs, with shape (batch, output).
            teacher_outputs: The teacher's outputs, with the same shape.
            masks: True for valid actions, with the same shape; None if all are valid.
        """
        return self._criterion.compute_loss(outputs, teacher_outputs, masks)

    @torch.no_grad()
    def compute_distillation_error(self, student: nn.Module, inputs: Mapping[str, Tensor]) -> float:
        """Return the validation error: zero for the teacher, and one or more for a random policy.

        Args:
            student: The network to evaluate.
            inputs: The network inputs that `validation_outputs` was computed from.
        """
        return self._criterion.compute_validation_error(student(inputs))


class _Criterion(ABC):
    """The distillation loss and validation error for one output type."""

    @abstractmethod
    def compute_loss(
        self, outputs: Tensor, teacher_outputs: Tensor, masks: Tensor | None
    ) -> Tensor: ...

    @abstractmethod
    def compute_validation_error(self, outputs: Tensor) -> float: ...


@final
class _QValueCriterion(_Criterion):
    def __init__(self, decoder: QValueDecoder, q_values: Tensor, masks: Tensor | None) -> None:
        self._decoder, self._teacher_q_values, self._masks = decoder, q_values, masks
        self._teacher_actions = decoder.select_greedy_actions(q_values, masks)
        self._greedy_values = decoder.gather_action_values(q_values, self._teacher_actions)
        self._value_scale = self._greedy_values.square().mean().sqrt().item() + 1e-12
        is_valid = torch.ones_like(q_values) if masks is None else masks.float()
        mean_values = (q_values * is_valid).sum(-1) / is_valid.sum(-1).clamp(min=1)
        random_regret = (self._greedy_values - mean_values).mean().item()
        self._regret_scale = max(random_regret, 1e-4 * self._value_scale)

    def compute_loss(
        self, outputs: Tensor, teacher_outputs: Tensor, masks: Tensor | None
    ) -> Tensor:
        """Add a cross-entropy to the squared error, as close Q-values can differ in argmax."""
        squared_error = (outputs - teacher_outputs).square().mean()
        loss = squared_error / (self._value_scale * self._regret_scale)
        temperature = _SOFTMAX_TEMPERATURE * self._regret_scale
        logits = [q_values / temperature for q_values in (outputs, teacher_outputs)]
        if masks is not None:
            logits = [x.where(masks, _MASKED_LOGIT) for x in logits]
        branches = list(self._decoder.branches)
        for student, teacher in zip(*(torch.split(x, branches, -1) for x in logits), strict=True):
            loss = loss + nn.functional.cross_entropy(student, teacher.softmax(-1)) / len(branches)
        return loss

    def compute_validation_error(self, outputs: Tensor) -> float:
        """Return the relative regret of the student's actions, plus its relative value error."""
        decoder = self._decoder
        actions = decoder.select_greedy_actions(outputs, self._masks)
        regrets = self._greedy_values - decoder.gather_action_values(
            self._teacher_q_values, actions
        )
        errors = self._greedy_values - decoder.gather_action_values(outputs, self._teacher_actions)
        relative_regret = regrets.mean().item() / self._regret_scale
        return relative_regret + errors.square().mean().item() / self._value_scale**2


@final
class _GaussianCriterion(_Criterion):
    def __init__(self, decoder: GaussianDecoder, outputs: Tensor) -> None:
        self._decoder = decoder
        self._teacher_actions = decoder.select_greedy_actions(outputs)
        self._variance = max(self._teacher_actions.var(0).mean().item(), _MIN_ACTION_VARIANCE)

    def compute_loss(
        self, outputs: Tensor, teacher_outputs: Tensor, masks: Tensor | None
    ) -> Tensor:
        mean, log_std = decode_gaussian(outputs)
        teacher_mean, teacher_log_std = decode_gaussian(teacher_outputs)
        # Where tanh saturates, only the unsquashed mean has a gradient.
        gaussian_loss = (mean - teacher_mean).square().mean()
        gaussian_loss = gaussian_loss + (log_std - teacher_log_std).square().mean()
        action_loss = (mean.tanh() - teacher_mean.tanh()).square().mean()
        return action_loss + _GAUSSIAN_LOSS_WEIGHT * gaussian_loss

    def compute_validation_error(self, outputs: Tensor) -> float:
        """Return the actions' mean squared error, relative to a quarter of their variance."""
        errors = self._decoder.select_greedy_actions(outputs) - self._teacher_actions
        return 4 * errors.square().mean().item() / self._variance


@final
class _HybridCriterion(_Criterion):
    """Treats the logits as Q-values, and compares the Gaussians of the teacher's choices."""

    def __init__(self, decoder: HybridDecoder, outputs: Tensor) -> None:
        self._decoder = decoder
        logits = decoder.get_logits(outputs)
        self._teacher_options = decoder.select_options(logits)
        gaussian = decoder.select_gaussian(outputs, self._teacher_options)
        self._choices = _QValueCriterion(decoder.choices, logits, None)
        self._gaussian = _GaussianCriterion(decoder.gaussian, gaussian)

    def compute_loss(
        self, outputs: Tensor, teacher_outputs: Tensor, masks: Tensor | None
    ) -> Tensor:
        logits, teacher_logits = map(self._decoder.get_logits, (outputs, teacher_outputs))
        options = self._decoder.select_options(teacher_logits)
        gaussian, teacher_gaussian = (
            self._decoder.select_gaussian(x, options) for x in (outputs, teacher_outputs)
        )
        return (
            self._gaussian.compute_loss(gaussian, teacher_gaussian, None)
            + _CHOICE_LOSS_WEIGHT * self._choices.compute_loss(logits, teacher_logits, None)
            + _OTHER_OPTIONS_LOSS_WEIGHT * (outputs - teacher_outputs).square().mean()
        )

    def compute_validation_error(self, outputs: Tensor) -> float:
        gaussian = self._decoder.select_gaussian(outputs, self._teacher_options)
        choice_error = self._choices.compute_validation_error(self._decoder.get_logits(outputs))
        return choice_error + self._gaussian.compute_validation_error(gaussian)


def _create_criterion(
    action_format: ActionFormat, outputs: Tensor, masks: Tensor | None
) -> _Criterion:
    if isinstance(action_format, HybridActions):
        return _HybridCriterion(HybridDecoder(action_format), outputs)
    if isinstance(action_format, ContinuousActions):
        return _GaussianCriterion(GaussianDecoder(action_format), outputs)
    return _QValueCriterion(QValueDecoder(action_format), outputs, masks)
