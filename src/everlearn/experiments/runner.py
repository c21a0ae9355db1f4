"""Validates an experiment, then trains the runs that its output directory lacks."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from everlearn.core.errors import create_unknown_name_error
from everlearn.core.imports import require_extra
from everlearn.experiments.directory import ExperimentDirectory, RunResult
from everlearn.experiments.executors import execute_jobs
from everlearn.experiments.experiment import Experiment
from everlearn.experiments.guidance import resolve_references
from everlearn.experiments.job import Job, JobProgress
from everlearn.experiments.metrics import Metrics, compute_metrics
from everlearn.experiments.planning import plan_runs
from everlearn.experiments.removal import remove_runs
from everlearn.experiments.scheduling import schedule_runs
from everlearn.networks.blueprint import Slot
from everlearn.training.config import StageConfig
from everlearn.training.guidance import Guidance

if TYPE_CHECKING:
    from everlearn.experiments.cluster.client import Cluster


class ExperimentResult(NamedTuple):
    """The contents of the output directory, and the error of each failed job."""

    runs: list[RunResult]
    metrics: Metrics
    results_path: Path
    failures: dict[str, Exception]


def run_experiment(
    experiment: Experiment,
    output_directory: Path,
    jobs: int | None,
    report: Callable[[JobProgress], None],
    redo: Sequence[str] = (),
    scheduler: str | None = None,
) -> ExperimentResult:
    """Train in `jobs` processes: by default as many as cores and memory allow.

    The runs of the methods named in `redo` are deleted once all checks have passed. With the
    address of a Dask `scheduler`, its workers do the training.
    """
    # A cluster's workers may have GPUs where this machine has none.
    local_experiment = replace(experiment, device="cpu") if scheduler else experiment
    configs_by_variant = _check_variants(local_experiment)
    stage_configs = [config for configs in configs_by_variant for config in configs]
    variants = [
        replace(variant, later_stage_counts=_count_later_stages(configs))
        for variant, configs in zip(experiment.variants, configs_by_variant, strict=True)
    ]
    experiment = replace(experiment, variants=variants)
    names = {name for variant in experiment.variants for name in (variant.name, variant.method)}
    for name in set(redo) - names:
        raise create_unknown_name_error("method to redo", name, sorted(names))
    directory = ExperimentDirectory(output_directory)
    failures = {}
    with directory.acquire_lock(), _open_cluster(scheduler, output_directory) as cluster:
        plan = plan_runs(experiment, [config.task for config in stage_configs], directory, redo)
        remove_runs(directory, plan.redo_directories, plan.redo_records)
        workers = cluster.workers if cluster else None
        groups, process_count = schedule_runs(
            experiment, plan.runs, stage_configs, jobs, directory, workers
        )
        cpu_experiment = replace(experiment, device="cpu")
        scheduled_jobs = [
            Job(
                experiment if allows_gpu or experiment.device != "auto" else cpu_experiment,
                runs,
                directory,
                cores,
            )
            for runs, cores, allows_gpu in groups
        ]
        completions = (
            cluster.execute_jobs(scheduled_jobs, jobs, report)
            if cluster
            else execute_jobs(scheduled_jobs, process_count, report)
        )
        try:
            for job, error in completions:
                if error is not None:
                    failures[job.label] = error
                    with suppress(OSError):  # The job may have failed because the disk is full.
                        for run in job.runs:
                            directory.mark_failed(run.record)
        finally:
            records = directory.read_all_runs([variant.label for variant in experiment.variants])
            metrics = _write_results(directory, records)
    return ExperimentResult(
        [run for run in records if run.stages], metrics, directory.results_path, failures
    )


def _check_variants(experiment: Experiment) -> list[list[StageConfig]]:
    """Validate every variant's requests, and return the configs of each variant's stages."""
    dataset_cache: dict[str, Any] = {}
    return [
        [
            replace(config, guidance=Guidance())  # Each holds its own copy of the dataset.
            for config in experiment.create_initial_agent(variant, seed=0).check(
                [resolve_references(request, dataset_cache) for request in variant.task_requests]
            )
        ]
        for variant in experiment.variants
    ]


def _count_later_stages(configs: Sequence[StageConfig]) -> list[dict[str, int]]:
    """Return `Method.later_stage_counts` for each stage. A continuing stage is not counted."""
    stage_counts: Counter[Slot] = Counter()
    counts_by_stage = []
    for config in reversed(configs):
        slots = config.lesson.layout.slots
        counts_by_stage.append({label: stage_counts[slot] for label, slot in slots.items()})
        if not config.lesson.is_continuation:
            stage_counts.update(slots.values())
    return counts_by_stage[::-1]


def _open_cluster(
    scheduler: str | None, output_directory: Path
) -> AbstractContextManager["Cluster | None"]:
    if scheduler is None:
        return nullcontext()
    require_extra("dask", "--scheduler", "distributed")
    from everlearn.experiments.cluster.client import connect_to_cluster

    return connect_to_cluster(scheduler, output_directory)


def _write_results(directory: ExperimentDirectory, runs: list[RunResult]) -> Metrics:
    metrics = None
    try:
        metrics = compute_metrics(runs)
    finally:  # The runs are written even if `compute_metrics` is interrupted.
        directory.write_results([run for run in runs if run.stages], metrics)
    return metrics
