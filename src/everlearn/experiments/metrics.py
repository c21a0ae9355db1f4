"""Each variant's metrics over its seeds. See docs/metrics.md."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from math import inf, nan
from operator import attrgetter
from statistics import median
from typing import Any, Literal, final

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from everlearn.experiments.directory import DEFAULT_SCORE, RunResult, ScoreKind, group_by_label
from everlearn.experiments.intervals import (
    Estimate,
    clip_interval,
    estimate_means,
    estimate_proportion,
    estimate_values,
)
from everlearn.experiments.missing_metrics import Baseline, record_missing_reasons
from everlearn.experiments.scores import (
    FloatArray,
    ScoreRange,
    TaskMeasures,
    compute_score_ranges,
    find_first_stages,
    group_joint_stages,
    measure_tasks,
)

BASELINE_METHOD = "scratch"
# A baseline whose AUC is nearer to 1 leaves no headroom, and the ratio would amplify noise.
_MIN_HEADROOM = 0.01
_MEASURE_NAMES = [field.name for field in fields(TaskMeasures)]
_BOUNDS = {
    "auc": (0.0, 1.0),
    "success_rate": (0.0, 1.0),
    "training_success": (0.0, 1.0),
    "parameters": (0.0, inf),
    "critic_parameters": (0.0, inf),
    "seconds": (0.0, inf),
}
_SUCCESS_BOUNDS = {"final_performance": (0.0, 1.0), "forgetting": (-1.0, 1.0)}


class TaskMetrics(msgspec.Struct, kw_only=True):
    """A variant's metrics on one task. Undefined metrics are None."""

    final_return: Estimate | None
    final_performance: Estimate | None
    forgetting: Estimate | None
    auc: Estimate | None
    forward_transfer: Estimate | None = None
    success_rate: Estimate | None
    training_success: Estimate | None = None
    """The success rate of the last training episodes. None unless `score` is success."""
    solved: Estimate | None
    """The fraction of seeds that solved the task in its first stage."""
    solved_episode: float | None
    """The median over seeds, where a seed that did not solve the task counts as infinite."""
    parameters: Estimate | None
    """The number of parameters that the task's stages added."""
    seconds: Estimate | None
    missing: dict[str, str] = {}
    """The reason for each metric that is None."""


class VariantMetrics(msgspec.Struct, kw_only=True):
    """A variant's metrics over its scored stages."""

    method: str
    sweep: dict[str, Any]
    stages: int
    """The maximum number of scored stages among its runs."""
    seeds: list[int]
    """The seeds with that many scored stages. The metrics include only these."""
    final_performance: Estimate | None
    forgetting: Estimate | None
    forward_transfer: Estimate | None = None
    baseline: str | None = None
    """The label of the variant that forward transfer is measured against."""
    training_success: Estimate | None = None
    parameters: Estimate | None
    critic_parameters: Estimate | None = None
    """The size of the stored critics, which `parameters` excludes. None if there are none."""
    seconds: Estimate | None
    missing: dict[str, str] = {}
    """The reason for each metric that is None."""
    tasks: dict[str, TaskMetrics]


class IncompleteRun(msgspec.Struct):
    """A run that failed, has not started, or has not reached the end of the task sequence."""

    variant: str
    seed: int
    status: Literal["failed", "unfinished"]
    stages: int
    """The number of its scored stages."""
    included: bool
    """Whether its variant's metrics include it, because no other seed has more scored stages."""


class Metrics(msgspec.Struct):
    """The `metrics` of results.json."""

    score_ranges: dict[str, ScoreRange]
    variants: dict[str, VariantMetrics]
    """By label."""
    incomplete_runs: list[IncompleteRun]
    score: ScoreKind = DEFAULT_SCORE


