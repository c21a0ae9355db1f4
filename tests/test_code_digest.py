"""The code digest changes when reachable user code changes, and only then."""

import os
import subprocess
import sys
from functools import partial

import gymnasium as gym
import pytest

import everlearn as el
from everlearn.envs.identity.code_digest import compute_code_digest

SCRIPT = '''
import functools
from dataclasses import dataclass
from types import SimpleNamespace

import gymnasium as gym
import numpy as np

BONUS = 1.0
WEIGHTS = {"goal": 2.0, "tags": {"a", "b", "c"}}
GRID = np.array([3.0])
ARGUMENTS = SimpleNamespace(scale=4.0, seed_count=3)
UNUSED = 10
LOG, ALIASED_LOG, STATISTICS, RESET_COUNT = [], [], {"steps": 0}, 0
GENERATOR = np.random.default_rng()


@dataclass
class Physics:
    gravity: float = 9.8


@functools.cache
def compute_penalty(limit=5.0):
    return min(limit, 6.0)


class Base(gym.Env):
    observation_space = gym.spaces.Box(-1.0, 1.0, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)
    friction = 7.0
    instance_count = step_count = 0
    episodes = []

    @property
    def offset(self):
        return 8.0


class Walk(Base):
    """Class docstring."""

    def __init__(self):
        Base.instance_count += 1
        self.log = ALIASED_LOG
        self.friction = self.friction * 2

    def reset(self, *, seed=None, options=None):
        global RESET_COUNT
        RESET_COUNT += 1
        self.episodes.append(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        # Comment.
        type(self).step_count += 1
        STATISTICS["steps"] += 1
        LOG.append(GENERATOR.random())
        self.log.append(action)
        reward = BONUS + sum(WEIGHTS[key] for key in ["goal"]) + GRID[0] * ARGUMENTS.scale
        if action in {"left", "right", "up"}:
            reward -= compute_penalty() * Physics().gravity
        return self.observation_space.sample(), reward, True, False, {}


def plot_results():
    return UNUSED
'''
RELEVANT_EDITS = [
    ("BONUS = 1.0", "BONUS = 1.5"),
    ('"goal": 2.0', '"goal": 2.5'),
    ("[3.0]", "[3.5]"),
    ("scale=4.0", "scale=4.5"),
    ("limit=5.0", "limit=5.5"),
    ("limit, 6.0", "limit, 6.5"),
    ("friction = 7.0", "friction = 7.5"),
    ("return 8.0", "return 8.5"),
    ("9.8", "1.6"),
    ("Box(-1.0", "Box(-2.0"),
    ("reward -=", "reward +="),
    ("    return self.observation_space.sample(), reward", "        return 0, reward"),
]
IRRELEVANT_EDITS = [
    ("UNUSED = 10", "UNUSED = 11"),
    ("return UNUSED", "return -UNUSED"),
    ("seed_count=3", "seed_count=5"),
    ("Class docstring.", "Other text."),
    ("# Comment.", '"""New docstring."""'),
    ("\n", "\n\n"),
    ("\n", "\r\n"),
]


def load_env_class(source):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return namespace["Walk"]


@pytest.mark.parametrize("edit", RELEVANT_EDITS + IRRELEVANT_EDITS)
def test_only_an_edit_of_reachable_code_changes_the_digest(edit):
    assert edit[0] in SCRIPT
    before, after = (
        el.Task(load_env_class(s)).code_digest for s in (SCRIPT, SCRIPT.replace(*edit))
    )
    assert (before != after) == (edit in RELEVANT_EDITS)


def test_running_the_env_does_not_change_the_digest():
    env_class = load_env_class(SCRIPT)
    expected = compute_code_digest(env_class)
    env = env_class()
    env.reset(seed=0)
    env.step("up")
    assert compute_code_digest(env_class) == expected


def test_the_digest_is_equal_in_another_process(tmp_path):
    report = "from everlearn.envs.identity.code_digest import *\nprint(compute_code_digest(Walk))"
    (tmp_path / "script.py").write_text(SCRIPT + report)
    command = [sys.executable, "-c", "import runpy; runpy.run_path('script.py', {}, '__mp_main__')"]
    environment = os.environ | {"PYTHONHASHSEED": "123"}
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert output.strip() == compute_code_digest(load_env_class(SCRIPT))


def register(env_id, **arguments):
    gym.register(env_id, **arguments)
    return env_id


@pytest.fixture
def restore_registry():
    original = dict(gym.registry)
    yield
    for env_id in [key for key in gym.registry if key.startswith("User")]:
        if env_id not in original:
            del gym.registry[env_id]


class Factory:
    def __init__(self, env_class):
        self.env_class = env_class

    def __call__(self):
        return self.env_class()


def make_by_id(env_class):
    register("UserWalk-v0", entry_point=env_class)
    return lambda: gym.make("UserWalk-v0")


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
@pytest.mark.parametrize(
    "wrap",
    [
        partial,
        Factory,
        make_by_id,
        lambda env_class: Factory(env_class).__call__,
        lambda env_class: lambda: env_class(),
        lambda env_class: register("UserWalk-v0", entry_point=env_class),
    ],
)
def test_every_type_of_env_argument_reaches_the_class(wrap, restore_registry):
    sources = (SCRIPT, SCRIPT, SCRIPT.replace(*RELEVANT_EDITS[0]))
    first, same, edited = (el.Task(wrap(load_env_class(s)), "walk").code_digest for s in sources)
    assert first == same != edited


@pytest.mark.parametrize(
    "factory_source",
    [
        "import user_rewards\ndef make(): return user_rewards.get_reward()",
        "def make():\n import user_rewards\n return user_rewards.get_reward()",
        "def make():\n from user_rewards import get_reward\n return get_reward()",
    ],
)
def test_imported_user_modules_are_hashed_by_attribute(factory_source, tmp_path, monkeypatch):
    digests = []
    for index, (reward, unused) in enumerate([(1, 1), (1, 2), (2, 1)]):
        directory = tmp_path / str(index) / "site-packages"
        directory.mkdir(parents=True)
        (directory / "user_factory.py").write_text(factory_source)
        (directory / "user_rewards.py").write_text(
            f"X = {unused}\ndef get_reward(): return {reward}"
        )
        monkeypatch.syspath_prepend(directory)
        digests.append(el.Task("user_factory:make").code_digest)
        del sys.modules["user_factory"], sys.modules["user_rewards"]
    assert digests[0] == digests[1] != digests[2]


def test_registered_kwargs_of_a_library_env_are_hashed(restore_registry):
    entry_point = gym.spec("Pendulum-v1").entry_point
    ids = [register(f"User{g}-v0", entry_point=entry_point, kwargs={"g": g}) for g in (1, 2)]
    assert len({None, *(el.Task(env_id).code_digest for env_id in ids)}) == 3


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize(
    "env_id", ["CartPole-v1", "FrozenLake8x8-v1", "ALE/MsPacman-v5", "MinAtar/Breakout-v1"]
)
def test_library_envs_have_no_digest(env_id):
    assert el.Task(env_id).code_digest is None
    assert el.Task(partial(gym.make, env_id)).code_digest is None


def test_builtin_methods_have_no_digest():
    assert compute_code_digest(el.Method) is None
