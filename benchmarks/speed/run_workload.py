"""Run one workload with one library, and print the duration in seconds.

The clock starts after the imports, and includes env creation, compilation and graph capture.
"""

import json
import os
import sys
import time
from functools import partial
from importlib import import_module

from workloads import EPSILON, LEARNING_RATE, LEARNING_STARTS, REPLAY_SIZE, TARGET_PERIOD, WORKLOADS


def prepare_everlearn(workload, steps, seed_count, env_count, thread_count, device):
    """Return a function that trains Double DQN, which has one more forward pass than SB3's DQN."""
    import everlearn as el
    from everlearn.networks.base_models import create_paper_blueprint

    def create_mlp_blueprint(task):
        (entry,), (first, second) = task.inputs, workload.hidden
        encoders = {entry.name: [el.Dense("fc1", entry.size, first)]}
        head = el.Head("out", second, task.actions.count)
        return el.Blueprint(encoders, [el.Dense("fc2", first, second)], head)

    network = create_paper_blueprint if workload.observe else create_mlp_blueprint
    agents = [el.Agent("scratch", "paper", seed, device, network) for seed in range(seed_count)]
    settings = {
        "n_step": 1,
        "optimizer": "adam",
        "learning_rate": LEARNING_RATE,
        "batch_size": workload.batch_size,
        "steps_per_update": workload.steps_per_update,
        "learning_starts": LEARNING_STARTS,
        "replay_size": REPLAY_SIZE,
        "epsilon_start": EPSILON,
        "epsilon_end": EPSILON,
        "eval_every": 0,
        "envs": env_count,
        "cores": thread_count,
    } | ({} if workload.continuous else {"target_period": TARGET_PERIOD})
    return lambda: el.learn_together(
        agents, el.Task(workload.env, observe=workload.observe), steps, settings
    )


def prepare_sb3(workload, steps, seed_count, env_count, thread_count, device, is_sbx=False):
    """Return a function that trains one seed of DQN or SAC, in Stable-Baselines3 or in SBX."""
    import ale_py  # noqa: F401
    import torch

    os.environ["JAX_PLATFORMS"] = device.partition(":")[0]  # SBX ignores `device`.
    library = import_module("sbx" if is_sbx else "stable_baselines3")
    widths = list(workload.hidden[workload.observe == "pixels" :])
    if is_sbx and not workload.continuous:
        widths = [workload.sbx_width or workload.hidden[0]]
    torch.set_num_threads(thread_count)
    torch.optim.Adam([torch.zeros(1, requires_grad=True)])  # Triggers its lazy imports.
    train_freq = max(1, workload.steps_per_update // env_count)
    common_arguments = {
        "learning_rate": LEARNING_RATE,
        "buffer_size": REPLAY_SIZE,
        "learning_starts": LEARNING_STARTS,
        "batch_size": workload.batch_size,
        "train_freq": train_freq,
        "gradient_steps": train_freq * env_count // workload.steps_per_update,
        "policy_kwargs": {"net_arch": widths},
        "device": device,
        "seed": 0,
    }

    def train():
        env = create_sb3_envs(
            workload.env,
            workload.observe,
            env_count,
            in_processes=device != "cpu" and env_count > 1,
        )
        if workload.continuous:
            return library.SAC("MlpPolicy", env, **common_arguments).learn(steps)
        return library.DQN(
            "CnnPolicy" if workload.observe == "pixels" else "MlpPolicy",
            env,
            target_update_interval=TARGET_PERIOD,
            exploration_initial_eps=EPSILON,
            exploration_final_eps=EPSILON,
            **common_arguments,
        ).learn(steps)

    return train


def create_sb3_envs(env, observe, env_count, in_processes=False, **kwargs):
    """Create a vector env with SB3's standard wrappers."""
    from stable_baselines3.common.env_util import make_atari_env, make_vec_env
    from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack

    vec_env_arguments = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
    vec_env_arguments = vec_env_arguments if in_processes else {}
    if observe == "pixels":
        frames = make_atari_env(
            env, env_count, env_kwargs={"frameskip": 1, **kwargs}, **vec_env_arguments
        )
        return VecFrameStack(frames, 4)
    return make_vec_env(
        env, env_count, env_kwargs={"obs_type": "ram"} if observe else {}, **vec_env_arguments
    )


def prepare_rejax(workload, steps, seed_count, env_count, thread_count, device, batched=False):
    """Return a function that trains plain DQN on gymnax's env, compiled once for all seeds."""
    import jax
    from rejax import DQN

    def train():
        algorithm = DQN.create(
            env=workload.env,
            agent_kwargs={"activation": "relu"},
            ddqn=False,
            num_envs=env_count,
            num_epochs=env_count // workload.steps_per_update,
            batch_size=workload.batch_size,
            buffer_size=min(REPLAY_SIZE, steps),
            fill_buffer=LEARNING_STARTS,
            learning_rate=LEARNING_RATE,
            target_update_freq=TARGET_PERIOD,
            eps_start=EPSILON,
            eps_end=EPSILON,
            total_timesteps=steps,
            eval_freq=steps,
            skip_initial_evaluation=True,
        ).replace(eval_callback=lambda *_: ())
        keys = jax.random.split(jax.random.PRNGKey(0), seed_count)
        compiled = jax.jit(jax.vmap(algorithm.train) if batched else algorithm.train)
        jax.block_until_ready(compiled(keys) if batched else list(map(compiled, keys)))

    return train


if __name__ == "__main__":
    library, name, arguments = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
    libraries = {"everlearn": prepare_everlearn, "sb3": prepare_sb3, "rejax": prepare_rejax}
    libraries["sbx"] = partial(prepare_sb3, is_sbx=True)
    libraries["rejax under vmap"] = partial(prepare_rejax, batched=True)
    train = libraries[library](WORKLOADS[name], **arguments)
    start_time = time.perf_counter()
    train()
    print(time.perf_counter() - start_time)
