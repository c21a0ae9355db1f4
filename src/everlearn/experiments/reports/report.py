"""Writes a report: an HTML page, and a directory of its tables and figures."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from everlearn import __version__
from everlearn.core.files import create_directory, write_atomically
from everlearn.experiments.reports import grids, plots, sweeps
from everlearn.experiments.reports.exports import render_export_files
from everlearn.experiments.reports.figure import Figure
from everlearn.experiments.reports.provenance import collect_provenance
from everlearn.experiments.reports.rendering import render_template
from everlearn.experiments.reports.study import Study
from everlearn.experiments.reports.tables import build_task_table, build_variant_table
from everlearn.experiments.reports.text import (
    describe_baseline_comparisons,
    describe_diverged_runs,
    describe_incomplete_runs,
    describe_missing_success,
)

_FIGURE_GENERATORS = {
    "metrics": plots.draw_metric_intervals,
    "forgetting": plots.draw_forgetting_charts,
    "sequence": plots.draw_sequence_curves,
    "curves": plots.draw_stage_curves,
    "diagnostics": plots.draw_diagnostics,
    "scores": grids.draw_score_matrices,
    "parameters": plots.draw_parameter_growth,
    "modules": grids.draw_module_maps,
    "routing": grids.draw_routing_grids,
    "sweep": sweeps.draw_sweep_charts,
}
# Lists the generated files. Only those are removed when they are out of date.
_MANIFEST_FILE = ".generated"
_MAX_SLUG_LENGTH = 40


class Report(NamedTuple):
    """The paths of a report, and the errors of the figures that are missing."""

    page: Path
    files: Path
    problems: list[str]


def write_report(studies: Sequence[Study], output_path: Path) -> Report:
    """Write the page `output_path`, or report.html if that is a directory."""
    page = (
        output_path
        if output_path.suffix == ".html" and not output_path.is_dir()
        else output_path / "report.html"
    )
    report = Report(page, page.with_name(f"{page.stem}-files"), [])
    create_directory(report.files)
    written_names = set()

    def write_file(name: str, content: bytes) -> None:
        # Not atomic, which would wait for the disk each time: these can be regenerated.
        (report.files / name).write_bytes(content)
        written_names.add(name)

    sections = []
    for number, study in enumerate(studies, start=1):
        prefix = f"{number}-" if len(studies) > 1 else ""
        for name, content in render_export_files(study).items():
            write_file(prefix + name, content.encode())
        figures = _draw_figures(study, report.problems)
        for category, category_figures in figures.items():
            for index, figure in enumerate(category_figures, start=1):
                stem = f"{prefix}{category}-{index}-{_create_slug(figure.title)}"
                write_file(f"{stem}.svg", figure.svg.encode())
                write_file(f"{stem}.pdf", figure.pdf)
        sections.append(
            {
                "study": study,
                "figures": figures,
                "incomplete_runs": describe_incomplete_runs(study.metrics.incomplete_runs),
                "diverged_runs": describe_diverged_runs(study.runs),
                "missing_success": describe_missing_success(study.metrics),
                "comparisons": describe_baseline_comparisons(study.metrics),
                "variants": build_variant_table(study.metrics),
                "tasks": build_task_table(study.metrics).drop_empty_columns(),
                "provenance": collect_provenance(study),
            }
        )
    html = render_template("report.html", sections=sections, report=report, version=__version__)
    write_atomically(page, html.encode())
    manifest = report.files / _MANIFEST_FILE
    outdated = set(manifest.read_text("utf-8").split() if manifest.exists() else ()) - written_names
    for path in report.files.iterdir():
        if path.name in outdated:
            path.unlink(missing_ok=True)
    manifest.write_text("\n".join(sorted(written_names)), "utf-8")
    return report


def _draw_figures(study: Study, problems: list[str]) -> dict[str, list[Figure]]:
    figures: dict[str, list[Figure]] = {category: [] for category in _FIGURE_GENERATORS}
    for category, generate_figures in _FIGURE_GENERATORS.items():
        try:
            figures[category].extend(generate_figures(study))
        except Exception as error:  # One failing figure must not prevent the others.
            problems.append(f"Could not draw the {category}: {type(error).__name__}: {error}")
    return figures


def _create_slug(title: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", title.lower())[:_MAX_SLUG_LENGTH].strip("-") or "figure"
