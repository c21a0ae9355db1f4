from itertools import pairwise
from math import log

import pytest
import torch
from helpers import (
    WIDTH,
    collect_action_values,
    create_agent,
    create_cue_task,
    create_layout,
    learn_task,
    save_and_reload,
    set_linear,
)

import everlearn as el
from everlearn.methods.learn_to_grow import CandidateModules, LearnToGrow, LearnToGrowOptions

SCALAR_LAYER = el.Dense("fc", 1, 1)
REUSE, ADAPT, NEW = range(3)


def create_known_candidates():
    """Return candidates whose outputs for the input 1 are 2 (reuse), 2 + 3 (adapt) and 11 (new)."""
    candidates = CandidateModules(SCALAR_LAYER, [set_linear(SCALAR_LAYER.build(), 2.0)])
    candidates.options[ADAPT].adapter[-1].bias.data.fill_(3)
    set_linear(candidates.options[NEW], 11.0)
    return candidates


def create_search_plan(steps=1000, recipe="fast", **options):
    method, layout = LearnToGrow(), create_layout(create_cue_task())
    parsed_options = LearnToGrowOptions(
        **LearnToGrow.default_options(recipe, steps) | {"first_choice": "reuse"} | options
    )
    method.networks["first"] = method.build(layout, parsed_options)
    return method.begin(el.Lesson("second", layout, steps, parsed_options))


def is_search(update):
    return update.penalty is not None


def force_choices(monkeypatch, *choices):
    """Start the next search from `choices`. Return a list that will hold its layers."""
    build, searched_layers = LearnToGrow.build, []

    def build_with_bias(self, layout, options):
        network = build(self, layout, options)
        searched_layers[:] = [
            module for module in network.layers if isinstance(module, CandidateModules)
        ]
        for candidates, choice in zip(searched_layers, choices, strict=False):
            candidates.alpha.data[choice] = 1
        return network

    monkeypatch.setattr(LearnToGrow, "build", build_with_bias)
    return searched_layers


@pytest.mark.parametrize("stored", [1, 2, 3])
def test_a_layer_with_s_modules_offers_2s_plus_1_candidates(stored):
    method, layout = LearnToGrow(), create_layout(create_cue_task())
    for index in range(stored):
        method.networks[str(index)] = el.Network(layout, lambda slot: slot.layer.build())
    method.networks["reuses all"] = el.Network(layout, method.networks["0"].by_slot.get)
    layers = method.build(layout, LearnToGrowOptions()).layers
    assert [len(layer.options) for layer in layers] == [2 * stored + 1] * 3
    assert [len(layer.alpha) for layer in layers] == [2 * stored + 1] * 3


@pytest.mark.parametrize("choice", ["reuse", "adapt", "new"])
def test_a_search_starts_from_the_first_choice(choice):
    agent = create_agent("learn-to-grow")
    learn_task(agent, create_cue_task("first"))
    options = {"first_choice": choice, "search_until": 0}
    assert set(
        learn_task(agent, create_cue_task("second"), **{"learn-to-grow": options}).path.values()
    ) == {choice}


def test_the_mixture_weighs_candidates_by_the_softmax_of_alpha():
    candidates = create_known_candidates()
    candidates.alpha.data = torch.tensor([1.0, 2.0, 5.0]).log()
    assert candidates.compute_mixture(torch.ones(1, 1)).item() == pytest.approx(
        (2 + 2 * 5 + 5 * 11) / 8
    )


@pytest.mark.parametrize(("best", "output"), [(REUSE, 2), (ADAPT, 5), (NEW, 11)])
def test_acting_uses_the_candidate_with_the_largest_alpha_alone(best, output):
    candidates = create_known_candidates()
    candidates.alpha.data[best] = 0.01
    assert candidates(torch.ones(1, 1)).item() == output


def test_the_size_penalty_is_beta_times_alpha_times_log_size_over_all_but_reuse():
    plan = create_search_plan(recipe="paper")
    for layer in plan.network.layers:
        layer.alpha.data = torch.tensor([100.0, 2.0, 3.0])
    # The layers are 2 -> 16 -> 16 -> 2, and their adapters are 4 wide.
    adapters = [3 * 4 + 5 * 16, 17 * 4 + 5 * 16, 17 * 4 + 5 * 2]
    modules = [3 * 16, 17 * 16, 17 * 2]
    expected = 1e-5 * (2 * sum(map(log, adapters)) + 3 * sum(map(log, modules)))
    assert plan.update(0).penalty().item() == pytest.approx(expected)


def test_search_and_weight_steps_alternate_until_search_until():
    plan = create_search_plan(search_until=7, search_updates=2, weight_updates=3)
    search_steps = [step for step in range(30) if is_search(plan.update(step))]
    assert search_steps == [0, 1, 5, 6]


