"""Dividing the episode sequence of an env that ignores its seed among several instances."""

import zlib
from collections import deque
from typing import final

from everlearn.envs.isolation.probing import PROBE_STEP_LIMIT, play_random_episode
from everlearn.envs.wrappers import Env


@final
class Interleaver:
    """Lets instance `index` play one of every `count` episodes, which no other instance plays."""

    def __init__(self, env: Env, index: int, count: int, is_masked: bool) -> None:
        self._env, self._index, self._count, self._is_masked = env, index, count, is_masked
        self._episode_count = 0
        self._reset_count = 0

    def skip_episodes(self, seed: int) -> None:
        """Advance the env to just before this instance's next episode."""
        # The offset varies, or a cycle of `count` scenarios would pin each instance to one.
        offset = (self._index + zlib.crc32(str(self._episode_count).encode())) % self._count
        position = self._episode_count * self._count + offset
        # The first skips take steps too, for a sequence that only step() advances.
        step_limit = 0 if self._episode_count else PROBE_STEP_LIMIT
        for _ in range(position - self._reset_count):
            deque(play_random_episode(self._env, seed, step_limit, self._is_masked), maxlen=0)
        self._episode_count += 1
        self._reset_count = position + 1
