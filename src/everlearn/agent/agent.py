"""The public `Agent`."""

import copy
import dataclasses
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Annotated, Any, NamedTuple, final, overload

import msgspec
import torch

from everlearn.agent import serialization
from everlearn.agent.guidance import GuidanceRequest
from everlearn.agent.inferring_policy import InferringPolicy
from everlearn.agent.open_stage import OpenStage
from everlearn.agent.policy import Policy
from everlearn.agent.requests import (
    CheckpointsLike,
    ResolvedRequest,
    create_external_transaction,
    learn_requests,
    resolve_joint_requests,
)
from everlearn.agent.serialization import AgentContents, AgentMetadata
from everlearn.agent.step_trainer import StepTrainer
from everlearn.agent.summary import Summary, summarize_layers
from everlearn.agent.task_record import count_critic_parameters
from everlearn.agent.task_registry import TaskLike, TaskRegistry
from everlearn.agent.transaction import AgentTransaction
from everlearn.backend import devices
from everlearn.core.default_dtype import use_float32
from everlearn.core.errors import UsageError
from everlearn.core.imports import format_reference, require_extra, resolve_reference
from everlearn.core.results import Stage
from everlearn.core.settings import Seed
from everlearn.core.validation import validate_value
from everlearn.envs.batched import BatchedEnv
from everlearn.envs.external import create_external_task
from everlearn.envs.placement import create_batched_env
from everlearn.envs.task import Task
from everlearn.methods.base import Method
from everlearn.methods.registry import DEFAULT_METHOD, find_method
from everlearn.networks.blueprint import BaseModel
from everlearn.networks.network import count_parameters
from everlearn.policies.actor import Actor
from everlearn.policies.preprocessor import Preprocessor
from everlearn.training.callbacks import Callback, ProgressFunction, resolve_callbacks
from everlearn.training.config import StageConfig, is_single_instance
from everlearn.training.env_model_fitting import fit_to_rollouts
from everlearn.training.evaluation import MAX_EVALUATION_ENVS, Evaluation, evaluate_policy
from everlearn.training.recipes import find_recipe

SettingsLike = Mapping[str, Any] | None
_EpisodeCount = Annotated[int, msgspec.Meta(ge=1, le=10**6)]


class TaskRequest(NamedTuple):
    """The arguments of one call of `Agent.learn`."""

    task: str | Task
    steps: int
    settings: Mapping[str, Any]
    teachers: Sequence[Any] = ()
    dataset: Any = None
    start_from: str | None = None

    @property
    def name(self) -> str:
        """The task's name."""
        return self.task if isinstance(self.task, str) else self.task.name


