"""`Update.batch_loss`: a method's loss term that reads the batch and the network's outputs."""

from math import atanh

import pytest
import torch
from gymnasium.spaces import Box
from helpers import create_agent, create_cue_task, create_quick_settings, learn_task
from probes import Endless, TargetActionEnv

import everlearn as el

DQN_TASK = create_cue_task("dqn", size=3)
SAC_TASK = el.Task(
    TargetActionEnv, "sac", kwargs={"space": Box(-1, 1, (1,)), "targets": [[-0.8], [-0.8]]}
)
each_algorithm = pytest.mark.parametrize("task", [DQN_TASK, SAC_TASK], ids=["dqn", "sac"])


def create_loss_agent(compute_loss, is_captured=False):
    """Return an agent whose batch loss is `compute_loss(task name, network, batch, outputs)`."""

    class BatchLossPlan(el.Plan):
        repeatable = is_captured

        def __init__(self, network, task):
            super().__init__(network)
            self.step = el.Update(
                network,
                el.get_trainable_parameters(network),
                batch_loss=lambda batch, outputs: compute_loss(task, network, batch, outputs),
            )

        def update(self, steps):
            return self.step

    class BatchLossMethod(el.Method):
        def build(self, layout, options):
            return el.Network(layout, lambda slot: slot.layer.build())

        def begin(self, lesson):
            return BatchLossPlan(super().begin(lesson).network, lesson.task)

        def finish(self, lesson, plan, sample):
            self.tensors[lesson.task] = plan.network(sample(8).inputs).detach()
            return plan.network

    return create_agent(BatchLossMethod)


def assert_final_outputs(agent, task_name, expected):
    outputs = agent.method.tensors[task_name].flatten().tolist()
    assert outputs == pytest.approx([expected] * len(outputs), abs=0.05)


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize("is_captured", [False, True], ids=["eager", "captured"])
def test_a_dominant_term_determines_the_q_values(is_captured):
    def compute_loss(task, network, batch, outputs):
        return 1e3 * (outputs - outputs.new_full((), 3.0)).square().mean()

    agent = create_loss_agent(compute_loss, is_captured)
    learn_task(agent, DQN_TASK, 400)
    assert_final_outputs(agent, "dqn", 3)


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize("is_captured", [False, True], ids=["eager", "captured"])
def test_a_dominant_term_determines_the_continuous_action(is_captured):
    def compute_loss(task, network, batch, outputs):
        return 1e3 * (outputs[:, 0] - atanh(0.5)).square().mean()

    agent = create_loss_agent(compute_loss, is_captured)
    learn_task(agent, SAC_TASK, 300)
    # The reward alone would give -0.8.
    assert agent.policy("sac")([1, 0]) == pytest.approx([0.5], abs=0.05)


@each_algorithm
def test_a_zero_term_changes_nothing(task):
    agents = create_loss_agent(lambda *arguments: 0 * arguments[-1].sum()), create_agent("scratch")
    for agent in agents:
        learn_task(agent, task)
    assert agents[0].digest(task.name) == agents[1].digest(task.name)


@pytest.mark.sampled(stride=2)
@each_algorithm
def test_a_captured_term_reads_each_new_batch_without_running_python(task):
    def train_agent(is_captured):
        calls = []

        def compute_loss(name, network, batch, outputs):
            calls.append(name)
            next_values = network(batch.next_inputs)[:, 0]
            errors = (
                outputs[:, 0] - batch.returns - batch.targets + (batch.discounts + 1) * next_values
            )
            return errors.square().mean()

        agent = create_loss_agent(compute_loss, is_captured)
        learn_task(agent, task, 100)
        return torch.nn.utils.parameters_to_vector(
            agent.method.networks[task.name].parameters()
        ), len(calls)

    eager_weights, eager_call_count = train_agent(False)
    captured_weights, captured_call_count = train_agent(True)
    torch.testing.assert_close(captured_weights, eager_weights)
    assert captured_call_count < eager_call_count / 4


@each_algorithm
def test_the_batch_has_every_field_and_the_outputs_belong_to_its_inputs(task):
    batches = []

    def compute_loss(name, network, batch, outputs):
        assert outputs.requires_grad
        torch.testing.assert_close(outputs, network(batch.inputs))
        batches.append(batch)
        return 0 * outputs.sum()

    learn_task(create_loss_agent(compute_loss), task)
    batch, input_shape = batches[-1], (32, task.format.inputs[0].size)
    assert isinstance(batch, el.Batch)
    assert (
        batch.inputs["observation"].shape == batch.next_inputs["observation"].shape == input_shape
    )
    assert batch.actions.shape == ((32, 1) if task is SAC_TASK else (32,))
    # Every episode terminates after one step, so the TD target is the scaled reward.
    assert batch.discounts.tolist() == [0] * 32
    assert batch.targets.tolist() == batch.returns.tolist()
    assert len(set(batch.returns.tolist())) > 1


def test_discounts_are_those_of_n_steps_in_a_continuing_episode():
    discounts = []

    def compute_loss(name, network, batch, outputs):
        discounts.extend(batch.discounts.tolist())
        return 0 * outputs.sum()

    task = el.Task(Endless, max_episode_steps=1_000)
    learn_task(create_loss_agent(compute_loss), task, gamma=0.5, n_step=2)
    assert min(discounts) == 0.25


@pytest.mark.slow
def test_joint_tasks_each_get_their_own_batch_and_term():
    tasks = [create_cue_task("low", size=2), create_cue_task("high", size=3)]
    expected_values, input_sizes = {"low": -2.0, "high": 3.0}, set()

    def compute_loss(name, network, batch, outputs):
        input_sizes.add((name, batch.inputs["observation"].shape[1]))
        return 1e3 * (outputs - expected_values[name]).square().mean()

    agent = create_loss_agent(compute_loss, is_captured=True)
    agent.learn(tasks, 800, create_quick_settings())
    assert input_sizes == {("low", 2), ("high", 3)}
    for name, expected in expected_values.items():
        assert_final_outputs(agent, name, expected)


@pytest.mark.parametrize("is_captured", [False, True], ids=["eager", "captured"])
@pytest.mark.parametrize(
    ("compute_term", "message"),
    [(lambda outputs: outputs.sum(1), r"shape \(32,\)"), (lambda outputs: 0.5, "float")],
    ids=["per row", "float"],
)
def test_a_term_that_is_not_a_scalar_tensor_is_refused(compute_term, message, is_captured):
    agent = create_loss_agent(lambda *arguments: compute_term(arguments[-1]), is_captured)
    with pytest.raises(
        el.UsageError, match=f"batch_loss must return a scalar tensor, not {message}"
    ):
        learn_task(agent, DQN_TASK)
