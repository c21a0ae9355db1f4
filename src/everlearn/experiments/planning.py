"""Validates an experiment against the runs in its output directory. Writes nothing."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from everlearn.agent.serialization import has_saved_agent, read_checksum
from everlearn.core.errors import UsageError
from everlearn.envs.task import Task
from everlearn.experiments.code_changes import compute_digests, find_changed_code
from everlearn.experiments.directory import (
    DEFAULT_SCORE,
    ExperimentDirectory,
    RunResult,
    get_task_definition,
    parse_label,
)
from everlearn.experiments.experiment import Experiment, Variant
from everlearn.experiments.guidance import GUIDANCE_KEYS
from everlearn.experiments.job import Run, serialize_requests
from everlearn.training.checkpoints import has_checkpoint

# Requests omit these keys when they have these values.
_REQUEST_DEFAULTS = {"score": DEFAULT_SCORE, **dict.fromkeys(GUIDANCE_KEYS)}


class RunPlan(NamedTuple):
    """The runs to train, lowest seeds first, and the runs that `--redo` deletes beforehand."""

    runs: list[Run]
    redo_directories: set[Path]
    redo_records: list[RunResult]


def plan_runs(
    experiment: Experiment,
    tasks: Sequence[Task],
    output: ExperimentDirectory,
    redo: Collection[str],
) -> RunPlan:
    """Raise if the experiment conflicts with `output`. `redo` has method and variant names."""
    variants = {variant.label: variant for variant in experiment.variants}
    requests = {label: _build_request(experiment, variant) for label, variant in variants.items()}
    new_runs = [
        Run(variant, output.create_run_record(variant.name, variant.sweep, seed, requests[label]))
        for seed in experiment.seeds
        for label, variant in variants.items()
    ]
    target_directories = {output.get_run_directory(run.record) for run in new_runs}
    records, errors = output.scan_runs(target_directories)

    redo_records: list[RunResult] = []
    kept_records: list[RunResult] = []
    for record in records:
        is_redone = record.method in redo or record.request["method"] in redo
        (redo_records if is_redone else kept_records).append(record)
    redo_names = {*redo, *(v.name for v in experiment.variants if v.method in redo)}
    redo_parents = {
        output.get_run_directory(r.record).parent for r in new_runs if r.variant.name in redo_names
    }
    redo_directories = set(map(output.get_run_directory, redo_records))
    for directory, error in errors.items():
        if not (
            directory.parent in redo_parents or parse_label(directory).split(",")[0] in redo_names
        ):
            raise error
        redo_directories.add(directory)

    if experiment.start:
        _require_start_is_preserved(experiment.start, output, target_directories | redo_directories)
    for directory in (
        target_directories - set(map(output.get_run_directory, records)) - errors.keys()
    ):
        if (directory / "run.json").exists() or has_saved_agent(directory / "agent"):
            raise UsageError(
                f"{directory} contains an agent or a run.json that does not belong to that run, "
                "and training would overwrite it. Rename it, or choose another directory for --out."
            )
    digests = compute_digests(experiment, tasks)
    for record in kept_records:
        if completed := _get_completed_requests(record, output):
            variant = variants.get(record.label)
            reference = variant or experiment.variants[0]
            requested = [requests[reference.label], *serialize_requests(reference)]
            _require_same_requests([record.request, *completed], requested, variant, output)
            if changed := find_changed_code(record, digests[reference.method], completed, variant):
                raise _create_changed_code_error(changed, record, experiment, output)

    resumed = {(record.label, record.seed): record for record in kept_records if record.stages}
    runs = [Run(v, resumed.get((new.label, new.seed), new)) for v, new in new_runs]
    for run in runs:
        run.record.code_digests = digests[run.variant.method]
    return RunPlan(runs, redo_directories, redo_records)


def _build_request(experiment: Experiment, variant: Variant) -> dict[str, Any]:
    return {
        "method": variant.method,
        "recipe": experiment.recipe,
        "network": experiment.network,
        "episodes": experiment.episodes,
        "from": experiment.start and read_checksum(experiment.start),
        **({} if experiment.score == DEFAULT_SCORE else {"score": experiment.score}),
    }


def _require_start_is_preserved(
    start: Path, output: ExperimentDirectory, run_directories: Collection[Path]
) -> None:
    if output.is_in_checkpoints(start) or any(
        agent.exists() and agent.samefile(start)
        for agent in (directory / "agent" for directory in run_directories)
    ):
        raise UsageError(
            f"--from {start} is an agent that training in {output.path} would replace. Choose "
            "another directory for --out, or copy the agent elsewhere and pass the copy to --from."
        )


def _get_completed_requests(record: RunResult, output: ExperimentDirectory) -> list[dict[str, Any]]:
    """Return the requests of the stages that are finished or have a checkpoint."""
    requests = [stage.request for stage in record.stages]
    if record.under_way and has_checkpoint(
        output.get_checkpoint_directory(record.under_way["job"])
    ):
        requests += [record.under_way["request"], *record.under_way.get("jointly_with", ())]
    return requests


def _create_changed_code_error(
    changed: Sequence[str], record: RunResult, experiment: Experiment, output: ExperimentDirectory
) -> UsageError:
    message = (
        f"The code of {' and '.join(changed)} has changed since {record.label} ran in "
        f"{output.path}. Revert the edit, or choose another directory for --out."
    )
    if any(variant.name == record.method for variant in experiment.variants):
        message += (
            f" If the old results and agents are not needed, --redo {record.method} deletes them."
        )
    return UsageError(message)


def _require_same_requests(
    stored: list[dict[str, Any]],
    requested: list[dict[str, Any]],
    variant: Variant | None,
    output: ExperimentDirectory,
) -> None:
    """Compare the run's request and then each stage's. Further stages may be added."""
    ignored = ["code"]  # Compared by find_changed_code.
    if variant is None:  # A variant that this command omits need only have the same tasks.
        ignored += ["method", "settings", *GUIDANCE_KEYS]
        for requests in (stored, requested):
            requests[1:] = [
                request | {"task": get_task_definition(request)} for request in requests[1:]
            ]
    differences = [
        f"{key} was {old_value}, and is now {new_value}"
        for stored_request, new_request in zip(stored, requested, strict=False)
        for key, old_value in (_REQUEST_DEFAULTS | stored_request).items()
        if key not in ignored
        and old_value != (new_value := (_REQUEST_DEFAULTS | new_request).get(key))
    ]
    if len(stored) > len(requested):
        differences.append("it had more tasks")
    if differences:
        raise UsageError(
            f"{output.path} holds a different experiment: {differences[0]}. "
            "Choose another directory for --out."
        )
