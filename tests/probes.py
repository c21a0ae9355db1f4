"""Tiny envs with known optimal policies and values."""

from itertools import cycle
from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Tuple


class Probe(gym.Env):
    """Records every action that any probe env in this process receives."""

    actions_taken: ClassVar[list] = []
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        self.begin_episode()
        return self.observe(), {}

    def step(self, action):
        Probe.actions_taken.append(action)
        self.step_count += 1
        reward, terminated = self.compute_outcome(action)
        return self.observe(), reward, terminated, False, {}

    def begin_episode(self):
        pass


class ClassificationEnv(Probe):
    """One step: observes one of `observations`, and rewards the action with that index."""

    def __init__(self, space, observations, reward=1.0, first_action=0):
        self.observation_space = space
        self.action_space = Discrete(len(observations), start=first_action)
        self.observations = observations
        self.reward = reward

    def begin_episode(self):
        self.answer = int(self.np_random.integers(len(self.observations)))

    def observe(self):
        return self.observations[self.answer]

    def compute_outcome(self, action):
        return self.reward * (action - self.action_space.start == self.answer), True


class Cue(ClassificationEnv):
    """A classification env whose observations are the first rows of an identity matrix."""

    def __init__(self, size=2, actions=2, reward=1.0, first_action=0):
        observations = np.eye(size, dtype=np.float32)[:actions]
        super().__init__(Box(0, 1, (size,)), observations, reward, first_action)


class Corridor(Probe):
    """Observes the step index one-hot, returns `reward` per step, and lasts `length` steps."""

    def __init__(self, length=3, reward=1.0, reuse_array=False):
        self.observation_space = Box(0, 1, (length + 1,))
        self.length, self.reward, self.reuse_array = length, reward, reuse_array
        self.array = np.zeros(length + 1, np.float32)

    def observe(self):
        self.array[:] = np.arange(self.length + 1) == self.step_count
        return self.array if self.reuse_array else self.array.copy()

    def compute_outcome(self, action):
        return self.reward, self.step_count == self.length


class Endless(Probe):
    """Has a constant observation and a reward of 1 per step, and never terminates."""

    observation_space = Box(0, 1, (1,))

    def observe(self):
        return np.ones(1, np.float32)

    def compute_outcome(self, action):
        return 1.0, False


class Drift(Probe):
    """A random walk with action-dependent drift, which determines rewards and termination."""

    observation_space = Box(-np.inf, np.inf, (2,))

    def begin_episode(self):
        self.position = self.np_random.normal(size=2)

    def observe(self):
        return self.position.astype(np.float32)

    def compute_outcome(self, action):
        self.position = self.position + self.np_random.normal(size=2) / 2 + [action - 0.5, 0]
        return float(self.position[0]), bool(abs(self.position[1]) > 1.5 or self.step_count == 12)


class Recall(Probe):
    """Observes one of two cues, then blanks. Rewards a last action that equals the cue index."""

    def __init__(self, kind="vector", delay=2):
        self.delay = delay
        images = np.zeros((3, 6, 6, 1), np.uint8)
        images[0, :3], images[1, 3:] = 255, 255
        self.observation_space, self.observations = {
            "vector": (Box(-1, 1, (1,)), np.array([[-1], [1], [0]], np.float32)),
            "symbols": (Discrete(3), [0, 1, 2]),
            "image": (Box(0, 255, (6, 6, 1), np.uint8), images),
        }[kind]

    def begin_episode(self):
        self.answer = int(self.np_random.integers(2))

    def observe(self):
        return self.observations[2 if self.step_count else self.answer]

    def compute_outcome(self, action):
        terminated = self.step_count > self.delay
        return float(terminated and action == self.answer), terminated


class Reverse(gym.Env):
    """Shows three bits, and then rewards them in reverse order."""

    observation_space = Tuple([Discrete(2), Discrete(3)])
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.time = self.np_random.integers(2, size=3), 0
        return (0, self.bits[0]), {}

    def step(self, action):
        reward = float(self.time > 3 and action == self.bits[6 - self.time])
        self.time += 1
        observation = (0, self.bits[self.time]) if self.time < 3 else (1, 2)
        return observation, reward, self.time == 7, False, {}


class ScriptedRewardEnv(Endless):
    """One-step episodes that cycle through `rewards`, independently of the action."""

    def __init__(self, rewards):
        self.rewards = cycle(rewards)

    def compute_outcome(self, action):
        return float(next(self.rewards)), True


class RandomRewardEnv(Endless):
    """One-step episodes with reward 1 at probability 0.8, independently of the action."""

    def compute_outcome(self, action):
        return float(self.np_random.random() < 0.8), True


class Faulty(Cue):
    """A `Cue` that produces `fault` after `after` steps."""

    def __init__(self, after=40, fault="raise"):
        super().__init__()
        self.steps_left, self.fault = after, fault

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.steps_left -= 1
        if self.steps_left >= 0:
            return observation, reward, *rest
        if self.fault == "raise":
            raise ZeroDivisionError("the probe broke")
        if self.fault == "interrupt":
            raise KeyboardInterrupt
        if self.fault == "reward":
            return observation, np.nan, *rest
        return observation * np.nan, reward, False, False, {}


