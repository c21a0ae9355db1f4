"""The workloads that all libraries run: network, batch size, exploration and update ratio."""

from dataclasses import dataclass

EPSILON = 0.05
LEARNING_STARTS = 256
LEARNING_RATE = 3e-4
TARGET_PERIOD = 1_000
REPLAY_SIZE = 50_000


@dataclass(frozen=True)
class Workload:
    """`hidden` follows the thesis's convolutions on pixels. `steps` is for each seed.

    SBX's DQN has two hidden layers of one width, or one after convolutions. `sbx_width` gives it
    no more weights than `hidden` has.
    """

    env: str
    hidden: tuple[int, ...]
    batch_size: int
    steps_per_update: int
    steps: int
    observe: str | None = None
    seeds: int = 1
    continuous: bool = False
    sbx_width: int | None = None


WORKLOADS = {
    "pixels": Workload("ALE/Freeway-v5", (512, 256, 128), 32, 4, 8_000, "pixels"),
    "ram": Workload("ALE/Freeway-v5", (512, 256, 128), 32, 4, 24_000, "ram", sbx_width=416),
    "cartpole": Workload("CartPole-v1", (64, 64), 64, 1, 24_000),
    "cartpole-32": Workload("CartPole-v1", (64, 64), 64, 1, 24_000, seeds=32),
    "sac": Workload("Pendulum-v1", (256, 256), 256, 1, 2_400, continuous=True),
}
