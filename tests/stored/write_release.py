"""Write the agents, run directory and checkpoints of a release, with that release's code.

PYTHONPATH=RELEASE/src:tests python tests/stored/write_release.py tests/stored/VERSION
"""

import json
import shutil
import signal
import sys
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from unittest.mock import patch

import stored_user_code as user_code
from gymnasium.envs.classic_control import CartPoleEnv
from stored_user_code import SETTINGS, create_sign_task

import everlearn as el
from everlearn.cli.main import main

FOLD_SETTINGS = {
    "grow.trial_share": 0.1,
    "grow.choosing_share": 0.2,
    "grow.tolerance": 1.0,
    "grow.fold_updates": 40,
}
EXPERIMENT = """\
methods = ["grow", "finetune"]
seeds = 2
population = 2
network = "stored_user_code:build_dense_model"
episodes = 2

[settings]
{settings}

[[tasks]]
name = "sign"
env = "stored_user_code:SignEnv"
steps = 100

[[tasks]]
env = "CartPole-v1"
max_episode_steps = 20
steps = 200
"""


def train_agent(method, tasks, network=user_code.build_dense_model, steps=200, settings=None):
    agent = el.Agent(method, network=network)
    for task in tasks:
        agent.learn(task, steps, SETTINGS | (settings or {}))
    return agent, tasks


def train_agents():
    sign, wide = create_sign_task("sign"), create_sign_task("wide", shape=[3])
    related = [sign, create_sign_task("scaled", reward=2.0), create_sign_task("shifted", 1)]
    images = [
        create_sign_task(name, shift, shape=[1, 5, 5]) for shift, name in enumerate(["a", "b"])
    ]
    pendulum = el.Task("Pendulum-v1", max_episode_steps=10)
    pole = el.Task("CartPole-v1", "pole", hide=[1, 3], memory="reservoir", max_episode_steps=20)
    callables = [user_code.create_closure_task(), user_code.create_kwargs_task()]
    agents = {
        "finetune": train_agent("finetune", [sign, wide]),
        "scratch": train_agent("scratch", [sign, wide]),
        "ewc": train_agent("ewc", images, user_code.build_mixed_model),
        "grow": train_agent(
            "grow",
            [sign, create_sign_task("wide", shape=[12]), related[2]],
            steps=600,
            settings=FOLD_SETTINGS | {"grow.shortlist": 0},
        ),
        "dropped": train_agent("grow", related, steps=600, settings=FOLD_SETTINGS),
        "user-layer": train_agent("learn-to-grow", [sign, wide], user_code.build_user_layer_model),
        "sac": train_agent("grow", [pendulum]),
        "memory": train_agent("grow", [pole], settings={"reservoir.units": 4}),
        "callables": train_agent("scratch", callables),
    }
    agents["dropped"][0].drop("sign")  # The later tasks hold its modules.
    assert "adapt" in str(agents["grow"][0].summary()), "No fold with an adapter was kept."
    return agents


def record_outputs(agent, tasks):
    records = {}
    for task in (task for task in tasks if task.name in agent.tasks):
        env = task.make_env()
        shape, is_continuous = env.observation_space.shape, bool(env.action_space.shape)
        outputs = user_code.compute_outputs(agent.policy(task.name), shape, is_continuous)
        records[task.name] = {"shape": shape, "is_continuous": is_continuous, "outputs": outputs}
    return {"parameter_count": agent.parameter_count, "tasks": records}


@contextmanager
def interrupt_cartpole(should_interrupt):
    """Send SIGINT once, at the 100th CartPole step for which `should_interrupt()` holds."""
    step, counter = CartPoleEnv.step, count(1)

    def step_and_interrupt(env, action):
        if should_interrupt() and next(counter) == 100:
            signal.raise_signal(signal.SIGINT)
        return step(env, action)

    with patch.object(CartPoleEnv, "step", step_and_interrupt), suppress(KeyboardInterrupt):
        yield


def write_release(directory):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    directory.mkdir()
    expected = {}
    for name, (agent, tasks) in train_agents().items():
        agent.save(directory / "agents" / name)
        expected[f"agents/{name}"] = record_outputs(agent, tasks)

    agent, _ = user_code.learn_finished_stages(directory / "checkpoints")
    expected["checkpoints"] = record_outputs(agent, list(map(el.Task, agent.tasks)))
    with interrupt_cartpole(lambda: True):
        user_code.learn_unfinished_stage(directory / "checkpoints")

    settings = "\n".join(f"{key} = {json.dumps(value)}" for key, value in SETTINGS.items())
    experiment, run_directory = directory / "experiment.toml", directory / "run"
    experiment.write_text(EXPERIMENT.format(settings=settings))
    with interrupt_cartpole((run_directory / "finetune/seed-0/agent").exists):
        main(["train", str(experiment), "--out", str(run_directory), "--jobs", "1"])
    tasks = [create_sign_task("sign"), el.Task("CartPole-v1")]
    for path in sorted(run_directory.glob("*/seed-*/agent")):
        expected[path.relative_to(directory).as_posix()] = record_outputs(el.load(path), tasks)

    shutil.rmtree(run_directory / "report-files", ignore_errors=True)
    (run_directory / "report.html").unlink(missing_ok=True)
    (directory / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    write_release(Path(sys.argv[1]))
