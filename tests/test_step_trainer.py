"""`create_trainer` learns what `learn` does, with every method and option."""

import gc
from statistics import fmean

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.wrappers import TimeLimit
from helpers import (
    ALL_METHODS,
    RecordingMethod,
    create_agent,
    create_quick_settings,
    learn_task,
    save_and_reload,
    steer_by_speed,
)
from probes import Corridor, Cue, Endless, MaskedRoomsEnv, Probe, Recall, Steer, SuccessInfoEnv
from user_loops import create_trainer, run_steps, train_in_loop

import everlearn as el
from everlearn.backend.capture import _CapturedFunction
from everlearn.training.collector import Collector
from everlearn.training.gradient_updater import GradientUpdater

GREEDY_SETTINGS = {"epsilon_end": 0.1, "epsilon_steps": 50}


class Cart(Probe):
    """Ignores its seed, so that `learn` and a user's loop see the same episodes."""

    observation_space = Box(-9, 9, (2,))

    def __init__(self, is_continuous=False):
        self.action_space = Box(-1, 1, (1,)) if is_continuous else Discrete(2)

    def begin_episode(self):
        self.position = 0.0

    def observe(self):
        return np.float32([self.position, self.step_count / 2])

    def compute_outcome(self, action):
        self.position += float(np.sum(action)) - 0.4
        return self.position, self.position < -1


def record_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or function(*a, **k))
    return calls


@pytest.mark.parametrize(
    ("method", "is_continuous", "settings"),
    [
        *((method, False, GREEDY_SETTINGS) for method in ALL_METHODS),
        ("grow", False, {"n_step": 3, "cut_returns": True, "priority_exponent": 0.6, "clues": 2}),
        ("grow", True, {"actor_period": 2, "critic_bins": 11, "steps_per_update": 0.7}),
    ],
)
@pytest.mark.sampled(stride=7)
def test_weights_equal_those_of_learn(method, is_continuous, settings):
    agents = create_agent(method), create_agent(method)
    task = el.Task(Cart, "robot", kwargs={"is_continuous": is_continuous}, max_episode_steps=6)
    expected = learn_task(agents[0], task, 50, envs=1, **settings)
    stage = train_in_loop(agents[1], task.make_env(), 50, settings=settings, max_episode_steps=6)
    assert agents[1].digest("robot") == agents[0].digest("robot")
    assert (stage.steps, stage.episodes, stage.curve) == (50, expected.episodes, [])
    assert stage.metrics["loss"] == expected.metrics["loss"]


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize("has_wrapper", [True, False])
def test_truncation_bootstraps(has_wrapper):
    agent, env = create_agent(), TimeLimit(Endless(), 3) if has_wrapper else Endless()
    settings = {"gamma": 0.5, "target_period": 5, "steps_per_update": 1}
    limit = None if has_wrapper else 3
    stage = train_in_loop(agent, env, 240, settings=settings, max_episode_steps=limit)
    assert stage.episodes == 80
    assert agent.policy("robot").values(env.reset()[0]) == pytest.approx([2, 2], abs=0.05)


@pytest.mark.parametrize("is_announced", [True, False])
def test_a_reset_within_an_episode_is_no_transition(is_announced):
    agent, env = create_agent(RecordingMethod), Corridor(length=9, reuse_array=True)
    with create_trainer(agent, env, settings={"observation_scaling": "bounds"}) as trainer:
        while trainer.is_learning:
            observation, _ = env.reset()
            if is_announced:
                trainer.abort_episode()
            for _ in range(3):
                trainer.record_step(*env.step(trainer.select_action(observation)))
    batch = agent.method.batch
    first, second = (own["observation"].argmax(1) for own in (batch.inputs, batch.next_inputs))
    assert set(zip(first.tolist(), second.tolist(), strict=True)) == {(0, 1), (1, 2), (2, 3)}


