from contextlib import closing

import ale_py
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation
from helpers import RecordingMethod, create_agent, learn_task

import everlearn as el
from everlearn.envs.batched import SerialEnv
from everlearn.envs.placement import create_batched_env
from everlearn.envs.subprocess_env import SubprocessEnv

gym.register_envs(ale_py)
DETERMINISTIC_KWARGS = {"repeat_action_probability": 0.0, "noop_max": 0}
ACTIONS = np.random.default_rng(0).integers(3, size=60).tolist()


def record_episode(env, seed=0, actions=ACTIONS):
    """Return each step's observation as bytes, with its reward and flags."""
    steps = [env.reset(seed=seed)[:1], *(env.step(action)[:4] for action in actions)]
    return [(observation.tobytes(), *rest) for observation, *rest in steps]


def make_freeway_ram_env(**kwargs):
    return el.Task("ALE/Freeway-v5", observe="ram", kwargs=kwargs).make_env()


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize("game", ["ALE/Pong-v5", "ALE/Freeway-v5"])
def test_pixels_equal_gymnasium_preprocessing(game):
    raw_env = gym.make(game, frameskip=1, repeat_action_probability=0.0)
    reference = FrameStackObservation(AtariPreprocessing(raw_env, noop_max=0), 4)
    env = el.Task(game, kwargs=DETERMINISTIC_KWARGS).make_env()
    assert env.observation_space == reference.observation_space
    assert record_episode(env) == record_episode(reference)


def test_ram_equals_the_emulator_ram_every_four_frames():
    reference = gym.make("ALE/Freeway-v5", obs_type="ram", repeat_action_probability=0.0)
    assert record_episode(make_freeway_ram_env(**DETERMINISTIC_KWARGS)) == record_episode(reference)


@pytest.mark.parametrize(
    ("game", "kwargs", "expected"),
    [
        ("ALE/Freeway-v5", {}, 0.25),
        ("FreewayNoFrameskip-v4", {}, 0.0),
        ("ALE/Freeway-v5", {"repeat_action_probability": 0.0}, 0.0),
    ],
)
def test_kwargs_override_the_registered_repeat_probability(game, kwargs, expected):
    env = el.Task(game, observe="ram", kwargs=kwargs | {"noop_max": 0}).make_env()
    assert env.repeat_action_probability == expected
    assert (record_episode(env, seed=0) != record_episode(env, seed=1)) == bool(expected)


def test_repeat_probability_one_repeats_the_no_op():
    sticky_env = make_freeway_ram_env(repeat_action_probability=1.0, noop_max=0)
    assert record_episode(sticky_env) == record_episode(
        make_freeway_ram_env(**DETERMINISTIC_KWARGS), actions=[0] * len(ACTIONS)
    )


def test_no_op_starts_vary_with_the_seed():
    env = make_freeway_ram_env(noop_max=3)
    assert len({env.reset(seed=seed)[0].tobytes() for seed in range(20)}) == 3


@pytest.mark.sampled(stride=3)
@pytest.mark.parametrize(
    ("game", "observe"),
    [("ALE/Freeway-v5", "ram"), ("ALE/SpaceInvaders-v5", "pixels"), ("ALE/Breakout-v5", "ram")],
)
def test_seed_and_actions_determine_an_episode(game, observe):
    task = el.Task(game, observe=observe)
    used_env = task.make_env()
    record_episode(used_env, seed=1, actions=[1] * 37)
    assert record_episode(used_env, seed=7) == record_episode(task.make_env(), seed=7)


@pytest.mark.slow
def test_subprocess_envs_equal_serial_envs():
    task = el.Task("ALE/Pong-v5", max_episode_steps=7)

    def record_steps(envs):
        with closing(envs):
            steps = [envs.reset_envs([range(10 * env, 10 * env + 9) for env in range(3)])]
            for step, actions in enumerate(np.reshape(ACTIONS, (-1, 3))):
                envs.send_actions(actions, np.array([True, False, True]) if step == 4 else None)
                steps.append(envs.receive_step())
        return steps

    subprocess_envs = create_batched_env(task, 3, cores=2)
    assert isinstance(subprocess_envs, SubprocessEnv)
    subprocess_steps, serial_steps = (
        record_steps(subprocess_envs),
        record_steps(SerialEnv(task, task.format, 3)),
    )
    assert sum(len(step.finished_episodes) for step in serial_steps[1:]) == 6
    np.testing.assert_equal(subprocess_steps, serial_steps)


@pytest.mark.slow
def test_rewards_are_clipped_for_learning_and_scores_are_whole_unclipped_games():
    task, agent = el.Task("ALE/SpaceInvaders-v5", observe="ram"), create_agent(RecordingMethod)
    learn_task(agent, task, 150, envs=1, steps_per_update=50)
    assert agent.method.batch.returns.unique().tolist() == [0, 1]

    env, policy, rewards, terminated = task.make_env(), agent.policy(task), [], False
    observation, _ = env.reset(seed=0)
    while not terminated:
        observation, reward, terminated, _, info = env.step(policy(observation))
        rewards.append(reward)
    assert info["lives"] == 0
    assert max(rewards) > 1
    assert agent.evaluate(task, 1, cores=1).returns == [sum(rewards)]


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize("memory", ["none", "reservoir"])
def test_learning_from_ram_preserves_the_pixel_task_values(memory):
    # This recipe's head starts at random, so there is an error to learn from before any reward.
    agent = create_agent("learn-to-grow", network=None, recipe="paper")
    pixel_task = el.Task("ALE/Freeway-v5", memory=memory)
    observation, _ = pixel_task.make_env().reset(seed=0)
    settings = {"envs": 1, "batch_size": 2, "learning_starts": 10, "learning_rate": 1e-4}
    learn_task(agent, pixel_task, 16, **settings)
    original_values = agent.policy(pixel_task).values(observation).tolist()
    no_search = {"learn-to-grow.search_until": 0, "learn-to-grow.first_choice": "reuse"}
    stage = learn_task(
        agent, el.Task("ALE/Freeway-v5", "ram", observe="ram"), 20, **settings, **no_search
    )
    assert stage.path == {"fc1": "new", "fc2": "reuse", "fc3": "reuse", "fc4": "reuse"}
    assert agent.policy(pixel_task).values(observation).tolist() == original_values


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"obs_type": "ram"}, 'observe="pixels" or "ram"'),
        ({"repeat_action_probability": 2}, "cannot be 2"),
        ({"dificulty": 1}, "Did you mean 'difficulty'"),
        ({"noop_mx": 1}, "Did you mean 'noop_max'"),
    ],
)
def test_invalid_kwargs_raise_with_a_hint(kwargs, message):
    with pytest.raises(el.UsageError, match=message):
        make_freeway_ram_env(**kwargs)
