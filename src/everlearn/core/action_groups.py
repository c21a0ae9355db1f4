"""The structure of a Dict or Tuple action space, whose actions are flattened for learning."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import msgspec
import numpy as np

from everlearn.core.errors import UsageError


class ActionPart(msgspec.Struct, frozen=True, tag="part"):
    """One array of a Dict or Tuple action.

    Attributes:
        name: The keys that lead to it, joined by slashes.
        shape: Its shape in the env's action.
        dtype: Its dtype in the env's action.
        is_int: Whether the env takes a Python int, as for a Discrete space.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    is_int: bool = False

    @property
    def size(self) -> int:
        """The number of entries."""
        return prod(self.shape)

    @property
    def is_continuous(self) -> bool:
        """Whether the entries are real numbers."""
        return self.dtype.startswith("float")


class LocatedPart(NamedTuple):
    """A part, and its columns among all continuous entries or among all discrete ones."""

    part: ActionPart
    columns: slice


class ActionGroup(msgspec.Struct, frozen=True, tag="group"):
    """A Dict or Tuple action space.

    Attributes:
        children: Its subspaces, in order.
        keys: The key of each child of a Dict; None for a Tuple.
    """

    children: "tuple[ActionGroup | ActionPart, ...]"
    keys: tuple[str | int, ...] | None = None

    @property
    def parts(self) -> list[ActionPart]:
        """The arrays of an action, depth first."""
        return [
            part
            for child in self.children
            for part in (child.parts if isinstance(child, ActionGroup) else [child])
        ]

    @property
    def has_keys(self) -> bool:
        """Whether it is or contains a Dict."""
        groups = (child for child in self.children if isinstance(child, ActionGroup))
        return self.keys is not None or any(group.has_keys for group in groups)

    def list_entry_names(self) -> list[str]:
        """Return a name for each entry of each part, such as "gear" and "arm/torque[1]"."""
        return [
            part.name if part.size == 1 else f"{part.name}[{index}]"
            for part in self.parts
            for index in range(part.size)
        ]

    def locate_parts(self) -> Iterator[LocatedPart]:
        """Yield each part with its columns."""
        offsets = {False: 0, True: 0}
        for part in self.parts:
            start = offsets[part.is_continuous]
            offsets[part.is_continuous] += part.size
            yield LocatedPart(part, slice(start, start + part.size))

    def nest_values(self, values: Iterator[Any]) -> Any:
        """Return nested dicts and tuples that hold the next of `values` for each part."""
        children = [
            child.nest_values(values) if isinstance(child, ActionGroup) else next(values)
            for child in self.children
        ]
        return tuple(children) if self.keys is None else dict(zip(self.keys, children, strict=True))

    def flatten_values(self, nested: Any) -> list[Any]:
        """Return the value of each part. It is the inverse of `nest_values`."""
        if self.keys is None:
            is_sequence = isinstance(nested, tuple | list) or getattr(nested, "ndim", 0) > 0
            if not is_sequence or len(nested) != len(self.children):
                raise UsageError(
                    f"must have a tuple of {len(self.children)} parts, not {nested!r:.200}."
                )
        elif isinstance(nested, Mapping) and set(nested) == set(self.keys):
            nested = [nested[key] for key in self.keys]
        else:
            raise UsageError(
                f"must have a dict with the keys {list(self.keys)}, not {nested!r:.200}."
            )
        return [
            leaf
            for child, value in zip(self.children, nested, strict=True)
            for leaf in (child.flatten_values(value) if isinstance(child, ActionGroup) else [value])
        ]

    def create_actions(self, integers: np.ndarray, reals: np.ndarray) -> list[Any]:
        """Return an env action for each row of the discrete and the continuous entries."""
        values_by_part: list[Sequence[Any]] = []
        for part, columns in self.locate_parts():
            array = (reals if part.is_continuous else integers)[:, columns].astype(part.dtype)
            array = array.reshape(len(array), *part.shape)
            values_by_part.append(
                array.tolist() if part.is_int else [array[row, ...] for row in range(len(array))]
            )
        return [self.nest_values(iter(row)) for row in zip(*values_by_part, strict=True)]
