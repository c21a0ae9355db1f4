"""The policy that infers its task, against the policy that is given it.

python benchmarks/transfer/inference.py scores AGENT PRESET
python benchmarks/transfer/inference.py cost
"""

import argparse
import time
import warnings
from collections import Counter, defaultdict
from statistics import median

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

import everlearn as el
from everlearn.experiments.parsing import CommandLineOverrides, read_experiment

MAX_EPISODE_STEPS = 27_000


def run_episode(policy, env, seed, **reset_arguments):
    """Return an episode's return, its success, and the steps that each inferred task acted for."""
    observation, _ = env.reset(seed=seed)
    policy.reset(**reset_arguments)
    reward, episode_return, is_success, choices = None, 0.0, False, Counter()
    for _ in range(MAX_EPISODE_STEPS):
        action = policy(observation, reward=reward)
        assert env.action_space.contains(action)
        choices[getattr(policy, "task", None)] += 1
        observation, reward, terminated, truncated, info = env.step(action)
        episode_return += float(reward)
        is_success |= bool(info.get("success"))
        if terminated or truncated:
            break
    return episode_return, is_success, choices


def compare_scores(arguments):
    """Print both policies' scores. One policy infers all tasks, which change every episode."""
    agent = el.load(arguments.agent)
    experiment = read_experiment(arguments.preset, CommandLineOverrides())
    tasks = [experiment.variants[0].find_task(name) for name in agent.tasks]
    for task in tasks:
        if arguments.fit:
            agent.fit_env_model(task)
    inferring, envs = agent.policy(), {task.name: task.make_env() for task in tasks}
    named = {task.name: agent.policy(task.name) for task in tasks}
    scores, choices, misfit_counts = defaultdict(list), defaultdict(Counter), Counter()

    def normalize_score(task, episode_return, is_success):
        low, high = task.score_range or (0, 1)
        return (
            is_success if experiment.score == "success" else (episode_return - low) / (high - low)
        )

    for seed in range(arguments.episodes):
        for index in np.random.default_rng(seed).permutation(len(tasks)):
            task = tasks[index]
            env = envs[task.name]
            space = env.action_space if arguments.action_space else None
            *inferred, counts = run_episode(inferring, env, seed, action_space=space)
            # The same task's actions at every step give the same episode.
            is_same = set(counts) == {task.name} and arguments.action_space
            given = inferred if is_same else run_episode(named[task.name], env, seed)[:2]
            scores[task.name].append([normalize_score(task, *own) for own in (given, inferred)])
            choices[task.name] += counts
            misfit_counts[task.name] += not inferring.fits

    print("| task | named | inferred | steps of other tasks | episodes with no fit |")
    print("|---|---|---|---|---|")
    means = {task.name: np.mean(scores[task.name], axis=0) for task in tasks}
    for name, (given, inferred) in means.items():
        counts = choices[name]
        others = [f"{k} {n / counts.total():.1%}" for k, n in counts.most_common() if k != name]
        print(
            f"| {name} | {given:.2f} | {inferred:.2f} | {', '.join(others) or 'none'} | "
            f"{misfit_counts[name]} |"
        )
    given, inferred = np.mean(list(means.values()), axis=0)
    print(f"Mean: {given:.3f} named, {inferred:.3f} inferred, {inferred / given:.1%} kept.")


class LinearSystem(gym.Env):
    """Noisy linear dynamics, in which `task_index` determines each action's effect."""

    action_space = Discrete(4)

    def __init__(self, task_index, size):
        self.observation_space = Box(-np.inf, np.inf, (size,))
        self.pushes = np.random.default_rng(task_index).normal(size=(4, size))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.normal(size=self.pushes.shape[1])
        return self.state.astype(np.float32), {}

    def step(self, action):
        noise = self.np_random.normal(scale=0.1, size=self.state.shape)
        self.state = 0.9 * self.state + self.pushes[action] + noise
        return self.state.astype(np.float32), -float(np.abs(self.state).mean()), False, False, {}


def measure_microseconds(policy, env, episode_count):
    """Return the CPU time per call, `reset` included, on replayed episodes."""
    episodes = []
    for seed in range(episode_count):
        (observation, _), reward, is_done, steps = env.reset(seed=seed), None, False, []
        policy.reset()
        while not is_done:
            steps.append((observation, reward))
            observation, reward, _, is_done, _ = env.step(policy(observation, reward=reward))
        episodes.append(steps)
    start_time = time.process_time()
    for steps in episodes:
        policy.reset()
        for observation, reward in steps:
            policy(observation, reward=reward)
    return (time.process_time() - start_time) / sum(map(len, episodes)) * 1e6


def compare_costs(arguments):
    """Print the time of a call with and without the name, when all tasks have one format."""
    for size, memory in ((4, "none"), (39, "none"), (4, "reservoir")):
        agent = el.Agent("scratch")
        for index in range(arguments.tasks):
            kwargs = {"task_index": index, "size": size}
            task = el.Task(
                LinearSystem, f"task-{index}", kwargs=kwargs, memory=memory, max_episode_steps=50
            )
            settings = {"learning_starts": 396, "envs": 4, "eval_every": 0, "cores": 1}
            agent.learn(task, 400, settings)
        env, policies = task.make_env(), (agent.policy(task.name), agent.policy())
        times = [[measure_microseconds(policy, env, 4) for policy in policies] for _ in range(5)]
        named, inferring = map(median, zip(*times, strict=True))
        print(
            f"{arguments.tasks} tasks, {size} inputs, memory {memory}: {named:.0f} us named, "
            f"{inferring:.0f} us inferring, {inferring / named:.1f} times"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    modes = parser.add_subparsers(required=True)
    scores_parser = modes.add_parser("scores", help=compare_scores.__doc__)
    scores_parser.add_argument("agent", help="the directory of a saved agent")
    scores_parser.add_argument("preset", help="the preset that defines its tasks")
    scores_parser.add_argument("--episodes", type=int, default=20)
    scores_parser.add_argument("--fit", action="store_true", help="fit env models to rollouts")
    scores_parser.add_argument("--action-space", action="store_true", help="give the action space")
    scores_parser.set_defaults(run=compare_scores)
    cost_parser = modes.add_parser("cost", help=compare_costs.__doc__)
    cost_parser.add_argument("--tasks", type=int, default=50)
    cost_parser.set_defaults(run=compare_costs)
    warnings.filterwarnings("ignore", "No stored task fits")  # The table counts these.
    parsed = parser.parse_args()
    parsed.run(parsed)
