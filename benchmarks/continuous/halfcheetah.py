"""HalfCheetah-v5 against Stable-Baselines3's SAC: the score after 100,000 steps, and the time.

Needs `pip install stable-baselines3 gymnasium[mujoco]`. Run it on an otherwise idle machine.
"""

import argparse
import time

import gymnasium as gym
import torch

import everlearn as el

ENV = "HalfCheetah-v5"
EPISODES = 10


def train_everlearn(seed, steps, threads):
    """Train with default settings and, like SB3, no periodic evaluation. Return the policy."""
    agent = el.Agent(seed=seed)
    agent.learn(ENV, steps, {"eval_every": 0, "cores": threads})
    return agent.policy(ENV)


def train_sb3(seed, steps, threads):
    """Train with RL Baselines3 Zoo's settings: the defaults, after 10,000 random steps."""
    from stable_baselines3 import SAC

    torch.set_num_threads(threads)
    model = SAC("MlpPolicy", ENV, learning_starts=10_000, seed=seed, device="cpu").learn(steps)
    return lambda observation: model.predict(observation, deterministic=True)[0]


def evaluate_policy(policy):
    """Return the mean episode return. Both libraries get the same episode seeds."""
    env, total = gym.make(ENV), 0.0
    for episode in range(EPISODES):
        observation, _ = env.reset(seed=episode)
        done = False
        while not done:
            observation, reward, terminated, truncated, _ = env.step(policy(observation))
            total, done = total + reward, terminated or truncated
    return total / EPISODES


if __name__ == "__main__":
    train_functions = {"everlearn": train_everlearn, "sb3": train_sb3}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--only", choices=train_functions)
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        for name in [arguments.only] if arguments.only else train_functions:
            start_time = time.perf_counter()
            policy = train_functions[name](seed, arguments.steps, arguments.threads)
            seconds = time.perf_counter() - start_time
            print(
                f"{name} seed {seed}: {evaluate_policy(policy):.0f} in {seconds:.0f} s", flush=True
            )
