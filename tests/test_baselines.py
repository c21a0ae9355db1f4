"""The baselines follow their papers: PackNet, EWC, progressive networks and shared critics."""

from math import exp, log
from pathlib import Path

import pytest
import torch
from helpers import (
    create_agent,
    create_cue_task,
    create_layout,
    create_steer_task,
    format_task_table,
    learn_task,
    save_and_reload,
    set_linear,
    write_experiment,
)
from probes import Recall

import everlearn as el
from everlearn.core.actions import ContinuousActions, HybridActions
from everlearn.methods.ewc import EWC, EWCOptions
from everlearn.methods.packnet import PruningPlan
from everlearn.methods.progressive import LateralAdapter, Progressive

STORED_RUN = Path(__file__).parent / "stored" / "format-2" / "run"
ignore_no_updates = pytest.mark.filterwarnings("ignore:.*will learn nothing")


def count_used_weights(agent, layer_index):
    """Return the number of a layer's weights that each PackNet task reads."""
    networks = agent.method.networks.values()
    return [int(network.layers[layer_index].mask0.sum()) for network in networks]


def begin_stage(method, task, layout, options=None):
    plan = method.begin(el.Lesson(task, layout, 1, options))
    method.networks[task] = plan.network
    return plan


@ignore_no_updates
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [23, 46, 69, 92]),  # 256 / 11 each.
        ({"task_count": 3}, [64, 128, 192, 224]),  # A further task claims half of the last share.
        ({"keep": 0.5}, [128, 192, 224, 240]),
    ],
)
def test_packnet_claims_its_share_of_each_matrix(options, expected):
    agent = create_agent("packnet")
    for name in "abcd":
        learn_task(agent, create_cue_task(name), 2, packnet=options)
    assert count_used_weights(agent, 1) == expected


def test_an_experiment_divides_each_matrix_among_the_stages_that_use_it(
    run_train_command, tmp_path
):
    tasks = [format_task_table(name, 2) for name in "ab"]
    tasks.append(format_task_table("c", 2, extra="kwargs = { size = 3 }"))
    experiment = write_experiment(tmp_path, 'methods = "packnet"' + "".join(tasks))
    assert run_train_command(experiment).exit_code == 0
    agent = el.load(tmp_path / "out" / "packnet" / "seed-0" / "agent", "cpu")
    assert count_used_weights(agent, 1) == [64, 128, 192]
    # Two tasks share an encoder of 32 weights, and one has an encoder of 48.
    assert count_used_weights(agent, 0) == [11, 21, 24]


def test_a_later_packnet_task_starts_from_the_claimed_weights_and_trains_no_shared_bias(
    monkeypatch,
):
    agent = create_agent("packnet")
    learn_task(agent, create_cue_task("first"), 30)
    first = agent.method.networks["first"].layers[1]
    learn_task(agent, create_cue_task("dropped"), 30)
    agent.drop("dropped")
    initial_weights, prepare = [], PruningPlan.prepare

    def prepare_and_record(plan):
        prepare(plan)
        initial_weights.append(plan.network.layers[1].module.weight.detach().clone())

    monkeypatch.setattr(PruningPlan, "prepare", prepare_and_record)
    learn_task(agent, create_cue_task("second", size=3), 30)
    second = agent.method.networks["second"]
    assert torch.equal(initial_weights[0], first.module.weight * first.mask0)
    assert torch.equal(second.layers[1].module.bias, first.module.bias)
    assert second.layers[0].module.bias.requires_grad  # The encoder is new.


def test_ewc_gives_a_task_unpenalized_biases_and_gains_in_the_layers_that_it_shares():
    method, layout = EWC(), create_layout(create_cue_task())
    trunk = begin_stage(method, "first", layout, EWCOptions()).network.layers[1]
    wider_layout = create_layout(create_cue_task(size=3))
    module = begin_stage(method, "second", wider_layout, EWCOptions()).network.layers[1]
    assert [method.describe(task) for task in ("first", "second")] == [[], ["fc2"]]
    set_linear(trunk, [0.25] * 256, 1.0)
    assert module(torch.ones(1, 16)).tolist() == [[5.0] * 16]
    module.bias.data.fill_(2)
    module.gain.data.fill_(3)
    assert module(torch.ones(1, 16)).tolist() == [[21.0] * 16]

    method.tensors["trunk/Dense(name='fc2', inputs=16, outputs=16, normalize=False)/bias"] = (
        torch.ones(16)
    )
    update = begin_stage(method, "first", layout, EWCOptions(strength=2.0)).update(0)
    assert method.describe("first") == ["fc2"]
    for parameter in update.parameters:
        parameter.data += 1
    assert update.penalty().item() == pytest.approx(16)  # Only the shared bias.


def compute_fisher_diagonal(actions, outputs):
    compute_terms = el.create_decoder(actions).compute_fisher_terms
    return (
        torch.autograd.functional.jacobian(compute_terms, torch.tensor(outputs))
        .square()
        .sum(0)
        .tolist()
    )


# The output -1.1 gives log(std) = -2, with a slope of 1.5.
GAUSSIAN_INFORMATION = [1 / exp(-2) ** 2, 2 * 1.5**2]


