"""Networks that run one module in each slot."""

from collections.abc import Callable, Mapping, Sequence
from typing import final

from torch import Tensor, nn

from everlearn.networks.blueprint import Layout, Slot
from everlearn.networks.layers import Dense, FlatLinear, Head, Layer


@final
class Network(nn.Module):
    """A task's policy network, with one module per slot. Networks may share modules.

    Args:
        layout: The slots to fill.
        module_for: Returns the module for a slot. It is called once per slot.

    Attributes:
        layout: The `layout` argument.
        by_slot: The module in each slot.
        layers: The same modules, in the order of `layout.slots`.
    """

    def __init__(self, layout: Layout, module_for: Callable[[Slot], nn.Module]) -> None:
        super().__init__()
        self.layout = layout
        self.by_slot = {slot: module_for(slot) for slot in layout.slots.values()}
        self.layers = nn.ModuleList(self.by_slot.values())
        self._encoders = {
            name: [(self.by_slot[slot], slot.layer) for slot in slots]
            for name, slots in layout.encoders.items()
        }
        self._body = [(self.by_slot[slot], slot.layer) for slot in layout.body]
        self._head = layout.blueprint.head

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Return Q-values or Gaussian parameters, with shape (batch, actions.count).

        Args:
            inputs: Preprocessed inputs by name, each with shape (batch, *input_shape).
        """
        outputs = [run_layers(chain, inputs[name]) for name, chain in self._encoders.items()]
        return self._head.activate(run_layers(self._body, self.layout.merge_encodings(outputs)))


@final
class AdaptedModule(nn.Module):
    """A module with a new adapter, whose output is added to the module's.

    Args:
        layer: The layer that builds the adapter.
        base: A module of that layer. The caller decides whether it is frozen.

    Attributes:
        layer: The `layer` argument.
        base: The `base` argument.
        adapter: The adapter, whose output is initially zero.
    """

    def __init__(self, layer: Layer, base: nn.Module) -> None:
        super().__init__()
        self.layer = layer
        self.base = base
        self.adapter = layer.build_adapter()

    def forward(self, x: Tensor) -> Tensor:
        """Return the sum of the base module's and the adapter's outputs.

        Args:
            x: The layer's input, with a leading batch axis.
        """
        return self.add_adapter_output(x, self.base(x))

    def add_adapter_output(self, x: Tensor, base_output: Tensor) -> Tensor:
        """Return the result of `forward`, given the base module's output.

        Args:
            x: The layer's input, with a leading batch axis.
            base_output: `base(x)`.
        """
        correction: Tensor = self.adapter(self.layer.adapter_input(x, base_output))
        return base_output + correction


def run_layers(chain: Sequence[tuple[nn.Module, Layer]], x: Tensor) -> Tensor:
    """Return the output of a chain of layers, before the last layer's activation."""
    for module, layer in chain[:-1]:
        x = layer.activate(module(x))
    return chain[-1][0](x) if chain else x


def count_parameters(*modules: nn.Module) -> int:
    """Return the number of weights in `modules`, counting shared ones once."""
    return sum(parameter.numel() for parameter in nn.ModuleList(modules).parameters())


_STACKABLE_TYPES = (Network, AdaptedModule, FlatLinear, nn.ModuleList, nn.Sequential, nn.ReLU)


def is_stackable(network: nn.Module) -> bool:
    """Return whether all of a network's modules support a leading seed axis."""
    if not all(isinstance(module, _STACKABLE_TYPES) for module in network.modules()):
        return False
    slots = network.by_slot if isinstance(network, Network) else ()
    return bool(slots) and all(isinstance(slot.layer, Dense | Head) for slot in slots)
