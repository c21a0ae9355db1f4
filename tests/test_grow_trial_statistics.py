"""`grow`: what the few episodes of a trial show."""

import numpy as np
import pytest

import everlearn as el
from everlearn.methods.grow.trial_statistics import (
    compute_gain,
    estimate_episode_length,
    is_better,
    is_worse,
)


def create_result(*episodes, unfinished=()):
    """A rollout with the rewards of each finished episode, and of an unfinished one."""
    parts = [*episodes, unfinished]
    rewards = np.concatenate(parts)
    continues_episode = np.concatenate([np.arange(len(part)) for part in parts]) > 0
    trajectory = el.Trajectory({}, np.zeros(len(rewards)), rewards, continues_episode)
    return el.RolloutResult([sum(e) for e in episodes], sum(unfinished), trajectory)


@pytest.mark.parametrize(
    ("episodes", "expected"),
    [([[100]], False), ([[1, 1]], False), ([[1, 1, 1]], True), ([[100]] * 3, True)],
)
def test_one_or_two_rewards_do_not_show_that_a_policy_works(episodes, expected):
    assert is_better(create_result(*episodes), create_result([0], [0])) == expected


@pytest.mark.parametrize(
    ("baseline", "expected_gain"),
    [
        (create_result(unfinished=[-1] * 100), 0),
        (create_result([-1] * 100), 0),
        (create_result([-1] * 10, [-1] * 40, unfinished=[-1] * 3), -25 + 17.5),
        (create_result([-1] * 10, unfinished=[-1] * 30), -25 + 17.5),
    ],
)
def test_an_unfinished_episode_is_compared_with_as_many_steps(baseline, expected_gain):
    result = create_result(unfinished=[-1] * 25)
    assert compute_gain(result, baseline) == expected_gain
    assert not is_better(result, baseline)


def test_a_policy_that_survives_its_whole_trial_is_better():
    assert is_better(create_result(unfinished=[1] * 80), create_result([1] * 20, [1] * 30))


@pytest.mark.parametrize("offset", [0, 40, -40])
def test_a_reward_offset_does_not_hide_a_worse_policy(offset):
    baseline = create_result([offset, offset - 1] * 10)
    assert is_worse(create_result([offset - 1] * 20), baseline)
    assert not is_worse(create_result([offset - 1] * 11 + [offset] * 9), baseline)


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (create_result([0] * 100, unfinished=[0] * 2), 100),
        (create_result([0] * 10, [0] * 30), 20),
        (create_result([0] * 10, unfinished=[0] * 90), 50),
        (create_result(unfinished=[0] * 70), 70),
    ],
)
def test_an_unfinished_episode_does_not_shorten_the_estimated_length(result, expected):
    assert estimate_episode_length(result.trajectory) == expected
