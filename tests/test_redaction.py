"""Strings that may be secret are stored as hashes, and tasks are still recognised."""

import json
from pathlib import Path

import pytest
from helpers import create_trained_agent, format_task_table, save_and_reload, write_experiment
from probes import Cue

import everlearn as el
from everlearn.envs.identity.redaction import normalize_definition

TOKEN = "example-token"


def connect(token, mode="easy", size=2):
    return Cue(size=size, reward={"easy": 1.0, "hard": 2.0}[mode])


def make_task(**kwargs):
    return el.Task("test_redaction:connect", "remote", kwargs=kwargs)


def make_closure_task(token):
    return el.Task(lambda: connect(token), "remote")


@pytest.mark.parametrize(
    "make",
    [
        make_closure_task,
        lambda token: make_task(token=token),
        lambda token: make_task(token={"headers": [token, "x" * 200]}),
        lambda token: el.Task(connect, "remote", kwargs={"token": token.encode()}),
    ],
)
def test_a_token_is_not_saved_and_still_identifies_the_task(make, tmp_path):
    agent = save_and_reload(create_trained_agent(make(TOKEN), 22), tmp_path)
    assert TOKEN not in next(tmp_path.rglob("agent.json")).read_text()
    with pytest.raises(el.UsageError, match="already defined"):
        agent.evaluate(make("other-token"), 1)
    assert len(agent.evaluate(make(TOKEN), 1).returns) == 1


def save_and_load(task, directory):
    create_trained_agent(task, 22).save(directory)
    return el.load(directory, "cpu", imports=["test_redaction"])


def test_a_hashed_string_requires_the_task(tmp_path):
    with pytest.raises(el.UsageError, match=r"kwargs\['token'\].*Pass the Task"):
        save_and_load(make_task(token=TOKEN), tmp_path).evaluate("remote", 1)


@pytest.mark.parametrize(
    "task",
    [
        make_task(token=None, mode="hard", size=3),
        el.Task("FrozenLake-v1", kwargs={"map_name": "8x8"}),
        el.Task("Pendulum-v1", kwargs={"g": 3.0}, discretize=2, max_episode_steps=5),
    ],
)
def test_public_arguments_rebuild_a_task_by_name(task, tmp_path):
    agent = save_and_load(task, tmp_path)
    assert agent.evaluate(task.name, 2).mean == agent.evaluate(task, 2).mean


def test_a_resumed_run_revisits_a_task_with_a_hashed_string(run_train_command, tmp_path):
    kwargs = f'kwargs = {{ token = "{TOKEN}" }}'
    text = 'methods = ["scratch"]' + format_task_table(
        "remote", 24, "test_redaction:connect", kwargs
    )
    assert run_train_command(write_experiment(tmp_path, text)).exit_code == 0
    experiment = write_experiment(tmp_path, text + format_task_table("remote", 24, env=None))
    for output_directory in ("out", "expected"):
        output = run_train_command(experiment, out=output_directory)
        assert output.exit_code == 0, output.stderr
    actual, expected = (
        el.load(Path(name, "scratch/seed-0/agent"), "cpu") for name in ("out", "expected")
    )
    assert (actual.stage_count, actual.digest("remote")) == (2, expected.digest("remote"))


def test_eval_accepts_the_task_of_a_hashed_string(run_command, monkeypatch, tmp_path):
    task = make_task(token=TOKEN)
    monkeypatch.setattr("probes.REMOTE_TASK", task, raising=False)
    agent = save_and_load(task, tmp_path / "agent")
    output = run_command("eval", "agent", "--import", "test_redaction")
    assert "--task module:name" in output.stderr
    output = run_command("eval", "agent", "--json", "--task", "probes:REMOTE_TASK")
    assert json.loads(output.stdout)["remote"]["returns"] == agent.evaluate(task).returns


def test_the_error_names_the_argument_that_differs():
    agent = create_trained_agent(make_task(token=TOKEN, size=2), 22)
    with pytest.raises(el.UsageError, match=r"'size': 2, 'token': #\w+}, not {'size': 3"):
        agent.evaluate(make_task(token=TOKEN, size=3))


# As version 0.3.1 stored them.
PLAIN_TEXT_CLOSURE = (
    "<lambda>[['connect'], [None], [None, None], {'token': 'example-token'}, {'connect': connect}]"
)
PLAIN_TEXT_KWARGS = "{'size': 3, 'token': 'example-token'}"


@pytest.mark.parametrize(
    ("task", "stored"),
    [
        (make_closure_task(TOKEN), {"env": PLAIN_TEXT_CLOSURE}),
        (
            el.Task(connect, "remote", kwargs={"token": TOKEN, "size": 3}),
            {"env": "connect", "kwargs": PLAIN_TEXT_KWARGS},
        ),
    ],
)
def test_a_plain_text_definition_is_recognised_and_saved_as_a_hash(task, stored, tmp_path):
    assert normalize_definition(stored) == normalize_definition(task.definition) == task.definition
    create_trained_agent(task, 22).save(tmp_path)
    path = tmp_path / "agent.json"
    manifest = json.loads(path.read_text())
    manifest["tasks"][0]["definition"] = stored
    path.write_text(json.dumps(manifest))
    agent = el.load(tmp_path, "cpu")
    assert len(agent.evaluate(task, 1).returns) == 1
    agent.save(tmp_path)
    assert TOKEN not in path.read_text()
