"""Restoring a stage's best weights, if its policy has collapsed by the end."""

from collections.abc import Sequence
from math import inf, sqrt
from statistics import fmean
from typing import final

import numpy as np
import torch
from torch import Tensor

from everlearn.backend.optimizers import get_trainable_parameters
from everlearn.core.state import StateDict
from everlearn.training.stage_state import StageState

_MIN_WINDOW_EPISODES = 5
_MAX_WINDOWS_PER_STAGE = 50
_MIN_STANDARD_ERRORS = 3
# A collapse loses at least this fraction of the range between the worst and the best window.
_MIN_LOST_FRACTION = 0.3


@final
class BestWeightsTracker:
    """Judges one seed's weights by the returns of its training episodes, which cost no steps.

    Episodes are grouped into windows. A snapshot is taken between two windows, and scored by the
    worse of them, so that neither a lucky window nor the start of a collapse is selected.
    """

    def __init__(
        self, tensors: Sequence[Tensor], step_budget: int, reward_scale: float, first_step: int = 0
    ) -> None:
        """`tensors` are all that the policy depends on and that training changes.

        Without any, nothing is restored. No snapshot is taken before `first_step`.
        """
        self._first_step = first_step
        self.restored_step: int | None = None
        self._tensors = tensors
        self._reward_scale = reward_scale
        self._min_window_steps = step_budget // _MAX_WINDOWS_PER_STAGE
        self._window: list[float] = []
        self._previous_window: list[float] = []
        self._worst_mean = inf
        self._latest_step = self._best_step = 0
        self._latest_snapshot: list[Tensor] = []
        self._best_snapshot: list[Tensor] = []
        self._best_window: list[float] = []

    @property
    def recent_returns(self) -> list[float]:
        """The returns of the open window, filled up to the size of the last closed one."""
        count = max(len(self._window), len(self._previous_window), _MIN_WINDOW_EPISODES)
        return (self._previous_window + self._window)[-count:]

    def record_initial_returns(self, returns: Sequence[float]) -> None:
        """Make the initial weights the best so far, given the returns that they have earned."""
        self._previous_window = list(returns)
        if len(returns) >= _MIN_WINDOW_EPISODES and not self._first_step:
            self._best_window, self._best_snapshot = list(returns), self._copy_tensors()
            self._worst_mean = fmean(returns)

    def record_return(self, episode_return: float, step_count: int, reward_scale: float) -> None:
        """Add an episode, and close the window if it has enough episodes and steps."""
        self._follow_reward_scale(reward_scale)
        window, previous_window = self._window, self._previous_window
        window.append(episode_return)
        window_steps = step_count - self._latest_step
        if len(window) < _MIN_WINDOW_EPISODES or window_steps < self._min_window_steps:
            return
        self._worst_mean = min(self._worst_mean, fmean(window))
        if self._latest_snapshot:
            worse_window = min(previous_window, window, key=fmean)
            if not self._best_window or fmean(worse_window) >= fmean(self._best_window):
                self._best_window, self._best_step = worse_window, self._latest_step
                self._best_snapshot = self._latest_snapshot
        self._previous_window, self._window = window, []
        self._latest_step = step_count
        if step_count >= self._first_step:
            self._latest_snapshot = self._copy_tensors()

    @torch.no_grad()
    def restore_if_collapsed(self, reward_scale: float) -> bool:
        """Load the best snapshot if the latest returns are far and significantly below its own."""
        self._follow_reward_scale(reward_scale)
        best, final = self._best_window, self.recent_returns
        if not (best and self._best_snapshot):
            return False
        loss = fmean(best) - fmean(final)
        # A few sparse returns often have no variance by chance, so the larger one serves for both.
        variance = max(np.var(returns, ddof=1) for returns in (best, final))
        standard_error = sqrt(variance * (1 / len(best) + 1 / len(final)))
        return_range = fmean(best) - min(self._worst_mean, fmean(final))
        if loss <= max(_MIN_STANDARD_ERRORS * standard_error, _MIN_LOST_FRACTION * return_range):
            return False
        for tensor, saved in zip(self._tensors, self._best_snapshot, strict=True):
            tensor.copy_(saved)
        self.restored_step = self._best_step
        self._previous_window, self._window = list(best), []
        return True

    def get_state(self) -> StateDict:
        return {
            "restored_step": self.restored_step,
            "windows": [
                np.array(w) for w in (self._window, self._previous_window, self._best_window)
            ],
            "worst_mean": self._worst_mean,
            "reward_scale": self._reward_scale,
            "steps": [self._latest_step, self._best_step],
            "snapshots": [self._latest_snapshot, self._best_snapshot],
        }

    def load_state(self, state: StateDict) -> None:
        self.restored_step, self._worst_mean = state["restored_step"], state["worst_mean"]
        self._window, self._previous_window, self._best_window = (
            w.tolist() for w in state["windows"]
        )
        self._reward_scale = state["reward_scale"]
        self._latest_step, self._best_step = state["steps"]
        self._latest_snapshot, self._best_snapshot = state["snapshots"]

    def _follow_reward_scale(self, reward_scale: float) -> None:
        """Discard snapshots whose outputs are in a reward scale that no longer applies."""
        if reward_scale != self._reward_scale:
            self._reward_scale = reward_scale
            self._latest_snapshot, self._best_snapshot, self._best_window = [], [], []

    def _copy_tensors(self) -> list[Tensor]:
        return [tensor.detach().clone() for tensor in self._tensors]


def create_tracker(state: StageState, step_budget: int) -> BestWeightsTracker:
    """Return the tracker of one agent's stage."""
    preprocessor, tensors = state.preprocessor, []
    # Joint tasks may share weights, so one task cannot restore its own.
    if state.settings.restore_best and not state.is_joint:
        tensors = [*get_trainable_parameters(state.plan.network), *preprocessor.buffers()]
    # The returns of random exploration say nothing about weights that have never been trained.
    config = state.config
    is_trained = state.is_warm or not (config.is_new or config.continuation)
    first_step = 0 if is_trained else max(state.arena.rollout_steps, state.settings.learning_starts)
    tracker = BestWeightsTracker(tensors, step_budget, float(preprocessor.reward_unit), first_step)
    if config.previous_state:
        tracker.record_initial_returns(config.previous_state.recent_returns)
    return tracker
