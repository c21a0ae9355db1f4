"""A simulator with hidden state, whose second version gains a sensor and an action.

python examples/upgrade/upgrade.py runs/upgrade
"""

import gymnasium as gym
import numpy as np


class Cart(gym.Env):
    """Keep a cart on the middle of an icy track. Its speed is hidden, so it needs memory.

    Version 2 is on a slope, which a second sensor measures, and has a brake.
    """

    def __init__(self, version=1):
        self.version = version
        self.sensors = ["position"] if version == 1 else ["slope", "position"]
        self.actions = ["left", "right"] if version == 1 else ["brake", "left", "right"]
        self.observation_space = gym.spaces.Box(-2.0, 2.0, (len(self.sensors),), np.float32)
        self.action_space = gym.spaces.Discrete(len(self.actions))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.speed = self.np_random.uniform([-1, -0.1], [1, 0.1])
        self.slope = 0.0 if self.version == 1 else self.np_random.uniform(-1, 1)
        return self.get_observation(), {}

    def step(self, action):
        acceleration = {"left": -0.04, "right": 0.04, "brake": -self.speed}[self.actions[action]]
        self.speed += acceleration + 0.01 * self.slope
        self.position = np.clip(self.position + self.speed, -2, 2)
        return self.get_observation(), float(abs(self.position) < 0.2), False, False, {}

    def get_observation(self):
        return np.float32([getattr(self, sensor) for sensor in self.sensors])
