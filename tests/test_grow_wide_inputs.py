"""`grow`'s linear algebra where there are more inputs than observations."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, MultiDiscrete
from helpers import create_agent, create_method_settings
from probes import ClassificationEnv

import everlearn as el
from everlearn.methods.grow.low_rank import compute_principal_directions, fit_ridge_regression


def create_samples(*shape):
    return torch.from_numpy(np.random.default_rng(shape).normal(size=shape))


@pytest.mark.parametrize("shape", [(6, 40), (40, 6)])
def test_regression_solves_the_smaller_system_for_the_ridge_solution(shape, monkeypatch):
    inputs, targets = create_samples(*shape), create_samples(shape[0], 3)
    solve, sizes = torch.linalg.solve, []
    monkeypatch.setattr(torch.linalg, "solve", lambda a, b: sizes.append(len(a)) or solve(a, b))
    weight, bias = (part.double() for part in fit_ridge_regression(inputs, targets, ridge=0.1))
    errors = inputs @ weight.T + bias - targets
    assert (errors.T @ inputs / len(inputs) + 0.1 * weight).abs().max() < 1e-5  # The gradient.
    assert errors.mean(0).abs().max() < 1e-5
    assert sizes == [6]


@pytest.mark.parametrize(("shape", "count"), [((30, 8), 3), ((8, 30), 3), ((8, 30), 12)])
def test_principal_directions_are_orthonormal_and_span_the_largest_variance(shape, count):
    samples = create_samples(*shape)
    directions = compute_principal_directions(samples, count)
    assert torch.allclose(directions.T @ directions, torch.eye(count).double())
    expected = torch.linalg.eigvalsh(samples.T.cov())[-count:].sum()
    assert torch.isclose((samples @ directions).var(0).sum(), expected)


@pytest.mark.parametrize(
    "make_space",
    [
        lambda size: Box(0, 9, (size,)),
        lambda size: Box(0, 255, (size,), np.uint8),
        lambda size: MultiDiscrete([3] * size),
    ],
    ids=["floats", "bytes", "categories"],
)
def test_added_and_reordered_inputs_are_copied_exactly(make_space):
    size, agent, space = 40, create_agent("grow"), make_space(41)
    space.seed(0)
    rows = np.array([space.sample() for _ in range(12)])
    old_rows = rows[:, :0:-1]
    names = [f"sensor {index}" for index in range(size + 1)]
    for name, observations, input_names in (("old", old_rows, names[:0:-1]), ("new", rows, names)):
        kwargs = {"space": make_space(len(input_names)), "observations": list(observations[:2])}
        task = el.Task(ClassificationEnv, name, kwargs=kwargs, input_names=input_names)
        settings = create_method_settings("grow", learning_rate=0.0, grow={"fold": False})
        agent.learn(task, 60, settings, start_from="old" if name == "new" else None)
    old_policy, new_policy = agent.policy("old"), agent.policy("new")
    for row, old_row in zip(rows, old_rows, strict=True):
        assert new_policy.values(row) == pytest.approx(old_policy.values(old_row.copy()), abs=1e-5)
