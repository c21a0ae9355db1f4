"""Measure the score lost by `grow`'s compression (folding), on more episodes than `grow` uses.

    python benchmarks/thesis/folds.py atari-10 --out DIR --seed 1 --set cores=1

This is `everlearn train` with `grow`, to which unknown flags are passed. Each network is saved
before compression, and is finally evaluated on the same episodes as its compressed version.
"""

import argparse
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from scipy.stats import sem

import everlearn as el
from everlearn.cli.main import main
from everlearn.experiments.directory import ExperimentDirectory
from everlearn.methods.grow.method import Grow


def train_and_save_uncompressed(experiment, output_directory, seed, flags):
    """Run the command in this process, and save each network that compression replaces."""
    finish = Grow.finish

    def finish_and_save(method, lesson, plan, sample):
        network = finish(method, lesson, plan, sample)
        if plan.notes.get("kept") == "fold":
            path = output_directory / f"unfolded-{seed}-{lesson.task}.pt"
            torch.save(plan.network.state_dict(), path)
        return network

    command = [
        "train",
        experiment,
        "--out",
        str(output_directory),
        "--methods",
        "grow",
        "--seeds",
        f"{seed},",
    ]
    with patch.object(Grow, "finish", finish_and_save):
        if status := main([*command, "--jobs", "1", *flags]):
            sys.exit(status)


def evaluate_compressed_tasks(output_directory, seed, episodes):
    """Yield each compressed task's name, and its returns before and after compression."""
    (run,) = (
        run for run in ExperimentDirectory(output_directory).read_runs(["grow"]) if run.seed == seed
    )
    agent = el.load(output_directory / run.agent)
    networks = agent.method.networks
    for task in (stage.task for stage in run.stages if stage.notes.get("kept") == "fold"):
        after = agent.evaluate(task, episodes, cores=1).returns
        networks[task] = agent.method.build(networks[task].layout, None)
        networks[task].load_state_dict(torch.load(output_directory / f"unfolded-{seed}-{task}.pt"))
        yield task, agent.evaluate(task, episodes, cores=1).returns, after


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("experiment", help="a preset, or an experiment file without revisits")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--episodes", type=int, default=30)
    arguments, flags = parser.parse_known_args()
    train_and_save_uncompressed(arguments.experiment, arguments.out, arguments.seed, flags)
    print("| task | learned | fold | difference, and its standard error |\n|---|---|---|---|")
    for task, before, after in evaluate_compressed_tasks(
        arguments.out, arguments.seed, arguments.episodes
    ):
        differences = np.subtract(after, before)
        means = f"{np.mean(before):.1f} | {np.mean(after):.1f}"
        difference = f"{differences.mean():+.1f} ± {sem(differences):.1f}"
        print(f"| {task} | {means} | {difference} |", flush=True)
