"""The value of a transition that returns to its own observation."""

from itertools import pairwise

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from helpers import create_trained_agent, run_episode
from probes import Probe

import everlearn as el
from everlearn.core.env_step import EnvStep, Episode
from everlearn.replay.batch import Transitions
from everlearn.replay.cycles import CyclePenalty


class Door(Probe):
    """Action 0 is idle. Action 1 ends the episode with a reward of 1, at `probability`."""

    observation_space = Discrete(2)

    def __init__(self, probability):
        self.probability = probability

    def observe(self):
        return 0

    def compute_outcome(self, action):
        is_open = bool(action and self.np_random.random() < self.probability)
        return float(is_open), is_open


def record_states(penalty, states, finished_episodes=()):
    for start, end in pairwise(states):
        step = EnvStep({"x": np.array([end])}, np.zeros(1), list(finished_episodes))
        penalty.record_step({"x": np.array([start])}, np.zeros(1, int), step)


@pytest.mark.parametrize(
    ("states", "expected"),
    [
        ([0] * 21, False),  # 19 repeats are too few.
        ([0] * 22, True),
        ([0, 1] * 12, True),
        ([0] * 100 + [1], False),  # Waiting made hidden progress.
        ([0, 1] * 50 + [0, 2], True),
        ([0, 1, 0, 2] * 25, False),
    ],
)
def test_an_env_is_deterministic_if_repeated_steps_have_one_outcome(states, expected):
    penalty = CyclePenalty(0.5, ["x"], seed_count=1, envs_per_seed=1)
    record_states(penalty, states)
    assert penalty.is_deterministic.tolist() == [expected]


def test_outcomes_may_differ_between_episodes():
    penalty = CyclePenalty(0.5, ["x"], seed_count=1, envs_per_seed=1)
    record_states(penalty, [0] * 22)
    record_states(penalty, [0, 0], [Episode(0, 0, 0.0, 22, False, None)])
    record_states(penalty, [0, 1])
    assert penalty.is_deterministic.all()


def test_only_cycles_with_small_rewards_are_changed():
    penalty = CyclePenalty(0.5, ["x"], seed_count=1, envs_per_seed=1)
    record_states(penalty, [0] * 22)
    transitions = Transitions(
        {"x": np.array([[3, 3, 3, 3, 3]])},
        None,
        {"x": np.array([[3, 3, 4, 3, 3]])},
        returns=np.array([[0, -0.1, -0.1, -5, 0.5]], np.float32),
        discounts=np.array([[0.8, 0.8, 0.8, 0.8, 0]], np.float32),
    )
    result = penalty.transform_transitions(transitions, [0])
    # Repeated forever, -0.1 is worth -0.5, and the mean of that and -0.1 is -0.3.
    assert result.returns[0].tolist() == pytest.approx([0, -0.3, -0.1, -5, 0.5])
    assert result.discounts[0].tolist() == pytest.approx([0.4, 0.4, 0.8, 0.8, 0])


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize(
    ("probability", "expected_values"), [(1.0, [0.45, 1.0]), (0.5, [0.9 / 1.1, 1 / 1.1])]
)
def test_an_idle_action_loses_half_its_value_only_in_a_deterministic_env(
    probability, expected_values
):
    task = el.Task(Door, kwargs={"probability": probability})
    agent = create_trained_agent(task, 1_500, cycle_penalty=0.5, reward_scaling="none")
    values, _ = run_episode(agent.policy(task.name), task)
    assert values[0].tolist() == pytest.approx(expected_values, abs=0.04)
