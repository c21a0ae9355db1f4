"""Observation normalisation that follows the running statistics of a task's first stage."""

from collections.abc import Sequence
from typing import final

from everlearn.core.env_step import Observations, RecordedEpisode
from everlearn.core.state import StateDict
from everlearn.policies.actor import Actor
from everlearn.policies.running_moments import RunningMoments
from everlearn.training.recorded_episodes import sample_observations
from everlearn.training.stage_state import StageState

_STEPS_PER_MERGE = 256
# The start of a stage covers too little of the range to overrule copied statistics.
_MIN_ROWS_AFTER_COPY = 1_000
# As a fraction of the budget. The copied weights can track so slow a change.
_COPY_TIME_CONSTANT = 0.2
_MAX_RECORDED_ROWS = 10_000
_NAME_PREFIX = "observations/"


@final
class RunningNormalization:
    """Refits the normalisers of vector inputs during the first `scaling_share` of the budget.

    Only features that outgrow their warm-up statistics are refitted.
    The rest of the stage adapts the network to the statistics that are stored. A revisit keeps
    them. So does a task with memory, whose replay holds states computed from normalised inputs.
    Relabelled goals keep the warm-up's statistics, which unlike the env's steps include them.

    Attributes:
        moments: The statistics of each input, by a name that is unique among a task's statistics.
    """

    def __init__(self, states: Sequence[StageState], actor: Actor, step_budget: int) -> None:
        state = states[0]
        # A checkpoint does not restore the states of a population's finished stages.
        is_uncalibrated = any(own.is_uncalibrated for own in states)
        is_copied = state.config.is_new and state.plan.source_task is not None
        preprocessor, settings = state.preprocessor, state.settings
        previous = state.config.previous_state.statistics if state.config.previous_state else {}
        relabeled_inputs = preprocessor.format.goal_inputs if settings.hindsight_share else ()
        self._actor = actor
        self._inputs = [
            entry
            for entry in preprocessor.format.inputs
            if settings.scaling_share
            and preprocessor.memory is None
            and entry not in relabeled_inputs
            and preprocessor.get_normalizer(entry).follows_moments
            and (is_uncalibrated or is_copied or _NAME_PREFIX + entry.name in previous)
        ]
        self.moments = {
            _NAME_PREFIX + entry.name: RunningMoments(
                len(actor.preprocessors), entry.size, is_copied
            )
            for entry in self._inputs
        }
        self._copy_rate = min(_STEPS_PER_MERGE / max(_COPY_TIME_CONSTANT * step_budget, 1), 0.5)
        self._end_step = int(settings.scaling_share * step_budget) if self._inputs else 0

    def record_episodes(self, episodes: Sequence[RecordedEpisode]) -> None:
        """Add a sample of the observations that a single seed has from before its first step."""
        if episodes and self._inputs:
            sample = sample_observations(episodes, _MAX_RECORDED_ROWS)
            for entry, moments in zip(self._inputs, self.moments.values(), strict=True):
                moments.add_batch(sample[entry.name])

    def record_observations(self, observations: Observations, step_count: int) -> None:
        """Add every env's observation, and update the normalisers if that is due."""
        if step_count > self._end_step:
            return
        for entry, moments in zip(self._inputs, self.moments.values(), strict=True):
            moments.add_batch(observations[entry.name])
        # Pending rows carry over to the next call, which may be shorter than one interval.
        if any(moments.pending_count < _STEPS_PER_MERGE for moments in self.moments.values()):
            return
        for entry, moments in zip(self._inputs, self.moments.values(), strict=True):
            moments.merge_pending()
            if moments.is_copied and moments.count < _MIN_ROWS_AFTER_COPY:
                continue
            for seed in self._actor.active_seeds:
                preprocessor = self._actor.preprocessors[seed]
                if not preprocessor.awaiting_data:
                    preprocessor.get_normalizer(entry).follow_moments(
                        moments.mean[seed],
                        moments.variance[seed],
                        moments.is_followed[seed],
                        self._copy_rate if moments.is_copied else 1.0,
                    )
        self._actor.reload_preprocessors()

    def get_state(self) -> StateDict:
        return {"moments": self.moments}

    def load_state(self, state: StateDict) -> None:
        pass
