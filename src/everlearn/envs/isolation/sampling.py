"""Random actions that are valid for an env."""

from typing import Any

import gymnasium as gym
import numpy as np

from everlearn.core.actions import ContinuousActions
from everlearn.envs.spaces import read_actions


def sample_action(space: gym.Space[Any], mask: Any) -> Any:
    """Sample an action of the type that training passes to `step`."""
    if mask is None:
        action = space.sample()
        return int(action) if isinstance(space, gym.spaces.Discrete) else action
    actions = read_actions(space)
    assert not isinstance(actions, ContinuousActions)
    branches = np.split(actions.read_mask(mask), np.cumsum(actions.branches[:-1]))
    choices = [space.np_random.choice(np.flatnonzero(allowed)) for allowed in branches]
    return actions.to_env(np.reshape(choices, actions.create_zeros(1).shape))[0]
