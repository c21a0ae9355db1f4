"""One task's training envs, which can return to the middle of their episodes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import final

import numpy as np

from everlearn.core.env_step import ActionSelection, EnvStep, Observations
from everlearn.envs.batched import BatchedEnv, SingleInstanceEnv
from everlearn.envs.placement import create_batched_env
from everlearn.envs.timing import Workload
from everlearn.envs.worker_server import SharedStateError
from everlearn.policies.actor import Actor
from everlearn.training.action_log import EpisodeActionLog
from everlearn.training.evaluation import PeriodicEvaluator
from everlearn.training.stage_state import StageState
from everlearn.training.task_trainer import TaskTrainer

# Far above the seeds of evaluation episodes, and within an int32.
_EPISODE_SEED_RANGE = (2**24, 2**30)
# The smallest networks take about this long for a gradient step.
_MIN_UPDATE_SECONDS = 3e-4


@final
class TrainingEnvs:
    """A batched env with the log of its current episodes.

    If the simulator allows a single instance, the evaluator uses that instance between episodes.

    Attributes:
        selection: The actions of the latest step. `receive_step` replaces them if episodes restart.
    """

    selection: ActionSelection
    _envs: BatchedEnv

    def __init__(
        self,
        state: StageState,
        actor: Actor,
        evaluator: PeriodicEvaluator,
        generators: Sequence[np.random.Generator],
    ) -> None:
        self._config, self._actor, self._evaluator = state.config, actor, evaluator
        self._settings = settings = state.settings
        inputs = {entry.name: entry for teacher in state.teachers for entry in teacher.raw_inputs}
        self._raw_inputs = tuple(inputs.values())
        seeds = np.concatenate(
            [g.integers(*_EPISODE_SEED_RANGE, settings.envs) for g in generators]
        )
        self.action_log = EpisodeActionLog(seeds, settings.envs)
        self._open_envs()

    def reset_envs(self) -> Observations:
        """Start the first episodes."""
        return self.action_log.reset_envs(self._envs)

    def send_actions(self, selection: ActionSelection) -> None:
        """Begin a step. Envs in other processes take it while the caller runs updates."""
        self.selection = selection
        self._envs.send_actions(selection.actions, selection.active_mask)

    def receive_step(self, task_trainer: TaskTrainer) -> EnvStep:
        """Wait for the step, which is the outcome of `selection`."""
        try:
            step = self._envs.receive_step()
        except SharedStateError:  # Repeat the step here, where the program sees its side effects.
            with self._envs.leave_workers():
                is_restarted = self.restore_episodes(task_trainer)
            self.send_actions(task_trainer.select_actions() if is_restarted else self.selection)
            step = self._envs.receive_step()
        self.action_log.record_step(self.selection.actions, step, self.selection.active_mask)
        return step

    def move_to_workers(self, task_trainer: TaskTrainer) -> None:
        """Between steps, move the envs to worker processes if that is faster."""
        if not self._envs.can_move:
            return
        settings, collector = self._settings, task_trainer.collector
        has_idle_core = task_trainer.thread_count < settings.cores
        workload = Workload(
            (collector.step_budget - collector.step_count) / settings.envs,
            has_idle_core * _MIN_UPDATE_SECONDS * settings.envs / settings.steps_per_update,
        )
        if task_trainer.is_learning and self._envs.move_to_workers(workload):
            self.restore_episodes(task_trainer)

    def restore_episodes(self, task_trainer: TaskTrainer) -> bool:
        """Replay the logged actions in new envs. An env that deviates starts a new episode.

        Returns:
            Whether an env of an active seed has deviated.
        """
        if not task_trainer.is_learning:
            return False
        expected = task_trainer.collector.observations
        observations, is_restarted = self.action_log.restore_envs(self._envs, expected)
        task_trainer.restart_episodes(is_restarted, observations)
        by_seed = is_restarted.reshape(-1, self._settings.envs)
        return bool(by_seed[task_trainer.actor.active_seeds].any())

    @contextmanager
    def release_single_instance(self, task_trainer: TaskTrainer) -> Iterator[None]:
        """Close a single-instance simulator for a block, so that the block can open it."""
        if self._evaluator.single_instance_env is None:
            yield
            return
        self.close()
        try:
            yield
        finally:
            self._open_envs()
            self.restore_episodes(task_trainer)

    def finish_training(self) -> None:
        """Run the evaluations that wait for the single instance, and close the envs."""
        self._evaluator.evaluate_pending(self._actor)
        self.close()

    def close_after_failure(self) -> None:
        """Close the training and evaluation envs, although a crashed simulator may raise again."""
        for envs in (self, self._evaluator):
            with suppress(Exception):
                envs.close()

    def close(self) -> None:
        """Close the envs."""
        self._evaluator.single_instance_env = None
        self._envs.close()

    def _open_envs(self) -> None:
        task, settings = self._config.task, self._settings
        if self._config.is_single_instance:
            evaluate_pending = partial(self._evaluator.evaluate_pending, self._actor)
            self._envs = self._evaluator.single_instance_env = SingleInstanceEnv(
                task, evaluate_pending, self._raw_inputs
            )
        else:
            env_count = len(self._actor.preprocessors) * settings.envs
            self._envs = create_batched_env(
                task, env_count, settings.cores, self._raw_inputs, settings.envs
            )
        if settings.hindsight_share:
            self._envs.record_goals()
