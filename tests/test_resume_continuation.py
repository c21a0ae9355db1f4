"""Consecutive stages on one task give the same result with and without a resume."""

import os
import shutil
from pathlib import Path

import pytest
from helpers import (
    create_agent,
    create_method_settings,
    create_steer_task,
    format_task_table,
    write_experiment,
)
from test_resume import STATEFUL_SETTINGS, summarize_results
from test_resume_command import find_checkpoint_files, read_outcome

import everlearn as el
from everlearn.experiments.job import _ActiveRun

CONTINUATION_SETTINGS = {"continuation_megabytes": 1, "restore_best": True}
SETTINGS = create_method_settings(
    "scratch", **STATEFUL_SETTINGS | CONTINUATION_SETTINGS | {"eval_every": 0}
)
TASK, OTHER_TASK = create_steer_task("a", actions=None), create_steer_task("b")


@pytest.fixture(autouse=True)
def _skip_slow_operations(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr("everlearn.cli.main._write_report", lambda *_: True)
    monkeypatch.setattr("everlearn.methods.ewc._FISHER_BATCH_COUNT", 3)


@pytest.fixture
def collect_snapshots(monkeypatch, tmp_path):
    """Return a function that copies `directory` as a kill after each write would leave it."""

    def collect(directory, function, file_names):
        replace, snapshots = Path.replace, []

        def replace_and_copy(partial, path):
            replace(partial, path)
            if path.name in file_names:
                snapshots.append(shutil.copytree(directory, tmp_path / f"copy-{len(snapshots)}"))

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", replace_and_copy)
            function()
        return snapshots

    return collect


def find_states(directory):
    return list(Path(directory).rglob("continuation-state.zst"))


def learn_sequence(checkpoints, tasks, method="scratch", agent_count=1, settings=SETTINGS):
    agents = [create_agent(method, seed) for seed in range(agent_count)]
    stages = [el.learn_together(agents, t, 20, settings, checkpoints=checkpoints) for t in tasks]
    return summarize_results(agents, [stage for call in stages for stage in call])


@pytest.mark.parametrize(
    ("method", "agent_count", "tasks"),
    [
        ("scratch", 1, [TASK, TASK, TASK, OTHER_TASK]),
        ("scratch", 2, [OTHER_TASK] * 3),
        ("grow", 1, [TASK] * 3),
        ("ewc", 1, [OTHER_TASK, TASK, TASK]),
        ("packnet", 1, [OTHER_TASK] * 2),
    ],
)
@pytest.mark.slow
def test_a_script_resumes_within_and_between_consecutive_calls(
    method, agent_count, tasks, collect_snapshots, actions_taken, tmp_path
):
    def run_script(checkpoints):
        return learn_sequence(checkpoints, tasks, method, agent_count, SETTINGS | {"envs": 10})

    expected, directory = run_script(None), tmp_path / "checkpoints"
    file_names = {"state.zst", "continuation-frames.zst", "continuation.json", "stages.json"}
    snapshots = collect_snapshots(
        directory, lambda: run_script(el.Checkpointing(directory, every=0)), file_names
    )
    assert len(snapshots) >= 5 * len(tasks)
    for snapshot in snapshots:
        actions_taken.clear()
        assert run_script(snapshot) == expected
        assert len(find_states(snapshot)) == agent_count
    assert not actions_taken  # The last snapshot has every finished stage.
    assert run_script(directory) == expected
    assert not actions_taken
    el.Checkpointing(directory).clear()
    assert not directory.exists()


def test_joint_tasks_continue_from_a_finished_call(tmp_path):
    def run_script(checkpoints, call_count):
        agent, tasks = create_agent("finetune"), [TASK, OTHER_TASK]
        for _ in range(call_count):
            stages = agent.learn(tasks, 40, SETTINGS, checkpoints=checkpoints)
        return summarize_results([agent], stages)

    run_script(tmp_path, 1)
    assert run_script(tmp_path, 2) == run_script(None, 2)


def test_a_call_without_checkpoints_continues_a_finished_call(tmp_path):
    def run_script():
        agent = create_agent()
        for checkpoints in (tmp_path, None, tmp_path):
            agent.learn(TASK, 20, SETTINGS, checkpoints=checkpoints)
        return agent.digest("a")

    assert run_script() == run_script()


def test_a_changed_call_whose_state_was_deleted_is_a_revisit(tmp_path):
    learn_sequence(tmp_path, [TASK, OTHER_TASK])
    with pytest.warns(el.UsageWarning, match="revisits the task instead of continuing"):
        *_, stages = learn_sequence(tmp_path, [TASK, TASK])
    assert (stages[1].steps, stages[1].settings["learning_starts"]) == (20, 8)


@pytest.mark.parametrize("name", ["continuation-state.zst", "continuation-frames.zst"])
def test_a_damaged_state_is_reported(name, tmp_path):
    learn_sequence(tmp_path, [TASK])
    (path,) = tmp_path.rglob(name)
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(el.RunError, match=f"{name} is damaged"):
        learn_sequence(tmp_path, [TASK])


FLAGS = ["--steps", 24, "--set", "envs=12", "--set", "learning_starts=4"]
FLAGS += ["--set", "continuation_megabytes=1"]


def write_sequence(directory, names, header=""):
    tables = "".join(format_task_table(name, env="probes:Drift") for name in names)
    return write_experiment(directory, f'methods = ["finetune"]\n{header}\n{tables}')


@pytest.mark.parametrize("seed_count", [1, 2])
@pytest.mark.slow
def test_the_command_resumes_within_and_between_consecutive_stages(
    seed_count, run_train_command, collect_snapshots, tmp_path
):
    header = f"seeds = {seed_count}\npopulation = {seed_count}"
    experiment = write_sequence(tmp_path, "aaa" if seed_count == 1 else "aa", header)
    snapshots = collect_snapshots(
        "out",
        lambda: run_train_command(experiment, *FLAGS, "--checkpoint-every", 0),
        {"state.zst", "continuation.json", "stages.json", "run.json", "agent.json"},
    )
    expected = read_outcome("out")
    stages = expected[0]["runs"][0]["stages"]
    assert [stage["settings"]["learning_starts"] for stage in stages[:2]] == [4, 0]
    for snapshot in snapshots:
        assert run_train_command(experiment, *FLAGS, out=snapshot).exit_code == 0
        assert (read_outcome(snapshot), find_checkpoint_files(snapshot)) == (expected, [])


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize("seed_count", [1, 2])
def test_the_command_stores_a_state_only_for_a_next_stage_on_the_same_task(
    seed_count, run_train_command, monkeypatch, tmp_path
):
    evaluate, save, counts = _ActiveRun.evaluate_last_stage, _ActiveRun.save_stages, {}

    def count_and_evaluate(run):
        counts[len(run.record.stages)] = len(find_states("out")) / seed_count
        evaluate(run)

    def check_and_save(run, stages, is_continued):
        assert is_continued or not list(Path("out").rglob("learned-*/continuation-*.zst"))
        save(run, stages, is_continued)

    monkeypatch.setattr(_ActiveRun, "evaluate_last_stage", count_and_evaluate)
    monkeypatch.setattr(_ActiveRun, "save_stages", check_and_save)
    header = f"seeds = {seed_count}\npopulation = {seed_count}"
    assert run_train_command(write_sequence(tmp_path, "abbba", header), *FLAGS).exit_code == 0
    assert list(counts.values()) == [0, 0, 1, 1, 0, 0]


def test_redo_deletes_the_stored_state(run_train_command, collect_snapshots, tmp_path):
    experiment = write_sequence(tmp_path, "aa", "seeds = [1]")
    directory, _ = collect_snapshots(
        "out", lambda: run_train_command(experiment, *FLAGS), {"agent.json"}
    )
    assert len(find_states(directory)) == 1
    experiment = write_sequence(tmp_path, "a", "seeds = [0]")
    assert run_train_command(experiment, *FLAGS, "--redo", "finetune", out=directory).exit_code == 0
    assert not find_states(directory)


def test_a_finished_stage_is_not_reused_by_an_agent_with_other_critics(tmp_path):
    critic_counts = []
    for stores_critics in (False, True):
        agent = create_agent()
        agent.learn(TASK, 30, SETTINGS | {"store_critics": stores_critics})
        agent.learn(OTHER_TASK, 30, SETTINGS, checkpoints=tmp_path)
        critic_counts.append(agent.critic_parameter_count)
    assert critic_counts[0] == 0 < critic_counts[1]
