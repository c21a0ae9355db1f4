"""Metrics have their known values, and callbacks receive every event of a stage."""

import warnings
from math import log

import numpy as np
import pytest
from helpers import create_agent, create_cue_task, create_quick_settings, learn_task
from probes import Corridor, Dial, Endless, Steer

import everlearn as el

COMMON_METRICS = {"loss", "q_value", "td_error", "steps_per_second"}


class EventLog(el.Callback):
    def __init__(self):
        self.events = []

    def select_events(self, kind):
        return [values for name, *values in self.events if name == kind]

    def handle_stage_start(self, *values):
        self.events.append(("start", *values))

    def handle_metrics(self, *values):
        self.events.append(("metrics", *values))

    def handle_episode_end(self, *values):
        self.events.append(("episode", *values))

    def handle_evaluation(self, *values):
        self.events.append(("evaluation", *values))

    def handle_stage_end(self, *values):
        self.events.append(("end", *values))


def create_endless_task(reward=1.0):
    class ConstantReward(Endless):
        def compute_outcome(self, action):
            return reward, False

    return el.Task(ConstantReward, "endless", max_episode_steps=3)


@pytest.mark.slow
def test_dqn_reports_values_in_the_units_of_the_env_s_rewards():
    stage = learn_task(create_agent(), create_endless_task(reward=1_000.0), 2_000)
    assert stage.metrics.keys() == COMMON_METRICS | {"epsilon"}
    final = {name: points[-1][1] for name, points in stage.metrics.items()}
    assert final["q_value"] == pytest.approx(1_000 / (1 - 0.9), rel=0.02)
    assert final["td_error"] < 20 < max(value for _, value in stage.metrics["td_error"])
    assert final["steps_per_second"] > 0
    assert [step for step, _ in stage.metrics["epsilon"]] == list(range(20, 2_001, 20))
    assert stage.diverged_step is None


@pytest.mark.parametrize(("loss", "expected"), [("squared", 3**2 / 2), ("huber", 3 - 0.5)])
def test_the_loss_of_an_untrained_network_is_that_of_its_reward(loss, expected):
    def create_zero_model(task):
        return el.Blueprint({"observation": []}, [], el.Head("out", 2, 2, dueling=True))

    task = el.Task(Corridor, kwargs={"length": 1, "reward": 3.0})
    settings = {"loss": loss, "learning_rate": 0, "reward_scaling": "none"}
    metrics = learn_task(create_agent(network=create_zero_model), task, 40, **settings).metrics
    assert [metrics[name][-1][1] for name in ("loss", "td_error", "q_value")] == [expected, 3, 0]


def test_epsilon_follows_its_schedule():
    stage = learn_task(create_agent(), create_cue_task(), 200, epsilon_end=0.2, epsilon_steps=100)
    epsilon = dict(stage.metrics["epsilon"])
    assert [epsilon[50], epsilon[100], epsilon[200]] == pytest.approx([0.6, 0.2, 0.2])


@pytest.mark.slow
def test_sac_reports_an_entropy_that_reaches_its_target():
    task = el.Task(Steer, kwargs={"actions": None})
    stage = learn_task(create_agent(), task, 2_000, entropy_start=-0.5, entropy_end=-0.5)
    assert stage.metrics.keys() == COMMON_METRICS | {"entropy", "temperature"}
    assert stage.metrics["temperature"][0][1] == pytest.approx(0.05)
    entropies = [value for _, value in stage.metrics["entropy"]]
    assert max(entropies) <= log(2) + 0.3  # The uniform distribution on [-1, 1] has log 2.
    assert np.mean(entropies[-30:]) == pytest.approx(-0.5, abs=0.2)


def test_finite_values_beyond_any_attainable_return_are_reported_once():
    class Inflating(el.Plan):
        def update(self, steps):
            if steps == 100:
                self.network.layers[-1].bias.data += 1e4
            return super().update(steps)

    class Unstable(el.Method):
        def build(self, layout, options):
            return el.Network(layout, lambda slot: slot.layer.build())

        def begin(self, lesson):
            return Inflating(super().begin(lesson).network)

    with pytest.warns(UserWarning, match="Q-values of task 'endless' have diverged") as caught:
        stage = learn_task(create_agent(Unstable), create_endless_task(), 200)
    assert (len(caught), stage.diverged_step) == (1, 102)


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize("reward", [1e-6, 1e3])
def test_attainable_values_are_not_reported_as_diverged(reward):
    with warnings.catch_warnings(action="error"):
        task = create_endless_task(reward)
        stage = learn_task(create_agent(), task, 1_000, reward_scaling="none", learning_rate=0.1)
    assert stage.diverged_step is None


