"""Training from scratch: the baseline in which tasks share nothing."""

from typing import Any, final

from torch import nn

from everlearn import Layout, Method, Network


@final
class Scratch(Method):
    """A separate network for every task."""

    name = "scratch"

    def build(self, layout: Layout, options: Any) -> nn.Module:
        return Network(layout, lambda slot: slot.layer.build())
