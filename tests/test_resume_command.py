"""The same command, run again after any interruption, ends as an uninterrupted one does."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from helpers import format_task_table, write_experiment

from everlearn.training.checkpoints import CheckpointManager

WALK = format_task_table("walk", env="probes:Drift")
OTHER = format_task_table("other", env="probes:Steer")
REVISIT = format_task_table("walk", steps=30, env=None)
TIMEOUT_SECONDS = 300

# An env that logs its steps. Told to, it waits for a signal, or kills its process within a write.
LOGGED = """
import itertools, os, signal, time
from pathlib import Path
from everlearn.core import signals as interrupts
from probes import Drift, Probe

writes = itertools.count(1)

def fsync(_):
    if str(next(writes)) == os.environ.get("KILL_IN_WRITE"):
        os.kill(os.getpid(), signal.SIGKILL)

if "KILL_IN_WRITE" in os.environ:
    os.fsync = fsync

class Logged(Drift):
    def step(self, action):
        with open("steps", "a") as log:
            log.write(".")
        if str(len(Probe.actions_taken)) == os.environ.get("WAIT_AT_STEP"):
            Path(f"waiting-{os.getpid()}").touch()
            deadline = time.monotonic() + 300
            while not interrupts.is_pending() and time.monotonic() < deadline:
                time.sleep(0.02)
        return super().step(action)
"""
# As `sitecustomize`, this makes terminate() a hard kill, as it is on Windows.
HARD_TERMINATE = """
from subprocess import Popen

Popen.terminate = Popen.kill
"""
OWN_METHOD = """
import everlearn as el

class Own(el.Method):
    def build(self, layout, options):
        return el.Network(layout, lambda slot: slot.layer.build())
"""
LISTING_METHOD = f"""import msgspec{OWN_METHOD}
    name = "own"

    class Options(msgspec.Struct, frozen=True):
        sizes: tuple[int, ...] = ()
        names: list[str] = []
"""
# As `sitecustomize`, this runs in a job's process before anything of everlearn's does.
CTRL_C_AT_START = """
import os, signal, sys
from pathlib import Path

if "everlearn.core.process" in sys.orig_argv:
    os.kill(os.getpid(), signal.SIGINT)
    Path(f"survived-{os.getpid()}").touch()
    os._exit(0)