def test_a_callback_receives_every_event_in_order_and_changes_nothing():
    task, log, agent = el.Task(Corridor, "corridor"), EventLog(), create_agent()
    settings = create_quick_settings(eval_every=30, eval_episodes=1)
    stage = agent.learn(task, 60, settings, callbacks=[log])
    assert (log.events[0], log.events[-1]) == (("start", 0, "corridor", 60, 0), ("end", stage, 0))
    assert log.select_events("episode") == [[s, 3.0, 3, 0] for s in range(6, 61, 6) for _ in "ab"]
    assert log.select_events("evaluation") == [[0, 3.0, 0], [30, 3.0, 0], [60, 3.0, 0]]
    losses = [(s, m["loss"].item()) for s, m in log.select_events("metrics") if "loss" in m]
    assert losses == stage.metrics["loss"]
    expected = create_agent()
    expected.learn(task, 60, settings)
    assert agent.digest("corridor") == expected.digest("corridor")


def test_a_population_s_metrics_are_indexed_by_agent():
    agents, log = [create_agent(seed=seed) for seed in range(3)], EventLog()
    settings = [create_quick_settings(batch_size=size) for size in (8, 16, 8)]
    stages = el.learn_together(agents, create_cue_task(), 40, settings, callbacks=[log])
    losses = np.array([m["loss"] for step, m in log.select_events("metrics") if step == 40])
    assert np.isnan(losses).tolist() == [[False, True, False], [True, False, True]]
    assert np.nansum(losses, 0).tolist() == [stage.metrics["loss"][-1][1] for stage in stages]


def test_joint_tasks_report_their_own_metrics():
    tasks, log = [create_cue_task(), el.Task(Dial, kwargs={"low": [0], "high": [1]})], EventLog()
    stages = create_agent("finetune").learn(tasks, [40, 80], create_quick_settings(), callbacks=log)
    assert log.select_events("start") == [[0, "cue", 40, 0], [0, "Dial", 80, 1]]
    assert ["epsilon" in stage.metrics for stage in stages] == [True, False]
    assert [stage.metrics["loss"][-1][0] for stage in stages] == [40, 80]


@pytest.mark.parametrize(
    ("handler", "expected_steps"),
    [("handle_stage_start", 0), ("handle_metrics", 10), ("handle_episode_end", 2)],
)
def test_a_handler_can_stop_the_stage(handler, expected_steps):
    def raise_stop(*_):
        raise el.StopLearning

    callback, agent = type("Stopping", (el.Callback,), {handler: raise_stop})(), create_agent()
    stage = agent.learn(create_cue_task(), 1_000, create_quick_settings(), callbacks=[callback])
    assert (stage.steps, agent.tasks) == (expected_steps, ["cue"])


def test_a_resumed_stage_starts_at_its_checkpoint(tmp_path):
    class Failing(el.Callback):
        def handle_metrics(self, step_count, metrics):
            if step_count == 40:
                raise OSError

    task, settings, log = create_cue_task(), create_quick_settings(), EventLog()
    checkpoints = el.Checkpointing(tmp_path, every=0)
    with pytest.raises(OSError):  # noqa: PT011
        create_agent().learn(task, 60, settings, callbacks=[Failing()], checkpoints=checkpoints)
    stage = create_agent().learn(task, 60, settings, callbacks=[log], checkpoints=checkpoints)
    assert log.events[0] == ("start", 38, "cue", 60, 0)
    assert stage.metrics["loss"] == learn_task(create_agent(), task, 60).metrics["loss"]


@pytest.mark.parametrize(
    "arguments", [{"callbacks": [print]}, {"callbacks": [EventLog]}, {"on_progress": EventLog()}]
)
def test_a_wrong_callback_is_refused_before_training(arguments, actions_taken):
    with pytest.raises(el.UsageError, match="on_progress"):
        create_agent().learn(create_cue_task(), 60, create_quick_settings(), **arguments)
    assert not actions_taken


def test_values_learned_from_a_dataset_are_not_reported_as_diverged():
    task = create_endless_task(5.0)
    observation, _ = task.make_env().reset(seed=0)
    episode = {
        "observations": np.stack([observation] * 51),
        "actions": np.arange(50) % 2,
        "rewards": np.full(50, 5.0),
        "terminations": np.zeros(50, bool),
        "truncations": np.arange(50) == 49,
    }
    settings = create_quick_settings(reward_scaling="none", pretraining_updates=300)
    with warnings.catch_warnings(action="error"):
        stage = create_agent().learn(task, 100, settings, dataset=[episode])
    assert stage.metrics["q_value"][0][1] > 20
    assert stage.diverged_step is None
