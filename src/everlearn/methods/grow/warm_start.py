"""Warm start: trials of the most similar stored policies, and a copy of the most useful one."""

import copy
from collections.abc import Iterator, Sequence
from math import log2
from statistics import fmean
from typing import Any, NamedTuple, final

import torch
from torch import Tensor

from everlearn import FormatMatch, Lesson, Network, Path, Plan, RolloutResult, Trajectory
from everlearn.methods.grow import budget, dynamics
from everlearn.methods.grow.trial_statistics import (
    compute_gain,
    estimate_episode_length,
    get_max_reward,
    has_clear_lead,
    is_better,
    is_worse,
)
from everlearn.methods.grow.weight_transfer import TransferredPolicy, transfer_policy

_MIN_TRIAL_STEPS = 4
# All candidates share the steps of this many trials, or up to the second for whole episodes.
_SHARED_TRIAL_COUNT, _MAX_TRIAL_COUNT = 2, 3
# The candidates in each further round.
_FINALIST_COUNTS = (4, 2)
_EPISODE_INDICES_PER_ROUND = 10_000
_ROWS_FOR_RANKING = 32
# The mean square of normalised images or bytes beyond which their statistics do not fit.
_MAX_DISTRIBUTION_SHIFT = 12
# A copied reward scale is reset if it exceeds the largest observed reward by this factor.
_STALE_REWARD_SCALE_RATIO = 300


class SourceTask(NamedTuple):
    """A stored task whose weights can be copied to the new task."""

    task: str
    path: Path
    match: FormatMatch
    action_effects: Tensor | None
    episode_length: int


class _Trial(NamedTuple):
    source: SourceTask
    policy: TransferredPolicy
    result: RolloutResult

    @property
    def usefulness(self) -> float:
        """Learning amplifies a policy's best episodes, so they count more than the others."""
        return (fmean(self.result.scores) + max(self.result.scores)) / 2


