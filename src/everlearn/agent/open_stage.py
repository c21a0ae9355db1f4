"""The agent's side of a `StepTrainer`: a transaction that stays open between the user's calls."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import methodcaller
from typing import TYPE_CHECKING, final

import torch

from everlearn.agent.transaction import AgentTransaction
from everlearn.core.results import Stage
from everlearn.training.callbacks import Callback, dispatch_events
from everlearn.training.external_loop import ExternalLoop
from everlearn.training.loop import TrainingLoop

if TYPE_CHECKING:
    from everlearn.agent.step_trainer import StepTrainer


@final
class OpenStage:
    """Begins a stage, and commits it or rolls it back as `run_training` does.

    The agent refers to this object and not to the `StepTrainer`, so that it can tell when the
    user has dropped that.

    Attributes:
        loop: The loop, or None once the stage is closed.
        stage: The result, once the agent holds it.
        is_closed: Whether the stage has been committed or rolled back.
        trainer_reference: A weak reference to the `StepTrainer`, once that is constructed.
    """

    def __init__(
        self,
        transaction: AgentTransaction,
        callbacks: Sequence[Callback],
        on_close: Callable[[], None],
    ) -> None:
        self._on_close = on_close
        self.transaction = transaction
        self.loop: ExternalLoop | None = None
        self.stage: Stage | None = None
        self.trainer_reference: Callable[[], StepTrainer | None] | None = None
        self.is_closed = False
        self._callbacks = callbacks

    def begin_stage(self) -> None:
        """Plan the stage, and do the loop's one-time work."""
        transaction = self.transaction
        try:
            with torch.enable_grad():
                transaction.loop = TrainingLoop(transaction.stage_states, self._callbacks, None)
                transaction.begin_stages(is_joint=False)
                self.loop = ExternalLoop(transaction.loop, transaction.stage_states[0])
        except BaseException:
            self._close_transaction()
            raise

    @contextmanager
    def enter_loop(self) -> Iterator[ExternalLoop]:
        """Yield the loop. An error in the block closes the stage, because a step is incomplete."""
        loop = self.loop
        assert loop is not None
        with loop.use_torch_state():
            try:
                yield loop
            except BaseException as error:
                self.close_after_failure(error)
                raise

    def finish_stage(self) -> None:
        """End the stage, and add it to the agent."""
        loop = self.loop
        assert loop is not None
        with loop.use_torch_state(can_capture=True):
            try:
                loop.finish_stage()
            except BaseException as error:
                self.close_after_failure(error)
                raise
            self._close_transaction()
        dispatch_events(self._callbacks, [methodcaller("handle_stage_end", self.stage, 0)])

    def close_after_failure(self, error: BaseException) -> None:
        """Keep what was learned, unless no update was made or the weights diverged."""
        loop = self.loop
        assert loop is not None
        with loop.use_torch_state(can_capture=True):
            try:
                loop.finish_after_failure(error)
            finally:
                self._close_transaction()

    def _close_transaction(self) -> None:
        loop, self.loop, self.is_closed = self.loop, None, True
        self._on_close()
        if loop:
            loop.close()
        if self.transaction.is_finished:
            self.stage = self.transaction.commit_stages()[0]
        else:
            self.transaction.roll_back()
