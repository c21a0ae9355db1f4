"""Importing users' code by `module:name`, and checking for optional packages."""

import importlib
from collections.abc import Collection, Iterator
from importlib.util import find_spec
from typing import Any, TypeVar

from everlearn.core.errors import UsageError, create_unknown_name_error

T = TypeVar("T")


def import_module(module: str) -> Any:
    """Import a module that the user definition."""
    try:
        return importlib.import_module(module)
    except Exception as error:
        raise UsageError(
            f"Cannot import {module!r} ({type(error).__name__}: {error}). "
            "It must be installed or on PYTHONPATH."
        ) from error


def resolve_reference(reference: str) -> Any:
    """Import the object that `module:name` refers to."""
    module, _, name = reference.partition(":")
    if not module or not name:
        raise UsageError(f"{reference!r} must have the form module:name.")
    target = import_module(module)
    for part in name.split("."):
        if not hasattr(target, part):
            raise create_unknown_name_error(
                f"name in {module}", part, (n for n in dir(target) if n[0] != "_")
            )
        target = getattr(target, part)
    return target


def resolve_saved_reference(reference: str, allowed: Collection[str]) -> Any:
    """Resolve a reference from a saved agent, if `allowed` contains it or its module.

    Allowing a module allows the objects that it defines, not those that it imports.
    """
    module = reference.partition(":")[0]
    if reference in allowed:
        return resolve_reference(reference)
    if module not in allowed:
        raise create_import_denied_error(reference)
    target = resolve_reference(reference)
    defining_module = str(getattr(getattr(target, "func", target), "__module__", None))
    if "__" in reference.partition(":")[2] or not f"{defining_module}.".startswith(f"{module}."):
        raise UsageError(
            f"The saved agent names {reference!r}, which {module!r} does not itself define. "
            f"If you trust it, allow that whole name: imports=[{reference!r}], or --import."
        )
    return target


def format_reference(target: Any) -> str:
    """Return the `module:name` of a class or function."""
    definition = target if hasattr(target, "__qualname__") else type(target)
    # A job's process imports the user's script as `__mp_main__`.
    return f"{definition.__module__.replace('__mp_main__', '__main__')}:{definition.__qualname__}"


def find_loaded_subclass(base: type[T], reference: str) -> type[T]:
    """Return the subclass of `base` that `reference` names, without importing anything."""
    matches = [cls for cls in _iterate_subclasses(base) if format_reference(cls) == reference]
    if not matches:
        raise create_import_denied_error(reference)
    return matches[-1]


def create_import_denied_error(reference: str) -> UsageError:
    """Create the error for code that a saved agent names and the caller has not allowed."""
    module = reference.partition(":")[0]
    return UsageError(
        f"The saved agent names {reference!r}, and loading imports nothing by itself. If you "
        f"trust it, pass imports=[{module!r}] to load(), or --import {module} to the command."
    )


def _iterate_subclasses(base: type[T]) -> Iterator[type[T]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _iterate_subclasses(subclass)


def require_extra(extra: str, purpose: str, *packages: str) -> None:
    """Raise `UsageError` with the pip command for `extra` if one of `packages` is missing."""
    if missing := [package for package in packages if find_spec(package) is None]:
        raise UsageError(f'{purpose} needs {missing[0]}: pip install "everlearn[{extra}]"')
