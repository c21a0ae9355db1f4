"""Resolves and validates a stage's configuration before its first step."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import msgspec
from torch import Tensor

from everlearn.algorithms.critics import get_critic_settings, get_required_critic_settings
from everlearn.backend import devices
from everlearn.core.errors import UsageError, UsageWarning, prefix_errors
from everlearn.core.formats import TaskFormat
from everlearn.core.settings import (
    NonNegativeInt,
    PositiveInt,
    ReservoirSettings,
    Settings,
    get_settings_group,
    validate_settings,
)
from everlearn.core.validation import validate_value
from everlearn.envs.external import ExternalTask
from everlearn.envs.task import Task
from everlearn.envs.vector_batch import choose_env_count
from everlearn.methods.base import Lesson, Method
from everlearn.methods.registry import get_option_groups
from everlearn.networks.base_models import create_linear_blueprint
from everlearn.networks.blueprint import BaseModel, Layout
from everlearn.policies.memory import MemoryShape
from everlearn.policies.preprocessor import Preprocessor, get_network_format
from everlearn.replay.buffer import ReplayBuffer
from everlearn.replay.hindsight import describe_hindsight_fields
from everlearn.training.continuation import Continuation, TrainingState, advance_schedules
from everlearn.training.guidance import Guidance
from everlearn.training.layouts import create_layout
from everlearn.training.recipes import (
    adjust_for_dataset,
    adjust_for_hindsight,
    adjust_for_warm_start,
    find_recipe,
)

_NO_GUIDANCE = Guidance()
_EXTERNAL_SETTINGS = {"envs": 1, "eval_every": 0}


class PreviousTaskConfig(NamedTuple):
    """The configuration that a revisit inherits from the task's earlier stages."""

    layout: Layout
    preprocessor: Preprocessor
    overrides: dict[str, Any]
    algorithm_state: Mapping[str, Tensor]
    continuation: Continuation | None


@dataclass(frozen=True)
class StageConfig:
    """The validated configuration of one stage."""

    task: Task
    lesson: Lesson
    settings: Settings
    warm_start_settings: Settings
    """The settings for a network that is initialised from a trained policy."""
    reservoir: ReservoirSettings | None
    overrides: dict[str, Any]
    """The user's settings, from this stage and the task's earlier stages."""
    is_new: bool
    algorithm_state: Mapping[str, Tensor]
    """The task's stored critics and temperature, if it has any."""
    continuation: Continuation | None
    """What the previous call has left, if this stage continues it."""
    guidance: Guidance

    @property
    def previous_state(self) -> TrainingState | None:
        """The training state to start from, if the stage continues a call."""
        return self.continuation.state if self.continuation else None

    @property
    def replay_bytes(self) -> int:
        """The memory use of the stage's full replay buffer, and of the copy that is retained."""
        inputs = self.task.format.observed
        if self.reservoir:
            inputs += MemoryShape(self.task.format, self.reservoir).stored_inputs
        size = ReplayBuffer.estimate_bytes(
            inputs, self.task.format.actions, self.settings.replay_size
        )
        if self.settings.hindsight_share:
            dtypes = describe_hindsight_fields(self.task.format).values()
            size += self.settings.replay_size * sum(dtype.itemsize for dtype in dtypes)
        return size + min(size, self.settings.continuation_megabytes * 10**6)

    @property
    def is_external(self) -> bool:
        """Whether the user steps the env, so that there is none for rollouts or evaluation."""
        return isinstance(self.task, ExternalTask)

    @property
    def is_single_instance(self) -> bool:
        """Whether at most one env of the task may be open at a time."""
        return is_single_instance(self.task, self.overrides)

    @property
    def is_warm_revisit(self) -> bool:
        """Whether a trained actor starts with empty replay, on which its critics must settle."""
        return self.task.format.is_continuous and not self.is_new

    def get_flat_settings(self, settings: Settings, method_prefix: str) -> dict[str, object]:
        """Return `settings` with the reservoir's and the method's options, under dotted keys."""
        groups = {"reservoir.": self.reservoir, f"{method_prefix}.": self.lesson.options}
        return asdict(settings) | {
            prefix + key: value
            for prefix, group in groups.items()
            if group is not None
            for key, value in msgspec.structs.asdict(group).items()
        }


