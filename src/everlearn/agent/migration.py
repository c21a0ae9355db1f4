"""Reuse of the checkpoint directories of everlearn 0.3.1 and earlier. See docs/formats.md.

Their keys hashed `repr`s and default settings, and cannot be recomputed. A finished stage is
therefore matched by what its directory records.
"""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch
from msgspec.structs import replace

from everlearn.agent import serialization
from everlearn.agent.serialization import AgentContents
from everlearn.agent.stage_cache import STAGES_FILE, read_finished_stages
from everlearn.agent.stage_key import compute_agent_key, describe_layout
from everlearn.agent.task_record import TaskRecord, describe_spaces
from everlearn.core.errors import RunError, UsageError, UsageWarning
from everlearn.core.files import write_atomically
from everlearn.core.results import Stage
from everlearn.networks.blueprint import Layout
from everlearn.policies.memory import MEMORY_KEY
from everlearn.training.checkpoints import find_legacy_checkpoints
from everlearn.training.config import StageConfig

_LEGACY_FORMAT = 1
_BINDING_FILE = "binding.txt"
_REPORTED_FILE = "reported.txt"


class _LegacyEntry(NamedTuple):
    directory: Path
    stages: list[Stage]
    agent: AgentContents


def find_legacy_stages(
    directory: Path, agent: AgentContents, configs: Sequence[StageConfig], duplicate_number: int
) -> Path | None:
    """Return the legacy directory that holds the result of this call, if exactly one does.

    A legacy stage has no code digest. Its first use binds it to the current code and to `agent`.

    Args:
        directory: The checkpoint directory.
        agent: The agent before the call.
        configs: The requested stages.
        duplicate_number: The position, from 1, of `agent` among identical agents of the call.
    """
    stage_count = agent.metadata.stages
    entries = [
        entry
        for entry in _load_entries(directory, agent, stage_count + len(configs))
        if entry.directory.name.endswith(f"-{duplicate_number}")
        and _matches_requests(entry, agent, configs)
    ]
    if not entries:
        return None
    stored_agents = [entry.agent for entry in _load_entries(directory, agent, stage_count)]
    entries = [entry for entry in entries if _is_trained_from(entry, agent, stored_agents)]
    if len(entries) != 1:
        return None
    path, key = entries[0].directory / _BINDING_FILE, compute_agent_key(agent, configs).encode()
    if not path.exists():
        write_atomically(path, key)
    return path.parent if path.read_bytes() == key else None


def report_legacy_checkpoints(directory: Path) -> None:
    """Warn once about each unfinished stage that this version cannot resume."""
    paths = [p for p in find_legacy_checkpoints(directory) if not (p / _REPORTED_FILE).exists()]
    if paths:
        message = (
            "An earlier version of everlearn left an unfinished stage, which cannot be resumed and "
            f"starts again from step 0. Its checkpoint is unused: {', '.join(map(str, paths))}."
        )
        for path in paths:
            write_atomically(path / _REPORTED_FILE, message.encode())
        warnings.warn(message, UsageWarning, stacklevel=1)


def _load_entries(
    directory: Path, agent: AgentContents, stage_count: int
) -> Iterator[_LegacyEntry]:
    """Yield the legacy entries with this stage count, and `agent`'s method, recipe and seed."""
    metadata = replace(agent.metadata, stages=stage_count)
    for path in sorted(file.parent for file in directory.glob(f"learned-*/{STAGES_FILE}")):
        try:
            if serialization.read_metadata(path) != metadata:
                continue
            finished = read_finished_stages(path)
            if finished.format != _LEGACY_FORMAT:
                continue
            _, method, records = serialization.load_agent(path, torch.device("cpu"))
        except (UsageError, RunError):  # Another script's entry, whose classes may be undefined.
            continue
        if type(method) is type(agent.method):
            stored_agent = AgentContents(metadata, method, {task.name: task for task in records})
            yield _LegacyEntry(path, finished.stages, stored_agent)


