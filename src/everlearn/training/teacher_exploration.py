"""Teachers in the training envs: they play some episodes, and label every observation."""

from collections.abc import Sequence
from typing import final

import numpy as np

from everlearn.core.env_step import ActionSelection, EnvStep, Episode, Observations
from everlearn.core.formats import LABEL, TaskFormat
from everlearn.core.settings import Settings
from everlearn.core.state import StateDict
from everlearn.policies.teachers import TeacherPolicy
from everlearn.training.imitation import ImitationSchedule, create_labels, get_label_input

_STUDENT = -1
# An episode that the student took over, whose return belongs to neither.
_BOTH = -2
# About the standard deviation of a trained actor, so that the returns are comparable.
_ACTION_NOISE = 0.1
# Teachers leave their episodes once they exceed their share by this fraction of the budget.
_MAX_DEBT_FRACTION = 0.25


@final
class TeacherExploration:
    """Replaces the student's actions in a share of the episodes, and adds labels to observations.

    Its methods take what the envs emit, and return what the student's components read.
    """

    def __init__(
        self,
        teachers: Sequence[TeacherPolicy],
        schedule: ImitationSchedule,
        task_format: TaskFormat,
        settings: Settings,
        generator: np.random.Generator,
        step_budget: int,
    ) -> None:
        self._max_step_debt = _MAX_DEBT_FRACTION * step_budget
        self._teachers = teachers
        self._schedule = schedule
        self._format = task_format
        self._settings = settings
        self._generator = generator
        self._label_size = get_label_input(task_format).size
        self._players = np.full(settings.envs, _STUDENT)
        self._actions = task_format.actions.create_zeros(settings.envs)
        self._has_action = np.zeros(settings.envs, bool)
        self._next_teacher = 0
        # The steps that teachers are owed, by their share of all steps.
        self._step_credit = 0.0

    def start_episodes(
        self, observations: Observations, env_mask: np.ndarray | None = None
    ) -> Observations:
        """Start episodes in the envs of `env_mask`, or in all, and return labelled observations."""
        for teacher in self._teachers:
            teacher.start_episodes(observations, env_mask)
        if env_mask is None:  # A restarted episode keeps its player.
            self._assign_players(range(len(self._players)))
        return self._label_observations(observations)

    def replace_actions(self, selection: ActionSelection) -> ActionSelection:
        """Return `selection` with the teachers' actions in their envs."""
        if not (rows := self._has_action).any():
            return selection
        actions, proposed = selection.actions.copy(), self._actions
        if self._format.is_continuous:
            proposed = (proposed + self._generator.normal(0, _ACTION_NOISE, proposed.shape)).clip(
                -1, 1
            )
        actions[rows] = proposed[rows]
        if selection.is_exploratory is None:
            return selection._replace(actions=actions)
        return selection._replace(actions=actions, is_exploratory=selection.is_exploratory & ~rows)

    def select_student_episodes(self, step: EnvStep) -> list[Episode]:
        """Return the episodes that the student ended. Call it before `record_step`."""
        return [e for e in step.finished_episodes if self._players[e.env] == _STUDENT]

    def record_step(self, actions: np.ndarray, step: EnvStep) -> EnvStep:
        """Return `step` with labelled observations."""
        for teacher in self._teachers:
            teacher.record_step(actions, step)
        self._step_credit += self._get_target_env_count() - (self._players >= 0).sum()
        episodes = []
        for episode in step.finished_episodes:
            if (player := int(self._players[episode.env])) >= 0:
                self._schedule.record_teacher_return(player, episode.score)
            if last := episode.last_observation:
                last = self._select_inputs(last) | {LABEL: np.zeros(self._label_size, np.float32)}
            episodes.append(episode._replace(last_observation=last))
        self._assign_players([episode.env for episode in episodes])
        observations = self._label_observations(step.observations)
        return step._replace(observations=observations, finished_episodes=episodes)

    def get_state(self) -> StateDict:
        return {
            "teachers": list(self._teachers),
            "players": self._players,
            "actions": self._actions,
            "has_action": self._has_action,
            "next_teacher": self._next_teacher,
            "step_credit": self._step_credit,
        }

    def load_state(self, state: StateDict) -> None:
        self._players, self._actions = state["players"], state["actions"]
        self._has_action, self._next_teacher = state["has_action"], state["next_teacher"]
        self._step_credit = state["step_credit"]

    def _get_target_env_count(self) -> float:
        return self._settings.teacher_share * self._schedule.teacher_weight * len(self._players)

    def _assign_players(self, env_indices: Sequence[int]) -> None:
        """Give whole episodes to teachers, so that each return belongs to one policy."""
        for index in env_indices:
            self._players[index] = _STUDENT
            missing_count = self._get_target_env_count() - (self._players >= 0).sum()
            # A fraction of an env is given in turns.
            is_due = missing_count >= 1 or (missing_count > 0 and self._step_credit >= 0)
            if is_due and self._teachers:
                candidates = self._schedule.list_teachers_to_play()
                self._players[index] = candidates[self._next_teacher % len(candidates)]
                self._next_teacher += 1

    def _label_observations(self, observations: Observations) -> Observations:
        labels = np.zeros((len(self._players), self._label_size), np.float32)
        self._has_action = np.zeros(len(labels), bool)
        if not self._schedule.teacher_weight or self._step_credit < -self._max_step_debt:
            self._players[self._players >= 0] = _BOTH
        for index, teacher in enumerate(self._teachers if self._schedule.teacher_weight else ()):
            is_playing = self._players == index
            is_asked = is_playing | (index == self._schedule.best_teacher)
            if not is_asked.any():
                continue
            proposal = teacher.propose_actions(is_asked)
            rows = proposal.is_valid & (is_playing | ~self._has_action)
            labels[rows] = create_labels(proposal.labels[rows], 1.0, index)
            self._actions[is_playing] = proposal.actions[is_playing]
            self._has_action |= is_playing & proposal.is_valid
        return self._select_inputs(observations) | {LABEL: labels}

    def _select_inputs(self, observations: Observations) -> Observations:
        return {entry.name: observations[entry.name] for entry in self._format.observed}
