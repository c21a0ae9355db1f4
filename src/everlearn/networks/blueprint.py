"""The base model of one task: an encoder per input, the shared trunk, and a head."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from everlearn.core.actions import HybridActions, MultiActions
from everlearn.core.formats import TaskFormat
from everlearn.networks.layers import Layer


@dataclass(frozen=True)
class Blueprint:
    """A task's network architecture.

    Attributes:
        encoders: The layers for each input, by the input's name. Their outputs are summed.
        trunk: The layers that tasks of all formats have in common.
        head: The output layer, with `actions.count` outputs for the task's format.
    """

    encoders: Mapping[str, Sequence[Layer]]
    trunk: Sequence[Layer]
    head: Layer


BaseModel = Callable[[TaskFormat], Blueprint]
"""What `Agent(network=)` takes: a function from a task's format to its blueprint."""


@dataclass(frozen=True)
class Slot:
    """A layer at a position in a network. Tasks can share a module if their slots are equal.

    Attributes:
        scope: The input's name and shape for an encoder layer, "trunk" for a trunk layer, or the
            action space for a head.
        layer: The layer at this position.
    """

    scope: str
    layer: Layer


@dataclass(frozen=True)
class Layout:
    """A blueprint for one task format, with a slot for every layer.

    Attributes:
        format: The format of the network's inputs and of the task's actions.
        blueprint: The architecture.
    """

    format: TaskFormat
    blueprint: Blueprint

    @property
    def encoders(self) -> dict[str, list[Slot]]:
        """The slots of each input's encoder."""
        return {
            entry.name: [
                Slot(f"{entry.name} {entry.network_shape}", layer)
                for layer in self.blueprint.encoders[entry.name]
            ]
            for entry in self.format.inputs
        }

    @property
    def body(self) -> list[Slot]:
        """The slots after the encoders: the trunk's, then the head's."""
        actions = self.format.actions
        action_sizes = actions.sizes if isinstance(actions, MultiActions) else actions.count
        scope = f"{action_sizes} {'continuous outputs' if self.format.is_continuous else 'actions'}"
        if isinstance(actions, HybridActions):
            scope = f"{actions.sizes} actions and {len(actions.low)} continuous entries"
        head = Slot(scope, self.blueprint.head)
        return [*(Slot("trunk", layer) for layer in self.blueprint.trunk), head]

    def blank_inputs(self) -> dict[str, Tensor]:
        """Return zeros with shape (1, *input_shape) by input name, for shape inference."""
        return {entry.name: torch.zeros(1, *entry.network_shape) for entry in self.format.inputs}

    def merge_encodings(self, outputs: Sequence[Tensor]) -> Tensor:
        """Return the trunk's input: the activation of the sum of the encoders' outputs.

        Args:
            outputs: Each encoder's output before its last activation, in the order of `encoders`.
        """
        # Summing before the activation lets the inputs interact from the first layer on.
        total = sum(outputs[1:], outputs[0])
        for entry in self.format.inputs:
            if layers := self.blueprint.encoders[entry.name]:
                return layers[-1].activate(total)
        return total

    def infer_shapes(self) -> dict[Slot, tuple[torch.Size, torch.Size]]:
        """Return the input and output shape of each slot's module, without the batch axis."""
        return dict(self._shapes)

    @cached_property
    def _shapes(self) -> dict[Slot, tuple[torch.Size, torch.Size]]:
        shapes = {}

        def run_slots(slots: Sequence[Slot], x: Tensor) -> Tensor:
            for slot in slots:
                output = slot.layer.build().eval()(x)
                shapes[slot] = x.shape[1:], output.shape[1:]
                x = slot.layer.activate(output)
            return x

        inputs = self.blank_inputs()
        # Building draws random weights, and results must not depend on whether this is cached.
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            first, *others = (run_slots(s, inputs[name]) for name, s in self.encoders.items())
            run_slots(self.body, sum(others, first))
        return shapes

    @property
    def slots(self) -> dict[str, Slot]:
        """Every slot by label: the layer's name, or "input/layer" if there are several encoders."""
        has_multiple_inputs = len(self.format.inputs) > 1
        return {
            f"{name}/{slot.layer.name}" if has_multiple_inputs else slot.layer.name: slot
            for name, slots in self.encoders.items()
            for slot in slots
        } | {slot.layer.name: slot for slot in self.body}
