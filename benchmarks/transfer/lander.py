"""LunarLander in 15,000 steps, from a Minari dataset and from a Stable-Baselines3 teacher.

An everlearn agent of 100,000 steps records the dataset. The teacher is a PPO model that is fitted
to that dataset by behaviour cloning. Needs stable-baselines3, and the extras `box2d` and `minari`.
"""

import argparse
import os
import tempfile
import warnings
from statistics import fmean

import gymnasium as gym
import minari
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy

import everlearn as el

ENV = "LunarLander-v3"
STEPS = 15_000
EPISODES = 50
SOURCE_SEED = 100
SETTINGS = {"cores": 1, "eval_every": 0}
TEACHER_ABLATIONS = ({"teacher_share": 0}, {"imitation_weight": 0})


def record_dataset():
    """Train the source agent, and return 100 of its episodes."""
    agent = el.Agent(seed=SOURCE_SEED)
    agent.learn(ENV, 100_000, SETTINGS)
    policy, env, buffers = agent.policy(ENV), gym.make(ENV), []
    for seed in range(1_000, 1_100):
        observations, steps, is_done = [env.reset(seed=seed)[0]], [], False
        while not is_done:
            action = policy(observations[-1])
            observation, reward, terminated, truncated, _ = env.step(action)
            observations.append(observation)
            steps.append((action, reward, terminated, truncated))
            is_done = terminated or truncated
        keys = ("actions", "rewards", "terminations", "truncations")
        columns = dict(zip(keys, map(list, zip(*steps, strict=True)), strict=True))
        buffers.append(minari.data_collector.EpisodeBuffer(observations=observations, **columns))
    with warnings.catch_warnings(action="ignore"):  # About missing author metadata.
        return minari.create_dataset_from_buffers("lander/expert-v0", buffers, env=env)


def clone_teacher(dataset):
    """Return a PPO model that imitates the dataset."""
    model = PPO("MlpPolicy", ENV, policy_kwargs={"net_arch": [128, 128]}, seed=0, device="cpu")
    episodes = list(dataset.iterate_episodes())
    observations = torch.tensor(np.concatenate([e.observations[:-1] for e in episodes]))
    actions = torch.tensor(np.concatenate([e.actions for e in episodes]))
    optimizer = torch.optim.Adam(model.policy.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, update_count := 6_000)
    for _ in range(update_count):
        rows = torch.randint(len(actions), (128,))
        optimizer.zero_grad()
        model.policy.get_distribution(observations[rows]).log_prob(
            actions[rows]
        ).mean().neg().backward()
        optimizer.step()
        schedule.step()
    return model


def main():
    """Print the scores of both sources, and of the agents that learn from each or from none."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    seeds = parser.parse_args().seeds
    with tempfile.TemporaryDirectory() as directory:
        os.environ["MINARI_DATASETS_PATH"] = directory
        dataset = record_dataset()
        teacher = clone_teacher(dataset)
        dataset_score = fmean(episode.rewards.sum() for episode in dataset.iterate_episodes())
        teacher_score, _ = evaluate_policy(teacher, teacher.get_env(), EPISODES)
        print(f"dataset: {dataset.total_steps} steps, {dataset_score:.0f}")
        print(f"teacher: {teacher_score:.0f}", flush=True)
        variants = [({"dataset": dataset}, {}), ({}, {})]
        variants += [({"teachers": [teacher]}, change) for change in ({}, *TEACHER_ABLATIONS)]
        for arguments, change in variants:
            for seed in seeds:
                agent = el.Agent(seed=seed)
                stage = agent.learn(ENV, STEPS, SETTINGS | change, **arguments)
                score = agent.evaluate(ENV, EPISODES).mean
                result = f"seed {seed}: {score:.0f} in {stage.seconds:.0f} s"
                print(*arguments, *change.items(), result, flush=True)


if __name__ == "__main__":
    main()
