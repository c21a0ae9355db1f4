"""The training loop, with the envs, callbacks and checkpoints around it."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from operator import methodcaller
from typing import final

import numpy as np

from everlearn.backend import devices
from everlearn.core import signals
from everlearn.core.errors import DivergenceError
from everlearn.policies.actor import Actor
from everlearn.training.callbacks import Callback, CallbackEvent, dispatch_events
from everlearn.training.checkpoints import CheckpointManager
from everlearn.training.evaluation import PeriodicEvaluator
from everlearn.training.method_hooks import run_prepare_hook
from everlearn.training.recorded_episodes import calibrate_preprocessor
from everlearn.training.stage_state import RngStream, StageState
from everlearn.training.task_trainer import TaskTrainer
from everlearn.training.trainer import Trainer
from everlearn.training.training_envs import TrainingEnvs

_PROGRESS_INTERVAL_SECONDS = 0.1


@final
class TrainingLoop:
    """Trains the stages of one call of `learn`.

    Attributes:
        trainer: The trainer of the population or joint tasks in progress, if any.
    """

    def __init__(
        self,
        stage_states: Sequence[StageState],
        callbacks: Sequence[Callback],
        checkpoints: CheckpointManager | None,
    ) -> None:
        self.trainer: Trainer | None = None
        self._envs: dict[str, TrainingEnvs] = {}
        self._stage_states = stage_states
        self._callbacks = callbacks
        self._checkpoints = checkpoints
        self._next_progress_time = 0.0
        for index, state in enumerate(stage_states):
            state.index = index

    @property
    def can_resume(self) -> bool:
        """Whether the same call can continue from a checkpoint after a failure."""
        return self._checkpoints is not None and not self._checkpoints.has_failed

    def train_stages(self, is_joint: bool) -> None:
        """Train one agent's tasks jointly, or else one task in populations of similar agents."""
        if is_joint:
            self._train_tasks([[state] for state in self._stage_states])
            return
        populations: dict[object, list[StageState]] = {}
        for state in self._stage_states:
            populations.setdefault(state.get_population_key(), []).append(state)
        for population in populations.values():
            self._train_tasks([population])

    def find_task_trainer(self, state: StageState) -> TaskTrainer | None:
        """Return the trainer of a stage that is in progress."""
        task_trainer = self.trainer and self.trainer.task_trainers.get(state.lesson.task)
        is_in_progress = (
            task_trainer and state in task_trainer.stage_states and state.network is None
        )
        return task_trainer if is_in_progress else None

    @contextmanager
    def release_single_instances(self) -> Iterator[None]:
        """Let a callback open a simulator that allows one instance."""
        with ExitStack() as stack:
            for name, task_trainer in self.trainer.task_trainers.items() if self.trainer else ():
                stack.enter_context(self._envs[name].release_single_instance(task_trainer))
            yield

    def _run_iterations(self, trainer: Trainer) -> None:
        envs, checkpoints = self._envs, self._checkpoints
        while trainer.is_learning:
            if not trainer.run_pretraining_updates():
                selections = trainer.select_actions()
                for name, selection in selections.items():
                    envs[name].send_actions(selection)
                trainer.run_updates()
                tasks = trainer.task_trainers
                steps = {name: envs[name].receive_step(tasks[name]) for name in selections}
                trainer.record_steps(steps, {name: envs[name].selection for name in selections})
                for name in selections:
                    envs[name].move_to_workers(tasks[name])

            self.run_callbacks(trainer)
            is_interrupted = signals.is_pending()
            if checkpoints and (is_interrupted or checkpoints.is_due):
                checkpoints.save_checkpoint(trainer, envs)
            if is_interrupted:
                raise KeyboardInterrupt

    def _train_tasks(self, populations: Sequence[Sequence[StageState]]) -> None:
        """Train these tasks together. Each has a population of one agent or more."""
        states, checkpoints = (
            [s for population in populations for s in population],
            self._checkpoints,
        )
        if checkpoints and all(state.is_cached for state in states):
            checkpoints.mark_finished(states)  # A kill may have prevented their deletion.
            return
        devices.raise_mmap_threshold()
        with ExitStack() as resources:
            resources.enter_context(
                devices.configure_cudnn(states[0].preprocessor.device, "float32")
            )
            resources.enter_context(states[0].seed_torch(RngStream.TRAINING))
            saved_state = checkpoints and checkpoints.restore_stage_states(states)
            trainer = self.create_trainer(populations, resources, is_resumed=bool(saved_state))
            if checkpoints and saved_state:
                checkpoints.restore_trainer(saved_state, trainer, self._envs)
            resources.enter_context(signals.defer_keyboard_interrupt())
            try:
                self.start_callbacks(trainer, is_resumed=bool(saved_state))
                thread_count = max(task.thread_count for task in trainer.task_trainers.values())
                with devices.use_torch_threads(thread_count):
                    self._run_iterations(trainer)
                for envs in self._envs.values():
                    envs.finish_training()
                trainer.finish_stages()
            except BaseException as error:
                # A stage that can resume must leave the agent unchanged, or its key would change.
                if not (self.can_resume or isinstance(error, DivergenceError)):
                    self.keep_learned_weights(trainer, error)
                raise
            if checkpoints:
                checkpoints.mark_finished(states)
            self.run_callbacks(trainer, is_final=True)

    def create_trainer(
        self, populations: Sequence[Sequence[StageState]], resources: ExitStack, is_resumed: bool
    ) -> Trainer:
        """Run `Plan.prepare` and construct the components. `resources` closes their envs."""
        task_trainers, self._envs, self._next_progress_time = {}, {}, 0.0
        for states in populations:
            start_time, first = time.perf_counter(), states[0]
            evaluator = resources.enter_context(
                closing(PeriodicEvaluator(first.config, len(states)))
            )
            networks = [state.plan.network for state in states]
            actor = Actor([state.preprocessor for state in states], networks, first.plan.repeatable)
            episodes = []
            if not is_resumed:
                evaluator.evaluate_if_due(actor, 0)
                episodes = run_prepare_hook(first)  # A plan that overrides `prepare` trains alone.
                actor.refresh_preprocessors()
                for state in states:
                    state.is_uncalibrated = bool(state.preprocessor.awaiting_data)
                calibrate_preprocessor(actor, episodes, first.config.guidance.dataset)
                if (first.plan.warm or first.plan.source_task) and first.arena.rollout_steps:
                    evaluator.evaluate_if_due(actor, first.arena.rollout_steps, forced_seeds=[0])
            # Results depend on the order of draws: episode seeds, exploration, then critics.
            generators = [np.random.default_rng(state.seed_sequence) for state in states]
            envs = resources.enter_context(
                closing(TrainingEnvs(first, actor, evaluator, generators))
            )
            self._envs[first.lesson.task] = envs
            task_trainers[first.lesson.task] = TaskTrainer(
                states,
                actor,
                evaluator,
                generators,
                envs.reset_envs(),
                episodes,
                index_count=len(self._stage_states),
                start_time=start_time,
            )
        self.trainer = Trainer(task_trainers)
        resources.callback(setattr, self, "trainer", None)
        return self.trainer

    def start_callbacks(self, trainer: Trainer, is_resumed: bool) -> None:
        """Deliver `handle_stage_start`."""
        events = [
            methodcaller(
                "handle_stage_start",
                task.step_count * is_resumed,
                name,
                state.lesson.steps,
                state.index,
            )
            for name, task in trainer.task_trainers.items()
            for state in task.stage_states
            if not (state.is_cached or state.stage)
        ]
        if dispatch_events(self._callbacks, events):
            trainer.stop_training()

    def run_callbacks(self, trainer: Trainer, is_final: bool = False) -> None:
        """Deliver the queued events, and the progress if it is due or `is_final`."""
        events: list[CallbackEvent] = []
        for task in trainer.task_trainers.values():
            events += task.pop_events()
        if not self._callbacks:
            return
        is_progress_due = is_final or time.perf_counter() >= self._next_progress_time
        if is_progress_due:
            events.append(methodcaller("handle_progress", trainer.get_progress()))
        if events and dispatch_events(self._callbacks, events):
            trainer.stop_training()
        if is_progress_due:
            self._next_progress_time = time.perf_counter() + _PROGRESS_INTERVAL_SECONDS

    def keep_learned_weights(self, trainer: Trainer, error: BaseException) -> None:
        """End the stages after `error` if there is anything to keep, and add a note to it."""
        for envs in self._envs.values():
            envs.close_after_failure()
        try:
            if trainer.finish_after_failure():
                error.add_note(
                    f"The stage was ended after {trainer.step_count:,} steps, as by StopLearning."
                )
        except Exception as second_error:
            error.add_note(f"The stage was rolled back, because ending it failed: {second_error!r}")
