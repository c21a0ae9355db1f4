"""The mutable values that all of a task's envs in one process share with the user's program.

Examples are a counter in a closure, a log in `kwargs`, and a class attribute that a callback sets.
A worker process has only a copy of them, which is equivalent for as long as nothing changes them.
"""

import os
import zlib
from argparse import Namespace
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, final

import cloudpickle  # type: ignore[import-untyped]
import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from everlearn.envs.identity.bytecode import Reference, find_accesses
from everlearn.envs.identity.code_digest import import_user_module, load_entry_point
from everlearn.envs.identity.introspection import (
    MISSING,
    compute_checksum,
    find_variables,
    get_attributes,
    get_variable,
    is_user_code,
)
from everlearn.envs.registry import is_builtin

_SCALAR_TYPES = {bool, int, float, complex, str, bytes, type(None)}
_MAX_DEPTH = 16
_BYTES_PER_ITEM = 256
# Comparing this many items takes about 0.2 ms. Values that exceed it are compared less often.
_ITEMS_PER_STEP = 2_000
_MAX_COPIED_ARRAY_BYTES = 1 << 20


class _Cell:
    """Some mutable items of `target`, and their initial values."""

    def __init__(self, target: Any, names: list[str] | None = None) -> None:
        self.target, self._names = target, names or []
        self.items = self.read_items()
        self.size = len(self.items) + 10

    def read_items(self) -> list[Any]:
        raise NotImplementedError

    def write_items(self, items: list[Any]) -> None:
        """Assign `items`, if that is possible."""

    def has_changed(self) -> bool:
        items = self.read_items()
        return len(items) != len(self.items) or not all(
            new is old or (type(new) is type(old) and type(new) in _SCALAR_TYPES and new == old)
            for new, old in zip(items, self.items, strict=True)
        )


