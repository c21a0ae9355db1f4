"""The equivalents of other libraries' hyperparameters. See docs/from-sb3.md."""

_UPDATE_RATE_HINT = "Use steps_per_update = train_freq * n_envs / gradient_steps."
_NETWORK_HINT = (
    "The layers are not a setting: use Agent(network=...), or the key network in a file."
)
FOREIGN_SETTING_HINTS = {
    # Stable-Baselines3 and RL Baselines3 Zoo
    "buffer_size": "Use replay_size.",
    "n_steps": "Use n_step, the length of multi-step returns.",
    "n_envs": "Use envs.",
    "train_freq": _UPDATE_RATE_HINT,
    "gradient_steps": _UPDATE_RATE_HINT,
    "target_update_interval": (
        'For DQN, use target_period = target_update_interval, with target_update = "copy". '
        "For SAC, use target_period = steps_per_update * target_update_interval / tau."
    ),
    "tau": 'Use target_period = steps_per_update / tau, with target_update = "average".',
    "exploration_fraction": "Use epsilon_steps = exploration_fraction * steps.",
    "exploration_initial_eps": "Use epsilon_start.",
    "exploration_final_eps": "Use epsilon_end.",
    "ent_coef": "Use temperature, its initial value in units of the scaled reward.",
    "target_entropy": (
        "Use entropy_start = entropy_end = target_entropy / the number of action dimensions."
    ),
    "eval_freq": "Use eval_every = eval_freq * n_envs.",
    "n_eval_episodes": "Use eval_episodes.",
    "normalize": "Use observation_scaling and reward_scaling.",
    "total_timesteps": "Use steps, which is an argument of learn() and a key of a task.",
    "n_timesteps": "Use steps, which is an argument of learn() and a key of a task.",
    "policy_kwargs": _NETWORK_HINT,
    "net_arch": _NETWORK_HINT,
    "max_grad_norm": "everlearn has no gradient clipping. Remove it.",
    "action_noise": "SAC explores with its own noise: see temperature and noise_memory.",
    "use_sde": "everlearn has no gSDE. noise_memory sets the time correlation of SAC's noise.",
    # CleanRL
    "num_envs": "Use envs.",
    "train_frequency": "Use steps_per_update = train_frequency * num_envs.",
    "target_network_frequency": (
        'For DQN, use target_period = target_network_frequency, with target_update = "copy". '
        "For SAC, use target_period = steps_per_update * target_network_frequency / tau."
    ),
    "start_e": "Use epsilon_start.",
    "end_e": "Use epsilon_end.",
    "alpha": "Use temperature, its initial value in units of the scaled reward.",
    "autotune": "The temperature is always tuned. Remove autotune.",
    "policy_frequency": "Use actor_period.",
    "q_lr": "Use learning_rate.",
    "policy_lr": "Use actor_rate = policy_lr / learning_rate.",
}
"""The text that follows "Unknown setting" in the error message, by hyperparameter name."""
