"""Soft actor-critic for actions with discrete and continuous parts."""

from typing import final

import numpy as np
import torch
from torch import Tensor, nn

from everlearn.algorithms.base import LossOutput
from everlearn.algorithms.sac import SoftActorCritic
from everlearn.backend.module_stack import ModuleStack
from everlearn.networks.outputs import (
    HybridDecoder,
    sample_squashed_actions,
    sample_squashed_entries,
)
from everlearn.replay.batch import Batch

_ALTERNATIVE_COUNT = 2
# The expected number of discrete entries that an alternative redraws.
_REDRAWN_ENTRIES = 2
_REDRAWN_OPTION_BONUS = 1e6
# Relative to the mean regret of the candidates.
_CHOICE_TEMPERATURE = 0.25
_MIN_CHOICE_TEMPERATURE = 1e-8


@final
class HybridSoftActorCritic(SoftActorCritic):
    """SAC whose critics also read one-hot choices, and whose Gaussian is conditional on them.

    For each observation, the actor's loss evaluates a few candidates: the greedy choices, and
    alternatives with randomly redrawn entries. Each candidate's Gaussian gets SAC's loss, so an
    option's continuous action improves even while the policy rejects that option. The logits are
    fitted to a softmax of the candidates' values by cross-entropy, whose gradient does not vanish
    for an improbable option. The cost is independent of the number of combinations.

    Targets follow the greedy choices, and only the continuous entries earn an entropy bonus.
    """

    _decoder: HybridDecoder

    def sample_noise(self, row_count: int) -> np.ndarray:
        """Return each row's Gaussian noise, then each candidate's bonuses to the logits."""
        bonuses = np.array([self._sample_bonuses(g, row_count) for g in self._generators])
        return np.concatenate([super().sample_noise(row_count), bonuses], -1)

    def compute_loss(
        self, batch: Batch, network: ModuleStack[nn.Module], noise: Tensor | None = None
    ) -> LossOutput:
        assert noise is not None
        decoder, outputs = self._decoder, network(batch.inputs).float()
        # From here on, the axes are (seed, batch, candidate, ...).
        logits = decoder.get_logits(outputs)[:, :, None]
        bonuses = torch.unflatten(noise[..., self._action_size :], -1, (1 + _ALTERNATIVE_COUNT, -1))
        options = decoder.select_options(logits.detach() + bonuses)
        # The candidates share their noise, so that it does not decide the comparison.
        reals, entry_log_probs = sample_squashed_entries(
            decoder.select_gaussian(outputs[:, :, None], options),
            noise[:, :, None, : self._action_size],
        )
        log_probs = entry_log_probs.sum(-1)
        q_values = self._evaluate_candidates(torch.cat([options, reals], -1))
        gaussian_losses = self._log_temperatures.exp()[..., None] * log_probs - q_values
        losses = (gaussian_losses[..., 0] + gaussian_losses[..., 1:].mean(-1)) / 2
        losses = losses + _compute_choice_losses((logits * options).sum(-1), q_values.detach())
        # Entries that the chosen option ignores have a high entropy. If the target applied to the
        # mean over entries, they would leave almost no noise for the entries that matter.
        entropy = -entry_log_probs.detach()[:, :, 0].amax(-1).mean(1, keepdim=True)
        self._update_temperature(entropy)
        diagnostics = {"log_probs": log_probs.detach()[..., 0]}
        return LossOutput(losses.sum() / losses.shape[-1], diagnostics, outputs)

    def _sample_next_actions(self, outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        options = self._decoder.select_options(self._decoder.get_logits(outputs))
        reals, log_probs = sample_squashed_actions(
            self._decoder.select_gaussian(outputs, options), noise[..., : self._action_size]
        )
        return torch.cat([options, reals], -1), log_probs

    def _evaluate_candidates(self, actions: Tensor) -> Tensor:
        features = self._features[:, :, None].expand(-1, -1, actions.shape[2], -1)
        outputs = self._critics(features.flatten(1, 2), actions.flatten(1, 2))
        return self._combine_critics(outputs).view(actions.shape[:3])

    def _sample_bonuses(self, generator: np.random.Generator, row_count: int) -> np.ndarray:
        """Return bonuses that force the redrawn options. The first candidate has none."""
        sizes = np.array(self._decoder.choices.branches)
        shape = (row_count, _ALTERNATIVE_COUNT, len(sizes))
        is_redrawn = generator.random(shape) < _REDRAWN_ENTRIES / len(sizes)
        columns = (generator.random(shape) * sizes).astype(np.int64) + sizes.cumsum() - sizes
        bonuses = np.zeros((row_count, 1 + _ALTERNATIVE_COUNT, sizes.sum()), np.float32)
        np.put_along_axis(bonuses[:, 1:], columns, is_redrawn * _REDRAWN_OPTION_BONUS, -1)
        return bonuses.reshape(row_count, -1)


def _compute_choice_losses(logits: Tensor, q_values: Tensor) -> Tensor:
    """Return each row's cross-entropy in units of value. The axes are (seed, batch, candidate)."""
    regret = (q_values.amax(-1, keepdim=True) - q_values).mean((1, 2), keepdim=True)
    temperature = (_CHOICE_TEMPERATURE * regret).clamp(min=_MIN_CHOICE_TEMPERATURE)
    targets = (q_values / temperature).softmax(-1)
    return (logits.log_softmax(-1) * targets * -temperature).sum(-1)
