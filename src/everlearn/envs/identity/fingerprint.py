"""Describing Python objects as text, to distinguish two tasks of the same name."""

import hashlib
import inspect
import pickle
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import PurePath
from typing import Any

from everlearn.core.validation import convert_to_builtins

_MAX_DEPTH = 6
_MAX_LENGTH = 120


def compute_fingerprint(value: Any, depth: int = 0) -> str:
    """Return text that is equal for equal values in any process, and holds no code.

    Lambdas and local functions share their names, so they are described by what they refer to.
    Saved agents store this text, so its format must not change.
    """

    def describe_item(item: Any) -> str:
        return compute_fingerprint(item, depth + 1)

    value = convert_to_builtins(value) if hasattr(value, "tolist") else value
    if value is None or isinstance(value, bool | int | float | str | bytes | Enum | PurePath):
        return repr(value)
    if depth > _MAX_DEPTH or inspect.ismodule(value):
        return type(value).__name__
    if isinstance(value, Mapping):
        entries = (f"{describe_item(key)}: {describe_item(item)}" for key, item in value.items())
        return "{" + ", ".join(sorted(entries)) + "}"
    if isinstance(value, list | tuple | deque):
        return "[" + ", ".join(map(describe_item, value)) + "]"
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(describe_item, value))) + "}"
    if isinstance(value, partial):
        arguments = f"{describe_item(value.args)}, {describe_item(value.keywords)}"
        return f"{describe_item(value.func)}({arguments})"
    if inspect.ismethod(value):
        return f"{describe_item(value.__self__)}.{value.__name__}"
    if inspect.iscode(value):
        return describe_item(value.co_consts)
    if inspect.isfunction(value) and "<" in value.__qualname__:
        code, scope = value.__code__, inspect.getclosurevars(value)
        defaults = [value.__defaults__, value.__kwdefaults__]
        references = [code.co_names, code.co_consts, defaults, scope.nonlocals, scope.globals]
        return f"{value.__name__}{describe_item(references)}"
    if isinstance(value, type) and "<" in value.__qualname__:
        attributes = {
            name: inspect.getclosurevars(attribute).nonlocals
            if inspect.isfunction(attribute)
            else attribute
            for name, attribute in vars(value).items()
            if inspect.isfunction(attribute) or not name.startswith("_")
        }
        return f"{value.__name__}{describe_item(attributes)}"
    if hasattr(value, "__name__"):
        return str(value.__name__)
    names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
    public_attributes = {
        name: getattr(value, name, None) for name in names if not name.startswith("_")
    }
    if not public_attributes and not callable(value):  # Such as dates, ranges and data frames.
        with suppress(Exception):
            return f"{type(value).__name__}#{_hash_bytes(pickle.dumps(value, protocol=4))}"
    return f"{type(value).__name__}{describe_item(public_attributes)}"


def truncate_fingerprint(text: str) -> str:
    """Return `text`, or its prefix and its hash if it exceeds `_MAX_LENGTH` characters."""
    if len(text) <= _MAX_LENGTH:
        return text
    return f"{text[:_MAX_LENGTH]}...{_hash_bytes(text.encode())}"


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
