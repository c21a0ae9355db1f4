"""Formats numbers, names and run statuses for display."""

import re
from collections.abc import Callable, Iterable

from everlearn.experiments.directory import RunResult
from everlearn.experiments.intervals import Estimate
from everlearn.experiments.metrics import IncompleteRun, Metrics

NumberFormatter = Callable[[float], str]

_MAX_LISTED_ITEMS = 12
_MAX_COMPARISONS = 4
_SETTING_GROUP_PATTERN = re.compile(r"(?<=,)[\w-]+\.(?=\w+=)")


def format_number(value: float) -> str:
    """Format a return or a duration, to about three digits."""
    return f"{value:.1f}" if 10 <= abs(value) < 1e7 else f"{value:.3g}"


def format_score(value: float) -> str:
    """Format a normalised score."""
    return f"{value:z.2f}"


def format_count(value: float) -> str:
    """Format an integer, with thousands separators."""
    return f"{value:z,.0f}"


def format_percentage(value: float) -> str:
    """Format a fraction as a percentage."""
    return f"{value:.0%}"


def format_estimate(estimate: Estimate, formatter: NumberFormatter) -> tuple[str, str]:
    """Format the value and the interval, which is empty if its bounds round equally."""
    low, high = map(formatter, estimate.interval) if estimate.interval else ("", "")
    return formatter(estimate.value), f"[{low}, {high}]" if low != high else ""


def describe_baseline_comparisons(metrics: Metrics) -> list[str]:
    """Return one line for each variant that has a baseline, unless there are many."""
    lines = []
    for label, variant in metrics.variants.items():
        baseline = metrics.variants.get(variant.baseline or label, variant)
        if baseline is variant or baseline.stages != variant.stages:
            continue
        parts = []
        if variant.final_performance and baseline.final_performance:
            difference = variant.final_performance.value - baseline.final_performance.value
            parts.append(f"final performance {difference:+z.2f}")
        if variant.parameters and baseline.parameters and baseline.parameters.value:
            parts.append(
                f"parameters {variant.parameters.value / baseline.parameters.value - 1:+z.0%}"
            )
        transfers = sorted(
            (values.forward_transfer.value, escape_control_characters(task))
            for task, values in variant.tasks.items()
            if values.forward_transfer
        )
        lowest, highest = (format_score(transfers[index][0]) for index in (0, -1))
        span = highest if lowest == highest else f"from {lowest} to {highest} ({transfers[-1][1]})"
        names = " against ".join(map(escape_control_characters, (label, str(variant.baseline))))
        parts.append(f"forward transfer {span}")
        lines.append(f"{names}: {', '.join(parts)}.")
    return lines if len(lines) <= _MAX_COMPARISONS else []


def describe_incomplete_runs(runs: Iterable[IncompleteRun]) -> list[str]:
    """Return one line per variant and status: its seeds, and whether the metrics count them."""
    seeds_by_group: dict[tuple[str, str, int | None], list[str]] = {}
    for run in runs:
        group = (run.variant, run.status, run.stages if run.included else None)
        seeds_by_group.setdefault(group, []).append(str(run.seed))
    lines = []
    for (variant, status, stage_count), seeds in seeds_by_group.items():
        subject = f"{'seeds' if len(seeds) > 1 else 'seed'} {', '.join(_truncate_list(seeds))}"
        effect = (
            f"measured after stage {stage_count}" if stage_count else "excluded from the metrics"
        )
        lines.append(f"{escape_control_characters(variant)}: {subject} {status}, {effect}.")
    return _truncate_list(lines)


def describe_missing_success(metrics: Metrics) -> list[str]:
    """Return one line for each task that lacks a success rate, if the metrics need one."""
    if metrics.score != "success":
        return []
    lines = []
    for variant in metrics.variants.values():
        for task, values in variant.tasks.items():
            if values.final_return and not values.success_rate:
                lines.append(
                    f"Task {task!r} has no score: its env reports no success. Set its `success`."
                )
            elif values.seconds and not values.training_success:  # The run has trained on it.
                lines.append(
                    f"Task {task!r} has no training success rate: no training episode ended "
                    "and reported one."
                )
    return _truncate_list(list(dict.fromkeys(lines)))


def describe_diverged_runs(runs: Iterable[RunResult]) -> list[str]:
    """Return one line for each variant and task whose Q-values diverged, with seeds and steps."""
    seeds_by_group: dict[tuple[str, str], list[str]] = {}
    for run in runs:
        for stage in run.stages:
            if stage.diverged_step is not None:
                seed = f"seed {run.seed} at step {stage.diverged_step:,}"
                seeds_by_group.setdefault((run.label, stage.task), []).append(seed)
    lines = [
        f"{escape_control_characters(label)}: the Q-values of task {task!r} diverged "
        f"({'; '.join(_truncate_list(seeds))})."
        for (label, task), seeds in seeds_by_group.items()
    ]
    return _truncate_list(lines)


def _truncate_list(items: list[str]) -> list[str]:
    omitted_count = len(items) - _MAX_LISTED_ITEMS
    return items[:_MAX_LISTED_ITEMS] + [f"and {omitted_count:,} more"] * (omitted_count > 0)


def escape_control_characters(name: str) -> str:
    """Return `name`, or its `repr` if it has control characters."""
    return name if name.isprintable() else repr(name)


def truncate_name(name: str, max_length: int) -> str:
    """Shorten `name` in the middle, because its end holds the swept values."""
    name, half_length = escape_control_characters(name), (max_length - 1) // 2
    if len(name) > max_length:
        name = _SETTING_GROUP_PATTERN.sub("", name)
    return name if len(name) <= max_length else f"{name[:half_length]}…{name[-half_length:]}"
