"""What each method keeps and shares over a sequence of tasks."""

import pytest
from helpers import (
    METHODS,
    collect_action_values,
    create_agent,
    create_cue_task,
    learn_task,
    save_and_reload,
)
from probes import Drift, Recall

import everlearn as el

FIRST, SWAPPED, WIDER = (
    create_cue_task("first"),
    create_cue_task("swapped", shift_actions=1),
    create_cue_task("wider", 5, 3),
)
# Weights and biases of the tiny network's layers, which are 16 wide.
FROM_2, FROM_5, TRUNK, TO_2, TO_3 = 3 * 16, 6 * 16, 17 * 16, 17 * 2, 17 * 3


@pytest.mark.parametrize("memory", ["none", "reservoir"])
@pytest.mark.parametrize("method", ["learn-to-grow", "scratch"])
@pytest.mark.sampled(stride=4)
def test_no_stage_changes_the_values_of_another_task(method, memory, tmp_path):
    tasks = [el.Task(Drift, str(shift), shift_actions=shift, memory=memory) for shift in range(3)]
    tasks.append(create_cue_task("wider", 5, 3, memory=memory))
    agent, expected = create_agent(method), {}
    for stage, index in enumerate([0, 1, 3, 0, 2, 1, 0, 3]):
        if stage in (3, 6):
            agent = save_and_reload(agent, tmp_path)
        task = tasks[index]
        learn_task(agent, task, 70, **{"learn-to-grow": {"search_updates": 2, "search_until": 36}})
        values = {other: collect_action_values(agent, other) for other in (*expected, task)}
        assert values[task] != expected.get(task)
        assert values == expected | {task: values[task]}
        expected = values


@pytest.mark.parametrize("method", ["finetune", "soft-module"])
@pytest.mark.parametrize("reload", [False, True])
@pytest.mark.sampled(stride=2)
def test_shared_weights_are_trained_by_a_task_of_any_format(method, reload, tmp_path):
    agent = create_agent(method)
    learn_task(agent, FIRST)
    learn_task(agent, WIDER)
    before = collect_action_values(agent, FIRST)
    agent = save_and_reload(agent, tmp_path) if reload else agent
    assert collect_action_values(agent, FIRST) == before
    learn_task(agent, WIDER)
    assert collect_action_values(agent, FIRST) != before


def test_finetune_forgets_a_task_whose_actions_the_next_one_swaps():
    agent = create_agent("finetune")
    learn_task(agent, FIRST, 160)
    assert agent.evaluate(FIRST).mean == 1
    learn_task(agent, SWAPPED, 160)
    assert [agent.evaluate(task).mean for task in (FIRST, SWAPPED)] == [0, 1]


def compute_added_parameters(method, **settings):
    agent = create_agent(method)
    counts = [
        learn_task(agent, t, 24, **settings).parameters for t in (FIRST, SWAPPED, WIDER, FIRST)
    ]
    assert counts[-1] == agent.parameter_count
    return [after - before for before, after in zip([0, *counts], counts, strict=False)]


def test_scratch_adds_a_whole_network_for_each_task():
    small, wide = FROM_2 + TRUNK + TO_2, FROM_5 + TRUNK + TO_3
    assert compute_added_parameters("scratch") == [small, small, wide, 0]


def test_finetune_adds_an_encoder_and_a_head_for_each_new_format():
    assert compute_added_parameters("finetune") == [FROM_2 + TRUNK + TO_2, 0, FROM_5 + TO_3, 0]


def test_soft_module_holds_two_modules_a_layer_a_router_and_an_embedding_a_task():
    # The router is 3 wide. W_d gives 4 logits and W_u takes them; the head's W_d gives 2.
    embedding, g, hidden_router, head_router = 3, 2 * 4 * 3, 4 * 4 + 5 * 3, 4 * 2
    first = 2 * (FROM_2 + TRUNK + TO_2) + 2 * hidden_router + head_router + g + 3 * 3 + embedding
    wider = 2 * (FROM_5 + TO_3) + hidden_router + head_router + 6 * 3 + embedding
    counts = compute_added_parameters("soft-module", **{"soft-module.router_width": 3})
    assert counts == [first, embedding, wider, 0]


@pytest.mark.parametrize("memory", ["none", "reservoir"])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.sampled(stride=10)
def test_a_reloaded_agent_acts_and_trains_exactly_as_the_original(method, memory, tmp_path):
    """This also shows that no optimiser, target network or replay buffer is kept after a stage."""
    drift_task, later = el.Task(Drift, memory=memory), create_cue_task("later", 4, 2, memory=memory)
    original = create_agent(method, seed=3)
    learn_task(original, drift_task)
    learn_task(original, WIDER)
    loaded = save_and_reload(original, tmp_path)
    assert loaded.tasks == ["Drift", "wider"]
    assert collect_action_values(loaded, drift_task) == collect_action_values(original, drift_task)

    for agent in (original, loaded):
        learn_task(agent, later, 120)
        assert agent.evaluate(later).mean == 1
        learn_task(agent, drift_task)
    assert loaded.parameter_count == original.parameter_count
    for task in (drift_task, WIDER, later):
        assert collect_action_values(loaded, task) == collect_action_values(original, task)


@pytest.mark.parametrize("recipe", ["fast", "paper"])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.sampled(stride=10)
def test_default_networks_support_images_then_vectors_and_a_reload(method, recipe, tmp_path):
    tasks = [el.Task(Recall, kind, kwargs={"kind": kind}) for kind in ("image", "symbols")]
    agent = create_agent(method, network=None, recipe=recipe)
    for task in tasks:
        agent.learn(task, 12, {"learning_starts": 4, "batch_size": 4, "eval_every": 0, "cores": 1})
    loaded = save_and_reload(agent, tmp_path)
    assert [collect_action_values(loaded, task) for task in tasks] == [
        collect_action_values(agent, task) for task in tasks
    ]
