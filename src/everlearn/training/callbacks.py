"""Callbacks: the user's code that runs between the iterations of the training loop."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import final

import numpy as np

from everlearn.core.default_dtype import UserDtypeScope
from everlearn.core.errors import StopLearning, UsageError
from everlearn.core.results import Progress, Stage

ProgressFunction = Callable[[Progress], object]
CallbackEvent = Callable[["Callback"], object]
"""Calls one handler of a callback."""


class Callback:
    """Receives the events of `Agent.learn`. Override the handlers that you need.

    A handler may raise `StopLearning`, and may save, evaluate or export the agent's current
    policy. Every `step_count` counts from the start of the stage. Every `index` is 0 for one agent
    on one task; otherwise it is the position of the agent in `learn_together`, or of the task
    among joint tasks.
    """

    def handle_stage_start(self, step_count: int, task: str, budget: int, index: int) -> None:
        """Handle the start of a stage, before any other event of it.

        Args:
            step_count: 0, or the step from which the stage resumes.
            task: The task's name.
            budget: The stage's budget of env steps.
            index: The position of the agent or joint task.
        """

    def handle_metrics(self, step_count: int, metrics: Mapping[str, np.ndarray]) -> None:
        """Handle the diagnostics, about 100 times a stage and at least every 10,000 steps.

        Args:
            step_count: The env steps so far.
            metrics: By name, as in `Stage.metrics`, an array with one value for each `index`.
                Agents and joint tasks that have no point at this step have NaN.
        """

    def handle_episode_end(
        self, step_count: int, episode_return: float, length: int, index: int
    ) -> None:
        """Handle the end of a training episode.

        Args:
            step_count: The env steps so far.
            episode_return: The sum of the env's own rewards, exploration included.
            length: The episode's number of steps.
            index: The position of the agent or joint task.
        """

    def handle_evaluation(self, step_count: int, mean_return: float, index: int) -> None:
        """Handle a point of the learning curve. It replaces an earlier one at the same step.

        Args:
            step_count: The env steps at which the policy was evaluated.
            mean_return: The mean return of its greedy episodes.
            index: The position of the agent or joint task.
        """

    def handle_progress(self, progress: Progress) -> None:
        """Handle a progress report, about ten times a second and at the end of a stage.

        Args:
            progress: What `on_progress` receives.
        """

    def handle_stage_end(self, stage: Stage, index: int) -> None:
        """Handle the end of a stage, once the agent holds its result.

        Args:
            stage: What `learn` returns.
            index: The position of the agent or joint task.
        """


@final
class _ProgressCallback(Callback):
    def __init__(self, on_progress: ProgressFunction) -> None:
        self._on_progress = on_progress

    def handle_progress(self, progress: Progress) -> None:
        self._on_progress(progress)


def resolve_callbacks(
    callbacks: Callback | Iterable[Callback] | None, on_progress: ProgressFunction | None
) -> list[Callback]:
    """Validate the arguments of `learn`, and return them as one list."""
    resolved = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks] * bool(callbacks)
    if on_progress is not None:
        if not callable(on_progress):
            raise UsageError(f"on_progress must be a function, not {on_progress!r}.")
        resolved.append(_ProgressCallback(on_progress))
    for callback in resolved:
        if not isinstance(callback, Callback):
            raise UsageError(
                f"callbacks must be instances of everlearn.Callback, not {callback!r}. "
                "Pass a function as on_progress."
            )
    return resolved  # type: ignore[return-value]


def dispatch_events(callbacks: Sequence[Callback], events: Iterable[CallbackEvent]) -> bool:
    """Deliver every event to every callback, and return whether one raised `StopLearning`."""
    should_stop = False
    with UserDtypeScope():
        for event in events:
            for callback in callbacks:
                try:
                    event(callback)
                except StopLearning:
                    should_stop = True
    return should_stop
