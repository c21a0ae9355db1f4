"""The methods that reduce forgetting: `ewc`, and the rehearsal example."""

import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    collect_policy_outputs,
    create_agent,
    create_cue_task,
    create_layout,
    create_quick_settings,
    create_steer_task,
    learn_task,
    set_linear,
)
from torch import tensor

import everlearn as el
from everlearn.methods.ewc import EWC, EWCOptions

EXAMPLES = Path(__file__).parents[1] / "examples" / "comparison"
FIRST, SECOND = create_cue_task("first"), create_steer_task("second")


@pytest.fixture
def rehearsal(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    yield import_module("rehearsal").Rehearsal
    del sys.modules["rehearsal"]


def measure_drift(agent):
    """Return the largest change in the first task's values while the second is learned."""
    learn_task(agent, FIRST, 100)
    before = collect_policy_outputs(agent, FIRST)
    learn_task(agent, SECOND, 200, gamma=0.0)
    return np.abs(np.subtract(collect_policy_outputs(agent, FIRST), before)).max()


def test_a_strong_penalty_keeps_important_shared_weights_constant():
    def measure_weight_change(strength):
        agent = create_agent("ewc")
        learn_task(agent, FIRST, 60)
        weight = agent.method.networks["first"].layers[1].weight
        (information,) = (t for t in agent.method.tensors.values() if t.shape == weight.shape)
        before = weight.detach().clone()
        learn_task(agent, SECOND, 120, ewc={"strength": strength})
        return (weight - before)[information > 1e-5].abs().max().item()

    assert measure_weight_change(1e6) < 0.005 < 0.05 < measure_weight_change(0)


def create_linear_case(**options):
    """Run EWC on two hidden units: one separates the actions, and one raises both equally."""

    def build_model(task):
        return el.Blueprint({"observation": []}, [el.Dense("fc", 2, 2)], el.Head("head", 2, 2))

    method = EWC()
    lesson = el.Lesson(
        "cue", create_layout(create_cue_task(), build_model), 1, EWCOptions(**options)
    )
    plan = method.begin(lesson)
    set_linear(plan.network.layers[0], [1.0] * 4)
    set_linear(plan.network.layers[1], [1.0, 5.0, -1.0, 5.0])

    def sample(size):
        rows = tensor([[3.0, 0.0], [0.0, 1.0]]).repeat(size // 2, 1)
        return el.Batch({"observation": rows}, *[None] * 4)

    def finish():
        method.networks["cue"] = method.finish(lesson, plan, sample)

    finish()
    return method, lesson, finish


def test_the_fisher_information_of_a_linear_network_is_its_mean_squared_input():
    weight, bias = create_linear_case()[0].tensors.values()
    # Mean squares of 4.5 and 0.5, and 1 for the bias, as fractions of their sum.
    assert [*weight[0].tolist(), bias[0].item()] == pytest.approx(
        [9 / 12, 1 / 12, 2 / 12], abs=0.04
    )
    # A dead unit gets only the floor: 1% of the total, divided among six weights.
    assert [*weight[1].tolist(), bias[1].item()] == pytest.approx([0.01 / 6] * 3)


def test_the_penalty_is_half_the_strength_times_the_decayed_information_and_squared_distance():
    method, lesson, finish = create_linear_case(strength=10.0, decay=0.5)
    finish()
    update = method.begin(lesson).update(0)
    assert update.penalty().item() == 0
    with torch.no_grad():
        for weight in update.parameters:
            weight += 2
    assert update.penalty().item() == pytest.approx(10 / 2 * (0.5 + 1) * 1.01 * 2**2)


def test_rehearsal_forgets_less_than_finetune_and_still_learns(rehearsal):
    agent = create_agent(rehearsal)
    assert measure_drift(agent) < measure_drift(create_agent("finetune")) / 5
    assert agent.evaluate(SECOND).mean == 5


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize("method", ["ewc", "rehearsal:Rehearsal"])
@pytest.mark.usefixtures("rehearsal")
def test_a_loaded_agent_continues_exactly_as_the_saved_one(method, tmp_path):
    agent = create_agent(method)
    learn_task(agent, FIRST, 30)
    agent.save(tmp_path)
    loaded = el.load(tmp_path, "cpu", imports=["helpers", "rehearsal"])
    for each_agent in (agent, loaded):
        learn_task(each_agent, SECOND, 40)
    for task in (FIRST, SECOND):
        assert collect_policy_outputs(loaded, task) == collect_policy_outputs(agent, task)
        loaded.drop(task)
    assert loaded.method.tensors == {}


def test_rehearsal_learns_tasks_jointly(rehearsal):
    stages = create_agent(rehearsal).learn([FIRST, SECOND], 60, create_quick_settings())
    assert [stage.steps for stage in stages] == [30, 30]
