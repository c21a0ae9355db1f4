"""The memory's first observation, sums and tapes, against values worked out by hand."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import RESERVOIR_SETTINGS, create_trained_agent
from probes import Reverse

import everlearn as el
from everlearn.core.actions import Actions
from everlearn.core.formats import TaskFormat
from everlearn.core.settings import ReservoirSettings
from everlearn.envs.spaces import read_inputs
from everlearn.policies.actor import Actor
from everlearn.policies.integrators import Integrators, IntegratorShape
from everlearn.policies.memory import MEMORY_KEY, MemoryShape
from everlearn.policies.preprocessor import Preprocessor

ALL_FILTERS = {"sees_start": True, "integrators": True, "tape_length": 4}


def create_shape(space, **overrides):
    task_format = TaskFormat(tuple(read_inputs(space)), Actions(2), memory=True)
    return MemoryShape(task_format, ReservoirSettings(**RESERVOIR_SETTINGS | overrides))


def compute_segments(shape, observations, actions, first_steps=(0,)):
    """Return each step's segments of the memory vector. `actions` led to `observations`."""
    preprocessor = Preprocessor(shape.task, False, shape.settings)
    actor, (entry,) = Actor([preprocessor], [torch.nn.Identity()]), shape.task.inputs
    state, rows = preprocessor.create_initial_memory(1), []
    for step, (observation, action) in enumerate(zip(observations, actions, strict=True)):
        observed = {entry.name: np.array([observation], entry.dtype)}
        continues_episode = np.array([step not in first_steps])
        state = actor.advance_memory(
            observed | state, np.array([action]), np.zeros(1), continues_episode, observed
        )
        parts = np.split(state[MEMORY_KEY][0], np.cumsum(shape.segment_sizes[:-1]))
        rows.append(shape.segment_sizes._make(part.tolist() for part in parts))
    return rows


def test_steps_categories_actions_and_their_pairs_are_counted_within_an_episode():
    shape = create_shape(spaces.Discrete(3), integrators=True)
    rows = compute_segments(shape, [[0], [2], [2], [1], [1]], [1, 0, 0, 1, 1], first_steps=(0, 4))
    assert rows[3].sums == [4, *(1, 1, 2), *(2, 1), *(0, 0, 2), *(0, 1, 0)]
    assert rows[4].sums == [1, *(0, 1, 0), *(0, 0), *(0, 0, 0), *(0, 0, 0)]


def test_real_values_are_summed_and_the_first_is_kept_until_the_next_episode():
    shape = create_shape(spaces.Box(-1, 1, (1,)), **ALL_FILTERS)
    rows = compute_segments(shape, [[0.5], [0.25], [-1], [0.75]], [0] * 4, first_steps=(0, 3))
    assert [row.first_features for row in rows] == [[0.5], [0.5], [0.5], [0.75]]
    assert [row.sums[-1] for row in rows] == [0.5, 0.75, -0.25, 0.75]


@pytest.mark.parametrize("push", [0, 1])
def test_a_tape_returns_a_sequence_in_reverse_and_is_erased_at_a_reset(push):
    shape = create_shape(spaces.MultiDiscrete([2, 3]), **ALL_FILTERS)
    observations = [[push, 2], [push, 0], [push, 1]] + [[1 - push, 0]] * 4 + [[1 - push, 0]] * 2
    rows = compute_segments(shape, observations, [0] * 9, first_steps=(0, 7))
    assert [row.tape_cells[2:] for row in rows[4:]] == [
        [0, 1, 0],
        [1, 0, 0],
        [0, 0, 1],
        [0, 0, 0],
        [0, 0, 0],
    ]


def test_replay_stores_one_cell_of_a_tape():
    short, long = (create_shape(spaces.Discrete(2), tape_length=n) for n in (4, 4096))
    assert short.stored_inputs == long.stored_inputs
    assert long.state_inputs[-1].shape == (2 * 4096,)


def test_large_spaces_get_no_pairs_tapes_or_fourier_features_of_their_counts():
    shape = create_shape(spaces.MultiDiscrete([2] * 200), **ALL_FILTERS)
    assert shape.segment_sizes.tape_cells == 0
    assert shape.segment_sizes.sums == 1 + 400 + 2
    assert shape.integrator_shape.feature_count == 14 + 403


def test_count_features_separate_neighbouring_counts_as_well_when_they_are_large():
    integrators = Integrators(IntegratorShape(category_count=1, choice_count=0, real_count=0))
    features = integrators(torch.tensor([[1.0, 1], [1, 2], [1, 1000], [1, 1001]]))
    distances = (features[::2] - features[1::2]).norm(dim=1).tolist()
    assert distances == pytest.approx([1.174] * 2, abs=1e-3)


def test_a_linear_readout_of_a_tape_learns_to_reverse_and_is_stored(tmp_path):
    task = el.Task(Reverse, memory="reservoir")
    tape_only = {"units": 1, "traces": 0, "sees_change": False, "readout": "linear"}
    agent = create_trained_agent(
        task, 600, reservoir=tape_only | {"tape_length": 8}, gamma=0.0, n_step=1
    )
    agent.save(tmp_path)
    assert el.load(tmp_path).evaluate(task, 20).mean == 3
