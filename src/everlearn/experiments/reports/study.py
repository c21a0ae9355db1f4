"""Comparable runs, read from one or more output directories."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf
from os.path import commonpath
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from everlearn.core.errors import UsageError
from everlearn.experiments.directory import (
    ExperimentDirectory,
    RunResult,
    StageResult,
    get_task_definition,
    group_by_label,
)
from everlearn.experiments.metrics import Metrics, compute_metrics

MAX_FEATURED_VARIANTS = 10
"""More variants than this are indistinguishable in one figure."""


class StageKey(NamedTuple):
    """Identifies a stage across variants, whose stage order may differ if they are joint."""

    task: str
    occurrence: int

    def __str__(self) -> str:
        return self.task if self.occurrence == 1 else f"{self.task} (visit {self.occurrence})"


def index_stages(run: RunResult) -> dict[StageKey, StageResult]:
    """Return the run's stages by key, in order."""
    occurrences: Counter[str] = Counter()
    stages = {}
    for stage in run.stages:
        occurrences[stage.task] += 1
        stages[StageKey(stage.task, occurrences[stage.task])] = stage
    return stages


@dataclass(frozen=True)
class Study:
    """Runs on the same tasks, and their metrics."""

    title: str
    runs: Sequence[RunResult]
    metrics: Metrics

    @cached_property
    def variants(self) -> dict[str, list[RunResult]]:
        """The runs of each label."""
        return group_by_label(self.runs)

    @cached_property
    def stages_by_key(self) -> dict[StageKey, dict[str, list[StageResult]]]:
        """For each stage key, the stages of each label that has finished it."""
        stages_by_key: dict[StageKey, dict[str, list[StageResult]]] = {}
        for run in self.runs:
            label = run.label
            for key, stage in index_stages(run).items():
                stages_by_key.setdefault(key, {}).setdefault(label, []).append(stage)
        return stages_by_key

    @cached_property
    def featured_labels(self) -> list[str]:
        """The labels that figures show: all of them, or else each method's best."""
        if len(self.variants) <= MAX_FEATURED_VARIANTS:
            return list(self.variants)
        best: dict[str, str] = {}
        for label in sorted(self.variants, key=self._get_final_performance, reverse=True):
            best.setdefault(self.variants[label][0].method, label)
        return list(best.values())[:MAX_FEATURED_VARIANTS]

    def _get_final_performance(self, label: str) -> float:
        variant = self.metrics.variants.get(label)
        return variant.final_performance.value if variant and variant.final_performance else -inf


def read_studies(paths: Sequence[Path]) -> list[Study]:
    """Return one study per task sequence. Training may be in progress in `paths`."""
    runs_by_directory = {path.resolve(): _read_runs(path) for path in paths}
    parent = commonpath([path.parent for path in runs_by_directory])
    groups: list[dict[str, list[RunResult]]] = []
    for path, runs in runs_by_directory.items():
        group = next(
            (g for g in groups if all(_have_same_tasks(runs, r) for r in g.values())), None
        )
        if group is None:
            groups.append(group := {})
        group[path.relative_to(parent).as_posix()] = runs
    return [_merge_into_study(group) for group in groups]


def _read_runs(path: Path) -> list[RunResult]:
    if not path.is_dir():
        raise UsageError(f"{path} is not a directory. Pass the --out directory of everlearn train.")
    directory = ExperimentDirectory(path)
    runs = directory.read_all_runs(directory.read_labels())
    if not any(run.stages for run in runs):
        raise UsageError(
            f"{path} holds no run that has finished a task. Pass the --out directory of "
            "everlearn train, or wait for its first task to end."
        )
    return runs


def _have_same_tasks(runs: Sequence[RunResult], others: Sequence[RunResult]) -> bool:
    """Return whether one task sequence is a prefix of the other, and `score` is equal."""
    return len({run.score for run in (*runs, *others) if run.stages}) == 1 and all(
        a == b
        for a, b in zip(_list_task_definitions(runs), _list_task_definitions(others), strict=False)
    )


def _list_task_definitions(runs: Sequence[RunResult]) -> list[dict[str, Any]]:
    longest = max(runs, key=lambda run: len(run.stages))
    return [
        get_task_definition(s.request)
        for key, s in index_stages(longest).items()
        if key.occurrence == 1
    ]


def _merge_into_study(runs_by_directory: dict[str, list[RunResult]]) -> Study:
    """Pool the seeds of equal variants. If labels conflict, prefix all by directory."""
    variants = group_by_label(
        run for runs in runs_by_directory.values() for run in runs if run.stages
    )
    if not all(map(_is_one_variant, variants.values())):
        runs_by_directory = {
            name: [msgspec.structs.replace(run, method=f"{name}: {run.method}") for run in runs]
            for name, runs in runs_by_directory.items()
        }
    records = [run for directory_runs in runs_by_directory.values() for run in directory_runs]
    runs = [run for run in records if run.stages]
    # A seed without stages in one directory is not missing if another directory has its results.
    run_keys = {(run.label, run.seed) for run in runs}
    missing = {(r.label, r.seed): r for r in records if (r.label, r.seed) not in run_keys}
    origins = {
        run.label: name
        for name, directory_runs in runs_by_directory.items()
        for run in directory_runs
        if run.stages
    }
    return Study(
        ", ".join(runs_by_directory), runs, compute_metrics([*runs, *missing.values()], origins)
    )


def _is_one_variant(runs: Sequence[RunResult]) -> bool:
    longest = max(runs, key=lambda run: len(run.stages))
    return len({run.seed for run in runs}) == len(runs) and all(
        _agree_on_shared_keys(run.request, longest.request)
        and all(a.request == b.request for a, b in zip(run.stages, longest.stages, strict=False))
        and all(
            _agree_on_shared_keys(digests, longest.code_digests.get(python_version, {}))
            for python_version, digests in run.code_digests.items()
        )
        for run in runs
    )


def _agree_on_shared_keys(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Compare the shared keys only, as records of other everlearn versions have others."""
    return all(first[key] == second[key] for key in first.keys() & second.keys())
