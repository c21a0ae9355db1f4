"""Progressive networks (Rusu et al. 2016), across input and output formats."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, final

import torch
from torch import Tensor, nn

from everlearn import Layer, Layout, Lesson, Method, Plan, Slot

_INITIAL_SCALE_RANGE = (0.01, 0.1)
_BOTTLENECK_WIDTH = 32

_Activations = Sequence[Tensor]
"""The input of each layer of a chain, and then the chain's output."""


@final
class LateralAdapter(nn.Module):
    """Equation 2's U relu(V a h), for the activations h of the earlier columns.

    a has a scalar for each column. V projects their units or channels to the size of one column's,
    which for images is a 1x1 convolution. U is a module of the layer.
    """

    def __init__(self, layer: Layer, input_shape: Sequence[int], column_count: int) -> None:
        super().__init__()
        self.scales = nn.Parameter(torch.empty(column_count, 1).uniform_(*_INITIAL_SCALE_RANGE))
        self.projection = nn.Linear(column_count * input_shape[0], input_shape[0], bias=False)
        self.output = layer.build()

    def forward(self, activations: Sequence[Tensor]) -> Tensor:
        scaled = torch.stack([x.movedim(1, -1) for x in activations], -2) * self.scales
        output: Tensor = self.output(self.projection(scaled.flatten(-2)).relu().movedim(-1, 1))
        return output


@final
class LateralBottleneck(nn.Sequential):
    """The lateral connection of columns that were saved up to version 0.3.1."""

    def __init__(self, input_size: int, output_shape: torch.Size) -> None:
        super().__init__(
            nn.Linear(input_size, _BOTTLENECK_WIDTH),
            nn.ReLU(),
            nn.Linear(_BOTTLENECK_WIDTH, output_shape.numel(), bias=False),
            nn.Unflatten(1, output_shape),
        )

    def forward(self, activations: Sequence[Tensor]) -> Tensor:
        x = torch.cat([activation.flatten(1) for activation in activations], 1)
        for module in self:
            x = module(x)
        return x


@final
class ColumnEncoders(nn.Module):
    """One task's encoders. Each layer but the first also reads earlier encoders of that input."""

    def __init__(self, layout: Layout, earlier_encoder_count: int) -> None:
        super().__init__()
        self._layout = layout
        self._slots_by_input = layout.encoders
        chains = self._slots_by_input.values()
        self.by_slot = {slot: slot.layer.build() for slots in chains for slot in slots}
        self.layers = nn.ModuleList(self.by_slot.values())
        inner_slots = [slot for slots in chains for slot in slots[1:]]
        self._laterals_by_slot = _build_laterals(layout, inner_slots, earlier_encoder_count, True)
        self.laterals = nn.ModuleList(self._laterals_by_slot.values())

    def forward(
        self, inputs: Mapping[str, Tensor], earlier_inputs: Sequence[Mapping[Slot, Tensor]]
    ) -> tuple[Tensor, dict[Slot, Tensor]]:
        """Return the encoding and each layer's input, given those of the earlier encoders."""
        layer_inputs, outputs = {}, []
        for name, slots in self._slots_by_input.items():
            x = inputs[name]
            for depth, slot in enumerate(slots):
                layer_inputs[slot] = slots[depth - 1].layer.activate(x) if depth else x
                x = self.by_slot[slot](layer_inputs[slot])
                if slot in self._laterals_by_slot:
                    x = x + self._laterals_by_slot[slot]([own[slot] for own in earlier_inputs])
            outputs.append(x)
        return self._layout.merge_encodings(outputs), layer_inputs


@final
class Column(nn.Module):
    """One task's trunk. Each layer also reads the preceding layer of all earlier columns."""

    def __init__(self, layout: Layout, earlier_column_count: int, has_adapters: bool) -> None:
        super().__init__()
        self.has_adapters = has_adapters
        self.layers = list(layout.blueprint.trunk)
        self.trunk = nn.ModuleList(layer.build() for layer in self.layers)
        laterals = _build_laterals(layout, layout.body[:-1], earlier_column_count, has_adapters)
        self.laterals = nn.ModuleList(laterals.values())

    def forward(
        self, encoding: Tensor, earlier_activations: Sequence[_Activations]
    ) -> _Activations:
        """Return `encoding` and each layer's activation, given those of the earlier columns."""
        activations = [encoding]
        for depth, (layer, module) in enumerate(zip(self.layers, self.trunk, strict=True)):
            x = module(activations[-1])
            if earlier_activations:
                x = x + self.laterals[depth]([own[depth] for own in earlier_activations])
            activations.append(layer.activate(x))
        return activations


