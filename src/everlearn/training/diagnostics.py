"""Training diagnostics: the metrics of a stage, and the detection of diverging values."""

import time
import warnings
from collections.abc import Sequence
from math import isnan
from typing import final

import numpy as np

from everlearn.algorithms.base import Algorithm
from everlearn.core.errors import DivergenceError, UsageWarning
from everlearn.core.settings import Settings
from everlearn.core.state import StateDict
from everlearn.policies.actor import Actor
from everlearn.training.collector import Collector
from everlearn.training.episode_statistics import EpisodeStatistics

_POINTS_PER_STAGE = 100
_MAX_INTERVAL_STEPS = 10_000
_REWARD_UNIT_METRICS = ("q_value", "td_error")
# A mean Q-value this many times the largest attainable return counts as diverged.
_DIVERGENCE_FACTOR = 2
# Values from a dataset or a stored task span more steps than a new stage has taken.
_MIN_UNDISCOUNTED_STEPS = 1_000


def require_no_nan_weights(actor: Actor, step_count: int) -> None:
    """A gradient can overflow while its loss is finite, which only the next update would show."""
    if any(weight.isnan().any() for weight in actor.network.parameters):
        raise DivergenceError(step_count)


@final
class MetricsRecorder:
    """Reads one task's diagnostics at fixed step intervals. They add no kernel to an update.

    Attributes:
        histories: For each seed, the (step, value) points of each metric.
        diverged_steps: For each seed, the step at which its Q-values left the attainable range.
    """

    def __init__(
        self,
        task_name: str,
        actor: Actor,
        algorithm: Algorithm,
        collector: Collector,
        statistics: Sequence[EpisodeStatistics],
        settings: Settings,
    ) -> None:
        self.histories: list[dict[str, list[tuple[int, float]]]] = [{} for _ in actor.preprocessors]
        self.diverged_steps: list[int | None] = [None] * len(actor.preprocessors)
        self._task_name = task_name
        self._actor = actor
        self._algorithm = algorithm
        self._collector = collector
        self._statistics = statistics
        self._settings = settings
        self._interval = min(
            max(collector.step_budget // _POINTS_PER_STAGE, 1), _MAX_INTERVAL_STEPS
        )
        self._next_step = collector.step_count + self._interval
        self._start_clock()

    @property
    def is_due(self) -> bool:
        """Whether the next point is due for every active seed."""
        return self._collector.step_count >= self._next_step

    def record_metrics(self, step_count: int, seeds: Sequence[int]) -> dict[str, np.ndarray]:
        """Add a point at `step_count` for `seeds`, and return their values by metric name."""
        collector = self._collector
        if collector.step_count == self._clock_step:
            return {}
        rows = [self._actor.active_seeds.index(seed) for seed in seeds]
        metrics = {name: values[rows] for name, values in self._algorithm.compute_metrics().items()}
        self._detect_divergence(step_count, seeds, metrics)
        for name in metrics.keys() & _REWARD_UNIT_METRICS:
            metrics[name] = metrics[name] * collector.reward_scaler.divisors[list(seeds)]
        metrics |= collector.compute_metrics(seeds)
        success_rates = np.array([self._statistics[seed].success_rate for seed in seeds])
        if not np.isnan(success_rates).all():
            metrics["success_rate"] = success_rates
        elapsed = max(time.perf_counter() - self._clock_time, 1e-9)
        steps_per_second = (collector.step_count - self._clock_step) / elapsed
        metrics["steps_per_second"] = np.full(len(seeds), steps_per_second)
        for name, values in metrics.items():
            for seed, value in zip(seeds, values.tolist(), strict=True):
                if name != "success_rate" or not isnan(value):
                    self.histories[seed].setdefault(name, []).append((step_count, value))
        if self.is_due:
            self._next_step = (collector.step_count // self._interval + 1) * self._interval
            self._start_clock()
        return metrics

    def get_state(self) -> StateDict:
        return {
            # One array is encoded much faster than a list of points.
            "histories": [{k: np.array(v) for k, v in own.items()} for own in self.histories],
            "diverged_steps": self.diverged_steps,
            "next_step": self._next_step,
            "clock_step": self._clock_step,
            "clock_seconds": time.perf_counter() - self._clock_time,
        }

    def load_state(self, state: StateDict) -> None:
        self.histories = [
            {
                name: [(int(s), value) for s, value in points.tolist()]
                for name, points in own.items()
            }
            for own in state["histories"]
        ]
        self.diverged_steps = state["diverged_steps"]
        self._next_step = state["next_step"]
        self._clock_step = state["clock_step"]
        self._clock_time = time.perf_counter() - state["clock_seconds"]

    def _start_clock(self) -> None:
        self._clock_step, self._clock_time = self._collector.step_count, time.perf_counter()

    def _detect_divergence(
        self, step_count: int, seeds: Sequence[int], metrics: dict[str, np.ndarray]
    ) -> None:
        """Compare |Q| with the largest reward, summed over the discount horizon."""
        settings, collector = self._settings, self._collector
        horizon = 1 / max(
            1 - settings.gamma, 1 / max(collector.step_count, _MIN_UNDISCOUNTED_STEPS)
        )
        # Advantage learning lowers the values of non-greedy actions by up to this factor.
        limit_per_reward = _DIVERGENCE_FACTOR * horizon / (1 - settings.gap_increase)
        entropy_bonuses = np.zeros(len(seeds))
        if "entropy" in metrics:
            entropy = np.abs(metrics["entropy"]) * self._actor.decoder.encoded_size
            entropy_bonuses = metrics["temperature"] * entropy
        for seed, q_value, bonus in zip(
            seeds, metrics.get("q_value", ()), entropy_bonuses, strict=False
        ):
            # An untrained network has outputs of order one, however small the rewards are.
            implied_reward = abs(q_value) / limit_per_reward - bonus
            if implied_reward <= 1 or self.diverged_steps[seed] is not None:
                continue
            scale = collector.reward_scaler.divisors[seed]
            if implied_reward * scale > collector.compute_max_return():
                self.diverged_steps[seed] = step_count
                warnings.warn(
                    f"The Q-values of task {self._task_name!r} have diverged: their mean is "
                    f"{q_value * scale:.3g} at step {step_count:,}, which its rewards cannot "
                    "reach. Lower learning_rate or gamma, or raise target_period.",
                    UsageWarning,
                    stacklevel=1,
                )
