"""Teachers: functions, models and stored tasks, with the student's observation or another."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from helpers import (
    ALL_METHODS,
    create_agent,
    create_cue_task,
    create_method_settings,
    create_quick_settings,
    create_steer_task,
    steer_by_speed,
)
from probes import Endless, MaskedRoomsEnv, Steer, TargetActionEnv

import everlearn as el
from everlearn.core.settings import GuidanceSettings
from everlearn.envs.batched import SerialEnv
from everlearn.envs.spaces import extract_input, read_inputs, restore_observation
from everlearn.replay.batch import Batch
from everlearn.training.imitation import ImitationLoss, ImitationSchedule

# With every reward replaced by zero, only imitation can give a good policy.
IMITATION_ONLY = {"termination_reward": 0.0, "imitation_weight": 10, "epsilon_end": 0.1}


def learn_by_imitation(task, teachers, steps=200, agent=None, **settings):
    agent = agent or create_agent()
    settings = create_quick_settings(**IMITATION_ONLY | settings)
    return agent, agent.learn(task, steps, settings, teachers=teachers)


class FakeModel:
    """Has the part of Stable-Baselines3's interface that a teacher needs."""

    def __init__(self, size=3, action_count=3, state=None):
        self.observation_space, self.action_space = Box(-9, 9, (size,)), Discrete(action_count)
        self.state = state

    def predict(self, observation, deterministic=False):
        assert deterministic
        return np.array(steer_by_speed(observation)), self.state


@pytest.mark.parametrize("teacher", [steer_by_speed, FakeModel()], ids=["function", "model"])
def test_a_student_reaches_its_teacher_s_score(teacher, actions_taken):
    agent, stage = learn_by_imitation(create_steer_task(), [teacher])
    assert stage.notes["teachers"][0][1] == 5
    assert len(actions_taken) == stage.steps == 200
    assert agent.evaluate("steer").mean == 5


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize(
    ("space", "targets"),
    [(Box(-2, 6, (2,)), [[0, 4], [5, 1]]), (MultiDiscrete([9, 9]), [[0, 4], [5, 1]])],
    ids=["continuous", "branches"],
)
def test_a_teacher_s_actions_are_in_the_env_s_units(space, targets):
    task = el.Task(TargetActionEnv, kwargs={"space": space, "targets": targets})
    agent, _ = learn_by_imitation(task, [lambda o: targets[o.argmax()]], 300)
    for observation, target in zip(np.eye(2, dtype=np.float32), targets, strict=True):
        assert agent.policy(task)(observation) == pytest.approx(target, abs=0.4)


class TwoViews(Steer):
    """The keys "state" and "copy" both show the speed, the second one negated."""

    def __init__(self):
        super().__init__()
        self.observation_space = Dict(state=Box(-9, 9, (3,)), copy=Box(-9, 9, (1,)))

    def observe(self):
        state = super().observe()
        return {"state": state, "copy": -state[1:2]}


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize(
    "policy", [lambda o: steer_by_speed(o["state"]), FakeModel()], ids=["function", "model"]
)
def test_a_teacher_reads_keys_that_the_student_does_not(policy):
    task = el.Task(TwoViews, observe=["copy"])
    agent, _ = learn_by_imitation(task, [el.Teacher(policy, observe=["state"])])
    assert agent.policy(task)({"copy": np.float32([-1])}) == 2
    assert agent.evaluate(task).mean == 5


def test_a_teacher_reads_hidden_entries():
    task = create_steer_task(hide=[0])
    agent, _ = learn_by_imitation(task, [el.Teacher(steer_by_speed, observe="all")])
    assert agent.evaluate(task).mean == 5


@pytest.mark.parametrize("how", ["found by grow", "by name", "as a policy"])
@pytest.mark.sampled(stride=4)
def test_a_stored_task_teaches_one_that_observes_other_keys(how):
    agent = create_agent("grow" if how == "found by grow" else "finetune")
    source = el.Task(TwoViews, "state", observe=["state"])
    learn_by_imitation(source, [lambda o: steer_by_speed(o["state"])], agent=agent)
    teachers = {"by name": ["state"], "as a policy": [agent.policy("state")]}.get(how, [])
    _, stage = learn_by_imitation(el.Task(TwoViews, observe=["copy"]), teachers, agent=agent)
    assert stage.notes["teachers"][0][1] == agent.evaluate("TwoViews").mean == 5


