"""Training several agents on one task."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from everlearn.agent.agent import Agent
from everlearn.agent.guidance import GuidanceRequest
from everlearn.agent.requests import (
    CheckpointsLike,
    broadcast_argument,
    learn_requests,
)
from everlearn.agent.task_registry import TaskLike
from everlearn.core.default_dtype import use_float32
from everlearn.core.errors import UsageError
from everlearn.core.results import Stage
from everlearn.training.callbacks import Callback, ProgressFunction, resolve_callbacks


@use_float32()
def learn_together(
    agents: Sequence[Agent],
    task: TaskLike,
    steps: int,
    settings: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    *,
    teachers: Sequence[Any] = (),
    dataset: Any = None,
    start_from: str | None = None,
    callbacks: Sequence[Callback] | Callback | None = None,
    on_progress: ProgressFunction | None = None,
    checkpoints: CheckpointsLike = None,
) -> list[Stage]:
    """Train several agents on one task, each on its own envs and from its own seed.

    The result is that of calling `learn` on each, up to rounding. Agents whose networks and
    settings are equal train as one batched population, which is far faster for small networks.

    Args:
        agents: Distinct agents.
        task: As for `Agent.learn`.
        steps: Each agent's budget.
        settings: The same for all, or a list with each agent's own.
        teachers: As for `Agent.learn`. With this or the next two, each agent trains alone.
        dataset: As for `Agent.learn`.
        start_from: As for `Agent.learn`.
        callbacks: As for `Agent.learn`. Their `index` is the agent's position in `agents`.
        on_progress: As for `Agent.learn`, with the mean of the agents' scores.
        checkpoints: As for `Agent.learn`.
    """
    if len(set(map(id, agents))) != len(agents):
        raise UsageError("Pass distinct agents.")
    dataset = list(dataset) if isinstance(dataset, Iterator) else dataset  # Each agent reads it.
    guidance = GuidanceRequest(teachers, dataset, start_from, dataset_cache={})
    requests, agent_settings = {}, broadcast_argument("settings", settings, len(agents))
    for agent, overrides in zip(agents, agent_settings, strict=True):
        agent._require_idle("learn")
        task = agent._registry.resolve_task(task)
        requests[agent] = [(task, steps, overrides, guidance)]
    return learn_requests(requests, False, resolve_callbacks(callbacks, on_progress), checkpoints)
