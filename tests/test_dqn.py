from dataclasses import replace
from math import exp

import numpy as np
import pytest
import torch
from helpers import create_cue_task, set_linear
from torch import nn, tensor

import everlearn as el
from everlearn.algorithms.dqn import DoubleDQN
from everlearn.algorithms.losses import (
    compute_double_q_value,
    compute_n_step_target,
    compute_td_loss,
)
from everlearn.backend.module_stack import ModuleStack
from everlearn.core.actions import Actions
from everlearn.networks.outputs import QValueDecoder
from everlearn.networks.value_transform import compress_values
from everlearn.replay.batch import Batch
from everlearn.training.recipes import create_paper_settings


class ConstantQNetwork(nn.Module):
    """The same action values for every observation."""

    def __init__(self, values):
        super().__init__()
        self.values = nn.Parameter(tensor(values))

    def forward(self, inputs):
        return self.values.expand(len(inputs["x"]), -1)


DECODER = QValueDecoder(Actions(2))


def create_dqn(q_network, compression=0.0, **overrides):
    network = ModuleStack([q_network])
    settings = replace(create_paper_settings(create_cue_task().format, 100), **overrides)
    return DoubleDQN(network, DECODER, settings, tensor([[compression]])), network


def create_batch(algorithm, action=0, reward=0.0, discount=1.0):
    """Return a batch of one transition, with its TD target."""
    inputs = {"x": torch.zeros(1, 1, 1)}
    batch = Batch(inputs, tensor([[action]]), tensor([[reward]]), tensor([[discount]]), inputs)
    return batch._replace(targets=algorithm.compute_targets(batch))


def compute_target(algorithm, **arguments):
    return create_batch(algorithm, **arguments).targets.item()


def test_the_online_network_selects_the_action_and_the_target_network_evaluates_it():
    next_values = compute_double_q_value(
        DECODER,
        online_values=tensor([[9.0, 0.0], [0.0, 9.0], [0.0, 9.0]]),
        target_values=tensor([[2.0, 100.0], [100.0, 8.0], [100.0, 100.0]]),
    )
    targets = compute_n_step_target(tensor([1.0, 2.0, 3.0]), tensor([0.5, 0.25, 0.0]), next_values)
    assert targets.tolist() == [2, 4, 3]


def test_double_dqn_evaluates_the_online_action_with_its_target_network():
    q_network = ConstantQNetwork([10.0, 4.0])
    algorithm, _ = create_dqn(q_network)
    q_network.values.data = tensor([0.0, 1.0])
    assert compute_target(algorithm, reward=1.0, discount=0.5) == 1 + 0.5 * 4


@pytest.mark.parametrize(("huber", "expected"), [(False, (0.125 + 4.5) / 2), (True, 2.625 / 2)])
def test_td_losses_match_hand_computed_values(huber, expected):
    assert compute_td_loss(tensor([0.5, -1.0]), tensor([0.0, 2.0]), None, huber) == expected


def test_the_loss_applies_importance_weights_and_sums_over_seeds():
    values, weights = tensor([[2.0, 4.0], [2.0, 2.0]]), tensor([[1.0, 0.5], [3.0, 0.0]])
    assert compute_td_loss(values, torch.zeros(2, 2), weights, huber=False) == (2 + 4) / 2 + 6 / 2


def test_a_column_never_broadcasts_against_a_row():
    row, column = torch.zeros(3), torch.zeros(3, 1)
    with pytest.raises(ValueError, match="Shapes differ"):
        compute_td_loss(row, column, None, huber=True)
    with pytest.raises(ValueError, match="Shapes differ"):
        compute_td_loss(row, row, column, huber=True)
    with pytest.raises(ValueError, match="Shapes differ"):
        compute_n_step_target(column, row, row)


def test_the_gradient_reaches_the_action_taken_and_not_the_target():
    q_network = ConstantQNetwork([1.0, 5.0])
    algorithm, network = create_dqn(q_network, loss="squared")
    output = algorithm.compute_loss(create_batch(algorithm, 0, 1.0, 0.5), network)
    output.loss.backward()
    assert output.diagnostics["td_errors"].item() == 1 - 3.5
    assert q_network.values.grad.tolist() == [-2.5, 0]


