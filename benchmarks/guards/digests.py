"""Check that a change keeps short seeded runs bit for bit, and adds no kernel to an update.

PYTHONPATH=BASE/src python benchmarks/guards/digests.py --out base.json
PYTHONPATH=src python benchmarks/guards/digests.py --compare base.json

Digests depend on the CPU and on torch, so compare only runs on one machine. This script uses only
public names, so that it runs unchanged against any commit.
"""

import argparse
import json
import re
import signal
import sys
import tempfile
import time
import traceback
from functools import partial
from itertools import count
from pathlib import Path
from unittest.mock import patch

import torch
from synthetic_tasks import SETTINGS, TargetEnv, build_small_model, create_task

import everlearn as el

METHODS = [
    "grow", "learn-to-grow", "soft-module", "finetune", "scratch", "ewc", "packnet", "progressive",
]  # fmt: skip
ACTIONS_BY_ALGORITHM = {"dqn": "discrete", "sac": "continuous"}
STEPS = 200
WARM_START_STEPS = 1_000
WARM_START_SETTINGS = SETTINGS | {
    "grow.trial_share": 0.1,
    "grow.choosing_share": 0.2,
    "grow.tolerance": 0.5,
    "grow.fold_updates": 30,
}
# Progress callbacks run by the clock, so the kernels that they launch vary between runs.
KERNEL_TOLERANCE = 0.5


def create_agent(method="scratch", seed=0, network=build_small_model, recipe="fast"):
    """Return a CPU agent, by default with the small base model."""
    return el.Agent(method, recipe, seed, "cpu", network)


def require(condition, message):
    """Fail a case that no longer exercises the feature that it is named after."""
    if not condition:
        raise AssertionError(message)


def summarize_run(agent, stages):
    """Return everything about a run that a refactoring must keep."""
    fields = ("task", "steps", "episodes", "solved_episode", "parameters", "curve", "path", "notes")
    return {
        "digests": {task: agent.digest(task) for task in agent.tasks},
        "parameter_count": agent.parameter_count,
        "stages": [{field: getattr(stage, field) for field in fields} for stage in stages],
    }


def run_sequence(tasks, settings=None, steps=STEPS, **agent_arguments):
    """Learn `tasks` one after another."""
    agent = create_agent(**agent_arguments)
    stages = [agent.learn(task, steps, SETTINGS | (settings or {})) for task in tasks]
    return summarize_run(agent, stages)


