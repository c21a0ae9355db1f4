"""A captured graph computes the same results as eager execution, on the CPU and on a GPU."""

import copy
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, MultiDiscrete
from helpers import (
    ALL_METHODS,
    create_agent,
    create_cue_task,
    create_layout,
    create_method_settings,
    create_quick_settings,
    create_steer_task,
    tiny,
)
from probes import MaskedRoomsEnv, Recall, TargetActionEnv
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

import everlearn as el
from everlearn.backend import capture
from everlearn.backend.capture import GraphRunner
from everlearn.backend.cpu_graph import CpuGraph
from everlearn.backend.undo_log import capture_without_effects

FREQUENT_UPDATES = {
    "learning_starts": 8,
    "steps_per_update": 2,
    "batch_size": 8,
    "envs": 4,
    "epsilon_end": 0.3,
}


def count_calls(function):
    def wrapper(*inputs):
        wrapper.calls += 1
        return function(*inputs)

    wrapper.calls = 0
    return wrapper


def test_after_two_runs_only_the_kernels_run(device):
    total = torch.zeros(2, device=device)

    @count_calls
    def accumulate(inputs):
        scratch = torch.ones_like(total)
        scratch[0] += inputs["x"].sum()
        return {"twice": 2 * total.add_(scratch)[None]}

    runner = GraphRunner(device, enabled=True)
    for number in range(1, 6):
        result = runner.run_function("key", accumulate, {"x": np.float32([number, 0])})
    assert result["twice"].tolist() == [[2 * (5 + 15), 2 * 5]]
    assert accumulate.calls == 2


def test_each_key_and_shape_has_its_own_graph(device):
    runner = GraphRunner(device, enabled=True)
    for _ in range(4):
        assert runner.run_function("sum", torch.sum, np.ones(2)).item() == 2
        assert runner.run_function("sum", torch.sum, np.ones(3)).item() == 3
        assert runner.run_function("mean", torch.mean, np.ones(3)).item() == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x[x > 0],
        lambda x: x + torch.rand_like(x),
        lambda x: x + torch.from_numpy(np.ones(1)).to(x.device),
        lambda x: x * x.tolist()[0],
        lambda x: x * float(x.numpy(force=True)[0]),
    ],
    ids=["a branch", "a shape", "a random number", "an array", "to a list", "to an array"],
)
def test_data_dependent_and_random_functions_run_eagerly(function, device):
    runner, function = GraphRunner(device, enabled=True), count_calls(function)
    for _ in range(5):
        runner.run_function("key", function, np.ones(2))
    assert function.calls == 5


def test_a_graph_stays_valid_after_another_is_freed(device):
    matrix = np.ones((32, 4096), np.float32)
    kept, dropped = GraphRunner(device, True), GraphRunner(device, True)
    for runner in (kept, dropped) * 3:
        runner.run_function("key", lambda x: x @ x.T, matrix)
    dropped.clear_graphs()
    torch.cuda.empty_cache()
    assert kept.run_function("key", None, 2 * matrix).unique().tolist() == [4 * 4096]


@pytest.fixture
def compare_with_eager(monkeypatch):
    """Return a function that asserts that `train()` is equal with and without graph capture."""

    def compare(train, max_uncapturable=0):
        capturable_flags, run_warm_up = [], capture._CapturedFunction._run_warm_up

        def record_warm_up(self, function):
            result = run_warm_up(self, function)
            capturable_flags.append(self._is_capturable)
            return result

        monkeypatch.setattr(capture._CapturedFunction, "_run_warm_up", record_warm_up)
        captured_result = train()
        assert any(capturable_flags)
        assert capturable_flags.count(False) <= max_uncapturable
        monkeypatch.setattr(
            GraphRunner, "enabled", property(lambda _: False, lambda *_: None), False
        )
        assert train() == captured_result

    return compare


@pytest.mark.parametrize("actions", [("left", "right"), None], ids=["dqn", "sac"])
@pytest.mark.parametrize("method", ALL_METHODS)
@pytest.mark.sampled(stride=10)
def test_capture_is_bitwise_exact_for_every_method(method, actions, device, compare_with_eager):
    def train():
        agent = create_agent(method, device=device)
        for gain in (1, -1):
            task = create_steer_task(f"gain {gain}", "reservoir", actions=actions, gain=gain)
            agent.learn(
                task, 60, create_method_settings(method, **FREQUENT_UPDATES, actor_period=2)
            )
        return [agent.digest(task) for task in agent.tasks]

    # The architecture search reads its best candidates on the host, for actions and targets.
    compare_with_eager(train, max_uncapturable=99 if method == "learn-to-grow" else 0)


