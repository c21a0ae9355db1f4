"""The policy that infers its task."""

import copy
import pickle
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from helpers import (
    create_agent,
    create_cue_task,
    create_quick_settings,
    learn_task,
    save_and_reload,
)
from probes import ClassificationEnv, Endless, Probe

import everlearn as el
from everlearn.agent import task_group
from everlearn.policies.env_model import StepSamples, fit_env_model
from everlearn.training import env_model_fitting

EPISODE_STEPS = 8
CONTINUOUS = Box(-1, 1, (1,))


class Cart(Probe):
    """A point mass that actions push. It raises for an action outside its space."""

    observation_space = Box(-np.inf, np.inf, (2,))

    def __init__(self, gravity=0.0, direction=1.0, start=0.0, actions=3, is_drawn=False):
        self.gravity, self.direction, self.start = gravity, direction, start
        self.action_space = Discrete(actions) if isinstance(actions, int) else actions
        self.is_drawn = is_drawn
        if is_drawn:
            self.observation_space = Box(0, 255, (12, 12, 1), np.uint8)

    def begin_episode(self):
        self.state = self.np_random.uniform(-0.1, 0.1, 2) + self.start

    def observe(self):
        if not self.is_drawn:
            return self.state.astype(np.float32)
        rows, columns = (np.exp(-((np.arange(12) - 5.5 - x) ** 2) / 4) for x in self.state)
        return (255 * np.outer(rows, columns)[..., None]).astype(np.uint8)

    def compute_outcome(self, action):
        assert self.action_space.contains(action)
        is_discrete = isinstance(self.action_space, Discrete)
        push = action - 1 if is_discrete else np.ravel(action)[0]
        self.state[1] += 0.3 * push - self.gravity
        self.state[0] += 0.2 * self.state[1]
        return float(self.direction * push), False


def create_cart_task(name, shift_actions=0, hide=(), memory="none", **kwargs):
    options = {"shift_actions": shift_actions, "hide": hide, "memory": memory}
    return el.Task(Cart, name, kwargs=kwargs, max_episode_steps=EPISODE_STEPS, **options)


def learn_tasks(*tasks, steps=240, **settings):
    agent = create_agent()
    for task in tasks:
        learn_task(agent, task, steps, **{"steps_per_update": 16, "n_step": 3} | settings)
    return agent


@cache
def get_cart_agent():
    """Return an agent that no test changes."""
    return learn_tasks(
        create_cart_task("plain"),
        create_cart_task("heavy", gravity=0.1),
        create_cart_task("shifted", shift_actions=1),
        create_cart_task("far", start=3.0),
        create_cue_task(size=3),
    )


@torch.no_grad()
def prefer_largest_action(agent, task):
    *_, bias = agent.method.networks[task.name].parameters()
    bias[0 if task.format.is_continuous else -1] = 1e3


def run_episode(policy, task, seed=0, has_reward=False, **reset_arguments):
    """Return the task that the policy chose at each step."""
    env, choices, reward, is_done = task.make_env(), [], None, False
    observation, _ = env.reset(seed=seed)
    policy.reset(**reset_arguments)
    while not is_done:
        action = policy(observation, reward=reward if has_reward else None)
        choices.append(policy.task)
        observation, reward, terminated, truncated, _ = env.step(action)
        is_done = terminated or truncated
    return choices


@pytest.mark.slow
def test_it_follows_changes_of_format_start_physics_and_actions():
    agent = get_cart_agent()
    policy = agent.policy()
    assert policy.task is None
    for seed, name in enumerate(["heavy", "shifted", "cue", "far", "plain", "heavy", "plain"]):
        choices = run_episode(policy, agent.task(name), seed)
        assert set(choices[0 if name in ("cue", "far") else 2 :]) == {name}
        assert policy.fits
        assert policy.belief[name] > 0.95
        assert list(policy.belief) == agent.tasks
        assert sum(policy.belief.values()) == pytest.approx(1)


def test_the_previous_episode_is_the_prior_of_the_next():
    agent = get_cart_agent()
    policy = agent.policy()
    for name in ("heavy", "shifted"):
        run_episode(policy, agent.task(name))
        assert set(run_episode(policy, agent.task(name), seed=1)) == {name}


