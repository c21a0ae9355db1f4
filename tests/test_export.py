"""onnxruntime matches `policy`, from the env's own arrays."""

import copy
import json
import os
import sys
from dataclasses import dataclass
from functools import reduce
from operator import getitem

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from helpers import (
    ALL_METHODS,
    create_agent,
    create_method_settings,
    create_trained_agent,
    save_and_reload,
    tiny,
)
from probes import Probe
from torch import nn

import everlearn as el
from everlearn.methods.ewc import ModulatedModule
from everlearn.methods.grow.low_rank import LowRankLinear

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

VECTOR = Box(-3, 3, (3,))
CHOICE = Discrete(4, start=-1)
# Some keys are also the names of the file's other inputs and outputs, or of its inner values.
NESTED_SPACE = Dict(
    camera=Box(0, 255, (40, 41, 3), np.uint8),
    planes=Box(0, 1, (7, 7, 2), bool),
    state=Box(1e9, 1e9 + 1, (2, 2), np.float64),
    action=Discrete(3, start=-1),
    relu=Box(0, 255, (3,), np.uint8),
    pair=Tuple([MultiDiscrete([2, 3]), MultiBinary(2)]),
)


class Noise(Probe):
    """Twelve random observations, rewards and masks."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return super().reset(seed=seed)[0], self.info()

    def step(self, action):
        return *super().step(action)[:-1], self.info()

    def observe(self):
        return self.observation_space.sample()

    def compute_outcome(self, action):
        return self.np_random.normal(), self.step_count == 12

    def info(self):
        sizes = np.ravel(getattr(self.action_space, "nvec", 4))
        flags = [self.np_random.permutation(size) > 0 for size in sizes]
        return {"action_mask": np.concatenate(flags).astype(np.int8)}


def create_noise_task(name="noise", observation_space=VECTOR, action_space=CHOICE, **arguments):
    return el.Task(lambda: Noise(observation_space, action_space), name, **arguments)


def create_randomized_agent(*tasks, method="scratch", network=tiny, recipe="fast", **settings):
    agent = create_agent(method, network=network, recipe=recipe)
    for task in tasks:
        agent.learn(
            task,
            40,
            create_method_settings(method, steps_per_update=8, learning_rate=1e-3, **settings),
        )
    # A few updates leave adapters near zero, and one action the best everywhere.
    for weight in agent.method.networks[tasks[-1].name].parameters():
        nn.init.normal_(weight, std=weight[0].numel() ** -0.5 if weight.dim() > 1 else 0.01)
    for module in agent.method.networks[tasks[-1].name].modules():
        if isinstance(module, nn.BatchNorm1d):
            nn.init.ones_(module.weight)
        elif isinstance(module, ModulatedModule):
            nn.init.uniform_(module.gain, 0.5, 2)
    return agent


def open_session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def flatten_observation(observation, path=()):
    if not isinstance(observation, dict | tuple):
        return {"/".join(path) or "observation": observation}
    parts = observation.items() if isinstance(observation, dict) else enumerate(observation)
    return {
        name: x
        for key, part in parts
        for name, x in flatten_observation(part, (*path, str(key))).items()
    }


def assert_same_actions(agent, task, directory, episodes=3, single_name="observation"):
    """Compare complete episodes, then all their steps as one batch. Return the session."""
    agent.export(task.name, directory / "onnx" / "policy.onnx")
    (path,) = (directory / "onnx").iterdir()
    session, policy, env = open_session(path), agent.policy(task.name), task.make_env()
    inputs = {port.name: port for port in session.get_inputs()}
    state_name = list(inputs)[-1] if task.format.memory else None
    feeds, actions = [], []
    for seed in range(episodes):
        (observation, info), reward, is_done = env.reset(seed=seed), 0.0, False
        policy.reset()
        state = [np.zeros((1, inputs[state_name].shape[1]), np.float32)] if state_name else []
        while not is_done:
            mask = info["action_mask"] if task.action_mask else None
            sources = {
                "action_mask": mask,
                "reward": np.float32(reward),
                **flatten_observation(observation),
            }
            sources[single_name] = sources.get("observation")
            feed = {name: np.asarray(sources[name])[None] for name in inputs if name != state_name}
            feed |= {state_name: state[0]} if state_name else {}
            (action,), *state = session.run(None, feed)
            expected = policy(observation, reward=reward, action_mask=mask)
            assert env.action_space.contains(action)
            assert action.dtype == np.asarray(expected).dtype
            np.testing.assert_allclose(action, expected, atol=1e-4)
            feeds.append(feed)
            actions.append(action)
            observation, reward, terminated, truncated, info = env.step(expected)
            is_done = terminated or truncated
    assert len(np.unique(actions, axis=0)) > 1
    if session.get_outputs()[0].shape[0] == "batch":
        batch = {name: np.concatenate([feed[name] for feed in feeds]) for name in inputs}
        np.testing.assert_allclose(session.run(None, batch)[0], actions, atol=1e-4)
    return session


# These two build the plain network that all the other tests export.
@pytest.mark.parametrize("method", sorted({*ALL_METHODS} - {"scratch", "finetune"}))
@pytest.mark.sampled(stride=8)
def test_a_loaded_agent_of_each_method_exports_a_later_task(method, tmp_path):
    tasks = create_noise_task("first"), create_noise_task("second", action_space=Discrete(5))
    agent = save_and_reload(create_randomized_agent(*tasks, method=method), tmp_path / "agent")
    session = assert_same_actions(agent, tasks[1], tmp_path)
    assert [(p.name, p.shape) for p in session.get_inputs()] == [("observation", ["batch", 3])]
    assert [(p.name, p.shape) for p in session.get_outputs()] == [("action", ["batch"])]


@pytest.mark.slow
def test_a_factorised_layer_on_selected_features_of_an_image(tmp_path):
    task = create_noise_task(observation_space=Box(0, 255, (5, 4, 3), np.uint8))
    agent = create_randomized_agent(task, method="grow")
    network = agent.method.networks[task.name]
    ((slot,),) = network.layout.encoders.values()
    module = LowRankLinear(slot.layer, 4, None, selected_count=6)
    module.input_indices = torch.tensor([0, 4, 17, 30, 41, 59])
    nn.init.normal_(module.up.weight, std=3)
    modules = network.by_slot | {slot: module}
    agent.method.networks[task.name] = el.Network(network.layout, modules.__getitem__)
    assert_same_actions(agent, task, tmp_path)


@pytest.mark.slow
def test_memory_with_tapes_and_counts(tmp_path):
    task = create_noise_task(observation_space=MultiDiscrete([2, 3, 2]), memory="reservoir")
    agent = create_randomized_agent(task, reservoir={"tape_length": 5, "integrators": True})
    assert_same_actions(agent, task, tmp_path)


@pytest.mark.slow
def test_atari_pixels(tmp_path):
    task = el.Task("ALE/Pong-v5", max_episode_steps=40)
    agent = create_randomized_agent(task, network=None, batch_size=4, replay_size=100, envs=1)
    assert_same_actions(agent, task, tmp_path, episodes=1, single_name="pixels")


@pytest.mark.slow
def test_a_dict_of_every_observation_type_with_memory_rewards_and_masks(tmp_path):
    task = create_noise_task(observation_space=NESTED_SPACE, memory="reservoir", action_mask=True)
    agent = create_randomized_agent(
        task, network=None, batch_size=4, reservoir={"sees_reward": True}
    )
    session = assert_same_actions(agent, task, tmp_path)
    assert [port.name for port in session.get_inputs()][-3:] == ["action_mask", "reward", "_state"]
    assert [port.name for port in session.get_outputs()] == ["_action", "next_state"]


@pytest.mark.slow
def test_the_paper_recipe_and_bytes_without_memory(tmp_path):
    for recipe, observation_space in (("paper", VECTOR), ("fast", Box(0, 255, (3,), np.uint8))):
        task = create_noise_task(observation_space=observation_space)
        assert_same_actions(
            create_randomized_agent(task, network=None, recipe=recipe), task, tmp_path
        )


@pytest.mark.parametrize(
    ("action_space", "memory"),
    [
        (MultiDiscrete([3, 4], np.int32, start=[-1, 5]), "none"),
        (MultiDiscrete([[5, 4], [3, 6]], start=[[0, 1], [-2, 0]]), "reservoir"),
        (Box(np.float32([[2, -1, 3]]), np.float32([[10, 0, 3]])), "reservoir"),
    ],
    ids=["few choices", "many choices", "continuous"],
)
@pytest.mark.sampled(stride=2)
def test_every_action_type(action_space, memory, tmp_path):
    task = create_noise_task(
        action_space=action_space,
        memory=memory,
        action_mask=isinstance(action_space, MultiDiscrete),
    )
    assert_same_actions(create_randomized_agent(task), task, tmp_path)


class CustomModule(nn.Sequential):
    def forward(self, x):
        x = super().forward(x)
        if self.behavior == "row by row":
            return torch.stack([row.sin() for row in x])
        return -x if self.behavior == "branches" and x.sum() > 0 else x


@dataclass(frozen=True)
class CustomLayer(el.Layer):
    behavior: str

    def build(self):
        module = CustomModule(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.ELU())
        module.behavior = self.behavior
        return module

    def build_adapter(self):
        raise NotImplementedError


def create_custom_layer_agent(task, behavior):
    head = el.Head("out", 8, 4)
    return create_randomized_agent(
        task,
        network=lambda _: el.Blueprint({"observation": [CustomLayer("a", behavior)]}, [], head),
    )


@pytest.mark.parametrize(("behavior", "batch_size"), [("", "batch"), ("row by row", 1)])
@pytest.mark.slow
def test_a_user_s_layer_has_a_batch_axis_if_it_allows_one(behavior, batch_size, tmp_path):
    task = create_noise_task()
    session = assert_same_actions(create_custom_layer_agent(task, behavior), task, tmp_path)
    assert session.get_inputs()[0].shape == [batch_size, 3]


def test_a_layer_that_onnx_cannot_hold_is_refused(tmp_path):
    with pytest.raises(el.UsageError, match="must not branch"):
        create_custom_layer_agent(create_noise_task(), "branches").export(
            "noise", tmp_path / "policy.onnx"
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_command_exports_and_names_usage_errors(run_command, tmp_path, monkeypatch):
    create_trained_agent(create_noise_task(), 24).save("agent")
    output = run_command("export", "agent", "--task", "noise", "--onnx", "policy.onnx")
    assert output == (0, "Policy: policy.onnx\n", "")
    assert b".py" not in (tmp_path / "policy.onnx").read_bytes()
    assert (
        "Did you mean 'noise'"
        in run_command("export", "agent", "--task", "nois", "--onnx", "a").stderr
    )
    assert (
        "is a directory"
        in run_command("export", "agent", "--task", "noise", "--onnx", "agent").stderr
    )
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    output = run_command("export", "agent", "--task", "noise", "--onnx", "policy.onnx")
    assert output.exit_code == 2
    assert 'pip install "everlearn[onnx]"' in output.stderr


def assert_same_actions_on_raw_env(agent, task, raw_env, path):
    """Drive `raw_env` from the file alone, and compare with the policy on the task's env."""
    session, policy, env = open_session(path), agent.policy(task.name), task.make_env()
    interface = json.loads(session.get_modelmeta().custom_metadata_map["env_interface"])
    output_names = [port.name for port in session.get_outputs()]
    state_size = session.get_inputs()[-1].shape[-1]
    raw_actions = []
    for seed in range(3):
        policy.reset()
        (observation, info), is_done = env.reset(seed=seed), False
        raw_observation, raw_info = raw_env.reset(seed=seed)
        state = np.zeros(state_size, np.float32) if task.format.memory else None
        while not is_done:
            sources = {"observation": raw_observation, "state": state, **raw_info}
            feed = {}
            for name, spec in interface["inputs"].items():
                value = np.asarray(reduce(getitem, spec.get("path", ()), sources[spec["source"]]))
                feed[name] = value[spec.get("indices", ...)][None]
            outputs = dict(zip(output_names, session.run(None, feed), strict=True))
            (raw_action,), (state,) = (
                outputs[interface["action_output"]],
                outputs.get("next_state", [None]),
            )
            action = policy(
                observation, action_mask=info["action_mask"] if task.action_mask else None
            )
            assert outputs["action"] == action
            observation, _, is_done, _, info = env.step(action)
            np.testing.assert_array_equal(raw_action, Probe.actions_taken[-1], strict=True)
            raw_observation, _, _, _, raw_info = raw_env.step(raw_action)
            raw_actions.append(raw_action)
    assert len(np.unique(raw_actions, axis=0)) > 1
    return output_names


