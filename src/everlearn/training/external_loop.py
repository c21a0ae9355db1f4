"""The iterations of the training loop, one call at a time, for an env that the user steps."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import final

import numpy as np
import torch

from everlearn.backend import devices
from everlearn.backend.capture import suspend_capture
from everlearn.core import signals
from everlearn.core.default_dtype import use_float32
from everlearn.core.env_step import ActionSelection, EnvStep, Observations
from everlearn.policies.actor import Actor
from everlearn.training.loop import TrainingLoop
from everlearn.training.stage_state import RngStream, StageState


@final
class ExternalLoop:
    """Drives the `Trainer` of one stage with one env. Arrays have one row.

    The constructor does all one-time work: pretraining and graph capture. The other methods must
    be called within `use_torch_state`.
    """

    def __init__(self, loop: TrainingLoop, state: StageState) -> None:
        self._loop, self._state, self._name = loop, state, state.lesson.task
        self._greedy_actor: Actor | None = None
        self._greedy_observations: Observations = {}
        self._selection: ActionSelection | None = None
        self._are_updates_due = False
        devices.raise_mmap_threshold()
        with ExitStack() as resources:
            with (
                devices.configure_cudnn(state.preprocessor.device, "float32"),
                state.seed_torch(RngStream.TRAINING),
            ):
                self._trainer = loop.create_trainer([[state]], resources, is_resumed=False)
                self._generator_state = torch.default_generator.get_state()
            self._task = self._trainer.task_trainers[self._name]
            with self.use_torch_state(can_capture=True):
                loop.start_callbacks(self._trainer, is_resumed=False)
                while self.is_learning and self._trainer.run_pretraining_updates():
                    loop.run_callbacks(self._trainer)
                    if signals.is_pending():
                        raise KeyboardInterrupt
                if self.is_learning:
                    self._trainer.capture_graphs()
            self._resources = resources.pop_all()

    @property
    def is_learning(self) -> bool:
        """Whether the stage has steps left."""
        return self._task.is_learning

    @property
    def step_count(self) -> int:
        """The steps that the stage has recorded."""
        return self._task.step_count

    @contextmanager
    def use_torch_state(self, can_capture: bool = False) -> Iterator[None]:
        """Install the torch state that `learn` trains in, and restore the user's afterwards."""
        device, generator = self._task.actor.device, torch.default_generator
        with (
            signals.defer_keyboard_interrupt(),
            use_float32(),
            devices.use_torch_threads(self._task.thread_count),
            devices.configure_cudnn(device, "float32"),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
            suspend_capture(not can_capture),
        ):
            user_state = generator.get_state()
            generator.set_state(self._generator_state)
            try:
                yield
            finally:
                self._generator_state = generator.get_state()
                generator.set_state(user_state)

    def restart_episode(self, observations: Observations) -> None:
        """Truncate the current episode, if it has steps, and continue from `observations`."""
        if self.is_learning:
            self._task.restart_episodes(np.ones(1, bool), observations)
        else:
            self._greedy_observations = self._get_greedy_actor().initialize_memory(observations)

    def select_actions(self) -> np.ndarray:
        """Return the training action or, once training has ended, the greedy one."""
        if not self.is_learning:
            actor = self._get_greedy_actor()
            self._selection = ActionSelection(
                actor.select_greedy_actions(self._greedy_observations)
            )
        else:
            self._selection = self._trainer.select_actions()[self._name]
            self._are_updates_due = True
        return self._selection.actions

    def run_updates(self) -> None:
        """Run the gradient steps of the current env step, unless they have been run."""
        if self._are_updates_due:
            self._are_updates_due = False
            self._trainer.run_updates()

    def record_step(self, step: EnvStep, executed_actions: np.ndarray | None) -> None:
        """Complete the iteration. `executed_actions` replace the selected ones, unless None."""
        assert self._selection is not None
        selection = self._selection
        if executed_actions is not None:
            # Like an exploratory action, it ends the n-step returns of the preceding steps.
            is_exploratory = None if selection.is_exploratory is None else np.ones(1, bool)
            selection = ActionSelection(executed_actions, is_exploratory)
        if not self.is_learning:
            self._greedy_observations = (
                self._get_greedy_actor()
                .add_memory_to_step(self._greedy_observations, selection.actions, step)
                .observations
            )
            return
        self.run_updates()
        self._trainer.record_steps({self._name: step}, {self._name: selection})
        self._loop.run_callbacks(self._trainer)

    def finish_stage(self) -> None:
        """Stop training if it has not ended, and run `Method.finish`."""
        self._trainer.stop_training()
        self._trainer.finish_stages(can_step_envs=False)
        self._loop.run_callbacks(self._trainer, is_final=True)

    def finish_after_failure(self, error: BaseException) -> None:
        """End the stage if it has learned anything, and add a note to `error`."""
        self._loop.keep_learned_weights(self._trainer, error)

    def close(self) -> None:
        """Release the training components."""
        self._resources.close()

    def _get_greedy_actor(self) -> Actor:
        if self._greedy_actor is None:
            self._greedy_actor = Actor([self._state.preprocessor], [self._state.plan.network])
            self._greedy_observations = self._task.collector.observations
        return self._greedy_actor
