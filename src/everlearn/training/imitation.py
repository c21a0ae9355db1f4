"""Imitation of teachers and datasets: the labels, their loss, and the schedule of its weight."""

from collections import deque
from collections.abc import Sequence
from math import exp, inf, log, sqrt
from statistics import fmean
from typing import final

import numpy as np
import torch
from torch import Tensor

from everlearn.core.formats import LABEL, Input, TaskFormat
from everlearn.core.settings import GuidanceSettings
from everlearn.core.state import StateDict
from everlearn.networks.outputs import HybridDecoder, QValueDecoder, create_decoder
from everlearn.replay.batch import Batch

DATASET = -1
"""The source of a label from the dataset. A teacher's is its index."""

# In units of the scaled reward. Imitation makes action gaps a few times this large.
_Q_TEMPERATURE = 0.1
_MASKED_LOGIT = -1e9

_MIN_WEIGHT = 0.003
# Even this weight can hold a student at its source's return. It is therefore a floor only for a
# student that has fallen behind below it, or has too few steps left to recover from that.
_FLOOR_WEIGHT = 0.03
_MIN_FRACTION_TO_RECOVER = 0.4
# The changes of the log weight over a whole stage, at each verdict on the student.
_RATE_IF_WORSE, _RATE_IF_EQUAL, _RATE_IF_BETTER, _RATE_IF_UNKNOWN = 20.0, -20.0, -50.0, -3.0
# A longer stage changes the weight no more slowly than a stage of this many steps.
_MAX_FADE_STEPS = 100_000
_STUDENT_WINDOW, _TEACHER_WINDOW = 8, 50
_MIN_EPISODES = 3
_STANDARD_ERRORS = 1.5
# A difference below this fraction of the teacher's lead over the student's worst episodes is a tie.
_TIE_FRACTION = 0.05
# By this progress, imitation must have closed half of that lead.
_DEADLINE = 0.3
# Below this weight, progress is not credited to imitation.
_MIN_EFFECTIVE_WEIGHT = 0.9


def get_label_input(task_format: TaskFormat) -> Input:
    """Return the format of a label: the encoded target action, its weight and its source."""
    shape = (create_decoder(task_format.actions).encoded_size + 2,)
    return Input(LABEL, "vector", shape, "float32", shape)


def create_labels(targets: np.ndarray, weight: float, source: int) -> np.ndarray:
    """Return labels for `targets`, with shape (row, encoded action)."""
    suffix = np.broadcast_to(np.array([weight, source], np.float32), (len(targets), 2))
    return np.hstack([targets, suffix])


