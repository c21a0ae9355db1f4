"""Envs with state outside the episode seed: global generators, sequences, statistics, instances."""

import random
import warnings
from functools import partial
from itertools import cycle
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from gymnasium.wrappers import NormalizeObservation, NormalizeReward
from helpers import (
    create_agent,
    create_quick_settings,
    create_trained_agent,
    learn_task,
    run_episode,
    save_and_reload,
)
from probes import (
    Corridor,
    Drift,
    Endless,
    FixedMaskEnv,
    MaskedRoomsEnv,
    Probe,
    RandomRewardEnv,
    Simulator,
)

import everlearn as el
from everlearn.envs.batched import SerialEnv
from everlearn.envs.isolation.probing import EnvTraits, probe_env
from everlearn.training import config

SAMPLERS = {
    "numpy": np.random.normal,
    "random": partial(random.gauss, 0, 1),
    "torch": lambda: torch.randn(()).item(),
}
CURVE_SETTINGS = {"eval_every": 20, "eval_episodes": 3}


def seed_global_generators(seed):
    np.random.seed(seed)
    random.seed(seed)
    torch.manual_seed(seed)


def sample_global_generators():
    return [sample() for sample in SAMPLERS.values()]


class GlobalNoise(Probe):
    """Draws from a global generator in __init__, and at the episode steps in `draw_times`."""

    observation_space = Box(-9, 9, (2,))
    interrupt_at = None

    def __init__(self, library, draw_times):
        self.sample, self.draw_times = SAMPLERS[library], draw_times
        self.bias = self.sample()

    def observe(self):
        self.noise = self.sample() if self.step_count in self.draw_times else 0.0
        return np.float32([self.noise, self.bias])

    def compute_outcome(self, action):
        if len(Probe.actions_taken) == GlobalNoise.interrupt_at:
            raise KeyboardInterrupt
        return self.noise + self.bias, self.step_count == 6


def make_noise_task(library, draw_times=(0, 1, 2, 3, 4, 5)):
    return el.Task(GlobalNoise, kwargs={"library": library, "draw_times": draw_times})


def play_episode(env, seed, length):
    env.reset(seed=seed)
    return sum(env.step(0)[1] for _ in range(length))


@pytest.mark.parametrize("library", SAMPLERS)
@pytest.mark.parametrize("draw_times", [(), (0,), (5,), (0, 1, 2, 3, 4)], ids=str)
def test_episode_equals_that_of_the_plain_env_with_seeded_globals(library, draw_times):
    seed_global_generators(0)
    env, expected = GlobalNoise(library, draw_times), []
    for seed in range(5):
        seed_global_generators(seed)
        expected.append(play_episode(env, seed, 6))
    assert create_trained_agent(make_noise_task(library, draw_times), 22).evaluate(
        "GlobalNoise", 5
    ).returns == (pytest.approx(expected))


@pytest.mark.parametrize("library", SAMPLERS)
def test_weights_depend_on_neither_the_global_state_nor_the_curve(library):
    digests = set()
    for global_seed, settings in [(1, {}), (2, CURVE_SETTINGS)]:
        seed_global_generators(global_seed)
        digests.add(
            create_trained_agent(make_noise_task(library), **settings).digest("GlobalNoise")
        )
    assert len(digests) == 1


@pytest.mark.parametrize("library", SAMPLERS)
def test_the_callers_global_state_is_preserved(library):
    seed_global_generators(7)
    expected = [sample_global_generators() for _ in range(3)][1:]
    seed_global_generators(7)
    sample_global_generators()  # Leaves a cached Gaussian sample in NumPy and in `random`.
    agent = create_trained_agent(make_noise_task(library), **CURVE_SETTINGS)
    agent.evaluate("GlobalNoise")
    agent.task("GlobalNoise").make_env()
    assert [sample_global_generators() for _ in range(2)] == expected


@pytest.mark.parametrize("library", SAMPLERS)
def test_make_env_constructs_the_env_that_training_uses(library):
    task = make_noise_task(library)
    assert task.make_env().bias == task.make_isolated_env().unwrapped.bias


class BulkNoise(Endless):
    """Draws `action` words from each generator, so that the state arrays are regenerated."""

    def compute_outcome(self, action):
        words = [random.getrandbits(32 * action), np.random.bytes(4 * action)]
        return [*words, torch.rand(action).tolist(), *sample_global_generators()], False


def test_interleaved_envs_and_their_caller_each_continue_their_own_sequence():
    word_counts, expected = (1, 0, 623, 624, 700), []
    for seed in range(3):
        env = BulkNoise()
        env.reset(seed=seed)
        seed_global_generators(seed)
        expected.append([env.step(count)[1] for count in word_counts])
    envs = [el.Task(BulkNoise).make_isolated_env() for _ in range(2)] + [BulkNoise()]
    seed_global_generators(2)
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    for count, *rewards in zip(word_counts, *expected, strict=True):
        assert [env.step(count)[1] for env in envs] == rewards


