"""Compare libraries' throughput on equal workloads, in alternating runs. See docs/performance.md.

Needs `pip install stable-baselines3 sbx-rl`, and an otherwise idle machine. rejax needs an
interpreter of its own, with `pip install rejax gymnax==0.0.9 'jax<0.7'`.
"""

import argparse
import json
import os
import subprocess
import sys
from itertools import product
from pathlib import Path
from statistics import median
from typing import NamedTuple

from workloads import WORKLOADS

CORE_COUNT = len(os.sched_getaffinity(0))
PILOT_DIVISOR = 4


class RunConfig(NamedTuple):
    """A library, with its numbers of envs, threads and processes."""

    library: str
    envs: int
    threads: int
    processes: int = 1

    def __str__(self):
        return (
            f"{self.library} (envs {self.envs}, threads {self.threads}, processes {self.processes})"
        )


def measure_throughput(config, name, options, step_divisor=1):
    """Return env steps per second, summed over seeds, on 1 / `step_divisor` of the workload."""
    workload = WORKLOADS[name]
    # SB3 and SBX cannot batch seeds. They would train them in turn, each at the rate of the first.
    seeds = 1 if config.library in ("sb3", "sbx") else max(1, workload.seeds // config.processes)
    steps = workload.steps * options.step_multipliers.get(config.library, 1) // step_divisor
    arguments = {"steps": steps, "seed_count": seeds, "device": options.device}
    arguments |= {"env_count": config.envs, "thread_count": config.threads}
    python = options.rejax_python if config.library.startswith("rejax") else sys.executable
    script = Path(__file__).with_name("run_workload.py")
    command = [python, script, config.library, name, json.dumps(arguments)]
    children = [
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        for _ in range(config.processes)
    ]
    seconds = max(float(child.communicate()[0].split()[-1]) for child in children)
    return steps * seeds * config.processes / seconds


def estimate_throughput(config, name, options):
    """Extrapolate from two short pilot runs, so that start-up time is not overweighted."""
    divisors = (PILOT_DIVISOR, 2 * PILOT_DIVISOR)
    longer, shorter = (
        1 / step_divisor / measure_throughput(config, name, options, step_divisor)
        for step_divisor in divisors
    )
    slope = (longer - shorter) / (1 / divisors[0] - 1 / divisors[1])
    return 1 / (longer + slope * (1 - 1 / divisors[0]))


def list_configs(library, workload, device):
    """Return a library's candidate configurations. everlearn has one, and is not tuned."""
    if workload.seeds > 1:
        variants = [library, "rejax under vmap"] if library == "rejax" else [library]
        return [RunConfig(variant, 16, 1, CORE_COUNT) for variant in variants]
    if library == "everlearn":
        return [RunConfig(library, 16 if device == "cpu" else 64, CORE_COUNT)]
    # XLA always uses all cores.
    thread_counts = [CORE_COUNT] if library == "sbx" else sorted({1, CORE_COUNT})
    grid = product((1, 16), thread_counts) if device == "cpu" else product((1, 16, 64), [1])
    return [RunConfig(library, *choice) for choice in grid]


def compare_libraries(name, options):
    """Print each library's throughput, with the configuration that was fastest in pilot runs."""
    workload = WORKLOADS[name]
    baselines = options.peers + ["rejax"] * (workload.seeds > 1 and bool(options.rejax_python))
    configs = []
    for library in ["everlearn", *baselines]:
        if len(candidates := list_configs(library, workload, options.device)) > 1:
            pilots = {config: estimate_throughput(config, name, options) for config in candidates}
            print(f"{name}, pilots:", *(f"{s} {r:,.0f};" for s, r in pilots.items()), flush=True)
            candidates = [max(pilots, key=pilots.get)]
        configs += candidates
    rounds = [
        [measure_throughput(config, name, options) for config in configs]
        for _ in range(options.rounds)
    ]
    everlearn_rate = median(rates[0] for rates in rounds)
    for config, rates in zip(configs, zip(*rounds, strict=True), strict=True):
        rate_list = ", ".join(f"{value:,.0f}" for value in rates)
        ratio = everlearn_rate / median(rates)
        print(f"{name}: {config} {rate_list} steps/s, ratio {ratio:.2f}", flush=True)


def parse_options(arguments=None):
    """Parse the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--peers", nargs="+", choices=["sb3", "sbx"], default=["sb3", "sbx"])
    parser.add_argument("--rejax-python", help="an interpreter that has rejax")
    options = parser.parse_args(arguments)
    # On a GPU, start-up would dominate the CPU's step counts. These give similar durations.
    options.step_multipliers = {} if options.device == "cpu" else {"everlearn": 25, "sb3": 5}
    return options


if __name__ == "__main__":
    options = parse_options()
    for name in options.workloads:
        compare_libraries(name, options)