@final
class Agent:
    """Learns task after task, each with its own inputs and actions.

    Args:
        method: How tasks share weights: "grow", "learn-to-grow", "soft-module", "finetune",
            "scratch", "ewc", "packnet", "progressive", or your own subclass of `Method` (as a class
            or `module:Class`).
        recipe: "fast", or "paper" for the thesis's layers and settings.
        seed: The random seed. It determines the result for a given machine, device and settings.
        device: "cpu", "cuda", "cuda:N", or "auto", which starts on the CPU and moves to a GPU for
            the first call of `learn` that is large enough to gain from one.
        network: Your own base model: a function from a `TaskFormat` to a `Blueprint`, or its
            `module:name`.

    Attributes:
        method: The `Method` instance, which holds each task's network.
    """

    def __init__(
        self,
        method: str | type[Method] = DEFAULT_METHOD,
        recipe: str = "fast",
        seed: int = 0,
        device: str | torch.device = "auto",
        network: str | BaseModel | None = None,
    ) -> None:
        self.method = find_method(method)()
        self._chooses_device = device == "auto"
        initial_device = devices.find_device(device)
        default_model = find_recipe(recipe).model
        model = resolve_reference(network) if isinstance(network, str) else network or default_model
        if not callable(model):
            raise UsageError(f"network must be a function that returns a Blueprint, not {model!r}.")
        reference = network if isinstance(network, str | None) else format_reference(network)
        self._metadata = AgentMetadata(recipe, reference, validate_value("seed", seed, Seed), 0)
        self._registry = TaskRegistry(self._metadata, type(self.method), initial_device, model)
        self._active_transaction: AgentTransaction | None = None
        self._open_stage: OpenStage | None = None
        self._latest_cache_entry: Path | None = None

    @property
    def tasks(self) -> list[str]:
        """The names of the tasks learned so far, in order."""
        return list(self._get_current()._registry.records)

    @property
    def device(self) -> torch.device:
        """The device that the agent trains on."""
        return self._registry.device

    @property
    def recipe(self) -> str:
        """The recipe's name."""
        return self._metadata.recipe

    @property
    def stage_count(self) -> int:
        """The number of finished stages: one for each task of each call of `learn`."""
        return self._metadata.stages

    @property
    def parameter_count(self) -> int:
        """The number of parameters in all tasks' networks, with shared ones counted once."""
        return count_parameters(*self._get_current().method.networks.values())

    @property
    def critic_parameter_count(self) -> int:
        """The number of parameters in stored critics, which only further training uses."""
        return count_critic_parameters(self._get_current()._get_contents().task_records)

    @property
    def open_trainer(self) -> StepTrainer | None:
        """The result of `create_trainer`, until it is finished or no longer referenced."""
        stage = self._open_stage
        return stage.trainer_reference() if stage and stage.trainer_reference else None

    @overload
    def learn(
        self,
        task: TaskLike,
        steps: int,
        settings: SettingsLike = None,
        *,
        teachers: Sequence[Any] = (),
        dataset: Any = None,
        start_from: str | None = None,
        callbacks: Sequence[Callback] | Callback | None = None,
        on_progress: ProgressFunction | None = None,
        checkpoints: CheckpointsLike = None,
    ) -> Stage: ...

    @overload
    def learn(
        self,
        task: list[TaskLike] | tuple[TaskLike, ...],
        steps: int | Sequence[int],
        settings: SettingsLike | Sequence[Mapping[str, Any]] = None,
        *,
        callbacks: Sequence[Callback] | Callback | None = None,
        on_progress: ProgressFunction | None = None,
        checkpoints: CheckpointsLike = None,
    ) -> list[Stage]: ...

    @use_float32()
    def learn(
        self,
        task: Any,
        steps: Any,
        settings: Any = None,
        *,
        teachers: Sequence[Any] = (),
        dataset: Any = None,
        start_from: str | None = None,
        callbacks: Sequence[Callback] | Callback | None = None,
        on_progress: ProgressFunction | None = None,
        checkpoints: CheckpointsLike = None,
    ) -> Stage | list[Stage]:
        """Learn a new task, revisit a learned one, or continue the task of the previous call.

        After Ctrl-C or an error, the agent keeps what it has learned, as after `StopLearning`. It
        is rolled back if no update was made, the weights diverged, or `checkpoints` can resume.

        Args:
            task: A `Task`, an env id, a callable that makes an env, or a learned task's name. A
                list of them is learned jointly, and gives a list of stages.
            steps: The budget of env steps. Joint tasks share it evenly, or take one each.
            settings: Overrides of the recipe's settings. A revisit keeps earlier overrides. Joint
                tasks take one mapping for all, or one each.
            teachers: Policies that play some episodes and that the new one imitates until it is
                better: names of learned tasks, functions from an observation to an action,
                Stable-Baselines3 models, or instances of `Teacher`.
            dataset: Episodes to learn from too: a Minari dataset, its id, or a list of dicts with
                Minari's keys. With `steps=0`, the task is learned from them alone.
            start_from: The learned task that `grow` must start a new task from.
            callbacks: Instances of `Callback`, which receive metrics, episodes and evaluations.
            on_progress: Called about ten times a second. It may raise `StopLearning`, and may
                save, evaluate and export the current policy.
            checkpoints: A directory, or a `Checkpointing`. The same call on the same agent then
                resumes where it was stopped, or returns at once if it had finished.
        """
        self._require_idle("learn")  # It may finish an abandoned trainer's task.
        is_joint = isinstance(task, list | tuple)
        guidance = GuidanceRequest(teachers, dataset, start_from)
        if is_joint and not guidance.is_empty:
            raise UsageError("teachers, dataset and start_from need one task, not joint ones.")
        if is_joint:
            requests = resolve_joint_requests(self._registry, task, steps, settings)
        else:
            overrides = {} if settings is None else settings
            requests = [(self._registry.resolve_task(task), steps, overrides, guidance)]
        stages = learn_requests(
            {self: requests}, is_joint, resolve_callbacks(callbacks, on_progress), checkpoints
        )
        return stages if is_joint else stages[0]

    @use_float32()
    @torch.inference_mode(False)
    def create_trainer(
        self,
        name: str,
        observation_space: Any,
        action_space: Any,
        steps: int,
        settings: SettingsLike = None,
        *,
        teachers: Sequence[Any] = (),
        dataset: Any = None,
        start_from: str | None = None,
        callbacks: Sequence[Callback] | Callback | None = None,
        on_progress: ProgressFunction | None = None,
        **task_options: Any,
    ) -> StepTrainer:
        """Begin a stage on an env that the caller steps, such as a robot or a service.

        Until the trainer is finished, the agent can act, save, export and evaluate, but not learn
        or drop a task.

        Args:
            name: The task's name. A learned task with the same spaces is revisited or continued.
            observation_space: The Gymnasium space of the observations.
            action_space: The Gymnasium space of the actions.
            steps: The budget of env steps, which the schedules span.
            settings: As for `learn`. `envs` is 1, and `eval_every` is 0.
            teachers: As for `learn`.
            dataset: As for `learn`. Pretraining on it happens in this call.
            start_from: As for `learn`.
            callbacks: As for `learn`.
            on_progress: As for `learn`.
            **task_options: `max_episode_steps`, `observe`, `memory`, `success`, `action_mask`,
                `input_names`, `action_names` and `score_range`, as for `Task`.
        """
        self._require_idle("create_trainer")
        task = create_external_task(name, observation_space, action_space, task_options)
        guidance = GuidanceRequest(teachers, dataset, start_from)
        transaction = create_external_transaction(self, task, steps, settings, guidance)
        stage = OpenStage(transaction, resolve_callbacks(callbacks, on_progress), self._close_stage)
        self._active_transaction, self._open_stage = transaction, stage
        stage.begin_stage()
        trainer = StepTrainer(stage)
        stage.trainer_reference = weakref.ref(trainer)
        return trainer

    @use_float32()
    def check(self, visits: Iterable[TaskRequest]) -> list[StageConfig]:
        """Raise the `UsageError` that consecutive calls of `learn` would raise, without training.

        Args:
            visits: The `(task, steps, settings)` of each call, optionally followed by its
                `teachers`, `dataset` and `start_from`.
        """
        return self._registry.validate_requests(visits, self.method)

    @use_float32()
    def evaluate(
        self,
        task: str | Task,
        episodes: int = 10,
        seed: int = 0,
        *,
        env: TaskLike | None = None,
        cores: int = 0,
    ) -> Evaluation:
        """Run episodes with the greedy policy, and return their returns and lengths.

        Args:
            task: A learned task, or its name.
            episodes: The number of episodes.
            seed: Episode i starts from `reset(seed=seed + i)`.
            env: Another env with the same spaces: a `Task`, an env id, a callable that makes an
                env, or another learned task's name.
            cores: The CPU cores for env workers, or 0 for all. It never changes the result.
        """
        episodes = validate_value("episodes", episodes, _EpisodeCount)
        seed = validate_value("seed", seed, Seed)
        with self._open_envs(task, env, episodes, cores) as (task, envs, actor):
            return evaluate_policy(task, envs, actor, [0], episodes, first_episode=seed)[0]

    @overload
    def policy(self, task: str | Task) -> Policy: ...

    @overload
    def policy(self, task: None = None, *, action_space: Any = None) -> InferringPolicy: ...

    def policy(
        self, task: str | Task | None = None, *, action_space: Any = None
    ) -> Policy | InferringPolicy:
        """Return a copy of a task's current greedy policy, which needs no env.

        Args:
            task: A learned task, or its name. Without it, the policy infers the task.
            action_space: Without `task`, the env's action space. Only tasks that have it can act.
        """
        if task is None:
            _, method, records = self._get_current()._get_contents()
            return InferringPolicy(list(records.values()), method.networks, action_space)
        if action_space is not None:
            raise UsageError("action_space is for a policy that infers its task. Remove one.")
        return Policy(*self._get_policy_modules(task))

    @use_float32()
    def fit_env_model(self, task: str | Task, steps: int = 6_000, seed: int = 0) -> None:
        """Refit the model by which `policy()` identifies a task, from rollouts in the task's env.

        `learn` fits one from replay. Use this for a task that an earlier version has learned.

        Args:
            task: A learned task, or its name.
            steps: The env steps to take, with the stored policy and with random actions.
            seed: The seed of the episodes and of the random actions.
        """
        self._require_idle("fit_env_model")
        steps = validate_value("steps", steps, Annotated[int, msgspec.Meta(ge=100, le=200_000)])
        seed = validate_value("seed", seed, Seed)
        with self._open_envs(task, None, 1, 1) as (task, envs, actor):
            self._registry.get_record(task).env_model = fit_to_rollouts(envs, actor, steps, seed)

    @use_float32()
    def export(self, task: str | Task, file: str | os.PathLike[str]) -> None:
        """Write a task's greedy policy, scaling and memory as one ONNX file.

        Args:
            task: A learned task, or its name.
            file: The path of the ONNX file.
        """
        preprocessor, network = self._get_policy_modules(task)
        require_extra("onnx", "Export", "onnxscript")
        from everlearn.agent.export.env_mapping import read_env_mapping
        from everlearn.agent.export.onnx_writer import write_onnx

        record = self._get_current()._registry.get_record(task)
        mapping = read_env_mapping(record, lambda: self.task(task))
        write_onnx(preprocessor, network, mapping, Path(file).expanduser())

    def task(self, task: str | Task) -> Task:
        """Return a learned task, rebuilding it from its stored arguments if necessary.

        Args:
            task: A learned task, or its name.
        """
        registry = self._get_current()._registry
        registry.get_record(task)
        return registry.resolve_task(task)

    def summary(self) -> Summary:
        """Return, for each task and layer, whether it is reused, adapted or new, and its source."""
        current = self._get_current(is_storable=True)
        records = current._registry.records
        summary = summarize_layers(current.method, {name: r.layout for name, r in records.items()})
        summary.critic_parameters = {
            name: count_critic_parameters({name: record}) for name, record in records.items()
        }
        return summary

    def drop(self, task: str | Task) -> None:
        """Remove a task, and free the weights that only it used. No other task changes.

        Args:
            task: A learned task, or its name.
        """
        self._require_idle("drop")
        name = self._registry.get_record(task).name
        self.method.drop(name)
        del self._registry.records[name]

    def digest(self, task: str) -> str:
        """Return a hash of every tensor that a task's policy depends on.

        Args:
            task: The name of a learned task.
        """
        current = self._get_current()
        record = current._registry.get_record(task)
        return record.compute_digest(current.method.networks[record.name])

    @use_float32()
    def save(self, folder: str | os.PathLike[str], *, critics: bool = True) -> None:
        """Write the agent as safetensors and JSON, without code.

        Args:
            folder: The output directory. An agent that is saved there is replaced atomically.
            critics: Whether to include SAC's critics. Without them, the agent acts the same, and
                a revisit starts with new ones.
        """
        metadata, method, records = self._get_current(is_storable=True)._get_contents()
        if not critics:
            records = {n: dataclasses.replace(r, algorithm_state={}) for n, r in records.items()}
        serialization.save_agent(Path(folder).expanduser(), metadata, method, records.values())

    def _get_contents(self) -> AgentContents:
        return AgentContents(self._metadata, self.method, self._registry.records)

    def _get_current(self, is_storable: bool = False) -> "Agent":
        """Return this agent or, during `learn`, a snapshot that has the current policy."""
        if not (self._active_transaction and self._active_transaction.loop):
            return self
        metadata, method, records = self._active_transaction.create_snapshot(is_storable)
        snapshot = copy.copy(self)
        snapshot._metadata, snapshot.method, snapshot._active_transaction = metadata, method, None
        snapshot._registry = dataclasses.replace(self._registry, records=records)
        return snapshot

    def _close_stage(self) -> None:
        self._active_transaction = self._open_stage = None

    @contextmanager
    def _open_envs(
        self, task: str | Task, env: TaskLike | None, max_count: int, cores: int
    ) -> Iterator[tuple[Task, BatchedEnv, Actor]]:
        """Yield the task or else `env`, up to `max_count` instances of it, and the task's actor."""
        current = self._get_current()
        record = current._registry.get_record(task)
        actor = Actor([record.preprocessor], [current.method.networks[record.name]])
        task = current._registry.resolve_env(task, env)
        count = 1 if is_single_instance(task, record.overrides) else MAX_EVALUATION_ENVS
        with ExitStack() as resources:
            if self._active_transaction and (loop := self._active_transaction.loop):
                resources.enter_context(loop.release_single_instances())
            cores = cores or devices.count_available_cores()
            envs = create_batched_env(task, min(max_count, count), cores)
            resources.enter_context(closing(envs))
            resources.enter_context(devices.use_torch_threads(1))
            yield task, envs, actor

    def _require_idle(self, method_name: str) -> None:
        if self._open_stage and self._open_stage.trainer_reference and not self.open_trainer:
            self._open_stage.finish_stage()
        if self._open_stage:
            raise UsageError(
                f"{method_name}() cannot be called while a trainer is open. Call "
                "agent.open_trainer.finish() first."
            )
        if self._active_transaction is not None:
            raise UsageError(
                f"{method_name}() cannot be called while the agent is learning. Raise StopLearning "
                "in the callback, and call it after learn() has returned."
            )

    def _get_policy_modules(self, task: str | Task) -> tuple[Preprocessor, torch.nn.Module]:
        current = self._get_current()
        record = current._registry.get_record(task)
        if isinstance(task, Task):
            record.require_same_definition(task)
        return record.preprocessor, current.method.networks[record.name]

    def _create_transaction(self, requests: Iterable[ResolvedRequest]) -> AgentTransaction:
        resolved = [self._registry.resolve_request(*request, self.method) for request in requests]
        return AgentTransaction(self._get_contents(), resolved, self._latest_cache_entry)
