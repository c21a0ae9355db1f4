"""Greedy evaluation on fixed seeds: once, or periodically for a curve."""

import copy
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil, inf
from statistics import fmean
from typing import final

from torch import Tensor, nn

from everlearn.core.env_step import Episode
from everlearn.core.errors import UsageWarning
from everlearn.core.state import StateDict
from everlearn.envs.batched import BatchedEnv, SingleInstanceEnv
from everlearn.envs.placement import create_batched_env
from everlearn.envs.task import Task, get_timing
from everlearn.envs.timing import Workload
from everlearn.envs.worker_server import SharedStateError
from everlearn.methods.rollouts import Path
from everlearn.policies.actor import Actor
from everlearn.training.config import StageConfig
from everlearn.training.curve_budget import CurveBudget
from everlearn.training.diagnostics import require_no_nan_weights

# Lower bounds on the steps of a point and of an episode, if the env declares no time limit.
_MIN_POINT_STEPS = 5_000
_MIN_EPISODE_STEPS = 1_000

DEFAULT_STEP_LIMIT = 27_000
"""The truncation step for an env that declares no time limit: Atari's 30 minutes."""

MAX_EVALUATION_ENVS = 16
"""The maximum number of parallel evaluation episodes per seed."""


@dataclass(frozen=True)
class Evaluation:
    """The results of greedy episodes.

    Attributes:
        returns: Each episode's undiscounted return, in the env's own rewards.
        lengths: Each episode's number of steps.
        success_rate: The fraction of successful episodes; None if neither the task nor its env
            defines success.
    """

    returns: list[float]
    lengths: list[int]
    success_rate: float | None = None

    @property
    def mean(self) -> float:
        """The mean return."""
        return fmean(self.returns)


