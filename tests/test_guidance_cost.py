"""Resolving teachers and datasets does no work that the stage does not need."""

from unittest.mock import patch

import numpy as np
import pytest
from helpers import create_agent, create_cue_task, create_quick_settings, learn_task

import everlearn as el
from everlearn.agent import guidance


@pytest.mark.parametrize(("method", "expected_count"), [("scratch", 0), ("grow", 1)])
def test_stored_teachers_are_searched_only_for_a_method_that_reads_them(method, expected_count):
    learn_task(agent := create_agent(method), create_cue_task("first"), 24)
    with patch.object(guidance, "find_teacher_view", wraps=guidance.find_teacher_view) as search:
        learn_task(agent, create_cue_task("second"), 24)
    assert search.call_count == expected_count


def test_agents_that_learn_together_read_a_dataset_once():
    episode = {"observations": np.eye(2), "actions": [0], "rewards": [1.0]}
    episode |= {"terminations": [True], "truncations": [False]}
    agents, settings = (
        [create_agent(), create_agent()],
        create_quick_settings(pretraining_updates=4),
    )
    with patch.object(guidance, "read_dataset", wraps=guidance.read_dataset) as read:
        el.learn_together(agents, create_cue_task(), 0, settings, dataset=[episode])
    assert read.call_count == 1
    assert agents[0].digest("cue") == agents[1].digest("cue")
