"""Envs in worker processes give the results of envs in this process."""

import atexit
import itertools
import logging
import os
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import simulator_probes
from gymnasium.envs.classic_control import pendulum
from helpers import (
    RecordingMethod,
    create_agent,
    create_method_settings,
    create_quick_settings,
    learn_task,
)
from simulator_probes import FailingWalk, LevelWalk, ScenarioWalk, UnseededWalk, Walk

import everlearn as el
from everlearn.envs.subprocess_env import SubprocessEnv
from everlearn.envs.task import get_timing
from everlearn.envs.timing import EnvTiming, Workload

SETTINGS = {"envs": 3, "eval_every": 45, "eval_episodes": 2, "epsilon_end": 0.3}


@pytest.fixture
def read_log(monkeypatch, caplog):
    """Make two workers seem faster, and return a function that reads the decisions."""
    monkeypatch.setattr(EnvTiming, "is_negligible", False)
    monkeypatch.setattr(EnvTiming, "choose_worker_count", lambda _, count, *rest: min(count, 2))
    caplog.set_level(logging.INFO, "everlearn")
    children = psutil.Process().children()
    yield lambda: caplog.text
    assert psutil.Process().children() == children


@pytest.fixture
def learn_both_ways(monkeypatch, read_log):
    """Assert that `learn_result()` is equal with and without workers, and return the log."""

    def compare_results(learn_result):
        result = learn_result()
        monkeypatch.setenv("EVERLEARN_ENV_WORKERS", "0")
        assert result == learn_result()
        return read_log()

    return compare_results


def learn_walk(task, callbacks=(), **settings):
    agent = create_agent()
    stage = agent.learn(task, 90, create_quick_settings(**SETTINGS | settings), callbacks=callbacks)
    return agent.digest(task.name), stage.curve, stage.episodes


def create_timing(seconds, cpu_seconds):
    timing = EnvTiming()
    timing.record_construction(0.0)
    timing.record_reset(0.0)
    for _ in range(8):
        timing.record_step(seconds, cpu_seconds, False)
    return timing


@pytest.mark.parametrize(
    ("seconds", "cpu_seconds", "cores", "workload", "expected"),
    [
        (1e-2, 1e-4, 1, Workload(400), 8),
        (1e-2, 1e-4, 2, Workload(5), 0),
        (1e-3, 1e-3, 2, Workload(2_000, 1e-3), 2),
        (1e-3, 1e-3, 1, Workload(2_000), 0),
        (1e-5, 1e-5, 16, Workload(10**6, 1e-3), 0),
    ],
    ids=["waiting", "short stage", "computing", "one core", "cheap"],
)
def test_worker_count_follows_the_measured_costs(seconds, cpu_seconds, cores, workload, expected):
    timing = create_timing(seconds, cpu_seconds)
    assert timing.choose_worker_count(8, cores, workload, False, 3) == expected


def test_a_closure_with_a_local_class_gives_equal_results(learn_both_ways):
    offset = 0.5

    class ShiftedWalk(Walk):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, reward + offset, *rest

    task = el.Task(lambda: ShiftedWalk(), "walk", memory="reservoir", max_episode_steps=7)
    assert learn_both_ways(lambda: learn_walk(task)).count("run in 2 workers") == 2


def test_an_episode_sequence_gives_equal_results(learn_both_ways):
    log = learn_both_ways(lambda: learn_walk(el.Task(ScenarioWalk), eval_every=0))
    assert "run in 2 workers" in log


def test_an_env_that_no_seed_determines_moves_too(read_log):
    assert learn_walk(el.Task(UnseededWalk))[2] >= 90 / 9 - 6
    assert read_log().count("run in 2 workers") == 2


def test_a_factory_with_a_counter_stays_in_this_process(learn_both_ways):
    def learn_result():
        ranks = itertools.count()
        task = el.Task(lambda: simulator_probes.FailingWalk(next(ranks)), "walk")
        return learn_walk(task, envs=4, eval_every=0), next(ranks)

    assert "stay in this process: values" in learn_both_ways(learn_result)


def test_an_env_that_cannot_be_sent_stays_in_this_process(read_log):
    lock = threading.Lock()
    learn_walk(el.Task(lambda: lock and Walk(), "walk"), eval_every=0)
    assert "refers to a lock" in read_log()


def test_a_patched_module_stays_in_this_process(learn_both_ways, monkeypatch):
    monkeypatch.setattr(simulator_probes, "GAIN", 2.0)
    log = learn_both_ways(lambda: learn_walk(el.Task(Walk), eval_every=0))
    assert "modules have been changed" in log


