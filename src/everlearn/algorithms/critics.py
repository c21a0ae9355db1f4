"""SAC's two critics, computed as one batch."""

from collections.abc import Mapping
from typing import final

import torch
from torch import Tensor, nn

from everlearn.networks.blueprint import Layout
from everlearn.networks.network import run_layers
from everlearn.networks.outputs import create_decoder

CRITIC_COUNT = 2


@final
class TwinCritics(nn.Module):
    """Two Q-networks that take an observation and an action.

    Vector inputs are used directly. Each image passes through a newly initialised copy of the base
    model's encoder, which the two critics share.
    """

    def __init__(self, layout: Layout, width: int, output_size: int) -> None:
        super().__init__()
        self._image_names = {entry.name for entry in layout.format.inputs if entry.kind == "image"}
        self._encoders = {
            entry.name: [(layer.build(), layer) for layer in layout.blueprint.encoders[entry.name]]
            if entry.kind == "image"
            else []
            for entry in layout.format.inputs
        }
        self.encoders = nn.ModuleList(
            module for chain in self._encoders.values() for module, _ in chain
        )
        input_size = self.eval().encode_inputs(layout.blank_inputs()).shape[-1]
        input_size += create_decoder(layout.format.actions).encoded_size
        self.hidden = nn.ModuleList([_TwinLinear(input_size, width), _TwinLinear(width, width)])
        self.output = _TwinLinear(width, output_size)
        nn.init.zeros_(self.output.weight)

    def encode_inputs(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Return one feature vector per observation."""
        features = []
        for name, chain in self._encoders.items():
            x = chain[-1][1].activate(run_layers(chain, inputs[name])) if chain else inputs[name]
            features.append(x.flatten(1).float() if name in self._image_names else x)
        return features[0] if len(features) == 1 else torch.cat(features, -1)

    def forward(self, features: Tensor, actions: Tensor) -> Tensor:
        """Return outputs with shape (..., critic, batch, output), which a `ValueHead` reads."""
        x = torch.cat([features, actions], -1).unsqueeze(-3)
        x = x.expand(*x.shape[:-3], CRITIC_COUNT, -1, -1).flatten(0, -3)
        for layer in self.hidden:
            x = layer(x)
            x = torch.layer_norm(x, x.shape[-1:]).relu()
        # Action gaps are too small for bfloat16.
        with torch.autocast(x.device.type, enabled=False):
            outputs: Tensor = self.output(x.float())
        return outputs.view(*features.shape[:-2], CRITIC_COUNT, *outputs.shape[-2:])


class _TwinLinear(nn.Module):
    def __init__(self, input_size: int, output_size: int) -> None:
        super().__init__()
        bound = input_size**-0.5
        self.weight = nn.Parameter(
            torch.empty(CRITIC_COUNT, input_size, output_size).uniform_(-bound, bound)
        )
        self.bias = nn.Parameter(torch.empty(CRITIC_COUNT, 1, output_size).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias.flatten(0, -3), x, self.weight.flatten(0, -3))


def get_required_critic_settings(reward_scaling: str) -> dict[str, int]:
    """Return the settings that `reward_scaling` forces: a histogram needs a fitted scale."""
    return {} if reward_scaling == "fitted" else {"critic_bins": 1}


def get_critic_settings(algorithm_state: Mapping[str, Tensor]) -> dict[str, int]:
    """Return the settings that give new critics the shape of the stored ones, if there are any."""
    weight = algorithm_state.get("critics.output.weight")
    return (
        {}
        if weight is None
        else {"critic_width": weight.shape[-2], "critic_bins": weight.shape[-1]}
    )
