"""A task with an existing name is a revisit only if its definition is equal."""

from collections import deque
from dataclasses import dataclass
from datetime import date
from functools import partial

import pytest
from gymnasium.spaces import Box
from helpers import create_trained_agent, learn_task, save_and_reload
from probes import Corridor, Cue

import everlearn as el


def create_closure(reward):
    return lambda: Cue(reward=reward)


def create_local_class(reward):
    class LocalCue(Cue):
        def __init__(self):
            super().__init__(reward=reward)

    return LocalCue


def create_lambda_with_keyword_default(reward):
    return lambda *, reward=reward: Cue(reward=reward)


def create_factory_in_module(module, reward):
    def make_env():
        return Cue(reward=reward)

    make_env.__module__, make_env.__qualname__ = module, "make_env"
    return make_env


@dataclass(slots=True)
class Options:
    reward: float


def make_configured_env(options):
    return Cue(reward=options.reward)


def create_task(env=Cue, **arguments):
    return el.Task(env, "custom", **arguments)


DIFFERENT_TASKS = {
    "id": (create_task("CartPole-v1"), create_task("Acrobot-v1")),
    "class": (create_task(Cue), create_task(Corridor)),
    "kwargs": (create_task(), create_task(kwargs={"reward": 2.0})),
    "hide": (create_task(hide=[0]), create_task(hide=[1])),
    "shift_actions": (create_task(), create_task(shift_actions=1)),
    "max_episode_steps": (create_task(), create_task(max_episode_steps=5)),
    "memory": (create_task(), create_task(memory="reservoir")),
    "partial": (create_task(partial(Cue, reward=1.0)), create_task(partial(Cue, reward=2.0))),
    "lambda's constant": (
        create_task(lambda: Cue(reward=1.0)),
        create_task(lambda: Cue(reward=2.0)),
    ),
    "lambda's order": (
        create_task(lambda: Corridor(2, 2, 1)),
        create_task(lambda: Corridor(2, 1, 1)),
    ),
    "lambda's operator": (
        create_task(lambda r=1: Cue(reward=r)),
        create_task(lambda r=1: Cue(reward=-r)),
    ),
    "lambda's default": (
        create_task(lambda r=1: Cue(reward=r)),
        create_task(lambda r=2: Cue(reward=r)),
    ),
    "lambda's keyword default": (
        create_task(create_lambda_with_keyword_default(1.0)),
        create_task(create_lambda_with_keyword_default(2.0)),
    ),
    "closure": (create_task(create_closure(1.0)), create_task(create_closure(2.0))),
    "function's module": (
        create_task(create_factory_in_module("easy", 1.0)),
        create_task(create_factory_in_module("hard", 2.0)),
    ),
    "object with slots": (
        create_task(partial(make_configured_env, Options(1))),
        create_task(partial(make_configured_env, Options(2))),
    ),
    "local class": (create_task(create_local_class(1.0)), create_task(create_local_class(2.0))),
}
TASK_FACTORIES = {
    "id": lambda: create_task("CartPole-v1", hide=[1, 3]),
    "class": lambda: create_task(kwargs={"reward": 2.0}),
    "partial": lambda: create_task(partial(Cue, reward=2.0)),
    "closure": lambda: create_task(create_closure(2.0)),
}


@pytest.mark.sampled(stride=3)
@pytest.mark.parametrize(("first", "second"), DIFFERENT_TASKS.values(), ids=DIFFERENT_TASKS)
def test_an_existing_name_with_another_definition_is_refused(first, second):
    agent = create_trained_agent(first, 22)
    for operation in (partial(learn_task, agent), agent.evaluate, agent.policy):
        with pytest.raises(el.UsageError, match=r"already defined with.*another name"):
            operation(second)


@pytest.mark.parametrize("case", ["id", "kwargs", "partial", "closure"])
def test_another_definition_is_refused_after_reloading(case, tmp_path):
    first, second = DIFFERENT_TASKS[case]
    with pytest.raises(el.UsageError, match="already defined with"):
        learn_task(save_and_reload(create_trained_agent(first, 22), tmp_path), second)


@pytest.mark.parametrize("make", TASK_FACTORIES.values(), ids=TASK_FACTORIES)
def test_an_equal_definition_is_a_revisit(make, tmp_path):
    agent = create_trained_agent(make(), 22)
    learn_task(agent, make(), 22)
    agent = save_and_reload(agent, tmp_path)
    learn_task(agent, make(), 22)
    assert (agent.tasks, agent.stage_count) == (["custom"], 3)


def test_two_unnamed_lambdas_are_distinct_tasks():
    agent = create_trained_agent(lambda: Cue(), 22)
    with pytest.raises(el.UsageError, match="another name"):
        learn_task(agent, lambda: Corridor())


def test_a_factory_that_mutates_its_closure_keeps_its_identity():
    calls = []

    def make():
        calls.append(None)
        return Cue()

    agent = create_trained_agent(make, 22)
    learn_task(agent, make, 22)
    assert (agent.tasks, agent.stage_count) == (["make"], 2)


def test_an_env_whose_spaces_have_changed_since_saving_is_refused(monkeypatch, tmp_path):
    agent = save_and_reload(
        create_trained_agent(create_task("probes:Endless", max_episode_steps=2), 22), tmp_path
    )
    monkeypatch.setattr("probes.Endless.observation_space", Box(0, 9, (1,)))
    with pytest.raises(el.UsageError, match="other spaces"):
        agent.evaluate("custom")


def test_a_function_redefined_with_another_constant_is_another_task():
    def define_task(reward):
        namespace = {"Cue": Cue, "__name__": "notebook"}
        exec(f"def make(): return Cue(reward={reward})", namespace)
        return el.Task(namespace["make"])

    agent = create_trained_agent(define_task(1.0))
    with pytest.raises(el.UsageError, match="already defined"):
        learn_task(agent, define_task(2.0))


@pytest.mark.parametrize("make", [range, lambda n: date(2020, 1, n), lambda n: deque([n])])
def test_objects_without_public_attributes_have_distinct_fingerprints(make):
    first, duplicate, other = (el.Task(Cue, kwargs={"data": make(n)}).definition for n in (1, 1, 2))
    assert first == duplicate != other
