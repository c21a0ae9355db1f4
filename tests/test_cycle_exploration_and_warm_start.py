"""Exploration after state cycles, and the fallback to a warm start's initial policy."""

from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import create_agent, create_cue_task, create_quick_settings
from probes import Corridor, Endless

import everlearn as el
from everlearn.algorithms.action_noise import CycleDetector
from everlearn.training.warm_start import WarmStartFallback


def test_a_cycle_is_a_repeated_observation_in_the_same_env_and_episode():
    detector = CycleDetector(env_count=2)
    observations = [[1, 1], [2, 1], [1, 2]]
    is_cycle = [
        detector.detect_cycles({"x": np.array(row)[:, None]}).tolist() for row in observations
    ]
    assert is_cycle == [[False, False], [False, True], [True, False]]
    detector.end_episode(0)
    assert detector.detect_cycles({"x": np.array([[2], [2]])}).tolist() == [False, True]


@pytest.mark.parametrize(("env", "explores"), [(Endless, True), (Corridor, False)])
def test_loop_epsilon_applies_only_after_a_cycle(env, explores, actions_taken):
    class ZeroNetworkMethod(el.Method):
        def build(self, layout, options):
            network = el.Network(layout, lambda slot: slot.layer.build())
            for weight in network.parameters():
                torch.nn.init.zeros_(weight)
            return network.requires_grad_(False)

    settings = create_quick_settings(epsilon_start=0, epsilon_end=0, loop_epsilon=1.0)
    create_agent(ZeroNetworkMethod).learn(el.Task(env, max_episode_steps=50), 400, settings)
    # The probability falls from one to zero, and half of the random actions are the greedy one.
    assert np.mean(actions_taken) == pytest.approx(0.25 * explores, abs=0.07 * explores)


class DegradingMethod(el.Method):
    """Copies the first task's network, and negates its head in the first update."""

    def build(self, layout, options):
        return el.Network(layout, lambda slot: slot.layer.build())

    def begin(self, lesson):
        plan = super().begin(lesson)
        if not self.networks:
            return plan
        plan.network.load_state_dict(self.networks["first"].state_dict())
        calls = count()

        def negate_head():
            if not next(calls):
                for weight in plan.network.layers[-1].parameters():
                    weight.data.neg_()

        class DegradingPlan(el.Plan):
            warm = True

            def update(self, steps):
                return el.Update(self.network, [], afterwards=negate_head)

        return DegradingPlan(plan.network)


def train_degrading_agent(**arguments):
    agent = create_agent(DegradingMethod)
    agent.learn(create_cue_task("first"), 200, create_quick_settings())
    settings = create_quick_settings(epsilon_start=0, epsilon_end=0, eval_every=40)
    return agent, agent.learn(create_cue_task("second"), 400, settings, **arguments)


def test_a_worse_network_never_replaces_the_initial_one():
    agent, stage = train_degrading_agent()
    assert [score for _, score in stage.curve] == [1] * 11
    assert agent.evaluate("second").mean == 1


def create_linear_actor():
    return SimpleNamespace(
        preprocessors=[torch.nn.Identity()], network=SimpleNamespace(module=torch.nn.Linear(1, 1))
    )


@pytest.mark.parametrize(
    ("initial_returns", "returns", "progress", "keeps_initial_policy"),
    [
        ([0, 800, 1_600], [100] * 8, 1, True),  # Three standard errors would be 1,300.
        ([0, 800, 1_600], [0, 1_400] * 4, 1, False),
        ([800] * 30, [0] * 200 + [1_000] * 8, 1, True),  # The last 31 episodes count.
        ([-8, -8], [-8, -24] * 12 + [-24] * 8, 1, False),  # The trial had only easy episodes.
        ([5], [1, 3, 3, 4, 4, 5, 5, 5], 1, False),  # One lucky episode is not better.
        ([300, 300], [100], 0.1, True),
        ([300, 300], [], 0.1, False),
    ],
)
def test_the_initial_policy_is_kept_only_after_a_clear_loss(
    initial_returns, returns, progress, keeps_initial_policy
):
    actor = create_linear_actor()
    fallback = WarmStartFallback(actor, initial_returns, first_update_step=0, is_enabled=True)
    initial_bias = actor.network.module.bias.item()
    actor.network.module.bias.data += 1
    fallback.record_step([SimpleNamespace(score=score) for score in returns], 1, progress)
    fallback.finalize_weights()
    assert (actor.network.module.bias.item() == initial_bias) == keeps_initial_policy


def test_a_shortfall_from_early_in_the_stage_does_not_discard_its_training():
    actor = create_linear_actor()
    fallback = WarmStartFallback(actor, [7], first_update_step=0, is_enabled=True)
    actor.network.module.bias.data.fill_(5)
    # The shortfall is 2, and its standard error 1.6.
    fallback.record_step([SimpleNamespace(score=score) for score in [1] + [39 / 7] * 7], 1, 0.1)
    fallback.record_step([], 2, progress=1.0)
    fallback.finalize_weights()
    assert actor.network.module.bias.item() == 5


def test_an_early_stop_keeps_the_policy_that_the_curve_showed(monkeypatch):
    def stop_learning(progress):
        if progress.steps >= 100:
            raise el.StopLearning

    monkeypatch.setattr("everlearn.training.loop._PROGRESS_INTERVAL_SECONDS", 0)
    agent, stage = train_degrading_agent(on_progress=stop_learning)
    assert (stage.steps, stage.curve[-1][1], agent.evaluate("second").mean) == (100, 1, 1)
