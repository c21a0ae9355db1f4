"""What a stage hands to the next call of `learn`, if that call is on the same task."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import sqrt
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from everlearn.backend.module_stack import ModuleStack
from everlearn.backend.optimizers import Optimizer
from everlearn.core.settings import Settings
from everlearn.core.state import StateDict, Stateful
from everlearn.replay.retention import RetainedReplay

# Retained returns, statistics and moments are valid only while these are unchanged.
_FIXED_SETTINGS = (
    "gamma",
    "termination_reward",
    "optimizer",
    "critic_width",
    "critic_bins",
    "hindsight_share",
)


class TrainingState(NamedTuple):
    """One agent's training state after a stage.

    Attributes:
        replay: The newest transitions.
        algorithm_state: The critics and the temperature, whether or not the task stores them.
        moments: The optimisers' moments, by optimiser and parameter name.
        statistics: This seed's row of the state of each running statistic, by name.
        plan_state: `Plan.continuation_state`.
        episode_count: The training episodes of all consecutive calls so far.
        recent_returns: The returns of the latest training episodes.
    """

    replay: RetainedReplay
    algorithm_state: dict[str, Tensor]
    moments: dict[str, dict[str, list[Tensor]]]
    statistics: dict[str, StateDict]
    plan_state: dict[str, Tensor]
    episode_count: int
    recent_returns: list[float]


@dataclass(frozen=True, eq=False)
class Continuation:
    """What the next call on a task continues from. It is not part of a saved agent.

    Attributes:
        step_count: The training steps of all consecutive calls so far.
        is_warm: Whether the first of them started from a trained policy.
        fixed_settings: The settings that a continuing call must not change.
        episode_length: The length of the longest of the latest episodes; 0 if none ended.
        transition_count: The number of retained transitions.
        state: What training needs. The other fields suffice to resolve the next call's settings
            and to find its result in a checkpoint directory, which then has deleted this.
    """

    step_count: int
    is_warm: bool
    fixed_settings: dict[str, Any]
    episode_length: int = 0
    transition_count: int = 0
    state: TrainingState | None = None

    @property
    def population_key(self) -> object:
        """What must be equal for two agents to continue as one batch."""
        statistics = self.state.statistics if self.state else {}
        signature = tuple(
            (name, key, value.shape if isinstance(value, np.ndarray) else value)
            for name, state in statistics.items()
            for key, value in state.items()
        )
        return self.step_count, self.is_warm, self.transition_count, signature

    def is_compatible(self, settings: Settings) -> bool:
        """Return whether a stage with these settings continues from this state."""
        is_enabled = settings.continuation_megabytes > 0
        return is_enabled and get_fixed_settings(settings) == self.fixed_settings


def get_fixed_settings(settings: Settings) -> dict[str, Any]:
    """Return the values that must be equal for one call to continue another."""
    return {name: getattr(settings, name) for name in _FIXED_SETTINGS}


def advance_schedules(settings: Settings, previous_steps: int, steps: int) -> Settings:
    """Return settings for the last `steps` steps of a stage that has taken `previous_steps`.

    Every call anneals the learning rate to zero, so that it ends with a settled policy. The peak
    rate falls with the square root of the call's share of all steps: a short call must not undo a
    long one, and many short ones must still make progress.
    """
    progress = previous_steps / (previous_steps + steps)
    epsilon_progress = min(previous_steps / max(settings.epsilon_steps, 1), 1)
    if settings.epsilon_episodes:  # That schedule continues with the episode count.
        epsilon_progress = 0
    rate_factor = (
        min(1, sqrt((1 - progress) / settings.anneal_share)) if settings.anneal_share else 1
    )
    return replace(
        settings,
        learning_starts=max(settings.learning_starts - previous_steps, 0),
        learning_rate=settings.learning_rate * rate_factor,
        ramp_share=0.0,
        epsilon_start=_interpolate(settings.epsilon_start, settings.epsilon_end, epsilon_progress),
        epsilon_steps=max(settings.epsilon_steps - previous_steps, 0),
        loop_epsilon=settings.loop_epsilon * (1 - progress),
        entropy_start=_interpolate(settings.entropy_start, settings.entropy_end, progress),
        # A positive value marks the actor as trained.
        critic_warm_up=settings.critic_warm_up and max(settings.critic_warm_up - previous_steps, 1),
        clues=settings.clues if previous_steps < steps else 0,
    )


def export_seed_state(component: Stateful, seed: int) -> StateDict:
    """Copy one seed's row of a state whose arrays all start with the seed axis."""
    return {
        key: value[seed : seed + 1].copy() if isinstance(value, np.ndarray) else value
        for key, value in component.get_state().items()
    }


def import_seed_states(component: Stateful, states: Sequence[StateDict]) -> None:
    """Load a row for each seed. Other values are equal within a population."""
    component.load_state(
        {
            key: np.concatenate([s[key] for s in states])
            if isinstance(value, np.ndarray)
            else value
            for key, value in states[0].items()
        }
    )


def export_moments(
    optimizer: Optimizer, stack: ModuleStack[Any], row: int
) -> dict[str, list[Tensor]]:
    """Copy one seed's step count and moments for each parameter that has been stepped."""
    moments, index = optimizer.get_state()["moments"], row if stack.is_stacked else ...
    return {
        name: [moments[parameter][0].clone(), *(m[index].clone() for m in moments[parameter][1:])]
        for name, parameter in stack.module.named_parameters()
        if parameter in moments
    }


def import_moments(
    optimizer: Optimizer, stack: ModuleStack[Any], by_seed: Sequence[dict[str, list[Tensor]]]
) -> None:
    """Give a new optimiser the moments of the parameters whose name and shape are unchanged."""
    moments = {}
    for name, parameter in stack.module.named_parameters():
        if not all(name in own for own in by_seed):
            continue
        # Moments that were read from a checkpoint directory are on the CPU.
        on_device = ([tensor.to(parameter.device) for tensor in own[name]] for own in by_seed)
        counts, *stacked = map(torch.stack, zip(*on_device, strict=True))
        tensors = stacked if stack.is_stacked else [tensor[0] for tensor in stacked]
        if tensors[0].shape == parameter.shape:
            # Fused kernels require the strides of the parameter.
            aligned = [torch.empty_like(parameter).copy_(tensor) for tensor in tensors]
            moments[parameter] = [counts[0].clone(), *aligned]
    optimizer.load_state(optimizer.get_state() | {"moments": moments})


def _interpolate(start: float, end: float, fraction: float) -> float:
    return start + (end - start) * fraction
