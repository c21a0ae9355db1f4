"""Choosing among the tasks that take one observation format, and acting for the choice."""

from collections.abc import Hashable, Sequence
from typing import Any, final

import numpy as np

from everlearn.agent import policy_arguments as arguments
from everlearn.agent.safe_actions import ActionBounds
from everlearn.agent.task_group import Candidate, TaskGroup
from everlearn.core.actions import Actions
from everlearn.core.errors import UsageError
from everlearn.core.formats import MASK
from everlearn.policies.task_belief import TaskBelief


@final
class CandidateSet:
    """The belief and episode state of every row.

    Attributes:
        candidates: The tasks, in the order of the belief.
        row_count: The number of rows.
    """

    belief: TaskBelief

    def __init__(self, candidates: Sequence[Candidate]) -> None:
        members_by_key: dict[Hashable, list[Candidate]] = {}
        for candidate in candidates:
            members_by_key.setdefault(candidate.get_group_key(), []).append(candidate)
        self.candidates: list[Candidate] = []
        self._groups: list[TaskGroup] = []
        self._group_by_task: list[TaskGroup] = []
        for members in members_by_key.values():
            self._groups.append(TaskGroup(members, len(self.candidates)))
            self._group_by_task += self._groups[-1:] * len(members)
            self.candidates += members
        names = [candidate.name for candidate in self.candidates]
        formats = [candidate.format.actions for candidate in self.candidates]
        self._bounds = ActionBounds(names, formats) if len(set(formats)) > 1 else None
        self._has_model = np.array([bool(candidate.model) for candidate in self.candidates])
        self.clear_state(0)

    @property
    def has_open_episodes(self) -> bool:
        """Whether any row is within an episode."""
        return bool(self._continues_episode.any())

    def clear_state(self, row_count: int) -> None:
        """Start `row_count` episodes with a uniform prior."""
        self.row_count = row_count
        self.belief = TaskBelief(self._has_model, row_count)
        self._continues_episode = np.zeros(row_count, bool)
        self._env_actions: list[Any] = [None] * row_count
        self._acting_groups: list[TaskGroup | None] = [None] * row_count
        for group in self._groups:
            group.clear_state(row_count)

    def end_episodes(self, rows: Any, rewards: Any) -> None:
        """End the episodes of `rows`, or of all rows if it is None, after their last `rewards`."""
        has_ended = self._continues_episode
        if rows is not None:
            has_ended = has_ended & arguments.read_row_mask(rows, self.row_count)
        if rewards is not None and has_ended.any():
            rewards = arguments.read_rewards(rewards, has_ended)
            self._record_actions(None)
            for group in self._groups:
                group.record_final_rewards(self.belief, rewards, has_ended)
            self.belief.update_choices()
        self._continues_episode = self._continues_episode & ~has_ended

    def select_actions(
        self,
        batch: Any,
        previous_actions: Sequence[Any] | None,
        rewards: Any,
        masks: Sequence[Any] | None,
    ) -> list[Any]:
        """Update the belief with a step, and return the env action of each row's chosen task."""
        belief, continues_episode = self.belief, self._continues_episode
        start_count = self.row_count - int(np.count_nonzero(continues_episode))
        readings = [group.read_observations(batch) for group in self._groups]
        if rewards is not None:
            rewards = arguments.read_rewards(rewards, continues_episode)
        self._record_actions(previous_actions)
        if start_count:
            is_all = start_count == self.row_count
            belief.start_episodes(slice(None) if is_all else np.flatnonzero(~continues_episode))
        # After an error, the next call starts new episodes.
        self._continues_episode = np.zeros(self.row_count, bool)
        for group, (observations, is_invalid) in zip(self._groups, readings, strict=True):
            if is_invalid is not None:
                belief.exclude_tasks(group.indices, is_invalid)
            group.record_step(belief, observations, rewards, continues_episode, start_count)
        if not belief.update_choices():
            raise UsageError(
                "No stored task fits: each one's spaces rule out an observation or an action of "
                "this episode. Call policy.reset() at the start of each episode."
            )
        is_plausible = None
        if self._bounds:
            is_plausible = belief.find_plausible_tasks()
            self._bounds.require_common_kind(is_plausible, belief.choices)
            # A policy that may not use all its actions can fail even in its own env.
            belief.prefer_tasks(self._bounds.find_unrestricted_tasks(is_plausible))
        for task in set(belief.choices.tolist()):
            self._act_for_task(task, masks, is_plausible)
        self._continues_episode = np.ones(self.row_count, bool)
        return self._env_actions

    def _record_actions(self, previous_actions: Sequence[Any] | None) -> None:
        """Give each group the latest actions, unless it has chosen them."""
        if previous_actions is None and len(self._groups) == 1:
            return
        is_invalid = np.zeros((len(self._groups), self.row_count), bool)
        for row in np.flatnonzero(self._continues_episode).tolist():
            action = self._env_actions[row] if previous_actions is None else previous_actions[row]
            for index, group in enumerate(self._groups):
                if previous_actions is not None or group is not self._acting_groups[row]:
                    is_invalid[index, row] = not group.record_env_action(row, action)
            if is_invalid[:, row].all():
                raise UsageError(f"previous_action is in no stored task's space: {action!r}.")
        if is_invalid.any():
            for group, is_impossible in zip(self._groups, is_invalid, strict=True):
                self.belief.exclude_tasks(group.indices, is_impossible)

    def _act_for_task(
        self, task: int, masks: Sequence[Any] | None, is_plausible: np.ndarray | None
    ) -> None:
        candidate, group = self.candidates[task], self._group_by_task[task]
        action_format = candidate.format.actions
        rows = (self.belief.choices == task).nonzero()[0]
        inputs = group.get_actor_inputs(candidate)
        inputs = inputs | arguments.read_action_masks(masks, candidate.format)
        if self._bounds and is_plausible is not None and isinstance(action_format, Actions):
            allowed = np.ones((self.row_count, action_format.count), bool)
            allowed[rows] = self._bounds.restrict_masks(
                inputs[MASK][rows] if MASK in inputs else True, action_format, is_plausible[:, rows]
            )
            inputs[MASK] = allowed
        if len(rows) == self.row_count:
            actions = candidate.actor.select_greedy_actions(inputs)
        else:
            actions = arguments.run_padded(candidate.actor.select_greedy_actions, inputs, rows)
        group.actions[rows] = actions
        for row, action in zip(rows.tolist(), action_format.to_env(actions), strict=True):
            self._env_actions[row], self._acting_groups[row] = action, group
            if self._bounds and is_plausible is not None:
                self._env_actions[row] = self._bounds.clip_action(action, is_plausible[:, row])
                if self._env_actions[row] is not action:
                    group.record_env_action(row, self._env_actions[row])
