"""Write an agent with stored critics, and its outputs.

PYTHONPATH=tests python tests/stored/write_format_3.py
"""

import json
from pathlib import Path

from stored_user_code import SETTINGS, build_dense_model, compute_outputs

import everlearn as el

if __name__ == "__main__":
    directory = Path(__file__).with_name("format-3")
    agent = el.Agent("scratch", network=build_dense_model)
    agent.learn(el.Task("Pendulum-v1", "pendulum", max_episode_steps=10), 200, SETTINGS)
    agent.save(directory / "agent")
    expected = {
        "outputs": compute_outputs(agent.policy("pendulum"), (3,), True),
        "parameter_count": agent.parameter_count,
        "critic_parameter_count": agent.critic_parameter_count,
    }
    (directory / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
