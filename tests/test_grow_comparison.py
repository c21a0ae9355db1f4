"""The evidence that `grow` requires before it replaces or compresses a policy."""

import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import collect_policy_outputs, create_agent, create_method_settings, create_steer_task
from probes import Endless
from torch import nn

import everlearn as el
from everlearn.core.errors import UsageWarning
from everlearn.methods.grow.budget import compute_compression_reserve
from everlearn.methods.grow.comparison import PolicyCandidate
from everlearn.methods.grow.compression import CompressedNetwork
from everlearn.methods.grow.method import GrowOptions
from everlearn.methods.grow.selection import LossTolerance, select_network
from everlearn.methods.rollouts import Arena, Path, RolloutResult


class ScriptedPolicy(nn.Module):
    """Episode i takes `length` steps and returns `returns[i]`. Both are cyclic."""

    def __init__(self, returns, length=100):
        super().__init__()
        self.returns, self.lengths, self.step_count = returns, np.atleast_1d(length), 0


class ScriptedArena(Arena):
    senses, steps_left, steps_used, recall = None, 0, 0, None

    def __init__(self, step_count, episode_steps):
        self.steps_left, self.episode_steps = step_count, episode_steps

    def play(self, path, steps, first_episode=0, record=False):
        assert 0 < steps <= self.steps_left
        policy, returns, index = path.network, [], first_episode
        self.steps_left -= steps
        policy.step_count += steps
        while steps >= (length := policy.lengths[index % len(policy.lengths)]):
            returns.append(float(policy.returns[index % len(policy.returns)]))
            steps, index = steps - length, index + 1
        return RolloutResult(returns, float(policy.returns[0] * steps / length))


def run_selection(
    step_count, trained, students=(), stored=None, episode_steps=100, random_return=-np.inf
):
    arena = ScriptedArena(step_count, episode_steps)
    incumbent = stored and PolicyCandidate(Path(None, stored), 100)
    tolerance = LossTolerance(0.03, random_return)
    kept, notes = select_network(arena, trained, iter(students), incumbent, tolerance)
    assert arena.steps_left == 0
    assert (kept is trained) == (notes["kept"] == "learned")
    assert (kept is stored) == (notes["kept"] == "earlier")
    return notes


@pytest.mark.parametrize("step_count", [0, 1, 80, 200, 599])
def test_a_stored_policy_is_kept_without_three_whole_pairs(step_count):
    notes = run_selection(step_count, ScriptedPolicy([500]), stored=ScriptedPolicy([100]))
    assert (notes["kept"], notes["insufficient_episodes"]) == ("earlier", True)


@pytest.mark.parametrize(("step_count", "episode_steps"), [(1_800, 500), (4_000, 150), (4_000, 0)])
def test_a_clearly_better_policy_with_longer_episodes_is_kept(step_count, episode_steps):
    trained, stored = ScriptedPolicy([500], 500), ScriptedPolicy([90, 110, 100], [90, 110, 100])
    notes = run_selection(step_count, trained, stored=stored, episode_steps=episode_steps)
    assert notes["kept"] == "learned"
    assert "insufficient_episodes" not in notes


@pytest.mark.parametrize("step_count", [600, 3_000])
@pytest.mark.parametrize(("gain", "minimum", "maximum"), [(0, 0, 0.05), (150, 0.9, 1)])
def test_the_replacement_rate_on_noisy_returns_matches_the_confidence(
    step_count, gain, minimum, maximum
):
    generator, outcomes = np.random.default_rng(0), []
    for _ in range(300):
        trained, stored = (ScriptedPolicy(generator.normal(mean, 20, 30)) for mean in (gain, 0))
        outcomes.append(run_selection(step_count, trained, stored=stored)["kept"] == "learned")
    assert minimum <= np.mean(outcomes) <= maximum


@pytest.mark.parametrize(
    ("mean", "noise", "distillation_error", "expected"),
    [
        (99, 0, 0.03, "fold"),
        (99, 40, 0.03, "learned"),
        (99, 10, 0.001, "fold"),
        (99, 10, 0.5, "learned"),
        (99, 0, 0.5, "fold"),
        (95, 0, 0.0, "learned"),
        (95, 40, 0.001, "learned"),
    ],
)
def test_noise_counts_against_a_student_and_low_distillation_error_for_it(
    mean, noise, distillation_error, expected
):
    student = CompressedNetwork(
        ScriptedPolicy([mean - noise, mean + noise, mean]), distillation_error
    )
    assert run_selection(3_600, ScriptedPolicy([100]), [student])["kept"] == expected


