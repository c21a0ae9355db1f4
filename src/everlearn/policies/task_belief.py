"""The belief over candidate tasks, from the evidence of their env models."""

from collections.abc import Sequence
from typing import final

import numpy as np

from everlearn.policies.env_model import EnvModelStack
from everlearn.policies.preprocessor import Preprocessor

# Penalties are in nats. A surprisal counts against a task by its excess over the drift.
_SURPRISAL_DRIFT = 2.5
# Errors are correlated in time, so later steps weigh less and large sums count logarithmically.
_DECAY_STEPS = 32
_LINEAR_PEAK = 15.0
_EXCLUSION_GAP = 15.0
_SUSPENSION_GAP = 30.0
_NO_MODEL_PENALTY = 9.0
# A task fits within these limits. The limit on the peak grows with the weighted step count.
_MAX_FIRST_PENALTY = 25.0
_MAX_PEAK = 12.0
_MAX_PEAK_PER_STEP = 2.5
# Likelihoods also differ with the policy that gave a model its data, so they only break ties.
_MAX_LIKELIHOOD_GAP = 5.0
_TRANSITION_LIKELIHOOD_WEIGHT = 0.25
_TASK_CHANGE_ODDS = 0.05
_SWITCH_MARGIN = 0.5
_MAX_STATISTICS_SIZE = 512
_BYTE_STD = 16.0


@final
class TaskBelief:
    """Accumulates evidence within each row's episode. Arrays have the axes (task, row).

    A task's penalty comes from the first observation, and from the peak of a cumulative sum (CUSUM)
    of the surprisals of any one target. It grows where the task's model is confident and wrong,
    and not where the model lacks data.

    Attributes:
        choices: The index of each row's chosen task.
    """

    def __init__(self, has_model: np.ndarray, row_count: int) -> None:
        shape = (len(has_model), row_count)
        self.choices = np.zeros(row_count, np.int64)
        self._rows = np.arange(row_count)
        self._base_penalties = np.where(has_model, 0, _NO_MODEL_PENALTY)[:, None]
        self._fixed_penalties = self._base_penalties + np.zeros(shape)
        self._prior_costs, self._peaks, self._losses = (np.zeros(shape) for _ in range(3))
        self._decayed_peaks, self._reward_cusums = np.zeros(shape), np.zeros(shape)
        self._penalties = self._costs = np.zeros(shape)
        self._max_cost = 0.0
        self._leader: int | None = None
        self._step_counts = np.zeros((row_count, 1), np.float32)
        self._cusums: dict[int, np.ndarray] = {}

    def start_episodes(self, rows: np.ndarray | slice) -> None:
        """Turn the belief of `rows` into a prior that allows any other task."""
        prior_costs = -np.log(self.compute_probabilities() + _TASK_CHANGE_ODDS)
        self._prior_costs[:, rows] = prior_costs[:, rows]
        self._fixed_penalties[:, rows] = self._base_penalties
        self._peaks[:, rows] = self._losses[:, rows] = self._step_counts[rows] = 0
        self._decayed_peaks[:, rows] = self._reward_cusums[:, rows] = 0
        for cusums in self._cusums.values():
            cusums[:, rows] = 0

    def exclude_tasks(self, tasks: slice, is_impossible: np.ndarray) -> None:
        """Exclude `tasks` from the current episode of the rows where `is_impossible`."""
        np.copyto(self._fixed_penalties[tasks], np.inf, where=is_impossible)

    def add_first_observations(
        self, tasks: slice, rows: np.ndarray | slice, surprisals: np.ndarray, losses: np.ndarray
    ) -> None:
        """Add the evidence of the first observations of `rows`."""
        # An observation that no task starts with says little about which is closest.
        least = surprisals.min(axis=0)
        gaps = (surprisals - least) / (1 + np.square(least / _MAX_FIRST_PENALTY))
        self._fixed_penalties[tasks, rows] += least + gaps
        self._losses[tasks, rows] += losses

    def add_steps(
        self,
        tasks: slice,
        model: EnvModelStack,
        inputs: np.ndarray,
        targets: np.ndarray,
        is_known: np.ndarray,
    ) -> None:
        """Add the evidence of `targets`, with the axes (row, target), where `is_known` is one.

        While one task is far ahead in every row, only that task is scored.
        """
        if (cusums := self._cusums.get(tasks.start)) is None:
            shape = (tasks.stop - tasks.start, *targets.shape)
            cusums = self._cusums[tasks.start] = np.zeros(shape, np.float32)
        members = slice(None)
        if (leader := self._leader) is not None:
            if not tasks.start <= leader < tasks.stop:
                return
            members = slice(leader - tasks.start, leader - tasks.start + 1)
            tasks, cusums = slice(leader, leader + 1), cusums[members]
        surprisals, losses = model.score_steps(members, inputs, targets)
        weights = is_known * (_DECAY_STEPS / (_DECAY_STEPS + self._step_counts))
        surprisals -= _SURPRISAL_DRIFT
        cusums += surprisals * weights
        np.maximum(cusums, 0, out=cusums)
        decayed_peaks, reward_cusums = self._decayed_peaks[tasks], self._reward_cusums[tasks]
        np.maximum(decayed_peaks, cusums.max(axis=2), out=decayed_peaks)
        # The only reward that distinguishes tasks may come last, so it does not decay in penalties.
        weights[:, -1] = is_known[:, -1]
        np.maximum(reward_cusums + surprisals[..., -1] * weights[:, -1], 0, out=reward_cusums)
        peaks = self._peaks[tasks]
        np.maximum(peaks, np.maximum(decayed_peaks, reward_cusums), out=peaks)
        weights[:, :-1] *= _TRANSITION_LIKELIHOOD_WEIGHT / (weights.shape[1] - 1)
        self.add_losses(tasks, np.vecdot(losses, weights))

    def add_losses(self, tasks: slice, losses: np.ndarray) -> None:
        """Add negative log-likelihoods."""
        self._losses[tasks] += losses

    def update_choices(self) -> bool:
        """End a step. Return False, and change nothing, if some row has no possible task."""
        penalties = self._fixed_penalties + _LINEAR_PEAK * np.log1p(self._peaks / _LINEAR_PEAK)
        min_penalties = penalties.min(axis=0)
        is_tied = penalties < min_penalties + _MAX_LIKELIHOOD_GAP
        losses = self._losses - self._losses.min(axis=0, where=is_tied, initial=np.inf)
        losses = np.minimum(np.maximum(losses, 0), _MAX_LIKELIHOOD_GAP)
        costs = self._prior_costs + penalties + losses
        min_costs = costs.min(axis=0)
        if (max_cost := float(min_costs.max())) == np.inf:
            return False
        self._penalties, self._losses = penalties, losses
        self._costs, self._max_cost = costs, max_cost
        self._step_counts += 1
        is_outdated = costs[self.choices, self._rows] > min_costs + _SWITCH_MARGIN
        if np.count_nonzero(is_outdated):
            self.choices = np.where(is_outdated, costs.argmin(axis=0), self.choices)
        close_tasks = (penalties < min_penalties + _SUSPENSION_GAP).nonzero()[0]  # In order.
        self._leader = int(close_tasks[0]) if close_tasks[0] == close_tasks[-1] else None
        return True

    def prefer_tasks(self, is_preferred: np.ndarray) -> None:
        """Choose the likeliest preferred task unless the episode's evidence is against it."""
        limits = self._penalties[self.choices, self._rows] + _MAX_LIKELIHOOD_GAP
        is_eligible = is_preferred & (self._penalties < limits)
        is_replaced = is_eligible.any(axis=0) & ~is_preferred[self.choices, self._rows]
        best_tasks = np.where(is_eligible, self._costs, np.inf).argmin(axis=0)
        self.choices = np.where(is_replaced, best_tasks, self.choices)

    def compute_probabilities(self) -> np.ndarray:
        """Return each task's probability."""
        odds: np.ndarray = np.exp(self._costs.min(axis=0) - self._costs)
        return np.asarray(odds / odds.sum(axis=0))

    def find_plausible_tasks(self) -> np.ndarray:
        """Return whether the current episode alone has yet to rule out each task."""
        limits = self._penalties[self.choices, self._rows] + _EXCLUSION_GAP
        return np.asarray(self._penalties < limits)

    def find_fitting_rows(self) -> np.ndarray:
        """Return whether each row's episode is consistent with some task."""
        weighted_counts = _DECAY_STEPS * np.log1p(self._step_counts.T / _DECAY_STEPS)
        fits = self._decayed_peaks < _MAX_PEAK + _MAX_PEAK_PER_STEP * weighted_counts
        return np.asarray((fits & (self._fixed_penalties < _MAX_FIRST_PENALTY)).any(axis=0))

    @property
    def has_unknown_task(self) -> bool:
        """Whether some row's episode contradicts every task."""
        return self._max_cost > _MAX_PEAK / 2 and not self.find_fitting_rows().all()


