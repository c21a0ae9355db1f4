"""The tasks that every change to the default settings is judged on."""

from typing import NamedTuple

import probes

import everlearn as el


class Benchmark(NamedTuple):
    """A task, its step budget, and the mean return with which a seed passes."""

    task: el.Task
    steps: int
    threshold: float
    episodes: int = 20


BENCHMARKS = {
    "cartpole": Benchmark(el.Task("CartPole-v1"), 30_000, 475),
    "acrobot": Benchmark(el.Task("Acrobot-v1"), 40_000, -100),
    "mountaincar": Benchmark(el.Task("MountainCar-v0"), 50_000, -130),
    "lunarlander": Benchmark(el.Task("LunarLander-v3"), 100_000, 200),
    "minigrid": Benchmark(
        el.Task("MiniGrid-Empty-5x5-v0", observe=["image", "direction"]), 5_000, 0.9, episodes=1
    ),
    "doorkey": Benchmark(
        el.Task("MiniGrid-DoorKey-5x5-v0", observe=["image", "direction"]), 50_000, 0.9
    ),
    "frozenlake": Benchmark(el.Task("FrozenLake-v1"), 20_000, 0.6, episodes=200),
    "taxi": Benchmark(el.Task("Taxi-v4"), 100_000, 7, episodes=100),
    "minatar": Benchmark(el.Task("MinAtar/Breakout-v1"), 50_000, 7),
    "pendulum": Benchmark(el.Task("Pendulum-v1"), 8_000, -200),
    "reservoir-cartpole": Benchmark(
        el.Task("CartPole-v1", hide=[1, 3], memory="reservoir", max_episode_steps=200), 20_000, 195
    ),
    "reservoir-mountaincar": Benchmark(
        el.Task("MountainCar-v0", hide=[1], memory="reservoir"), 30_000, -130
    ),
    "reward-outlier": Benchmark(el.Task(probes.RewardOutlierEnv, max_episode_steps=25), 6_000, 23),
    # A learner that discounts outliers scores -101. The best policy scores 25.
    "rare-loss": Benchmark(
        el.Task(probes.RareLossEnv, max_episode_steps=25), 6_000, -40, episodes=100
    ),
    "continuous-outlier": Benchmark(
        el.Task(probes.ContinuousOutlierEnv, max_episode_steps=25), 6_000, 20
    ),
    "late-sensor": Benchmark(
        el.Task(probes.LateSensorEnv, max_episode_steps=800), 8_000, 740, episodes=2
    ),
    "table": Benchmark(el.Task(probes.TableEnv, max_episode_steps=25), 8_000, 20),
}
