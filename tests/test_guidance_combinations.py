"""Teachers, datasets and `start_from`, combined with each other and with other features."""

import signal

import numpy as np
import pytest
from goal_probes import BitFlipping
from gymnasium.spaces import Box, MultiBinary
from helpers import (
    create_agent,
    create_cue_task,
    create_method_settings,
    create_quick_settings,
    create_steer_task,
)
from probes import Drift, MaskedRoomsEnv, TargetActionEnv
from test_datasets import record_episodes, steer_by_speed
from test_grow_limits import build_wide_encoder
from test_teachers import FakeModel, TwoViews

import everlearn as el
from everlearn.core.formats import LABEL
from everlearn.training import task_trainer
from everlearn.training.imitation import DATASET
from everlearn.training.sampler import BatchSampler


def create_grow_settings(**settings):
    return create_method_settings("grow", **{"epsilon_start": 0.05, "epsilon_end": 0.05} | settings)


def create_agent_with_source(**arguments):
    agent, task = create_agent("grow"), create_steer_task("source", **arguments)
    agent.learn(task, 200, create_grow_settings(imitation_weight=10), teachers=[steer_by_speed])
    return agent


@pytest.fixture
def samples(monkeypatch):
    """The raw observations of each sample for updates."""
    recorded, sample_transitions = [], BatchSampler.sample_transitions

    def record_sample(*arguments):
        transitions = sample_transitions(*arguments)
        recorded.append(transitions.observations)
        return transitions

    monkeypatch.setattr(BatchSampler, "sample_transitions", record_sample)
    return recorded


@pytest.fixture
def fallbacks(monkeypatch):
    """The `initial_returns` and `first_update_step` of each `WarmStartFallback`."""
    recorded, fallback_class = [], task_trainer.WarmStartFallback

    def create_fallback(actor, initial_returns, first_update_step, is_enabled):
        recorded.append((list(initial_returns), first_update_step))
        return fallback_class(actor, initial_returns, first_update_step, is_enabled)

    monkeypatch.setattr(task_trainer, "WarmStartFallback", create_fallback)
    return recorded


def test_grow_learns_new_tasks_and_a_revisit_jointly(actions_taken):
    agent = create_agent_with_source()
    digest = agent.digest("source")
    actions_taken.clear()
    tasks = [create_steer_task("same"), create_steer_task("hidden", hide=[0])]
    stages = agent.learn(tasks, [150, 100], create_grow_settings())
    assert [stage.notes["started_from"] for stage in stages] == ["source", "source"]
    assert (len(actions_taken), agent.digest("source")) == (250, digest)
    stages = agent.learn(["source", create_steer_task("last")], 200, create_grow_settings())
    assert [stage.steps for stage in stages] == [100, 100]


@pytest.mark.parametrize("name", ["source", "new"], ids=["continuation", "trials"])
def test_pretraining_samples_the_dataset_although_replay_has_steps(name, samples):
    agent, task = create_agent("grow"), create_steer_task(name)
    settings = create_grow_settings(continuation_megabytes=1, pretraining_updates=8)
    agent.learn(create_steer_task("source"), 40, settings)
    samples.clear()
    agent.learn(task, 60, settings, dataset=record_episodes(task, steer_by_speed))
    labels = np.concatenate([sample[LABEL][0] for sample in samples])
    assert labels[: 8 * 32, -2:].tolist() == [[1, DATASET]] * (8 * 32)


def test_pretraining_after_trials_resumes_exactly(tmp_path):
    task = create_steer_task()
    dataset = record_episodes(task, steer_by_speed)

    def learn(**arguments):
        agent = create_agent("grow")
        settings = create_grow_settings(pretraining_updates=12, priority_exponent=0.5)
        agent.learn(create_steer_task("source"), 30, settings)
        agent.learn(task, 60, settings, dataset=dataset, **arguments)
        return agent.digest("steer")

    with pytest.raises(KeyboardInterrupt):
        learn(checkpoints=tmp_path, on_progress=lambda _: signal.raise_signal(signal.SIGINT))
    assert learn(checkpoints=tmp_path) == learn()


def test_the_fallback_compares_only_returns_of_the_initial_policy_at_similar_epsilon(fallbacks):
    agent, dataset = create_agent_with_source(), record_episodes(create_steer_task(), np.argmax)
    settings = create_grow_settings(pretraining_updates=1, grow={"shortlist": 1})
    agent.learn(create_steer_task("pretrained"), 100, settings, dataset=dataset)
    stage = agent.learn(
        create_steer_task("noisy"), 100, settings | {"epsilon_end": 0.5}, start_from="source"
    )
    (pretrained_returns, first_update_step), (noisy_returns, _) = fallbacks[-2:]
    assert (len(pretrained_returns) > 0, first_update_step) == (True, 0)
    assert (stage.notes["trials"], noisy_returns) == ([["source", 5]], [])


def test_a_relabelled_goal_has_no_imitation_label(samples):
    def flip_first_difference(observation):
        return int(np.argmax(observation["achieved_goal"] != observation["desired_goal"]))

    settings = create_quick_settings(hindsight_share=0.8, learning_starts=60)
    task = el.Task(BitFlipping, max_episode_steps=8)
    create_agent().learn(task, 80, settings, teachers=[flip_first_difference])
    achieved, desired, labels = (
        np.concatenate([sample[name][0] for sample in samples])
        for name in ("achieved_goal", "desired_goal", LABEL)
    )
    is_labelled = labels[:, -2] > 0
    assert 0 < is_labelled.mean() < 0.5
    assert (labels[:, :-2].argmax(1) == (achieved != desired).argmax(1))[is_labelled].all()


