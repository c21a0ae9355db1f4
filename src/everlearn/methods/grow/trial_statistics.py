"""Significance tests on the returns of trials, which have few episodes and may finish none."""

from math import sqrt
from statistics import fmean, pstdev

import numpy as np

from everlearn import RolloutResult, Trajectory

_MIN_EPISODES_TO_LEAD = 3
_STANDARD_ERRORS = 2
_MIN_RELATIVE_GAIN = 0.1
# One or two episodes give no variance estimate, and any policy can get this many rewards by chance.
_MIN_GAIN_IN_REWARDS = 2


def compute_gain(first: RolloutResult, second: RolloutResult) -> float:
    """Return the mean return of `first` minus that of `second`."""
    first_returns, second_returns = _get_comparable_returns(first, second)
    return fmean(first_returns) - fmean(second_returns)


def is_better(result: RolloutResult, baseline: RolloutResult) -> bool:
    """Return whether `result` is above `baseline`, both significantly and by a useful fraction."""
    returns, baseline_returns = _get_comparable_returns(result, baseline)
    return fmean(returns) - fmean(baseline_returns) > max(
        _compute_noise_margin(returns, baseline_returns, get_max_reward(result, baseline)),
        _MIN_RELATIVE_GAIN * abs(fmean(baseline_returns)),
    )


def is_worse(result: RolloutResult, baseline: RolloutResult) -> bool:
    """Return whether `result` is significantly below `baseline`, whatever the rewards' offset."""
    returns, baseline_returns = _get_comparable_returns(result, baseline)
    reward_range = float(np.ptp(_concatenate_rewards(result, baseline)))
    margin = _compute_noise_margin(baseline_returns, returns, reward_range)
    return fmean(baseline_returns) - fmean(returns) > margin


def has_clear_lead(leader: RolloutResult, runner_up: RolloutResult) -> bool:
    """A runner-up with few episodes shows no variance, so the leader's worst episodes count too."""
    has_enough_episodes = len(leader.returns) >= _MIN_EPISODES_TO_LEAD
    is_consistent = has_enough_episodes and compute_gain(leader, runner_up) > pstdev(leader.scores)
    return is_consistent and is_better(leader, runner_up)


def get_max_reward(*results: RolloutResult) -> float:
    """Return the largest magnitude of a recorded reward."""
    return float(np.abs(_concatenate_rewards(*results)).max())


def estimate_episode_length(trajectory: Trajectory) -> int:
    """Return the mean episode length. The last may be cut short, so it can only raise the mean."""
    starts = np.flatnonzero(~trajectory.continues_episode)
    mean_without_last = int(starts[-1]) // max(len(starts) - 1, 1)
    return max(mean_without_last, len(trajectory.continues_episode) // len(starts))


def _concatenate_rewards(*results: RolloutResult) -> np.ndarray:
    return np.concatenate([result.trajectory.rewards for result in results if result.trajectory])


def _compute_noise_margin(higher: list[float], lower: list[float], reward_size: float) -> float:
    """Return the difference in mean return that chance can explain."""
    standard_error = pstdev(lower) * sqrt(1 / len(lower) + 1 / len(higher))
    return max(_STANDARD_ERRORS * standard_error, _MIN_GAIN_IN_REWARDS * reward_size / len(higher))


def _get_comparable_returns(*results: RolloutResult) -> list[list[float]]:
    """Return each rollout's returns. If one finished no episode, all are cut to its length."""
    lengths = [len(r.trajectory.rewards) for r in results if r.trajectory and not r.returns]
    return [_truncate_returns(r, min(lengths)) if lengths else r.returns for r in results]


def _truncate_returns(result: RolloutResult, step_count: int) -> list[float]:
    """Return the sum of each episode's first `step_count` rewards, where that is known."""
    assert result.trajectory is not None
    starts = np.flatnonzero(~result.trajectory.continues_episode)
    episodes = np.split(result.trajectory.rewards, starts[1:])
    if len(episodes) > max(len(result.returns), 1) and len(episodes[-1]) < step_count:
        episodes.pop()
    return [float(rewards[:step_count].sum()) for rewards in episodes]
