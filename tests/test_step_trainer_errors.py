"""A `StepTrainer` refuses misuse without losing anything, and ends cleanly at any step."""

import numpy as np
import pytest
from helpers import ALL_METHODS, create_agent, create_cue_task, learn_task, save_and_reload
from probes import Cue, MaskedRoomsEnv, Steer
from user_loops import create_trainer, run_steps, train_in_loop

import everlearn as el


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": ""}, "name must be a non-empty string"),
        ({"observation_space": (2,)}, "observation_space must be a Gymnasium space"),
        ({"steps": 0}, "steps"),
        ({"settings": {"envs": 4}}, "needs envs = 1"),
        ({"settings": {"eval_every": 10}}, "needs eval_every = 0"),
        ({"hide": [0]}, "hide wraps an env"),
        ({"memroy": "reservoir"}, "memory"),
        ({"start_from": "unknown"}, "has not learned"),
        ({"callbacks": [print]}, "instances of everlearn.Callback"),
    ],
)
def test_invalid_arguments_leave_the_agent_idle(arguments, message):
    agent, env = create_agent("grow"), Cue()
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    with pytest.raises(el.UsageError, match=message):
        agent.create_trainer(**{"name": "robot", "steps": 100} | spaces | arguments)
    with pytest.raises(el.UsageError, match="has not learned"):
        agent.drop("robot")


def test_refused_calls_change_no_weight():
    train_in_loop(expected := create_agent(), Cue(), 30)
    agent, env, invalid = create_agent(), Cue(), np.float32([np.nan, 0])
    trainer, (observation, _) = create_trainer(agent, env, 30), env.reset(seed=0)

    def assert_refused(message, function, *arguments):
        with pytest.raises(el.UsageError, match=message):
            function(*arguments)

    while trainer.is_learning:
        assert_refused("select_action.. first", trainer.record_step, observation, 0, True, False)
        assert_refused("select_action.. first", trainer.run_updates)
        assert_refused("NaN", trainer.select_action, invalid)
        assert_refused(r"shape \(2,\)", trainer.select_action, observation[None])
        assert_refused("has no action mask", trainer.select_action, observation, [1, 1])
        result = env.step(trainer.select_action(observation))
        assert_refused("twice in a row", trainer.select_action, observation)
        for values, message in [
            ((invalid, 0, False, False), "NaN or infinity. The step was not recorded"),
            ((np.array([1e300, 0]), 0, False, False), "NaN or infinity"),
            ((np.zeros(3), 0, False, False), "shape"),
            ((observation, np.inf, False, False), "reward is NaN or infinite"),
            ((observation, None, False, False), "reward must be one number"),
            ((observation, 0, False, {}), "truncated must be True or False"),
            ((observation, 0, [True, False], False), "terminated must be True or False"),
            ((observation, 0, False, False, 1), "info must be a mapping"),
        ]:
            assert_refused(message, trainer.record_step, *values)
        trainer.record_step(*result)
        observation, _ = env.reset()
    assert trainer.finish() is trainer.finish()
    assert_refused("has finished", trainer.select_action, observation)
    assert agent.digest("robot") == expected.digest("robot")


def test_masks_are_required():
    trainer = create_trainer(create_agent(), env := MaskedRoomsEnv(), action_mask=True)
    observation, _ = env.reset()
    with pytest.raises(el.UsageError, match="pass action_mask="):
        trainer.select_action(observation)
    assert trainer.select_action(observation, [0, 1, 0]) == 1
    with pytest.raises(el.UsageError, match="pass info="):
        trainer.record_step(observation, 0, False, False)
    with pytest.raises(el.UsageError, match="allows no action"):
        trainer.record_step(observation, 0, False, False, {"action_mask": [0, 0, 0]})
    assert trainer.finish().steps == 0


def test_memory_needs_an_announced_reset():
    trainer = create_trainer(create_agent(), env := Steer(), memory="reservoir")
    run_steps(trainer, env, 2)
    with pytest.raises(el.UsageError, match="abort_episode"):
        trainer.select_action(env.reset()[0])
    run_steps(trainer, env, 5)
    assert trainer.finish().episodes == 1


