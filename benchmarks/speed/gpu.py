"""Check the GPU path and measure it, in under ten minutes. See docs/performance.md.

Needs the extra `dev` and an otherwise idle machine. The part `rate` also needs stable-baselines3.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import compare
import torch

import everlearn as el

ROOT = Path(__file__).parents[2]
JOBS_PER_GPU = 4
POPULATION, POPULATION_STEPS = 32, 4_000


def run_gpu_tests():
    """Test agreement with the CPU, graph capture, device replay, and loading across devices."""
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-n", "8", "-m", "gpu"], cwd=ROOT, check=True
    )


def compare_throughput():
    """Compare with Stable-Baselines3 on the pixel workload."""
    options = compare.parse_options(["--device", "cuda", "--rounds", "1", "--peers", "sb3"])
    compare.compare_libraries("pixels", options)


def train_pong():
    """Train with the default recipe and no periodic evaluation, then evaluate."""
    task = el.Task("ALE/Pong-v5", kwargs={"repeat_action_probability": 0.0})
    start_time, agent = time.perf_counter(), el.Agent(device="cuda")
    agent.learn(task, 500_000, {"eval_every": 0})
    seconds = time.perf_counter() - start_time
    print(f"Pong: {agent.evaluate(task).mean:.1f} after {seconds:.0f} s")


def measure_parallel_jobs():
    """Measure the throughput of several processes on one GPU, as with `--jobs`."""
    thread_count = max(1, compare.CORE_COUNT // JOBS_PER_GPU)
    config = compare.RunConfig("everlearn", 64, thread_count, JOBS_PER_GPU)
    options = compare.parse_options(["--device", "cuda"])
    total = compare.measure_throughput(config, "pixels", options, step_divisor=4)
    print(f"{JOBS_PER_GPU} seeds on one GPU: {total:,.0f} steps/s in all")


def measure_population():
    """Measure the throughput of a batched population of reservoir agents."""
    task = el.Task("CartPole-v1", hide=[1, 3], memory="reservoir")
    for device in ("cuda", "cpu"):
        agents = [el.Agent("scratch", "paper", seed, device) for seed in range(POPULATION)]
        start_time = time.perf_counter()
        el.learn_together(agents, task, POPULATION_STEPS, {"eval_every": 0, "cores": 1})
        total = POPULATION * POPULATION_STEPS / (time.perf_counter() - start_time)
        print(f"{POPULATION} reservoir seeds, {device}: {total:,.0f} steps/s in all")


if __name__ == "__main__":
    parts = {
        "tests": run_gpu_tests,
        "rate": compare_throughput,
        "pong": train_pong,
        "seeds": measure_parallel_jobs,
        "population": measure_population,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    selected_parts = parser.parse_args().parts
    if not torch.cuda.is_available():
        sys.exit("torch sees no CUDA GPU.")
    print(torch.cuda.get_device_name(), f"torch {torch.__version__}, {compare.CORE_COUNT} cores")
    for name in selected_parts:
        parts[name]()
