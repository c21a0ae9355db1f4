"""PackNet (Mallya and Lazebnik 2018), with gradual pruning."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, final

import msgspec
import torch
from torch import Tensor, nn

from everlearn import (
    Adam,
    Batch,
    DistillationLoss,
    Layout,
    Lesson,
    Method,
    Network,
    Plan,
    Slot,
    Update,
    capture_function,
    get_trainable_parameters,
)

# Fractions of the budget. The steps after the last pruning are PackNet's retraining.
_PRUNING_SPAN = (0.4, 0.7)
_PRUNING_COUNT = 10
# The length of Continual World's sequence, for a sequence of unknown length.
_DEFAULT_TASK_COUNT = 10
_MAX_DISTILLATION_UPDATES = 2_000
_DISTILLATION_BATCH_SIZE = 128
_DISTILLATION_LEARNING_RATE = 3e-3


class PackNetOptions(msgspec.Struct, frozen=True):
    """See docs/methods.md."""

    task_count: Annotated[int, msgspec.Meta(ge=1, le=10**6)] | None = None
    keep: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None


@final
class MaskedModule(nn.Module):
    """One task's version of a layer: the shared matrices under its masks, and its own vectors."""

    def __init__(self, module: nn.Module, shared: nn.Module | None) -> None:
        super().__init__()
        self.module = module
        self._names = [name for name, weight in module.named_parameters() if weight.dim() > 1]
        for index, name in enumerate(self._names):
            if isinstance(shared, MaskedModule):
                owner, _, attribute = name.rpartition(".")
                setattr(module.get_submodule(owner), attribute, shared.module.get_parameter(name))
            mask = torch.ones_like(module.get_parameter(name), dtype=torch.bool)
            self.register_buffer(f"mask{index}", mask)

    def iterate_masks(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each shared matrix, with the mask of the weights that the task uses."""
        return zip(map(self.module.get_parameter, self._names), self.buffers(False), strict=True)

    @torch.no_grad()
    def freeze_vectors(self, source: nn.Module) -> None:
        """Copy the biases and normalisation parameters of `source`, and freeze them."""
        for name, vector in self.module.named_parameters():
            if name not in self._names:
                vector.requires_grad_(False).copy_(source.get_parameter(f"module.{name}"))

    def forward(self, x: Tensor) -> Tensor:
        masked = (weight.where(mask, 0) for weight, mask in self.iterate_masks())
        weights = dict(zip(self._names, masked, strict=True))
        output: Tensor = torch.func.functional_call(self.module, weights, x, tie_weights=False)
        return output


@final
class PruningPlan(Plan):
    """Trains only the free weights, and gradually prunes those of smallest magnitude."""

    def __init__(
        self, network: Network, free: dict[Tensor, Tensor], shares: Sequence[int], step_budget: int
    ) -> None:
        """`shares` has the number of free weights that remain of each matrix after pruning."""
        super().__init__(network)
        self._weights = list(free)
        self._free_masks = list(free.values())
        self._trainable_masks = [mask.clone() for mask in self._free_masks]
        self._frozen_values = [weight.detach().where(~mask, 0) for weight, mask in free.items()]
        self._pruning_count = self._update_count = 0
        self._budget, self._shares = max(step_budget, 1), shares
        self._update = Update(
            network, get_trainable_parameters(network), afterwards=self._restore_frozen_weights
        )

    @torch.no_grad()
    def prepare(self) -> None:
        """Add the free weights to the task's masks, at zero. They may hold a dropped task's values.

        A rollback does not undo changes that `PackNet.begin` makes to shared weights.
        """
        free_masks = dict(zip(self._weights, self._free_masks, strict=True))
        for weight, mask in _iterate_masks(self.network):
            weight.masked_fill_(free_masks[weight] & ~mask, 0)
            mask |= free_masks[weight]

    def update(self, steps: int) -> Update:
        start, end = _PRUNING_SPAN
        self._prune_weights(int(_PRUNING_COUNT * (steps / self._budget - start) / (end - start)))
        self._update_count += 1
        return self._update

    def get_state(self) -> dict[str, Any]:
        return {
            "free_masks": self._free_masks,
            "trainable_masks": self._trainable_masks,
            "frozen_values": self._frozen_values,
            "pruning_count": self._pruning_count,
            "update_count": self._update_count,
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self._pruning_count, self._update_count = state["pruning_count"], state["update_count"]

    def complete_pruning(self, layout: Layout, sample: Callable[[int], Batch]) -> bool:
        """Prune what an early stop has left, and return whether there was any.

        No env steps remain, so the network is retrained on replay to reproduce its own outputs.
        """
        if [int(mask.sum()) for mask in self._trainable_masks] == list(self._shares):
            return False
        if update_count := min(self._update_count, _MAX_DISTILLATION_UPDATES):
            self._distill_while_pruning(layout, sample, update_count)
        self._prune_weights(_PRUNING_COUNT)
        return True

    def _distill_while_pruning(
        self, layout: Layout, sample: Callable[[int], Batch], update_count: int
    ) -> None:
        teacher = copy.deepcopy(self.network).requires_grad_(False)
        batch = sample(_DISTILLATION_BATCH_SIZE)
        distillation = DistillationLoss(layout.format.actions, teacher(batch.inputs), batch.masks)
        optimizer = Adam(_DISTILLATION_LEARNING_RATE)

        def run_update(inputs: dict[str, Tensor], masks: Tensor | None) -> None:
            loss = distillation.compute_loss(self.network(inputs), teacher(inputs), masks)
            optimizer.minimize_loss(loss, self._update.parameters)
            self._restore_frozen_weights()

        captured_update = capture_function(run_update, self.network)
        for index in range(update_count):
            progress = index / update_count
            self._prune_weights(1 + int(2 * _PRUNING_COUNT * progress))  # Done in the first half.
            optimizer.learning_rate = _DISTILLATION_LEARNING_RATE * (1 - progress)
            batch = sample(_DISTILLATION_BATCH_SIZE)
            captured_update(batch.inputs, batch.masks)

    def _prune_weights(self, count: int) -> None:
        """Advance the cubic sparsity schedule to pruning step `count`."""
        if self._pruning_count >= min(count, _PRUNING_COUNT):
            return
        self._pruning_count = min(count, _PRUNING_COUNT)
        decay = (1 - self._pruning_count / _PRUNING_COUNT) ** 3
        for weight, free, trainable, share in zip(
            self._weights, self._free_masks, self._trainable_masks, self._shares, strict=True
        ):
            magnitudes = weight.detach().abs().where(trainable, -1).flatten()
            largest = magnitudes.topk(share + round(decay * (int(free.sum()) - share))).indices
            kept = torch.zeros_like(magnitudes, dtype=torch.bool).index_fill_(0, largest, True)
            trainable &= kept.view(weight.shape)
        self._restore_frozen_weights()

    def get_pruned_masks(self) -> dict[Tensor, Tensor]:
        """Return for each matrix the mask of the weights that stay free for later tasks."""
        triples = zip(self._weights, self._free_masks, self._trainable_masks, strict=True)
        return {weight: free & ~trainable for weight, free, trainable in triples}

    @torch.no_grad()
    def _restore_frozen_weights(self) -> None:
        for weight, trainable, frozen in zip(
            self._weights, self._trainable_masks, self._frozen_values, strict=True
        ):
            torch.where(trainable, weight, frozen, out=weight)


@final
class PackNet(Method):
    """Each task claims an equal share of the weights, and also reads all claimed ones.

    Claimed weights are frozen, so there is no forgetting. Each task has its own head.
    """

    name = "packnet"
    Options = PackNetOptions
    shares_critics = True
    learns_jointly = False  # Each weight is claimed by exactly one task.

    def build(self, layout: Layout, options: Any) -> Network:
        shared = self.stored_modules()

        def build_module(slot: Slot) -> nn.Module:
            module = slot.layer.build()
            return module if slot == layout.body[-1] else MaskedModule(module, shared.get(slot))

        return Network(layout, build_module)

    @torch.no_grad()
    def begin(self, lesson: Lesson) -> Plan:
        claimed: dict[Tensor, Tensor] = {}
        for network in self.networks.values():
            for weight, mask in _iterate_masks(network):
                claimed[weight] = claimed.get(weight, mask) | mask
        network = self.build(lesson.layout, lesson.options).to(lesson.arena.senses.device)
        if previous_network := self.networks.get(lesson.task):
            network.load_state_dict(previous_network.state_dict())
        free: dict[Tensor, Tensor] = {}
        shares = []
        for label, slot in lesson.layout.slots.items():
            if not isinstance(module := network.by_slot[slot], MaskedModule):
                continue
            if (source := self._find_other_module(slot, lesson.task)) is not None:
                module.freeze_vectors(module if previous_network else source)
            for weight, mask in module.iterate_masks():
                if weight in claimed:  # Otherwise the matrix is new, and keeps its initial values.
                    mask &= claimed[weight]
                # A continuing call prunes the same weights again, instead of claiming further ones.
                is_free = lesson.continuation_state.get(str(len(free)), ~claimed.get(weight, ~mask))
                free[weight] = is_free.to(weight.device)
                later_stage_count = self.later_stage_counts.get(label)
                shares.append(_compute_share(is_free, later_stage_count, lesson.options))
        plan = PruningPlan(network, free, shares, lesson.steps)
        plan.continuation_state = {str(index): mask for index, mask in enumerate(free.values())}
        return plan

    def finish(self, lesson: Lesson, plan: Plan, sample: Callable[[int], Batch]) -> nn.Module:
        assert isinstance(plan, PruningPlan)
        has_changed = plan.complete_pruning(lesson.layout, sample)
        network = self.finish_snapshot(lesson, plan, sample)
        # For another object than `plan.network`, the curve gets a point with the final policy.
        return Network(lesson.layout, network.by_slot.__getitem__) if has_changed else network

    def finish_snapshot(
        self, lesson: Lesson, plan: Plan, sample: Callable[[int], Batch]
    ) -> Network:
        """Claim all weights that have not been pruned, which preserves the current policy."""
        assert isinstance(plan, PruningPlan)
        assert isinstance(plan.network, Network)
        pruned_masks = plan.get_pruned_masks()
        for weight, mask in _iterate_masks(plan.network):
            mask &= ~pruned_masks[weight]
        return plan.network

    def _find_other_module(self, slot: Slot, task: str) -> nn.Module | None:
        """Return the module in `slot` of the first task other than `task` that has one."""
        for name, network in self.networks.items():
            if name != task and isinstance(network, Network) and slot in network.by_slot:
                return network.by_slot[slot]
        return None


def _compute_share(is_free: Tensor, later_stage_count: int | None, options: PackNetOptions) -> int:
    """Return how many of a matrix's free weights a stage claims.

    There is one more share than there are stages, so that a task that is added later can learn.
    """
    free_count = int(is_free.sum())
    if options.keep is not None:
        share = options.keep * free_count
    elif options.task_count is None and later_stage_count is not None:
        share = free_count / (later_stage_count + 2)
    else:
        share_count = (options.task_count or _DEFAULT_TASK_COUNT) + 1
        share = min(is_free.numel() / share_count, free_count / 2)
    return min(max(round(share), 1), free_count)


def _iterate_masks(network: nn.Module) -> Iterator[tuple[Tensor, Tensor]]:
    for module in network.modules():
        if isinstance(module, MaskedModule):
            yield from module.iterate_masks()
