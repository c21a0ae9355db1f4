"""Prioritised replay: transitions with large TD errors are sampled more often."""

from typing import final

import numpy as np

from everlearn.core.state import StateDict

CANDIDATES_PER_SAMPLE = 16

# Keeps every sampling probability positive, and every importance weight bounded.
_MIN_RELATIVE_PRIORITY = 0.1


@final
class PrioritySampler:
    """Stores a priority per replay index, and samples in proportion to it.

    It draws uniform candidates, then resamples them by priority. That approximates a sum tree at
    a fraction of its cost in NumPy, independently of the buffer's size.
    """

    def __init__(self, shape: tuple[int, int], seed_count: int, exponent: float) -> None:
        self.values = np.zeros(shape, np.float32)
        self._exponent = exponent
        self._initial_priorities = np.ones(seed_count, np.float32)

    def initialize_row(self, row: int) -> None:
        """Give a row of new transitions their seed's highest recent priority."""
        by_seed = self.values[row].reshape(len(self._initial_priorities), -1)
        by_seed[:] = self._initial_priorities[:, None]

    def sample_indices(
        self, candidates: np.ndarray, draws: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return one of its seed's `candidates` per uniform draw, and the importance weights."""
        seed_count, row_count = draws.shape
        priorities = self.values.take(candidates).astype(float) + 1e-30
        priorities = priorities / priorities.mean(axis=1, keepdims=True) + _MIN_RELATIVE_PRIORITY
        # After normalisation all seeds' rows have equal sums, so one search covers all seeds.
        cumulative_priorities = priorities.cumsum()
        stratum_width = cumulative_priorities[-1] / draws.size
        thresholds = (np.arange(draws.size) + draws.ravel()) * stratum_width
        offsets = np.arange(seed_count)[:, None] * candidates.shape[1]
        selected = np.searchsorted(cumulative_priorities, thresholds).reshape(seed_count, row_count)
        selected = selected.clip(offsets, offsets + candidates.shape[1] - 1)
        return candidates.take(selected), (1 + _MIN_RELATIVE_PRIORITY) / priorities.take(selected)

    def update_priorities(
        self, seeds: list[int], indices: np.ndarray, td_errors: np.ndarray
    ) -> None:
        """Set the priorities at `indices` from `td_errors`, which has a row per seed."""
        priorities = np.abs(td_errors) ** self._exponent
        self.values.put(indices, priorities)
        self._initial_priorities[seeds] = priorities.max(axis=1)

    def get_state(self) -> StateDict:
        return {
            "priorities": self.values,
            "initial_priorities": self._initial_priorities,
        }

    def load_state(self, state: StateDict) -> None:
        self.values = state["priorities"]
        self._initial_priorities = state["initial_priorities"]
