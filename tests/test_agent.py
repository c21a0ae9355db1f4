import random

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from helpers import (
    METHODS,
    collect_action_values,
    create_agent,
    create_cue_task,
    create_quick_settings,
    create_trained_agent,
    learn_task,
    run_episode,
    save_and_reload,
)
from probes import ClassificationEnv, Corridor, Drift, Endless, Faulty

import everlearn as el

WALK = el.Task(Drift, memory="reservoir")


def test_the_same_seed_gives_the_same_agent_and_another_seed_another():
    def train_with_seed(seed):
        agent = create_agent("learn-to-grow", seed)
        learn_task(agent, create_cue_task())
        learn_task(agent, WALK)
        return collect_action_values(agent, WALK)

    first = train_with_seed(1)
    torch.manual_seed(99)
    assert train_with_seed(1) == first
    assert train_with_seed(2) != first


def test_global_random_state_and_thread_count_are_unchanged(tmp_path):
    def get_global_state():
        numpy_state = np.random.get_state()
        generators = random.getstate(), numpy_state[1].tolist(), numpy_state[2]
        return *generators, torch.get_rng_state().tolist(), torch.get_num_threads()

    torch.set_num_threads(3)
    try:
        before = get_global_state()
        agent = create_agent("learn-to-grow")
        learn_task(agent, WALK, eval_every=30)
        learn_task(agent, create_cue_task())
        agent.evaluate(WALK)
        collect_action_values(save_and_reload(agent, tmp_path), WALK)
        assert get_global_state() == before
    finally:
        torch.set_num_threads(1)


def test_learning_works_where_the_caller_has_switched_gradients_off():
    with torch.no_grad():
        inside = create_trained_agent(WALK)
    assert collect_action_values(inside, WALK) == collect_action_values(
        create_trained_agent(WALK), WALK
    )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("revisit", [False, True])
@pytest.mark.sampled(stride=10)
def test_a_failure_before_the_first_update_leaves_the_agent_unchanged(method, revisit):
    faulty = el.Task(Faulty, kwargs={"after": 20})
    failed, reference = create_agent(method), create_agent(method)
    for agent in (failed, reference):
        learn_task(agent, create_cue_task("first"))
        if revisit:
            learn_task(agent, faulty, 30)
    with pytest.raises(el.RunError, match=r"'Faulty' is at fault.*the probe broke"):
        learn_task(failed, faulty, learning_starts=50)

    def get_state(agent):
        return agent.stage_count, agent.parameter_count, list(map(agent.digest, agent.tasks))

    assert get_state(failed) == get_state(reference)
    for agent in (failed, reference):
        learn_task(agent, "first")
        learn_task(agent, create_cue_task("second"))
    assert get_state(failed) == get_state(reference)


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("interrupt", KeyboardInterrupt, None),
        ("reward", el.RunError, "reward is NaN"),
        ("observation", el.RunError, "holds NaN"),
    ],
)
def test_interruptions_and_nans_keep_the_finite_weights_learned_before(fault, error, message):
    agent = create_agent("finetune")
    learn_task(agent, create_cue_task())
    with pytest.raises(error, match=message):
        learn_task(agent, el.Task(Faulty, kwargs={"after": 20, "fault": fault}))
    assert agent.tasks == ["cue", "Faulty"]
    assert np.isfinite(collect_action_values(agent, create_cue_task())).all()


def test_episode_i_of_an_evaluation_starts_from_seed_plus_i():
    agent = create_trained_agent(WALK)
    evaluation = agent.evaluate("Drift", episodes=19, seed=5)
    episodes = [run_episode(agent.policy("Drift"), WALK, seed) for seed in range(5, 24)]
    assert evaluation.returns == [score for _, score in episodes]
    assert evaluation.lengths == [len(values) for values, _ in episodes]
    assert evaluation.mean == pytest.approx(np.mean(evaluation.returns))


@pytest.mark.slow
def test_the_curve_of_an_env_that_never_ends_is_truncated():
    with pytest.warns(UserWarning, match="max_episode_steps"):
        stage = learn_task(create_agent(), el.Task(Endless), 30, eval_every=10, eval_episodes=1)
    assert stage.curve == [(0, 5_000), (30, 5_000)]


def test_the_curve_plays_complete_episodes_of_an_env_that_declares_no_limit():
    task = el.Task(Corridor, kwargs={"length": 1_200})
    assert learn_task(create_agent(), task, 30, eval_every=30, eval_episodes=1).curve == [
        (0, 1200),
        (30, 1200),
    ]


