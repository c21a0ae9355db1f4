"""Double DQN with n-step returns and advantage learning."""

from collections.abc import Sequence
from typing import final

import numpy as np
import torch
from torch import Tensor, nn

from everlearn.algorithms.base import Algorithm, LossOutput
from everlearn.algorithms.losses import (
    compute_double_q_value,
    compute_max_value,
    compute_n_step_target,
    compute_td_loss,
)
from everlearn.backend.module_stack import ModuleStack
from everlearn.core.settings import DQNSettings
from everlearn.core.state import StateDict
from everlearn.networks.outputs import QValueDecoder
from everlearn.networks.value_transform import compute_slopes, expand_outputs
from everlearn.replay.batch import Batch

# The updates in which the online network fits rescaled values, before the target follows it.
_REFIT_UPDATE_COUNT = 200
# In units of the outputs. An output that overshoots its target has a smaller error than this.
_LARGE_ERROR = 5.0
_MAX_ERROR = 100.0
_ERROR_LIMIT_SCALE = 0.1


@final
class DoubleDQN(Algorithm):
    """The TD loss of a Q-network.

    The network's weights belong to a method, and cannot be rescaled when the reward scale changes.
    Values left too high would take thousands of steps to decay, and meanwhile the policy would
    avoid its goal. So the target network is frozen and its values are converted, until the online
    network has been refitted to them.
    """

    _settings: DQNSettings

    def __init__(
        self,
        network: ModuleStack[nn.Module],
        decoder: QValueDecoder,
        settings: DQNSettings,
        compression: Tensor,
    ) -> None:
        super().__init__(network, settings, compression)
        self._decoder = decoder
        self._target_factors = torch.ones_like(compression)
        self._target_compression = compression.clone()
        self._remaining_refit_updates = np.full(len(compression), np.inf)
        # Until outputs first differ from values, updates skip the conversion.
        self._is_converting = bool(compression.any())

    def begin_update(self, learning_rate: float, progress: float) -> bool:
        self._remaining_refit_updates -= 1
        return True

    @torch.no_grad()
    def compute_targets(self, batch: Batch, noise: Tensor | None = None) -> Tensor:
        inputs = batch.next_inputs
        next_values = compute_double_q_value(
            self._decoder, self._online(inputs), self._target(inputs), batch.next_masks
        )
        if self._is_converting:
            next_values = (
                expand_outputs(next_values, self._target_compression) * self._target_factors
            )
        return compute_n_step_target(batch.returns, batch.discounts, next_values)

    def compute_loss(
        self, batch: Batch, network: ModuleStack[nn.Module], noise: Tensor | None = None
    ) -> LossOutput:
        settings, targets = self._settings, batch.targets
        outputs = network(batch.inputs)
        predictions = self._decoder.gather_action_values(outputs, batch.actions)
        detached = predictions.detach()
        q_values = self._expand_outputs(detached)
        if settings.gap_increase:
            max_outputs = compute_max_value(self._decoder, outputs.detach(), batch.masks)
            action_gaps = self._expand_outputs(max_outputs) - q_values
            targets = torch.sub(targets, action_gaps, alpha=settings.gap_increase)
        if self._is_converting:
            # Compressing the target itself would bias the mean of random returns. This linearises
            # the transform at the current value, so that the expected error is zero at their mean.
            errors = (targets - q_values) / compute_slopes(detached, self._compression)
            linearized = detached + _clip_errors(errors, batch.weights)
            targets = torch.where(self._compression > 0, linearized, targets)
        diagnostics = {"q_values": detached.float(), "td_errors": detached - targets}
        loss = compute_td_loss(predictions, targets, batch.weights, settings.loss == "huber")
        return LossOutput(loss, diagnostics, outputs)

    def rescale_values(self, factors: np.ndarray, compressions: np.ndarray) -> None:
        is_changed = (factors != 1) | (compressions != self._compression.numpy(force=True)[:, 0])
        super().rescale_values(factors, compressions)
        self._target_factors *= self._target_factors.new_tensor(factors)[:, None]
        self._remaining_refit_updates[is_changed] = _REFIT_UPDATE_COUNT
        self._is_converting |= bool(is_changed.any())

    def select_seeds(self, rows: Sequence[int]) -> None:
        super().select_seeds(rows)
        self._target_factors = self._target_factors[list(rows)]
        self._target_compression = self._target_compression[list(rows)]
        self._remaining_refit_updates = self._remaining_refit_updates[list(rows)]

    def get_state(self) -> StateDict:
        return super().get_state() | {
            "target_factors": self._target_factors,
            "target_compression": self._target_compression,
            "remaining_refit_updates": self._remaining_refit_updates,
            "is_converting": self._is_converting,
        }

    def load_state(self, state: StateDict) -> None:
        super().load_state(state)
        self._remaining_refit_updates = state["remaining_refit_updates"]
        self._is_converting = state["is_converting"]

    def _expand_outputs(self, outputs: Tensor) -> Tensor:
        return expand_outputs(outputs, self._compression) if self._is_converting else outputs

    def _interpolate_target(self, fractions: np.ndarray) -> None:
        if self._is_converting and (is_frozen := self._remaining_refit_updates < np.inf).any():
            is_refitted = self._remaining_refit_updates <= 0
            fractions = np.where(is_frozen, is_refitted, fractions)
            for row in np.flatnonzero(is_refitted):
                self._target_factors[row] = 1
                self._target_compression[row] = self._compression[row]
                self._remaining_refit_updates[row] = np.inf
        super()._interpolate_target(fractions)


def _clip_errors(errors: Tensor, weights: Tensor | None) -> Tensor:
    """Clip errors, the more tightly the larger the fraction of a batch's errors that are large.

    A rare large error must count in full for the mean to be right. Many at once would inflate
    Adam's second moments, and stall learning for thousands of updates.
    """
    is_large = (errors.abs() > _LARGE_ERROR).float()
    fraction = (is_large if weights is None else is_large * weights).mean(-1, keepdim=True)
    limit = (_ERROR_LIMIT_SCALE / fraction.square()).clamp(1, _MAX_ERROR)
    return errors.clamp(-limit, limit)
