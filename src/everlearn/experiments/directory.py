"""The output directory of an experiment. See docs/formats.md."""

import hashlib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, NamedTuple, final
from urllib.parse import quote, unquote

import msgspec

from everlearn.core.errors import RunError, UsageError
from everlearn.core.files import (
    acquire_file_lock,
    create_directory,
    read_versioned_json,
    write_json,
)
from everlearn.core.results import Stage
from everlearn.envs.identity.redaction import normalize_definition
from everlearn.experiments.diagnostics import MAX_STORED_POINTS, downsample_metrics

RUN_FORMAT = 1
# No label has a dot in its directory name, unless a digit or a setting follows it.
_CHECKPOINT_DIRECTORY = ".checkpoints"
_SCHEDULE_FILE = "schedule.json"
_RUN_DIRECTORY_NAME = re.compile(r"seed-(0|[1-9][0-9]*)")
_MAX_DIRECTORY_NAME_LENGTH = 100
# Points per diagnostic in results.json, shared by all stages. Each run.json keeps its own.
_RESULTS_POINT_BUDGET = 10_000
_RECORDED_PACKAGES = ("everlearn", "torch", "gymnasium", "ale-py", "numpy")

ScoreKind = Literal["return", "success"]
"""What an experiment's metrics are computed from."""
DEFAULT_SCORE: ScoreKind = "return"

CodeDigests = dict[str, dict[str, str | None]]
"""By Python version, then by `method`, `network`, `env:TASK`, `teacher:TASK:NAME` or
`dataset:TASK:NAME`. None stands for library code."""


class StageResult(Stage, frozen=True, kw_only=True):
    """A stage, and the scores after it."""

    returns: dict[str, float | None]
    """The mean greedy return on every task so far. None if the task's env is unavailable.

    It is empty while a saved stage waits to be scored.
    """
    request: dict[str, Any]
    """The task, steps, settings and guidance. A later command resumes only if these are equal."""
    success_rates: dict[str, float] = msgspec.field(default_factory=dict)
    """The fraction of those episodes that succeeded, for the tasks that define success."""

    @property
    def budget(self) -> int:
        """The requested step count. A stage may stop earlier."""
        return int(self.request["steps"])


class RunResult(msgspec.Struct):
    """The record of one variant and seed, which may be unfinished."""

    method: str
    seed: int
    agent: str
    """The agent's directory, relative to the output directory."""
    request: dict[str, Any]
    stages: list[StageResult]
    versions: dict[str, str]
    sweep: dict[str, Any] = {}
    under_way: dict[str, Any] | None = None
    """The request of the stage in progress, and the name of its checkpoint directory."""
    format: int = RUN_FORMAT
    code_digests: CodeDigests = {}
    failed: bool = False
    """Whether the last attempt raised an error. Its message may hold secrets, and is not stored."""

    @property
    def label(self) -> str:
        """The label of the run's variant."""
        return format_label(self.method, self.sweep)

    @property
    def score(self) -> ScoreKind:
        """The experiment's `score`. The request omits the default."""
        return "success" if self.request.get("score") == "success" else DEFAULT_SCORE


class RunGroup(msgspec.Struct):
    """The agent directories of the runs that train as one job, and its hardware.

    Attributes:
        allows_gpu: Whether `device="auto"` may take a GPU.
    """

    runs: list[str]
    cores: int
    allows_gpu: bool = False


class RunScan(NamedTuple):
    """The valid run records of an output directory, and the error of each damaged run directory."""

    records: list[RunResult]
    errors: dict[Path, RunError]


class _Schedule(msgspec.Struct):
    format: int
    groups: list[RunGroup]


def format_label(method: str, sweep: Mapping[str, Any]) -> str:
    """Return `method`, followed by the values of the swept settings."""
    return ",".join([method, *(f"{key}={value}" for key, value in sorted(sweep.items()))])


def parse_label(run_directory: Path) -> str:
    """Return the label that `run_directory` is named after. A long label is truncated."""
    return unquote(run_directory.parent.name)


def compute_job_name(agent_paths: Sequence[str]) -> str:
    """Return the checkpoint directory name for these `RunResult.agent` values."""
    return hashlib.sha256(repr(list(agent_paths)).encode()).hexdigest()[:16]


