"""Paired episodes of several policies, and a confidence bound on their difference in return."""

from collections.abc import Callable, Sequence
from math import ceil, inf, sqrt
from statistics import fmean, stdev
from typing import final

from everlearn import Arena, Path

MIN_PAIR_COUNT = 3
"""The minimum number of whole paired episodes behind any decision."""

CONFIDENCE = 0.975
"""The one-sided confidence level of a test that has no other evidence."""

# Each batch multiplies a candidate's episode count by at most this, so that a wrong estimate of
# an episode length is corrected before it has cost many steps.
_BATCH_GROWTH = 3


@final
class PolicyCandidate:
    """A policy and its episode returns. Episode i has one seed for all candidates.

    Attributes:
        episode_length: An estimate of the mean episode length, in steps.
    """

    def __init__(self, path: Path, episode_length: int) -> None:
        self.path = path
        self.episode_length = max(1, episode_length)
        self.returns: list[float] = []

    def play_episodes(self, arena: Arena, episode_count: int) -> None:
        """Play about `episode_count` episodes. An unfinished one is restarted by the next call."""
        step_count = min(episode_count * self.episode_length, arena.steps_left)
        returns = arena.play(self.path, step_count, len(self.returns)).returns
        self.returns += returns
        if not returns:
            self.episode_length = max(self.episode_length, 2 * step_count)
        elif len(returns) != step_count // self.episode_length:
            self.episode_length = ceil(step_count / len(returns))


def count_pairs(*candidates: PolicyCandidate) -> int:
    """Return the number of episodes that all `candidates` have finished."""
    return min(len(candidate.returns) for candidate in candidates)


def compute_lower_bound(
    challenger: PolicyCandidate, baseline: PolicyCandidate, confidence: float
) -> float:
    """Return Student's lower confidence bound on the mean of `challenger` minus `baseline`."""
    from scipy.special import stdtrit  # Deferred, because importing SciPy is slow.

    pairs = zip(challenger.returns, baseline.returns, strict=False)
    differences = [first - second for first, second in pairs]
    if len(differences) < MIN_PAIR_COUNT:
        return -inf
    standard_error = stdev(differences) / sqrt(len(differences))
    return fmean(differences) - float(stdtrit(len(differences) - 1, confidence)) * standard_error


def collect_pairs(
    arena: Arena,
    candidates: Sequence[PolicyCandidate],
    step_count: int,
    should_stop: Callable[[], bool] = lambda: False,
) -> None:
    """Divide about `step_count` steps so that `candidates` finish equally many episodes.

    It exceeds `step_count` to reach `MIN_PAIR_COUNT`. If `step_count` is `arena.steps_left`, it
    plays all of them, unless `should_stop` returns True between two batches.
    """
    reserved_steps = arena.steps_left - step_count
    while arena.steps_left and not should_stop():
        candidate = min(candidates, key=count_pairs)
        finished_count, available_steps = len(candidate.returns), arena.steps_left - reserved_steps
        played_steps = sum(len(other.returns) * other.episode_length for other in candidates)
        pair_length = sum(other.episode_length for other in candidates)
        target_count = min(
            (played_steps + available_steps) // pair_length,
            finished_count + available_steps // candidate.episode_length,
            finished_count * _BATCH_GROWTH,
        )
        episode_count = max(target_count, MIN_PAIR_COUNT) - finished_count
        if episode_count <= 0 and reserved_steps:
            return
        candidate.play_episodes(arena, max(episode_count, 1))
