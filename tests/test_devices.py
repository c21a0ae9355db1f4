"""A GPU gives the same results as the CPU. Tests that do not need a GPU also run on the CPU."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from helpers import (
    ALL_METHODS,
    collect_policy_outputs,
    create_agent,
    create_method_settings,
    create_quick_settings,
    create_steer_task,
)
from probes import TargetActionEnv

import everlearn as el
from everlearn.backend import devices
from everlearn.training.checkpoints import CheckpointManager

IMAGES = np.random.default_rng(0).integers(0, 256, (2, 40, 40, 3), np.uint8)
# RMSprop's step is linear in small gradients; Adam would amplify rounding errors to a full step.
LINEAR_STEP_SETTINGS = {
    "optimizer": "rmsprop",
    "learning_rate": 1e-3,
    "anneal_share": 0.0,
    "batch_size": 16,
}
FREEWAY = el.Task("ALE/Freeway-v5", "freeway", max_episode_steps=25)


def create_image_task(name, continuous):
    observations = (Box(0, 255, IMAGES.shape[1:], np.uint8), IMAGES)
    space = Box(0, 1) if continuous else create_steer_task().make_env().action_space
    return el.Task(lambda: TargetActionEnv(space, [0, 1], sights=observations), name)


def flatten_weights(agent, task):
    parameters = agent.method.networks[task].parameters()
    return torch.cat([weight.detach().cpu().flatten() for weight in parameters])


@pytest.mark.gpu
@pytest.mark.parametrize("updates", [1, 6], ids=["one update", "replayed updates"])
@pytest.mark.parametrize("continuous", [False, True], ids=["dqn", "sac"])
@pytest.mark.parametrize("method", ALL_METHODS)
def test_updates_agree_with_the_cpu(method, continuous, updates, tmp_path, record_property):
    """Compare on a second task, where methods differ. Random actions give equal replay data."""
    settings = create_method_settings(
        method, **LINEAR_STEP_SETTINGS, learning_starts=20, grow={"shortlist": 0, "fold": False}
    )
    if method != "grow":
        settings.pop("grow")
    if method == "learn-to-grow":
        settings[method] = {"search_updates": 3, "weight_updates": 3, "search_until": 99}
        settings[method]["search_until"] *= updates > 1
    first = create_agent(method, network=None)
    first.learn(create_image_task("first", continuous), 40, settings)
    first.save(tmp_path)

    def train(device, rate):
        agent, steps = el.load(tmp_path, device), 20 + 2 * updates + 2
        agent.learn(
            create_image_task("second", continuous), steps, settings | {"learning_rate": rate}
        )
        return flatten_weights(agent, "second")

    start, on_cpu, on_gpu = train("cpu", 0.0), train("cpu", 1e-3), train("cuda", 1e-3)
    change, difference = (on_cpu - start).norm().item(), (on_gpu - on_cpu).norm().item()
    record_property("difference", difference / change)
    assert difference < 1e-3 * change


@pytest.mark.parametrize("memory", ["none", "reservoir"])
@pytest.mark.parametrize("actions", [("left", "right"), None], ids=["dqn", "sac"])
@pytest.mark.sampled(stride=10)
def test_an_agent_moves_between_devices(actions, memory, device, tmp_path):
    first, second = (
        create_steer_task(f"gain {gain}", memory, actions=actions, gain=gain) for gain in (1, 2)
    )
    agent = create_agent("grow", device=device)
    for task in (first, second):
        assert (
            agent.learn(task, 300, create_method_settings("grow")).settings["device"] == device.type
        )
    agent.save(tmp_path)
    loaded = el.load(tmp_path, "cpu", imports=["helpers", "probes"])
    assert collect_policy_outputs(loaded, second) == collect_policy_outputs(agent, second)
    assert loaded.evaluate(first).returns == agent.evaluate(first).returns
    assert loaded.evaluate(first).mean > 3
    assert loaded.learn(first, 100, create_method_settings("grow")).settings["device"] == "cpu"


def learn_freeway(device, **hooks):
    agent = create_agent(network=None, device=device)
    changes = {"replay_size": 60, "batch_size": 4, "steps_per_update": 8, "priority_exponent": 0.5}
    agent.learn(FREEWAY, 120, create_quick_settings(**changes, epsilon_end=0.5), **hooks)
    return agent.digest("freeway")


@pytest.mark.sampled(stride=2)
def test_the_storage_device_of_replay_images_does_not_affect_results(device, monkeypatch):
    monkeypatch.setattr(devices, "fits_in_gpu_memory", lambda *_: False)
    in_main_memory = learn_freeway(device)
    monkeypatch.setattr(devices, "fits_in_gpu_memory", lambda *_: True)
    assert learn_freeway(device) == in_main_memory


@pytest.mark.sampled(stride=2)
def test_a_replay_on_the_device_resumes_exactly(device, monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "fits_in_gpu_memory", lambda *_: True)
    expected, save = learn_freeway(device), CheckpointManager.save_checkpoint

    def save_and_interrupt(self, trainer, envs):
        step_count = trainer.task_trainers["freeway"].step_count
        if step_count in (40, 90):
            save(self, trainer, envs)
        if step_count == 90:
            raise KeyboardInterrupt

    monkeypatch.setattr(CheckpointManager, "save_checkpoint", save_and_interrupt)
    checkpoints = el.Checkpointing(tmp_path, every=0)
    with pytest.raises(KeyboardInterrupt):
        learn_freeway(device, checkpoints=checkpoints)
    assert learn_freeway(device, checkpoints=checkpoints) == expected
