"""Acting on batches, and evaluating on a changed env."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array
from helpers import create_cue_task, create_steer_task, create_trained_agent, save_and_reload
from probes import ClassificationEnv, Corridor, Cue

import everlearn as el


@pytest.mark.filterwarnings("ignore:No stored task fits")  # Training sees three observations.
@pytest.mark.parametrize(
    "space",
    [
        Box(-1, 1, (3,)),
        Box(0, 255, (6, 6, 3), np.uint8),
        Discrete(5, start=2),
        Dict(cell=Discrete(3), pair=Tuple([Box(-1, 1, (2,)), Discrete(2)])),
    ],
)
def test_a_batch_gives_each_row_s_action(space):
    space.seed(0)
    observations = [space.sample() for _ in range(9)]
    task = el.Task(ClassificationEnv, kwargs={"space": space, "observations": observations[:3]})
    agent = create_trained_agent(task, 80)
    expected = list(map(agent.policy(task), observations))
    batch = concatenate(space, observations, create_empty_array(space, 9))
    assert len(set(expected)) > 1
    for policy in (agent.policy(task), agent.policy()):
        for rows, count in ((batch, 9), (observations, 9), (observations[:2], 2)):
            policy.reset()
            assert policy.act_batch(rows).tolist() == expected[:count]


def test_dict_actions_are_batched_as_a_vector_env_takes_them():
    space = Dict(gear=Discrete(3), throttle=Box(0, 1, (2,)))

    def make_env():
        return gym.wrappers.TransformAction(Cue(), lambda action: action["gear"], space)

    agent = create_trained_agent(el.Task(make_env, "mixed"), 24)
    for policy in (agent.policy("mixed"), agent.policy()):
        actions = policy.act_batch(np.eye(2))
        assert batch_space(space, 2).contains(actions)
        policy.reset()
        assert actions["throttle"][1] == pytest.approx(policy([0, 1])["throttle"], abs=1e-5)


def test_each_row_has_its_own_memory_and_reset():
    task = create_steer_task(memory="reservoir", actions=None)
    agent = create_trained_agent(task, 40, reservoir={"sees_reward": True})
    envs = gym.vector.SyncVectorEnv([task.make_env] * 3, autoreset_mode="SameStep")
    policy, singles = agent.policy(task), [agent.policy(task) for _ in range(3)]
    (observations, _), rewards, actions = envs.reset(seed=0), None, None
    for step in range(8):
        expected = [
            single(observations[row], *((actions[row], rewards[row]) if step else ()))
            for row, single in enumerate(singles)
        ]
        actions = policy.act_batch(observations, actions, rewards)
        assert envs.action_space.contains(actions)
        np.testing.assert_allclose(actions, expected, atol=1e-5)
        actions = -actions
        observations, rewards, is_done, _, _ = envs.step(actions)
        is_done[1] |= step == 1
        policy.reset(is_done)
        for row in np.flatnonzero(is_done):
            singles[row].reset()
    with pytest.raises(el.UsageError, match="rewards="):
        policy.act_batch(observations)
    with pytest.raises(el.UsageError, match="reward must be a finite number for each of 3 rows"):
        policy.act_batch(observations, rewards=[0, 0])
    with pytest.raises(el.UsageError, match="state of 3 episodes, and got 2"):
        policy.act_batch(observations[:2], rewards=[0, 0])
    with pytest.raises(el.UsageError, match="rows must be indices below 3"):
        policy.reset([3])
    with pytest.raises(el.UsageError, match="convert it to bool"):
        policy.reset(np.array([0, 0, 1]))
    policy.reset()
    assert policy.act_batch(observations[:2]).shape == (2, 1)


def test_a_batch_takes_masks_and_refuses_invalid_rows():
    policy = create_trained_agent(create_cue_task(), 24).policy("cue")
    assert policy.act_batch(np.eye(2), action_masks=np.array([[0, 1], [1, 0]])).tolist() == [1, 0]
    for observations, message in (
        (np.zeros(2), r"numbers of shape \(2,\)"),
        ([[0, 1], [0, 1, 0]], r"shape \(3,\)"),
        ([], "at least one row"),
        (None, "must be a list"),
        ([[0, np.inf]], "NaN or infinity"),
        ([[0, 1e300]], "NaN or infinity"),
    ):
        with pytest.raises(el.UsageError, match=message):
            policy.act_batch(observations)
    with pytest.raises(el.UsageError, match="action_masks has 1 rows, and observations has 2"):
        policy.act_batch(np.eye(2), action_masks=[[0, 1]])


def test_evaluate_on_a_changed_env_leaves_the_task_as_it_was(tmp_path):
    task = create_cue_task()
    agent = create_trained_agent(task, 160)
    assert agent.evaluate("cue", 4, env=task.with_kwargs(reward=3.0)).returns == [3] * 4
    assert agent.evaluate("cue", 4, env=create_cue_task("other", shift_actions=1)).mean == 0
    assert (agent.tasks, agent.evaluate("cue", 4).mean) == (["cue"], 1)
    # The task's own env is not needed.
    assert save_and_reload(agent, tmp_path).evaluate("cue", 4, env=lambda: Cue(reward=2)).mean == 2


def test_a_changed_env_has_its_own_time_limit():
    agent = create_trained_agent(el.Task(Corridor, max_episode_steps=1), 24)
    assert agent.evaluate("Corridor", 1, env=Corridor).lengths == [3]


def test_an_env_with_other_spaces_is_refused():
    agent = create_trained_agent(create_cue_task(size=3), 24)
    with pytest.raises(el.UsageError, match=r"spaces of task 'cue'.*\(4,\).*not.*\(3,\)"):
        agent.evaluate("cue", env="CartPole-v1")
    with pytest.raises(el.UsageError, match=r"has actions .*count=3.*not .*count=2"):
        agent.evaluate("cue", env=create_cue_task(size=3, actions=3))


def test_an_env_that_hides_other_entries_is_refused():
    agent = create_trained_agent(create_cue_task(size=4, hide=[2, 3]), 24)
    with pytest.raises(el.UsageError, match=r"has hide .*0, 1.*not .*2, 3"):
        agent.evaluate("cue", env=create_cue_task(size=4, hide=[0, 1]))
    wider = create_cue_task(size=5, hide=[2, 3, 4])
    assert agent.evaluate("cue", env=wider).returns == agent.evaluate("cue").returns
