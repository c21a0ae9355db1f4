"""Changes to the values that an env shares with the user's program are detected and undone."""

import os
import sys
from contextlib import contextmanager
from types import ModuleType

import numpy as np
import pytest

from everlearn.envs.isolation.shared_state import SharedState


@pytest.fixture
def module(monkeypatch):
    """Return an importable module with the variable `level`."""
    module = ModuleType("curriculum_settings")
    module.level = 0
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


def assert_change_is_watched(read_level, raise_level):
    shared_state = SharedState(read_level)
    assert not shared_state.has_changed()
    raise_level()
    assert shared_state.poll_changes()
    with shared_state.restore_initial_values():
        assert int(read_level()) == 0
    assert int(read_level()) == 1


class Defaults:
    level = 0


def test_an_attribute_that_shadows_a_default():
    class Subclass(Defaults):
        pass

    class Options(dict):
        level = 0

    for owner in (Defaults(), Subclass, Options()):
        assert_change_is_watched(
            lambda owner=owner: owner.level, lambda owner=owner: setattr(owner, "level", 1)
        )


def test_an_attribute_of_a_function():
    def read_level():
        return read_level.level

    read_level.level = 0
    assert_change_is_watched(read_level, lambda: setattr(read_level, "level", 1))


def test_a_module_that_is_passed_as_a_value(module):
    assert_change_is_watched(lambda own=module: own.level, lambda: setattr(module, "level", 1))


def test_a_module_that_a_function_imports(module):
    def read_level():
        from curriculum_settings import level

        return level

    assert_change_is_watched(read_level, lambda: setattr(module, "level", 1))


def test_an_environment_variable(monkeypatch):
    assert_change_is_watched(
        lambda: os.getenv("CURRICULUM_LEVEL", "0"),
        lambda: monkeypatch.setenv("CURRICULUM_LEVEL", "1"),
    )


def test_a_value_behind_a_decorator_of_a_library():
    levels = [0]

    @contextmanager
    def open_level():
        yield levels[-1]

    def read_level():
        with open_level() as level:
            return level

    assert_change_is_watched(read_level, lambda: levels.append(1))


def test_a_variable_that_the_env_only_assigns():
    latest_reward = None

    def report_reward():
        nonlocal latest_reward
        latest_reward = 1.0

    shared_state = SharedState(report_reward)
    report_reward()
    assert shared_state.poll_changes()


@pytest.mark.parametrize("create_table", [np.zeros, lambda size: [[] for _ in range(size // 100)]])
def test_a_large_table_does_not_delay_the_detection_of_a_log_entry(create_table):
    log = []
    shared_state = SharedState({"table": create_table(2**20), "options": {"log": log}})
    log.append(1)
    assert shared_state.poll_changes()
