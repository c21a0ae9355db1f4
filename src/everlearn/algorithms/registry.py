"""The action space selects the algorithm: SAC if any part is continuous, else Double DQN."""

from collections.abc import Sequence

import numpy as np
import torch

from everlearn.algorithms.base import Algorithm
from everlearn.algorithms.dqn import DoubleDQN
from everlearn.algorithms.exploration import (
    EpsilonGreedyExploration,
    ExplorationStrategy,
    GaussianExploration,
)
from everlearn.algorithms.hybrid_sac import HybridSoftActorCritic
from everlearn.algorithms.sac import SoftActorCritic
from everlearn.core.actions import ContinuousActions, HybridActions
from everlearn.core.env_step import Observations
from everlearn.core.settings import Settings
from everlearn.networks.blueprint import Layout
from everlearn.networks.outputs import QValueDecoder
from everlearn.policies.actor import Actor


def create_algorithm(
    actor: Actor,
    layout: Layout,
    settings: Settings,
    observations: Observations,
    generators: Sequence[np.random.Generator],
) -> tuple[ExplorationStrategy, Algorithm]:
    """Create a task's exploration and algorithm, which draw from `generators` in that order.

    Args:
        actor: The policy of each seed.
        layout: The layout of its network.
        settings: The stage's settings.
        observations: The first observation of every env.
        generators: One for each seed.
    """
    action_format = actor.format.actions
    compression = torch.stack([own.value_compression for own in actor.preprocessors])[:, None]
    if isinstance(action_format, ContinuousActions):
        # An actor that gets a critic warm-up is already trained.
        warm_up_steps = 0 if settings.critic_warm_up else settings.learning_starts
        is_hybrid = isinstance(action_format, HybridActions)
        algorithm_type = HybridSoftActorCritic if is_hybrid else SoftActorCritic
        return (
            GaussianExploration(actor, settings, observations, generators, warm_up_steps),
            algorithm_type(actor.network, layout, settings, generators, compression),
        )
    return (
        EpsilonGreedyExploration(actor, action_format, settings, observations, generators),
        DoubleDQN(actor.network, QValueDecoder(action_format), settings, compression),
    )
