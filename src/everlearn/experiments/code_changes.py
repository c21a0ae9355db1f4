"""Detects edits to the user's envs, network, methods, teachers and datasets between commands."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from everlearn.core.imports import resolve_reference
from everlearn.envs.identity.code_digest import compute_code_digest
from everlearn.envs.task import Task
from everlearn.experiments.directory import CodeDigests, RunResult
from everlearn.experiments.experiment import Experiment, Variant
from everlearn.experiments.guidance import compute_guidance_digests, describe_guidance
from everlearn.methods.registry import compute_source_digest, find_method

# Digests hash bytecode, so they are comparable within one minor version only.
_PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"


def compute_digests(experiment: Experiment, tasks: Sequence[Task]) -> dict[str, CodeDigests]:
    """Return the digests of the code that each method runs with, by method."""
    shared = {f"env:{task.name}": task.code_digest for task in tasks}
    # All variants have the same teacher references and datasets.
    requests = experiment.variants[0].task_requests
    shared |= compute_guidance_digests(requests, {task.name: task for task in tasks})
    if experiment.network:
        shared["network"] = compute_code_digest(resolve_reference(experiment.network))
    return {
        method: {_PYTHON_VERSION: shared | {"method": compute_code_digest(find_method(method))}}
        for method in {variant.method for variant in experiment.variants}
    }


def find_changed_code(
    record: RunResult,
    current: CodeDigests,
    requests: Iterable[Mapping[str, Any]],
    variant: Variant | None,
) -> list[str]:
    """Describe what has been edited since `record` trained on the stored `requests`.

    `variant` is None if the command omits the record's variant, whose method is then not checked.
    """
    components: dict[str, str] = {}
    for request in requests:
        name = request["task"]["name"]
        components |= {f"env:{name}": f"the env of task {name!r}"} | describe_guidance(request)
    components["network"] = f"the network function {record.request['network']}"
    stored, digests = record.code_digests.get(_PYTHON_VERSION, {}), current[_PYTHON_VERSION]
    if variant:
        components["method"] = f"the method {variant.method}"
        # Versions up to 0.3.1 stored a digest of the method's whole file, and no other.
        if not record.code_digests and (file_digest := record.request.get("code")):
            stored = {"method": file_digest}
            digests = {"method": compute_source_digest(find_method(variant.method))}
    return [
        description
        for key, description in components.items()
        if key in stored and key in digests and stored[key] != digests[key]
    ]
