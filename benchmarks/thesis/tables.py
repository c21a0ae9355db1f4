"""The tables of docs/claims.md, from the runs of one of the thesis's experiments.

python benchmarks/thesis/tables.py benchmarks/results/thesis-1
"""

import sys
from pathlib import Path

from everlearn.experiments.directory import ExperimentDirectory, group_by_label
from everlearn.experiments.scores import compute_area_under_curve, compute_score_ranges

METHOD_ORDER = ["finetune", "learn-to-grow", "soft-module", "grow", "scratch"]
# The thesis reads off where its curves come "near" 30 and 20.
TARGET_SCORES = {"freeway": 28, "freeway-ram": 28, "freeway-ram-shift": 28, "pong": 18}


def format_steps_to_score(score, curve):
    """Format the first step at which `curve` reaches `score`."""
    steps = next((steps for steps, value in curve if value >= score), None)
    return "never" if steps is None else f"{steps / 1000:.3g}k" if steps else "0"


def format_score(score):
    """Format a score with the minus sign that the docs use."""
    return f"{score:.1f}".replace("-", "\N{MINUS SIGN}")


def format_run_metrics(stages, ranges):
    """Return one run's table cells, by row heading."""
    cells = {}
    for number, stage in enumerate(stages, start=1):
        target_score = TARGET_SCORES[stage.task]
        cells[f"**{number}:** steps to {target_score}"] = format_steps_to_score(
            target_score, stage.curve
        )
        area = compute_area_under_curve(stage, ranges[stage.task])
        cells[f"{number}: AUC"] = f"{area:.2f}"
        cells[f"{number}: score"] = format_score(stage.returns[stage.task])
        if number > 1:
            previous = stages[number - 2].task
            cells[f"task {number - 1} after {number}"] = format_score(stage.returns[previous])
    return cells | {"weights": f"{stages[-1].parameters / 1000:,.0f}k"}


def format_table(runs):
    """Return Markdown with a column for each method, whose cells list the seeds in order."""
    ranges = compute_score_ranges(runs)
    columns = {
        f"`{label}`": [format_run_metrics(run.stages, ranges) for run in seeds]
        for label, seeds in group_by_label(runs).items()
    }
    rows = [
        [heading, *(", ".join(seed[heading] for seed in seeds) for seeds in columns.values())]
        for heading in format_run_metrics(runs[0].stages, ranges)
    ]
    lines = [["stage", *columns], ["---"] * (1 + len(columns)), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


if __name__ == "__main__":
    print(format_table(ExperimentDirectory(Path(sys.argv[1])).read_runs(METHOD_ORDER)))
