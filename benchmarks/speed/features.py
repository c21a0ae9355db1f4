"""The time that each feature takes, on a small and a large task that no recipe was tuned on.

Needs the extras `mujoco` and `onnx`, and an otherwise idle machine. See docs/performance.md.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import everlearn as el
from everlearn.methods.registry import METHODS

# Few steps, with the envs and the update ratio of a long run.
LONG_RUN = {"envs": 16, "learning_starts": 256, "eval_every": 0}
SIZES = {
    "small": {
        "discrete": ("FrozenLake8x8-v1", "FrozenLake-v1"),
        "continuous": "Reacher-v5",
        "steps": 4_000,
        "settings": LONG_RUN | {"steps_per_update": 4},
    },
    "large": {
        "discrete": ("ALE/Qbert-v5", "ALE/Amidar-v5"),
        "continuous": "Humanoid-v5",
        "steps": 3_000,
        "settings": LONG_RUN | {"steps_per_update": 16},
    },
}
EPISODE_LIMIT = 200
CALL_COUNT = 500


def time_call(function, *arguments):
    """Return the duration of a call in seconds."""
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def run_command(*arguments):
    """Run the command as a user does, in a new process."""
    command = [sys.executable, "-m", "everlearn", *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True)


def create_task(env, **arguments):
    """Create a task with a time limit, which bounds the cost of evaluating any policy."""
    return el.Task(env, max_episode_steps=EPISODE_LIMIT, **arguments)


def measure_features(size, directory, methods):
    """Yield each feature's name and time."""
    (first, second), steps, settings = size["discrete"], size["steps"], size["settings"]
    for method in methods:
        agent = el.Agent(method, device="cpu")
        agent.learn(create_task(first), 400, settings)
        yield f"{method}, second task", time_call(agent.learn, create_task(second), steps, settings)
    agent = el.Agent("scratch", device="cpu")
    yield "SAC", time_call(agent.learn, create_task(size["continuous"]), steps, settings)
    memory_task = create_task(first, name="memory", memory="reservoir")
    yield "reservoir memory", time_call(agent.learn, memory_task, steps, settings)
    yield "learn", time_call(agent.learn, create_task(first), steps, settings)
    yield "evaluate, 10 episodes", time_call(agent.evaluate, first)
    observation, _ = memory_task.make_env().reset(seed=0)
    for name in (first, "memory"):
        policy = agent.policy(name)
        seconds = time_call(list, map(policy, [observation] * CALL_COUNT))
        yield f"policy(observation), {name}", seconds / CALL_COUNT
    yield "save", time_call(agent.save, directory / "agent")
    yield "load", time_call(el.load, directory / "agent")
    yield "export", time_call(agent.export, first, directory / "policy.onnx")

    file = directory / "experiment.toml"
    file.write_text(f'[[tasks]]\nenv = "{first}"\nmax_episode_steps = {EPISODE_LIMIT}\n')
    flags = [part for key, value in settings.items() for part in ("--set", f"{key}={value}")]
    for command in (
        ("train", file, "--out", directory / "run", "--steps", steps, "--device", "cpu", *flags),
        ("eval", directory / "agent", "--task", first),
        ("export", directory / "agent", "--task", first, "--onnx", directory / "policy.onnx"),
        ("report", directory / "run"),
        ("--help",),
    ):
        yield f"everlearn {command[0]}", time_call(run_command, *command)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=list(SIZES))
    parser.add_argument("--methods", nargs="*", default=list(METHODS))
    options = parser.parse_args()
    el.Agent().learn("CartPole-v1", 300)  # Excludes lazy imports from the timings.
    for name in options.sizes:
        with tempfile.TemporaryDirectory() as directory:
            for feature, seconds in measure_features(SIZES[name], Path(directory), options.methods):
                print(f"{name}: {feature}: {seconds * 1000:,.3f} ms", flush=True)
