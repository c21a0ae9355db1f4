"""The steps of one training iteration, over one task or several joint ones."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import zip_longest
from statistics import fmean
from typing import final

from everlearn.core.env_step import ActionSelection, EnvStep
from everlearn.core.errors import DivergenceError
from everlearn.core.results import Progress
from everlearn.training.gradient_updater import GradientUpdater
from everlearn.training.task_trainer import TaskTrainer


@final
class Trainer:
    """Trains tasks from the env steps that its caller supplies. Dicts are keyed by task name."""

    def __init__(self, task_trainers: Mapping[str, TaskTrainer]) -> None:
        self.task_trainers = task_trainers
        self._updater = GradientUpdater(next(iter(task_trainers.values())).actor.device)
        self._selections: dict[str, ActionSelection] = {}
        self._is_finishing = False

    @property
    def is_learning(self) -> bool:
        """Whether any task has steps left."""
        return any(task.is_learning for task in self.task_trainers.values())

    @property
    def step_count(self) -> int:
        """The steps of one seed, summed over the tasks."""
        return sum(task.step_count for task in self.task_trainers.values())

    def run_pretraining_updates(self) -> bool:
        """Run a few updates on a dataset, if any are due before the first env step."""
        task = next(iter(self.task_trainers.values()))
        if not (task.scheduler.is_pretraining or task.collector.step_budget == 0):
            return False
        if task.scheduler.is_pretraining:
            for request in task.scheduler.generate_pretraining_updates():
                self._updater.run_update([request])
        if self._updater.has_diverged:
            raise DivergenceError(task.step_count)
        if not task.scheduler.is_pretraining:
            task.end_pretraining()
        return True

    def capture_graphs(self) -> None:
        """Capture a single task's graphs ahead of their first use. No result changes."""
        (task,) = self.task_trainers.values()
        task.collector.capture_graphs()
        task.scheduler.capture_graphs(self._updater)

    def select_actions(self) -> dict[str, ActionSelection]:
        """Select actions for the tasks that are due. Joint tasks progress at equal rates."""
        due = {name: task for name, task in self.task_trainers.items() if task.is_learning}
        if len(due) > 1:
            limit = min(task.collector.get_progress(steps_ahead=1) for task in due.values())
            due = {
                name: task for name, task in due.items() if task.collector.get_progress() < limit
            }
        self._selections = {name: task.select_actions() for name, task in due.items()}
        return self._selections

    def run_updates(self) -> None:
        """Run the gradient steps that are due. Joint tasks that are due together share a step."""
        schedules = [self.task_trainers[name].generate_updates() for name in self._selections]
        for requests in zip_longest(*schedules):
            self._updater.run_update([request for request in requests if request is not None])

    def record_steps(
        self, steps: Mapping[str, EnvStep], selections: Mapping[str, ActionSelection] | None = None
    ) -> None:
        """Record the outcome of `selections`: by default, what `select_actions` returned."""
        selections = selections or self._selections
        if self._updater.has_diverged:
            raise DivergenceError(self.task_trainers[next(iter(steps))].step_count)
        episodes = {}
        for name, step in steps.items():
            episodes[name] = self.task_trainers[name].store_step(selections[name], step)
        for name, own_episodes in episodes.items():
            self.task_trainers[name].end_step(own_episodes)

    def stop_training(self) -> None:
        """Stop every seed of every task."""
        for task in self.task_trainers.values():
            task.stop_seeds(task.actor.active_seeds)

    def finish_stages(self, can_step_envs: bool = True) -> None:
        """Run `Method.finish` for every stopped seed, and set each `StageState.stage`."""
        self._is_finishing = True
        for task in self.task_trainers.values():
            task.finish_stopped_seeds(can_step_envs)

    def finish_after_failure(self) -> bool:
        """End the stages as an early stop does. Return False if there is nothing to keep.

        If the env fails again, or `finish_stages` was what failed, they end without env steps.
        """
        tasks = self.task_trainers.values()
        has_updates = any(t.scheduler.update_count + t.scheduler.pretraining_count for t in tasks)
        if self._updater.has_diverged or not has_updates:
            return False
        for task in tasks:
            task.evaluator.disable_evaluation()
        self.stop_training()
        if not self._is_finishing:
            with suppress(Exception, KeyboardInterrupt):
                self.finish_stages()
        self.finish_stages(can_step_envs=False)
        return True

    def get_progress(self) -> Progress:
        """Return the progress, with scores averaged over seeds and tasks."""
        by_task = [
            [(state, task.get_progress(seed)) for seed, state in enumerate(task.stage_states)]
            for task in self.task_trainers.values()
        ]
        members = [member for task in by_task for _, member in task]
        scores = [member.score for member in members if member.score is not None]
        greedy_scores = [member.curve[-1][1] for member in members if member.curve]
        return Progress(
            " + ".join(self.task_trainers),
            sum(max(member.steps for _, member in task) for task in by_task),
            sum(task[0][1].budget for task in by_task),
            fmean(scores) if scores else None,
            fmean(greedy_scores) if greedy_scores else None,
            tuple(member for task in by_task for state, member in task if not state.is_cached),
        )