def test_replay_stores_the_executed_action():
    agent, env = create_agent(RecordingMethod), Cue(first_action=-1)
    with create_trainer(agent, env) as trainer:
        while trainer.is_learning:
            trainer.select_action(env.reset()[0])
            with pytest.raises(el.UsageError, match="action must be from -1 to 0"):
                trainer.record_step(*env.step(0), action=1)
            trainer.record_step(*env.step(0), action=0)
    assert set(agent.method.batch.actions.tolist()) == {1}


def test_run_updates_changes_only_when_updates_run(monkeypatch):
    expected, agent, env = create_agent(), create_agent(), Cart()
    train_in_loop(expected, env)
    with create_trainer(agent, env) as trainer:
        updates = record_calls(monkeypatch, GradientUpdater, "run_update")
        observation, _ = env.reset()
        while trainer.is_learning:
            action = trainer.select_action(observation)
            trainer.run_updates()
            update_count = len(updates)
            trainer.record_step(*(result := env.step(action)))
            assert len(updates) == update_count
            observation = env.reset()[0] if result[2] else result[0]
    assert agent.digest("robot") == expected.digest("robot")


def test_memory_is_learned_with_bounded_work_per_step(monkeypatch):
    agent, env = create_agent(), Recall()
    settings = {"learning_starts": 200, "steps_per_update": 1}
    trainer = create_trainer(agent, env, 420, settings=settings, memory="reservoir")
    stores = record_calls(monkeypatch, Collector, "store_step")
    updates = record_calls(monkeypatch, GradientUpdater, "run_update")
    counts = [(0, 0)]
    while trainer.is_learning:
        observation, terminated = env.reset()[0], False
        while not terminated:
            observation, reward, terminated, *_ = env.step(trainer.select_action(observation))
            trainer.record_step(observation, reward, terminated, False)
            counts.append((len(stores), len(updates)))
    assert (np.diff(counts, axis=0).max(axis=0) <= [9, 2]).all()
    assert len(updates) == 420 - 200 - 1
    assert fmean(run_steps(trainer, env, 30)) == pytest.approx(1 / 3)  # Greedy, past the budget.
    assert trainer.finish().steps == 420
    assert agent.evaluate(el.Task(Recall, "robot")).mean == 1


@pytest.mark.parametrize("actions", [("left", "right"), ()])
def test_steps_replay_graphs_and_capture_none(actions, monkeypatch):
    env, settings = Steer(actions=actions), {"actor_period": 2, "priority_exponent": 0.5}
    trainer = create_trainer(create_agent(), env, settings=settings, memory="reservoir")
    captures = record_calls(monkeypatch, _CapturedFunction, "_run_warm_up")
    eager_updates = record_calls(monkeypatch, GradientUpdater, "_compute_loss")
    run_steps(trainer, env)
    assert (captures, eager_updates) == ([], [])
    assert trainer.finish().metrics["loss"]


def test_a_new_reward_scale_captures_no_graph(monkeypatch):
    trainer = create_trainer(create_agent(), env := Steer())
    captures = record_calls(monkeypatch, _CapturedFunction, "_run_warm_up")
    run_steps(trainer, env, 30)
    env.gain = 1e3
    run_steps(trainer, env)
    assert captures == []
    assert trainer.finish().metrics["td_error"][-1][1] > 10


def test_latency_is_reported():
    trainer = create_trainer(create_agent(), env := Cue())
    assert trainer.latency == (0, 0, 0, 0)
    run_steps(trainer, env)
    latency = trainer.latency
    assert 0 < latency.action_median < latency.median <= latency.worst
    assert trainer.finish().notes["latency"] == latency._asdict()


def test_action_masks():
    agent = create_agent()
    train_in_loop(agent, MaskedRoomsEnv(), 300, action_mask=True)
    assert agent.policy("robot")(np.float32([1, 0]), action_mask=[1, 1, 0]) == 1


