"""Hindsight relabelling, and success at the last step."""

from typing import NamedTuple

import numpy as np
import pytest
from goal_probes import BitFlipping, Conveyor, PointReacher, create_goal_space
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.wrappers import TransformObservation, TransformReward
from helpers import (
    ALL_METHODS,
    collect_policy_outputs,
    create_agent,
    create_cue_task,
    create_method_settings,
    create_quick_settings,
    learn_task,
    save_and_reload,
)

import everlearn as el
from everlearn.training.sampler import BatchSampler

BITS = el.Task(BitFlipping, "bits", kwargs={"size": 3}, max_episode_steps=5)
POINT = el.Task(PointReacher, "point", kwargs={"size": 2}, max_episode_steps=10)


class Row(NamedTuple):
    position: float
    next_position: float
    goal: float
    action: int
    reward: float
    discount: float


@pytest.fixture
def sample_rows(monkeypatch):
    """Return a function that trains on a `Conveyor`, and returns a large final training sample."""
    samplers, initialize = [], BatchSampler.__init__

    def initialize_and_record(self, *arguments):
        initialize(self, *arguments)
        samplers.append(self)

    def train_and_sample(env, steps=48, agent=None, **settings):
        settings = {"gamma": 0.5, "reward_scaling": "none", "learning_starts": 10} | settings
        learn_task(agent or create_agent(), env, steps, **settings)
        samplers[-1]._actor.active_seeds = [0]
        sample = samplers[-1].sample_transitions(3_000, 1.0)
        goals = sample.observations["desired_goal"]
        assert (goals == sample.next_observations["desired_goal"]).all()
        columns = (
            sample.observations["achieved_goal"],
            sample.next_observations["achieved_goal"],
            goals,
            sample.actions,
            sample.returns,
            sample.discounts,
        )
        return list(map(Row, *(column.reshape(3_000, -1)[:, 0].tolist() for column in columns)))

    monkeypatch.setattr(BatchSampler, "__init__", initialize_and_record)
    return train_and_sample


def create_conveyor_task(env=Conveyor, **kwargs):
    return el.Task(env, "conveyor", kwargs=kwargs)


def list_expected_rows(goal_reward=1.0, cost=0.25, is_terminal=lambda position, goal: False):
    """Return every relabelled step of a `Conveyor` of length 4."""
    return {
        Row(
            position - 1,
            position,
            goal,
            action,
            goal_reward * (position == goal) - cost * action,
            0.0 if is_terminal(position, goal) else 0.5,
        )
        for position in range(1, 5)
        for goal in range(position, 5)
        for action in (0, 1)
    }


def select_relabeled(rows):
    return {row for row in rows if row.goal != 50}


class BatchOnlyConveyor(Conveyor):
    def compute_reward(self, achieved_goal, desired_goal, info):
        costs = np.array([entry["cost"] for entry in info])
        return (achieved_goal == desired_goal).all(axis=1) - costs


class CostInStepConveyor(Conveyor):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return float(achieved_goal[0] == desired_goal[0])


class AbstractTerminationConveyor(Conveyor):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        raise NotImplementedError


class TerminatingConveyor(Conveyor):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(achieved_goal[0] == desired_goal[0])


@pytest.mark.parametrize(
    "env", [Conveyor, BatchOnlyConveyor, CostInStepConveyor, AbstractTerminationConveyor]
)
def test_relabeled_steps_have_a_future_goal_and_its_reward(sample_rows, env):
    rows = sample_rows(create_conveyor_task(env))
    assert select_relabeled(rows) == list_expected_rows()
    assert np.mean([row.goal != 50 for row in rows]) == pytest.approx(0.8, abs=0.03)
    assert all(row.reward == -0.25 * row.action for row in rows if row.goal == 50)


@pytest.mark.parametrize("share", [0.0, 0.3, 1.0])
def test_hindsight_share_sets_the_relabeled_fraction(sample_rows, share):
    rows = sample_rows(create_conveyor_task(), hindsight_share=share)
    assert np.mean([row.goal != 50 for row in rows]) == pytest.approx(share, abs=0.03)


def test_only_original_transitions_have_n_step_returns(sample_rows):
    rows = sample_rows(create_conveyor_task(), n_step=3, priority_exponent=0.5)
    assert select_relabeled(rows) == list_expected_rows()
    original = {(row.position, row.next_position, row.discount) for row in rows if row.goal == 50}
    assert original == {(0, 3, 0.125), (1, 4, 0.125), (2, 4, 0.25), (3, 4, 0.5)}


def test_reward_wrappers_and_clipping_apply_to_relabeled_rewards(sample_rows):
    task = create_conveyor_task(lambda: TransformReward(Conveyor(cost=0), lambda r: 8 * r))
    assert select_relabeled(sample_rows(task)) == list_expected_rows(8, cost=0)
    clipped_rows = sample_rows(task, reward_scaling="clip")
    assert select_relabeled(clipped_rows) == list_expected_rows(1, cost=0)


