"""Hashing the user's code that a callable reaches, to detect edits between runs."""

import hashlib
import importlib
import inspect
import sys
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import date, time, timedelta
from enum import Enum
from functools import cached_property, partial, partialmethod
from numbers import Number
from pathlib import PurePath
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from everlearn.core.errors import UsageError
from everlearn.core.imports import resolve_reference
from everlearn.envs.identity.bytecode import Accesses, Reference, find_accesses, read_instructions
from everlearn.envs.identity.introspection import (
    MISSING,
    compute_checksum,
    get_attributes,
    get_variable,
    is_user_code,
    is_user_module,
)
from everlearn.envs.registry import is_builtin

_SCALAR_TYPES = (Number, str, bytes, np.generic, np.dtype, PurePath, range, date, time, timedelta)
_HASHED_SPECIAL_ATTRIBUTES = ("__struct_fields__", "__struct_defaults__")
_MAX_DEPTH = 12


def compute_code_digest(target: Any) -> str | None:
    """Hash the user's code that `target` reaches, and the constants that this code reads.

    `target` is a callable, an `EnvSpec` or a container of them. Comments, docstrings, line numbers
    and variables that the code itself writes are excluded. The hash depends on Python's minor
    version. It is None if `target` reaches library code only.
    """
    # The first traversal finds the writes, so that the second can skip mutable state.
    writes = Accesses()
    _Traversal(Accesses(), writes).describe_all(target)
    descriptions = describe_code(target, writes)
    if len(descriptions) == 1:
        return None
    return hashlib.sha256(repr(descriptions).encode()).hexdigest()[:16]


def compute_state_digest(target: Any) -> str:
    """Hash what `compute_code_digest` does, and also the variables that the code writes."""
    return hashlib.sha256(repr(describe_code(target, Accesses())).encode()).hexdigest()[:16]


def describe_code(target: Any, writes: Accesses) -> list[str]:
    """Return a description of `target`, then one of each user definition that it reaches."""
    return _Traversal(writes, Accesses()).describe_all(target)


def find_string_constants(target: Any) -> set[str]:
    """Return the strings in the user code that `target` reaches, and in its constants."""
    traversal = _Traversal(Accesses(), Accesses())
    traversal.describe_all(target)
    return traversal.strings


