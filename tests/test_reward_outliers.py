"""Large penalties do not hide small rewards."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from helpers import (
    create_agent,
    create_cue_task,
    create_quick_settings,
    create_trained_agent,
    learn_task,
    save_and_reload,
)
from probes import Cue

import everlearn as el
from everlearn.core.env_step import EnvStep, Episode
from everlearn.networks.value_transform import compress_values, expand_outputs
from everlearn.replay.reward_scaling import RewardScaler
from everlearn.training.recipes import create_fast_settings


class PenalizedCue(Cue):
    """A third action costs `penalty`."""

    def __init__(self, penalty):
        super().__init__()
        self.action_space, self.penalty = Discrete(3), penalty

    def compute_outcome(self, action):
        return (-self.penalty, True) if action == 2 else super().compute_outcome(action)


class PenalizedTarget(Cue):
    """The best action is -0.5 or 0.5, by the cue. One above 0.95 costs 1e6."""

    def __init__(self):
        super().__init__()
        self.action_space = Box(-1, 1, (1,))

    def compute_outcome(self, action):
        return -1e6 if action[0] > 0.95 else 1 - abs(action[0] + 0.5 - self.answer), True


def create_updated_scaler(*phases, scale=0.0):
    """A `RewardScaler` whose scales were updated after each list of rewards."""
    scaler = RewardScaler(
        replace(create_fast_settings(create_cue_task().format, 1_000), gamma=0.99), [scale], [0.0]
    )
    for phase in phases:
        for reward in phase:
            scaler.update_statistics(EnvStep({}, np.array([reward], float), []))
        scaler.update_scales()
    return scaler


@pytest.mark.parametrize(
    ("reward", "terminates", "has_histogram", "expected_scale"),
    [
        (3.0, False, True, 2 * 100 * 3),
        (3.0, False, False, 10 * 3),
        (-3.0, False, True, 10 * 3),
        (3.0, True, True, 10 * 3),
    ],
)
def test_a_histogram_s_scale_exceeds_the_value_of_lasting_positive_rewards(
    reward, terminates, has_histogram, expected_scale
):
    settings = replace(create_fast_settings(create_cue_task().format, 1_000), gamma=0.99)
    scaler = RewardScaler(settings, [0.0], [0.0], has_histogram)
    episodes = [Episode(0, 0, reward, 1, True, None)] * terminates
    scaler.update_statistics(EnvStep({}, np.array([reward]), episodes))
    scaler.update_scales()
    assert scaler.scales.tolist() == pytest.approx([expected_scale])


@pytest.mark.parametrize(("scaling", "bin_count"), [("fitted", 101), ("none", 1), ("clip", 1)])
def test_rewards_without_a_fitted_scale_get_no_histogram_by_default(scaling, bin_count):
    settings = {"reward_scaling": scaling, "eval_every": 0, "steps_per_update": 8}
    assert el.Agent().learn("Pendulum-v1", 16, settings).settings["critic_bins"] == bin_count


@pytest.mark.parametrize("scaling", ["none", "clip"])
def test_a_histogram_without_a_fitted_scale_is_refused(scaling):
    with pytest.raises(el.UsageError, match=f"'{scaling}' needs critic_bins = 1"):
        el.Agent().learn("Pendulum-v1", 16, {"reward_scaling": scaling, "critic_bins": 51})


@pytest.mark.parametrize("compression", [0.0, 0.25])
def test_expanding_inverts_compressing(compression):
    values, compression = torch.tensor([-1e9, -3.0, 0.0, 1e-6, 50.0]), torch.tensor(compression)
    restored = expand_outputs(compress_values(values, compression), compression)
    assert restored.tolist() == pytest.approx(values.tolist(), rel=1e-4)


@pytest.mark.parametrize(
    "phases",
    [
        [[1, 0, -1e6] * 20],
        [[1, 0] * 20, [-1e6]],
        [[-1e6, 0] * 20, [1]],
        [[-1] * 30 + [-1e6] * 30],
    ],
    ids=["mixed", "penalty last", "penalty first", "costs only"],
)
def test_outliers_do_not_set_the_scale(phases):
    scaler = create_updated_scaler(*phases)
    assert 1 <= scaler.scales[0] <= 10
    assert scaler.compressions[0] > 0


@pytest.mark.parametrize(
    "phases",
    [[[-1, -10, 20] * 20], [[-0.001] * 50, [1_000]], [[-16, -5, -2] * 400, [-1e-4] * 3_000]],
    ids=["similar sizes", "large gain", "costs that shrink"],
)
def test_rewards_without_large_penalties_are_not_compressed(phases):
    assert create_updated_scaler(*phases).compressions[0] == 0


def test_costs_that_a_teacher_brings_near_zero_have_no_outliers():
    scaler = create_updated_scaler(list(-16 * 0.9 ** np.arange(200)))
    # The squares sum to 256 / (1 - 0.81), over 200 steps, and the horizon is 100.
    assert scaler.scales[0] == pytest.approx(np.sqrt(256 / 0.19 / 2))
    assert scaler.compressions[0] == 0


def test_a_penalty_beyond_a_continuous_range_of_costs_is_an_outlier():
    scaler = create_updated_scaler([*(-16 * 0.9 ** np.arange(200)), -1e4])
    assert scaler.scales[0] == pytest.approx(10)  # A sixteenth of the range's end, for 100 steps.
    assert scaler.compressions[0] > 0


@pytest.mark.parametrize("sign", [-1, 1], ids=["small costs", "small gains"])
@pytest.mark.parametrize(("penalty", "is_compressed"), [(-8, False), (-1e4, True)])
def test_a_copy_that_is_perfect_in_some_episodes_keeps_its_scale(sign, penalty, is_compressed):
    rewards = [*(sign * np.linspace(1e-4, 2e-4, 200)), *[penalty] * 200]
    scaler = create_updated_scaler(rewards, scale=40.0)
    assert (scaler.scales[0], scaler.compressions[0] > 0) == (40, is_compressed)


@pytest.mark.parametrize("scale", [0.0, 300.0], ids=["new", "copied"])
def test_the_smallest_of_a_few_fixed_costs_sets_the_scale(scale):
    scaler = create_updated_scaler([-1, -1, -3, -10, -30, -100] * 20, scale=scale)
    assert (scaler.scales[0], scaler.compressions[0]) == (pytest.approx(10), 0.25)


def test_a_revisit_keeps_its_scale_before_it_sees_the_large_rewards_again():
    assert create_updated_scaler([-1] * 50, scale=1_000.0).scales[0] == 1_000


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize("penalty", [1e3, 1e6])
def test_small_rewards_and_a_large_penalty_are_both_learned_and_stored(penalty, tmp_path):
    agent = create_trained_agent(el.Task(PenalizedCue, "task", kwargs={"penalty": penalty}), 1_200)
    policy = save_and_reload(agent, tmp_path).policy("task")
    values = np.array([policy.values(observation) for observation in np.eye(2)])
    assert values[:, :2] == pytest.approx(np.eye(2), abs=0.2)
    assert values[:, 2] == pytest.approx(-penalty, rel=0.1)


@pytest.mark.slow
def test_continuous_actions_are_learned_beside_a_large_penalty():
    policy = create_trained_agent(
        el.Task(PenalizedTarget, "task"), 1_200, n_step=3, critic_bins=101
    ).policy("task")
    actions = [policy(observation).item() for observation in np.eye(2)]
    assert actions == pytest.approx([-0.5, 0.5], abs=0.25)


def test_a_population_learns_outliers_as_each_seed_would_alone():
    task = el.Task(PenalizedCue, "task", kwargs={"penalty": 1e6})
    agents, alone = [create_agent(seed=seed) for seed in range(2)], create_agent(seed=1)
    el.learn_together(agents, task, 60, create_quick_settings())
    learn_task(alone, task, 60)
    expected = alone.policy(task).values([1.0, 0.0])
    assert agents[1].policy(task).values([1.0, 0.0]) == pytest.approx(expected, rel=0.01, abs=0.01)


@pytest.mark.parametrize(
    ("recorded", "expected"),
    [(-np.linspace(1e-9, 2e-9, 1_000), False), ([-0.001] * 1_000, True)],
    ids=["continuous", "constant"],
)
def test_an_idle_log_does_not_make_ordinary_continuous_costs_outliers(recorded, expected):
    scaler = create_updated_scaler(recorded)
    scaler.discard_continuous_sample()
    scaler.update_scales()
    for reward in -np.linspace(0.1, 1, 100):
        scaler.update_statistics(EnvStep({}, np.array([reward]), []))
    assert scaler.has_outliers.tolist() == [expected]
