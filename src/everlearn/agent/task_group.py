"""Candidate tasks that read observations and actions alike, and so are scored as one batch."""

from collections import deque
from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, final

import numpy as np
from torch import nn

from everlearn.agent import policy_arguments as arguments
from everlearn.core.actions import Actions
from everlearn.core.env_step import Observations
from everlearn.core.errors import UsageError
from everlearn.policies.actor import Actor
from everlearn.policies.env_features import create_model_inputs, encode_actions, encode_observations
from everlearn.policies.env_model import EnvModel, EnvModelStack
from everlearn.policies.preprocessor import Preprocessor
from everlearn.policies.task_belief import NormalizationModel, TaskBelief

_MAX_HISTORY_LENGTH = 1_024


@final
class Candidate:
    """A stored task, with the actor that is created when the task is first chosen."""

    def __init__(
        self, name: str, preprocessor: Preprocessor, network: nn.Module, model: EnvModel | None
    ) -> None:
        self.name = name
        self.preprocessor = preprocessor
        self.format = preprocessor.format
        self.model = model
        self._network = network

    @cached_property
    def actor(self) -> Actor:
        """The task's actor."""
        return Actor([self.preprocessor], [self._network])

    def get_group_key(self) -> Hashable:
        """Return what the tasks of one `TaskGroup` have in common."""
        inputs = tuple(
            entry
            if entry.kind == "categories"
            else (entry.name, entry.path, entry.shape, entry.dtype, entry.stacked)
            for entry in self.format.inputs
        )
        actions = self.format.actions
        return inputs, actions.start if isinstance(actions, Actions) else actions, not self.model


class _Step(NamedTuple):
    actions: np.ndarray
    rewards: np.ndarray | None
    continues_episode: np.ndarray
    observations: Observations


