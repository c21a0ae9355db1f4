"""Soft actor-critic and continuous actions."""

from dataclasses import replace
from math import exp, log

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from helpers import (
    RecordingMethod,
    collect_policy_outputs,
    create_agent,
    create_layout,
    create_quick_settings,
    create_steer_task,
    create_trained_agent,
    learn_task,
)
from probes import Dial, Recall, TargetActionEnv
from torch import distributions, nn, tensor

import everlearn as el
from everlearn.algorithms.losses import compute_task_weights
from everlearn.algorithms.sac import SoftActorCritic
from everlearn.algorithms.value_heads import HistogramHead
from everlearn.backend.module_stack import ModuleStack
from everlearn.networks.outputs import decode_gaussian, sample_squashed_actions
from everlearn.replay.batch import Batch
from everlearn.training.recipes import create_paper_settings

CUES = np.eye(2, dtype=np.float32)
UNIT_BOX = Box(-1, 1, (1,))


def create_target_task(space=UNIT_BOX, targets=(-0.5, 0.5), **kwargs):
    return el.Task(TargetActionEnv, "target", kwargs={"space": space, "targets": targets, **kwargs})


def create_sac(task, actor, settings):
    generators, compression = [np.random.default_rng(0)], torch.zeros(1, 1)
    return SoftActorCritic(actor, create_layout(task), settings, generators, compression)


def select_actions(agent, observations=CUES):
    return np.array([agent.policy("target")(observation) for observation in observations])


class ConstantGaussian(nn.Module):
    """Outputs mean 0 and standard deviation 0.015 (entropy -2.8) for every observation."""

    def __init__(self):
        super().__init__()
        self.outputs = nn.Parameter(tensor([0.0, -3.0]))

    def forward(self, inputs):
        return self.outputs.expand(len(inputs["observation"]), -1)


class ContinuousRecall(Recall):
    action_space = UNIT_BOX

    def compute_outcome(self, action):
        terminated = self.step_count > self.delay
        return terminated * float(action[0]) * (2 * self.answer - 1), terminated


def test_log_probs_are_those_of_a_squashed_gaussian():
    outputs, noise = torch.randn(2, 50, 6).double(), torch.randn(2, 50, 3).double()
    mean, log_std = decode_gaussian(outputs)
    reference = distributions.TransformedDistribution(
        distributions.Normal(mean, log_std.exp()), distributions.TanhTransform()
    )
    actions, log_probs = sample_squashed_actions(outputs, noise)
    torch.testing.assert_close(actions, (mean + log_std.exp() * noise).tanh())
    torch.testing.assert_close(log_probs, reference.log_prob(actions).sum(-1))


@pytest.mark.parametrize("mean", [-50.0, 50.0])
def test_log_probs_stay_exact_where_tanh_is_saturated(mean):
    outputs = tensor([mean, 0.0])
    expected = -log(2 * np.pi) / 2 - decode_gaussian(outputs)[1].item() + 100 - log(4)
    assert sample_squashed_actions(outputs, torch.zeros(1))[1].item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("twin_value", "has_termination", "expected"),
    [("minimum", False, 4), ("mean", True, 5), ("auto", False, 5), ("auto", True, 4)],
)
def test_the_soft_target_combines_the_twins_and_adds_entropy(twin_value, has_termination, expected):
    task, actor = create_target_task(), ModuleStack([ConstantGaussian()])
    overrides = {"critic_width": 4, "temperature": 0.5, "twin_value": twin_value}
    settings = replace(create_paper_settings(task.format, 100), **overrides)
    algorithm = create_sac(task, actor, settings)
    algorithm._target.module.output.bias.data = tensor([4.0, 6.0]).view(2, 1, 1)
    inputs, noise = {"observation": torch.zeros(1, 2, 2)}, torch.zeros(1, 2, 1)
    discounts = tensor([[0.5, 0.0 if has_termination else 0.5]])
    targets = algorithm.compute_targets(
        Batch(inputs, noise, torch.ones(1, 2), discounts, inputs), noise
    )
    log_prob = sample_squashed_actions(actor(inputs), noise)[1][0, 0].item()
    assert targets[0, 0].item() == pytest.approx(1 + 0.5 * (expected - 0.5 * log_prob))


def fit_logits(head, targets):
    """Return the logits that minimise the loss: the log of the mean target histogram."""
    logits = torch.zeros(1, 1, 1, 101, requires_grad=True)
    head.compute_loss(logits.expand(-1, -1, len(targets), -1), tensor([targets]), None).backward()
    return (1 / 101 - logits.grad).clamp(min=1e-12).log()


