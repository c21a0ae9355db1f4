"""Train `scratch` on each task of the field's benchmarks: CW10, locomotion and ten Atari games.

    python benchmarks/regression/field.py --out DIRECTORY [GROUP or TASK ...] [--jobs 2]

Each task's result is one JSON file in DIRECTORY. A task whose file exists is not run again, and an
interrupted one resumes from its checkpoint. Tune on seeds from 100 up.
"""

import argparse
import json
import multiprocessing
import shutil
import tomllib
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean

import everlearn as el
from everlearn.experiments.presets import read_preset

STEPS = {"cw10": 200_000, "locomotion": 100_000, "atari": 100_000}
EPISODES = {"cw10": 50, "locomotion": 10, "atari": 10}
GROUPS = {
    "cw10": tomllib.loads(read_preset("continual-world"))["tasks"],
    "locomotion": [
        {"name": name.lower(), "env": f"{name}-v5"}
        for name in ("HalfCheetah", "Walker2d", "Humanoid")
    ],
    "atari": tomllib.loads(read_preset("atari-10"))["tasks"],
}


class ReturnLogger(el.Callback):
    """Appends the mean training return of each tenth of the budget to a file."""

    def __init__(self, path, budget):
        self._path, self._interval = path, budget // 10
        self._returns, self._next_step = [], self._interval

    def handle_episode_end(self, step_count, episode_return, length, index):
        self._returns.append(episode_return)
        if step_count >= self._next_step:
            with self._path.open("a") as file:
                print(step_count, round(fmean(self._returns), 1), file=file)
            self._returns, self._next_step = [], (step_count // self._interval + 1) * self._interval


def stop_at_step(step, progress):
    """End a stage early, on the schedules of its full budget."""
    if step and progress.steps >= step:
        raise el.StopLearning


def run_task(group, entry, options):
    """Return the result of one task, and train it first if it has no result file."""
    path = options.out / f"{entry['name']}.json"
    if path.exists():
        return json.loads(path.read_text())
    task = el.Task(entry["env"], observe=entry.get("observe"))
    agent = el.Agent("scratch", seed=options.seed, device=options.device)
    overrides = {"cores": 1, "eval_every": 0} | tomllib.loads("\n".join(options.set))
    stage = agent.learn(
        task,
        STEPS[group],
        overrides,
        callbacks=ReturnLogger(path.with_suffix(".log"), STEPS[group]),
        on_progress=partial(stop_at_step, options.stop_at),
        checkpoints=el.Checkpointing(path.with_suffix(".checkpoints"), keep_finished=False),
    )
    evaluation = agent.evaluate(task, EPISODES[group])
    score = evaluation.mean if group != "cw10" else evaluation.success_rate
    if "score_range" in entry:
        low, high = entry["score_range"]
        score = (score - low) / (high - low)
    result = {
        "score": score,
        "mean_return": evaluation.mean,
        "seed": options.seed,
        "device": options.device,
        "steps": stage.steps,
        "seconds": stage.seconds,
        "overrides": overrides,
        "training_success": stage.metrics.get("success_rate", []),
    }
    path.write_text(json.dumps(result))
    shutil.rmtree(path.with_suffix(".checkpoints"))
    return result


def main():
    """Run the tasks that have no result yet, and print each task's and each group's score."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(GROUPS), help="groups or tasks")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--stop-at", type=int, metavar="STEP", help="to compare settings early")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=TOML_VALUE")
    options = parser.parse_args()
    selected = [
        (group, entry)
        for name in options.names
        for group, entries in GROUPS.items()
        for entry in entries
        if name in (group, entry["name"])
    ]
    options.out.mkdir(parents=True, exist_ok=True)
    scores = {}
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(run_task, group, entry, options) for group, entry in selected]
        for (group, entry), future in zip(selected, futures, strict=True):
            result = future.result()
            scores.setdefault(group, []).append(result["score"])
            print(
                f"{entry['name']:<20}score {result['score']:<9.4g} "
                f"return {result['mean_return']:<9.5g} {result['seconds']:.0f} s",
                flush=True,
            )
    for group, values in scores.items():
        print(f"{group}: mean {fmean(values):.3f} over {len(values)} tasks")


if __name__ == "__main__":
    main()
