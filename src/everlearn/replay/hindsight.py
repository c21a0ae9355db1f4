"""Hindsight experience replay (Andrychowicz et al., 2017), with the "future" strategy."""

from collections.abc import Mapping
from typing import final

import numpy as np
import torch

from everlearn.core.env_step import EnvStep, HindsightGoals
from everlearn.core.formats import LABEL, TaskFormat
from everlearn.core.settings import ScalingSettings
from everlearn.core.state import StateDict
from everlearn.replay.batch import Transitions
from everlearn.replay.buffer import ReplayBuffer
from everlearn.replay.reward_scaling import RewardScaler


def describe_hindsight_fields(task_format: TaskFormat) -> dict[str, np.dtype]:
    """Return the dtype, with its shape, of each array that relabelling stores per transition."""
    count = task_format.hindsight_goal_count
    return {
        "has_goals": np.dtype(bool),
        "goal_rewards": np.dtype((np.float64, (count,))),
        "reward_gaps": np.dtype((np.float32, (count,))),
    } | {
        f"goals/{entry.name}": np.dtype((entry.dtype, (count, *entry.shape)))
        for entry in task_format.goal_inputs
    }


@final
class HindsightRelabeler:
    """Stores hindsight goals with each transition, and substitutes them in sampled ones.

    An env may terminate at its goal without `compute_terminated`. That is inferred for each seed:
    a step ended in success if it terminated with a smaller reward gap (see `HindsightGoals`) than
    any step that continued. A relabelled step is terminal up to the largest gap of such a success.
    The comparison is made at sampling, so that new evidence also corrects older transitions.
    """

    def __init__(
        self,
        task_format: TaskFormat,
        settings: ScalingSettings,
        replay: ReplayBuffer,
        reward_scaler: RewardScaler,
    ) -> None:
        self._format = task_format
        self._settings = settings
        self._replay = replay
        self._reward_scaler = reward_scaler
        replay.add_fields(describe_hindsight_fields(task_format))
        self._min_continuing_gaps = np.full(len(reward_scaler.scales), np.inf, np.float32)
        self._max_terminal_gaps = -self._min_continuing_gaps

    def record_step(self, step: EnvStep) -> None:
        """Store the goals that come with `step`, which must be the newest row of replay."""
        fields, (row,) = self._replay.fields, self._replay.get_latest_rows(1)
        fields["has_goals"][row] = False
        fields["goal_rewards"][row] = self._reward_scaler.transform_rewards(step)[:, None]
        for segment in step.hindsight_goals:
            seed = segment.env // len(self._replay.get_columns(0))
            self._update_terminal_gap(seed, segment)
            # Otherwise compute_reward ignores the goals, for example by reading success from info.
            if segment.reward_gaps.any() or segment.own_reward_gaps.any():
                self._store_goals(seed, segment)

    def relabel_transitions(
        self, transitions: Transitions, generators: Mapping[int, np.random.Generator]
    ) -> Transitions:
        """Turn a share of a new sample into one-step transitions to hindsight goals, in place."""
        settings, fields = self._settings, self._replay.fields
        row_count, goal_count = transitions.indices.shape[1], self._format.hindsight_goal_count
        draws = np.array([generator.random((2, row_count)) for generator in generators.values()])
        mask = fields["has_goals"].take(transitions.indices)
        mask &= draws[:, 0] < settings.hindsight_share
        indices = transitions.indices[mask]
        rows, columns = np.divmod(indices, fields["has_goals"].shape[1])
        selected = rows, columns, (draws[:, 1][mask] * goal_count).astype(np.int64)

        if (fields["return_lengths"].take(indices) > 1).any():
            for name, array in self._replay.read_next_observations(indices).items():
                transitions.next_observations[name][mask] = array
        for entry in self._format.goal_inputs:
            goals = fields[f"goals/{entry.name}"][selected]
            for observations in (transitions.observations, transitions.next_observations):
                array = observations[entry.name]  # Images may be on a GPU.
                is_tensor = isinstance(array, torch.Tensor)
                array[mask] = torch.as_tensor(goals, device=array.device) if is_tensor else goals
        if LABEL in transitions.observations:  # A teacher's label holds for the original goal.
            transitions.observations[LABEL][mask] = 0
        seeds = columns // len(self._replay.get_columns(0))
        is_terminal = fields["reward_gaps"][selected] <= self._max_terminal_gaps[seeds]
        is_terminal |= ~fields["not_terminated"].take(indices)
        transitions.returns[mask] = self._transform_rewards(
            fields["goal_rewards"][selected], is_terminal
        )
        transitions.discounts[mask] = settings.gamma * ~is_terminal
        return transitions

    def get_state(self) -> StateDict:
        return {
            "min_continuing_gaps": self._min_continuing_gaps,
            "max_terminal_gaps": self._max_terminal_gaps,
        }

    def load_state(self, state: StateDict) -> None:
        self._min_continuing_gaps = state["min_continuing_gaps"]
        self._max_terminal_gaps = state["max_terminal_gaps"]

    def _store_goals(self, seed: int, segment: HindsightGoals) -> None:
        fields, rows = self._replay.fields, self._replay.get_latest_rows(len(segment.rewards))
        target, steps = (rows, segment.env), slice(-len(rows), None)
        gaps = segment.reward_gaps[steps]
        is_terminal = gaps <= self._max_terminal_gaps[seed]
        is_terminal[-1] |= segment.terminated
        rewards = self._transform_rewards(segment.rewards[steps], is_terminal)
        self._reward_scaler.replace_rewards(
            seed, fields["goal_rewards"][target], rewards, self._settings.hindsight_share
        )
        fields["has_goals"][target] = True
        fields["goal_rewards"][target], fields["reward_gaps"][target] = rewards, gaps
        for name, goals in segment.goals.items():
            fields[f"goals/{name}"][target] = goals[steps]

    def _transform_rewards(self, rewards: np.ndarray, is_terminal: np.ndarray) -> np.ndarray:
        if self._settings.termination_reward is not None:
            rewards = is_terminal * self._settings.termination_reward
        return rewards.clip(-1, 1) if self._settings.reward_scaling == "clip" else rewards

    def _update_terminal_gap(self, seed: int, segment: HindsightGoals) -> None:
        gaps = segment.own_reward_gaps
        limit = gaps[: len(gaps) - segment.terminated].min(initial=self._min_continuing_gaps[seed])
        candidates = self._max_terminal_gaps[seed], gaps[-1] if segment.terminated else np.inf
        self._min_continuing_gaps[seed] = limit
        self._max_terminal_gaps[seed] = max((c for c in candidates if c < limit), default=-np.inf)
