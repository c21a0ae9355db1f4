"""The charts of metrics against swept settings."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from everlearn.experiments.directory import format_label
from everlearn.experiments.intervals import Estimate
from everlearn.experiments.metrics import VariantMetrics
from everlearn.experiments.reports.charts import Line, draw_line_chart
from everlearn.experiments.reports.figure import Figure
from everlearn.experiments.reports.study import MAX_FEATURED_VARIANTS, Study
from everlearn.experiments.reports.tables import (
    FORGETTING,
    PERFORMANCE,
    RETURN,
    SOLVED,
    TRANSFER,
    Column,
)

_MAX_TASKS = 12
_MIN_LOG_AXIS_RATIO = 100


def draw_sweep_charts(study: Study) -> Iterator[Figure]:
    """Draw the metrics against each swept setting, and each task against the largest one."""
    variants = list(study.metrics.variants.values())
    axes: dict[str, dict[Any, None]] = {}
    for variant in variants:
        for key, value in variant.sweep.items():
            axes.setdefault(key, {})[value] = None
    for rank, key in enumerate(sorted(axes, key=lambda key: -len(axes[key]))):
        swept = [variant for variant in variants if key in variant.sweep]
        for column in (PERFORMANCE, FORGETTING, TRANSFER):
            estimates = [column.get_estimate(variant) for variant in swept]
            if column is PERFORMANCE or any(e and e.value for e in estimates):
                yield from _draw_sweep_chart(
                    column.title.capitalize(), column, key, swept, estimates
                )
        if rank > 0:
            continue
        tasks = list(dict.fromkeys(task for variant in swept for task in variant.tasks))
        for column in (RETURN, SOLVED):
            for task in tasks[:_MAX_TASKS]:
                estimates = [
                    column.get_estimate(v.tasks[task]) if task in v.tasks else None for v in swept
                ]
                yield from _draw_sweep_chart(task, column, key, swept, estimates)


def _draw_sweep_chart(
    title: str,
    column: Column,
    key: str,
    variants: Sequence[VariantMetrics],
    estimates: Sequence[Estimate | None],
) -> Iterator[Figure]:
    values = list(dict.fromkeys(variant.sweep[key] for variant in variants))
    is_numeric = all(type(value) in (int, float) for value in values)
    positions = {value: value if is_numeric else index for index, value in enumerate(values)}
    labels = _get_line_labels(key, variants)
    visible_labels = list(dict.fromkeys(labels))[:MAX_FEATURED_VARIANTS]
    points: dict[str, dict[float, list[Estimate]]] = {}
    for label, variant, estimate in zip(labels, variants, estimates, strict=True):
        if estimate and label in visible_labels:
            points.setdefault(label, {}).setdefault(positions[variant.sweep[key]], []).append(
                estimate
            )
    if not points:
        return
    lines = [
        Line(
            label,
            *np.array(
                [(x, *_average_estimates(estimates_by_x[x])) for x in sorted(estimates_by_x)]
            ).T,
        )
        for label, estimates_by_x in points.items()
    ]
    is_log = is_numeric and 0 < min(values) * _MIN_LOG_AXIS_RATIO <= max(values)
    yield draw_line_chart(
        title,
        lines,
        visible_labels,
        (key, column.title),
        points=True,
        x_scale="log" if is_log else "linear",
        x_names=None
        if is_numeric
        else {position: str(value) for value, position in positions.items()},
    )


def _get_line_labels(key: str, variants: Sequence[VariantMetrics]) -> list[str]:
    """Label lines by method and the other swept values, or by method if those are too many."""
    labels = [
        format_label(v.method, {k: x for k, x in v.sweep.items() if k != key}) for v in variants
    ]
    return labels if len(set(labels)) <= MAX_FEATURED_VARIANTS else [v.method for v in variants]


def _average_estimates(estimates: Sequence[Estimate]) -> tuple[float, float, float]:
    """Return the mean and its bounds. A mean over other settings has no interval."""
    mean = sum(estimate.value for estimate in estimates) / len(estimates)
    low, high = (len(estimates) == 1 and estimates[0].interval) or (mean, mean)
    return mean, low, high