@pytest.mark.sampled(stride=3)
@pytest.mark.parametrize(
    ("task", "settings"),
    [
        (el.Task(Recall, kwargs={"kind": "image"}), {"priority_exponent": 0.6}),
        (el.Task(Recall, kwargs={"kind": "image"}, memory="reservoir"), {"precision": "bfloat16"}),
        (el.Task(Recall, kwargs={"kind": "symbols"}), {"optimizer": "rmsprop", "loss": "huber"}),
        (el.Task(MaskedRoomsEnv, action_mask=True), {"gap_increase": 0.5, "optimizer": "amsgrad"}),
        (el.Task(TargetActionEnv, kwargs={"space": MultiDiscrete([9, 8]), "targets": [0, 1]}), {}),
        (
            el.Task(TargetActionEnv, kwargs={"space": Box(0, 1), "targets": [0, 1]}),
            {"precision": "bfloat16"},
        ),
    ],
    ids=["priorities", "image memory", "rmsprop", "masks", "several choices", "sac in bfloat16"],
)
def test_capture_is_bitwise_exact_for_the_default_networks(
    task, settings, device, compare_with_eager
):
    def train():
        agent = create_agent(network=None, device=device)
        agent.learn(task, 40, create_quick_settings(**FREQUENT_UPDATES | settings))
        return agent.digest(task.name)

    compare_with_eager(train)


def test_capture_is_bitwise_exact_for_joint_training(device, compare_with_eager):
    def train():
        agent = create_agent("finetune", device=device)
        tasks = [
            create_steer_task("a", actions=None),
            create_steer_task("b", actions=None, gain=-1),
            create_steer_task("c"),
        ]
        agent.learn(tasks, [40, 60, 50], create_quick_settings(**FREQUENT_UPDATES, actor_period=2))
        return [agent.digest(task) for task in agent.tasks]

    compare_with_eager(train)


def test_capture_is_bitwise_exact_when_seeds_stop_at_different_steps(device, compare_with_eager):
    def train():
        agents = [create_agent(seed=seed, device=device) for seed in range(3)]
        task = el.Task("CartPole-v1", hide=[1], memory="reservoir")
        stages = el.learn_together(
            agents, task, 400, create_quick_settings(**FREQUENT_UPDATES, max_episodes=5)
        )
        assert len({stage.steps for stage in stages}) > 1
        return [agent.digest(task.name) for agent in agents]

    compare_with_eager(train)


class CountingLinear(nn.Linear):
    calls = 0

    def forward(self, x):
        CountingLinear.calls += 1
        return super().forward(x)


@pytest.mark.parametrize("user_code", ["module", "penalty"])
@pytest.mark.parametrize("is_repeatable", [False, True])
def test_user_code_runs_on_every_update_unless_the_plan_is_repeatable(
    user_code, is_repeatable, device
):
    class Penalised(el.Plan):
        if is_repeatable:
            repeatable = True

        def __init__(self, network):
            super().__init__(network)
            weights = list(network.parameters())
            self.penalty = count_calls(lambda: weights[0].sum() * 0)
            self.step = el.Update(network, weights, self.penalty)

        def update(self, steps):
            return self.step

    class CustomMethod(el.Method):
        def build(self, layout, options):
            def create_module(slot):
                is_custom = user_code == "module" and slot == layout.body[-1]
                return CountingLinear(slot.layer.inputs, 2) if is_custom else slot.layer.build()

            return el.Network(layout, create_module)

        def begin(self, lesson):
            plan = super().begin(lesson)
            self.plan = Penalised(plan.network) if is_repeatable or user_code == "penalty" else plan
            return self.plan

    agent, CountingLinear.calls = create_agent(CustomMethod, network=tiny, device=device), 0
    agent.learn(
        create_cue_task(),
        100,
        create_quick_settings(learning_starts=18, observation_scaling="bounds"),
    )
    calls = CountingLinear.calls if user_code == "module" else agent.method.plan.penalty.calls
    assert calls < 20 if is_repeatable else calls >= 40


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda p: pickle.loads(pickle.dumps(p))])
def test_a_policy_that_has_acted_can_be_copied(duplicate):
    agent = create_agent()
    agent.learn(create_cue_task(), 200, create_quick_settings())
    policy, cues = agent.policy("cue"), np.eye(2, dtype=np.float32)[[0, 1, 0, 1, 1]]
    assert [policy(cue) for cue in cues] == [0, 1, 0, 1, 1]
    assert list(map(duplicate(policy), cues)) == [0, 1, 0, 1, 1]


