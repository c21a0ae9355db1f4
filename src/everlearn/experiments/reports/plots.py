"""The charts of learning curves, forgetting, diagnostics, metrics and parameter growth."""

from collections.abc import Iterator, Mapping, Sequence
from math import nan

import numpy as np

from everlearn.experiments.reports.charts import Line, draw_interval_chart, draw_line_chart
from everlearn.experiments.reports.figure import Figure
from everlearn.experiments.reports.study import StageKey, Study
from everlearn.experiments.reports.tables import FORGETTING, PERFORMANCE, TRANSFER
from everlearn.experiments.scores import FloatArray

_MAX_POINTS = 200
_MAX_PANELS = 36
_MAX_STAGE_TICKS = 12
_MIN_LOG_AXIS_RATIO = 100
_DIAGNOSTIC_TITLES = {
    "loss": "Loss",
    "q_value": "Q-value",
    "td_error": "TD error",
    "epsilon": "Epsilon",
    "entropy": "Entropy",
    "temperature": "Temperature",
    "success_rate": "Success rate of training episodes",
    "steps_per_second": "Steps per second",
}


def draw_metric_intervals(study: Study) -> Iterator[Figure]:
    """Draw each metric that at least two variants have."""
    variants = study.metrics.variants
    for column in (PERFORMANCE, FORGETTING, TRANSFER):
        estimates = {
            label: estimate
            for label in study.featured_labels
            if label in variants and (estimate := column.get_estimate(variants[label]))
        }
        if len(estimates) > 1:
            yield draw_interval_chart(column.title.capitalize(), estimates, study.featured_labels)


def draw_sequence_curves(study: Study) -> Iterator[Figure]:
    """Draw the normalised curves of all stages, side by side."""
    segments: dict[str, list[FloatArray]] = {}
    for index, key in enumerate(study.stages_by_key):
        for label, (steps, *band) in _aggregate_curves(study, key).items():
            scores = study.metrics.score_ranges[key.task].normalize_returns(np.array(band))
            end = max(study.stages_by_key[key][label][0].budget, steps[-1], 1)
            if np.isfinite(scores).any():
                segment = np.vstack([index + steps / end, scores])
                segments.setdefault(label, []).extend([segment, np.full((4, 1), nan)])
    if segments and len(study.stages_by_key) > 1:
        lines = [Line(label, *np.hstack(parts)) for label, parts in segments.items()]
        titles = ("each stage's steps", "normalised score")
        spans = list(map(str, study.stages_by_key))
        yield draw_line_chart(
            "The task being learned", lines, study.featured_labels, titles, spans=spans
        )


def draw_stage_curves(study: Study) -> Iterator[Figure]:
    """Draw each stage's curves, in unnormalised returns."""
    for key in list(study.stages_by_key)[:_MAX_PANELS]:
        if lines := [Line(label, *curve) for label, curve in _aggregate_curves(study, key).items()]:
            yield draw_line_chart(
                str(key), lines, study.featured_labels, ("env steps", "greedy return")
            )


def draw_forgetting_charts(study: Study) -> Iterator[Figure]:
    """Draw each task's score after every stage, if it has been scored after two or more."""
    is_success_score = study.metrics.score == "success"
    scores: dict[str, dict[str, dict[int, list[float]]]] = {}  # By task, label and stage number.
    for label in study.featured_labels:
        for number, stages_by_label in enumerate(study.stages_by_key.values(), start=1):
            for stage in stages_by_label.get(label, []):
                for task, score in (
                    stage.success_rates if is_success_score else stage.returns
                ).items():
                    if score is not None:
                        scores_by_number = scores.setdefault(task, {}).setdefault(label, {})
                        scores_by_number.setdefault(number, []).append(score)
    tasks = [task for task in scores if max(map(len, scores[task].values())) > 1]
    for task in tasks[:_MAX_PANELS]:
        yield _draw_chart_by_stage(
            study, task, "success rate" if is_success_score else "greedy return", scores[task]
        )


