"""Envs that allow one instance, that must be closed, or that report success."""

import json
from pathlib import Path

import pytest
from helpers import (
    collect_policy_outputs,
    create_agent,
    create_method_settings,
    create_trained_agent,
    format_task_table,
    learn_task,
    save_and_reload,
    write_experiment,
)
from probes import Simulator, SuccessInfoEnv

import everlearn as el

CURVE_SETTINGS = {"eval_every": 17, "eval_episodes": 2}


def create_simulator_task(name="single", memory="none", **kwargs):
    return el.Task(Simulator, name, kwargs=kwargs, memory=memory)


def test_a_single_instance_supports_two_tasks_a_revisit_and_evaluation(open_simulators, tmp_path):
    agent, second = create_agent("grow"), create_simulator_task("second", gain=2.0)
    for task in (create_simulator_task(), second, "single"):
        stage = agent.learn(task, 80, create_method_settings("grow", envs=1, **CURVE_SETTINGS))
        steps = [step for step, _ in stage.curve]
        assert (steps[0], steps[-1], steps) == (0, 80, sorted(set(steps)))
        assert stage.curve[-1][1] == agent.evaluate(task, 2).mean
    assert save_and_reload(agent, tmp_path).evaluate(second, 20) == agent.evaluate(second, 20)
    assert not open_simulators


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize(
    "task",
    [create_simulator_task(), create_simulator_task(memory="reservoir", actions=None)],
    ids=["dqn", "sac with memory"],
)
def test_a_single_instance_curve_equals_that_of_separate_envs(task, monkeypatch):
    with_curve = create_agent()
    stage = learn_task(with_curve, task, 58, envs=1, **CURVE_SETTINGS)
    assert [step for step, _ in stage.curve] == [0, 17, 34, 51, 58]
    assert collect_policy_outputs(with_curve, task) == collect_policy_outputs(
        create_trained_agent(task, 58, envs=1), task
    )

    monkeypatch.setattr(el.Task, "allows_many_instances", True)
    multi_instance_task = create_simulator_task(memory=task.memory, max_instances=9, **task.kwargs)
    expected = learn_task(create_agent(), multi_instance_task, 58, envs=1, **CURVE_SETTINGS).curve
    assert dict(stage.curve) == pytest.approx(dict(expected), abs=1e-4)


def test_the_command_opens_one_instance_at_a_time(
    run_train_command, run_command, tmp_path, open_simulators
):
    tasks = [format_task_table(name, 60, "probes:Simulator") for name in ("first", "second")]
    file = write_experiment(tmp_path, "\n".join(["seeds = 2\npopulation = 2", *tasks]))
    assert run_train_command(file, "--set", "envs=1", "--set", "eval_every=30").exit_code == 0
    last_run = json.loads(Path("out/results.json").read_text())["runs"][1]
    output = run_command(
        "eval", Path("out", last_run["agent"]), "--import", "probes", "--episodes", 3
    )
    assert (output.exit_code, output.stderr) == (0, "")
    assert list(last_run["stages"][1]["returns"]) == ["first", "second"]
    assert not open_simulators


def test_failure_of_a_second_instance_suggests_one_env(open_simulators):
    with pytest.raises(el.UsageError, match="the simulator is in use") as error:
        create_trained_agent(create_simulator_task())
    assert not open_simulators
    assert "envs" in str(error.value)


@pytest.mark.sampled(stride=3)
@pytest.mark.parametrize("envs", [1, 2])
@pytest.mark.parametrize(
    "crash_step", [3, 13, 70, 130], ids=["first point", "trial", "training", "late"]
)
def test_envs_are_closed_and_earlier_tasks_unchanged_after_an_env_error(
    crash_step, envs, open_simulators, actions_taken
):
    agent, first = create_agent("grow"), create_simulator_task(max_instances=9)
    settings = create_method_settings(
        "grow", envs=envs, steps_per_update=20, eval_every=90, eval_episodes=2
    )
    agent.learn(first, 42, settings)
    expected_outputs = collect_policy_outputs(agent, first)
    actions_taken.clear()
    with pytest.raises(el.RunError, match="the probe broke"):
        agent.learn(
            create_simulator_task("failing", max_instances=9, crash_step=crash_step),
            120,
            settings | {"learning_starts": 50},
        )
    assert not open_simulators
    assert agent.tasks == ["single", "failing"][: 1 + (crash_step > 100)]
    assert collect_policy_outputs(agent, first) == expected_outputs


def test_envs_are_closed_after_a_failed_evaluation_and_a_usage_error(open_simulators):
    agent = create_trained_agent(create_simulator_task(max_instances=9, crash_step=30), 22)
    with pytest.raises(el.RunError, match="the probe broke"):
        agent.evaluate("single", 4)
    for arguments in ({"hide": [7]}, {"action_mask": True}):
        with pytest.raises(el.UsageError):
            learn_task(agent, el.Task(Simulator, **arguments))
    assert not open_simulators


@pytest.mark.parametrize("kwargs", [{}, {"key": "is_success"}, {"omits_failure": True}], ids=str)
def test_success_at_any_step_counts_only_for_its_episode(kwargs):
    assert (
        create_trained_agent(el.Task(SuccessInfoEnv, kwargs=kwargs), 22)
        .evaluate("SuccessInfoEnv", 40)
        .success_rate
        == 0.25
    )


@pytest.mark.parametrize(
    ("arguments", "rate"), [({"success": 3.0}, 1), ({"kwargs": {"key": "other"}}, None)]
)
def test_success_argument_overrides_info_and_no_criterion_gives_no_rate(arguments, rate):
    assert (
        create_trained_agent(el.Task(SuccessInfoEnv, **arguments), 22)
        .evaluate("SuccessInfoEnv", 8)
        .success_rate
        == rate
    )


def test_results_include_success_rates_of_tasks_that_report_success(run_train_command, tmp_path):
    tasks = format_task_table("success", env="probes:SuccessInfoEnv") + format_task_table("cue")
    assert (
        run_train_command(write_experiment(tmp_path, f'methods = ["scratch"]\n{tasks}')).exit_code
        == 0
    )
    (run,) = json.loads(Path("out/results.json").read_text())["runs"]
    assert [stage["success_rates"] for stage in run["stages"]] == [{"success": 1 / 3}] * 2
