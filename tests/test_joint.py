"""Joint training on several tasks, and early stopping."""

import json
from pathlib import Path

import pytest
from helpers import (
    ALL_METHODS,
    RecordingMethod,
    collect_policy_outputs,
    create_agent,
    create_cue_task,
    create_method_settings,
    create_quick_settings,
    create_steer_task,
    format_task_table,
    save_and_reload,
    write_experiment,
)
from probes import Cue, Faulty, Probe

import everlearn as el
from everlearn.training import loop

JOINT_METHODS = [method for method in ALL_METHODS if method != "packnet"]
SMALL, LARGE = create_cue_task("small"), create_cue_task("large", size=3, actions=3)
DISCRETE, CONTINUOUS = create_steer_task("discrete"), create_steer_task("continuous", actions=None)


class OffsetActionEnv(Cue):
    """Has the actions 10 and 11, which distinguishes them from another task's."""

    def __init__(self):
        super().__init__(first_action=10)


def get_trunk_weight(agent, task):
    return agent.method.networks[task].layers[1].weight


@pytest.fixture
def create_stop_callback(monkeypatch):
    """Return a factory of `on_progress` callbacks that stop the stage at a given step."""
    monkeypatch.setattr(loop, "_PROGRESS_INTERVAL_SECONDS", 0)

    def create_callback(steps):
        def on_progress(progress):
            if progress.steps >= steps:
                raise el.StopLearning

        return on_progress

    return create_callback


@pytest.mark.parametrize(("steps", "expected_steps"), [(61, [30, 31]), ([30, 90], [30, 90])])
def test_tasks_share_the_budget_and_advance_proportionally(steps, expected_steps, actions_taken):
    agent = create_agent("finetune")
    stages = agent.learn(
        [SMALL, el.Task(OffsetActionEnv)],
        steps,
        [create_quick_settings(), create_quick_settings(gamma=0.5)],
    )
    assert [(s.task, s.steps, s.jointly_with, s.settings["gamma"]) for s in stages] == [
        ("small", expected_steps[0], ["OffsetActionEnv"], 0.9),
        ("OffsetActionEnv", expected_steps[1], ["small"], 0.5),
    ]
    is_first = [action < 10 for action in actions_taken]
    assert [is_first.count(True), is_first.count(False)] == expected_steps
    assert sum(is_first[: len(is_first) // 2]) == pytest.approx(15, abs=2)
    assert (agent.tasks, agent.stage_count) == (["small", "OffsetActionEnv"], 2)


@pytest.mark.parametrize("method", ["finetune", "soft-module"])
def test_shared_weights_solve_both_tasks(method):
    agent = create_agent(method)
    agent.learn([SMALL, LARGE], 400, create_quick_settings(steps_per_update=4, envs=4))
    assert [agent.evaluate(task, 20).mean for task in (SMALL, LARGE)] == [1, 1]


@pytest.mark.parametrize("other", [LARGE, CONTINUOUS], ids=["dqn", "sac"])
def test_a_shared_weight_is_updated_by_each_task_s_loss(other):
    def train_trunk(*update_flags):
        agent = create_agent("finetune")
        agent.learn(
            [SMALL, other],
            80,
            [
                create_quick_settings(steps_per_update=2 if is_updated else 99)
                for is_updated in update_flags
            ],
        )
        assert get_trunk_weight(agent, "small") is get_trunk_weight(agent, other.name)
        return tuple(get_trunk_weight(agent, "small").flatten().tolist())

    assert len({train_trunk(first, second) for first in (0, 1) for second in (0, 1)}) == 4


def test_discrete_and_continuous_tasks_are_learned_together():
    agent = create_agent("finetune")
    agent.learn([DISCRETE, CONTINUOUS], 500, create_quick_settings(gamma=0.0))
    assert min(agent.evaluate(task).mean for task in agent.tasks) > 4


@pytest.mark.parametrize("method", JOINT_METHODS)
@pytest.mark.sampled(stride=5)
def test_a_joint_stage_with_a_revisit_in_it_is_saved_and_loaded(method, tmp_path, actions_taken):
    agent, settings = create_agent(method), create_method_settings(method, steps_per_update=8)
    agent.learn(SMALL, 40, settings)
    stages = agent.learn([DISCRETE, "small", CONTINUOUS], 180, settings)
    assert [stage.steps for stage in stages] == [60] * 3
    assert len(actions_taken) == 220
    loaded = save_and_reload(agent, tmp_path)
    assert (loaded.tasks, loaded.parameter_count) == (agent.tasks, agent.parameter_count)
    for task in (SMALL, DISCRETE, CONTINUOUS):
        assert collect_policy_outputs(loaded, task, 2) == collect_policy_outputs(agent, task, 2)


@pytest.mark.parametrize("method", JOINT_METHODS)
@pytest.mark.sampled(stride=3)
def test_a_resumable_failure_leaves_the_agent_unchanged(method, tmp_path):
    agent, settings = create_agent(method), create_method_settings(method, steps_per_update=4)
    agent.learn(SMALL, 40, settings)

    def get_snapshot():
        outputs = collect_policy_outputs(agent, SMALL)
        return agent.tasks, agent.stage_count, agent.parameter_count, outputs

    before = get_snapshot()
    with pytest.raises(el.RunError, match="the probe broke"):
        agent.learn(
            [LARGE, "small", el.Task(Faulty, kwargs={"after": 16})],
            180,
            settings,
            checkpoints=tmp_path,
        )
    assert get_snapshot() == before


@pytest.mark.parametrize(
    ("method", "tasks", "steps", "settings", "message"),
    [
        ("finetune", [], 60, create_quick_settings(), "one or more tasks"),
        ("finetune", [SMALL, SMALL], 60, create_quick_settings(), "its own name"),
        ("finetune", [SMALL, LARGE], 1, create_quick_settings(), "steps"),
        ("finetune", [SMALL, LARGE], [60], create_quick_settings(), "steps has 1 entries"),
        ("finetune", [SMALL, LARGE], 60, [create_quick_settings()] * 3, "settings has 3 entries"),
        (
            "packnet",
            [SMALL, LARGE],
            60,
            create_quick_settings(),
            "cannot learn tasks jointly.*one after another",
        ),
    ],
)
def test_invalid_arguments_are_rejected_before_any_step(method, tasks, steps, settings, message):
    agent = create_agent(method)
    with pytest.raises(el.UsageError, match=message):
        agent.learn(tasks, steps, settings)
    assert (agent.tasks, Probe.actions_taken) == ([], [])


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize(
    "header",
    [
        'joint = true\nmethods = [{name = "all", method = "finetune"},'
        ' {name = "each", method = "finetune", joint = false}]',
        'methods = [{name = "all", method = "finetune", joint = true},'
        ' {name = "each", method = "finetune"}]',
    ],
    ids=["top level", "per variant"],
)
def test_an_experiment_file_enables_joint_training_and_a_rerun_trains_nothing(
    header, run_train_command, tmp_path, actions_taken
):
    file = write_experiment(
        tmp_path, header + format_task_table("a", 30) + format_task_table("b", 50)
    )
    assert run_train_command(file).exit_code == 0
    runs = json.loads(Path("out/results.json").read_text())["runs"]
    assert {
        run["method"]: [(s["steps"], s["jointly_with"], list(s["returns"])) for s in run["stages"]]
        for run in runs
    } == {
        "all": [(30, ["b"], ["a", "b"]), (50, ["a"], ["a", "b"])],
        "each": [(30, [], ["a"]), (50, [], ["a", "b"])],
    }
    actions_taken.clear()
    assert run_train_command(file).exit_code == 0
    assert json.loads(Path("out/results.json").read_text())["runs"] == runs
    assert not actions_taken


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            'methods = ["finetune"]' + format_task_table("a") + format_task_table("a", env=None),
            "cannot revisit",
        ),
        (
            'methods = ["finetune", "packnet"]' + format_task_table("a") + format_task_table("b"),
            "jointly",
        ),
    ],
    ids=["revisit", "packnet"],
)
def test_a_joint_file_that_cannot_run_is_refused_before_any_step(
    text, message, run_train_command, tmp_path
):
    output = run_train_command(write_experiment(tmp_path, f"joint = true\n{text}"))
    assert message in output.stderr
    assert (output.exit_code, len(Probe.actions_taken)) == (2, 0)


