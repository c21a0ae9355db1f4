"""The key that identifies a call of `learn` in a checkpoint directory."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any

import msgspec
import safetensors.torch

from everlearn.agent.serialization import AgentContents
from everlearn.core.validation import convert_to_builtins
from everlearn.envs.identity.code_digest import compute_code_digest
from everlearn.methods.registry import get_method_name
from everlearn.networks.blueprint import Layout
from everlearn.training.config import StageConfig


def compute_stage_key(agent: AgentContents, configs: Sequence[StageConfig]) -> str:
    """Hash an agent and a request as canonical JSON, so that no internal name affects the key."""
    description = [compute_agent_key(agent, configs), *map(_describe_request, configs)]
    return hashlib.sha256(msgspec.json.encode(description, order="sorted")).hexdigest()[:16]


def compute_agent_key(agent: AgentContents, configs: Sequence[StageConfig]) -> str:
    """Hash an agent's state, and the user's code that it runs in the stages of `configs`."""
    metadata, method, task_records = agent
    description = {
        "agent": metadata,
        "method": [get_method_name(type(method)), compute_code_digest(type(method))],
        "tasks": [
            [name, record.compute_digest(method.networks[name]), bool(record.algorithm_state)]
            for name, record in task_records.items()
        ],
        "code": list(map(_compute_code_digests, configs)),
    }
    digest = hashlib.sha256(msgspec.json.encode(description, order="sorted"))
    for name in sorted(method.tensors):
        digest.update(
            safetensors.torch.save({name: method.tensors[name].detach().cpu().contiguous()})
        )
    return digest.hexdigest()


def _compute_code_digests(config: StageConfig) -> list[Any]:
    layer_types = [type(slot.layer) for slot in config.lesson.layout.slots.values()]
    return [config.task.code_digest, compute_code_digest(layer_types)]


def _describe_request(config: StageConfig) -> dict[str, Any]:
    task, lesson = config.task, config.lesson
    return {
        "task": [task.name, task.definition, task.success],
        "steps": [lesson.steps, config.continuation and config.continuation.step_count],
        "guidance": config.guidance.digest,
        "options": lesson.options,
        # The number of cores changes only rounding, so a stage may resume on another machine.
        "settings": dataclasses.replace(config.settings, cores=0),
        "overrides": {key: value for key, value in config.overrides.items() if key != "cores"},
        # A revisit's layout is fixed by the stored task.
        "network": config.is_new
        and [lesson.layout.format, describe_layout(lesson.layout), config.reservoir],
    }


def describe_layout(layout: Layout) -> list[Any]:
    """Return the label, class name and fields of each layer."""
    return [
        [label, type(slot.layer).__name__, convert_to_builtins(dataclasses.asdict(slot.layer))]
        for label, slot in layout.slots.items()
    ]
