"""Selecting the network to store at the end of a stage, by paired episodes."""

from collections.abc import Iterator
from math import inf
from statistics import fmean
from typing import Any, NamedTuple, final

from torch import nn

from everlearn import Arena, Path, get_trainable_parameters
from everlearn.methods.grow.comparison import (
    CONFIDENCE,
    MIN_PAIR_COUNT,
    PolicyCandidate,
    collect_pairs,
    compute_lower_bound,
    count_pairs,
)
from everlearn.methods.grow.compression import MAX_DISTILLATION_ERROR, CompressedNetwork

# A few tied returns have no variance, but do not exclude occasional failures.
_MIN_PAIR_COUNT_WITHOUT_AGREEMENT = 10


@final
class LossTolerance(NamedTuple):
    """The `fraction` of the trained network's return that a student may lose."""

    fraction: float
    random_return: float = -inf

    def compute_margin(self, mean_return: float) -> float:
        """Return the allowed loss. The lead over random actions keeps a reward offset out of it."""
        return self.fraction * min(abs(mean_return), max(mean_return - self.random_return, 0))


@final
class CompressionTest(NamedTuple):
    """A non-inferiority test of a compressed `student` against the trained `teacher`."""

    student: PolicyCandidate
    teacher: PolicyCandidate
    distillation_error: float
    tolerance: LossTolerance

    def is_passed(self) -> bool:
        """Return whether the student is shown to lose at most `tolerance` of the return."""
        pair_count = count_pairs(self.student, self.teacher)
        required_count = _get_required_pair_count(self.distillation_error)
        return pair_count >= required_count and self.compute_slack() >= 0

    def is_futile(self) -> bool:
        """Return whether the student is shown to lose more than `tolerance` of the return."""
        return compute_lower_bound(self.teacher, self.student, CONFIDENCE) > self._compute_margin()

    def compute_slack(self) -> float:
        """Return the lower bound on the student's difference in return, plus the allowed loss.

        A low distillation error is evidence too, so it lowers the required confidence. That is
        never below 50%, so variance never favours the student.
        """
        relative_error = min(1.0, self.distillation_error / MAX_DISTILLATION_ERROR)
        confidence = 0.5 + (CONFIDENCE - 0.5) * relative_error
        return compute_lower_bound(self.student, self.teacher, confidence) + self._compute_margin()

    def _compute_margin(self) -> float:
        return self.tolerance.compute_margin(fmean(self.teacher.returns))


def select_network(
    arena: Arena,
    trained: nn.Module,
    compressed_networks: Iterator[CompressedNetwork],
    incumbent: PolicyCandidate | None,
    tolerance: LossTolerance,
) -> tuple[nn.Module, dict[str, Any]]:
    """Return the network to store and the stage's notes, using all of `arena.steps_left`.

    That is the smallest student that passes its `CompressionTest`, or else `trained`. On a revisit,
    `incumbent` is kept unless that network is significantly better.
    """
    if not (arena.steps_left or incumbent):
        return trained, {}
    teacher = PolicyCandidate(Path(arena.senses, trained), arena.episode_steps or arena.steps_left)
    finalists = [incumbent, teacher] if incumbent else [teacher]

    def is_improvement(candidate: PolicyCandidate) -> bool:
        return not incumbent or compute_lower_bound(candidate, incumbent, CONFIDENCE) > 0

    # The first episodes only decide how the other steps are spent. The decision uses all episodes.
    collect_pairs(arena, finalists, arena.steps_left // (2 if incumbent else 3))
    student_notes: list[dict[str, Any]] = []
    test = None
    if is_improvement(teacher):
        test = _screen_compressed_networks(
            arena, teacher, compressed_networks, tolerance, student_notes
        )
    if test:
        finalists.append(test.student)
    collect_pairs(arena, finalists, arena.steps_left)

    if test and test.is_passed() and is_improvement(test.student):
        selected, outcome = test.student, "fold"
    elif incumbent and not is_improvement(teacher):
        selected, outcome = incumbent, "earlier"
    else:
        selected, outcome = teacher, "learned"
    pair_count = count_pairs(*finalists)
    notes: dict[str, Any] = {"kept": outcome, "whole_episodes": pair_count, "folds": student_notes}
    if pair_count < MIN_PAIR_COUNT:
        notes["insufficient_episodes"] = True
    for key, candidate in (("learned_score", teacher), ("kept_score", selected)):
        if candidate.returns:
            notes[key] = fmean(candidate.returns)
    return selected.path.network, notes


def _screen_compressed_networks(
    arena: Arena,
    teacher: PolicyCandidate,
    compressed_networks: Iterator[CompressedNetwork],
    tolerance: LossTolerance,
    notes: list[dict[str, Any]],
) -> CompressionTest | None:
    """Return the first test that passes, or else the closest one, and add students to `notes`.

    Students with an error above `MAX_DISTILLATION_ERROR` are tested last, in order of error.
    """

    def can_collect_pairs(pair_count: int) -> bool:
        episode_count = pair_count + max(0, pair_count - len(teacher.returns))
        return episode_count * teacher.episode_length <= arena.steps_left

    def iterate_compressed_networks() -> Iterator[tuple[CompressedNetwork, dict[str, Any]]]:
        deferred = []
        # `next` trains a student, which is useless without the steps to test it.
        while can_collect_pairs(MIN_PAIR_COUNT) and (compressed := next(compressed_networks, None)):
            added_count = sum(
                weight.numel() for weight in get_trainable_parameters(compressed.network)
            )
            notes.append({"added": added_count, "infidelity": compressed.distillation_error})
            if compressed.distillation_error <= MAX_DISTILLATION_ERROR:
                yield compressed, notes[-1]
            else:
                deferred.append((compressed, notes[-1]))
        yield from sorted(deferred, key=lambda pair: pair[0].distillation_error)

    inconclusive_tests = []
    for compressed, note in iterate_compressed_networks():
        if not can_collect_pairs(_get_required_pair_count(compressed.distillation_error)):
            continue
        student = PolicyCandidate(Path(arena.senses, compressed.network), teacher.episode_length)
        test = CompressionTest(student, teacher, compressed.distillation_error, tolerance)
        step_count = min(len(teacher.returns) * teacher.episode_length, arena.steps_left)
        collect_pairs(arena, [student, teacher], step_count, test.is_futile)
        if student.returns:
            note["score"] = fmean(student.returns)
        if test.is_passed():
            return test
        if not test.is_futile():
            inconclusive_tests.append(test)
    return max(inconclusive_tests, key=CompressionTest.compute_slack, default=None)


def _get_required_pair_count(distillation_error: float) -> int:
    is_accurate = distillation_error <= MAX_DISTILLATION_ERROR
    return MIN_PAIR_COUNT if is_accurate else _MIN_PAIR_COUNT_WITHOUT_AGREEMENT
