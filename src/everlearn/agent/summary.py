"""A summary of how tasks share parameters, layer by layer."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple, final

from torch import Tensor

from everlearn.methods.base import Method
from everlearn.networks.blueprint import Layout

_NON_LAYER_LABEL = "between layers"
"""The label of weights that belong to no layer, such as a router or lateral connections."""


class LayerUse(NamedTuple):
    """The origin of one layer of a task.

    Attributes:
        choice: "reuse", "adapt" or "new", or "shared" if the method does not choose.
        source: The earliest other task that uses its parameters.
        added: The number of its parameters that no earlier task uses.
    """

    choice: str
    source: str | None
    added: int

    def __str__(self) -> str:
        source = "" if self.source is None else f" from {self.source!r}"
        return self.choice + source + f" (+{self.added:,})" * bool(self.added)


@final
class Summary(dict[str, dict[str, LayerUse]]):
    """Each task's layers, by name. It prints as a list.

    Attributes:
        critic_parameters: The size of each task's stored critics, which acting does not use.
    """

    critic_parameters: Mapping[str, int] = MappingProxyType({})

    def __repr__(self) -> str:
        lines = []
        for task, layers in self.items():
            lines += [repr(task), *(f"  {label}: {use}" for label, use in layers.items())]
            if count := self.critic_parameters.get(task):
                lines.append(f"  critics: {count:,}, only for further training")
        return "\n".join(lines)


def summarize_layers(method: Method, layouts: Mapping[str, Layout]) -> Summary:
    """Describe the layers of every task in `layouts`."""
    owners = _find_parameter_owners(method)
    return Summary(
        {task: _describe_layers(method, task, layouts[task], owners) for task in layouts}
    )


def get_layer_sources(method: Method, task: str, layout: Layout) -> dict[str, str]:
    """Return the source task of each layer that uses another task's parameters."""
    uses = _describe_layers(method, task, layout, _find_parameter_owners(method))
    return {label: use.source for label, use in uses.items() if use.source is not None}


def _find_parameter_owners(method: Method) -> dict[Tensor, str]:
    networks = reversed(method.networks.items())
    return {weight: task for task, network in networks for weight in network.parameters()}


def _describe_layers(
    method: Method, task: str, layout: Layout, owners: Mapping[Tensor, str]
) -> dict[str, LayerUse]:
    network, choices = method.networks[task], method.path(task) or {}
    by_slot = getattr(network, "by_slot", {})
    layers = {
        label: list(by_slot[slot].parameters())
        for label, slot in layout.slots.items()
        if slot in by_slot
    }
    layer_weights = {weight for weights in layers.values() for weight in weights}
    if other_weights := [weight for weight in network.parameters() if weight not in layer_weights]:
        layers[_NON_LAYER_LABEL] = other_weights
    uses = {}
    for label, weights in layers.items():
        source = next((owners[weight] for weight in weights if owners[weight] != task), None)
        added = sum(weight.numel() for weight in weights if owners[weight] == task)
        uses[label] = LayerUse(
            choices.get(label, "new" if source is None else "shared"), source, added
        )
    return uses
