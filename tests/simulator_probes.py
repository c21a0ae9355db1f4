"""Envs for worker processes and vector envs. They share no state and import no torch."""

import os
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

GAIN = 1.0


class Walk(gym.Env):
    """A random walk that also draws from NumPy's global generator. Episodes last 3 to 9 steps."""

    observation_space = Box(-np.inf, np.inf, (2,))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.steps_left = (
            self.np_random.normal(size=2),
            self.np_random.integers(3, 10),
        )
        return np.float32(self.position), {}

    def step(self, action):
        self.position = self.position + np.random.normal(size=2) / 4 + [action - 0.5, 0]
        self.steps_left -= 1
        reward = GAIN * float(self.position[0])
        return np.float32(self.position), reward, self.steps_left == 0, False, {}


class LevelWalk(Walk):
    """Adds its class's `level` to the rewards after an instance's 20th step."""

    level = 0

    def __init__(self):
        self.step_count = 0

    @classmethod
    def set_level(cls, level):
        cls.level = level

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.step_count += 1
        return observation, reward + self.level * (self.step_count > 20), *rest


class UnseededWalk(Walk):
    """Observes samples of its class's unseeded space."""

    def step(self, action):
        return self.observation_space.sample(), *super().step(action)[1:]


class ScenarioWalk(Walk):
    """Ignores its seed, and plays a fixed sequence of episodes."""

    def __init__(self):
        self.scenario = 0

    def reset(self, *, seed=None, options=None):
        self.scenario += 1
        np.random.seed(self.scenario)
        return super().reset(seed=self.scenario)


class FailingWalk(Walk):
    """Fails at the 30th step of an instance. `directory` receives a file for each process id."""

    def __init__(self, fault, directory=None):
        self.fault, self.step_count = fault, 0
        if directory:
            Path(directory, str(os.getpid())).touch()

    def step(self, action):
        self.step_count += 1
        if self.step_count == 30:
            self.trigger_fault()
        return super().step(action)

    def trigger_fault(self):
        if self.fault == "raise":
            raise ZeroDivisionError("the probe broke")
        if self.fault == "exit":
            os._exit(3)
        if self.fault == "abort":
            os.abort()
        if self.fault == "kill parent":
            os.kill(int(os.environ["LEARNER_ID"]), signal.SIGKILL)
        time.sleep(600)


class Chain(gym.Env):
    """Has a reward of 1 per step. It terminates after `length` steps and observes the step index.

    Without a `length` it never terminates, and its observation is constant.
    """

    observation_space = Box(0, 1, (4,))
    action_space = Discrete(2)

    def __init__(self, length=None):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.index = 0
        return np.eye(4, dtype=np.float32)[0], {}

    def step(self, action):
        self.index += bool(self.length)
        return np.eye(4, dtype=np.float32)[self.index], 1.0, self.index == self.length, False, {}


class NativeVectorEnv(gym.vector.VectorEnv):
    """Behaves as a natively batched env: one integer seed, and `reset_mask` only if DISABLED."""

    def __init__(self, create_env, num_envs, mode):
        self._inner = gym.vector.SyncVectorEnv(
            [create_env] * num_envs, copy=False, autoreset_mode=mode
        )
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": mode}
        self.single_observation_space = self._inner.single_observation_space
        self.single_action_space = self._inner.single_action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed=None, options=None):
        assert not isinstance(seed, list)
        assert not options or self.metadata["autoreset_mode"] == AutoresetMode.DISABLED
        return self._inner.reset(seed=seed, options=options)

    def step(self, actions):
        return self._inner.step(actions)


class ListVecEnv:
    """The interface of Stable-Baselines3's `VecEnv`."""

    def __init__(self, create_env, num_envs):
        self.envs = [create_env() for _ in range(num_envs)]
        self.num_envs, self.reset_infos = num_envs, [{}] * num_envs
        self.observation_space = self.envs[0].observation_space
        self.action_space = self.envs[0].action_space

    @property
    def unwrapped(self):
        return self

    def seed(self, seed):
        self.first_seed = seed

    def reset(self):
        starts = [env.reset(seed=self.first_seed + index) for index, env in enumerate(self.envs)]
        self.reset_infos = [info for _, info in starts]
        return np.array([observation for observation, _ in starts])

    def step(self, actions):
        self.step_async(actions)
        return self.step_wait()

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        rows = []
        for index, (env, action) in enumerate(zip(self.envs, self.actions, strict=True)):
            observation, reward, terminated, truncated, info = env.step(action)
            info = info | {"TimeLimit.truncated": truncated and not terminated}
            if terminated or truncated:
                info["terminal_observation"] = observation
                observation, self.reset_infos[index] = env.reset()
            rows.append((observation, reward, terminated or truncated, info))
        *arrays, infos = zip(*rows, strict=True)
        return *map(np.array, arrays), list(infos)

    def env_method(self, name, *arguments):
        return [getattr(env, name)(*arguments) for env in self.envs]

    def close(self):
        self.env_method("close")