def resolve_stage_config(
    task: Task,
    steps: int,
    overrides: Mapping[str, Any],
    *,
    recipe: str,
    method: type[Method],
    basis: BaseModel | PreviousTaskConfig,
    guidance: Guidance = _NO_GUIDANCE,
) -> StageConfig:
    """Apply `overrides` to the recipe's defaults, and validate the result.

    `basis` is the base model for a new task, or the inherited configuration for a revisit.
    """
    task_format = task.format
    with prefix_errors(f"Task {task.name!r}"):
        steps = validate_value("steps", steps, NonNegativeInt if guidance.dataset else PositiveInt)
        if guidance.teachers and not steps:
            raise UsageError("teachers need env steps. Pass more than steps=0, or no teachers.")
        merged_overrides = validate_settings(overrides, get_option_groups(method))
        required_values = _get_required_settings(task, merged_overrides)
        defaults = find_recipe(recipe).settings(task_format, steps or guidance.dataset_step_count)
        defaults = replace(defaults, envs=choose_env_count(task, steps, defaults.envs))
        if guidance.dataset:
            defaults = adjust_for_dataset(defaults, guidance.dataset_step_count, steps)
        algorithm_state: Mapping[str, Tensor] = {}
        continuation = None
        if isinstance(basis, PreviousTaskConfig):
            reservoir = basis.preprocessor.memory.settings if basis.preprocessor.memory else None
            previous_settings = replace(defaults, **get_settings_group(basis.overrides))
            _require_unchanged(merged_overrides, previous_settings, reservoir)
            merged_overrides, layout = basis.overrides | merged_overrides, basis.layout
            algorithm_state, continuation = basis.algorithm_state, basis.continuation
            continuation = continuation if steps else None
            defaults = replace(defaults, clues=0)  # The trained policy explores better.
        else:
            reservoir, base_model = None, basis
            if task_format.memory:
                reservoir = find_recipe(recipe).reservoir(task_format)
                reservoir = msgspec.structs.replace(
                    reservoir, **get_settings_group(merged_overrides, "reservoir")
                )
            if reservoir and reservoir.readout == "linear":
                if task_format.has_images:
                    raise UsageError("A linear readout cannot take images. Use the multilayer one.")
                base_model = create_linear_blueprint
            fitted = (
                merged_overrides.get("observation_scaling", defaults.observation_scaling)
                == "fitted"
            )
            layout = create_layout(get_network_format(task_format, fitted, reservoir), base_model)
        method_values = {"store_critics": True} if method.shares_critics else {}
        if task_format.is_continuous:
            scaling = merged_overrides.get("reward_scaling", defaults.reward_scaling)
            required_values = required_values | _resolve_critic_settings(scaling, merged_overrides)
        explicit_values = method_values | merged_overrides | required_values
        fixed_values = get_critic_settings(algorithm_state) | explicit_values
        settings = _apply_overrides(defaults, fixed_values, steps)
        if not (steps or settings.pretraining_updates):
            raise UsageError("With steps=0, pretraining_updates must be at least 1.")
        if settings.hindsight_share:
            _require_relabelable_goals(task_format)
        warm_defaults = adjust_for_warm_start(defaults, task_format, steps)
        warm_start_settings = _apply_overrides(warm_defaults, fixed_values, steps)
        if continuation:
            # Defaults such as those of `gamma` and `critic_width` depend on the budget.
            fixed_values = continuation.fixed_settings | explicit_values
            continued_settings = _continue_settings(
                task_format, recipe, fixed_values, steps, continuation
            )
            if continuation.is_compatible(continued_settings):
                settings = warm_start_settings = replace(
                    continued_settings, pretraining_updates=settings.pretraining_updates
                )
            else:
                continuation = None
        option_overrides = get_settings_group(merged_overrides, method.name) if method.name else {}
        options = method.Options(**method.default_options(recipe, steps) | option_overrides)
        lesson = Lesson(
            task.name,
            layout,
            steps,
            options,
            is_continuation=bool(continuation),
            start_from=guidance.start_from,
            same_env_tasks=guidance.same_env_tasks,
            teacher_tasks=guidance.teacher_tasks,
        )
        is_new = not isinstance(basis, PreviousTaskConfig)
        config = StageConfig(
            task,
            lesson,
            settings,
            warm_start_settings,
            reservoir,
            merged_overrides,
            is_new,
            algorithm_state,
            continuation,
            guidance,
        )
        require_replay_memory([config])
    _require_no_running_statistics(task)
    if not guidance.dataset:
        warn_if_no_updates(task.name, steps, settings)
    return config


def warn_if_no_updates(task: str, steps: int, settings: Settings) -> None:
    """Warn if `steps` does not exceed `learning_starts`."""
    if steps <= settings.learning_starts:
        warnings.warn(
            f"Task {task!r} will learn nothing: its {steps:,} steps end before "
            f"learning_starts ({settings.learning_starts:,}).",
            UsageWarning,
            stacklevel=1,
        )


def is_single_instance(task: Task, overrides: Mapping[str, Any]) -> bool:
    """Return whether the user set `envs` to one for an env that may allow only one instance."""
    return overrides.get("envs") == 1 and not task.allows_many_instances


def require_replay_memory(configs: Sequence[StageConfig]) -> None:
    """Raise `UsageError` if the stages' replay buffers do not fit in memory together."""
    required_bytes, available_bytes = (
        sum(config.replay_bytes for config in configs),
        devices.get_available_memory(),
    )
    if required_bytes > available_bytes:
        raise UsageError(
            f"Replay of {sum(config.settings.replay_size for config in configs):,} steps needs "
            f"{required_bytes / 1e9:,.1f} GB of memory, and "
            f"{available_bytes / 1e9:,.1f} GB is free. Lower replay_size."
        )


