"""Atari's standard preprocessing, on an emulator that resets without reloading its ROM."""

from collections.abc import Mapping
from typing import Annotated, Any, final

import cv2
import gymnasium as gym
import numpy as np
from ale_py import Action, ALEInterface, AtariEnv, LoggerMode
from gymnasium.envs.registration import EnvSpec
from msgspec import Meta

from everlearn.core.errors import UsageError, create_unknown_name_error
from everlearn.core.settings import NonNegativeInt, UnitInterval
from everlearn.core.validation import validate_value
from everlearn.envs.registry import is_builtin

FRAME_SIDE = 84
STACKED_FRAMES = 4

_SUPPORTED_KWARGS = frozenset(
    {"difficulty", "frameskip", "full_action_space", "max_num_frames_per_episode", "mode"}
    | {"noop_max", "render_mode", "repeat_action_probability"}
)


@final
class AtariPreprocessing(gym.Wrapper[Any, Any, Any, Any]):
    """Frame skipping, sticky actions, no-op starts, and pixels, RAM or both as the observation.

    Pixels are the four latest frames, each the maximum of two screens, grayscale and 84 by 84.

    Seeding ALE reloads the ROM, which takes longer than a short episode. So the emulator is kept
    deterministic, a reset restores a snapshot, and sticky actions are drawn here by ALE's rule:
    on each frame, the previous action is repeated with `repeat_action_probability`.
    """

    def __init__(self, spec: EnvSpec, observe: str | None, kwargs: Mapping[str, Any]) -> None:
        options = dict(kwargs)
        if "obs_type" in options:
            raise UsageError('Select the Atari observation with observe="pixels" or "ram".')
        if options.get("continuous"):
            raise UsageError("Atari's continuous actions are not supported; remove 'continuous'.")
        for key in options.keys() - _SUPPORTED_KWARGS - {"continuous"}:
            raise create_unknown_name_error("key in kwargs", key, sorted(_SUPPORTED_KWARGS))
        _validate_registration(spec, observe, options)
        observe = observe or ("ram" if spec.kwargs.get("obs_type") == "ram" else "pixels")
        repeat_probability = options.pop(
            "repeat_action_probability", spec.kwargs.get("repeat_action_probability", 0.25)
        )
        self.repeat_action_probability = validate_value(
            "repeat_action_probability", repeat_probability, UnitInterval
        )
        # All of ALE's own ids get the standard 4, including the NoFrameskip ones.
        frameskip = 4 if is_builtin(spec) else spec.kwargs.get("frameskip", 4)
        self.frameskip = validate_value(
            "frameskip", options.pop("frameskip", frameskip), Annotated[int, Meta(ge=1)]
        )
        self.noop_max = validate_value("noop_max", options.pop("noop_max", 30), NonNegativeInt)

        ALEInterface.setLoggerMode(LoggerMode.Error)
        atari_env = AtariEnv(**spec.kwargs | options | {"repeat_action_probability": 0.0})
        super().__init__(atari_env)
        self._ale = atari_env.ale
        self._initial_state = self._ale.cloneState(include_rng=True)
        self._action_set = (
            self._ale.getLegalActionSet()
            if atari_env.action_space == gym.spaces.Discrete(len(self._ale.getLegalActionSet()))
            else self._ale.getMinimalActionSet()
        )
        self._current_action = Action.NOOP
        self.observation_type = observe
        self._screens = np.zeros((2, *self._ale.getScreenDims()), np.uint8)
        self._frames = np.zeros((STACKED_FRAMES, FRAME_SIDE, FRAME_SIDE), np.uint8)
        spaces: dict[str, gym.Space[Any]] = {
            "pixels": gym.spaces.Box(0, 255, self._frames.shape, np.uint8),
            "ram": gym.spaces.Box(0, 255, (self._ale.getRAMSize(),), np.uint8),
        }
        self.observation_space = gym.spaces.Dict(spaces) if observe == "both" else spaces[observe]
        self.action_names = tuple(action.name for action in self._action_set)
        frame_limit = self._ale.getInt("max_num_frames_per_episode")
        self.atari_step_limit = -(-frame_limit // self.frameskip) or None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Start a game. `seed` and the subsequent actions determine it."""
        if seed is not None:
            self.np_random = np.random.default_rng(seed)
        self._ale.restoreState(self._initial_state)
        self._ale.reset_game()
        self._current_action = Action.NOOP
        for _ in range(self.np_random.integers(1, self.noop_max + 1) if self.noop_max else 0):
            self._ale.act(Action.NOOP)
        if self.observation_type != "ram":
            self._ale.getScreenGrayscale(self._screens[0])
            self._frames[:] = _resize_frame(self._screens[0])
        return self._get_observation(), {"lives": self._ale.lives()}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Repeat `action` for `frameskip` frames."""
        ale, requested_action, reward = self._ale, self._action_set[action], 0
        observes_pixels = self.observation_type != "ram"
        for remaining_frames in reversed(range(self.frameskip)):
            if self._current_action != requested_action and (
                self.np_random.random() >= self.repeat_action_probability
            ):
                self._current_action = requested_action
            reward += ale.act(self._current_action)
            if observes_pixels and remaining_frames < len(self._screens):
                ale.getScreenGrayscale(self._screens[remaining_frames])
        if observes_pixels:
            # Games draw some objects on alternate frames only.
            screen = np.maximum(*self._screens) if self.frameskip > 1 else self._screens[0]
            self._frames[:-1] = self._frames[1:]
            self._frames[-1] = _resize_frame(screen)
        terminated, truncated = ale.game_over(with_truncation=False), ale.game_truncated()
        return self._get_observation(), float(reward), terminated, truncated, {"lives": ale.lives()}

    def _get_observation(self) -> Any:
        if self.observation_type == "both":
            return {"pixels": self._frames.copy(), "ram": self._ale.getRAM()}
        return self._frames.copy() if self.observation_type == "pixels" else self._ale.getRAM()


def _validate_registration(spec: EnvSpec, observe: str | None, options: Mapping[str, Any]) -> None:
    """Reject the settings of a user's id that the preprocessing does not support."""
    if is_builtin(spec):
        return
    registered = {**spec.kwargs, **options}
    if registered.get("obs_type") == "rgb" and observe is None:
        setting, hint = 'obs_type="rgb"', 'Pass observe="pixels" for grayscale frames'
    elif isinstance(frameskip := registered.get("frameskip"), tuple) and "frameskip" not in options:
        setting, hint = f"frameskip={frameskip}", "Give an integer frameskip in kwargs"
    elif flags := [name for name in ("continuous", "sound_obs") if registered.get(name)]:
        setting, hint = f"{flags[0]}=True", "Remove it"
    elif spec.additional_wrappers:
        setting, hint = "additional_wrappers", "Remove them"
    else:
        return
    raise UsageError(
        f"{spec.id} is registered with {setting}, which Atari preprocessing does not support. "
        f"{hint}, or pass `lambda: gym.make({spec.id!r})` to use the env without preprocessing."
    )


def _resize_frame(screen: np.ndarray) -> np.ndarray:
    return cv2.resize(screen, (FRAME_SIDE, FRAME_SIDE), interpolation=cv2.INTER_AREA)
