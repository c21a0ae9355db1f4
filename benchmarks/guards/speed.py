"""Compare the training speed of two source trees, in alternating subprocess runs.

python benchmarks/guards/speed.py BASE/src src --repeats 5

It measures wall time, so it needs an otherwise idle machine. A ratio above 1 means that the second
tree is faster.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple


class Workload(NamedTuple):
    """One call of `learn`, with the default method, network and settings and no curve."""

    env: str
    steps: int
    seed_count: int = 1
    observe: str | None = None


WORKLOADS = {
    "cartpole-dqn": Workload("CartPole-v1", 15_000),
    "pendulum-sac": Workload("Pendulum-v1", 4_000),
    "population": Workload("CartPole-v1", 4_000, seed_count=8),
    "freeway-ram": Workload("ALE/Freeway-v5", 4_000, observe="ram"),
    "freeway-pixels": Workload("ALE/Freeway-v5", 2_000, observe="pixels"),
}
WARM_UP_STEPS = 400


def measure_speed(name, source_directory, device):
    """Return the env steps per second of one workload, in this process."""
    import everlearn as el

    if not Path(el.__file__).resolve().is_relative_to(source_directory):
        raise SystemExit(f"everlearn was imported from {el.__file__}, not {source_directory}.")
    workload = WORKLOADS[name]
    task = el.Task(workload.env, observe=workload.observe)
    # The first pass keeps lazy imports and device initialisation out of the measurement.
    for steps in (WARM_UP_STEPS, workload.steps):
        agents = [el.Agent(seed=seed, device=device) for seed in range(workload.seed_count)]
        start_time = time.perf_counter()
        stages = el.learn_together(agents, task, steps, {"eval_every": 0})
        seconds = time.perf_counter() - start_time
    return sum(stage.steps for stage in stages) / seconds


def measure_in_subprocess(name, source_directory, device):
    """Return `measure_speed` from a process that imports everlearn from `source_directory`."""
    command = [sys.executable, __file__, source_directory, source_directory]
    command += ["--worker", name, "--device", device]
    environment = os.environ | {"PYTHONPATH": str(source_directory)}
    return float(subprocess.check_output(command, env=environment, text=True).split()[-1])


def compare_speed(name, directories, repeats, device):
    """Print both trees' median speeds, and the median and range of their paired ratios."""
    speeds = ([], [])
    for repeat in range(repeats):
        for index in (1, 0) if repeat % 2 else (0, 1):
            speeds[index].append(measure_in_subprocess(name, directories[index], device))
    ratios = [changed / base for base, changed in zip(*speeds, strict=True)]
    print(
        f"{name:16}{median(speeds[0]):9,.0f} ->{median(speeds[1]):9,.0f} steps/s   "
        f"ratio {median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})",
        flush=True,
    )


def main():
    """Compare the selected workloads."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("base", type=Path, help="the directory that holds the baseline's package")
    parser.add_argument("changed", type=Path, help="the directory that holds the changed package")
    parser.add_argument("--repeats", type=int, default=5, help="pairs of runs per workload")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", default="", help="run the workloads that match this regex")
    parser.add_argument("--worker", choices=WORKLOADS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    directories = [options.base.resolve(), options.changed.resolve()]
    for directory in directories:
        if not (directory / "everlearn").is_dir():
            parser.error(
                f"{directory} holds no package everlearn. Pass a checkout's src directory."
            )
    names = [name for name in WORKLOADS if re.search(options.only, name)]
    if not names:
        parser.error(f"--only {options.only!r} matches none of: {', '.join(WORKLOADS)}")
    if options.repeats < 1:
        parser.error(f"--repeats must be at least 1, not {options.repeats}")
    if options.worker:
        print(measure_speed(options.worker, directories[0], options.device))
        return
    for name in names:
        compare_speed(name, directories, options.repeats, options.device)


if __name__ == "__main__":
    main()
