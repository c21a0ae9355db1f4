"""The env steps for trials before training, and for comparing policies after it."""

import warnings
from math import ceil

from everlearn import Lesson, UsageWarning
from everlearn.methods.grow.comparison import MIN_PAIR_COUNT
from everlearn.methods.grow.dynamics import compute_max_rows

# Beyond this many steps, an eighth of `choosing_share` is sufficient.
_SUFFICIENT_STEP_COUNT = 12_500
_MAX_BUDGET_FRACTION = 0.4
_REVISIT_PAIR_COUNT = 5
# The assumed factor by which a revisit can lengthen episodes that have no time limit.
_EPISODE_LENGTH_GROWTH = 4
_MAX_TRIAL_STEPS = 2_500
# A trial ends after this many time limits, unless it is short anyway.
_MAX_TRIAL_EPISODES = 5
_SHORT_TRIAL_STEPS = 1_000
# A trial grows to a whole episode if that takes at most this many times its share.
_MAX_TRIAL_EXTENSION = 4


def compute_trial_steps(lesson: Lesson, episode_length: int) -> int:
    """Return the steps of one trial: `trial_share`, or an episode if that is not far more."""
    step_count = int(lesson.steps * lesson.options.trial_share)
    if step_count < episode_length <= min(_MAX_TRIAL_EXTENSION * step_count, lesson.steps // 10):
        step_count = episode_length
    task_format = lesson.arena.senses.format
    if task_format.step_limit:
        step_count = min(
            step_count, max(_MAX_TRIAL_EPISODES * task_format.step_limit, _SHORT_TRIAL_STEPS)
        )
    return min(step_count, _MAX_TRIAL_STEPS, 4 * compute_max_rows(task_format))


def compute_compression_reserve(lesson: Lesson, episode_length: int = 1) -> int:
    """Return the steps for compression tests: `choosing_share`, or up to twice that if needed.

    It is zero if too few episodes of the expected `episode_length` would fit for any decision.
    """
    share_steps = int(lesson.steps * lesson.options.choosing_share)
    step_count = min(share_steps, max(_SUFFICIENT_STEP_COUNT, share_steps // 8))
    required_steps = 2 * MIN_PAIR_COUNT * (lesson.arena.senses.format.step_limit or 0)
    if step_count < required_steps <= min(2 * step_count, lesson.steps * _MAX_BUDGET_FRACTION):
        return required_steps
    return step_count if step_count >= 2 * MIN_PAIR_COUNT * episode_length else 0


def compute_revisit_reserve(lesson: Lesson, episode_length: int) -> int:
    """Return the steps for a comparison with a stored policy of `episode_length`-step episodes."""
    # A better policy can have much longer episodes than the stored one.
    max_length = lesson.arena.senses.format.step_limit or _EPISODE_LENGTH_GROWTH * episode_length
    step_count = max(
        2 * _REVISIT_PAIR_COUNT * episode_length,
        min(_REVISIT_PAIR_COUNT * (episode_length + max_length), _SUFFICIENT_STEP_COUNT),
    )
    return max(
        compute_compression_reserve(lesson),
        min(step_count, int(lesson.steps * _MAX_BUDGET_FRACTION)),
    )


def warn_if_revisit_is_too_short(lesson: Lesson, episode_length: int) -> None:
    """Warn if the largest reserve cannot hold `MIN_PAIR_COUNT` pairs of `episode_length` steps."""
    required_steps = ceil(2 * MIN_PAIR_COUNT * episode_length / _MAX_BUDGET_FRACTION)
    if lesson.steps < required_steps:
        warnings.warn(
            f"Task {lesson.task!r}: a revisit of {lesson.steps:,} steps is too short to compare "
            f"the new policy with the stored one on {MIN_PAIR_COUNT} episodes of "
            f"{episode_length:,} steps each. Unless the episodes are shorter, grow will keep the "
            f"stored policy. Set steps to at least {required_steps:,}.",
            UsageWarning,
            stacklevel=1,
        )
