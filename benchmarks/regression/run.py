"""Train `scratch` on the regression suite, and print how many seeds pass each task.

    python benchmarks/regression/run.py --out DIRECTORY [TASK ...] [--set gamma=0.98 ...]

Each task's result is one JSON file in DIRECTORY. A task whose file exists is not run again.
Tune on seeds from 100 up, and keep `--first-seed 0` for the final check.
"""

import argparse
import json
import time
import tomllib
from pathlib import Path
from statistics import fmean

from suite import BENCHMARKS

import everlearn as el


def run_benchmark(benchmark, seeds, settings):
    """Train the seeds as one population, and evaluate each on the same episodes."""
    agents = [el.Agent("scratch", seed=seed) for seed in seeds]
    start_time = time.process_time()
    stages = el.learn_together(
        agents, benchmark.task, benchmark.steps, {"cores": 1, "eval_every": 0} | settings
    )
    return {
        "cpu_seconds": time.process_time() - start_time,
        "seeds": list(seeds),
        "settings": stages[0].settings,
        "returns": [agent.evaluate(benchmark.task, benchmark.episodes).mean for agent in agents],
        "curves": [stage.curve for stage in stages],
    }


def format_result(name, result):
    """One line of the report."""
    returns, threshold = result["returns"], BENCHMARKS[name].threshold
    pass_count = sum(value >= threshold for value in returns)
    return (
        f"{name:<22}{pass_count:>3}/{len(returns):<3} reach {threshold:<5} "
        f"mean {fmean(returns):<9.4g} worst {min(returns):<9.4g} {result['cpu_seconds']:.0f} s"
    )


def main():
    """Run the tasks that have no result yet."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(BENCHMARKS), help=", ".join(BENCHMARKS))
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--first-seed", type=int, default=100)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=TOML_VALUE")
    arguments = parser.parse_args()
    settings = tomllib.loads("\n".join(arguments.set))
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in arguments.tasks:
        path = arguments.out / f"{name}.json"
        if not path.exists():
            path.write_text(json.dumps(run_benchmark(BENCHMARKS[name], seeds, settings)))
        print(format_result(name, json.loads(path.read_text())), flush=True)


if __name__ == "__main__":
    main()
