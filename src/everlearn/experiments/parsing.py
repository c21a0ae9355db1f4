"""Parses an experiment from a file, a preset or an env id, and applies the command's flags."""

import tomllib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from itertools import product
from math import prod
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import msgspec
from msgspec import Meta

from everlearn.agent.agent import Agent, TaskRequest
from everlearn.agent.loading import load
from everlearn.core.errors import UsageError, create_unknown_name_error, prefix_errors
from everlearn.core.settings import (
    NonNegativeInt,
    OptionGroups,
    PositiveInt,
    ReservoirSettings,
    Seed,
    Settings,
    flatten_settings,
    get_settings_group,
    validate_settings,
)
from everlearn.core.validation import get_field_types, validate_fields, validate_value
from everlearn.envs.registry import find_spec
from everlearn.envs.task import Task
from everlearn.experiments.directory import DEFAULT_SCORE, ScoreKind
from everlearn.experiments.experiment import Experiment, Variant
from everlearn.experiments.guidance import (
    GUIDANCE_KEYS,
    filter_guidance,
    parse_guidance,
    serialize_guidance,
)
from everlearn.experiments.literals import require_unambiguous_integers
from everlearn.experiments.presets import list_presets, read_preset
from everlearn.methods.registry import (
    DEFAULT_METHOD,
    find_method,
    get_method_name,
    get_option_groups,
    require_joint_learning,
)
from everlearn.training.recipes import RECIPES, find_recipe

MAX_FILE_BYTES = 1_000_000
MAX_SEEDS = 10_000
MAX_TASKS = 1_000
MAX_METHODS = 100
MAX_COMBINATIONS = 1_000
MAX_RUNS = 100_000

_DEFAULT_STEPS = 100_000
_TASK_KEYS = [*(entry.name for entry in fields(Task)), "steps", "settings", *GUIDANCE_KEYS]


@dataclass(frozen=True)
class CommandLineOverrides:
    """The values of the command's flags, which override the file."""

    methods: list[str] | None = None
    seeds: int | list[int] | None = None
    recipe: str | None = None
    steps: int | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    device: str = "auto"
    start: Path | None = None
    imports: list[str] = field(default_factory=list)
    checkpoint_every: float | None = None
    literals: Mapping[str, str] = field(default_factory=dict)
    """The values of `seeds` and `settings` as they were typed, by key."""


class _ExperimentFile(msgspec.Struct):
    tasks: Annotated[list[dict[str, Any]], Meta(max_length=MAX_TASKS)] = []
    methods: str | Annotated[list[str | dict[str, Any]], Meta(min_length=1)] = DEFAULT_METHOD
    seeds: int | list[int] = 1
    recipe: str = "fast"
    network: str | None = None
    episodes: Annotated[int, Meta(ge=1, le=10_000)] = 10
    population: Annotated[int, Meta(ge=0, le=4096)] = 0
    joint: bool = False
    score: ScoreKind = DEFAULT_SCORE
    settings: dict[str, Any] = {}
    sweep: dict[str, Any] = {}


class _MethodEntry(msgspec.Struct):
    name: Annotated[str, Meta(max_length=60)] = ""
    method: str = ""
    settings: dict[str, Any] = {}
    joint: bool | None = None


