"""EWC finds its importances by keys that saved agents hold. A changed key drops the penalty."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from stored_user_code import SETTINGS, CustomReprTanh, Tanh, create_sign_task

import everlearn as el
from everlearn.methods.ewc import format_layer_key

STORED_AGENT = Path(__file__).parent / "stored" / "0.3.1" / "agents" / "ewc"


def read_tensors(agent, directory, prefix):
    agent.save(directory)
    tensors = load_file(next(directory.glob("*.safetensors")))
    return {key: tensor for key, tensor in tensors.items() if key.startswith(prefix)}


def load_stored_agent():
    return el.load(STORED_AGENT, "cpu", imports=["stored_user_code"])


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (
            el.Conv("c", 1, 2, 3, motion=0),
            "Conv(name='c', inputs=1, outputs=2, kernel=3, stride=1, motion=0.0, padding=0)",
        ),
        (el.Dense("d", np.int64(4), 8), "Dense(name='d', inputs=4, outputs=8, normalize=False)"),
        (el.Head("h", 8, 2, True), "Head(name='h', inputs=8, outputs=2, dueling=True)"),
        (Tanh("t", 8, 8, np.float64(0.5)), "Tanh(name='t', inputs=8, outputs=8, gain=0.5)"),
        (CustomReprTanh("t", 8, 8), "CustomReprTanh(name='t', inputs=8, outputs=8, gain=1.0)"),
    ],
)
def test_a_layer_key_depends_on_the_fields_and_not_on_repr(layer, expected, monkeypatch):
    monkeypatch.setattr(type(layer), "__repr__", lambda _: "changed")
    assert format_layer_key(layer) == expected


def test_a_stored_agent_keeps_its_penalty_on_every_shared_tensor(tmp_path):
    def compute_drift(strength):
        agent = load_stored_agent()
        before = read_tensors(agent, tmp_path, "0/network/")
        task = create_sign_task("new", shape=[1, 5, 5], reward=-3.0)
        agent.learn(task, 200, SETTINGS | {"ewc.strength": strength, "anneal_share": 1.0})
        after = read_tensors(agent, tmp_path, "0/network/")
        return {key: np.abs(after[key] - before[key]).max() for key in before}

    free_drift, penalized_drift = compute_drift(0.0), compute_drift(1e12)
    shared_keys = [key for key, drift in free_drift.items() if drift > 0]
    assert len(shared_keys) == 10
    for key in shared_keys:
        assert penalized_drift[key] < free_drift[key] / 20, key


def test_dropping_a_stored_task_keeps_the_importances_of_shared_tensors(tmp_path):
    agent = load_stored_agent()
    before = read_tensors(agent, tmp_path, "method/")
    agent.drop("a")
    after = read_tensors(agent, tmp_path, "method/")
    assert sorted(t.tobytes() for t in after.values()) == sorted(
        t.tobytes() for t in before.values()
    )


def test_a_layer_with_numpy_fields_keeps_its_importances_after_loading(tmp_path):
    def build_model(task):
        encoders = {entry.name: [el.Dense("fc1", np.int64(entry.size), 4)] for entry in task.inputs}
        return el.Blueprint(encoders, [], el.Head("out", 4, task.actions.count))

    agent = el.Agent("ewc", network=build_model)
    agent.learn(create_sign_task("sign"), 40, SETTINGS)
    before = read_tensors(agent, tmp_path, "method/")
    agent = el.load(tmp_path, imports=["stored_user_code"])
    agent.learn("sign", 40)
    assert read_tensors(agent, tmp_path, "method/").keys() == before.keys()
