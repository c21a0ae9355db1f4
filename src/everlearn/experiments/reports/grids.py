"""The figures that are grids of labelled cells: scores, modules and routing."""

from collections.abc import Iterable, Iterator, Sequence
from math import isfinite
from statistics import median
from textwrap import wrap
from typing import Any, NamedTuple

import msgspec
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgba
from matplotlib.transforms import Affine2D

from everlearn.experiments.directory import RunResult, StageResult
from everlearn.experiments.reports import text
from everlearn.experiments.reports.canvas import PIXELS_PER_INCH, create_canvas, render_canvas
from everlearn.experiments.reports.figure import Figure, get_color
from everlearn.experiments.reports.study import Study, index_stages

# A grid of scores grows with the square of the stages.
_MAX_STAGES = 50
_MAX_SEEDS = 3
_MAX_ROUTING_GRIDS = 12
_MAX_NAME_LENGTH = 30
_MAX_HEADER_LINE_LENGTH = 12
_PIXELS_PER_CHARACTER = 7
_MIN_CELL_WIDTH = 48
_MAX_OPACITY = 0.6
_HEADER_LINE_HEIGHT = 14
_FONT_POINTS, _NOTE_FONT_POINTS = 9, 7.5


class _Cell(NamedTuple):
    text: str
    note: str
    color: str
    intensity: float
    """From 0, white, to 1."""


def draw_score_matrices(study: Study) -> Iterator[Figure]:
    """Draw each variant's median return on every task after every stage."""
    for label in study.featured_labels:
        rows = {
            f"after {key}": scored
            for key, stages in list(study.stages_by_key.items())[:_MAX_STAGES]
            if (scored := [stage for stage in stages.get(label, []) if stage.returns])
        }
        tasks = list(
            dict.fromkeys(t for row_stages in rows.values() for s in row_stages for t in s.returns)
        )
        if rows:
            cells = [
                [_create_score_cell(study, task, row_stages) for task in tasks]
                for row_stages in rows.values()
            ]
            yield _draw_grid(label, list(rows), tasks, cells)


def draw_module_maps(study: Study) -> Iterator[Figure]:
    """Draw each stage's choice per layer, coloured by the task that owns the module."""
    tasks = list(
        dict.fromkeys(t for r in study.runs for s in r.stages for t in (s.task, *s.returns))
    )
    for label in study.featured_labels:
        for run in study.variants[label][:_MAX_SEEDS]:
            stages = {str(key): stage for key, stage in index_stages(run).items() if stage.path}
            if layers := _merge_layer_orders(list(stage.path or ()) for stage in stages.values()):
                cells = [
                    [_create_module_cell(s, name, tasks) for name in layers]
                    for s in stages.values()
                ]
                yield _draw_grid(f"{label}, seed {run.seed}", list(stages), layers, cells)


def draw_routing_grids(study: Study) -> Iterator[Figure]:
    """Draw the mean routing weights of each stage, for the first seed."""
    for label in study.featured_labels:
        yield from _draw_run_routing_grids(study.variants[label][0])


def _draw_run_routing_grids(run: RunResult) -> Iterator[Figure]:
    for key, stage in list(index_stages(run).items())[:_MAX_ROUTING_GRIDS]:
        try:
            layers = msgspec.convert(stage.notes.get("routing", {}), dict[str, list[list[float]]])
        except msgspec.ValidationError:
            continue  # A user's own method may store other data under this key.
        rows = {
            layer if len(weights) == 1 else f"{layer}, to {number}": row
            for layer, weights in layers.items()
            for number, row in enumerate(weights, start=1)
        }
        if rows:
            sources = [f"from {n + 1}" for n in range(max(map(len, rows.values())))]
            cells = [
                [_Cell(text.format_score(w), "", get_color(2), w) for w in row]
                for row in rows.values()
            ]
            yield _draw_grid(f"{run.label}, seed {run.seed}: {key}", list(rows), sources, cells)


def _create_score_cell(study: Study, task: str, stages: Sequence[StageResult]) -> _Cell | None:
    returns = [value for stage in stages if (value := stage.returns.get(task)) is not None]
    if not returns:
        return None
    score = study.metrics.score_ranges[task].normalize_returns(median(returns))
    rates = [stage.success_rates[task] for stage in stages if task in stage.success_rates]
    if study.metrics.score == "success":
        if not rates:
            return None
        note = f"return {text.format_number(median(returns))}"
        return _Cell(text.format_percentage(median(rates)), note, get_color(0), median(rates))
    note = f"{text.format_percentage(median(rates))} success" if rates else ""
    return _Cell(text.format_number(median(returns)), note, get_color(0), score)