@pytest.mark.parametrize(
    "action_space",
    [
        MultiDiscrete([2, 3]),
        Box(2, 10, (2,)),
        Tuple([Discrete(3, start=-1), MultiBinary(2)]),
        Dict(gear=Discrete(3), throttle=Box(0, 1)),
    ],
)
def test_composite_spaces(action_space):
    parts = Discrete(3, start=4), MultiBinary(2), MultiDiscrete([2, 3], start=[1, 1])
    space = Dict(image=Box(1, 255, (6, 6, 3), np.uint8), parts=Tuple(parts), speed=Box(2, 3))
    agent, settings = create_agent(network=None), create_quick_settings(envs=1, learning_starts=4)
    space.seed(0)
    action_space.seed(0)
    with agent.create_trainer("robot", space, action_space, 8, settings) as trainer:
        while trainer.is_learning:
            assert action_space.contains(trainer.select_action(space.sample()))
            trainer.record_step(
                space.sample(), np.float32([1]), np.False_, 0, action=action_space.sample()
            )
    assert action_space.contains(agent.policy("robot")(space.sample()))


def test_callbacks_success_and_stopping_rules():
    events = []

    class Recorder(el.Callback):
        def handle_stage_start(self, *arguments):
            events.append(arguments)

        def handle_episode_end(self, *arguments):
            events.append(arguments)

        def handle_stage_end(self, stage, index):
            events.append(agent.stage_count)

    agent, settings = create_agent(), {"max_episodes": 2}
    stage = train_in_loop(agent, SuccessInfoEnv(), settings=settings, callbacks=Recorder())
    assert events == [(0, "robot", 60, 0), (3, 3.0, 3, 0), (6, 3.0, 3, 0), 1]
    assert stage.steps == 6
    assert stage.metrics["success_rate"][0] == (3, 1.0)


def test_a_teacher_reads_keys_that_the_task_omits():
    agent, env = create_agent(), Steer(as_dict=True)
    teacher = el.Teacher(lambda o: 2 * int(o["speed"][0] > 0), observe=["speed"])
    stage = train_in_loop(agent, env, teachers=[teacher], observe=["wheel"])
    assert stage.notes["teachers"] == [["<lambda>", 5.0]]


def test_teachers_take_turns():
    teachers = [steer_by_speed, lambda observation: 2 - steer_by_speed(observation)]
    stage = train_in_loop(create_agent(), Steer(), teachers=teachers)
    assert [score for _, score in stage.notes["teachers"]] == [5.0, -5.0]


def test_a_dataset_is_learned_before_the_first_step():
    episodes = [
        {
            "observations": np.eye(2)[[cue, cue]],
            "actions": [action],
            "rewards": [float(action == cue)],
            "terminations": [True],
            "truncations": [False],
        }
        for cue, action in np.ndindex(2, 2)
    ]
    agent, settings = create_agent(), {"pretraining_updates": 60}
    with create_trainer(agent, env := Cue(), settings=settings, dataset=episodes) as trainer:
        assert [agent.policy("robot")(cue) for cue in np.eye(2)] == [0, 1]
        run_steps(trainer, env)
    assert trainer.finish().notes["dataset_steps"] == 4


@pytest.fixture(scope="module")
def simulated_agent_directory(tmp_path_factory):
    agent, directory = create_agent("grow"), tmp_path_factory.mktemp("trainer") / "agent"
    learn_task(agent, el.Task("probes:Steer", "simulator"), 400, eval_every=400)
    agent.save(directory)
    return directory


