"""Loading a saved agent."""

import os
from collections.abc import Iterable
from pathlib import Path

import torch

from everlearn.agent import serialization
from everlearn.agent.agent import Agent
from everlearn.backend import devices
from everlearn.core.default_dtype import use_float32
from everlearn.core.imports import import_module
from everlearn.networks.blueprint import BaseModel


@use_float32()
def load(
    folder: str | os.PathLike[str],
    device: str | torch.device = "auto",
    *,
    imports: Iterable[str] = (),
    network: str | BaseModel | None = None,
    seed: int | None = None,
) -> Agent:
    """Load a saved agent, which can act and continue learning.

    Args:
        folder: The directory that `Agent.save` wrote.
        device: As for `Agent`.
        imports: Modules, or `module:name`s, that you trust. Nothing else that the agent names is
            imported or called.
        network: The base model for new tasks, if the agent had one that `imports` cannot reach.
        seed: A seed for further learning, instead of the stored one.
    """
    allowed_imports = frozenset([imports] if isinstance(imports, str) else imports)
    for module in sorted(allowed_imports):
        import_module(module.partition(":")[0])
    metadata, method, records = serialization.load_agent(
        Path(folder).expanduser(), devices.find_device(device)
    )
    agent = Agent(
        type(method), metadata.recipe, metadata.seed if seed is None else seed, device, network
    )
    if network is None and metadata.network is not None:
        agent._registry.base_model, agent._metadata.network = None, metadata.network
    agent.method, agent._metadata.stages = method, metadata.stages
    agent._registry.records = {record.name: record for record in records}
    agent._registry.allowed_imports = allowed_imports
    return agent
