"""The `teachers`, `dataset` and `start_from` of an experiment's tasks.

Requests hold `module:name` references, not objects, so that a job can be pickled.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import msgspec
from torch import nn

from everlearn.agent.agent import TaskRequest
from everlearn.agent.policy import Policy
from everlearn.agent.teachers import Teacher, create_user_teacher
from everlearn.core.errors import UsageError, create_unknown_name_error, prefix_errors
from everlearn.core.imports import resolve_reference
from everlearn.core.validation import validate_fields, validate_value
from everlearn.envs.datasets import compute_dataset_digest, read_dataset
from everlearn.envs.identity.code_digest import compute_code_digest
from everlearn.envs.task import Task
from everlearn.experiments.metrics import BASELINE_METHOD
from everlearn.methods.registry import find_method

GUIDANCE_KEYS = ("teachers", "dataset", "start_from")


class TeacherReference(msgspec.Struct, frozen=True, omit_defaults=True):
    """The arguments of `Teacher`, with the policy as `module:name`."""

    policy: str
    observe: str | list[str] | None = None


def parse_guidance(table: Mapping[str, Any], earlier_tasks: Collection[str]) -> dict[str, Any]:
    """Validate the `GUIDANCE_KEYS` of a task's table, and return them as `TaskRequest` fields."""
    entries = table.get("teachers", [])
    entries = entries if isinstance(entries, list) else [entries]
    dataset, start_from = (
        validate_value(key, table[key], str) if key in table else None
        for key in ("dataset", "start_from")
    )
    if start_from is not None and start_from not in earlier_tasks:
        hint = "It must name an earlier task."
        raise create_unknown_name_error("task in start_from", start_from, earlier_tasks, hint)
    teachers = tuple(_parse_teacher(entry, earlier_tasks) for entry in entries)
    return {"teachers": teachers, "dataset": dataset, "start_from": start_from}


def _parse_teacher(entry: object, earlier_tasks: Collection[str]) -> str | TeacherReference:
    if isinstance(entry, dict):
        if "policy" not in entry:
            raise UsageError('A table in teachers needs policy = "module:name".')
        return TeacherReference(**validate_fields(TeacherReference, entry, "key of a teacher"))
    if not isinstance(entry, str):
        raise UsageError(
            "An entry of teachers must be an earlier task's name, module:name or a table, "
            f"not {entry!r}."
        )
    if entry in earlier_tasks:
        return entry
    if ":" not in entry:
        hint = "It must name an earlier task, or have the form module:name."
        raise create_unknown_name_error("task in teachers", entry, earlier_tasks, hint)
    return TeacherReference(entry)


def filter_guidance(request: TaskRequest, method: str) -> TaskRequest:
    """Return `request` without the guidance that does not apply to `method`."""
    if method == BASELINE_METHOD:  # It must not transfer between tasks.
        request = request._replace(teachers=tuple(_list_teacher_references(request)))
    return request if find_method(method).accepts_start_from else request._replace(start_from=None)


def serialize_guidance(request: TaskRequest) -> dict[str, Any]:
    """Return the `GUIDANCE_KEYS` that `request` sets, as JSON data."""
    values = {key: getattr(request, key) for key in GUIDANCE_KEYS}
    return {
        key: msgspec.json.decode(msgspec.json.encode(value))
        for key, value in values.items()
        if value not in (None, ())
    }


def resolve_references(request: TaskRequest, dataset_cache: dict[str, Any]) -> TaskRequest:
    """Return `request` with the objects that it refers to. Datasets are loaded once per cache."""
    with prefix_errors(f"Task {request.name!r}"):
        teachers = [t if isinstance(t, str) else _resolve_teacher(t) for t in request.teachers]
        if request.dataset is not None and request.dataset not in dataset_cache:
            dataset_cache[request.dataset] = _load_dataset(request.dataset)
    return request._replace(teachers=teachers, dataset=dataset_cache.get(request.dataset))


def compute_guidance_digests(
    requests: Iterable[TaskRequest], tasks: Mapping[str, Task]
) -> dict[str, str | None]:
    """Return the digests of the teachers and datasets, by the keys of `describe_guidance`."""
    digests: dict[str, str | None] = {}
    for request in requests:
        task = tasks[request.name]
        for reference in _list_teacher_references(request):
            if (key := f"teacher:{task.name}:{reference.policy}") not in digests:
                digests[key] = _compute_teacher_digest(_resolve_teacher(reference), task)
        if request.dataset and (key := f"dataset:{task.name}:{request.dataset}") not in digests:
            digests[key] = _compute_dataset_digest(request.dataset, task)
    return digests


def describe_guidance(stored_request: Mapping[str, Any]) -> dict[str, str]:
    """Return a description of each teacher and dataset of a stored request, by digest key."""
    teachers = stored_request.get("teachers", ())
    references = [("teacher", entry["policy"]) for entry in teachers if isinstance(entry, dict)]
    if "dataset" in stored_request:
        references.append(("dataset", stored_request["dataset"]))
    task = stored_request["task"]["name"]
    return {f"{kind}:{task}:{name}": f"the {kind} {name}" for kind, name in references}


def _list_teacher_references(request: TaskRequest) -> list[TeacherReference]:
    return [entry for entry in request.teachers if isinstance(entry, TeacherReference)]


def _resolve_teacher(reference: TeacherReference) -> Teacher:
    target = resolve_reference(reference.policy)
    if isinstance(target, Teacher):
        return target if reference.observe is None else Teacher(target.policy, reference.observe)
    return Teacher(target, reference.observe)


def _load_dataset(dataset: str) -> Any:
    if ":" not in dataset:
        return dataset  # A Minari id.
    episodes = resolve_reference(dataset)
    if isinstance(episodes, Iterator):
        raise UsageError(f"dataset {dataset!r} is an iterator. Name a list or a function instead.")
    if callable(episodes):
        try:
            episodes = episodes()
            episodes = list(episodes) if isinstance(episodes, Iterator) else episodes
        except Exception as error:
            message = f"dataset {dataset!r} raised {type(error).__name__}: {error}"
            raise UsageError(message) from error
    if episodes is None:  # `learn` would train without a dataset.
        raise UsageError(f"dataset {dataset!r} gives None. It must give a list of episodes.")
    return episodes


def _compute_teacher_digest(teacher: Teacher, task: Task) -> str | None:
    if callable(teacher.policy) and not isinstance(teacher.policy, Policy | nn.Module):
        # Unlike the digest of `create_user_teacher`, this excludes the state that calls change.
        return f"{teacher.observe}:{compute_code_digest(teacher.policy)}"
    return create_user_teacher(teacher, task)[1]


def _compute_dataset_digest(dataset: str, task: Task) -> str | None:
    if ":" in dataset and callable(function := resolve_reference(dataset)):
        return compute_code_digest(function)  # Its episodes may differ between calls.
    return compute_dataset_digest(read_dataset(_load_dataset(dataset), task))[:16]
