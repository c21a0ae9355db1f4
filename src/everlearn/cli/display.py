"""Progress bars and tables. Users' names are printed as text, never as markup."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import inf
from statistics import median
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskID,
    TaskProgressColumn,
    TextColumn,
    TimeRemainingColumn,
)
from rich.table import Column, Table
from rich.text import Text

from everlearn.experiments.directory import RunResult, StageResult, group_by_label
from everlearn.experiments.metrics import Metrics, select_most_complete_runs
from everlearn.experiments.reports.tables import (
    CRITICS,
    PARAMETERS,
    SUMMARY_COLUMNS,
    TRAINING_SUCCESS,
    build_variant_table,
)
from everlearn.experiments.reports.text import (
    NumberFormatter,
    describe_baseline_comparisons,
    describe_diverged_runs,
    describe_incomplete_runs,
    describe_missing_success,
    escape_control_characters,
    format_number,
    format_percentage,
)

if TYPE_CHECKING:  # They import torch, which `everlearn report` does without.
    from everlearn.experiments.job import JobProgress
    from everlearn.training.evaluation import Evaluation

_LOG_LINES_PER_RUN = 10
_LOG_WIDTH = 200
_MAX_VARIANTS_WITH_TASK_ROWS = 12
_MAX_UNWRAPPED_NAME_LENGTH = 16
_SCORE_CAPTIONS = {
    "return": "Normalised scores",
    "success": "Success rates (greedy; forward transfer from training episodes)",
}


@contextmanager
def show_progress_bars() -> Iterator[Callable[["JobProgress"], None]]:
    """Show a bar for each running job, or print periodic lines if there is no terminal."""
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("score {task.fields[score]}", markup=False),
        TimeRemainingColumn(),
    )
    bars: dict[str, TaskID] = {}
    lines_printed: dict[str, int] = {}
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as progress:

        def report_progress(run: "JobProgress") -> None:
            description = escape_control_characters(f"{run.label}: {run.task}")
            score = "-" if run.score is None else format_number(run.score)
            if run.label not in bars:
                bars[run.label] = progress.add_task(
                    description, total=run.budget, completed=run.steps, score=score
                )
            progress.update(
                bars[run.label],
                description=description,
                completed=run.steps,
                score=score,
                visible=run.steps < run.budget,
            )
            lines = run.steps * _LOG_LINES_PER_RUN // max(run.budget, 1)
            if progress.disable and lines > lines_printed.get(run.label, 0):
                lines_printed[run.label] = lines
                seconds_left = progress.tasks[bars[run.label]].time_remaining or 0
                line = f"{description}, {run.steps / run.budget:.0%}, score {score}"
                console.out(f"{line}, {seconds_left} s left", highlight=False)

        yield report_progress


def print_returns(runs: Sequence[RunResult]) -> None:
    """Print each method's return on each task, after its first stage and at the end."""
    defines_success = any(
        stage.request["task"].get("success") for run in runs for stage in run.stages
    )
    has_success_rates = any(stage.success_rates for run in runs for stage in run.stages)
    table = _create_table(
        ["method", "task"],
        [
            "when learned",
            "at the end",
            *["success"] * has_success_rates,
            *["solved"] * defines_success,
        ],
    )
    for label, group in group_by_label(runs).items():
        if not (complete_runs := select_most_complete_runs(group)):
            continue
        last_stages = [run.stages[-1] for run in complete_runs]
        for row, task in enumerate(last_stages[0].returns):
            first_stages = [
                next((s for s in run.stages if s.task == task), None) for run in complete_runs
            ]
            learned_stages = [stage for stage in first_stages if stage]
            cells = [
                "" if row else label,
                task,
                _format_median_and_range(
                    [stage.returns.get(task) for stage in learned_stages], "inherited"
                ),
                _format_median_and_range(
                    [stage.returns.get(task) for stage in last_stages], "no env"
                ),
                *[
                    _format_median_and_range(
                        [stage.success_rates.get(task) for stage in last_stages],
                        "no criterion",
                        format_percentage,
                    )
                ]
                * has_success_rates,
                *[_format_solved(learned_stages)] * defines_success,
            ]
            table.add_row(*map(_create_text_cell, cells))
        table.add_section()
    has_several_seeds = len({run.seed for run in runs}) > 1
    table.caption = "Greedy return" + (
        ": median (lowest to highest) of seeds" if has_several_seeds else ""
    )
    _print_table(table)