def test_previous_action_gives_the_evidence():
    agent = get_cart_agent()
    policy, env = agent.policy(), agent.task("shifted").make_env()
    policy(env.reset(seed=0)[0])
    for action in (0, 2, 1, 1, 0):
        policy(env.step(action)[0], previous_action=action)
    assert (policy.task, policy.fits) == ("shifted", True)
    with pytest.raises(el.UsageError, match="previous_action is in no stored task's space"):
        policy(env.step(0)[0], previous_action=7)


def test_it_says_when_no_task_fits():
    agent = get_cart_agent()
    policy = agent.policy()
    with pytest.warns(el.UsageWarning, match="No stored task fits") as caught:
        run_episode(policy, create_cart_task("unknown", gravity=-0.45))
    assert (len(caught), policy.fits) == (1, False)
    run_episode(policy, agent.task("plain"))
    assert (policy.task, policy.fits) == ("plain", True)
    with pytest.raises(el.UsageError, match=r"No stored task fits .* \(5,\).*'cue' takes \(3,\)"):
        policy(np.zeros(5))
    with pytest.raises(el.UsageError, match="NaN"):
        policy(np.full(2, np.nan))


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize("settings", [{}, {"reward_scaling": "clip"}])
def test_tasks_that_differ_only_in_reward_need_the_reward(settings):
    tasks = [create_cart_task("right", direction=3.0), create_cart_task("left", direction=-3.0)]
    policy = learn_tasks(*tasks, **settings).policy()
    for task in (*tasks, *tasks):
        assert set(run_episode(policy, task, has_reward=True)[2:]) == {task.name}
        assert policy.fits
    assert run_episode(copy.deepcopy(policy), tasks[0]) == run_episode(policy, tasks[1])


def test_the_autoreset_steps_of_a_vector_env_are_no_transitions():
    def create_task(name, gravity):
        make_env = create_cart_task(name, gravity=gravity).make_env
        return el.Task(lambda: gym.vector.SyncVectorEnv([make_env] * 2), name)

    agent = learn_tasks(create_task("plain", 0.0), create_task("heavy", 0.1))
    for record in agent._registry.records.values():
        assert record.env_model.counts.tolist() == pytest.approx([240 * 8 / 9, 240 / 9], abs=3)
    agent.fit_env_model("plain", steps=300)
    policy = agent.policy()
    for name in ("heavy", "plain"):
        assert set(run_episode(policy, get_cart_agent().task(name))[2:]) == {name}


def test_reset_takes_the_last_reward_of_an_episode():
    tasks = [create_cue_task("plain"), create_cue_task("swapped", shift_actions=1)]
    policy = learn_tasks(*tasks, steps_per_update=4).policy()
    for task in (*tasks, *tasks):
        env, rewards = task.make_env(), []
        for seed in range(4):
            rewards.append(env.step(policy(env.reset(seed=seed)[0]))[1])
            policy.reset(reward=rewards[-1])
        assert (policy.task, rewards[1:]) == (task.name, [1, 1, 1])


def test_pixel_tasks_are_told_apart_by_their_dynamics():
    tasks = [create_cart_task(f"shift-{k}", shift_actions=k, is_drawn=True) for k in (0, 1)]
    policy = learn_tasks(*tasks, steps=400, steps_per_update=64).policy()
    for task in (*tasks, *tasks):
        assert set(run_episode(policy, task)[3:]) == {task.name}


@cache
def get_memory_agent():
    tasks = [
        create_cart_task(name, hide=[1], memory="reservoir", gravity=gravity, actions=CONTINUOUS)
        for name, gravity in (("light", 0.0), ("heavy", 0.4))
    ]
    return learn_tasks(*tasks, steps=320, steps_per_update=64)


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize("is_truncated", [False, True])
def test_memory_is_that_of_the_named_policy_after_a_switch(is_truncated, monkeypatch):
    agent = get_memory_agent()
    if is_truncated:
        monkeypatch.setattr(task_group, "_MAX_HISTORY_LENGTH", 1)
    policy, named, env = agent.policy(), agent.policy("heavy"), agent.task("heavy").make_env()
    run_episode(policy, agent.task("light"))
    policy.reset()
    (observation, _), previous_action, choices = env.reset(seed=3), None, []
    for _ in range(EPISODE_STEPS):
        action = policy(observation)
        expected = named(observation, previous_action)
        choices.append(policy.task)
        if policy.task == "heavy":
            assert action == pytest.approx(expected, abs=1e-5)
        observation, previous_action = env.step(action)[0], action
    assert (choices[0], set(choices[3:])) == ("light", {"heavy"})


