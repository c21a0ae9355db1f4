"""Reward clipping and scaling, and the detection of outlying penalties."""

from collections.abc import Sequence
from typing import final

import numpy as np

from everlearn.core.env_step import EnvStep
from everlearn.core.settings import ScalingSettings
from everlearn.core.state import StateDict

_INCREASE_FACTOR = 4.0
_POSITIVE_SCALE_FACTOR = 2.0
_POSITIVE_INCREASE_FACTOR = 2.0
_DECREASE_FACTOR = 16.0
_MAX_HORIZON = 1_000
# A penalty is an outlier if it is this many times the reference reward.
_OUTLIER_RATIO = 64.0
_OUTLIER_COMPRESSION = 0.25
_WARM_UP_SAMPLE_SIZE = 1_000
_SMALL_REWARD_QUANTILE = 0.1
# With this many distinct magnitudes, rewards vary continuously.
_MIN_DISTINCT_COUNT = 32
# Sorted magnitudes form one continuous range until one is this many times the previous.
_GAP_RATIO = 4.0


@final
class RewardScaler:
    """Transforms and scales the rewards for training. Reported returns are not affected.

    With `reward_scaling="fitted"`, a seed's scale approximates the standard deviation of its
    discounted return. Changing it invalidates the learned values, so it is set from the first
    rewards, and changed only when the estimate differs from it by a large factor.

    A histogram's loss is relative beyond the scale, so it neglects the largest values. For costs
    those are the worst states, but for positive rewards the best. With `has_histogram`, the scale
    is therefore kept above the value of the positive rewards.

    A good policy avoids large penalties, so its values have the magnitude of the other rewards.
    With `compress_outliers`, those set the scale, and outputs become logarithmic in large values.

    Attributes:
        scales: Each seed's reward scale, or zero until it is set.
        compressions: Each seed's parameter of `compress_values`.
        has_outliers: Whether each seed has received an outlying penalty.
    """

    def __init__(
        self,
        settings: ScalingSettings,
        scales: Sequence[float],
        compressions: Sequence[float],
        has_histogram: bool = False,
    ) -> None:
        self.scales = np.array(scales) * (settings.reward_scaling == "fitted")
        self.compressions = np.array(compressions)
        self.has_outliers = np.zeros(len(scales), bool)
        self._settings = settings
        self._has_histogram = has_histogram
        self._horizon = 1 / max(1 - settings.gamma, 1 / _MAX_HORIZON)
        # The reward magnitude that the `scales` of a copied or revisited task correspond to.
        self._inherited_magnitudes = self.scales / np.sqrt(self._horizon)
        self._sum_of_squares = np.zeros(len(scales))
        self._positive_sum_of_squares = np.zeros(len(scales))
        self._termination_counts = np.zeros(len(scales), np.int64)
        self._min_rewards = np.zeros(len(scales))
        self._max_rewards = np.zeros(len(scales))
        self._nonzero_counts = np.zeros(len(scales), np.int64)
        self._count = 0
        self._warm_up_magnitudes = np.zeros((len(scales), 0))
        self._small_magnitudes: np.ndarray | None = None

    @property
    def divisors(self) -> np.ndarray:
        """The divisor of each seed's returns: its scale, or one while that is unset."""
        return np.where(self.scales > 0, self.scales, 1)

    def transform_rewards(self, step: EnvStep) -> np.ndarray:
        """Return a step's rewards as replay stores them."""
        rewards, settings = step.rewards, self._settings
        if settings.termination_reward is not None:
            rewards = np.zeros_like(rewards)
            terminated_envs = [
                episode.env for episode in step.finished_episodes if episode.terminated
            ]
            rewards[terminated_envs] = settings.termination_reward
        return rewards.clip(-1, 1) if settings.reward_scaling == "clip" else rewards

    def update_statistics(self, step: EnvStep) -> None:
        """Add a step's rewards to the running statistics."""
        if self._settings.reward_scaling != "fitted":
            return
        rewards = self.transform_rewards(step).reshape(len(self.scales), -1)
        self._sum_of_squares += np.square(rewards).sum(axis=1)
        if self._has_histogram:
            self._positive_sum_of_squares += np.square(rewards.clip(min=0)).sum(axis=1)
            for episode in step.finished_episodes:
                self._termination_counts[episode.env // rewards.shape[1]] += episode.terminated
        np.minimum(self._min_rewards, rewards.min(axis=1), out=self._min_rewards)
        np.maximum(self._max_rewards, rewards.max(axis=1), out=self._max_rewards)
        self._nonzero_counts += (rewards != 0).sum(axis=1)
        if self._warm_up_magnitudes.shape[1] < _WARM_UP_SAMPLE_SIZE:
            self._warm_up_magnitudes = np.hstack([self._warm_up_magnitudes, np.abs(rewards)])
            self._small_magnitudes = None
        self._count += rewards.shape[1]
        self._detect_outliers()

    def discard_continuous_sample(self) -> None:
        """Judge outliers by later steps, if the rewards so far vary continuously.

        Recorded episodes have no exploration noise, so their costs can be arbitrarily near zero.
        """
        if len(np.unique(self._warm_up_magnitudes)) >= _MIN_DISTINCT_COUNT:
            self._warm_up_magnitudes = np.zeros((len(self.scales), 0))
            self._small_magnitudes = None
            self._detect_outliers()

    def replace_rewards(self, seed: int, old: np.ndarray, new: np.ndarray, share: float) -> None:
        """Replace `share` of each counted step's reward. The arrays have shape (step, sample)."""
        if self._settings.reward_scaling == "fitted":
            change = share * (np.square(new) - np.square(old)).mean(axis=1).sum()
            self._sum_of_squares[seed] = max(self._sum_of_squares[seed] + change, 0)
            self._min_rewards[seed] = min(self._min_rewards[seed], new.min())
            self._max_rewards[seed] = max(self._max_rewards[seed], new.max())

    def update_scales(self) -> np.ndarray | None:
        """Update `scales` and `compressions` from the running statistics.

        Returns:
            None if neither changed, and otherwise the factor for each seed's learned values. It is
            one where a scale was decreased, since such values are mostly error in the new scale.
        """
        if not self._count:
            return None
        return_std = np.sqrt(self._sum_of_squares * (self._horizon / self._count))
        estimates = np.maximum(return_std, np.maximum(self._max_rewards, -self._min_rewards))
        if (has_outliers := self.has_outliers).any():
            term_counts = np.maximum(self._nonzero_counts * (self._horizon / self._count), 1)
            inlier_std = self._compute_reference_rewards() * np.sqrt(term_counts)
            estimates = np.where(has_outliers, inlier_std, estimates)
        positive_rms = np.sqrt(self._positive_sum_of_squares / self._count)
        horizons = 1 / (1 / self._horizon + self._termination_counts / self._count)
        min_scales = _POSITIVE_SCALE_FACTOR * horizons * positive_rms
        estimates = np.maximum(estimates, min_scales)
        is_decreased = has_outliers & (estimates * _DECREASE_FACTOR < self.scales)
        is_increased = estimates > _INCREASE_FACTOR * self.scales
        is_increased |= min_scales > _POSITIVE_INCREASE_FACTOR * self.scales
        if not (is_increased | is_decreased | (has_outliers & (self.compressions == 0))).any():
            return None
        previous_scales = self.scales
        self.scales = np.where(is_increased | is_decreased, estimates, self.scales)
        self.compressions = np.where(
            has_outliers, _OUTLIER_COMPRESSION, np.where(is_increased, 0, self.compressions)
        )
        return np.where(is_increased & (previous_scales > 0), previous_scales / self.divisors, 1)

    def get_state(self) -> StateDict:
        return {
            "scales": self.scales,
            "compressions": self.compressions,
            "has_outliers": self.has_outliers,
            "sum_of_squares": self._sum_of_squares,
            "positive_sum_of_squares": self._positive_sum_of_squares,
            "termination_counts": self._termination_counts,
            "min_rewards": self._min_rewards,
            "max_rewards": self._max_rewards,
            "nonzero_counts": self._nonzero_counts,
            "count": self._count,
            "inherited_magnitudes": self._inherited_magnitudes,
            "warm_up_magnitudes": self._warm_up_magnitudes,
        }

    def load_state(self, state: StateDict) -> None:
        self.scales, self.compressions = state["scales"], state["compressions"]
        self.has_outliers = state["has_outliers"]
        self._sum_of_squares = state["sum_of_squares"]
        self._positive_sum_of_squares = state["positive_sum_of_squares"]
        self._termination_counts = state["termination_counts"]
        self._min_rewards, self._max_rewards = state["min_rewards"], state["max_rewards"]
        self._nonzero_counts, self._count = state["nonzero_counts"], state["count"]
        self._inherited_magnitudes = state["inherited_magnitudes"]
        self._warm_up_magnitudes, self._small_magnitudes = state["warm_up_magnitudes"], None

    def _detect_outliers(self) -> None:
        if self._settings.compress_outliers and self._min_rewards.any():
            references = self._compute_reference_rewards()
            self.has_outliers = (references > 0) & (
                -self._min_rewards > _OUTLIER_RATIO * references
            )

    def _compute_reference_rewards(self) -> np.ndarray:
        """Return the magnitude of a good policy's rewards: its gains, or its smallest costs."""
        if self._small_magnitudes is None:
            self._small_magnitudes = _compute_small_magnitudes(
                self._warm_up_magnitudes, self._inherited_magnitudes
            )
        of_all, of_nonzero = self._small_magnitudes
        gains = np.maximum(self._max_rewards, of_all)
        return np.asarray(np.where(self._max_rewards > 0, gains, of_nonzero))


def _compute_small_magnitudes(magnitudes: np.ndarray, inherited: np.ndarray) -> np.ndarray:
    """Return a low quantile of each seed's `magnitudes`, and that of the nonzero ones.

    A good policy brings a continuous cost near zero, which would make ordinary costs outliers.
    For continuous rewards, the result is therefore at least `inherited`, and large enough that
    an outlier is `_GAP_RATIO` times the end of the continuous range around the quantile.
    """
    if not magnitudes.size:
        return np.zeros((2, len(magnitudes)))
    ordered = np.sort(magnitudes)
    size, zero_counts = ordered.shape[1], (ordered == 0).sum(axis=1)
    starts = np.stack([np.zeros_like(zero_counts), zero_counts])
    indices = (starts + (size - starts) * _SMALL_REWARD_QUANTILE).astype(np.int64)
    seeds, indices = np.arange(len(ordered)), indices.clip(max=size - 1)
    precedes_gap = np.ones(ordered.shape, bool)
    precedes_gap[:, :-1] = ordered[:, 1:] > _GAP_RATIO * ordered[:, :-1]
    range_ends = (precedes_gap & (np.arange(size) >= indices[..., None])).argmax(axis=-1)
    floors = np.maximum(ordered[seeds, range_ends] * (_GAP_RATIO / _OUTLIER_RATIO), inherited)
    is_continuous = 1 + np.count_nonzero(np.diff(ordered), axis=1) >= _MIN_DISTINCT_COUNT
    return np.asarray(np.maximum(ordered[seeds, indices], floors * is_continuous))