"""

posix_only = pytest.mark.skipif(os.name != "posix", reason="It needs signals and process groups.")


@pytest.fixture(autouse=True)
def _skip_slow_operations(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr("everlearn.cli.main._write_report", lambda *_: True)
    monkeypatch.setattr("everlearn.backend.devices.count_available_cores", lambda: 2)
    monkeypatch.setattr("everlearn.backend.devices.count_allowed_cores", lambda: 2)


@pytest.fixture
def write_file(tmp_path):
    return lambda *parts: write_experiment(tmp_path, "\n".join(parts))


@pytest.fixture
def write_module(tmp_path):
    """Writes a module beside the experiment file."""
    yield (tmp_path / "users_own.py").write_text
    sys.modules.pop("users_own", None)


@pytest.fixture
def run_until_checkpoint(run_train_command, monkeypatch):
    """Runs the command as far as the first checkpoint at step 24 of a task."""
    save = CheckpointManager.save_checkpoint

    def run(experiment, *flags, task="walk"):
        def save_and_interrupt(self, trainer, envs):
            name, first = next(iter(trainer.task_trainers.items()))
            if first.step_count == 24 and name == task:
                save(self, trainer, envs)
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(CheckpointManager, "save_checkpoint", save_and_interrupt)
            assert run_train_command(experiment, "--checkpoint-every", 0, *flags).exit_code == 130

    return run


@pytest.fixture
def start_command(tmp_path):
    """Starts the command in a process group of its own."""
    started = []

    def popen(experiment, *flags, **variables):
        command = ["-m", "everlearn", "train", experiment, "--out", "out", "--device", "cpu"]
        variables["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), *sys.path])
        started.append(
            subprocess.Popen(
                [sys.executable, *map(str, [*command, *flags])],
                cwd=tmp_path,
                env=os.environ | {key: str(value) for key, value in variables.items()},
                stderr=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
        )
        return started[-1]

    yield popen
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.communicate()


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def read_outcome(out):
    """Return results.json without its timings, and every agent."""

    def drop_timings(table):
        return {key: value for key, value in table.items() if "second" not in key}

    results = json.loads(Path(out, "results.json").read_text(), object_hook=drop_timings)
    agents = [Path(out, run["agent"], "agent.json").read_text() for run in results["runs"]]
    return results, agents


def find_checkpoint_files(out):
    return [path for path in Path(out).rglob("*") if path.suffix == ".zst"]


@pytest.mark.parametrize(
    "header",
    ['methods = ["finetune"]', 'methods = ["finetune"]\nseeds = 2\npopulation = 2'],
    ids=["alone", "population"],
)
@pytest.mark.sampled(stride=2)
def test_a_kill_before_or_after_any_write_changes_nothing(
    header, run_train_command, write_file, monkeypatch
):
    experiment = write_file(header, WALK, REVISIT)
    flags = ["--steps", 24, "--set", "envs=12", "--set", "learning_starts=4"]
    assert run_train_command(experiment, *flags, out="uninterrupted").exit_code == 0
    replace, snapshots = Path.replace, []

    def copy_output_directory():
        snapshots.append(shutil.copytree("out", f"snapshot-{len(snapshots)}"))

    def replace_and_copy(partial, path):
        copy_output_directory()
        replace(partial, path)
        if path.name in ("state.zst", "agent.json", "stages.json"):  # Deletions follow these.
            copy_output_directory()

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_and_copy)
        assert run_train_command(experiment, *flags, "--checkpoint-every", 0).exit_code == 0
    assert len(snapshots) > 25
    for snapshot in snapshots:
        assert run_train_command(experiment, *flags, out=snapshot).exit_code == 0
        assert (read_outcome(snapshot), find_checkpoint_files(snapshot)) == (
            read_outcome("uninterrupted"),
            [],
        )
        assert not list(Path(snapshot).glob("*/seed-*/**/*.partial"))


@posix_only
@pytest.mark.slow
def test_a_process_killed_within_a_write_is_resumed(
    start_command, run_train_command, write_file, write_module
):
    write_module(LOGGED)
    experiment = write_file(format_task_table("walk", env="users_own:Logged"), REVISIT)
    for write in (41, 48):
        process = start_command(
            experiment, "--jobs", 1, "--checkpoint-every", 0, KILL_IN_WRITE=write
        )
        process.communicate(timeout=TIMEOUT_SECONDS)
        assert process.returncode == -signal.SIGKILL
        assert list(Path("out/.checkpoints").rglob("*.partial"))
    assert (
        run_train_command(experiment).exit_code
        == run_train_command(experiment, out="uninterrupted").exit_code
        == 0
    )
    assert (read_outcome("out"), find_checkpoint_files("out")) == (
        read_outcome("uninterrupted"),
        [],
    )


@posix_only
@pytest.mark.parametrize(
    ("number", "to_group", "jobs"),
    [
        (signal.SIGINT, False, 1),
        (signal.SIGTERM, True, 1),
        (signal.SIGINT, True, 2),
        (signal.SIGTERM, False, 2),
    ],
)
@pytest.mark.slow
def test_a_signal_stops_every_process_and_repeats_almost_no_step(
    number, to_group, jobs, start_command, run_train_command, write_file, write_module
):
    write_module(LOGGED)
    experiment = write_file("seeds = 2", format_task_table("walk", 160, env="users_own:Logged"))
    process = start_command(experiment, "--jobs", jobs, WAIT_AT_STEP=120)
    wait_until(lambda: len(list(Path().glob("waiting-*"))) == jobs or process.poll() is not None)
    children = psutil.Process(process.pid).children(recursive=True)

    second = run_train_command(experiment)
    assert (second.exit_code, "Another process" in second.stderr) == (2, True)

    (os.killpg if to_group else os.kill)(process.pid, number)
    _, errors = process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == 128 + number
    assert errors.endswith("Interrupted. The same command resumes from here.\n")
    assert "Traceback" not in errors
    wait_until(lambda: not any(map(is_alive, children)))

    assert run_train_command(experiment).exit_code == 0
    step_count = Path("steps").stat().st_size
    assert run_train_command(experiment, out="uninterrupted").exit_code == 0
    reference_step_count = Path("steps").stat().st_size - step_count
    assert (
        step_count - reference_step_count <= jobs * 2 * 11
    )  # The open episodes of each run's two envs.
    assert read_outcome("out") == read_outcome("uninterrupted")


@posix_only
@pytest.mark.slow
def test_jobs_take_a_checkpoint_where_terminate_is_a_hard_kill(
    start_command, write_file, write_module, tmp_path, monkeypatch
):
    (tmp_path / "sitecustomize.py").write_text(HARD_TERMINATE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    write_module(LOGGED)
    experiment = write_file("seeds = 2", format_task_table("walk", 160, env="users_own:Logged"))
    process = start_command(experiment, "--jobs", 2, "--checkpoint-every", 1e6, WAIT_AT_STEP=60)
    wait_until(lambda: len(list(Path().glob("waiting-*"))) == 2 or process.poll() is not None)
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == 130
    assert len(list(Path("out").rglob("state.zst"))) == 2


@posix_only
@pytest.mark.slow
def test_ctrl_c_does_not_reach_a_job_that_is_still_starting(
    start_command, write_file, tmp_path, monkeypatch
):
    (tmp_path / "sitecustomize.py").write_text(CTRL_C_AT_START)
    monkeypatch.syspath_prepend(tmp_path)
    _, errors = start_command(write_file("seeds = 2", WALK), "--jobs", 2).communicate(
        timeout=TIMEOUT_SECONDS
    )
    assert "Traceback" not in errors
    assert len(list(tmp_path.glob("survived-*"))) == 2


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize("named", ["apart", "together"])
def test_a_joint_or_a_sequential_variant_can_be_left_out(named, run_train_command, write_file):
    apart = '{ name = "apart", method = "finetune" }'
    together = '{ name = "together", method = "finetune", joint = true }'
    experiment = write_file(f"methods = [{apart}, {together}]", WALK, OTHER)
    assert run_train_command(experiment).exit_code == 0
    assert run_train_command(experiment, "--methods", named).exit_code == 0


@pytest.mark.parametrize("option", ['"own.sizes" = [1, 2]', '"own.names" = ["a"]'])
def test_a_method_s_option_may_be_a_sequence(option, run_train_command, write_file, write_module):
    write_module(LISTING_METHOD)
    custom_method = f'{{ name = "own", method = "users_own:Own", settings = {{ {option} }} }}'
    experiment = write_file(f"methods = [{custom_method}]", WALK)
    assert run_train_command(experiment).exit_code == run_train_command(experiment).exit_code == 0


def test_a_sweep_over_sequences_is_refused(run_train_command, write_file, write_module):
    write_module(LISTING_METHOD)
    output = run_train_command(
        write_file('methods = ["users_own:Own"]\nsweep.own.sizes = [[1], [1, 2]]', WALK)
    )
    assert (output.exit_code, "cannot be swept over lists" in output.stderr) == (2, True)


@pytest.mark.slow
def test_adding_seeds_methods_or_tasks_trains_only_what_is_new(
    run_train_command, write_file, actions_taken
):
    def count_trained_stages(*parts):
        actions_taken.clear()
        assert run_train_command(write_file(*parts)).exit_code == 0
        return len(actions_taken) // 400  # Scoring takes a few more steps.

    first, second = format_task_table("a", 400), format_task_table("b", 400)
    rare_updates = "settings.steps_per_update = 100"
    assert count_trained_stages('methods = ["scratch"]', first, rare_updates) == 1
    assert count_trained_stages('methods = ["scratch"]\nseeds = 2', first, rare_updates) == 1
    assert count_trained_stages('methods = ["scratch", "finetune"]', first, rare_updates) == 1
    assert (
        count_trained_stages(
            'methods = ["scratch"]\nseeds = 2', first, rare_updates, second, rare_updates
        )
        == 2
    )
    assert [len(run["stages"]) for run in read_outcome("out")[0]["runs"]] == [2, 2, 1]


def test_groups_and_cores_are_kept_under_another_number_of_jobs(
    run_until_checkpoint, run_train_command, tmp_path
):
    def experiment(seeds):
        path = write_experiment(tmp_path, f'methods = ["scratch"]\nseeds = {seeds}\n{WALK}')
        path.write_text(path.read_text().replace("cores = 1\n", ""))
        return path

    run_until_checkpoint(experiment(4))
    assert (
        run_train_command(experiment(4), "--jobs", 4).exit_code
        == run_train_command(experiment(4), out="one-job").exit_code
        == 0
    )
    assert read_outcome("out") == read_outcome("one-job")
    assert run_train_command(experiment(5)).exit_code == 0
    used = [run["stages"][0]["settings"] for run in read_outcome("out")[0]["runs"]]
    assert [(s["population"], s["cores"]) for s in used] == [(4, 2)] * 4 + [(1, 2)]


def test_a_sweep_whose_first_task_it_does_not_touch_resumes(
    run_until_checkpoint, run_train_command, write_file
):
    recall = format_task_table("recall", env="probes:Recall", extra='memory = "reservoir"')
    experiment = write_file('population = 2\n[sweep]\n"reservoir.leak" = [0.5, 1.0]', WALK, recall)
    run_until_checkpoint(experiment)
    assert (
        run_train_command(experiment).exit_code
        == run_train_command(experiment, out="uninterrupted").exit_code
        == 0
    )
    assert read_outcome("out") == read_outcome("uninterrupted")


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize(
    ("header", "changed"),
    [
        ("", [WALK.replace("40", "50"), OTHER]),
        ("", [WALK + "settings.gamma = 0.5", OTHER]),
        ("", [OTHER]),
        ("joint = true", [WALK, OTHER.replace("40", "50")]),
    ],
    ids=["steps", "setting", "task", "a joint task's steps"],
)
def test_a_different_experiment_is_refused_on_the_first_checkpoint_alone(
    header, changed, run_until_checkpoint, run_train_command, write_file
):
    header += '\nmethods = ["finetune"]'
    run_until_checkpoint(write_file(header, WALK, OTHER))
    before = find_checkpoint_files("out")
    output = run_train_command(write_file(header, *changed))
    assert (output.exit_code, find_checkpoint_files("out")) == (2, before)
    assert "holds a different experiment" in output.stderr
    assert run_train_command(write_file(header, WALK, OTHER)).exit_code == 0


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize("task", ["walk", "other"])
def test_a_changed_method_is_refused_and_redo_retrains_that_method_alone(
    task, run_until_checkpoint, run_train_command, write_file, write_module
):
    write_module(OWN_METHOD)
    custom_method = '{ name = "own", method = "users_own:Own" }'
    assert run_train_command(write_file('methods = ["scratch"]', WALK, OTHER)).exit_code == 0
    untouched = Path("out/scratch/seed-0/run.json").read_text()
    experiment = write_file(f'methods = ["scratch", {custom_method}]', WALK, OTHER)
    run_until_checkpoint(experiment, task=task)

    write_module(OWN_METHOD.replace("build())", "build().eval())"))
    del sys.modules["users_own"]
    output = run_train_command(experiment)
    assert output.exit_code == 2
    assert all(words in output.stderr for words in ("users_own:Own has changed", "--redo own"))
    assert (
        run_train_command(experiment, "--redo", "own").exit_code
        == run_train_command(experiment, out="anew").exit_code
        == 0
    )
    assert (read_outcome("out"), find_checkpoint_files("out")) == (read_outcome("anew"), [])
    assert Path("out/scratch/seed-0/run.json").read_text() == untouched