@pytest.mark.parametrize("get_agent", [get_cart_agent, get_memory_agent])
def test_each_row_of_a_batch_acts_as_its_own_policy(get_agent):
    agent = get_agent()
    names = [*agent.tasks[:2], agent.tasks[1]]
    envs, singles = [agent.task(n).make_env() for n in names], [agent.policy() for _ in names]
    policy = agent.policy()
    observations = [env.reset(seed=row)[0] for row, env in enumerate(envs)]
    for step in range(7):
        if step == 3:
            names[0], envs[0] = names[1], agent.task(names[1]).make_env()
            observations[0] = envs[0].reset(seed=9)[0]
            policy.reset([0])
            singles[0].reset()
        actions = policy.act_batch(np.array(observations))
        expected = [single(o) for single, o in zip(singles, observations, strict=True)]
        np.testing.assert_allclose(actions, expected, atol=1e-5)
        assert policy.belief == [pytest.approx(single.belief, abs=1e-2) for single in singles]
        observations = [env.step(action)[0] for env, action in zip(envs, actions, strict=True)]
    assert (policy.task, policy.fits) == (names, [True] * 3)


@pytest.mark.parametrize(
    "spaces", [(3, 5), (CONTINUOUS, Box(-4, 4, (1,))), (MultiDiscrete([3]), MultiDiscrete([5]))]
)
def test_actions_stay_in_the_smaller_space_until_it_is_ruled_out(spaces):
    small, large = (create_cart_task(n, actions=s) for n, s in zip("ab", spaces, strict=True))
    agent = learn_tasks(small, large, steps=60)
    prefer_largest_action(agent, large)
    policy = agent.policy()

    def get_max_action(task, **reset_arguments):
        Probe.actions_taken.clear()
        run_episode(policy, task, **reset_arguments)
        return np.max(Probe.actions_taken)

    limit = 1 if spaces[0] is CONTINUOUS else 2
    assert get_max_action(large, action_space=large.make_env().action_space) > limit
    assert get_max_action(small) <= limit
    assert get_max_action(large) <= limit
    assert policy.task == "a"  # The envs behave alike, and it can use all its actions.
    restricted = agent.policy(action_space=small.make_env().action_space)
    run_episode(restricted, small)
    assert restricted.belief == {"a": 1, "b": 0}


def test_evidence_makes_the_larger_action_space_available():
    small, large = create_cart_task("small"), create_cart_task("large", actions=5, gravity=0.1)
    agent = learn_tasks(small, large)
    prefer_largest_action(agent, large)
    policy = agent.policy()
    Probe.actions_taken.clear()
    run_episode(policy, large)
    assert (Probe.actions_taken[0] <= 2, Probe.actions_taken[-1]) == (True, 4)
    assert run_episode(policy, small)[-1] == "small"


def test_spaces_without_a_common_action_need_the_action_space():
    tasks = [create_cart_task("discrete"), create_cart_task("real", actions=CONTINUOUS)]
    agent = learn_tasks(*tasks, steps=60)
    policy = agent.policy()
    with pytest.raises(el.UsageError, match=r"'discrete', 'real'.*Pass action_space="):
        policy(np.zeros(2))
    assert set(run_episode(policy, tasks[1], action_space=CONTINUOUS)) == {"real"}
    with pytest.raises(el.UsageError, match="No stored task has the action space Discrete"):
        agent.policy(action_space=Discrete(9))
    with pytest.raises(el.UsageError, match="action_space is for a policy that infers"):
        agent.policy("real", action_space=CONTINUOUS)