def compute_metrics(runs: Sequence[RunResult], origins: Mapping[str, str] | None = None) -> Metrics:
    """Compute the metrics of runs with the same tasks. `origins` maps labels to directories."""
    ranges = compute_score_ranges(runs)
    variants = [
        _VariantStatistics(complete_runs, ranges, (origins or {}).get(label))
        for label, variant_runs in group_by_label(runs).items()
        if (complete_runs := select_most_complete_runs(variant_runs))
    ]
    baselines = [v for v in variants if v.run.request.get("method") == BASELINE_METHOD]
    for variant in variants:
        baseline = variant.compute_forward_transfer(baselines)
        record_missing_reasons(variant.metrics, variant.run, ranges, baseline)
    metrics = {variant.run.label: variant.metrics for variant in variants}
    score = variants[0].run.score if variants else DEFAULT_SCORE
    return Metrics(ranges, metrics, _find_incomplete_runs(runs, metrics), score)


def select_most_complete_runs(runs: Iterable[RunResult]) -> list[RunResult]:
    """Return the runs with the most scored stages, truncated to those stages."""
    scored = [msgspec.structs.replace(r, stages=r.stages[: _count_scored_stages(r)]) for r in runs]
    max_stage_count = max((len(run.stages) for run in scored), default=0)
    return [run for run in scored if run.stages and len(run.stages) == max_stage_count]


def _count_scored_stages(run: RunResult) -> int:
    return max((index + 1 for index, stage in enumerate(run.stages) if stage.returns), default=0)


def _find_incomplete_runs(
    runs: Sequence[RunResult], variants: Mapping[str, VariantMetrics]
) -> list[IncompleteRun]:
    expected_count = max([1, *(len(run.stages) for run in runs)])
    return [
        IncompleteRun(
            variant=run.label,
            seed=run.seed,
            status="failed" if run.failed else "unfinished",
            stages=stage_count,
            included=run.label in variants and stage_count == variants[run.label].stages,
        )
        for run in runs
        if (stage_count := _count_scored_stages(run)) < expected_count or run.under_way
    ]