@pytest.mark.sampled(stride=3)
@pytest.mark.parametrize("library", SAMPLERS)
def test_resuming_is_exact_with_global_generators(library, tmp_path, monkeypatch, actions_taken):
    monkeypatch.setattr(GlobalNoise, "interrupt_at", 43)
    task, agent = make_noise_task(library), create_agent()
    with pytest.raises(KeyboardInterrupt):
        create_agent().learn(
            task, 60, create_quick_settings(), checkpoints=el.Checkpointing(tmp_path, every=1e-9)
        )
    agent.learn(task, 60, create_quick_settings(), checkpoints=tmp_path)
    assert len(actions_taken) < 43 + 60
    assert agent.digest(task.name) == create_trained_agent(task).digest(task.name)


class Scenarios(Endless):
    """Cycles through scenarios. The index is the final reward, and observed if `is_visible`."""

    observation_space = Box(0, 99, (1,))

    def __init__(self, count=40, length=2, is_visible=True):
        self.count, self.length, self.is_visible, self.index = count, length, is_visible, -1

    def begin_episode(self):
        self.index = (self.index + 1) % self.count

    def observe(self):
        return np.float32([self.index * self.is_visible])

    def compute_outcome(self, action):
        terminated = self.step_count == self.length
        return float(self.index * terminated), terminated


class PrivateGenerator(Endless):
    """Draws from its own generator in an episode's last step only."""

    def __init__(self, length=2):
        self.generator, self.length = np.random.default_rng(0), length

    def compute_outcome(self, action):
        terminated = self.step_count == self.length
        return self.generator.random() if terminated else 0.0, terminated


class RewardIterator(Endless):
    def __init__(self, length=2):
        self.rewards, self.length = cycle(range(100)), length

    def compute_outcome(self, action):
        return float(next(self.rewards)), self.step_count == self.length


class DataCursor(Endless):
    """Continues reading its data at the row where the previous episode ended."""

    def __init__(self, length=2):
        self.row, self.length = 0, length

    def compute_outcome(self, action):
        self.row += 1
        return float(self.row), self.step_count == self.length


SEED_IGNORING_ENVS = [
    (DataCursor, {"length": 2}),
    (Scenarios, {"length": 2}),
    (Scenarios, {"length": 40, "is_visible": False}),
    (PrivateGenerator, {"length": 2}),
    (PrivateGenerator, {"length": 40}),
    (RewardIterator, {"length": 2}),
]


@pytest.mark.sampled(stride=3)
@pytest.mark.parametrize(("env_class", "kwargs"), SEED_IGNORING_ENVS)
def test_evaluation_of_a_seed_ignoring_env_equals_sequential_episodes(env_class, kwargs, tmp_path):
    env, task, agent = env_class(**kwargs), el.Task(env_class, kwargs=kwargs), create_agent()
    expected = [play_episode(env, seed, env.length) for seed in range(10)]
    curve = learn_task(agent, task, 40, **CURVE_SETTINGS).curve
    assert len(set(expected)) == 10
    assert agent.evaluate(task).returns == expected
    assert (
        save_and_reload(agent, tmp_path).evaluate(el.Task(env_class, kwargs=kwargs)).returns
        == expected
    )
    assert [score for _, score in curve] == pytest.approx([np.mean(expected[:3])] * 3)


def collect_training_scores(task, steps, envs, monkeypatch):
    scores, receive_step = [], SerialEnv.receive_step

    def record_scores(self):
        step = receive_step(self)
        scores.extend((episode.env, episode.score) for episode in step.finished_episodes)
        return step

    monkeypatch.setattr(SerialEnv, "receive_step", record_scores)
    create_trained_agent(task, steps, envs=envs)
    return scores


def test_training_instances_play_each_scenario_once(monkeypatch):
    scores = collect_training_scores(el.Task(Scenarios), 80, 4, monkeypatch)
    assert sorted(score for _, score in scores) == list(range(40))


def test_no_training_instance_is_pinned_to_one_scenario(monkeypatch):
    scores = collect_training_scores(el.Task(Scenarios, kwargs={"count": 4}), 160, 4, monkeypatch)
    assert len(set(scores)) == 4 * 4


@pytest.mark.parametrize("env_class", [PrivateGenerator, RewardIterator])
def test_training_instances_start_at_different_positions(env_class, monkeypatch):
    scores = collect_training_scores(el.Task(env_class), 24, 4, monkeypatch)
    assert len({score for _, score in scores[:4]}) == 4


@pytest.mark.parametrize("env_class", [Corridor, Drift, RandomRewardEnv, Simulator])
def test_envs_that_honour_the_seed_have_no_traits(env_class, open_simulators):
    assert el.Task(env_class).traits == EnvTraits()
    assert not open_simulators


