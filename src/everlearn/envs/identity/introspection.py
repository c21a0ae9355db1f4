"""Reading the variables of functions and the attributes of objects, without running user code."""

import sys
import zlib
from contextlib import suppress
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np

from everlearn.envs.identity.bytecode import find_accesses
from everlearn.envs.registry import SUITE_PACKAGES

MISSING = object()
_LIBRARY_PACKAGES = {
    *sys.stdlib_module_names,
    *SUITE_PACKAGES,
    *("Box2D", "IPython", "PIL", "_pytest", "cv2", "jax", "matplotlib", "msgspec", "mujoco"),
    *("networkx", "numba", "numpy", "pandas", "pydantic", "pygame", "pytest", "rich", "scipy"),
    *("sklearn", "sympy", "tensorflow", "torch", "torchvision", "tqdm", "wandb"),
} - {"__main__"}


def get_variable(function: FunctionType, name: str) -> Any:
    """Return a closure variable or a global of `function`, or `MISSING` if it is unbound."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if name not in cells:
        return function.__globals__.get(name, MISSING)
    try:
        return cells[name].cell_contents
    except ValueError:
        return MISSING


def find_variables(function: FunctionType) -> dict[str, Any]:
    """Return the bound closure variables and globals that `function` or its nested code reads."""
    reads = find_accesses(function.__code__).reads
    names = (read.root for read in reads if read.scope == "variable")
    return {name: value for name in names if (value := get_variable(function, name)) is not MISSING}


def get_attributes(value: Any) -> dict[str, Any]:
    """Return the instance dictionary and the slots of `value`. No property is evaluated."""
    if isinstance(value, type):
        return dict(vars(value))
    attributes: dict[str, Any] = {}
    with suppress(AttributeError):
        attributes |= object.__getattribute__(value, "__dict__")
    for base in filter(is_user_code, type(value).__mro__):
        for name, descriptor in vars(base).items():
            if isinstance(descriptor, MemberDescriptorType):
                with suppress(AttributeError):
                    attributes[name] = descriptor.__get__(value)
    return attributes


def compute_checksum(array: np.ndarray) -> int:
    """Return the CRC-32 of the array's contents."""
    return zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data)


def is_user_code(definition: Any) -> bool:
    """Return whether a module, class or function is defined outside `_LIBRARY_PACKAGES`."""
    if isinstance(definition, FunctionType):  # functools.wraps overwrites __module__.
        return is_user_module(definition.__globals__.get("__name__"))
    is_module = isinstance(definition, ModuleType)
    return is_user_module(definition.__name__ if is_module else definition.__module__)


def is_user_module(name: str | None) -> bool:
    """Return whether the module `name` is outside `_LIBRARY_PACKAGES`."""
    return str(name).partition(".")[0] not in _LIBRARY_PACKAGES