def test_later_calls_do_not_overwrite_returned_values():
    agent = create_agent()
    agent.learn(create_steer_task(), 60, create_quick_settings())
    policy, observations = agent.policy("steer"), np.eye(3, dtype=np.float32)[[0, 1, 2, 0]]
    first, *others, last = [policy.values(observation) for observation in observations]
    assert first.tolist() == last.tolist()
    assert all(first.tolist() != other.tolist() for other in others)


@dataclass(frozen=True)
class SequenceLayer(el.Layer):
    """A layer that treats each row as a sequence of length 1."""

    architecture: str

    def build(self):
        if self.architecture == "lstm":
            inner = nn.LSTM(8, 8, batch_first=True)
        else:
            inner = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        return nn.Sequential(nn.Unflatten(1, (1, 8)), inner)

    def build_adapter(self):
        raise NotImplementedError

    def activate(self, output):
        return (output[0] if self.architecture == "lstm" else output).flatten(1)


@pytest.mark.parametrize(
    ("architecture", "precision"), [("lstm", "float32"), ("attention", "bfloat16")]
)
def test_layers_with_fused_kernels_learn_as_they_do_eagerly(architecture, precision, monkeypatch):
    def create_blueprint(task):
        encoders = {"observation": [el.Dense("fc1", 2, 8)]}
        return el.Blueprint(encoders, [SequenceLayer("fc2", architecture)], el.Head("out", 8, 2))

    def train():
        agent = create_agent(network=create_blueprint)
        agent.learn(
            create_cue_task(), 40, create_quick_settings(**FREQUENT_UPDATES, precision=precision)
        )
        return agent.digest("cue")

    captured_result = train()
    monkeypatch.setattr(el.Plan, "repeatable", False)
    assert captured_result == train()


def test_an_lstm_is_not_captured_even_on_request():
    lstm, runner = nn.LSTM(4, 4), GraphRunner(torch.device("cpu"), enabled=True)

    def compute_gradient(x):
        return torch.autograd.grad(lstm(x)[0].sum(), lstm.weight_ih_l0)[0]

    for x in torch.randn(5, 2, 3, 4):
        assert torch.equal(runner.run_function("key", compute_gradient, x), compute_gradient(x))


@pytest.mark.parametrize(
    "customize",
    [
        lambda plan: plan.network.layers[0].weight.register_hook(print),
        lambda plan: plan.network.layers[0].register_full_backward_pre_hook(print),
        lambda plan: plan.network.register_forward_hook(print),
        lambda plan: setattr(plan.network, "forward", print),
        lambda plan: setattr(plan, "update", print),
        lambda plan: setattr(plan, "repeatable", False),
    ],
)
def test_a_plan_with_hooks_or_patched_methods_is_not_captured(customize):
    plain, customized = (
        el.Plan(el.Network(create_layout(create_cue_task()), lambda slot: slot.layer.build()))
        for _ in "ab"
    )
    customize(customized)
    assert (plain.repeatable, customized.repeatable) == (True, False)


def test_a_policy_acts_in_float32_within_autocast():
    agent = create_agent()
    agent.learn(create_cue_task(), 40, create_quick_settings())
    expected, policy = agent.policy("cue").values([1.0, 0]).tolist(), agent.policy("cue")
    with torch.autocast("cpu", torch.bfloat16):
        assert [policy.values([1.0, 0]).tolist() for _ in range(3)] == [expected] * 3


@pytest.mark.parametrize("earlier_calls", [0, 1, 3])
def test_capturing_without_effects_undoes_replays_that_dispatch_nothing(
    earlier_calls, device, monkeypatch
):
    replay_kernels = CpuGraph.replay_kernels

    def replay_without_dispatch(graph):  # As a CUDA graph does.
        with _disable_current_modes():
            replay_kernels(graph)

    monkeypatch.setattr(CpuGraph, "replay_kernels", replay_without_dispatch)
    runner, weight = GraphRunner(device, True), torch.zeros(1, device=device)

    def add_one():
        runner.run_function("add", weight.add_, np.ones(1, np.float32))

    for _ in range(earlier_calls):
        add_one()
    capture_without_effects(add_one)
    add_one()
    assert weight.item() == earlier_calls + 1