def test_state_that_an_import_does_not_restore_stays_in_this_process(learn_both_ways, monkeypatch):
    monkeypatch.setattr(LevelWalk, "level", 5)
    log = learn_both_ways(lambda: learn_walk(el.Task(LevelWalk), eval_every=0))
    assert "differ in a worker" in log


def test_a_patched_library_stays_in_this_process(read_log, monkeypatch):
    monkeypatch.setattr(pendulum, "DEFAULT_X", 1.0)
    monkeypatch.setattr("everlearn.envs.placement._update_checksum", lambda *_: 0)  # A late effect.
    learn_walk(el.Task("Pendulum-v1"), eval_every=0)
    assert "differ in a worker" in read_log()


def test_an_edited_spec_applies_in_workers(learn_both_ways, monkeypatch):
    monkeypatch.setattr(gym.spec("Pendulum-v1"), "max_episode_steps", 12)
    log = learn_both_ways(lambda: learn_walk(el.Task("Pendulum-v1"), eval_every=0))
    assert "run in 2 workers" in log


def test_no_transition_joins_the_episodes_of_a_worker_and_of_this_process(read_log):
    config = {"reward": 1.0}

    class UnseededConstant(Walk):
        def reset(self, *, seed=None, options=None):
            self.position = np.float32([*os.urandom(2)])
            return self.position, {}

        def step(self, action):
            return self.position, config["reward"], False, False, {}

    class Curriculum(el.Callback):
        def handle_metrics(self, step_count, metrics):
            config["reward"] = 1.0 + (step_count > 15)

    agent = create_agent(RecordingMethod)
    settings = create_quick_settings(envs=3, eval_every=0, n_step=1, learning_starts=6)
    agent.learn(el.Task(UnseededConstant), 36, settings, callbacks=[Curriculum()])
    batch = agent.method.batch
    assert "return to this process" in read_log()
    assert batch.inputs["observation"].equal(batch.next_inputs["observation"])


def test_a_late_side_effect_reaches_the_parent_once(learn_both_ways):
    class LoggingWalk(Walk):
        def __init__(self, log):
            self.log = log

        def step(self, action):
            result = super().step(action)
            if result[1] > 3:
                self.log.append(result[1])
            return result

    def learn_result():
        log = []
        result = learn_walk(el.Task(LoggingWalk, kwargs={"log": log}), eval_every=0)
        assert log
        return result, log

    assert "return to this process" in learn_both_ways(learn_result)


def test_a_callback_can_change_what_the_env_reads(learn_both_ways):
    def learn_result():
        config = {"gain": 1.0}

        class CurriculumWalk(Walk):
            def step(self, action):
                return super().step(action * config["gain"])

        class Curriculum(el.Callback):
            def handle_episode_end(self, step_count, *arguments):
                config["gain"] = 1.0 + step_count // 40

        return learn_walk(el.Task(CurriculumWalk), [Curriculum()])

    assert learn_both_ways(learn_result).count("return to this process") == 2


def test_log_records_reach_the_handlers_of_this_process(learn_both_ways, caplog):
    class VerboseWalk(Walk):
        def step(self, action):
            logging.getLogger("simulator").debug("action %d", action, extra={"env": self})
            return super().step(action)

    def learn_result():
        start = len(caplog.records)
        learn_walk(el.Task(VerboseWalk), eval_every=0)
        messages = [r.getMessage() for r in caplog.records[start:] if r.name == "simulator"]
        assert len(messages) >= 90
        return messages

    caplog.set_level(logging.DEBUG, "simulator")
    assert "run in 2 workers" in learn_both_ways(learn_result)


def test_a_worker_flushes_its_files_and_runs_its_exit_handlers(tmp_path):
    class UnclosedWalk(Walk):
        def step(self, action):
            self.file = (tmp_path / "steps").open("w")
            self.file.write("buffered")
            atexit.register((tmp_path / "exited").touch)
            return super().step(action)

    task = el.Task(UnclosedWalk)
    vars(task)["traits"] = el.Task(Walk).traits  # A probe would step the env in this process.
    with closing(SubprocessEnv(task, 1, 1)) as envs:
        envs.reset_envs([range(1)])
        envs.send_actions(np.zeros(1, int))
        envs.receive_step()
    assert ((tmp_path / "steps").read_text(), (tmp_path / "exited").exists()) == ("buffered", True)


