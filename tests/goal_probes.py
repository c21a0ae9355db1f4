"""Goal-conditioned envs with known answers."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary


def create_goal_space(goal_space):
    return Dict({"achieved_goal": goal_space, "desired_goal": goal_space})


class Conveyor(gym.Env):
    """Moves from position 0 to `length`, one per step. Action 1 costs 0.25, and does nothing else.

    The reward is 1 at the goal. The env reuses its arrays and its `info`, and `compute_reward`
    gives wrong values for a batch.
    """

    observation_space = create_goal_space(Box(0, 100, (1,), np.float32))
    action_space = Discrete(2)

    def __init__(self, goal=50, length=4, cost=0.25, terminates_at=None):
        self.goal, self.length, self.cost, self.terminates_at = goal, length, cost, terminates_at
        self.position, self.info = np.zeros(1, np.float32), {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position[:] = 0
        return self.get_observation(), {}

    def get_observation(self):
        return {"achieved_goal": self.position, "desired_goal": np.float32([self.goal])}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return float(np.all(achieved_goal == desired_goal)) - info["cost"]

    def step(self, action):
        self.position += 1
        position, observation = self.position[0], self.get_observation()
        self.info.update(cost=self.cost * action, is_success=position == self.goal)
        reward = Conveyor.compute_reward(self, self.position, self.goal, self.info)
        terminated, truncated = position == self.terminates_at, position == self.length
        return observation, reward, terminated, truncated, self.info


class BitFlipping(gym.Env):
    """Flips one bit per step, and terminates at the goal without `compute_terminated`."""

    def __init__(self, size=8, step_reward=-1.0):
        self.observation_space = create_goal_space(MultiBinary(size))
        self.action_space = Discrete(size)
        self.size, self.step_reward = size, step_reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits = self.goal = self.np_random.integers(2, size=self.size, dtype=np.int8)
        while (self.bits == self.goal).all():
            self.bits = self.np_random.integers(2, size=self.size, dtype=np.int8)
        return {"achieved_goal": self.bits, "desired_goal": self.goal}, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(axis=-1) + self.step_reward

    def step(self, action):
        self.bits[action] ^= 1
        is_success = bool((self.bits == self.goal).all())
        observation = {"achieved_goal": self.bits, "desired_goal": self.goal}
        reward = self.compute_reward(self.bits, self.goal, {})
        return observation, reward, is_success, False, {"is_success": is_success}


class PointReacher(gym.Env):
    """Moves a point in a cube, with a reward of 1 near the goal. It never terminates."""

    def __init__(self, size=3, radius=0.15):
        self.observation_space = create_goal_space(Box(-1, 1, (size,), np.float64))
        self.action_space = Box(-1, 1, (size,), np.float32)
        self.size, self.radius = size, radius

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.goal = self.np_random.uniform(-0.7, 0.7, (2, self.size))
        return {"achieved_goal": self.position, "desired_goal": self.goal}, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return 1.0 * (np.linalg.norm(achieved_goal - desired_goal, axis=-1) < self.radius)

    def step(self, action):
        self.position = np.clip(self.position + 0.25 * action, -1, 1)
        reward = self.compute_reward(self.position, self.goal, {})
        observation = {"achieved_goal": self.position, "desired_goal": self.goal}
        return observation, reward, False, False, {"is_success": reward > 0}
