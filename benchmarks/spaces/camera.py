"""A task with two sensors, neither of which is sufficient alone."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

IMAGE_SIZE = 32
MOVES = np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]]) * 0.1


class Reach(gym.Env):
    """The camera shows a target but not the hand, whose position is a vector.

    Touching the target gives reward 1 and terminates. Each step also rewards the progress.
    """

    observation_space = Dict(
        camera=Box(0, 255, (IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8), hand=Box(0, 1, (2,))
    )
    action_space = Discrete(len(MOVES))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hand, self.target = self.np_random.uniform(0.1, 0.9, (2, 2))
        self.image = np.zeros((IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
        row, column = (self.target * IMAGE_SIZE).astype(int)
        self.image[row - 2 : row + 2, column - 2 : column + 2, 0] = 255
        return self.get_observation(), {}

    def step(self, action):
        previous_distance = np.linalg.norm(self.hand - self.target)
        self.hand = (self.hand + MOVES[action]).clip(0, 1)
        distance = np.linalg.norm(self.hand - self.target)
        touched = bool(distance < 0.1)
        return (
            self.get_observation(),
            touched + previous_distance - distance,
            touched,
            False,
            {"success": touched},
        )

    def get_observation(self):
        return {"camera": self.image, "hand": self.hand.astype(np.float32)}
