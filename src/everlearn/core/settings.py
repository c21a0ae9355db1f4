"""The settings of one stage. A recipe provides the defaults, and users override them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from everlearn.core.errors import UsageError, create_unknown_name_error
from everlearn.core.foreign_settings import FOREIGN_SETTING_HINTS
from everlearn.core.validation import get_field_types, validate_fields

UnitInterval = Annotated[float, Meta(ge=0, le=1)]
NonNegativeInt = Annotated[int, Meta(ge=0, le=10**12)]
PositiveInt = Annotated[int, Meta(ge=1, le=10**12)]
Seed = Annotated[int, Meta(ge=0, le=2**32 - 1)]
Entropy = Annotated[float, Meta(ge=-10, le=0.6)]
OptionGroups = Mapping[str, type[msgspec.Struct]]
"""The structs behind settings named `group.key`, by group."""


@dataclass(frozen=True, kw_only=True)
class ReplaySettings:
    """The replay buffer and its n-step returns."""

    gamma: UnitInterval
    n_step: Annotated[int, Meta(ge=1, le=1000)]
    replay_size: PositiveInt
    priority_exponent: UnitInterval = 0.0
    continuation_megabytes: NonNegativeInt = 0
    hindsight_share: UnitInterval = 0.0
    cycle_penalty: UnitInterval = 0.0


@dataclass(frozen=True, kw_only=True)
class ScalingSettings(ReplaySettings):
    """Observation normalisation and reward scaling."""

    observation_scaling: Literal["fitted", "bounds"]
    reward_scaling: Literal["fitted", "clip", "none"]
    termination_reward: float | None = None
    scaling_share: UnitInterval = 0.0
    compress_outliers: bool = False


@dataclass(frozen=True, kw_only=True)
class ExplorationSettings:
    """Exploration in each of a seed's `envs` envs."""

    envs: Annotated[int, Meta(ge=1, le=1024)]
    epsilon_start: UnitInterval
    epsilon_end: UnitInterval
    epsilon_steps: NonNegativeInt
    longest_hold: PositiveInt
    epsilon_episodes: NonNegativeInt = 0
    loop_epsilon: UnitInterval = 0.0
    cut_returns: bool = False
    cut_on_reward_change: bool = False
    clues: NonNegativeInt = 0
    noise_memory: Annotated[float, Meta(ge=0, le=10**6)] = 0.0


@dataclass(frozen=True, kw_only=True)
class UpdateSettings:
    """The schedule of gradient steps, and their optimiser."""

    batch_size: Annotated[int, Meta(ge=1, le=65536)]
    steps_per_update: Annotated[float, Meta(ge=0.001)]
    learning_starts: NonNegativeInt
    optimizer: Literal["adam", "amsgrad", "rmsprop"]
    learning_rate: Annotated[float, Meta(ge=0, le=10)]
    anneal_share: UnitInterval
    ramp_share: UnitInterval = 0.0


@dataclass(frozen=True, kw_only=True)
class AlgorithmSettings(UpdateSettings):
    """The TD loss and the target network."""

    loss: Literal["huber", "squared"]
    target_update: Literal["copy", "average"]
    target_period: PositiveInt
    target_episodes: NonNegativeInt = 0


@dataclass(frozen=True, kw_only=True)
class DQNSettings(AlgorithmSettings):
    """Double DQN."""

    gap_increase: Annotated[float, Meta(ge=0, lt=1)] = 0.0


@dataclass(frozen=True, kw_only=True)
class SACSettings(AlgorithmSettings):
    """Soft actor-critic."""

    critic_width: Annotated[int, Meta(ge=1, le=8192)] = 256
    critic_bins: Annotated[int, Meta(ge=1, le=1024)] = 1
    twin_value: Literal["minimum", "mean", "auto"] = "minimum"
    critic_warm_up: NonNegativeInt = 0
    store_critics: bool = False
    actor_period: PositiveInt = 1
    actor_rate: Annotated[float, Meta(ge=0, le=100)] = 1.0
    temperature: Annotated[float, Meta(gt=0, le=50)] = 0.1
    entropy_start: Entropy = -1.0
    entropy_end: Entropy = -1.0