def _create_module_cell(stage: StageResult, layer: str, tasks: Sequence[str]) -> _Cell | None:
    choice = (stage.path or {}).get(layer)
    if choice is None:
        return None
    owner = stage.task if choice == "new" else stage.sources.get(layer)
    return _Cell(
        choice,
        "" if choice == "new" else text.truncate_name(owner or "", 2 * _MAX_HEADER_LINE_LENGTH),
        get_color(tasks.index(owner)) if owner in tasks else "#999999",
        0.35 if choice == "adapt" else 0.8,
    )


def _merge_layer_orders(orders: Iterable[list[str]]) -> list[str]:
    """Merge the networks' layer lists into one that preserves each order."""
    merged: list[str] = []
    for order in orders:
        position = len(merged)
        for layer in reversed(order):
            if layer not in merged:
                merged.insert(position, layer)
            position = merged.index(layer)
    return merged


def _wrap_header(name: str) -> list[str]:
    """Wrap a long name, because all columns have the width of the widest."""
    return wrap(text.truncate_name(name, _MAX_NAME_LENGTH), _MAX_HEADER_LINE_LENGTH)


def _draw_grid(
    title: str,
    rows: Sequence[str],
    columns: Sequence[str],
    cells: Sequence[Sequence[_Cell | None]],
) -> Figure:
    def measure_text_width(names: Iterable[str]) -> int:
        return _PIXELS_PER_CHARACTER * max(map(len, names), default=0) + 10

    def compute_opacity(intensity: float) -> float:
        return round(_MAX_OPACITY * min(max(intensity, 0.1), 1), 3) if isfinite(intensity) else 0.06

    heading = text.truncate_name(title, 2 * _MAX_NAME_LENGTH)
    rows = [text.truncate_name(row, _MAX_NAME_LENGTH) for row in rows]
    headers = [_wrap_header(column) for column in columns]
    filled_cells = [cell for row in cells for cell in row if cell]
    notes = [cell.note for cell in filled_cells if cell.note]
    left = measure_text_width(rows) + 4
    texts = [*(line for lines in headers for line in lines), *(cell.text for cell in filled_cells)]
    cell_width = max(_MIN_CELL_WIDTH, measure_text_width(texts), measure_text_width(notes) * 5 // 6)
    width = max(left + cell_width * len(columns) + 4, measure_text_width([heading]) * 8 // 7)
    cell_height = 36 if notes else 26
    top = 34 + _HEADER_LINE_HEIGHT * max(map(len, headers))
    height = top + cell_height * len(rows) + 6

    with create_canvas(width / PIXELS_PER_INCH, height / PIXELS_PER_INCH) as canvas:
        # From CSS pixels, with the origin at the top left.
        transform = Affine2D().scale(1 / width, -1 / height).translate(0, 1) + canvas.transFigure

        def draw_text(x: float, y: float, content: str, **style: Any) -> None:
            style = {"ha": "center", "size": _FONT_POINTS, **style}
            canvas.text(x, y, text.escape_control_characters(content), transform=transform, **style)

        draw_text(4, 18, heading, ha="left", weight="bold")
        for column, lines in enumerate(headers):
            for index, line in enumerate(lines):
                y = top - 7 - _HEADER_LINE_HEIGHT * (len(lines) - 1 - index)
                draw_text(left + cell_width * (column + 0.5), y, line)
        rectangles, colors = [], []
        for row, (name, row_cells) in enumerate(zip(rows, cells, strict=True)):
            y = top + cell_height * row
            draw_text(left - 6, y + cell_height / 2 + 4, name, ha="right")
            for column, cell in enumerate(row_cells):
                if cell is None:
                    continue
                x = left + cell_width * column
                x0, x1, y0, y1 = x + 1, x + cell_width - 1, y + 1, y + cell_height - 1
                rectangles.append([(x0, y0), (x1, y0), (x1, y1), (x0, y1)])
                colors.append(to_rgba(cell.color, compute_opacity(cell.intensity)))
                centre = x + cell_width / 2
                draw_text(centre, y + (16 if cell.note else cell_height / 2 + 4), cell.text)
                if cell.note:
                    draw_text(centre, y + 29, cell.note, size=_NOTE_FONT_POINTS)
        canvas.add_artist(
            PolyCollection(rectangles, facecolors=colors, linewidths=0, transform=transform)
        )
        return render_canvas(title, canvas)