@final
class NormalizationModel:
    """Scores observations by the normalisation statistics of tasks that have no env model."""

    def __init__(self, preprocessors: Sequence[Preprocessor]) -> None:
        self._inputs = [e for e in preprocessors[0].format.inputs if e.kind != "categories"]
        self._task_count = len(preprocessors)
        self._statistics = [
            np.stack([_read_statistics(own, entry.name) for own in preprocessors], 1)[:, :, None]
            for entry in self._inputs
        ]

    def compute_losses(self, observations: dict[str, np.ndarray], row_count: int) -> np.ndarray:
        """Return the mean negative log-likelihood of an entry, with the axes (task, row)."""
        losses = np.zeros((self._task_count, row_count))
        for entry, (mean, gain) in zip(self._inputs, self._statistics, strict=True):
            scores = (_subsample_entries(observations[entry.name]) - mean) * gain
            losses += np.log((1 + scores * scores) / gain).mean(axis=2)
        return losses


def _read_statistics(preprocessor: Preprocessor, name: str) -> np.ndarray:
    entry = next(entry for entry in preprocessor.format.inputs if entry.name == name)
    normalizer = preprocessor.get_normalizer(entry)
    mean = np.asarray(normalizer.get_raw_mean())
    gain = normalizer.state_dict().get("gain")
    gains = np.broadcast_to(1 / _BYTE_STD if gain is None else gain[0].numpy(), mean.shape)
    return _subsample_entries(np.array([mean, gains], float))


def _subsample_entries(array: np.ndarray) -> np.ndarray:
    rows = array.reshape(len(array), -1)
    return rows[:, :: rows.shape[1] // _MAX_STATISTICS_SIZE | 1]  # Odd, unlike most image widths.
