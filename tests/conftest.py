import gc
import signal
import sys
from collections import Counter, defaultdict
from contextlib import nullcontext
from typing import NamedTuple

import pytest
import torch
from emulated_gpu import emulate_gpu
from hypothesis import settings
from probes import Probe, Simulator

from everlearn.cli.main import main
from everlearn.envs.isolation.probing import probe_env

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
gc.set_threshold(50_000)  # A full collection traverses every object of torch and of pytest.
# A shell starts background jobs with Ctrl-C ignored, and several tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


class CommandResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


@pytest.fixture(autouse=True)
def actions_taken():
    """Return the actions that probe envs have received during this test."""
    Probe.actions_taken.clear()
    return Probe.actions_taken


@pytest.fixture(autouse=True)
def _exclude_env_probe_actions(monkeypatch):
    """`probe_env` steps its own instances, outside the budget that tests count."""

    def probe_without_recording(*arguments):
        action_count = len(Probe.actions_taken)
        traits = probe_env(*arguments)
        del Probe.actions_taken[action_count:]
        return traits

    monkeypatch.setattr("everlearn.envs.task.probe_env", probe_without_recording)


@pytest.fixture(autouse=True)
def open_simulators():
    """Return the instances of `Simulator` that this test has opened and not closed."""
    Simulator.instances.clear()
    return Simulator.instances


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request):
    with emulate_gpu() if request.param == "emulated" else nullcontext():
        yield torch.device("cuda")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="apply the markers slow and sampled")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("quick"):
        return
    case_counts, selected, deselected = Counter(), [], []
    for item in items:
        marker = item.get_closest_marker("sampled")
        is_sampled = not marker or case_counts[item.function] % marker.kwargs["stride"] == 0
        case_counts[item.function] += 1
        is_selected = is_sampled and not item.get_closest_marker("slow")
        (selected if is_selected else deselected).append(item)
    config.hook.pytest_deselected(items=deselected)
    items[:] = selected


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture
def run_command(capsys, monkeypatch, tmp_path):
    """Run the command in this process, in an empty working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run_main(*arguments):
        exit_code = main(list(map(str, arguments)))
        return CommandResult(exit_code, *capsys.readouterr())

    return run_main


@pytest.fixture
def run_train_command(run_command, monkeypatch):
    """Train into the directory `out`, by default in one process on the CPU.

    The report gets no figures, which take longer to draw than a tiny run takes to train.
    """

    def run_train(experiment, *flags, out="out"):
        jobs = () if "--jobs" in flags else ("--jobs", 1)
        device = () if "--device" in flags else ("--device", "cpu")
        with monkeypatch.context() as patch:
            patch.setattr(
                "everlearn.experiments.reports.report._draw_figures", lambda *_: defaultdict(list)
            )
            return run_command("train", experiment, "--out", out, *jobs, *device, *flags)

    return run_train
