"""Snapshots of the objects that a task refers to, from which their earlier values are restored."""

import copy
import dataclasses
from argparse import Namespace
from collections import deque
from collections.abc import Hashable, Iterable
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import msgspec
import numpy as np

from everlearn.core.errors import UsageError
from everlearn.envs.identity.bytecode import Accesses, find_accesses
from everlearn.envs.identity.code_digest import describe_code
from everlearn.envs.identity.introspection import (
    MISSING,
    compute_checksum,
    find_variables,
    get_attributes,
    get_variable,
    is_user_code,
)

Items = dict[Any, Any]

_SCALAR_TYPES = {bool, int, float, complex, str, bytes, type(None)}
_MAX_DEPTH = 16
_MAX_COPIED_ARRAY_BYTES = 16 << 20


class _Usage:
    """The state that all snapshots of one object share."""

    by_id: ClassVar[WeakValueDictionary[int, "_Usage"]] = WeakValueDictionary()

    def __init__(self) -> None:
        self.written_keys: set[Hashable] = set()
        self.snapshot_count = 0
        self.latest_attributes: Items = {}


class Snapshot:
    """The items of one object, such as the entries of a dict or the variables of a function."""

    def __init__(self, target: Any) -> None:
        self.target = target
        self.usage = _Usage.by_id.setdefault(id(target), _Usage())
        self.usage.snapshot_count += 1
        self.items = self._last_items = self.read_items()
        self.children: dict[Hashable, Snapshot] = {}

    def read_items(self) -> Items:
        """Return the target's current items."""
        raise NotImplementedError

    def rebuild_value(self, items: Items, changed_keys: list[Any]) -> Any:
        """Copy the target with `items`, which differ from its current items at `changed_keys`."""
        raise NotImplementedError

    def refresh_items(self, *, mark_written: bool) -> None:
        """Read the items again. With `mark_written`, those that changed are shared from now on."""
        items = self.read_items()
        if mark_written:
            self.usage.written_keys.update(_find_changed_keys(self._last_items, items))
        self._last_items = items

    def restore_value(self, results: dict["Snapshot", Any]) -> Any:
        """Return the target if it was unchanged at the last refresh, or else a restored copy."""
        if self not in results:
            results[self] = self.target  # For reference cycles.
            current = self._last_items
            items = self.items | {
                k: child.restore_value(results) for k, child in self.children.items()
            }
            for key in self.get_shared_keys():
                if key not in current:
                    items.pop(key, None)
                else:
                    items[key] = current[key]
            if changed_keys := _find_changed_keys(items, current):
                results[self] = self.rebuild_value(items, changed_keys)
        return results[self]

    def get_shared_keys(self) -> Iterable[Hashable]:
        """Return the keys whose current value is used, because the env writes to them."""
        return self.usage.written_keys


class _DictSnapshot(Snapshot):
    def read_items(self) -> Items:
        return dict(self.target)

    def rebuild_value(self, items: Items, changed_keys: list[Any]) -> Any:
        result = copy.copy(self.target)
        result.clear()
        for key, value in items.items():
            result[key] = value
        return result


class _CollectionSnapshot(Snapshot):
    def read_items(self) -> Items:
        is_set = isinstance(self.target, set)
        return {item: item for item in self.target} if is_set else dict(enumerate(self.target))

    def restore_value(self, results: dict[Snapshot, Any]) -> Any:
        return self.target if self.usage.written_keys else super().restore_value(results)

    def rebuild_value(self, items: Items, changed_keys: list[Any]) -> Any:
        if isinstance(self.target, deque):
            return deque(items.values(), self.target.maxlen)
        return getattr(self.target, "_make", type(self.target))(items.values())


class ArraySnapshot(Snapshot):
    """A checksum of an array, and a copy unless it is large."""

    def __init__(self, target: np.ndarray) -> None:
        super().__init__(target)
        self._copy = target.copy() if target.nbytes <= _MAX_COPIED_ARRAY_BYTES else None

    def read_items(self) -> Items:
        return {"checksum": compute_checksum(self.target)}

    def rebuild_value(self, items: Items, changed_keys: list[Any]) -> Any:
        if self._copy is None:
            raise _create_change_error(f"An array of shape {self.target.shape}", "a copy of it")
        return self._copy


class _RecordSnapshot(Snapshot):
    def read_items(self) -> Items:
        return get_attributes(self.target)

    def rebuild_value(self, items: Items, changed_keys: list[Any]) -> Any:
        result = copy.copy(self.target)
        for name in changed_keys:
            if name not in items:
                object.__delattr__(result, name)
            elif isinstance(result, msgspec.Struct):
                msgspec.structs.force_setattr(result, name, items[name])
            else:
                object.__setattr__(result, name, items[name])
        return result


