"""Small networks and settings that keep tests quick, and independent of a recipe's tuning."""

import json

import numpy as np
import torch
from probes import Cue, Steer

import everlearn as el
from everlearn.networks.blueprint import Layout

METHODS = ["learn-to-grow", "soft-module", "finetune", "scratch"]
ALL_METHODS = [*METHODS, "grow", "ewc", "packnet", "progressive"]
WIDTH = 16
QUICK_SETTINGS = {
    "gamma": 0.9,
    "n_step": 1,
    "loss": "squared",
    "batch_size": 32,
    "steps_per_update": 2,
    "learning_starts": 20,
    "replay_size": 10_000,
    "optimizer": "adam",
    "learning_rate": 0.01,
    "anneal_share": 0.5,
    "target_update": "copy",
    "target_period": 10,
    "epsilon_start": 1.0,
    "epsilon_end": 1.0,
    "epsilon_steps": 0,
    "longest_hold": 1,
    "cut_returns": False,
    "gap_increase": 0.0,
    "clues": 0,
    "ramp_share": 0.0,
    "loop_epsilon": 0.0,
    "cycle_penalty": 0.0,
    "actor_rate": 1.0,
    "priority_exponent": 0.0,
    "critic_width": 16,
    "critic_bins": 1,
    "twin_value": "minimum",
    "critic_warm_up": 0,
    "actor_period": 1,
    "temperature": 0.05,
    "entropy_start": -1.0,
    "entropy_end": -2.0,
    "noise_memory": 0.0,
    "envs": 2,
    "eval_every": 0,
    "precision": "float32",
    "cores": 1,
    "continuation_megabytes": 0,
    "restore_best": False,
}
RESERVOIR_SETTINGS = {
    "units": 12,
    "connectivity": "orthogonal",
    "spectral_radius": 0.9,
    "leak": 1.0,
    "input_scale": 1.0,
    "bias_scale": 0.1,
    "state_gain": 1.0,
    "traces": 1,
    "sees_change": True,
    "sees_action": True,
}
GROW_OPTIONS = {
    "shortlist": 3,
    "trial_share": 0.1,
    "choosing_share": 0.2,
    "fold": True,
    "fold_updates": 10,
    "tolerance": 0.03,
}


def tiny(task):
    encoders = {entry.name: [el.Dense("fc1", entry.size, WIDTH)] for entry in task.inputs}
    head = el.Head("fc3", WIDTH, task.actions.count)
    return el.Blueprint(encoders, [el.Dense("fc2", WIDTH, WIDTH)], head)


def create_agent(method="scratch", seed=0, network=tiny, device="cpu", **arguments):
    return el.Agent(method, seed=seed, device=device, network=network, **arguments)


def create_quick_settings(**settings):
    """Return `QUICK_SETTINGS` with overrides, such as `reservoir={"leak": 0.5}`."""
    return (
        QUICK_SETTINGS
        | settings
        | {"reservoir": RESERVOIR_SETTINGS | settings.get("reservoir", {})}
    )


def create_method_settings(method, **settings):
    """Return `create_quick_settings`, with fixed values for the method's tuned options."""
    options = {"grow": GROW_OPTIONS | settings.pop("grow", {})} if method == "grow" else {}
    return create_quick_settings(**settings) | options


def learn_task(agent, task, steps=60, **settings):
    return agent.learn(task, steps, create_quick_settings(**settings))


def create_trained_agent(task, steps=60, **settings):
    agent = create_agent()
    learn_task(agent, task, steps, **settings)
    return agent


def save_and_reload(agent, directory):
    agent.save(directory)
    return el.load(directory, "cpu", imports=["helpers", "probes"])


def create_cue_task(name="cue", size=2, actions=2, **arguments):
    return el.Task(Cue, name, kwargs={"size": size, "actions": actions}, **arguments)


def create_layout(task, model=tiny):
    return Layout(task.format, model(task.format))


def run_episode(policy, task, seed=0, max_steps=20):
    """Run a greedy episode, and return the action values of each step and the return."""
    env, values, episode_return = task.make_env(), [], 0.0
    observation, _ = env.reset(seed=seed)
    policy.reset()
    reward = None
    for _ in range(max_steps):
        values.append(policy.values(observation, reward=reward))
        observation, reward, terminated, truncated, _ = env.step(policy(observation, reward=reward))
        episode_return += reward
        if terminated or truncated:
            break
    return np.array(values), episode_return


def collect_action_values(agent, task):
    """Return the action values of four episodes, as a list for exact comparison."""
    policy = agent.policy(task.name)
    return (
        np.concatenate([run_episode(policy, task, seed)[0] for seed in range(4)]).ravel().tolist()
    )


def collect_policy_outputs(agent, task, episodes=4):
    """Return the greedy actions of `episodes` episodes, with action values if discrete."""
    policy, env, outputs = agent.policy(task.name), task.make_env(), []
    for seed in range(episodes):
        (observation, info), is_done = env.reset(seed=seed), False
        policy.reset()
        while not is_done:
            if not task.format.is_continuous:
                outputs += policy.values(observation).tolist()
            action = policy(observation, action_mask=info.get("action_mask"))
            assert env.action_space.contains(action)
            outputs += np.ravel(action).tolist()
            observation, _, terminated, truncated, info = env.step(action)
            is_done = terminated or truncated
    env.close()
    return outputs


def create_steer_task(name="steer", memory="none", hide=(), shift_actions=0, **kwargs):
    """Create a `Steer` task with input and action names."""
    env = Steer(**kwargs)
    return el.Task(
        Steer,
        name,
        kwargs=kwargs,
        memory=memory,
        hide=hide,
        shift_actions=shift_actions,
        input_names=() if env.as_dict else env.inputs,
        action_names=env.actions or (),
    )


def steer_by_speed(observation):
    return 2 * int(observation[1] > 0)


def set_linear(linear, weight, bias=0.0):
    with torch.no_grad():
        linear.weight.copy_(torch.tensor(weight).reshape(linear.weight.shape))
        linear.bias.copy_(torch.tensor(bias))
    return linear


class RecordingMethod(el.Method):
    """Learns from scratch, and records each update's step and a final replay sample."""

    def build(self, layout, options):
        return el.Network(layout, lambda slot: slot.layer.build())

    def begin(self, lesson):
        self.update_steps = []
        return _RecordingPlan(super().begin(lesson).network, self.update_steps)

    def finish(self, lesson, plan, sample):
        self.batch = sample(500)
        return plan.network


class _RecordingPlan(el.Plan):
    def __init__(self, network, update_steps):
        super().__init__(network)
        self.update_steps = update_steps

    def update(self, steps):
        self.update_steps.append(steps)
        return super().update(steps)


def write_experiment(directory, text, name="experiment.toml"):
    """Write `text` as an experiment file with the `tiny` network and `QUICK_SETTINGS`."""
    settings = "\n".join(f"{key} = {json.dumps(value)}" for key, value in QUICK_SETTINGS.items())
    path = directory / name
    header = 'network = "helpers:tiny"\nepisodes = 3\n'
    path.write_text(f"{header}{text}\n[settings]\n{settings}\n", encoding="utf-8")
    return path


def format_task_table(name, steps=40, env="probes:Cue", extra=""):
    source = f'env = "{env}"\n' if env else ""
    return f'\n[[tasks]]\nname = "{name}"\n{source}steps = {steps}\n{extra}\n'


def use_local_trackers(directory, monkeypatch):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(directory))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{directory}/mlflow.db")
