"""Scores on tasks with mixed discrete and continuous actions, with the default settings.

python benchmarks/actions/mixed.py [TASK ...] [--seeds N]
"""

import argparse
import time

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple

import everlearn as el


class ToolChoice(gym.Env):
    """One step. Each of 8 unordered tools has its own best force, and the best tool returns 1.

    The other tools return at most 0.6, and tolerate a wider range of forces.
    """

    observation_space = Box(0, 1, (4,))
    action_space = Dict(tool=Discrete(8, start=-2), force=Box(0, 10, (1,)))
    BEST_TOOLS = (3, -2, 5, 0)
    FORCES = (8.0, 3.0, 2.0, 6.0, 9.0, 1.5, 4.0, 7.0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.integers(4)
        return np.eye(4, dtype=np.float32)[self.cue], {}

    def step(self, action):
        error = (action["force"][0] - self.FORCES[action["tool"] + 2]) / 5
        is_best = action["tool"] == self.BEST_TOOLS[self.cue]
        reward = 1 - 2 * error**2 if is_best else 0.6 - 0.2 * error**2
        return np.zeros(4, np.float32), float(reward), True, False, {}


class Switchboard(gym.Env):
    """One step. 12 switches copy the signs of 12 inputs, and a dial copies a 13th, for 1."""

    observation_space = Box(-1, 1, (13,))
    action_space = Tuple([MultiBinary(12), Box(-1, 1, (1,))])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        signs = self.np_random.choice([-1, 1], 12)
        self.state = np.float32([*signs, self.np_random.uniform(-1, 1)])
        return self.state, {}

    def step(self, action):
        switches, dial = action
        reward = np.mean(switches == (self.state[:12] > 0)) - (dial[0] - self.state[12]) ** 2
        return self.state, float(reward), True, False, {}


class Parking(gym.Env):
    """Turn, move and stop within 0.15 of a goal in 20 steps. Each choice has its own parameter.

    A step earns its progress less 0.05, and stopping at the goal earns 1.
    """

    observation_space = Box(-4, 4, (3,))
    action_space = Tuple([Discrete(3), Dict(angle=Box(-np.pi, np.pi, ()), length=Box(0, 0.5, ()))])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        radius, angle = self.np_random.uniform([0.5, -np.pi], [1.5, np.pi])
        self.goal, self.step_count = radius * np.exp(1j * angle), 0
        return self.observe(), {}

    def observe(self):
        return np.float32([self.goal.real, self.goal.imag, abs(self.goal)]).clip(-4, 4)

    def step(self, action):
        choice, parameters = action
        distance = abs(self.goal)
        if choice == 0:
            self.goal *= np.exp(-1j * float(parameters["angle"]))
        elif choice == 1:
            self.goal -= float(parameters["length"])
        has_parked = bool(choice == 2 and distance < 0.15)
        self.step_count += 1
        reward = distance - abs(self.goal) - 0.05 + has_parked
        return self.observe(), reward, has_parked, self.step_count == 20, {}


def select_parking_action(observation):
    """Turn towards the goal, move and stop."""
    x, y, distance = observation
    choice = 2 if distance < 0.15 else 0 if x < 0 or abs(y) > 0.1 else 1
    return choice, {"angle": np.arctan2(y, x), "length": min(x, 0.5)}


class Gearbox(gym.ActionWrapper):
    """Pendulum's torque as a direction (left, off or right) and a throttle for each direction."""

    def __init__(self):
        super().__init__(gym.make("Pendulum-v1"))
        self.action_space = Dict(
            direction=Discrete(3, start=-1), left=Box(0, 2, (1,)), right=Box(0, 2, (1,))
        )

    def action(self, action):
        return action["direction"] * action["left" if action["direction"] < 0 else "right"]


TASKS = {
    "tools": (ToolChoice, 3_000),
    "switches": (Switchboard, 5_000),
    "gearbox": (Gearbox, 10_000),
    "parking": (Parking, 10_000),
}
EPISODES = 50


def score_parking_controller():
    """Return the mean return of `select_parking_action`."""
    env, total = Parking(), 0.0
    for seed in range(1_000):
        observation, is_done = env.reset(seed=seed)[0], False
        while not is_done:
            observation, reward, *ends, _ = env.step(select_parking_action(observation))
            total, is_done = total + reward, any(ends)
    return total / 1_000


def main():
    """Print each task's greedy return for each seed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    for name in arguments.tasks:
        env, steps = TASKS[name]
        if env is Parking:
            print(f"parking, scripted controller: {score_parking_controller():.3f}")
        for seed in range(arguments.seeds):
            agent, start = el.Agent(seed=seed, device="cpu"), time.process_time()
            agent.learn(el.Task(env, name), steps, {"eval_every": 0, "cores": 1})
            score, seconds = agent.evaluate(name, EPISODES).mean, time.process_time() - start
            print(f"{name}, seed {seed}: {score:.3f} in {steps:,} steps, {seconds:.0f} CPU s")


if __name__ == "__main__":
    main()
