"""Learning from recorded episodes, with and without env steps."""

import minari
import numpy as np
import pytest
from gymnasium.spaces import Box
from gymnasium.wrappers import TransformObservation
from helpers import (
    ALL_METHODS,
    create_agent,
    create_cue_task,
    create_method_settings,
    create_quick_settings,
    create_steer_task,
    save_and_reload,
    steer_by_speed,
)
from minari.data_collector import EpisodeBuffer
from probes import Corridor, Steer

import everlearn as el
from everlearn.core.env_step import RecordedEpisode
from everlearn.envs.datasets import read_dataset
from everlearn.replay.episodes import EpisodeStream
from everlearn.training.recorded_episodes import estimate_returns

KEYS = ("observations", "actions", "rewards", "terminations", "truncations")


def record_episodes(task, policy, count=20):
    env, episodes = task.make_env(), []
    for seed in range(count):
        observation, _ = env.reset(seed=seed)
        episode, is_done = {key: [] for key in KEYS} | {"observations": [observation]}, False
        while not is_done:
            action = policy(observation)
            observation, reward, terminated, truncated, _ = env.step(action)
            values = (observation, action, reward, terminated, truncated)
            for key, value in zip(KEYS, values, strict=True):
                episode[key].append(value)
            is_done = terminated or truncated
        episodes.append(episode)
    return episodes


def learn_offline(task, dataset, **settings):
    agent = create_agent()
    settings = create_quick_settings(**{"pretraining_updates": 120} | settings)
    return agent, agent.learn(task, 0, settings, dataset=dataset)


@pytest.mark.parametrize(
    ("task", "policy"),
    [
        (create_steer_task(), steer_by_speed),
        (create_steer_task(memory="reservoir"), steer_by_speed),
        (create_steer_task(actions=None), lambda o: np.sign(o[1:2])),
        (create_steer_task(as_dict=True), lambda o: 2 * int(o["speed"][0] > 0)),
    ],
    ids=["dqn", "memory", "sac", "dict"],
)
def test_zero_steps_learn_from_the_data_alone(task, policy, actions_taken, tmp_path):
    dataset = record_episodes(task, policy)
    actions_taken.clear()
    agent, stage = learn_offline(task, dataset)
    assert (stage.steps, stage.notes, actions_taken) == (0, {"dataset_steps": 100}, [])
    assert save_and_reload(agent, tmp_path).evaluate(task).mean >= 4.5


@pytest.mark.parametrize("step_limit", [None, 2])
def test_terminations_and_truncations_give_the_known_values(step_limit):
    task = el.Task(Corridor, max_episode_steps=step_limit)
    dataset = record_episodes(task, lambda _: 0, 3)
    if step_limit:  # The value after the truncation comes from whole episodes.
        dataset += record_episodes(el.Task(Corridor), lambda _: 0, 1)
    agent, _ = learn_offline(task, dataset, gamma=0.5, imitation_weight=0, pretraining_updates=400)
    assert agent.policy(task).values(np.float32([1, 0, 0, 0]))[0] == pytest.approx(
        1 + 0.5 + 0.25, abs=0.05
    )


def test_the_better_episodes_of_mixed_data_are_imitated():
    task = create_steer_task()
    dataset = record_episodes(task, steer_by_speed, 6) + record_episodes(task, lambda _: 1, 14)
    agent, _ = learn_offline(task, dataset, termination_reward=0.0, pretraining_updates=200)
    assert agent.evaluate(task).mean >= 4.5


def test_poor_data_does_no_lasting_harm():
    agent, task = create_agent(), create_steer_task()
    dataset = record_episodes(task, lambda o: 2 - steer_by_speed(o))
    for episode in dataset:  # It even claims that the worst policy is the best.
        episode["rewards"] = [1.0] * 5
    settings = create_quick_settings(gamma=0.1, pretraining_updates=50, priority_exponent=0.6)
    agent.learn(task, 600, settings, dataset=dataset)
    assert agent.evaluate(task).mean == 5


