"""Line and interval charts."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import matplotlib.figure
import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.path import Path
from matplotlib.ticker import EngFormatter, MaxNLocator
from numpy.typing import ArrayLike

from everlearn.experiments.intervals import Estimate
from everlearn.experiments.reports.canvas import create_canvas, render_canvas
from everlearn.experiments.reports.figure import Figure, get_color
from everlearn.experiments.reports.overlaps import divide_markers, interleave_dashes
from everlearn.experiments.reports.text import truncate_name

# Sizes are in inches. They are fixed because a layout engine would draw everything twice.
_PANEL_WIDTH, _AXES_HEIGHT, _LEGEND_ROW = 3.7, 1.8, 0.175
_LEFT, _RIGHT, _TOP, _BOTTOM = 0.66, 0.16, 0.34, 0.5
_MIN_SPAN_WIDTH, _MAX_SPAN_WIDTH, _PAGE_WIDTH = 0.8, 1.8, 11.5
_CHARACTERS_PER_INCH = 13
# Rotated names extend to the left, where the first ticks have less room.
_MAX_TICK_NAME_LENGTHS = (15, 19, 23)
_ROTATED_TICK_STYLE: dict[str, Any] = {"rotation": 35, "rotation_mode": "anchor", "ha": "right"}
_ROTATED_HEIGHT_PER_CHARACTER = 0.037
# In points.
_LINE_WIDTH, _DASH_WIDTH = 1.4, 2.4
_MARKER_SIZE, _DIVIDED_MARKER_SIZE = 3.0, 7.0


class Line(NamedTuple):
    """Points joined by a line, in a band. NaN leaves a gap."""

    label: str
    x: ArrayLike
    y: ArrayLike
    low: ArrayLike
    high: ArrayLike


def draw_line_chart(
    title: str,
    lines: Sequence[Line],
    labels: Sequence[str],
    axis_titles: tuple[str, str],
    *,
    points: bool = False,
    x_scale: str = "linear",
    y_scale: str = "linear",
    x_names: Mapping[float, str] | None = None,
    x_limits: tuple[float, float] | None = None,
    spans: Sequence[str] = (),
) -> Figure:
    """Draw lines, coloured by their index in `labels`.

    `x_names` replaces the numbers on the x axis. `spans` names its units, from 0 on.
    """
    width = _compute_figure_width(len(spans))
    max_label_length = max(len(line.label) for line in lines)
    columns = max(1, int(width * _CHARACTERS_PER_INCH) // (max_label_length + 6))
    tick_names, is_rotated = _format_tick_names((x_names or {}).values(), width)
    footer_height = _LEGEND_ROW * -(-len(lines) // columns) + 0.1
    if is_rotated:
        footer_height += _ROTATED_HEIGHT_PER_CHARACTER * max(map(len, tick_names))
    with _create_axes(title, width, _AXES_HEIGHT, footer_height) as axes:
        handles = []
        for line in lines:
            color = get_color(labels.index(line.label))
            marker = "o" if points or np.size(line.x) == 1 else ""
            handles += axes.plot(
                line.x,
                line.y,
                color=color,
                marker=marker,
                markersize=_MARKER_SIZE,
                linewidth=_LINE_WIDTH,
            )
            if not np.array_equal(line.low, line.high, equal_nan=True):
                axes.fill_between(line.x, line.low, line.high, color=color, alpha=0.16, linewidth=0)
        axes.set(
            xlabel=truncate_name(axis_titles[0], _count_fitting_characters(width)),
            ylabel=axis_titles[1],
            xscale=x_scale,
            yscale=y_scale,
        )
        if y_scale == "log":
            axes.minorticks_off()
            axes.yaxis.set_major_formatter("{x:g}")
        else:
            _format_ticks(axes.yaxis)
        if spans:
            _label_spans(axes, spans, width)
        elif x_names:
            axes.set_xticks(
                list(x_names), tick_names, **(_ROTATED_TICK_STYLE if is_rotated else {})
            )
        elif x_scale == "log":
            axes.minorticks_off()
            axes.xaxis.set_major_formatter("{x:g}")
        else:
            _format_ticks(axes.xaxis)
        if x_limits:
            axes.set_xlim(x_limits)
        _reveal_hidden_lines(axes, handles)
        names = [
            truncate_name(line.label, _count_fitting_characters(width + 0.5)) for line in lines
        ]
        axes.figure.legend(handles, names, loc="lower left", ncols=columns, handlelength=1.2)
        return _render_axes(title, axes)


def draw_interval_chart(
    title: str, estimates: Mapping[str, Estimate], labels: Sequence[str]
) -> Figure:
    """Draw each estimate as a dot on its interval, coloured by its index in `labels`."""
    with _create_axes(title, _PANEL_WIDTH, 0.38 * len(estimates), -0.2, left=0.2) as axes:
        for row, (label, estimate) in enumerate(estimates.items()):
            color = get_color(labels.index(label))
            if estimate.interval:
                axes.plot(estimate.interval, [row, row], color=color, linewidth=4, alpha=0.4)
            axes.plot(estimate.value, row, "o", color=color)
            name = truncate_name(label, _count_fitting_characters(_PANEL_WIDTH + 0.5))
            axes.text(0, row - 0.25, name, transform=axes.get_yaxis_transform())
        axes.set(yticks=[], ylim=(len(estimates) - 0.6, -0.6))
        axes.spines["left"].set_visible(False)
        _format_ticks(axes.xaxis)
        return _render_axes(title, axes)


@contextmanager
def _create_axes(
    title: str, width: float, height: float, footer_height: float, left: float = _LEFT
) -> Iterator[Axes]:
    total_height = _TOP + height + _BOTTOM + footer_height
    with create_canvas(width, total_height) as figure:
        box = (
            left / width,
            (_BOTTOM + footer_height) / total_height,
            1 - (left + _RIGHT) / width,
            height / total_height,
        )
        axes = figure.add_axes(box)
        axes.set_title(
            truncate_name(title, _count_fitting_characters(width) - 2),
            loc="left",
            fontweight="bold",
        )
        yield axes


def _render_axes(title: str, axes: Axes) -> Figure:
    return render_canvas(title, cast("matplotlib.figure.Figure", axes.figure))


def _reveal_hidden_lines(axes: Axes, handles: Sequence[Line2D]) -> None:
    """Redraw coinciding lines as alternating dashes, and coinciding markers as sectors of one."""
    axes.set(xlim=axes.get_xlim(), ylim=axes.get_ylim())  # Fixes the transform to points.
    lines = [axes.transData.transform(handle.get_xydata()) for handle in handles]
    invert_transform = axes.transData.inverted().transform
    for index, dashes in interleave_dashes(lines):
        axes.plot(
            *invert_transform(dashes).T,
            color=handles[index].get_color(),
            linewidth=_DASH_WIDTH,
            solid_capstyle="butt",
        )
    marked_lines = [
        line if handle.get_marker() else line[:0]
        for line, handle in zip(lines, handles, strict=True)
    ]
    for index, sector, sector_count, points in divide_markers(marked_lines):
        wedge = Path.wedge(90 + 360 * sector / sector_count, 90 + 360 * (sector + 1) / sector_count)
        axes.plot(
            *invert_transform(points).T,
            color=handles[index].get_color(),
            linestyle="",
            marker=wedge,
            # Matplotlib scales a marker by its largest coordinate.
            markersize=_DIVIDED_MARKER_SIZE * np.abs(wedge.vertices).max(),
            markeredgewidth=0,
        )


def _format_tick_names(names: Collection[str], width: float) -> tuple[list[str], bool]:
    """Return the tick labels, and whether they need rotation to fit side by side."""
    labels = [
        truncate_name(name, _MAX_TICK_NAME_LENGTHS[: index + 1][-1])
        for index, name in enumerate(names)
    ]
    total_length = len(labels) * (max(map(len, labels), default=0) + 1)
    return labels, total_length > _count_fitting_characters(width)


def _format_ticks(axis: Any) -> None:
    axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
    if max(map(abs, axis.get_data_interval())) >= 2000:
        axis.set_major_formatter(EngFormatter(sep=""))


def _label_spans(axes: Axes, spans: Sequence[str], width: float) -> None:
    max_length = _count_fitting_characters(width) // len(spans)
    axes.set_xticks(
        np.arange(len(spans)) + 0.5, [truncate_name(span, max_length) for span in spans]
    )
    axes.set_xlim(0, len(spans))
    axes.tick_params(axis="x", length=0)
    axes.grid(False, axis="x")
    boundaries = np.arange(1, len(spans))
    axes.vlines(boundaries, 0, 1, "#999999", linewidth=0.8, transform=axes.get_xaxis_transform())


def _compute_figure_width(span_count: int) -> float:
    preferred_width = min(_PAGE_WIDTH, _MAX_SPAN_WIDTH * span_count)
    return max(_PANEL_WIDTH, preferred_width, _MIN_SPAN_WIDTH * span_count)


def _count_fitting_characters(width: float) -> int:
    """Return the number of characters that fit across the axes."""
    return int((width - _LEFT) * _CHARACTERS_PER_INCH)