def test_workers_start_with_a_long_temporary_path(monkeypatch, tmp_path):
    (directory := tmp_path / ("x" * 110)).mkdir()
    monkeypatch.setenv("TMPDIR", str(directory))
    with closing(SubprocessEnv(el.Task(Walk), 1, 1)) as envs:
        assert envs.reset_envs([range(1)])["observation"].any()


def test_the_timeout_allows_for_calls_that_were_slow_in_this_process(monkeypatch):
    class SlowResetWalk(Walk):
        def reset(self, *, seed=None, options=None):
            time.sleep(0.2 * (seed == 100))
            return super().reset(seed=seed)

    monkeypatch.setattr("everlearn.envs.subprocess_env._MIN_TIMEOUT_SECONDS", 0.0)
    monkeypatch.setattr("everlearn.envs.subprocess_env._TIMEOUT_FACTOR", 2)
    task = el.Task(SlowResetWalk)
    get_timing(task).record_reset(30.0)
    with closing(SubprocessEnv(task, 1, 1)) as envs:
        assert envs.reset_envs([range(100, 101)])["observation"].any()


def test_a_stage_resumes_in_workers(read_log, monkeypatch, tmp_path):
    class Interrupt(el.Callback):
        def handle_episode_end(self, step_count, *arguments):
            if step_count > 40:
                os.kill(os.getpid(), 2)

    def learn_digest(**arguments):
        agent = create_agent()
        agent.learn(el.Task(Walk), 90, create_quick_settings(envs=3), **arguments)
        return agent.digest("Walk")

    with monkeypatch.context() as patch:
        patch.setenv("EVERLEARN_ENV_WORKERS", "0")
        expected = learn_digest()
        with pytest.raises(KeyboardInterrupt):
            learn_digest(checkpoints=tmp_path, callbacks=[Interrupt()])
    assert learn_digest(checkpoints=tmp_path) == expected
    assert "run in 2 workers" in read_log()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", "the probe broke"),
        ("exit", r"died \(status 3\)"),
        ("abort", r"(?s)died \(signal 6\).*trigger_fault"),
        ("hang", "(?s)did not respond for 1.5 s.*trigger_fault"),
    ],
)
@pytest.mark.sampled(stride=4)
def test_a_failing_worker_is_reported_and_the_weights_are_kept(
    fault, message, read_log, monkeypatch
):
    if fault == "hang":
        monkeypatch.setenv("EVERLEARN_ENV_TIMEOUT", "1.5")
    agent, task = create_agent("grow"), el.Task(FailingWalk, kwargs={"fault": fault})
    with pytest.raises(el.RunError, match=message) as error:
        agent.learn(task, 400, create_method_settings("grow", grow={"trial_share": 0.01}))
    assert agent.tasks == ["FailingWalk"]
    assert fault != "raise" or "trigger_fault" in str(error.value.__cause__)


def test_an_invalid_limit_is_refused(monkeypatch):
    monkeypatch.setenv("EVERLEARN_ENV_WORKERS", "many")
    with pytest.raises(el.UsageError, match="EVERLEARN_ENV_WORKERS"):
        learn_task(create_agent(), el.Task(Walk))


UNGUARDED_SCRIPT = """
import os, sys
import gymnasium as gym
import numpy as np
from simulator_probes import FailingWalk
import everlearn as el
from everlearn.envs.placement import create_batched_env
from everlearn.envs.timing import EnvTiming, Workload

class MainWalk(FailingWalk):
    pass

gym.register("MainWalk-v0", MainWalk, kwargs={"fault": "kill parent", "directory": sys.argv[1]})
os.environ["LEARNER_ID"] = str(os.getpid())
EnvTiming.choose_worker_count = lambda *_: 2
envs = create_batched_env(el.Task("MainWalk-v0"), 2, cores=2)
envs.reset_envs([range(100)] * 2)
for _ in range(40):
    envs.send_actions(np.zeros(2, int))
    envs.receive_step()
    envs.move_to_workers(Workload(100))
"""


def test_blocked_workers_of_an_unguarded_script_end_when_it_is_killed(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    # The workers inherit stderr, so this returns only when all of them have ended.
    result = subprocess.run(
        [sys.executable, "-c", UNGUARDED_SCRIPT, tmp_path],
        env=environment,
        capture_output=True,
        timeout=60,
        check=False,
    )
    process_ids = [int(file.name) for file in Path(tmp_path).iterdir()]
    assert (result.returncode, len(process_ids)) == (-9, 3), result.stderr
    assert not any(map(psutil.pid_exists, process_ids))