@final
class WarmStartPlan(Plan):
    """Plays random actions, then each copied policy, or on a revisit the network itself.

    Attributes:
        copied_layers: The source's layer name for each layer that was initialised as an exact copy.
    """

    def __init__(
        self, network: Network, lesson: Lesson, source_tasks: Sequence[SourceTask]
    ) -> None:
        super().__init__(network)
        self.copied_layers: dict[str, str] = {}
        self._lesson = lesson
        self._source_tasks = source_tasks
        self._initial_path = copy.deepcopy(Path(lesson.arena.senses, network))
        # The evaluation at step 0 precedes `prepare`, and uses the most similar stored policy.
        most_similar = max(source_tasks, key=lambda source: source.match.similarity, default=None)
        self._default_source = most_similar
        is_usable = most_similar and (lesson.start_from or most_similar.match.has_same_inputs)
        if most_similar and is_usable and (policy := self._copy_policy(most_similar, None, None)):
            self._load_weights(policy.path)

    def prepare(self) -> None:
        lesson, arena, default_source = self._lesson, self._lesson.arena, self._default_source
        episode_length = default_source.episode_length if default_source else 0
        step_count = budget.compute_trial_steps(lesson, episode_length)
        self._load_weights(self._initial_path)
        if not arena.has_env:
            self._prepare_without_env()
            return
        if step_count < _MIN_TRIAL_STEPS:
            if default_source and lesson.start_from:
                self._start_without_trial(default_source)
            return
        baseline = arena.play(None, step_count, record=True)
        self.notes = {"random_score": fmean(baseline.scores)}
        if not self._source_tasks:
            path = Path(arena.senses, self.network)
            self._judge_trial(arena.play(path, step_count, record=True, explore=True), baseline)
            return
        assert baseline.trajectory is not None
        trials = self._run_trials(baseline.trajectory, step_count)
        mean_returns = [[trial.source.task, fmean(trial.result.scores)] for trial in trials]
        self.notes = {**self.notes, "trials": mean_returns}
        # A policy that is shown to work ranks above one with a lucky episode.
        ranked = sorted(trials, key=lambda t: (not is_better(t.result, baseline), -t.usefulness))
        for trial in ranked:
            if lesson.start_from or self._is_worth_copying(trial, baseline):
                self._start_from_copy(trial.source, trial.policy)
                self._judge_trial(trial.result, baseline)
                self._reset_stale_reward_scale(trial.result, baseline)
                return

    def get_state(self) -> dict[str, Any]:
        return {
            "warm": self.warm,
            "reserve": self.reserve,
            "notes": dict(self.notes),
            "source_task": self.source_task,
            "teachers": list(self.teachers),
            "initial_returns": list(self.initial_returns),
            "copied_layers": self.copied_layers,
        }

    def load_state(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def _run_trials(self, random_steps: Trajectory, trial_steps: int) -> list[_Trial]:
        lesson = self._lesson
        ranked = sorted(
            self._source_tasks,
            key=lambda source: (
                int(log2(1 + 4 * _compute_distribution_shift(source, random_steps))),
                -source.match.similarity,
            ),
        )
        candidates = [
            (source, policy)
            for source in ranked[: lesson.options.shortlist or 1]
            for action_map in self._generate_action_maps(source, random_steps)
            if (policy := self._copy_policy(source, action_map, random_steps))
        ]
        if not candidates:
            return []
        unaligned = candidates[0][0], copy.deepcopy(candidates[0][1])
        is_aligned = [_align_means(*candidate, random_steps) for candidate in candidates]
        if is_aligned[0]:  # The closest source may be right to extrapolate.
            candidates.insert(1, unaligned)
        # More candidates get shorter trials, but no less than an episode.
        shared_steps = trial_steps * _SHARED_TRIAL_COUNT // len(candidates)
        min_steps = max(candidates[0][0].episode_length, _MIN_TRIAL_STEPS)
        step_count = min(max(shared_steps, min_steps), trial_steps)
        step_count = self._round_to_episodes(step_count, candidates[0][0])
        trials = [
            _Trial(
                source,
                policy,
                lesson.arena.play(policy.path, step_count, record=True, explore=True),
            )
            for source, policy in candidates[: trial_steps * _MAX_TRIAL_COUNT // step_count]
        ]
        for round_index, count in enumerate(_FINALIST_COUNTS, 1):
            trials.sort(key=lambda trial: -trial.usefulness)
            if len(trials) >= count and not has_clear_lead(trials[0].result, trials[1].result):
                trials[:count] = [
                    self._extend_trial(trial, trial_steps // count, round_index)
                    for trial in trials[:count]
                ]
        return trials

    def _extend_trial(self, trial: _Trial, max_steps: int, round_index: int) -> _Trial:
        """Return the trial with further episodes, if one fits in `max_steps`."""
        step_count = max(max_steps // 2, trial.source.episode_length, 1)
        if step_count > min(max_steps, self._lesson.arena.steps_left):
            return trial
        first = trial.result
        second = self._lesson.arena.play(
            trial.policy.path,
            self._round_to_episodes(step_count, trial.source),
            round_index * _EPISODE_INDICES_PER_ROUND,
            explore=True,
        )
        return trial._replace(result=first._replace(returns=first.returns + second.returns))

    def _round_to_episodes(self, step_count: int, source: SourceTask) -> int:
        """Round down to whole episodes if they last to the time limit. Only those are scored."""
        limit = self._lesson.arena.senses.format.step_limit
        if limit and limit == source.episode_length and limit <= step_count:
            return step_count - step_count % limit
        return step_count

    def _generate_action_maps(
        self, source: SourceTask, random_steps: Trajectory
    ) -> Iterator[Tensor]:
        """Yield the map by name, then the map by effect if it differs."""
        yield source.match.action_map
        if source.action_effects is not None:
            old, task_format = source.path.senses, self._lesson.arena.senses.format
            observations = source.match.convert_observations(random_steps.observations, old)
            steps = random_steps._replace(observations=observations).steps
            by_effect = dynamics.infer_action_map(
                old, source.action_effects, steps, task_format, source.match.action_map
            )
            if by_effect is not None and not torch.equal(by_effect, source.match.action_map):
                yield by_effect

    def _copy_policy(
        self, source: SourceTask, action_map: Tensor | None, steps: Trajectory | None
    ) -> TransferredPolicy | None:
        return transfer_policy(
            self._lesson.arena.senses,
            self._lesson.layout,
            source.path,
            source.match.action_map if action_map is None else action_map,
            steps.observations if steps else None,
        )

    def _is_worth_copying(self, trial: _Trial, baseline: RolloutResult) -> bool:
        """Return whether the policy works, or else whether its weights are likely to help."""
        if is_better(trial.result, baseline):
            return True
        if self.teachers or is_worse(trial.result, baseline):
            return False
        # A Q-network's policy is its values, and wrong values take long to unlearn.
        has_gain = compute_gain(trial.result, baseline) > 0
        # If all trial rewards are zero, a source on the same env gives directed exploration.
        is_unrewarded = not (get_max_reward(trial.result, baseline) or any(trial.result.scores))
        guides_exploration = is_unrewarded and trial.source.task in self._lesson.same_env_tasks
        if not (has_gain or guides_exploration or self._lesson.layout.format.is_continuous):
            return False
        assert baseline.trajectory is not None
        shift = _compute_distribution_shift(trial.source, baseline.trajectory, fixed_only=True)
        return trial.source.match.is_confirmed and shift <= _MAX_DISTRIBUTION_SHIFT

    def _prepare_without_env(self) -> None:
        """Trust the task's own policy and `start_from`. Other copies explore from scratch."""
        source, start_from = self._default_source, self._lesson.start_from
        if source and (start_from or (source.match.is_confirmed and source.match.has_same_actions)):
            self._start_without_trial(source)
        self.warm = source is None or bool(start_from)
        if not self.warm:  # No trial has shown that the copied reward scale fits.
            self._lesson.arena.senses.reward_unit.zero_()

    def _start_without_trial(self, source: SourceTask) -> None:
        if policy := self._copy_policy(source, None, None):
            self._start_from_copy(source, policy)

    def _start_from_copy(self, source: SourceTask, policy: TransferredPolicy) -> None:
        self._load_weights(policy.path)
        self.source_task, self.copied_layers, self.teachers = source.task, policy.copied_layers, ()
        self.notes = {**self.notes, "started_from": source.task}

    def _judge_trial(self, result: RolloutResult, baseline: RolloutResult) -> None:
        self.warm = is_better(result, baseline)
        if self.warm:
            self.initial_returns = result.returns
        if self.warm and self.source_task and self._lesson.options.fold:
            assert result.trajectory is not None
            episode_length = estimate_episode_length(result.trajectory)
            self.reserve = budget.compute_compression_reserve(self._lesson, episode_length)

    def _reset_stale_reward_scale(self, *results: RolloutResult) -> None:
        preprocessor = self._lesson.arena.senses
        if 0 < get_max_reward(*results) * _STALE_REWARD_SCALE_RATIO < preprocessor.reward_unit:
            preprocessor.reward_unit.zero_()

    def _load_weights(self, path: Path) -> None:
        self._lesson.arena.senses.load_state_dict(path.senses.state_dict())
        self.network.load_state_dict(path.network.state_dict())


def _compute_distribution_shift(
    source: SourceTask, steps: Trajectory, fixed_only: bool = False
) -> float:
    """Return the mean square of the observations' mean, under the source's normalisation.

    `fixed_only` omits real-valued vectors, whose statistics adapt in training.
    """
    old, rows = (
        source.path.senses,
        slice(None, None, max(1, len(steps.actions) // _ROWS_FOR_RANKING)),
    )
    sample = {name: array[rows] for name, array in steps.observations.items()}
    converted = source.match.convert_observations(sample, old)
    normalized = old.normalize_observations(
        {name: torch.from_numpy(array).to(old.device) for name, array in converted.items()}
    )
    inputs = [entry for entry in old.format.inputs if not (fixed_only and entry.is_measured)]
    return max((normalized[e.name].mean(0).square().mean().item() for e in inputs), default=0.0)


def _align_means(source: SourceTask, policy: TransferredPolicy, steps: Trajectory) -> bool:
    """Centre the copy's features that are far outside the source's range; return if any was."""
    preprocessor = policy.path.senses
    inputs = () if source.path.senses.awaiting_data else preprocessor.format.inputs
    changes = [
        preprocessor.get_normalizer(e).align_means(steps.observations[e.name]) for e in inputs
    ]
    return any(changes)
