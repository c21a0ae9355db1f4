"""The event files of `TensorBoardCallback` and `everlearn train`, read by TensorBoard's reader."""

import errno
import io
import json
from pathlib import Path

import psutil
import pytest
from helpers import format_task_table, write_experiment
from probes import Drift
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import everlearn as el
from everlearn.experiments.parsing import CommandLineOverrides, read_experiment
from everlearn.experiments.runner import run_experiment
from everlearn.training import loop
from everlearn.training.checkpoints import CheckpointManager

CURVE_SETTINGS = "settings = {eval_every = 20, eval_episodes = 2}"
TASKS = format_task_table("a", 60, "probes:Drift", CURVE_SETTINGS) + format_task_table(
    "b/<c>", 40, "probes:Drift", CURVE_SETTINGS
)
SETTINGS = {"eval_every": 20, "eval_episodes": 2, "learning_starts": 8, "envs": 2, "cores": 1}


@pytest.fixture(autouse=True)
def _report_progress_every_step(monkeypatch):
    monkeypatch.setattr(loop, "_PROGRESS_INTERVAL_SECONDS", 0)


def read_scalars(directory):
    """Return the points of each tag, except the timed ones."""
    events = EventAccumulator(str(directory)).Reload()
    return {
        tag: [(point.step, point.value) for point in events.Scalars(tag)]
        for tag in events.Tags()["scalars"]
        if not tag.startswith("steps_per_second")
    }


def shift_points(points, offset=0):
    return [(offset + step, pytest.approx(value, rel=1e-5)) for step, value in points]


def train_experiment(file, output_directory, on_progress=lambda progress: None):
    overrides = CommandLineOverrides(device="cpu", checkpoint_every=1e6)
    experiment = read_experiment(str(file), overrides)
    assert not run_experiment(experiment, output_directory, 1, on_progress).failures


def test_each_seed_of_a_population_logs_its_own_points_on_the_run_s_axis(tmp_path):
    text = f'methods = ["scratch"]\nseeds = 2\npopulation = 2\n{TASKS}'
    train_experiment(write_experiment(tmp_path, text), out := tmp_path / "out")
    logs = [read_scalars(out / f"scratch/seed-{seed}/logs") for seed in range(2)]
    records = json.loads(Path(out, "results.json").read_text())["runs"]
    for record, log in zip(records, logs, strict=True):
        for offset, stage in zip((0, 60), record["stages"], strict=True):
            assert stage["settings"]["population"] == 2
            assert log[f"greedy/{stage['task']}"] == shift_points(stage["curve"], offset)
            for name in ("training", "loss"):
                steps = [step for step, _ in log[f"{name}/{stage['task']}"]]
                assert offset < steps[0] < steps[-1] == offset + stage["steps"]
            assert 1 < len(stage["metrics"]["loss"]) <= 20
    assert logs[0]["training/a"] != logs[1]["training/a"]


def test_joint_tasks_share_the_axis(tmp_path):
    file = write_experiment(tmp_path, f'methods = ["finetune"]\njoint = true\n{TASKS}')
    train_experiment(file, tmp_path / "out")
    log = read_scalars(tmp_path / "out/finetune/seed-0/logs")
    assert {"greedy/a", "training/b/<c>", "loss/a", "loss/b/<c>"} <= log.keys()
    assert {points[-1][0] for points in log.values()} == {100}


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize("truncated_bytes", [0, 5])
def test_points_that_a_resume_repeats_are_read_once(truncated_bytes, tmp_path, monkeypatch):
    file = write_experiment(tmp_path, f'methods = ["scratch"]\n{TASKS}')
    directory, steps = tmp_path / "out/scratch/seed-0/logs", [0]

    def interrupt_after_the_checkpoint(progress):
        steps.append(progress.steps)
        if progress.steps >= 90:
            assert read_scalars(directory)["greedy/b/<c>"][-1][0] == 80
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(CheckpointManager, "is_due", property(lambda _: steps[-1] == 70))
        with pytest.raises(KeyboardInterrupt):
            train_experiment(file, tmp_path / "out", interrupt_after_the_checkpoint)
    assert list(tmp_path.rglob("state.zst"))
    latest = max(directory.iterdir())
    latest.write_bytes(latest.read_bytes()[: -truncated_bytes or None])
    train_experiment(file, tmp_path / "out")
    train_experiment(file, tmp_path / "reference")
    assert read_scalars(directory) == read_scalars(tmp_path / "reference/scratch/seed-0/logs")


def test_new_callbacks_continue_the_axis_of_each_agent(tmp_path):
    agents = [el.Agent("finetune", seed=seed) for seed in range(2)]
    stages_by_task = [
        el.learn_together(
            agents,
            el.Task(Drift, name=name),
            40,
            SETTINGS,
            callbacks=[el.TensorBoardCallback(tmp_path)],
        )
        for name in "ab"
    ]
    for index, directory in enumerate([tmp_path, tmp_path / "agent-1"]):
        log = read_scalars(directory)
        for offset, stages in zip((0, 40), stages_by_task, strict=True):
            stage = stages[index]
            assert log[f"greedy/{stage.task}"] == shift_points(stage.curve, offset)
            for name in ("loss", "q_value", "td_error", "epsilon"):
                assert log[f"{name}/{stage.task}"] == shift_points(stage.metrics[name], offset)


def test_an_error_in_learn_loses_no_point_and_leaves_no_file_open(tmp_path):
    def raise_at_step_30(progress):
        if progress.steps >= 30:
            raise ZeroDivisionError

    agent, callbacks = el.Agent("finetune"), [el.TensorBoardCallback(tmp_path)]
    with pytest.raises(ZeroDivisionError):
        agent.learn(
            el.Task(Drift, name="a"),
            60,
            SETTINGS,
            callbacks=callbacks,
            on_progress=raise_at_step_30,
        )
    assert not [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]
    stage = agent.learn(el.Task(Drift, name="b"), 20, SETTINGS, callbacks=callbacks)
    log = read_scalars(tmp_path)
    assert log["loss/a"][-1][0] == 30
    assert log["greedy/b"] == shift_points(stage.curve, 30)


def test_a_full_disk_omits_points_and_does_not_end_training(tmp_path, monkeypatch):
    class FullDiskFile(io.FileIO):
        def write(self, content):
            super().write(content[:5])
            raise OSError(errno.ENOSPC, "No space left on device")

    def open_on_full_disk(path, mode="r", *arguments, **keywords):
        if mode == "ab" and 20 <= step_counts[-1] < 40:
            return FullDiskFile(path, mode)
        return open_file(path, mode, *arguments, **keywords)

    open_file, step_counts = Path.open, [0]
    monkeypatch.setattr(Path, "open", open_on_full_disk)
    with pytest.warns(el.UsageWarning, match="could not be written") as caught:
        stage = el.Agent("finetune").learn(
            el.Task(Drift, name="a"),
            60,
            SETTINGS,
            callbacks=[el.TensorBoardCallback(tmp_path)],
            on_progress=lambda progress: step_counts.append(progress.steps),
        )
    assert (stage.steps, len(caught)) == (60, 1)
    expected = [point for point in stage.metrics["loss"] if not 20 < point[0] <= 40]
    assert read_scalars(tmp_path)["loss/a"] == shift_points(expected)
