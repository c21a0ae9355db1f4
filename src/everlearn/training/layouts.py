"""Builds a task's layout from a base model, and validates its shapes."""

import dataclasses

import msgspec
import torch

from everlearn.core.errors import UsageError
from everlearn.core.formats import TaskFormat
from everlearn.core.validation import convert_to_builtins
from everlearn.networks.blueprint import BaseModel, Blueprint, Layout
from everlearn.networks.network import Network


def create_layout(task_format: TaskFormat, base_model: BaseModel) -> Layout:
    """Return the validated layout for `task_format`, the preprocessor's output format."""
    try:
        blueprint = base_model(task_format)
    except Exception as error:
        raise UsageError(f"The network function failed with {error!r}.") from error
    if not isinstance(blueprint, Blueprint):
        raise UsageError(f"The network must be an everlearn.Blueprint, not {type(blueprint)}.")
    input_names = [entry.name for entry in task_format.inputs]
    if set(blueprint.encoders) != set(input_names):
        raise UsageError(f"The network needs an encoder for each of {input_names}, and no others.")
    layout = Layout(task_format, blueprint)
    try:
        shape = _infer_output_shape(layout)
    except Exception as error:
        raise UsageError(f"The network's layers do not fit together: {error}.") from error
    if shape != (task_format.actions.count,):
        raise UsageError(
            f"The network's head gives {shape} for {task_format.actions.count} actions."
        )
    return layout


def _infer_output_shape(layout: Layout) -> tuple[int, ...]:
    encoders = layout.encoders.values()
    if len(layout.slots) < sum(map(len, encoders)) + len(layout.body):
        raise ValueError("two layers have the same name")
    for slot in layout.slots.values():  # Fail before training if a layer cannot be serialised.
        fields = msgspec.json.encode(convert_to_builtins(dataclasses.asdict(slot.layer)))
        msgspec.json.decode(fields, type=type(slot.layer))
    if len(encoders) > 1 and not all(encoders):
        raise ValueError("of several encoders, none may be empty")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        network = Network(layout, lambda slot: slot.layer.build()).eval()
        return tuple(network(layout.blank_inputs()).shape[1:])
