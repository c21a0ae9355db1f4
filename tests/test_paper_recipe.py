from dataclasses import asdict

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from helpers import create_layout
from probes import ClassificationEnv
from torch import nn

import everlearn as el
from everlearn.networks.network import AdaptedModule
from everlearn.training.recipes import find_recipe

PAPER = find_recipe("paper")


def create_byte_task(shape, actions=3, **arguments):
    space = Box(0, 255, shape, np.uint8)
    return el.Task(lambda: ClassificationEnv(space, [space.low] * actions), **arguments)


def get_layers(task):
    return {label: slot.layer for label, slot in create_layout(task, PAPER.model).slots.items()}


def get_module_shapes(module):
    """Return (inputs, outputs) of each submodule, plus kernel and stride for a convolution."""
    return [
        (submodule.in_features, submodule.out_features)
        if isinstance(submodule, nn.Linear)
        else (
            submodule.in_channels,
            submodule.out_channels,
            submodule.kernel_size[0],
            submodule.stride[0],
        )
        for submodule in module.modules()
        if isinstance(submodule, nn.Linear | nn.Conv2d)
    ]


def get_layer_shapes(task):
    return {
        label: (*get_module_shapes(layer.build()), get_module_shapes(layer.build_adapter()))
        for label, layer in get_layers(task).items()
    }


def test_pixel_layers_and_adapters_have_the_shapes_of_the_thesis():
    assert get_layer_shapes(create_byte_task((4, 84, 84), actions=6)) == {
        "conv1": ((4, 32, 8, 4), [(32, 32, 1, 1)]),
        "conv2": ((32, 64, 4, 2), [(64, 64, 1, 1)]),
        "conv3": ((64, 64, 3, 1), [(64, 64, 1, 1)]),
        "fc1": ((3136, 512), [(3136, 196), (196, 512)]),
        "fc2": ((512, 256), [(512, 32), (32, 256)]),
        "fc3": ((256, 128), [(256, 16), (16, 128)]),
        "fc4": ((128, 6), [(128, 8), (8, 6)]),
    }


def test_ram_layers_and_adapters_have_the_shapes_of_the_thesis():
    assert get_layer_shapes(create_byte_task((128,))) == {
        "fc1": ((128, 512), [(128, 8), (8, 512)]),
        "fc2": ((512, 256), [(512, 32), (32, 256)]),
        "fc3": ((256, 128), [(256, 16), (16, 128)]),
        "fc4": ((128, 3), [(128, 8), (8, 3)]),
    }


def test_pixels_and_ram_have_the_trunk_and_an_equal_head_in_common():
    pixels, ram = (
        create_layout(create_byte_task(shape), PAPER.model).slots for shape in [(4, 84, 84), (128,)]
    )
    assert [label for label in ram if ram[label] == pixels[label]] == ["fc2", "fc3", "fc4"]


def test_the_network_is_a_plain_chain_of_relus():
    network = el.Network(
        create_layout(create_byte_task((128,)), PAPER.model), lambda slot: slot.layer.build()
    )
    fc1, fc2, fc3, fc4 = network.layers
    x = torch.randn(5, 128)
    assert torch.equal(network({"observation": x}), fc4(fc3(fc2(fc1(x).relu()).relu()).relu()))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (el.Conv("c", 2, 3, 4, 2), (2, 8, 8)),
        (el.Dense("d", 6, 4), (6,)),
        (el.Head("h", 6, 2), (6,)),
    ],
)
def test_a_new_adapter_does_not_change_the_output(layer, shape):
    base, x = layer.build(), torch.randn(3, *shape)
    assert torch.equal(AdaptedModule(layer, base)(x), base(x))


def test_a_convolution_s_adapter_reads_the_layer_s_output():
    layer = el.Conv("c", 1, 1, 2)
    adapted, x = AdaptedModule(layer, layer.build()), torch.randn(1, 1, 3, 3)
    nn.init.constant_(adapted.adapter.weight, 2.0)
    torch.testing.assert_close(adapted(x), 3 * adapted.base(x))


def test_the_settings_are_those_of_the_thesis():
    expected = {
        "gamma": 0.99,
        "n_step": 5,
        "loss": "huber",
        "batch_size": 32,
        "steps_per_update": 4,
        "learning_starts": 50_000,
        "replay_size": 1_000_000,
        "optimizer": "rmsprop",
        "learning_rate": 2.5e-4,
        "anneal_share": 0,
        "target_update": "copy",
        "target_period": 10_000,
        "epsilon_start": 1.0,
        "epsilon_end": 0.1,
        "epsilon_steps": 1_000_000,
        "reward_scaling": "clip",
        # The extensions of the fast recipe are disabled.
        "longest_hold": 1,
        "cut_returns": False,
        "gap_increase": 0,
        "priority_exponent": 0,
    }
    settings = asdict(PAPER.settings(create_byte_task((4, 84, 84)).format, 5_000_000))
    assert {key: settings[key] for key in expected} == expected


def test_a_task_with_memory_gets_the_report_s_reservoir_readout_and_settings():
    task = el.Task("CartPole-v1", hide=[1, 3], memory="reservoir")
    agent = el.Agent("scratch", "paper", device="cpu")
    stage = agent.learn(task, 260, {"eval_every": 0, "cores": 1})
    expected = {
        "reservoir.units": 50,
        "reservoir.connectivity": 0.1,
        "reservoir.spectral_radius": 0.9,
        "reservoir.leak": 1,
        "reservoir.input_scale": 1,
        "reservoir.bias_scale": 0.2,
        "reservoir.sees_action": False,
        "reservoir.sees_reward": False,
        "optimizer": "amsgrad",
        "learning_rate": 1e-3,
        "batch_size": 256,
        "n_step": 1,
        "target_episodes": 2,
        "epsilon_start": 0.5,
        "epsilon_end": 0.01,
        "epsilon_episodes": 400,
    }
    assert {key: stage.settings[key] for key in expected} == expected
    assert agent.parameter_count == (50 + 2 + 1) * 250 + (250 + 1) * 2