def test_reward_scale_follows_relabeled_rewards(sample_rows):
    task = create_conveyor_task(lambda: TransformReward(Conveyor(cost=0), lambda r: 1e4 * r))
    rewards = {row.reward for row in sample_rows(task, reward_scaling="fitted")}
    assert len(rewards) == 2
    assert 0.5 < max(rewards) <= 1


def test_compute_terminated_ends_relabeled_steps(sample_rows):
    task = create_conveyor_task(TerminatingConveyor)
    is_terminal = lambda position, goal: position == goal  # noqa: E731
    assert select_relabeled(sample_rows(task)) == list_expected_rows(is_terminal=is_terminal)
    rows = sample_rows(task, termination_reward=3.0)
    assert select_relabeled(rows) == list_expected_rows(3, 0, is_terminal)


def test_termination_at_the_goal_is_inferred(sample_rows):
    rows = sample_rows(create_conveyor_task(goal=4, terminates_at=4), hindsight_share=1.0)
    discounts = {(row.position + 1 == row.goal, row.discount) for row in rows}
    assert discounts == {(True, 0.0), (False, 0.5)}
    assert {row.goal for row in rows} == {1, 2, 3, 4}


def test_termination_away_from_the_goal_is_kept_and_not_generalized(sample_rows):
    rows = sample_rows(create_conveyor_task(terminates_at=4))
    discounts = {(row.position, row.discount) for row in select_relabeled(rows)}
    assert discounts == {(0, 0.5), (1, 0.5), (2, 0.5), (3, 0.0)}


def test_termination_threshold_of_a_dense_reward_is_inferred(sample_rows):
    class DenseConveyor(Conveyor):
        def compute_reward(self, achieved_goal, desired_goal, info):
            return -abs(achieved_goal[0] - desired_goal[0])

        def step(self, action):
            observation, _, *result = super().step(action)
            return observation, -abs(self.position[0] - self.goal), *result

    task = create_conveyor_task(DenseConveyor, goal=5, terminates_at=4)
    rows = sample_rows(task, hindsight_share=1.0)
    outcomes = {(row.reward, row.discount) for row in rows}
    assert outcomes == {(0, 0.0), (-1, 0.0), (-2, 0.5), (-3, 0.5)}


def test_a_reward_that_ignores_the_goal_arguments_is_not_relabeled(sample_rows):
    class InfoOnlyConveyor(Conveyor):
        def compute_reward(self, achieved_goal, desired_goal, info):
            return float(info["is_success"])

    assert not select_relabeled(sample_rows(create_conveyor_task(InfoOnlyConveyor)))


def test_an_unfinished_episode_is_relabeled_in_segments(sample_rows, monkeypatch):
    monkeypatch.setattr("everlearn.envs.goals._MAX_SEGMENT_LENGTH", 16)
    task = create_conveyor_task(length=99)
    rows = select_relabeled(sample_rows(task, steps=27, envs=1))
    assert {row.position for row in rows} == set(range(24))
    for row in rows:
        assert row.next_position <= row.goal <= (16 if row.position < 16 else 24)
        assert row.reward == (row.next_position == row.goal) - 0.25 * row.action


@pytest.mark.parametrize("replay_size", [4, 14])
def test_overwritten_rows_lose_their_goals(sample_rows, replay_size):
    rows = sample_rows(create_conveyor_task(), steps=44, replay_size=replay_size)
    assert select_relabeled(rows) <= list_expected_rows()
    assert bool(select_relabeled(rows)) == (replay_size > 4)


def test_retained_transitions_keep_their_goals(sample_rows):
    agent, task = create_agent(), create_conveyor_task(goal=4, terminates_at=4)
    settings = {"continuation_megabytes": 1, "agent": agent}
    sample_rows(task, steps=60, envs=2, **settings)
    rows = sample_rows(task, steps=7, envs=7, learning_starts=0, **settings)  # No episode ends.
    assert {row.goal for row in rows} == {1, 2, 3, 4}
    for row in rows:
        is_success = row.position + 1 == row.goal
        assert row.position < row.goal
        assert (row.reward, row.discount) == (
            is_success - 0.25 * row.action,
            0.5 * (not is_success),
        )


def test_a_single_instance_simulator_is_never_opened_twice(sample_rows):
    class ExclusiveConveyor(Conveyor):
        open_envs = set()  # noqa: RUF012

        def __init__(self):
            super().__init__()
            assert not self.open_envs
            self.open_envs.add(self)

        def compute_reward(self, *arguments):
            assert self in self.open_envs
            return super().compute_reward(*arguments)

        def close(self):
            self.open_envs.discard(self)

    rows = sample_rows(create_conveyor_task(ExclusiveConveyor), envs=1, eval_every=10)
    assert select_relabeled(rows) == list_expected_rows()