def test_structure_and_categories_select_the_task():
    vector = np.float32([0, 1])
    cases = {
        "few": (Discrete(2), [0, 1]),
        "many": (Discrete(90), [70, 80]),
        "pair": (Tuple([Discrete(2)] * 2), [(0, 1), (1, 0)]),
        "vector": (Box(0, 1, (2,)), [vector, 1 - vector]),
        "one key": (Dict(a=Discrete(2)), [{"a": 0}, {"a": 1}]),
        "two keys": (Dict(a=Discrete(2), b=Discrete(2)), [{"a": 0, "b": 0}, {"a": 1, "b": 0}]),
    }
    tasks = [
        el.Task(ClassificationEnv, name, kwargs={"space": space, "observations": observations})
        for name, (space, observations) in cases.items()
    ]
    policy = learn_tasks(*tasks, steps=24).policy()
    for task in tasks:
        assert run_episode(policy, task) == [task.name]
    policy({"a": 0, "mission": "text that no task reads"})
    assert policy.task == "one key"
    with pytest.raises(el.UsageError, match="No stored task fits"):
        policy(95)


def test_an_action_mask_is_obeyed():
    task = create_cue_task()
    policy = learn_tasks(task, steps=24).policy()
    assert [policy([1, 0], action_mask=mask) for mask in ([1, 0], [0, 1])] == [0, 1]
    with pytest.raises(el.UsageError, match="must hold 2 zeros and ones"):
        policy([1, 0], action_mask=[1, 0, 1])


def test_saving_dropping_and_a_short_revisit_keep_the_models(tmp_path):
    original = get_cart_agent()
    tasks = [original.task(name) for name in ("heavy", "plain", "shifted")]
    agent = save_and_reload(original, tmp_path)
    policies = [original.policy(), agent.policy()]
    for policy in policies:
        run_episode(policy, tasks[0])
    assert policies[0].belief == policies[1].belief
    model = agent._registry.records["heavy"].env_model
    learn_task(agent, tasks[0], 24)
    assert agent._registry.records["heavy"].env_model is model
    learn_task(agent, tasks[0], 240, steps_per_update=64)
    assert agent._registry.records["heavy"].env_model is not model
    agent.drop("plain")
    policy = save_and_reload(agent, tmp_path).policy()
    assert "plain" not in policy.belief
    assert [run_episode(policy, task)[-1] for task in tasks[::2]] == ["heavy", "shifted"]


def test_tasks_without_models_use_their_statistics_until_they_are_fitted(tmp_path):
    tasks = [get_cart_agent().task(name) for name in ("plain", "heavy", "shifted", "far")]
    agent = save_and_reload(get_cart_agent(), tmp_path)
    for record in agent._registry.records.values():
        record.env_model = None
    agent = save_and_reload(agent, tmp_path)
    assert run_episode(agent.policy(), tasks[3])[-1] == "far"
    digests = [agent.digest(task.name) for task in tasks]
    for task in tasks[:3]:
        agent.fit_env_model(task, steps=300)
    policy = agent.policy()
    assert [run_episode(policy, task)[-1] for task in tasks] == [task.name for task in tasks]
    assert digests == [agent.digest(task.name) for task in tasks]


def test_a_released_agent_infers_from_the_format():
    for path in sorted((Path(__file__).parent / "stored" / "format-1").rglob("agent.json")):
        agent = el.load(path.parent, "cpu")
        policy = agent.policy()
        for record in agent._registry.records.values():
            (entry,) = record.preprocessor.format.inputs
            policy.reset()
            observation = np.zeros(entry.env_shape, entry.dtype)
            assert policy(observation) == agent.policy(policy.task)(observation)
            assert policy.belief[record.name] > 0


def test_rewards_are_recovered_from_n_step_returns():
    rewards, lengths = np.array([3.0, -1, 0, 2, 5, 7]), np.array([3, 2, 1, 2, 2, 2])
    returns = np.array([2.5, -1, 0, 4.5, 8.5, 9])
    recover = env_model_fitting._recover_rewards
    # The last return includes a step that is not stored, so its episode's rewards are unknown.
    np.testing.assert_allclose(
        recover(returns, lengths, np.arange(6), 0.5), [3, -1, 0, *[np.nan] * 3]
    )
    returns[-1], lengths[-1] = 7, 1
    np.testing.assert_allclose(recover(returns, lengths, np.arange(6), 0.5), rewards)


