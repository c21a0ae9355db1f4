"""Metaworld's tasks for the Sawyer arm, configured as in Continual World."""

from typing import Any, final

import gymnasium as gym
from metaworld.env_dict import ALL_V3_ENVIRONMENTS, ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE

_EPISODE_STEPS = 200


@final
class SawyerEnv(gym.Wrapper[Any, Any, Any, Any]):
    """Observes the goal, and samples goal and object positions from each episode's seed.

    Metaworld's own ids ignore `reset`'s seed, and spend seconds on a fixed list of goals.
    """

    metadata = {"render_modes": ["human", "rgb_array"], "render_fps": 80}  # noqa: RUF012

    def __init__(self, task: str, render_mode: str | None = None) -> None:
        env_class: Any = ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE[f"{task}-goal-observable"]
        self._arm = env_class(seed=0, render_mode=render_mode)
        self._arm._freeze_rand_vec = False
        self._arm.seeded_rand_vec = True
        super().__init__(self._arm)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._arm.seed(seed)
        return super().reset(options=options)


def register_envs() -> None:
    """Register every task as `Metaworld/<task>-v3`."""
    for task in ALL_V3_ENVIRONMENTS:
        gym.register(
            f"Metaworld/{task}",
            f"{__name__}:SawyerEnv",
            max_episode_steps=_EPISODE_STEPS,
            kwargs={"task": task},
        )
