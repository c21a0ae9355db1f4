"""An ALE id that the user registers keeps its settings."""

import gymnasium as gym
import numpy as np
import pytest
from ale_py import AtariEnv
from gymnasium.envs.registration import EnvSpec

import everlearn as el


@pytest.fixture
def register(monkeypatch):
    def register_id(entry_point="ale_py.env:AtariEnv", max_episode_steps=None, **kwargs):
        kwargs["game"] = "pong"
        spec = EnvSpec(
            "UserPong-v0", entry_point, max_episode_steps=max_episode_steps, kwargs=kwargs
        )
        monkeypatch.setitem(gym.registry, spec.id, spec)
        return spec.id

    return register_id


def count_frames_per_step(env):
    env.reset(seed=0)
    start = env.unwrapped.ale.getEpisodeFrameNumber()
    env.step(0)
    return env.unwrapped.ale.getEpisodeFrameNumber() - start


@pytest.mark.sampled(stride=3)
@pytest.mark.parametrize("entry_point", ["ale_py.env:AtariEnv", "ale_py:AtariEnv", AtariEnv])
def test_time_limit_obs_type_and_frameskip_are_honoured(register, entry_point):
    task = el.Task(register(entry_point, max_episode_steps=3, obs_type="ram", frameskip=2))
    env = task.make_env()
    assert count_frames_per_step(env) == 2
    assert [env.step(0)[3] for _ in range(2)] == [False, True]
    assert [entry.env_shape for entry in task.format.inputs] == [(128,)]


def test_task_arguments_override_the_registration(register):
    env_id = register(max_episode_steps=3, obs_type="ram", frameskip=(2, 5))
    task = el.Task(env_id, observe="pixels", kwargs={"frameskip": 3}, max_episode_steps=2)
    env = task.make_env()
    assert count_frames_per_step(env) == 3
    observation, _, _, truncated, _ = env.step(0)
    assert (np.shape(observation), truncated) == ((4, 84, 84), True)


@pytest.mark.parametrize(
    "kwargs", [{"obs_type": "rgb"}, {"frameskip": (2, 5)}, {"continuous": True}]
)
def test_unsupported_settings_are_refused(register, kwargs):
    with pytest.raises(el.UsageError, match=f"registered with {next(iter(kwargs))}="):
        el.Task(register(**kwargs)).make_env()


@pytest.mark.parametrize("env_id", ["ALE/Pong-v5", "PongNoFrameskip-v4", "Pong-v0"])
def test_builtin_ids_skip_four_frames(env_id):
    assert count_frames_per_step(el.Task(env_id).make_env()) == 4