def test_overlapping_calls_are_refused_and_copies_are_independent():
    agent = get_cart_agent()
    policy, task = agent.policy(), agent.task("heavy")
    has_started, may_finish = threading.Event(), threading.Event()

    class BlockingObservation:
        def __array__(self, dtype=None, copy=None):
            has_started.set()
            may_finish.wait(60)
            return np.float32([0, 0])

    with ThreadPoolExecutor(3) as pool:
        future = pool.submit(policy, BlockingObservation())
        try:
            assert has_started.wait(60)
            with pytest.raises(el.UsageError, match="Give each thread its own"):
                policy(np.zeros(2))
        finally:
            may_finish.set()
        future.result()
        copies = [copy.deepcopy(policy), pickle.loads(pickle.dumps(policy)), policy]
        results = list(pool.map(lambda own: (run_episode(own, task), own.belief), copies))
    assert results[0] == results[1] == results[2]


def test_it_needs_a_task_and_is_no_teacher():
    with pytest.raises(el.UsageError, match="no task to infer"):
        create_agent().policy()
    with pytest.raises(el.UsageError, match="task's name"):
        create_agent().learn(create_cart_task("new"), 5_000, teachers=[get_cart_agent().policy()])


def test_a_failure_in_fitting_keeps_the_stage(monkeypatch):
    def raise_error(*_):
        raise np.linalg.LinAlgError("Singular matrix")

    monkeypatch.setattr(env_model_fitting, "fit_env_model", raise_error)
    agent = create_agent()
    with pytest.warns(el.UsageWarning, match="stage is kept.*Singular matrix"):
        learn_task(agent, create_cart_task("warned"), 24)
    with warnings.catch_warnings(action="error", category=el.UsageWarning):
        learn_task(agent, create_cart_task("strict"), 24)
    assert agent.tasks == ["warned", "strict"]


def test_a_model_that_overflows_is_not_stored():
    task = create_cart_task("huge", direction=1e200)
    with pytest.warns(el.UsageWarning, match="stage is kept"):
        agent = learn_tasks(task, steps=60, reward_scaling="none", learning_starts=59)
    policy = agent.policy()
    run_episode(policy, task, has_reward=True)
    assert policy.belief == {"huge": 1}


def test_a_non_finite_model_is_refused():
    values = np.random.default_rng(0).normal(size=(32, 1))
    samples = StepSamples(values * np.inf, values, values, values, values[:, 0], values[:, 0] > 0)
    with pytest.raises(FloatingPointError):
        fit_env_model(samples, np.inf)


def test_a_cached_stage_keeps_a_refitted_model(tmp_path):
    for should_refit in (False, True):
        agent = create_agent()
        agent.learn(create_cart_task("old"), 40, create_quick_settings(), checkpoints=tmp_path)
        if should_refit:
            agent.fit_env_model("old", steps=100)
        agent.learn(create_cart_task("new"), 40, create_quick_settings(), checkpoints=tmp_path)
    assert [record.env_model.counts[0] for record in agent._registry.records.values()] == [100, 40]


def test_a_list_is_an_array_or_a_tuple():
    cases = {
        "vector": (Box(0, 1, (2,)), [np.float32([0.2, 0.5]), np.float32([0.5, 0.2])]),
        "pair": (Tuple([Discrete(9)] * 2), [(7, 8), (8, 7)]),
        "single": (Tuple([Discrete(9)]), [(7,), (8,)]),
    }
    tasks = [
        el.Task(ClassificationEnv, name, kwargs={"space": space, "observations": observations})
        for name, (space, observations) in cases.items()
    ]
    policy = learn_tasks(*tasks, steps=24).policy()
    for name, (_, observations) in cases.items():
        for observation in (observations[0], np.array(observations[0]).tolist()):
            policy.reset()
            policy(observation)
            assert (policy.task, policy.belief["single"] > 0) == (name, name == "single")


@pytest.mark.parametrize(("first_changed_step", "expected_fits"), [(0, False), (90, True)])
def test_late_rewards_weigh_less_in_fits(first_changed_step, expected_fits):
    task = el.Task(Endless, max_episode_steps=130)
    policy, env = learn_tasks(task, steps=600, steps_per_update=200).policy(), task.make_env()
    policy(env.reset(seed=0)[0])
    with warnings.catch_warnings(action="ignore", category=el.UsageWarning):
        for step in range(129):
            observation, reward, *_ = env.step(0)
            policy(observation, 0, reward + 5 * (step >= first_changed_step))
    assert policy.fits == expected_fits