def get_task_definition(request: Mapping[str, Any]) -> dict[str, Any]:
    """Return the task of a stage's request, without the list of joint tasks."""
    return {key: value for key, value in request["task"].items() if key != "jointly"}


def group_by_label(runs: Iterable[RunResult]) -> dict[str, list[RunResult]]:
    """Group the runs by variant."""
    variants: dict[str, list[RunResult]] = {}
    for run in runs:
        variants.setdefault(run.label, []).append(run)
    return variants


@final
class ExperimentDirectory:
    """Holds `results.json`, and a directory for each run with its agent and record."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.results_path = path / "results.json"

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Create the directory, and lock it against other processes."""
        with acquire_file_lock(self.path / ".lock", f"Another process is training in {self.path}."):
            if self.results_path.exists() and not self.read_groups() and not any(self.scan_runs()):
                raise UsageError(
                    f"{self.results_path} would be overwritten. Choose another directory for --out."
                )
            yield

    def create_run_record(
        self, method: str, sweep: dict[str, Any], seed: int, request: dict[str, Any]
    ) -> RunResult:
        """Create the record of a run that has not started."""
        agent = f"{_format_run_path(format_label(method, sweep), seed)}/agent"
        return RunResult(method, seed, agent, request, [], _get_package_versions(), sweep)

    def read_runs(self, labels: Sequence[str] = ()) -> list[RunResult]:
        """Read the runs that have finished a stage, those with `labels` first."""
        return [run for run in self.read_all_runs(labels) if run.stages]

    def read_all_runs(self, labels: Sequence[str] = ()) -> list[RunResult]:
        """Read all runs, including those that have not started or not finished a stage."""
        records, errors = self.scan_runs()
        for error in errors.values():
            raise error
        by_directory = {self.get_run_directory(record): record for record in records}
        label_by_parent = {path.parent: record.label for path, record in by_directory.items()}
        for agent in (agent for group in self.read_groups() for agent in group.runs):
            directory = (self.path / agent).parent
            name = _RUN_DIRECTORY_NAME.fullmatch(directory.name)
            if name and directory not in by_directory:
                label = label_by_parent.get(directory.parent) or parse_label(directory)
                records.append(RunResult(label, int(name[1]), agent, {}, [], {}))
        rank = {label: index for index, label in enumerate(labels)}
        return sorted(records, key=lambda r: (rank.get(r.label, len(rank)), r.label, r.seed))

    def scan_runs(self, expected_directories: Collection[Path] = ()) -> RunScan:
        """Read every run.json, except users' copies: those outside the directory that they name.

        A damaged file names no directory. It counts as a copy if schedule.json or results.json
        lists other runs only, and its directory is not in `expected_directories`.
        """
        records, errors = {}, {}
        for path in sorted(self.path.glob("*/seed-*/run.json")):
            if not _RUN_DIRECTORY_NAME.fullmatch(path.parent.name):
                continue
            try:
                record = _read_run_json(path)
            except RunError as error:
                advice = f"Restore it, or move {path.parent} out of {self.path}."
                errors[path.parent] = RunError(f"{error} {advice}")
                continue
            original = self.get_run_directory(record) / "run.json"
            if original.exists() and original.parent.samefile(path.parent):
                records[original] = record
        if errors and (listed_directories := self._list_run_directories()):
            listed_directories.update(expected_directories)
            errors = {path: error for path, error in errors.items() if path in listed_directories}
        return RunScan(list(records.values()), errors)

    def reload_run(self, run: RunResult) -> RunResult:
        """Return the stored record of `run` if it has a finished stage, otherwise `run`."""
        stored = self._read_record(run)
        return stored if stored.stages else run

    def get_run_directory(self, run: RunResult) -> Path:
        """Return the directory for the run's label and seed, ignoring `run.agent`."""
        return self.path / _format_run_path(run.label, run.seed)

    def get_checkpoint_directory(self, job_name: str) -> Path:
        """Return the checkpoint directory of a job."""
        return self.path / _CHECKPOINT_DIRECTORY / _escape_directory_name(job_name)

    def get_continuation_directory(self, run_directory: Path) -> Path:
        """Return the checkpoint directory of one run's continuation, whichever job trains it."""
        run_path = run_directory.relative_to(self.path).as_posix()
        return self.get_checkpoint_directory(compute_job_name([run_path]))

    def is_in_checkpoints(self, path: Path) -> bool:
        """Return whether `path` is in the checkpoint directory, which training clears."""
        return path.resolve().is_relative_to((self.path / _CHECKPOINT_DIRECTORY).resolve())

    def read_groups(self) -> list[RunGroup]:
        """Read the assignment of runs to jobs that earlier commands recorded."""
        path = self.path / _SCHEDULE_FILE
        return read_versioned_json(path, _Schedule, RUN_FORMAT).groups if path.exists() else []

    def write_groups(self, groups: list[RunGroup]) -> None:
        """Record the assignment of runs to jobs, which affects floating-point rounding."""
        write_json(self.path / _SCHEDULE_FILE, _Schedule(RUN_FORMAT, groups))

    def write_run(self, run: RunResult) -> None:
        """Write the run's `run.json`."""
        create_directory(run_directory := self.get_run_directory(run))
        write_json(run_directory / "run.json", run)

    def write_results(self, runs: Sequence[RunResult], metrics: object) -> None:
        """Write the runs and their metrics to `results.json`."""
        max_points = _RESULTS_POINT_BUDGET // max(1, sum(len(run.stages) for run in runs))
        if max_points < MAX_STORED_POINTS:
            runs = [_downsample_run(run, max(1, max_points)) for run in runs]
        write_json(self.results_path, {"format": RUN_FORMAT, "metrics": metrics, "runs": runs})

    def mark_failed(self, run: RunResult) -> None:
        """Record that the run's job ended in an error."""
        self.write_run(msgspec.structs.replace(self._read_record(run), failed=True))

    def read_labels(self) -> list[str]:
        """Read the variant labels in the order of `results.json`, if it exists."""
        return list(
            dict.fromkeys(format_label(r.method, r.sweep) for r in self._read_listed_runs())
        )

    def _read_record(self, run: RunResult) -> RunResult:
        path = self.get_run_directory(run) / "run.json"
        return _read_run_json(path) if path.exists() else run

    def _read_listed_runs(self) -> list["_ResultsIndexEntry"]:
        try:
            return read_versioned_json(self.results_path, _ResultsIndex, RUN_FORMAT).runs
        except (FileNotFoundError, RunError):
            return []

    def _list_run_directories(self) -> set[Path]:
        agents = [run.agent for run in self._read_listed_runs()]
        agents += (agent for group in self.read_groups() for agent in group.runs)
        return {(self.path / agent).parent for agent in agents}