def test_an_atari_env_emits_the_other_observation_without_changing_its_own():
    agent = create_agent()
    tasks = {o: el.Task("ALE/Pong-v5", o, observe=o) for o in ("ram", "pixels")}
    request = (tasks["ram"], 10**5, {}, [el.Teacher(lambda _: 0, observe="pixels")])
    (teacher,) = agent.check([request])[0].guidance.teachers
    steps = {}
    for name, raw_inputs in (("ram", teacher.raw_inputs), ("pixels", ())):
        env = SerialEnv(tasks[name], tasks[name].format, 1, raw_inputs)
        env.reset_envs([range(1)])
        env.send_actions(np.array([2]))
        steps[name] = env.receive_step().observations
    assert steps["ram"]["ram"].shape == (1, 128)
    assert (steps["ram"][teacher.raw_inputs[0].name] == steps["pixels"]["pixels"]).all()


def test_the_better_of_two_teachers_is_imitated():
    teachers = [lambda o: 2 - steer_by_speed(o), steer_by_speed]
    agent, stage = learn_by_imitation(create_steer_task(), teachers, 400, envs=4)
    assert [score for _, score in stage.notes["teachers"]] == [-5, 5]
    assert agent.evaluate("steer").mean == 5


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize("teacher", [lambda o: 2 - steer_by_speed(o), lambda _: 1])
def test_a_bad_teacher_does_no_lasting_harm(teacher):
    agent, settings = create_agent(), create_quick_settings(gamma=0.1)
    agent.learn(create_steer_task(), 400, settings, teachers=[teacher])
    assert agent.evaluate("steer").mean == 5


def test_a_teacher_leaves_an_episode_that_never_ends(actions_taken):
    random_student = {"epsilon_start": 1.0, "epsilon_end": 1.0, "learning_starts": 199}
    learn_by_imitation(el.Task(Endless), [lambda _: 1], envs=1, **random_student)
    assert set(actions_taken[:40]) == {1}
    assert set(actions_taken[120:]) == {0, 1}


def test_a_teacher_s_masked_action_is_never_taken():
    agent, _ = learn_by_imitation(el.Task(MaskedRoomsEnv, action_mask=True), [lambda _: 2], 100)
    assert agent.evaluate("MaskedRoomsEnv").mean >= 0  # The env asserts on a forbidden action.


@pytest.mark.sampled(stride=3)
@pytest.mark.parametrize("method", ALL_METHODS)
def test_every_method_takes_a_teacher(method):
    agent, settings = create_agent(method), create_method_settings(method, envs=1)
    stage = agent.learn(create_cue_task(), 40, settings, teachers=np.argmax)
    assert stage.notes["teachers"] == [["argmax", 1]]


@pytest.mark.parametrize(
    ("teacher", "message"),
    [
        (lambda _: 3, "must be from 0 to 2"),
        (lambda _: [0, 1], "must be from 0 to 2"),
        (lambda _: [[0, 1], 2], "must be from 0 to 2"),
        (lambda _: (np.array(1), None), "return only the action"),
        ("ppo.zip", "pass the loaded model"),
        (lambda o: o["speed"], "failed with IndexError"),
        (FakeModel(size=4), r"observes Box.*would receive observation \(3,\)"),
        (FakeModel(action_count=2), "action space"),
        (FakeModel(state=0), "recurrent"),
        (el.Teacher(steer_by_speed, observe=["state"]), "needs a Dict"),
        ("earlier", "Unknown task in teachers"),
        (el.Teacher("earlier"), "Pass 'earlier' without el.Teacher"),
        (7, "must be a learned task's name"),
    ],
)
def test_an_unusable_teacher_is_refused_before_training(teacher, message, actions_taken):
    with pytest.raises(el.UsageError, match=message):
        learn_by_imitation(create_steer_task(), [teacher])
    assert actions_taken == []


def test_a_model_that_was_trained_with_vec_normalize_needs_its_statistics(tmp_path):
    sb3 = pytest.importorskip("stable_baselines3")
    vec_env, task = sb3.common.vec_env, create_steer_task()
    raw_env = vec_env.DummyVecEnv([task.make_env])
    normalized_env = vec_env.VecNormalize(raw_env)
    for name, env in (("raw", raw_env), ("normalized", normalized_env)):
        sb3.A2C("MlpPolicy", env, device="cpu").learn(5).save(tmp_path / name)

    def check_teacher(name, env=None):
        model = sb3.A2C.load(tmp_path / name, env, device="cpu")
        return create_agent().check([(task, 10**5, {}, [model])])[0].guidance.teachers

    assert len(check_teacher("raw")) == len(check_teacher("normalized", normalized_env)) == 1
    with pytest.raises(el.UsageError, match=r"VecNormalize\.load"):
        check_teacher("normalized")


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        (np.zeros(3), "must be a dict with the key 'state'"),
        ({"other": 0}, r"keys \['other'\]"),
        (({"state": np.zeros(3)}, {}), r"result of reset\(\)"),
    ],
)
def test_an_observation_with_another_structure_is_described(observation, message):
    (entry,) = read_inputs(Dict(state=Box(-9, 9, (3,))))
    with pytest.raises(el.UsageError, match=message):
        extract_input(observation, entry)


