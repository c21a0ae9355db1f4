import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from helpers import create_agent, create_trained_agent, learn_task, run_episode
from probes import ClassificationEnv, Cue, Dial

import everlearn as el

UNIT_BOX = Box(0, 1, (1,))
HALF = np.float32([0.5])


def create_images(shape, dtype):
    space = Box(0, 255 if dtype == np.uint8 else 1, shape, dtype)
    left, right = np.zeros((2, *shape), dtype)
    half = left.size // 2
    left.flat[:half] = right.flat[half:] = space.high.max()
    return space, [left, right]


def create_classification_task(space, observations):
    return el.Task(lambda: ClassificationEnv(space, observations), "classification")


OBSERVATION_CASES = {
    "Discrete": (Discrete(3, start=-1), [-1, 0, 1]),
    "MultiDiscrete": (MultiDiscrete([2, 3], start=[5, 0]), np.array([[5, 0], [5, 2], [6, 2]])),
    "MultiDiscrete grid": (
        MultiDiscrete([[2, 2], [2, 2]]),
        [np.eye(2, dtype=int), [[1, 0], [0, 0]]],
    ),
    "MultiBinary": (MultiBinary(3), np.int8([[0, 1, 0], [0, 1, 1]])),
    "scalar Box": (Box(0, 1, ()), [np.float32(0), np.float32(1)]),
    "bool Box": (Box(0, 1, (2,), bool), np.eye(2, dtype=bool)),
    "uint16 Box": (Box(0, 9999, (1,), np.uint16), np.uint16([[5], [9000]])),
    "float16 Box": (Box(0, 1, (2,), np.float16), np.eye(2, dtype=np.float16)),
    "matrix": (Box(0, 1, (2, 2)), [np.eye(2), 1 - np.eye(2)]),
    "Tuple": (Tuple([Discrete(2), UNIT_BOX]), [(0, HALF), (1, HALF), (1, 2 * HALF)]),
    "nested Dict": (
        Dict({"a.b": UNIT_BOX, "c": Dict({"d": Discrete(2)})}),
        [{"a.b": HALF, "c": {"d": 0}}, {"a.b": HALF, "c": {"d": 1}}],
    ),
}


@pytest.mark.parametrize(
    ("space", "observations"), OBSERVATION_CASES.values(), ids=OBSERVATION_CASES
)
@pytest.mark.sampled(stride=7)
def test_the_policy_distinguishes_raw_observations(space, observations):
    policy = create_trained_agent(create_classification_task(space, observations), 160).policy(
        "classification"
    )
    assert list(map(policy, observations)) == list(range(len(observations)))


@pytest.mark.parametrize(
    ("shape", "dtype", "channels_first"),
    [
        ((7, 7, 20), np.uint8, (20, 7, 7)),
        ((10, 10, 4), bool, (4, 10, 10)),
        ((96, 96, 3), np.uint8, (3, 96, 96)),
        ((3, 12, 20), np.float32, (3, 12, 20)),
        ((12, 20, 3), np.float64, (3, 12, 20)),
        ((16, 16), np.uint8, (1, 16, 16)),
    ],
)
@pytest.mark.sampled(stride=7)
def test_the_default_network_learns_from_images_of_any_layout(shape, dtype, channels_first):
    space, observations = create_images(shape, dtype)
    task, agent = create_classification_task(space, observations), create_agent(network=None)
    assert [(e.kind, e.shape) for e in task.format.inputs] == [("image", channels_first)]
    learn_task(agent, task, 70, batch_size=8, learning_rate=1e-3)
    assert list(map(agent.policy(task), observations)) == [0, 1]


@pytest.mark.parametrize("recipe", ["fast", "paper"])
@pytest.mark.parametrize("shape", [(5, 5, 1), (5, 200, 3), (35, 35, 3), (36, 36, 3), (210, 160, 3)])
@pytest.mark.sampled(stride=7)
def test_recipe_convolutions_fit_any_image(recipe, shape):
    task, agent = (
        create_classification_task(*create_images(shape, np.uint8)),
        create_agent(recipe=recipe, network=None),
    )
    (config,) = agent.check([(task, 100, {"learning_starts": 0})])
    assert isinstance(config.lesson.layout.blueprint.encoders["observation"][0], el.Conv)


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize("method", ["scratch", "soft-module"])
def test_an_image_and_a_vector_are_used_together(method):
    space, (left, right) = create_images((6, 6, 1), np.uint8)
    observations = [(left, HALF), (right, HALF), (right, 2 * HALF)]
    agent = create_agent(method)
    learn_task(agent, create_classification_task(Tuple([space, UNIT_BOX]), observations), 160)
    assert list(map(agent.policy("classification"), observations)) == [0, 1, 2]


def test_blackjack_learns_to_stick_on_twenty():
    policy = create_trained_agent(el.Task("Blackjack-v1"), 2000, envs=8, steps_per_update=8).policy(
        "Blackjack-v1"
    )
    assert [policy((20, dealer, 0)) for dealer in (4, 7, 10)] == [0, 0, 0]


def test_taxi_states_are_one_hot_and_the_policy_matches_evaluation():
    task = el.Task(next(name for name in gym.registry if name.startswith("Taxi")))
    agent = create_trained_agent(task)
    assert [entry.network_shape for entry in task.format.inputs] == [(500,)]
    assert run_episode(agent.policy(task), task, max_steps=200)[1] == agent.evaluate(task, 1).mean


def test_negative_actions_reach_the_env_unchanged(actions_taken):
    task = el.Task(Cue, kwargs={"size": 3, "actions": 3, "first_action": -1})
    agent = create_trained_agent(task, 160)
    assert set(actions_taken) == {-1, 0, 1}
    assert list(map(agent.policy(task), np.eye(3))) == [-1, 0, 1]
    assert agent.evaluate(task).mean == 1


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (
            create_classification_task(Dict({"mission": Text(5)}), [{"mission": "go"}]),
            "'mission' is a Text space",
        ),
        (create_classification_task(Discrete(10**7), [0]), "10,000,000 categories"),
        (create_classification_task(Box(0, 1, (3,)), [np.zeros(4)]), r"shape \(3,\).*shape \(4,\)"),
        (el.Task(Dial, kwargs={"low": [0], "high": [np.inf]}), "unbounded"),
    ],
    ids=["text", "too many categories", "wrong shape", "unbounded actions"],
)
def test_unsupported_spaces_are_refused_before_any_step(task, message, actions_taken):
    with pytest.raises(el.UsageError, match=message):
        create_trained_agent(task)
    assert not actions_taken


@pytest.mark.parametrize(
    ("observation", "message"),
    [([0, 0, 1], r"shape \(2,\)"), ([0, np.nan], "NaN"), ("ab", "numbers")],
)
def test_a_policy_refuses_an_invalid_observation(observation, message):
    with pytest.raises(el.UsageError, match=message):
        create_trained_agent(el.Task(Cue), 24).policy("Cue")(observation)
