"""Running statistics of one seed's training episodes."""

from collections import deque
from math import nan
from statistics import fmean
from typing import final

from everlearn.core.env_step import Episode
from everlearn.core.settings import Settings
from everlearn.core.state import StateDict
from everlearn.envs.task import Task

_SOLVED_STREAK_LENGTH = 10
EPISODE_WINDOW_SIZE = 10


@final
class EpisodeStatistics:
    """Counts episodes and successes, and keeps the latest returns and lengths.

    Attributes:
        solved_episode: The episode that completed ten successes in a row.
    """

    def __init__(self, task: Task, settings: Settings) -> None:
        self.episode_count = 0
        self.solved_episode: int | None = None
        self._task = task
        self._settings = settings
        self._success_streak = 0
        self._recent_returns: deque[float] = deque(maxlen=EPISODE_WINDOW_SIZE)
        self._recent_lengths: deque[int] = deque(maxlen=EPISODE_WINDOW_SIZE)
        self._recent_successes: deque[bool | None] = deque(
            maxlen=max(EPISODE_WINDOW_SIZE, settings.envs)
        )

    @property
    def mean_return(self) -> float | None:
        """The mean return of the latest episodes."""
        return fmean(self._recent_returns) if self._recent_returns else None

    @property
    def success_rate(self) -> float:
        """The fraction of the latest episodes that succeeded; NaN if none reports success."""
        successes = self._recent_successes
        return nan if set(successes) <= {None} else fmean(map(bool, successes))

    @property
    def max_length(self) -> int:
        """The length of the longest of the latest episodes."""
        return max(self._recent_lengths, default=0)

    @property
    def should_stop(self) -> bool:
        """Whether `stop_when_solved` or `max_episodes` ends the stage."""
        is_solved = self._settings.stop_when_solved and self.solved_episode is not None
        return is_solved or 0 < self._settings.max_episodes <= self.episode_count

    def record_episode(self, episode: Episode) -> None:
        """Count a finished episode."""
        self.episode_count += 1
        self._recent_returns.append(episode.score)
        self._recent_lengths.append(episode.length)
        is_success = self._task.succeeded(episode.score, episode.terminated, episode.success)
        self._recent_successes.append(is_success)
        self._success_streak = self._success_streak + 1 if is_success else 0
        if self._success_streak == _SOLVED_STREAK_LENGTH and self.solved_episode is None:
            self.solved_episode = self.episode_count

    def get_state(self) -> StateDict:
        return {
            "episode_count": self.episode_count,
            "solved_episode": self.solved_episode,
            "success_streak": self._success_streak,
            "recent_returns": self._recent_returns,
            "recent_lengths": self._recent_lengths,
            "recent_successes": self._recent_successes,
        }

    def load_state(self, state: StateDict) -> None:
        self.episode_count = state["episode_count"]
        self.solved_episode = state["solved_episode"]
        self._success_streak = state["success_streak"]
        self._recent_returns = state["recent_returns"]
        self._recent_lengths = state["recent_lengths"]
        self._recent_successes = state["recent_successes"]
