"""The directory of a saved agent: versioned JSON and safetensors. See docs/formats.md."""

import dataclasses
import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import safetensors.torch
import torch
from torch import Tensor

from everlearn.agent.task_record import TaskRecord
from everlearn.core.errors import RunError, UsageError
from everlearn.core.files import (
    create_directory,
    lock_for_writing,
    read_versioned_json,
    remove_temporary_files,
    write_atomically,
    write_json,
)
from everlearn.core.formats import TaskFormat
from everlearn.core.imports import T, find_loaded_subclass, format_reference
from everlearn.core.settings import ReservoirSettings
from everlearn.core.validation import convert_to_builtins
from everlearn.methods.base import Method
from everlearn.methods.registry import METHODS, get_method_name
from everlearn.networks.blueprint import Blueprint, Layout
from everlearn.networks.layers import Conv, Dense, Head, Layer
from everlearn.policies.env_features import count_features
from everlearn.policies.env_model import EnvModel
from everlearn.policies.preprocessor import Preprocessor

AGENT_FORMAT = 3
_MANIFEST_FILE = "agent.json"
_WEIGHTS_PATTERN = r"weights-([0-9a-f]{12})\.safetensors"
_BUILT_IN_LAYERS: dict[str, type[Layer]] = {"conv": Conv, "dense": Dense, "head": Head}
_METHOD_TENSOR_PREFIX = "method/"

_StoredLayer = dict[str, Any]


class _StoredTask(msgspec.Struct):
    name: str
    definition: dict[str, str]
    arguments: dict[str, Any] | None
    format: TaskFormat
    network_format: TaskFormat
    encoders: dict[str, list[_StoredLayer]]
    trunk: list[_StoredLayer]
    head: _StoredLayer
    fitted_scaling: bool
    reservoir: ReservoirSettings | None
    options: dict[str, Any]
    overrides: dict[str, Any]
    description: Any


class AgentMetadata(msgspec.Struct):
    """An agent's constructor arguments and stage count."""

    recipe: str
    network: str | None
    seed: int
    stages: int


class AgentContents(NamedTuple):
    """The state of an agent that `learn` changes and `save` stores."""

    metadata: AgentMetadata
    method: Method
    task_records: dict[str, TaskRecord]


class _Manifest(msgspec.Struct):
    format: int
    method: str
    identity: AgentMetadata
    sha256: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
    tasks: list[_StoredTask]


def save_agent(
    directory: Path, metadata: AgentMetadata, method: Method, tasks: Iterable[TaskRecord]
) -> None:
    """Write an agent. An existing agent stays readable until the new one is complete."""
    tasks = list(tasks)
    other_tensors = {_METHOD_TENSOR_PREFIX + name: t for name, t in method.tensors.items()}
    other_tensors |= {
        _get_algorithm_prefix(index) + name: tensor
        for index, task in enumerate(tasks)
        for name, tensor in task.algorithm_state.items()
    }
    other_tensors |= {
        _get_env_model_prefix(index) + name: torch.from_numpy(array)
        for index, task in enumerate(tasks)
        for name, array in (task.env_model._asdict() if task.env_model else {}).items()
    }
    weights = safetensors.torch.save(
        {
            name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            for name, tensor in (*iterate_task_tensors(method, tasks), *other_tensors.items())
        }
    )
    manifest = _Manifest(
        AGENT_FORMAT,
        get_method_name(type(method)),
        metadata,
        hashlib.sha256(weights).hexdigest(),
        [_serialize_task(task, method) for task in tasks],
    )
    create_directory(directory)
    with lock_for_writing(directory / "agent"):
        previous_manifest = _read_manifest(directory) if has_saved_agent(directory) else None
        write_atomically(_get_weights_path(directory, manifest), weights)
        write_json(directory / _MANIFEST_FILE, manifest)
        if previous_manifest and previous_manifest.sha256 != manifest.sha256:
            _get_weights_path(directory, previous_manifest).unlink(missing_ok=True)
        _remove_orphaned_weights(directory, manifest)