class _PartialSnapshot(Snapshot):
    def read_items(self) -> Items:
        return {name: getattr(self.target, name) for name in ("func", "args", "keywords")}

    def rebuild_value(self, items: Items, changed_keys: list[Any]) -> Any:
        return partial(items["func"], *items["args"], **items["keywords"])


class _MethodSnapshot(Snapshot):
    def read_items(self) -> Items:
        return {"function": self.target.__func__, "instance": self.target.__self__}

    def rebuild_value(self, items: Items, changed_keys: list[Any]) -> Any:
        return MethodType(items["function"], items["instance"])


class _FunctionSnapshot(Snapshot):
    """The defaults of a function, and the globals and closure variables that it reads."""

    def __init__(self, target: FunctionType, writes: Accesses) -> None:
        self.accesses = find_accesses(target.__code__)
        writes.add_writes(self.accesses)
        self._writes = writes
        self._names = list(find_variables(target))
        super().__init__(target)

    def read_items(self) -> Items:
        function = self.target
        defaults = {
            "__defaults__": function.__defaults__,
            "__kwdefaults__": function.__kwdefaults__,
        }
        return {name: get_variable(function, name) for name in self._names} | defaults

    def get_shared_keys(self) -> Iterable[Hashable]:
        return self._writes.assigned.intersection(self._names)

    def rebuild_value(self, items: Items, changed_keys: list[Any]) -> Any:
        function, code = self.target, self.target.__code__
        closure = tuple(
            CellType(items[name]) if name in changed_keys else cell
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
        )
        namespace = function.__globals__
        if names := [n for n in self._names if n in changed_keys and n not in code.co_freevars]:
            if self.accesses.assigned & namespace.keys() - set(code.co_freevars):
                # Its assignments to globals would go to the copy of the namespace.
                subject = f"{', '.join(names)}, which {function.__name__} reads,"
                raise _create_change_error(subject, "the value in kwargs")
            namespace = namespace | {name: items[name] for name in names}
        result = _copy_function(function, namespace, closure)
        result.__defaults__, result.__kwdefaults__ = items["__defaults__"], items["__kwdefaults__"]
        # The variables that changed while no env was open, here or in a function that this calls.
        vars(result)["changed_variables"] = [
            name
            for key in changed_keys
            if key not in self.usage.written_keys
            for name in getattr(items[key], "changed_variables", [key])
        ]
        return result


class _NamespaceSnapshot(Snapshot):
    """Attributes of a class or a module. It cannot be copied, so a change is an error.

    An attribute may be reassigned, as a flag is, unless a later task is constructed with it.
    """

    def __init__(self, target: Any, names: list[str], writes: Accesses) -> None:
        self._names, self._writes = names, writes
        super().__init__(target)
        self.usage.latest_attributes |= self.items

    def read_items(self) -> Items:
        attributes = get_attributes(self.target)
        items: Items = {name: attributes.get(name) for name in self._names}
        if isinstance(self.target, type):
            items |= dict(enumerate(self.target.__bases__))
        return {key: _unwrap_descriptor(value) for key, value in items.items()}

    def get_shared_keys(self) -> Iterable[Hashable]:
        # Envs that were made without this task may write to these too.
        state = (
            name for name in self._names if self._writes.is_state(f".{name}", self.items[name])
        )
        return self.usage.written_keys.union(state)

    def rebuild_value(self, items: Items, changed_keys: list[Any]) -> Any:
        conflicting_keys = _find_changed_keys(self.items, self.usage.latest_attributes)
        for key in changed_keys:
            before, after = items[key], self._last_items[key]
            is_reassignment = after is not self.items[key] and key not in conflicting_keys
            if not is_reassignment and not self._is_equivalent(before, after):
                owner = getattr(self.target, "__name__", type(self.target).__name__)
                subject = f"{owner}.{key}"
                if variables := getattr(before, "changed_variables", None):
                    subject = f"{', '.join(variables)}, which {subject} reads,"
                raise _create_change_error(subject, "the value in kwargs")
        return self.target

    def _is_equivalent(self, before: Any, after: Any) -> bool:
        """Return whether the difference is in state, in a handle, or an identical redefinition."""
        if getattr(before, "changed_variables", None) == []:
            return True
        # `before` is a copy, so compare with a copy: the traversal would find `after` in its class.
        if isinstance(after, FunctionType):
            after = _copy_function(after, after.__globals__, after.__closure__)
        return describe_code(before, self._writes) == describe_code(after, self._writes)


