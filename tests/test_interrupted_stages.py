"""Ctrl-C, a crash and a full disk cost no learned weights, and callbacks see the current policy."""

import errno
import os
import signal
import sys
import textwrap
import types

import pytest
from helpers import (
    ALL_METHODS,
    collect_policy_outputs,
    create_agent,
    create_cue_task,
    create_method_settings,
    create_quick_settings,
    create_steer_task,
    learn_task,
)
from probes import Probe, Steer

import everlearn as el


class Crashing(Steer):
    """It calls `on_crash` at every step from the probes' `crash_step`th on."""

    crash_step = None
    on_crash = None

    def step(self, action):
        if Crashing.crash_step is not None and len(Probe.actions_taken) >= Crashing.crash_step:
            Crashing.on_crash()
        return super().step(action)


CRASHING = el.Task(Crashing, "crashing")


@pytest.fixture(autouse=True)
def _report_every_step(monkeypatch):
    monkeypatch.setattr("everlearn.training.loop._PROGRESS_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("everlearn.methods.ewc._FISHER_BATCH_COUNT", 3)


@pytest.fixture
def schedule_crash(monkeypatch, actions_taken):
    def set_crash_step(step, on_crash=lambda: 1 / 0):
        actions_taken.clear()
        monkeypatch.setattr(Crashing, "crash_step", step)
        monkeypatch.setattr(Crashing, "on_crash", on_crash)

    return set_crash_step


def call_at(step_count, function):
    return lambda progress: function() if progress.steps == step_count else None


def raise_stop():
    raise el.StopLearning


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def get_digests(agent):
    return {name: agent.digest(name) for name in agent.tasks}


@pytest.mark.parametrize("method", ALL_METHODS)
@pytest.mark.parametrize(
    ("interrupt", "error"), [(press_ctrl_c, KeyboardInterrupt), (lambda: 1 / 0, ZeroDivisionError)]
)
@pytest.mark.sampled(stride=10)
def test_an_interrupted_stage_ends_as_after_stop_learning(method, interrupt, error):
    stopped, interrupted = create_agent(method), create_agent(method)
    for agent in (stopped, interrupted):
        agent.learn(create_cue_task(), 40, create_method_settings(method))
    stopped.learn(
        create_steer_task(),
        200,
        create_method_settings(method),
        on_progress=call_at(60, raise_stop),
    )
    with pytest.raises(error):
        interrupted.learn(
            create_steer_task(),
            200,
            create_method_settings(method),
            on_progress=call_at(60, interrupt),
        )
    assert get_digests(interrupted) == get_digests(stopped)
    assert interrupted.stage_count == 2
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("method", ALL_METHODS)
@pytest.mark.sampled(stride=8)
def test_a_simulator_that_stays_down_leaves_the_learned_policy(method, schedule_crash, tmp_path):
    agent = create_agent(method)
    agent.learn(create_cue_task(), 40, create_method_settings(method))
    schedule_crash(400)
    with pytest.raises(el.RunError, match="ZeroDivisionError") as raised:
        agent.learn(CRASHING, 1_000, create_method_settings(method))
    assert "The stage was ended" in raised.value.__notes__[0]
    schedule_crash(None)
    assert agent.tasks == ["cue", "crashing"]
    assert agent.evaluate("crashing").mean >= 4  # Of 5; a random policy gets 0.
    agent.save(tmp_path)
    assert collect_policy_outputs(el.load(tmp_path), CRASHING) == collect_policy_outputs(
        agent, CRASHING
    )


def test_a_crash_after_the_last_training_step_keeps_the_stage(schedule_crash):
    agent = create_agent()
    schedule_crash(5 + 100 + 1)  # In the curve's last episode.
    with pytest.raises(el.RunError):
        learn_task(agent, CRASHING, 100, eval_every=1_000, eval_episodes=1)
    schedule_crash(None)
    expected = create_agent()
    learn_task(expected, CRASHING, 100)
    assert get_digests(agent) == get_digests(expected)


def test_a_crash_keeps_every_agent_of_a_population_and_every_joint_task(schedule_crash):
    agents = [create_agent(seed=seed) for seed in range(2)]
    schedule_crash(100)
    with pytest.raises(el.RunError):
        el.learn_together(agents, CRASHING, 200, create_quick_settings())
    assert [agent.tasks for agent in agents] == [["crashing"]] * 2
    agent = create_agent("finetune")
    schedule_crash(100)
    with pytest.raises(el.RunError):
        agent.learn([create_cue_task(), CRASHING], 400, create_quick_settings())
    assert (agent.tasks, agent.stage_count) == (["cue", "crashing"], 2)


def test_a_program_s_own_ctrl_c_handler_still_runs_at_once(monkeypatch):
    presses = []
    previous = signal.signal(signal.SIGINT, lambda *_: presses.append(len(Probe.actions_taken)))
    try:
        stage = create_agent().learn(
            create_cue_task(), 60, create_quick_settings(), on_progress=call_at(30, press_ctrl_c)
        )
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (presses, stage.steps) == ([30], 60)


@pytest.mark.parametrize("method", ALL_METHODS)
@pytest.mark.parametrize("is_revisit", [False, True])
@pytest.mark.sampled(stride=10)
def test_a_callback_sees_the_current_policy_and_changes_nothing(method, is_revisit, tmp_path):
    task, observed = create_steer_task(), {}

    def inspect_agent():
        observed["actions"] = collect_policy_outputs(agent, task)
        observed["return"] = agent.evaluate("steer", episodes=2).mean
        observed["tasks"] = agent.tasks
        agent.save(tmp_path)

    def inspect_once(progress):
        if progress.steps >= 100 and not observed:
            observed["curve"] = progress.greedy_score
            inspect_agent()

    results = []
    for on_progress in (None, inspect_once):
        agent, settings = (
            create_agent(method),
            create_method_settings(method, eval_every=100, eval_episodes=2),
        )
        agent.learn(task if is_revisit else create_cue_task(), 24, settings)
        stage = agent.learn(task, 160, settings, on_progress=on_progress)
        results.append((get_digests(agent), stage.curve))
    assert results[0] == results[1]
    saved = el.load(tmp_path, imports=["helpers"])
    assert saved.tasks == observed["tasks"] == agent.tasks
    assert saved.stage_count == 2
    assert collect_policy_outputs(saved, task) == observed["actions"]
    assert is_revisit or observed["actions"] != collect_policy_outputs(agent, task)
    assert observed["return"] == observed["curve"]
    saved.learn(create_cue_task("next"), 40, settings)


def test_a_callback_saves_each_agent_of_a_population_and_all_joint_tasks(tmp_path):
    agents = [create_agent(seed=seed) for seed in range(2)]

    def save_and_stop():
        for index, agent in enumerate(agents):
            agent.save(tmp_path / str(index))
        raise el.StopLearning

    el.learn_together(
        agents,
        create_steer_task(),
        100,
        create_quick_settings(),
        on_progress=call_at(60, save_and_stop),
    )
    saved = [el.load(tmp_path / str(index)) for index in range(2)]
    assert list(map(get_digests, saved)) == list(map(get_digests, agents))
    agents = [create_agent("finetune")]
    agents[0].learn(
        [create_cue_task(), create_steer_task()],
        200,
        create_quick_settings(),
        on_progress=call_at(120, save_and_stop),
    )
    assert get_digests(el.load(tmp_path / "0")) == get_digests(agents[0])


@pytest.mark.parametrize(
    "call", [lambda a: learn_task(a, create_steer_task()), lambda a: a.drop("cue")]
)
def test_a_callback_cannot_change_the_agent(call):
    agent = create_agent()
    learn_task(agent, create_cue_task())
    with pytest.raises(el.UsageError, match="while the agent is learning"):
        agent.learn(
            create_steer_task(), 60, create_quick_settings(), on_progress=lambda _: call(agent)
        )


@pytest.fixture
def disk(monkeypatch):
    """Set `disk["is_full"]` to make every write fail."""
    state = {"is_full": False}

    def fsync(_):
        if state["is_full"]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    return state


def test_training_continues_on_a_full_disk_and_later_checkpoints_are_complete(
    disk, tmp_path, schedule_crash
):
    def fill_disk_temporarily(progress):
        disk["is_full"] = 30 <= progress.steps < 50

    agent, checkpoints = create_agent(), el.Checkpointing(tmp_path, every=0)
    schedule_crash(70)
    with pytest.warns(UserWarning, match="could not be written"), pytest.raises(el.RunError):
        agent.learn(
            CRASHING,
            100,
            create_quick_settings(),
            on_progress=fill_disk_temporarily,
            checkpoints=checkpoints,
        )
    schedule_crash(None)
    agent.learn(CRASHING, 100, create_quick_settings(), checkpoints=checkpoints)
    assert len(Probe.actions_taken) <= 30 + 2 * 5
    expected = create_agent()
    learn_task(expected, CRASHING, 100)
    assert get_digests(agent) == get_digests(expected)


def test_ctrl_c_keeps_the_stage_in_memory_if_no_checkpoint_can_be_written(disk, tmp_path):
    agent, disk["is_full"] = create_agent(), True
    with pytest.warns(UserWarning, match="could not be written"), pytest.raises(KeyboardInterrupt):
        agent.learn(
            create_cue_task(),
            100,
            create_quick_settings(),
            on_progress=call_at(60, press_ctrl_c),
            checkpoints=tmp_path,
        )
    assert agent.tasks == ["cue"]


@pytest.mark.parametrize(
    ("edit", "is_reused"),
    [
        (("return 1.0, True", "return 2.0, True"), False),
        (("output.relu()", "output.tanh()"), False),
        (("UNRELATED = 1", "UNRELATED = 2"), True),
    ],
    ids=["env", "layer", "elsewhere"],
)
def test_a_finished_stage_is_reused_unless_its_code_was_edited(
    edit, is_reused, tmp_path, monkeypatch
):
    source = textwrap.dedent("""
        import dataclasses, torch, probes, everlearn as el
        UNRELATED = 1
        class Env(probes.Endless):
            def compute_outcome(self, action):
                return 1.0, True
        @dataclasses.dataclass(frozen=True)
        class Hidden(el.Layer):
            def build(self):
                return torch.nn.Linear(1, 4)
            def build_adapter(self):
                return self.build()
            def activate(self, output):
                return output.relu()
        def model(task):
            return el.Blueprint({"observation": [Hidden("fc1")]}, [], el.Head("out", 4, 2))
    """)
    for text in (source, source.replace(*edit)):
        monkeypatch.setitem(sys.modules, "script", script := types.ModuleType("script"))
        exec(text, vars(script))
        Probe.actions_taken.clear()
        create_agent(network=script.model).learn(
            script.Env, 30, create_quick_settings(), checkpoints=tmp_path
        )
    assert len(Probe.actions_taken) == (0 if is_reused else 30)
