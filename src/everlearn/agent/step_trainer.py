"""The public `StepTrainer`, for a training loop that the user owns."""

import threading
import time
import weakref
from array import array
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import TracebackType
from typing import Any, NamedTuple, Self, final

import numpy as np

from everlearn.agent.open_stage import OpenStage
from everlearn.core.env_step import Observations
from everlearn.core.errors import UsageError
from everlearn.core.garbage_collection import freeze_existing_objects
from everlearn.core.results import Stage
from everlearn.envs.external import StepParser


class Latency(NamedTuple):
    """The wall-clock seconds that a `StepTrainer` took per env step, callbacks included.

    Attributes:
        median: The median, over the recorded steps, of the time in all calls of one step.
        worst: The maximum of that time.
        action_median: The median time in `select_action` alone.
        action_worst: The maximum time in `select_action` alone.
    """

    median: float
    worst: float
    action_median: float
    action_worst: float


@final
class StepTrainer:
    """Trains one stage from the steps of an env that the caller runs.

    `Agent.create_trainer` creates one. Alternate `select_action` and `record_step`, and then call
    `finish`, or use it in a `with` block. A call that raises `UsageError` for its arguments or its
    order changes nothing.

    Args:
        open_stage: The stage that the agent has begun.
    """

    def __init__(self, open_stage: OpenStage) -> None:
        self._open_stage = open_stage
        state = open_stage.transaction.stage_states[0]
        self._actions = state.preprocessor.format.actions
        raw_inputs = {e.name: e for teacher in state.teachers for e in teacher.raw_inputs}
        self._parser = StepParser(
            state.config.task, state.preprocessor.format, tuple(raw_inputs.values())
        )
        self._needs_whole_episodes = bool(state.preprocessor.memory or state.teachers)
        self._lock = threading.Lock()
        self._first_observations: Observations = {}
        self._next_observations: Observations | None = None
        self._pending_actions: np.ndarray | None = None
        self._step_seconds, self._action_seconds = array("f"), array("f")
        self._pending_seconds = self._pending_action_seconds = 0.0
        cleanup = ExitStack()
        cleanup.enter_context(freeze_existing_objects())
        self._release_resources = weakref.finalize(self, cleanup.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._open_stage.is_closed:
            return
        if error is None:
            self.finish()
            return
        with self._use_exclusively("__exit__"):
            self._open_stage.close_after_failure(error)

    @property
    def is_learning(self) -> bool:
        """False once the budget is used, a stopping rule applies, or the trainer is finished."""
        return self._open_stage.loop is not None and self._open_stage.loop.is_learning

    @property
    def step_count(self) -> int:
        """The number of steps that the stage has learned from."""
        loop, stage = self._open_stage.loop, self._open_stage.stage
        return loop.step_count if loop else stage.steps if stage else 0

    @property
    def latency(self) -> Latency:
        """The median and worst time per step so far; zeros before the first step."""
        steps, actions = (np.array(s or [0.0]) for s in (self._step_seconds, self._action_seconds))
        return Latency(*(float(f(own)) for own in (steps, actions) for f in (np.median, np.max)))

    def select_action(self, observation: Any, action_mask: Any = None) -> Any:
        """Return the next action, with exploration. Once `is_learning` is False, it is greedy.

        Args:
            observation: The first observation of an episode, or the `next_observation` of the
                previous step. Without memory and teachers, it may be a newer reading.
            action_mask: `info["action_mask"]`, if the task has one.
        """
        start_time = time.perf_counter()
        with self._use_exclusively("select_action"):
            if self._pending_actions is not None:
                raise UsageError(
                    "select_action() was called twice in a row. Call record_step() with the "
                    "action's outcome, or abort_episode() if it has none."
                )
            observations = self._parser.parse_observation(observation, action_mask)
            expected = self._next_observations
            is_expected = expected is not None and all(
                np.array_equal(value, expected[name]) for name, value in observations.items()
            )
            if expected is not None and not is_expected and self._needs_whole_episodes:
                raise UsageError(
                    "With memory or teachers, observation must equal the next_observation of the "
                    "previous step. If the env was reset, call abort_episode() first."
                )
            with self._open_stage.enter_loop() as loop:
                if not is_expected:
                    loop.restart_episode(observations)
                actions = loop.select_actions()
            if expected is None:
                self._first_observations = observations
            self._pending_actions = actions
            action = self._actions.to_env(actions)[0]
        self._pending_seconds = self._pending_action_seconds = time.perf_counter() - start_time
        return action

    def run_updates(self) -> None:
        """Run this step's gradient updates now, so that `record_step` does not have to.

        It is optional. Call it after sending the action, while the env is busy.
        """
        start_time = time.perf_counter()
        with self._use_exclusively("run_updates"):
            self._require_pending_action("run_updates")
            with self._open_stage.enter_loop() as loop:
                loop.run_updates()
        self._pending_seconds += time.perf_counter() - start_time

    def record_step(
        self,
        next_observation: Any,
        reward: float,
        terminated: bool,
        truncated: bool,
        info: Mapping[str, Any] | None = None,
        *,
        action: Any = None,
    ) -> None:
        """Learn from the outcome of the selected action, unless `is_learning` is False.

        Args:
            next_observation: The observation after the action, and before any reset.
            reward: The reward for the action.
            terminated: Whether the episode reached a terminal state.
            truncated: Whether the episode was cut short, as by a time limit.
            info: The env's `info`, for `"action_mask"`, `"success"` and `"is_success"`.
            action: The action that was executed, if a safety layer replaced the selected one.
        """
        start_time = time.perf_counter()
        with self._use_exclusively("record_step"):
            self._require_pending_action("record_step")
            try:
                executed_actions = self._parse_executed_action(action)
                # The next episode's first observation is not known yet. `select_action` sets it.
                step = self._parser.parse_step(
                    next_observation, reward, terminated, truncated, info, self._first_observations
                )
            except UsageError as error:
                raise UsageError(
                    f"{error} The step was not recorded. Call record_step() again with valid "
                    "values, or call abort_episode()."
                ) from None
            was_learning = self.is_learning
            with self._open_stage.enter_loop() as loop:
                self._pending_actions = None
                self._next_observations = None if step.finished_episodes else step.observations
                loop.record_step(step, executed_actions)
                if was_learning:
                    seconds = self._pending_seconds + time.perf_counter() - start_time
                    self._step_seconds.append(seconds)
                    self._action_seconds.append(self._pending_action_seconds)

    def abort_episode(self) -> None:
        """End the episode at its last recorded step, as after a sensor fault or an emergency stop.

        Its steps stay in replay, but its return is not reported. An action without an outcome is
        discarded. The next `select_action` starts an episode.
        """
        with self._use_exclusively("abort_episode"):
            self._pending_actions = self._next_observations = None
            self._parser.discard_episode()

    def finish(self) -> Stage:
        """End the stage, at any step, and add the task to the agent.

        Returns:
            The stage, with `latency` as a dict in `notes["latency"]`. Later calls return it again.
        """
        open_stage = self._open_stage
        if open_stage.stage is None:
            with self._use_exclusively("finish"):
                plan = open_stage.transaction.stage_states[0].plan
                plan.notes = {**plan.notes, "latency": self.latency._asdict()}
                open_stage.finish_stage()
        assert open_stage.stage is not None
        return open_stage.stage

    @contextmanager
    def _use_exclusively(self, method_name: str) -> Iterator[None]:
        if not self._lock.acquire(blocking=False):
            raise UsageError(
                f"{method_name}() overlaps another call of this trainer. Use it from one thread at "
                "a time. In a callback, raise StopLearning instead."
            )
        try:
            if self._open_stage.is_closed:
                outcome = "has finished" if self._open_stage.stage else "was rolled back"
                raise UsageError(
                    f"{method_name}() was called on a trainer whose stage {outcome}. Call "
                    "agent.create_trainer() to train again, or agent.policy() to act."
                )
            yield
        finally:
            self._lock.release()
            if self._open_stage.is_closed:
                self._release_resources()

    def _require_pending_action(self, method_name: str) -> None:
        if self._pending_actions is None:
            raise UsageError(f"{method_name}() needs an action. Call select_action() first.")

    def _parse_executed_action(self, action: Any) -> np.ndarray | None:
        """Return `action` as replay stores it, or None if it is the selected one."""
        if action is None:
            return None
        assert self._pending_actions is not None
        try:
            executed = self._actions.from_env(action)
        except UsageError as error:
            raise UsageError(f"action {error}") from None
        selected = self._actions.from_env(self._actions.to_env(self._pending_actions)[0])
        return None if np.array_equal(executed, selected) else executed[None]
