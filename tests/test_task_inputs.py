"""Tasks with several inputs, and the names of inputs and actions."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Graph, MultiBinary, Text
from helpers import (
    create_agent,
    create_cue_task,
    create_steer_task,
    create_trained_agent,
    learn_task,
    save_and_reload,
)
from probes import ClassificationEnv, Dial, TargetActionEnv

import everlearn as el

UNIT_BOX = Box(0, 1, (1,))
ROBOT_SPACE = Dict(
    arm=Dict(angle=UNIT_BOX, label=Text(4), load=UNIT_BOX), clock=UNIT_BOX, mission=Text(4)
)
OFF, ON = np.float32([[0], [1]])
OBSERVATIONS = [
    {"arm": {"angle": angle, "label": "a", "load": ON}, "clock": OFF, "mission": "go"}
    for angle in (OFF, ON)
]


def create_classification_task(space, observations, name="classification", **arguments):
    return el.Task(
        ClassificationEnv, name, kwargs={"space": space, "observations": observations}, **arguments
    )


def test_observe_selects_top_level_and_nested_keys(tmp_path):
    task = create_classification_task(ROBOT_SPACE, OBSERVATIONS, observe=["clock", "arm/angle"])
    env = task.make_env()
    assert env.observation_space == Dict(arm=Dict(angle=UNIT_BOX), clock=UNIT_BOX)
    assert env.reset(seed=0)[0] in env.observation_space
    agent = save_and_reload(create_trained_agent(task, 100), tmp_path)
    assert list(agent.summary()["classification"]) == ["arm/angle/fc1", "clock/fc1", "fc2", "fc3"]
    assert list(map(agent.policy("classification"), OBSERVATIONS)) == [0, 1]


def test_key_order_does_not_change_the_definition():
    first, second = (create_cue_task(observe=keys) for keys in (["a", "b"], ["b", "a"]))
    assert first.definition == second.definition != create_cue_task(observe=["a"]).definition


@pytest.mark.parametrize(
    ("create_task", "message"),
    [
        (
            lambda: create_classification_task(ROBOT_SPACE, OBSERVATIONS),
            r"'arm/label' is a Text space.*observe=\[",
        ),
        (
            lambda: create_classification_task(Graph(UNIT_BOX, None), [None]),
            "Graph space.*Wrap the env",
        ),
        (
            lambda: create_classification_task(ROBOT_SPACE, OBSERVATIONS, observe=["clok"]),
            "Did you mean 'clock'",
        ),
        (
            lambda: create_classification_task(ROBOT_SPACE, OBSERVATIONS, observe=["arm/angel"]),
            "Did you mean '(arm/)?angle'",
        ),
        (
            lambda: create_classification_task(ROBOT_SPACE, OBSERVATIONS, observe="clock"),
            "give a list",
        ),
        (lambda: create_classification_task(ROBOT_SPACE, OBSERVATIONS, observe=[]), "observe"),
        (lambda: create_cue_task(observe=["clock"]), "needs a Dict observation"),
        (lambda: create_cue_task(observe="both"), "Atari ids only"),
        (
            lambda: create_cue_task(input_names=["a"]),
            "input_names has 1 names, and the env needs 2",
        ),
        (lambda: create_cue_task(input_names=["a", "a"]), "input_names has 'a' 2 times"),
        (lambda: create_cue_task(input_names="ab"), "input_names"),
        (
            lambda: create_cue_task(size=4, hide=[0], input_names=["a", "b"]),
            "input_names has 2 names",
        ),
        (lambda: create_cue_task(action_names=["a", "b", "c"]), "has 3 names, and the env needs 2"),
        (lambda: create_cue_task(action_names=["a", "a"]), "action_names has 'a' 2 times"),
        (lambda: create_cue_task(score_range=(1, 1)), "low < high"),
        (lambda: create_cue_task(score_range=(0, np.inf)), "score_range"),
        (lambda: create_cue_task(score_range=(0, np.nan)), "score_range"),
        (lambda: create_cue_task(score_range=(0, 1, 2)), "score_range"),
    ],
)
def test_invalid_arguments_raise_with_the_cause(create_task, message):
    with pytest.raises(el.UsageError, match=message):
        create_trained_agent(create_task())


@pytest.mark.parametrize(
    ("hide", "names", "expected"),
    [
        ([1], "abcd", "acd"),
        ([1], "acd", "acd"),
        ([0, -1], "abcd", "bc"),
        ([3, -1], "abcd", "abc"),
        ([0, 2], "", ["observation[1]", "observation[3]"]),
    ],
)
def test_entries_keep_their_names_when_others_are_hidden(hide, names, expected):
    assert create_cue_task(size=4, hide=hide, input_names=list(names)).format.input_names == tuple(
        expected
    )


@pytest.mark.parametrize(
    ("env", "kwargs"),
    [
        (Dial, {"low": [0, 0], "high": [1, 1]}),
        (TargetActionEnv, {"space": MultiBinary(2), "targets": [0]}),
    ],
)
def test_actions_with_several_entries_have_a_name_for_each(env, kwargs):
    assert el.Task(env, kwargs=kwargs, action_names=["x", "y"]).format.action_names == ("x", "y")
    with pytest.raises(el.UsageError, match="the env needs 2"):
        create_trained_agent(el.Task(env, kwargs=kwargs, action_names=list("wxyz")))


def test_score_range_is_reported_and_does_not_change_the_definition():
    agent = create_agent()
    assert learn_task(agent, create_cue_task(score_range=[0.5, 1]), 22).score_range == (0.5, 1)
    assert learn_task(agent, create_cue_task(score_range=(0, 2)), 22).score_range == (0, 2)
    assert agent.tasks == ["cue"]


@pytest.mark.parametrize("shape", [(2, 6, 7, 3), (2, 3, 7, 7)], ids=["last", "first"])
def test_stacked_rgb_frames_are_one_image(shape):
    stacks = np.zeros((2, *shape), np.uint8)
    stacks[0, 0] = stacks[1, 1] = 255
    task = create_classification_task(Box(0, 255, shape, np.uint8), stacks)
    (entry,) = task.format.inputs
    assert (entry.kind, entry.shape) == ("image", (6, 6, 7) if shape[-1] == 3 else (6, 7, 7))
    assert list(map(create_trained_agent(task, 100).policy(task), stacks)) == [0, 1]


def test_observe_both_returns_atari_pixels_and_ram():
    tasks = {
        observe: el.Task("ALE/Freeway-v5", observe=observe, max_episode_steps=8)
        for observe in ("both", "pixels", "ram")
    }
    observations = {}
    for observe, task in tasks.items():
        with task.make_env() as env:
            env.reset(seed=3)
            observations[observe] = [env.step(1)[0] for _ in range(5)][-1]
            assert observations[observe] in env.observation_space
    for name in ("pixels", "ram"):
        assert np.array_equal(observations["both"][name], observations[name])
    agent = create_trained_agent(tasks["both"], 12, envs=1, learning_starts=8, batch_size=2)
    assert list(agent.summary()["ALE/Freeway-v5"]) == ["pixels/fc1", "ram/fc1", "fc2", "fc3"]
    assert agent.policy("ALE/Freeway-v5")(observations["both"]) in range(3)


def test_a_dict_entry_with_equal_name_and_shape_reuses_the_encoder():
    agent = create_agent("finetune")
    learn_task(agent, create_steer_task("first", inputs=("position", "speed"), as_dict=True), 22)
    parameter_count = agent.parameter_count
    stage = learn_task(
        agent, create_steer_task("second", inputs=("speed", "wheel"), as_dict=True), 22
    )
    assert stage.sources == {"speed/fc1": "first", "fc2": "first", "fc3": "first"}
    assert agent.parameter_count == parameter_count + 2 * 16