@dataclass(frozen=True, kw_only=True)
class GuidanceSettings:
    """Learning from teachers and datasets."""

    teacher_share: Annotated[float, Meta(ge=0, le=0.9)] = 0.5
    dataset_share: Annotated[float, Meta(ge=0, le=0.9)] = 0.5
    imitation_weight: Annotated[float, Meta(ge=0, le=10**4)] = 1.0
    pretraining_updates: NonNegativeInt = 0


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """Evaluation, early stopping and hardware."""

    eval_every: NonNegativeInt
    eval_episodes: Annotated[int, Meta(ge=1, le=10_000)]
    max_episodes: NonNegativeInt = 0
    stop_when_solved: bool = False
    restore_best: bool = False
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    cores: Annotated[int, Meta(ge=0, le=1024)] = 0


@dataclass(frozen=True, kw_only=True)
class Settings(
    RunSettings, GuidanceSettings, SACSettings, DQNSettings, ExplorationSettings, ScalingSettings
):
    """All groups under flat keys. A component declares the group that it reads.

    Every period and schedule counts env steps, summed over envs. See docs/settings.md.
    """


class ReservoirSettings(msgspec.Struct, frozen=True, kw_only=True):
    """The settings named `reservoir.*`. See docs/memory.md."""

    units: Annotated[int, Meta(ge=1, le=8192)]
    connectivity: Annotated[float, Meta(gt=0, le=1)] | Literal["orthogonal", "cycle"]
    spectral_radius: Annotated[float, Meta(ge=0, le=100)]
    leak: Annotated[float, Meta(gt=0, le=1)]
    input_scale: Annotated[float, Meta(ge=0, le=1000)]
    bias_scale: Annotated[float, Meta(ge=0, le=1000)]
    state_gain: Annotated[float, Meta(ge=0, le=1000)]
    traces: Annotated[int, Meta(ge=0, le=6)]
    sees_change: bool
    sees_action: bool
    sees_reward: bool = False
    sees_start: bool = False
    integrators: bool = False
    tape_length: Annotated[int, Meta(ge=0, le=4096)] = 0
    readout: Literal["multilayer", "linear"] = "multilayer"

    @property
    def structure_key(self) -> tuple[Any, ...]:
        """The settings that reservoirs must have in common to run as one batch."""
        names = (name for name in self.__struct_fields__ if name not in RESERVOIR_WEIGHT_SETTINGS)
        return tuple(getattr(self, name) for name in names)


RESERVOIR_WEIGHT_SETTINGS = frozenset(
    {"connectivity", "spectral_radius", "leak", "input_scale", "bias_scale", "state_gain"}
)
"""The settings that change a reservoir's weight values but not its shapes."""


def flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested tables with dotted keys. TOML reads an unquoted `a.b = 1` as `{a: {b: 1}}`."""
    if not isinstance(settings, Mapping):
        raise UsageError(f"Settings must be a table of names and values, not {settings!r}.")
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        name = f"{prefix}{key}"
        flat |= flatten_settings(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return flat


def validate_settings(settings: Mapping[str, Any], groups: OptionGroups) -> dict[str, Any]:
    """Return a user's settings, flattened and type-checked. `groups` are the methods' options."""
    structs: dict[str, type] = {"": Settings, "reservoir.": ReservoirSettings}
    structs |= {f"{name}.": struct for name, struct in groups.items()}
    valid_names = [
        prefix + key for prefix, struct in structs.items() for key in get_field_types(struct)
    ]
    validated = {}
    for name, value in flatten_settings(settings).items():
        if name not in valid_names:
            if hint := FOREIGN_SETTING_HINTS.get(name.partition(".")[0]):
                raise UsageError(f"Unknown setting {name!r}. {hint}")
            raise create_unknown_name_error("setting", name, valid_names)
        key = name.rpartition(".")[2]
        prefix = name.removesuffix(key)
        validated[name] = validate_fields(structs[prefix], {key: value}, "setting", prefix)[key]
    return validated


def get_settings_group(settings: Mapping[str, Any], group: str = "") -> dict[str, Any]:
    """Return the settings named `group.key` by key, or the ungrouped ones if `group` is empty."""
    split = ((name.rpartition("."), value) for name, value in settings.items())
    return {key: value for (prefix, _, key), value in split if prefix == group}
