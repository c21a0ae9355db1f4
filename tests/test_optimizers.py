import copy

import pytest
import torch
from torch import nn

import everlearn as el
from everlearn.backend.optimizers import Adam, create_optimizer


@pytest.mark.parametrize(
    ("create", "reference", "options"),
    [
        (lambda: create_optimizer("adam", 0.05), torch.optim.Adam, {}),
        (lambda: create_optimizer("amsgrad", 0.05), torch.optim.Adam, {"amsgrad": True}),
        (lambda: Adam(0.05, (0.5, 0.999)), torch.optim.Adam, {"betas": (0.5, 0.999)}),
        (
            lambda: create_optimizer("rmsprop", 0.05),
            torch.optim.RMSprop,
            {"alpha": 0.95, "eps": 0.01},
        ),
    ],
    ids=["adam", "amsgrad", "adam for alpha", "rmsprop"],
)
def test_steps_agree_with_torch_s_optimisers(create, reference, options):
    # The convolution's weights are channels-last, which fused kernels can get wrong.
    network = nn.Sequential(el.Conv("c", 3, 4, 2).build(), el.Dense("d", 16, 2).build())
    reference_network = copy.deepcopy(network)
    optimizer, reference_optimizer = (
        create(),
        reference(reference_network.parameters(), lr=0.05, **options),
    )
    for step in range(30):
        # Decaying gradients distinguish AMSGrad from Adam.
        x, scale = torch.randn(5, 3, 3, 3), 0.5**step
        optimizer.minimize_loss(
            scale * (network(x) - 1).square().mean(), list(network.parameters())
        )
        reference_optimizer.zero_grad()
        (scale * (reference_network(x) - 1).square().mean()).backward()
        reference_optimizer.step()
    torch.testing.assert_close(
        network.state_dict(), reference_network.state_dict(), atol=2e-5, rtol=0
    )


def test_an_omitted_parameter_keeps_its_value_and_step_count():
    early, late = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))
    optimizer = Adam(0.1)
    for _ in range(5):
        optimizer.minimize_loss((early + late).sum(), [early])
    assert late.item() == 0
    optimizer.minimize_loss((early + late).sum(), [late])
    # On a constant gradient each of Adam's steps is the learning rate, the first one too.
    assert [early.item(), late.item()] == pytest.approx([-0.5, -0.1], rel=1e-4)
