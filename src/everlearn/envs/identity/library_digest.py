"""Hashing the library classes of an env, to detect patches that another process would lack."""

import hashlib
import sys
from types import FunctionType
from typing import Any

import gymnasium as gym

from everlearn.envs.identity.introspection import is_user_code
from everlearn.envs.wrappers import Env, iterate_layers


def compute_library_digest(env: Env) -> str:
    """Hash the constants and function names in the library classes of `env` and their modules."""
    classes = dict.fromkeys(
        base
        for layer in iterate_layers(env)
        for base in type(layer).__mro__
        if issubclass(base, gym.Env)
        and not (is_user_code(base) or base.__module__.startswith("everlearn."))
    )
    descriptions = sorted(
        f"{base.__name__}.{name}={description}"
        for base in classes
        for namespace in (base, sys.modules[base.__module__])
        for name, value in vars(namespace).items()
        if not name.startswith("__") or isinstance(value, FunctionType)
        if (description := _describe_constant(value))
    )
    return hashlib.sha256(repr(descriptions).encode()).hexdigest()[:16]


def _describe_constant(value: Any) -> str:
    """Return text that is equal across processes. It is empty for a value of another type."""
    if isinstance(value, FunctionType):  # functools.wraps copies the function's own names.
        return f"{value.__globals__.get('__name__')}:{value.__code__.co_qualname}"
    if isinstance(value, tuple | list):
        return ",".join(map(_describe_constant, value))
    return repr(value) if isinstance(value, int | float | str) else ""
