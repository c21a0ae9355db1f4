"""Serialisation of training state as safetensors, with its structure as JSON and no pickle."""

import copy
import json
from collections import deque
from collections.abc import Mapping
from typing import Any, final

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from everlearn.core.errors import RunError
from everlearn.core.state import StateDict, Stateful, UserAttributes

_TREE_KEY = "tree"
_COLLECTION_TYPES: dict[str, type] = {cls.__name__: cls for cls in (list, tuple, set, deque)}
_SKIPPED_NODE = {"kind": "skipped"}

_Node = Any


class StateMismatchError(RunError):
    """A saved state does not have the keys or shapes of the objects that it is loaded into."""


def encode_state(state: StateDict) -> bytes:
    """Serialise `state`. A tensor that occurs several times is stored once."""
    encoder = _StateEncoder()
    tree = encoder.encode_items(state, "", is_strict=True)
    text = torch.frombuffer(bytearray(json.dumps(tree), "ascii"), dtype=torch.uint8)
    return safetensors.torch.save(encoder.tensors | {_TREE_KEY: text})


class _StateEncoder:
    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._tensor_paths: dict[Tensor, str] = {}
        self._visited_ids: set[int] = set()

    def encode_items(
        self, items: Mapping[Any, Any], path: str, is_strict: bool
    ) -> dict[Any, _Node]:
        return {
            key: self._encode_value(item, f"{path}/{key!r}", is_strict)
            for key, item in items.items()
        }

    def _encode_value(self, value: Any, path: str, is_strict: bool) -> _Node:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, np.ndarray):
            return {"kind": "array", "name": self._store_tensor(torch.from_numpy(value.copy()))}
        if isinstance(value, Tensor):
            if (first_path := self._tensor_paths.setdefault(value, path)) != path:
                return {"kind": "shared", "path": first_path}
            cpu_copy = value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            return {"kind": "tensor", "name": self._store_tensor(cpu_copy)}
        if isinstance(value, np.random.Generator):
            return {"kind": "generator", "state": value.bit_generator.state}
        if type(value) in _COLLECTION_TYPES.values():
            items = self.encode_items(dict(enumerate(value)), path, is_strict)
            return {"kind": type(value).__name__, "items": list(items.values())}
        if isinstance(value, dict):
            if node := self._encode_dict(value, path, is_strict):
                return node
        elif isinstance(value, nn.Module | Stateful):
            if id(value) in self._visited_ids:
                return _SKIPPED_NODE
            self._visited_ids.add(id(value))
            return {
                "kind": "object",
                "items": self.encode_items(_get_state(value), path, is_strict),
            }
        if is_strict:
            raise TypeError(f"{path} is a {type(value).__name__}, which a checkpoint cannot hold.")
        return _SKIPPED_NODE

    def _encode_dict(self, value: dict[Any, Any], path: str, is_strict: bool) -> _Node:
        is_strict = is_strict and not isinstance(value, UserAttributes)
        if all(isinstance(key, str | int) for key in value):
            items = self.encode_items(value, path, is_strict)
            return {"kind": "dict", "keys": list(items), "values": list(items.values())}
        if all(isinstance(key, Tensor) for key in value):
            # A key is saved as the path of its tensor, which must precede it in the state.
            paths = self._tensor_paths
            by_path = {paths[key]: item for key, item in value.items() if key in paths}
            return {"kind": "by_parameter", "items": self.encode_items(by_path, path, is_strict)}
        return None

    def _store_tensor(self, tensor: Tensor) -> str:
        self.tensors[name := str(len(self.tensors))] = tensor
        return name


