"""Tables and curves as CSV and LaTeX."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from math import isfinite

from everlearn.experiments.intervals import Estimate
from everlearn.experiments.reports.study import Study
from everlearn.experiments.reports.tables import Table, build_task_table, build_variant_table
from everlearn.experiments.reports.text import (
    describe_incomplete_runs,
    describe_missing_success,
    escape_control_characters,
)

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")
_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "#$%&_{}"}
    # At the start of a row, these would belong to the line break before them.
    | {character: f"{{{character}}}" for character in "[*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


def render_export_files(study: Study) -> dict[str, str]:
    """Return the content of each exported file, by name."""
    tables = {
        "metrics": build_variant_table(study.metrics),
        "tasks": build_task_table(study.metrics),
    }
    notes = describe_incomplete_runs(study.metrics.incomplete_runs)
    notes += describe_missing_success(study.metrics)
    return {
        **{
            f"{name}.csv": _format_csv(_generate_table_rows(table))
            for name, table in tables.items()
        },
        **{
            f"{name}.tex": _format_latex(table.drop_empty_columns(), notes)
            for name, table in tables.items()
        },
        "curves.csv": _format_csv(_generate_curve_rows(study)),
        "scores.csv": _format_csv(_generate_score_rows(study)),
    }


def _format_csv(rows: Iterable[Sequence[object]]) -> str:
    file = io.StringIO()
    csv.writer(file).writerows(map(_escape_csv_cell, row) for row in rows)
    return file.getvalue()


def _escape_csv_cell(value: object) -> object:
    if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_PREFIXES):
        return f"'{value}"  # A spreadsheet would otherwise evaluate it.
    return None if isinstance(value, float) and not isfinite(value) else value


def _generate_table_rows(table: Table) -> Iterator[Sequence[object]]:
    def get_estimate_cells(estimate: Estimate | None) -> Sequence[float | None]:
        return (estimate.value, *(estimate.interval or (None, None))) if estimate else [None] * 3

    yield [*table.headers, *(c.key + end for c in table.columns for end in ("", "_low", "_high"))]
    for names, metrics in table.rows:
        yield [
            *names,
            *(
                cell
                for column in table.columns
                for cell in get_estimate_cells(column.get_estimate(metrics))
            ),
        ]


def _generate_curve_rows(study: Study) -> Iterator[Sequence[object]]:
    yield "method", "seed", "stage", "task", "steps", "return", "score"
    for run in study.runs:
        label = run.label
        for number, stage in enumerate(run.stages, start=1):
            for steps, value in stage.curve:
                score = study.metrics.score_ranges[stage.task].normalize_returns(value)
                yield label, run.seed, number, stage.task, steps, value, score


def _generate_score_rows(study: Study) -> Iterator[Sequence[object]]:
    yield "method", "seed", "stage", "learned", "task", "return", "score", "success_rate"
    for run in study.runs:
        label = run.label
        for number, stage in enumerate(run.stages, start=1):
            for task, value in stage.returns.items():
                score = (
                    None
                    if value is None
                    else study.metrics.score_ranges[task].normalize_returns(value)
                )
                success_rate = stage.success_rates.get(task)
                yield label, run.seed, number, stage.task, task, value, score, success_rate


def _format_latex(table: Table, notes: Sequence[str]) -> str:
    def format_row(cells: Iterable[str]) -> str:
        return " & ".join(cells) + r" \\"

    def format_estimate(value: str, interval: str) -> str:
        value, interval = (_escape_latex(part).replace("-", "$-$") for part in (value, interval))
        return rf"{value} {{\scriptsize {interval}}}" if interval else value

    lines = [
        r"% Needs \usepackage{booktabs}. In brackets: 95% confidence intervals over seeds.",
        *(f"% {note}" for note in (*notes, *table.explain_missing_values())),
        rf"\begin{{tabular}}{{{'l' * len(table.headers)}{'r' * len(table.columns)}}}",
        r"\toprule",
        format_row([*table.headers, *(column.title for column in table.columns)]),
        r"\midrule",
        *(
            format_row(
                [
                    *map(_escape_latex, names),
                    *(format_estimate(*c.format_cell(metrics)) for c in table.columns),
                ]
            )
            for names, metrics in table.rows
        ),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def _escape_latex(name: object) -> str:
    return escape_control_characters(str(name)).translate(_LATEX_ESCAPES)
