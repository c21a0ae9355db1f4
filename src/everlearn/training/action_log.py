"""The seeds and actions of the episodes in progress, from which a resumed run restores its envs."""

from typing import final

import numpy as np

from everlearn.core.env_step import EnvStep, Observations
from everlearn.core.state import StateDict
from everlearn.envs.batched import BatchedEnv

_SEED_LIMIT = 2**31


@final
class EpisodeActionLog:
    """Records each env's episode seed, and its actions and return since the last reset."""

    def __init__(self, seeds: np.ndarray, envs_per_agent: int) -> None:
        self._seeds = seeds
        self._envs_per_agent = envs_per_agent
        self._lengths = np.zeros_like(seeds)
        self._scores = np.zeros(len(seeds))
        self._actions: list[np.ndarray] = []

    def reset_envs(self, envs: BatchedEnv) -> Observations:
        """Reset every env with its seed. Its later episodes use consecutive seeds."""
        envs.interleave_episodes(self._envs_per_agent)
        return envs.reset_envs([range(seed, _SEED_LIMIT) for seed in self._seeds.tolist()])

    def record_step(
        self, actions: np.ndarray, step: EnvStep, active_mask: np.ndarray | None
    ) -> None:
        """Record a step of the envs in `active_mask`, or of all envs if it is None."""
        self._actions.append(actions)
        self._lengths += 1
        self._scores += step.rewards
        if active_mask is not None:
            self._lengths[~active_mask] = 0
        if step.finished_episodes:
            self._advance_episodes([episode.env for episode in step.finished_episodes])
            del self._actions[: len(self._actions) - self._lengths.max()]

    def restore_envs(
        self, envs: BatchedEnv, expected: Observations
    ) -> tuple[Observations, np.ndarray]:
        """Replay the recorded actions, and return the observations and a mask of restarted envs.

        An env that does not reproduce its return and `expected` observation is restarted.
        """
        if not envs.can_repeat_episodes:
            self._advance_episodes(list(range(len(self._seeds))))
            return self.reset_envs(envs), np.ones(len(self._seeds), bool)
        is_restarted = np.zeros(len(self._seeds), bool)
        while True:
            observations, has_diverged = self._replay_actions(envs)
            for name in observations.keys() & expected.keys():
                differs = observations[name] != expected[name]
                has_diverged |= differs.reshape(len(differs), -1).any(axis=1)
            is_restarted |= has_diverged
            # An env at the start of an episode is accepted with any observation.
            has_diverged &= self._lengths > 0
            if not has_diverged.any():
                return observations, is_restarted
            self._advance_episodes(np.flatnonzero(has_diverged).tolist())

    def get_state(self) -> StateDict:
        return {
            "seeds": self._seeds,
            "lengths": self._lengths,
            "scores": self._scores,
            # One array is encoded much faster than a list of thousands.
            "actions": np.array(self._actions),
        }

    def load_state(self, state: StateDict) -> None:
        self._seeds, self._lengths, self._scores = state["seeds"], state["lengths"], state["scores"]
        self._actions = list(state["actions"])

    def _replay_actions(self, envs: BatchedEnv) -> tuple[Observations, np.ndarray]:
        """Return the observations after the recorded actions, and a mask of deviating returns."""
        observations, scores = self.reset_envs(envs), np.zeros(len(self._seeds))
        is_finished = np.zeros(len(self._seeds), bool)
        for remaining in range(self._lengths.max(), 0, -1):
            active_mask = (self._lengths >= remaining) & ~is_finished
            envs.send_actions(self._actions[-remaining], active_mask)
            step = envs.receive_step()
            for name, array in observations.items():
                array[active_mask] = step.observations[name][active_mask]
            scores += step.rewards
            is_finished[[episode.env for episode in step.finished_episodes]] = True
        return observations, is_finished | (scores != self._scores)

    def _advance_episodes(self, env_indices: list[int]) -> None:
        self._seeds[env_indices] += 1
        self._lengths[env_indices] = self._scores[env_indices] = 0