@final
class StateDecoder:
    """Restores an encoded state one entry at a time, in the order of encoding."""

    def __init__(self, encoded: bytes, device: torch.device) -> None:
        self._tensors = safetensors.torch.load(encoded)
        self._tree = json.loads(self._tensors[_TREE_KEY].numpy().tobytes())
        self._device = device
        self._restored_tensors: dict[str, Tensor] = {}

    def restore_entry(self, key: str, current: Any = None) -> Any:
        """Return an entry's saved value, restoring the objects within `current` in place."""
        if key not in self._tree:
            raise StateMismatchError(f"it has no entry {key!r}")
        return self._decode_value(self._tree[key], current, f"/{key!r}")

    def _decode_value(self, node: _Node, current: Any, path: str) -> Any:
        if not isinstance(node, dict):
            return node
        match node["kind"]:
            case "array":
                return self._tensors[node["name"]].numpy().copy()
            case "tensor":
                tensor = self._decode_tensor(self._tensors[node["name"]], current, path)
                return self._restored_tensors.setdefault(path, tensor)
            case "shared":
                return self._restored_tensors.get(node["path"], current)
            case "generator":
                current = current or np.random.default_rng()
                current.bit_generator.state = node["state"]
            case "dict":
                return self._decode_dict(node, current if isinstance(current, dict) else {}, path)
            case "by_parameter":
                return self._decode_parameter_dict(node["items"], path)
            case "object" if isinstance(current, nn.Module | Stateful):
                self._restore_object(node["items"], current, path)
            case type_name if type_name in _COLLECTION_TYPES:
                return self._decode_collection(type_name, node["items"], current, path)
        return current

    def _decode_items(
        self, nodes: Mapping[Any, _Node], current: Mapping[Any, Any], path: str
    ) -> dict[Any, Any]:
        return {
            key: self._decode_value(node, current.get(key), f"{path}/{key!r}")
            for key, node in nodes.items()
        }

    def _restore_object(
        self, nodes: dict[str, _Node], target: nn.Module | Stateful, path: str
    ) -> None:
        current = _get_state(target)
        if mismatched_keys := sorted(nodes.keys() ^ current.keys()):
            raise StateMismatchError(f"{path} has missing or unknown keys: {mismatched_keys}")
        state = self._decode_items(nodes, current, path)
        if not isinstance(target, nn.Module):
            target.load_state(state)
            return
        for key, buffer in state.items():
            if isinstance(buffer, Tensor) and buffer is not current[key]:  # Its shape has changed.
                owner, _, name = key.rpartition(".")
                setattr(target.get_submodule(owner), name, buffer)

    def _decode_dict(self, node: _Node, current: dict[Any, Any], path: str) -> dict[Any, Any]:
        nodes = dict(zip(node["keys"], node["values"], strict=True))
        restored = copy.copy(current)  # A `Counter` or a `defaultdict` keeps its type.
        restored.clear()
        for key, item in self._decode_items(nodes, current, path).items():
            restored[key] = item
        return restored

    def _decode_collection(
        self, type_name: str, nodes: list[_Node], current: Any, path: str
    ) -> Any:
        is_matching = type(current).__name__ == type_name and len(current) == len(nodes)
        current_items = dict(enumerate(current)) if is_matching else {}
        items = self._decode_items(dict(enumerate(nodes)), current_items, path)
        if is_matching and all(item is current_items[index] for index, item in items.items()):
            return current
        if isinstance(current, deque):
            return deque(items.values(), current.maxlen)
        return _COLLECTION_TYPES[type_name](items.values())

    def _decode_parameter_dict(self, nodes: dict[str, _Node], path: str) -> dict[Tensor, Any]:
        items = self._decode_items(nodes, {}, path).items()
        parameters = self._restored_tensors
        return {parameters[key]: _match_memory_layout(item, parameters[key]) for key, item in items}

    def _decode_tensor(self, saved: Tensor, current: Any, path: str) -> Tensor:
        signature = (saved.shape, saved.dtype)
        if isinstance(current, Tensor) and (current.shape, current.dtype) == signature:
            current.data.copy_(saved)
            return current
        if isinstance(current, nn.Parameter):
            raise StateMismatchError(f"{path} has the shape {tuple(saved.shape)}")
        return saved.to(self._device, copy=True)


def _get_state(value: nn.Module | Stateful) -> StateDict:
    if isinstance(value, nn.Module):
        return dict(value.state_dict(keep_vars=True))
    return value.get_state()


def _match_memory_layout(item: Any, parameter: Tensor) -> Any:
    """Fused optimiser kernels require moments with the strides of their parameter."""
    if isinstance(item, list):
        return [_match_memory_layout(element, parameter) for element in item]
    if isinstance(item, Tensor) and item.shape == parameter.shape:
        return torch.empty_like(parameter, dtype=item.dtype).copy_(item)
    return item
