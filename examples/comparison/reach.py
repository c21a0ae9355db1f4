"""The comparison's env and base model.

everlearn train examples/comparison/comparison.toml --out runs/comparison
"""

import gymnasium as gym
import numpy as np

import everlearn as el


class Reach(gym.Env):
    """Move to the origin, one axis at a time. The reward is the progress minus a step cost."""

    def __init__(self, axes=2):
        self.observation_space = gym.spaces.Box(-1.0, 1.0, (axes,), np.float32)
        self.action_space = gym.spaces.Discrete(2 * axes)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-1, 1, self.observation_space.shape)
        return self.position.astype(np.float32), {}

    def step(self, action):
        previous_distance = np.abs(self.position).sum()
        self.position[action // 2] += 0.2 if action % 2 else -0.2
        self.position = self.position.clip(-1, 1)
        distances = np.abs(self.position)
        reward, terminated = previous_distance - distances.sum() - 0.1, bool(distances.max() < 0.2)
        return self.position.astype(np.float32), reward, terminated, False, {}


def create_blueprint(task):
    """Return two hidden layers of 32 units, of which tasks can share the second."""
    encoders = {entry.name: [el.Dense("fc1", entry.size, 32)] for entry in task.inputs}
    return el.Blueprint(encoders, [el.Dense("fc2", 32, 32)], el.Head("out", 32, task.actions.count))
