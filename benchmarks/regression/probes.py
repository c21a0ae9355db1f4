"""Small envs that each isolate one weakness of value learning. Their best mean reward is 1."""

import gymnasium as gym
import numpy as np


class SignEnv(gym.Env):
    """Action 1 earns 1 if the first feature is positive, and action 0 if it is not."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.sample_observation(), {}

    def step(self, action):
        reward = float(action == (self.features[0] > 0))
        self.step_count += 1
        return self.sample_observation(), reward, False, False, {}

    def sample_observation(self):
        self.features = self.np_random.normal(size=self.observation_space.shape)
        return self.features.astype(np.float32)


class RewardOutlierEnv(SignEnv):
    """A third action terminates the episode with a reward of -1e6."""

    action_space = gym.spaces.Discrete(3)

    def step(self, action):
        if action == 2:
            return self.sample_observation(), -1e6, True, False, {}
        return super().step(action)


class RareLossEnv(SignEnv):
    """A third action earns 2, but -300 once in 50 steps, so its mean is far below its median."""

    action_space = gym.spaces.Discrete(3)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        if action == 2:
            reward = -300.0 if self.np_random.random() < 0.02 else 2.0
        return observation, reward, *rest


class ContinuousOutlierEnv(SignEnv):
    """The best action is half the first feature's sign. One above 0.9 terminates with -1e6."""

    action_space = gym.spaces.Box(-1, 1, (1,), np.float32)

    def step(self, action):
        if action[0] > 0.9:
            return self.sample_observation(), -1e6, True, False, {}
        reward = 1 - abs(float(action[0]) - np.sign(self.features[0]) / 2)
        return self.sample_observation(), reward, False, False, {}


class LateSensorEnv(SignEnv):
    """For an episode's first 400 steps, the first feature is 1e-6 times as large.

    The reward then depends on the second feature. Later it depends on their difference.
    """

    def sample_observation(self):
        observation = 100 * super().sample_observation()
        if self.step_count < 400:
            observation[0] *= 1e-6
        self.features[0] = observation[0] - observation[1]
        return observation


class TableEnv(SignEnv):
    """A table of 12 rows whose columns have scales from 1e-3 to 1e6. Its last row decides."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (12, 10), np.float32)

    def sample_observation(self):
        table = super().sample_observation()
        self.features = table[-1]
        return table * np.logspace(-3, 6, 10, dtype=np.float32)
