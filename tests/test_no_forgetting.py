"""The methods under which a task's policy never changes unless that task is revisited."""

import pytest
from helpers import (
    collect_policy_outputs,
    create_agent,
    create_cue_task,
    create_method_settings,
    create_steer_task,
    learn_task,
    save_and_reload,
)

import everlearn as el

ISOLATING_METHODS = ["grow", "packnet", "progressive"]


@pytest.mark.parametrize(
    "task_options", [{}, {"actions": None, "memory": "reservoir"}], ids=["dqn", "sac with memory"]
)
@pytest.mark.parametrize("method", ISOLATING_METHODS)
def test_learning_or_dropping_a_task_changes_no_other_task(
    method, task_options, tmp_path, monkeypatch
):
    # The test needs shared modules, so grow accepts every source and every student.
    monkeypatch.setattr("everlearn.methods.grow.warm_start.is_better", lambda *_: True)
    monkeypatch.setattr("everlearn.methods.grow.selection.MAX_DISTILLATION_ERROR", float("inf"))
    monkeypatch.setattr(
        "everlearn.methods.grow.selection.CompressionTest.is_passed", lambda self: True
    )
    base, related, unrelated = (
        create_steer_task("base", **task_options),
        create_steer_task("related", gain=2, **task_options),
        create_cue_task("unrelated"),
    )
    late = create_steer_task("late", gain=-1, **task_options)
    agent, expected = create_agent(method), {}
    settings = create_method_settings(method, gamma=0.1, steps_per_update=8, envs=4)
    events = [
        (base, 60),
        (related, 160),
        (unrelated, 60),
        (base, 200),
        (base, 0),
        (late, 60),
        (related, 0),
    ]
    for task, steps in events:
        if steps:
            agent.learn(task, steps, settings)
            expected[task] = collect_policy_outputs(agent, task, 1)
        else:
            agent.drop(task.name)
            del expected[task]
        loaded = save_and_reload(agent, tmp_path)
        for each_agent in (agent, loaded):
            assert {
                task: collect_policy_outputs(each_agent, task, 1) for task in expected
            } == expected
        assert loaded.tasks == [task.name for task in expected]
        assert (loaded.parameter_count, loaded.summary()) == (
            agent.parameter_count,
            agent.summary(),
        )
        if task is related and steps:
            networks = agent.method.networks
            assert set(networks["related"].parameters()) & set(networks["base"].parameters())
        agent = loaded if task is base else agent


@pytest.mark.parametrize("method", ISOLATING_METHODS)
def test_a_later_task_is_learned_and_dropping_it_frees_what_it_added(method):
    agent = create_agent(method)
    settings = create_method_settings(method, steps_per_update=4, envs=4)
    agent.learn(create_cue_task("first"), 160, settings)
    initial_count = agent.parameter_count
    agent.learn(create_cue_task("second", size=3, actions=3), 300, settings)
    assert [agent.evaluate(task, 20).mean for task in agent.tasks] == [1, 1]
    assert agent.parameter_count > initial_count
    agent.drop("second")
    assert (agent.tasks, agent.parameter_count) == (["first"], initial_count)
    with pytest.raises(el.UsageError, match="Unknown task 'second'"):
        agent.drop("second")
    agent.drop("first")
    assert (agent.parameter_count, agent.method.tensors, agent.summary()) == (0, {}, {})


@pytest.mark.parametrize("method", ISOLATING_METHODS)
def test_a_summary_accounts_for_every_parameter(method):
    agent = create_agent(method)
    for task in (create_cue_task("first"), create_cue_task("second", size=3)):
        agent.learn(task, 40, create_method_settings(method, steps_per_update=8))
    added = [use.added for layers in agent.summary().values() for use in layers.values()]
    assert sum(added) == agent.parameter_count


def test_a_summary_names_the_source_of_shared_layers():
    agent = create_agent("finetune")
    learn_task(agent, create_cue_task("first"), 22)
    learn_task(agent, create_cue_task("second", size=3), 22)
    assert str(agent.summary()).splitlines() == [
        "'first'",
        "  fc1: new (+48)",
        "  fc2: new (+272)",
        "  fc3: new (+34)",
        "'second'",
        "  fc1: new (+64)",
        "  fc2: shared from 'first'",
        "  fc3: shared from 'first'",
    ]
    agent.drop("first")
    assert agent.summary()["second"]["fc2"] == ("new", None, 272)


def test_a_progressive_column_reads_the_earlier_one():
    agent, second = create_agent("progressive"), create_cue_task("second")
    learn_task(agent, create_cue_task("first"), 30)
    learn_task(agent, second, 30)
    before = collect_policy_outputs(agent, second)
    agent.method.networks["first"].column.trunk[0].weight.data.zero_()
    assert collect_policy_outputs(agent, second) != before