def test_a_teacher_gets_no_observation_of_an_inactive_env():
    observations = []

    def record_observation(observation):
        observations.append(observation)
        return 0

    settings = create_quick_settings(learning_starts=2)
    create_agent().learn(create_cue_task(), 3, settings, teachers=record_observation)
    assert {observation.sum() for observation in observations} == {1}


def test_a_stored_teacher_does_not_read_entries_of_other_names():
    agent, task = create_agent(), create_steer_task(inputs=("speed", "noise", "wheel"))
    agent.learn(create_steer_task("source"), 30, create_quick_settings())
    with pytest.raises(el.UsageError, match="does not give the inputs"):
        agent.learn(task, 30, create_quick_settings(), teachers=["source"])


def test_a_discrete_model_is_refused_for_continuous_actions():
    task, model = create_steer_task(actions=None), FakeModel(action_count=2)
    with pytest.raises(el.UsageError, match="action space"):
        create_agent().learn(task, 30, create_quick_settings(), teachers=[model])


def test_a_model_may_return_floats_for_binary_actions():
    model = FakeModel()
    model.observation_space, model.action_space = Box(0, 1, (2,)), MultiBinary(2)
    model.predict = lambda observation, deterministic: (observation, None)
    task = el.Task(TargetActionEnv, kwargs={"space": MultiBinary(2), "targets": [[1, 0], [0, 1]]})
    stage = create_agent().learn(task, 30, create_quick_settings(), teachers=[model])
    assert stage.notes["teachers"] == [["FakeModel", 1]]


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.filterwarnings("ignore:.*will learn nothing")
def test_start_from_copies_changed_inputs_without_env_steps(steps):
    agent = create_agent_with_source()
    task = create_steer_task(inputs=("noise", "position", "speed", "wheel"))
    dataset = record_episodes(task, lambda _: 1)
    settings = create_grow_settings(pretraining_updates=1, learning_rate=1e-6)
    stage = agent.learn(task, steps, settings, dataset=dataset, start_from="source")
    assert stage.notes["started_from"] == "source"
    assert agent.evaluate(task).returns == agent.evaluate("source").returns


def test_start_from_teaches_beside_the_user_s_teachers():
    agent, settings = create_agent("grow"), create_grow_settings()
    agent.learn(el.Task(TwoViews, "state", observe=["state"]), 30, settings)
    task = el.Task(TwoViews, observe=["copy"])
    stage = agent.learn(task, 30, settings, teachers=[lambda _: 1], start_from="state")
    assert [name for name, _ in stage.notes["teachers"]] == ["<lambda>", "state"]


def test_critics_of_another_width_are_not_treated_as_copied():
    agent, settings = create_agent("grow"), create_grow_settings(store_critics=True)
    del settings["critic_warm_up"]
    agent.learn(create_steer_task("source", actions=None), 24, settings)
    warm_ups = [
        agent.learn(
            create_steer_task(str(width), actions=None),
            24,
            settings | {"critic_width": width},
            start_from="source",
        ).settings["critic_warm_up"]
        for width in (16, 8)
    ]
    assert warm_ups == [1, 0]


def test_a_copy_is_not_factorised_on_a_few_steps():
    agent, settings = create_agent("grow", network=build_wide_encoder), create_grow_settings()
    agent.learn(create_cue_task("source", size=512, actions=4), 24, settings)
    agent.learn(el.Task(Drift), 24, settings)
    task = create_cue_task(size=512, actions=4)
    assert "rank" not in agent.learn(task, 24, settings, start_from="source").notes


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("source", {}, "drop the task"),
        ("new", {"teachers": [steer_by_speed]}, "teachers need env steps"),
        ("new", {"settings": {"pretraining_updates": 0}}, "at least 1"),
    ],
)
def test_zero_steps_that_would_have_no_effect_are_refused(name, arguments, message):
    agent, task = create_agent("grow"), create_steer_task(name)
    agent.learn(create_steer_task("source"), 24, create_grow_settings())
    with pytest.raises(el.UsageError, match=message):
        agent.learn(task, 0, dataset=record_episodes(task, steer_by_speed), **arguments)
    assert agent.tasks == ["source"]


def test_a_dataset_action_that_its_mask_forbids_is_refused():
    episode = {
        "observations": np.float32([[1, 0], [0, 1], [0, 1]]),
        "actions": [0, 2],
        "rewards": [0, 4],
        "terminations": [False, True],
        "truncations": [False, False],
        "infos": {"action_mask": np.int8([[1, 1, 0]] * 3)},
    }
    with pytest.raises(el.UsageError, match="rules out the action at step 1"):
        create_agent().learn(el.Task(MaskedRoomsEnv, action_mask=True), 0, dataset=[episode])


def test_agents_that_learn_together_share_an_iterator_of_episodes():
    task, settings = create_steer_task(), create_quick_settings(pretraining_updates=1)
    dataset = iter(record_episodes(task, steer_by_speed))
    stages = el.learn_together([create_agent(), create_agent()], task, 0, settings, dataset=dataset)
    assert [stage.notes for stage in stages] == [{"dataset_steps": 100}] * 2
