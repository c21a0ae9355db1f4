"""Small envs, a small base model and settings for short seeded runs."""

import gymnasium as gym
import numpy as np

import everlearn as el

EPISODE_LENGTH = 6
SETTINGS = {
    "gamma": 0.5,
    "batch_size": 16,
    "steps_per_update": 4,
    "learning_starts": 40,
    "learning_rate": 0.01,
    "critic_width": 16,
    "envs": 2,
    "eval_episodes": 2,
    "precision": "float32",
    "cores": 1,
}
ACTION_SPACES = {
    "discrete": gym.spaces.Discrete(3),
    "continuous": gym.spaces.Box(-1.0, 1.0, (2,), np.float32),
    "multi-discrete": gym.spaces.MultiDiscrete([3, 2]),
    # Above 64 combinations, the network has one output per option.
    "factored": gym.spaces.MultiDiscrete([3, 5, 5]),
}


class TargetEnv(gym.Env):
    """Rewards actions that match the observation. Episodes end by termination or truncation."""

    def __init__(self, actions="discrete", size=3, reward_scale=1.0):
        self.observation_space = gym.spaces.Box(-1.0, 1.0, (size,), np.float32)
        self.action_space = ACTION_SPACES[actions]
        self.is_continuous = actions == "continuous"
        self.reward_scale = reward_scale

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self._sample_observation()

    def step(self, action):
        if self.is_continuous:
            reward = 1 - np.abs(action - self.observation[:2]).mean()
        else:
            reward = np.ravel(action)[0] == self.observation[:3].argmax()
        self.step_count += 1
        observation, info = self._sample_observation()
        terminated = bool(observation[-1] > 0.9)
        truncated = not terminated and self.step_count == EPISODE_LENGTH
        return observation, self.reward_scale * float(reward), terminated, truncated, info

    def _sample_observation(self):
        self.observation = self.np_random.uniform(-1, 1, self.observation_space.shape)
        action_mask = np.int8(np.arange(3) != self.np_random.integers(3))
        return self.observation.astype(np.float32), {"action_mask": action_mask}


def create_task(name, actions="discrete", size=3, reward_scale=1.0, **task_arguments):
    """Return a `TargetEnv` task. `task_arguments` go to `el.Task`."""
    kwargs = {"actions": actions, "size": size, "reward_scale": reward_scale}
    return el.Task(
        TargetEnv, name, kwargs=kwargs, max_episode_steps=EPISODE_LENGTH, **task_arguments
    )


def build_small_model(task):
    """Return a blueprint with two hidden layers of 16 units."""
    encoders = {entry.name: [el.Dense("fc1", entry.size, 16)] for entry in task.inputs}
    trunk = [el.Dense("fc2", 16, 16, normalize=True)]
    return el.Blueprint(encoders, trunk, el.Head("out", 16, task.actions.count))
