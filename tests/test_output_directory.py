"""`train` deletes only what it wrote, only after validation, and reports incomplete runs."""

import json
import os
import shutil
from collections import defaultdict
from pathlib import Path

import pytest
from helpers import create_agent, format_task_table, write_experiment

from everlearn.experiments.job import Job

TASK = format_task_table("cue", 24)
RUN_DIRECTORY = Path("out/scratch/seed-0")


@pytest.fixture(autouse=True)
def _skip_fsync_and_figures(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(
        "everlearn.experiments.reports.report._draw_figures", lambda *_: defaultdict(list)
    )


@pytest.fixture
def experiment(tmp_path):
    return write_experiment(tmp_path, f'methods = ["scratch"]\n{TASK}')


def read_files(directory):
    paths = (path for path in Path(directory).rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in paths if path.name != ".lock"}


def read_metrics():
    return json.loads(Path("out/results.json").read_text())["metrics"]


@pytest.mark.parametrize("flags", [[], ["--redo", "scratch"]])
def test_from_agent_that_would_be_replaced_is_refused(flags, run_train_command, experiment):
    run_train_command(experiment)
    expected = read_files("out")
    output = run_train_command(experiment, "--from", (RUN_DIRECTORY / "agent").absolute(), *flags)
    assert (output.exit_code, read_files("out")) == (2, expected)
    assert "would replace" in output.stderr
    assert "--redo" not in output.stderr


def test_redo_keeps_user_files_and_trains_from_a_copy_in_the_run_directory(
    run_train_command, experiment
):
    run_train_command(experiment)
    generated = read_files(RUN_DIRECTORY)
    shutil.copytree(RUN_DIRECTORY / "agent", RUN_DIRECTORY / "best")
    for name in ("notes.txt", ".draft.partial", "agent/cue.onnx", "logs/events.out.tfevents.1.pc"):
        (RUN_DIRECTORY / name).write_text("user")
    expected = {p: data for p, data in read_files(RUN_DIRECTORY).items() if p not in generated}
    assert (
        run_train_command(
            experiment, "--from", RUN_DIRECTORY / "best", "--redo", "scratch"
        ).exit_code
        == 0
    )
    actual = read_files(RUN_DIRECTORY)
    assert expected.items() <= actual.items()
    assert not generated.items() & actual.items()


def test_redo_deletes_nothing_if_validation_fails(run_train_command, experiment):
    run_train_command(experiment, "--methods", "scratch,finetune")
    expected = read_files("out")
    output = run_train_command(experiment, "--redo", "scratch", "--steps", 30)
    assert (output.exit_code, read_files("out")) == (2, expected)
    assert "--redo" not in output.stderr


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize("is_truncated", [False, True])
@pytest.mark.parametrize("backup", ["out/scratch/seed-0-backup", "out/scratch-backup/seed-0"])
def test_backup_is_neither_counted_nor_deleted(
    backup, is_truncated, run_train_command, run_command, experiment
):
    run_train_command(experiment)
    shutil.copytree(RUN_DIRECTORY, backup)
    if is_truncated:
        Path(backup, "run.json").write_text("{")
    expected = read_files(backup)
    for flags in ([], ["--redo", "scratch"]):
        assert run_train_command(experiment, *flags).exit_code == 0
        assert read_metrics()["variants"]["scratch"]["seeds"] == [0]
    assert run_command("report", "out").exit_code == 0
    assert read_files(backup) == expected


def test_copy_or_agent_in_the_directory_of_a_new_seed_is_not_overwritten(
    run_train_command, experiment
):
    run_train_command(experiment)
    shutil.copytree(RUN_DIRECTORY, "out/scratch/seed-1")
    create_agent().save("out/scratch/seed-2/agent")
    expected = read_files("out")
    for seeds in ("0,1", "0,2"):
        output = run_train_command(experiment, "--seeds", seeds, "--redo", "scratch")
        assert (output.exit_code, read_files("out")) == (2, expected)
        assert "would overwrite" in output.stderr


def test_truncated_run_json_blocks_resuming_and_not_redo(run_train_command, experiment):
    run_train_command(experiment, "--seeds", 2)
    for path in Path("out").glob("*/*/run.json"):
        path.write_bytes(path.read_bytes()[:50])
    output = run_train_command(experiment)
    assert (output.exit_code, "run.json is damaged" in output.stderr) == (1, True)
    assert run_train_command(experiment, "--redo", "scratch").exit_code == 0
    assert [path.name for path in Path("out/scratch").iterdir()] == ["seed-0"]
    assert read_metrics()["incomplete_runs"] == []


def fail_seed(monkeypatch, seed, error):
    run_stages = Job.run_stages

    def run_stages_or_fail(job, report):
        if job.runs[0].record.seed == seed:
            raise error
        run_stages(job, report)

    monkeypatch.setattr(Job, "run_stages", run_stages_or_fail)


def test_failed_seed_is_reported_until_it_succeeds(
    run_train_command, run_command, experiment, monkeypatch
):
    with monkeypatch.context() as patch:
        fail_seed(patch, 1, MemoryError())
        output = run_train_command(experiment, "--seeds", 3)
    assert read_metrics()["variants"]["scratch"]["seeds"] == [0, 2]
    assert read_metrics()["incomplete_runs"] == [
        {"variant": "scratch", "seed": 1, "status": "failed", "stages": 0, "included": False}
    ]
    texts = [
        Path("out", name).read_text("utf-8") for name in ("report.html", "report-files/metrics.tex")
    ]
    for text in (output.stdout, run_command("report", "out").stdout, *texts):
        assert "scratch: seed 1 failed, excluded from the metrics." in text
    assert run_train_command(experiment, "--seeds", 3).exit_code == 0
    assert read_metrics()["incomplete_runs"] == []


def test_seeds_that_never_started_are_reported_while_requested(
    run_train_command, run_command, experiment, monkeypatch
):
    fail_seed(monkeypatch, 1, KeyboardInterrupt())
    assert run_train_command(experiment, "--seeds", 3).exit_code == 130
    assert [run["seed"] for run in read_metrics()["incomplete_runs"]] == [1, 2]
    assert "scratch: seeds 1, 2 unfinished, excluded" in run_command("report", "out").stdout
    assert run_train_command(experiment).exit_code == 0
    assert read_metrics()["incomplete_runs"] == []


def test_failure_of_all_seeds_in_a_later_stage_is_reported(run_train_command, tmp_path):
    faulty = format_task_table("faulty", env="probes:Faulty", extra="kwargs = { after = 5 }")
    output = run_train_command(
        write_experiment(tmp_path, f'methods = ["scratch"]\nseeds = 2\n{TASK}{faulty}')
    )
    assert "scratch: seeds 0, 1 failed, measured after stage 1." in output.stdout
