"""Multi-discrete actions, action masks, and unsupported action spaces."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, Graph, MultiBinary, MultiDiscrete, Text
from helpers import (
    collect_policy_outputs,
    create_agent,
    create_cue_task,
    create_method_settings,
    create_trained_agent,
    learn_task,
    save_and_reload,
)
from probes import FixedMaskEnv, MaskedRoomsEnv, TargetActionEnv
from torch import tensor

import everlearn as el
from everlearn.algorithms.losses import compute_double_q_value, compute_max_value
from everlearn.core.actions import Actions, MultiActions
from everlearn.networks.outputs import QValueDecoder

CUES = HALL, ROOM = np.eye(2, dtype=np.float32)
UNIT_BOX = Box(-1, 1, (1,))
SMALL_MULTI_DISCRETE = MultiDiscrete([2, 3], start=[-1, 5])
LARGE_MULTI_DISCRETE = MultiDiscrete([5, 4, 4], start=[-2, 0, 7])


def create_target_task(space, targets=(0, 0), **arguments):
    return el.Task(
        TargetActionEnv, "target", kwargs={"space": space, "targets": targets}, **arguments
    )


def create_masked_task(space, mask, targets=(0, 0), **arguments):
    kwargs = {"space": space, "targets": targets, "mask": mask}
    return el.Task(FixedMaskEnv, "masked", kwargs=kwargs, action_mask=True, **arguments)


@pytest.mark.parametrize(
    ("space", "targets", "outputs"),
    [
        (SMALL_MULTI_DISCRETE, [[-1, 7], [0, 5]], 6),
        (LARGE_MULTI_DISCRETE, [[-2, 3, 8], [2, 0, 10]], 13),
        (MultiBinary([2, 2]), [[[0, 1], [1, 1]], [[1, 0], [0, 1]]], 16),
        (MultiBinary(7), [[0, 1, 1, 0, 0, 1, 0], [1, 0, 1, 1, 0, 0, 1]], 14),
    ],
    ids=["few choices", "many choices", "few buttons", "many buttons"],
)
@pytest.mark.sampled(stride=4)
def test_multi_discrete_actions_are_learned_and_stay_in_their_space(
    space, targets, outputs, actions_taken, tmp_path
):
    task = create_target_task(space, targets)
    agent = create_trained_agent(task, 500, steps_per_update=4, envs=4)
    policy = save_and_reload(agent, tmp_path).policy("target")
    assert [policy(observation).tolist() for observation in CUES] == targets
    assert len(policy.values(HALL)) == outputs
    assert len(actions_taken) == 500
    assert all(action in space and action.dtype == space.dtype for action in actions_taken)


@pytest.mark.parametrize(
    "space",
    [SMALL_MULTI_DISCRETE, LARGE_MULTI_DISCRETE, MultiBinary([2, 2]), MultiBinary(7)],
    ids=str,
)
def test_memory_receives_a_multi_discrete_previous_action(space):
    policy = create_trained_agent(create_target_task(space, memory="reservoir"), 24).policy(
        "target"
    )
    policy_action = policy(HALL)
    space.seed(0)
    other_action = next(
        action for _ in range(99) if ((action := space.sample()) != policy_action).any()
    )
    assert (
        policy.values(ROOM, previous_action=policy_action).tolist() == policy.values(ROOM).tolist()
    )
    assert (
        policy.values(ROOM, previous_action=other_action).tolist() != policy.values(ROOM).tolist()
    )
    with pytest.raises(el.UsageError, match="previous_action must be from"):
        policy(ROOM, previous_action=policy_action + 9)


def test_targets_and_action_gaps_ignore_masked_actions():
    values, mask = tensor([[1.0, 9.0, 2.0]]), tensor([[True, False, True]])
    decoder = QValueDecoder(Actions(3))
    assert compute_double_q_value(decoder, values, 10 * values, mask).item() == 20
    assert compute_max_value(decoder, values, mask).item() == 2


def test_the_multi_discrete_target_is_the_mean_of_each_branch_s_best_valid_value():
    decoder = QValueDecoder(MultiActions((9, 9), (0, 0), (2,), "int64"))
    values = torch.arange(18.0)[None]
    arguments = decoder, values, values
    assert compute_double_q_value(*arguments).item() == (8 + 17) / 2
    assert compute_double_q_value(*arguments, values < 12).item() == (8 + 11) / 2


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"max_episode_steps": 1},
        {"shift_actions": 1},
        {"max_episode_steps": 1, "memory": "reservoir"},
    ],
    ids=["plain", "truncated", "shifted", "truncated with memory"],
)
@pytest.mark.sampled(stride=4)
def test_a_masked_action_with_the_highest_value_is_neither_selected_nor_bootstrapped(arguments):
    task = el.Task(MaskedRoomsEnv, action_mask=True, **arguments)
    agent = create_trained_agent(task, 500, steps_per_update=4, envs=4, target_period=20)
    policy, shift = agent.policy(task), task.shift_actions
    to_locked, to_open, _ = np.roll(policy.values(HALL), shift)
    if task.memory == "none":
        assert (to_locked, to_open) == pytest.approx((0.9, 3.6), abs=0.2)
    assert to_open > to_locked
    for mask, best in (([1, 1, 1], 2), ([1, 1, 0], 0), ([0, 1, 0], 1)):
        policy.reset()
        assert policy(ROOM, action_mask=np.roll(mask, -shift)) == (best - shift) % 3
    assert set(agent.evaluate(task, 20).returns) <= {0, 1, 4}


@pytest.mark.parametrize(
    "settings",
    [{"longest_hold": 20}, {"clues": 1000, "epsilon_start": 0.0, "epsilon_end": 0.0}],
    ids=["action repeats", "random linear policies"],
)
def test_every_exploration_strategy_respects_the_mask(settings, actions_taken):
    create_trained_agent(
        el.Task(MaskedRoomsEnv, action_mask=True), 100, steps_per_update=50, **settings
    )
    assert len(actions_taken) == 100  # The env raises on a masked action.


def test_random_actions_are_uniform_among_those_allowed(actions_taken):
    create_trained_agent(
        create_masked_task(Discrete(5, start=-1), [0, 1, 0, 1, 1]),
        600,
        steps_per_update=500,
        envs=10,
    )
    actions, counts = np.unique(actions_taken, return_counts=True)
    assert actions.tolist() == [0, 2, 3]
    assert counts == pytest.approx([200] * 3, abs=40)


@pytest.mark.parametrize("flat", [False, True], ids=["tuple", "row"])
@pytest.mark.parametrize(
    ("space", "mask", "allowed"),
    [
        (SMALL_MULTI_DISCRETE, ([0, 1], [1, 0, 1]), {(0, 5), (0, 7)}),
        (
            LARGE_MULTI_DISCRETE,
            ([0, 1, 0, 0, 0], [1, 0, 0, 1], [0, 0, 1, 0]),
            {(-1, 0, 9), (-1, 3, 9)},
        ),
    ],
    ids=["few", "many"],
)
def test_each_action_branch_has_its_own_mask(space, mask, allowed, flat, actions_taken):
    task = create_masked_task(space, np.concatenate(mask) if flat else tuple(map(np.int8, mask)))
    collect_policy_outputs(create_trained_agent(task, 40, gap_increase=0.5, cut_returns=True), task)
    assert {tuple(action) for action in actions_taken} == allowed


def test_grow_s_trials_and_compression_respect_the_mask(actions_taken, monkeypatch):
    monkeypatch.setattr("everlearn.methods.grow.warm_start.is_better", lambda *_: True)
    agent = create_agent("grow")
    for shift in (0, 1):
        task = el.Task(MaskedRoomsEnv, f"rooms {shift}", action_mask=True, shift_actions=shift)
        stage = agent.learn(task, 200, create_method_settings("grow", steps_per_update=8))
    assert stage.notes["trials"]
    assert stage.notes["folds"]
    assert len(actions_taken) == 400


def test_a_mask_is_ignored_unless_the_task_sets_action_mask(actions_taken):
    create_trained_agent(
        el.Task(FixedMaskEnv, kwargs={"space": Discrete(2), "targets": (0, 1), "mask": [1, 0]}), 22
    )
    assert set(actions_taken) == {0, 1}


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (create_masked_task(Discrete(3), [1, 0]), "must hold 3 zeros and ones"),
        (create_masked_task(Discrete(3), [1, 2, 0]), "must hold 3 zeros and ones"),
        (create_masked_task(Discrete(3), None), "must hold 3 zeros and ones"),
        (create_masked_task(Discrete(3), [0, 0, 0]), "allows no action"),
        (create_masked_task(LARGE_MULTI_DISCRETE, [1] * 9 + [0] * 4), "allows no action"),
        (create_masked_task(UNIT_BOX, [1]), "needs discrete actions"),
        (create_cue_task(action_mask=True), r'must give info\["action_mask"\]'),
    ],
    ids=["length", "values", "none", "empty", "one choice empty", "continuous", "missing"],
)
def test_an_env_s_bad_mask_is_refused_before_any_step(task, message, actions_taken):
    with pytest.raises(el.UsageError, match=f"{task.name}.*{message}"):
        create_trained_agent(task)
    assert not actions_taken


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (None, "pass action_mask="),
        ([1, 1], "3 zeros and ones"),
        ([1, np.nan, 0], "3 zeros and ones"),
        ([1, [0, 1]], "3 zeros and ones"),
        ("110", "3 zeros and ones"),
        ([0, 0, 0], "allows no action"),
    ],
    ids=str,
)
def test_a_policy_refuses_a_bad_mask(mask, message):
    policy = create_trained_agent(el.Task(MaskedRoomsEnv, action_mask=True), 22).policy(
        "MaskedRoomsEnv"
    )
    with pytest.raises(el.UsageError, match=message):
        policy(ROOM, action_mask=mask)


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (Text(4), "Text space.*Wrap the env"),
        (Graph(UNIT_BOX, None), "Graph space.*Wrap the env"),
        (Box(-np.inf, 0, (1,)), "unbounded.*finite bounds"),
        (Box(0, np.finfo(np.float32).max, (1,)), "unbounded.*finite bounds"),
    ],
    ids=["text", "graph", "infinite", "huge"],
)
def test_unsupported_action_spaces_raise_an_error_with_a_remedy(space, message):
    agent = create_agent()
    with pytest.raises(el.UsageError, match=f"'target'.*{message}"):
        learn_task(agent, create_target_task(space))
    assert agent.tasks == []