@final
class ImitationSchedule:
    """Keeps the imitation weight up while the student trails the best source, and else fades it.

    Attributes:
        weight: From 0 to 1.
        best_teacher: The teacher with the highest mean return so far, or else the first.
        best_source: That teacher or `DATASET`. Only its labels are imitated.
    """

    def __init__(self, teacher_count: int, dataset_return: float | None, step_budget: int) -> None:
        self.weight = 1.0
        self.best_teacher = 0
        self.best_source = 0 if dataset_return is None else DATASET
        self._dataset_return = dataset_return
        self._step_budget = max(step_budget, 1)
        self._fade_steps = min(self._step_budget, _MAX_FADE_STEPS)
        self._teacher_returns = [deque[float](maxlen=_TEACHER_WINDOW) for _ in range(teacher_count)]
        self._student_returns: deque[float] = deque(maxlen=_STUDENT_WINDOW)
        self._worst_student_mean, self._is_attainable, self._has_regressed = inf, False, False
        self._log_weight, self._rate, self._progress = 0.0, _RATE_IF_UNKNOWN, 0.0

    @property
    def teacher_weight(self) -> float:
        """`weight`, or zero once the teachers are known to trail the dataset."""
        is_known = all(len(returns) >= _MIN_EPISODES for returns in self._teacher_returns)
        return 0.0 if is_known and self.best_source == DATASET else self.weight

    @property
    def teacher_means(self) -> list[float | None]:
        """Each teacher's mean return over its latest episodes."""
        return [fmean(returns) if returns else None for returns in self._teacher_returns]

    def list_teachers_to_play(self) -> list[int]:
        """Return the teachers with too few episodes to be judged, or else the best."""
        counts = map(len, self._teacher_returns)
        return [i for i, count in enumerate(counts) if count < _MIN_EPISODES] or [self.best_teacher]

    def record_teacher_return(self, index: int, episode_return: float) -> None:
        """Add the return of an episode that a teacher played."""
        self._teacher_returns[index].append(episode_return)
        means = [-inf if mean is None else mean for mean in self.teacher_means]
        self.best_teacher = self.best_source = means.index(max(means))
        if self._dataset_return is not None and self._dataset_return >= max(means):
            self.best_source = DATASET
        self._rate = self._choose_rate()

    def record_student_return(self, episode_return: float) -> None:
        """Add the return of an episode that the student played."""
        self._student_returns.append(episode_return)
        if len(self._student_returns) >= _MIN_EPISODES:
            self._worst_student_mean = min(self._worst_student_mean, fmean(self._student_returns))
        self._rate = self._choose_rate()

    def advance_weight(self, step_count: int) -> None:
        """Change the weight for `step_count` more env steps."""
        self._progress += step_count / self._step_budget
        minimum = log(_MIN_WEIGHT)
        if self._rate == _RATE_IF_WORSE and self._log_weight < log(_FLOOR_WEIGHT):
            self._has_regressed, self._log_weight = True, 0.0
        remaining_steps = (1 - self._progress) * self._step_budget
        recovery_fraction = 1 if self._has_regressed else _MIN_FRACTION_TO_RECOVER
        recovery_steps = min(recovery_fraction * self._step_budget, _MAX_FADE_STEPS)
        if self._rate != _RATE_IF_BETTER and remaining_steps <= recovery_steps:
            minimum = min(log(_FLOOR_WEIGHT), self._log_weight)
        change = self._rate * step_count / self._fade_steps
        self._log_weight = min(max(self._log_weight + change, minimum), 0)
        self.weight = exp(self._log_weight) if self._log_weight > log(_MIN_WEIGHT) else 0.0

    def get_state(self) -> StateDict:
        return {
            "sources": [self.best_teacher, self.best_source],
            "teacher_returns": self._teacher_returns,
            "student_returns": self._student_returns,
            "history": [self._worst_student_mean, self._is_attainable, self._has_regressed],
            "schedule": [self.weight, self._log_weight, self._rate, self._progress],
        }

    def load_state(self, state: StateDict) -> None:
        self.best_teacher, self.best_source = state["sources"]
        self._teacher_returns = [deque(own, _TEACHER_WINDOW) for own in state["teacher_returns"]]
        self._student_returns = state["student_returns"]
        self._worst_student_mean, self._is_attainable, self._has_regressed = state["history"]
        self.weight, self._log_weight, self._rate, self._progress = state["schedule"]

    def _choose_rate(self) -> float:
        """Compare the student with the best source, and return the rate of the log weight."""
        source: Sequence[float] = (
            [self._dataset_return or 0.0]
            if self.best_source == DATASET
            else self._teacher_returns[self.best_source]
        )
        if not source or len(self._student_returns) < _MIN_EPISODES:
            return _RATE_IF_UNKNOWN
        target, student = fmean(source), self._student_returns
        lead = target - self._worst_student_mean
        gap = target - fmean(student)
        variance = np.var(student) / len(student) + np.var(source) / len(source)
        margin = max(_STANDARD_ERRORS * sqrt(variance), _TIE_FRACTION * abs(lead))
        # A source that does no better than the untrained student has nothing to teach.
        if gap < -margin or max(lead, gap) <= margin:
            return _RATE_IF_BETTER
        is_imitating = self.weight > _MIN_EFFECTIVE_WEIGHT
        self._is_attainable |= bool(gap <= margin or (is_imitating and gap < lead / 2))
        # In a stage of few episodes, the window still holds those of the untrained student.
        latest_gap = target - fmean(list(student)[-_MIN_EPISODES:])
        is_improving = is_imitating and latest_gap < lead / 2
        # A source may read what the student cannot, or its data may be from another env.
        is_overdue = self._progress > _DEADLINE and len(student) == _STUDENT_WINDOW
        if is_overdue and not (self._is_attainable or is_improving):
            return _RATE_IF_BETTER
        return _RATE_IF_WORSE if gap > margin else _RATE_IF_EQUAL


@final
class ImitationLoss:
    """A term of the policy network's loss. It is captured, so its schedule is kept in tensors."""

    def __init__(
        self,
        schedule: ImitationSchedule,
        task_format: TaskFormat,
        settings: GuidanceSettings,
        device: torch.device,
    ) -> None:
        self.schedule = schedule
        self._decoder = create_decoder(task_format.actions)
        self._settings = settings
        self._weight, self._source = torch.zeros(2, device=device)

    def apply_schedule(self) -> None:
        """Copy the schedule's current values to the tensors."""
        self._weight.fill_(self.schedule.weight * self._settings.imitation_weight)
        self._source.fill_(self.schedule.best_source)

    def compute_loss(self, batch: Batch, outputs: Tensor) -> Tensor:
        """Return the cross-entropy for Q-values, or the squared error for continuous actions."""
        assert batch.labels is not None
        decoder, outputs = self._decoder, outputs.float()
        targets, weights, sources = torch.split(batch.labels, [decoder.encoded_size, 1, 1], -1)
        if isinstance(decoder, QValueDecoder):
            logits = outputs / _Q_TEMPERATURE
            if batch.masks is not None:
                logits = logits.where(batch.masks, _MASKED_LOGIT)
            branches = torch.split(logits, list(decoder.branches), -1)
            log_probs = torch.cat([branch.log_softmax(-1) for branch in branches], -1)
            errors = log_probs * targets * (-_Q_TEMPERATURE / len(branches))
        elif isinstance(decoder, HybridDecoder):
            errors = decoder.compute_imitation_errors(outputs, targets)
        else:
            errors = (decoder.select_greedy_actions(outputs) - targets).square()
        row_weights = weights * (sources == self._source) * (self._weight / outputs.shape[-2])
        loss: Tensor = (errors * row_weights).sum()
        return loss