@pytest.mark.parametrize("env_class", [Corridor, Drift, RandomRewardEnv])
def test_the_probe_takes_no_step_if_resets_show_no_unseeded_state(env_class, actions_taken):
    assert probe_env(el.Task(env_class).make_isolated_env, False) == EnvTraits()
    assert not actions_taken


class PassThrough(gym.Wrapper):
    pass


def test_the_probe_takes_only_allowed_actions(actions_taken):
    assert probe_env(lambda: PassThrough(MaskedRoomsEnv()), True) == EnvTraits()
    for space, mask, allowed in [
        (Discrete(3, start=5), [0, 0, 1], 7),
        (MultiDiscrete([2, 2]), [0, 1, 1, 0], [1, 0]),
    ]:
        actions_taken.clear()
        kwargs = {"space": space, "targets": [allowed], "mask": mask}
        assert (
            probe_env(lambda kwargs=kwargs: PassThrough(FixedMaskEnv(**kwargs)), True)
            == EnvTraits()
        )
        assert np.unique(actions_taken, axis=0).tolist() == [allowed]


class CenteredObservation(gym.ObservationWrapper):
    total, count = 0.0, 0

    def observation(self, observation):
        self.total, self.count = self.total + observation, self.count + 1
        return observation - self.total / self.count


class ScaledReward(gym.RewardWrapper):
    scale = 1.0

    def reward(self, reward):
        self.scale += 0.01 * (abs(reward) - self.scale)
        return reward / self.scale


class AnnealedBonus(gym.RewardWrapper):
    bonus = 1.0

    def reward(self, reward):
        self.bonus *= 0.99
        return reward + self.bonus


@pytest.mark.parametrize(
    "wrapper", [NormalizeObservation, NormalizeReward, CenteredObservation, ScaledReward]
)
def test_running_statistics_are_refused_before_training(wrapper):
    agent = create_agent()
    with pytest.raises(el.UsageError, match=f"{wrapper.__name__}.*everlearn normalises"):
        learn_task(agent, el.Task(lambda: wrapper(Drift())))
    assert agent.tasks == []


def make_frozen_env():
    env = NormalizeObservation(Drift())
    env.update_running_mean = False
    return env


@pytest.mark.parametrize(
    "factory",
    [make_frozen_env, lambda: AnnealedBonus(Drift()), lambda: PassThrough(Scenarios())],
    ids=["frozen", "schedule", "scenarios"],
)
def test_other_wrappers_are_accepted(factory):
    assert learn_task(create_agent(), el.Task(factory), 22).steps == 22


def test_an_agent_saved_with_running_statistics_loads_and_acts(tmp_path, monkeypatch):
    task = el.Task(lambda: NormalizeObservation(Drift()), "normalized")
    with monkeypatch.context() as patch:
        patch.setattr(config, "_require_no_running_statistics", lambda task: None)
        agent = create_trained_agent(task, 22)
    loaded = save_and_reload(agent, tmp_path)
    assert loaded.evaluate(task) == agent.evaluate(task)
    assert run_episode(loaded.policy(task), task)[1] == run_episode(agent.policy(task), task)[1]


def test_a_prebuilt_env_is_learned_and_left_open(open_simulators):
    env, agent = Simulator(), create_agent()
    task = el.Task(lambda: env, "prebuilt")
    with pytest.raises(el.UsageError, match=r"new env.*envs = 1"):
        learn_task(agent, task)
    curve = learn_task(agent, task, envs=1, **CURVE_SETTINGS).curve
    assert curve[-1] == (60, agent.evaluate(task, 3).mean)
    assert open_simulators == [env]
    env.close()


def test_a_prebuilt_env_in_a_keyword_default_is_left_open(open_simulators):
    env = Simulator()
    el.Task(lambda *, prebuilt_env=env: prebuilt_env).make_isolated_env().close()
    assert open_simulators == [env]


class FinalClose(Drift):
    is_closed = False

    def compute_outcome(self, action):
        if self.is_closed:
            raise ConnectionError("closed")
        return super().compute_outcome(action)

    def close(self):
        self.is_closed = True


def test_a_closed_env_that_is_returned_again_is_a_usage_error():
    holder = SimpleNamespace(env=FinalClose())
    with pytest.raises(el.UsageError, match="must make a new env"):
        create_trained_agent(el.Task(lambda: holder.env), envs=1)


@pytest.mark.parametrize("envs", [1, 2])
@pytest.mark.slow
def test_the_curve_of_a_never_ending_env_costs_two_bounded_points(envs, actions_taken):
    task = el.Task(Endless)
    with warnings.catch_warnings(record=True, action="always") as caught:
        stage = learn_task(create_agent(), task, 100, envs=envs, eval_every=5, eval_episodes=5)
    assert stage.curve == [(0, 1_000), (100, 1_000)]
    assert len(actions_taken) == 100 + 2 * 5 * 1_000
    assert "the learning curve cut episodes at 1,000 steps" in str(caught[0].message)
