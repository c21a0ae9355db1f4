"""The tables of metrics that the command, the page and the exported files share."""

from collections.abc import Sequence
from typing import NamedTuple

from everlearn.experiments.intervals import Estimate
from everlearn.experiments.metrics import Metrics, TaskMetrics, VariantMetrics
from everlearn.experiments.missing_metrics import EXPLANATIONS
from everlearn.experiments.reports import text


class Column(NamedTuple):
    """A metric, and its display format."""

    key: str
    """Its name in results.json and in CSV."""
    title: str
    formatter: text.NumberFormatter

    def get_estimate(self, metrics: VariantMetrics | TaskMetrics) -> Estimate | None:
        value: Estimate | float | None = getattr(metrics, self.key)
        return Estimate(value) if isinstance(value, int | float) else value

    def format_cell(self, metrics: VariantMetrics | TaskMetrics) -> tuple[str, str]:
        """Format the value and its interval, or else the reason why there is no value."""
        if estimate := self.get_estimate(metrics):
            return text.format_estimate(estimate, self.formatter)
        return metrics.missing[self.key], ""


class Row(NamedTuple):
    """The cells that identify a row, and its metrics."""

    names: Sequence[str | int]
    metrics: VariantMetrics | TaskMetrics


class Table(NamedTuple):
    """Metrics by variant, or by variant and task."""

    headers: Sequence[str]
    """The titles of the name columns."""
    columns: Sequence[Column]
    rows: Sequence[Row]

    def drop_empty_columns(self) -> "Table":
        columns = [c for c in self.columns if any(c.get_estimate(row.metrics) for row in self.rows)]
        return self._replace(columns=columns)

    def explain_missing_values(self) -> list[str]:
        """Return one line for each reason that a cell shows."""
        reasons = {row.metrics.missing.get(c.key) for row in self.rows for c in self.columns}
        return [f"{reason}: {line}" for reason, line in EXPLANATIONS.items() if reason in reasons]


PERFORMANCE = Column("final_performance", "final performance", text.format_score)
FORGETTING = Column("forgetting", "forgetting", text.format_score)
TRANSFER = Column("forward_transfer", "forward transfer", text.format_score)
PARAMETERS = Column("parameters", "parameters", text.format_count)
CRITICS = Column("critic_parameters", "critic parameters", text.format_count)
SECONDS = Column("seconds", "seconds", text.format_number)
RETURN = Column("final_return", "final return", text.format_number)
SOLVED = Column("solved", "seeds that solved it", text.format_percentage)
TRAINING_SUCCESS = Column("training_success", "training success", text.format_score)
SUMMARY_COLUMNS = (PERFORMANCE, FORGETTING, TRANSFER, PARAMETERS, SECONDS)
_TASK_COLUMNS = (
    RETURN,
    PERFORMANCE,
    FORGETTING,
    Column("auc", "AUC", text.format_score),
    TRANSFER,
    Column("success_rate", "success rate", text.format_percentage),
    SOLVED,
    Column("solved_episode", "solved at episode", text.format_count),
    PARAMETERS._replace(title="added parameters"),
    SECONDS,
)


def build_variant_table(metrics: Metrics) -> Table:
    """Build a table with one row per variant."""
    rows = [Row((label, len(v.seeds), v.stages), v) for label, v in metrics.variants.items()]
    columns = list(SUMMARY_COLUMNS)
    if any(variant.critic_parameters for variant in metrics.variants.values()):
        columns.insert(columns.index(PARAMETERS) + 1, CRITICS)
    if metrics.score == "success":
        columns.insert(columns.index(PERFORMANCE) + 1, TRAINING_SUCCESS)
    return Table(("method", "seeds", "stages"), columns, rows)


def build_task_table(metrics: Metrics) -> Table:
    """Build a table with one row per variant and task."""
    rows = [
        Row((label, task), task_metrics)
        for label, variant in metrics.variants.items()
        for task, task_metrics in variant.tasks.items()
    ]
    columns = list(_TASK_COLUMNS)
    if metrics.score == "success":
        columns.insert(columns.index(PERFORMANCE) + 1, TRAINING_SUCCESS)
    return Table(("method", "task"), columns, rows)
