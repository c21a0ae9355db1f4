"""`teachers`, `dataset` and `start_from` in experiment files."""

import json
import os
import sys
from pathlib import Path

import pytest
from helpers import format_task_table, write_experiment

import everlearn as el
from everlearn.experiments.guidance import TeacherReference
from everlearn.experiments.job import serialize_requests
from everlearn.experiments.parsing import CommandLineOverrides, read_experiment
from everlearn.experiments.reports.report import write_report
from everlearn.experiments.reports.study import read_studies

SOURCE = """
import numpy as np

def select_action(observation):
    return int(observation.argmax())

def create_episodes():
    return [
        {"observations": np.eye(2)[[i, i]], "actions": [i], "rewards": [1.0],
         "terminations": [True], "truncations": [False]}
        for i in (0, 1) * 10
    ]

def return_nothing():
    pass

def raise_error():
    raise OSError("no such file")

EPISODES = create_episodes()
NUMBER = 3
"""
FIRST_TASK = format_task_table("first", 24)
TEACHER = 'teachers = "expert:select_action"'


@pytest.fixture
def train(run_train_command, tmp_path, monkeypatch):
    """Train on `text`, with `source` as the freshly imported module `expert`."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr("everlearn.cli.main._write_report", lambda *_: True)

    def run(text, *flags, source=SOURCE, methods='"scratch"', out="out"):
        sys.modules.pop("expert", None)
        (tmp_path / "expert.py").write_text(source)
        path = write_experiment(tmp_path, f"methods = {methods}\n{text}")
        return run_train_command(path, *flags, out=out)

    yield run
    sys.modules.pop("expert", None)


def parse_variants(directory, text, **flags):
    path = write_experiment(directory, text)
    experiment = read_experiment(str(path), CommandLineOverrides(**flags))
    return {variant.label: variant for variant in experiment.variants}


def test_each_method_gets_the_guidance_that_applies_to_it(tmp_path):
    keys = """
teachers = ["a:b", "c:d", { policy = "e:f", observe = ["state"] }]
dataset = "group/name-v0"
start_from = "a:b"
"""
    text = 'methods = ["grow", "finetune", "scratch"]' + format_task_table("a:b")
    text += format_task_table("second", extra=keys)
    variants = parse_variants(tmp_path, text)
    references = (TeacherReference("c:d"), TeacherReference("e:f", ["state"]))
    assert {label: v.task_requests[1][3:] for label, v in variants.items()} == {
        "grow": (("a:b", *references), "group/name-v0", "a:b"),
        "finetune": (("a:b", *references), "group/name-v0", None),
        "scratch": (references, "group/name-v0", None),
    }
    first, second = serialize_requests(variants["grow"])
    assert list(first) == ["task", "steps", "settings"]
    assert second["teachers"] == ["a:b", {"policy": "c:d"}, {"policy": "e:f", "observe": ["state"]}]
    assert parse_variants(tmp_path, text, methods=["scratch"]) == {"scratch": variants["scratch"]}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ('teachers = "last"', "earlier task"),
        ('teachers = ["second"]', "earlier task"),
        ("teachers = [3]", "not 3"),
        ('teachers = { observe = "all" }', "needs policy"),
        ('teachers = { policy = "expert:select_action", observes = "all" }', "observes"),
        ('teachers = { policy = "expert:select_action", observe = 1 }', "observe"),
        ('teachers = "expert:missing"', "missing"),
        ('teachers = "expert:NUMBER"', "a function from an observation"),
        ('start_from = "last"', "earlier task"),
        ('start_from = ["first"]', "start_from"),
        ('start_from = "first"', "No method"),
        ("dataset = 1", "dataset"),
        ('dataset = "expert:NUMBER"', "dataset must be"),
        ('dataset = "expert:return_nothing"', "gives None"),
        ('dataset = "expert:raise_error"', "OSError: no such file"),
    ],
)
def test_invalid_guidance_is_refused_before_training(keys, expected, train):
    result = train(FIRST_TASK + format_task_table("second", extra=keys) + format_task_table("last"))
    assert result.exit_code == 2
    assert expected in result.stderr
    assert not Path("out").exists()


def test_zero_steps_need_a_dataset(tmp_path):
    with pytest.raises(el.UsageError, match="steps"):
        parse_variants(tmp_path, format_task_table("cue", 0, extra=TEACHER))


@pytest.mark.parametrize("keys", [TEACHER, 'dataset = "expert:EPISODES"'])
def test_a_joint_variant_refuses_guidance(keys, train):
    result = train("joint = true" + format_task_table("cue", extra=keys), methods='"finetune"')
    assert result.exit_code == 2
    assert f"cannot take {keys.split()[0]}" in result.stderr


@pytest.mark.sampled(stride=3)
@pytest.mark.parametrize(
    ("keys", "edit"),
    [
        (TEACHER, ("argmax", "argmin")),
        ('dataset = "expert:create_episodes"', ("[1.0]", "[2.0]")),
        ('dataset = "expert:EPISODES"', ("[1.0]", "[2.0]")),
    ],
)
def test_a_rerun_refuses_changed_guidance(keys, edit, train):
    text = format_task_table("first", 24, extra=keys)
    assert train(text).exit_code == 0
    assert train(text, source=SOURCE.replace("NUMBER = 3", "NUMBER = 4")).exit_code == 0
    edited = train(text, source=SOURCE.replace(*edit))
    assert edited.exit_code == 2
    assert keys.split('"')[1] + " has changed" in edited.stderr
    assert "and is now None" in train(FIRST_TASK).stderr


def test_a_rerun_refuses_added_guidance(train):
    assert train(FIRST_TASK).exit_code == 0
    result = train(format_task_table("first", 24, extra=TEACHER))
    assert result.exit_code == 2
    assert "teachers was None" in result.stderr


@pytest.mark.slow
def test_a_population_learns_from_a_dataset_alone(train):
    task = format_task_table("cue", 0, extra='dataset = "expert:create_episodes"')
    result = train("seeds = 2\npopulation = 2" + task)
    assert result.exit_code == 0, result.stderr
    runs = json.loads(Path("out/results.json").read_text())["runs"]
    assert [run["stages"][0]["returns"] for run in runs] == [{"cue": 1.0}] * 2
    assert write_report(read_studies([Path("out")]), Path("out")).problems == []


def test_a_saved_agent_s_task_can_teach(train):
    assert train(FIRST_TASK, methods='"finetune"').exit_code == 0
    task = format_task_table("second", 24, extra='teachers = "first"')
    result = train(task, "--from", "out/finetune/seed-0/agent", methods='"finetune"', out="next")
    assert result.exit_code == 0, result.stderr
    stage = json.loads(Path("next/finetune/seed-0/run.json").read_text())["stages"][0]
    assert "first" in str(stage["notes"])


@pytest.mark.slow
def test_job_processes_resolve_references(train):
    keys = 'teachers = ["first", "expert:select_action"]\nstart_from = "first"'
    text = FIRST_TASK + format_task_table("second", 24, extra=keys)
    result = train(text, "--jobs", 2, methods='["grow", "scratch"]')
    assert result.exit_code == 0, result.stderr
    runs = json.loads(Path("out/results.json").read_text())["runs"]
    assert all("select_action" in str(run["stages"][1]["notes"]) for run in runs)
    assert train(text, "--methods", "scratch", methods='["grow", "scratch"]').exit_code == 0