def test_after_a_rescale_targets_use_converted_values_until_the_network_is_refitted():
    q_network = ConstantQNetwork([8.0, 0.0])
    algorithm, _ = create_dqn(q_network, target_update="average", target_period=1)
    algorithm.rescale_values(np.array([0.25]), np.zeros(1))
    q_network.values.data = tensor([3.0, 0.0])
    algorithm.update_target_network(100, np.zeros(1))
    assert compute_target(algorithm) == 8 * 0.25
    for _ in range(1_000):
        algorithm.begin_update(0.0, 0.0)
    algorithm.update_target_network(200, np.zeros(1))
    assert compute_target(algorithm) == 3


def test_a_compressed_output_has_no_expected_error_at_the_mean_of_random_returns():
    returns, compression = tensor([[2.0] * 63 + [-100.0]]), tensor(0.25)
    q_network = ConstantQNetwork([compress_values(returns.mean(), compression).item(), 0.0])
    algorithm, network = create_dqn(q_network, compression.item(), loss="squared")
    inputs, zeros = {"x": torch.zeros(1, 64, 1)}, torch.zeros(1, 64)
    batch = Batch(inputs, zeros.long(), returns, zeros, inputs)
    output = algorithm.compute_loss(
        batch._replace(targets=algorithm.compute_targets(batch)), network
    )
    assert output.diagnostics["td_errors"].mean().item() == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize(("action", "target"), [(0, 2 - 0.5 * 4), (1, 2)])
def test_gap_increase_lowers_the_target_by_a_fraction_of_the_action_gap(action, target):
    q_network = ConstantQNetwork([1.0, 5.0])
    algorithm, network = create_dqn(q_network, gap_increase=0.5)
    output = algorithm.compute_loss(create_batch(algorithm, action, 2.0, 0.0), network)
    assert output.diagnostics["td_errors"].item() == q_network.values[action] - target


@pytest.mark.parametrize("envs", [1, 16])
def test_the_target_is_copied_once_a_period_however_many_envs_step(envs):
    q_network, target_values = ConstantQNetwork([0.0]), set()
    algorithm, _ = create_dqn(q_network, target_update="copy", target_period=40)
    for step_count in range(envs, 161, envs):
        q_network.values.data.fill_(step_count)
        algorithm.update_target_network(step_count, np.zeros(1))
        target_values.add(compute_target(algorithm))
    assert target_values == ({0, 40, 80, 120, 160} if envs == 1 else {0, 48, 80, 128, 160})


@pytest.mark.parametrize("envs", [1, 16])
def test_an_averaged_target_has_one_time_constant_however_many_envs_step(envs):
    q_network = ConstantQNetwork([0.0])
    algorithm, _ = create_dqn(q_network, target_update="average", target_period=80)
    q_network.values.data.fill_(1)
    for step_count in range(envs, 161, envs):
        algorithm.update_target_network(step_count, np.zeros(1))
    assert compute_target(algorithm) == pytest.approx(1 - exp(-2), abs=1e-5)


def test_a_target_period_in_episodes_ignores_steps():
    q_network = ConstantQNetwork([0.0])
    algorithm, _ = create_dqn(q_network, target_episodes=2, target_period=1)
    q_network.values.data.fill_(1)
    algorithm.update_target_network(1000, np.array([1]))
    assert compute_target(algorithm) == 0
    algorithm.update_target_network(1001, np.array([2]))
    assert compute_target(algorithm) == 1


def test_a_dueling_head_adds_the_value_to_centred_advantages():
    head = set_linear(el.Head("head", 1, 3, dueling=True).build(), [10.0, 1.0, 2.0, 6.0])
    assert head(torch.ones(1, 1))[0].tolist() == pytest.approx([8, 9, 13])


def test_the_head_stays_float32_under_bfloat16():
    head = set_linear(el.Head("head", 1, 2).build(), [100.0, 100.01])
    with torch.autocast("cpu", torch.bfloat16):
        values = head(torch.ones(1, 1, dtype=torch.bfloat16))
    assert values[0].tolist() == pytest.approx([100.0, 100.01], abs=1e-4)
