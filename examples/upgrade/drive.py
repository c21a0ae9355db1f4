"""Score a policy that upgrade.py exported, with neither everlearn nor torch.

python examples/upgrade/drive.py runs/upgrade/v2.onnx 2
"""

import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
from cart import Cart

EPISODES, STEP_LIMIT = 50, 40


def run_episode(session, cart, seed):
    """Yield each step's observation, action and reward. `seed` is as in `agent.evaluate`."""
    shapes = {port.name: port.shape for port in session.get_inputs()}
    state = np.zeros((1, shapes["state"][1]), np.float32)
    observation, _ = cart.reset(seed=seed)
    for _ in range(STEP_LIMIT):
        (action,), state = session.run(None, {"observation": observation[None], "state": state})
        next_observation, reward, *_ = cart.step(action)
        yield observation, action, reward
        observation = next_observation


def evaluate_onnx_policy(path, version):
    """Return the mean episode return of the ONNX policy at `path`."""
    session, cart = onnxruntime.InferenceSession(path), Cart(version)
    return (
        sum(r for seed in range(EPISODES) for *_, r in run_episode(session, cart, seed)) / EPISODES
    )


def evaluate_random_policy(version):
    """Return the mean episode return of random actions, from the same initial states."""
    cart, total = Cart(version), 0.0
    cart.action_space.seed(0)
    for seed in range(EPISODES):
        cart.reset(seed=seed)
        total += sum(cart.step(cart.action_space.sample())[1] for _ in range(STEP_LIMIT))
    return total / EPISODES


if __name__ == "__main__":
    print(evaluate_onnx_policy(sys.argv[1], int(sys.argv[2])))