def load_agent(
    directory: Path, device: torch.device
) -> tuple[AgentMetadata, Method, list[TaskRecord]]:
    """Read an agent, without importing or running anything that it names."""
    manifest, weights = _read_snapshot(directory)
    try:
        stored = safetensors.torch.load(weights)
        with torch.random.fork_rng(devices=[]):
            method = _find_class(manifest.method, METHODS, Method)()  # type: ignore[type-abstract]
            tasks = [_deserialize_task(task, method, device) for task in manifest.tasks]
        for name, tensor in iterate_task_tensors(method, tasks):
            if manifest.format < 3 and name.endswith("/senses/value_compression"):
                continue  # Earlier formats have linear outputs.
            if stored[name].shape != tensor.shape:
                raise ValueError(f"{name} has the wrong shape")
            tensor.data.copy_(stored.pop(name))
        for index, task in enumerate(tasks):
            prefix = _get_algorithm_prefix(index)
            names = [name for name in stored if name.startswith(prefix)]
            task.algorithm_state = {name.removeprefix(prefix): stored.pop(name) for name in names}
            task.env_model = _pop_env_model(stored, index, task.preprocessor.format)
        if unused := [name for name in stored if not name.startswith(_METHOD_TENSOR_PREFIX)]:
            raise ValueError(f"unexpected tensor {unused[0]}")
    except UsageError:
        raise
    except (LookupError, TypeError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
        raise RunError(
            f"{directory / _MANIFEST_FILE} does not match its weights: {error!r}."
        ) from error
    method.tensors = {
        name.removeprefix(_METHOD_TENSOR_PREFIX): t.to(device) for name, t in stored.items()
    }
    return manifest.identity, method, tasks


def read_metadata(directory: Path) -> AgentMetadata:
    """Read a saved agent's metadata without its weights."""
    return _read_manifest(directory).identity


def read_checksum(directory: Path) -> str:
    """Read the SHA-256 of a saved agent's weights."""
    return _read_manifest(directory).sha256


def has_saved_agent(directory: Path) -> bool:
    """Return whether `directory` holds a saved agent."""
    return (directory / _MANIFEST_FILE).is_file()


def _remove_orphaned_weights(directory: Path, manifest: _Manifest) -> None:
    """Delete the weights files, complete or partial, that interrupted saves left."""
    remove_temporary_files(directory, _WEIGHTS_PATTERN, locks=True)
    for path in set(directory.iterdir()) - {_get_weights_path(directory, manifest)}:
        match = re.fullmatch(_WEIGHTS_PATTERN, path.name)
        if not (match and path.is_file()):
            continue
        # A file whose name does not match its checksum belongs to the user.
        if hashlib.sha256(path.read_bytes()).hexdigest().startswith(match[1]):
            path.unlink()


def _read_snapshot(directory: Path) -> tuple[_Manifest, bytes]:
    """Read a manifest and its weights. It takes no lock, so `directory` may be read-only."""
    while True:
        version = _get_manifest_version(directory)
        manifest = _read_manifest(directory)
        path = _get_weights_path(directory, manifest)
        with suppress(FileNotFoundError):
            weights = path.read_bytes()
            if hashlib.sha256(weights).hexdigest() == manifest.sha256:
                return manifest, weights
        # A concurrent save deletes the weights only after it has replaced the manifest.
        if _get_manifest_version(directory) == version:
            raise RunError(f"{path} is missing or damaged: its checksum does not match.")


def _get_manifest_version(directory: Path) -> tuple[int, int] | None:
    """Identify the manifest file, not its content, which a later save may repeat."""
    if not has_saved_agent(directory):
        return None
    status = (directory / _MANIFEST_FILE).stat()
    return status.st_ino, status.st_mtime_ns


def _read_manifest(directory: Path) -> _Manifest:
    path = directory / _MANIFEST_FILE
    if not path.is_file():
        nested_manifest = next(directory.glob(f"*/seed-*/agent/{_MANIFEST_FILE}"), None)
        hint = f" Did you mean {nested_manifest.parent}?" if nested_manifest else ""
        raise UsageError(f"{directory} is not a saved agent: it has no {_MANIFEST_FILE}.{hint}")
    return read_versioned_json(path, _Manifest, AGENT_FORMAT)


def _get_algorithm_prefix(task_index: int) -> str:
    return f"{task_index}/algorithm/"


def _get_env_model_prefix(task_index: int) -> str:
    return f"{task_index}/env_model/"


def _pop_env_model(
    stored: dict[str, Tensor], task_index: int, task_format: TaskFormat
) -> EnvModel | None:
    names = [_get_env_model_prefix(task_index) + name for name in EnvModel._fields]
    if stored.keys().isdisjoint(names):
        return None
    model = EnvModel(*(stored.pop(name).numpy().copy() for name in names))
    model.validate_shapes(*count_features(task_format))
    return model


def _get_weights_path(directory: Path, manifest: _Manifest) -> Path:
    return directory / f"weights-{manifest.sha256[:12]}.safetensors"


def iterate_task_tensors(
    method: Method, tasks: Iterable[TaskRecord]
) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor once, named after the first task that uses it."""
    yielded_ids = set()
    for index, task in enumerate(tasks):
        for part, module in (
            ("senses", task.preprocessor),
            ("network", method.networks[task.name]),
        ):
            for name, tensor in module.state_dict(keep_vars=True).items():
                if id(tensor) not in yielded_ids:
                    yielded_ids.add(id(tensor))
                    yield f"{index}/{part}/{name}", tensor


def _serialize_task(task: TaskRecord, method: Method) -> _StoredTask:
    def serialize_layer(layer: Layer) -> _StoredLayer:
        built_in = (
            name for name, layer_class in _BUILT_IN_LAYERS.items() if layer_class is type(layer)
        )
        return {
            "type": next(built_in, format_reference(type(layer))),
            "fields": convert_to_builtins(dataclasses.asdict(layer)),
        }

    blueprint = task.layout.blueprint
    return _StoredTask(
        name=task.name,
        definition=task.definition,
        arguments=task.arguments,
        format=task.preprocessor.format,
        network_format=task.layout.format,
        encoders={
            name: list(map(serialize_layer, layers)) for name, layers in blueprint.encoders.items()
        },
        trunk=list(map(serialize_layer, blueprint.trunk)),
        head=serialize_layer(blueprint.head),
        fitted_scaling=task.preprocessor.fitted,
        reservoir=task.preprocessor.memory.settings if task.preprocessor.memory else None,
        options=msgspec.to_builtins(task.options),
        overrides=task.overrides,
        description=method.describe(task.name),
    )


def _deserialize_task(task: _StoredTask, method: Method, device: torch.device) -> TaskRecord:
    def deserialize_layer(stored: _StoredLayer) -> Layer:
        layer_class = _find_class(stored["type"], _BUILT_IN_LAYERS, Layer)  # type: ignore[type-abstract]
        return msgspec.convert(stored["fields"], layer_class)

    encoders = {
        name: list(map(deserialize_layer, layers)) for name, layers in task.encoders.items()
    }
    layout = Layout(
        task.network_format,
        Blueprint(encoders, list(map(deserialize_layer, task.trunk)), deserialize_layer(task.head)),
    )
    options = msgspec.convert(task.options, method.Options)
    method.networks[task.name] = method.rebuild(layout, options, task.description).to(device).eval()
    preprocessor = Preprocessor(task.format, task.fitted_scaling, task.reservoir).to(device)
    return TaskRecord(
        task.name, task.definition, task.arguments, layout, preprocessor, options, task.overrides
    )


def _find_class(name: str, built_in: Mapping[str, type[T]], base: type[T]) -> type[T]:
    return built_in[name] if name in built_in else find_loaded_subclass(base, name)