def test_the_fisher_information_of_a_gaussian_includes_its_standard_deviation():
    actions = ContinuousActions((-1.0,), (1.0,), (1,), "float32")
    assert compute_fisher_diagonal(actions, [3.0, -1.1]) == pytest.approx(GAUSSIAN_INFORMATION)


def test_the_fisher_information_of_mixed_actions_includes_the_choice():
    actions = HybridActions((-1.0,), (1.0,), (1,), "float32", sizes=(2,), starts=(0,))
    information = compute_fisher_diagonal(actions, [log(3), 0.0, 3.0, -1.1, 0.0, 0.0, 0.0, 0.0])
    # p (1 - p) for each logit. The second option is not chosen, so its offsets have none.
    expected = [3 / 16] * 2 + GAUSSIAN_INFORMATION * 2 + [0, 0]
    assert information == pytest.approx(expected, rel=1e-5)


def test_a_layout_infers_its_shapes_once_and_draws_no_random_numbers(monkeypatch):
    layout, rng_state = create_layout(create_cue_task(size=3)), torch.get_rng_state()
    expected = [((3,), (16,)), ((16,), (16,)), ((16,), (2,))]
    assert list(layout.infer_shapes().values()) == expected
    assert torch.equal(torch.get_rng_state(), rng_state)
    monkeypatch.delattr(el.Dense, "build")
    assert list(layout.infer_shapes().values()) == expected


def test_a_lateral_adapter_scales_each_column_and_projects_channels():
    adapter = LateralAdapter(el.Conv("conv", 1, 1, 2), (1, 2, 2), column_count=2)
    adapter.scales.data = torch.tensor([[2.0], [3.0]])
    adapter.projection.weight.data = torch.tensor([[1.0, -1.0]])
    set_linear(adapter.output, [1.0, 1.0, 1.0, 10.0])
    first, second = torch.arange(4.0).view(1, 1, 2, 2), torch.ones(1, 1, 2, 2)
    # relu(2 * [0, 1, 2, 3] - 3) = [0, 0, 1, 3]
    assert adapter([first, second]).item() == 31


def build_convolutional_model(task):
    (entry,) = task.inputs
    channel_count, height, width = entry.network_shape
    convs = [el.Conv("conv1", channel_count, 2, 1), el.Conv("conv2", 2, 2, 1)]
    encoder = [*convs, el.Dense("fc1", 2 * height * width, 4)]
    return el.Blueprint({entry.name: encoder}, [el.Dense("fc2", 4, 4)], el.Head("fc3", 4, 2))


def test_every_layer_but_the_first_has_a_lateral_adapter_also_after_a_drop():
    layout = create_layout(el.Task(Recall, kwargs={"kind": "image"}), build_convolutional_model)
    method = Progressive()
    for task in "ab":
        begin_stage(method, task, layout)
    method.drop("a")
    network = begin_stage(method, "c", layout).network
    inputs = {name: torch.rand_like(x) for name, x in layout.blank_inputs().items()}
    parameters = {name: p for name, p in network.named_parameters() if p.requires_grad}
    scales = [p for name, p in parameters.items() if name.endswith("scales")]
    assert [len(scale) for scale in scales] == [2] * 4
    torch.autograd.grad(network(inputs).sum(), scales)  # It raises for an unused adapter.

    loaded = Progressive()
    for task, original in method.networks.items():
        loaded.networks[task] = loaded.rebuild(layout, None, method.describe(task))
        loaded.networks[task].load_state_dict(original.state_dict())
    assert torch.equal(loaded.networks["c"](inputs), network(inputs))


@ignore_no_updates
def test_a_new_column_reads_stored_columns_that_have_no_adapters(tmp_path):
    agent = el.load(STORED_RUN / "progressive" / "seed-0" / "agent", "cpu", imports=["helpers"])
    learn_task(agent, el.Task("CartPole-v1", "new"), 2)
    agent.drop("pendulum")
    assert agent.method.describe("new")["has_adapters"] == [False, False, True]
    assert save_and_reload(agent, tmp_path).digest("new") == agent.digest("new")


@pytest.mark.sampled(stride=3)
@ignore_no_updates
@pytest.mark.parametrize("method", ["finetune", "ewc", "packnet", "soft-module", "scratch"])
def test_methods_that_share_an_actor_share_the_hidden_layers_of_the_critics(method, monkeypatch):
    monkeypatch.setattr("everlearn.methods.ewc._FISHER_BATCH_COUNT", 1)
    agent = create_agent(method, recipe="paper")
    settings = {"store_critics": True} if method == "scratch" else {}
    stage = learn_task(agent, create_steer_task("a", actions=None), 2, **settings)
    assert stage.settings["store_critics"]
    first = agent._registry.records["a"].algorithm_state
    for tensor in first.values():
        tensor += 1
    learn_task(agent, create_steer_task("b", actions=None), 2, **settings)
    second = agent._registry.records["b"].algorithm_state
    copied = {name for name in first if torch.equal(first[name], second[name])}
    hidden = {f"critics.hidden.{index}.{name}" for index in (0, 1) for name in ("weight", "bias")}
    assert copied == (set() if method == "scratch" else hidden)
