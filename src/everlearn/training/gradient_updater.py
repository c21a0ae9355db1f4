"""The gradient step: the algorithm's loss plus the method's terms, summed over joint tasks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import isnan
from operator import attrgetter
from typing import NamedTuple, final

import numpy as np
import torch
from torch import Tensor, nn

from everlearn.algorithms.base import Algorithm, LossOutput
from everlearn.algorithms.losses import compute_task_weights
from everlearn.backend.capture import GraphRunner
from everlearn.backend.devices import Precision, configure_cudnn
from everlearn.backend.module_stack import ModuleStack
from everlearn.backend.optimizers import Optimizer, compute_gradients
from everlearn.core.errors import UsageError
from everlearn.methods.base import Update
from everlearn.replay.batch import Batch, index_batch
from everlearn.training.imitation import ImitationLoss

_Diagnostics = dict[str, Tensor]


@dataclass(frozen=True, eq=False)
class UpdateObjective:
    """One task's part of a gradient step, independent of the batch.

    Attributes:
        update: The method's `Update`, or None if only the critics are updated.
        graph_runner: Holds the graphs of the steps that this objective leads.
    """

    algorithm: Algorithm
    update: Update | None
    network: ModuleStack[nn.Module]
    parameters: Sequence[Tensor]
    optimizer: Optimizer
    precision: Precision
    autocast: torch.autocast
    graph_runner: GraphRunner
    imitation: ImitationLoss | None = None


class UpdateRequest(NamedTuple):
    """An objective with its batch, and the noise for its loss."""

    objective: UpdateObjective
    batch: Batch
    noise: np.ndarray | None


@final
class GradientUpdater:
    """Runs the gradient steps of one trainer."""

    def __init__(self, device: torch.device) -> None:
        self._nan_accumulator = torch.zeros((), device=device)

    @property
    def has_diverged(self) -> bool:
        """Whether any loss has been infinite or NaN. Reading it synchronises a GPU."""
        return isnan(self._nan_accumulator.item())

    def run_update(self, requests: Sequence[UpdateRequest]) -> None:
        """Take one step on the sum of the losses, and set each algorithm's `diagnostics`."""
        objectives = tuple([request.objective for request in requests])
        data, task_weights = [request[1:] for request in requests], None
        if len(requests) > 1 and sum(o.update is not None for o in objectives) > 1:
            temperatures = [o.algorithm.temperature for o in objectives if o.update]
            task_weights = np.array(compute_task_weights(temperatures), np.float32)
        # If one plan cannot be captured, the whole step runs eagerly.
        runner = min([o.graph_runner for o in objectives], key=attrgetter("enabled"))
        key = tuple([o if o.graph_runner is not runner else None for o in objectives])
        results = runner.run_function(key, partial(self._run_step, objectives), data, task_weights)
        for objective, diagnostics in zip(objectives, results, strict=True):
            objective.algorithm.diagnostics.update(diagnostics)

    def _run_step(
        self,
        objectives: Sequence[UpdateObjective],
        data: Sequence[tuple[Batch, Tensor | None]],
        task_weights: Tensor | None,
    ) -> list[_Diagnostics]:
        updates = [objective.update for objective in objectives if objective.update]
        with configure_cudnn(self._nan_accumulator.device, objectives[0].precision):
            results = [self._compute_loss(o, *own) for o, own in zip(objectives, data, strict=True)]
            losses = [loss for loss, _ in results if loss is not None]
            if task_weights is not None:
                losses = [weight * loss for weight, loss in zip(task_weights, losses, strict=True)]
            losses += [update.penalty() for update in updates if update.penalty]
            self._apply_gradients(losses, objectives)
        for update in updates:
            if update.afterwards:
                update.afterwards()
        return [diagnostics for _, diagnostics in results]

    def _compute_loss(
        self, objective: UpdateObjective, batch: Batch, noise: Tensor | None
    ) -> tuple[Tensor | None, _Diagnostics]:
        """Update the critics, and return the policy network's loss if it is due."""
        diagnostics: _Diagnostics = {}
        with objective.autocast:
            if critic_output := objective.algorithm.update_critics(batch):
                self._track_divergence(critic_output.loss)
                diagnostics = critic_output.diagnostics
        if objective.update is None:
            return None, diagnostics
        with objective.autocast:  # A new block, or it would reuse its casts of the stale critics.
            output = objective.algorithm.compute_loss(batch, objective.network, noise)
            loss = _add_batch_loss(output, objective.update, batch)
        if objective.imitation:
            assert output.outputs is not None
            loss = loss + objective.imitation.compute_loss(batch, output.outputs)
        return loss, diagnostics | output.diagnostics

    def _apply_gradients(
        self, losses: Sequence[Tensor], objectives: Sequence[UpdateObjective]
    ) -> None:
        # A shared parameter is stepped once, by the optimiser of the first task that trains it.
        optimizers = {p: o.optimizer for o in reversed(objectives) for p in o.parameters}
        if not optimizers:
            return
        self._track_divergence(loss := sum(losses[1:], losses[0]))
        pairs = list(zip(optimizers, compute_gradients(loss, list(optimizers)), strict=True))
        for optimizer in dict.fromkeys(optimizers.values()):
            own_pairs = [pair for pair in pairs if optimizers[pair[0]] is optimizer]
            optimizer.step(*zip(*own_pairs, strict=True))

    def _track_divergence(self, loss: Tensor) -> None:
        self._nan_accumulator.add_(loss.detach(), alpha=0)  # 0 * inf is NaN, and NaN persists.


def _add_batch_loss(output: LossOutput, update: Update, batch: Batch) -> Tensor:
    """A plan with its own updates trains alone, so the seed axis has length one."""
    if update.batch_loss is None:
        return output.loss
    assert output.outputs is not None
    term = update.batch_loss(index_batch(batch, 0), output.outputs[0])
    if not isinstance(term, Tensor) or term.dim():
        found = f"shape {tuple(term.shape)}" if isinstance(term, Tensor) else type(term).__name__
        raise UsageError(f"Update.batch_loss must return a scalar tensor, not {found}.")
    return output.loss + term
