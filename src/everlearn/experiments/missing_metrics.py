"""Why a metric has no value. See docs/metrics.md."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from everlearn.experiments.directory import RunResult
from everlearn.experiments.scores import ScoreRange, find_first_stages

if TYPE_CHECKING:
    from everlearn.experiments.metrics import TaskMetrics, VariantMetrics

EXPLANATIONS = {
    "no env": "The task came with --from, and its env was not available for evaluation.",
    "inherited": "The task, or the parameter count before it, came with --from.",
    "no range": "All the task's returns are equal, so it has no score. Set its score_range.",
    "no criterion": "The task does not define success. Set its success.",
    "no episodes": "No training episode ended and reported success or failure.",
    "no curve": "The stage, or that of the baseline, has eval_every = 0 or steps = 0.",
    "no baseline": "Add the method scratch, not joint, with the same steps and swept values.",
    "no headroom": "The baseline's AUC is above 0.99, which leaves nothing to gain.",
    "unsolved": "At least half of the seeds never had ten successes in a row.",
    "no critics": "The agent stores no critics.",
}
"""By reason. A reason is short enough for a table's cell."""


class Baseline(NamedTuple):
    """The variant that forward transfer is measured against, and the tasks it is comparable on."""

    metrics: "VariantMetrics"
    tasks: list[str]


def record_missing_reasons(
    metrics: "VariantMetrics",
    run: RunResult,
    ranges: Mapping[str, ScoreRange],
    baseline: Baseline | None,
) -> None:
    """Fill in `missing` of a variant and of its tasks. `run` is one of its runs."""
    first_stages = find_first_stages(run)
    trained_tasks = {stage.task for stage in run.stages}
    is_success_score = run.score == "success"
    for task, values in metrics.tasks.items():
        stage = first_stages.get(task)
        success_reason = "no criterion" if values.final_return else "no env"
        range_reason = "no range" if values.final_return else "no env"
        score_reason = success_reason if is_success_score else range_reason
        training_reason = "no episodes" if values.success_rate else success_reason
        if stage is None:
            auc_reason = solved_reason = "inherited"
        else:
            has_range = task in ranges and ranges[task].low != ranges[task].high
            curve_reason = "no range" if stage.curve and not has_range else "no curve"
            auc_reason = training_reason if is_success_score else curve_reason
            solved_reason = "unsolved" if values.solved else "no criterion"
        reasons = {
            "final_return": "no env",
            "final_performance": score_reason,
            "forgetting": score_reason if task in trained_tasks else "inherited",
            "auc": auc_reason,
            "forward_transfer": (
                _find_transfer_reason(task, baseline, is_success_score)
                if values.auc
                else auc_reason
            ),
            "success_rate": success_reason,
            "solved": solved_reason,
            "solved_episode": solved_reason,
            "parameters": "inherited",
            "seconds": "inherited",
        }
        if is_success_score:
            reasons["training_success"] = training_reason if task in trained_tasks else "inherited"
        values.missing = _select_missing(values, reasons)

    # A mean over tasks is missing only if every task's value is, the last one included.
    last_reasons = metrics.tasks[run.stages[-1].task].missing
    reasons = {key: reason for key, reason in last_reasons.items() if hasattr(metrics, key)}
    metrics.missing = _select_missing(metrics, reasons | {"critic_parameters": "no critics"})


def _find_transfer_reason(task: str, baseline: Baseline | None, is_success_score: bool) -> str:
    if baseline is None or task not in baseline.tasks:
        return "no baseline"
    if baseline.metrics.tasks[task].auc:
        return "no headroom"
    return "no episodes" if is_success_score else "no curve"


def _select_missing(
    metrics: "TaskMetrics | VariantMetrics", reasons: Mapping[str, str]
) -> dict[str, str]:
    return {key: reason for key, reason in reasons.items() if getattr(metrics, key) is None}