WIDE_VECTOR = Box(-3, 3, (5,))
TORQUES = Box(np.float32([[-2, 0.1]]), np.float32([[2, 0.7]]))


@pytest.mark.parametrize(
    ("arguments", "expected_outputs"),
    [
        ({"hide": [0, -2], "memory": "reservoir"}, ["action", "next_state"]),
        ({"hide": [1], "shift_actions": -5, "action_mask": True}, ["action", "env_action"]),
        ({"observation_space": NESTED_SPACE, "observe": ["pair", "relu"]}, ["action"]),
        ({"action_space": TORQUES, "discretize": 4}, ["action", "env_action"]),
    ],
    ids=["hide", "shift_actions", "observe", "discretize"],
)
@pytest.mark.slow
def test_a_loaded_agent_exports_for_the_raw_env_without_its_task(
    arguments, expected_outputs, tmp_path
):
    arguments = {"observation_space": WIDE_VECTOR, "action_space": CHOICE} | arguments
    task, path = create_noise_task(**arguments), tmp_path / "policy.onnx"
    agent = save_and_reload(create_randomized_agent(task), tmp_path / "agent")
    agent.export("noise", path)
    raw_env = Noise(copy.deepcopy(arguments["observation_space"]), arguments["action_space"])
    assert assert_same_actions_on_raw_env(agent, task, raw_env, path) == expected_outputs


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (
            {"action_space": TORQUES, "discretize": 3, "shift_actions": 2, "memory": "reservoir"},
            "bounds",
        ),
        ({"observation_space": WIDE_VECTOR, "hide": [4, -1]}, "size of the env's observation"),
        ({"observation_space": Box(-3, 3, (60,)), "hide": list(range(3, 60))}, "value of hide"),
    ],
    ids=["discretize", "ambiguous hide", "truncated hide"],
)
@pytest.mark.sampled(stride=4)
def test_export_asks_for_the_task_if_the_stored_data_is_insufficient(arguments, cause, tmp_path):
    arguments = {"observation_space": VECTOR, "action_space": CHOICE} | arguments
    task, path = create_noise_task(**arguments), tmp_path / "policy.onnx"
    create_randomized_agent(task).save(tmp_path)
    manifest = json.loads((tmp_path / "agent.json").read_text())
    manifest["tasks"][0]["format"].pop("discretized_space", None)  # As version 0.3.1 stored it.
    (tmp_path / "agent.json").write_text(json.dumps(manifest))
    agent = el.load(tmp_path, "cpu")
    with pytest.raises(el.UsageError, match=f"{cause}.*Pass its Task"):
        agent.export("noise", path)
    agent.export(task, path)
    raw_env = Noise(copy.deepcopy(arguments["observation_space"]), arguments["action_space"])
    assert_same_actions_on_raw_env(agent, task, raw_env, path)
