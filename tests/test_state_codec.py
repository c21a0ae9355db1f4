"""Training state survives encoding exactly, and a state that does not match is rejected."""

from collections import Counter, deque

import numpy as np
import pytest
import torch
from torch import nn

from everlearn.backend.optimizers import Adam
from everlearn.backend.state_codec import StateDecoder, StateMismatchError, encode_state
from everlearn.core.state import UserAttributes


class Component:
    def __init__(self, **state):
        self.state = state

    def get_state(self):
        return self.state

    def load_state(self, state):
        self.state = state


def create_decoder(**state):
    return StateDecoder(encode_state(state), torch.device("cpu"))


def restore_into(target, source):
    return create_decoder(entry=source).restore_entry("entry", target)


def test_values_and_container_types_are_restored():
    generator = np.random.default_rng(1)
    values = {"array": np.arange(3), "nested": [(1, 2.5), {"a"}, None], "by_index": {3: "text"}}
    source = Component(**values, queue=deque([1, 2]), counts=Counter(a=2), generator=generator)
    target = Component(
        **dict.fromkeys(values),
        queue=deque(maxlen=2),
        counts=Counter(),
        generator=np.random.default_rng(2),
    )
    state = restore_into(target, source).state
    np.testing.assert_equal({key: state[key] for key in values}, values)
    assert (list(state["queue"]), state["queue"].maxlen) == ([1, 2], 2)
    assert (state["counts"]["a"], state["counts"]["absent"]) == (2, 0)
    assert state["generator"].random() == generator.random()


@pytest.mark.parametrize(
    ("saved", "current"), [({"a": 1}, {"a": 0, "b": 0}), ({"a": 1, "b": 1}, {"a": 0})]
)
def test_a_missing_or_unknown_key_raises(saved, current):
    target = Component(inner=Component(**current))
    with pytest.raises(StateMismatchError, match=r"'inner' has missing or unknown keys: \['b'\]"):
        restore_into(target, Component(inner=Component(**saved)))
    assert target.state["inner"].state == current


def test_a_missing_entry_raises():
    with pytest.raises(StateMismatchError, match="no entry 'other'"):
        create_decoder(entry=1).restore_entry("other")


def test_a_parameter_of_another_shape_raises():
    with pytest.raises(StateMismatchError, match=r"'weight' has the shape \(3, 2\)"):
        restore_into(nn.Linear(2, 4), nn.Linear(2, 3))


@pytest.mark.parametrize("value", [print, [1, object()], {(1, 2): 0}])
def test_an_unsupported_value_of_a_component_raises(value):
    with pytest.raises(TypeError, match=r"/'entry'/'value'.* cannot hold"):
        encode_state({"entry": Component(value=value)})


def test_an_unsupported_user_attribute_keeps_its_current_value():
    source = Component(attributes=UserAttributes(function=min, mixed=[min, 1], count=1))
    target = Component(attributes=UserAttributes(function=max, mixed=[max, 0], count=0))
    attributes = restore_into(target, source).state["attributes"]
    assert attributes == {"function": max, "mixed": [max, 1], "count": 1}


def test_shared_tensors_are_stored_once_and_stay_shared():
    tensor = torch.rand(10_000)
    source = Component(first=tensor, second=[tensor], equal=tensor.clone())
    assert len(encode_state({"entry": source})) < 2.5 * tensor.nbytes
    state = restore_into(Component(first=None, second=None, equal=None), source).state
    assert state["first"] is state["second"][0]
    assert state["first"] is not state["equal"]
    assert torch.equal(state["first"], tensor)


def test_a_reference_to_a_parameter_is_restored_as_that_parameter():
    saved, current = nn.Linear(2, 3), nn.Linear(2, 3)
    weight = current.weight
    source, target = Component(module=saved, alias=saved.weight), Component(module=current, alias=0)
    assert restore_into(target, source).state["alias"] is current.weight is weight
    assert torch.equal(weight, saved.weight)


def test_optimiser_moments_keep_the_memory_layout_of_their_parameter():
    images = torch.randn(5, 3, 4, 4)

    def create_component():
        module = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        return Component(module=module, optimizer=Adam(0.1))

    def take_step(component):
        module, optimizer = component.state.values()
        optimizer.minimize_loss(module(images).square().mean(), list(module.parameters()))
        return module.weight

    source = create_component()
    take_step(source)
    target = restore_into(create_component(), source)
    weight = target.state["module"].weight
    _, *moments = target.state["optimizer"].get_state()["moments"][weight]
    assert not weight.is_contiguous()
    assert [moment.stride() for moment in moments] == [weight.stride()] * 2
    assert torch.equal(take_step(target), take_step(source))
