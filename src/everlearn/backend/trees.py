"""Traversal of arrays in nested containers. Torch's pytrees take as long as a small update."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

Array = Tensor | np.ndarray
_ARRAY_TYPES = (Tensor, np.ndarray)


def list_arrays(tree: Any) -> list[Any]:
    """Return the arrays in `tree`, depth first."""
    if isinstance(tree, _ARRAY_TYPES):
        return [tree]
    arrays = []
    for child in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(child, _ARRAY_TYPES):
            arrays.append(child)
        elif isinstance(child, dict | list | tuple):
            arrays += list_arrays(child)
    return arrays


def map_arrays(function: Callable[[Any], Any], tree: Any) -> Any:
    """Return a copy of `tree` with `function` applied to each array."""
    if isinstance(tree, _ARRAY_TYPES):
        return function(tree)
    if isinstance(tree, dict):
        return {name: map_arrays(function, child) for name, child in tree.items()}
    if isinstance(tree, list | tuple):
        children = (map_arrays(function, child) for child in tree)
        return getattr(tree, "_make", type(tree))(children)
    return tree
