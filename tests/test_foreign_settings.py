"""Hyperparameter names of Stable-Baselines3 and CleanRL."""

import re

import pytest
from helpers import create_agent, create_cue_task

import everlearn as el


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"buffer_size": 1000}, "Use replay_size."),
        ({"n_envs": 4}, "Use envs."),
        ({"train_freq": (4, "step")}, "steps_per_update = train_freq * n_envs / gradient_steps"),
        ({"exploration_fraction": 0.1}, "epsilon_steps = exploration_fraction * steps"),
        ({"tau": 0.005}, "target_period = steps_per_update / tau"),
        ({"ent_coef": "auto"}, "Use temperature"),
        ({"policy_kwargs": {"net_arch": [64]}}, "Agent(network=...)"),
        ({"start_e": 1.0}, "Use epsilon_start."),
    ],
)
def test_the_error_names_the_equivalent_setting(settings, expected):
    with pytest.raises(el.UsageError, match=f"Unknown setting .*{re.escape(expected)}"):
        create_agent().learn(create_cue_task(), 24, settings)