def read_experiment(source: str, flags: CommandLineOverrides) -> Experiment:
    """Parse the experiment that `source` names: a file, a preset or an env id."""
    table, literals = _read_table(source), _read_table(source, parse_float=str)
    _reject_misplaced_keys(table)
    file = _ExperimentFile(**validate_fields(_ExperimentFile, table, "key"))
    if not file.tasks:
        raise UsageError(f"{source} has no tasks. Add a [[tasks]] table with env and steps.")
    entries, recipe = _parse_method_entries(file, flags), flags.recipe or file.recipe
    earlier_tasks: list[str] = []
    if flags.start is not None:
        agent = load(flags.start, "cpu", imports=flags.imports)
        entries, recipe = _match_saved_agent(agent, entries, flags, table)
        earlier_tasks += agent.tasks
    find_recipe(recipe)
    # A setting of one method may appear in tables that the other methods read too.
    groups = get_option_groups(*(find_method(entry.method) for entry in entries))
    for values in (literals, flags.literals):
        require_unambiguous_integers(values, _collect_field_types(groups))
    requests = []
    for number, task_table in enumerate(file.tasks, start=1):
        requests.append(_parse_task_request(number, task_table, recipe, flags, earlier_tasks))
        earlier_tasks.append(requests[-1].name)
    if any(request.start_from is not None for request in requests):
        # --methods may select only the baseline of a file whose other method takes start_from.
        listed = _parse_method_entries(file, CommandLineOverrides()) if "methods" in table else []
        _require_start_from_method([*entries, *listed])

    seeds = _parse_seeds(file.seeds if flags.seeds is None else flags.seeds)
    flag_settings = _resolve_recipe_settings(flags.settings, recipe, groups)
    points = _expand_sweep(
        file.sweep, flag_settings, groups, runs_per_point=len(entries) * len(seeds)
    )
    common_settings = _resolve_recipe_settings(file.settings, recipe, groups)
    by_task: dict[str, dict[str, Any]] = {}
    for index, request in enumerate(requests):
        with prefix_errors(f"Task {index + 1}"):  # A revisit keeps the task's own earlier settings.
            name = request.name
            by_task[name] = by_task.get(name, {}) | _resolve_recipe_settings(
                request.settings, recipe, groups
            )
            requests[index] = request._replace(settings=by_task[name])
    if get_settings_group(points[0], "reservoir") and not any(
        t.get("memory") == "reservoir" for t in file.tasks
    ):
        raise UsageError('[sweep] varies the reservoir, but no task has memory = "reservoir".')

    variants = {}
    for entry in entries:
        method_settings = common_settings | _resolve_recipe_settings(entry.settings, recipe, groups)
        if joint := file.joint if entry.joint is None else entry.joint:
            require_joint_learning(find_method(entry.method))
            with prefix_errors(f"{entry.name!r} is joint, and so cannot revisit"):
                _reject_duplicates("task", (request.name for request in requests))
            if keys := [key for request in requests for key in serialize_guidance(request)]:
                raise UsageError(
                    f"{entry.name!r} is joint, and so cannot take {keys[0]}. Remove one of the two."
                )
        for point in points:
            variant_requests = [
                filter_guidance(request, entry.method)._replace(
                    settings=_filter_method_settings(
                        {**method_settings, **request.settings, **point, **flag_settings}, entry
                    )
                )
                for request in requests
            ]
            variant = Variant(
                entry.name,
                entry.method,
                _filter_method_settings(point, entry),
                variant_requests,
                joint,
            )
            variants[variant.label] = variant

    references = [entry.method for entry in entries] + [t.get("env", "") for t in file.tasks]
    return Experiment(
        variants=list(variants.values()),
        seeds=seeds,
        recipe=recipe,
        network=file.network,
        episodes=file.episodes,
        population=file.population,
        score=file.score,
        device=flags.device,
        start=flags.start,
        checkpoint_every=flags.checkpoint_every,
        imports=[*flags.imports, *(name for name in references if ":" in name)],
    )


def _collect_field_types(groups: OptionGroups) -> dict[str, Any]:
    structs: list[tuple[str, type]]
    structs = [("", _ExperimentFile), ("", Settings), ("reservoir.", ReservoirSettings)]
    structs += ((f"{name}.", struct) for name, struct in groups.items())
    types = {p + key: t for p, struct in structs for key, t in get_field_types(struct).items()}
    return get_type_hints(Task) | types | {"steps": int}


