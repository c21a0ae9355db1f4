"""An agent's learned tasks: lookup by name, and resolution of requests to learn one."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, final

import torch

from everlearn.agent.guidance import GuidanceRequest, resolve_guidance
from everlearn.agent.serialization import AgentMetadata
from everlearn.agent.task_record import TaskRecord
from everlearn.core.errors import UsageError, create_unknown_name_error
from everlearn.core.imports import resolve_saved_reference
from everlearn.envs.registry import find_spec
from everlearn.envs.task import Task
from everlearn.envs.wrappers import Env
from everlearn.methods.base import Method
from everlearn.networks.blueprint import BaseModel
from everlearn.policies.preprocessor import Preprocessor
from everlearn.training.config import PreviousTaskConfig, StageConfig, resolve_stage_config
from everlearn.training.continuation import Continuation, get_fixed_settings

TaskLike = str | Task | Callable[..., Env]
"""A `Task`, the name of a learned task, or anything that `Task` takes as its env."""


@final
@dataclasses.dataclass
class TaskRegistry:
    """The records of an agent's tasks, and what is needed to create new ones.

    Attributes:
        metadata: The agent's metadata, which names its recipe and base model.
        method_class: The class of the agent's method.
        device: The device of new preprocessors.
        base_model: The base model for new tasks, or None until a loaded agent first needs it.
        records: The learned tasks by name, in order of first visit.
        allowed_imports: The modules that stored references may import.
    """

    metadata: AgentMetadata
    method_class: type[Method]
    device: torch.device
    base_model: BaseModel | None
    records: dict[str, TaskRecord] = dataclasses.field(default_factory=dict)
    allowed_imports: frozenset[str] = frozenset()

    def get_record(self, task: TaskLike, hint: str = "The agent has not learned it.") -> TaskRecord:
        """Return the record of a learned task, or raise a `UsageError` that includes `hint`."""
        if not isinstance(task, str | Task):
            task = Task(task)
        name = task if isinstance(task, str) else task.name
        if name not in self.records:
            raise create_unknown_name_error("task", name, self.records, hint)
        return self.records[name]

    def resolve_task(self, task: TaskLike) -> Task:
        """Return a `Task`, which must match the record of its name if there is one."""
        if isinstance(task, str) and task in self.records:
            return self.records[task].restore_task(self.allowed_imports)
        if not isinstance(task, Task):
            task = Task(task)
            if task.name not in self.records and ":" not in task.name and isinstance(task.env, str):
                find_spec(task.env, other_names=self.records)
        return self.records[task.name].bind_task(task) if task.name in self.records else task

    def resolve_env(self, task: str | Task, env: TaskLike | None) -> Task:
        """Return the env that a learned task's policy acts in: `env`, or else the task's own."""
        if env is None:
            return self.resolve_task(task)
        record = self.get_record(task)
        if isinstance(task, Task):
            record.require_same_definition(task)
        if isinstance(env, str):
            env = self.resolve_task(env)
        # A changed env may have the name of a learned task, so it is not bound to a record.
        return record.read_changed_task(env if isinstance(env, Task) else Task(env))

    def resolve_request(
        self,
        task: Task,
        steps: int,
        overrides: Mapping[str, Any],
        guidance: GuidanceRequest,
        method: Method,
    ) -> tuple[TaskRecord, StageConfig]:
        """Validate a request. Return the task's record after the stage, and the stage's config."""
        record = self.records.get(task.name)
        config = resolve_stage_config(
            task,
            steps,
            overrides,
            recipe=self.metadata.recipe,
            method=self.method_class,
            basis=PreviousTaskConfig(
                record.layout,
                record.preprocessor,
                record.overrides,
                record.algorithm_state,
                record.continuation,
            )
            if record
            else self._get_base_model(),
            guidance=resolve_guidance(guidance, task, method, self.records),
        )
        if record:
            return dataclasses.replace(record, overrides=config.overrides), config
        return self._create_record(config), config

    def validate_requests(
        self, requests: Iterable[Sequence[Any]], method: Method
    ) -> list[StageConfig]:
        """Resolve consecutive requests on a copy of the registry, and return their configs."""
        records = {name: copy.copy(record) for name, record in self.records.items()}
        registry, configs = dataclasses.replace(self, records=records), []
        for task, steps, overrides, *guidance in requests:
            if isinstance(task, str):
                registry.get_record(task, hint="A task that is not a revisit needs an env.")
            record, config = registry.resolve_request(
                registry.resolve_task(task), steps, overrides, GuidanceRequest(*guidance), method
            )
            for other in records.values():
                other.continuation = None
            records[record.name] = record
            record.continuation = _predict_continuation(config)
            configs.append(config)
        return configs

    def _get_base_model(self) -> BaseModel:
        if self.base_model is None:
            reference = str(self.metadata.network)
            try:
                self.base_model = resolve_saved_reference(reference, self.allowed_imports)
            except UsageError as error:
                raise UsageError(f"{error} Or pass network= to load().") from None
        assert self.base_model is not None
        return self.base_model

    def _create_record(self, config: StageConfig) -> TaskRecord:
        task, is_fitted = config.task, config.settings.observation_scaling == "fitted"
        return TaskRecord(
            name=task.name,
            definition=task.definition,
            arguments=task.portable_arguments,
            layout=config.lesson.layout,
            preprocessor=Preprocessor(task.format, is_fitted, config.reservoir).to(self.device),
            options=config.lesson.options,
            overrides=config.overrides,
            task=task,
        )


def _predict_continuation(config: StageConfig) -> Continuation | None:
    """Return what the stage would leave to the next call, as far as its settings determine that."""
    if not (config.settings.continuation_megabytes and config.lesson.steps):
        return None
    previous = config.continuation
    return Continuation(
        step_count=config.lesson.steps + (previous.step_count if previous else 0),
        is_warm=previous.is_warm if previous else config.is_warm_revisit,
        fixed_settings=get_fixed_settings(config.settings),
    )
