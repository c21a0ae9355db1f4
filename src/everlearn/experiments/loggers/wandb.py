"""The callback that logs to Weights & Biases."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, final

from everlearn.core.imports import require_extra
from everlearn.core.results import Stage
from everlearn.experiments.loggers import trackers
from everlearn.experiments.loggers.base import LoggingCallback, ScalarLog, StepRange

if TYPE_CHECKING:
    import wandb

# A run's own step must never decrease, which joint tasks, populations and resumes would violate.
_STEP_METRIC = "env_steps"


class WandbCallback(LoggingCallback):
    """Logs the points of `TensorBoardCallback` and each task's settings to Weights & Biases.

    It needs the extra `wandb`. The caller starts and finishes the runs. The x axis is the metric
    `env_steps`, which continues over all the stages that are logged to a run.

    Args:
        runs: What `wandb.init` returned; by default the active run. With `learn_together`, pass
            one for each agent. Agents without one log to the first, under the prefixes
            `agent-1/`, `agent-2/` and so on.
    """

    def __init__(self, *runs: "wandb.Run") -> None:
        require_extra("wandb", "WandbCallback", "wandb")
        import wandb

        super().__init__()
        self._runs = trackers.validate_runs(runs or [wandb.run], wandb.Run, "wandb.init()")

    def _create_log(self, index: int) -> ScalarLog:
        return _WandbLog(*trackers.select_run(self._runs, index))


@final
class _WandbLog(ScalarLog):
    def __init__(self, run: "wandb.Run", prefix: str) -> None:
        super().__init__(f"the Weights & Biases run {run.id}")
        self._run = run
        self._prefix = prefix
        self._defined_keys: set[str] = set()

    def _read_step_range(self) -> StepRange:
        return StepRange(*self._run.summary.get(self._prefix + trackers.STEP_RANGE_KEY, ()))

    def _write_step_range(self) -> None:
        self._run.summary[self._prefix + trackers.STEP_RANGE_KEY] = list(self.step_range)

    def _write_scalars(self, task: str, global_step: int, values: Mapping[str, float]) -> None:
        task_key = trackers.format_task_key(task)
        row = {f"{self._prefix}{name}/{task_key}": value for name, value in values.items()}
        for key in row.keys() - self._defined_keys:
            self._run.define_metric(key, step_metric=_STEP_METRIC)
            self._defined_keys.add(key)
        self._run.log({**row, _STEP_METRIC: global_step})

    def _write_result(self, result: Stage) -> None:
        self._run.config.setdefaults(trackers.collect_settings(result, self._prefix))
