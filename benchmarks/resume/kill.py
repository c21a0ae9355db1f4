"""Kill a run at random moments, and compare its outputs with those of an uninterrupted run.

python benchmarks/resume/kill.py benchmarks/resume/vector.toml --out runs/kill-vector

Other flags go to `everlearn train`. It needs POSIX process groups.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

POLL_INTERVAL = 0.001


def start_run(command: list[str], output_directory: Path) -> subprocess.Popen:
    """Start the command in a new process group."""
    with output_directory.with_suffix(".log").open("a") as log:
        return subprocess.Popen(
            [*command, "--out", str(output_directory)],
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def wait_for_success(process: subprocess.Popen, output_directory: Path) -> None:
    """Wait for the run, and exit if it failed."""
    if process.wait():
        log_path = output_directory.with_suffix(".log")
        sys.exit(f"The run failed with status {process.returncode}. See {log_path}.")


def wait_until(
    condition: Callable[[], object], process: subprocess.Popen, poll_interval: float
) -> None:
    """Poll until `condition` holds or the process has exited."""
    while process.poll() is None and not condition():
        time.sleep(poll_interval)


def list_files(output_directory: Path, pattern: str) -> set[tuple[Path, int]]:
    """Return the matching paths with their modification times. Retry if one is deleted."""
    while True:
        try:
            return {(path, path.stat().st_mtime_ns) for path in output_directory.rglob(pattern)}
        except FileNotFoundError:
            continue


def read_outputs(output_directory: Path) -> tuple[dict, list[bytes]]:
    """Return results.json without timings, and every agent's manifest and weights."""

    def drop_timings(table: dict) -> dict:
        # Matches `seconds` and `steps_per_second`.
        return {key: value for key, value in table.items() if "second" not in key}

    results = json.loads((output_directory / "results.json").read_text(), object_hook=drop_timings)
    agents = []
    for run in results["runs"]:
        manifest = (output_directory / run["agent"] / "agent.json").read_bytes()
        weights = f"weights-{json.loads(manifest)['sha256'][:12]}.safetensors"
        agents += [manifest, (output_directory / run["agent"] / weights).read_bytes()]
    return results, agents


def kill_once(
    command: list[str], output_directory: Path, delay: float, wait_for_write: bool
) -> bool | None:
    """Start and kill a run. Return whether a write was interrupted, or None if the run finished.

    The delay counts from the first new checkpoint, since starting up can take longer than training.
    """
    states, partials = (
        list_files(output_directory, "state.zst"),
        list_files(output_directory, "*.partial"),
    )
    process = start_run(command, output_directory)
    try:
        wait_until(
            lambda: list_files(output_directory, "state.zst") - states, process, 20 * POLL_INTERVAL
        )
        time.sleep(delay)
        if wait_for_write:
            wait_until(
                lambda: list_files(output_directory, "*.partial") - partials, process, POLL_INTERVAL
            )
    finally:
        if is_running := process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
    if not is_running:
        return wait_for_success(process, output_directory)
    process.wait()
    return bool(list_files(output_directory, "*.partial") - partials)


def main() -> int:
    """Return 0 if every kill interrupted the run and both runs have equal outputs."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("experiment")
    parser.add_argument("--out", type=Path, required=True, help="a new directory")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0, help="the seed of the kill times")
    parser.add_argument("--checkpoint-every", default="0.05")
    arguments, flags = parser.parse_known_args()
    command = [sys.executable, "-m", "everlearn", "train", arguments.experiment, *flags]
    arguments.out.mkdir(parents=True)
    reference_directory, killed_directory = arguments.out / "reference", arguments.out / "killed"

    wait_for_success(start_run(command, reference_directory), reference_directory)
    runs = json.loads((reference_directory / "results.json").read_text())["runs"]
    seconds = sum(stage["seconds"] for run in runs for stage in run["stages"])
    print(f"Reference: {len(runs)} runs, {seconds:.1f} s of training.", flush=True)

    command += ["--checkpoint-every", arguments.checkpoint_every]
    generator, interrupted_writes = random.Random(arguments.seed), []
    for kill_index in range(arguments.kills):
        # On average the kills spread over most of the run, and leave room for the last.
        delay = generator.uniform(0, 1.3 * seconds / arguments.kills)
        if (
            interrupted_write := kill_once(
                command, killed_directory, delay, wait_for_write=kill_index % 3 == 2
            )
        ) is None:
            break
        interrupted_writes.append(interrupted_write)
        stage_count = sum(
            len(json.loads(p.read_text())["stages"]) for p in killed_directory.glob("*/*/run.json")
        )
        suffix = ", within a write" * interrupted_write
        print(
            f"Kill {kill_index + 1}: {delay:.2f} s, {stage_count} stages done{suffix}.", flush=True
        )
    wait_for_success(start_run(command, killed_directory), killed_directory)

    matches = [
        a == b
        for a, b in zip(
            read_outputs(reference_directory), read_outputs(killed_directory), strict=True
        )
    ]
    kill_count = len(interrupted_writes)
    print(f"{kill_count} kills of {arguments.kills}, {sum(interrupted_writes)} within a write.")
    print(f"Same results: {matches[0]}. Same agents, byte for byte: {matches[1]}.")
    print(f"Checkpoint files left: {len(list_files(killed_directory, '*.zst'))}.")
    return int(not all(matches) or kill_count < arguments.kills)


if __name__ == "__main__":
    sys.exit(main())
