"""Copying a stored policy to a new task, whose inputs and actions may differ."""

import copy
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from everlearn import (
    Dense,
    FormatMatch,
    Head,
    Input,
    Layer,
    Layout,
    Network,
    Path,
    Preprocessor,
    Slot,
)
from everlearn.methods.grow.low_rank import (
    create_trainable_copy,
    get_weight_and_bias,
    set_weight_and_bias,
)


class TransferredPolicy(NamedTuple):
    """A policy for the new task that reproduces a stored one.

    Attributes:
        copied_layers: The stored network's layer name for each layer that is an exact copy.
    """

    path: Path
    copied_layers: dict[str, str]


def can_copy_weights(new: Preprocessor, layout: Layout, old: Path) -> bool:
    """Return whether the weights of the policy `old` have a meaning for a new task."""
    assert isinstance(old.network, Network)
    match = FormatMatch(new.format, old.senses.format)
    if not (match.positions and match.has_comparable_actions and new.fitted == old.senses.fitted):
        return False
    if list(old.network.layout.blueprint.trunk) != list(layout.blueprint.trunk):
        return False
    memory, old_memory = new.memory, old.senses.memory
    if memory is None or old_memory is None:
        return memory is old_memory
    has_same_actions = match.has_same_actions or not memory.settings.sees_action
    return match.has_same_inputs and has_same_actions and memory.settings == old_memory.settings


@torch.no_grad()
def transfer_policy(
    preprocessor: Preprocessor,
    layout: Layout,
    old: Path,
    action_map: Tensor,
    observations: Mapping[str, np.ndarray] | None = None,
) -> TransferredPolicy | None:
    """Copy a policy that passes `can_copy_weights`, or return None if no encoder can be copied.

    A first layer whose inputs changed gets the stored weights for shared entries, and zeros for new
    ones, whose statistics are fitted to `observations`, or else follow from their bounds.
    `preprocessor` is not modified.
    """
    stored, match = old.network, FormatMatch(preprocessor.format, old.senses.format)
    assert isinstance(stored, Network)
    head = _transfer_head(layout.body[-1], stored, action_map)
    reads_actions = preprocessor.memory is not None and preprocessor.memory.settings.sees_action
    if head is None or (reads_actions and not _is_identity(action_map)):
        return None
    preprocessor = copy.deepcopy(preprocessor)
    has_same_inputs = match.has_same_inputs and _get_sizes(layout) == _get_sizes(stored.layout)
    if has_same_inputs:
        preprocessor.load_state_dict(old.senses.state_dict())
    else:
        _fit_preprocessor(preprocessor, old.senses, match, observations)

    source_slots = {slot: slot for slot in layout.body[:-1]}
    encoders, old_encoders = dict(layout.encoders), dict(stored.layout.encoders)
    for name in list(encoders) if has_same_inputs else _list_unchanged_inputs(match):
        if _get_layers(encoders[name]) == _get_layers(old_encoders[name]):
            source_slots |= dict(zip(encoders.pop(name), old_encoders.pop(name), strict=True))

    modules = {layout.body[-1]: head}
    vectors = _get_vector_encoders(encoders, layout)
    old_vectors = _get_vector_encoders(old_encoders, stored.layout)
    if not has_same_inputs and _can_merge_first_layers(vectors, old_vectors):
        old_layers = {name: stored.by_slot[slots[0]] for name, slots in old_vectors.items()}
        modules |= _copy_first_layers(match, vectors, old_layers)
        old_chain = next(iter(old_vectors.values()))
        for name in vectors:
            source_slots |= dict(zip(encoders.pop(name)[1:], old_chain[1:], strict=True))
    if len(encoders) == len(layout.encoders):
        return None

    for slot, source in source_slots.items():
        modules[slot] = create_trainable_copy(slot.layer, stored.by_slot[source])
    network = Network(layout, lambda slot: modules[slot] if slot in modules else slot.layer.build())
    for slots in encoders.values():
        for weight in network.by_slot[slots[-1]].parameters():
            weight.zero_()
    old_labels = {slot: label for label, slot in stored.layout.slots.items()}
    labels = {
        name: old_labels[source_slots[s]] for name, s in layout.slots.items() if s in source_slots
    }
    return TransferredPolicy(Path(preprocessor, network.to(preprocessor.device).eval()), labels)


def _transfer_head(slot: Slot, stored: Network, action_map: Tensor) -> nn.Module | None:
    old_slot = stored.layout.body[-1]
    old, layer, old_layer = stored.by_slot[old_slot], slot.layer, old_slot.layer
    if layer == old_layer and _is_identity(action_map):
        return create_trainable_copy(layer, old)
    if not (isinstance(layer, Head) and isinstance(old_layer, Head) and action_map.any()):
        return None
    if layer.inputs != old_layer.inputs:
        return None
    if not stored.layout.format.is_continuous:  # An unmatched action gets the mean Q-value.
        action_map = action_map + (1 - action_map.sum(1, keepdim=True)) / action_map.shape[1]
    weight, bias = (action_map @ part.cpu() for part in old_layer.affine_map(old))
    return layer.build_from(weight, bias)


