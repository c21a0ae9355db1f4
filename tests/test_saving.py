import hashlib
import json
import pickle
import sys

import gymnasium as gym
import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import (
    collect_action_values,
    create_agent,
    create_cue_task,
    create_trained_agent,
    learn_task,
    save_and_reload,
)

import everlearn as el

UNTRUSTED_SOURCE = """
import gymnasium

from helpers import tiny
from probes import Cue

calls = []


def make():
    calls.append("make")
    return Cue()


def model(task):
    calls.append("model")
    return tiny(task)


gymnasium.register("Untrusted-v0", make)
"""


@pytest.fixture
def agent_directory(tmp_path):
    create_trained_agent(el.Task("CartPole-v1", "pole", hide=[1], memory="reservoir"), 24).save(
        tmp_path / "agent"
    )
    return tmp_path / "agent"


@pytest.fixture
def unload_module(tmp_path, monkeypatch):
    """Put the module `untrusted` on the path, and yield a function that undoes its import."""

    def unload():
        sys.modules.pop("untrusted", None)
        gym.registry.pop("Untrusted-v0", None)

    (tmp_path / "untrusted.py").write_text(UNTRUSTED_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield unload
    unload()


def edit_manifest(directory, edit):
    manifest = json.loads((directory / "agent.json").read_text())
    edit(manifest)
    (directory / "agent.json").write_text(json.dumps(manifest))


def get_weights_path(directory):
    (path,) = directory.glob("*.safetensors")
    return path


def test_an_agent_is_versioned_json_and_safetensors_and_loads_without_pickle(
    agent_directory, monkeypatch
):
    assert sorted(path.suffix for path in agent_directory.iterdir()) == [".json", ".safetensors"]
    assert json.loads((agent_directory / "agent.json").read_text())["format"] == 3
    assert safetensors.torch.load_file(get_weights_path(agent_directory))
    for module, name in [
        (pickle, "load"),
        (pickle, "loads"),
        (pickle, "Unpickler"),
        (torch, "load"),
    ]:
        monkeypatch.delattr(module, name)
    assert el.load(agent_directory, "cpu").tasks == ["pole"]


def test_a_task_from_an_id_is_evaluated_and_revisited_by_name_alone(tmp_path):
    agent = create_trained_agent(
        el.Task("Pendulum-v1", "p", kwargs={"g": 3.0}, discretize=3, max_episode_steps=9)
    )
    agent.save(tmp_path)
    loaded = el.load(tmp_path, "cpu")
    for instance in (agent, loaded):
        instance.learn("p", 40)
    assert loaded.evaluate("p") == agent.evaluate("p")


def test_a_task_from_a_callable_acts_without_its_env_and_needs_its_task_to_be_evaluated(tmp_path):
    create_trained_agent(create_cue_task(), 160).save(tmp_path)
    loaded = el.load(tmp_path, "cpu")
    assert [loaded.policy("cue")(observation) for observation in ([1, 0], [0, 1])] == [0, 1]
    with pytest.raises(el.UsageError, match="Pass its Task"):
        loaded.evaluate("cue")
    assert loaded.evaluate(create_cue_task()).mean == 1


def test_an_agent_that_has_learned_nothing_can_be_saved(tmp_path):
    el.Agent("finetune", "paper", device="cpu").save(tmp_path)
    loaded = el.load(tmp_path, "cpu")
    assert (loaded.tasks, loaded.recipe, loaded.method.name) == ([], "paper", "finetune")


def test_saving_again_replaces_the_agent_and_leaves_other_files(agent_directory):
    (agent_directory / "notes.txt").write_text("mine")
    agent = create_trained_agent(create_cue_task())
    agent.save(agent_directory)
    assert sorted(path.suffix for path in agent_directory.iterdir()) == [
        ".json",
        ".safetensors",
        ".txt",
    ]
    assert collect_action_values(
        el.load(agent_directory, "cpu"), create_cue_task()
    ) == collect_action_values(agent, create_cue_task())


def test_a_save_that_fails_half_way_leaves_the_earlier_agent_intact(agent_directory, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("everlearn.agent.serialization.write_json", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        create_trained_agent(create_cue_task(), 24).save(agent_directory)
    assert el.load(agent_directory, "cpu").tasks == ["pole"]


@pytest.mark.parametrize("env", ["untrusted:make", "untrusted:Untrusted-v0"])
def test_an_env_s_module_is_imported_only_if_allowed(env, unload_module, tmp_path):
    create_trained_agent(el.Task(env, "theirs"), 160).save(tmp_path / "agent")
    unload_module()
    loaded = el.load(tmp_path / "agent", "cpu")
    assert loaded.policy("theirs")([0, 1]) == 1
    for use in (loaded.evaluate, lambda name: loaded.learn(name, 30)):
        with pytest.raises(el.UsageError, match="--import untrusted"):
            use("theirs")
    assert "untrusted" not in sys.modules
    assert el.load(tmp_path / "agent", "cpu", imports=["untrusted"]).evaluate("theirs").mean == 1


def test_a_factory_is_not_called_merely_because_its_module_is_already_imported(
    unload_module, tmp_path
):
    create_trained_agent(el.Task("untrusted:make", "theirs"), 24).save(tmp_path / "agent")
    sys.modules["untrusted"].calls.clear()
    with pytest.raises(el.UsageError, match="--import untrusted"):
        el.load(tmp_path / "agent", "cpu").evaluate("theirs")
    assert sys.modules["untrusted"].calls == []


def test_a_network_s_module_is_imported_only_if_allowed(unload_module, tmp_path):
    agent = create_agent(network="untrusted:model")
    learn_task(agent, create_cue_task(), 24)
    agent.save(tmp_path / "agent")
    unload_module()
    loaded = el.load(tmp_path / "agent", "cpu")
    assert learn_task(loaded, create_cue_task(), 24).parameters == agent.parameter_count
    with pytest.raises(el.UsageError, match="--import untrusted"):
        learn_task(loaded, create_cue_task("new"))
    assert "untrusted" not in sys.modules
    allowed = el.load(tmp_path / "agent", "cpu", imports=["untrusted"])
    assert learn_task(allowed, create_cue_task("new"), 24).parameters == 2 * agent.parameter_count


@pytest.mark.parametrize(
    "edit",
    [
        lambda manifest: manifest.update(method="untrusted:Method"),
        lambda manifest: manifest["tasks"][0]["head"].update(type="untrusted:Layer"),
    ],
    ids=["method", "layer"],
)
def test_a_method_s_or_layer_s_module_is_not_imported_by_loading(
    edit, agent_directory, unload_module
):
    edit_manifest(agent_directory, edit)
    with pytest.raises(el.UsageError, match="--import untrusted"):
        el.load(agent_directory, "cpu")
    assert "untrusted" not in sys.modules


@pytest.mark.parametrize("part", ["method", "layer"])
def test_a_function_named_in_place_of_a_class_is_never_called(part, agent_directory, unload_module):
    def edit(manifest):
        if part == "method":
            manifest["method"] = "untrusted:make"
        else:
            manifest["tasks"][0]["head"]["type"] = "untrusted:make"

    edit_manifest(agent_directory, edit)
    with pytest.raises(el.UsageError, match="untrusted:make"):
        el.load(agent_directory, "cpu", imports=["untrusted"])
    assert sys.modules["untrusted"].calls == []


def test_a_newer_format_asks_for_an_upgrade(agent_directory):
    edit_manifest(
        agent_directory, lambda manifest: manifest.update(format=4, tasks="quite different")
    )
    with pytest.raises(el.UsageError, match=r"format 4.*Upgrade everlearn"):
        el.load(agent_directory, "cpu")


@pytest.mark.parametrize(
    "content", [b"", b'{"format": 1, "meth', b"\xff\xfe", b"[]", b'{"format": 1}']
)
def test_a_damaged_manifest_is_reported(content, agent_directory):
    (agent_directory / "agent.json").write_bytes(content)
    with pytest.raises(el.RunError, match=r"agent\.json is damaged"):
        el.load(agent_directory, "cpu")


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(path.read_bytes()[:-9]),
        lambda path: path.write_bytes(path.read_bytes()[:-9] + b"one digit"),
    ],
    ids=["missing", "truncated", "altered"],
)
def test_damaged_weights_are_reported(damage, agent_directory):
    damage(get_weights_path(agent_directory))
    with pytest.raises(el.RunError, match="missing or damaged"):
        el.load(agent_directory, "cpu")


def test_weights_that_match_their_checksum_but_are_no_safetensors_are_refused(agent_directory):
    content = pickle.dumps([1, 2, 3])
    checksum = hashlib.sha256(content).hexdigest()
    (agent_directory / f"weights-{checksum[:12]}.safetensors").write_bytes(content)
    edit_manifest(agent_directory, lambda manifest: manifest.update(sha256=checksum))
    with pytest.raises(el.RunError):
        el.load(agent_directory, "cpu")


@pytest.mark.parametrize(
    "edit",
    [
        lambda task: task["head"]["fields"].update(outputs=5),
        lambda task: task["trunk"].clear(),
        lambda task: task["head"].pop("fields"),
        lambda task: task.update(reservoir=None),
    ],
    ids=["wider head", "fewer layers", "no fields", "no reservoir"],
)
def test_a_manifest_that_does_not_match_its_weights_says_so(edit, agent_directory):
    edit_manifest(agent_directory, lambda manifest: edit(manifest["tasks"][0]))
    with pytest.raises(el.RunError, match="does not match its weights"):
        el.load(agent_directory, "cpu")


def test_a_directory_without_an_agent_is_a_usage_error(tmp_path):
    with pytest.raises(el.UsageError, match="not a saved agent"):
        el.load(tmp_path / "nothing", "cpu")


def test_allowing_a_module_does_not_allow_what_it_imports(agent_directory):
    manifest = json.loads((agent_directory / "agent.json").read_text())
    task = manifest["tasks"][0]
    task["arguments"] = {"env": "probes:np.save", "name": task["name"]}
    (agent_directory / "agent.json").write_text(json.dumps(manifest))
    with pytest.raises(el.UsageError, match="does not itself define"):
        el.load(agent_directory, "cpu", imports=["probes"]).evaluate(task["name"])


def test_numpy_numbers_in_layers_and_kwargs_are_saved(tmp_path):
    def model(task):
        first = el.Dense("a", np.prod(task.inputs[0].shape), 4)
        return el.Blueprint({"observation": [first]}, [], el.Head("b", 4, np.int64(2)))

    agent = create_agent(network=model)
    learn_task(agent, el.Task("probes:Cue", "cue", kwargs={"reward": np.float64(3)}))
    assert save_and_reload(agent, tmp_path).evaluate("cue") == agent.evaluate("cue")
