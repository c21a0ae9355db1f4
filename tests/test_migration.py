"""Which calls reuse a finished stage of checkpoint format 1. See also test_stored_release.py."""

import json
from dataclasses import replace
from uuid import uuid4

import msgspec
import pytest
import torch
from helpers import create_agent, create_quick_settings, create_steer_task, tiny

import everlearn as el
from everlearn.agent import stage_key
from everlearn.training.recipes import RECIPES

SETTINGS = create_quick_settings(eval_every=0, learning_starts=8, replay_size=1_000)


def convert_to_legacy(directory):
    """Give every finished stage format 1, and a key that cannot be recomputed."""
    for path in list(directory.glob("learned-*/stages.json")):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 1}))
    names = {path.name.split("-")[1]: uuid4().hex[:16] for path in directory.glob("learned-*")}
    for path in list(directory.glob("learned-*")):
        _, key, number = path.name.split("-")
        path.rename(directory / f"learned-{names[key]}-{number}")


@pytest.fixture
def learn(tmp_path, actions_taken):
    """Return a function that calls `learn` with checkpoints, and counts its env steps."""

    def count_steps(agent, task="a", steps=24, on_progress=None, **settings):
        actions_taken.clear()
        task = create_steer_task(task) if isinstance(task, str) else task
        agent.learn(task, steps, SETTINGS | settings, on_progress=on_progress, checkpoints=tmp_path)
        return len(actions_taken)

    return count_steps


@pytest.mark.parametrize("method", ["finetune", "ewc", "packnet", "grow"])
@pytest.mark.sampled(stride=2)
def test_new_tasks_and_a_revisit_are_reused(method, learn, tmp_path):
    expected, actual = create_agent(method), create_agent(method)
    assert all(learn(expected, name) for name in "aba")
    convert_to_legacy(tmp_path)
    assert [learn(actual, name) for name in "aba"] == [0, 0, 0]
    assert list(map(actual.digest, "ab")) == list(map(expected.digest, "ab"))


def test_joint_tasks_and_a_population_with_identical_agents_are_reused(tmp_path, actions_taken):
    def run_script():
        actions_taken.clear()
        agents = [create_agent("finetune", seed) for seed in (0, 0, 1)]
        el.learn_together(agents, create_steer_task("a"), 24, SETTINGS, checkpoints=tmp_path)
        agents[2].learn(list(map(create_steer_task, "bc")), 48, SETTINGS, checkpoints=tmp_path)
        return [list(map(agent.digest, agent.tasks)) for agent in agents]

    expected = run_script()
    convert_to_legacy(tmp_path)
    assert (run_script(), actions_taken) == (expected, [])


@pytest.mark.sampled(stride=3)
@pytest.mark.parametrize(
    ("agent_arguments", "call_arguments"),
    [
        ({"seed": 1}, {}),
        ({"method": "finetune"}, {}),
        ({"network": lambda task: tiny(task)}, {}),
        ({}, {"steps": 22}),
        ({}, {"steps": 26}),
        ({}, {"gamma": 0.25}),
        ({}, {"task": create_steer_task("a", gain=2)}),
    ],
    ids=["seed", "method", "network", "fewer steps", "more steps", "settings", "task"],
)
def test_a_different_call_trains(agent_arguments, call_arguments, learn, tmp_path):
    learn(create_agent("scratch"))
    convert_to_legacy(tmp_path)
    assert learn(create_agent(**{"method": "scratch"} | agent_arguments), **call_arguments)
    assert learn(create_agent("scratch"), cores=2) == 0


@pytest.mark.parametrize(("width", "expected_steps"), [(16, 0), (8, 24)])
def test_a_memory_stage_with_the_earlier_reservoir_is_reused_unless_its_network_was_edited(
    width, expected_steps, learn, tmp_path, monkeypatch
):
    def create_earlier_reservoir(task_format):
        settings = recipe.reservoir(task_format)
        return msgspec.structs.replace(settings, sees_start=False, integrators=False, tape_length=0)

    task, recipe = create_steer_task("a", memory="reservoir"), RECIPES["fast"]
    with monkeypatch.context() as patch:
        patch.setitem(RECIPES, "fast", replace(recipe, reservoir=create_earlier_reservoir))
        learn(create_agent(), task)
    convert_to_legacy(tmp_path)
    monkeypatch.setattr("helpers.WIDTH", width)
    assert learn(create_agent(), task) == expected_steps


def test_a_stage_that_was_stopped_early_is_reused_for_its_budget_only(learn, tmp_path):
    def stop_learning(_):
        raise el.StopLearning

    step_count = learn(create_agent(), steps=40, on_progress=stop_learning)
    convert_to_legacy(tmp_path)
    assert 0 < step_count < 30
    assert learn(create_agent(), steps=30) == 30
    assert learn(create_agent(), steps=40) == 0


@pytest.mark.parametrize(
    ("method", "has_stored_predecessor"), [("finetune", True), ("scratch", False)]
)
def test_an_agent_with_other_weights_trains(method, has_stored_predecessor, learn, tmp_path):
    def create_predecessor():
        agent = create_agent(method)
        agent.learn(create_steer_task("a"), 24, SETTINGS)
        return agent

    if has_stored_predecessor:
        learn(create_agent(method))
    learn(create_predecessor(), "b")
    convert_to_legacy(tmp_path)
    modified = create_predecessor()
    with torch.no_grad():
        next(modified.method.networks["a"].parameters()).add_(1)
    assert learn(modified, "b") == 24
    assert learn(create_predecessor(), "b") == 0


def test_an_ambiguous_match_trains(learn, tmp_path, monkeypatch):
    learn(create_agent())
    with monkeypatch.context() as patch:
        patch.setattr(stage_key, "compute_code_digest", lambda _: "edited")
        learn(create_agent())
    convert_to_legacy(tmp_path)
    assert learn(create_agent()) == 24


def test_the_first_use_binds_a_stage_to_the_env_code(learn, tmp_path, monkeypatch):
    learn(create_agent())
    convert_to_legacy(tmp_path)
    assert learn(create_agent()) == 0
    with monkeypatch.context() as patch:
        patch.setattr(el.Task, "code_digest", "edited")
        assert learn(create_agent()) == 24
    assert learn(create_agent()) == 0