@pytest.mark.parametrize("targets", [[0.0], [0.3], [-30.0], [1.0, 1.0, 1.0, -30.0]])
def test_a_histogram_has_the_mean_of_its_targets(targets):
    head = HistogramHead(101, torch.device("cpu"))
    value = head.compute_values(fit_logits(head, targets)).item()
    assert value == pytest.approx(np.mean(targets), rel=1e-3, abs=1e-4)


def test_a_rescaled_histogram_has_the_rescaled_value():
    head = HistogramHead(101, torch.device("cpu"))
    logits = fit_logits(head, [10.0])
    head.rescale_layer(logits[0], lambda values: values / 5)
    assert head.compute_values(logits).item() == pytest.approx(2, rel=0.01)


def test_task_weights_fall_with_temperature_and_average_one():
    assert compute_task_weights([log(2), None, log(6)]) == pytest.approx([1.5, 1, 0.5])
    assert compute_task_weights([None, None]) == [1, 1]


@pytest.mark.parametrize(("target_entropy", "direction"), [(-1.0, 1), (-5.0, -1)])
def test_the_temperature_rises_below_the_target_entropy_and_falls_above_it(
    target_entropy, direction
):
    task, actor = create_target_task(), ModuleStack([ConstantGaussian()])
    settings = replace(
        create_paper_settings(task.format, 100),
        batch_size=64,
        critic_width=4,
        temperature=exp(-2),
        entropy_start=target_entropy,
        entropy_end=target_entropy,
    )
    algorithm, zeros = create_sac(task, actor, settings), torch.zeros(1, 64)
    inputs = {"observation": torch.zeros(1, 64, 2)}
    noise = torch.from_numpy(algorithm.sample_noise(64))
    batch = Batch(inputs, zeros[..., None], zeros, zeros, inputs)
    batch = batch._replace(targets=algorithm.compute_targets(batch, noise))
    assert algorithm.begin_update(0.0, 0.5)
    algorithm.update_critics(batch)
    algorithm.compute_loss(batch, actor, noise).loss.backward()
    assert direction * (log(algorithm.temperature) + 2) > 1e-4
    # The critics output zero, so the actor's only gradient increases its standard deviation.
    assert actor.module.outputs.grad[1] < 0


@pytest.mark.sampled(stride=3)
@pytest.mark.parametrize("reward", [1.0, 1e8, 1e-8])
def test_the_optimal_action_is_learned_at_any_reward_scale(reward):
    agent = create_trained_agent(create_target_task(reward=reward), 300)
    assert select_actions(agent).ravel() == pytest.approx([-0.5, 0.5], abs=0.15)
    assert agent.evaluate("target").mean == pytest.approx(reward, rel=0.15, abs=0)


def test_bounds_are_reached_at_both_ends(actions_taken):
    agent = create_trained_agent(
        create_target_task(Box(2, 10, (1,)), (0, 12)), 300, temperature=0.002
    )
    assert select_actions(agent).tolist() == [[2], [10]]
    assert (np.min(actions_taken), np.max(actions_taken)) == (2, 10)


@pytest.mark.parametrize(
    "space",
    [
        Box(-3, 1, ()),
        Box(np.float32([[0, -2, 5], [1, 1, -9]]), np.float32([[1, 2, 6], [3, 1, -8]])),
        Box(0.1, 0.7, (2,), np.float64),
    ],
    ids=["scalar", "matrix with a fixed entry", "float64"],
)
def test_actions_have_the_shape_type_and_bounds_of_the_space(space, actions_taken):
    agent = create_trained_agent(create_target_task(space), 40)
    actions = [*actions_taken, *map(agent.policy("target"), CUES)]
    assert len(actions) == 42
    assert all(a.shape == space.shape and a.dtype == space.dtype and a in space for a in actions)
    action_format = create_target_task(space).format.actions
    for action in actions:
        assert action_format.to_env(action_format.from_env(action)[None])[0] == pytest.approx(
            action, abs=1e-5
        )


def test_a_time_limit_is_bootstrapped_through(monkeypatch):
    targets, update_critics = [], SoftActorCritic.update_critics

    def record_targets(self, batch):
        targets.append(batch.targets.mean().item())
        return update_critics(self, batch)

    monkeypatch.setattr(SoftActorCritic, "update_critics", record_targets)
    task = el.Task(Dial, kwargs={"low": [0], "high": [1]}, max_episode_steps=3)
    settings = {"temperature": 1e-5, "reward_scaling": "none", "learning_rate": 0.03}
    create_trained_agent(task, 300, n_step=2, target_period=4, **settings)
    assert targets[-1] == pytest.approx(10, abs=0.3)