def test_the_paper_recipe_searches_for_a_million_steps():
    assert is_search(create_search_plan(5_000_000, "paper").update(999_999))
    assert not is_search(create_search_plan(5_000_000, "paper").update(1_000_000))


def test_search_steps_change_alpha_alone_and_weight_steps_the_chosen_path_alone(monkeypatch):
    agent, steps = create_agent("learn-to-grow"), []
    learn_task(agent, create_cue_task("first"))
    force_choices(monkeypatch, REUSE, ADAPT, NEW)
    begin = LearnToGrow.begin

    def begin_with_log(self, lesson):
        plan = begin(self, lesson)
        update = plan.update

        def log_update(step):
            weights = {n: p.detach().clone() for n, p in plan.network.named_parameters()}
            steps.append((step, update(step), weights))
            return steps[-1][1]

        plan.update = log_update
        return plan

    monkeypatch.setattr(LearnToGrow, "begin", begin_with_log)
    options = {"search_until": 50, "search_updates": 2, "weight_updates": 2}
    learn_task(agent, create_cue_task("second", shift_actions=1), 80, **{"learn-to-grow": options})

    by_search, by_weights, last_alpha_change = set(), set(), 0
    for (step, update, before), (_, _, after) in pairwise(steps):
        changed = {name for name in before if not torch.equal(before[name], after[name])}
        (by_search if is_search(update) else by_weights).update(changed)
        if any(name.endswith("alpha") for name in changed):
            last_alpha_change = step
    assert by_search == {f"layers.{layer}.alpha" for layer in range(3)}
    assert by_weights == {
        f"layers.{module}.{parameter}"
        for module in ("1.options.1.adapter.0", "1.options.1.adapter.2", "2.options.2")
        for parameter in ("weight", "bias")
    }
    assert 40 <= last_alpha_change < 50


def test_only_the_chosen_candidates_are_stored(monkeypatch):
    agent = create_agent("learn-to-grow")
    first = learn_task(agent, create_cue_task("first"))
    force_choices(monkeypatch, REUSE, ADAPT, NEW)
    second = learn_task(agent, create_cue_task("second"))
    assert first.path == {"fc1": "new", "fc2": "new", "fc3": "new"}
    assert second.path == {"fc1": "reuse", "fc2": "adapt", "fc3": "new"}
    adapter, head = (WIDTH + 1) * 4 + 5 * WIDTH, (WIDTH + 1) * 2
    assert second.parameters - first.parameters == adapter + head


def test_a_large_size_penalty_lowers_the_alpha_of_all_but_reuse_at_every_search_step(monkeypatch):
    agent = create_agent("learn-to-grow")
    learn_task(agent, create_cue_task("first"))
    layers = force_choices(monkeypatch)
    options = {
        "size_penalty": 1e4,
        "first_choice": "reuse",
        "search_until": 32,
        "alpha_learning_rate": 0.01,
    }
    learn_task(agent, create_cue_task("second"), **{"learn-to-grow": options})
    # Five updates come before step 32, and Adam moves by its learning rate in each.
    alphas = [alpha for layer in layers for alpha in layer.alpha[ADAPT:].tolist()]
    assert alphas == pytest.approx([-0.05] * 6, rel=1e-3)


def test_the_search_finds_a_path_that_solves_a_task_with_swapped_actions():
    agent = create_agent("learn-to-grow")
    learn_task(agent, create_cue_task("first"), 200)
    learn_task(
        agent,
        create_cue_task("second", shift_actions=1),
        400,
        **{"learn-to-grow": {"search_until": 150}},
    )
    assert [agent.evaluate(name).mean for name in agent.tasks] == [1, 1]


def test_a_revisit_adapts_shared_modules_without_changing_the_other_task(monkeypatch, tmp_path):
    agent, first, second = (
        create_agent("learn-to-grow"),
        create_cue_task("first"),
        create_cue_task("second"),
    )
    learn_task(agent, first)
    force_choices(monkeypatch, REUSE, ADAPT, NEW)
    learn_task(agent, second)
    before = collect_action_values(agent, first), collect_action_values(agent, second)
    assert learn_task(agent, "first").path == {"fc1": "adapt", "fc2": "adapt", "fc3": "new"}
    assert collect_action_values(agent, first) != before[0]
    assert collect_action_values(agent, second) == before[1]

    loaded = save_and_reload(agent, tmp_path)
    assert loaded.parameter_count == agent.parameter_count
    assert collect_action_values(loaded, first) == collect_action_values(agent, first)
    assert collect_action_values(loaded, second) == before[1]
