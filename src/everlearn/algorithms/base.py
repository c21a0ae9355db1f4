"""The interface between an off-policy algorithm and the trainer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from everlearn.backend.module_stack import ModuleStack
from everlearn.backend.optimizers import Optimizer
from everlearn.core.settings import AlgorithmSettings
from everlearn.core.state import StateDict
from everlearn.networks.value_transform import expand_outputs
from everlearn.replay.batch import Batch


class LossOutput(NamedTuple):
    """A loss, summed over seeds, and what was computed on the way to it.

    Attributes:
        loss: A scalar.
        diagnostics: Detached tensors with shape (seed, batch): `q_values` and `td_errors` of a
            TD loss, `log_probs` of an actor loss. They must cost no kernel of their own.
        outputs: The policy network's outputs, if it was run.
    """

    loss: Tensor
    diagnostics: dict[str, Tensor]
    outputs: Tensor | None = None


class Algorithm(ABC):
    """Turns batches into the policy network's loss. It owns target networks and critics.

    `compute_targets`, `update_critics` and `compute_loss` are captured as graphs, so they change
    only tensors, in place. Counters and random draws belong in `begin_update` and `sample_noise`.

    Attributes:
        diagnostics: Those of the latest `LossOutput`s.
        learning_rate_multiplier: The policy network's learning rate, relative to the setting.
        critic_size: An estimate of one seed's critic weights, for choosing threads and precision.
    """

    learning_rate_multiplier = 1.0
    critic_size = 0

    def __init__(
        self, online: ModuleStack[Any], settings: AlgorithmSettings, compression: Tensor
    ) -> None:
        """`online` is the value network, of which the target network is a lagging copy.

        `compression` is its parameter of `compress_values`, with shape (seed, 1).
        """
        self._compression = compression
        self.diagnostics: dict[str, Tensor] = {}
        self._online = online
        self._target = online.copy_trainable_weights()
        self._settings = settings
        self._target_time = np.array(0)

    @property
    def temperature(self) -> float | None:
        """The entropy coefficient, if the algorithm has one."""
        return None

    def sample_noise(self, row_count: int) -> np.ndarray | None:
        """Draw the random numbers that targets or the loss need for `row_count` rows, if any."""
        return None

    def begin_update(self, learning_rate: float, progress: float) -> bool:
        """Count an update, and return whether it updates the policy network."""
        return True

    @abstractmethod
    def compute_targets(self, batch: Batch, noise: Tensor | None = None) -> Tensor:
        """Return the TD targets, with shape (seed, batch)."""

    def update_critics(self, batch: Batch) -> LossOutput | None:
        """Take a gradient step on the algorithm's own weights, if it has any."""
        return None

    @abstractmethod
    def compute_loss(
        self, batch: Batch, network: ModuleStack[nn.Module], noise: Tensor | None = None
    ) -> LossOutput:
        """Return the loss of the policy network `network`."""

    def update_target_network(self, step_count: int, episode_counts: np.ndarray) -> None:
        """Copy or average the online weights, by env steps or by each seed's episodes."""
        settings = self._settings
        time = episode_counts if settings.target_episodes else np.array(step_count)
        period = settings.target_episodes or settings.target_period
        previous_time, self._target_time = self._target_time, time
        if settings.target_update == "average":
            fractions = 1 - np.exp((previous_time - time) / period)
        else:
            fractions = (time // period > previous_time // period) * 1.0
        self._interpolate_target(fractions)

    def rescale_values(self, factors: np.ndarray, compressions: np.ndarray) -> None:
        """Multiply each seed's learned values by its factor, and change its compression."""
        self._compression.copy_(torch.from_numpy(compressions)[:, None])

    def export_weights(self, row: int) -> dict[str, Tensor]:
        """Copy the weights of one seed that are worth storing with its task."""
        return {}

    def import_weights(self, row: int, weights: Mapping[str, Tensor]) -> None:  # noqa: B027
        """Start one seed from the result of `export_weights`, if its shapes fit."""

    def get_optimizers(self) -> dict[str, tuple[Optimizer, ModuleStack[Any]]]:
        """Return the algorithm's own optimisers by name, each with the modules that it trains."""
        return {}

    def compute_metrics(self) -> dict[str, np.ndarray]:
        """Return means over the latest batch, one per seed, in units of the scaled reward."""
        if not self.diagnostics:
            return {}
        # In NumPy, because a torch kernel on so few numbers costs ten times as much.
        errors = np.abs(self.diagnostics["td_errors"].numpy(force=True), dtype=float)
        q_values = self.diagnostics["q_values"]
        if self._compression.any():
            q_values = expand_outputs(q_values, self._compression)
        quadratic_part = errors.clip(max=1) if self._settings.loss == "huber" else errors
        return {
            "loss": (quadratic_part * (errors - quadratic_part / 2)).mean(axis=1),
            "q_value": q_values.numpy(force=True).mean(axis=1, dtype=float),
            "td_error": errors.mean(axis=1),
        }

    def select_seeds(self, rows: Sequence[int]) -> None:
        """Keep only these rows of the seed axis."""
        self._target.select_seeds(rows)
        self._compression = self._compression[list(rows)]
        self.diagnostics = {name: tensor[list(rows)] for name, tensor in self.diagnostics.items()}
        if self._target_time.ndim:
            self._target_time = self._target_time[list(rows)]

    def get_state(self) -> StateDict:
        return {
            "online": self._online.module,
            "target": self._target.module,
            "target_time": self._target_time,
            "compression": self._compression,
            "diagnostics": self.diagnostics,
        }

    def load_state(self, state: StateDict) -> None:
        self._target_time, self.diagnostics = state["target_time"], state["diagnostics"]

    def _interpolate_target(self, fractions: np.ndarray) -> None:
        self._target.interpolate_weights(self._online, fractions)
