"""One call of `learn`: planning the stages, training them, and committing or rolling back."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from operator import methodcaller
from pathlib import Path
from typing import final

import torch
from msgspec.structs import replace
from torch import nn

from everlearn.agent import continuation_storage, migration, serialization, stage_cache
from everlearn.agent.serialization import AgentContents
from everlearn.agent.stage_cache import Checkpointing
from everlearn.agent.stage_key import compute_stage_key
from everlearn.agent.summary import get_layer_sources
from everlearn.agent.task_record import TaskRecord, count_critic_parameters
from everlearn.backend.optimizers import get_trainable_parameters
from everlearn.core import signals
from everlearn.core.results import Stage
from everlearn.methods.base import Plan
from everlearn.networks.network import count_parameters
from everlearn.policies.env_model import select_model
from everlearn.training.callbacks import Callback, dispatch_events
from everlearn.training.checkpoints import CheckpointManager
from everlearn.training.config import StageConfig, require_replay_memory
from everlearn.training.loop import TrainingLoop
from everlearn.training.stage_state import RngStream, StageState


class MissingTrainingStateError(Exception):
    """A call has to train, and the training state that it would continue from was deleted."""


@final
class AgentTransaction:
    """One agent's part of the call: a single task, or several that it learns jointly.

    Attributes:
        loop: The training loop, while the stages are in progress.
        latest_entry: The cache entry of the agent's latest call, if that call had one.
    """

    def __init__(
        self,
        contents: AgentContents,
        requests: Sequence[tuple[TaskRecord, StageConfig]],
        latest_entry: Path | None,
    ) -> None:
        """The metadata and the task records change only on `commit_stages`."""
        self.latest_entry = latest_entry
        self.loop: TrainingLoop | None = None
        self._metadata, self._method, self._task_records = contents
        self._updated_records = {record.name: record for record, _ in requests}
        preprocessors = {name: record.preprocessor for name, record in self._task_records.items()}
        for name in preprocessors.keys() & self._updated_records.keys():  # A revisit changes it.
            preprocessors[name] = copy.deepcopy(preprocessors[name])
        critics = {name: record.algorithm_state for name, record in self._task_records.items()}
        seed, stage_count = self._metadata.seed, self._metadata.stages
        self.stage_states = [
            StageState(
                config, self._method, record.preprocessor, preprocessors, critics, [seed, number]
            )
            for number, (record, config) in enumerate(requests, start=stage_count)
        ]
        for state in self.stage_states:
            state.arena.has_env = not state.config.is_external
        self._contents = contents
        self._configs = [config for _, config in requests]
        self._cache_entry: Path | None = None
        self._cached_stages: list[Stage] | None = None
        self._rollback = ExitStack()

    @property
    def is_cached(self) -> bool:
        """Whether the checkpoint directory holds the finished stages."""
        return self._cached_stages is not None

    @property
    def is_finished(self) -> bool:
        """Whether every stage has ended with a network to keep."""
        return all(state.stage for state in self.stage_states)

    def acquire_cache_entry(
        self, directory: Path, key_counts: Counter[str], locks: ExitStack
    ) -> None:
        """Lock the stages' key in the checkpoint directory, and look up their cached result.

        Args:
            directory: The checkpoint directory.
            key_counts: The keys of the call's earlier transactions. Identical agents share one.
            locks: Releases the lock at the end of the call.
        """
        key_counts[digest := compute_stage_key(self._contents, self._configs)] += 1
        key = f"{digest}-{key_counts[digest]}"
        locks.enter_context(stage_cache.lock_stage_key(directory, key))
        entry = stage_cache.get_entry_directory(directory, key)
        if not stage_cache.is_entry_complete(entry):
            legacy_entry = migration.find_legacy_stages(
                directory, self._contents, self._configs, key_counts[digest]
            )
            entry = legacy_entry or entry
        if stage_cache.is_entry_complete(entry):
            self._cached_stages = stage_cache.read_finished_stages(entry).stages
        self._cache_entry = entry
        for state in self.stage_states:
            state.checkpoint_key, state.is_cached = key, self.is_cached

    def begin_stages(self, is_joint: bool) -> None:
        """Let the method plan each stage, and record all that `roll_back` has to restore."""
        method, states = self._method, self.stage_states
        for name, record in self._task_records.items():
            if name not in self._updated_records:  # No replay outlives the start of another task.
                record.continuation = None
        self._rollback.callback(setattr, method, "tensors", copy.deepcopy(method.tensors))
        self._rollback.callback(setattr, method, "networks", dict(method.networks))
        with states[0].seed_torch(RngStream.BEGIN):
            for state in states:
                if state.config.is_new and (memory := state.preprocessor.memory):
                    memory.reservoir.initialize_weights(memory.settings)
            lessons = [state.lesson for state in states]
            plans = method.begin_jointly(lessons) if is_joint else [method.begin(lessons[0])]
        for state, plan in zip(states, plans, strict=True):
            state.plan, state.is_joint = plan, len(states) > 1
            networks = nn.ModuleList([plan.network.to(state.preprocessor.device).eval()])
            if type(plan) is not Plan:  # It may train other tasks' networks too.
                networks.extend(method.networks.values())
            buffers = (*networks.buffers(), *state.preprocessor.buffers())
            for tensor in (*get_trainable_parameters(networks), *buffers):
                self._rollback.callback(setattr, tensor, "data", tensor.detach().clone())

    def roll_back(self) -> None:
        """Restore the method and every weight to their state before `begin_stages`."""
        self._rollback.close()

    def create_snapshot(self, is_storable: bool) -> AgentContents:
        """Return the agent with the current policy of each stage. Training is unaffected.

        Args:
            is_storable: Whether to end the stages on a deep copy of the method, as saving requires.
                Otherwise the snapshot shares the networks that are being trained.
        """
        assert self.loop is not None
        trainers = {s: t for s in self.stage_states if (t := self.loop.find_task_trainer(s))}
        if not (trainers or self.is_finished):
            return self._contents
        method, records = copy.copy(self._method), self._task_records | self._collect_records()
        method.networks = dict(method.networks)
        memo = {
            id(part): part
            for s in trainers
            for part in (s.config, s.config.task, s.algorithm_state, s.teachers, s.known_critics)
        }
        for state, trainer in trainers.items():
            name = state.lesson.task
            if is_storable:
                trainer.finish_snapshot(state, snapshot := copy.deepcopy(state, memo))
                method, preprocessor = snapshot.method, snapshot.preprocessor
                records[name].algorithm_state = snapshot.algorithm_state
                records[name].env_model = select_model(records[name].env_model, snapshot.env_model)
            else:
                preprocessor, method.networks[name] = trainer.get_current_policy(state)
            records[name] = dataclasses.replace(records[name], preprocessor=preprocessor)
        stage_count = self._metadata.stages + len(self.stage_states)
        return AgentContents(replace(self._metadata, stages=stage_count), method, records)

    def cache_if_finished(self, keep_continuation: bool) -> None:
        """Save the finished agent, so that the same call returns at once."""
        if self._cache_entry and self.is_finished and not self.is_cached:
            metadata, method, records = self.create_snapshot(is_storable=True)
            serialization.save_agent(self._cache_entry, metadata, method, records.values())
            continuation_storage.save_continuations(self._cache_entry, records, keep_continuation)
            stage_cache.write_finished_stages(self._cache_entry, stages := self._collect_stages())
            self._cached_stages = stages

    def commit_stages(self) -> list[Stage]:
        """Add the learned or cached stages to the agent, and return their results."""
        if self._cache_entry and self._cached_stages and not self.is_finished:
            self._load_cached_agent(self._cache_entry)
            stages = self._cached_stages
        else:
            stages = self._collect_stages()
            self._task_records |= self._collect_records()
        self._metadata.stages += len(self.stage_states)
        self.loop, self.latest_entry = None, self._cache_entry
        return stages

    def _collect_records(self) -> dict[str, TaskRecord]:
        return {
            name: dataclasses.replace(
                record,
                algorithm_state=state.algorithm_state,
                continuation=state.continuation,
                env_model=select_model(record.env_model, state.env_model),
            )
            for (name, record), state in zip(
                self._updated_records.items(), self.stage_states, strict=True
            )
        }

    def _collect_stages(self) -> list[Stage]:
        method, stages = self._method, [state.stage for state in self.stage_states if state.stage]
        return [
            replace(
                stage,
                seconds=max(other.seconds for other in stages),
                parameters=count_parameters(*method.networks.values()),
                critic_parameters=count_critic_parameters(
                    self._task_records | self._collect_records()
                ),
                path=method.path(stage.task),
                sources=get_layer_sources(
                    method, stage.task, self._updated_records[stage.task].layout
                ),
                jointly_with=[other.task for other in stages if other is not stage],
            )
            for stage in stages
        ]

    def _load_cached_agent(self, directory: Path) -> None:
        _, method, records = serialization.load_agent(
            directory, self.stage_states[0].preprocessor.device
        )
        self._method.networks, self._method.tensors = method.networks, method.tensors
        current_records = self._task_records | self._updated_records
        for record in records:
            current = current_records[record.name]
            # `Agent.fit_env_model` changes no stage key, so the cached model may be outdated.
            fitted = record.env_model if record.name in self._updated_records else None
            self._task_records[record.name] = dataclasses.replace(
                record, task=current.task, env_model=select_model(current.env_model, fitted)
            )
        continuation_storage.load_continuations(directory, self._task_records)


def run_training(
    transactions: Sequence[AgentTransaction],
    is_joint: bool,
    callbacks: Sequence[Callback],
    checkpointing: Checkpointing | None,
) -> list[Stage]:
    """Train and commit the transactions, and return their stages."""
    states = [state for transaction in transactions for state in transaction.stage_states]
    require_replay_memory([state.config for state in states])
    if checkpointing is None:
        _train_or_roll_back(transactions, is_joint, TrainingLoop(states, callbacks, None))
        stages = [stage for transaction in transactions for stage in transaction.commit_stages()]
    else:
        with signals.defer_signals():
            stages = _train_with_checkpoints(transactions, is_joint, callbacks, checkpointing)
    results = enumerate(zip(stages, states, strict=True))
    dispatch_events(
        callbacks,
        [methodcaller("handle_stage_end", stage, i) for i, (stage, s) in results if s.stage],
    )
    return stages


def _train_with_checkpoints(
    transactions: Sequence[AgentTransaction],
    is_joint: bool,
    callbacks: Sequence[Callback],
    checkpointing: Checkpointing,
) -> list[Stage]:
    def cache_finished_stages() -> None:
        for transaction in transactions:
            transaction.cache_if_finished(checkpointing.keep_continuation)

    with ExitStack() as locks:
        key_counts: Counter[str] = Counter()
        for transaction in transactions:
            transaction.acquire_cache_entry(checkpointing.path, key_counts, locks)
        if not all(transaction.is_cached for transaction in transactions):
            migration.report_legacy_checkpoints(checkpointing.path)
        checkpoints = CheckpointManager(
            checkpointing.path, checkpointing.every, cache_finished_stages
        )
        states = [state for transaction in transactions for state in transaction.stage_states]
        _train_or_roll_back(transactions, is_joint, TrainingLoop(states, callbacks, checkpoints))
        try:
            if checkpointing.keep_finished:
                cache_finished_stages()
                checkpoints.discard_outdated()
                # Only now, because a population resumes with its finished agents too.
                for entry in filter(None, (t.latest_entry for t in transactions)):
                    continuation_storage.delete_training_states(entry)
        finally:  # On a full disk, the agent in memory still keeps what it has learned.
            stages = [stage for t in transactions for stage in t.commit_stages()]
        return stages


def _train_or_roll_back(
    transactions: Sequence[AgentTransaction], is_joint: bool, loop: TrainingLoop
) -> None:
    """After an error, an agent keeps the stages that could be ended, unless the call can resume."""
    configs = [state.config for t in transactions for state in t.stage_states]
    is_state_missing = any(config.continuation and not config.previous_state for config in configs)
    if is_state_missing and not all(transaction.is_cached for transaction in transactions):
        raise MissingTrainingStateError
    try:
        with torch.enable_grad():
            for transaction in transactions:
                transaction.loop = loop
                transaction.begin_stages(is_joint)
            loop.train_stages(is_joint)
    except BaseException:
        for transaction in transactions:
            if transaction.is_finished and not loop.can_resume:
                transaction.commit_stages()
            else:
                transaction.roll_back()
        raise