@pytest.mark.parametrize("method", ALL_METHODS)
@pytest.mark.parametrize("steps", [0, 30])
@pytest.mark.sampled(stride=10)
def test_every_method_takes_a_dataset(method, steps):
    agent, settings = create_agent(method), create_method_settings(method, pretraining_updates=80)
    task = create_cue_task()
    agent.learn(task, steps, settings, dataset=record_episodes(task, np.argmax))
    assert agent.evaluate(task).mean == 1


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_dataset_and_its_id_equal_the_plain_episodes(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    task = create_steer_task(as_dict=True)
    episodes, env = record_episodes(task, lambda _: 1, 3), Steer(as_dict=True)
    buffers = [
        EpisodeBuffer(
            **e | {"observations": {k: [o[k] for o in e["observations"]] for k in env.inputs}}
        )
        for e in episodes
    ]
    dataset = minari.create_dataset_from_buffers(
        "steer/test-v0",
        buffers,
        observation_space=env.observation_space,
        action_space=env.action_space,
    )
    digests = {
        learn_offline(task, data, pretraining_updates=4)[0].digest("steer")
        for data in (episodes, dataset, "steer/test-v0")
    }
    assert len(digests) == 1
    with pytest.raises(el.UsageError, match="could not be loaded"):
        learn_offline(task, "steer/missing-v0")


def test_columns_floats_and_unhidden_observations_equal_clean_data():
    task = create_steer_task(hide=[0])
    clean = record_episodes(task, lambda _: 1, 3)
    raw = record_episodes(create_steer_task(), lambda _: 1, 3)
    for episode in raw:
        episode |= {key: np.array(episode[key], float)[:, None] for key in KEYS[1:]}
    agents = [learn_offline(task, data, pretraining_updates=4)[0] for data in (clean, raw)]
    assert agents[0].digest("steer") == agents[1].digest("steer")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observations": np.zeros((5, 3))}, "one more observation"),
        ({"observations": np.zeros((6, 4))}, r"shape \(3,\)"),
        ({"observations": np.full((6, 3), np.nan)}, "NaN"),
        ({"actions": [0, 1, 2, 3, 0]}, "from 0 to 2"),
        ({"actions": [0.5] * 5}, "from 0 to 2"),
        ({"actions": np.zeros((5, 2))}, r"shape \(5,\)"),
        ({"rewards": None}, "no 'rewards'"),
        ({"terminations": None, "dones": [0, 0, 0, 0, 1]}, "Split dones"),
        ({"terminations": [0, 1, 0, 0, 1]}, "ends at step 1"),
        ({"truncations": [0]}, "1 truncations and 5 rewards"),
    ],
)
def test_a_faulty_episode_is_named_before_training(changes, message):
    task = create_steer_task()
    first, second = record_episodes(task, steer_by_speed, 2)
    with pytest.raises(el.UsageError, match=f"Episode 1 of the dataset.*{message}"):
        learn_offline(task, [first, second | changes])


def test_normalized_observations_are_refused():
    def create_env():
        return TransformObservation(Steer(), lambda o: o + 500, Box(0, 1000, (3,)))

    task = el.Task(create_env)
    episodes = record_episodes(task, lambda _: 1)
    assert len(read_dataset(episodes, task)) == 20
    rows = np.concatenate([episode["observations"] for episode in episodes])
    for episode in episodes:
        episode["observations"] = (episode["observations"] - rows.mean(0)) / (rows.std(0) + 1e-8)
    with pytest.raises(el.UsageError, match=r"look normalised.*get_original_obs"):
        learn_offline(task, episodes)
    assert len(read_dataset(episodes, create_steer_task())) == 20  # Its units are similar.


def test_zero_steps_need_a_dataset():
    with pytest.raises(el.UsageError, match="steps"):
        create_agent().learn(create_cue_task(), 0)


def test_a_stream_divides_episodes_among_envs_and_loses_no_step():
    def create_episode(first, length, terminated):
        numbers = np.arange(first, first + length + 1)
        return RecordedEpisode({"x": numbers}, numbers[:-1], numbers[:-1] * 1.0, terminated)

    stream = EpisodeStream([create_episode(0, 2, False), create_episode(10, 3, True)], 2)
    actions, steps = zip(*stream, strict=True)
    assert stream.first_observations["x"].tolist() == [0, 11]
    assert np.array(actions).T.tolist() == [[0, 1, 10], [11, 12, 0]]
    assert [step.observations["x"].tolist() for step in steps] == [[1, 12], [10, 0], [11, 1]]
    ends = [(e.env, e.last_observation) for e in steps[1].finished_episodes]
    assert ends == [(0, {"x": 2}), (1, None)]


@pytest.mark.slow
def test_a_stage_with_a_dataset_resumes_exactly(tmp_path):
    class Interrupter(el.Callback):
        def handle_episode_end(self, step_count, *_):
            if step_count >= 40:
                raise KeyboardInterrupt

    task = create_steer_task(memory="reservoir")
    dataset = record_episodes(task, steer_by_speed, 50)

    def learn(**arguments):
        agent, settings = create_agent(), create_quick_settings(pretraining_updates=10)
        agent.learn(task, 80, settings, dataset=dataset, **arguments)
        return agent.digest("steer")

    checkpoints = el.Checkpointing(tmp_path, every=0)
    with pytest.raises(KeyboardInterrupt):
        learn(checkpoints=checkpoints, callbacks=Interrupter())
    assert learn(checkpoints=checkpoints) == learn()


@pytest.mark.parametrize(
    ("episodes", "step_limit", "expected"),
    [
        ([([-1] * 10, False), ([-3] * 10, False)], 40, [-70, -90]),
        ([([-1] * 60, False)], 40, [-40]),
        ([([1] * 10, False), ([1] * 20, True)], None, [30, 20]),
        ([([1] * 10, False), ([1] * 20, False)], None, [20, 20]),
        ([([1] * 40, False), ([1] * 5, True)], 40, [40, 5]),
    ],
)
def test_a_fragment_is_scored_as_a_whole_episode(episodes, step_limit, expected):
    recorded = [
        RecordedEpisode({}, np.zeros(len(rewards)), np.array(rewards), terminated)
        for rewards, terminated in episodes
    ]
    assert estimate_returns(recorded, step_limit).tolist() == expected