def test_a_revisit_uses_the_actor_immediately_and_delays_its_updates_for_critic_warm_up(
    actions_taken,
):
    settings = create_quick_settings()
    del settings["critic_warm_up"]
    agent = create_agent(RecordingMethod)
    first = agent.learn(create_target_task(targets=(5, 5)), 120, settings | {"temperature": 0.002})
    assert (first.settings["critic_warm_up"], agent.method.update_steps[0]) == (0, 22)
    actions_taken.clear()
    warm_up_steps = agent.learn("target", 160).settings["critic_warm_up"]
    assert warm_up_steps > 0
    assert 20 + warm_up_steps < agent.method.update_steps[0] <= 24 + warm_up_steps
    assert np.mean(actions_taken[:20]) > 0.8


def test_the_actor_is_stepped_once_in_each_actor_period():
    agent = create_agent(RecordingMethod)
    learn_task(agent, create_target_task(), 40, actor_period=3)
    assert agent.method.update_steps == [26, 32, 38]


@pytest.mark.parametrize(
    ("memory", "extra"),
    [
        ("none", {"noise_memory": 5.0, "clues": 3, "n_step": 3, "target_update": "average"}),
        ("reservoir", {"priority_exponent": 0.5, "actor_period": 2, "steps_per_update": 1}),
    ],
)
def test_each_seed_of_a_population_matches_its_single_agent_run(memory, extra):
    task = create_steer_task(actions=None, memory=memory)
    settings = create_quick_settings(learning_rate=1e-3, **extra)
    agents = [create_agent(seed=seed) for seed in range(2)]
    stages = el.learn_together(agents, task, 44, settings)
    assert [stage.settings["population"] for stage in stages] == [2, 2]
    for seed, agent in enumerate(agents):
        single_agent = create_agent(seed=seed)
        single_agent.learn(task, 44, settings)
        assert collect_policy_outputs(agent, task) == pytest.approx(
            collect_policy_outputs(single_agent, task), abs=2e-3
        )


def test_seeds_that_stop_at_different_times_match_their_single_agent_runs():
    class RandomTerminationEnv(TargetActionEnv):
        def compute_outcome(self, action):
            return super().compute_outcome(action)[0], self.np_random.random() < 0.3

    task = el.Task(RandomTerminationEnv, kwargs={"space": UNIT_BOX, "targets": (0, 1)})
    settings = create_quick_settings(learning_rate=1e-3, max_episodes=12)
    agents = [create_agent(seed=seed) for seed in range(3)]
    stages = el.learn_together(agents, task, 200, settings)
    assert len({stage.steps for stage in stages}) > 1
    for seed, agent in enumerate(agents):
        single_agent = create_agent(seed=seed)
        single_agent.learn(task, 200, settings)
        assert collect_policy_outputs(agent, task) == pytest.approx(
            collect_policy_outputs(single_agent, task), abs=2e-3
        )


def test_memory_carries_a_cue_to_a_continuous_action():
    task = el.Task(ContinuousRecall, kwargs={"delay": 1}, memory="reservoir")
    assert min(create_trained_agent(task, 240).evaluate(task).returns) > 0.7


def test_memory_receives_the_executed_continuous_action():
    task = el.Task(Dial, kwargs={"low": [2], "high": [10]}, memory="reservoir")
    policy, observation = create_trained_agent(task, 40).policy(task), np.ones(1, np.float32)

    def select_second_action(get_previous_action):
        policy.reset()
        policy_action = policy(observation)
        return policy(observation, previous_action=get_previous_action(policy_action)).item()

    default_action = select_second_action(lambda policy_action: None)
    assert select_second_action(lambda policy_action: policy_action) == pytest.approx(
        default_action, abs=1e-5
    )
    assert (
        abs(
            select_second_action(lambda policy_action: [2])
            - select_second_action(lambda policy_action: [10])
        )
        > 1e-3
    )
    for invalid_action in ([1, 2], [np.nan], "left"):
        with pytest.raises(el.UsageError, match="previous_action must be finite numbers"):
            select_second_action(
                lambda policy_action, invalid_action=invalid_action: invalid_action
            )


def test_continuous_actions_are_learned_from_images():
    images = np.zeros((2, 6, 6, 1), np.uint8)
    images[0, :3] = images[1, 3:] = 255
    agent = create_trained_agent(
        create_target_task(sights=(Box(0, 255, (6, 6, 1), np.uint8), images)), 300
    )
    assert select_actions(agent, images).ravel() == pytest.approx([-0.5, 0.5], abs=0.2)


def test_critics_are_not_part_of_the_policy():
    agent = create_trained_agent(create_target_task(), 30)
    assert agent.parameter_count == 3 * 16 + 17 * 16 + 17 * 2
    with pytest.raises(el.UsageError, match="does not include the critics"):
        agent.policy("target").values(CUES[0])
