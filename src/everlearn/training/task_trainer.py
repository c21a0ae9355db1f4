"""The components that train one task, for one agent or a batched population."""

import copy
import time
from collections.abc import Iterator, Mapping, Sequence
from operator import methodcaller
from typing import final

import numpy as np

from everlearn.algorithms.registry import create_algorithm
from everlearn.backend import devices
from everlearn.core.env_step import ActionSelection, EnvStep, Episode, Observations, RecordedEpisode
from everlearn.core.results import MemberProgress, Stage
from everlearn.core.state import StateDict, Stateful
from everlearn.methods.rollouts import Path
from everlearn.networks.network import count_parameters
from everlearn.policies.actor import Actor
from everlearn.training.best_weights import create_tracker
from everlearn.training.calibration import PreprocessorCalibrator
from everlearn.training.callbacks import CallbackEvent
from everlearn.training.carry_over import CarryOver
from everlearn.training.collector import Collector
from everlearn.training.config import warn_if_no_updates
from everlearn.training.diagnostics import MetricsRecorder, require_no_nan_weights
from everlearn.training.episode_statistics import EpisodeStatistics
from everlearn.training.evaluation import PeriodicEvaluator
from everlearn.training.gradient_updater import UpdateRequest
from everlearn.training.guided_learning import GuidedLearning
from everlearn.training.method_hooks import FinishHook
from everlearn.training.recorded_episodes import add_action_labels, add_memory_states
from everlearn.training.running_normalization import RunningNormalization
from everlearn.training.sampler import BatchSampler
from everlearn.training.stage_state import StageState
from everlearn.training.update_scheduler import UpdateScheduler
from everlearn.training.warm_start import MAX_COMPARABLE_EPSILON, WarmStartFallback


