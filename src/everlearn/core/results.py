"""The progress of a running stage, and the result of a finished one."""

from typing import Any

import msgspec


class MemberProgress(msgspec.Struct, frozen=True):
    """The progress of one agent of a population, or of one of several jointly learned tasks.

    Attributes:
        index: Its index among the agents, or the tasks, that were passed.
        task: The task's name.
        steps: The env steps taken so far.
        budget: The stage's total env steps.
        score: The mean return of the latest training episodes; None before the first ends.
        curve: The learning curve so far, as (steps, greedy return) points.
        has_ended: Whether its stage has ended.
    """

    index: int
    task: str
    steps: int
    budget: int
    score: float | None
    curve: tuple[tuple[int, float], ...]
    has_ended: bool


class Progress(msgspec.Struct, frozen=True):
    """The progress of a running stage.

    Attributes:
        task: The task's name.
        steps: The env steps taken so far.
        budget: The stage's total env steps.
        score: The mean return of the latest training episodes, exploration included; None before
            the first ends.
        greedy_score: The latest point of the learning curve, if there is one.
        members: The progress of each agent or joint task. The scores are means over these.
    """

    task: str
    steps: int
    budget: int
    score: float | None
    greedy_score: float | None = None
    members: tuple[MemberProgress, ...] = ()


class Stage(msgspec.Struct, frozen=True, kw_only=True):
    """The result of one call of `Agent.learn`.

    Attributes:
        task: The task's name.
        steps: All env steps used for training or by the method's own rollouts.
        seconds: The wall-clock duration.
        parameters: The agent's parameter count after the stage.
        curve: The learning curve, as (steps, greedy return) points from step 0.
        episodes: The number of finished training episodes.
        solved_episode: The training episode that completed ten consecutive successes, if any.
        path: "reuse", "adapt" or "new" for each layer, if the method chooses among them.
        settings: The resolved value of every setting.
        sources: For each reused or adapted layer, the task that its module comes from.
        score_range: The returns that metrics normalise to 0 and 1, if the task defines them.
        jointly_with: The tasks that were learned jointly. They all report the same `seconds`.
        notes: Method-specific information about the stage.
        metrics: Training diagnostics by name, as (steps, value) points.
        diverged_step: The step at which the Q-values left the range that the rewards allow, if
            they did.
        restored_step: The step whose weights the stage kept, if its policy collapsed after that.
        critic_parameters: `Agent.critic_parameter_count` after the stage.
    """

    task: str
    steps: int
    seconds: float
    parameters: int
    curve: list[tuple[int, float]]
    episodes: int
    solved_episode: int | None
    path: dict[str, str] | None
    settings: dict[str, object]
    sources: dict[str, str] = {}
    score_range: tuple[float, float] | None = None
    jointly_with: list[str] = []
    notes: dict[str, Any] = {}
    metrics: dict[str, list[tuple[int, float]]] = {}
    diverged_step: int | None = None
    restored_step: int | None = None
    critic_parameters: int = 0
