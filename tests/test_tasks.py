"""The wrappers that a task's arguments apply to its env."""

import gymnasium as gym
import numpy as np
import pytest
from helpers import create_cue_task, create_trained_agent
from probes import Cue, Dial, Endless

import everlearn as el


def collect_env_actions(task, actions, actions_taken):
    env = task.make_env()
    env.reset(seed=0)
    for action in actions:
        env.step(action)
    return np.array(actions_taken).tolist()


@pytest.mark.parametrize("hide", [[1, 3], (3, 1, 1), [-1, 1], np.array([1, 3])], ids=str)
def test_hide_removes_entries_and_their_bounds(hide):
    env, reference_env = el.Task("CartPole-v1", hide=hide).make_env(), gym.make("CartPole-v1")
    assert np.array_equal(env.reset(seed=1)[0], reference_env.reset(seed=1)[0][[0, 2]])
    assert np.array_equal(env.step(1)[0], reference_env.step(1)[0][[0, 2]])
    assert np.array_equal(env.observation_space.high, reference_env.observation_space.high[[0, 2]])


@pytest.mark.parametrize(
    ("shift", "first_action", "expected"),
    [(1, 0, [1, 2, 0]), (-1, 0, [2, 0, 1]), (4, 0, [1, 2, 0]), (1, -1, [0, 1, -1])],
)
def test_shift_actions_adds_the_shift_modulo_the_action_count(
    shift, first_action, expected, actions_taken
):
    task = el.Task(
        Cue, kwargs={"size": 3, "actions": 3, "first_action": first_action}, shift_actions=shift
    )
    assert (
        collect_env_actions(task, range(first_action, first_action + 3), actions_taken) == expected
    )


def test_discretize_spaces_values_evenly_and_reaches_both_bounds(actions_taken):
    task = el.Task(Dial, kwargs={"low": [2], "high": [10]}, discretize=5)
    assert collect_env_actions(task, range(5), actions_taken) == [[2], [4], [6], [8], [10]]


def test_discretize_offers_every_combination(actions_taken):
    task = el.Task(Dial, kwargs={"low": [0, -3], "high": [1, 3]}, discretize=2)
    assert task.format.actions.count == 4
    assert collect_env_actions(task, range(4), actions_taken) == [[0, -3], [0, 3], [1, -3], [1, 3]]


def test_discretized_actions_can_be_shifted(actions_taken):
    task = el.Task(Dial, kwargs={"low": [0], "high": [2]}, discretize=3, shift_actions=1)
    assert collect_env_actions(task, range(3), actions_taken) == [[1], [2], [0]]


@pytest.mark.parametrize(("env", "limit"), [("Pendulum-v1", 5), ("Pendulum-v1", 205), (Endless, 4)])
def test_max_episode_steps_replaces_the_time_limit(env, limit):
    limited_env = el.Task(env, max_episode_steps=limit).make_env()
    limited_env.reset(seed=0)
    truncations = [limited_env.step(limited_env.action_space.sample())[3] for _ in range(limit)]
    assert truncations == [False] * (limit - 1) + [True]


def test_kwargs_reach_the_env_of_an_id_and_of_a_factory():
    assert el.Task("Pendulum-v1", kwargs={"g": 13.0}).make_env().unwrapped.g == 13
    assert el.Task("probes:Cue", kwargs={"size": 7}).make_env().observation_space.shape == (7,)


def test_the_name_defaults_to_the_id_or_the_callable_name():
    assert [el.Task(env).name for env in ("CartPole-v1", Cue)] == ["CartPole-v1", "Cue"]


@pytest.mark.parametrize("memory", ["none", "reservoir"])
def test_minatar_ids_work_without_registering_them(memory):
    agent = create_trained_agent(el.Task("MinAtar/Breakout-v1", memory=memory), 30)
    assert agent.policy("MinAtar/Breakout-v1").values(np.zeros((10, 10, 4), bool)).shape == (3,)


def test_a_callable_that_returns_the_same_env_each_time_is_refused():
    env = Cue()
    with pytest.raises(el.UsageError, match="same env twice"):
        create_trained_agent(el.Task(lambda: env))


@pytest.mark.parametrize(
    ("create_task", "message"),
    [
        (lambda: create_cue_task(hide=[2]), "entries are 0 to 1"),
        (lambda: create_cue_task(hide=[0, 1]), "removes every entry"),
        (lambda: el.Task("Blackjack-v1", hide=[0]), "needs a vector"),
        (lambda: create_cue_task(discretize=3), "needs a bounded Box"),
        (lambda: el.Task(Dial, kwargs={"low": [0], "high": [np.inf]}, discretize=3), "bounded"),
        (lambda: el.Task("Pendulum-v1", discretize=1), "discretize cannot be 1"),
        (lambda: el.Task("Pendulum-v1", shift_actions=1), "needs discrete actions"),
        (lambda: create_cue_task(observe="ram"), "Atari ids only"),
        (lambda: create_cue_task(memory="resevoir"), "Did you mean 'reservoir'"),
        (lambda: create_cue_task(success="truncted"), "Did you mean 'truncated'"),
        (lambda: el.Task("Pendulum-v1", kwargs={"gg": 1}), "Did you mean 'g'"),
        (lambda: el.Task(Cue()), "makes a new env"),
        (lambda: el.Task(dict), "must return a gymnasium.Env"),
        (lambda: el.Task("probes:Cuee"), "Did you mean 'Cue'"),
        (lambda: el.Task("no_such_module:make"), "Cannot import 'no_such_module'"),
    ],
)
def test_invalid_task_arguments_raise_with_the_cause(create_task, message):
    with pytest.raises(el.UsageError, match=message):
        create_task().make_env()


@pytest.mark.parametrize("is_prebuilt", [False, True])
def test_make_env_returns_the_custom_env_without_a_wrapper(is_prebuilt):
    prebuilt_env = Cue(reward=3.0)
    env = el.Task((lambda: prebuilt_env) if is_prebuilt else lambda: Cue(reward=3.0)).make_env()
    assert type(env) is Cue
    assert env.reward == 3
    assert (env is prebuilt_env) == is_prebuilt