@pytest.mark.sampled(stride=3)
@pytest.mark.parametrize("method", ALL_METHODS)
def test_finishing_before_any_step(method, tmp_path):
    agent = create_agent(method)
    assert create_trainer(agent, Cue()).finish().steps == 0
    assert save_and_reload(agent, tmp_path / "agent").policy("robot")(np.zeros(2)) in (0, 1)


def test_the_agent_acts_and_saves_but_does_not_learn_while_a_trainer_is_open(tmp_path):
    agent = create_agent("grow")
    trainer = create_trainer(agent, env := Cue(), 1_000)
    run_steps(trainer, env, 100)
    for refused_call in (
        lambda: learn_task(agent, create_cue_task()),
        lambda: el.learn_together([agent], create_cue_task(), 60),
        lambda: create_trainer(agent, env, name="second"),
        lambda: agent.drop("robot"),
    ):
        with pytest.raises(el.UsageError, match="while a trainer is open"):
            refused_call()
    for current in (agent, save_and_reload(agent, tmp_path / "agent")):
        assert current.evaluate(el.Task(Cue, "robot")).mean == 1
    run_steps(trainer, env, 10)
    assert (trainer.step_count, agent.open_trainer.finish().steps) == (110, 110)
    assert (agent.stage_count, agent.open_trainer) == (1, None)


def test_an_abandoned_trainer_is_finished_when_the_agent_learns_again():
    agent = create_agent()
    run_steps(create_trainer(agent, Cue(), 1_000), Cue(), 100)
    assert agent.evaluate(el.Task(Cue, "robot")).mean == 1
    learn_task(agent, create_cue_task())
    assert (agent.tasks, agent.stage_count) == (["robot", "cue"], 2)
    assert agent.evaluate(el.Task(Cue, "robot")).mean == 1


@pytest.mark.parametrize(("step_count", "expected_tasks"), [(5, []), (40, ["robot"])])
def test_an_error_in_the_block_keeps_any_update(step_count, expected_tasks):
    def train_and_fail():
        with create_trainer(agent, Cue()) as trainer:
            run_steps(trainer, Cue(), step_count)
            raise KeyboardInterrupt

    agent = create_agent()
    with pytest.raises(KeyboardInterrupt):
        train_and_fail()
    assert agent.tasks == expected_tasks
    assert train_in_loop(agent, Cue()).steps == 60


def test_a_callback_stops_training_and_cannot_call_the_trainer():
    class Stopper(el.Callback):
        def handle_episode_end(self, step_count, *_):
            if step_count == 30:
                with pytest.raises(el.UsageError, match="raise StopLearning"):
                    trainer.finish()
                raise el.StopLearning

    trainer = create_trainer(create_agent(), Cue(), callbacks=Stopper())
    run_steps(trainer, Cue())
    assert trainer.finish().steps == 30


def test_a_failing_callback_ends_the_stage():
    class Failure(el.Callback):
        def handle_episode_end(self, step_count, *_):
            if step_count == 30:
                raise OSError("disk full")

    trainer = create_trainer(agent := create_agent(), Cue(), callbacks=Failure())
    with pytest.raises(OSError, match="disk full"):
        run_steps(trainer, Cue())
    assert (trainer.is_learning, trainer.step_count, trainer.finish().steps) == (False, 30, 30)
    assert agent.tasks == ["robot"]


def test_divergence_restores_the_weights():
    train_in_loop(agent := create_agent("finetune"), Cue())
    digest = agent.digest("robot")
    trainer = create_trainer(agent, Cue())
    run_steps(trainer, Cue(), 30)
    next(agent.method.networks["robot"].parameters()).data.fill_(np.nan)
    with pytest.raises(el.RunError, match="diverged"):
        run_steps(trainer, Cue())
    with pytest.raises(el.UsageError, match="rolled back"):
        trainer.finish()
    assert agent.digest("robot") == digest
