"""Reservoir memory in acting, replay and policies."""

import numpy as np
import pytest
import torch
from helpers import (
    METHODS,
    RecordingMethod,
    create_agent,
    create_trained_agent,
    learn_task,
    run_episode,
)
from probes import Corridor, Drift, Recall

import everlearn as el
from everlearn.policies.memory import MEMORY_KEY

DRIFT_TASK = el.Task(Drift, memory="reservoir")
FIRST_OBSERVATION, SECOND_OBSERVATION = np.float32([0.5, -0.2]), np.float32([1.0, 0.3])


def compute_second_values(policy, **arguments):
    policy.reset()
    action = policy(FIRST_OBSERVATION)
    return action, policy.values(SECOND_OBSERVATION, **arguments).tolist()


@pytest.mark.sampled(stride=3)
@pytest.mark.parametrize("input_type", ["vector", "symbols", "image"])
def test_a_past_cue_is_recalled_only_with_memory(input_type):
    def evaluate_memory(memory):
        task = el.Task(Recall, kwargs={"kind": input_type}, memory=memory)
        return create_trained_agent(task, 300).evaluate(task, 40).mean

    assert evaluate_memory("reservoir") == 1
    assert evaluate_memory("none") < 0.7


@pytest.mark.sampled(stride=3)
@pytest.mark.parametrize("input_type", ["vector", "symbols", "image"])
def test_the_default_network_and_reservoir_recall_a_past_cue(input_type):
    task, agent = (
        el.Task(Recall, kwargs={"kind": input_type}, memory="reservoir"),
        el.Agent(device="cpu"),
    )
    agent.learn(task, 400, {"batch_size": 16, "steps_per_update": 4, "eval_every": 0, "cores": 1})
    assert agent.evaluate(task, 20).mean == 1


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize("method", METHODS)
def test_the_reservoir_s_state_alone_is_enough_for_a_linear_readout(method):
    task, agent = el.Task(Recall, memory="reservoir"), create_agent(method)
    state_only = {"traces": 0, "sees_change": False, "sees_action": False, "readout": "linear"}
    state_only |= {"sees_start": False, "integrators": False}
    learn_task(agent, task, 300, reservoir=state_only)
    assert agent.evaluate(task, 20).mean == 1
    if method != "soft-module":
        assert agent.parameter_count == (12 + 1 + 1) * 2


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize("learning_starts", [20, 250], ids=["fitted repeatedly", "fitted once"])
@pytest.mark.parametrize("limit", [None, 3], ids=["terminated", "truncated"])
def test_replay_holds_the_states_that_a_policy_computes_afterwards(limit, learning_starts):
    """For warm-up steps, every env, later episodes and a truncated episode's last observation."""
    task = el.Task(Corridor, kwargs={"length": 5}, max_episode_steps=limit, memory="reservoir")
    agent = create_agent(RecordingMethod)
    settings = {"envs": 3, "learning_starts": learning_starts, "steps_per_update": 20}
    learn_task(
        agent, task, 400, reservoir={"sees_action": False}, reward_scaling="none", **settings
    )
    untruncated_task = el.Task(Corridor, kwargs={"length": 5})
    expected = torch.tensor(run_episode(agent.policy(task), untruncated_task)[0]).float()

    batch, network = agent.method.batch, agent.method.networks["Corridor"]
    continues_episode = batch.discounts > 0
    with torch.no_grad():
        values, next_values = network(batch.inputs), network(batch.next_inputs)[continues_episode]
    # The reservoir input follows 12 state and 6 trace entries, and is the one-hot time step.
    times = batch.inputs[MEMORY_KEY][:, 18:24].argmax(1)
    assert set(times.tolist()) == set(range(limit or 5))
    torch.testing.assert_close(values, expected[times])
    torch.testing.assert_close(next_values, expected[times[continues_episode] + 1])


def test_each_env_s_memory_is_reset_at_each_episode_start():
    agent = create_trained_agent(DRIFT_TASK, reservoir={"sees_reward": True})
    evaluation = agent.evaluate(DRIFT_TASK, episodes=40)
    assert len(set(evaluation.lengths)) > 3
    assert evaluation.returns == [
        run_episode(agent.policy(DRIFT_TASK), DRIFT_TASK, seed)[1] for seed in range(40)
    ]


def test_a_policy_keeps_its_memory_state_until_reset():
    policy = create_trained_agent(DRIFT_TASK).policy(DRIFT_TASK)
    initial_values = policy.values(SECOND_OBSERVATION).tolist()
    assert compute_second_values(policy)[1] != initial_values
    policy.reset()
    assert policy.values(SECOND_OBSERVATION).tolist() == initial_values


def test_computing_values_does_not_advance_memory():
    policy = create_trained_agent(DRIFT_TASK).policy(DRIFT_TASK)
    assert compute_second_values(policy)[1] == policy.values(SECOND_OBSERVATION).tolist()


def test_previous_action_overrides_the_action_that_memory_receives():
    policy = create_trained_agent(DRIFT_TASK).policy(DRIFT_TASK)
    action, default_values = compute_second_values(policy)
    assert compute_second_values(policy, previous_action=np.int64(action))[1] == default_values
    assert compute_second_values(policy, previous_action=1 - action)[1] != default_values
    with pytest.raises(el.UsageError, match="from 0 to 1, not 2"):
        compute_second_values(policy, previous_action=2)


def test_rewards_are_ignored_without_sees_reward():
    policy = create_trained_agent(DRIFT_TASK).policy(DRIFT_TASK)
    assert compute_second_values(policy, reward=5.0) == compute_second_values(policy)


def test_sees_reward_requires_the_reward_argument():
    policy = create_trained_agent(DRIFT_TASK, reservoir={"sees_reward": True}).policy(DRIFT_TASK)
    assert compute_second_values(policy, reward=5.0) != compute_second_values(policy, reward=0.0)
    with pytest.raises(el.UsageError, match="reward="):
        compute_second_values(policy)


def test_a_linear_readout_of_images_is_refused():
    task = el.Task(Recall, kwargs={"kind": "image"}, memory="reservoir")
    with pytest.raises(el.UsageError, match="cannot take images"):
        create_trained_agent(task, reservoir={"readout": "linear"})
