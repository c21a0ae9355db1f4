"""User-defined methods, layers and networks."""

from dataclasses import dataclass

import msgspec
import pytest
import torch
from helpers import (
    METHODS,
    collect_action_values,
    create_agent,
    create_cue_task,
    create_quick_settings,
    learn_task,
    save_and_reload,
    tiny,
)
from probes import Faulty
from torch import nn

import everlearn as el


@dataclass(frozen=True)
class Normalized(el.Layer):
    inputs: int
    outputs: int

    def build(self):
        return nn.Sequential(nn.Linear(self.inputs, self.outputs), nn.BatchNorm1d(self.outputs))

    def build_adapter(self):
        adapter = nn.Linear(self.inputs, self.outputs, bias=False)
        nn.init.zeros_(adapter.weight)
        return adapter

    def activate(self, output):
        return output.tanh()


def build_normalized_model(task):
    encoders = {entry.name: [Normalized("own", entry.size, 8)] for entry in task.inputs}
    return el.Blueprint(encoders, [], el.Head("out", 8, task.actions.count))


class Decay(el.Method):
    """Applies weight decay, and counts its updates."""

    name = "decay"

    class Options(msgspec.Struct, frozen=True):
        strength: float = 0.0

    def build(self, layout, options):
        return el.Network(layout, lambda slot: slot.layer.build())

    def begin(self, lesson):
        plan = super().begin(lesson)
        weights = list(plan.network.parameters())
        count = self.tensors.setdefault("updates", torch.zeros(()))

        class Decaying(el.Plan):
            def update(self, steps):
                return el.Update(
                    self.network,
                    weights,
                    penalty=lambda: (
                        lesson.options.strength * sum(w.square().sum() for w in weights)
                    ),
                    afterwards=lambda: count.add_(1),
                )

        return Decaying(plan.network)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.sampled(stride=4)
def test_a_custom_layer_learns_and_is_saved_under_every_method(method, tmp_path):
    agent = create_agent(method, network=build_normalized_model)
    tasks = [create_cue_task("a"), create_cue_task("b", 3, 2)]
    for task in tasks:
        learn_task(agent, task, 140)
        assert agent.evaluate(task).mean == 1
    loaded = save_and_reload(agent, tmp_path)
    assert [collect_action_values(loaded, task) for task in tasks] == [
        collect_action_values(agent, task) for task in tasks
    ]


def test_the_normalisation_statistics_of_a_frozen_layer_are_frozen():
    agent, first = (
        create_agent("learn-to-grow", network=build_normalized_model),
        create_cue_task("first"),
    )
    learn_task(agent, first)
    before = agent.digest("first"), collect_action_values(agent, first)
    learn_task(
        agent, create_cue_task("second", shift_actions=1), **{"learn-to-grow.search_until": 50}
    )
    assert (agent.digest("first"), collect_action_values(agent, first)) == before


def test_a_custom_method_gets_its_options_and_its_penalty_takes_effect():
    def compute_max_value(strength):
        agent = create_agent(Decay)
        stage = learn_task(agent, create_cue_task(), 300, decay={"strength": strength})
        assert stage.settings["decay.strength"] == strength
        return max(collect_action_values(agent, create_cue_task()))

    assert compute_max_value(0.0) == pytest.approx(1, abs=0.05)
    assert compute_max_value(100.0) < 0.1


def test_a_custom_method_is_saved_with_its_tensors(tmp_path):
    agent = create_agent(Decay)
    learn_task(agent, create_cue_task(), 42)
    loaded = save_and_reload(agent, tmp_path)
    assert type(loaded.method) is Decay
    learn_task(loaded, create_cue_task(), 42)
    assert [a.method.tensors["updates"].item() for a in (agent, loaded)] == [10, 20]


def test_a_failed_resumable_stage_rolls_back_the_tensors_of_a_custom_method(tmp_path):
    agent = create_agent(Decay)
    learn_task(agent, create_cue_task(), 42)
    task = el.Task(Faulty, kwargs={"after": 20})
    with pytest.raises(el.RunError, match="the probe broke"):
        agent.learn(task, 60, create_quick_settings(), checkpoints=el.Checkpointing(tmp_path))
    assert agent.method.tensors["updates"].item() == 10


def test_a_misspelt_option_of_a_custom_method_is_refused():
    with pytest.raises(el.UsageError, match=r"Did you mean 'decay\.strength'"):
        learn_task(create_agent(Decay), create_cue_task(), decay={"strenght": 1})


def test_a_method_and_a_network_may_be_named_as_module_and_name():
    named, direct = (
        create_agent("everlearn.methods.scratch:Scratch", network="helpers:tiny"),
        create_agent(),
    )
    for agent in (named, direct):
        learn_task(agent, create_cue_task())
    assert collect_action_values(named, create_cue_task()) == collect_action_values(
        direct, create_cue_task()
    )


@pytest.mark.parametrize("method", [el.Method, dict, "probes:Cue"])
def test_an_object_that_is_not_a_method_is_refused(method):
    with pytest.raises(el.UsageError, match=r"subclass of everlearn\.Method"):
        create_agent(method)


@pytest.mark.parametrize("options", [dataclass(type("Options", (), {})), {"strength": 1.0}])
def test_options_that_are_not_a_struct_are_refused(options):
    with pytest.raises(el.UsageError, match=r"Own\.Options must be a subclass of msgspec\.Struct"):
        create_agent(type("Own", (Decay,), {"Options": options}))


def modify_blueprint(**changes):
    return lambda task: el.Blueprint(**vars(tiny(task)) | changes)


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (lambda task: nn.Linear(2, 2), "must be an everlearn.Blueprint"),
        (lambda task: 1 / 0, "ZeroDivisionError"),
        (modify_blueprint(encoders={"pixels": []}), r"an encoder for each of \['observation'\]"),
        (modify_blueprint(trunk=[el.Dense("fc2", 7, 16)]), "do not fit together"),
        (modify_blueprint(trunk=[el.Dense("fc1", 16, 16)]), "same name"),
        (modify_blueprint(head=el.Head("out", 16, 5)), r"\(5,\) for 2 actions"),
    ],
)
def test_an_invalid_network_is_refused_before_any_step(network, message, actions_taken):
    with pytest.raises(el.UsageError, match=message):
        learn_task(create_agent(network=network), create_cue_task())
    assert not actions_taken
