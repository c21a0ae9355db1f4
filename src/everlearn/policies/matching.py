"""Matching the inputs and actions of two tasks by name."""

from collections.abc import Hashable
from functools import cached_property, lru_cache
from itertools import product
from typing import NamedTuple, final

import torch
from torch import Tensor

from everlearn.core.actions import HybridActions
from everlearn.core.env_step import Observations
from everlearn.core.formats import Input, TaskFormat
from everlearn.policies.preprocessor import Preprocessor

_MIN_OVERLAP = 0.5
_MAX_ACTION_MAP_SIZE = 2**22


class _InputEntry(NamedTuple):
    """One element of a vector input, or a whole image."""

    input: Input
    offset: int

    @property
    def bounds(self) -> tuple[float | None, float | None]:
        return self.input.low[self.offset], self.input.high[self.offset]


@final
class FormatMatch:
    """The inputs and actions that a new task shares with an old one.

    An entry is one element of a vector, or a whole image.

    Args:
        new: The format of the new task.
        old: The format of the old task.

    Attributes:
        positions: For each pair of a new and an old input, the indices of their shared entries.
    """

    def __init__(self, new: TaskFormat, old: TaskFormat) -> None:
        self._new, self._old = new, old
        self._entries, self._old_entries = _index_entries(new), _index_entries(old)
        self._shared_keys = [key for key in self._entries if key in self._old_entries]
        indices: dict[tuple[str, str], tuple[list[int], list[int]]] = {}
        for key in self._shared_keys:
            entry, old_entry = self._entries[key], self._old_entries[key]
            pair = indices.setdefault((entry.input.name, old_entry.input.name), ([], []))
            pair[0].append(entry.offset)
            pair[1].append(old_entry.offset)
        inputs, old_inputs = ({e.name: e for e in own.inputs} for own in (new, old))
        self.positions = [(inputs[n], old_inputs[o], *pair) for (n, o), pair in indices.items()]

    @property
    def covers_old_inputs(self) -> bool:
        """Whether the new task has every entry of the old one."""
        return len(self._shared_keys) == len(self._old_entries)

    @property
    def has_same_inputs(self) -> bool:
        """Whether both tasks have the same entries in the same order, whatever their bounds."""
        layouts = [
            [(entry.name, entry.kind, entry.network_shape, entry.dtype) for entry in own.inputs]
            for own in (self._new, self._old)
        ]
        categories = [
            [entry for entry in own.inputs if entry.kind == "categories"]
            for own in (self._new, self._old)
        ]
        has_same_keys = list(self._entries) == list(self._old_entries)
        return has_same_keys and layouts[0] == layouts[1] and categories[0] == categories[1]

    @property
    def has_same_actions(self) -> bool:
        """Whether both tasks have the same actions in the same order."""
        return _list_output_names(self._new) == _list_output_names(self._old)

    @property
    def has_comparable_actions(self) -> bool:
        """Whether the actions are of one type, and few enough for `action_map`."""
        new, old = self._new.actions, self._old.actions
        if isinstance(old, HybridActions) and not isinstance(new, HybridActions):
            return False  # Its continuous actions have no meaning without its choices.
        size = new.count * old.count
        return self._new.is_continuous == self._old.is_continuous and size <= _MAX_ACTION_MAP_SIZE

    @property
    def is_confirmed(self) -> bool:
        """Whether half of the smaller task's entries match by more than their position.

        That is by a name, a key or equal bounds. Otherwise any two vectors would match.
        """
        smaller_count = min(len(self._entries), len(self._old_entries))
        return self._confirmed_count >= _MIN_OVERLAP * smaller_count

    @cached_property
    def similarity(self) -> float:
        """The overlap of inputs and actions; zero if there is too little to transfer a policy."""
        has_same_keys = self._entries.keys() == self._old_entries.keys()
        if not (self.has_comparable_actions and (self.is_confirmed or has_same_keys)):
            return 0.0
        outputs, old_outputs = (set(_list_output_names(own)) for own in (self._new, self._old))
        entry_count = len(self._entries.keys() | self._old_entries.keys())
        input_overlap = (self._confirmed_count + len(self._shared_keys)) / entry_count
        return input_overlap + len(outputs & old_outputs) / len(outputs | old_outputs) / 4

    @cached_property
    def action_map(self) -> Tensor:
        """A matrix with shape (new outputs, old outputs), which is one where names are equal."""
        old_indices = {name: index for index, name in enumerate(_list_output_names(self._old))}
        matrix = torch.zeros(self._new.actions.count, self._old.actions.count)
        for row, name in enumerate(_list_output_names(self._new)):
            if name in old_indices:
                matrix[row, old_indices[name]] = 1
        return matrix

    def convert_observations(self, observations: Observations, old: Preprocessor) -> Observations:
        """Return raw observations in the old format.

        Args:
            observations: Raw observations of the new task, with a leading batch axis.
            old: The old task's preprocessor. It has default values for the missing entries.
        """
        if self.has_same_inputs:
            return {entry.name: observations[entry.name] for entry in self._old.inputs}
        row_count = len(next(iter(observations.values())))
        converted = {
            entry.name: old.get_default_value(entry)[None].repeat(row_count, axis=0)
            for entry in self._old.inputs
        }
        for entry, old_entry, indices, old_indices in self.positions:
            if entry.kind == "image":
                converted[old_entry.name][:] = observations[entry.name]
            else:
                converted[old_entry.name][:, old_indices] = observations[entry.name][:, indices]
        return converted

    @cached_property
    def _confirmed_count(self) -> int:
        return sum(
            _is_named(key, self._entries[key])
            or self._entries[key].bounds == self._old_entries[key].bounds
            for key in self._shared_keys
        )


@lru_cache(maxsize=4096)
def _index_entries(task_format: TaskFormat) -> dict[tuple[str, Hashable], _InputEntry]:
    """Return a task's entries, by a key that is equal for matching entries of other tasks."""
    user_names = iter(task_format.input_names)
    entries: dict[tuple[str, Hashable], _InputEntry] = {}
    for task_input in task_format.inputs:
        if task_input.kind == "image":
            entries[task_input.name, task_input.shape] = _InputEntry(task_input, 0)
            continue
        for position, name in enumerate(task_input.entry_names(task_input.shape[0])):
            entries[next(user_names, name), task_input.kind] = _InputEntry(task_input, position)
    return entries


def _list_output_names(task_format: TaskFormat) -> list[Hashable]:
    actions = task_format.actions
    if isinstance(actions, HybridActions):
        return actions.list_output_names(task_format.action_names)
    if hasattr(actions, "start"):
        return list(task_format.action_names or range(actions.start, actions.start + actions.count))
    if hasattr(actions, "low"):
        return list(
            product(("mean", "spread"), task_format.action_names or range(len(actions.low)))
        )
    options = [
        [(name, option) for option in range(size)]
        for name, size in zip(
            task_format.action_names or range(len(actions.sizes)), actions.sizes, strict=True
        )
    ]
    if len(actions.branches) > 1:
        return [option for choice in options for option in choice]
    # Omitting zeros keeps a combination's name when a task adds an unpressed button.
    return [frozenset(pair for pair in combination if pair[1]) for combination in product(*options)]


def _is_named(key: tuple[str, Hashable], entry: _InputEntry) -> bool:
    return bool(entry.input.path) or not key[0].startswith(entry.input.name)
