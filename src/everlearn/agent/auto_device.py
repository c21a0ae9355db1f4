"""`device="auto"`: moving an agent to a GPU for a call that is faster there."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from numbers import Real
from typing import TYPE_CHECKING

import torch

from everlearn.backend.devices import choose_gpu

if TYPE_CHECKING:
    from everlearn.agent.agent import Agent
    from everlearn.agent.requests import ResolvedRequest


@contextmanager
def move_to_faster_devices(
    requests: Mapping["Agent", Sequence["ResolvedRequest"]],
) -> Iterator[None]:
    """Move the agents that gain from a GPU, and move them back if the block raises."""
    with ExitStack() as rollback:
        for agent, agent_requests in requests.items():
            if gpu := _choose_agent_gpu(agent, agent_requests, len(requests)):
                rollback.callback(_move_agent, agent, agent.device)
                _move_agent(agent, gpu)
        yield
        rollback.pop_all()


def _choose_agent_gpu(
    agent: "Agent", requests: Sequence["ResolvedRequest"], agent_count: int
) -> torch.device | None:
    if not agent._chooses_device or agent.device.type != "cpu":
        return None
    # A user's method or base model may assume the CPU.
    is_built_in = type(agent.method).__module__.startswith("everlearn.")
    if not is_built_in or agent._metadata.network is not None:
        return None
    for task, steps, _, guidance in requests:
        population = agent_count if guidance.is_empty else 1
        if isinstance(steps, Real) and (gpu := choose_gpu(task.format, float(steps), population)):
            return gpu
    return None


@torch.inference_mode(False)
def _move_agent(agent: "Agent", device: torch.device) -> None:
    method, registry = agent.method, agent._registry
    registry.device = device
    method.tensors = {name: tensor.to(device) for name, tensor in method.tensors.items()}
    for name, record in registry.records.items():
        method.networks[name].to(device)
        record.preprocessor.to(device)
