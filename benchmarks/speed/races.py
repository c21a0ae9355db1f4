"""The races to a score: each one's task, and the peers' algorithms with their settings.

Settings are RL Baselines3 Zoo's for that env, where it has any. It has none for Meta-World,
where the peers' settings are untuned.
"""

from dataclasses import dataclass, field

from torch import nn

import everlearn as el

PEER_STEP_BUDGET = 10**7
"""Peers are stopped by time. Their schedules are fractions of this budget."""


@dataclass(frozen=True)
class PeerConfig:
    """An algorithm, which runs in each of `libraries`, with the arguments of its constructor."""

    algorithm: str
    libraries: tuple[str, ...]
    arguments: dict = field(default_factory=dict)
    env_count: int = 1
    uses_vec_normalize: bool = False


@dataclass(frozen=True)
class Race:
    """`step_budget` is everlearn's. A check is the mean of `episode_count` greedy episodes."""

    task: el.Task
    target_score: float
    step_budget: int
    episode_count: int
    peer_configs: tuple[PeerConfig, ...]


BOTH_LIBRARIES = ("stable_baselines3", "sbx")

# The Zoo's DQN would take 100,000 steps before its first update, and explore for a million.
ATARI_DQN = {
    "learning_rate": 1e-4,
    "buffer_size": 100_000,
    "learning_starts": 5_000,
    "target_update_interval": 1_000,
    "exploration_fraction": 30_000 / PEER_STEP_BUDGET,
    "exploration_final_eps": 0.01,
}
ATARI_PPO = {
    "n_steps": 128,
    "n_epochs": 4,
    "batch_size": 256,
    "learning_rate": lambda remaining: 2.5e-4 * remaining,
    "clip_range": lambda remaining: 0.1 * remaining,
    "ent_coef": 0.01,
}
LANDER_DQN = {
    "learning_rate": 6.3e-4,
    "batch_size": 128,
    "buffer_size": 50_000,
    "learning_starts": 0,
    "target_update_interval": 250,
    "gradient_steps": 4,
    "exploration_fraction": 12_000 / PEER_STEP_BUDGET,
    "exploration_final_eps": 0.1,
    "policy_kwargs": {"net_arch": [256, 256]},
}
LANDER_PPO = {"n_steps": 1024, "gae_lambda": 0.98, "gamma": 0.999, "n_epochs": 4, "ent_coef": 0.01}
CHEETAH_PPO = {
    "n_steps": 512,
    "gamma": 0.98,
    "learning_rate": 2.0633e-5,
    "ent_coef": 4.01762e-4,
    "clip_range": 0.1,
    "n_epochs": 20,
    "gae_lambda": 0.92,
    "max_grad_norm": 0.8,
    "vf_coef": 0.58096,
    "policy_kwargs": {
        "log_std_init": -2,
        "ortho_init": False,
        "activation_fn": nn.ReLU,
        "net_arch": [256, 256],
    },
}
# On a CPU, CrossQ's critics of 256 units are many times as fast as the Zoo's of 2,048.
CROSSQ = {"learning_starts": 5_000, "policy_kwargs": {"net_arch": [256, 256]}}

RACES = {
    "freeway": Race(
        el.Task("ALE/Freeway-v5", kwargs={"repeat_action_probability": 0.0}),
        target_score=30,
        step_budget=200_000,
        episode_count=2,
        peer_configs=(
            PeerConfig("DQN", BOTH_LIBRARIES, ATARI_DQN),
            PeerConfig("PPO", ("stable_baselines3",), ATARI_PPO, env_count=8),
        ),
    ),
    "lander": Race(
        el.Task("LunarLander-v3"),
        target_score=200,
        step_budget=100_000,
        episode_count=5,
        peer_configs=(
            PeerConfig("DQN", BOTH_LIBRARIES, LANDER_DQN),
            PeerConfig("PPO", BOTH_LIBRARIES, LANDER_PPO, env_count=16),
        ),
    ),
    "halfcheetah": Race(
        el.Task("HalfCheetah-v5"),
        target_score=4_000,
        step_budget=100_000,
        episode_count=5,
        peer_configs=(
            PeerConfig("SAC", BOTH_LIBRARIES, {"learning_starts": 10_000}),
            PeerConfig("CrossQ", ("sbx",), CROSSQ),
            PeerConfig("PPO", ("stable_baselines3",), CHEETAH_PPO, uses_vec_normalize=True),
        ),
    ),
    "door-open": Race(
        el.Task("Metaworld/door-open-v3"),
        target_score=1_200,
        step_budget=100_000,
        episode_count=5,
        peer_configs=(
            PeerConfig("SAC", BOTH_LIBRARIES, {"learning_starts": 4_000}),
            PeerConfig("CrossQ", ("sbx",), CROSSQ),
            PeerConfig("PPO", BOTH_LIBRARIES, env_count=4, uses_vec_normalize=True),
        ),
    ),
}
