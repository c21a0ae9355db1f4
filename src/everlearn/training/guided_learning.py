"""The components that let one stage learn from teachers and from a dataset."""

from collections.abc import Sequence
from typing import Any, final

import numpy as np

from everlearn.core.env_step import ActionSelection, EnvStep, Episode, Observations
from everlearn.core.state import StateDict
from everlearn.policies.actor import Actor
from everlearn.training.collector import Collector
from everlearn.training.imitation import DATASET, ImitationLoss, ImitationSchedule, get_label_input
from everlearn.training.recorded_episodes import (
    add_action_labels,
    add_memory_states,
    compute_label_weights,
)
from everlearn.training.stage_state import StageState
from everlearn.training.teacher_exploration import TeacherExploration

# Poor data still shows the dynamics, so it stays in batches for this fraction of the budget.
_DATASET_PROGRESS = 0.5


@final
class GuidedLearning:
    """Connects teachers and a dataset to one imitation schedule. Such a stage has one seed.

    Attributes:
        loss: The imitation term of the policy network's loss.
        label_input: The format of the labels in replay.
        dataset: The dataset's episodes with labels and memory states, until replay has them.
    """

    def __init__(self, state: StageState, actor: Actor, generator: np.random.Generator) -> None:
        guidance, settings = state.config.guidance, state.settings
        self.label_input = get_label_input(actor.format)
        self.dataset, dataset_return = [], None
        if guidance.dataset:
            weights, dataset_return = compute_label_weights(
                guidance.dataset, actor.format.step_limit
            )
            episodes = add_memory_states(actor, guidance.dataset)
            self.dataset = add_action_labels(actor, episodes, weights)
        self._names = [teacher.name for teacher in state.teachers]
        self._dataset_step_count = guidance.dataset_step_count
        self._settings = settings
        self._schedule = ImitationSchedule(len(self._names), dataset_return, state.lesson.steps)
        self.loss = ImitationLoss(self._schedule, actor.format, settings, actor.device)
        self._exploration = TeacherExploration(
            state.teachers, self._schedule, actor.format, settings, generator, state.lesson.steps
        )

    @property
    def notes(self) -> dict[str, Any]:
        """What `Stage.notes` reports."""
        scores = zip(self._names, self._schedule.teacher_means, strict=True)
        notes = {"teachers": list(map(list, scores)), "dataset_steps": self._dataset_step_count}
        return {key: value for key, value in notes.items() if value}

    def compute_dataset_share(self, progress: float) -> float:
        """Return the fraction of a batch that comes from the dataset."""
        if not self._dataset_step_count:
            return 0.0
        is_imitated = self._schedule.best_source == DATASET and self._schedule.weight > 0
        fraction = 1.0 if is_imitated else max(1 - progress / _DATASET_PROGRESS, 0)
        return self._settings.dataset_share * fraction

    def start_episodes(
        self, observations: Observations, env_mask: np.ndarray | None = None
    ) -> Observations:
        """Start episodes in the envs of `env_mask`, or in all. Return what the student sees."""
        return self._exploration.start_episodes(observations, env_mask)

    def select_actions(self, collector: Collector) -> ActionSelection:
        """Select the student's actions, and replace them in the teachers' envs."""
        # An imitating student explores by its mistakes, and more noise would hide its progress.
        is_trained = collector.step_count > self._settings.learning_starts
        epsilon_scale = 1 - self._schedule.weight * is_trained
        return self._exploration.replace_actions(collector.select_actions(epsilon_scale))

    def record_step(
        self, selection: ActionSelection, step: EnvStep
    ) -> tuple[EnvStep, Sequence[Episode]]:
        """Return the step as replay stores it, and the episodes that the student ended."""
        if selection.active_mask is not None:
            # A partial last step is not stored, and its inactive envs have no valid observation.
            return step, self._exploration.select_student_episodes(step)
        self._schedule.advance_weight(len(selection.actions))
        student_episodes = self._exploration.select_student_episodes(step)
        step = self._exploration.record_step(selection.actions, step)
        for episode in student_episodes:
            self._schedule.record_student_return(episode.score)
        return step, student_episodes

    def get_state(self) -> StateDict:
        return {"schedule": self._schedule, "exploration": self._exploration}

    def load_state(self, state: StateDict) -> None:
        pass