def draw_diagnostics(study: Study) -> Iterator[Figure]:
    """Draw one chart per diagnostic, with the stages side by side to bound the chart count."""
    stage_keys = list(study.stages_by_key)[:_MAX_PANELS]
    spans = list(map(str, stage_keys)) if len(stage_keys) > 1 else []
    for name, title in _DIAGNOSTIC_TITLES.items():
        segments: dict[str, list[FloatArray]] = {}
        for index, key in enumerate(stage_keys):
            for label in study.featured_labels:
                stages = study.stages_by_key[key].get(label, [])
                if curves := [stage.metrics[name] for stage in stages if stage.metrics.get(name)]:
                    segment = _aggregate_seed_curves(curves)
                    if spans:
                        segment[0] = index + segment[0] / max(stages[0].budget, segment[0, -1], 1)
                    segments.setdefault(label, []).extend([segment, np.full((4, 1), nan)])
        if segments:
            rows = {label: np.hstack(parts[:-1]) for label, parts in segments.items()}
            values = np.hstack(list(rows.values()))[1:]
            is_log = 0 < np.nanmin(values) * _MIN_LOG_AXIS_RATIO <= np.nanmax(values)
            yield draw_line_chart(
                title,
                [Line(label, *row) for label, row in rows.items()],
                study.featured_labels,
                ("each stage's steps" if spans else "env steps", name),
                y_scale="log" if is_log else "linear",
                spans=spans,
            )


def draw_parameter_growth(study: Study) -> Iterator[Figure]:
    """Draw the stored parameter count after each stage."""
    if len(study.stages_by_key) < 2:
        return
    counts = {
        label: {
            number: [stage.parameters for stage in stages[label]]
            for number, stages in enumerate(study.stages_by_key.values(), start=1)
            if label in stages
        }
        for label in study.featured_labels
    }
    yield _draw_chart_by_stage(study, "Parameters", "stored parameters", counts)


def _draw_chart_by_stage(
    study: Study, title: str, y_title: str, values: Mapping[str, Mapping[int, Sequence[float]]]
) -> Figure:
    """Draw the seeds' `values`, by label and stage number, on the axis of all stages."""
    lines = [
        Line(
            label,
            list(by_number),
            *np.transpose([_compute_median_and_range(np.array(v)) for v in by_number.values()]),
        )
        for label, by_number in values.items()
    ]
    names = list(enumerate(map(str, study.stages_by_key), start=1))
    margin = 0.06 * len(names)
    return draw_line_chart(
        title,
        lines,
        study.featured_labels,
        ("after learning", y_title),
        points=True,
        x_names=dict(names[:: -(-len(names) // _MAX_STAGE_TICKS)]),
        x_limits=(1 - margin, len(names) + margin),
    )


def _aggregate_curves(study: Study, key: StageKey) -> dict[str, FloatArray]:
    """Return, for each label, rows of steps and of median, minimum and maximum return."""
    return {
        label: _aggregate_seed_curves([stage.curve for stage in stages])
        for label in study.featured_labels
        if (stages := [stage for stage in study.stages_by_key[key].get(label, []) if stage.curve])
    }


def _aggregate_seed_curves(points_by_seed: Sequence[Sequence[tuple[int, float]]]) -> FloatArray:
    curves = [np.array(points, dtype=float).T for points in points_by_seed]
    steps = np.unique(np.concatenate([curve[0] for curve in curves]))
    if len(steps) > _MAX_POINTS:
        steps = np.linspace(steps[0], steps[-1], _MAX_POINTS)
    # A seed that stopped early holds its last value, as in the AUC.
    return np.vstack(
        [steps, _compute_median_and_range(np.array([np.interp(steps, *curve) for curve in curves]))]
    )


def _compute_median_and_range(values_by_seed: FloatArray) -> FloatArray:
    return np.array(
        [np.median(values_by_seed, axis=0), values_by_seed.min(axis=0), values_by_seed.max(axis=0)]
    )