def _get_required_settings(task: Task, overrides: Mapping[str, Any]) -> dict[str, int]:
    """Return the settings that hold for this stage alone, whatever earlier visits have set."""
    required_values = _EXTERNAL_SETTINGS if isinstance(task, ExternalTask) else {}
    if key := find_conflict(overrides, required_values):
        raise UsageError(
            f"create_trainer needs {key} = {required_values[key]}, because it has only the env "
            "that you step. Remove the setting."
        )
    return required_values


def _resolve_critic_settings(reward_scaling: str, overrides: Mapping[str, Any]) -> dict[str, int]:
    """Return the settings that `reward_scaling` forces, or raise if `overrides` contradict them."""
    required_values = get_required_critic_settings(reward_scaling)
    if key := find_conflict(overrides, required_values):
        raise UsageError(
            f"reward_scaling = {reward_scaling!r} needs {key} = {required_values[key]}, because "
            "unscaled values can exceed the range of a histogram critic. Remove one of the two "
            "settings."
        )
    return required_values


def find_conflict(overrides: Mapping[str, Any], values: Mapping[str, Any]) -> str | None:
    """Return the first key of `values` that `overrides` sets to another value."""
    return next((key for key, value in values.items() if overrides.get(key, value) != value), None)


def _require_no_running_statistics(task: Task) -> None:
    if wrapper := task.traits.normalizing_wrapper:
        raise UsageError(
            f"Task {task.name!r}: the wrapper {wrapper} keeps running statistics for "
            "normalisation. They differ in every env instance and are not saved with the agent, "
            "so scores would be wrong. Remove the wrapper: everlearn normalises observations and "
            "rewards itself. Or freeze its statistics: update_running_mean = False, or "
            "training = False for VecNormalize."
        )


def _require_relabelable_goals(task_format: TaskFormat) -> None:
    if task_format.memory:
        raise UsageError(
            "hindsight_share cannot be used with reservoir memory, whose stored states depend on "
            "the original goal. Remove the setting or the memory."
        )
    if not task_format.goal_conditioned:
        raise UsageError(
            "hindsight_share needs compute_reward(achieved_goal, desired_goal, info) on the env, "
            "and a Dict observation with achieved_goal and desired_goal of equal shape. Neither "
            "observe nor a wrapper may drop or transform these keys. Provide them, or remove the "
            "setting."
        )


def _apply_overrides(defaults: Settings, overrides: Mapping[str, Any], steps: int) -> Settings:
    if "epsilon_steps" in overrides:  # A schedule in steps replaces one in episodes.
        defaults = replace(defaults, epsilon_episodes=0)
    if overrides.keys() & {"epsilon_start", "epsilon_end"}:  # The user controls exploration.
        defaults = replace(defaults, clues=0, loop_epsilon=0.0)
    if "target_period" in overrides:
        defaults = replace(defaults, target_episodes=0)
    if overrides.get("hindsight_share", defaults.hindsight_share):
        defaults = adjust_for_hindsight(defaults)
    settings = replace(defaults, **get_settings_group(overrides))
    return replace(
        settings,
        replay_size=min(settings.replay_size, steps or 1),
        envs=min(settings.envs, steps or 1),
        cores=settings.cores or devices.count_available_cores(),
    )


def _continue_settings(
    task_format: TaskFormat,
    recipe: str,
    overrides: Mapping[str, Any],
    steps: int,
    continuation: Continuation,
) -> Settings:
    """Return the settings of one stage as long as all consecutive calls, for its last `steps`."""
    total_steps = continuation.step_count + steps
    defaults = find_recipe(recipe).settings(task_format, total_steps)
    if continuation.is_warm:
        defaults = adjust_for_warm_start(defaults, task_format, total_steps)
    # Each call starts new episodes, and every env must reach their later part.
    episode_length = continuation.episode_length or task_format.step_limit or steps
    defaults = replace(
        defaults,
        envs=min(defaults.envs, max(steps // episode_length, 1)),
        eval_every=find_recipe(recipe).settings(task_format, steps).eval_every,
    )
    settings = _apply_overrides(defaults, overrides, total_steps)
    settings = replace(settings, envs=min(settings.envs, steps))
    return advance_schedules(settings, continuation.step_count, steps)


def _require_unchanged(
    overrides: Mapping[str, Any], previous_settings: Settings, reservoir: ReservoirSettings | None
) -> None:
    """Reject changes to the scaling and memory settings that stored weights depend on."""
    fixed_values = {
        key: getattr(previous_settings, key) for key in ("observation_scaling", "reward_scaling")
    }
    if reservoir:
        fixed_values |= {f"reservoir.{k}": v for k, v in msgspec.structs.asdict(reservoir).items()}
    if key := find_conflict(overrides, fixed_values):
        raise UsageError(
            f"A revisit cannot change {key} from {fixed_values[key]!r}. Use a new task name."
        )
