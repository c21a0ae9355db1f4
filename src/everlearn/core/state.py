"""The protocol through which components save and restore their training state."""

from typing import Any, Protocol, runtime_checkable

StateDict = dict[str, Any]
"""Numbers, text, arrays, tensors, modules, NumPy generators, components, and containers of them."""


@runtime_checkable
class Stateful(Protocol):
    """A component that changes during training. To resume, it is first constructed as before."""

    def get_state(self) -> StateDict:
        """Return the current values, uncopied, under keys independent of attribute names."""

    def load_state(self, state: StateDict) -> None:
        """Assign the saved values.

        The keys have been validated against `get_state`. Tensors, modules, generators and nested
        components have already been restored in place, so they need no assignment.
        """


class UserAttributes(dict[str, Any]):
    """The attributes of a user's object. Values that cannot be saved are skipped, not refused."""
