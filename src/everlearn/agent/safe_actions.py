"""Keeping an action inside the action space of every task that the env may be."""

from collections.abc import Hashable, Sequence
from typing import Any, final

import numpy as np

from everlearn.core.actions import ActionFormat, Actions, MultiActions
from everlearn.core.errors import UsageError


@final
class ActionBounds:
    """The bounds of several tasks' action spaces. `is_plausible` has the axes (task, row)."""

    def __init__(self, names: Sequence[str], formats: Sequence[ActionFormat]) -> None:
        self._names = names
        kinds, self._lows, self._highs = zip(*map(_describe_bounds, formats), strict=True)
        self._kinds = np.array([[kinds.index(kind)] for kind in kinds])
        self._first_actions, self._last_actions = (
            np.array([[0 if np.ndim(bound) else bound] for bound in bounds])
            for bounds in (self._lows, self._highs)
        )
        bounds = list(zip(kinds, self._lows, self._highs, strict=True))
        self._exceeds = np.array([[_exceeds(own, other) for other in bounds] for own in bounds])

    def find_unrestricted_tasks(self, is_plausible: np.ndarray) -> np.ndarray:
        """Return whether each task's action space lies within that of every plausible task."""
        return np.asarray(~(self._exceeds @ is_plausible))

    def require_common_kind(self, is_plausible: np.ndarray, choices: np.ndarray) -> None:
        """Raise `UsageError` if the actions of a row's plausible tasks differ in type or shape."""
        if (is_other := is_plausible & (self._kinds != self._kinds[choices, 0])).any():
            raise self._create_error(is_plausible[:, is_other.any(axis=0).argmax()])

    def restrict_masks(
        self, masks: np.ndarray | bool, action_format: Actions, is_plausible: np.ndarray
    ) -> np.ndarray:
        """Return `masks` without the actions that a row's plausible tasks do not all have."""
        first = np.where(is_plausible, self._first_actions, -np.inf).max(axis=0)[:, None]
        last = np.where(is_plausible, self._last_actions, np.inf).min(axis=0)[:, None]
        actions = np.arange(action_format.start, action_format.start + action_format.count)
        restricted: np.ndarray = (actions >= first) & (actions <= last) & masks
        if not (has_action := restricted.any(axis=1)).all():
            raise self._create_error(is_plausible[:, has_action.argmin()])
        return restricted

    def clip_action(self, action: Any, is_plausible: np.ndarray) -> Any:
        """Clip an array to the bounds of one row's plausible tasks. Return others as they are."""
        if not isinstance(action, np.ndarray):
            return action
        tasks = np.flatnonzero(is_plausible)
        low = np.max([self._lows[task] for task in tasks], axis=0).reshape(action.shape)
        high = np.min([self._highs[task] for task in tasks], axis=0).reshape(action.shape)
        if (low > high).any():
            raise self._create_error(is_plausible)
        clipped = np.asarray(action.clip(low, high), action.dtype)
        return action if (clipped == action).all() else clipped

    def _create_error(self, is_plausible: np.ndarray) -> UsageError:
        names = ", ".join(repr(self._names[task]) for task in np.flatnonzero(is_plausible).tolist())
        return UsageError(
            f"The observation fits the tasks {names}, which have no action in common. Pass "
            "action_space=env.action_space to agent.policy() or to policy.reset()."
        )


def _describe_bounds(action_format: ActionFormat) -> tuple[Hashable, Any, Any]:
    """Return a key that is equal for spaces that differ only in bounds, and those bounds."""
    if isinstance(action_format, Actions):
        return Actions, action_format.start, action_format.start + action_format.count - 1
    if action_format.group:
        return action_format, (), ()
    kind = (type(action_format), action_format.env_shape)
    if isinstance(action_format, MultiActions):
        return kind, action_format.starts, np.add(action_format.starts, action_format.sizes) - 1
    return kind, action_format.low, action_format.high


def _exceeds(own: tuple[Hashable, Any, Any], other: tuple[Hashable, Any, Any]) -> bool:
    """Return whether the space with the `own` kind and bounds has an action outside `other`."""
    return own[0] != other[0] or bool(
        np.less(own[1], other[1]).any() or np.greater(own[2], other[2]).any()
    )
