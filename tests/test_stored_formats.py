"""What a released version wrote keeps opening. Never write the files under stored/ again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import stored_user_code
from safetensors.numpy import load_file
from stored_user_code import SETTINGS, build_dense_model, create_sign_task

import everlearn as el
from everlearn.cli.main import main

FORMAT_1 = Path(__file__).parent / "stored" / "format-1"
AGENTS = ["run/learn-to-grow/seed-0/agent", "run/soft-module/seed-0/agent", "atari"]
SHAPES = {"CartPole-v1": (4,), "pole": (2,), "pixels": (4, 84, 84), "ram": (128,)}


def compute_action_values(agent):
    """Return each task's action values for three synthetic steps."""
    values = []
    for task in agent.tasks:
        policy, shape = agent.policy(task), SHAPES[task]
        for step in range(3):
            numbers = (np.arange(np.prod(shape)).reshape(shape) * 37 + 11 * step) % 256
            observation = numbers if task in ("pixels", "ram") else numbers / 2560
            values += policy.values(observation).tolist()
            policy(observation)
    return values


@pytest.mark.parametrize("name", AGENTS)
def test_a_stored_agent_acts_as_it_did(name):
    expected = json.loads((FORMAT_1 / "values.json").read_text())[name]
    assert compute_action_values(el.load(FORMAT_1 / name, "cpu")) == pytest.approx(
        expected, abs=1e-3
    )


def test_a_stored_run_directory_takes_a_further_task(tmp_path):
    directory = shutil.copytree(FORMAT_1, tmp_path / "copy")
    with (directory / "experiment.toml").open("a") as file:
        file.write('\n[[tasks]]\nname = "pole"\nsteps = 30\n')
    before = json.loads((directory / "run" / "results.json").read_text())["runs"]
    command = [
        "train",
        str(directory / "experiment.toml"),
        "--out",
        str(directory / "run"),
        "--jobs",
        "1",
    ]
    assert main(command) == 0
    after = json.loads((directory / "run" / "results.json").read_text())["runs"]
    for old_run, new_run in zip(before, after, strict=True):
        for old, new in zip(old_run["stages"], new_run["stages"], strict=False):
            assert {key: new[key] for key in old} == old
    assert [len(run["stages"]) for run in after] == [3, 3]


FORMAT_2 = FORMAT_1.with_name("format-2")
LATER_METHODS = ["grow", "ewc", "packnet", "progressive"]


def compute_outputs(agent):
    """Return CartPole's action values, then the pendulum's actions for three synthetic steps."""
    pendulum = agent.policy("pendulum")
    actions = [pendulum(np.float32([step / 4, -0.5])).item() for step in range(3)]
    return agent.policy("CartPole-v1").values([0.1, 0.2, 0.0, -0.3]).tolist() + actions


@pytest.mark.parametrize("method", LATER_METHODS)
def test_an_agent_of_format_2_acts_as_it_did(method):
    expected = json.loads((FORMAT_2 / "outputs.json").read_text())[method]
    agent = el.load(FORMAT_2 / "run" / method / "seed-0" / "agent", "cpu")
    assert compute_outputs(agent) == pytest.approx(expected, abs=1e-3)


def test_a_stored_agent_keeps_its_multiple_actions_and_its_mask():
    policy = el.load(FORMAT_2 / "choices", "cpu").policy("choices")
    assert policy([1.0], action_mask=[0, 1, 0, 0, 1]).tolist() == [1, 3]


def test_a_run_directory_with_those_agents_takes_a_revisit(tmp_path):
    directory = shutil.copytree(FORMAT_2, tmp_path / "copy")
    with (directory / "experiment.toml").open("a") as file:
        file.write('\n[[tasks]]\nname = "pendulum"\nsteps = 100\n')
    out = directory / "run"
    assert (
        main(["train", str(directory / "experiment.toml"), "--out", str(out), "--jobs", "1"]) == 0
    )
    runs = json.loads((out / "results.json").read_text())["runs"]
    assert [(run["method"], len(run["stages"])) for run in runs] == [(m, 3) for m in LATER_METHODS]


@pytest.mark.parametrize("path", ["format-1/atari", "format-2/choices"])
def test_a_stored_agent_outside_a_run_directory_learns_a_new_task(path, tmp_path):
    agent = el.load(FORMAT_1.parent / path, "cpu", network=build_dense_model)
    old_tasks = agent.tasks
    assert agent.learn(create_sign_task("new"), 60, SETTINGS).steps == 60
    agent.save(tmp_path)
    assert el.load(tmp_path, "cpu").tasks == [*old_tasks, "new"]


def test_a_stored_atari_agent_revisits_its_tasks():
    agent = el.load(FORMAT_1 / "atari", "cpu")
    for task in agent.tasks:
        digest = agent.digest(task)
        assert agent.learn(task, 40, SETTINGS).steps == 40
        assert agent.digest(task) != digest


FORMAT_3 = FORMAT_1.with_name("format-3")


def test_an_agent_of_format_3_has_its_policy_and_its_critics():
    expected = json.loads((FORMAT_3 / "expected.json").read_text())
    agent = el.load(FORMAT_3 / "agent", "cpu")
    outputs = stored_user_code.compute_outputs(agent.policy("pendulum"), (3,), True)
    assert outputs == pytest.approx(expected["outputs"], abs=1e-3)
    assert agent.parameter_count == expected["parameter_count"]
    assert agent.critic_parameter_count == expected["critic_parameter_count"] > 0


def test_a_revisit_starts_from_the_critics_of_format_3(tmp_path):
    def read_critics(directory):
        tensors = load_file(next(directory.glob("*.safetensors")))
        return {key: value.tolist() for key, value in tensors.items() if "/algorithm/" in key}

    agent = el.load(FORMAT_3 / "agent", "cpu")
    with pytest.warns(el.UsageWarning, match="will learn nothing"):
        agent.learn("pendulum", 10)
    agent.save(tmp_path)
    assert read_critics(tmp_path) == read_critics(FORMAT_3 / "agent") != {}
