"""Several seeds that train as one batch."""

import pytest
from helpers import (
    METHODS,
    collect_action_values,
    create_agent,
    create_cue_task,
    create_quick_settings,
    learn_task,
    save_and_reload,
)
from probes import Drift, Faulty, RandomRewardEnv, Simulator

import everlearn as el

DRIFT_TASK = el.Task(Drift, memory="reservoir", max_episode_steps=6)
SEEDS = (0, 1, 2)


@pytest.fixture
def _allow_many_instances(monkeypatch):
    """Prevent `envs = 1` from marking a probe env as single-instance."""
    monkeypatch.setattr(el.Task, "allows_many_instances", True)


def train_population(task, steps, settings, seeds=SEEDS, method="scratch"):
    agents = [create_agent(method, seed) for seed in seeds]
    return agents, el.learn_together(agents, task, steps, settings)


def assert_matches_single_runs(task, steps, settings_by_seed, method="scratch"):
    agents, stages = train_population(task, steps, settings_by_seed, method=method)
    for seed, agent, stage, settings in zip(SEEDS, agents, stages, settings_by_seed, strict=True):
        single_agent = create_agent(method, seed)
        expected = single_agent.learn(task, steps, settings)
        assert stage.settings["population"] == (1 if method == "soft-module" else len(SEEDS))
        assert collect_action_values(agent, task) == pytest.approx(
            collect_action_values(single_agent, task), abs=2e-3
        )
        for field in ("steps", "episodes", "solved_episode", "parameters", "curve"):
            assert getattr(stage, field) == getattr(expected, field)
    return stages


@pytest.mark.parametrize("memory", ["none", "reservoir"])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.sampled(stride=10)
def test_each_seed_matches_its_single_agent_run(method, memory):
    task = el.Task(Drift, memory=memory, max_episode_steps=6)
    assert_matches_single_runs(task, 45, [create_quick_settings(learning_rate=1e-3)] * 3, method)


@pytest.mark.parametrize(
    "settings",
    [
        {"n_step": 3, "cut_returns": True, "gap_increase": 0.5, "epsilon_end": 0.3, "envs": 3},
        {"optimizer": "amsgrad", "target_episodes": 2, "epsilon_episodes": 5, "epsilon_end": 0.1},
        {"optimizer": "rmsprop", "target_update": "average", "replay_size": 14},
        {"priority_exponent": 0.5},
        {"eval_every": 20, "eval_episodes": 2},
    ],
    ids=lambda settings: next(iter(settings)),
)
@pytest.mark.sampled(stride=7)
def test_seeds_match_single_agent_runs_under_other_settings(settings):
    assert_matches_single_runs(
        DRIFT_TASK, 44, [create_quick_settings(learning_rate=1e-3, **settings)] * 3
    )


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize("memory", ["none", "reservoir"])
def test_seeds_match_single_agent_runs_with_several_categorical_inputs(memory):
    assert_matches_single_runs(
        el.Task("Blackjack-v1", memory=memory), 44, [create_quick_settings(learning_rate=1e-3)] * 3
    )


def test_one_population_holds_reservoirs_of_different_radii():
    settings_by_seed = [
        create_quick_settings(learning_rate=1e-3, reservoir={"spectral_radius": radius})
        for radius in (0.0, 0.9, 1.5)
    ]
    stages = assert_matches_single_runs(DRIFT_TASK, 44, settings_by_seed)
    assert [stage.settings["reservoir.spectral_radius"] for stage in stages] == [0, 0.9, 1.5]


def test_a_seed_s_result_does_not_depend_on_the_other_seeds():
    (first, second), _ = train_population(DRIFT_TASK, 60, create_quick_settings(), seeds=(0, 1))
    (_, repeated), _ = train_population(DRIFT_TASK, 60, create_quick_settings(), seeds=(7, 0))
    assert collect_action_values(repeated, DRIFT_TASK) == pytest.approx(
        collect_action_values(first, DRIFT_TASK), abs=1e-5
    )
    assert collect_action_values(second, DRIFT_TASK) != pytest.approx(
        collect_action_values(first, DRIFT_TASK), abs=1e-2
    )


