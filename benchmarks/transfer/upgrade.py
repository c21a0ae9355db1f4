"""A simulator with hidden state gains two sensors and an action: steps to its earlier score."""

import argparse

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

import everlearn as el

STEPS = 30_000
SETTINGS = {"eval_every": 500, "cores": 1}


class Pole(gym.Wrapper):
    """CartPole without velocities. The second version also sees the pole's tip, and can coast."""

    def __init__(self, version):
        super().__init__(gym.make("CartPole-v1"))
        self.forces = [-1, 1] if version == 1 else [-1, 0, 1]
        self.sensor_indices = [0, 2] if version == 1 else [0, 1, 2, 3]
        self.observation_space = Box(-np.inf, np.inf, (len(self.sensor_indices),))
        self.action_space = Discrete(len(self.forces))

    def reset(self, **arguments):
        state, info = self.env.reset(**arguments)
        return self.get_observation(state), info

    def step(self, action):
        self.unwrapped.force_mag = 10.0 * abs(self.forces[action])
        state, *step_result = self.env.step(int(self.forces[action] > 0))
        return self.get_observation(state), *step_result

    def get_observation(self, state):
        cart, _, angle, _ = state
        return np.float32([cart, cart + np.sin(angle), angle, np.cos(angle)])[self.sensor_indices]


def create_task(version, inputs, actions):
    """Create the task of one version."""
    names = {"input_names": inputs, "action_names": actions}
    return el.Task(Pole, f"v{version}", kwargs={"version": version}, memory="reservoir", **names)


FIRST_TASK = create_task(1, ["cart", "angle"], ["left", "right"])
SECOND_TASK = create_task(2, ["cart", "tip x", "angle", "tip y"], ["left", "coast", "right"])

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    for seed in parser.parse_args().seeds:
        agent = el.Agent("grow", seed=seed)
        agent.learn(FIRST_TASK, STEPS, SETTINGS | {"eval_every": 0})
        target_score = agent.evaluate(FIRST_TASK, episodes=5).mean
        for name, trained_agent in (("grow", agent), ("scratch", el.Agent("scratch", seed=seed))):
            curve = trained_agent.learn(SECOND_TASK, STEPS, SETTINGS).curve
            target_step = next((steps for steps, score in curve if score >= target_score), None)
            print(
                f"seed {seed} {name}: {target_score:.0f} at step {target_step}, "
                f"ends at {curve[-1][1]:.0f}"
            )
