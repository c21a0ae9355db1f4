"""The built-in methods by name, and the lookup of users' methods."""

import hashlib
import inspect
from pathlib import Path

import msgspec

from everlearn.core.errors import UsageError, create_unknown_name_error
from everlearn.core.imports import format_reference, resolve_reference
from everlearn.methods.base import Method
from everlearn.methods.ewc import EWC
from everlearn.methods.finetune import Finetune
from everlearn.methods.grow.method import Grow
from everlearn.methods.learn_to_grow import LearnToGrow
from everlearn.methods.packnet import PackNet
from everlearn.methods.progressive import Progressive
from everlearn.methods.scratch import Scratch
from everlearn.methods.soft_module import SoftModule

METHODS: dict[str, type[Method]] = {
    method.name: method
    for method in (Grow, LearnToGrow, SoftModule, Finetune, Scratch, EWC, PackNet, Progressive)
}
DEFAULT_METHOD = Grow.name


def find_method(method: str | type[Method]) -> type[Method]:
    """Return the class for a built-in name, a `module:name` reference or a class."""
    if isinstance(method, str) and ":" not in method:
        if method not in METHODS:
            raise create_unknown_name_error(
                "method", method, METHODS, "Name your own as module:Class."
            )
        return METHODS[method]
    method_class = resolve_reference(method) if isinstance(method, str) else method
    if not (
        isinstance(method_class, type) and issubclass(method_class, Method)
    ) or inspect.isabstract(method_class):
        raise UsageError(f"{method!r} must be a subclass of everlearn.Method that defines build().")
    if not (
        isinstance(method_class.Options, type) and issubclass(method_class.Options, msgspec.Struct)
    ):
        raise UsageError(
            f"{method_class.__name__}.Options must be a subclass of msgspec.Struct, as in "
            "`class Options(msgspec.Struct): strength: float = 1.0`."
        )
    return method_class


def get_method_name(method: type[Method]) -> str:
    """Return the name that `find_method` resolves to `method`."""
    return method.name if METHODS.get(method.name) is method else format_reference(method)


def get_option_groups(*user_methods: type[Method]) -> dict[str, type[msgspec.Struct]]:
    """Return the options of the built-in methods and of `user_methods`, by prefix."""
    return {
        method.name: method.Options for method in (*METHODS.values(), *user_methods) if method.name
    }


def require_joint_learning(method: type[Method]) -> None:
    """Raise `UsageError` if `method` does not support joint training."""
    if not method.learns_jointly:
        raise UsageError(
            f"{get_method_name(method)} cannot learn tasks jointly. Learn them one after another, "
            "or use finetune or soft-module."
        )


def compute_source_digest(method: type[Method]) -> str | None:
    """Return a hash of the source file of a user's method, independent of line endings."""
    path = getattr(inspect.getmodule(method), "__file__", None)
    if METHODS.get(method.name) is method or path is None or not Path(path).is_file():
        return None
    return hashlib.sha256(Path(path).read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:16]
