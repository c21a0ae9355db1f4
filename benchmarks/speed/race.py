"""Time until greedy episodes reach a score. Each library uses its own settings.

    python benchmarks/speed/race.py [RACE ...] [--seed 3] [--timeout-factor 10]

A peer is stopped at a multiple of everlearn's time. All are checked at the same step interval, and
the checks count only in everlearn's time. Needs `pip install stable-baselines3 sbx-rl`, and an
otherwise idle machine.
"""

import argparse
import copy
import os
import time
from importlib import import_module

import torch
from races import PEER_STEP_BUDGET, RACES
from run_workload import create_sb3_envs
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize, sync_envs_normalization

import everlearn as el

CHECK_COUNT = 10


def train_everlearn(race, seed):
    """Train with default settings, and return the duration in seconds and the curve."""

    class StopAtTarget(el.Callback):
        def handle_evaluation(self, step_count, mean_return, index):
            if mean_return >= race.target_score:
                raise el.StopLearning

    start_time = time.perf_counter()
    stage = el.Agent(seed=seed, device="cpu").learn(
        race.task, race.step_budget, callbacks=StopAtTarget()
    )
    return time.perf_counter() - start_time, stage.curve


def create_peer_envs(race, peer_config, env_count, seed):
    """Return a vector env, with Stable-Baselines3's own preprocessing for Atari."""
    task = race.task
    if task.format.atari:
        return create_sb3_envs(task.env, "pixels", env_count, **task.kwargs)
    envs = make_vec_env(task.make_env, env_count, seed)
    gamma = peer_config.arguments.get("gamma", 0.99)
    return VecNormalize(envs, gamma=gamma) if peer_config.uses_vec_normalize else envs


def train_peer(race, peer_config, library, seed, timeout):
    """Train until a check reaches the target or `timeout` seconds pass. Return time and curve."""
    algorithm = getattr(import_module(library), peer_config.algorithm)
    evaluation_envs, curve = create_peer_envs(race, peer_config, 1, seed + 1), []
    start_time = time.perf_counter()
    model = algorithm(
        "CnnPolicy" if race.task.format.atari else "MlpPolicy",
        create_peer_envs(race, peer_config, peer_config.env_count, seed),
        seed=seed,
        device="cpu",
        **copy.deepcopy(peer_config.arguments),
    )

    def should_continue(*_):
        nonlocal start_time
        now = time.perf_counter()
        is_timed_out = now - start_time >= timeout
        if (
            not is_timed_out
            and model.num_timesteps < (len(curve) + 1) * race.step_budget / CHECK_COUNT
        ):
            return True
        if peer_config.uses_vec_normalize:
            sync_envs_normalization(model.env, evaluation_envs)
            evaluation_envs.training = False
        score = float(evaluate_policy(model, evaluation_envs, race.episode_count)[0])
        curve.append((model.num_timesteps, score))
        start_time += time.perf_counter() - now
        return not is_timed_out and score < race.target_score

    model.learn(PEER_STEP_BUDGET, callback=should_continue)
    return time.perf_counter() - start_time, curve


def format_result(race, seconds, curve):
    """Describe when the target was reached, or else the best score."""
    best_score = max(score for _, score in curve)
    outcome = "reached" if best_score >= race.target_score else "did not reach"
    return (
        f"{outcome} {race.target_score} in {seconds:.0f} s and {curve[-1][0]:,} steps, "
        f"best score {best_score:.1f}"
    )


def run_race(name, seed, timeout_factor, peer_thread_count):
    """Print the result of everlearn, and then that of each peer."""
    race = RACES[name]
    seconds, curve = train_everlearn(race, seed)
    print(f"{name}: everlearn {format_result(race, seconds, curve)}", flush=True)
    default_thread_count = torch.get_num_threads()
    torch.set_num_threads(peer_thread_count)
    for peer_config in race.peer_configs:
        for library in peer_config.libraries:
            result = train_peer(race, peer_config, library, seed, timeout_factor * seconds)
            label = f"{library} {peer_config.algorithm}"
            print(f"{name}: {label} {format_result(race, *result)}", flush=True)
    torch.set_num_threads(default_thread_count)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("races", nargs="*", default=list(RACES), help=", ".join(RACES))
    parser.add_argument("--seed", type=int, default=3)
    parser.add_argument("--timeout-factor", type=float, default=10)
    parser.add_argument("--sb3-threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = "cpu"  # SBX ignores `device`.
    for name in options.races:
        run_race(name, options.seed, options.timeout_factor, options.sb3_threads)
