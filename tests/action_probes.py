"""Tiny envs with Dict and Tuple action spaces."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple, flatten
from probes import Probe

import everlearn as el

DISCRETE = Dict(gear=Discrete(3, start=-1), lamps=Tuple([MultiBinary(2), Discrete(2)]))
BRANCHED = Tuple([MultiDiscrete([5, 4], start=[1, -2]), Discrete(7)])
CONTINUOUS = Dict(arm=Box(2, 10, (2, 1)), grip=Tuple([Box(-0.1, 0.3, (), np.float64)]))
MIXED = Dict(
    arm=Tuple([Box(2, 10, (2,)), Discrete(3, start=-1)]),
    grip=Box(-0.1, 0.3, (), np.float64),
    lamps=Dict(colors=MultiDiscrete([2, 3], np.int32, start=[4, -1]), on=MultiBinary((1, 2))),
)
SPACES = {"discrete": DISCRETE, "branched": BRANCHED, "continuous": CONTINUOUS, "mixed": MIXED}


class AnyAction(Probe):
    """Five random observations, with rewards that depend on every entry of the action."""

    observation_space = Box(-1, 1, (3,))

    def __init__(self, action_space):
        self.action_space = action_space

    def observe(self):
        return self.np_random.uniform(-1, 1, 3).astype(np.float32)

    def compute_outcome(self, action):
        assert self.action_space.contains(action), action
        entries = flatten(self.action_space, action)
        return float(np.cos(entries @ np.arange(1, len(entries) + 1))), self.step_count == 5


class ToolChoice(Probe):
    """One step. The cue's tool returns 1 at that tool's own force, and any other at most 0.6."""

    observation_space = Box(0, 1, (2,))
    action_space = Dict(force=Box(0, 10, (1,)), tool=Discrete(6, start=-2))
    BEST_TOOLS = (2, -1)
    FORCES = (8.0, 2.0, 9.0, 1.0, 7.0, 3.0)

    def begin_episode(self):
        self.cue = int(self.np_random.integers(2))

    def observe(self):
        return np.eye(2, dtype=np.float32)[self.cue]

    def compute_outcome(self, action):
        error = (float(action["force"][0]) - self.FORCES[action["tool"] + 2]) / 5
        is_best = action["tool"] == self.BEST_TOOLS[self.cue]
        return 1 - 2 * error**2 if is_best else 0.6 - 0.2 * error**2, True


def select_best_tool(observation):
    tool = ToolChoice.BEST_TOOLS[int(observation.argmax())]
    return {"tool": tool, "force": [ToolChoice.FORCES[tool + 2]]}


def create_action_task(space, name="composite", **arguments):
    return el.Task(lambda: AnyAction(space), name, **arguments)
