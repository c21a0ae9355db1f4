"""The policy that infers its task. See docs/inference.md."""

import copy
import warnings
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any, cast, final

import numpy as np
from msgspec.structs import replace
from torch import nn

from everlearn.agent import policy_arguments as arguments
from everlearn.agent.candidate_set import CandidateSet
from everlearn.agent.task_group import Candidate
from everlearn.agent.task_record import TaskRecord
from everlearn.backend.devices import use_torch_threads
from everlearn.core.actions import ActionFormat
from everlearn.core.errors import UsageError, UsageWarning
from everlearn.core.formats import Input
from everlearn.envs.spaces import extract_mask, read_actions

_MAX_CACHED_SETS = 256
_Structure = dict[tuple[Hashable, ...], tuple[int, ...] | None]


@final
class InferringPolicy:
    """Infers which learned task the env is, and acts with that task's greedy policy.

    It is a copy on the CPU, like a `Policy`. It holds the state of an episode, so a call that
    overlaps another raises `UsageError`. `Agent.policy` creates one when it is given no task.
    After `act_batch`, `task`, `belief` and `fits` are lists with an element per row.

    Args:
        records: The agent's task records.
        networks: Each task's network, by name.
        action_space: The env's action space, which leaves only the tasks that have it.
    """

    def __init__(
        self,
        records: Sequence[TaskRecord],
        networks: Mapping[str, nn.Module],
        action_space: Any = None,
    ) -> None:
        if not records:
            raise UsageError("The agent has no task to infer. Call learn() first.")
        # One copy of all modules keeps shared weights shared.
        modules = copy.deepcopy([(r.preprocessor, networks[r.name]) for r in records])
        self._candidates = [
            Candidate(record.name, preprocessor.cpu(), network.cpu(), record.env_model)
            for record, (preprocessor, network) in zip(records, modules, strict=True)
        ]
        self._default_actions = self._action_format = self._read_action_space(action_space)
        self._sets_by_key: dict[Hashable, CandidateSet] = {}
        self._sets_by_names: dict[tuple[str, ...], CandidateSet] = {}
        self._active_set: CandidateSet | None = None
        self._is_batched = self._has_warned = False
        self._lock = arguments.CallLock(blocking=False)

    @property
    def task(self) -> Any:
        """The name of the task that is currently chosen; None before the first observation."""
        if (active := self._active_set) is None:
            return None
        return self._format_rows([active.candidates[i].name for i in active.belief.choices])

    @property
    def belief(self) -> Any:
        """Each task's approximate probability by name, given that the env is one of them."""
        names = [candidate.name for candidate in self._candidates]
        if (active := self._active_set) is None:
            return dict.fromkeys(names, 1 / len(names))
        active_names = [candidate.name for candidate in active.candidates]
        return self._format_rows(
            [
                dict.fromkeys(names, 0.0) | dict(zip(active_names, row, strict=True))
                for row in active.belief.compute_probabilities().T.tolist()
            ]
        )

    @property
    def fits(self) -> Any:
        """False if the episode so far contradicts every task. The closest one still acts."""
        if (active := self._active_set) is None:
            return True
        return self._format_rows(active.belief.find_fitting_rows().tolist())

    def reset(self, rows: Any = None, *, reward: Any = None, action_space: Any = None) -> None:
        """Start a new episode, whose task may be another. Call this before its first observation.

        Args:
            rows: The rows of `act_batch` whose episodes start, as indices or as one boolean per
                row. By default all of them.
            reward: The last reward of the episode that has ended, or one for every row of the
                batch. It identifies tasks that differ only in that reward.
            action_space: The env's action space, until the next reset of all rows.
        """
        if rows is not None and action_space is not None:
            raise UsageError("action_space applies to every row. Call reset() without rows.")
        action_format = self._read_action_space(action_space)
        with self._lock:
            if self._active_set:
                self._active_set.end_episodes(rows, reward)
            if rows is None:
                self._action_format = action_format or self._default_actions

    def __call__(
        self,
        observation: Any,
        previous_action: Any = None,
        reward: float | None = None,
        action_mask: Any = None,
    ) -> Any:
        """Update the belief with one step, and return the chosen task's greedy action.

        Args:
            observation: The observation, as the env returned it.
            previous_action: The last action taken, if it differs from the one this policy chose.
            reward: The reward that came with the observation. Tasks that differ only in their
                rewards need it.
            action_mask: `info["action_mask"]`, if the task has one.
        """
        previous_actions = None if previous_action is None else [previous_action]
        masks = None if action_mask is None else [action_mask]
        with self._lock:
            self._is_batched = False
            return self._select_actions([observation], 1, previous_actions, reward, masks)[0]

    def act_batch(
        self,
        observations: Any,
        previous_actions: Any = None,
        rewards: Any = None,
        action_masks: Any = None,
    ) -> Any:
        """Return each row's greedy action, batched as a vector env takes them.

        Each row is one env's episode, with its own belief and memory. All rows have one format.

        Args:
            observations: A list of observations, or a batch as a vector env returns it.
            previous_actions: Each row's last action, if they differ from those this policy chose.
            rewards: Each row's last reward.
            action_masks: Each row's `info["action_mask"]`, if the task has one.
        """
        row_count = arguments.count_rows("observations", observations)
        previous_actions = arguments.split_rows("previous_actions", previous_actions, row_count)
        masks = arguments.split_rows("action_masks", action_masks, row_count)
        with self._lock:
            self._is_batched = True
            actions = self._select_actions(
                observations, row_count, previous_actions, rewards, masks
            )
            try:
                return arguments.stack_actions(actions)
            except (LookupError, TypeError, ValueError):
                raise UsageError(
                    "The rows' tasks have actions of different shapes. Use one policy for each "
                    "action space."
                ) from None

    def _select_actions(
        self,
        batch: Any,
        row_count: int,
        previous_actions: Sequence[Any] | None,
        rewards: Any,
        masks: Sequence[Any] | None,
    ) -> list[Any]:
        active = self._find_candidates(arguments.get_row(batch, 0), masks and masks[0])
        if active is not self._active_set or row_count != active.row_count:
            has_memory = any(candidate.preprocessor.memory for candidate in active.candidates)
            if active is self._active_set and has_memory and active.has_open_episodes:
                arguments.require_row_count(row_count, active.row_count)
            if self._active_set:
                self._active_set.clear_state(0)
            active.clear_state(row_count)
            self._active_set = active
        with use_torch_threads(1):
            actions = active.select_actions(batch, previous_actions, rewards, masks)
        if not self._has_warned and active.belief.has_unknown_task:
            self._has_warned = True
            warnings.warn(
                "No stored task fits this episode, so the closest one acts: see policy.fits and "
                "policy.task. Call policy.reset() before each episode, and pass previous_action= "
                "if the env received another action.",
                UsageWarning,
                stacklevel=3,
            )
        return actions

    def _find_candidates(self, observation: Any, mask: Any) -> CandidateSet:
        structure = _describe_structure(observation)
        mask_structure = None if mask is None else tuple(_describe_structure(mask).items())
        is_list = isinstance(observation, list)
        key = (is_list, tuple(structure.items()), mask_structure, self._action_format)
        if (found := self._sets_by_key.get(key)) is None:
            candidates = self._match_formats(observation, structure, mask)
            names = tuple(candidate.name for candidate in candidates)
            if names not in self._sets_by_names:
                self._sets_by_names[names] = CandidateSet(candidates)
            if len(self._sets_by_key) == _MAX_CACHED_SETS:
                self._sets_by_key.clear()
            found = self._sets_by_key[key] = self._sets_by_names[names]
        return found

    def _match_formats(self, observation: Any, structure: _Structure, mask: Any) -> list[Candidate]:
        """Return the tasks that read the whole observation, or else those that read a part."""
        candidates = [
            c for c in self._candidates if self._action_format in (None, c.format.actions)
        ]
        readers = [
            candidate
            for candidate in candidates
            if all(_can_read(observation, entry) for entry in candidate.format.inputs)
        ]
        exact = [c for c in readers if _covers_all(observation, {e.path for e in c.format.inputs})]
        if not readers:
            known = {c.name: {e.path: e.env_shape for e in c.format.inputs} for c in candidates}
            raise UsageError(
                f"No stored task fits an observation of shape {_format_structure(structure)}. "
                + "; ".join(f"{n!r} takes {_format_structure(s)}" for n, s in known.items())
                + "."
            )
        if matches := [c for c in exact or readers if _accepts_mask(c, mask)]:
            return matches
        arguments.read_action_masks(None if mask is None else [mask], (exact or readers)[0].format)
        raise AssertionError("The action mask is invalid for that task.")

    def _read_action_space(self, action_space: Any) -> ActionFormat | None:
        if action_space is None:
            return None
        action_format = read_actions(action_space)
        if all(candidate.format.actions != action_format for candidate in self._candidates):
            raise UsageError(f"No stored task has the action space {action_space}.")
        return action_format

    def _format_rows(self, rows: list[Any]) -> Any:
        return rows if self._is_batched else rows[0]


