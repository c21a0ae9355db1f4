"""Measure checkpoint time and peak memory, with a million Atari steps in the replay buffer."""

import argparse
import resource
import tempfile
import time

import everlearn as el
from everlearn.training.checkpoints import CheckpointManager

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--steps-per-update", type=int, default=16)
    arguments = parser.parse_args()
    durations, save_checkpoint = [], CheckpointManager.save_checkpoint

    def save_and_time(*args):
        """Save a checkpoint, and record the duration."""
        start_time = time.perf_counter()
        save_checkpoint(*args)
        durations.append(time.perf_counter() - start_time)

    CheckpointManager.save_checkpoint = save_and_time
    settings = {"replay_size": arguments.steps, "steps_per_update": arguments.steps_per_update}
    settings |= {"eval_every": 0, "cores": 1}
    with tempfile.TemporaryDirectory() as directory:
        stage = el.Agent().learn("ALE/Pong-v5", arguments.steps, settings, checkpoints=directory)
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(
        f"{len(durations)} checkpoints took {sum(durations):.1f} of {stage.seconds:.0f} s "
        f"({sum(durations) / stage.seconds:.1%}), the longest {max(durations, default=0):.2f} s; "
        f"{peak_gigabytes:.2f} GB"
    )
