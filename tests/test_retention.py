"""Transitions that are exported from one replay buffer, and imported into another."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_replay import NUMBER, STACK, ReplayHarness, create_observations, get_frame_numbers

from everlearn.replay.retention import export_replay, import_replay


def add_random_steps(harness, step_count, truncation_rate, generator):
    env_count, other_rate = len(harness.stacks), 1 - truncation_rate
    for _ in range(step_count):
        rates = [truncation_rate, other_rate * 0.1, other_rate * 0.9]
        harness.add_step(
            generator.integers(9, size=env_count).astype(float),
            list(generator.choice(["truncated", "terminated", ""], env_count, p=rates)),
            generator.random(env_count) < 0.2,
        )


def collect_expected_transitions(harness, seed):
    transitions = {}
    for env in harness.replay.get_columns(seed):
        for time, record in enumerate(harness.history[env]):
            total, discount, next_frames = harness.compute_expected_transition(env, time)
            transitions[record.frames[-1]] = (
                record.frames, record.action, total, discount, next_frames if discount else None
            )  # fmt: skip
    return transitions


def collect_stored_transitions(harness, seed):
    """Sample so often that every transition occurs."""
    sample = harness.sample_transitions(2000, [seed], uniformly=True)
    numbers = get_frame_numbers(sample.observations)[0]
    transitions = {}
    for row in np.unique(numbers, return_index=True)[1]:
        frames, next_frames = (
            observations["stack"][0, row, :, 0, 0].tolist()
            for observations in (sample.observations, sample.next_observations)
        )
        discount = sample.discounts[0, row]
        transitions[numbers[row]] = (
            frames, sample.actions[0, row], sample.returns[0, row], discount,
            next_frames if discount else None,
        )  # fmt: skip
    return transitions


def create_successor(harness, seed_count=1, max_bytes=10**9, **options):
    retained = [export_replay(harness.replay, seed, max_bytes) for seed in range(seed_count)]
    successor = ReplayHarness((NUMBER, STACK), seeds=seed_count, **options)
    successor.frame_numbers = harness.frame_numbers
    successor.stacks = [[next(harness.frame_numbers)] * 4 for _ in successor.stacks]
    import_replay(successor.replay, retained, create_observations(successor.stacks))
    return successor


BUFFER_OPTIONS = st.fixed_dictionaries(
    {
        "envs": st.integers(1, 4),
        "capacity": st.integers(20, 70),
        "n_step": st.integers(1, 5),
        "priority_exponent": st.sampled_from([0, 0.6]),
    }
)


@pytest.mark.slow
@settings(max_examples=80)
@given(
    seed_count=st.integers(1, 2),
    stages=st.lists(st.tuples(BUFFER_OPTIONS, st.integers(1, 40)), min_size=2, max_size=3),
    truncation_rate=st.sampled_from([0, 0.1, 0.7]),
)
def test_retained_transitions_equal_the_originals(seed_count, stages, truncation_rate):
    generator, expected, harness = np.random.default_rng(0), [{} for _ in range(seed_count)], None
    for options, step_count in stages:
        if harness:
            harness = create_successor(harness, seed_count, **options)
            for seed in range(seed_count if len(harness.replay) else 0):
                assert_is_subset(collect_stored_transitions(harness, seed), expected[seed])
        else:
            harness = ReplayHarness((NUMBER, STACK), seeds=seed_count, **options)
        add_random_steps(harness, step_count, truncation_rate, generator)
        for seed in range(seed_count):
            expected[seed] |= collect_expected_transitions(harness, seed)
            assert_is_subset(collect_stored_transitions(harness, seed), expected[seed])


def assert_is_subset(actual, expected):
    assert actual == {number: expected[number] for number in actual}


@pytest.mark.parametrize("envs", [1, 2, 3, 6])
def test_a_sufficient_capacity_retains_every_transition(envs):
    harness = ReplayHarness((NUMBER, STACK), envs=3, capacity=200, n_step=3)
    add_random_steps(harness, 20, 0.1, np.random.default_rng(0))
    successor = create_successor(harness, envs=envs, capacity=200)
    assert collect_stored_transitions(successor, 0) == collect_expected_transitions(harness, 0)


def test_a_smaller_capacity_retains_the_newest_transitions():
    harness = ReplayHarness((NUMBER, STACK), capacity=30)
    for _ in range(50):
        harness.add_step([1.0])
    stored = collect_stored_transitions(create_successor(harness, capacity=10), 0)
    assert list(stored) == list(range(41, 51))


def test_priorities_stay_with_their_transitions():
    harness = ReplayHarness((NUMBER, STACK), envs=2, capacity=10, priority_exponent=1.0)
    for _ in range(8):
        harness.add_step([1.0, 1.0])
    sample = harness.sample_transitions(500, uniformly=True)
    harness.replay.priorities.update_priorities(
        [0], sample.indices, get_frame_numbers(sample.observations)
    )
    successor = create_successor(harness, envs=5, capacity=100, priority_exponent=1.0)
    sample = successor.sample_transitions(500, uniformly=True)
    priorities = successor.replay.priorities.values.take(sample.indices)
    assert (priorities == get_frame_numbers(sample.observations)).all()


@pytest.mark.parametrize("truncation_rate", [0, 1])
@pytest.mark.parametrize("max_bytes", [0, 3_000, 10_000])
def test_the_export_fills_its_memory_bound_without_exceeding_it(max_bytes, truncation_rate):
    harness = ReplayHarness((NUMBER, STACK), envs=2, capacity=1000)
    add_random_steps(harness, 200, truncation_rate, np.random.default_rng(0))
    retained = export_replay(harness.replay, 0, max_bytes)
    size = sum(array.nbytes for arrays in retained for array in arrays.values())
    assert max_bytes - 400 < size <= max_bytes
