"""Rendering of an agent's greedy episodes."""

import os
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path

import numpy as np

from everlearn.agent.agent import Agent
from everlearn.agent.policy import Policy
from everlearn.agent.video import FrameSink, open_video_file, open_window
from everlearn.core.errors import RunError, UsageWarning
from everlearn.core.settings import PositiveInt, Seed
from everlearn.core.validation import validate_value
from everlearn.envs.rendering import RenderingEnv
from everlearn.envs.task import Task
from everlearn.training.evaluation import Evaluation

DEFAULT_STEP_LIMIT = 3_000
"""The step at which an episode is truncated if its env declares no time limit."""


def play(
    agent: Agent,
    task: str | Task,
    video: str | os.PathLike[str] | None = None,
    *,
    episodes: int = 1,
    seed: int = 0,
    max_steps: int | None = None,
) -> Evaluation:
    """Render the episodes that `Agent.evaluate` plays, and return their scores.

    Args:
        agent: An agent that has learned the task.
        task: The task, or its name.
        video: An .mp4, .webm or .gif file to write. Without it, a window opens.
        episodes: The number of episodes, unless the window is closed first.
        seed: The first episode's seed.
        max_steps: The step limit of an episode. By default the env's time limit, or else 3,000.
    """
    episodes = validate_value("episodes", episodes, PositiveInt)
    seed = validate_value("seed", seed, Seed)
    max_steps = validate_value("max_steps", max_steps, PositiveInt | None)
    policy, task = agent.policy(task), agent.task(task)
    step_limit = max_steps or task.format.step_limit
    returns, lengths = [], []
    with (
        closing(RenderingEnv(task)) as renderer,
        _open_frame_sink(task, renderer, video) as write_frame,
    ):
        for episode_seed in range(seed, seed + episodes):
            episode_return, length, is_open = 0.0, 0, True
            for length, reward in enumerate(_run_episode(policy, task, renderer, episode_seed)):
                episode_return += reward
                is_open = write_frame(renderer.render_frame())
                if not is_open or length == (step_limit or DEFAULT_STEP_LIMIT):
                    break
            returns.append(episode_return)
            lengths.append(length)
            if not is_open:
                break
    if not step_limit and DEFAULT_STEP_LIMIT in lengths:
        warnings.warn(
            f"Task {task.name!r} declares no time limit, so episodes were truncated at "
            f"{DEFAULT_STEP_LIMIT:,} steps. Choose another limit with --max-steps.",
            UsageWarning,
            stacklevel=2,
        )
    return Evaluation(returns, lengths)


def _open_frame_sink(
    task: Task, renderer: RenderingEnv, video: str | os.PathLike[str] | None
) -> AbstractContextManager[FrameSink]:
    if video is None:
        return open_window(task.name, renderer.steps_per_second)
    return open_video_file(Path(video).expanduser(), renderer.steps_per_second)


def _run_episode(policy: Policy, task: Task, renderer: RenderingEnv, seed: int) -> Iterator[float]:
    """Yield zero after the reset, and then each step's reward."""
    policy.reset()
    with _wrap_env_errors(task, "reset"):
        observation, info = renderer.env.reset(seed=seed)
    reward, is_done = 0.0, False
    yield reward
    while not is_done:
        mask = info.get("action_mask") if task.format.masked else None
        action = policy(observation, reward=reward, action_mask=mask)
        with _wrap_env_errors(task, "step"):
            observation, env_reward, terminated, truncated, info = renderer.env.step(action)
            reward, is_done = float(np.asarray(env_reward).item()), terminated or truncated
        yield reward


@contextmanager
def _wrap_env_errors(task: Task, method_name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise RunError(
            f"The env of task {task.name!r} is at fault: {method_name}() failed with {error!r}."
        ) from error
