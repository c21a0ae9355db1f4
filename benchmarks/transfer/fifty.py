"""Fifty tiny tasks under `grow`: the time to learn one more, and to act, by tens of tasks."""

import argparse
import time
from statistics import median

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

import everlearn as el

STEPS = 1_000
CALL_COUNT = 500


class Classification(gym.Env):
    """One-step episodes: classify a point. `task_index` determines the size and the classes."""

    def __init__(self, task_index):
        generator = np.random.default_rng(task_index)
        self.weights = generator.normal(size=(2 + task_index % 2, 2 + task_index % 5))
        self.action_space = Discrete(len(self.weights))
        self.observation_space = Box(-1, 1, self.weights.shape[1:])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.point = self.np_random.uniform(-1, 1, self.weights.shape[1]).astype(np.float32)
        return self.point, {}

    def step(self, action):
        return self.point, float(action == (self.weights @ self.point).argmax()), True, False, {}


def measure_action_microseconds(agent, task):
    """Return the CPU time of one call of a task's policy."""
    policy, (observation, _) = agent.policy(task), task.make_env().reset(seed=0)
    start_time = time.process_time()
    for _ in range(CALL_COUNT):
        policy(observation)
    return (time.process_time() - start_time) / CALL_COUNT * 1e6


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    agent, rows = el.Agent(seed=parser.parse_args().seed), []
    for task_index in range(50):
        task = el.Task(Classification, f"sort-{task_index}", kwargs={"task_index": task_index})
        start_time = time.process_time()
        agent.learn(task, STEPS, {"eval_every": 0, "cores": 1})
        seconds = time.process_time() - start_time
        rows.append(
            (seconds, measure_action_microseconds(agent, task), agent.evaluate(task, 200).mean)
        )
        if len(rows) % 10 == 0:
            learn_seconds, action_microseconds, score = map(median, zip(*rows[-10:], strict=True))
            print(
                f"tasks {task_index - 8} to {task_index + 1}: {learn_seconds:.2f} s to learn, "
                f"{action_microseconds:.0f} us to act, "
                f"score {score:.2f}, {agent.parameter_count:,} weights"
            )