class _InstanceSnapshot(_NamespaceSnapshot):
    """An object that may be a shared handle. It is checked only if a later task refers to it."""

    def __init__(self, target: Any, writes: Accesses) -> None:
        names = [name for name in get_attributes(target) if not name.startswith("_")]
        super().__init__(target, names, writes)
        self._snapshot_count = self.usage.snapshot_count

    def read_items(self) -> Items:
        return super().read_items() | {"__class__": type(self.target)}

    def restore_value(self, results: dict[Snapshot, Any]) -> Any:
        is_latest = self._snapshot_count == self.usage.snapshot_count
        return self.target if is_latest else super().restore_value(results)


class SnapshotBuilder:
    """Takes snapshots of all that a value refers to, transitively."""

    def __init__(self) -> None:
        self.snapshots: dict[Hashable, Snapshot] = {}
        self.module_snapshots: list[Snapshot] = []
        self._writes = Accesses()

    def build_snapshot(self, value: Any, depth: int = 0) -> Snapshot | None:
        """Return the snapshot of `value`, or None if it is immutable or opaque."""
        if type(value) in _SCALAR_TYPES or depth > _MAX_DEPTH:
            return None
        if id(value) not in self.snapshots and (snapshot := self._create_snapshot(value)):
            self._add_snapshot(id(value), snapshot, depth)
        return self.snapshots.get(id(value))

    def _add_snapshot(self, key: Hashable, snapshot: Snapshot, depth: int) -> None:
        self.snapshots[key] = snapshot
        for name, item in snapshot.items.items():
            if child := self.build_snapshot(item, depth + 1):
                snapshot.children[name] = child
        if isinstance(snapshot, _FunctionSnapshot):
            for read in snapshot.accesses.reads:
                module = snapshot.items.get(read.root)
                if isinstance(module, ModuleType) and is_user_code(module) and read.attributes:
                    self._add_module_attribute(module, read.attributes[0], depth + 1)

    def _add_module_attribute(self, module: ModuleType, name: str, depth: int) -> None:
        if (module, name) not in self.snapshots:
            snapshot = _NamespaceSnapshot(module, [name], self._writes)
            self.module_snapshots.append(snapshot)
            self._add_snapshot((module, name), snapshot, depth)

    def _create_snapshot(self, value: Any) -> Snapshot | None:
        value_type = type(value)
        if isinstance(value, dict):
            return _DictSnapshot(value)
        if value_type in (list, tuple, set, deque) or (
            isinstance(value, tuple) and hasattr(value_type, "_make")
        ):
            return _CollectionSnapshot(value)
        if value_type is np.ndarray:
            return None if value.dtype.hasobject else ArraySnapshot(value)
        if value_type is partial:
            return _PartialSnapshot(value)
        if value_type is MethodType:
            return _MethodSnapshot(value)
        if value_type is FunctionType:
            return _FunctionSnapshot(value, self._writes) if is_user_code(value) else None
        if isinstance(value, type):
            if not is_user_code(value):
                return None
            names = [n for n, item in vars(value).items() if n[:2] != "__" or callable(item)]
            return _NamespaceSnapshot(value, names, self._writes)
        if value_type in (Namespace, SimpleNamespace):
            return _RecordSnapshot(value)
        if not is_user_code(value_type):
            return None
        if dataclasses.is_dataclass(value) or isinstance(value, msgspec.Struct):
            return _RecordSnapshot(value)
        return _InstanceSnapshot(value, self._writes)


def _copy_function(
    function: FunctionType, namespace: dict[str, Any], closure: tuple[CellType, ...] | None
) -> FunctionType:
    result = FunctionType(function.__code__, namespace, None, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def _unwrap_descriptor(value: Any) -> Any:
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    return value.fget if isinstance(value, property) else value


def _find_changed_keys(before: Items, after: Items) -> list[Any]:
    return [
        key
        for key in before | after
        if (old := before.get(key, MISSING)) is not (new := after.get(key, MISSING))
        and not (type(old) is type(new) and type(old) in _SCALAR_TYPES and old == new)
    ]


def _create_change_error(subject: str, replacement: str) -> UsageError:
    return UsageError(
        f"{subject} has changed since the Task was constructed, so the env would be a different "
        f"one. Pass each Task {replacement}. If the change is intended, construct the Task again."
    )
