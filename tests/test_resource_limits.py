"""Defaults respect torch's thread count and cgroup limits."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import proclimits
import psutil
import pytest
import torch
from helpers import create_agent, create_cue_task, format_task_table, learn_task, write_experiment

import everlearn as el
from everlearn.backend import devices
from everlearn.experiments import runner

TIMEOUT = 60


@pytest.fixture(autouse=True)
def _mock_eight_cores(monkeypatch):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 8)
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(proclimits, "get_cpu_limit", lambda: None)
    yield
    torch.set_num_threads(1)


@pytest.mark.parametrize(
    ("thread_count", "cores", "expected"), [(1, 0, 1), (3, 0, 3), (16, 0, 8), (1, 2, 2)]
)
def test_torch_s_thread_count_limits_the_default_of_cores(
    thread_count, cores, expected, monkeypatch
):
    monkeypatch.setattr(devices, "_WORK_PER_THREAD", 1)
    torch.set_num_threads(thread_count)
    settings = learn_task(create_agent(), create_cue_task(), 24, cores=cores).settings
    assert (settings["cores"], settings["threads"]) == (expected, expected)


@pytest.mark.parametrize(("quota", "expected"), [(0.5, 1), (2.5, 2), (12.0, 8)])
def test_a_cpu_quota_limits_the_cores(quota, expected, monkeypatch):
    monkeypatch.setattr(proclimits, "get_cpu_limit", lambda: quota)
    torch.set_num_threads(16)
    assert devices.count_available_cores() == devices.count_allowed_cores() == expected


def test_replay_that_exceeds_a_memory_limit_is_refused(monkeypatch):
    monkeypatch.setattr(proclimits, "get_memory_budget", lambda: SimpleNamespace(available=100))
    with pytest.raises(el.UsageError, match="Lower replay_size"):
        learn_task(create_agent(), create_cue_task())


def test_a_temporary_thread_count_is_not_read_as_the_user_s():
    torch.set_num_threads(3)
    has_entered, may_exit = threading.Event(), threading.Event()

    def exit_last():
        with devices.use_torch_threads(1):
            has_entered.set()
            may_exit.wait(TIMEOUT)
            return devices.count_available_cores()

    with ThreadPoolExecutor(1) as pool:
        with devices.use_torch_threads(1):
            with devices.use_torch_threads(2):
                assert devices.count_available_cores() == 3
            assert torch.get_num_threads() == 1
            future = pool.submit(exit_last)
            assert has_entered.wait(TIMEOUT)
        may_exit.set()
        assert future.result() == 3
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.get_num_threads).result() == torch.get_num_threads() == 3


def test_the_thread_count_limits_each_job_and_not_the_job_count(run_command, tmp_path, monkeypatch):
    schedules, schedule = [], runner.schedule_runs

    def record_schedule(*arguments):
        schedules.append(schedule(*arguments))
        raise el.UsageError("Stopped before training.")

    monkeypatch.setattr(runner, "schedule_runs", record_schedule)
    monkeypatch.setattr(devices, "get_available_memory", lambda: 10**12)
    run_command(
        "train", write_experiment(tmp_path, "seeds = 2" + format_task_table("cue")), "--out", "out"
    )
    assert [(s.processes, [cores for _, cores, _ in s.groups]) for s in schedules] == [(2, [1, 1])]


@pytest.mark.parametrize(("job_counts", "expected"), [((5, 1), "cpu"), ((4, 5), "auto")])
def test_many_jobs_stay_on_the_cpu_and_a_resume_keeps_the_choice(
    job_counts, expected, run_command, tmp_path, monkeypatch
):
    job_devices = []

    def record_devices(jobs, *_):
        job_devices.extend(job.experiment.device for job in jobs)
        raise el.UsageError("Stopped before training.")

    monkeypatch.setattr(runner, "execute_jobs", record_devices)
    path = write_experiment(tmp_path, "seeds = 5" + format_task_table("cue"))
    for job_count in job_counts:
        run_command("train", path, "--out", "out", "--jobs", job_count)
    assert job_devices == [expected] * 10
