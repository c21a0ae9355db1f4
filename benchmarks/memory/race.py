"""Time to solve CartPole without velocities: everlearn against sb3-contrib's RecurrentPPO.

Needs `pip install sb3-contrib`. Both libraries run alternately in this process, on the same env,
and stop after ten consecutive training episodes of 200 steps. Imports are not timed; set-up is.
"""

import argparse
import statistics
import time

import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import everlearn as el

EPISODE_STEPS = 200
EVERLEARN_STEPS = 20_000  # As in the preset reservoir-cartpole.
SB3_STEPS = 100_000
TASK = el.Task(
    "CartPole-v1",
    hide=[1, 3],
    memory="reservoir",
    max_episode_steps=EPISODE_STEPS,
    success="truncated",
)


class StopWhenSolved(BaseCallback):
    """Stops after ten full-length episodes in a row."""

    streak = 0

    def _on_step(self) -> bool:
        for info in self.locals["infos"]:
            if "episode" in info and self.streak < 10:
                self.streak = self.streak + 1 if info["episode"]["l"] == EPISODE_STEPS else 0
        return self.streak < 10


def train_everlearn(seed: int) -> tuple[int, bool]:
    """Return everlearn's step count, and whether it solved the task."""
    settings = {"stop_when_solved": True, "eval_every": 0}
    stage = el.Agent(seed=seed, device="cpu").learn(TASK, EVERLEARN_STEPS, settings)
    return stage.steps, stage.solved_episode is not None


def train_sb3(seed: int) -> tuple[int, bool]:
    """Return the same for RecurrentPPO, with RL Baselines3 Zoo's settings for CartPoleNoVel-v1."""
    model = RecurrentPPO(
        "MlpLstmPolicy",
        VecNormalize(make_vec_env(TASK.make_env, n_envs=8, seed=seed), norm_reward=False),
        n_steps=32,
        batch_size=256,
        gae_lambda=0.8,
        gamma=0.98,
        n_epochs=20,
        learning_rate=lambda remaining: 1e-3 * remaining,
        clip_range=lambda remaining: 0.2 * remaining,
        policy_kwargs={
            "ortho_init": False,
            "activation_fn": torch.nn.ReLU,
            "lstm_hidden_size": 64,
            "net_arch": {"pi": [64], "vf": [64]},
        },
        seed=seed,
        device="cpu",
    )
    callback = StopWhenSolved()
    model.learn(SB3_STEPS, callback=callback)
    return model.num_timesteps, callback.streak >= 10


def main() -> None:
    """Print each run, then the ratio of the median times."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--sb3-threads", type=int, default=1)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.sb3_threads)
    el.Agent()
    torch.optim.Adam([torch.zeros(1, requires_grad=True)])  # Both trigger their lazy imports.
    seconds: dict[str, list[float]] = {"everlearn": [], "sb3": []}
    for seed in range(arguments.seeds):
        for library, train in (("everlearn", train_everlearn), ("sb3", train_sb3)):
            start_time = time.perf_counter()
            steps, solved = train(seed)
            elapsed = time.perf_counter() - start_time
            seconds[library].append(elapsed if solved else float("inf"))
            outcome = "solved" if solved else "NOT solved"
            print(f"seed {seed} {library}: {outcome}, {steps:,} steps, {elapsed:.1f} s")
    medians = {library: statistics.median(times) for library, times in seconds.items()}
    print(f"median: {medians}, ratio {medians['sb3'] / medians['everlearn']:.1f}")


if __name__ == "__main__":
    main()
