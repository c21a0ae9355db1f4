"""The wrappers that implement the arguments of a `Task`."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, final

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.wrappers import TransformAction, TransformObservation

from everlearn.core.actions import ContinuousActions
from everlearn.core.errors import UsageError, create_unknown_name_error

Env = gym.Env[Any, Any]

RAW_OBSERVATION = "<raw observation>"
"""The key in `info` of the observation before `observe` and `hide`."""

_MAX_COMBINATIONS = 10_000


def iterate_layers(env: Env) -> Iterator[Env]:
    """Yield the wrappers from the outside in, then the base env."""
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env
    yield env


def hide_entries(env: Env, hidden_indices: Sequence[int]) -> Env:
    """Remove entries from a vector observation."""
    space = env.observation_space
    if not isinstance(space, Box) or len(space.shape) != 1:
        raise UsageError(f"hide needs a vector observation, but the env gives {space}.")
    size = space.shape[0]
    if invalid_indices := [index for index in hidden_indices if not -size <= index < size]:
        raise UsageError(
            f"hide names entry {invalid_indices[0]}, but the entries are 0 to {size - 1}."
        )
    selected = np.delete(np.arange(size), hidden_indices)
    if not selected.size:
        raise UsageError("hide removes every entry of the observation; keep at least one.")
    visible_space = Box(space.low[selected], space.high[selected], dtype=space.low.dtype.type)
    env = TransformObservation(
        env, lambda observation: np.asarray(observation)[selected], visible_space
    )
    vars(env)["entries_before_hiding"] = size
    return env


def select_keys(env: Env, keys: Sequence[str]) -> Env:
    """Select `keys` from a Dict observation. "arm/angles" addresses a nested Dict."""
    if not isinstance(env.observation_space, Dict):
        raise UsageError(
            f"A list in observe needs a Dict observation, not {env.observation_space}."
        )
    space = _select_subspace(env.observation_space, keys)
    return TransformObservation(
        env, lambda observation: _filter_observation(observation, space), space
    )


def _select_subspace(space: Dict, keys: Sequence[str]) -> Dict:
    nested_keys: dict[str, list[str]] = {}
    for key in set(keys) - set(space.spaces):
        outer, _, inner = key.partition("/")
        if not isinstance(space.spaces.get(outer), Dict):
            raise create_unknown_name_error("key in observe", key, map(str, space.spaces))
        nested_keys.setdefault(outer, []).append(inner)
    selected = []
    for key, entry in space.spaces.items():
        if key in keys:
            selected.append((key, entry))
        elif key in nested_keys and isinstance(entry, Dict):
            selected.append((key, _select_subspace(entry, nested_keys[key])))
    return Dict(selected)


def _filter_observation(observation: Any, space: gym.Space[Any]) -> Any:
    if not isinstance(space, Dict):
        return observation
    return {
        key: _filter_observation(observation[key], entry) for key, entry in space.spaces.items()
    }


def discretize_actions(env: Env, level_count: int) -> Env:
    """Replace a Box of actions by a grid of `level_count` values per axis, bounds included."""
    space = env.action_space
    if not isinstance(space, Box) or not space.is_bounded():
        raise UsageError(f"discretize needs a bounded Box of actions, but the env takes {space}.")
    if level_count**space.low.size > _MAX_COMBINATIONS:
        raise UsageError(
            f"discretize={level_count} in {space.low.size} dimensions gives more than "
            f"{_MAX_COMBINATIONS:,} actions. Use fewer values."
        )
    low, high = (tuple(bound.ravel().tolist()) for bound in (space.low, space.high))
    original_space = ContinuousActions(low, high, space.shape, space.low.dtype.name)
    env_actions = list_discretized_actions(original_space, level_count)
    env = TransformAction(
        env, lambda action: env_actions[action].copy(), Discrete(len(env_actions))
    )
    vars(env)["discretized_space"] = original_space
    return env


def list_discretized_actions(space: ContinuousActions, level_count: int) -> np.ndarray:
    """Return the env's action for each action of `discretize=level_count`."""
    low, high = np.array([space.low, space.high], space.dtype)
    values = np.linspace(low, high, level_count, axis=1)
    return np.array(list(product(*values)), space.dtype).reshape(-1, *space.env_shape)


@final
class ShiftedActions(gym.Wrapper[Any, Any, Any, Any]):
    """Maps action a to (a + shift) modulo the action count, and permutes the action mask."""

    def __init__(self, env: Env, shift: int) -> None:
        super().__init__(env)
        if not isinstance(space := env.action_space, Discrete):
            raise UsageError(
                f"shift_actions needs discrete actions in one Discrete space, but the env takes "
                f"{space}."
            )
        self._start, self._count, self._shift = int(space.start), int(space.n), shift

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return observation, self._shift_action_mask(info)

    def step(self, action: Any) -> Any:
        env_action = self._start + (action - self._start + self._shift) % self._count
        *result, info = self.env.step(env_action)
        return *result, self._shift_action_mask(info)

    def _shift_action_mask(self, info: dict[str, Any]) -> dict[str, Any]:
        if not info or "action_mask" not in info:
            return info
        return info | {"action_mask": np.roll(info["action_mask"], -self._shift)}


@final
class RawObservationInfo(gym.Wrapper[Any, Any, Any, Any]):
    """Adds the observation to `info`, for teachers. With a `key`, it passes on only that entry."""

    def __init__(self, env: Env, key: str | None) -> None:
        super().__init__(env)
        self._key = key
        if key:
            assert isinstance(env.observation_space, Dict)
            self.observation_space = env.observation_space[key]

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        return self._split_observation(*self.env.reset(seed=seed, options=options))

    def step(self, action: Any) -> Any:
        observation, *result, info = self.env.step(action)
        observation, info = self._split_observation(observation, info)
        return observation, *result, info

    def _split_observation(self, observation: Any, info: Any) -> tuple[Any, dict[str, Any]]:
        selected = observation[self._key] if self._key else observation
        return selected, {**(info or {}), RAW_OBSERVATION: observation}


@final
class StickyActionReset(gym.Wrapper[Any, Any, Any, Any]):
    """Clears MinAtar's sticky action on reset, so that the seed determines the episode."""

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self.get_wrapper_attr("game").last_action = 0
        return self.env.reset(seed=seed, options=options)
