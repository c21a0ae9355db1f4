"""Recipes: a base model, and every setting as a function of a task's format and step budget."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import inf
from typing import Any

from torch import Tensor

from everlearn.algorithms.critics import get_critic_settings
from everlearn.core.errors import create_unknown_name_error
from everlearn.core.formats import TaskFormat
from everlearn.core.settings import ReservoirSettings, Settings
from everlearn.networks.base_models import create_fast_blueprint, create_paper_blueprint
from everlearn.networks.blueprint import BaseModel

_CURVE_POINTS = 10
_MAX_SMALL_INPUT_SIZE = 100
_LARGE_INPUT_THRESHOLD = 4_096
_MAX_SMALL_ACTION_SIZE = 2
_LONG_EPISODE_STEPS = 10_000


@dataclass(frozen=True)
class Recipe:
    """An agent's default base model, settings and reservoir settings."""

    model: BaseModel
    settings: Callable[[TaskFormat, int], Settings]
    reservoir: Callable[[TaskFormat], ReservoirSettings]


def create_paper_settings(task_format: TaskFormat, steps: int) -> Settings:
    """Return the settings of the thesis's table 5.3, with DQN's batch size and target period.

    A task with memory and no images gets the settings of the reservoir report. Neither paper
    covers continuous actions, which get the settings of the SAC paper.
    """
    thesis_settings = Settings(
        gamma=0.99,
        n_step=5,
        loss="huber",
        batch_size=32,
        steps_per_update=4,
        learning_starts=50_000,
        replay_size=1_000_000,
        optimizer="rmsprop",
        learning_rate=2.5e-4,
        anneal_share=0.0,
        target_update="copy",
        target_period=10_000,
        epsilon_start=1.0,
        epsilon_end=0.1,
        epsilon_steps=1_000_000,
        longest_hold=1,
        observation_scaling="bounds",
        reward_scaling="clip",
        envs=4,
        eval_every=max(1, steps // (5 * _CURVE_POINTS), min(steps // _CURVE_POINTS, 100_000)),
        eval_episodes=2 if task_format.atari else 5,
    )
    if task_format.is_continuous:
        return replace(
            thesis_settings,
            n_step=1,
            loss="squared",
            batch_size=256,
            steps_per_update=1,
            learning_starts=1_000,
            optimizer="adam",
            learning_rate=3e-4,
            target_update="average",
            target_period=200,
            reward_scaling="fitted",
            envs=1,
        )
    if not task_format.memory or task_format.has_images:
        return thesis_settings
    return replace(
        thesis_settings,
        n_step=1,
        batch_size=256,
        learning_starts=256,
        replay_size=10_000,
        optimizer="amsgrad",
        learning_rate=1e-3,
        target_episodes=2,
        epsilon_start=0.5,
        epsilon_end=0.01,
        epsilon_episodes=400,
        envs=1,
    )


def create_paper_reservoir_settings(task_format: TaskFormat) -> ReservoirSettings:
    """Return a sparse random reservoir whose only input is the observation."""
    return ReservoirSettings(
        units=50,
        connectivity=0.1,
        spectral_radius=0.9,
        leak=1.0,
        input_scale=1.0,
        bias_scale=0.2,
        state_gain=1.0,
        traces=0,
        sees_change=False,
        sees_action=False,
    )


def create_fast_settings(task_format: TaskFormat, steps: int) -> Settings:
    """Return the default settings. Longer stages use more envs and fewer updates per step."""
    input_size = sum(entry.size for entry in task_format.inputs)
    if input_size > _LARGE_INPUT_THRESHOLD:
        steps_per_update = _clip_value(steps // 5_000, 2, 16)
    else:
        steps_per_update = max(_clip_value(steps // 5_000, 2, 4), min(steps // 12_500, 8))
    # A long horizon takes many steps to learn. A memory needs one that spans its delays.
    horizon = _clip_value(steps // 2_000, 100 if task_format.memory else 33, 100)
    n_step = 10
    # A budget of a few very long episodes suffices only for short-term consequences.
    has_few_episodes = (task_format.step_limit or 0) > max(steps / 4, _LONG_EPISODE_STEPS)
    if has_few_episodes and input_size <= _LARGE_INPUT_THRESHOLD and not task_format.memory:
        horizon, n_step, steps_per_update = 25, 5, min(steps_per_update, 4)
    defaults = Settings(
        gamma=_compute_gamma(task_format, horizon),
        n_step=n_step,
        cut_returns=True,
        cut_on_reward_change=task_format.memory and not task_format.has_images,
        continuation_megabytes=1_000,
        store_critics=True,
        restore_best=True,
        hindsight_share=0.8 if task_format.goal_conditioned and not task_format.memory else 0.0,
        gap_increase=0.7,
        priority_exponent=0.6,
        loss="squared",
        batch_size=64,
        steps_per_update=steps_per_update,
        learning_starts=_clip_value(steps // 50, min(steps // 4, 200), 4_000),
        replay_size=_clip_value(steps // 2, 100_000, 1_000_000),
        optimizer="adam",
        learning_rate=7e-4 if task_format.has_images else 1e-3,
        anneal_share=0.5,
        target_update="average",
        target_period=50 * steps_per_update,
        epsilon_start=1.0,
        epsilon_end=0.01,
        epsilon_steps=min(steps // 8, max(20_000, steps // 25)),
        longest_hold=20,
        # Where the state is partly hidden, a repeated observation is no sign of a cycle.
        loop_epsilon=0.0 if task_format.atari or task_format.memory else 1.0,
        cycle_penalty=0.0 if task_format.atari or task_format.memory else 0.5,
        clues=4,
        scaling_share=0.8,
        compress_outliers=not task_format.atari,
        observation_scaling="fitted",
        reward_scaling="clip" if task_format.atari else "fitted",
        envs=_clip_value(steps // 5_000, 1, 16),
        eval_every=max(1, steps // _CURVE_POINTS),
        eval_episodes=2 if task_format.atari else 5,
    )
    if task_format.is_continuous:
        return _adjust_for_continuous_actions(defaults, task_format, steps)
    is_measured = any(entry.is_measured for entry in task_format.inputs)
    if input_size > _MAX_SMALL_INPUT_SIZE or not is_measured or defaults.hindsight_share:
        return defaults
    # A few real-valued inputs suggest a physical system, where frequent single random actions
    # explore better than rare repeated ones.
    return replace(
        defaults,
        gamma=_compute_gamma(task_format, 200),
        n_step=8,
        cut_on_reward_change=False,
        # A short stage needs a faster target network, to propagate values over the long horizon.
        target_period=_clip_value(steps // 600, 10 * steps_per_update, 50 * steps_per_update),
        gap_increase=0.6,
        priority_exponent=0.0,
        learning_starts=_clip_value(steps // 100, min(steps // 4, 200), 4_000),
        epsilon_end=0.06,
        epsilon_steps=steps // 40,
        longest_hold=1,
        loop_epsilon=0.0,
        cycle_penalty=0.0,
    )


def _compute_gamma(task_format: TaskFormat, horizon: int) -> float:
    """Return the discount of `horizon` steps, or of half the time limit if that is shorter.

    A state cycle wastes all of a short episode, but costs only 1 - gamma of the value per step.
    With memory, a reward may depend on the episode's first step, so the horizon is kept.
    """
    step_limit = None if task_format.memory else task_format.step_limit
    return 1 - 1 / max(min(horizon, (step_limit or inf) / 2), 10)


def _adjust_for_continuous_actions(
    defaults: Settings, task_format: TaskFormat, steps: int
) -> Settings:
    # With many action dimensions, a step supports more updates.
    has_few_actions = task_format.actions.create_zeros().size <= _MAX_SMALL_ACTION_SIZE
    steps_per_update = min(max(steps / 100_000, 2 if has_few_actions else 1), 4) * (
        1 + task_format.has_images
    )
    return replace(
        defaults,
        gamma=min(max(1 - 5 / (task_format.step_limit or inf), 0.95), 0.99),
        # Longer returns are more off-policy, but propagate values faster where updates are scarce.
        n_step=1 if steps_per_update == 1 else 3,
        cut_returns=False,
        cut_on_reward_change=False,
        cycle_penalty=0.0,
        gap_increase=0.0,
        priority_exponent=0.0,
        batch_size=128,
        steps_per_update=steps_per_update,
        learning_starts=_clip_value(steps // 25, min(steps // 4, 200), 5_000),
        replay_size=_clip_value(steps, 100_000, 1_000_000),
        learning_rate=1e-3,
        anneal_share=0.3,
        target_period=round(50 * steps_per_update),
        envs=_clip_value(steps // 12_500, 4, 16),
        critic_width=128 if steps < 50_000 else 256,
        critic_bins=101,
        twin_value="auto",
        actor_period=2,
        temperature=0.03,
        entropy_start=-0.5,
        entropy_end=-1.0,
        noise_memory=30.0,
    )


def adjust_for_hindsight(defaults: Settings) -> Settings:
    """Return `defaults` adjusted for relabelled transitions, which span one step."""
    # A transition's TD error depends on its goal, and rewards need not be searched for.
    return replace(defaults, n_step=1, priority_exponent=0.0, clues=0)


def adjust_for_warm_start(defaults: Settings, task_format: TaskFormat, steps: int) -> Settings:
    """Return `defaults` adjusted for a network that is initialised from a trained policy.

    That policy fills replay first, so the data has few bad actions. Large early updates would
    make the network forget their values.
    """
    settings = replace(
        defaults, learning_starts=max(defaults.learning_starts, min(steps // 25, 10_000)), clues=0
    )
    if task_format.is_continuous:
        return replace(
            settings,
            critic_warm_up=min(steps // 8, 10_000),
            actor_rate=defaults.actor_rate * 0.5,
            temperature=defaults.temperature / 3,
        )
    return replace(
        settings,
        learning_rate=defaults.learning_rate * (0.6 if task_format.has_images else 0.2),
        ramp_share=0.05,
        epsilon_start=min(defaults.epsilon_start, max(defaults.epsilon_end, 0.1)),
    )


def get_copied_critic_settings(critics: Mapping[str, Tensor], steps: int) -> dict[str, Any]:
    """Return the settings that change if the actor is copied together with its critics."""
    return get_critic_settings(critics) | {
        # Critics that have seen few steps of the new task would quickly mislead the actor.
        "learning_starts": _clip_value(steps // 30, min(steps // 4, 200), 2_000),
        "critic_warm_up": _clip_value(steps // 60, 1, 2_000),
        "actor_rate": 0.25,
        # Random linear policies would replace the copy until they find a reward themselves.
        "clues": 0,
    }


def adjust_for_dataset(defaults: Settings, step_count: int, steps: int) -> Settings:
    """Return `defaults` adjusted for a dataset of `step_count` transitions."""
    update_count = _clip_value(step_count // 4, 1_000, 20_000)
    return replace(defaults, pretraining_updates=update_count * (1 if steps else 2))


def create_fast_reservoir_settings(task_format: TaskFormat) -> ReservoirSettings:
    """Return reservoir settings: differences for real inputs, a long cycle for categorical ones."""
    is_categorical = all(entry.kind == "categories" for entry in task_format.inputs)
    return ReservoirSettings(
        units=512 if is_categorical else 32,
        connectivity="cycle" if is_categorical else "orthogonal",
        spectral_radius=0.9,
        leak=1.0,
        input_scale=0.3,
        bias_scale=0.0,
        state_gain=0.25 if is_categorical else 0.1,
        traces=2,
        sees_change=not is_categorical and not task_format.has_images,
        sees_action=True,
        sees_start=True,
        integrators=True,
        tape_length=128,
    )


RECIPES = {
    "fast": Recipe(create_fast_blueprint, create_fast_settings, create_fast_reservoir_settings),
    "paper": Recipe(create_paper_blueprint, create_paper_settings, create_paper_reservoir_settings),
}


def find_recipe(name: str) -> Recipe:
    """Return the recipe called `name`, or raise `UsageError`."""
    if not isinstance(name, str) or name not in RECIPES:
        raise create_unknown_name_error("recipe", name, RECIPES)
    return RECIPES[name]


def _clip_value(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))
