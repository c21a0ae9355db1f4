"""Soft actor-critic with n-step returns and an automatically tuned temperature."""

from collections.abc import Mapping, Sequence
from math import log
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from everlearn.algorithms.base import Algorithm, LossOutput
from everlearn.algorithms.critics import TwinCritics
from everlearn.algorithms.losses import compute_n_step_target
from everlearn.algorithms.value_heads import create_value_head
from everlearn.backend.module_stack import ModuleStack
from everlearn.backend.optimizers import Optimizer, create_optimizer
from everlearn.core.actions import ContinuousActions
from everlearn.core.settings import SACSettings
from everlearn.core.state import StateDict
from everlearn.networks.blueprint import Layout
from everlearn.networks.outputs import create_decoder, sample_squashed_actions
from everlearn.networks.value_transform import compress_values, expand_outputs
from everlearn.replay.batch import Batch

# The change of the log temperature per update, for each nat of entropy error per action dimension.
_TEMPERATURE_LEARNING_RATE = 0.01
_LOG_TEMPERATURE_RANGE = (-16.0, 4.0)


class SoftActorCritic(Algorithm):
    """The loss of a squashed Gaussian actor, with its twin critics and temperature."""

    _settings: SACSettings

    def __init__(
        self,
        actor: ModuleStack[nn.Module],
        layout: Layout,
        settings: SACSettings,
        generators: Sequence[np.random.Generator],
        compression: Tensor,
    ) -> None:
        device = compression.device
        self._head = create_value_head(settings.critic_bins, settings.loss == "huber", device)
        self._critics = ModuleStack(
            [_create_critics(layout, settings, g).to(device) for g in generators]
        )
        self._head.initialize_bias(self._critics.module.output.bias.detach())
        super().__init__(self._critics, settings, compression)
        # For each seed, from the critics' mean (0) to their minimum (1).
        self._pessimism = torch.zeros_like(compression)
        self._is_compressed = bool(compression.any())
        self.learning_rate_multiplier = settings.actor_rate
        self.critic_size = 2 * settings.critic_width**2
        self._actor = actor
        self._generators = list(generators)
        assert isinstance(layout.format.actions, ContinuousActions)
        self._action_size = len(layout.format.actions.low)
        self._decoder = create_decoder(layout.format.actions)
        self._optimizer = create_optimizer(settings.optimizer, settings.learning_rate)
        self._log_temperatures = torch.full(
            (len(generators), 1), log(settings.temperature), device=device
        )
        self._target_entropy = torch.zeros((), device=device)
        self._update_count = 0

    @property
    def temperature(self) -> float:
        return float(self._log_temperatures.mean().exp())

    def sample_noise(self, row_count: int) -> np.ndarray:
        shape = (row_count, self._action_size)
        return np.array([g.standard_normal(shape, np.float32) for g in self._generators])

    def begin_update(self, learning_rate: float, progress: float) -> bool:
        settings = self._settings
        self._optimizer.learning_rate = learning_rate
        start, end = settings.entropy_start, settings.entropy_end
        self._target_entropy.fill_(start + (end - start) * progress)
        self._update_count += 1
        is_warming_up = self._update_count * settings.steps_per_update <= settings.critic_warm_up
        return not is_warming_up and self._update_count % settings.actor_period == 0

    @torch.no_grad()
    def compute_targets(self, batch: Batch, noise: Tensor | None = None) -> Tensor:
        assert noise is not None
        actions, log_probs = self._sample_next_actions(
            self._actor(batch.next_inputs).float(), noise
        )
        target = self._target
        features = target.apply_per_seed(target.module.encode_inputs, batch.next_inputs)
        if self._settings.twin_value == "auto":
            # The mean explores better, but overestimates states that lead to a termination.
            self._pessimism.clamp_(min=(batch.discounts == 0).float().amax(1, keepdim=True))
        next_q_values = self._combine_critics(target(features, actions))
        next_values = next_q_values - self._log_temperatures.exp() * log_probs
        if not self._is_compressed:
            return compute_n_step_target(batch.returns, batch.discounts, next_values)
        next_values = expand_outputs(next_values, self._compression)
        targets = compute_n_step_target(batch.returns, batch.discounts, next_values)
        return compress_values(targets, self._compression)

    def update_critics(self, batch: Batch) -> LossOutput:
        critics = self._critics
        features = critics.apply_per_seed(critics.module.encode_inputs, batch.inputs)
        outputs = critics(features, self._decoder.encode_actions(batch.actions))
        loss = self._head.compute_loss(outputs, batch.targets, batch.weights)
        self._optimizer.minimize_loss(loss, critics.parameters)
        self._features = features.detach()  # The actor's loss on this batch reuses them.
        q_values = self._head.compute_values(outputs.detach()[:, :1])[:, 0]
        return LossOutput(loss, {"q_values": q_values, "td_errors": q_values - batch.targets})

    def compute_loss(
        self, batch: Batch, network: ModuleStack[nn.Module], noise: Tensor | None = None
    ) -> LossOutput:
        assert noise is not None
        outputs = network(batch.inputs).float()
        actions, log_probs = sample_squashed_actions(outputs, noise)
        q_values = self._combine_critics(self._critics(self._features, actions))
        loss = (self._log_temperatures.exp() * log_probs - q_values).sum() / q_values.shape[-1]
        self._update_temperature(log_probs.detach().mean(1, keepdim=True) / -self._action_size)
        return LossOutput(loss, {"log_probs": log_probs.detach()}, outputs)

    @torch.no_grad()
    def rescale_values(self, factors: np.ndarray, compressions: np.ndarray) -> None:
        scales, previous = self._compression.new_tensor(factors)[:, None], self._compression.clone()
        super().rescale_values(factors, compressions)
        self._is_compressed = bool(compressions.any())
        self._log_temperatures += scales.log()

        def convert_outputs(outputs: Tensor) -> Tensor:
            return compress_values(expand_outputs(outputs, previous) * scales, self._compression)

        for critics in (self._critics, self._target):
            for weight in critics.module.output.parameters():
                self._head.rescale_layer(
                    weight.view(len(scales), -1, weight.shape[-1]), convert_outputs
                )

    def export_weights(self, row: int) -> dict[str, Tensor]:
        weights = self._get_weights(self._critics, row)
        return {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}

    def import_weights(self, row: int, weights: Mapping[str, Tensor]) -> None:
        shapes = {name: tensor.shape for name, tensor in weights.items()}
        for critics in (self._critics, self._target):
            current = self._get_weights(critics, row)
            if shapes == {name: tensor.shape for name, tensor in current.items()}:
                for name, tensor in current.items():
                    tensor.copy_(weights[name])

    def get_optimizers(self) -> dict[str, tuple[Optimizer, ModuleStack[Any]]]:
        return {"critics": (self._optimizer, self._critics)}

    def compute_metrics(self) -> dict[str, np.ndarray]:
        metrics = super().compute_metrics()
        metrics["temperature"] = np.exp(self._log_temperatures.numpy(force=True)[:, 0])
        if (log_probs := self.diagnostics.get("log_probs")) is not None:
            metrics["entropy"] = -log_probs.numpy(force=True).mean(axis=1) / self._action_size
        return metrics

    def select_seeds(self, rows: Sequence[int]) -> None:
        super().select_seeds(rows)
        previous_parameters = self._critics.parameters
        self._critics.select_seeds(rows)
        self._optimizer.select_seeds(rows, previous_parameters, self._critics.parameters)
        self._generators = [self._generators[row] for row in rows]
        self._log_temperatures = self._log_temperatures[list(rows)]
        self._pessimism = self._pessimism[list(rows)]

    def get_state(self) -> StateDict:
        return super().get_state() | {
            "optimizer": self._optimizer,
            "log_temperatures": self._log_temperatures,
            "pessimism": self._pessimism,
            "is_compressed": self._is_compressed,
            "update_count": self._update_count,
        }

    def load_state(self, state: StateDict) -> None:
        super().load_state(state)
        self._update_count, self._is_compressed = state["update_count"], state["is_compressed"]

    def _sample_next_actions(self, outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        return sample_squashed_actions(outputs, noise)

    def _combine_critics(self, outputs: Tensor) -> Tensor:
        q_values = self._head.compute_values(outputs)
        if self._settings.twin_value == "minimum":
            return q_values.amin(1)
        if self._settings.twin_value == "mean":
            return q_values.mean(1)
        return q_values.mean(1).lerp(q_values.amin(1), self._pessimism)

    def _get_weights(self, critics: ModuleStack[TwinCritics], row: int) -> dict[str, Tensor]:
        weights = dict(critics.modules[row].state_dict(prefix="critics."))
        return weights | {
            "log_temperature": self._log_temperatures[row],
            "pessimism": self._pessimism[row],
        }

    def _update_temperature(self, entropy: Tensor) -> None:
        entropy_deficit = (self._target_entropy - entropy).clamp_(-1, 1)
        self._log_temperatures.add_(entropy_deficit, alpha=_TEMPERATURE_LEARNING_RATE)
        self._log_temperatures.clamp_(*_LOG_TEMPERATURE_RANGE)


def _create_critics(
    layout: Layout, settings: SACSettings, generator: np.random.Generator
) -> TwinCritics:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(generator.integers(2**32)))
        return TwinCritics(layout, settings.critic_width, settings.critic_bins)