def _describe_structure(value: Any, path: tuple[Hashable, ...] = ()) -> _Structure:
    """Return the shape of each array in nested dicts and tuples, by path."""
    if isinstance(value, np.ndarray):
        return {path: value.shape}
    if isinstance(value, Mapping | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        parts = (_describe_structure(part, (*path, key)) for key, part in items)
        return {key: shape for part in parts for key, shape in part.items()}
    with suppress(ValueError):
        return {path: tuple(np.shape(value))}
    return {path: None}


def _format_structure(structure: Mapping[Any, Any]) -> str:
    if list(structure) == [()]:
        return str(structure[()])
    return str({"/".join(map(str, path)): shape for path, shape in structure.items()})


def _can_read(observation: Any, entry: Input) -> bool:
    """Return whether `observation` has the array. An array does not stand in for a Tuple."""
    for key in entry.path:
        if not isinstance(observation, Mapping | tuple | list):
            return False
        try:
            observation = observation[cast(Any, key)]
        except (LookupError, TypeError):
            return False
    return arguments.read_array([observation], replace(entry, path=())) is not None


def _covers_all(value: Any, paths: set[tuple[Hashable, ...]]) -> bool:
    """Return whether `paths` lead to every array in `value`. A list is an array or a Tuple."""
    if () in paths:
        return not isinstance(value, tuple)
    if not isinstance(value, Mapping | tuple | list):
        return False
    items = value.items() if isinstance(value, Mapping) else enumerate(value)
    return all(_covers_all(part, {p[1:] for p in paths if p[0] == key}) for key, part in items)


def _accepts_mask(candidate: Candidate, mask: Any) -> bool:
    if mask is None:
        return not candidate.format.masked
    with suppress(UsageError):
        return extract_mask({"action_mask": mask}, candidate.format.actions) is not None
    return False