@pytest.mark.parametrize(
    ("space", "encode"),
    [
        (Discrete(51), int),
        (Dict({"a": Discrete(51), "b": Discrete(51)}), lambda x: {"a": int(x), "b": 50 - int(x)}),
        (Box(0, 255, (10, 10), np.uint8), lambda x: np.full((10, 10), x, np.uint8)),
    ],
    ids=["discrete", "nested", "image"],
)
def test_goals_of_other_spaces_are_relabeled(space, encode):
    goals = []

    class EncodedConveyor(Conveyor):
        observation_space = create_goal_space(space)

        def get_observation(self):
            return {"achieved_goal": encode(self.position[0]), "desired_goal": encode(self.goal)}

        def compute_reward(self, achieved_goal, desired_goal, info):
            assert space.contains(desired_goal)
            goals.append(desired_goal)
            return float(data_equivalence(achieved_goal, desired_goal))

    stage = learn_task(create_agent(network=None), create_conveyor_task(EncodedConveyor), 24)
    assert stage.settings["hindsight_share"] == 0.8
    assert len(goals) > 24


def test_a_failing_compute_reward_is_reported():
    class FailingConveyor(Conveyor):
        def compute_reward(self, achieved_goal, desired_goal, info):
            return info["missing"]

    with pytest.raises(el.RunError, match=r"compute_reward.*missing.*hindsight_share = 0"):
        learn_task(create_agent(), create_conveyor_task(FailingConveyor))


class AbstractRewardConveyor(Conveyor):
    def compute_reward(self, achieved_goal, desired_goal, info):
        raise NotImplementedError


def create_rescaled_conveyor():
    space = create_goal_space(Box(0, 1, (1,), np.float32))
    return TransformObservation(Conveyor(), lambda o: {k: v / 100 for k, v in o.items()}, space)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (el.Task(Conveyor, memory="reservoir"), "reservoir memory"),
        (el.Task(Conveyor, observe=["desired_goal"]), "observe"),
        (el.Task(AbstractRewardConveyor), "compute_reward"),
        (el.Task(create_rescaled_conveyor), "transform"),
        (create_cue_task(), "compute_reward"),
    ],
    ids=["memory", "observe", "abstract", "rescaled", "plain"],
)
def test_relabeling_is_off_or_refused_where_it_cannot_work(task, message):
    assert learn_task(create_agent(), task, 24).settings["hindsight_share"] == 0
    with pytest.raises(el.UsageError, match=message):
        learn_task(create_agent(), task, hindsight_share=0.5)


def test_the_paper_recipe_does_not_relabel():
    assert learn_task(create_agent(recipe="paper"), BITS, 24).settings["hindsight_share"] == 0


@pytest.mark.parametrize("method", ALL_METHODS)
@pytest.mark.sampled(stride=3)
def test_every_method_relabels_for_both_algorithms(method):
    agent = create_agent(method)
    for task in (BITS, POINT):
        stage = agent.learn(task, 60, create_method_settings(method))
        assert stage.settings["hindsight_share"] == 0.8


def test_a_loaded_agent_relabels_on_a_revisit(tmp_path):
    agent = create_agent()
    learn_task(agent, BITS, 24)
    stage = learn_task(save_and_reload(agent, tmp_path), BITS, 24)
    assert stage.settings["hindsight_share"] == 0.8


@pytest.mark.parametrize("task", [BITS, POINT], ids=["dqn", "sac"])
def test_each_seed_of_a_population_matches_its_single_run(task):
    settings = create_quick_settings(learning_rate=1e-3)
    agents = [create_agent(seed=seed) for seed in range(2)]
    stages = el.learn_together(agents, task, 50, settings)
    assert stages[0].settings["population"] == 2
    for seed, agent in enumerate(agents):
        single_agent = create_agent(seed=seed)
        single_agent.learn(task, 50, settings)
        expected = collect_policy_outputs(single_agent, task)
        assert collect_policy_outputs(agent, task) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("step_reward", [-1.0, 0.0])
@pytest.mark.slow
def test_dqn_solves_bit_flipping(step_reward):
    agent = el.Agent("scratch", device="cpu")
    task = el.Task(BitFlipping, kwargs={"step_reward": step_reward}, max_episode_steps=8)
    agent.learn(task, 2_000, {"cores": 1, "eval_every": 0})
    assert agent.evaluate(task, episodes=50).success_rate >= 0.8


@pytest.mark.slow
def test_sac_reaches_and_holds_a_point():
    agent = el.Agent("scratch", device="cpu")
    task = el.Task(PointReacher, max_episode_steps=15, success="last_step")
    agent.learn(task, 1_500, {"cores": 1, "eval_every": 0})
    assert agent.evaluate(task, episodes=50).success_rate >= 0.8


@pytest.mark.parametrize(
    ("goal", "success", "expected"), [(2, None, 1), (2, "last_step", 0), (4, "last_step", 1)]
)
def test_success_is_judged_at_any_step_or_at_the_last(goal, success, expected):
    agent, task = create_agent(), el.Task(Conveyor, kwargs={"goal": goal}, success=success)
    stage = learn_task(agent, task, 48)
    assert agent.evaluate(task, episodes=3).success_rate == expected
    assert stage.solved_episode == (10 if expected else None)
