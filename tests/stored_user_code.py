"""The user code that the files in stored/0.3.1 refer to. Renaming or editing it breaks them."""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np
from torch import nn

import everlearn as el

SETTINGS = {
    "gamma": 0.5,
    "n_step": 1,
    "batch_size": 16,
    "steps_per_update": 2,
    "learning_starts": 20,
    "learning_rate": 0.01,
    "critic_width": 8,
    "clues": 0,
    "envs": 2,
    "eval_every": 0,
    "precision": "float32",
    "cores": 1,
}


class SignEnv(gym.Env):
    """Rewards action 1 if the first entry of the observation is positive, and else action 0."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, shape=(2,), reward=1.0):
        self.observation_space = gym.spaces.Box(-1.0, 1.0, tuple(shape), np.float32)
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.sample_observation(), {}

    def step(self, action):
        reward = self.reward * (action == (self.observation.flat[0] > 0))
        self.step_count += 1
        return self.sample_observation(), float(reward), self.step_count == 4, False, {}

    def sample_observation(self):
        self.observation = self.np_random.uniform(-1, 1, self.observation_space.shape)
        return self.observation.astype(np.float32)


@dataclass(frozen=True)
class Tanh(el.Layer):
    inputs: int
    outputs: int
    gain: float = 1.0

    def build(self):
        return nn.Linear(self.inputs, self.outputs)

    def build_adapter(self):
        adapter = nn.Linear(self.inputs, self.outputs, bias=False)
        nn.init.zeros_(adapter.weight)
        return adapter

    def activate(self, output):
        return self.gain * output.tanh()


class CustomReprTanh(Tanh):
    def __repr__(self):
        return f"tanh {self.inputs}x{self.outputs}"


def build_dense_model(task):
    encoders = {entry.name: [el.Dense("fc1", entry.size, 16)] for entry in task.inputs}
    trunk = [el.Dense("fc2", 16, 16, normalize=True)]
    return el.Blueprint(encoders, trunk, el.Head("out", 16, task.actions.count))


def build_user_layer_model(task):
    encoders = {entry.name: [Tanh("fc1", entry.size, 8)] for entry in task.inputs}
    return el.Blueprint(encoders, [Tanh("fc2", 8, 8, 0.5)], el.Head("out", 8, task.actions.count))


def build_mixed_model(task):
    """Every kind of layer, for images of shape (1, 5, 5)."""
    encoder = [el.Conv("conv", 1, 2, 3), el.Dense("fc1", 18, 8)]
    trunk = [Tanh("fc2", 8, 8, 0.5), CustomReprTanh("fc3", 8, 8), el.Head("linear", 8, 8)]
    head = el.Head("out", 8, task.actions.count)
    return el.Blueprint({entry.name: encoder for entry in task.inputs}, trunk, head)


def create_sign_task(name, shift_actions=0, **kwargs):
    return el.Task("stored_user_code:SignEnv", name, kwargs=kwargs, shift_actions=shift_actions)


def create_closure_task(reward=2.5):
    return el.Task(lambda: SignEnv(reward=reward), "closure")


def create_kwargs_task(reward=0.5):
    return el.Task(SignEnv, "kwargs", kwargs={"shape": [3], "reward": reward})


def learn_finished_stages(directory, on_progress=None):
    """The two calls that had finished in `checkpoints/`, with the default method and network."""
    agent = el.Agent(device="cpu")
    options = {"checkpoints": directory, "on_progress": on_progress}
    first = agent.learn("Acrobot-v1", 200, SETTINGS, **options)
    folding = {"grow.choosing_share": 0.4, "grow.tolerance": 1.0, "grow.fold_updates": 200}
    second = agent.learn("CartPole-v1", 600, SETTINGS | folding, **options)
    return agent, [first, second]


def learn_unfinished_stage(directory):
    """The call that was interrupted in `checkpoints/`."""
    agent = el.Agent("finetune", device="cpu", network=build_dense_model)
    return agent, agent.learn("CartPole-v1", 200, SETTINGS, checkpoints=directory)


def compute_outputs(policy, shape, is_continuous):
    """The action values, or continuous actions, for three consecutive fixed observations."""
    outputs = []
    for step in range(3):
        observation = np.sin(np.arange(np.prod(shape)) + 2.0 * step + 1).reshape(shape) / 4
        if is_continuous:
            outputs += policy(observation).tolist()
        else:
            # Passing the action keeps memory independent of an argmax over nearly equal values.
            previous_action = step % 2 if step else None
            outputs += policy.values(observation, previous_action).tolist()
            policy(observation, previous_action)
    return outputs
