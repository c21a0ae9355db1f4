"""The callback that logs to MLflow."""

import atexit
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any, final

import msgspec

from everlearn.core.imports import require_extra
from everlearn.core.results import Stage
from everlearn.experiments.loggers import trackers
from everlearn.experiments.loggers.base import LoggingCallback, ScalarLog, StepRange

if TYPE_CHECKING:
    import mlflow.entities

_BATCH_INTERVAL_SECONDS = 5.0


class MLflowCallback(LoggingCallback):
    """Logs the points of `TensorBoardCallback` and each task's settings to MLflow.

    It needs the extra `mlflow`, and uses the current tracking URI. The caller starts and ends the
    runs. A metric's step counts env steps over all the stages that are logged to a run.

    Args:
        runs: What `mlflow.start_run` returned; by default the active run. With `learn_together`,
            pass one for each agent. Agents without one log to the first, under the prefixes
            `agent-1/`, `agent-2/` and so on.
    """

    def __init__(self, *runs: "mlflow.entities.Run") -> None:
        require_extra("mlflow", "MLflowCallback", "mlflow")
        import mlflow
        from mlflow.entities import Run

        super().__init__()
        self._writers = [
            _get_batch_writer(mlflow.get_tracking_uri(), run.info.run_id)
            for run in trackers.validate_runs(
                runs or [mlflow.active_run()], Run, "mlflow.start_run()"
            )
        ]

    def _create_log(self, index: int) -> ScalarLog:
        return _MLflowLog(*trackers.select_run(self._writers, index))


@final
class _BatchWriter:
    """Buffers a run's metrics and tags, because each request costs a transaction in the store."""

    def __init__(self, tracking_uri: str, run_id: str) -> None:
        from mlflow import MlflowClient

        self.client = MlflowClient(tracking_uri)
        self.run_id = run_id
        self.metrics: list[mlflow.entities.Metric] = []
        self.tags: dict[str, str] = {}
        self._pending_operations: list[Any] = []
        self._next_send_time = 0.0
        atexit.register(self._flush_at_exit)  # A stage that raises an error has no end event.

    def send_batch_if_due(self) -> None:
        """Send the buffer in a background thread, so that a slow server does not stall training."""
        if time.monotonic() >= self._next_send_time:
            self._next_send_time = time.monotonic() + _BATCH_INTERVAL_SECONDS
            self._pending_operations.append(self._send_batch(synchronous=False))

    def flush_batches(self) -> None:
        """Return once everything is stored, or raise the error of a batch that failed."""
        operations, self._pending_operations = self._pending_operations, []
        try:
            for operation in operations:
                operation.wait()
        finally:
            if self.metrics or self.tags:
                self._send_batch(synchronous=True)

    def _send_batch(self, synchronous: bool) -> Any:
        from mlflow.entities import RunTag

        metrics, tags = self.metrics, [RunTag(*item) for item in self.tags.items()]
        self.metrics, self.tags = [], {}
        return self.client.log_batch(self.run_id, metrics, tags=tags, synchronous=synchronous)

    def _flush_at_exit(self) -> None:
        with suppress(Exception):  # The store may have been deleted.
            self.flush_batches()


@cache
def _get_batch_writer(tracking_uri: str, run_id: str) -> _BatchWriter:
    """Callbacks share a run's writer, so a new one flushes what an interrupted stage buffered."""
    return _BatchWriter(tracking_uri, run_id)


@final
class _MLflowLog(ScalarLog):
    def __init__(self, writer: _BatchWriter, prefix: str) -> None:
        super().__init__(f"the MLflow run {writer.run_id}")
        self._writer = writer
        self._prefix = prefix

    def _read_step_range(self) -> StepRange:
        content = self._read_run_data().tags.get(self._prefix + trackers.STEP_RANGE_KEY, "[]")
        return msgspec.json.decode(content, type=StepRange)

    def _write_step_range(self) -> None:
        self._writer.tags[self._prefix + trackers.STEP_RANGE_KEY] = str(list(self.step_range))
        self._writer.send_batch_if_due()

    def _write_scalars(self, task: str, global_step: int, values: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        task_key, milliseconds = trackers.format_task_key(task), time.time_ns() // 1_000_000
        self._writer.metrics += [
            Metric(f"{self._prefix}{name}/{task_key}", value, milliseconds, global_step)
            for name, value in values.items()
        ]

    def _write_result(self, result: Stage) -> None:
        from mlflow.entities import Param

        stored_parameters = self._read_run_data().params  # MLflow refuses to change one.
        parameters = [
            Param(key, str(value))
            for key, value in trackers.collect_settings(result, self._prefix).items()
            if key not in stored_parameters
        ]
        self._writer.client.log_batch(self._writer.run_id, params=parameters, synchronous=True)

    def _read_run_data(self) -> "mlflow.entities.RunData":
        self._writer.flush_batches()
        return self._writer.client.get_run(self._writer.run_id).data
