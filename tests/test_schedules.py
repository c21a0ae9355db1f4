"""Budgets, update ratios, exploration and stage results."""

from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest
from helpers import (
    RecordingMethod,
    collect_action_values,
    create_agent,
    create_cue_task,
    create_quick_settings,
    create_trained_agent,
    learn_task,
)
from probes import Corridor, Drift, Endless, ScriptedRewardEnv

import everlearn as el
from everlearn.algorithms.action_noise import EpsilonGreedy
from everlearn.core.actions import Actions
from everlearn.core.errors import UsageWarning
from everlearn.training.recipes import create_paper_settings


def create_epsilon_greedy(actions=2, **settings):
    all_settings = replace(create_paper_settings(create_cue_task().format, 100), **settings)
    return EpsilonGreedy(all_settings, Actions(actions), [np.random.default_rng(0)])


def create_scripted_task(rewards, success=1.0):
    return el.Task(ScriptedRewardEnv, kwargs={"rewards": rewards}, success=success)


@pytest.mark.parametrize(("steps", "envs"), [(50, 1), (50, 7), (33, 16), (5, 16), (1, 1)])
def test_a_stage_takes_exactly_its_budget_of_steps(steps, envs, actions_taken):
    stage = learn_task(create_agent(), create_cue_task(), steps, envs=envs, learning_starts=0)
    assert len(actions_taken) == stage.steps == stage.episodes == steps


@pytest.mark.parametrize("envs", [1, 16])
@pytest.mark.parametrize("steps_per_update", [0.5, 4, 40])
def test_updates_keep_their_ratio_to_steps_however_many_envs_step(envs, steps_per_update):
    agent = create_agent(RecordingMethod)
    learn_task(
        agent,
        create_cue_task(),
        113,
        envs=envs,
        steps_per_update=steps_per_update,
        learning_starts=32,
    )
    assert len(agent.method.update_steps) == 80 / steps_per_update
    assert agent.method.update_steps[0] > 32


def test_a_budget_below_learning_starts_raises_a_warning():
    with pytest.warns(UsageWarning, match="will learn nothing"):
        create_trained_agent(create_cue_task(), 20, learning_starts=20)


def test_epsilon_falls_linearly_with_steps():
    schedule = create_epsilon_greedy(epsilon_start=1.0, epsilon_end=0.1, epsilon_steps=1000)
    epsilons = [schedule.compute_epsilon(steps, np.zeros(1))[0] for steps in (0, 500, 1000, 9000)]
    assert epsilons == pytest.approx([1, 0.55, 0.1, 0.1])


def test_epsilon_falls_geometrically_with_episodes_as_in_the_report():
    schedule = create_epsilon_greedy(epsilon_start=0.5, epsilon_end=0.01, epsilon_episodes=400)
    episodes = np.array([0, 100, 400, 500])
    assert schedule.compute_epsilon(0, episodes) == pytest.approx(
        np.maximum(0.01, 0.5 * 0.02 ** (episodes / 400))
    )


def test_a_fraction_epsilon_of_actions_is_uniformly_random():
    schedule = create_epsilon_greedy(actions=4, epsilon_start=0.4, epsilon_end=0.4, envs=20_000)
    actions = schedule.select_actions(np.full(20_000, 2), 0, np.zeros(1))
    assert np.bincount(actions) / 20_000 == pytest.approx([0.1, 0.1, 0.7, 0.1], abs=0.01)


def test_a_random_action_is_repeated_n_times_with_probability_one_in_n():
    schedule = create_epsilon_greedy(actions=10**9, epsilon_end=1.0, longest_hold=4, envs=5000)
    actions = np.array(
        [schedule.select_actions(np.zeros(5000, int), 0, np.zeros(1)) for _ in range(5)]
    )
    repeated_fraction = (actions == actions[0]).mean(axis=1)
    assert repeated_fraction == pytest.approx([1, 1 / 2, 1 / 3, 1 / 4, 0], abs=0.02)


def test_an_action_repeat_ends_with_its_episode(actions_taken):
    create_trained_agent(
        create_cue_task(size=50, actions=50), 300, envs=1, longest_hold=100, steps_per_update=100
    )
    assert max(len(list(run)) for _, run in groupby(actions_taken)) <= 3


def test_each_stage_restarts_the_epsilon_schedule(actions_taken):
    agent = create_agent("finetune")
    for _ in range(2):
        actions_taken.clear()
        settings = {"epsilon_end": 0.0, "epsilon_steps": 40, "learning_rate": 0.0}
        learn_task(agent, el.Task(Endless), 70, **settings)
        assert set(actions_taken[:20]) == {0, 1}
        assert len(set(actions_taken[40:])) == 1


def test_each_stage_has_its_own_replay_buffer():
    agent = create_agent(RecordingMethod)
    for reward in (1, 2):
        task = el.Task(ScriptedRewardEnv, f"reward {reward}", kwargs={"rewards": [reward]})
        learn_task(agent, task, 30, reward_scaling="none")
        assert agent.method.batch.returns.unique().tolist() == [reward]


def test_the_curve_has_a_point_at_zero_every_period_and_the_end():
    stage = learn_task(create_agent(), el.Task(Corridor), 70, eval_every=30, eval_episodes=2)
    assert stage.curve == [(0, 3), (30, 3), (60, 3), (70, 3)]


def test_periodic_evaluation_does_not_change_training():
    task, agent = el.Task(Drift, memory="reservoir"), create_agent()
    stage = learn_task(agent, task, eval_every=20, eval_episodes=3)
    assert collect_action_values(agent, task) == collect_action_values(
        create_trained_agent(task), task
    )
    assert stage.curve[-1] == (60, agent.evaluate(task, 3).mean)


def test_the_last_progress_reports_the_full_budget():
    progress = []
    create_agent().learn(
        el.Task(Corridor), 31, create_quick_settings(), on_progress=progress.append
    )
    last = progress[-1]
    assert last == el.Progress("Corridor", steps=31, budget=31, score=3, members=last.members)


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [
        ([1], 10),
        ([0, 0, 0] + [1] * 50, 13),
        ([1] * 9 + [0] + [1] * 50, 20),
        ([1] * 10 + [0], 10),
        ([1] * 9 + [0.99], None),
    ],
)
def test_solved_episode_completes_the_first_ten_successes_in_a_row(rewards, expected):
    assert (
        learn_task(create_agent(), create_scripted_task(rewards), 40, envs=1).solved_episode
        == expected
    )


@pytest.mark.parametrize(
    ("success", "limit", "expected"),
    [
        ("terminated", 3, 10),
        ("terminated", 2, None),
        ("truncated", 2, 10),
        ("truncated", 4, None),
        (None, 3, None),
        (0, 3, 10),
    ],
)
def test_each_rule_for_success(success, limit, expected):
    task = el.Task(Corridor, max_episode_steps=limit, success=success)
    assert learn_task(create_agent(), task, 36, envs=1).solved_episode == expected


def test_a_stage_can_stop_when_solved(actions_taken):
    stage = learn_task(
        create_agent(), create_scripted_task([0, 0] + [1] * 50), 100, envs=1, stop_when_solved=True
    )
    assert stage.steps == stage.solved_episode == len(actions_taken) == 12


def test_a_stage_stops_at_max_episodes():
    stage = learn_task(create_agent(), el.Task(Corridor), 100, envs=1, max_episodes=9)
    assert (stage.episodes, stage.steps) == (9, 27)
