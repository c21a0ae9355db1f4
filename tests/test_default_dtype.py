"""Torch's default dtype is the user's in the user's code, and changes no result."""

import pytest
import torch
from helpers import collect_policy_outputs, create_agent, create_method_settings
from probes import Steer

import everlearn as el


@pytest.fixture
def _restore_default_dtype():
    yield
    torch.set_default_dtype(torch.float32)


class DoublePrecision(Steer):
    """A simulator that selects float64 when it is made, and relies on it."""

    def __init__(self, **arguments):
        torch.set_default_dtype(torch.float64)
        super().__init__(**arguments)

    def step(self, action):
        assert torch.zeros(()).dtype == torch.float64
        return super().step(action)


@pytest.mark.sampled(stride=2)
@pytest.mark.usefixtures("_restore_default_dtype")
@pytest.mark.parametrize("actions", [("left", "right"), None], ids=["dqn", "sac"])
def test_torch_s_default_dtype_changes_no_result_and_stays_the_user_s(actions, tmp_path):
    results = []
    for env in (Steer, DoublePrecision):
        agent = create_agent("grow")
        task = el.Task(env, "task", kwargs={"actions": actions}, memory="reservoir")
        agent.learn(task, 60, create_method_settings("grow", eval_every=30, eval_episodes=1))
        agent.save(tmp_path)
        loaded = el.load(tmp_path)
        results.append(
            (
                agent.digest("task"),
                collect_policy_outputs(loaded, task),
                loaded.evaluate(task).returns,
            )
        )
    assert results[0] == results[1]
    assert torch.get_default_dtype() == torch.float64
