"""What every logging callback shares: the points to log, and an agent's step axis."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from math import isfinite
from typing import ClassVar, NamedTuple

import numpy as np

from everlearn.core.errors import UsageWarning
from everlearn.core.results import Progress, Stage
from everlearn.training.callbacks import Callback

_MAX_TRAINING_POINTS_PER_STAGE = 500


class StepRange(NamedTuple):
    """The first and last step of a call of `learn`, on the axis of all the agent's calls."""

    start: int = 0
    end: int = 0


@dataclass
class LoggedStage:
    """A stage in progress."""

    log: "ScalarLog"
    task: str
    budget: int
    resume_step: int
    training_step: int
    """The step of the latest point of the training return."""


class ScalarLog(ABC):
    """The points of one agent in one call of `learn`. Subclasses write them to a destination.

    The destination stores the step range, so another callback or process continues the axis.
    """

    WRITE_ERRORS: ClassVar[type[Exception]] = Exception

    def __init__(self, destination: str) -> None:
        """`destination` names it in warnings."""
        self.stages: list[LoggedStage] = []
        self.step_range = StepRange()
        self._destination = destination
        self._has_failed = False

    def start_axis(self, is_resumed: bool, fallback_range: StepRange) -> None:
        """Start after the stored range, or after `fallback_range` if that cannot be read."""
        previous_range = fallback_range
        with self._warn_on_error():
            previous_range = self._read_step_range()
        start = previous_range.start if is_resumed else previous_range.end
        self.step_range = StepRange(start, start)

    def log_scalars(self, stage: LoggedStage, step: int, values: Mapping[str, float]) -> None:
        """Log `values` at `step` of `stage`."""
        with self._warn_on_error():
            self._write_scalars(stage.task, self._get_global_step(stage, step), values)
        self.record_end_step(stage, step)

    def record_end_step(self, stage: LoggedStage, step: int) -> None:
        """Make the next call of `learn` start no earlier than `step` of `stage`."""
        end = max(self.step_range.end, self._get_global_step(stage, step))
        self.step_range = self.step_range._replace(end=end)
        with self._warn_on_error():
            self._write_step_range()

    def log_result(self, stage: LoggedStage, result: Stage) -> None:
        """Log the end of `stage`."""
        self.record_end_step(stage, result.steps)
        with self._warn_on_error():
            self._write_result(result)

    @abstractmethod
    def _read_step_range(self) -> StepRange:
        """Return the stored range, or `StepRange()` if there is none."""

    @abstractmethod
    def _write_step_range(self) -> None:
        """Store `step_range`."""

    @abstractmethod
    def _write_scalars(self, task: str, global_step: int, values: Mapping[str, float]) -> None:
        """Write each of `values` under the key NAME/TASK."""

    def _write_result(self, result: Stage) -> None:  # noqa: B027
        """Write what the destination stores about a finished stage."""

    def _get_global_step(self, stage: LoggedStage, step: int) -> int:
        """Joint tasks progress at equal rates, so each one spans the sum of their budgets."""
        total_budget = sum(joint_stage.budget for joint_stage in self.stages)
        return self.step_range.start + step * total_budget // max(stage.budget, 1)

    @contextmanager
    def _warn_on_error(self) -> Iterator[None]:
        """A failed write, as on a full disk, loses its points and must not end training."""
        try:
            yield
        except self.WRITE_ERRORS as error:
            if not self._has_failed:
                warnings.warn(
                    f"Metrics could not be written to {self._destination} ({error}). "
                    "Training continues, and points are omitted until a write succeeds.",
                    UsageWarning,
                    stacklevel=1,
                )
            self._has_failed = True


class LoggingCallback(Callback, ABC):
    """Logs the training return, the greedy curve and the diagnostics to one log per agent."""

    def __init__(self) -> None:
        self._stages: dict[int, LoggedStage] = {}
        self._latest_logs: dict[int, ScalarLog] = {}

    def handle_stage_start(self, step_count: int, task: str, budget: int, index: int) -> None:
        if index == 0:
            self._stages.clear()
        first = self._stages.get(0)
        is_joint = first is not None and first.task != task
        log = first.log if first and is_joint else self._start_log(index, step_count > 0)
        self._stages[index] = stage = LoggedStage(log, task, budget, step_count, step_count)
        log.stages.append(stage)
        log.record_end_step(stage, step_count)

    def handle_metrics(self, step_count: int, metrics: Mapping[str, np.ndarray]) -> None:
        for index, stage in self._stages.items():
            values = {name: float(v[index]) for name, v in metrics.items() if index < len(v)}
            if finite := {name: value for name, value in values.items() if isfinite(value)}:
                stage.log.log_scalars(stage, step_count, finite)

    def handle_evaluation(self, step_count: int, mean_return: float, index: int) -> None:
        if stage := self._stages.get(index):
            stage.log.log_scalars(stage, step_count, {"greedy": mean_return})

    def handle_progress(self, progress: Progress) -> None:
        for member in progress.members:
            if member.score is None or not (stage := self._stages.get(member.index)):
                continue
            interval = 1 if member.has_ended else stage.budget // _MAX_TRAINING_POINTS_PER_STAGE + 1
            if member.steps // interval > stage.training_step // interval:
                stage.training_step = member.steps
                stage.log.log_scalars(stage, member.steps, {"training": member.score})

    def handle_stage_end(self, stage: Stage, index: int) -> None:
        if logged := self._stages.pop(index, None):
            logged.log.log_result(logged, stage)

    @abstractmethod
    def _create_log(self, index: int) -> ScalarLog:
        """Create the log of the agent at `index`."""

    def _start_log(self, index: int, is_resumed: bool) -> ScalarLog:
        previous_log = self._latest_logs.get(index)
        self._latest_logs[index] = log = self._create_log(index)
        log.start_axis(is_resumed, previous_log.step_range if previous_log else StepRange())
        return log
