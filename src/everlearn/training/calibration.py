"""Fitting observation normalisation to the warm-up steps of a task's first stage."""

import copy
from collections.abc import Iterator
from typing import Any, final

import numpy as np

from everlearn.core.env_step import ActionSelection, EnvStep, Episode, Observations
from everlearn.core.state import StateDict
from everlearn.policies.actor import Actor
from everlearn.policies.memory import MEMORY_KEY
from everlearn.training.collector import Collector
from everlearn.training.sampler import BatchSampler

SAMPLE_COUNT = 1_000
_MAX_STEPS_BEFORE_CALIBRATION = 10_000
# Statistics of fewer steps than this are fitted again whenever the step count has doubled.
MIN_FINAL_CALIBRATION_STEPS = 200
# These bound the work that an incremental fit adds to one env step.
_LOG_ENTRIES_PER_STEP = 8
_MAX_INCREMENTAL_ELEMENTS = 2**20
_MIN_SAMPLE_COUNT = 64


@final
class PreprocessorCalibrator:
    """Fits each seed's preprocessor before the first update, and then freezes it.

    A reservoir reads normalised observations, so its states in replay are stale after a fit. The
    calibrator therefore logs the warm-up, and rebuilds the replay buffer from that log.
    """

    def __init__(
        self,
        actor: Actor,
        collector: Collector,
        sampler: BatchSampler,
        observations: Observations,
        learning_starts: int,
        previous_step_count: int,
        is_incremental: bool = False,
    ) -> None:
        """`previous_step_count` is that of the calls that this stage continues.

        With `is_incremental`, a rebuild is spread over several env steps, and large observations
        are fitted to a smaller sample. A checkpoint cannot hold a fit that is in progress.
        """
        self._is_incremental = is_incremental
        self._fit_in_progress: Iterator[None] | None = None
        self._sample_count = SAMPLE_COUNT
        if is_incremental:
            row_count = _MAX_INCREMENTAL_ELEMENTS // sum(e.size for e in actor.format.inputs)
            self._sample_count = min(max(row_count, _MIN_SAMPLE_COUNT), SAMPLE_COUNT)
        self._previous_step_count = previous_step_count
        self._actor = actor
        self._collector = collector
        self._sampler = sampler
        self._first_observations = observations
        self._next_step: int | None = None
        if actor.preprocessors[0].awaiting_data:
            self._next_step = min(max(learning_starts, 1), _MAX_STEPS_BEFORE_CALIBRATION)
        if self._is_logging and previous_step_count and not learning_starts:
            # A rebuild discards the earlier calls' transitions, so it must have more of its own.
            is_final = previous_step_count >= MIN_FINAL_CALIBRATION_STEPS
            self._next_step = None if is_final else 2 * previous_step_count
        self._warm_up_log: list[tuple[Any, ...]] = []

    @property
    def is_in_progress(self) -> bool:
        """Whether replay still holds memory states from before the latest fit."""
        return self._fit_in_progress is not None

    @property
    def _is_logging(self) -> bool:
        return self._next_step is not None and self._actor.preprocessors[0].memory is not None

    def record_step(self, selection: ActionSelection, step: EnvStep) -> None:
        """Log a stored step, as plain tuples that a checkpoint can hold."""
        if self._is_logging:
            episodes = list(map(tuple, step.finished_episodes))
            values = step.observations, step.rewards, episodes, step.autoreset_mask
            self._warm_up_log.append(("step", tuple(selection), *values))

    def record_restart(self, env_mask: np.ndarray, observations: Observations) -> None:
        """Log a call of `Collector.restart_episodes`."""
        if self._is_logging:
            self._warm_up_log.append(("restart", env_mask, observations))

    def calibrate_if_due(self) -> None:
        """Fit the statistics if enough steps are collected, or continue an incremental fit."""
        collector = self._collector
        if self._next_step is None or collector.step_count < max(
            self._next_step, collector.first_step + 1
        ):
            return
        self._fit_in_progress = self._fit_in_progress or self._fit_statistics()
        for _ in self._fit_in_progress:
            if self._is_incremental:
                return
        self._fit_in_progress = None

    def get_state(self) -> StateDict:
        return {
            "first_observations": self._first_observations,
            "next_step": self._next_step,
            "warm_up_log": self._warm_up_log,
        }

    def load_state(self, state: StateDict) -> None:
        self._first_observations = state["first_observations"]
        self._next_step = state["next_step"]
        self._warm_up_log = state["warm_up_log"]

    def _fit_statistics(self) -> Iterator[None]:
        """Yield wherever an incremental fit waits for the next env step."""
        actor = self._actor
        for seed in actor.active_seeds:
            observations = self._sampler.sample_observations(seed, self._sample_count)
            actor.preprocessors[seed].fit_statistics(observations)
        actor.reload_preprocessors()
        if self._is_logging:
            yield from self._rebuild_replay()
            for seed in actor.active_seeds:
                if memory := actor.preprocessors[seed].memory:
                    observations = self._sampler.sample_observations(seed, self._sample_count)
                    memory.fit_statistics(observations[MEMORY_KEY])
            actor.reload_preprocessors()
        step_count = self._collector.step_count
        self._next_step = 2 * step_count
        if step_count + self._previous_step_count >= MIN_FINAL_CALIBRATION_STEPS:
            self._next_step, self._warm_up_log = None, []
            for seed in actor.active_seeds:
                actor.preprocessors[seed].awaiting_data.fill_(False)

    def _rebuild_replay(self) -> Iterator[None]:
        """Fill a second buffer from the log, which grows at each yield, and then swap it in."""
        rebuilt = copy.copy(self._collector)
        rebuilt.reset_replay(self._first_observations)
        for index, (kind, *values) in enumerate(self._warm_up_log):
            if kind == "restart":
                rebuilt.restart_episodes(*values)
            else:
                selection, observations, rewards, episodes, mask = values
                step = EnvStep(observations, rewards, list(map(Episode._make, episodes)), (), mask)
                rebuilt.store_step(ActionSelection._make(selection), step)
            if index % _LOG_ENTRIES_PER_STEP == 0:
                yield
        self._collector.replay, self._collector.observations = rebuilt.replay, rebuilt.observations
