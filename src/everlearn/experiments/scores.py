"""Normalised scores, and what a single run measures on each task. See docs/metrics.md."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import nan
from statistics import fmean
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from everlearn.experiments.directory import RunResult, StageResult

FloatArray = NDArray[np.float64]

_FINAL_SUCCESS_POINT_COUNT = 5


class ScoreRange(msgspec.Struct, frozen=True):
    """The returns that count as 0 and 1 on a task."""

    low: float
    high: float
    given: bool
    """Whether the task declares them. Otherwise they are the extremes of all the runs."""

    def normalize_returns(self, returns: Any) -> Any:
        """Normalise a return or an array of returns. The result is NaN if the range is empty."""
        return (returns - self.low) / (self.high - self.low or nan)


@dataclass
class TaskMeasures:
    """One run's measurements on one task. Missing values are NaN."""

    final_return: float = nan
    final_performance: float = nan
    forgetting: float = nan
    auc: float = nan
    success_rate: float = nan
    training_success: float = nan
    solved: float = nan
    parameters: float = nan
    seconds: float = nan


def compute_score_ranges(runs: Iterable[RunResult]) -> dict[str, ScoreRange]:
    """Return each task's score range, which all variants share."""
    declared_ranges: dict[str, ScoreRange] = {}
    observed_returns: dict[str, list[float]] = {}
    for stage in (stage for run in runs for stage in run.stages):
        if stage.score_range and stage.task not in declared_ranges:
            declared_ranges[stage.task] = ScoreRange(*stage.score_range, given=True)
        observed_returns.setdefault(stage.task, []).extend(value for _, value in stage.curve)
        for task, value in stage.returns.items():
            if value is not None:
                observed_returns.setdefault(task, []).append(value)
    return {
        task: declared_ranges.get(task) or ScoreRange(min(values), max(values), given=False)
        for task, values in observed_returns.items()
        if values or task in declared_ranges
    }


def compute_area_under_curve(stage: StageResult, score_range: ScoreRange) -> float:
    """Return the mean over the budget of the normalised curve, clipped to [0, 1]."""
    if not (stage.curve and stage.budget):
        return nan
    steps, returns = np.array(stage.curve).T
    scores = np.clip(score_range.normalize_returns(returns), 0, 1)
    knots = np.concatenate([[0], steps[steps < stage.budget], [stage.budget]])
    return float(np.trapezoid(np.interp(knots, steps, scores), knots)) / stage.budget


def compute_success_area(stage: StageResult) -> float:
    """Return the mean over the budget of the training success rate, 0 before its first point."""
    if not (stage.metrics.get("success_rate") and stage.budget):
        return nan
    steps, rates = np.array(stage.metrics["success_rate"]).T
    knots = np.append(steps[steps < stage.budget], stage.budget)
    return float(np.trapezoid(np.interp(knots, steps, rates), knots)) / stage.budget


def group_joint_stages(stages: Sequence[StageResult]) -> Iterator[Sequence[StageResult]]:
    """Yield the stages in order, with jointly trained stages in one group."""
    start = 0
    while start < len(stages):
        end = start + len({stages[start].task, *stages[start].jointly_with})
        yield stages[start:end]
        start = end


def find_first_stages(run: RunResult) -> dict[str, StageResult]:
    """Return each task's first stage. Tasks of the `--from` agent have none."""
    first_stages: dict[str, StageResult] = {}
    earlier_tasks: set[str] = set()
    for joint_stages in group_joint_stages(run.stages):
        for stage in joint_stages:
            is_inherited = run.request.get("from") and "env" not in stage.request["task"]
            if stage.task not in earlier_tasks and not is_inherited:
                first_stages[stage.task] = stage
        earlier_tasks.update(joint_stages[-1].returns)
    return first_stages


def measure_tasks(run: RunResult, ranges: Mapping[str, ScoreRange]) -> dict[str, TaskMeasures]:
    """Measure each task of `run`, whose last stage must have been scored."""
    last = run.stages[-1]
    latest_stages = {stage.task: stage for stage in run.stages}
    tasks = {task: TaskMeasures() for task in (*last.returns, *latest_stages)}
    for task, final_return in last.returns.items():
        if final_return is None:
            continue
        measures = tasks[task]
        measures.final_return = final_return
        measures.success_rate = last.success_rates.get(task, nan)
        if run.score == "success":
            measures.final_performance = measures.success_rate
            if stage := latest_stages.get(task):
                measures.forgetting = stage.success_rates.get(task, nan) - measures.success_rate
                if points := stage.metrics.get("success_rate", [])[-_FINAL_SUCCESS_POINT_COUNT:]:
                    measures.training_success = fmean(rate for _, rate in points)
            continue
        measures.final_performance = ranges[task].normalize_returns(final_return)
        learned_return = latest_stages[task].returns.get(task) if task in latest_stages else None
        if learned_return == final_return:
            measures.forgetting = 0.0  # Even where the range is empty.
        elif learned_return is not None:
            measures.forgetting = (
                ranges[task].normalize_returns(learned_return) - measures.final_performance
            )
    for task, stage in find_first_stages(run).items():
        if run.score == "success":
            tasks[task].auc = compute_success_area(stage)
        elif task in ranges:
            tasks[task].auc = compute_area_under_curve(stage, ranges[task])
        if stage.request["task"].get("success"):
            tasks[task].solved = float(stage.solved_episode is not None)

    for task in latest_stages:
        tasks[task].parameters = tasks[task].seconds = 0.0
    parameters = nan if run.request.get("from") else 0  # The saved agent's count is not recorded.
    for joint_stages in group_joint_stages(run.stages):
        for stage in joint_stages:
            tasks[stage.task].parameters += (joint_stages[-1].parameters - parameters) / len(
                joint_stages
            )
            tasks[stage.task].seconds += stage.seconds / len(joint_stages)
        parameters = joint_stages[-1].parameters
    return tasks
