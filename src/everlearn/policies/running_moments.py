"""Running observation statistics that follow a feature's scale and ignore its rare spikes."""

from typing import final

import numpy as np

from everlearn.core.state import StateDict

_CLIP_STANDARD_DEVIATIONS = 10.0
# Once more than this fraction of the values is clipped, they are the feature's real scale.
_MAX_OUTLIER_FRACTION = 0.01


@final
class RunningMoments:
    """The statistics of each seed's features. Every array has the shape (seed, feature).

    Attributes:
        mean: The running mean.
        variance: The running variance.
        is_followed: Whether the feature's normaliser follows these, or keeps its first fit.
        is_copied: Whether the normaliser has another task's statistics, which weights depend on.
        pending_count: The number of each seed's rows that wait for `merge_pending`.
    """

    def __init__(self, seed_count: int, feature_count: int, is_copied: bool = False) -> None:
        self.is_copied = is_copied
        self.mean = np.zeros((seed_count, feature_count))
        self.variance = np.zeros_like(self.mean)
        self.is_followed = np.zeros(self.mean.shape, bool)
        self.pending_count = 0
        self._count = 0
        self._outlier_counts = np.zeros(self.mean.shape, np.int64)
        self._pending = [np.zeros((seed_count, 0, feature_count))]

    @property
    def count(self) -> int:
        """The number of each seed's merged rows."""
        return self._count

    def add_batch(self, observations: np.ndarray) -> None:
        """Queue a row for each env, the first seed's envs first, until `merge_pending`."""
        self._pending.append(observations.reshape(len(self.mean), -1, self.mean.shape[1]))
        self.pending_count += self._pending[-1].shape[1]

    def merge_pending(self) -> None:
        """Update `mean` and `variance` with the queued rows."""
        batch = np.concatenate(self._pending, axis=1)
        self._pending, self.pending_count = [np.zeros_like(batch[:, :0])], 0
        if not self._count:  # An exact offset keeps a constant feature's variance at zero.
            self.mean = batch[:, 0].copy()
        deviations = batch - self.mean[:, None]
        self._count += batch.shape[1]

        limits = _CLIP_STANDARD_DEVIATIONS * np.sqrt(self.variance)
        limits[self.variance == 0] = np.inf
        new_counts = (np.abs(deviations) > limits[:, None]).sum(axis=1)
        self._outlier_counts += new_counts
        is_rescaled = (new_counts > 0) & (
            self._outlier_counts > _MAX_OUTLIER_FRACTION * self._count
        )
        limits[is_rescaled], self._outlier_counts[is_rescaled] = np.inf, 0
        deviations = deviations.clip(-limits[:, None], limits[:, None])

        weight, shift = batch.shape[1] / self._count, deviations.mean(axis=1)
        self.mean = self.mean + weight * shift
        self.variance = (1 - weight) * (self.variance + weight * shift**2)
        self.variance += weight * deviations.var(axis=1)

    def get_state(self) -> StateDict:
        return {
            "mean": self.mean,
            "variance": self.variance,
            "is_followed": self.is_followed,
            "is_copied": self.is_copied,
            "count": self._count,
            "outlier_counts": self._outlier_counts,
            "pending": np.concatenate(self._pending, axis=1),
        }

    def load_state(self, state: StateDict) -> None:
        self.mean, self.variance = state["mean"], state["variance"]
        self.is_followed, self.is_copied = state["is_followed"], state["is_copied"]
        self._count, self._outlier_counts = state["count"], state["outlier_counts"]
        self._pending, self.pending_count = [state["pending"]], state["pending"].shape[1]
