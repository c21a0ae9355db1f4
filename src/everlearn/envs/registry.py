"""Resolving env ids, and classifying them by suite."""

import inspect
import re
from collections.abc import Iterable
from functools import cache

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from everlearn.core.errors import UsageError, create_unknown_name_error
from everlearn.core.imports import format_reference, import_module

SUITE_PACKAGES = ("ale_py", "everlearn", "gymnasium", "metaworld", "minatar", "minigrid", "popgym")
_SUITE_ID_PREFIXES = ("babyai", "meta-world", "metaworld", "minatar", "minigrid", "popgym")


def find_spec(env_id: str, other_names: Iterable[str] = ()) -> EnvSpec:
    """Return the spec of `Id-v0` or `module:Id-v0`. Errors also suggest from `other_names`."""
    module, _, name = env_id.rpartition(":")
    if module:
        import_module(module)
    if name not in gym.registry:
        _register_suite(name)
    if name not in gym.registry:
        hint = "If a package registers it, write the id as package:Id-v0."
        raise create_unknown_name_error("env", name, [*other_names, *gym.registry], hint)
    return gym.registry[name]


def is_atari(spec: EnvSpec) -> bool:
    """Return whether the Arcade Learning Environment runs this env."""
    return spec.entry_point == "ale_py.env:AtariEnv"


def get_atari_game(env: object) -> str | None:
    """Return the game of a registered Atari id, without importing anything; else None."""
    spec = gym.registry.get(env) if isinstance(env, str) else None
    return spec.kwargs.get("game") if spec and is_atari(spec) else None


def has_suite_entry_point(spec: EnvSpec) -> bool:
    """Return whether Gymnasium or a supported suite implements the env, under any id."""
    return re.split("[.:]", _get_entry_point_name(spec))[0] in SUITE_PACKAGES


def is_builtin(spec: EnvSpec) -> bool:
    """Return whether Gymnasium or a supported suite registered the id, not the user."""
    if is_atari(spec):
        game = str(spec.kwargs.get("game")).title().replace("_", "")
        return bool(re.fullmatch(rf"ALE/{game}-v5|{game}(NoFrameskip)?-v[04]", spec.id))
    return has_suite_entry_point(spec) and (
        is_gymnasium_id(spec.id) or spec.id.lower().startswith(_SUITE_ID_PREFIXES)
    )


@cache
def is_gymnasium_id(env_id: str) -> bool:
    """Return whether Gymnasium itself registers `env_id`, which the registry does not record."""
    return f'id="{env_id}"' in inspect.getsource(gym.envs)


def is_minatar(spec: EnvSpec) -> bool:
    """Return whether `spec` is one of MinAtar's games."""
    return str(spec.entry_point).startswith("minatar.")


def allows_many_instances(spec: EnvSpec) -> bool:
    """Return whether the env's suite supports concurrent instances."""
    return str(spec.entry_point).startswith(("gymnasium.envs.", "ale_py.", "minatar."))


def _get_entry_point_name(spec: EnvSpec) -> str:
    entry_point = spec.entry_point
    return entry_point if isinstance(entry_point, str) else format_reference(entry_point)


def _register_suite(name: str) -> None:
    """Register the suite of the id `name`, so that experiment files need no import."""
    import ale_py  # noqa: F401  (its ids have no common prefix)

    try:
        if name.lower().startswith("minatar"):
            import minatar.gym

            if "MinAtar/Breakout-v1" not in gym.registry:
                minatar.gym.register_envs()
        elif name.lower().startswith("popgym"):
            import popgym  # noqa: F401
        elif name.lower().startswith(("minigrid", "babyai")):
            import minigrid  # noqa: F401
        elif name.lower().startswith("metaworld") and "Metaworld/push-v3" not in gym.registry:
            from everlearn.envs import metaworld_tasks

            metaworld_tasks.register_envs()
    except ImportError as error:
        raise UsageError(f"{name!r} needs another package: pip install {error.name}") from None
