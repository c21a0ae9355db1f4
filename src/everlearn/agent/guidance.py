"""Resolving `teachers`, `dataset` and `start_from`, and finding the stored tasks that can teach."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

from torch import nn

from everlearn.agent.task_record import TaskRecord
from everlearn.agent.teachers import create_user_teacher, find_teacher_view
from everlearn.core.env_step import RecordedEpisode
from everlearn.core.errors import UsageError, create_unknown_name_error, prefix_errors
from everlearn.envs.datasets import compute_dataset_digest, read_dataset
from everlearn.envs.registry import get_atari_game
from everlearn.envs.task import Task
from everlearn.methods.base import Method
from everlearn.policies.matching import FormatMatch
from everlearn.policies.teachers import StoredTeacher, TeacherPolicy
from everlearn.training.guidance import Guidance

MAX_TEACHERS = 16


class GuidanceRequest(NamedTuple):
    """The arguments of `learn` that give a task knowledge, as the user passed them.

    With a `dataset_cache`, the agents that share the request read and hash its dataset once.
    """

    teachers: Any = ()
    dataset: Any = None
    start_from: str | None = None
    dataset_cache: dict[object, tuple[list[RecordedEpisode], str]] | None = None

    @property
    def teacher_list(self) -> list[Any]:
        """The teachers, which may have been passed as one."""
        if isinstance(self.teachers, list | tuple):
            return list(self.teachers)
        return [] if self.teachers is None else [self.teachers]

    @property
    def is_empty(self) -> bool:
        """Whether nothing is given."""
        return not self.teacher_list and self.dataset is None and self.start_from is None


def resolve_guidance(
    request: GuidanceRequest, task: Task, method: Method, records: Mapping[str, TaskRecord]
) -> Guidance:
    """Validate `request`. A record without a network in `method` is checked by its format only."""
    teachers, digests = [], []
    with prefix_errors(f"Task {task.name!r}"):
        if len(request.teacher_list) > MAX_TEACHERS:
            raise UsageError(f"teachers may have at most {MAX_TEACHERS} entries.")
        for entry in request.teacher_list:
            if not isinstance(entry, str):
                teacher, digest = create_user_teacher(entry, task)
                teachers.append(teacher)
                digests.append(digest)
                continue
            record = _get_record(records, entry, "task in teachers")
            with prefix_errors(f"Teacher {entry!r}"):
                factory = _create_teacher_factory(task, record, method.networks)
            teachers += [factory()] if entry in method.networks else []
            digests.append(entry)
        if request.start_from is not None:
            _get_record(records, request.start_from, "task in start_from")
            _require_start_from(task, method, records)
        dataset, digest = _read_and_hash_dataset(request, task, repr([digests, request.start_from]))

    others = [record for record in list(records.values())[::-1] if record.name != task.name]
    # A task with the same kwargs is more likely to teach well.
    others.sort(key=lambda record: record.definition.get("kwargs") != task.definition.get("kwargs"))
    candidates = [
        record
        for record in others
        if task.name not in records
        and (record.name == request.start_from or _may_teach(record, task))
    ]
    return Guidance(
        teachers,
        dataset,
        request.start_from,
        digest,
        [record.name for record in others if _has_same_env(record, task)],
        cache(partial(_find_teacher_factories, task, candidates, dict(method.networks))),
    )


def _read_and_hash_dataset(
    request: GuidanceRequest, task: Task, prefix: str
) -> tuple[list[RecordedEpisode], str]:
    """Return the episodes, and the digest of the whole request."""
    if request.is_empty:
        return [], ""
    results = {} if request.dataset_cache is None else request.dataset_cache
    if (key := (task.format, prefix)) not in results:
        episodes = [] if request.dataset is None else read_dataset(request.dataset, task)
        results[key] = episodes, compute_dataset_digest(episodes, prefix)
    return results[key]


def _find_teacher_factories(
    task: Task, candidates: Sequence[TaskRecord], networks: Mapping[str, nn.Module]
) -> dict[str, Callable[[], TeacherPolicy]]:
    factories = {}
    for record in candidates:
        with suppress(UsageError):
            factories[record.name] = _create_teacher_factory(task, record, networks)
    return factories


def _get_record(records: Mapping[str, TaskRecord], name: Any, argument: str) -> TaskRecord:
    if not isinstance(name, str) or name not in records:
        hint = "The agent has not learned it."
        if str(name).endswith(".zip"):
            hint += " For a Stable-Baselines3 file, pass the loaded model in teachers."
        raise create_unknown_name_error(argument, name, records, hint)
    return records[name]


def _require_start_from(task: Task, method: Method, records: Mapping[str, TaskRecord]) -> None:
    if not method.accepts_start_from:
        raise UsageError(
            f'The method {method.name!r} does not take start_from. Use "grow", or pass the task '
            "in teachers."
        )
    if task.name in records:
        raise UsageError(
            "start_from applies to a new task, and this one is learned. Give it another name, or "
            "pass the source in teachers."
        )


def _create_teacher_factory(
    task: Task, record: TaskRecord, networks: Mapping[str, nn.Module]
) -> Callable[[], TeacherPolicy]:
    view = find_teacher_view(task, record.preprocessor)
    network = networks.get(record.name, nn.Identity())
    return partial(StoredTeacher, record.name, task.format, view, record.preprocessor, network)


def _has_same_env(record: TaskRecord, task: Task) -> bool:
    game = get_atari_game((record.arguments or {}).get("env"))
    is_same_game = game is not None and game == get_atari_game(task.env)
    return is_same_game or record.definition.get("env") == task.definition.get("env")


def _may_teach(record: TaskRecord, task: Task) -> bool:
    """Return whether a stored task's inputs and actions mean the same in the task's env."""
    old = record.preprocessor.format
    if any(
        record.definition.get(k) != task.definition.get(k) for k in ("shift_actions", "discretize")
    ):
        return False
    has_named_actions = bool(old.action_names and task.format.action_names)
    if not (has_named_actions or FormatMatch(task.format, old).has_same_actions):
        return False
    has_named_inputs = all(
        own.input_names or all(entry.path for entry in own.inputs) for own in (old, task.format)
    )
    return _has_same_env(record, task) or (has_named_inputs and not old.atari)
