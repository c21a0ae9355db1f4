"""What release 0.3.1 stored keeps working. stored/write_release.py wrote it: never rewrite it."""

import json
import shutil
import warnings
from pathlib import Path

import pytest
import stored_user_code as user_code
from gymnasium.envs.classic_control import AcrobotEnv, CartPoleEnv
from stored_user_code import SETTINGS, create_sign_task

import everlearn as el

RELEASE_DIRECTORY = Path(__file__).parent / "stored" / "0.3.1"
EXPECTED = json.loads((RELEASE_DIRECTORY / "expected.json").read_text())
AGENT_PATHS = [path for path in EXPECTED if path != "checkpoints"]
CALLABLE_TASKS = {
    "closure": user_code.create_closure_task,
    "kwargs": user_code.create_kwargs_task,
}


def load_agent(directory):
    return el.load(RELEASE_DIRECTORY / directory, "cpu", imports=["stored_user_code"])


def assert_outputs_match(agent, expected):
    for name, task in expected["tasks"].items():
        policy = agent.policy(name)
        outputs = user_code.compute_outputs(policy, task["shape"], task["is_continuous"])
        assert outputs == pytest.approx(task["outputs"], abs=1e-4, rel=1e-4), name


def read_files(directory, pattern):
    paths = [path for path in directory.glob(pattern) if path.is_file()]
    assert paths
    return {path: path.read_bytes() for path in paths}


def read_runs(directory):
    paths = sorted(directory.glob("*/seed-*/run.json"))
    return {path.parent: json.loads(path.read_text()) for path in paths}


@pytest.mark.parametrize("path", AGENT_PATHS)
def test_a_stored_agent_gives_its_recorded_outputs_and_does_so_after_saving_again(path, tmp_path):
    agent = load_agent(path)
    agent.save(tmp_path)
    for loaded in (agent, load_agent(tmp_path)):
        assert loaded.tasks == list(EXPECTED[path]["tasks"])
        assert loaded.parameter_count == EXPECTED[path]["parameter_count"]
        assert_outputs_match(loaded, EXPECTED[path])


@pytest.mark.parametrize("path", [path for path in AGENT_PATHS if path.startswith("agents/")])
def test_a_stored_agent_revisits_a_task_and_learns_a_new_one(path, tmp_path):
    agent, expected = load_agent(path), EXPECTED[path]
    *other_names, name = agent.tasks
    task = CALLABLE_TASKS[name]() if name in CALLABLE_TASKS else name
    assert agent.learn(task, 100).steps == 100
    shape = [1, 5, 5] if path == "agents/ewc" else [4]
    assert agent.learn(create_sign_task("new", shape=shape), 100, SETTINGS).steps == 100
    agent.save(tmp_path)
    agent = load_agent(tmp_path)
    assert agent.tasks == [*other_names, name, "new"]
    assert len(agent.evaluate("new", episodes=2).returns) == 2
    if path not in ("agents/finetune", "agents/ewc"):  # These two train shared weights.
        assert_outputs_match(agent, {"tasks": {key: expected["tasks"][key] for key in other_names}})


@pytest.mark.parametrize("name", CALLABLE_TASKS)
def test_a_stored_task_from_a_callable_is_recognized_by_its_values(name):
    agent, create_task = load_agent("agents/callables"), CALLABLE_TASKS[name]
    assert len(agent.evaluate(create_task(), episodes=2).returns) == 2
    with pytest.raises(el.UsageError, match="already defined"):
        agent.learn(create_task(reward=7.0), 100)


def test_an_interrupted_run_directory_is_completed_and_keeps_its_finished_stages(
    run_command, tmp_path
):
    directory = shutil.copytree(RELEASE_DIRECTORY / "run", tmp_path / "run")
    old_runs, finished_files = read_runs(directory), read_files(directory, "grow/*/agent/*")
    assert [len(run["stages"]) for run in old_runs.values()] == [1, 1, 2, 2]
    assert list(directory.glob(".checkpoints/*/learning-*/state.zst"))

    experiment = RELEASE_DIRECTORY / "experiment.toml"
    output = run_command("train", experiment, "--out", directory, "--jobs", 1)

    assert output.exit_code == 0, output.stderr
    assert output.stderr.count("starts again from step 0") == 1
    assert read_files(directory, "grow/*/agent/*") == finished_files
    new_runs = read_runs(directory)
    assert new_runs.keys() == old_runs.keys()
    for path, run in new_runs.items():
        assert [stage["steps"] for stage in run["stages"]] == [100, 200]
        for old, new in zip(old_runs[path]["stages"], run["stages"], strict=False):
            assert {key: new[key] for key in old} == old
        assert load_agent(path / "agent").tasks == ["sign", "CartPole-v1"]
    assert len(json.loads((directory / "results.json").read_text())["runs"]) == 4


def test_an_interrupted_run_directory_gives_a_report(run_command, tmp_path):
    output = run_command("report", RELEASE_DIRECTORY / "run", "--out", tmp_path / "report.html")
    assert output.exit_code == 0, output.stderr
    assert "finetune" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.fixture
def checkpoint_directory(tmp_path):
    return shutil.copytree(RELEASE_DIRECTORY / "checkpoints", tmp_path / "checkpoints")


def test_finished_calls_return_from_stored_checkpoints_without_an_env_step(
    checkpoint_directory, monkeypatch
):
    paths = checkpoint_directory.glob("learned-*/stages.json")
    stored_stages = [stage for path in paths for stage in json.loads(path.read_text())["stages"]]
    for _ in range(2):  # The first pass must leave the directory usable.
        with monkeypatch.context() as patch:
            for env_class in (AcrobotEnv, CartPoleEnv):
                patch.setattr(env_class, "step", lambda *_: pytest.fail("An env was stepped."))
            agent, stages = user_code.learn_finished_stages(checkpoint_directory)
        assert {s.task: s.seconds for s in stages} == {
            s["task"]: s["seconds"] for s in stored_stages
        }
        assert agent.parameter_count == EXPECTED["checkpoints"]["parameter_count"]
        assert_outputs_match(agent, EXPECTED["checkpoints"])
    with pytest.warns(UserWarning, match="unfinished stage"):
        stage = agent.learn(create_sign_task("new"), 60, SETTINGS, checkpoints=checkpoint_directory)
    assert stage.steps == 60
    assert_outputs_match(agent, EXPECTED["checkpoints"])


def test_an_unfinished_call_restarts_with_one_warning_and_deletes_no_file(checkpoint_directory):
    old_files = read_files(checkpoint_directory, "learn*/*")
    assert list(checkpoint_directory.glob("learning-*/state.zst"))
    with warnings.catch_warnings(record=True, action="always") as caught:
        agent, stage = user_code.learn_unfinished_stage(checkpoint_directory)
        assert (agent.tasks, stage.steps) == (["CartPole-v1"], 200)
        agent.learn(create_sign_task("new"), 30, SETTINGS, checkpoints=checkpoint_directory)
    assert sum("starts again from step 0" in str(warning.message) for warning in caught) == 1
    assert old_files.items() <= read_files(checkpoint_directory, "learn*/*").items()