class _ContainerCell(_Cell):
    def read_items(self) -> list[Any]:
        return [*self.target, *(self.target.values() if isinstance(self.target, dict) else ())]

    def write_items(self, items: list[Any]) -> None:
        self.target.clear()
        if isinstance(self.target, dict):
            for key, value in zip(items, items[len(items) // 2 :], strict=False):
                self.target[key] = value
        elif isinstance(self.target, set):
            self.target.update(items)
        else:
            self.target.extend(items)


class _AttributeCell(_Cell):
    """The attributes in `names`. Without `names` it has all, since a new one can shadow another."""

    def read_items(self) -> list[Any]:
        attributes = self._read_attributes()
        return [*attributes, *attributes.values()]

    def write_items(self, items: list[Any]) -> None:
        current, count = self._read_attributes(), len(items) // 2
        attributes = dict(zip(items[:count], items[count:], strict=True))
        with suppress(AttributeError):  # The object is frozen.
            for name in current.keys() - attributes.keys():
                delattr(self.target, name)
            for name, item in attributes.items():
                if item is not current.get(name, MISSING):
                    setattr(self.target, name, item)

    def _read_attributes(self) -> dict[str, Any]:
        target = self.target
        if self._names:
            return {name: vars(target)[name] for name in self._names if name in vars(target)}
        if isinstance(target, type | ModuleType):
            return {name: item for name, item in vars(target).items() if _is_watched(name, item)}
        return get_attributes(target)


class _VariableCell(_Cell):
    def read_items(self) -> list[Any]:
        return [get_variable(self.target, name) for name in self._names]

    def write_items(self, items: list[Any]) -> None:
        function = self.target
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for name, item in zip(self._names, items, strict=True):
            if item is MISSING:
                continue
            if name in cells:
                cells[name].cell_contents = item
            else:
                function.__globals__[name] = item


class _ArrayCell(_Cell):
    def __init__(self, target: np.ndarray) -> None:
        super().__init__(target)
        self.size += target.nbytes // _BYTES_PER_ITEM

    def read_items(self) -> list[Any]:
        is_small = self.target.nbytes <= _MAX_COPIED_ARRAY_BYTES
        return [self.target.tobytes() if is_small else compute_checksum(self.target)]

    def write_items(self, items: list[Any]) -> None:
        if isinstance(items[0], bytes):
            self.target[...] = np.frombuffer(items[0], self.target.dtype).reshape(self.target.shape)


class _OpaqueCell(_Cell):
    """A library's object, such as an iterator or a random generator. It is compared as a pickle."""

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        self.size += 100 + self.items[0] // _BYTES_PER_ITEM

    def read_items(self) -> list[Any]:
        target = self.target
        if isinstance(target, gym.Space):  # `sample` changes it, but reproducibly only if seeded.
            target = target.np_random if _is_seeded(target) else None
        try:
            content = cloudpickle.dumps(target)
        except Exception:
            return [0, None]
        return [len(content), zlib.crc32(content)]


class _Node:
    """A value, its own cells, and the values that it is the first to refer to."""

    def __init__(self, value: Any, depth: int) -> None:
        self.value, self.depth = value, depth
        self.cells: list[_Cell] = []
        self.children: list[_Node] = []

    def select_cheap_cells(self) -> tuple[int, list[_Cell]]:
        """Return the size and cells of the smallest subtrees that fit in `_ITEMS_PER_STEP`."""
        subtrees = [child.select_cheap_cells() for child in self.children]
        subtrees.sort(key=lambda subtree: subtree[0])
        total_size, cells = 0, []
        for size, own_cells in [*((cell.size, [cell]) for cell in self.cells), *subtrees]:
            if total_size + size <= _ITEMS_PER_STEP:
                total_size += size
                cells += own_cells
        return total_size, cells


@final
class SharedState:
    """Watches the values that the user's code reaches from `root`.

    Attributes:
        local_type: The type name of a value that no copy can replace, such as a lock, if any.
    """

    def __init__(self, root: Any) -> None:
        self.local_type: str | None = None
        self._cells: list[_Cell] = []
        # A large table must not delay the comparison of a log, whose entries would be lost.
        _, self._cheap_cells = self._visit_values(root).select_cheap_cells()
        self._interval = 1 + sum(cell.size for cell in self._cells) // _ITEMS_PER_STEP
        self._poll_count = 0

    def has_changed(self) -> bool:
        """Return whether any value differs from its initial one."""
        return any(cell.has_changed() for cell in self._cells)

    def poll_changes(self) -> bool:
        """Return `has_changed` at a bounded mean cost, by skipping large values in most calls."""
        self._poll_count += 1
        cells = self._cheap_cells if self._poll_count % self._interval else self._cells
        return any(cell.has_changed() for cell in cells)

    @contextmanager
    def restore_initial_values(self) -> Iterator[None]:
        """Undo the changes for the duration of a block."""
        changes = [(cell, cell.read_items()) for cell in self._cells if cell.has_changed()]
        try:
            for cell, _ in changes:
                cell.write_items(cell.items)
            yield
        finally:
            for cell, items in changes:
                cell.write_items(items)

    def reseed_spaces(self) -> None:
        """Give unseeded spaces new entropy, so that their copies do not sample equal values."""
        for cell in self._cells:
            if isinstance(cell.target, gym.Space) and not _is_seeded(cell.target):
                _clear_generators(cell.target)

    def _visit_values(self, root: Any) -> _Node:
        """Traverse breadth first, so that `_MAX_DEPTH` applies to each value's shortest path."""
        nodes, visited_ids = [_Node(root, 0)], {id(root)}
        for node in nodes:  # The list grows during iteration, and keeps the values' ids in use.
            cell_count = len(self._cells)
            try:
                references = self._add_cells(node.value)
            except Exception:  # A user's container or proxy can raise anything.
                self.local_type, references = type(node.value).__name__, []
            node.cells = self._cells[cell_count:]
            for reference in references if node.depth < _MAX_DEPTH else ():
                # A string may be an id for gym.make.
                value = gym.registry.get(reference) if isinstance(reference, str) else reference
                if type(value) not in _SCALAR_TYPES and id(value) not in visited_ids:
                    visited_ids.add(id(value))
                    node.children.append(_Node(value, node.depth + 1))
            nodes += node.children
        return nodes[0]

    def _add_cell(self, cell: _Cell) -> list[Any]:
        self._cells.append(cell)
        return cell.items

    def _add_cells(self, value: Any) -> list[Any]:
        """Watch the items of `value`, and return the values that it refers to."""
        if value is os.environ or value is os.getenv:
            self._add_cell(_ContainerCell(vars(os.environ)["_data"]))
            return []
        if isinstance(value, dict | list | set | deque):
            items = self._add_cell(_ContainerCell(value))
            return items + self._add_instance_cell(value) if is_user_code(type(value)) else items
        if isinstance(value, FunctionType | type | ModuleType):
            if not is_user_code(value):  # It may be a decorator's wrapper.
                return [vars(value).get("__wrapped__")]
            items = self._add_cell(_AttributeCell(value))
            if isinstance(value, ModuleType):
                return [item for item in items if not callable(item)]
            if isinstance(value, type):
                return [*items, *value.__bases__]
            return items + self._add_function_cells(value)
        if (references := _find_constant_references(value)) is not None:
            return references
        if isinstance(value, gym.Env | gym.vector.VectorEnv):  # A prebuilt env.
            self.local_type = type(value).__name__
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._add_cell(_ArrayCell(value))
        elif is_user_code(type(value)) or type(value) in (Namespace, SimpleNamespace):
            return self._add_instance_cell(value)
        elif self._add_cell(_OpaqueCell(value))[1] is None:
            self.local_type = type(value).__name__
        return []

    def _add_instance_cell(self, instance: Any) -> list[Any]:
        return [*self._add_cell(_AttributeCell(instance)), type(instance)]

    def _add_function_cells(self, function: FunctionType) -> list[Any]:
        accesses = find_accesses(function.__code__)
        variables = {*find_variables(function), *accesses.assigned}
        names = sorted(name for name in variables if not name.startswith(("__", ".")))
        if names:
            self._add_cell(_VariableCell(function, names))
        assigns_attributes = any(name.startswith(".") for name in accesses.assigned)
        children = [function.__defaults__, function.__kwdefaults__, function.__code__.co_consts]
        return children + [
            self._add_read_cells(function, read)
            for read in dict.fromkeys(accesses.reads)
            # Every import statement reads its whole module too.
            if read.scope == "variable" or read.attributes or assigns_attributes
        ]

    def _add_read_cells(self, function: FunctionType, read: Reference) -> Any:
        """Watch the module attributes in `read`, and return the value that they lead to."""
        if read.root.startswith("__"):
            return None
        if read.scope == "variable":
            value = get_variable(function, read.root)
        else:
            package = function.__globals__.get("__package__")
            value = os if read.root == "os" else import_user_module(read.root, package)
        for name in read.attributes:
            if value is os and name in ("environ", "getenv"):
                return os.environ
            if not (isinstance(value, ModuleType) and is_user_code(value)):
                break
            self._add_cell(_AttributeCell(value, [name]))
            value = vars(value).get(name)
        return value


def _is_watched(name: str, item: Any) -> bool:
    """Return whether an attribute of a class or module is the user's, not the interpreter's."""
    if name.startswith("__"):
        return isinstance(item, FunctionType)
    # Importing a submodule adds it to its package.
    return name != "_abc_impl" and not (isinstance(item, ModuleType) and "." in item.__name__)


def _find_constant_references(value: Any) -> list[Any] | None:
    """Return what an immutable `value` refers to, or None if it is mutable."""
    if isinstance(value, tuple | frozenset):
        return list(value)
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, EnvSpec):
        return [] if is_builtin(value) else [load_entry_point(value.entry_point), value.kwargs]
    if hasattr(type(value), "__get__"):  # A decorated function, such as by functools.cache.
        return [get_attributes(value).get(name) for name in ("__wrapped__", "func")]
    is_constant = isinstance(value, CodeType | np.generic | np.memmap)
    return [] if is_constant or value is MISSING else None


def _iterate_spaces(space: gym.Space[Any]) -> Iterator[gym.Space[Any]]:
    yield space
    subspaces = getattr(space, "spaces", ())
    for subspace in subspaces.values() if isinstance(subspaces, dict) else subspaces:
        yield from _iterate_spaces(subspace)


def _is_seeded(space: gym.Space[Any]) -> bool:
    """Return whether the space has an explicit seed. The system's entropy has 128 bits."""
    generator: Any = space._np_random
    entropy = generator and getattr(generator.bit_generator.seed_seq, "entropy", 0)
    return isinstance(entropy, int) and entropy < 2**64


def _clear_generators(space: gym.Space[Any]) -> None:
    for subspace in _iterate_spaces(space):
        vars(subspace)["_np_random"] = None