def run_joint(method, tasks):
    """Learn `tasks` at the same time, with unequal budgets."""
    agent = create_agent(method)
    return summarize_run(agent, agent.learn(tasks, [STEPS, STEPS // 2], SETTINGS))


def run_population(task, checkpoints=None):
    """Learn with three seeds as one batch, of which some reach `max_episodes` and stop early."""
    agents = [create_agent(seed=seed) for seed in range(3)]
    settings = SETTINGS | {"max_episodes": 40}
    stages = el.learn_together(agents, task, 400, settings, checkpoints=checkpoints)
    require(len({stage.steps for stage in stages}) > 1, "All seeds stopped at the same step.")
    require(stages[0].settings["population"] == 3, "The seeds did not train as one batch.")
    return [summarize_run(agent, [stage]) for agent, stage in zip(agents, stages, strict=True)]


def run_warm_start(actions, checkpoints=None):
    """Let `grow` start from a related task, and keep a fold."""
    agent = create_agent("grow")
    tasks = [create_task("source", actions), create_task("target", actions, reward_scale=2.0)]
    stages = [
        agent.learn(task, WARM_START_STEPS, WARM_START_SETTINGS, checkpoints=checkpoints)
        for task in tasks
    ]
    notes = stages[1].notes
    require(notes.get("started_from") == "source", f"There was no warm start: {notes}.")
    require(notes.get("kept") == "fold", f"No fold was kept: {notes}.")
    return summarize_run(agent, stages)


def run_checkpointed_sequence(method, tasks, settings, checkpoints):
    """Learn `tasks` one after another, with checkpoints."""
    agent = create_agent(method)
    stages = [agent.learn(t, STEPS, SETTINGS | settings, checkpoints=checkpoints) for t in tasks]
    return summarize_run(agent, stages)


def run_resumed(run, interrupt_step):
    """Send SIGINT at env step `interrupt_step` of `run`, evaluation included, and run it again."""
    step, counter = TargetEnv.step, count(1)

    def step_and_interrupt(env, action):
        if next(counter) == interrupt_step:
            signal.raise_signal(signal.SIGINT)
        return step(env, action)

    with (
        tempfile.TemporaryDirectory() as directory,
        patch.object(TargetEnv, "step", step_and_interrupt),
    ):
        try:
            run(checkpoints=directory)
        except KeyboardInterrupt:
            require(any(Path(directory).glob("learning-*")), "No checkpoint was written.")
        else:
            require(False, f"The run ended before env step {interrupt_step}.")
        result = run(checkpoints=directory)
    # A run that ignored its checkpoint would give the same digests, but take more env steps.
    return {"result": result, "env_step_count": next(counter) - 1}


def count_kernels(task, steps, steps_per_update):
    """Return how many ATen operators one `learn` calls, not counting those that they call."""
    agent = create_agent(network=None)
    settings = SETTINGS | {"steps_per_update": steps_per_update, "eval_every": 0, "clues": 0}
    settings["learning_starts"] = steps // 10
    with torch.autograd.profiler.profile() as profiler:
        agent.learn(task, steps, settings)
    intervals = sorted(
        (event.start_ns(), -event.end_ns())
        for event in profiler.kineto_results.events()
        if event.name().startswith("aten::")
    )
    kernel_count = outer_end = 0
    for start, negative_end in intervals:
        if start >= outer_end:
            kernel_count, outer_end = kernel_count + 1, -negative_end
    return kernel_count


def measure_kernels(actions):
    """Return kernels per update, and per env step with its updates, as differences of runs."""
    # Every budget has the same number of points in `Stage.metrics`, so their reading cancels out.
    task = create_task("task", actions)
    short, long = (count_kernels(task, steps, 2) for steps in (200, 400))
    return {
        "kernels_per_update": round((count_kernels(task, 400, 1) - long) / 180, 2),
        "kernels_per_env_step": round((long - short) / 180, 2),
    }


def create_task_pair(actions):
    """Return two tasks with different input sizes."""
    return [create_task("first", actions), create_task("second", actions, size=5)]


def create_memory_task(actions):
    """Return a task with a hidden input and reservoir memory."""
    return create_task("memory", actions, hide=[2], memory="reservoir")


def create_algorithm_cases(algorithm):
    """Return the cases that run with both algorithms, by name."""
    actions = ACTIONS_BY_ALGORITHM[algorithm]
    (first, second), memory = create_task_pair(actions), create_memory_task(actions)
    prioritized = {"priority_exponent": 0.6}
    cases = {
        method: partial(run_sequence, [first, second, "first"], method=method) for method in METHODS
    }
    cases |= {
        "default-network": partial(run_sequence, [first, second], method="grow", network=None),
        "memory": partial(run_sequence, [memory], {"reservoir.sees_reward": True}),
        "paper": partial(run_sequence, [first], {"target_period": 50}, recipe="paper"),
        "paper-memory": partial(run_sequence, [memory], recipe="paper"),
        "single-instance": partial(run_sequence, [first], {"envs": 1}),
        "prioritized": partial(run_sequence, [first], prioritized),
        "joint-finetune": partial(run_joint, "finetune", [first, second]),
        "joint-soft-module": partial(run_joint, "soft-module", [first, second]),
        "joint-grow": partial(run_joint, "grow", [first, second]),
        "population": partial(run_population, first),
        "population-memory": partial(run_population, memory),
        "warm-start-fold": partial(run_warm_start, actions),
        "kernels": partial(measure_kernels, actions),
    }
    # `run_resumed` patches the env's class, so each of these constructs its tasks when it runs.
    resumable = {
        "memory": (
            lambda checkpoints: run_checkpointed_sequence(
                "scratch", [create_memory_task(actions)], prioritized, checkpoints
            ),
            200,
        ),
        "learn-to-grow": (
            lambda checkpoints: run_checkpointed_sequence(
                "learn-to-grow", create_task_pair(actions), {}, checkpoints
            ),
            500,
        ),
        "population": (
            lambda checkpoints: run_population(create_task("first", actions), checkpoints),
            500,
        ),
        "warm-start": (cases["warm-start-fold"], 1_600),
    }
    cases |= {f"resume-{name}": partial(run_resumed, *run) for name, run in resumable.items()}
    return {f"{algorithm}/{name}": run for name, run in cases.items()}


def create_cases():
    """Return each case's function, by name."""
    run_default_network = partial(run_sequence, network=None)
    curve = {"eval_every": STEPS, "eval_episodes": 1}
    freeway = partial(el.Task, "ALE/Freeway-v5", max_episode_steps=50)
    taxi = el.Task("Taxi-v4", action_mask=True, max_episode_steps=20)
    mountain_car = partial(el.Task, max_episode_steps=20)
    discrete_cases = {
        "masks": partial(run_sequence, [create_task("masks", action_mask=True), taxi]),
        "multi-discrete": partial(
            run_sequence, [create_task(name, name) for name in ("multi-discrete", "factored")]
        ),
        "pixels": partial(run_default_network, [freeway(observe="pixels")], curve),
        "ram": partial(run_default_network, [freeway(observe="ram")], curve),
        "paper-pixels": partial(
            run_default_network, [freeway()], curve | {"steps_per_update": 16}, recipe="paper"
        ),
        "constant-reward": partial(run_sequence, [mountain_car("MountainCar-v0")]),
    }
    cases = create_algorithm_cases("dqn") | create_algorithm_cases("sac")
    cases["sac/constant-reward"] = partial(run_sequence, [mountain_car("MountainCarContinuous-v0")])
    return cases | {f"dqn/{name}": run for name, run in discrete_cases.items()}


def find_differences(expected, actual, path=""):
    """Yield a line for each value of `expected` that `actual` lacks or changes."""
    if isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        expected, actual = dict(enumerate(expected)), dict(enumerate(actual))
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key, value in expected.items():
            yield from find_differences(value, actual.get(key, "missing"), f"{path}/{key}")
    elif path.startswith("/kernels_per_"):
        if actual > expected + KERNEL_TOLERANCE:
            yield f"{path}: rose from {expected} to {actual}"
    elif json.dumps(expected) != json.dumps(actual):
        yield f"{path}: expected {expected}, got {actual}"


def main():
    """Run the selected cases. Return 1 if any fails or differs from the `--compare` file."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, help="write the results to this JSON file")
    parser.add_argument("--compare", type=Path, help="compare with a file written by --out")
    parser.add_argument("--only", default="", help="run the cases that match this regex")
    options = parser.parse_args()
    cases = {name: run for name, run in create_cases().items() if re.search(options.only, name)}
    if not cases:
        parser.error(f"--only {options.only!r} matches none of: {', '.join(create_cases())}")
    baseline = json.loads(options.compare.read_text()) if options.compare else None
    # A shell starts background jobs with SIGINT ignored, and the resume cases send it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    print(f"Running {len(cases)} cases with {Path(el.__file__).parent}")

    results, failed_cases = {}, []
    for name, run in cases.items():
        start_time = time.process_time()
        try:
            results[name] = json.loads(json.dumps(run()))
        except Exception:
            problems = traceback.format_exc().splitlines()
        else:
            problems = []
            if baseline is not None:
                problems = list(find_differences(baseline.get(name, "missing"), results[name]))[:5]
        if problems:
            failed_cases.append(name)
            print(f"FAILED {name}", *problems, sep="\n    ", flush=True)
        elif baseline is None:
            details = results[name] if name.endswith("/kernels") else ""
            print(f"{name:28}{time.process_time() - start_time:5.1f} s", details, flush=True)
    if options.out:
        options.out.write_text(json.dumps(results, indent=1) + "\n")
    print(
        f"{len(failed_cases)} of {len(cases)} cases failed; {time.process_time():.0f} CPU seconds"
    )
    return 1 if failed_cases else 0


if __name__ == "__main__":
    sys.exit(main())