def test_scaling_fitted_to_a_tiny_first_stage_is_fitted_again():
    cues = [np.float32([-1e-6]), np.float32([1e-6])]
    task = el.Task(
        ClassificationEnv, kwargs={"space": Box(-np.inf, np.inf, (1,)), "observations": cues}
    )
    agent = create_trained_agent(task, 2, learning_starts=0, envs=1)
    learn_task(agent, task, 400)
    assert agent.evaluate(task, 20).mean == 1


def test_a_policy_does_not_change_with_later_learning():
    agent = create_trained_agent(WALK)
    policy = agent.policy("Drift")
    before = run_episode(policy, WALK)[0].tolist()
    learn_task(agent, "Drift")
    assert (
        run_episode(policy, WALK)[0].tolist()
        == before
        != run_episode(agent.policy("Drift"), WALK)[0].tolist()
    )


def test_a_revisit_keeps_earlier_settings_unless_it_gives_its_own():
    agent = create_trained_agent(create_cue_task(), gamma=0.5, batch_size=7)
    settings = agent.learn("cue", 30, {"batch_size": 9}).settings
    assert (settings["gamma"], settings["batch_size"]) == (0.5, 9)


def test_a_revisit_keeps_the_scaling_that_its_weights_were_trained_under():
    agent = create_trained_agent(WALK, 210, learning_starts=200)
    before = collect_action_values(agent, WALK)
    learn_task(agent, "Drift", learning_rate=0.0)
    assert collect_action_values(agent, WALK) == before


@pytest.mark.parametrize("change", [{"reward_scaling": "clip"}, {"reservoir.units": 5}], ids=str)
def test_a_revisit_cannot_change_scaling_or_memory(change):
    with pytest.raises(el.UsageError, match=f"cannot change {next(iter(change))}"):
        create_trained_agent(WALK, 24).learn("Drift", 30, change)


def test_a_replay_that_cannot_fit_is_refused_before_any_step(actions_taken):
    with pytest.raises(el.UsageError, match=r"GB of memory.*Lower replay_size"):
        create_trained_agent(create_cue_task(), 10**12, replay_size=10**12)
    assert not actions_taken


def test_numpy_numbers_and_exponents_are_taken_as_numbers():
    stage = create_agent(seed=np.int64(1)).learn(
        create_cue_task(), 3e1, create_quick_settings(gamma=np.float32(0.5))
    )
    assert (stage.steps, stage.settings["gamma"]) == (30, 0.5)


@pytest.mark.sampled(stride=3)
@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda _: el.Agent("fintune"), "Did you mean 'finetune'"),
        (lambda _: el.Agent(recipe="papr"), "Did you mean 'paper'"),
        (lambda _: el.Agent(device="cpuu"), "Did you mean 'cpu'"),
        (lambda _: el.Agent(device="cuda:99"), "There is no device"),
        (lambda _: el.Agent(seed=-1), "seed cannot be -1"),
        (lambda agent: agent.learn("CartPol-v1", 10), "Did you mean 'CartPole-v1'"),
        (lambda agent: agent.learn("my-cuee", 10), "Did you mean 'my-cue'"),
        (lambda agent: agent.evaluate("my-cuee"), "Did you mean 'my-cue'"),
        (lambda agent: agent.policy("my-cuee"), "Did you mean 'my-cue'"),
        (lambda agent: agent.evaluate("my-cue", episodes=0), "episodes cannot be 0"),
        (lambda agent: agent.learn("my-cue", 0), "steps cannot be 0"),
        (lambda agent: agent.learn("my-cue", 10.5), r"steps cannot be 10\.5"),
        (lambda agent: agent.learn("my-cue", 30, {"gama": 0.5}), "Did you mean 'gamma'"),
        (lambda agent: agent.learn("my-cue", 30, {"gamma": float("nan")}), "finite"),
        (lambda agent: agent.learn("my-cue", 30, "gamma=0.5"), "table of names and values"),
    ],
)
def test_invalid_input_raises_a_usage_error_that_names_it(invalid_call, message):
    with pytest.raises(el.UsageError, match=message):
        invalid_call(create_trained_agent(create_cue_task("my-cue"), 24))


def test_every_public_name_can_be_imported():
    assert [name for name in el.__all__ if getattr(el, name).__name__ != name] == []
