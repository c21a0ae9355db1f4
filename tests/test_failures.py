"""A failure gives a short message that names its cause, and loses only the last few steps."""

import errno
import json
import os
import sys
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import zstandard
from helpers import (
    create_agent,
    create_cue_task,
    create_quick_settings,
    create_steer_task,
    format_task_table,
    write_experiment,
)
from probes import Cue, Probe

import everlearn as el

EVERY_STEP = ("--checkpoint-every", 0)
FINETUNE = 'methods = ["finetune"]'


class FailingCue(Cue):
    """A cue that fails after the probes' 30th step, in the way that `PROBE_FAULT` names."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        fault = os.environ.get("PROBE_FAULT") if len(Probe.actions_taken) > 30 else None
        if fault == "raise":
            raise ZeroDivisionError("the probe broke")
        if fault == "observation":
            return observation * np.nan, reward, False, False, {}
        return observation, np.nan if fault == "reward" else reward, *rest


@pytest.fixture(autouse=True)
def _skip_slow_operations(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr("everlearn.cli.main._write_report", lambda *_: True)
    monkeypatch.setattr(
        "everlearn.experiments.loggers.base.ScalarLog.log_scalars", lambda *_, **__: None
    )
    monkeypatch.setitem(sys.modules, "fragile", sys.modules[__name__])


@pytest.fixture
def experiment(tmp_path):
    return write_experiment(tmp_path, FINETUNE + format_task_table("a", env="fragile:FailingCue"))


@pytest.fixture
def train_until_fault(run_train_command, experiment, monkeypatch):
    """Return a function that trains until the env fails and leaves a checkpoint at step 30."""

    def run(fault="raise"):
        with monkeypatch.context() as patch:
            patch.setenv("PROBE_FAULT", fault)
            return run_train_command(experiment, *EVERY_STEP)

    return run


@pytest.fixture
def assert_resumes(run_train_command, experiment, actions_taken):
    """Return a check that the command takes ten more steps and matches an uninterrupted run."""

    def check():
        actions_taken.clear()
        assert run_train_command(experiment).exit_code == 0
        assert len(actions_taken) == 10 + 3  # Scoring takes three.
        assert run_train_command(experiment, out="uninterrupted").exit_code == 0
        assert read_manifest("out") == read_manifest("uninterrupted")

    return check


def read_manifest(out):
    return Path(out, "finetune/seed-0/agent/agent.json").read_text()


def get_error_message(output, code):
    """Return the only error message, which must be short."""
    assert output.exit_code == code
    assert "Traceback" not in output.stderr
    errors = [line for line in output.stderr.splitlines() if line.startswith("Error")]
    assert len(errors) == 1
    assert len(errors[0]) < 400
    return errors[0]


def find_file(pattern):
    return sorted(Path("out").rglob(pattern))[0]


@pytest.mark.sampled(stride=3)
@pytest.mark.parametrize(
    ("fault", "cause"),
    [("raise", "the probe broke"), ("reward", "a reward is NaN"), ("observation", "holds NaN")],
)
def test_an_env_at_fault_is_named_and_the_run_resumes_once_it_is_fixed(
    fault, cause, train_until_fault, assert_resumes
):
    error = get_error_message(train_until_fault(fault), 1)
    assert all(phrase in error for phrase in ("finetune seed 0", "env of task 'a'", cause))
    assert_resumes()


def truncate_bytes(content):
    return content[: len(content) // 2]


def flip_bit(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 0x80]) + content[middle + 1 :]


@pytest.mark.parametrize(
    "name", ["state.zst", "replay-*", "checkpoint.json", "run.json", "schedule.json"]
)
@pytest.mark.sampled(stride=2)
def test_a_damaged_file_is_named_and_nothing_is_lost(
    name, train_until_fault, assert_resumes, run_train_command, experiment
):
    train_until_fault()
    path = find_file(name)
    original = path.read_bytes()
    for content in (truncate_bytes(original), flip_bit(original), b"", b"\0" * len(original)):
        path.write_bytes(content)
        assert f"{path} is damaged" in get_error_message(run_train_command(experiment), 1)
    path.write_bytes(original)
    assert_resumes()


def test_a_missing_chunk_is_named_and_the_advice_works(
    train_until_fault, run_train_command, experiment
):
    train_until_fault()
    (path := find_file("replay-*")).unlink()
    error = get_error_message(run_train_command(experiment), 1)
    assert f"{path} is damaged" in error
    assert f"delete the directory {path.parent} " in error
    el.Checkpointing(path.parent.parent).clear()
    assert run_train_command(experiment).exit_code == 0


def test_a_checkpoint_of_other_code_is_refused(train_until_fault, run_train_command, experiment):
    train_until_fault()
    other = safetensors.torch.save({"tree": torch.tensor(list(b"{}"), dtype=torch.uint8)})
    find_file("state.zst").write_bytes(zstandard.compress(other))
    assert "does not fit this code" in get_error_message(run_train_command(experiment), 1)


@pytest.mark.sampled(stride=3)
@pytest.mark.parametrize("name", ["checkpoint.json", "run.json", "schedule.json"])
def test_a_newer_format_is_refused_and_not_modified(
    name, train_until_fault, assert_resumes, run_train_command, experiment
):
    train_until_fault()
    path = find_file(name)
    original = path.read_text()
    path.write_text(newer := json.dumps(json.loads(original) | {"format": 99}))
    error = get_error_message(run_train_command(experiment), 2)
    assert all(phrase in error for phrase in (f"{path} has format 99", "Upgrade everlearn"))
    assert path.read_text() == newer
    path.write_text(original)
    assert_resumes()


def simulate_full_disk(patch, writes_left):
    writes = count()

    def fsync(_):
        if next(writes) >= writes_left:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    patch.setattr(os, "fsync", fsync)


# The schedule and the record come first, then each checkpoint's header, chunk and state.
@pytest.mark.sampled(stride=3)
@pytest.mark.parametrize("writes_left", [2 + 15 * 3, 2 + 15 * 3 + 1, 2 + 15 * 3 + 2])
def test_a_full_disk_keeps_the_last_checkpoint(
    writes_left, run_train_command, experiment, assert_resumes, monkeypatch
):
    with monkeypatch.context() as patch:
        simulate_full_disk(patch, writes_left)
        output = run_train_command(experiment, *EVERY_STEP)
    assert "A checkpoint could not be written" in output.stderr
    assert os.strerror(errno.ENOSPC) in get_error_message(output, 1)
    assert not list(Path("out").rglob("*.partial"))
    assert_resumes()


@pytest.mark.parametrize("writes_left", range(7))
@pytest.mark.sampled(stride=3)
def test_a_full_disk_at_any_other_write_is_named_and_recovered_from(
    writes_left, run_train_command, experiment, monkeypatch
):
    interval_flags = ("--checkpoint-every", 1e6)
    with monkeypatch.context() as patch:
        simulate_full_disk(patch, writes_left)
        assert os.strerror(errno.ENOSPC) in get_error_message(
            run_train_command(experiment, *interval_flags), 1
        )
    assert (
        run_train_command(experiment).exit_code
        == run_train_command(experiment, out="uninterrupted").exit_code
        == 0
    )
    assert read_manifest("out") == read_manifest("uninterrupted")


def test_a_full_disk_at_a_stage_s_end_keeps_the_learned_weights(tmp_path, monkeypatch):
    agent = create_agent()
    simulate_full_disk(monkeypatch, 0)
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        agent.learn(
            create_cue_task(),
            30,
            create_quick_settings(),
            checkpoints=el.Checkpointing(tmp_path, every=1e6),
        )
    assert agent.tasks == ["cue"]


@pytest.mark.parametrize("extra", ["", "kwargs.actions = []"], ids=["dqn", "sac"])
def test_a_diverging_loss_is_named(extra, run_train_command, tmp_path):
    task_options = f'{extra}\nkwargs.gain = 1e30\nsettings.reward_scaling = "none"'
    experiment = write_experiment(
        tmp_path, format_task_table("a", env="probes:Steer", extra=task_options)
    )
    error = get_error_message(run_train_command(experiment, *EVERY_STEP), 1)
    assert all(phrase in error for phrase in ("diverged at step 22", "reward_scaling"))
    assert find_file("state.zst")
    assert get_error_message(run_train_command(experiment), 1) == error


class NanWeightMethod(el.Method):
    """Its update at step 28 leaves a weight NaN although the loss was finite."""

    is_enabled = True

    def build(self, layout, options):
        return el.Network(layout, lambda slot: slot.layer.build())

    def begin(self, lesson):
        return NanWeightPlan(super().begin(lesson).network)


class NanWeightPlan(el.Plan):
    def update(self, steps):
        default_update = super().update(steps)
        if steps != 28 or not NanWeightMethod.is_enabled:
            return default_update
        weight = default_update.parameters[-1]
        return el.Update(self.network, default_update.parameters, lambda: (weight * 0).sqrt().sum())


@pytest.mark.parametrize(
    ("every", "steps", "settings"),
    [(0, 60, {}), (1e6, 60, {}), (1e6, 60, {"eval_every": 30}), (1e6, 30, {})],
    ids=["a checkpoint", "a step", "an evaluation", "the end"],
)
@pytest.mark.parametrize("actions", [("left", "right"), None], ids=["dqn", "sac"])
@pytest.mark.sampled(stride=3)
def test_weights_that_are_nan_are_never_kept_nor_attributed_to_the_env(
    actions, every, steps, settings, tmp_path, monkeypatch
):
    def learn(agent, checkpoints):
        overrides = create_quick_settings(steps_per_update=4, **settings)
        agent.learn(create_steer_task(actions=actions), steps, overrides, checkpoints=checkpoints)
        return agent.digest("steer")

    agent = create_agent(NanWeightMethod)
    with pytest.raises(el.RunError, match="diverged"):
        learn(agent, el.Checkpointing(tmp_path, every))
    monkeypatch.setattr(NanWeightMethod, "is_enabled", False)
    assert learn(agent, tmp_path) == learn(create_agent(NanWeightMethod), None)


def test_a_second_learner_of_the_same_stage_in_a_directory_is_refused(tmp_path):
    def learn(on_progress=None):
        create_agent().learn(
            create_cue_task(),
            30,
            create_quick_settings(),
            on_progress=on_progress,
            checkpoints=tmp_path,
        )

    with pytest.raises(el.UsageError, match="Another process"):
        learn(lambda _: learn())


def test_a_windows_path_in_double_quotes_gives_a_hint(run_train_command, tmp_path):
    path = write_experiment(
        tmp_path, format_task_table("a", extra=r'kwargs.map = "C:\Users\me\map.txt"')
    )
    assert "single quotes" in get_error_message(run_train_command(path), 2)


def test_an_experiment_resumes_after_its_file_was_saved_on_windows(
    train_until_fault, assert_resumes, experiment
):
    train_until_fault()
    experiment.write_text(experiment.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_resumes()