@pytest.mark.parametrize(("distillation_error", "expected"), [(0.01, "fold"), (0.5, "learned")])
def test_three_tied_pairs_suffice_only_with_low_distillation_error(distillation_error, expected):
    student = CompressedNetwork(ScriptedPolicy([100]), distillation_error)
    assert run_selection(600, ScriptedPolicy([100]), [student])["kept"] == expected


@pytest.mark.parametrize("offset", [0, 1_000, -1_000])
@pytest.mark.parametrize(("loss", "expected"), [(2, "fold"), (4, "learned")])
def test_a_reward_offset_does_not_raise_the_tolerance(offset, loss, expected):
    student = CompressedNetwork(ScriptedPolicy([offset + 100 - loss]), 0.01)
    notes = run_selection(600, ScriptedPolicy([offset + 100]), [student], random_return=offset)
    assert notes["kept"] == expected


def test_the_test_of_a_clearly_worse_student_stops_after_three_episodes():
    bad, good = ScriptedPolicy([50]), ScriptedPolicy([100])
    notes = run_selection(
        9_000, ScriptedPolicy([100]), [CompressedNetwork(bad, 0.0), CompressedNetwork(good, 0.0)]
    )
    assert (notes["kept"], notes["kept_score"], bad.step_count) == ("fold", 100, 300)


def test_a_student_within_tolerance_does_not_replace_a_better_stored_policy():
    student = CompressedNetwork(ScriptedPolicy([98]), 0.0)
    notes = run_selection(3_000, ScriptedPolicy([100]), [student], stored=ScriptedPolicy([99]))
    assert (notes["kept"], notes["folds"][0]["score"]) == ("learned", 98)


@pytest.mark.parametrize(("step_count", "stored"), [(599, None), (3_000, ScriptedPolicy([100]))])
def test_no_student_is_trained_that_could_not_be_accepted(step_count, stored):
    students = (pytest.fail("A student was trained.") for _ in range(1))
    assert run_selection(step_count, ScriptedPolicy([100]), students, stored)["folds"] == []


def test_a_revisit_too_short_for_a_comparison_warns_before_training(actions_taken):
    agent, task = create_agent("grow"), create_steer_task()
    agent.learn(task, 40, create_method_settings("grow", learning_rate=0.0))
    expected = collect_policy_outputs(agent, task)
    actions_taken.clear()
    with pytest.raises(UsageWarning), warnings.catch_warnings(action="error"):
        agent.learn(task, 74, create_method_settings("grow"))
    assert not actions_taken
    with pytest.warns(UsageWarning, match="Set steps to at least 75"):
        stage = agent.learn(task, 74, create_method_settings("grow"))
    assert len(actions_taken) == stage.steps == 74
    assert (stage.notes["kept"], stage.notes["insufficient_episodes"]) == ("earlier", True)
    assert collect_policy_outputs(agent, task) == expected
    assert agent.learn(task, 75, create_method_settings("grow")).notes["whole_episodes"] == 3


def test_the_reserve_grows_to_fit_a_compression_test_at_the_time_limit():
    task, options = el.Task(Endless, max_episode_steps=10), GrowOptions(choosing_share=0.1)
    arena = SimpleNamespace(senses=SimpleNamespace(format=task.format))
    # The share is 40 steps, and three pairs of episodes need 60.
    assert compute_compression_reserve(el.Lesson("task", None, 400, options, arena)) == 60


@pytest.mark.parametrize(("episode_length", "expected"), [(6, 40), (7, 0)])
def test_no_steps_are_reserved_if_three_pairs_of_episodes_do_not_fit(episode_length, expected):
    arena = SimpleNamespace(senses=SimpleNamespace(format=el.Task(Endless).format))
    lesson = el.Lesson("task", None, 400, GrowOptions(choosing_share=0.1), arena)
    assert compute_compression_reserve(lesson, episode_length) == expected
