"""A task keeps the values that it referred to when it was constructed."""

import copy
import pickle
import threading
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from textwrap import indent
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import create_agent, learn_task
from probes import Cue

import everlearn as el


class Constant(Cue):
    """Every step returns `reward`, and is recorded in `log` and `counts`."""

    def __init__(self, reward=0.0, log=None, counts=None, handle=None):
        super().__init__()
        self.value, self.log, self.counts, self.handle = reward, log, counts, handle

    def step(self, action):
        if self.log is not None:
            self.log.append(action)
        if self.counts is not None:
            self.counts["steps"] += 1
        observation, _, terminated, truncated, info = super().step(action)
        return observation, float(self.value), terminated, truncated, info


@dataclass
class Config:
    reward: float = 0.0


class Factory:
    def __init__(self):
        self.reward = 0.0

    def __call__(self):
        return Constant(self.reward)


def make_from_item(values):
    return Constant(values[0])


def get_reward(task):
    with closing(task.make_env()) as env:
        env.reset(seed=0)
        return env.step(0)[1]


def build_tasks(body, scope):
    """Run `body`, which assigns `task`, for rewards 1 and 2 in a script or in a function."""
    source = "for reward in (1.0, 2.0):\n" + indent(f"{body}\ntasks.append(task)", " ")
    if scope == "closure":
        source = f"def main():\n{indent(source, ' ')}\nmain()"
    namespace = globals() | {
        "tasks": [],
        "mapping": {},
        "items": [0.0],
        "array": np.zeros(1),
        "large_array": np.zeros(3_000_000),
        "config": Config(),
        "arguments": SimpleNamespace(),
        "factory": Factory(),
        "Local": type("Local", (Constant,), {"value": 0.0}),
        "partial": partial,
    }
    exec(source, namespace)
    return namespace["tasks"]


BOUND = [
    "task = el.Task(lambda: Constant(reward))",
    "task = el.Task(lambda: [Constant(reward) for _ in range(1)][0])",
    "task = [el.Task(lambda: Constant(x)) for x in (1.0, 2.0)][int(reward) - 1]",
    "def make(): return Constant(reward)\ntask = el.Task(make)",
    "def read(): return reward\ntask = el.Task(lambda: Constant(read()))",
    "task = el.Task(partial(lambda scale: Constant(scale * reward), 1))",
    "make = partial(Constant, reward)\ntask = el.Task(lambda: make())",
    "mapping[0] = reward\ntask = el.Task(make_from_item, kwargs={'values': mapping})",
    "items[0] = reward\ntask = el.Task(partial(make_from_item, items))",
    "items[0] = reward\ntask = el.Task(lambda v={'a': (items,)}: Constant(v['a'][0][0]))",
    "array[0] = reward\ntask = el.Task(make_from_item, kwargs={'values': array})",
    "config.reward = reward\ntask = el.Task(lambda: Constant(config.reward))",
    "arguments.reward = reward\ntask = el.Task(lambda: Constant(arguments.reward))",
    "items[0] = reward\ntask = el.Task(partial(make_from_item, items))\ntask.make_env()",
]
REFUSED = {
    "reward, which make reads": "def make():\n global items\n items = [reward]\n"
    " return Constant(reward)\ntask = el.Task(make)",
    "reward, which Env.__init__ reads": "class Env(Constant):\n"
    " def __init__(self): super().__init__(reward)\ntask = el.Task(Env)",
    "Local.value": "Local.value = reward\ntask = el.Task(lambda: Constant(Local.value))",
    "Factory.reward": "factory.reward = reward\ntask = el.Task(factory)",
    "An array of shape": "large_array[0] = reward\n"
    "def make(): return Constant(large_array[0])\n"
    "task = el.Task(make)",
}


@pytest.mark.parametrize("scope", ["global", "closure"])
@pytest.mark.parametrize("body", BOUND)
def test_tasks_built_in_a_loop_keep_their_values(body, scope):
    tasks = build_tasks(body, scope)
    assert [get_reward(task) for task in tasks * 2] == [1, 2, 1, 2]
    assert [get_reward(task.with_kwargs()) for task in tasks] == [1, 2]


@pytest.mark.parametrize("subject", REFUSED)
def test_a_change_that_cannot_be_undone_is_refused(subject):
    first, second = build_tasks(REFUSED[subject], "global")
    assert get_reward(second) == 2
    with pytest.raises(el.UsageError, match=f"{subject}.* has changed"):
        first.make_env()


