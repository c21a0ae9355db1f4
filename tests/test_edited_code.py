"""A rerun refuses edited code, accepts unrelated edits, and writes no secret from a task."""

import json
import os
import sys
from pathlib import Path

import pytest
from helpers import format_task_table, write_experiment

from everlearn.methods.registry import compute_source_digest, find_method

SOURCE = """
import everlearn as el
import helpers
import probes

REWARD = 1.5

class Env(probes.Cue):
    def __init__(self, token=""):
        super().__init__()

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, REWARD * reward, *rest

def create_factory(token):
    return lambda: Env(token)

factory = create_factory("closure-secret")

def create_network(task):
    return helpers.tiny(task)

class Method(el.Method):
    def build(self, layout, options):
        return el.Network(layout, lambda slot: slot.layer.build())

def plot_results():
    return "unrelated"
"""
HEADER = 'methods = [{ name = "own", method = "edited:Method" }]'
TASK = format_task_table("cue", 24, "edited:Env", 'kwargs = { token = "kwargs-secret" }')
RECORD = Path("out/own/seed-0/run.json")
METHOD_EDIT = ("slot.layer.build()", "slot.layer.build().eval()")


@pytest.fixture
def train_source(run_train_command, tmp_path, monkeypatch):
    """Trains with `source` as a freshly imported user module."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(source, *flags, tasks=TASK):
        sys.modules.pop("edited", None)
        (tmp_path / "edited.py").write_text(source)
        path = write_experiment(tmp_path, HEADER + tasks)
        path.write_text(path.read_text().replace("helpers:tiny", "edited:create_network"))
        return run_train_command(path, *flags)

    yield run
    sys.modules.pop("edited", None)


@pytest.fixture
def _skip_report(monkeypatch):
    monkeypatch.setattr("everlearn.cli.main._write_report", lambda *_: True)


def convert_record_to_0_3_1():
    record = json.loads(RECORD.read_text())
    del record["code_digests"], record["failed"]
    record["request"]["code"] = compute_source_digest(find_method("edited:Method"))
    record["stages"][0]["request"]["task"]["kwargs"] = "{'token': 'kwargs-secret'}"
    RECORD.write_text(json.dumps(record))


def find_secrets():
    paths = [path for path in Path("out").rglob("*") if path.is_file()]
    assert {"run.json", "results.json", "report.html", "tasks.csv"} <= {p.name for p in paths}
    assert any("tfevents" in path.name for path in paths)
    return [path for path in paths if b"-secret" in path.read_bytes()]


@pytest.mark.usefixtures("_skip_report")
@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (("REWARD = 1.5", "REWARD = -1.5"), "the env of task 'cue'"),
        (("helpers.tiny(task)", "helpers.tiny(task=task)"), "the network function edited:create_"),
        (METHOD_EDIT, "the method edited:Method"),
    ],
    ids=["env", "network", "method"],
)
def test_edited_code_is_refused_until_redo(edit, expected, train_source):
    assert train_source(SOURCE).exit_code == 0
    output = train_source(SOURCE.replace(*edit), "--seeds", 2)
    assert output.exit_code == 2
    assert f"The code of {expected}" in output.stderr
    assert "--redo own" in output.stderr
    assert not Path("out/own/seed-1").exists()
    assert train_source(SOURCE.replace(*edit), "--redo", "own").exit_code == 0


@pytest.mark.usefixtures("_skip_report")
def test_edited_env_is_refused_for_another_method(train_source):
    train_source(SOURCE)
    output = train_source(SOURCE.replace("1.5", "2.5"), "--methods", "scratch")
    assert (output.exit_code, "the env of task 'cue'" in output.stderr) == (2, True)


@pytest.mark.usefixtures("_skip_report")
def test_unrelated_edit_is_accepted(train_source):
    train_source(SOURCE)
    edited = "# A comment.\n" + SOURCE.replace("unrelated", "edited")
    assert train_source(edited, "--seeds", 2).exit_code == 0


def test_report_does_not_pool_seeds_of_different_code(train_source, run_command):
    train_source(SOURCE)
    Path("out").rename("old")
    train_source(SOURCE.replace("1.5", "2.5"), "--seeds", "1,")
    assert "old: own" in run_command("report", "old", "out").stdout


def test_record_of_0_3_1_resumes_is_redacted_and_gains_digests(train_source):
    train_source(SOURCE)
    convert_record_to_0_3_1()
    assert train_source(SOURCE.replace(*METHOD_EDIT)).exit_code == 2
    assert train_source(SOURCE).exit_code == 0
    assert find_secrets() == []
    assert train_source(SOURCE + "# A comment.").exit_code == 0
    assert train_source(SOURCE.replace("1.5", "2.5")).exit_code == 2


def test_no_output_contains_a_token_from_kwargs_or_a_closure(train_source):
    assert (
        train_source(
            SOURCE, tasks=TASK + format_task_table("closure", 24, "edited:factory")
        ).exit_code
        == 0
    )
    assert find_secrets() == []
