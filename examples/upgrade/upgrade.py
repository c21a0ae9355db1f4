"""One agent learns both versions of cart.py, and exports an ONNX policy for each.

python examples/upgrade/upgrade.py runs/upgrade

It needs the extra `onnx`, and onnxruntime.
"""

import sys
from pathlib import Path

from cart import Cart
from drive import EPISODES, STEP_LIMIT, evaluate_onnx_policy, evaluate_random_policy

import everlearn as el

SETTINGS = {"gamma": 0.9}


def create_task(version):
    """Create a version's task. The names map v1's inputs and actions to their indices in v2."""
    cart = Cart(version)
    return el.Task(
        Cart,
        name=f"v{version}",
        kwargs={"version": version},
        max_episode_steps=STEP_LIMIT,
        memory="reservoir",
        input_names=cart.sensors,
        action_names=cart.actions,
    )


def main(output_directory, steps=4_000, seed=0):
    """Learn, export and score both versions."""
    agent = el.Agent(seed=seed)
    for version in (1, 2):
        stage = agent.learn(create_task(version), steps, SETTINGS)
        print(f"v{version} learned from {stage.notes.get('teachers', 'its rewards alone')}")
    for version in (1, 2):
        name, path = f"v{version}", Path(output_directory, f"v{version}.onnx")
        agent.export(name, path)
        print(
            f"{name}: agent {agent.evaluate(name, episodes=EPISODES).mean:.2f}, "
            f"ONNX {evaluate_onnx_policy(path, version):.2f}, "
            f"random {evaluate_random_policy(version):.2f}"
        )
    return agent


if __name__ == "__main__":
    main(sys.argv[1])