def print_metrics(metrics: Metrics) -> None:
    """Print each variant's metrics, and those of each task unless there are many variants."""
    table = _create_table(
        ["method"], [column.title.replace(" ", "\n") for column in SUMMARY_COLUMNS]
    )
    table.collapse_padding, table.pad_edge, table.show_edge = True, False, False  # 80 columns.
    names = [name for label, v in metrics.variants.items() for name in (label, *v.tasks)]
    table.columns[0].no_wrap = all(len(name) <= _MAX_UNWRAPPED_NAME_LENGTH for name in names)
    for label, variant in metrics.variants.items():
        overall = ["\n".join(column.format_cell(variant)).strip() for column in SUMMARY_COLUMNS]
        if variant.critic_parameters:  # A further column would exceed 80 characters.
            critic_count = CRITICS.format_cell(variant)[0]
            overall[SUMMARY_COLUMNS.index(PARAMETERS)] += f"\n+{critic_count}\nin critics"
        table.add_row(_create_text_cell(label), *map(Text, overall))
        if len(variant.tasks) > 1 and len(metrics.variants) <= _MAX_VARIANTS_WITH_TASK_ROWS:
            for task, task_metrics in variant.tasks.items():
                values = (column.format_cell(task_metrics)[0] for column in SUMMARY_COLUMNS)
                table.add_row(Text(f"  {escape_control_characters(task)}"), *values)
            table.add_section()
    has_several_seeds = any(len(variant.seeds) > 1 for variant in metrics.variants.values())
    table.caption = _SCORE_CAPTIONS[metrics.score] + (
        ": mean [95% interval] of seeds" if has_several_seeds else ""
    )
    _print_table(table)
    for label, variant in metrics.variants.items():
        if variant.training_success:  # A further column would exceed 80 characters.
            rate = " ".join(TRAINING_SUCCESS.format_cell(variant)).strip()
            print(f"{escape_control_characters(label)}: training success {rate}")
    for line in (
        *build_variant_table(metrics).explain_missing_values(),
        *describe_baseline_comparisons(metrics),
        *describe_missing_success(metrics),
        *describe_incomplete_runs(metrics.incomplete_runs),
    ):
        print(line)


def print_diverged_runs(runs: Sequence[RunResult]) -> None:
    """Print which runs had diverging Q-values, if any."""
    for line in describe_diverged_runs(runs):
        print(line)


def print_evaluations(evaluations: Mapping[str, "Evaluation"]) -> None:
    """Print the returns of each task."""
    table = _create_table(["task"], ["mean", "lowest", "highest", "episodes"])
    for task, evaluation in evaluations.items():
        returns = evaluation.returns
        numbers = map(format_number, (evaluation.mean, min(returns), max(returns)))
        table.add_row(_create_text_cell(task), *numbers, str(len(returns)))
    _print_table(table)


def _create_table(names: Sequence[str], numbers: Sequence[str]) -> Table:
    return Table(
        *(Column(header, overflow="fold") for header in names),
        *(Column(header, justify="right", overflow="fold") for header in numbers),
        box=box.SIMPLE_HEAD,
    )


def _print_table(table: Table) -> None:
    Console(width=None if Console().is_terminal else _LOG_WIDTH).print(table)


def _format_median_and_range(
    scores: Sequence[float | None], missing_reason: str, formatter: NumberFormatter = format_number
) -> str:
    values = [score for score in scores if score is not None]
    if len(values) < 2:
        return formatter(values[0]) if values else missing_reason
    return f"{formatter(median(values))} ({formatter(min(values))} to {formatter(max(values))})"


def _format_solved(stages: Sequence[StageResult]) -> str:
    """Format the count of seeds that solved the task, and the median episode over all seeds."""
    if not stages or not stages[0].request["task"].get("success"):
        return "no criterion" if stages else "inherited"
    episodes = [stage.solved_episode or inf for stage in stages]
    seeds = f"{sum(episode < inf for episode in episodes)} of {len(episodes)}"
    return f"{seeds}, episode {median(episodes):g}" if median(episodes) < inf else seeds


def _create_text_cell(cell: str) -> Text:
    return Text(escape_control_characters(cell))
