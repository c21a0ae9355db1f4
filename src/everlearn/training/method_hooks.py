"""Running the method's hooks that need an env or the replay buffer: `prepare` and `finish`."""

import copy
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import final

from torch import nn

from everlearn.core.env_step import RecordedEpisode
from everlearn.core.settings import Settings
from everlearn.policies.actor import Actor
from everlearn.policies.preprocessor import Preprocessor
from everlearn.training.collector import Collector
from everlearn.training.env_model_fitting import fit_to_replay
from everlearn.training.episode_statistics import EpisodeStatistics
from everlearn.training.sampler import BatchSampler
from everlearn.training.stage_state import RngStream, StageState

_EPISODES_AFTER_EARLY_STOP = 10


def run_prepare_hook(state: StageState) -> list[RecordedEpisode]:
    """Run `Plan.prepare`, and return its episodes. It must leave the reserve and one step."""
    arena = state.arena
    episodes = arena.recorded_episodes = []
    with state.seed_torch(RngStream.PREPARE), closing(arena):
        arena.step_budget = max(state.lesson.steps - state.plan.reserve - 1, 0) * arena.has_env
        state.plan.prepare()
        state.plan.reserve *= arena.has_env
        arena.step_budget, arena.recorded_episodes = arena.rollout_steps, None
    return episodes


@final
class FinishHook:
    """Runs `Method.finish` for the seeds of one task."""

    def __init__(
        self,
        collector: Collector,
        sampler: BatchSampler,
        statistics: Sequence[EpisodeStatistics],
        settings: Settings,
    ) -> None:
        self._collector = collector
        self._sampler = sampler
        self._statistics = statistics
        self._settings = settings

    def store_output_scale(self, seed: int, preprocessor: Preprocessor) -> None:
        """Store what converts the network's outputs back to expected returns."""
        preprocessor.reward_unit.fill_(self._collector.reward_scaler.scales[seed])
        preprocessor.value_compression.fill_(self._collector.reward_scaler.compressions[seed])
        preprocessor.gap_increase.fill_(self._settings.gap_increase)

    def finish_stage(
        self, seed: int, state: StageState, can_step_envs: bool, is_snapshot: bool = False
    ) -> nn.Module:
        """Run the hook, store the network that it returns in the method, and return it.

        Args:
            seed: The stage's position on the seed axis.
            state: The stage, or a deep copy of it if `is_snapshot`.
            can_step_envs: Whether the method gets the steps of `Plan.reserve`.
            is_snapshot: Whether to run `Method.finish_snapshot`, without affecting training.
        """
        collector, arena, method = self._collector, state.arena, state.method
        generator = self._sampler.generators[seed]
        if is_snapshot:
            generator = copy.deepcopy(generator)
        self.store_output_scale(seed, state.preprocessor)
        actor = Actor([state.preprocessor], [state.plan.network])
        arena.training_steps = collector.step_count - collector.first_step
        arena.episode_steps = self._statistics[seed].max_length
        # An early stop shrinks the reserve in proportion, but leaves a few episodes.
        proportional = state.plan.reserve * collector.step_count // max(collector.step_budget, 1)
        allowed = max(proportional, _EPISODES_AFTER_EARLY_STOP * arena.episode_steps)
        arena.step_budget = arena.rollout_steps + min(state.plan.reserve, allowed) * can_step_envs
        arena.sample_replay = partial(self._sampler.sample_single_steps, seed, generator)
        hook = method.finish_snapshot if is_snapshot else method.finish
        sample_batch = partial(self._sampler.sample_batch, seed, generator, actor)
        with state.seed_torch(RngStream.FINISH), closing(arena):
            network = hook(state.lesson, state.plan, sample_batch).to(actor.device).eval()
        arena.sample_replay = None
        replay = max(collector.replay, self._sampler.dataset or collector.replay, key=len)
        state.env_model = fit_to_replay(replay, seed, actor.format, self._settings)
        method.networks[state.lesson.task] = network
        return network
