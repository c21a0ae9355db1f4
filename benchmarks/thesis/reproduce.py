"""`everlearn train`, with each first task trained once for all the methods that treat it equally.

    python benchmarks/thesis/reproduce.py thesis-1 --out runs --seeds 0 1 2 --jobs 2

Unknown flags are passed to `everlearn train`. Experiments that start with the same task share
it too, so give them one `--out`, and the same settings. Method options are ignored for it.
"""

import argparse
import dataclasses
import hashlib
import subprocess
import sys
import tomllib
from pathlib import Path

import torch
from msgspec.structs import asdict, replace

from everlearn.agent import serialization
from everlearn.experiments.directory import ExperimentDirectory
from everlearn.experiments.presets import read_preset
from everlearn.methods.registry import find_method

# On a first task these all train the plain base model. Only grow also fits the task's dynamics.
EQUIVALENT_METHODS = ("grow", "learn-to-grow", "finetune", "scratch")


def run_train_command(experiment, output_directory, methods, seeds, flags):
    """Run `everlearn train` in a subprocess."""
    list_flags = ["--methods", ",".join(methods), "--seeds", ",".join(map(str, seeds)) + ","]
    command = [
        sys.executable,
        "-m",
        "everlearn",
        "train",
        experiment,
        "--out",
        output_directory,
        *list_flags,
        *flags,
    ]
    subprocess.run(command, check=True)


def write_first_task_experiment(text, output_directory):
    """Write an experiment file with only the first task. Return its path and its run directory."""
    header, first, *_ = text.split("[[tasks]]")
    name = hashlib.sha256(repr(tomllib.loads(first)).encode()).hexdigest()[:8]
    output_directory.mkdir(parents=True, exist_ok=True)
    (path := output_directory / f"first-{name}.toml").write_text(f"{header}[[tasks]]{first}")
    return path, output_directory / f"first-{name}"


def get_first_stage_method(method):
    """Return the method whose first stage is reused for `method`."""
    return "grow" if method in EQUIVALENT_METHODS else method


def copy_first_stage(source, destination, name, seed):
    """Copy the trained first stage into a method's run, unless that run has a stage already."""
    source, destination = ExperimentDirectory(source), ExperimentDirectory(destination)
    (run,) = (
        r for r in source.read_runs() if (r.method, r.seed) == (get_first_stage_method(name), seed)
    )
    new_run = destination.create_run_record(name, {}, seed, run.request | {"method": name})
    if destination.reload_run(new_run).stages:
        return
    metadata, method, task_records = serialization.load_agent(
        source.path / run.agent, torch.device("cpu")
    )
    (stage,) = run.stages
    if name != run.method:
        networks, method = method.networks, find_method(name)()
        method.networks = networks
        options = method.Options(**method.default_options(metadata.recipe, stage.steps))
        task_records = [dataclasses.replace(record, options=options) for record in task_records]
        settings = {k: v for k, v in stage.settings.items() if not k.startswith("grow.")}
        settings |= {f"{name}.{key}": value for key, value in asdict(options).items()}
        stage = replace(stage, path=method.path(stage.task), settings=settings)
    serialization.save_agent(destination.path / new_run.agent, metadata, method, task_records)
    destination.write_run(replace(new_run, stages=[stage], versions=run.versions))


def read_experiment_text(experiment):
    """Return the text of an experiment file or a preset."""
    return Path(experiment).read_text() if experiment.endswith(".toml") else read_preset(experiment)


def run_experiment(experiment, output_directory, methods, seeds, flags):
    """Train the first task, copy it to each method (by default, all), and train the rest."""
    text = read_experiment_text(experiment)
    methods, experiment_directory = (
        methods or tomllib.loads(text)["methods"],
        output_directory / Path(experiment).stem,
    )
    path, first_task_directory = write_first_task_experiment(text, output_directory)
    run_train_command(
        path, first_task_directory, sorted(set(map(get_first_stage_method, methods))), seeds, flags
    )
    for seed in seeds:
        for method in methods:
            copy_first_stage(first_task_directory, experiment_directory, method, seed)
    run_train_command(experiment, experiment_directory, methods, seeds, flags)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", help="a preset, or an experiment file")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--methods", nargs="+")
    arguments, flags = parser.parse_known_args()
    run_experiment(arguments.experiment, arguments.out, arguments.methods, arguments.seeds, flags)
