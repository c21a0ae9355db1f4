"""Rendering a task's env to RGB frames."""

import warnings
from typing import final

import gymnasium as gym
import numpy as np

from everlearn.core.errors import UsageError
from everlearn.envs.task import Task

_RENDER_MODE = "rgb_array"
_ATARI_FRAMES_PER_SECOND = 60
_DEFAULT_STEPS_PER_SECOND = 15
_RENDER_HINT = (
    f"With render_mode={_RENDER_MODE!r}, its render() must return an array of shape "
    "(height, width, 3). `everlearn eval` runs without rendering."
)


@final
class RenderingEnv:
    """A task's env with `render_mode="rgb_array"`.

    Attributes:
        env: The env whose observations and actions the policy uses.
        steps_per_second: The step rate of real-time playback.
    """

    def __init__(self, task: Task) -> None:
        self._name = task.name
        try:
            with warnings.catch_warnings(action="ignore"):  # `render_frame` validates the mode.
                rendering_task = task.with_kwargs(render_mode=_RENDER_MODE)
                self.env = rendering_task.make_isolated_env()
        except UsageError:  # The env has no `render_mode` argument. Other errors recur here.
            self.env = task.make_isolated_env()
        if self.env.render_mode != _RENDER_MODE:
            vars(self.env.unwrapped)["render_mode"] = _RENDER_MODE
        self.steps_per_second: float = (
            _ATARI_FRAMES_PER_SECOND / self.env.get_wrapper_attr("frameskip")
            if task.is_atari
            else self.env.metadata.get("render_fps") or _DEFAULT_STEPS_PER_SECOND
        )

    def render_frame(self) -> np.ndarray:
        """Render the current state as a uint8 array of shape (height, width, 3)."""
        try:
            rendered: object = self.env.render()
        except (gym.error.DependencyNotInstalled, ImportError) as error:
            hint = 'pip install "everlearn[video]"' if "pygame" in str(error) else "Install it."
            raise self._create_render_error(f"a package is missing ({error})", hint) from error
        except Exception as error:
            raise self._create_render_error(
                f"render() failed with {error!r}", self._get_render_hint()
            ) from error
        frame = np.asarray(rendered)
        if frame.ndim == 2:
            frame = frame[..., None]
        if frame.ndim != 3 or frame.shape[2] not in (1, 3, 4) or not frame.size:
            description = f"shape {frame.shape}" if frame.ndim else type(rendered).__name__
            raise self._create_render_error(f"render() returned {description}", _RENDER_HINT)
        if frame.dtype.kind in "bf" and frame.max() <= 1:  # For example, MinAtar's.
            frame = frame * 255
        rgb_frame = np.broadcast_to(frame[..., :3], (*frame.shape[:2], 3))
        return np.ascontiguousarray(rgb_frame.clip(0, 255), np.uint8)

    def close(self) -> None:
        """Close the env."""
        self.env.close()

    def _get_render_hint(self) -> str:
        if hasattr(self.env.unwrapped, "mujoco_renderer"):
            return "Without a display, MuJoCo needs MUJOCO_GL=egl or MUJOCO_GL=osmesa."
        return _RENDER_HINT

    def _create_render_error(self, cause: str, hint: str) -> UsageError:
        return UsageError(f"The env of task {self._name!r} cannot be shown: {cause}. {hint}")