@pytest.mark.sampled(stride=2)
@pytest.mark.usefixtures("_allow_many_instances")
@pytest.mark.parametrize("extra", [{}, {"target_episodes": 2, "priority_exponent": 0.5}], ids=str)
def test_a_seed_that_reaches_max_episodes_is_frozen_there(extra):
    settings = create_quick_settings(
        max_episodes=9, envs=1, learning_rate=1e-3, eval_every=25, **extra
    )
    stages = assert_matches_single_runs(DRIFT_TASK, 200, [settings] * 3)
    assert [stage.episodes for stage in stages] == [9, 9, 9]
    assert len({stage.steps for stage in stages}) > 1


@pytest.mark.usefixtures("_allow_many_instances")
def test_a_seed_that_has_solved_its_task_is_frozen_there_and_takes_no_more_steps(actions_taken):
    task = el.Task(RandomRewardEnv, success=1.0)
    settings = create_quick_settings(
        stop_when_solved=True, envs=1, learning_starts=4, learning_rate=1e-3
    )
    stages = assert_matches_single_runs(task, 300, [settings] * 3)
    steps = [stage.steps for stage in stages]
    assert steps == [stage.solved_episode for stage in stages]
    assert len(set(steps)) > 1
    # Each seed also had a single-agent run, and both agents then ran four one-step episodes.
    assert len(actions_taken) == 2 * sum(steps) + 2 * 3 * 4


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.sampled(stride=6)
def test_seeds_match_single_agent_runs_after_a_task_sequence_and_a_reload(method, tmp_path):
    tasks, single_agent = [DRIFT_TASK, create_cue_task(), DRIFT_TASK], create_agent(method, seed=1)
    agents = [create_agent(method, seed) for seed in (0, 1)]
    for task in tasks:
        el.learn_together(agents, task, 36, create_quick_settings(learning_rate=1e-3))
        learn_task(single_agent, task, 36, learning_rate=1e-3)
    loaded = save_and_reload(agents[1], tmp_path)
    for task in tasks:
        assert collect_action_values(loaded, task) == pytest.approx(
            collect_action_values(single_agent, task), abs=2e-3
        )


@pytest.mark.parametrize(("env", "population"), [(Simulator, 1), ("CartPole-v1", 3)])
def test_envs_of_one_excludes_only_a_user_s_own_env_from_a_population(env, population):
    _, stages = train_population(el.Task(env), 24, create_quick_settings(envs=1))
    assert [stage.settings["population"] for stage in stages] == [population] * 3


def test_agents_with_different_settings_train_in_separate_populations():
    _, stages = train_population(
        create_cue_task(),
        30,
        [create_quick_settings(), create_quick_settings(gamma=0.5), create_quick_settings()],
    )
    assert [(s.settings["gamma"], s.settings["population"]) for s in stages] == [
        (0.9, 2),
        (0.5, 1),
        (0.9, 2),
    ]


def test_a_resumable_failure_leaves_every_agent_unchanged(tmp_path):
    agents, _ = train_population(create_cue_task(), 30, create_quick_settings(), method="finetune")
    before = [collect_action_values(agent, create_cue_task()) for agent in agents]
    with pytest.raises(el.RunError, match="the probe broke"):
        el.learn_together(
            agents,
            el.Task(Faulty, kwargs={"after": 20}),
            60,
            create_quick_settings(),
            checkpoints=tmp_path,
        )
    assert [collect_action_values(agent, create_cue_task()) for agent in agents] == before


def test_the_same_agent_twice_is_refused():
    with pytest.raises(el.UsageError, match="distinct agents"):
        el.learn_together([create_agent()] * 2, create_cue_task(), 30, create_quick_settings())
