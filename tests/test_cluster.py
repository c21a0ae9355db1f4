"""`--scheduler`, on two worker processes of this machine."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
from distributed import Client, LocalCluster
from helpers import format_task_table, write_experiment

import everlearn as el
from everlearn.experiments.cluster import client as cluster_client

# A job that finds the file "hold" slows down from step 60, and then writes its process id.
USER_MODULE = """
import os, pathlib, time
import probes
from everlearn.methods.scratch import Scratch

class Walk(probes.Drift):
    taken = 0

    def step(self, action):
        Walk.taken += 1
        if Walk.taken == 1:
            pathlib.Path(f"first-{os.getpid()}").write_text(str(self.position))
        if Walk.taken >= 60 and os.path.exists("hold"):
            time.sleep(0.1)
            if Walk.taken >= 70:
                pathlib.Path(f"held-{os.getpid()}").touch()
        return super().step(action)

class Buggy(Scratch):
    name = "buggy"

    def finish(self, lesson, plan, sample):
        print("about to fail")
        return {}["oops"]
"""
WALK = format_task_table("walk", 200, "user_module:Walk", 'memory = "reservoir"')


@pytest.fixture(scope="module")
def cluster():
    options = {"host": "127.0.0.1", "dashboard_address": None, "processes": True}
    with (
        LocalCluster(n_workers=2, threads_per_worker=2, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def experiment(run_command, tmp_path):
    """Return a function that writes an experiment next to a module, and returns its path."""
    (directory := tmp_path / "study").mkdir()
    (directory / "user_module.py").write_text(USER_MODULE)
    yield lambda text: write_experiment(directory, text).relative_to(tmp_path)
    sys.modules.pop("user_module", None)


def read_results(directory):
    runs = json.loads(Path(directory, "results.json").read_text())["runs"]
    for run in runs:
        agent = el.load(Path(directory, run["agent"]), "cpu", imports=["helpers"])
        run["digests"] = [agent.digest(task) for task in agent.tasks]
        for stage in run["stages"]:
            del stage["seconds"]
            stage.get("metrics", {}).pop("steps_per_second", None)
    return runs


def call_when_held(job_count, callback):
    """In the background, call `callback` with the jobs' processes once `job_count` are running."""
    Path("hold").touch()

    def poll_marker_files():
        while len(held := list(Path().glob("held-*"))) < job_count and Path("hold").exists():
            time.sleep(0.05)
        if held:
            callback([psutil.Process(int(path.name.removeprefix("held-"))) for path in held])

    threading.Thread(target=poll_marker_files, daemon=True).start()


@pytest.mark.slow
def test_jobs_resume_after_a_worker_or_process_is_killed_and_match_local_results(
    cluster, experiment, run_train_command
):
    file = experiment(f'methods = ["finetune"]\nseeds = 4\npopulation = 2\n{WALK}')
    workers = []

    def kill_worker(processes):
        workers.extend(process.parent() for process in processes)
        workers[0].kill()
        processes[1].terminate()
        Path("hold").unlink()

    call_when_held(2, kill_worker)
    flags = ("--scheduler", cluster.scheduler.address, "--jobs", 2, "--checkpoint-every", 0.1)
    output = run_train_command(file, *flags)
    assert output.exit_code == 0
    assert len(set(workers)) == 2
    assert all(f"seed {seed} and 1 more: walk, " in output.stderr for seed in (0, 2))
    # Each job took its first step in two processes, and did not start again from the beginning.
    assert len({path.read_text() for path in Path().glob("first-*")}) == 4
    assert run_train_command(file, out="local").exit_code == 0
    assert read_results("out") == read_results("local")


@pytest.mark.slow
def test_ctrl_c_stops_the_jobs_at_a_checkpoint(cluster, experiment, run_train_command):
    # As on Windows, terminate() is a hard kill on these workers.
    cluster.run(lambda: setattr(subprocess.Popen, "terminate", subprocess.Popen.kill))
    file, held = experiment(f'methods = ["finetune"]\n{WALK}'), []

    def interrupt(processes):
        held.extend(processes)
        os.kill(os.getpid(), signal.SIGINT)

    call_when_held(1, interrupt)
    assert run_train_command(file, "--scheduler", cluster.scheduler.address).exit_code == 130
    assert not held[0].is_running()
    assert list(Path("out").rglob("state.zst"))
    Path("hold").unlink()
    assert run_train_command(file).exit_code == 0


@pytest.mark.parametrize("executor", [pytest.param("cluster", marks=pytest.mark.slow), "local"])
def test_a_bug_in_one_method_is_reported_and_loses_no_other_run(
    executor, request, experiment, run_train_command
):
    file = experiment(f'methods = ["user_module:Buggy", "scratch"]\n{format_task_table("cue")}')
    flags = []
    if executor == "cluster":
        flags = ["--scheduler", request.getfixturevalue("cluster").scheduler.address]
    output = run_train_command(file, *flags)
    assert output.exit_code == 1
    assert "seed 0: KeyError: 'oops'" in output.stderr
    assert 'user_module.py", line' in output.stderr
    assert [run["method"] for run in read_results("out")] == ["scratch"]


@pytest.mark.slow
def test_storage_that_is_not_shared_is_refused(cluster, experiment, run_train_command, monkeypatch):
    cluster_class = cluster_client.Cluster

    def create_cluster_with_missing_marker(client, context):
        return cluster_class(
            client, context._replace(marker_path=f"{context.marker_path}-elsewhere")
        )

    monkeypatch.setattr(cluster_client, "Cluster", create_cluster_with_missing_marker)
    output = run_train_command(experiment(WALK), "--scheduler", cluster.scheduler.address)
    assert output.exit_code == 2
    assert f"does not share {Path('out').absolute()}" in output.stderr


def test_a_scheduler_that_cannot_be_used_is_refused(experiment, run_train_command, monkeypatch):
    monkeypatch.setattr(cluster_client, "_RESPONSE_TIMEOUT_SECONDS", 0.3)
    with socket.socket() as unresponsive_socket:
        unresponsive_socket.bind(("127.0.0.1", 0))
        port = unresponsive_socket.getsockname()[1]
        for address in (f"tcp://127.0.0.1:{port}", f"typo://127.0.0.1:{port}", ""):
            output = run_train_command(experiment(WALK), "--scheduler", address)
            assert output.exit_code == 2
            assert "No Dask scheduler answers" in output.stderr
        monkeypatch.setitem(sys.modules, "distributed", None)
        output = run_train_command(experiment(WALK), "--scheduler", f"tcp://127.0.0.1:{port}")
        assert 'pip install "everlearn[dask]"' in output.stderr
