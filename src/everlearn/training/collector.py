"""Collecting experience: exploratory actions out, transitions into the replay buffer."""

import copy
from collections.abc import Sequence
from typing import final

import numpy as np

from everlearn.algorithms.exploration import ExplorationStrategy
from everlearn.backend.devices import fits_in_gpu_memory
from everlearn.core.env_step import ActionSelection, EnvStep, Observations, RecordedEpisode
from everlearn.core.formats import Input
from everlearn.core.settings import Settings
from everlearn.core.state import StateDict
from everlearn.policies.actor import Actor
from everlearn.replay.buffer import ReplayBuffer
from everlearn.replay.cycles import CyclePenalty
from everlearn.replay.episodes import EpisodeStream
from everlearn.replay.hindsight import HindsightRelabeler
from everlearn.replay.reward_scaling import RewardScaler

_DATASET_ROW_COUNT = 1_000
_MAX_DATASET_COLUMNS = 256
# Longer returns would estimate the value of the policy that recorded the data.
_MAX_DATASET_N_STEP = 3


@final
class Collector:
    """Selects one task's training actions, and stores the steps that follow.

    Attributes:
        step_count: The env steps that each active seed has taken.
        first_step: The steps of `Plan.prepare`, at which `step_count` starts.
        step_budget: The env steps that it may take.
        schedule_steps: The span of schedules. It includes `Plan.reserve`, so that reserving steps
            changes nothing until the learning rate is annealed.
        episode_counts: The episodes that each seed has finished.
        observations: Every env's current observation, with the memory's state.
        relabeler: The hindsight relabelling of `replay`; None if `hindsight_share` is zero.
        cycle_penalty: None if the setting of that name is zero.
    """

    replay: ReplayBuffer
    observations: Observations

    def __init__(
        self,
        actor: Actor,
        exploration: ExplorationStrategy,
        settings: Settings,
        observations: Observations,
        step_budget: int,
        reserved_steps: int,
        first_step: int = 0,
        label_input: Input | None = None,
    ) -> None:
        self.step_count = self.first_step = first_step
        self.step_budget = step_budget
        self.schedule_steps = max(step_budget + reserved_steps, 1)
        self.episode_counts = np.zeros(len(actor.preprocessors), np.int64)
        self.reward_scaler = RewardScaler(
            settings,
            [float(own.reward_unit) for own in actor.preprocessors],
            [float(own.value_compression) for own in actor.preprocessors],
            has_histogram=actor.format.is_continuous and settings.critic_bins > 1,
        )
        self._max_dataset_return = 0.0
        self._actor = actor
        self._exploration = exploration
        self._settings = settings
        preprocessor = actor.preprocessors[0]
        self._inputs = preprocessor.format.observed + preprocessor.stored_memory_inputs
        self._inputs += (label_input,) if label_input else ()
        self.reset_replay(observations)
        self.relabeler = (
            HindsightRelabeler(actor.format, settings, self.replay, self.reward_scaler)
            if settings.hindsight_share
            else None
        )
        input_names = [entry.name for entry in actor.format.observed]
        self.cycle_penalty = (
            CyclePenalty(
                settings.cycle_penalty, input_names, len(self.episode_counts), settings.envs
            )
            if settings.cycle_penalty
            else None
        )

    @property
    def _next_step_size(self) -> int:
        return min(self._settings.envs, self.step_budget - self.step_count)

    def get_progress(self, steps_ahead: int = 0) -> float:
        """Return the used fraction of the budget, after `steps_ahead` more steps of every env."""
        return (self.step_count + steps_ahead * self._settings.envs) / max(self.step_budget, 1)

    def select_actions(self, epsilon_scale: float = 1.0) -> ActionSelection:
        """Select actions. Envs of stopped seeds, and those beyond the budget, are masked out."""
        progress = self.step_count / self.schedule_steps
        selection = self._exploration.select_actions(
            self.observations, self.step_count, self.episode_counts, progress, epsilon_scale
        )
        shape = (len(self.episode_counts), self._settings.envs)
        if (len(self._actor.active_seeds), self._next_step_size) == shape:
            return selection
        active_mask = np.zeros(shape, bool)
        active_mask[self._actor.active_seeds, : self._next_step_size] = True
        return selection._replace(active_mask=active_mask.ravel())

    def capture_graphs(self) -> None:
        """Capture the actor's graphs, through a copy of the exploration and its generators."""
        actor, last_step = self._actor, max(self.step_budget, self._settings.learning_starts)
        exploration = copy.deepcopy(self._exploration, {id(actor): actor})
        memory_names = {entry.name for entry in actor.preprocessors[0].memory_inputs}
        observed = {k: array for k, array in self.observations.items() if k not in memory_names}
        for _ in range(2):
            exploration.select_actions(self.observations, last_step, self.episode_counts, 1.0)
            actor.initialize_memory(observed)

    def record_step(self, selection: ActionSelection, step: EnvStep) -> bool:
        """Count a step and store it. Return False for a partial last step, which is not stored."""
        is_complete = self._next_step_size == self._settings.envs
        self.step_count += self._next_step_size
        if is_complete:
            self.reward_scaler.update_statistics(step)
            self._exploration.record_step(step)
            if self.cycle_penalty:
                self.cycle_penalty.record_step(self.observations, selection.actions, step)
            self.store_step(selection, step)
            if self.relabeler:
                self.relabeler.record_step(step)
        for episode in step.finished_episodes:
            self.episode_counts[episode.env // self._settings.envs] += 1
        return is_complete

    def store_step(self, selection: ActionSelection, step: EnvStep) -> None:
        """Advance the memory by a step, and add the step to the replay buffer."""
        step = self._actor.add_memory_to_step(self.observations, selection.actions, step)
        self.observations = step.observations
        step = step._replace(rewards=self.reward_scaler.transform_rewards(step))
        is_exploratory = selection.is_exploratory
        if is_exploratory is None and self.reward_scaler.has_outliers.any():
            # Longer returns would blame an action for the penalties of later exploration.
            is_exploratory = self.reward_scaler.has_outliers.repeat(self._settings.envs)
        self.replay.add_step(
            selection.actions, step, is_exploratory, self._settings.cut_on_reward_change
        )

    def restart_episodes(self, env_mask: np.ndarray, observations: Observations) -> None:
        """Truncate the episodes of the envs in `env_mask`, which now show `observations`."""
        self.observations = {name: array.copy() for name, array in self.observations.items()}
        for name, array in self._actor.initialize_memory(observations).items():
            self.observations[name][env_mask] = array[env_mask]
        self.replay.restart_episodes(env_mask, self.observations)
        if self.cycle_penalty:
            self.cycle_penalty.end_episodes(np.flatnonzero(env_mask).tolist())

    def restart_exploration(self, env_mask: np.ndarray) -> None:
        """Give the exploration the observations that `restart_episodes` has set."""
        self._exploration.restart_episodes(env_mask, self.observations)

    def reset_replay(self, observations: Observations) -> None:
        """Start an empty replay buffer at the first `observations` of every env."""
        self.observations = self._actor.initialize_memory(observations)
        settings = self._settings
        self.replay = self._create_replay(
            self.observations, settings.replay_size, settings.n_step, settings.priority_exponent
        )

    def store_episodes(self, episodes: Sequence[RecordedEpisode]) -> None:
        """Add a single seed's earlier episodes, with their memory states, before its first step."""
        stream = EpisodeStream(episodes, self._settings.envs)
        all_envs = np.ones(self._settings.envs, bool)
        self.replay.restart_episodes(all_envs, stream.first_observations)
        self._store_stream(self.replay, stream)
        self.replay.restart_episodes(all_envs, self.observations)

    def create_dataset_replay(self, episodes: Sequence[RecordedEpisode]) -> ReplayBuffer:
        """Return a separate buffer that holds all of `episodes`, which have their memory states."""
        step_count = sum(len(episode.rewards) for episode in episodes)
        column_count = min(1 + step_count // _DATASET_ROW_COUNT, _MAX_DATASET_COLUMNS)
        stream = EpisodeStream(episodes, column_count)
        # A truncation takes an extra frame, and all of them may be in one column.
        truncation_count = sum(not episode.terminated for episode in episodes)
        capacity = step_count + column_count + min(truncation_count * column_count, step_count)
        n_step = min(self._settings.n_step, _MAX_DATASET_N_STEP)
        replay = self._create_replay(stream.first_observations, capacity, n_step, 0.0)
        self._store_stream(replay, stream)
        self.reward_scaler.discard_continuous_sample()
        self._max_dataset_return = replay.compute_max_return()
        return replay

    def compute_max_return(self) -> float:
        """Return the largest magnitude of an n-step return in replay or in the dataset."""
        return max(self.replay.compute_max_return(), self._max_dataset_return)

    def compute_metrics(self, seeds: Sequence[int]) -> dict[str, np.ndarray]:
        """Return the exploration's diagnostics for `seeds`."""
        return self._exploration.compute_metrics(self.step_count, self.episode_counts[list(seeds)])

    def get_state(self) -> StateDict:
        return {
            "step_count": self.step_count,
            "episode_counts": self.episode_counts,
            "observations": self.observations,
            "reward_scaler": self.reward_scaler,
            "replay": self.replay,
            "relabeler": self.relabeler,
            "cycle_penalty": self.cycle_penalty,
            "exploration": self._exploration,
        }

    def load_state(self, state: StateDict) -> None:
        self.step_count = state["step_count"]
        self.episode_counts = state["episode_counts"]
        self.observations = state["observations"]

    def _store_stream(self, replay: ReplayBuffer, stream: EpisodeStream) -> None:
        for actions, step in stream:
            self.reward_scaler.update_statistics(step)
            replay.add_step(
                actions, step._replace(rewards=self.reward_scaler.transform_rewards(step))
            )

    def _create_replay(
        self, observations: Observations, capacity: int, n_step: int, priority_exponent: float
    ) -> ReplayBuffer:
        action_format, seed_count = self._actor.format.actions, len(self.episode_counts)
        size = seed_count * ReplayBuffer.estimate_bytes(self._inputs, action_format, capacity)
        return ReplayBuffer(
            self._inputs,
            observations,
            seeds=seed_count,
            capacity=capacity,
            n_step=n_step,
            gamma=self._settings.gamma,
            actions=action_format,
            priority_exponent=priority_exponent,
            device=self._actor.device if fits_in_gpu_memory(self._actor.device, size) else None,
        )
