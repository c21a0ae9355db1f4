"""Whole stages on envs whose action values are known."""

import numpy as np
import pytest
from gymnasium.spaces import Box
from helpers import (
    RecordingMethod,
    create_agent,
    create_cue_task,
    create_quick_settings,
    create_trained_agent,
    learn_task,
    run_episode,
)
from probes import ClassificationEnv, Corridor, Cue, Endless, ScriptedRewardEnv

import everlearn as el


def learn_episode_values(task, steps=400, **settings):
    return run_episode(create_trained_agent(task, steps, **settings).policy(task), task)[0]


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize("n_step", [1, 5])
def test_a_time_limit_does_not_end_the_return(n_step):
    task = el.Task(Endless, max_episode_steps=3)
    values = learn_episode_values(task, 800, n_step=n_step, target_period=4)
    assert values == pytest.approx(np.full((3, 2), 10), abs=0.1)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"n_step": 2, "envs": 3},
        {"n_step": 5, "cut_returns": True},
        {"replay_size": 17},
        {"priority_exponent": 0.6},
        {"target_update": "average", "loss": "huber", "optimizer": "amsgrad"},
    ],
    ids=str,
)
def test_values_are_the_discounted_rewards_until_termination(settings):
    expected = np.array([[2.71] * 2, [1.9] * 2, [1] * 2])
    assert learn_episode_values(el.Task(Corridor), **settings) == pytest.approx(expected, abs=0.05)


def test_values_are_learned_in_bfloat16_too():
    values = learn_episode_values(el.Task(Corridor), precision="bfloat16")
    assert values.max(axis=1) == pytest.approx([2.71, 1.9, 1], abs=0.1)


def test_an_env_may_reuse_its_observation_array():
    def learn_values(reuse_array):
        task = el.Task(Corridor, kwargs={"reuse_array": reuse_array}, max_episode_steps=2)
        return learn_episode_values(task, 60).tolist()

    assert learn_values(reuse_array=True) == learn_values(reuse_array=False)


def test_replay_stores_final_observations_and_no_reset_steps():
    agent = create_agent(RecordingMethod)
    task = el.Task(Corridor, kwargs={"length": 5}, max_episode_steps=3)
    learn_task(agent, task, envs=3, reward_scaling="none")
    batch = agent.method.batch
    times = [x["observation"].argmax(1).tolist() for x in (batch.inputs, batch.next_inputs)]
    assert set(zip(*times, strict=True)) == {(0, 1), (1, 2), (2, 3)}
    assert batch.returns.unique().tolist() == [1]
    assert batch.discounts.unique().tolist() == pytest.approx([0.9])


@pytest.mark.parametrize("reward", [1e-9, 5.0, -1e9])
def test_rewards_of_any_size_are_learned_unclipped(reward):
    policy = create_trained_agent(el.Task(Cue, kwargs={"reward": reward}), 200).policy("Cue")
    values = np.array([policy.values(observation) for observation in np.eye(2)])
    assert values / reward == pytest.approx(np.eye(2), abs=0.05)


def test_the_paper_recipe_clips_rewards_but_reports_the_env_s_own_score():
    agent, progress = create_agent(recipe="paper"), []
    task = el.Task(Corridor, kwargs={"reward": 50.0})
    settings = {"eval_every": 1000, "eval_episodes": 1}
    stage = agent.learn(task, 400, create_quick_settings(**settings), on_progress=progress.append)
    assert run_episode(agent.policy(task), task)[0][:, 0] == pytest.approx([2.71, 1.9, 1], abs=0.05)
    assert agent.evaluate(task, 2).returns == [150, 150]
    assert stage.curve == [(0, 150), (400, 150)]
    assert progress[-1].score == 150


def test_termination_reward_replaces_rewards_only_in_training():
    task = el.Task(Corridor, kwargs={"length": 2})
    agent = create_trained_agent(task, 400, termination_reward=-1.0)
    assert run_episode(agent.policy(task), task)[0][:, 0] == pytest.approx([-0.9, -1], abs=0.05)
    assert agent.evaluate(task, 1).mean == 2


def test_rewards_that_come_only_after_the_warm_up_are_still_scaled():
    task = el.Task(ScriptedRewardEnv, kwargs={"rewards": [0] * 30 + [1e6] * 1000})
    assert learn_episode_values(task, 300, replay_size=50) == pytest.approx(1e6, rel=0.05)


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize(
    ("first", "second", "dtype"),
    [
        (-1e12, 1e12, np.float32),
        (1e-12, 2e-12, np.float32),
        (2e9, 2e9 + 1, np.float64),
        (2**33, 2**33 + 1, np.int64),
    ],
    ids=["huge", "tiny", "huge offset", "huge integers"],
)
def test_unbounded_observations_of_any_magnitude_are_distinguished(first, second, dtype):
    observations = np.array([[first, 7], [second, 7]], dtype)
    task = el.Task(lambda: ClassificationEnv(Box(-np.inf, np.inf, (2,), dtype), observations))
    policy = create_trained_agent(task, 200).policy(task)
    assert np.array(list(map(policy.values, observations))) == pytest.approx(np.eye(2), abs=0.05)


def test_a_diverging_loss_raises_an_error_that_names_reward_scaling():
    with pytest.raises(el.RunError, match=r"diverged.*reward_scaling"):
        create_trained_agent(el.Task(Cue, kwargs={"reward": 1e30}), reward_scaling="none")


def test_policy_values_are_corrected_for_gap_increase():
    agent = create_trained_agent(create_cue_task(), 800, gap_increase=0.7)
    assert agent.policy("cue").values([1.0, 0.0]) == pytest.approx([1, 0], abs=0.05)
