"""Compression: distilling the trained network into mixes of stored, low-rank and new modules."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Literal, NamedTuple, final

import torch
from torch import Tensor, nn

from everlearn import (
    Adam,
    Batch,
    Dense,
    DistillationLoss,
    Head,
    Lesson,
    Network,
    Slot,
    capture_function,
    get_trainable_parameters,
)
from everlearn.methods.grow.low_rank import (
    LowRankLinear,
    compute_principal_directions,
    fit_ridge_regression,
    get_base_module,
    get_weight_and_bias,
    set_weight_and_bias,
)

LayerChoice = Literal["reuse", "adapt", "low_rank", "new"]

_ADAPTER_RANK_DIVISOR = 8
_NEW_RANK_DIVISOR = 4
# Sharing a layer below this fraction of the parameters saves too little to be worth its error.
_SMALL_LAYER_FRACTION = 0.05
_BATCH_SIZE = 128
_ELEMENTS_PER_SAMPLE = 2**22
_MAX_ROWS_PER_SAMPLE = 4_096
_STEPS_PER_UPDATE = 25
_SUFFICIENT_UPDATES = 3_000
_MAX_UPDATES = 20_000
# A student starts close to its teacher, and has little to gain from large steps.
_LEARNING_RATE = 3e-4

MAX_DISTILLATION_ERROR = 0.04
"""The distillation error up to which a student is expected to match its teacher's return."""


class CompressedNetwork(NamedTuple):
    """A student network, with its `DistillationLoss.compute_distillation_error`."""

    network: Network
    distillation_error: float


