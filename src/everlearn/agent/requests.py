"""Running the requests of one call of `learn`, for one agent or several."""

import dataclasses
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from everlearn.agent.auto_device import move_to_faster_devices
from everlearn.agent.guidance import GuidanceRequest
from everlearn.agent.stage_cache import Checkpointing
from everlearn.agent.task_record import TaskRecord
from everlearn.agent.task_registry import TaskLike, TaskRegistry
from everlearn.agent.transaction import AgentTransaction, MissingTrainingStateError, run_training
from everlearn.core.errors import UsageError, UsageWarning
from everlearn.core.results import Stage
from everlearn.core.validation import validate_value
from everlearn.envs.external import ExternalTask
from everlearn.envs.task import Task
from everlearn.methods.registry import require_joint_learning
from everlearn.training.callbacks import Callback

if TYPE_CHECKING:
    from everlearn.agent.agent import Agent

CheckpointsLike = str | os.PathLike[str] | Checkpointing | None
ResolvedRequest = tuple[Task, int, Mapping[str, Any], GuidanceRequest]


def resolve_joint_requests(
    registry: TaskRegistry, task_list: Sequence[TaskLike], steps: Any, settings: Any
) -> list[ResolvedRequest]:
    """Return one request per task of a joint call, with its share of `steps` and its settings."""
    require_joint_learning(registry.method_class)
    tasks = list(map(registry.resolve_task, task_list))
    if len({task.name for task in tasks}) < max(len(tasks), 1):
        raise UsageError("Joint learning needs one or more tasks, each with its own name.")
    if not isinstance(steps, list | tuple):
        total = validate_value("steps", steps, Annotated[int, msgspec.Meta(ge=len(tasks))])
        steps = [(total + index) // len(tasks) for index in range(len(tasks))]
    budgets = broadcast_argument("steps", steps, len(tasks))
    overrides = broadcast_argument("settings", settings, len(tasks))
    return [(*own, GuidanceRequest()) for own in zip(tasks, budgets, overrides, strict=True)]


def learn_requests(
    requests: Mapping["Agent", Sequence[ResolvedRequest]],
    is_joint: bool,
    callbacks: Sequence[Callback],
    checkpoints: CheckpointsLike,
) -> list[Stage]:
    """Train each agent on its requests, and return the stages in order."""
    with move_to_faster_devices(requests):
        transactions = {agent: agent._create_transaction(own) for agent, own in requests.items()}
    if not isinstance(checkpoints, Checkpointing | None):
        checkpoints = Checkpointing(checkpoints)
    try:
        for agent, transaction in transactions.items():
            agent._active_transaction = transaction
        return run_training(list(transactions.values()), is_joint, callbacks, checkpoints)
    except MissingTrainingStateError:
        pass
    finally:
        for agent, transaction in transactions.items():
            agent._active_transaction, agent._latest_cache_entry = None, transaction.latest_entry
    _discard_stateless_continuations(
        r for agent in requests for r in agent._registry.records.values()
    )
    return learn_requests(requests, is_joint, callbacks, checkpoints)


def _discard_stateless_continuations(records: Iterable[TaskRecord]) -> None:
    for record in records:
        if record.continuation and not record.continuation.state:
            record.continuation = None
            warnings.warn(
                "The previous call was loaded from a checkpoint directory that no longer has its "
                "replay and optimiser state, so this call revisits the task instead of continuing. "
                "Use an empty checkpoint directory to train both calls again.",
                UsageWarning,
                stacklevel=1,
            )


def create_external_transaction(
    agent: "Agent", task: ExternalTask, steps: int, settings: Any, guidance: GuidanceRequest
) -> AgentTransaction:
    """Validate the request of `create_trainer`. A new task is recorded without an env."""
    registry = agent._registry
    _discard_stateless_continuations(r for r in registry.records.values() if r.name == task.name)
    record, config = registry.resolve_request(
        registry.resolve_task(task),
        steps,
        {} if settings is None else settings,
        guidance,
        agent.method,
    )
    if config.is_new:
        definition = {k: v for k, v in record.definition.items() if k not in ("env", "kwargs")}
        record = dataclasses.replace(record, definition=definition, task=None)
    return AgentTransaction(agent._get_contents(), [(record, config)], agent._latest_cache_entry)


def broadcast_argument(name: str, value: Any, count: int) -> Sequence[Any]:
    """Return `count` values of the argument `name`, which is one value or a list of them."""
    if not isinstance(value, list | tuple):
        return [{} if value is None else value] * count
    if len(value) != count:
        raise UsageError(f"{name} has {len(value)} entries. Give one, or one for each of {count}.")
    return value