@final
class TaskTrainer:
    """Connects one task's components. It holds no training env.

    A seed is a position on the seed axis, and so an index into `stage_states`.

    Attributes:
        thread_count: The number of torch threads for this task's updates.
    """

    def __init__(
        self,
        stage_states: Sequence[StageState],
        actor: Actor,
        evaluator: PeriodicEvaluator,
        generators: Sequence[np.random.Generator],
        observations: Observations,
        prepare_episodes: Sequence[RecordedEpisode],
        *,
        index_count: int,
        start_time: float,
    ) -> None:
        """`index_count` is the number of stages in the whole call of `learn`."""
        first = stage_states[0]
        plan, task, layout = first.plan, first.config.task, first.lesson.layout
        self.stage_states = stage_states
        self.actor = actor
        self.evaluator = evaluator
        self._settings = settings = first.settings
        self._generators = list(generators)
        self._index_count = index_count
        self._start_time = start_time
        self._stopped_seeds: list[int] = []
        self._events: list[CallbackEvent] = []

        budget = first.lesson.steps - plan.reserve
        if first.lesson.steps > settings.learning_starts:  # Otherwise it has been reported.
            warn_if_no_updates(task.name, budget, settings)
        exploration, algorithm = create_algorithm(actor, layout, settings, observations, generators)
        work = count_parameters(plan.network) + algorithm.critic_size
        work *= settings.batch_size * len(stage_states)
        self._precision = devices.choose_precision(settings, actor.device, work)
        self.thread_count = devices.choose_thread_count(task.format, actor.device, work, settings)

        self._guided = guided = (
            GuidedLearning(first, actor, generators[0]) if first.is_guided else None
        )
        observations = guided.start_episodes(observations) if guided else observations
        collector = Collector(
            actor,
            exploration,
            settings,
            observations,
            budget,
            plan.reserve,
            first.arena.rollout_steps,
            guided.label_input if guided else None,
        )
        self.collector = collector
        self._sampler = sampler = BatchSampler(actor, collector, generators)
        previous_step_count = (
            first.config.continuation.step_count if first.config.continuation else 0
        )
        self._calibrator = PreprocessorCalibrator(
            actor,
            collector,
            sampler,
            observations,
            settings.learning_starts,
            previous_step_count,
            is_incremental=first.config.is_external,
        )
        self.scheduler = UpdateScheduler(
            plan,
            layout,
            actor,
            algorithm,
            collector,
            sampler,
            settings,
            self._precision,
            guided.loss if guided else None,
            limits_bursts=bool(collector.first_step) or first.config.is_external,
        )
        self._statistics = [EpisodeStatistics(task, settings) for _ in stage_states]
        self._metrics = MetricsRecorder(
            task.name, actor, algorithm, collector, self._statistics, settings
        )
        self._finish_hook = FinishHook(collector, sampler, self._statistics, settings)
        self._normalization = RunningNormalization(stage_states, actor, budget)
        statistics: dict[str, Stateful] = {"rewards": collector.reward_scaler}
        statistics |= self._normalization.moments
        if collector.relabeler:
            statistics["hindsight"] = collector.relabeler
        self._carry_over = CarryOver(stage_states, algorithm, collector, self.scheduler, statistics)
        self._carry_over.import_state()
        self._import_episodes(prepare_episodes, first.config.guidance.dataset)
        self._trackers = [create_tracker(state, budget) for state in stage_states]
        warm_up_steps = (
            max(settings.learning_starts, collector.first_step) + settings.critic_warm_up
        )
        is_comparable = task.format.is_continuous or settings.epsilon_end <= MAX_COMPARABLE_EPSILON
        self._fallback = WarmStartFallback(
            actor,
            plan.initial_returns if is_comparable else (),
            first_update_step=0 if self.scheduler.is_pretraining else warm_up_steps,
            is_enabled=plan.warm and len(stage_states) == 1,
        )

    @property
    def is_learning(self) -> bool:
        """Whether any seed has steps left."""
        return bool(self.actor.active_seeds)

    @property
    def step_count(self) -> int:
        """The steps that each active seed has used, those of `Plan.prepare` included."""
        return self.collector.step_count

    def generate_updates(self) -> Iterator[UpdateRequest]:
        """Yield the updates that are due. They wait while the preprocessor is being fitted."""
        if not self._calibrator.is_in_progress:
            yield from self.scheduler.generate_updates()

    def select_actions(self) -> ActionSelection:
        """Select the next action of every env."""
        self._calibrator.calibrate_if_due()
        if not (guided := self._guided):
            return self.collector.select_actions()
        self._sampler.dataset_share = guided.compute_dataset_share(self.collector.get_progress())
        return guided.select_actions(self.collector)

    def store_step(self, selection: ActionSelection, step: EnvStep) -> Sequence[Episode]:
        """Add the outcome of `selection` to replay, and return the student's finished episodes."""
        self._sampler.update_priorities()  # Only now, so that a GPU works while the envs step.
        episodes: Sequence[Episode] = step.finished_episodes
        env_observations = step.observations
        if self._guided:
            step, episodes = self._guided.record_step(selection, step)
        if self.collector.record_step(selection, step):
            self._calibrator.record_step(selection, step)
            self._normalization.record_observations(step.observations, self.collector.step_count)
            if step.autoreset_mask is not None:
                self.restart_episodes(step.autoreset_mask, env_observations)
        return episodes

    def end_pretraining(self) -> None:
        """Evaluate the policy that the dataset gave, and stop if the stage has no env steps."""
        if self.collector.step_budget:
            self.evaluator.evaluate_if_due(self._fallback.actor, self.step_count, forced_seeds=[0])
        else:
            self.stop_seeds([0])

    def end_step(self, episodes: Sequence[Episode]) -> None:
        """Update the statistics, record what is due, and stop the seeds that are done."""
        collector, active_seeds = self.collector, self.actor.active_seeds
        for episode in episodes:
            seed = episode.env // self._settings.envs
            self._statistics[seed].record_episode(episode)
            reward_scale = collector.reward_scaler.scales[seed]
            self._trackers[seed].record_return(episode.score, self.step_count, reward_scale)
            self._add_event(
                "handle_episode_end", seed, self.step_count, episode.score, episode.length
            )
        self._fallback.record_step(episodes, collector.step_count, collector.get_progress())
        if self._metrics.is_due:
            self._record_metrics(active_seeds)
        if collector.step_count == collector.step_budget:
            self.stop_seeds(active_seeds)
        elif episodes and (
            done_seeds := [seed for seed in active_seeds if self._statistics[seed].should_stop]
        ):
            self.stop_seeds(done_seeds)
        elif self.evaluator.is_due(self.step_count):
            self.evaluator.evaluate_if_due(self._fallback.actor, self.step_count)

    def restart_episodes(self, env_mask: np.ndarray, observations: Observations) -> None:
        """Truncate the episodes that the envs in `env_mask` could not return to."""
        seeds = np.arange(len(env_mask)) // self._settings.envs
        if (env_mask := env_mask & np.isin(seeds, self.actor.active_seeds)).any():
            if self._guided:
                observations = self._guided.start_episodes(observations, env_mask)
            self.collector.restart_episodes(env_mask, observations)
            self.collector.restart_exploration(env_mask)
            self._calibrator.record_restart(env_mask, observations)

    def stop_seeds(self, seeds: Sequence[int]) -> None:
        """End the training of these active seeds."""
        if not seeds:
            return
        require_no_nan_weights(self.actor, self.step_count)
        self._record_metrics(seeds)
        self._fallback.finalize_weights()
        for seed in seeds:
            self._carry_over.export_seed(seed, self.actor.active_seeds.index(seed))
        if not self.scheduler.has_constraints:  # Earlier weights may violate them.
            scales = self.collector.reward_scaler.scales
            if any([self._trackers[seed].restore_if_collapsed(scales[seed]) for seed in seeds]):  # noqa: C419
                self.actor.refresh_preprocessors()
        self.evaluator.evaluate_if_due(self.actor, self.step_count, forced_seeds=seeds)
        active_seeds = self.actor.active_seeds
        self.scheduler.select_seeds(
            [row for row, seed in enumerate(active_seeds) if seed not in seeds]
        )
        self._stopped_seeds += seeds
        if self.is_learning:  # The other seeds' steps would overwrite their replay.
            self.finish_stopped_seeds()

    def finish_stopped_seeds(self, can_step_envs: bool = True) -> None:
        """Run `Method.finish` for the stopped seeds, and set their results. It can be retried."""
        while self._stopped_seeds:
            state = self.stage_states[seed := self._stopped_seeds[0]]
            if state.network is None:
                self._finish_stage(seed, state, can_step_envs)
            step_count = state.arena.steps_used
            has_changed = state.network is not state.plan.network or step_count > self.step_count
            if has_changed or self.evaluator.defers_last_point:
                assert state.network is not None
                path = Path(state.preprocessor, state.network)
                self.evaluator.evaluate_final_policy(seed, path, step_count)
            state.stage = self._create_result(seed, step_count)
            del self._stopped_seeds[0]

    def get_current_policy(self, state: StageState) -> Path:
        """Return the policy that the curve would show now, with a copy of its preprocessor."""
        is_alone = len(self.stage_states) == 1
        actor = self._fallback.actor
        preprocessor = copy.deepcopy(actor.preprocessors[0] if is_alone else state.preprocessor)
        self._finish_hook.store_output_scale(self.stage_states.index(state), preprocessor)
        return Path(preprocessor, actor.network.module if is_alone else state.plan.network)

    def finish_snapshot(self, state: StageState, snapshot: StageState) -> None:
        """End the stage of `snapshot`, a deep copy of `state`, with the current policy."""
        policy = self.get_current_policy(state)
        snapshot.plan.network.load_state_dict(policy.network.state_dict())
        snapshot.preprocessor.load_state_dict(policy.senses.state_dict())
        seed = self.stage_states.index(state)
        self._finish_hook.finish_stage(seed, snapshot, can_step_envs=False, is_snapshot=True)
        if seed in (active_seeds := self.actor.active_seeds):
            snapshot.algorithm_state = self._carry_over.export_critics(active_seeds.index(seed))
        else:
            snapshot.algorithm_state = self._carry_over.get_exported_critics(seed)

    def get_progress(self, seed: int) -> MemberProgress:
        """Return one seed's progress."""
        state = self.stage_states[seed]
        return MemberProgress(
            state.index,
            state.lesson.task,
            state.stage.steps if state.stage else self.step_count,
            state.lesson.steps,
            self._statistics[seed].mean_return,
            tuple(self.evaluator.curves[seed]),
            has_ended=state.stage is not None,
        )

    def pop_events(self) -> list[CallbackEvent]:
        """Return and clear the events since the last call."""
        while self.evaluator.new_points:
            self._add_event("handle_evaluation", *self.evaluator.new_points.pop(0))
        events, self._events = self._events, []
        return events

    def get_state(self) -> StateDict:
        return {
            "thread_count": self.thread_count,
            "seconds": time.perf_counter() - self._start_time,
            "stopped_seeds": self._stopped_seeds,
            "generators": self._generators,
            "collector": self.collector,
            "guided": self._guided,
            "calibrator": self._calibrator,
            "normalization": self._normalization,
            "scheduler": self.scheduler,
            "evaluator": self.evaluator,
            "statistics": self._statistics,
            "metrics": self._metrics,
            "fallback": self._fallback,
            "trackers": self._trackers,
            "carry_over": self._carry_over,
        }

    def load_state(self, state: StateDict) -> None:
        self.thread_count = state["thread_count"]
        self._start_time = time.perf_counter() - state["seconds"]
        self._stopped_seeds = state["stopped_seeds"]

    def _import_episodes(
        self, prepare_episodes: Sequence[RecordedEpisode], dataset: Sequence[RecordedEpisode]
    ) -> None:
        """Fill replay from a single seed's rollouts and dataset."""
        self._normalization.record_episodes([*prepare_episodes, *dataset])
        if prepare_episodes:
            episodes = add_memory_states(self.actor, prepare_episodes)
            if self._guided:
                episodes = add_action_labels(self.actor, episodes, [0.0] * len(episodes))
            self.collector.store_episodes(episodes)
        if self._guided and dataset:
            self._sampler.dataset = self.collector.create_dataset_replay(self._guided.dataset)
            self._guided.dataset = []

    def _finish_stage(self, seed: int, state: StageState, can_step_envs: bool) -> None:
        stored_network = state.method.networks.get(state.lesson.task)
        state.network = self._finish_hook.finish_stage(seed, state, can_step_envs)
        if state.network is stored_network and state.network is not state.plan.network:
            return  # The method has rejected what was learned.
        state.algorithm_state = self._carry_over.get_exported_critics(seed)
        state.continuation = self._carry_over.create_continuation(
            seed, self._statistics[seed].max_length, self._trackers[seed].recent_returns
        )

    def _add_event(self, handler: str, seed: int, *arguments: float) -> None:
        if not (state := self.stage_states[seed]).is_cached:
            self._events.append(methodcaller(handler, *arguments, state.index))

    def _record_metrics(self, seeds: Sequence[int]) -> None:
        if metrics := self._metrics.record_metrics(self.step_count, seeds):
            by_index: Mapping[str, np.ndarray] = {
                name: np.full(self._index_count, np.nan) for name in metrics
            }
            for name, values in metrics.items():
                by_index[name][[self.stage_states[seed].index for seed in seeds]] = values
            self._events.append(methodcaller("handle_metrics", self.step_count, by_index))

    def _create_result(self, seed: int, step_count: int) -> Stage:
        """The agent fills in the fields that depend on its other tasks."""
        state = self.stage_states[seed]
        hardware = {
            "precision": self._precision,
            "device": self.actor.device.type,
            "threads": self.thread_count,
            "population": len(self.stage_states),
        }
        return Stage(
            task=state.lesson.task,
            steps=step_count,
            seconds=time.perf_counter() - self._start_time,
            parameters=0,
            curve=self.evaluator.curves[seed],
            episodes=self._statistics[seed].episode_count,
            solved_episode=self._statistics[seed].solved_episode,
            path=None,
            settings=state.config.get_flat_settings(self._settings, state.method.name) | hardware,
            score_range=state.config.task.score_range,
            notes={**state.plan.notes, **(self._guided.notes if self._guided else {})},
            metrics=self._metrics.histories[seed],
            diverged_step=self._metrics.diverged_steps[seed],
            restored_step=self._trackers[seed].restored_step,
        )
