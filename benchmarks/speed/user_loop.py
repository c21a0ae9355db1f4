"""Scores and step latencies of `create_trainer`, beside the scores of `learn`.

    python benchmarks/speed/user_loop.py [--seeds 2] [--scale 1.0]

Latencies are in milliseconds per env step. "cpu" is the worst CPU time of a step, which other
processes do not inflate.
"""

import argparse
import time

import gymnasium as gym

import everlearn as el

STEPS = {"CartPole-v1": 30_000, "Pendulum-v1": 15_000}
SETTINGS = {"cores": 1, "eval_every": 0}
EPISODES = 20


def run_user_loop(agent, env_id, steps, seed):
    """Train through `create_trainer`, and return its latency and the worst CPU time of a step."""
    env, worst_cpu_seconds = gym.make(env_id), 0.0
    spaces, limit = (env.observation_space, env.action_space), env.spec.max_episode_steps
    observation, _ = env.reset(seed=1_000 + seed)
    with agent.create_trainer(env_id, *spaces, steps, SETTINGS, max_episode_steps=limit) as trainer:
        while trainer.is_learning:
            start_time = time.thread_time()
            action = trainer.select_action(observation)
            observation, reward, terminated, truncated, _ = env.step(action)
            trainer.record_step(observation, reward, terminated, truncated)
            if terminated or truncated:
                observation, _ = env.reset()
            worst_cpu_seconds = max(worst_cpu_seconds, time.thread_time() - start_time)
    return trainer.latency, worst_cpu_seconds


def main():
    """Print a row for each env and seed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the step budgets")
    arguments = parser.parse_args()
    columns = ("seed", "learn", "trainer", "median", "worst", "cpu", "act median", "act worst")
    print(f"{'env':12}", *(f"{column:>10}" for column in columns))
    for env_id, full_steps in STEPS.items():
        steps = int(full_steps * arguments.scale)
        for seed in range(arguments.seeds):
            agents = el.Agent(seed=seed), el.Agent(seed=seed)
            latency, cpu_seconds = run_user_loop(agents[1], env_id, steps, seed)
            agents[0].learn(env_id, steps, SETTINGS)
            scores = [agent.evaluate(el.Task(env_id), EPISODES).mean for agent in agents]
            seconds = (*latency[:2], cpu_seconds, *latency[2:])
            print(
                f"{env_id:12} {seed:10}",
                *(f"{score:10.1f}" for score in scores),
                *(f"{1_000 * value:10.2f}" for value in seconds),
                flush=True,
            )


if __name__ == "__main__":
    main()