@final
class NetworkCompressor:
    """Distils a trained network into smaller students, on its task's replay buffer."""

    def __init__(
        self,
        teacher: Network,
        reusable: Mapping[Slot, nn.Module],
        sample: Callable[[int], Batch],
        lesson: Lesson,
    ) -> None:
        self._teacher = teacher
        self._reusable = reusable
        self._sample = sample
        steps = lesson.arena.steps_used + lesson.arena.steps_left
        self._update_count = lesson.options.fold_updates or _get_default_update_count(steps)
        input_size = sum(entry.size for entry in teacher.layout.format.inputs)
        self._row_count = max(
            _BATCH_SIZE, min(_ELEMENTS_PER_SAMPLE // input_size, _MAX_ROWS_PER_SAMPLE, steps)
        )

    def generate_candidates(self) -> Iterator[CompressedNetwork]:
        """Yield a student for each sharing level, most shared first. Each is trained on demand."""
        validation_batch = self._sample(self._row_count)
        with torch.no_grad():
            teacher_outputs = self._teacher(validation_batch.inputs)
        distillation = DistillationLoss(
            self._teacher.layout.format.actions, teacher_outputs, validation_batch.masks
        )
        for choices in self._list_sharing_levels():
            student = self._initialize_student(choices)
            error = distillation.compute_distillation_error(student, validation_batch.inputs)
            if error > MAX_DISTILLATION_ERROR / 4:
                self._train_student(student, distillation)
                error = distillation.compute_distillation_error(student, validation_batch.inputs)
            yield CompressedNetwork(student, error)

    def _list_sharing_levels(self) -> list[dict[Slot, LayerChoice]]:
        """List the distinct levels: reuse all, adapt the trunk, adapt encoders too."""
        teacher, reusable = self._teacher, self._reusable
        total, head = _count_parameters(teacher), teacher.layout.body[-1]

        def choose_for_slot(slot: Slot, level: int) -> LayerChoice:
            is_large = _count_parameters(teacher.by_slot[slot]) > _SMALL_LAYER_FRACTION * total
            if slot not in reusable or slot == head or (level and not is_large):
                is_large_encoder = slot.scope != "trunk" and is_large
                is_wide = is_large_encoder and _supports_low_rank(slot, _NEW_RANK_DIVISOR)
                return "low_rank" if is_wide else "new"
            if level < (1 if slot.scope == "trunk" else 2):
                return "reuse"
            return "adapt" if _supports_low_rank(slot, _ADAPTER_RANK_DIVISOR) else "new"

        levels = (
            {slot: choose_for_slot(slot, level) for slot in teacher.by_slot} for level in range(3)
        )
        distinct = {tuple(level.values()): level for level in levels}
        return [level for level in distinct.values() if set(level.values()) != {"new"}]

    @torch.no_grad()
    def _initialize_student(self, choices: Mapping[Slot, LayerChoice]) -> Network:
        """Build a student, and fit it to the teacher in closed form where that is possible."""
        inputs = self._sample(self._row_count).inputs
        device = next(iter(inputs.values())).device
        layer_inputs, outputs = _trace_layer_inputs(self._teacher, inputs)

        def build_module(slot: Slot) -> nn.Module:
            choice, teacher = choices[slot], self._teacher.by_slot[slot]
            if choice == "reuse":
                return self._reusable[slot]
            if choice == "new":
                return copy.deepcopy(teacher)
            base = get_base_module(self._reusable[slot]) if choice == "adapt" else None
            rank_divisor = _NEW_RANK_DIVISOR if base is None else _ADAPTER_RANK_DIVISOR
            module = LowRankLinear(slot.layer, _compute_rank(slot, rank_divisor), base).to(device)
            _fit_low_rank(module, teacher, layer_inputs[teacher])
            return module

        student = Network(self._teacher.layout, build_module).eval()
        head = student.layout.body[-1]
        if isinstance(head.layer, Head):
            features = _trace_layer_inputs(student, inputs)[0][student.by_slot[head]]
            if features.dim() == 2:
                fitted = head.layer.build_from(*fit_ridge_regression(features, outputs, ridge=1e-5))
                student.by_slot[head].load_state_dict(fitted.state_dict())
        return student

    def _train_student(self, student: Network, distillation: DistillationLoss) -> None:
        optimizer, weights, update_index = (
            Adam(_LEARNING_RATE),
            get_trainable_parameters(student),
            0,
        )

        def run_update(
            inputs: dict[str, Tensor], teacher_outputs: Tensor, masks: Tensor | None
        ) -> None:
            optimizer.minimize_loss(
                distillation.compute_loss(student(inputs), teacher_outputs, masks), weights
            )

        captured_update = capture_function(run_update, student)
        while update_index < self._update_count:
            batch = self._sample(self._row_count)
            for inputs, masks in (
                (batch.inputs, batch.masks),
                (batch.next_inputs, batch.next_masks),
            ):
                with torch.no_grad():
                    teacher_outputs = self._teacher(inputs)
                starts = range(0, self._row_count - _BATCH_SIZE + 1, _BATCH_SIZE)
                for start in starts[: self._update_count - update_index]:
                    rows = slice(start, start + _BATCH_SIZE)
                    progress = update_index / self._update_count
                    optimizer.learning_rate = _LEARNING_RATE * (1 - progress)
                    captured_update(
                        {name: tensor[rows] for name, tensor in inputs.items()},
                        teacher_outputs[rows],
                        None if masks is None else masks[rows],
                    )
                    update_index += 1


def _count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _get_default_update_count(steps: int) -> int:
    """Return an update count proportional to `steps`, at half the rate in a long stage."""
    updates = steps // _STEPS_PER_UPDATE
    return min(updates, max(_SUFFICIENT_UPDATES, updates // 2), _MAX_UPDATES)


def _compute_rank(slot: Slot, rank_divisor: int) -> int:
    assert isinstance(slot.layer, Dense)
    return max(1, min(slot.layer.inputs, slot.layer.outputs) // rank_divisor)


def _supports_low_rank(slot: Slot, rank_divisor: int) -> bool:
    """Return whether the slot has a dense layer that is wide enough for `rank_divisor`."""
    layer = slot.layer
    if not isinstance(layer, Dense):
        return False
    is_wide = min(layer.inputs, layer.outputs) >= rank_divisor
    return is_wide and (slot.scope == "trunk" or layer.inputs >= layer.outputs)


def _trace_layer_inputs(
    network: Network, inputs: Mapping[str, Tensor]
) -> tuple[dict[nn.Module, Tensor], Tensor]:
    """Run `network`, and return each module's input and the network's outputs."""
    layer_inputs: dict[nn.Module, Tensor] = {}
    hooks = [
        module.register_forward_pre_hook(
            lambda module, arguments: layer_inputs.update({module: arguments[0]})
        )
        for module in network.layers
    ]
    try:
        return layer_inputs, network(inputs)
    finally:
        for hook in hooks:
            hook.remove()


def _fit_low_rank(module: LowRankLinear, teacher: nn.Module, x: Tensor) -> None:
    """Fit `module` to the principal components of the teacher's minus the base's outputs."""
    weight, bias = get_weight_and_bias(teacher)
    differences = teacher(x)
    if module.base is not None:
        base_weight, base_bias = get_weight_and_bias(module.base)
        weight, bias = weight - base_weight, bias - base_bias
        differences = differences - module.base(x)
    mean = differences.mean(0)
    directions = compute_principal_directions(differences, module.rank)
    set_weight_and_bias(module.down, directions.T @ weight, directions.T @ (bias - mean))
    set_weight_and_bias(module.up, directions, mean)