def test_an_earlier_task_is_evaluated_on_its_own_env_and_shares_its_log():
    agent, log, counts = create_agent(), [], {"steps": 0}
    for reward in (1.0, 2.0):
        task = el.Task(lambda: Constant(reward, log, counts), str(reward))  # noqa: B023
        learn_task(agent, task, 22)
    assert len(log) == counts["steps"] >= 44
    log.clear()
    counts["steps"] = 0
    assert agent.evaluate("1.0", episodes=3).mean == 1
    assert len(log) == counts["steps"] >= 3


def test_tasks_that_are_open_together_share_a_log():
    log = []
    first, second = (el.Task(Constant, kwargs={"log": log}) for _ in range(2))
    with closing(first.make_env()) as env:
        env.reset(seed=0)
        env.step(0)
        assert second.make_env().unwrapped.log is log


def test_a_key_that_the_env_writes_does_not_unbind_the_other_keys():
    def make(config):
        return Constant(config["reward"], counts=config)

    config = {"reward": 1.0, "steps": 0}
    task = el.Task(make, kwargs={"config": config})
    assert (get_reward(task), get_reward(task), config["steps"]) == (1, 1, 2)
    config["reward"] = 2.0
    assert get_reward(task) == 1


@pytest.mark.parametrize("handle", [threading.Lock(), np.zeros(100), Factory(), {"key": [1]}])
def test_unchanged_objects_are_not_copied(handle):
    assert el.Task(Constant, kwargs={"handle": handle}).make_env().unwrapped.handle is handle


def test_a_handle_may_change_after_construction():
    handle = Factory()
    task = el.Task(Constant, kwargs={"handle": handle})
    handle.reward = 5.0
    assert task.make_env().unwrapped.handle is handle


def test_a_variable_that_the_factory_assigns_stays_shared():
    call_count = 0

    def make():
        nonlocal call_count
        call_count += 1
        return Constant(call_count)

    task = el.Task(make)
    assert (get_reward(task), get_reward(task), call_count) == (1, 2, 2)


def test_a_curriculum_may_change_a_variable_while_an_env_is_open():
    def get_level():
        return level

    class Curriculum(Constant):
        def __init__(self):
            super().__init__(get_level())

    level = 1.0
    task = el.Task(Curriculum)
    with closing(task.make_env()):
        level = 2.0
        assert get_reward(task) == 2
    assert get_reward(task) == 2


def test_class_state_may_be_written_by_an_env_that_no_task_made():
    history = []

    class Counting(Constant):
        instance_count, rewards = 0, []

        def __init__(self):
            super().__init__(1.0)
            Counting.instance_count += 1
            self.rewards.append(self.value)
            history.append(self.value)

    task = el.Task(Counting)
    Counting()
    assert (get_reward(task), Counting.instance_count, history) == (1, 2, Counting.rewards)


def test_rerunning_a_notebook_cell_does_not_invalidate_a_task():
    namespace = {"Constant": Constant, "__name__": "__main__"}
    helper_cell = "REWARDS = [1.0]\ndef read_reward(): return REWARDS[0]"
    exec(helper_cell, namespace)
    exec("class Env(Constant):\n def __init__(self): super().__init__(read_reward())", namespace)
    task = el.Task(namespace["Env"])
    exec(helper_cell, namespace)
    assert get_reward(task) == 1


def test_a_class_attribute_may_be_reassigned_if_no_other_task_depends_on_it():
    class Switchable(Constant):
        level = 1.0

        def __init__(self):
            super().__init__(self.level)

    tasks = [el.Task(Switchable, name) for name in "ab"]
    Switchable.level = 2.0
    assert list(map(get_reward, tasks)) == [2, 2]


def test_a_pickled_task_and_its_stored_arguments_keep_the_bound_values():
    values = [1.0]
    task = el.Task("test_task_binding:make_from_item", kwargs={"values": values})
    values[0] = 2.0
    assert get_reward(pickle.loads(pickle.dumps(task))) == 1
    assert task.portable_arguments["kwargs"] == {"values": [1.0]}


def test_closing_a_copy_of_an_env_leaves_the_original_open():
    class Closable(Constant):
        is_closed = False

        def close(self):
            self.is_closed = True

    env = el.Task(Closable).make_env()
    duplicate = copy.deepcopy(env)
    duplicate.close()
    assert (env.unwrapped.is_closed, duplicate.unwrapped.is_closed) == (False, True)
