"""A stage that is stopped and resumed gives the result of an uninterrupted one."""

import os
import shutil
import signal
import sys
from collections import Counter, defaultdict
from itertools import count
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
from action_probes import MIXED, create_action_task
from goal_probes import BitFlipping, PointReacher
from gymnasium.spaces import Box
from helpers import (
    ALL_METHODS,
    RecordingMethod,
    collect_policy_outputs,
    create_agent,
    create_method_settings,
    create_quick_settings,
    create_steer_task,
    tiny,
)
from probes import Drift, MaskedRoomsEnv, Probe, Recall, Reverse, Simulator

import everlearn as el
from everlearn.training.checkpoints import CheckpointManager

STATEFUL_SETTINGS = {
    "learning_starts": 8,
    "steps_per_update": 4,
    "batch_size": 8,
    "n_step": 3,
    "replay_size": 24,
    "epsilon_end": 0.2,
    "epsilon_steps": 30,
    "longest_hold": 4,
    "cut_returns": True,
    "noise_memory": 5.0,
    "eval_every": 25,
    "eval_episodes": 1,
}
LAST_STEP = "the last step"
WALK = el.Task(Drift, "walk", max_episode_steps=7)


class Killed(BaseException):
    pass


@pytest.fixture(autouse=True)
def _skip_slow_operations(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr("everlearn.methods.ewc._FISHER_BATCH_COUNT", 3)


@pytest.fixture
def stop_at(monkeypatch):
    """Return a function that sets the step counts at which every stage is saved and killed.

    A checkpoint is also saved at every fifth step.
    """
    save_checkpoint, stop_steps, step_counts = CheckpointManager.save_checkpoint, [], {}

    def save_and_kill(self, trainer, envs):
        tasks = list(trainer.task_trainers.values())
        step_count = sum(task.step_count for task in tasks)
        first = tasks[0].stage_states[0]
        stage_id = (type(first.method), *first.seed_sequence.entropy)
        previous_count, step_counts[stage_id] = step_counts.get(stage_id, 0), step_count
        assert step_count > previous_count, "The stage did not resume from its checkpoint."
        should_stop = any(
            not trainer.is_learning if step == LAST_STEP else previous_count < step <= step_count
            for step in stop_steps
        )
        if should_stop or step_count % 5 == 0:
            save_checkpoint(self, trainer, envs)
        if should_stop:
            raise Killed

    def set_stop_steps(*steps):
        stop_steps[:] = steps

    monkeypatch.setattr(CheckpointManager, "save_checkpoint", save_and_kill)
    return set_stop_steps


@pytest.fixture
def checkpointing(tmp_path):
    return el.Checkpointing(tmp_path / "checkpoints", every=0)


@pytest.fixture
def assert_resumes(stop_at, checkpointing):
    """Return a function that compares `script(checkpoints)` with and without stops."""

    def run(script, *steps, stages=1):
        expected = summarize_results(*script(None))
        stop_at(*steps, LAST_STEP)
        stop_count, actual = run_until_finished(lambda: script(checkpointing))
        assert summarize_results(*actual) == expected
        assert stop_count >= stages * len(steps) + 1
        assert not list(checkpointing.path.glob("learning-*/*.zst"))
        assert summarize_results(*script(checkpointing)) == expected
        return actual

    return run


def run_until_finished(script):
    for stop_count in range(50):
        try:
            return stop_count, script()
        except Killed:
            continue
    raise AssertionError("The script did not finish in 50 attempts.")


def summarize_results(agents, stages):
    return (
        [{task: agent.digest(task) for task in agent.tasks} for agent in agents],
        [{k: t.tolist() for k, t in agent.method.tensors.items()} for agent in agents],
        [agent.stage_count for agent in agents],
        list(map(remove_timings, stages)),
    )


def remove_timings(stage):
    metrics = {key: values for key, values in stage.metrics.items() if key != "steps_per_second"}
    return msgspec.structs.replace(stage, seconds=0, metrics=metrics)


def create_script(method, *tasks, steps=48, settings=None, **arguments):
    settings = create_method_settings(method, **STATEFUL_SETTINGS) if settings is None else settings

    def script(checkpoints):
        agent = create_agent(method, **arguments)
        stages = [agent.learn(t, steps, settings, checkpoints=checkpoints) for t in tasks]
        return [agent], stages

    return script


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize("env", [BitFlipping, PointReacher])
def test_hindsight_relabeling_resumes(assert_resumes, env):
    task = el.Task(env, kwargs={"size": 3}, max_episode_steps=11)
    _, (stage,) = assert_resumes(create_script("scratch", task), 13, 19, 31)
    assert stage.settings["hindsight_share"] == 0.8


def test_mixed_discrete_and_continuous_actions_resume(assert_resumes):
    task = create_action_task(MIXED, memory="reservoir")
    assert_resumes(create_script("scratch", task, steps=32), 19)


def build_image_model(task):
    """Return a blueprint of tuples, which a loaded agent has as lists."""
    (entry,) = (entry for entry in task.inputs if entry.kind == "image")
    channels, height, width = entry.network_shape
    kernel = height // 2
    encoders = {
        other.name: (el.Dense("fc1", other.size, 8),) for other in task.inputs if other != entry
    }
    cells = (height // kernel) * (width // kernel)
    encoders[entry.name] = (
        el.Conv("c", channels, 2, kernel, kernel),
        el.Dense("fc1", 2 * cells, 8),
    )
    return el.Blueprint(encoders, (), el.Head("fc3", 8, task.actions.count))


@pytest.mark.parametrize("actions", [("left", "right"), None], ids=["dqn", "sac"])
@pytest.mark.parametrize("method", ALL_METHODS)
@pytest.mark.sampled(stride=10)
def test_every_method_resumes_on_a_first_task_a_second_and_a_revisit(
    method, actions, assert_resumes
):
    first, second = (
        create_steer_task("a", actions=actions),
        create_steer_task("b", actions=actions, gain=2),
    )
    assert_resumes(create_script(method, first, second, "a", steps=40), 14, stages=3)


@pytest.mark.slow
def test_grow_resumes_after_a_warm_start(assert_resumes):
    settings = create_method_settings(
        "grow", **STATEFUL_SETTINGS | {"steps_per_update": 2, "replay_size": 200}
    )
    script = create_script(
        "grow", create_steer_task("a"), create_steer_task("b", gain=2), steps=240, settings=settings
    )
    _, (_, second) = assert_resumes(script, 50)
    assert second.notes["started_from"] == "a"


def test_the_example_of_a_user_method_resumes(assert_resumes, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples" / "comparison")
    settings = create_quick_settings(**STATEFUL_SETTINGS) | {"rehearsal.memories": 20}
    assert_resumes(
        create_script("rehearsal:Rehearsal", WALK, create_steer_task(), "walk", settings=settings),
        22,
        stages=3,
    )
    del sys.modules["rehearsal"]


class CountingMethod(RecordingMethod):
    def begin(self, lesson):
        return CountingPlan(self.build(lesson.layout, None))


class CountingPlan(el.Plan):
    def __init__(self, network):
        super().__init__(network)
        self.by_name, self.by_step = defaultdict(list), Counter()

    def update(self, steps):
        self.by_name[f"tens {steps // 10}"].append(torch.rand(()).item())
        self.by_step[steps // 10] += 1
        self.notes = {"names": dict(self.by_name), "steps": list(map(list, self.by_step.items()))}
        return super().update(steps)


def test_plan_attributes_and_the_torch_rng_resume(assert_resumes):
    assert_resumes(create_script(CountingMethod, WALK), 22)


def test_a_stage_resumes_from_every_single_step(assert_resumes):
    script = create_script(
        "scratch",
        WALK,
        settings=create_quick_settings(**STATEFUL_SETTINGS | {"replay_size": 10}),
        steps=41,
    )
    assert_resumes(script, *range(2, 41, 2))


@pytest.mark.parametrize(
    ("task", "settings", "network"),
    [
        (el.Task(Drift, memory="reservoir", max_episode_steps=7), {}, tiny),
        (create_steer_task(memory="reservoir", actions=None), {"priority_exponent": 0.6}, tiny),
        (el.Task(Recall, kwargs={"kind": "image"}), {}, build_image_model),
        (el.Task(Recall, kwargs={"kind": "image"}, memory="reservoir"), {}, build_image_model),
        (el.Task(MaskedRoomsEnv, action_mask=True), {}, tiny),
        (create_steer_task(as_dict=True), {"priority_exponent": 0.6, "optimizer": "amsgrad"}, tiny),
        (WALK, {"target_episodes": 2, "epsilon_episodes": 5, "optimizer": "rmsprop"}, tiny),
        (el.Task(Reverse, memory="reservoir"), {}, tiny),
    ],
    ids=[
        "memory",
        "sac memory",
        "image",
        "image memory",
        "masks",
        "priorities",
        "episodes",
        "tape",
    ],
)
@pytest.mark.sampled(stride=5)
def test_every_task_type_resumes_in_the_warm_up_and_after(task, settings, network, assert_resumes):
    settings = create_quick_settings(
        **STATEFUL_SETTINGS | {"steps_per_update": 12, "envs": 4} | settings
    )
    script = create_script("scratch", task, steps=280, settings=settings, network=network)
    assert_resumes(
        script, 4, 12, 132, 268
    )  # Scaling is fitted at 8, 16 and so on, and last at 256.


@pytest.mark.slow
def test_a_revisit_resumes_with_a_reloaded_agent(assert_resumes):
    task = el.Task(Recall, "recall", kwargs={"kind": "image"}, memory="reservoir")
    assert_resumes(
        create_script("finetune", task, "recall", network=build_image_model), 40, stages=2
    )


@pytest.mark.parametrize(
    ("env", "feature"),
    [
        ("MountainCar-v0", "clues"),
        ("MountainCarContinuous-v0", "clues"),
        ("FrozenLake-v1", "loop_epsilon"),
    ],
)
@pytest.mark.sampled(stride=4)
def test_the_default_settings_resume(env, feature, assert_resumes):
    task = el.Task(env, max_episode_steps=15)
    settings = {"steps_per_update": 8, "eval_episodes": 1, "eval_every": 50, "cores": 1}
    _, (stage,) = assert_resumes(
        create_script("scratch", task, steps=100, settings=settings), 9, 52
    )
    assert stage.settings[feature]


@pytest.mark.parametrize("method", ["finetune", "soft-module", "grow"])
@pytest.mark.sampled(stride=4)
def test_joint_training_resumes(method, assert_resumes):
    def script(checkpoints):
        agent, tasks = (
            create_agent(method),
            [WALK, create_steer_task("a"), create_steer_task("b", actions=None)],
        )
        settings = create_method_settings(method, **STATEFUL_SETTINGS)
        return [agent], agent.learn(tasks, [50, 30, 41], settings, checkpoints=checkpoints)

    assert_resumes(script, 10, 70)


@pytest.mark.slow
def test_a_simulator_with_one_instance_resumes_with_deferred_evaluations(
    assert_resumes, open_simulators
):
    settings = create_method_settings("grow", **STATEFUL_SETTINGS | {"envs": 1, "eval_every": 11})
    tasks = [el.Task(Simulator, name, kwargs={"gain": gain}) for name, gain in [("a", 1), ("b", 2)]]
    assert_resumes(create_script("grow", *tasks, settings=settings), 3, 12, 23, stages=2)
    assert not open_simulators


def test_a_callback_evaluates_on_a_single_instance_simulator_without_changing_the_result(
    open_simulators,
):
    task, evaluations = el.Task(Simulator, "simulator"), []
    settings = create_quick_settings(**STATEFUL_SETTINGS | {"envs": 1, "eval_every": 11})

    class EvaluatingCallback(el.Callback):
        def handle_progress(self, progress):
            evaluations.append(agent.evaluate(task, episodes=2))

    expected = summarize_results(*create_script("scratch", task, settings=settings)(None))
    agent = create_agent("scratch")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("everlearn.training.loop._PROGRESS_INTERVAL_SECONDS", 0)
        stage = agent.learn(task, 48, settings, callbacks=EvaluatingCallback())
    assert summarize_results([agent], [stage]) == expected
    assert len(evaluations) >= 48
    assert evaluations[-1] == agent.evaluate(task, episodes=2)
    assert not open_simulators


class ContinuousDrift(Drift):
    action_space = Box(-1, 1, (1,))

    def compute_outcome(self, action):
        return super().compute_outcome(float(action[0]))


@pytest.mark.parametrize(
    ("method", "env", "memory"),
    [
        ("scratch", Drift, "none"),
        ("finetune", ContinuousDrift, "reservoir"),
        ("grow", Drift, "reservoir"),
    ],
)
@pytest.mark.sampled(stride=4)
def test_a_population_whose_seeds_stop_early_resumes(method, env, memory, assert_resumes):
    task = el.Task(env, "walk", memory=memory)
    settings = create_method_settings(method, **STATEFUL_SETTINGS, max_episodes=7)

    def script(checkpoints):
        agents = [create_agent(method, seed) for seed in range(4)]
        return agents, el.learn_together(agents, task, 90, settings, checkpoints=checkpoints)

    _, stages = assert_resumes(script, *range(6, 40, 12))
    assert len({stage.steps for stage in stages}) > 2
    assert {stage.settings["population"] for stage in stages} == {4}


def test_running_normalization_resumes_after_the_first_seed_has_stopped(
    assert_resumes, monkeypatch
):
    monkeypatch.setattr("everlearn.training.running_normalization._STEPS_PER_MERGE", 4)
    monkeypatch.setattr("everlearn.policies.normalization._MAX_STD_RATIO", 1)
    monkeypatch.setattr("everlearn.training.calibration.MIN_FINAL_CALIBRATION_STEPS", 8)
    task = el.Task(Drift, "walk")
    settings = create_quick_settings(**STATEFUL_SETTINGS, max_episodes=7)

    def script(checkpoints):
        agents = [create_agent(seed=seed) for seed in (0, 1)]
        return agents, el.learn_together(agents, task, 90, settings, checkpoints=checkpoints)

    first, second = (stage.steps for stage in script(None)[1])
    assert first + 4 <= second
    assert_resumes(script, first)


def test_identical_agents_and_separate_populations_resume_in_one_call(assert_resumes):
    def script(checkpoints):
        agents = [create_agent(method) for method in ("scratch", "scratch", "packnet")]
        return agents, el.learn_together(
            agents, WALK, 40, create_quick_settings(**STATEFUL_SETTINGS), checkpoints=checkpoints
        )

    assert_resumes(script, 20, stages=2)


@pytest.mark.slow
def test_atari_resumes_with_worker_processes_and_on_other_cores(stop_at, checkpointing):
    task = el.Task("ALE/Breakout-v5", max_episode_steps=25)

    def script(checkpoints, cores):
        settings = create_quick_settings(
            **STATEFUL_SETTINGS | {"eval_every": 0, "cores": cores, "steps_per_update": 8}
        )
        (agent,), (stage,) = create_script(
            "scratch", task, steps=90, settings=settings, network=build_image_model
        )(checkpoints)
        return agent.digest(task.name), stage.episodes

    stop_at(66)
    with pytest.raises(Killed):
        script(checkpointing, cores=1)
    assert script(checkpointing, cores=2) == script(None, cores=1)


def test_a_stop_while_the_method_finishes_repeats_no_training(
    checkpointing, monkeypatch, actions_taken
):
    script = create_script(
        "ewc", WALK, settings=create_quick_settings(**STATEFUL_SETTINGS | {"eval_every": 0})
    )
    expected = summarize_results(*script(None))

    def kill(*_):
        raise Killed

    with monkeypatch.context() as patch:
        patch.setattr("everlearn.methods.ewc._estimate_fisher_diagonal", kill)
        with pytest.raises(Killed):
            script(checkpointing)
    actions_taken.clear()
    assert (summarize_results(*script(checkpointing)), actions_taken) == (expected, [])


def test_a_script_skips_the_calls_that_finished_and_only_those(tmp_path, actions_taken):
    def script(*tasks, **settings):
        actions_taken.clear()
        return create_script("ewc", *tasks, settings=create_quick_settings() | settings)(
            str(tmp_path)
        )

    expected = summarize_results(*script(WALK, create_steer_task()))
    assert (summarize_results(*script(WALK, create_steer_task())), actions_taken) == (expected, [])
    (agent,), _ = script(WALK, create_steer_task(), "walk")
    assert len(actions_taken) == 48
    assert collect_policy_outputs(agent, create_steer_task())
    script(WALK, create_steer_task(), gamma=0.5)
    assert len(actions_taken) == 96


def test_agents_that_differ_only_in_their_method_s_tensors_have_different_keys(
    tmp_path, actions_taken
):
    for scale in (1, 2):
        (agent,), _ = create_script("ewc", WALK)(None)
        agent.method.tensors = {key: t * scale for key, t in agent.method.tensors.items()}
        actions_taken.clear()
        agent.learn(
            create_steer_task(), 20, create_quick_settings(learning_starts=8), checkpoints=tmp_path
        )
        assert len(actions_taken) == 20


def test_leftover_replay_of_a_finished_task_is_deleted_by_the_next_call(checkpointing, monkeypatch):
    script = create_script("scratch", WALK, steps=12)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", lambda *_, **__: None)
        script(checkpointing)
    assert list(checkpointing.path.rglob("*.zst"))
    script(checkpointing)
    assert not list(checkpointing.path.rglob("*.zst"))


def test_checkpoints_hold_no_more_frames_than_replay_does(stop_at, checkpointing):
    stop_at(200)
    with pytest.raises(Killed):
        create_script("scratch", WALK, steps=210, settings=create_quick_settings(replay_size=20))(
            checkpointing
        )
    assert len(list(checkpointing.path.rglob("replay-*"))) <= 4


def test_clearing_keeps_unrelated_files(checkpointing):
    create_script("scratch", WALK, steps=12)(checkpointing)
    (checkpointing.path / "learning-notes").mkdir()
    checkpointing.clear()
    assert [path.name for path in checkpointing.path.iterdir()] == ["learning-notes"]


class Interrupting(Drift):
    """Raises SIGINT whenever the total step count equals an entry of `interrupt_steps`."""

    interrupt_steps = ()

    def step(self, action):
        for _ in range(Interrupting.interrupt_steps.count(len(Probe.actions_taken))):
            signal.raise_signal(signal.SIGINT)
        return super().step(action)


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize("interrupt_count", [1, 2])
def test_ctrl_c_rolls_back_and_the_same_call_resumes(
    interrupt_count, tmp_path, monkeypatch, actions_taken
):
    settings, task = (
        create_quick_settings(**STATEFUL_SETTINGS | {"eval_every": 0}),
        el.Task(Interrupting, "other"),
    )
    expected = summarize_results(
        *create_script("finetune", WALK, task, steps=100, settings=settings)(None)
    )
    (agent,), stages = create_script("finetune", WALK, steps=100, settings=settings)(None)
    before = collect_policy_outputs(agent, WALK)
    actions_taken.clear()
    with monkeypatch.context() as patch:
        patch.setattr(Interrupting, "interrupt_steps", (80,) * interrupt_count)
        with pytest.raises(KeyboardInterrupt):
            agent.learn(task, 100, settings, checkpoints=el.Checkpointing(tmp_path, every=1e6))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert (agent.tasks, collect_policy_outputs(agent, WALK)) == (["walk"], before)

    actions_taken.clear()
    stages.append(agent.learn(task, 100, settings, checkpoints=tmp_path))
    assert summarize_results([agent], stages) == expected
    # The last 18 steps, and two open episodes replayed. A second Ctrl-C does not wait to save.
    assert len(actions_taken) <= 18 + 2 * 11 if interrupt_count == 1 else len(actions_taken) == 100


def test_packnet_resumes_after_ctrl_c_in_the_weights_of_a_dropped_task(
    tmp_path, monkeypatch, actions_taken
):
    settings = create_quick_settings(**STATEFUL_SETTINGS | {"eval_every": 0})
    (agent,), _ = create_script("packnet", WALK, el.Task(Drift, "dropped"), settings=settings)(None)
    agent.drop("dropped")
    digest, task = agent.digest("walk"), el.Task(Interrupting, "other", max_episode_steps=5)
    actions_taken.clear()
    with monkeypatch.context() as patch:
        patch.setattr(Interrupting, "interrupt_steps", (80,))
        with pytest.raises(KeyboardInterrupt):
            agent.learn(task, 100, settings, checkpoints=tmp_path)
    assert agent.digest("walk") == digest

    actions_taken.clear()
    agent.learn(task, 100, settings, checkpoints=tmp_path)
    assert len(actions_taken) <= 18 + 2 * 5  # The remaining steps, and two open episodes.


class Unseeded(Probe):
    """Observes a unique episode number and the step count. Ten steps give a reward of 1 each."""

    observation_space = Box(0, 1000, (2,))
    numbers = count()

    def begin_episode(self):
        self.number = next(Unseeded.numbers)

    def observe(self):
        return np.float32([self.number, self.step_count])

    def compute_outcome(self, action):
        return 1.0, self.step_count == 10


class RecallingMethod(RecordingMethod):
    def finish(self, lesson, plan, sample):
        self.steps = lesson.arena.recall(3_000)
        return super().finish(lesson, plan, sample)


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize("memory", ["none", "reservoir"])
def test_an_env_that_ignores_its_seed_restarts_only_its_unfinished_episode(
    memory, stop_at, checkpointing
):
    settings = create_quick_settings(
        **STATEFUL_SETTINGS | {"replay_size": 200, "eval_every": 0, "gamma": 0.5}
    )
    task = el.Task(Unseeded, memory=memory)
    stop_at(6, 26, 54)  # Three steps into an episode, at an episode's start, and four steps in.
    _, ((agent,), (stage,)) = run_until_finished(
        lambda: create_script(RecallingMethod, task, steps=100, settings=settings)(checkpointing)
    )
    assert (stage.steps, stage.episodes) == (100, 2 * 4)
    steps = agent.method.steps
    (name,) = (entry.name for entry in task.format.inputs)
    assert (steps.next_observations[name] - steps.observations[name] == [0, 1]).all()
    assert len(np.unique(steps.observations[name], axis=0)) == 100 - 2 * 4
