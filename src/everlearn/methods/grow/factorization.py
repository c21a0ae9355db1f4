"""Low-rank factorisation of a network's widest encoder layer, with no env step and no training."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, final

import torch
from torch import Tensor, nn

from everlearn import Batch, Dense, DistillationLoss, Lesson, Network, Slot, create_decoder
from everlearn.methods.grow.low_rank import (
    LowRankLinear,
    fit_ridge_regression,
    flatten_features,
    get_weight_and_bias,
    set_weight_and_bias,
)

# A smaller layer takes under half a megabyte, which is not worth any error.
_MIN_WEIGHT_COUNT = 2**17
_MAX_SIZE_FRACTION = 0.6
_RANK_STEP = 8
_ROW_COUNT, _ROWS_PER_SAMPLE = 4_096, 256
# Keeps the directions that the action preferences are insensitive to, but the values are not.
_DAMPING = 0.02
# Each further candidate keeps this fraction of the previous one's input features.
_SELECTION_RATIO = 2 / 3
_RELATIVE_RIDGE = 1e-3
# Where states recur this often, one changed action can trap the policy in a cycle. Or replay is so
# small that the validation sample repeats the training sample.
_MIN_RECURRING_FRACTION = 0.3

MIN_STEPS_AFTER_COPY = _ROW_COUNT
"""The env steps from which replay represents a policy that was trained before the stage."""


class _Encodings(NamedTuple):
    """For sampled states: the wide layer's output, the other encoders' sum, and action masks.

    `features` are that layer's inputs, or None if they are too many to regress on the sample.
    """

    wide: Tensor
    others: Tensor
    masks: Tensor | None
    features: Tensor | None

    @property
    def has_recurring_states(self) -> bool:
        """Whether more than `_MIN_RECURRING_FRACTION` of the rows repeat an earlier one."""
        return len(torch.unique(self.wide, dim=0)) < (1 - _MIN_RECURRING_FRACTION) * _ROW_COUNT


class _Projection(NamedTuple):
    """An affine map from the features at `indices` (None for all) to the principal components."""

    indices: Tensor | None
    weight: Tensor
    bias: Tensor
    validation_components: Tensor


@final
class _Body(nn.Module):
    """What a network computes from its summed encodings."""

    def __init__(self, network: Network, encoder_slot: Slot) -> None:
        super().__init__()
        self._activate = encoder_slot.layer.activate
        self._chain = [(network.by_slot[slot], slot.layer) for slot in network.layout.body]

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        x = self._activate(inputs["wide"] + inputs["others"])
        for module, layer in self._chain:
            x = layer.activate(module(x))
        return x


@final
class _ErrorBound:
    """Tests an approximation of the wide layer's output against the network's own outputs."""

    def __init__(self, network: Network, body: _Body, data: _Encodings, max_error: float) -> None:
        task_format, outputs = network.layout.format, body(data._asdict())
        self._body, self._data, self._max_error = body, data, max_error
        self._distillation = DistillationLoss(task_format.actions, outputs, data.masks)
        self._select_actions = create_decoder(task_format.actions).select_greedy_actions
        self._required_actions = None
        if data.has_recurring_states and not task_format.is_continuous:
            self._required_actions = self._select_actions(outputs, data.masks)

    def compute_accepted_error(self, wide: Tensor) -> float | None:
        """Return the distillation error with this output of the layer, or None if it fails."""
        inputs = {"wide": wide, "others": self._data.others}
        if self._required_actions is not None:
            actions = self._select_actions(self._body(inputs), self._data.masks)
            if not torch.equal(actions, self._required_actions):
                return None
        error = self._distillation.compute_distillation_error(self._body, inputs)
        return error if error <= self._max_error else None


@torch.no_grad()
def factorize_wide_layer(
    network: Network, sample: Callable[[int], Batch], lesson: Lesson
) -> tuple[Network, dict[str, Any]]:
    """Return the smallest factorisation whose distillation error is at most half `tolerance`.

    It returns `network` itself, and no notes, if none is within `_MAX_SIZE_FRACTION` of the layer.
    """
    last_slots = [slots[-1] for slots in network.layout.encoders.values() if slots]
    slot = max(last_slots, key=_count_dense_weights, default=None)
    if slot is None or _count_dense_weights(slot) < _MIN_WEIGHT_COUNT:
        return network, {}
    body = _Body(network, slot)
    training, validation = (_sample_encodings(network, slot, sample) for _ in range(2))
    mean, (encoder, decoder) = training.wide.mean(0), _compute_bases(body, training)
    # No episode verifies this estimate of the loss.
    error_bound = _ErrorBound(network, body, validation, lesson.options.tolerance / 2)
    weight, bias = get_weight_and_bias(network.by_slot[slot])
    components = (validation.wide - mean) @ encoder
    full = _Projection(None, encoder.T @ weight, encoder.T @ (bias - mean), components)
    max_size, best = int(_MAX_SIZE_FRACTION * weight.numel()), None
    for projection in _generate_projections(full, training, validation):
        size_per_rank = projection.weight.shape[1] + len(weight)
        for rank in range(_RANK_STEP, max_size // size_per_rank + 1, _RANK_STEP):
            wide = projection.validation_components[:, :rank] @ decoder[:rank] + mean
            if (error := error_bound.compute_accepted_error(wide)) is not None:
                max_size, best = rank * size_per_rank - 1, (projection, rank, error)
                break
        else:
            if projection is not full:  # Fewer features would only add error.
                break
    if best is None:
        return network, {}
    (indices, down_weight, down_bias, _), rank, error = best
    selected_count = 0 if indices is None else len(indices)
    module = LowRankLinear(slot.layer, rank, None, selected_count).to(mean.device)
    module.input_indices = indices
    set_weight_and_bias(module.down, down_weight[:rank], down_bias[:rank])
    set_weight_and_bias(module.up, decoder[:rank].T, mean)
    result = Network(network.layout, (network.by_slot | {slot: module}).__getitem__)
    return result, {"kept": "fold", "rank": rank, "infidelity": error}


def _generate_projections(
    full: _Projection, training: _Encodings, validation: _Encodings
) -> Iterator[_Projection]:
    """Yield `full`, then projections of fewer features, ranked by variance times squared weight.

    The omitted features' contribution is regressed on the others, which recovers constant and
    redundant ones, such as most of Atari's RAM.
    """
    yield full
    features, validation_features = training.features, validation.features
    if features is None or validation_features is None or training.has_recurring_states:
        return
    variances = features.var(0)
    ranked_indices = (variances * full.weight.square().sum(0)).argsort(descending=True, stable=True)
    components, selected_count = features @ full.weight.T + full.bias, len(ranked_indices)
    ridge = _RELATIVE_RIDGE * variances.mean().item()
    while (selected_count := int(selected_count * _SELECTION_RATIO)) >= _RANK_STEP:
        indices = ranked_indices[:selected_count].sort().values
        selected, weight = features[:, indices], full.weight[:, indices]
        correction, bias = fit_ridge_regression(selected, components - selected @ weight.T, ridge)
        weight = weight + correction
        yield _Projection(indices, weight, bias, validation_features[:, indices] @ weight.T + bias)


def _get_shape(slot: Slot) -> tuple[int, int]:
    return (slot.layer.inputs, slot.layer.outputs) if isinstance(slot.layer, Dense) else (0, 0)


def _count_dense_weights(slot: Slot) -> int:
    input_count, output_count = _get_shape(slot)
    return input_count * output_count


def _sample_encodings(
    network: Network, wide_slot: Slot, sample: Callable[[int], Batch]
) -> _Encodings:
    """Sample in parts, because a float32 image is far larger than its encoding."""
    wide, others, masks, features = [], [], [], []
    for _ in range(_ROW_COUNT // _ROWS_PER_SAMPLE):
        batch, encodings = sample(_ROWS_PER_SAMPLE), {}
        for name, slots in network.layout.encoders.items():
            x = batch.inputs[name]
            for slot in slots[:-1]:
                x = slot.layer.activate(network.by_slot[slot](x))
            if wide_slot in slots and _get_shape(wide_slot)[0] <= _ROW_COUNT:
                features.append(flatten_features(x))
            encodings[slots[-1] if slots else name] = network.by_slot[slots[-1]](x) if slots else x
        wide.append(encodings.pop(wide_slot))
        others.append(sum(encodings.values(), torch.zeros_like(wide[-1])))
        masks += [] if batch.masks is None else [batch.masks]
    optional_fields = (torch.cat(parts) if parts else None for parts in (masks, features))
    return _Encodings(torch.cat(wide), torch.cat(others), *optional_fields)


@torch.enable_grad()
def _compute_bases(body: _Body, encodings: _Encodings) -> tuple[Tensor, Tensor]:
    """Return a projection and its inverse, with the most important component first.

    They are the principal components under the metric of the outputs' sensitivity, which have half
    the error of the plain ones.
    """
    wide = encodings.wide.clone().requires_grad_()
    outputs = body({"wide": wide, "others": encodings.others})
    preferences = outputs - outputs.mean(1, keepdim=True)
    # Drawn on the CPU, whose generator the stage has seeded.
    directions = torch.randn(outputs.shape).to(outputs.device)
    (gradients,) = torch.autograd.grad((preferences * directions).sum(), wide)
    eigenvalues, eigenvectors = torch.linalg.eigh(gradients.double().T @ gradients.double())
    scales = (eigenvalues / (eigenvalues.mean() + 1e-300) + _DAMPING).sqrt()
    scaled = encodings.wide.double() @ (eigenvectors * scales)
    components = torch.linalg.eigh(scaled.T.cov()).eigenvectors.flip(1)
    encoder, decoder = (
        (eigenvectors * scales) @ components,
        components.T @ (eigenvectors / scales).T,
    )
    return encoder.float(), decoder.float()
