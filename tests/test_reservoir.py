import numpy as np
import pytest
import torch
from helpers import RESERVOIR_SETTINGS
from reservoirpy import nodes

from everlearn.core.settings import ReservoirSettings
from everlearn.policies.reservoir import Reservoir


def create_reservoir(input_size=3, **overrides):
    settings = ReservoirSettings(**RESERVOIR_SETTINGS | overrides)
    reservoir = Reservoir(input_size, settings.units)
    reservoir.initialize_weights(settings)
    return reservoir


def compute_states(reservoir, input_sequence):
    states = [torch.zeros(1, len(reservoir.bias))]
    for reservoir_input in input_sequence:
        states.append(
            reservoir(states[-1], torch.tensor(reservoir_input, dtype=torch.float32)[None])
        )
    return torch.cat(states[1:]).numpy()


def compute_spectral_radius(reservoir):
    return np.abs(np.linalg.eigvals(reservoir.recurrent.double().numpy())).max()


@pytest.mark.parametrize("leak", [1.0, 0.3])
@pytest.mark.parametrize("connectivity", [0.1, "orthogonal", "cycle"])
def test_states_agree_with_reservoirpy_s_on_the_same_weights(connectivity, leak):
    reservoir = create_reservoir(units=50, connectivity=connectivity, leak=leak)
    reference = nodes.Reservoir(
        W=reservoir.recurrent.double().numpy(),
        Win=reservoir.input_weights.double().numpy(),
        bias=reservoir.bias.double().numpy(),
        lr=leak,
    )
    input_sequence = np.random.default_rng(0).uniform(-1, 1, (100, 3))
    assert compute_states(reservoir, input_sequence) == pytest.approx(
        reference.run(input_sequence), abs=1e-5
    )


@pytest.mark.parametrize("radius", [0.0, 0.9, 2.0])
@pytest.mark.parametrize("connectivity", [0.001, 0.02, 0.1, 1.0, "orthogonal", "cycle"])
def test_the_spectral_radius_matches_the_setting(connectivity, radius):
    reservoirs = [
        create_reservoir(units=units, connectivity=connectivity, spectral_radius=radius)
        for units in (1, 2, 10, 50)
        for _ in range(5)
    ]
    assert list(map(compute_spectral_radius, reservoirs)) == pytest.approx([radius] * 20, abs=1e-4)


def test_weight_density_and_scales_match_the_settings():
    reservoir = create_reservoir(units=50, connectivity=0.1, input_scale=3.0, bias_scale=0.2)
    assert reservoir.recurrent.count_nonzero() == 250
    for weights, scale in [(reservoir.input_weights, 3.0), (reservoir.bias, 0.2)]:
        assert [weights.min() / scale, weights.max() / scale] == pytest.approx([-0.9, 0.9], abs=0.1)


def test_a_cycle_shifts_an_impulse_by_one_unit_per_step():
    reservoir = create_reservoir(input_size=1, units=4, connectivity="cycle", bias_scale=0.0)
    states = compute_states(reservoir, [[1.0]] + [[0.0]] * 4)
    assert [np.flatnonzero(state).tolist() for state in states] == [[0], [1], [2], [3], [0]]