@final
class ProgressiveNetwork(nn.Module):
    """A task's encoders, column and head, with the frozen columns of earlier tasks.

    An earlier column uses its own encoders if it had the same inputs, and otherwise reads this
    task's encoding.
    """

    def __init__(
        self,
        layout: Layout,
        columns: Sequence[nn.Module],
        encoders: Mapping[str, nn.Module],
        has_adapters: bool = True,
    ) -> None:
        """The keys of `encoders` are indices into `columns`, in ascending order."""
        super().__init__()
        self.layout = layout
        self.encoders = ColumnEncoders(layout, len(encoders) if has_adapters else 0)
        self.column = Column(layout, len(columns), has_adapters)
        head_slot = layout.body[-1]
        self.head = head_slot.layer.build()
        laterals = _build_laterals(layout, [head_slot], len(columns), has_adapters)
        self.lateral = laterals.get(head_slot)
        self.earlier_columns = nn.ModuleList(columns)
        self.earlier_encoders = nn.ModuleDict(encoders)
        self.by_slot = self.encoders.by_slot | dict(
            zip(layout.body, [*self.column.trunk, self.head], strict=True)
        )

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Return the outputs for a batch of preprocessed inputs."""
        encodings: dict[str, Tensor] = {}
        earlier_inputs: list[Mapping[Slot, Tensor]] = []
        with torch.no_grad():
            for key, encoders in self.earlier_encoders.items():
                encodings[key], layer_inputs = encoders(inputs, earlier_inputs)
                earlier_inputs.append(layer_inputs)
        encoding, _ = self.encoders(inputs, earlier_inputs)
        earlier_activations: list[_Activations] = []
        with torch.no_grad():
            for index, column in enumerate(self.earlier_columns):
                column_input = encodings.get(str(index), encoding).detach()
                earlier_activations.append(column(column_input, earlier_activations))
        outputs = self.head(self.column(encoding, earlier_activations)[-1])
        if self.lateral is not None:
            outputs = outputs + self.lateral([own[-1] for own in earlier_activations])
        return self.layout.blueprint.head.activate(outputs)


@final
class Progressive(Method):
    """A new column for every task, with lateral connections from all earlier ones.

    Earlier columns are frozen, so there is no forgetting.
    """

    name = "progressive"

    def build(self, layout: Layout, options: Any) -> nn.Module:
        compatible_networks = [
            network
            for network in self.networks.values()
            if isinstance(network, ProgressiveNetwork)
            and _is_column_compatible(network.layout, layout)
        ]
        # A column needs all of its predecessors, so the longest list is used in full.
        column_lists = (
            [*network.earlier_columns, network.column] for network in compatible_networks
        )
        columns = max(column_lists, key=len, default=[])
        # Likewise for encoders, so those of dropped or revisited tasks are included.
        encoders_by_column: dict[nn.Module, nn.Module] = {}
        for network in compatible_networks:
            if network.layout.encoders == layout.encoders:
                encoders_by_column[network.column] = network.encoders
                for key, module in network.earlier_encoders.items():
                    encoders_by_column[network.earlier_columns[int(key)]] = module
        encoders = {
            str(index): encoders_by_column[column]
            for index, column in enumerate(columns)
            if column in encoders_by_column
        }
        return ProgressiveNetwork(layout, columns, encoders)

    def begin(self, lesson: Lesson) -> Plan:
        if (network := self.networks.get(lesson.task)) is None:
            network = self.build(lesson.layout, lesson.options)
        assert isinstance(network, ProgressiveNetwork)
        frozen = [*network.earlier_columns, *network.earlier_encoders.values()]
        if lesson.task in self.networks:  # Later tasks may read its column, so train a copy.
            network = copy.deepcopy(network, {id(module): module for module in frozen})
        network.requires_grad_(True)
        nn.ModuleList(frozen).requires_grad_(False)
        return Plan(network)

    def begin_jointly(self, lessons: Sequence[Lesson]) -> list[Plan]:
        """Plan each task independently, because only finished columns are read."""
        return [self.begin(lesson) for lesson in lessons]

    def describe(self, task: str) -> Any:
        """Return the address of each earlier column and its encoders; None if it was dropped."""
        network, addresses = self.networks[task], self.addresses_before(task)
        assert isinstance(network, ProgressiveNetwork)
        encoders = network.earlier_encoders.items()
        return {
            "columns": [addresses.get(column) for column in network.earlier_columns],
            "encoders": {index: addresses.get(module) for index, module in encoders},
            "has_adapters": [c.has_adapters for c in (*network.earlier_columns, network.column)],
        }

    def rebuild(self, layout: Layout, options: Any, description: Any) -> nn.Module:
        addresses = description["columns"]
        has_adapters = description.get("has_adapters", [False] * (len(addresses) + 1))
        columns = [
            self.module_at(address) if address else Column(layout, index, has_adapters[index])
            for index, address in enumerate(addresses)
        ]
        encoders: dict[str, nn.Module] = {}
        for key in sorted(description["encoders"], key=int):
            address = description["encoders"][key]
            count = len(encoders) if has_adapters[int(key)] else 0
            encoders[key] = self.module_at(address) if address else ColumnEncoders(layout, count)
        return ProgressiveNetwork(layout, columns, encoders, has_adapters[-1])


def _is_column_compatible(first: Layout, second: Layout) -> bool:
    """Return whether two layouts have the same trunk and the same trunk input shape."""
    if first.body[:-1] != second.body[:-1]:
        return False
    return len({layout.infer_shapes()[layout.body[0]][0] for layout in (first, second)}) == 1


def _build_laterals(
    layout: Layout, slots: Sequence[Slot], column_count: int, has_adapters: bool
) -> dict[Slot, nn.Module]:
    """Return the connection from `column_count` earlier columns into each slot; none for zero."""
    if not (column_count and slots):
        return {}
    shapes = layout.infer_shapes()
    return {
        slot: LateralAdapter(slot.layer, shapes[slot][0], column_count)
        if has_adapters
        else LateralBottleneck(column_count * shapes[slot][0].numel(), shapes[slot][1])
        for slot in slots
    }
