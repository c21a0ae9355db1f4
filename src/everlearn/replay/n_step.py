"""The n-step returns of a replay buffer's transitions, extended as steps arrive."""

from typing import final

import numpy as np

from everlearn.core.env_step import EnvStep
from everlearn.core.state import StateDict


@final
class NStepReturns:
    """Arrays with a row per step and a column per env, in a ring of rows.

    Attributes:
        returns: The discounted sum of the rewards that a transition spans.
        discounts: The factor of the value after it: zero after a termination.
        not_terminated: Whether the episode continues after the transition's first step.
        lengths: The steps that it spans. Zero excludes it from sampling.
    """

    def __init__(self, shape: tuple[int, int], n_step: int, gamma: float) -> None:
        row_capacity, env_count = shape
        self.returns = np.zeros(shape, np.float64)
        self.discounts = np.zeros(shape, np.float32)
        self.not_terminated = np.zeros(shape, bool)
        self.lengths = np.zeros(shape, np.int32)
        self._gamma = gamma
        self._lags = np.arange(min(n_step, row_capacity))
        self._lag_discounts = (gamma**self._lags)[:, None]
        self._pending_counts = np.zeros(env_count, np.int32)
        self._first_rewards = np.full(env_count, np.nan)
        self._has_reward_changed = np.zeros(env_count, bool)

    @property
    def fields(self) -> dict[str, np.ndarray]:
        """The arrays with an entry per transition, under their stored names."""
        return {
            "returns": self.returns,
            "discounts": self.discounts,
            "not_terminated": self.not_terminated,
            "return_lengths": self.lengths,
        }

    def add_step(self, row: int, step: EnvStep, is_exploratory: np.ndarray | None) -> None:
        """Start the returns of `row`, and extend those of the previous n_step - 1 rows.

        Where `is_exploratory` is true, the earlier returns end before this step, so that they
        stay on-policy.
        """
        self.returns[row] = self.lengths[row] = 0
        self.discounts[row] = 1
        if is_exploratory is not None:
            self._pending_counts[is_exploratory] = 0
        rows = (row - self._lags) % len(self.returns)
        is_pending = self._lags[:, None] <= self._pending_counts
        self.not_terminated[row] = True
        for episode in step.finished_episodes:
            self.not_terminated[row, episode.env] = not episode.terminated
        self.returns[rows] += is_pending * self._lag_discounts * step.rewards
        self.discounts[rows] *= np.where(is_pending, self.not_terminated[row] * self._gamma, 1)
        self.lengths[rows] += is_pending
        if step.autoreset_mask is not None:
            self.lengths[row, step.autoreset_mask] = 0
        self._pending_counts += 1

    def cut_on_reward_change(self, rewards: np.ndarray) -> None:
        """End the pending returns of envs whose reward has changed within the current episode."""
        np.copyto(self._first_rewards, rewards, where=np.isnan(self._first_rewards))
        self._has_reward_changed |= rewards != self._first_rewards
        self._pending_counts[self._has_reward_changed] = 0

    def end_episodes(self, envs: np.ndarray | int) -> None:
        """End the pending returns of `envs`, an index or a mask, whose episodes restart."""
        self._pending_counts[envs] = 0
        self._first_rewards[envs], self._has_reward_changed[envs] = np.nan, False

    def get_state(self) -> StateDict:
        return self.fields | {
            "pending_counts": self._pending_counts,
            "first_rewards": self._first_rewards,
            "has_reward_changed": self._has_reward_changed,
        }

    def load_state(self, state: StateDict) -> None:
        self.returns, self.discounts = state["returns"], state["discounts"]
        self.not_terminated, self.lengths = state["not_terminated"], state["return_lengths"]
        self._pending_counts = state["pending_counts"]
        self._first_rewards = state["first_rewards"]
        self._has_reward_changed = state["has_reward_changed"]