def _read_table(source: str, parse_float: Callable[[str], Any] = float) -> dict[str, Any]:
    path = Path(source).expanduser()
    if source in list_presets():
        return tomllib.loads(read_preset(source))
    if not path.is_file():
        if path.suffix.lower() in (".toml", ".yaml", ".yml", ".json", ".txt") or path.is_dir():
            raise create_unknown_name_error(
                "experiment file", source, map(str, path.parent.glob("*.toml"))
            )
        if ":" not in source:
            find_spec(source, other_names=list_presets())
        return {"tasks": [{"env": source, "steps": _DEFAULT_STEPS}]}
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UsageError(f"{source} is larger than the limit of {MAX_FILE_BYTES:,} bytes.")
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"), parse_float=parse_float)
    except UnicodeDecodeError:
        raise UsageError(f"{source} is not UTF-8 text. Save it with that encoding.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        hint = " Write a path with /, or in 'single quotes'." * (b"\\" in path.read_bytes())
        raise UsageError(f"{source} is not valid TOML: {error}.{hint}") from None


def _reject_misplaced_keys(table: Mapping[str, Any]) -> None:
    """Reject keys in the wrong table: in TOML, a key belongs to the last header above it."""
    if isinstance(table.get("tasks"), dict):
        raise UsageError("Write [[tasks]], with two brackets, above each task.")
    for key in table.keys() & set(_TASK_KEYS) - {"settings"}:
        raise UsageError(f"{key!r} belongs to a task. Move it under each [[tasks]].")
    tasks = table["tasks"] if isinstance(table.get("tasks"), list) else []
    for subtable in (*tasks, table.get("settings"), table.get("sweep")):
        for key in set(_ExperimentFile.__struct_fields__) - {"settings"}:
            if isinstance(subtable, dict) and key in subtable:
                raise UsageError(f"{key!r} belongs to the experiment. Move it above all [headers].")


def _parse_method_entries(file: _ExperimentFile, flags: CommandLineOverrides) -> list[_MethodEntry]:
    def parse_entry(value: str | dict[str, Any]) -> _MethodEntry:
        table = {"method": value} if isinstance(value, str) else value
        parsed = _MethodEntry(**validate_fields(_MethodEntry, table, "key of a method"))
        name, method = parsed.name or parsed.method, parsed.method or parsed.name
        return _MethodEntry(name, method, parsed.settings, parsed.joint)

    entries = list(
        map(parse_entry, [file.methods] if isinstance(file.methods, str) else file.methods)
    )
    if flags.methods is not None:
        entries_by_name = {entry.name: entry for entry in entries}
        entries = [entries_by_name.get(name) or parse_entry(name) for name in flags.methods]
    if not 1 <= len(entries) <= MAX_METHODS:
        raise UsageError(f"An experiment has from 1 to {MAX_METHODS} methods.")
    _reject_duplicates("method", (entry.name.lower() for entry in entries))
    return entries


def _require_start_from_method(entries: Sequence[_MethodEntry]) -> None:
    if not any(find_method(entry.method).accepts_start_from for entry in entries):
        raise UsageError(
            'No method of the experiment takes start_from. Add "grow" to methods, or name the '
            "task in teachers."
        )


def _match_saved_agent(
    agent: Agent, entries: list[_MethodEntry], flags: CommandLineOverrides, table: Mapping[str, Any]
) -> tuple[list[_MethodEntry], str]:
    """Return the saved agent's method and recipe, which the experiment cannot change."""
    method = get_method_name(type(agent.method))
    matching = [entry for entry in entries if find_method(entry.method) is type(agent.method)]
    has_other_methods = (
        matching != entries if flags.methods else "methods" in table and not matching
    )
    if has_other_methods or (flags.recipe or table.get("recipe", agent.recipe)) != agent.recipe:
        raise UsageError(
            f"{flags.start} has the method {method!r} and the recipe {agent.recipe!r}, which "
            "cannot change. Ask for those with --methods and --recipe, or name none."
        )
    return matching or [_MethodEntry(method, method)], agent.recipe


def _parse_task_request(
    number: int,
    table: dict[str, Any],
    recipe: str,
    flags: CommandLineOverrides,
    earlier_tasks: Collection[str],
) -> TaskRequest:
    with prefix_errors(f"Task {number}"):
        for key in table:
            if key not in _TASK_KEYS:
                hint = "Settings go under [settings], or in the task's own `settings` table."
                raise create_unknown_name_error("key", key, _TASK_KEYS, hint)
        guidance = parse_guidance(table, earlier_tasks)
        arguments = {key: value for key, value in table.items() if key not in GUIDANCE_KEYS}
        steps, settings = arguments.pop("steps", None), arguments.pop("settings", {})
        if isinstance(steps, dict):
            for key in steps:
                find_recipe(key)
            steps = steps.get(recipe)
        steps = steps if flags.steps is None else flags.steps
        if steps is None:
            raise UsageError(f"It needs steps, for example `steps = {_DEFAULT_STEPS:_}`.")
        steps = validate_value(
            "steps", steps, NonNegativeInt if "dataset" in table else PositiveInt
        )
        if "env" in arguments:
            return TaskRequest(Task(**arguments), steps, settings, **guidance)
        if arguments.keys() != {"name"}:
            raise UsageError(
                "It needs an env. A revisit has only name, steps, settings, teachers and dataset."
            )
        name = validate_value("name", arguments["name"], str)
        return TaskRequest(name, steps, settings, **guidance)


def _resolve_recipe_settings(
    table: Mapping[str, Any], recipe: str, groups: OptionGroups
) -> dict[str, Any]:
    """Validate a settings table. `paper.key` overrides `key` under that recipe only."""
    by_recipe: dict[str, dict[str, Any]] = {name: {} for name in ("", *RECIPES)}
    for key, value in flatten_settings(table).items():
        prefix, dot, rest = key.partition(".")
        scope, name = (prefix, rest) if dot and prefix in RECIPES else ("", key)
        by_recipe[scope] |= validate_settings({name: value}, groups)
    return by_recipe[""] | by_recipe[recipe]


def _filter_method_settings(settings: Mapping[str, Any], entry: _MethodEntry) -> dict[str, Any]:
    """Return `settings` without the options of other methods."""
    prefixes = ("", "reservoir", find_method(entry.method).name)
    return {key: value for key, value in settings.items() if key.rpartition(".")[0] in prefixes}


def _expand_sweep(
    sweep: Mapping[str, Any],
    flag_settings: Mapping[str, Any],
    groups: OptionGroups,
    runs_per_point: int,
) -> list[dict[str, Any]]:
    """Return every combination of the swept values, except settings that a flag sets."""
    axes = {}
    with prefix_errors("[sweep]"):
        for key, values in flatten_settings(sweep).items():
            if not isinstance(values, list) or not 1 <= len(values) <= MAX_COMBINATIONS:
                raise UsageError(f"{key} needs a list of 1 to {MAX_COMBINATIONS:,} values.")
            if any(isinstance(value, list | dict) for value in values):  # Values name directories.
                raise UsageError(f"{key} cannot be swept over lists. Use labelled methods instead.")
            axes[key] = [validate_settings({key: value}, groups)[key] for value in values]
            _reject_duplicates(f"value of {key}", axes[key])
    axes = {key: values for key, values in axes.items() if key not in flag_settings}
    combinations = prod(map(len, axes.values()))
    if combinations > MAX_COMBINATIONS or combinations * runs_per_point > MAX_RUNS:
        raise UsageError(
            f"That makes {combinations:,} combinations and {combinations * runs_per_point:,} runs. "
            f"The limits are {MAX_COMBINATIONS:,} and {MAX_RUNS:,}."
        )
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def _parse_seeds(seeds: int | list[int]) -> list[int]:
    seeds = validate_value("seeds", seeds, int | list[int])
    count = len(seeds) if isinstance(seeds, list) else seeds
    if not 1 <= count <= MAX_SEEDS:
        raise UsageError(f"seeds must be a count from 1 to {MAX_SEEDS:,}, or a list of seeds.")
    if not isinstance(seeds, list):
        return list(range(seeds))
    _reject_duplicates("seed", seeds)
    return [validate_value("seed", seed, Seed) for seed in seeds]


def _reject_duplicates(noun: str, names: Iterable[object]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise UsageError(f"The {noun} {name!r} is listed {count} times. List each one once.")
