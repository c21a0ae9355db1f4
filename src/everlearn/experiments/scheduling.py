"""Partitions runs into populations, and assigns those to processes."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from everlearn.backend import devices
from everlearn.core.settings import RESERVOIR_WEIGHT_SETTINGS
from everlearn.experiments.directory import ExperimentDirectory, RunGroup
from everlearn.experiments.experiment import Experiment
from everlearn.experiments.job import Run
from everlearn.training.config import StageConfig

# Python, torch and a few emulators, on top of the replay.
_BYTES_PER_PROCESS = 1_000_000_000
# Below this size, batching costs more than it saves.
_MIN_POPULATION_SIZE = 4
_MAX_POPULATION_SIZE = 32
# Processes time-slice a GPU, so more than these are faster on a CPU core each.
_MAX_JOBS_PER_GPU = 4


class Schedule(NamedTuple):
    """Each job's runs, core count and `RunGroup.allows_gpu`, and the number of concurrent jobs."""

    groups: list[tuple[Sequence[Run], int, bool]]
    processes: int


class WorkerResources(NamedTuple):
    """A cluster's worker count, and the minimum cores and bytes of a worker."""

    worker_count: int
    cores: int
    memory: int


def schedule_runs(
    experiment: Experiment,
    runs: Sequence[Run],
    stage_configs: Sequence[StageConfig],
    jobs: int | None,
    directory: ExperimentDirectory,
    workers: WorkerResources | None = None,
) -> Schedule:
    """Group `runs` into jobs that use all cores within the available memory.

    Population, core count and device affect floating-point rounding, so recorded groups are kept.
    """
    unassigned = {run.record.agent: run for run in runs}
    groups: list[tuple[Sequence[Run], int, bool]] = []
    retained_groups = []
    for group in directory.read_groups():
        if not unassigned.keys() & set(group.runs):
            # A group that never started and is no longer requested is not an unfinished run.
            if any((directory.path / agent).with_name("run.json").exists() for agent in group.runs):
                retained_groups.append(group)
        elif unassigned.keys() >= set(group.runs):
            group_runs: Sequence[Run] = [unassigned.pop(name) for name in group.runs]
            groups.append((group_runs, group.cores, group.allows_gpu))
    max_processes, populations = _partition_runs(
        experiment, list(unassigned.values()), stage_configs, jobs, workers
    )
    unfinished_count = sum(
        not all(map(_is_done, group_runs))
        for group_runs in (*populations, *(g for g, *_ in groups))
    )
    process_count = max(1, min(max_processes, unfinished_count))
    cores_per_process = min(
        devices.count_allowed_cores() // process_count, devices.count_available_cores()
    )
    cores = workers.cores if workers else max(1, cores_per_process)
    allows_gpu = process_count <= _MAX_JOBS_PER_GPU
    groups += ((group_runs, cores, allows_gpu) for group_runs in populations)
    directory.write_groups(
        retained_groups
        + [RunGroup([r.record.agent for r in members], n, gpu) for members, n, gpu in groups]
    )
    return Schedule(groups, process_count)


def _is_done(run: Run) -> bool:
    return len(run.record.stages) == len(run.variant.task_requests)


def _partition_runs(
    experiment: Experiment,
    runs: Sequence[Run],
    stage_configs: Sequence[StageConfig],
    jobs: int | None,
    workers: WorkerResources | None,
) -> tuple[int, list[Sequence[Run]]]:
    """Return the maximum process count, and the runs grouped into populations."""
    cores, memory = devices.count_allowed_cores(), devices.get_available_memory()
    replay_bytes = max(config.replay_bytes for config in stage_configs)
    if any(variant.joint for variant in experiment.variants):
        replay_bytes *= len(experiment.variants[0].task_requests)
    resource_limit = min(cores, memory // (replay_bytes + _BYTES_PER_PROCESS))
    max_processes = jobs or (workers.worker_count if workers else resource_limit)
    process_count = max(1, min(max_processes, len(runs)))

    population_size = experiment.population or min(_MAX_POPULATION_SIZE, len(runs) // process_count)
    if not experiment.population and population_size < _MIN_POPULATION_SIZE:
        population_size = 1
    if any(config.task.format.has_images or config.task.format.atari for config in stage_configs):
        population_size = 1  # Batching does not speed up convolutions or emulators.
    memory_per_process = workers.memory if workers else memory // process_count
    population_size = max(
        1, min(population_size, (memory_per_process - _BYTES_PER_PROCESS) // replay_bytes)
    )

    runs_by_structure: dict[Hashable, list[Run]] = {}
    for index, run in enumerate(runs):
        settings = tuple(
            _get_structure_key(request.settings) for request in run.variant.task_requests
        )
        is_batched = population_size > 1 and not run.variant.joint
        runs_by_structure.setdefault(
            (run.variant.method, settings) if is_batched else index, []
        ).append(run)
    populations: list[Sequence[Run]] = []
    for group in runs_by_structure.values():
        count = -(-len(group) // population_size)
        if not experiment.population and len(group) // count < _MIN_POPULATION_SIZE:
            count = len(group)
        populations += [
            group[i * len(group) // count : (i + 1) * len(group) // count] for i in range(count)
        ]
    return max_processes, populations


def _get_structure_key(settings: Mapping[str, object]) -> Hashable:
    return frozenset(
        (key, repr(value))  # A user's method may take a list.
        for key, value in settings.items()
        if key.removeprefix("reservoir.") not in RESERVOIR_WEIGHT_SETTINGS
    )