@final
class TaskGroup:
    """Follows each row's episode for its tasks.

    Only a chosen task's memory advances. Another's catches up from the history when it is chosen,
    and reads each step that leaves the history, because sums and first observations do not decay.

    Attributes:
        indices: The tasks' range in the belief.
        action_format: The format of `actions`: the largest one, if they are Discrete.
        actions: Each row's latest action, as replay stores it.
    """

    actions: np.ndarray
    _changes: np.ndarray
    _previous_actions: np.ndarray

    def __init__(self, candidates: Sequence[Candidate], first_index: int) -> None:
        self.indices = slice(first_index, first_index + len(candidates))
        self.action_format = max((c.format.actions for c in candidates), key=lambda a: a.count)
        self._inputs = candidates[0].format.inputs
        counts = np.array([[candidate.format.actions.count] for candidate in candidates])
        self._action_counts = counts if np.ptp(counts) else None
        self._memory_candidates = [c for c in candidates if c.preprocessor.memory]
        models = [candidate.model for candidate in candidates if candidate.model]
        self._model = (
            EnvModelStack(models)
            if models
            else NormalizationModel([candidate.preprocessor for candidate in candidates])
        )
        self.clear_state(0)

    def clear_state(self, row_count: int) -> None:
        """Forget all episodes."""
        self.actions = self.action_format.create_zeros(row_count)
        self._observations: Observations = {}
        self._features = self._changes = self._previous_actions = np.zeros((0, 0))
        self._step_count = 0
        self._history: deque[_Step] = deque(maxlen=_MAX_HISTORY_LENGTH)
        self._memories: dict[str, tuple[int, Observations]] = {}

    def read_observations(self, batch: Any) -> tuple[Observations, np.ndarray | None]:
        """Return a batch in this group's format, and the rows that the format rules out."""
        return arguments.read_observations(batch, self._inputs, len(self.actions))

    def record_env_action(self, row: int, action: Any) -> bool:
        """Set a row's latest action. Return False if no task's action space has it."""
        with suppress(UsageError, ValueError):
            self.actions[row] = self.action_format.from_env(action)
            return True
        return False

    def record_step(
        self,
        belief: TaskBelief,
        observations: Observations,
        rewards: np.ndarray | None,
        continues_episode: np.ndarray,
        start_count: int,
    ) -> None:
        """Add the evidence of a step to `belief`. `start_count` rows start an episode."""
        row_count, self._observations = len(continues_episode), observations
        if self._memory_candidates:
            if start_count == row_count:
                self._history.clear()
            elif len(self._history) == _MAX_HISTORY_LENGTH:
                self._preserve_oldest_step()
            self._history.append(
                _Step(self.actions.copy(), rewards, continues_episode.copy(), observations)
            )
            self._step_count += 1
        if self._action_counts is not None:
            belief.exclude_tasks(
                self.indices, continues_episode & (self.actions >= self._action_counts)
            )
        if isinstance(self._model, NormalizationModel):
            belief.add_losses(self.indices, self._model.compute_losses(observations, row_count))
            return
        features = encode_observations(self._inputs, observations)
        actions = encode_actions(self.action_format, self.actions)
        if start_count == row_count:
            changes, actions = np.zeros(features.shape), np.zeros(actions.shape)
        else:
            changes = features - self._features
            self._score_step(belief, actions, changes, rewards, continues_episode)
            if start_count:
                changes, actions = (a * continues_episode[:, None] for a in (changes, actions))
            else:
                actions = actions.copy()
        self._features, self._changes, self._previous_actions = features, changes, actions
        if start_count:
            rows = slice(None) if start_count == row_count else np.flatnonzero(~continues_episode)
            surprisals = self._model.score_first_observations(features[rows])
            belief.add_first_observations(self.indices, rows, surprisals, self._model.first_losses)

    def record_final_rewards(
        self, belief: TaskBelief, rewards: np.ndarray, has_ended: np.ndarray
    ) -> None:
        """Add the evidence of the last reward of the episodes that have ended."""
        if isinstance(self._model, EnvModelStack):
            actions = encode_actions(self.action_format, self.actions)
            self._score_step(belief, actions, None, rewards, has_ended)

    def get_actor_inputs(self, candidate: Candidate) -> Observations:
        """Return the latest observations, with the state of the candidate's memory."""
        if candidate.preprocessor.memory is None:
            return self._observations
        return self._advance_memory(candidate, 0)

    def _preserve_oldest_step(self) -> None:
        for candidate in self._memory_candidates:
            with suppress(UsageError):  # Missing rewards are an error only for a chosen task.
                self._advance_memory(candidate, len(self._history) - 1)

    def _advance_memory(self, candidate: Candidate, lag: int) -> Observations:
        """Return the candidate's state, advanced until at most `lag` steps are unread."""
        memory = candidate.preprocessor.memory
        assert memory is not None
        step_count, state = self._memories.get(candidate.name, (0, {}))
        missed_count, actor = self._step_count - step_count, candidate.actor
        if missed_count <= lag:
            return state
        if missed_count > len(self._history):
            missed_count = len(self._history) - 1
            state = actor.initialize_memory(self._history[0].observations)
        for index in range(-missed_count, -lag):
            actions, rewards, continues_episode, observations = self._history[index]
            if not continues_episode.any():
                state = actor.initialize_memory(observations)
                continue
            if rewards is None and memory.settings.sees_reward:
                raise UsageError(arguments.MISSING_REWARD_MESSAGE)
            if self._action_counts is not None:
                actions = np.minimum(actions, candidate.format.actions.count - 1)
            rewards = np.zeros(len(actions)) if rewards is None else rewards
            state = actor.advance_memory(state, actions, rewards, continues_episode, observations)
        self._memories[candidate.name] = (self._step_count - lag, state)
        return state

    def _score_step(
        self,
        belief: TaskBelief,
        actions: np.ndarray,
        changes: np.ndarray | None,
        rewards: np.ndarray | None,
        is_scored: np.ndarray,
    ) -> None:
        assert isinstance(self._model, EnvModelStack)
        shape = (len(actions), self._features.shape[1] + 1)
        targets, is_known = np.zeros(shape), np.zeros(shape, np.float32)
        if changes is not None:
            targets[:, :-1], is_known[:, :-1] = changes, is_scored[:, None]
        if rewards is not None:
            targets[:, -1], is_known[:, -1] = rewards, is_scored
        inputs = create_model_inputs(self._features, actions, self._changes, self._previous_actions)
        belief.add_steps(self.indices, self._model, inputs, targets, is_known)