@final
class _VariantStatistics:
    """A variant's metrics, with the per-seed AUCs that forward transfer needs."""

    def __init__(
        self, runs: Sequence[RunResult], ranges: Mapping[str, ScoreRange], origin: str | None
    ) -> None:
        runs = sorted(runs, key=attrgetter("seed"))  # Forward transfer pairs rows by seed.
        self.run, self.origin = runs[0], origin
        measured = [measure_tasks(run, ranges) for run in runs]
        tasks, get_row = list(measured[0]), attrgetter(*_MEASURE_NAMES)
        # Seeds by tasks by measures.
        table = np.array([[get_row(m.get(t) or TaskMeasures()) for t in tasks] for m in measured])
        by_measure = dict(zip(_MEASURE_NAMES, np.moveaxis(table, -1, 0), strict=True))
        self.areas = dict(zip(tasks, by_measure["auc"].T, strict=True))
        first_stages = [find_first_stages(run) for run in runs]
        self.first_stages = first_stages[0]

        totals: dict[str, ArrayLike] = {
            "final_performance": _average_over_tasks(by_measure["final_performance"]),
            "forgetting": _average_over_tasks(by_measure["forgetting"]),
            "training_success": _average_over_tasks(by_measure["training_success"]),
            "parameters": [run.stages[-1].parameters for run in runs],
            "seconds": [
                sum(joint_stages[0].seconds for joint_stages in group_joint_stages(run.stages))
                for run in runs
            ],
        }
        if any(critic_counts := [run.stages[-1].critic_parameters for run in runs]):
            totals["critic_parameters"] = critic_counts
        columns = np.column_stack([*totals.values(), table.reshape(len(runs), -1)])
        estimates = iter(estimate_means(columns))

        bounds = _BOUNDS | (_SUCCESS_BOUNDS if self.run.score == "success" else {})

        def take_estimates(names: Iterable[str]) -> dict[str, Any]:
            return {name: clip_interval(next(estimates), *bounds.get(name, ())) for name in names}

        overall = take_estimates(totals)
        per_task = {}
        for task, solved in zip(tasks, by_measure["solved"].T, strict=True):
            task_estimates = take_estimates(_MEASURE_NAMES) | {
                "solved": estimate_proportion(solved)
            }
            episode = median((task in v and v[task].solved_episode) or inf for v in first_stages)
            per_task[task] = TaskMetrics(
                **task_estimates, solved_episode=episode if episode < inf else None, missing={}
            )
        self.metrics = VariantMetrics(
            method=self.run.method,
            sweep=self.run.sweep,
            stages=len(self.run.stages),
            seeds=[run.seed for run in runs],
            tasks=per_task,
            **overall,
        )

    def compute_forward_transfer(
        self, baselines: Sequence["_VariantStatistics"]
    ) -> Baseline | None:
        """Fill in forward transfer, on the tasks where it is defined, and return the baseline."""
        baseline = min(
            (other for other in baselines if self._find_comparable_tasks(other)),
            key=lambda b: (b.origin != self.origin, not b.run.method.endswith(BASELINE_METHOD)),
            default=None,
        )
        if baseline is None:
            return None
        comparison = Baseline(baseline.metrics, self._find_comparable_tasks(baseline))
        tasks = [
            task
            for task in comparison.tasks
            if np.isfinite(self.areas[task]).all()
            and 1 - baseline.areas[task].mean() >= _MIN_HEADROOM
        ]
        if not tasks:
            return comparison
        areas = [np.column_stack([v.areas[task] for task in tasks]) for v in (self, baseline)]
        is_paired = self.metrics.seeds == baseline.metrics.seeds
        transfers = _estimate_forward_transfers(areas[0], areas[1], is_paired)
        self.metrics.baseline = baseline.run.label
        self.metrics.forward_transfer = transfers.pop()
        for task, transfer in zip(tasks, transfers, strict=True):
            self.metrics.tasks[task].forward_transfer = transfer
        return comparison

    def _find_comparable_tasks(self, baseline: "_VariantStatistics") -> list[str]:
        """Return the tasks that `baseline` learned alone, at the same budget and sweep point."""
        # A method's own swept settings, such as a penalty's strength, are not the baseline's.
        if not baseline.run.sweep.items() <= self.run.sweep.items():
            return []
        return [
            task
            for task, stage in self.first_stages.items()
            if (other := baseline.first_stages.get(task))
            and not other.jointly_with
            and other.budget == stage.budget
        ]


def _average_over_tasks(values: FloatArray) -> FloatArray:
    """Return each seed's mean over the tasks on which every seed has a value."""
    finite_values = values[:, np.isfinite(values).all(axis=0)]
    means: FloatArray = (
        finite_values.mean(axis=1) if finite_values.size else np.full(len(values), nan)
    )
    return means


def _estimate_forward_transfers(
    areas: FloatArray, baseline_areas: FloatArray, is_paired: bool
) -> list[Estimate | None]:
    """Estimate each task's forward transfer, then their mean. Arrays are (seed, task).

    The intervals linearise the ratio (delta method). Runs with the same seed are correlated, so
    with `is_paired` their errors are added row by row.
    """

    def append_mean(values: FloatArray) -> FloatArray:
        return np.concatenate([values, values.mean(axis=-1, keepdims=True)], axis=-1)

    headroom = 1 - baseline_areas.mean(axis=0)
    transfers = (areas.mean(axis=0) - baseline_areas.mean(axis=0)) / headroom
    terms = [
        append_mean(areas / headroom),
        append_mean((transfers - 1) * baseline_areas / headroom),
    ]
    samples = [terms[0] + terms[1]] if is_paired else terms
    estimates = estimate_values(append_mean(transfers), *samples)
    return [clip_interval(estimate, upper_bound=1.0) for estimate in estimates]