@pytest.mark.sampled(stride=3)
@pytest.mark.parametrize(
    ("name", "start_from"), [("robot", "simulator"), ("robot", None), ("simulator", None)]
)
def test_grow_starts_from_a_stored_policy_without_trials(
    name, start_from, simulated_agent_directory, actions_taken
):
    agent = el.load(simulated_agent_directory, imports=["helpers", "probes"])
    trainer = create_trainer(agent, env := Steer(), name=name, start_from=start_from)
    assert agent.evaluate(el.Task("probes:Steer", name)).mean > 4
    actions_taken.clear()
    run_steps(trainer, env)
    stage = trainer.finish()
    assert stage.steps == len(actions_taken) == 60
    assert stage.notes.get("started_from") == (None if name == "simulator" else "simulator")
    assert (stage.settings["envs"], stage.settings["eval_every"]) == (1, 0)
    assert agent.evaluate("simulator").mean > 4


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize(("name", "gain"), [("simulator", -1.0), ("robot", -1e-4)])
def test_grow_unlearns_a_wrong_policy(name, gain, simulated_agent_directory):
    agent = el.load(simulated_agent_directory, imports=["helpers", "probes"])
    train_in_loop(agent, Steer(gain=gain), 300, name)
    assert agent.evaluate(el.Task("probes:Steer", name), episodes=20).mean < -3


@pytest.mark.parametrize("method", ["grow", "ewc", "packnet"])
@pytest.mark.sampled(stride=4)
def test_consecutive_trainers_and_learn_continue_each_other(method):
    agent, settings = create_agent(method), {"continuation_megabytes": 10}
    train_in_loop(agent, Cue(), 24, name="earlier")
    stages = [train_in_loop(agent, Steer(), 24, settings=settings) for _ in range(2)]
    stages.append(learn_task(agent, el.Task(Steer, "robot"), 24, **settings))
    assert [stage.settings["learning_starts"] for stage in stages] == [20, 0, 0]
    assert [stage.settings["envs"] for stage in stages] == [1, 1, 2]


def test_a_saved_agent_acts_and_accepts_any_env_with_its_spaces(tmp_path):
    train_in_loop(trained := create_agent("grow"), Cue(), 100)
    agent = save_and_reload(trained, tmp_path / "agent")
    assert [agent.policy("robot")(cue) for cue in np.eye(2)] == [0, 1]
    with pytest.raises(el.UsageError, match="create_trainer, so it has no env"):
        agent.evaluate("robot")
    with pytest.raises(el.UsageError, match="other spaces"):
        agent.evaluate(el.Task(Steer, "robot"))
    with pytest.raises(el.UsageError, match="already defined with memory"):
        create_trainer(agent, Cue(), memory="reservoir")
    with pytest.raises(el.UsageError, match="other spaces"):
        create_trainer(agent, Steer())
    assert agent.evaluate(el.Task(Cue, "robot", kwargs={"reward": 2.0})).mean == 2
    assert agent.evaluate(el.Task(Cue, "robot")).mean == 1


def test_the_users_torch_state_is_untouched_and_has_no_effect():
    train_in_loop(expected := create_agent(), Cart())
    agent, generator_state = create_agent(), torch.get_rng_state()
    torch.set_num_threads(2)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), torch.autocast("cpu"):
            trainer = create_trainer(agent, env := Cart())
            run_steps(trainer, env)
            assert (torch.get_num_threads(), torch.get_default_dtype()) == (2, torch.float64)
            assert torch.is_inference_mode_enabled()
            trainer.finish()
    finally:
        torch.set_num_threads(1)
        torch.set_default_dtype(torch.float32)
    assert torch.equal(torch.get_rng_state(), generator_state)
    assert agent.digest("robot") == expected.digest("robot")
    learn_task(agent, el.Task(Cart, "robot"))


@pytest.mark.slow
def test_objects_are_frozen_only_while_a_trainer_is_open(monkeypatch):
    monkeypatch.setattr("everlearn.core.garbage_collection._open_blocks", set())
    gc.unfreeze()
    first, second = (create_trainer(create_agent(), Cue()) for _ in range(2))
    first.finish()
    assert gc.get_freeze_count() > 10_000
    del second
    assert gc.get_freeze_count() == 0