@pytest.mark.parametrize("memory", ["none", "reservoir"])
@pytest.mark.slow
def test_a_guided_stage_resumes_exactly(memory, tmp_path):
    class Interrupter(el.Callback):
        def handle_episode_end(self, step_count, *_):
            if step_count >= 60:
                raise KeyboardInterrupt

    def learn(**arguments):
        agent, settings = create_agent("grow"), create_method_settings("grow", epsilon_end=0.1)
        agent.learn(create_steer_task("source", memory=memory), 40, settings)
        stage = agent.learn(create_steer_task(hide=[1], memory=memory), 150, settings, **arguments)
        assert "teachers" in stage.notes
        return agent.digest("steer")

    checkpoints = el.Checkpointing(tmp_path, every=0)
    with pytest.raises(KeyboardInterrupt):
        learn(checkpoints=checkpoints, callbacks=Interrupter())
    assert learn(checkpoints=checkpoints) == learn()


def test_another_teacher_is_not_given_a_cached_result(tmp_path):
    settings = create_quick_settings()
    stages = [
        create_agent().learn(create_cue_task(), 30, settings, teachers=t, checkpoints=tmp_path)
        for t in (lambda o: o.argmax(), lambda o: o.argmin())
    ]
    assert [stage.notes["teachers"][0][1] for stage in stages] == [1, 0]


def test_an_observation_is_restored_as_the_env_returned_it():
    image = Box(0, 255, (2, 6, 6, 3), np.uint8)
    space = Dict(a=Tuple([Discrete(3, start=1), Box(0, 1, (2, 3))]), camera=image)
    observation, inputs = space.sample(), list(read_inputs(space))
    arrays = {entry.name: extract_input(observation, entry)[None] for entry in inputs}
    np.testing.assert_equal(restore_observation(arrays, inputs, 0), observation)


def run_schedule(teacher_return, student_returns):
    schedule = ImitationSchedule(1, None, step_budget=len(student_returns))
    schedule.record_teacher_return(0, teacher_return)
    for episode_return in student_returns:
        schedule.record_student_return(episode_return)
        schedule.advance_weight(1)
    return schedule.weight


@pytest.mark.parametrize(
    ("student_returns", "expected"),
    [
        ([0] * 10 + [8] * 90, 1),
        ([0] * 10 + [10] * 90, 0),
        ([0] * 10 + [8] * 50 + [10] * 40, 0.03),
        ([0] * 10 + [10] * 35 + [0] * 5 + [10] * 50, 0.03),
        ([0] * 10 + [10] * 85 + [0] * 5, 1),
        ([0] * 10 + [12] * 90, 0),
        ([0] * 10 + [3] * 90, 0),
        ([10] * 100, 0),
        ([9, 10.9] * 5, 0),
    ],
    ids=[
        "behind",
        "equal early",
        "equal late",
        "equal after a regression",
        "regression",
        "ahead",
        "unattainable",
        "nothing to teach",
        "never clearly behind",
    ],
)
def test_the_imitation_weight_follows_the_student_s_return(student_returns, expected):
    assert run_schedule(10, student_returns) == pytest.approx(expected)


def test_the_untrained_student_s_episodes_do_not_end_imitation_at_the_deadline():
    # At 30% of the budget, the window's mean has closed less than half of the gap.
    assert run_schedule(10, [0] * 5 + [7] * 15) == 1


def test_a_tie_ends_imitation_while_many_steps_remain():
    schedule = ImitationSchedule(1, None, step_budget=10**6)
    schedule.record_teacher_return(0, 10)
    for episode_return in [0] * 3 + [10] * 8:
        schedule.record_student_return(episode_return)
    schedule.advance_weight(10_000)
    assert schedule.weight == pytest.approx(np.exp(-2))
    schedule.advance_weight(20_000)
    assert schedule.weight == 0


def test_only_the_best_source_s_labels_enter_the_loss():
    schedule = ImitationSchedule(2, None, 1)
    loss = ImitationLoss(schedule, create_cue_task().format, GuidanceSettings(), "cpu")
    loss.apply_schedule()
    labels = torch.tensor([[[1.0, 0, 0.5, 0], [1, 0, 1, 1]]])
    value = loss.compute_loss(
        Batch({}, None, None, None, None, labels=labels), torch.zeros(1, 2, 2)
    )
    # The temperature, times the cross-entropy, times the label's weight, over two rows.
    assert value.item() == pytest.approx(0.1 * np.log(2) * 0.5 / 2)