def _matches_requests(
    entry: _LegacyEntry, agent: AgentContents, configs: Sequence[StageConfig]
) -> bool:
    if [stage.task for stage in entry.stages] != [config.task.name for config in configs]:
        return False
    for stage, config in zip(entry.stages, configs, strict=True):
        task, record = config.task, entry.agent.task_records[stage.task]
        expected = [_normalize_overrides(config.overrides), describe_spaces(task.format)]
        actual = [
            _normalize_overrides(record.overrides),
            describe_spaces(record.preprocessor.format),
        ]
        if config.is_new and record.arguments is not None:
            expected.append(task.success)
            actual.append(record.arguments.get("success"))
        # A recipe's layers may change in a release, so only a user's are compared.
        is_user_network = config.is_new and agent.metadata.network
        if is_user_network and not _matches_layout(record.layout, config.lesson.layout):
            return False
        if not (
            actual == expected
            and record.definition == task.definition
            and _matches_budget(stage, config.lesson.steps)
        ):
            return False
    return True


def _matches_layout(stored: Layout, requested: Layout) -> bool:
    """Compare the layers, except for the size of the memory vector, which depends on the recipe."""
    memory_sizes = tuple(
        entry.size
        for layout in (stored, requested)
        for entry in layout.format.inputs
        if entry.name == MEMORY_KEY
    )
    stored_layers, requested_layers = describe_layout(stored), describe_layout(requested)
    for (*_, stored_fields), (*_, fields) in zip(stored_layers, requested_layers, strict=False):
        for name in stored_fields.keys() & fields.keys():
            if (stored_fields[name], fields[name]) == memory_sizes:
                fields[name] = stored_fields[name]
    return stored_layers == requested_layers


def _matches_budget(stage: Stage, budget: int) -> bool:
    """Compare with the unrecorded budget, which capped the recorded `replay_size`."""
    settings: dict[str, Any] = stage.settings
    if max(stage.steps, settings["replay_size"]) > budget:
        return False
    is_solved = settings["stop_when_solved"] and stage.solved_episode is not None
    is_at_episode_limit = 0 < settings["max_episodes"] <= stage.episodes
    return budget in (stage.steps, settings["replay_size"]) or is_solved or is_at_episode_limit


def _is_trained_from(
    entry: _LegacyEntry, agent: AgentContents, stored_agents: Sequence[AgentContents]
) -> bool:
    """Return whether `agent` is the only available agent that `entry` can have started from."""
    trained_tasks = [stage.task for stage in entry.stages]

    def describe_tasks(contents: AgentContents) -> list[Any]:
        return [
            (name, record.definition, _normalize_overrides(record.overrides))
            for name, record in contents.task_records.items()
            if name not in trained_tasks
        ]

    expected_tasks = describe_tasks(entry.agent)
    if describe_tasks(agent) != expected_tasks:
        return False
    stored_agents = [other for other in stored_agents if describe_tasks(other) == expected_tasks]
    predecessors = [
        other
        for other in (agent, *stored_agents)
        if _has_same_frozen_tensors(other, entry.agent, trained_tasks)
    ] or stored_agents  # A user's plan may train every task's network.
    predecessor_keys = {compute_agent_key(other, []) for other in predecessors}
    return predecessor_keys == {compute_agent_key(agent, [])}


def _has_same_frozen_tensors(
    before: AgentContents, after: AgentContents, trained_tasks: Sequence[str]
) -> bool:
    """Compare the tensors that no task in `trained_tasks` uses, which a stage leaves unchanged."""

    def get_tensors(agent: AgentContents, record: TaskRecord) -> dict[str, torch.Tensor]:
        return dict(serialization.iterate_task_tensors(agent.method, [record]))

    trained_ids = {
        id(tensor)
        for name in trained_tasks
        for tensor in get_tensors(after, after.task_records[name]).values()
    }
    for name in after.task_records.keys() - trained_tasks:
        old_tensors = get_tensors(before, before.task_records[name])
        for key, tensor in get_tensors(after, after.task_records[name]).items():
            if id(tensor) not in trained_ids and not (
                key in old_tensors and torch.equal(old_tensors[key].cpu(), tensor)
            ):
                return False
    return True


def _normalize_overrides(overrides: dict[str, Any]) -> Any:
    """Return the overrides as JSON data, without `cores`, which only changes rounding."""
    return msgspec.json.decode(msgspec.json.encode(overrides | {"cores": 0}))
