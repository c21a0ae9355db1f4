"""Measure the FLOP/s of the pixel update, as a fraction of the CPU's peak.

The update is the thesis's network at batch 32: scaling the frames, three forward passes, one
backward pass and Adam's step.
"""

import argparse
import time
from statistics import median

import torch
from run_workload import prepare_everlearn
from torch.utils.flop_counter import FlopCounterMode
from workloads import LEARNING_STARTS, WORKLOADS

import everlearn as el
from everlearn.backend.capture import GraphRunner
from everlearn.networks.base_models import create_paper_blueprint

WORKLOAD = WORKLOADS["pixels"]
UPDATE_COUNT = 200
MATRIX_SIZE = 2_048


def count_update_flops():
    """Count the floating-point operations in one update's matrix products and convolutions."""
    task = el.Task(WORKLOAD.env).format
    network = el.Network(
        el.Layout(task, create_paper_blueprint(task)), lambda slot: slot.layer.build()
    )
    inputs = {"pixels": torch.zeros(WORKLOAD.batch_size, *task.inputs[0].shape)}
    with FlopCounterMode(display=False) as counter:
        network(inputs), network(inputs), network(inputs).sum().backward()
    return counter.get_total_flops()


def measure_peak_flops(dtype):
    """Return the FLOP/s of the fastest of ten large matrix products."""
    a, b = torch.randn(2, MATRIX_SIZE, MATRIX_SIZE).to(dtype)
    times = []
    for _ in range(10):
        start_time = time.perf_counter()
        a @ b
        times.append(time.perf_counter() - start_time)
    return 2 * MATRIX_SIZE**3 / min(times)


def measure_update_seconds(threads):
    """Return the median duration of a gradient step, targets included, and the precision."""
    times, run_function = {}, GraphRunner.run_function

    def run_and_time(graph_runner, key, *arguments):
        start_time = time.perf_counter()
        result = run_function(graph_runner, key, *arguments)
        if not isinstance(key, str):  # Action selection has string keys.
            times.setdefault(key, []).append(time.perf_counter() - start_time)
        return result

    GraphRunner.run_function = run_and_time
    steps = LEARNING_STARTS + UPDATE_COUNT * WORKLOAD.steps_per_update
    (stage,) = prepare_everlearn(
        WORKLOAD, steps, seed_count=1, env_count=16, thread_count=threads, device="cpu"
    )()
    GraphRunner.run_function = run_function
    targets, gradient_steps = times.values()
    seconds = median(gradient_steps) + median(targets) * len(targets) / len(gradient_steps)
    return seconds, stage.settings["precision"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    for threads in parser.parse_args().threads:
        seconds, precision = measure_update_seconds(threads)
        torch.set_num_threads(threads)
        peak_flops = measure_peak_flops(getattr(torch, precision))
        achieved_flops = count_update_flops() / seconds
        print(
            f"{threads} threads, {precision}: {seconds * 1000:.1f} ms, "
            f"{achieved_flops / 1e9:.0f} of {peak_flops / 1e9:.0f} GFLOP/s, "
            f"{achieved_flops / peak_flops:.0%}"
        )