class _Traversal:
    """Describes values as text. Each of the user's definitions is described once, by index."""

    def __init__(self, excluded_writes: Accesses, found_writes: Accesses) -> None:
        self._excluded_writes, self._found_writes = excluded_writes, found_writes
        self._definitions: list[Any] = []
        self._indices: dict[int, int] = {}
        self._depth = 0
        # Each value is kept alive, so that its id is not reused.
        self._cache: dict[int, tuple[Any, str]] = {}
        self.strings: set[str] = set()

    def describe_all(self, target: Any) -> list[str]:
        descriptions = [self._describe_value(target)]
        for definition in self._definitions:  # The list grows during iteration.
            if isinstance(definition, FunctionType):
                descriptions.append(self._describe_function(definition))
            elif isinstance(definition, EnvSpec):
                descriptions.append(self._describe_spec(definition))
            else:
                descriptions.append(self._describe_namespace(definition))
        return descriptions

    def _enqueue_definition(self, definition: Any) -> str:
        if id(definition) not in self._indices:
            self._indices[id(definition)] = len(self._definitions)
            self._definitions.append(definition)
        return f"@{self._indices[id(definition)]}"

    def _describe_value(self, value: Any) -> str:
        if isinstance(value, Enum):
            type_name = self._describe_value(type(value))
            return f"{type_name}.{value.name}={self._describe_value(value.value)}"
        if isinstance(value, str):
            self.strings.add(value)
            if spec := gym.registry.get(value):  # For gym.make(id).
                return repr(value) + self._describe_value(spec)
        if value is None or isinstance(value, _SCALAR_TYPES):
            return repr(value)
        if isinstance(value, EnvSpec) and is_builtin(value):
            return ""
        if self._depth > _MAX_DEPTH:
            return "..."
        if id(value) not in self._cache:
            self._cache[id(value)] = value, "..."  # For reference cycles.
            self._depth += 1
            description = self._describe_object(value).encode(errors="replace")
            self._depth -= 1
            self._cache[id(value)] = value, hashlib.sha256(description).hexdigest()[:32]
        return self._cache[id(value)][1]

    def _describe_object(self, value: Any) -> str:
        describe = self._describe_value
        if isinstance(value, EnvSpec):
            return self._enqueue_definition(value)
        if isinstance(value, type | FunctionType | ModuleType) and is_user_code(value):
            return self._enqueue_definition(value)
        if isinstance(value, type | ModuleType):
            return value.__name__
        if isinstance(value, CodeType):
            instructions = [instruction[:2] for instruction in read_instructions(value)]
            parameter_count = value.co_argcount + value.co_kwonlyargcount
            return repr(value.co_varnames[:parameter_count]) + "".join(
                f"{name} {describe(argument)};" for name, argument in instructions
            )
        if isinstance(value, partial | partialmethod):
            return describe([value.func, value.args, value.keywords])
        if inspect.ismethod(value):
            return describe([value.__func__, value.__self__])
        if isinstance(value, property):
            return describe([value.fget, value.fset])
        if isinstance(value, cached_property):
            return describe(value.func)
        if isinstance(value, staticmethod | classmethod):
            return describe(value.__func__)
        return describe(type(value)) + self._describe_contents(value)

    def _describe_contents(self, value: Any) -> str:
        describe = self._describe_value
        torch = sys.modules.get("torch")
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            checksum = "" if isinstance(value, np.memmap) else compute_checksum(value)
            return f"{value.dtype}{value.shape}{checksum}"
        if isinstance(value, np.ndarray):
            return describe(value.tolist())
        if torch and isinstance(value, torch.Tensor):
            return describe(value.to_dense().double().numpy(force=True))
        if isinstance(value, list | tuple | deque):
            return f"[{','.join(map(describe, value))}]"
        if isinstance(value, set | frozenset):
            return f"[{','.join(sorted(map(describe, value)))}]"
        if isinstance(value, dict | MappingProxyType):
            items = sorted(((describe(k), v) for k, v in value.items()), key=lambda item: item[0])
            return f"[{','.join(f'{key}:{describe(item)}' for key, item in items)}]"
        attributes = get_attributes(value)
        if "__wrapped__" in attributes:  # A library's decorator, such as functools.cache.
            return describe(attributes["__wrapped__"])
        if isinstance(value, gym.Space):
            return describe({k: v for k, v in attributes.items() if k != "_np_random"})
        if _is_record(value):
            return self._describe_attributes(attributes, self._excluded_writes.assigned_on_self)
        # Other library objects are handles, such as files, locks and random generators.
        return value.__name__ if inspect.isroutine(value) and hasattr(value, "__name__") else ""

    def _describe_function(self, function: FunctionType) -> str:
        accesses = find_accesses(function.__code__)
        self._found_writes.add_writes(accesses)
        parts = [self._describe_value(function.__code__)]
        parts += [self._describe_read(function, read) for read in dict.fromkeys(accesses.reads)]
        parts.append(self._describe_value([function.__defaults__, function.__kwdefaults__]))
        return repr(parts)

    def _describe_read(self, function: FunctionType, read: Reference) -> str:
        if read.scope == "import":
            value = import_user_module(read.root, function.__globals__.get("__package__"))
            if not read.attributes:
                return ""
        elif read.root.startswith("__"):  # __name__ and __file__ depend on how the script is run.
            return ""
        else:
            value = get_variable(function, read.root)
            if self._excluded_writes.is_state(read.root, value):
                return ""
        for name in read.attributes:
            # Of a module or a configuration object, only the attribute that is read matters.
            is_namespace = is_user_code(value) if inspect.ismodule(value) else _is_record(value)
            attributes = get_attributes(value) if is_namespace else {}
            if f".{name}" in self._excluded_writes.assigned:
                return ""
            if name not in attributes:
                break
            is_instance_state = f".{name}" in self._excluded_writes.assigned_on_self
            if is_instance_state and not inspect.ismodule(value):
                return ""
            value = attributes[name]
            if self._excluded_writes.is_state(f".{name}", value):
                return ""
        return "" if value is MISSING else self._describe_value(value)

    def _describe_namespace(self, namespace: type | ModuleType) -> str:
        if isinstance(namespace, ModuleType):
            return self._describe_attributes(vars(namespace))
        return self._describe_value(namespace.__bases__) + self._describe_attributes(
            vars(namespace)
        )

    def _describe_spec(self, spec: EnvSpec) -> str:
        wrappers = spec.additional_wrappers
        entry_points = [spec.entry_point, *(wrapper.entry_point for wrapper in wrappers)]
        kwargs = [spec.kwargs, *(wrapper.kwargs for wrapper in wrappers)]
        return self._describe_value(
            [list(map(load_entry_point, entry_points)), kwargs, spec.max_episode_steps]
        )

    def _describe_attributes(
        self, attributes: Mapping[str, Any], excluded_keys: Iterable[str] = ()
    ) -> str:
        return ",".join(
            f"{name}={self._describe_value(value)}"
            for name, value in sorted(attributes.items())
            if not name.startswith("__")
            or isinstance(value, FunctionType | staticmethod | classmethod)
            or name in _HASHED_SPECIAL_ATTRIBUTES
            if not name.startswith("__annotate")
            if f".{name}" not in excluded_keys
            and not self._excluded_writes.is_state(f".{name}", value)
        )


def _is_record(value: Any) -> bool:
    """Return whether `value` is an instance of a user's class, or a namespace object."""
    return is_user_code(type(value)) or type(value).__name__ in ("Namespace", "SimpleNamespace")


def import_user_module(name: str, package: str | None) -> Any:
    """Run an import from a function body, so that the hash is the same before and after a call."""
    if is_user_module(name):
        with suppress(Exception):  # The import may be optional, or for another platform.
            return importlib.import_module(name, package)
    return MISSING


def load_entry_point(entry_point: Any) -> Any:
    """Import an entry point that names the user's code. Return any other one unchanged."""
    if isinstance(entry_point, str) and is_user_module(entry_point.partition(":")[0]):
        with suppress(UsageError):  # Task.make_env reports it.
            return resolve_reference(entry_point)
    return entry_point