class _ResultsIndexEntry(msgspec.Struct):
    method: str
    agent: str = ""
    sweep: dict[str, Any] = {}


class _ResultsIndex(msgspec.Struct):
    runs: list[_ResultsIndexEntry]


def _downsample_run(run: RunResult, max_points: int) -> RunResult:
    stages = [
        msgspec.structs.replace(stage, metrics=downsample_metrics(stage.metrics, max_points))
        for stage in run.stages
    ]
    return msgspec.structs.replace(run, stages=stages)


def _read_run_json(path: Path) -> RunResult:
    """Read a record and normalize its task definitions, which hashes possible secrets."""
    record = read_versioned_json(path, RunResult, RUN_FORMAT)
    requests = [stage.request for stage in record.stages]
    if record.under_way:
        requests += [record.under_way["request"], *record.under_way.get("jointly_with", ())]
    for request in requests:
        request["task"] = normalize_definition(request["task"])
    return record


@cache
def _get_package_versions() -> dict[str, str]:
    return {package: version(package) for package in _RECORDED_PACKAGES}


def _format_run_path(label: str, seed: int) -> str:
    return f"{_escape_directory_name(label)}/seed-{seed}"


def _escape_directory_name(label: str) -> str:
    """Return a safe directory name for any label, even "../x" or "results.json"."""
    name = re.sub(r"\.(?![^,=]*=|\d)|^\.", "%2E", quote(label, safe="=,+"))
    if len(name) <= _MAX_DIRECTORY_NAME_LENGTH:
        return name
    return f"{name[:_MAX_DIRECTORY_NAME_LENGTH]}-{hashlib.sha256(label.encode()).hexdigest()[:12]}"
