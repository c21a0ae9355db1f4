"""The forgetting charts, coinciding lines, and the PDF files."""

from pathlib import Path

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgb
from matplotlib.text import Text
from records import create_flat_curve, create_run_result, create_stage_result, write_runs

from everlearn.experiments.reports import canvas, charts, plots
from everlearn.experiments.reports.figure import get_color
from everlearn.experiments.reports.overlaps import interleave_dashes
from everlearn.experiments.reports.study import read_studies


@pytest.mark.parametrize(("score", "scale"), [("return", 1), ("success", 0.1)])
def test_a_forgetting_chart_has_a_task_s_score_after_each_stage(
    score, scale, tmp_path, monkeypatch
):
    def create_stage(task, **returns):
        rates = {name: value / 10 for name, value in returns.items() if value is not None}
        return create_stage_result(task, returns, success_rates=rates)

    runs = [
        create_run_result(
            "m",
            create_stage("a", a=8, lost=None),
            create_stage("b", a=forgotten_return, lost=None, b=7),
            create_stage("a", a=9, lost=None, b=5),
            create_stage("c", a=4, lost=None, b=3, c=6),
            seed=seed,
            score=score,
        )
        for seed, forgotten_return in enumerate([1, 2, 6])
    ]
    monkeypatch.setattr(
        plots, "draw_line_chart", lambda title, lines, *_, x_names, **__: (title, *lines, x_names)
    )
    (study,) = read_studies([write_runs(tmp_path, *runs)])
    (first_title, first, ticks), (second_title, second, _) = plots.draw_forgetting_charts(study)
    assert (first_title, second_title) == ("a", "b")
    assert ticks == {1: "a", 2: "b", 3: "a (visit 2)", 4: "c"}
    assert (first.x, second.x) == ([1, 2, 3, 4], [2, 3, 4])
    expected = [[8, 2, 9, 4], [8, 1, 9, 4], [8, 6, 9, 4], [7, 5, 3, 0]]
    actual = [first.y, first.low, first.high, [*second.y, 0]]
    np.testing.assert_allclose(actual, scale * np.array(expected))


@pytest.mark.parametrize(
    ("x", "y", "line_count"),
    [([0, 1, 2], [0, 5, 5], 2), ([0, 1, 2], [5, 5, 5], 10), ([1], [5], 4)],
    ids=["two lines", "ten lines", "single points"],
)
def test_identical_lines_each_keep_a_share_of_the_pixels(x, y, line_count, monkeypatch):
    def rasterize_axes(title, axes):
        axes.figure.set_dpi(200)
        backend = FigureCanvasAgg(axes.figure)
        backend.draw()
        return np.array(backend.buffer_rgba())[: -int(axes.bbox.y0), :, :3]  # Without the legend.

    monkeypatch.setattr(charts, "_render_axes", rasterize_axes)
    labels = list(map(str, range(line_count)))
    lines = [charts.Line(label, x, y, y, y) for label in labels]
    pixels = charts.draw_line_chart("", lines, labels, ("", ""))
    colors = [np.round(255 * np.array(to_rgb(get_color(index)))) for index in range(line_count)]
    counts = [(pixels == color).all(axis=2).sum() for color in colors]
    assert min(counts) > 0.5 * max(counts) > 0


def test_only_sections_that_coincide_are_dashed():
    flat = np.array([[0, 0], [200, 0.0]])
    crossing = np.array([[0, -50], [200, 50.0]])
    assert not list(interleave_dashes([flat, crossing]))
    diverging = np.array([[0, 0], [100, 0], [200, 100.0]])
    dashes = dict(interleave_dashes([flat, diverging]))
    assert dashes.keys() == {0, 1}
    dashed_x = np.concatenate([points[np.isfinite(points[:, 1]), 0] for points in dashes.values()])
    assert (dashed_x.min(), dashed_x.max()) == pytest.approx((0, 100), abs=1)


def test_every_figure_is_also_a_reproducible_pdf_without_fonts(run_command):
    stage = create_stage_result("a", {"a": 1}, create_flat_curve(1))
    write_runs("out", create_run_result("m", stage))
    contents = []
    for output_directory in ("first", "second"):
        assert run_command("report", "out", "--out", output_directory).exit_code == 0
        paths = sorted(Path(output_directory, "report-files").glob("*.svg"))
        contents.append([path.with_suffix(".pdf").read_bytes() for path in paths])
    assert contents[0] == contents[1]
    assert len(contents[0]) == 2  # A chart and a grid.
    for content in contents[0]:
        assert content.startswith(b"%PDF")
        assert b"/FontDescriptor" not in content


def test_a_pdf_uses_another_installed_font_for_a_character_that_the_default_lacks():
    with canvas.create_canvas(1, 1) as figure:
        figure.text(0, 0, "\N{MODULO TWO SUM}")  # Matplotlib's STIX fonts have it.
        canvas.render_canvas("", figure)
    (text,) = figure.findobj(Text)
    default_family, fallback_family = text.get_fontfamily()
    assert default_family == "DejaVu Sans" != fallback_family
