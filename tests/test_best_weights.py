"""A stage keeps its best weights after a collapse, and only then."""

import numpy as np
import pytest
import torch
from helpers import create_agent, create_quick_settings
from probes import Cue

import everlearn as el
from everlearn.training.best_weights import BestWeightsTracker

SETTINGS = create_quick_settings(
    restore_best=True, continuation_megabytes=1, epsilon_start=0.0, epsilon_end=0.0, gamma=0.0
)


def run_tracker(returns, initial_returns=(), **options):
    """Return the tracker and the final weight. Each episode is a step, and sets the weight."""
    weight = torch.zeros(())
    tracker = BestWeightsTracker([weight], len(returns), 1.0, **options)
    tracker.record_initial_returns(initial_returns)
    for step, episode_return in enumerate(returns, start=1):
        weight.fill_(step)
        tracker.record_return(float(episode_return), step, 1.0)
    tracker.restore_if_collapsed(1.0)
    return tracker, int(weight)


def test_a_collapse_restores_the_last_snapshot_between_two_good_windows():
    tracker, weight = run_tracker([0] * 10 + [1] * 20 + [0] * 20)
    assert (tracker.restored_step, weight, tracker.recent_returns) == (25, 25, [1] * 5)


def test_one_good_window_is_not_restored():
    assert run_tracker([0] * 10 + [1] * 5 + [0] * 20)[0].restored_step is None


def test_a_small_significant_decline_is_not_restored():
    assert run_tracker([0] * 10 + [1] * 20 + [0.8] * 20)[0].restored_step is None


def test_weights_before_the_first_update_are_not_restored():
    assert run_tracker([1] * 20 + [0] * 20, first_step=20)[0].restored_step is None


def test_calls_with_few_episodes_accumulate_their_returns():
    returns = []
    for episode_returns in ([1, 2], [3, 4], [5, 6]):
        returns = run_tracker(episode_returns, returns)[0].recent_returns
    assert returns == [2, 3, 4, 5, 6]


def test_a_changed_reward_scale_discards_the_snapshots():
    tracker = BestWeightsTracker([torch.zeros(())], 40, 1.0)
    for step, episode_return in enumerate([1.0] * 20 + [0.0] * 20, start=1):
        tracker.record_return(episode_return, step, 1.0)
    assert not tracker.restore_if_collapsed(8.0)


NOISE_MODELS = {
    "normal": lambda generator, means: generator.normal(means, 0.3),
    "sparse": lambda generator, means: generator.random(len(means)) < 0.8 * means,
    "skewed": lambda generator, means: generator.exponential(means + 0.1),
}


def measure_restore_rate(noise, means, run_count=100):
    generator = np.random.default_rng(0)
    runs = (run_tracker(NOISE_MODELS[noise](generator, means)) for _ in range(run_count))
    return np.mean([tracker.restored_step is not None for tracker, _ in runs])


@pytest.mark.parametrize("noise", NOISE_MODELS)
@pytest.mark.parametrize("episode_count", [50, 500])
def test_a_noisy_run_without_a_collapse_is_rarely_restored(noise, episode_count):
    means = np.minimum(np.linspace(0, 3, episode_count), 1)
    assert measure_restore_rate(noise, means) <= 0.03


@pytest.mark.parametrize("noise", ["normal", "sparse"])
def test_a_noisy_collapse_is_restored(noise):
    assert measure_restore_rate(noise, np.repeat([0.0, 1.0, 0.0], [100, 300, 100])) >= 0.95


class CollapsingCue(Cue):
    """Penalises correct actions from an instance's step `good_steps` on, for all that follow."""

    def __init__(self, good_steps):
        super().__init__()
        self.good_steps, self.total_steps = good_steps, 0

    def compute_outcome(self, action):
        self.total_steps += 1
        is_correct = action == self.answer
        return float(is_correct if self.total_steps <= self.good_steps else -1.0 * is_correct), True


def compute_accuracy(agent):
    policy = agent.policy("cue")
    return np.mean([policy(cue) == index for index, cue in enumerate(np.eye(2, dtype="float32"))])


def create_task(good_steps=75):
    return el.Task(CollapsingCue, "cue", kwargs={"good_steps": good_steps})


COLLAPSE_SETTINGS = SETTINGS | {
    "replay_size": 30,
    "epsilon_start": 0.5,
    "epsilon_end": 0.05,
    "epsilon_steps": 60,
    "steps_per_update": 1,
    "learning_rate": 0.02,
}


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize("restore_best", [False, True])
@pytest.mark.parametrize("agent_count", [1, 2])
def test_a_collapsed_policy_is_restored(agent_count, restore_best):
    agents = [create_agent(seed=seed) for seed in range(agent_count)]
    settings = COLLAPSE_SETTINGS | {"restore_best": restore_best}
    stages = el.learn_together(agents, create_task(), 300, settings)
    for agent, stage in zip(agents, stages, strict=True):
        assert stage.settings["population"] == agent_count
        assert (compute_accuracy(agent) == 1) == restore_best
        assert 20 < stage.restored_step <= 150 if restore_best else stage.restored_step is None


class DestructiveMethod(el.Method):
    """In a continuing call, it adds a loss that makes the policy select the wrong action."""

    def build(self, layout, options):
        return el.Network(layout, lambda slot: slot.layer.build())

    def begin(self, lesson):
        plan = super().begin(lesson)
        return DestructivePlan(plan.network) if lesson.is_continuation else plan


class DestructivePlan(el.Plan):
    def update(self, steps):
        def compute_loss(batch, outputs):
            (cues,) = batch.inputs.values()
            return 100 * (outputs - cues.flip(-1)).square().mean()

        parameters = el.get_trainable_parameters(self.network)
        return el.Update(self.network, parameters, batch_loss=compute_loss)


def test_a_collapse_in_a_continuing_call_restores_the_previous_policy():
    agent, settings = create_agent(DestructiveMethod), COLLAPSE_SETTINGS | {"epsilon_end": 0.0}
    agent.learn(create_task(1000), 150, settings)
    digest = agent.digest("cue")
    stage = agent.learn("cue", 100, {"learning_rate": 0.2})
    assert (stage.restored_step, agent.digest("cue"), compute_accuracy(agent)) == (0, digest, 1)


class PreparingMethod(el.Method):
    """Uses 100 steps of the budget before training."""

    def build(self, layout, options):
        return el.Network(layout, lambda slot: slot.layer.build())

    def begin(self, lesson):
        plan = PreparingPlan(super().begin(lesson).network)
        plan.arena = lesson.arena
        return plan


class PreparingPlan(el.Plan):
    def prepare(self):
        self.arena.play(None, 100)


class DecliningCue(Cue):
    """Rewards every action in an instance's first 20 steps, and none afterwards."""

    total_steps = 0

    def compute_outcome(self, action):
        self.total_steps += 1
        return float(self.total_steps <= 20), True


def test_untrained_weights_are_not_restored_after_a_plan_has_used_steps():
    settings = SETTINGS | {"learning_starts": 150, "reward_scaling": "clip"}
    stage = create_agent(PreparingMethod).learn(el.Task(DecliningCue, "cue"), 200, settings)
    assert stage.restored_step is None
