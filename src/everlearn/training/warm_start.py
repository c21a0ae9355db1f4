"""After a warm start, the initial weights stay the task's policy while training does worse."""

import copy
from collections import deque
from collections.abc import Sequence
from math import sqrt
from statistics import fmean
from typing import final

import numpy as np
from torch import nn

from everlearn.core.env_step import Episode
from everlearn.core.state import StateDict
from everlearn.policies.actor import Actor

_WINDOW_EPISODES = 8
# The shortfall that training is allowed rises over the stage. Episodes describe earlier weights,
# and at the end a false alarm would discard all that was learned.
_INITIAL_STANDARD_ERRORS, _FINAL_STANDARD_ERRORS = 1, 3
# Few, noisy initial returns would excuse any loss. Their variance therefore excuses at most this
# fraction of the initial policy's lead over the worst episode.
_MAX_SHORTFALL_FRACTION = 0.5
# A longer window, up to this many episodes, is less likely to be lucky.
_MAX_WINDOW_EPISODES = 32
_WINDOW_FRACTION = 0.15

MAX_COMPARABLE_EPSILON = 0.06
"""Above this `epsilon_end`, random actions alone put training's returns below those of a trial."""


@final
class WarmStartFallback:
    """Keeps a copy of a stage's initial policy, for the dip that can follow the first updates.

    While the training return is significantly below that policy's, it is what the curve shows and
    what the end of the stage keeps.
    """

    def __init__(
        self,
        training_actor: Actor,
        initial_returns: Sequence[float],
        first_update_step: int,
        is_enabled: bool,
    ) -> None:
        self._training_actor = training_actor
        self._initial_modules = copy.deepcopy(self._get_training_modules()) if is_enabled else None
        self._first_update_step = first_update_step
        self._initial_returns = list(initial_returns)
        self._recent_returns: deque[float] = deque(maxlen=_MAX_WINDOW_EPISODES)
        self._episode_count = 0
        self._is_active = False

    @property
    def actor(self) -> Actor:
        """The actor with the task's current policy."""
        if not self._is_active or self._initial_modules is None:
            return self._training_actor
        return Actor([self._initial_modules[0]], [self._initial_modules[1]])  # type: ignore[list-item]

    def record_step(self, episodes: Sequence[Episode], step_count: int, progress: float) -> None:
        """Compare the recent training returns with those before the first update."""
        # Without new episodes only the margin changes, and it can only grow.
        if self._initial_modules is None or not (episodes or self._is_active):
            return
        initial = self._initial_returns
        if step_count <= self._first_update_step:
            initial += [episode.score for episode in episodes]
            return
        if not initial:
            return
        self._recent_returns += [episode.score for episode in episodes]
        self._episode_count += len(episodes)
        window = max(_WINDOW_EPISODES, int(_WINDOW_FRACTION * self._episode_count))
        recent = list(self._recent_returns)[-window:]
        z_threshold = np.interp(
            progress**2, (0, 1), (_INITIAL_STANDARD_ERRORS, _FINAL_STANDARD_ERRORS)
        )
        margin_per_std = float(z_threshold) * sqrt(1 / len(initial) + 1 / len(recent))
        lead = fmean(initial) - min(*initial, *recent)
        margin = max(
            margin_per_std * float(np.std(self._recent_returns)),
            min(margin_per_std * float(np.std(initial)), _MAX_SHORTFALL_FRACTION * lead),
        )
        self._is_active = fmean(recent) < fmean(initial) - margin

    def finalize_weights(self) -> None:
        """Load the task's current policy into the training modules, at the end of the stage."""
        if self._is_active and self._initial_modules is not None:
            self._get_training_modules().load_state_dict(self._initial_modules.state_dict())
        self._is_active = False

    def get_state(self) -> StateDict:
        return {
            "initial_modules": self._initial_modules,
            "initial_returns": self._initial_returns,
            "recent_returns": self._recent_returns,
            "episode_count": self._episode_count,
            "is_active": self._is_active,
        }

    def load_state(self, state: StateDict) -> None:
        self._initial_returns, self._recent_returns = (
            state["initial_returns"],
            state["recent_returns"],
        )
        self._episode_count, self._is_active = state["episode_count"], state["is_active"]

    def _get_training_modules(self) -> nn.ModuleList:
        actor = self._training_actor
        return nn.ModuleList([actor.preprocessors[0], actor.network.module])
