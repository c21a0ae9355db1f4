"""Vector envs in every autoreset mode, natively batched ones, and Stable-Baselines3's VecEnv."""

import os
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit
from helpers import (
    RecordingMethod,
    create_agent,
    create_method_settings,
    create_quick_settings,
    create_trained_agent,
    learn_task,
    run_episode,
    save_and_reload,
)
from probes import Corridor, Drift, MaskedRoomsEnv, Steer
from simulator_probes import Chain, ListVecEnv, NativeVectorEnv

import everlearn as el
from everlearn.envs.vector_batch import create_local_env

SIZE = 3


def create_sync_env(create_env, size, mode):
    return SyncVectorEnv([create_env] * size, autoreset_mode=mode)


SYNC_KINDS = {f"sync {mode.value}": partial(create_sync_env, mode=mode) for mode in AutoresetMode}
KINDS = {
    **SYNC_KINDS,
    **{f"native {mode.value}": partial(NativeVectorEnv, mode=mode) for mode in AutoresetMode},
    "VecEnv": ListVecEnv,
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def create_vector_task(kind, create_env, **arguments):
    return el.Task(partial(KINDS[kind], create_env, SIZE), "task", **arguments)


def learn_values(task, steps, **settings):
    agent = create_trained_agent(task, steps, envs=SIZE, steps_per_update=3, **settings)
    return run_episode(agent.policy(task), task)[0]


@each_kind
@pytest.mark.sampled(stride=10)
def test_a_time_limit_does_not_end_the_return(kind):
    task = create_vector_task(kind, lambda: TimeLimit(Chain(), 3))
    values = learn_values(task, 750, n_step=5, target_period=3)
    assert values == pytest.approx(np.full((3, 2), 10), abs=0.1)


@each_kind
@pytest.mark.sampled(stride=10)
def test_an_autoreset_step_is_no_transition(kind):
    values = learn_values(create_vector_task(kind, partial(Chain, 3)), 450, priority_exponent=0.6)
    assert values == pytest.approx(np.array([[2.71] * 2, [1.9] * 2, [1] * 2]), abs=0.05)


@pytest.mark.sampled(stride=3)
@each_kind
@pytest.mark.parametrize("limits_task", [False, True], ids=["env limit", "task limit"])
def test_replay_holds_only_real_transitions(kind, limits_task):
    agent = create_agent(RecordingMethod)
    if limits_task:
        task = create_vector_task(kind, partial(Corridor, 5), max_episode_steps=3)
    else:
        task = create_vector_task(kind, lambda: TimeLimit(Corridor(5), 3))
    learn_task(agent, task, 45, envs=4, reward_scaling="none", steps_per_update=50)
    batch = agent.method.batch
    times = [x["observation"].argmax(1).tolist() for x in (batch.inputs, batch.next_inputs)]
    assert set(zip(*times, strict=True)) == {(0, 1), (1, 2), (2, 3)}
    assert batch.returns.unique().tolist() == [1]


def test_an_autoreset_step_adds_no_reward_value_and_no_return():
    envs = create_local_env(create_vector_task("native NextStep", partial(Chain, 2)), SIZE)
    envs.reset_envs([range(9)] * SIZE)
    steps = []
    for _ in range(5):
        envs.send_actions(np.zeros(SIZE, int))
        steps.append(envs.receive_step())
    assert [step.autoreset_mask is not None for step in steps] == [0, 0, 1, 0, 0]
    assert {reward for step in steps for reward in step.rewards} == {1}
    assert [(e.score, e.length) for e in steps[-1].finished_episodes] == [(2, 2)] * SIZE


def test_memory_restarts_after_an_autoreset_step():
    agent = create_agent(RecordingMethod)
    task = create_vector_task("native NextStep", partial(Chain, 3), memory="reservoir")
    learn_task(agent, task, 24, envs=SIZE, reward_scaling="none", reservoir={"sees_action": False})
    batch = agent.method.batch
    assert batch.returns.unique().tolist() == [1]
    assert {len(x.round(decimals=4).unique(dim=0)) for x in batch.inputs.values()} == {3}


@pytest.mark.sampled(stride=3)
@pytest.mark.parametrize("kind", SYNC_KINDS)
def test_seeded_sub_envs_learn_the_weights_of_single_envs(kind):
    arguments = {"hide": [1], "shift_actions": 1, "memory": "reservoir", "max_episode_steps": 6}
    results = []
    for task in (create_vector_task(kind, Drift, **arguments), el.Task(Drift, "task", **arguments)):
        agent = create_agent()
        stage = learn_task(agent, task, 62, envs=4, eval_every=30, epsilon_end=0.3)
        results.append((agent.digest("task"), stage.curve))
    assert results[0] == results[1]


@each_kind
@pytest.mark.sampled(stride=10)
def test_evaluation_plays_the_episodes_of_the_single_env(kind, tmp_path):
    create_env = partial(Steer, actions=())
    task = create_vector_task(kind, create_env, discretize=3)
    agent = create_agent("grow")
    agent.learn(task, 60, create_method_settings("grow", envs=SIZE))
    policy, single_task = agent.policy("task"), el.Task(create_env, discretize=3)
    expected = [run_episode(policy, single_task, seed)[1] for seed in range(2, 22)]
    assert save_and_reload(agent, tmp_path).evaluate(task, 20, seed=2).returns == expected
    assert run_episode(policy, task, 2)[1] == expected[0]


@each_kind
def test_idle_sub_envs_respect_their_action_masks(kind):
    task = create_vector_task(kind, MaskedRoomsEnv, action_mask=True)
    assert len(create_trained_agent(task, 40).evaluate(task, 4).returns) == 4


class TupleMaskEnv(gym.Env):
    """Requires both parts of its action to be the one option that its mask allows."""

    observation_space = gym.spaces.Discrete(3)
    action_space = gym.spaces.Tuple([gym.spaces.Discrete(3)] * 2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.option = int(self.np_random.integers(3))
        return self.option, {"action_mask": (np.arange(3) == self.option,) * 2}

    def step(self, action):
        assert tuple(action) == (self.option,) * 2
        observation, info = self.reset()
        return observation, 1.0, False, False, info


@pytest.mark.parametrize("kind", ["sync NextStep", "VecEnv"])
def test_each_sub_env_gets_its_own_valid_tuple_action(kind):
    task = create_vector_task(kind, lambda: TimeLimit(TupleMaskEnv(), 3), action_mask=True)
    assert create_trained_agent(task, 40).evaluate(task, 4).returns == [3] * 4


def test_frozen_observation_statistics_are_accepted():
    def create_env():
        env = gym.wrappers.vector.NormalizeObservation(SyncVectorEnv([partial(Chain, 3)] * SIZE))
        env.update_running_mean = False
        return env

    task = el.Task(create_env)
    assert create_trained_agent(task, 40).evaluate(task, 4).returns == [3] * 4


@pytest.mark.parametrize("kind", ["sync NextStep", "native NextStep", "VecEnv"])
@pytest.mark.sampled(stride=4)
def test_an_interrupted_stage_resumes(kind, tmp_path):
    class Interrupt(el.Callback):
        def handle_episode_end(self, step_count, *arguments):
            if step_count > 30:
                os.kill(os.getpid(), 2)

    def learn_stage(**arguments):
        agent, task = create_agent(), create_vector_task(kind, Drift, memory="reservoir")
        stage = agent.learn(task, 75, create_quick_settings(envs=SIZE), **arguments)
        return stage.steps, kind in SYNC_KINDS and agent.digest("task")

    with pytest.raises(KeyboardInterrupt):
        learn_stage(checkpoints=tmp_path, callbacks=[Interrupt()])
    assert learn_stage(checkpoints=tmp_path) == learn_stage()


def test_a_teacher_guides_a_natively_batched_env():
    agent, task = create_agent(), create_vector_task("native NextStep", Steer, hide=[0])
    teachers = [lambda observation: 2 * int(observation[0] > 0)]
    agent.learn(task, 240, create_quick_settings(envs=SIZE), teachers=teachers)
    assert agent.evaluate("task", 3).mean == 5


def test_envs_defaults_to_the_size_and_the_time_limit_is_found():
    task = el.Task(lambda: gym.make_vec("CartPole-v1", 8), "pole")
    stage = create_agent().learn(task, 80, {"cores": 1, "eval_every": 0})
    assert (stage.settings["envs"], stage.steps, task.format.step_limit) == (8, 80, 500)
    assert el.Task(lambda: gym.make_vec("MountainCar-v0", 2)).format.step_limit == 200


@pytest.mark.parametrize(
    "create_env",
    [
        lambda: gym.wrappers.vector.NormalizeReward(gym.make_vec("CartPole-v1", 2)),
        lambda: ListVecEnv(lambda: gym.wrappers.NormalizeObservation(Drift()), 2),
    ],
)
def test_running_statistics_are_refused(create_env):
    with pytest.raises(el.UsageError, match="running statistics"):
        create_trained_agent(el.Task(create_env))


def test_a_prebuilt_vector_env_is_never_used_twice_at_once():
    env = SyncVectorEnv([Drift] * SIZE)
    task = el.Task(lambda: env, "task")
    with pytest.raises(el.UsageError, match="same vector env twice"):
        create_trained_agent(task, eval_every=30)
    assert len(learn_task(create_agent(), task, envs=1, eval_every=30).curve) == 3
    assert not env.closed