def test_stopping_keeps_what_was_learned_and_ends_the_curve_there(create_stop_callback):
    agent = create_agent(RecordingMethod)
    settings = create_quick_settings(eval_every=50, eval_episodes=4)
    stage = agent.learn(SMALL, 10_000, settings, on_progress=create_stop_callback(120))
    assert (stage.steps, stage.curve[-1]) == (120, (120, 1))
    assert [step for step, _ in stage.curve] == [0, 50, 100, 120]
    assert agent.method.update_steps[-1] == 118
    assert agent.evaluate("small").mean == 1


@pytest.mark.parametrize("method", ALL_METHODS)
def test_every_method_can_be_stopped_at_the_first_report(
    method, create_stop_callback, actions_taken, tmp_path
):
    agent = create_agent(method)
    for task in (DISCRETE, create_steer_task("other", gain=2)):
        actions_taken.clear()
        stage = agent.learn(
            task, 200, create_method_settings(method), on_progress=create_stop_callback(0)
        )
        assert stage.steps == len(actions_taken) < 200
    loaded = save_and_reload(agent, tmp_path)
    assert collect_policy_outputs(loaded, task, 1) == collect_policy_outputs(agent, task, 1)


@pytest.mark.parametrize("method", ["finetune", "ewc", "grow"])
def test_a_joint_stage_can_be_stopped_at_the_first_report(
    method, create_stop_callback, actions_taken
):
    agent = create_agent(method)
    stages = agent.learn(
        [SMALL, LARGE],
        [40, 400],
        create_method_settings(method),
        on_progress=create_stop_callback(0),
    )
    assert sum(stage.steps for stage in stages) == len(actions_taken) < 440
    assert agent.tasks == ["small", "large"]
