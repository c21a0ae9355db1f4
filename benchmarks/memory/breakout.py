"""MinAtar's Breakout without the ball's trail, so that a frame does not show its direction."""

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import TransformObservation

import everlearn as el

VISIBLE_CHANNELS = [0, 1, 3]  # Paddle, ball and bricks.


def flickering() -> gym.Env:
    """Create the env without the trail, and hide the ball in each frame with probability 2/3."""
    env = without_trail()
    generator = np.random.default_rng(0)

    def mask_ball(frame: np.ndarray) -> np.ndarray:
        return frame & [True, generator.random() < 1 / 3, True]

    return TransformObservation(env, mask_ball, env.observation_space)


def without_trail() -> gym.Env:
    """Create the env without the trail channel."""
    env = el.Task("MinAtar/Breakout-v1").make_env()
    space = gym.spaces.Box(0, 1, (10, 10, len(VISIBLE_CHANNELS)), bool)
    return TransformObservation(env, lambda frame: frame[..., VISIBLE_CHANNELS], space)