def evaluate_policy(
    task: Task,
    envs: BatchedEnv,
    actor: Actor,
    seeds: Sequence[int],
    episodes: int,
    first_episode: int = 0,
    fallback_step_limit: int = DEFAULT_STEP_LIMIT,
    count_evaluations: Callable[[], int] = lambda: 1,
) -> dict[int, Evaluation]:
    """Run `episodes` greedy episodes for each of `seeds` in parallel, and return them by seed.

    Episode i starts from `reset(seed=first_episode + i)`. An env that ignores the seed runs them
    consecutively on one instance. `fallback_step_limit` applies if it declares no time limit.
    `count_evaluations` is called after each step, and returns how many evaluations `envs` will run.
    """
    actor = actor.get_low_latency_actor()
    envs_per_seed = len(envs) // len(actor.preprocessors)
    declared_limit = task.format.step_limit
    step_limit = declared_limit or fallback_step_limit
    active_count = 1 if task.traits.has_episode_sequence else envs_per_seed
    end = first_episode + episodes
    # Envs that take only their first episode's seed are reset for every `active_count` episodes.
    span = episodes if envs.can_repeat_episodes else active_count
    episode_seeds = [
        [
            range(start + env, min(start + span, end), active_count)
            if seed in seeds and env < active_count
            else range(0)
            for seed in range(len(actor.preprocessors))
            for env in range(envs_per_seed)
        ]
        for start in range(first_episode, end, span)
    ]

    def should_restart() -> bool:
        episodes_per_env = ceil(episodes / active_count) * count_evaluations()
        return envs.can_move and envs.move_to_workers(
            Workload(episodes_per_env * get_timing(task).estimate_episode_steps(step_limit))
        )

    episode_results = None
    while episode_results is None:
        try:
            episode_results = _play_episodes(envs, actor, episode_seeds, step_limit, should_restart)
        except SharedStateError:
            with envs.leave_workers():
                pass
    is_truncated = any(
        e.length == fallback_step_limit and not e.terminated for e in episode_results
    )
    if is_truncated and not declared_limit:
        is_curve = fallback_step_limit < DEFAULT_STEP_LIMIT
        warnings.warn(
            f"Task {task.name!r} declares no time limit, so "
            f"{'the learning curve' if is_curve else 'evaluation'} cut episodes at "
            f"{fallback_step_limit:,} steps. Set max_episode_steps to choose the limit.",
            UsageWarning,
            stacklevel=1,
        )
    by_seed: dict[int, list[Episode]] = {seed: [] for seed in seeds}
    for episode in sorted(episode_results, key=lambda episode: episode.seed):
        by_seed[episode.env // envs_per_seed].append(episode)
    return {seed: _summarize_episodes(task, by_seed[seed]) for seed in seeds}


def _play_episodes(
    envs: BatchedEnv,
    actor: Actor,
    episode_seeds: Sequence[Sequence[range]],
    step_limit: int,
    should_restart: Callable[[], bool],
) -> list[Episode] | None:
    """Reset with each of `episode_seeds`, and play its episodes. Return None to start again."""
    episodes: list[Episode] = []
    for seeds in episode_seeds:
        expected_count = len(episodes) + sum(map(len, seeds))
        observations = actor.initialize_memory(envs.reset_envs(seeds, step_limit))
        while len(episodes) < expected_count:
            actions = actor.select_greedy_actions(observations)
            envs.send_actions(actions)
            step = actor.add_memory_to_step(observations, actions, envs.receive_step())
            observations = step.observations
            episodes += (e._replace(last_observation=None) for e in step.finished_episodes)
            if should_restart():
                return None
    return episodes


def _summarize_episodes(task: Task, episodes: Sequence[Episode]) -> Evaluation:
    successes = [task.succeeded(e.score, e.terminated, e.success) for e in episodes]
    # Some envs report success only when it is true.
    success_rate = None if set(successes) == {None} else fmean(map(bool, successes))
    return Evaluation([e.score for e in episodes], [e.length for e in episodes], success_rate)


class _EpisodeCountChanged(Exception):  # noqa: N818  (it is control flow, not an error)
    """The env has been found slow during a point, which now needs fewer episodes."""


@final
class PeriodicEvaluator:
    """Records the learning curve of each seed of a stage.

    Attributes:
        curves: Each seed's (step, mean return) points.
        new_points: The (seed, step, mean return) of each point that callbacks have yet to receive.
        single_instance_env: The training env while it is open, if no second instance is allowed.
    """

    def __init__(self, config: StageConfig, seed_count: int) -> None:
        self.curves: list[list[tuple[int, float]]] = [[] for _ in range(seed_count)]
        self.new_points: list[tuple[int, int, float]] = []
        self.single_instance_env: SingleInstanceEnv | None = None
        self._config = config
        self._interval = config.settings.eval_every
        self._next_step = 0.0 if self._interval else inf
        self._is_sequential = config.is_single_instance or config.task.traits.has_episode_sequence
        episode_steps = max(config.lesson.steps, _MIN_POINT_STEPS) // config.settings.eval_episodes
        self._step_limit = min(max(episode_steps, _MIN_EPISODE_STEPS), DEFAULT_STEP_LIMIT)
        self._budget = CurveBudget(
            config, seed_count, config.task.format.step_limit or self._step_limit
        )
        self._envs: BatchedEnv | None = None
        self._pending_snapshots: list[tuple[int, dict[str, Tensor]]] = []

    @property
    def defers_last_point(self) -> bool:
        """Whether only `evaluate_final_policy` adds the last point, to evaluate just once."""
        return self._budget.is_active

    def is_due(self, step_count: int) -> bool:
        """Return whether an evaluation is due at `step_count`."""
        return step_count >= self._next_step

    def evaluate_if_due(
        self, actor: Actor, step_count: int, forced_seeds: Sequence[int] = ()
    ) -> None:
        """Evaluate all active seeds if an evaluation is due, and otherwise `forced_seeds`."""
        seeds = actor.active_seeds if self.is_due(step_count) else forced_seeds
        if not (seeds and self._interval):
            return
        require_no_nan_weights(actor, step_count)
        if self._next_step < inf:
            self._next_step = (step_count // self._interval + 1) * self._interval
        if self._budget.is_active:
            seeds = [
                seed
                for seed in seeds
                if seed not in forced_seeds and self._budget.allows_point(seed, step_count)
            ]
            if not seeds:
                return
        if self.single_instance_env:  # Evaluate a snapshot when the training episode ends.
            path = nn.ModuleList([actor.preprocessors[0], actor.network.module])
            self._pending_snapshots.append((step_count, copy.deepcopy(dict(path.state_dict()))))
        else:
            self._add_points(actor, seeds, step_count)

    def evaluate_pending(self, actor: Actor) -> bool:
        """Evaluate the snapshots deferred for `single_instance_env`; return whether any were."""
        snapshots, self._pending_snapshots = self._pending_snapshots, []
        for index, (step_count, weights) in enumerate(snapshots, start=1):
            # After an episode has reached the fallback step limit, evaluate only the last one.
            if self._next_step == inf and index < len(snapshots):
                continue
            if not self._budget.allows_point(0, step_count):  # Earlier snapshots have used it up.
                continue
            path = copy.deepcopy(Path(actor.preprocessors[0], actor.network.module))
            nn.ModuleList(path).load_state_dict(weights)
            self._add_points(Actor([path.senses], [path.network]), [0], step_count)
        return bool(snapshots)

    def evaluate_final_policy(self, seed: int, path: Path, step_count: int) -> None:
        """Add the last point of a seed's curve, for the policy that the agent stores."""
        if self._interval:
            self._add_points(Actor([path.senses], [path.network]), [0], step_count, first_seed=seed)

    def disable_evaluation(self) -> None:
        """Add no further points."""
        self._interval = 0

    def close(self) -> None:
        """Close the envs."""
        envs, self._envs = self._envs, None
        if envs:
            envs.close()

    def get_state(self) -> StateDict:
        return {
            "curves": self.curves,
            "next_step": self._next_step,
            "pending_snapshots": self._pending_snapshots,
            "budget": self._budget,
        }

    def load_state(self, state: StateDict) -> None:
        self.curves = state["curves"]
        self._next_step = state["next_step"]
        self._pending_snapshots = state["pending_snapshots"]

    def _add_points(
        self, actor: Actor, seeds: Sequence[int], step_count: int, first_seed: int = 0
    ) -> None:
        task = self._config.task
        try:
            evaluations = self._evaluate_seeds(actor, seeds)
        except _EpisodeCountChanged:
            self.close()
            evaluations = self._evaluate_seeds(actor, seeds)
        for seed, evaluation in evaluations.items():
            self._budget.record_point(first_seed + seed, evaluation.lengths)
            points = self.curves[first_seed + seed]
            if points and points[-1][0] == step_count:
                points.pop()
            points.append((step_count, evaluation.mean))
            self.new_points.append((first_seed + seed, step_count, evaluation.mean))
            # Without episode ends, evaluation would take far longer than training.
            if task.format.step_limit is None and self._step_limit in evaluation.lengths:
                self._next_step = inf
        # With a new instance, every point plays the same episodes of a sequence.
        if self._is_sequential:
            self.close()

    def _evaluate_seeds(self, actor: Actor, seeds: Sequence[int]) -> dict[int, Evaluation]:
        config, budget = self._config, self._budget
        budget.classify_env()
        episode_count = budget.episode_count
        envs_per_seed = 1 if self._is_sequential else min(episode_count, MAX_EVALUATION_ENVS)
        env_count = len(actor.preprocessors) * envs_per_seed
        if self._envs and len(self._envs) != env_count:
            self.close()
        if not (self.single_instance_env or self._envs):
            self._envs = create_batched_env(
                config.task, env_count, config.settings.cores, group_size=envs_per_seed
            )
        envs = self.single_instance_env or self._envs
        assert envs is not None
        point_count = 1 + config.lesson.steps // self._interval

        def count_evaluations() -> int:
            budget.classify_env()
            if budget.episode_count != episode_count:
                raise _EpisodeCountChanged
            return min(point_count, 2) if budget.is_active else point_count

        return evaluate_policy(
            config.task, envs, actor, seeds, episode_count, 0, self._step_limit, count_evaluations
        )