class Dial(Endless):
    """Continuous actions between the given bounds."""

    def __init__(self, low, high):
        self.action_space = Box(np.float32(low), np.float32(high))


class TargetActionEnv(ClassificationEnv):
    """One step: the reward decreases with the action's distance from the observed cue's target."""

    def __init__(self, space, targets, reward=1.0, sights=None):
        count = len(targets)
        super().__init__(*sights or (Box(0, 1, (count,)), np.eye(count, dtype=np.float32)), reward)
        self.action_space, self.targets = space, targets

    def compute_outcome(self, action):
        assert self.action_space.contains(action), action
        error = np.abs(np.asarray(action, float) - self.targets[self.answer])
        return self.reward * (1 - float(error.mean())), True


class FixedMaskEnv(TargetActionEnv):
    """Returns a constant action mask."""

    def __init__(self, space, targets, mask):
        super().__init__(space, targets)
        self.mask = mask

    def reset(self, **arguments):
        return super().reset(**arguments)[0], {"action_mask": self.mask}


class MaskedRoomsEnv(Probe):
    """A hall and two rooms with equal observations. Episodes start in any of the three.

    In the hall, action 0 leads to the locked room and action 1 to the open one. In a room, action
    0 has reward 1, action 1 has 0, and action 2 has 4, but only the open room allows it.
    """

    observation_space = Box(0, 1, (2,))
    action_space = Discrete(3)

    def reset(self, **arguments):
        return super().reset(**arguments)[0], self.get_info()

    def step(self, action):
        assert self.get_info()["action_mask"][action], "a forbidden action was taken"
        return *super().step(action)[:4], self.get_info()

    def get_info(self):
        return {"action_mask": np.int8([1, 1, self.location == "open"])}

    def begin_episode(self):
        self.location = ("hall", "locked", "open")[self.np_random.integers(3)]

    def observe(self):
        return np.float32([self.location == "hall", self.location != "hall"])

    def compute_outcome(self, action):
        if self.location != "hall":
            return (1.0, 0.0, 4.0)[action], True
        self.location = ("locked", "open")[action]
        return 0.0, False


class Steer(Probe):
    """Five steps, with reward `gain` times the push times the sign of "speed".

    "position" sums the speeds, "wheel" is the last push, and any other input is noise. Actions
    other than "left" and "right" do nothing. With no named actions, the push is continuous.
    """

    def __init__(
        self,
        inputs=("position", "speed", "wheel"),
        actions=("left", "stay", "right"),
        gain=1.0,
        as_dict=False,
    ):
        self.inputs, self.actions, self.gain, self.as_dict = inputs, actions, gain, as_dict
        self.action_space = Discrete(len(actions)) if actions else Box(-1, 1, (1,))
        self.observation_space = Box(-9, 9, (len(inputs),))
        if as_dict:
            self.observation_space = Dict({name: Box(-9, 9, (1,)) for name in inputs})

    def begin_episode(self):
        self.state = {"position": self.np_random.uniform(-2, 2)}
        self.apply_push(0)

    def apply_push(self, push):
        side, size, jitter, noise = self.np_random.uniform(-1, 1, 4)
        speed = np.sign(side) * (0.75 + size / 4)
        position = self.state["position"] + speed
        self.state = {
            "position": position,
            "speed": speed,
            "wheel": push + jitter / 10,
            "noise": noise,
        }

    def observe(self):
        row = np.float32([self.state.get(name, self.state["noise"]) for name in self.inputs])
        return dict(zip(self.inputs, row[:, None], strict=True)) if self.as_dict else row

    def compute_outcome(self, action):
        push = {"left": -1, "right": 1}.get(self.actions[action], 0) if self.actions else action[0]
        reward = float(self.gain * push * np.sign(self.state["speed"]))
        self.apply_push(push)
        return reward, self.step_count == 5


class Simulator(Steer):
    """Allows `max_instances` open instances, and raises at `crash_step` over all probe envs."""

    instances: ClassVar[list] = []

    def __init__(self, max_instances=1, crash_step=np.inf, **arguments):
        if len(Simulator.instances) >= max_instances:
            raise OSError("the simulator is in use")
        super().__init__(**arguments)
        self.crash_step = crash_step
        Simulator.instances.append(self)

    def step(self, action):
        assert self in Simulator.instances, "a closed env was stepped"
        if len(Probe.actions_taken) >= self.crash_step:
            raise ZeroDivisionError("the probe broke")
        return super().step(action)

    def close(self):
        Simulator.instances.remove(self)


class SuccessInfoEnv(Corridor):
    """Episodes whose seed divides by 4 report success on their first step, and on no other."""

    def __init__(self, key="success", omits_failure=False):
        super().__init__()
        self.key, self.omits_failure = key, omits_failure

    def step(self, action):
        *outcome, _ = super().step(action)
        success = self.step_count == 1 and self.np_random_seed % 4 == 0
        return *outcome, {
            self.key: np.float32(success)
        } if success or not self.omits_failure else {}


inherited_from_parent = False


def create_inheritance_probe():
    """Create an env whose reward is 1 only if the process inherited `inherited_from_parent`."""
    return ScriptedRewardEnv([inherited_from_parent])
