"""FetchReach with sparse rewards: the success rate at the last step, with default settings.

pip install gymnasium-robotics
python benchmarks/goals/fetch_reach.py --seeds 0 1 2
"""

import argparse
import json
import time

import everlearn as el


def main() -> None:
    """Train and evaluate one agent per seed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=7_500)
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--settings", type=json.loads, default={}, help="overrides, as JSON")
    arguments = parser.parse_args()
    task = el.Task("gymnasium_robotics:FetchReach-v4", name="reach", success="last_step")
    for seed in arguments.seeds:
        agent, start_time = el.Agent("scratch", seed=seed), time.process_time()
        agent.learn(task, arguments.steps, arguments.settings)
        seconds = time.process_time() - start_time
        result = agent.evaluate(task, episodes=arguments.episodes)
        print(
            f"seed {seed}: success {result.success_rate:.2f}, return {result.mean:.1f}, "
            f"{seconds:.0f} CPU seconds",
            flush=True,
        )


if __name__ == "__main__":
    main()