def _list_unchanged_inputs(match: FormatMatch) -> list[str]:
    return [
        entry.name
        for entry, old_entry, indices, old_indices in match.positions
        if entry.name == old_entry.name
        and (entry.kind != "categories" or entry == old_entry)
        and (entry.kind == "image" or indices == old_indices == list(range(entry.shape[0])))
    ]


def _copy_first_layers(
    match: FormatMatch, encoders: Mapping[str, list[Slot]], old_layers: Mapping[str, nn.Module]
) -> dict[Slot, nn.Module]:
    """Return first layers whose summed output is that of `old_layers` on the shared entries."""
    old_maps = {name: get_weight_and_bias(layer) for name, layer in old_layers.items()}
    bias = torch.stack([bias for _, bias in old_maps.values()]).sum(0).cpu() / len(encoders)
    layers = {name: slots[0].layer.build() for name, slots in encoders.items()}
    weights = {name: torch.zeros_like(get_weight_and_bias(m)[0]) for name, m in layers.items()}
    for entry, old_entry, indices, old_indices in match.positions:
        if entry.name in weights and old_entry.name in old_maps:
            weight, old_weight = weights[entry.name], old_maps[old_entry.name][0].cpu()
            columns = _index_columns(entry, weight.shape[1], indices)
            old_columns = _index_columns(old_entry, old_weight.shape[1], old_indices)
            shared = [key for key in columns if key in old_columns]
            weight[:, [columns[k] for k in shared]] = old_weight[
                :, [old_columns[k] for k in shared]
            ]
    return {
        slots[0]: set_weight_and_bias(layers[name], weights[name], bias)
        for name, slots in encoders.items()
    }


def _index_columns(entry: Input, width: int, indices: list[int]) -> dict[tuple[int, ...], int]:
    """Return the weight columns of the entries at `indices`, by a key that two tasks share."""
    if entry.kind == "categories":
        counts = entry.category_counts
        starts = np.cumsum([0, *counts]).tolist()
        return {
            (rank, int(entry.low[index] or 0) + offset): starts[index] + offset
            for rank, index in enumerate(indices)
            for offset in range(counts[index])
        }
    count = width // entry.shape[0]  # Bytes are expanded to several features each.
    return {
        (rank, count, offset): index * count + offset
        for rank, index in enumerate(indices)
        for offset in range(count)
    }


def _fit_preprocessor(
    preprocessor: Preprocessor,
    old: Preprocessor,
    match: FormatMatch,
    observations: Mapping[str, np.ndarray] | None,
) -> None:
    """Fit `preprocessor`, keeping the `old` statistics of shared entries for their weights."""
    if preprocessor.fitted and observations:
        preprocessor.fit_statistics(observations)
    for entry, old_entry, indices, old_indices in match.positions:
        normalizer, source = preprocessor.get_normalizer(entry), old.get_normalizer(old_entry)
        for index, old_index in zip(indices, old_indices, strict=True):
            normalizer.copy_statistics(index, source, old_index)
    preprocessor.awaiting_data.fill_(False)
    preprocessor.reward_unit.copy_(old.reward_unit)
    preprocessor.value_compression.copy_(old.value_compression)


def _get_vector_encoders(
    encoders: Mapping[str, list[Slot]], layout: Layout
) -> dict[str, list[Slot]]:
    inputs = layout.format.inputs
    return {e.name: encoders[e.name] for e in inputs if e.name in encoders and e.kind != "image"}


def _can_merge_first_layers(
    encoders: Mapping[str, list[Slot]], old_encoders: Mapping[str, list[Slot]]
) -> bool:
    """Return whether the summed first layers of `encoders` can replace those of `old_encoders`."""
    chains = list(map(_get_layers, [*encoders.values(), *old_encoders.values()]))
    if not (encoders and old_encoders and all(c and isinstance(c[0], Dense) for c in chains)):
        return False
    shapes = {(getattr(chain[0], "outputs", None), *chain[1:]) for chain in chains}
    return len(shapes) == 1 and (len(chains) == 2 or len(chains[0]) == 1)


def _get_sizes(layout: Layout) -> list[int]:
    return [entry.size for entry in layout.format.inputs]


def _get_layers(slots: list[Slot]) -> list[Layer]:
    return [slot.layer for slot in slots]


def _is_identity(action_map: Tensor) -> bool:
    row_count, column_count = action_map.shape
    return row_count == column_count and torch.equal(action_map, torch.eye(row_count))
