"""How much a trained trunk helps or hinders a new RAM encoder, in supervised regression.

    python benchmarks/thesis/trunks.py DIR/thesis-1/scratch/seed-0/agent

Networks with a fresh encoder are fitted to the values of that agent's own RAM network. They differ
only in the trunk that they start with, and in whether it is trained.
"""

import copy
import sys
from itertools import product
from pathlib import Path

import numpy as np
import torch

from everlearn.agent import serialization
from everlearn.agent.policy import Policy
from everlearn.backend.optimizers import create_optimizer, get_trainable_parameters
from everlearn.networks.network import Network

STEP_COUNT, UPDATE_COUNT, BATCH_SIZE, SEED_COUNT = 12_000, 1_000, 64, 3
# The task that the trunk comes from, and whether it is trained.
TRUNKS = {
    "fresh": (None, True),
    "from pixels, trained": ("freeway", True),
    "from pixels, frozen": ("freeway", False),
    "the RAM network's own, frozen": ("freeway-ram", False),
}
OPTIMIZERS = {"adam": 1e-3, "rmsprop": 2.5e-4}


def collect_observations(record, network):
    """Return the input's name, and preprocessed observations of an epsilon-greedy rollout."""
    env, policy = record.restore_task(()).make_env(), Policy(record.preprocessor, network)
    generator, observations = np.random.default_rng(0), [env.reset(seed=0)[0]]
    while len(observations) < STEP_COUNT:
        action = generator.integers(3) if generator.random() < 0.1 else policy(observations[-1])
        observation, _, terminated, truncated, _ = env.step(action)
        observations.append(env.reset()[0] if terminated or truncated else observation)
    (entry,) = record.preprocessor.format.inputs
    inputs = record.preprocessor({entry.name: torch.from_numpy(np.array(observations))})
    return entry.name, inputs[entry.name]


def create_student(teacher, source_network, trains_trunk):
    """Create a new network with the teacher's layout and a copy of `source_network`'s trunk."""

    def create_module(slot):
        if source_network is None or slot.scope != "trunk":
            return slot.layer.build()
        return copy.deepcopy(source_network.by_slot[slot]).requires_grad_(trains_trunk)

    return Network(teacher.layout, create_module)


def fit_and_compute_error(network, optimizer, name, states, values):
    """Fit `network` to `values`, and return the unexplained fraction of their variance."""
    for _ in range(UPDATE_COUNT):
        rows = torch.randint(len(states), (BATCH_SIZE,))
        loss = (network({name: states[rows]}) - values[rows]).square().mean()
        optimizer.minimize_loss(loss, get_trainable_parameters(network))
    with torch.no_grad():
        return float((network({name: states}) - values).square().mean() / values.var())


if __name__ == "__main__":
    torch.set_num_threads(1)
    _, method, (_, ram_record) = serialization.load_agent(Path(sys.argv[1]), torch.device("cpu"))
    teacher = method.networks[ram_record.name].requires_grad_(False)
    name, states = collect_observations(ram_record, teacher)
    values = teacher({name: states})
    for (optimizer, learning_rate), (label, (task, trains_trunk)), seed in product(
        OPTIMIZERS.items(), TRUNKS.items(), range(SEED_COUNT)
    ):
        torch.manual_seed(seed)
        network = create_student(teacher, task and method.networks[task], trains_trunk)
        error = fit_and_compute_error(
            network, create_optimizer(optimizer, learning_rate), name, states, values
        )
        print(optimizer, label, seed, f"{error:.1%}", sep="\t")
