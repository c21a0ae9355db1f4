"""Time stages on slow simulators: in this process, with workers, and with SB3's SubprocVecEnv.

    python benchmarks/speed/simulators.py [--scale 0.1] [--cases waiting,curve]

Every time includes constructing the envs and starting the workers. The rows for Stable-Baselines3
need that package. Run it on an idle machine, without OMP_NUM_THREADS=1.
"""

import argparse
import importlib.util
import os
import time
from functools import partial
from unittest.mock import patch

import gymnasium as gym
import numpy as np

import everlearn as el

ENV_COUNT = 8


class Simulator(gym.Env):
    """A point that is pushed towards the origin. A step waits or computes for `seconds`."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, seconds, is_waiting):
        self.seconds, self.is_waiting = seconds, is_waiting

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.normal(size=2).astype(np.float32)
        return self.state, {}

    def step(self, action):
        if self.is_waiting:
            time.sleep(self.seconds)
        else:
            end_time = time.thread_time() + self.seconds
            while time.thread_time() < end_time:
                pass
        self.state = self.state + np.float32([action - 0.5, 0]) / 5
        return self.state, -abs(float(self.state[0])), False, False, {}


def create_simulator(seconds=0.01, is_waiting=True):
    """Return a simulator with episodes of 40 steps."""
    return gym.wrappers.TimeLimit(Simulator(seconds, is_waiting), 40)


def time_stage(env, steps, has_workers=True, **settings):
    """Return the seconds of `learn`, and the agent's digest."""
    task, agent = el.Task(env, name="task"), el.Agent()
    with patch.dict(os.environ, {} if has_workers else {"EVERLEARN_ENV_WORKERS": "0"}):
        start_time = time.perf_counter()
        agent.learn(task, steps, settings)
        return time.perf_counter() - start_time, agent.digest("task")


def compare_placements(label, env, steps, repeat_count=1, **settings):
    """Print the best times without workers and by default."""
    runs = [
        [time_stage(env, steps, flag, eval_every=0, **settings) for flag in (False, True)]
        for _ in range(repeat_count)
    ]
    local, chosen = (min(run[index][0] for run in runs) for index in (0, 1))
    is_equal = len({digest for run in runs for _, digest in run}) == 1
    print(
        f"{label}, {steps:,} steps: {local:.2f} s in this process, {chosen:.2f} s by default "
        f"({local / chosen:.2f}x), equal weights: {is_equal}",
        flush=True,
    )


def time_sb3(steps):
    """Print the time of SB3's DQN on the waiting simulator."""
    from stable_baselines3 import DQN
    from stable_baselines3.common.vec_env import SubprocVecEnv

    start_time = time.perf_counter()
    env = SubprocVecEnv([create_simulator] * ENV_COUNT)
    # One gradient step per 2 env steps, as in everlearn's default for this budget.
    model = DQN(
        "MlpPolicy", env, batch_size=64, train_freq=1, gradient_steps=ENV_COUNT // 2, device="cpu"
    )
    ready_time = time.perf_counter()
    model.learn(steps)
    end_time = time.perf_counter()
    env.close()
    print(
        f"  SB3 DQN with SubprocVecEnv: {end_time - start_time:.2f} s, "
        f"or {end_time - ready_time:.2f} s without start-up",
        flush=True,
    )


def time_waiting_env(scale):
    """Compare with this process and with SB3."""
    steps = int(3_200 * scale)
    compare_placements("10 ms waiting, 8 envs", create_simulator, steps, envs=ENV_COUNT)
    if importlib.util.find_spec("stable_baselines3"):
        time_sb3(steps)


def time_computing_env(scale):
    """Compare a CPU-bound env with this process."""
    env = partial(create_simulator, 0.001, is_waiting=False)
    compare_placements("1 ms CPU-bound, 8 envs", env, int(12_000 * scale), envs=ENV_COUNT)


def time_cartpole(scale):
    """Check that a cheap env is no slower."""
    compare_placements("CartPole-v1", "CartPole-v1", int(10_000 * scale), repeat_count=2)


def time_curve(scale):
    """Print the default curve's share of a stage."""
    steps = int(6_400 * scale)
    without_curve, with_curve = (
        time_stage(create_simulator, steps, envs=ENV_COUNT, **settings)[0]
        for settings in ({"eval_every": 0}, {})
    )
    print(
        f"10 ms waiting, {steps:,} steps: {with_curve:.2f} s, and {without_curve:.2f} s without "
        f"the default curve, whose share is {1 - without_curve / with_curve:.0%}"
    )


CASES = {
    "waiting": time_waiting_env,
    "computing": time_computing_env,
    "cartpole": time_cartpole,
    "curve": time_curve,
}


def main():
    """Run the selected cases."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on all step counts")
    parser.add_argument("--cases", default=",".join(CASES))
    arguments = parser.parse_args()
    time_stage("CartPole-v1", 500, eval_every=0)  # Torch's first calls are slow.
    for name in arguments.cases.split(","):
        CASES[name](arguments.scale)


if __name__ == "__main__":
    main()
