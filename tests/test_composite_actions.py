"""Dict and Tuple action spaces, with discrete parts, continuous parts or both."""

import json
import os

import minari
import numpy as np
import pytest
import torch
from action_probes import (
    DISCRETE,
    MIXED,
    SPACES,
    AnyAction,
    ToolChoice,
    create_action_task,
    select_best_tool,
)
from gymnasium.spaces import Box, Dict, Discrete, Sequence, Text, Tuple, flatten
from gymnasium.vector.utils import concatenate, create_empty_array
from helpers import (
    ALL_METHODS,
    RecordingMethod,
    create_agent,
    create_method_settings,
    create_quick_settings,
    create_trained_agent,
    learn_task,
    save_and_reload,
)
from minari.data_collector import EpisodeBuffer

import everlearn as el
from everlearn.envs.datasets import read_dataset
from everlearn.envs.spaces import read_actions

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

TOOLS = el.Task(ToolChoice, "tools")
UNIT_BOX = Box(-1, 1, (1,))
OBSERVATIONS = np.random.default_rng(0).uniform(-1, 1, (12, 3)).astype(np.float32)
FEW_UPDATES = {"steps_per_update": 8, "learning_rate": 1e-3}
for_each_space = pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)


def collect_actions(policy, space, observations=OBSERVATIONS):
    """Return one episode's actions as a matrix, after checking that the space contains them."""
    policy.reset()
    actions = [policy(observation) for observation in observations]
    assert all(space.contains(action) for action in actions)
    return np.array([flatten(space, action) for action in actions], float)


def randomize_weights(agent, name):
    """A few updates leave one option the best everywhere."""
    for weight in agent.method.networks[name].parameters():
        torch.nn.init.normal_(weight, std=0.5 if weight.dim() > 1 else 0.01)


def sample_actions(space, count):
    space.seed(0)
    return [space.sample() for _ in range(count)]


def create_episode(actions, count):
    return {
        "observations": OBSERVATIONS[: count + 1],
        "actions": actions,
        "rewards": np.ones(count),
        "terminations": np.arange(count) == count - 1,
        "truncations": np.zeros(count, bool),
    }


def assert_selects_best_tools(agent, force_tolerance):
    for observation in np.eye(2, dtype=np.float32):
        action, expected = agent.policy("tools")(observation), select_best_tool(observation)
        assert action["tool"] == expected["tool"]
        assert action["force"] == pytest.approx(expected["force"], abs=force_tolerance)


@for_each_space
def test_conversion_to_stored_actions_and_back_keeps_every_part(space):
    action_format, actions = read_actions(space), sample_actions(space, 20)
    restored = action_format.to_env(np.array([action_format.from_env(a) for a in actions]))
    for action, expected in zip(restored, actions, strict=True):
        assert space.contains(action)
        assert flatten(space, action) == pytest.approx(flatten(space, expected), abs=1e-5)


def test_each_part_has_the_type_of_its_space_and_reaches_its_bounds():
    action_format = read_actions(MIXED)
    stored = action_format.create_zeros(1)
    stored[0, [2, 4, 5, 9]], stored[0, -3:] = 1, [1, -1, 1]
    (action,) = action_format.to_env(stored)
    assert type(action["arm"]) is tuple
    assert (type(action["arm"][1]), action["arm"][1]) == (int, 1)
    arrays = [action["arm"][0], action["grip"], *action["lamps"].values()]
    assert [(array.dtype.name, array.tolist()) for array in arrays] == [
        ("float32", [10, 2]), ("float64", 0.3), ("int32", [5, -1]), ("int8", [[1, 0]]),
    ]  # fmt: skip


@pytest.mark.slow
def test_each_option_learns_its_own_continuous_action():
    agent = create_trained_agent(TOOLS, 700, steps_per_update=1, batch_size=64, critic_width=32)
    assert_selects_best_tools(agent, force_tolerance=0.7)


@pytest.mark.parametrize(
    "arguments",
    [{}, {"teachers": [select_best_tool]}],
    ids=["student", "teacher"],
)
def test_replay_holds_the_actions_that_the_env_received(arguments):
    agent = create_agent(RecordingMethod)
    agent.learn(TOOLS, 60, create_quick_settings(reward_scaling="none", **FEW_UPDATES), **arguments)
    batch, env = agent.method.batch, ToolChoice()
    action_format = TOOLS.format.actions
    encoded = el.create_decoder(action_format).encode_actions(batch.actions)
    assert set(encoded[:, :6].unique().tolist()) == {0, 1}
    cues = batch.inputs["observation"].argmax(1).tolist()
    for action, cue, reward in zip(
        action_format.to_env(encoded.numpy()), cues, batch.returns.tolist(), strict=True
    ):
        env.cue = cue
        assert env.compute_outcome(action)[0] == pytest.approx(reward, abs=1e-5)


def test_random_linear_exploration_tries_several_options(actions_taken):
    learn_task(create_agent(), create_action_task(MIXED), 60, clues=1_000, **FEW_UPDATES)
    assert {action["arm"][1] for action in actions_taken} == {-1, 0, 1}
    assert {value for action in actions_taken for value in action["arm"][0]} == {2, 10}


@pytest.mark.parametrize("method", ALL_METHODS)
@pytest.mark.sampled(stride=10)
def test_every_method_learns_saves_and_acts_without_the_env(method, tmp_path, monkeypatch):
    monkeypatch.setattr("everlearn.methods.ewc._FISHER_BATCH_COUNT", 3)
    agent = create_agent(method)
    spaces = {"discrete": DISCRETE, "mixed": MIXED, "second": MIXED}
    for name, space in spaces.items():
        settings = create_method_settings(method, **FEW_UPDATES)
        agent.learn(create_action_task(space, name), 36, settings)
    loaded = save_and_reload(agent, tmp_path / "agent")
    for name, space in spaces.items():
        expected = collect_actions(agent.policy(name), space)
        assert (collect_actions(loaded.policy(name), space) == expected).all()


def test_a_loss_on_greedy_actions_reaches_the_logits():
    action_format = TOOLS.format.actions
    decoder = el.create_decoder(action_format)
    outputs = torch.randn(1, action_format.count, requires_grad=True)
    actions = decoder.select_greedy_actions(outputs)
    assert torch.equal(actions, decoder.select_greedy_actions(outputs.detach()))
    actions[0, 0].backward()
    assert outputs.grad[0, :6].sign().tolist() == [1, -1, -1, -1, -1, -1]


def test_the_distillation_error_counts_wrong_choices_and_wrong_continuous_actions():
    action_format = TOOLS.format.actions
    outputs = torch.randn(50, action_format.count)
    loss = el.DistillationLoss(action_format, outputs)
    assert loss.compute_distillation_error(lambda _: outputs, {}) == 0
    for columns in (slice(0, 6), slice(6, None)):
        wrong = outputs.clone()
        wrong[:, columns] *= -1
        assert loss.compute_distillation_error(lambda _, wrong=wrong: wrong, {}) > 1
        assert loss.compute_loss(wrong, outputs) > loss.compute_loss(outputs, outputs) + 0.1


def test_each_seed_of_a_population_matches_its_single_run():
    task, settings = create_action_task(MIXED), create_quick_settings(**FEW_UPDATES)
    agents = [create_agent(seed=seed) for seed in range(2)]
    assert el.learn_together(agents, task, 60, settings)[0].settings["population"] == 2
    single_agent = create_agent(seed=1)
    single_agent.learn(task, 60, settings)
    expected = collect_actions(single_agent.policy(task.name), MIXED)
    assert collect_actions(agents[1].policy(task.name), MIXED) == pytest.approx(expected, abs=1e-3)


@for_each_space
def test_memory_reads_the_previous_action(space):
    task = create_action_task(space, memory="reservoir")
    policy = create_trained_agent(task, 30, **FEW_UPDATES).policy(task.name)

    def compute_second_step(previous_action):
        policy.reset()
        own_action = policy(OBSERVATIONS[0])
        previous_action = own_action if previous_action == "own" else previous_action
        if task.format.is_continuous:
            return flatten(space, policy(OBSERVATIONS[1], previous_action=previous_action))
        return policy.values(OBSERVATIONS[1], previous_action=previous_action)

    expected = compute_second_step(None)
    assert compute_second_step("own") == pytest.approx(expected, abs=1e-5)
    others = [compute_second_step(action) for action in sample_actions(space, 3)]
    assert any(other != pytest.approx(expected, abs=1e-5) for other in others)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ([0, 1.0], r"must have a dict with the keys \['force', 'tool'\]"),
        ({"tool": 0}, r"must have a dict with the keys \['force', 'tool'\]"),
        ({"tool": 4, "force": [1.0]}, "part 'tool': it must be from -2 to 3, not 4"),
        ({"tool": 0.5, "force": [1.0]}, "part 'tool': it must be from -2 to 3, not 0.5"),
        ({"tool": 0, "force": [np.nan]}, "part 'force': it must be finite numbers"),
    ],
)
def test_an_invalid_action_of_a_teacher_is_refused(action, message):
    with pytest.raises(el.UsageError, match=f"The action of teacher.*{message}"):
        create_agent().learn(TOOLS, 30, create_quick_settings(), teachers=[lambda _: action])


@pytest.mark.slow
def test_a_function_teaches_and_its_student_teaches_another_task():
    # A critic of width one cannot guide the actor, so only imitation can.
    settings = create_quick_settings(critic_width=1, learning_rate=0.03)
    agent = create_agent()
    agent.learn(el.Task(ToolChoice, "first"), 300, settings, teachers=[select_best_tool])
    agent.learn(TOOLS, 300, settings, teachers=["first"])
    assert_selects_best_tools(agent, force_tolerance=1.0)


def test_a_dataset_alone_teaches_choices_and_continuous_actions():
    episodes = [
        create_episode([select_best_tool(cue)], 1) | {"observations": [cue, cue]}
        for cue in np.eye(2, dtype=np.float32)
    ]
    agent = create_agent()
    agent.learn(TOOLS, 0, create_quick_settings(pretraining_updates=100), dataset=episodes * 10)
    assert_selects_best_tools(agent, force_tolerance=0.5)


@for_each_space
def test_minari_arrays_equal_a_list_of_actions(space, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    monkeypatch.setattr("warnings.warn", lambda *_, **__: None)  # About missing metadata.
    task, actions = create_action_task(space), sample_actions(space, 2)
    arrays = concatenate(space, actions, create_empty_array(space, 2))
    dataset = minari.create_dataset_from_buffers(
        "composite/test-v0",
        [EpisodeBuffer(**create_episode(arrays, 2))],
        observation_space=AnyAction.observation_space,
        action_space=space,
    )
    expected = [task.format.actions.from_env(action).tolist() for action in actions]
    for source in (dataset, [create_episode(actions, 2)]):
        assert read_dataset(source, task)[0].actions.tolist() == expected


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        (np.zeros((2, 2)), "actions must have a dict with the keys"),
        ({"tool": [0, 1], "force": [1.0]}, r"actions\['force'\] must have shape \(2, 1\)"),
        ({"tool": [0, 9], "force": [1.0, 2.0]}, "Each action has an invalid part 'tool'"),
    ],
)
def test_invalid_actions_in_a_dataset_are_refused(actions, message):
    episode = create_episode(actions, 2) | {"observations": np.zeros((3, 2))}
    with pytest.raises(el.UsageError, match=message):
        read_dataset([episode], TOOLS)


def test_dict_keys_name_the_actions():
    assert create_action_task(MIXED).format.action_names[:5] == (
        "arm/0[0]", "arm/0[1]", "arm/1", "grip", "lamps/colors[0]",
    )  # fmt: skip
    pair = Tuple([Discrete(2), UNIT_BOX])
    assert create_action_task(pair).format.action_names == ()
    assert create_action_task(pair, action_names=["a", "b"]).format.action_names == ("a", "b")


@pytest.mark.parametrize(
    ("old_parts", "added_parts"),
    [
        ({"gear": Discrete(3), "pedal": UNIT_BOX}, {"brake": UNIT_BOX, "clutch": Discrete(2)}),
        ({"pedal": UNIT_BOX}, {"brake": UNIT_BOX, "clutch": Discrete(2)}),
        ({"pedal": UNIT_BOX}, {"brake": UNIT_BOX}),
    ],
    ids=["mixed", "continuous to mixed", "continuous"],
)
def test_grow_copies_a_policy_by_the_keys_of_its_actions(old_parts, added_parts):
    agent = create_agent("grow")
    settings = create_method_settings(
        "grow", steps_per_update=10_000, observation_scaling="bounds", grow={"fold": False}
    )
    agent.learn(create_action_task(Dict(old_parts), "old"), 30, settings)
    randomize_weights(agent, "old")
    new_task = create_action_task(Dict(old_parts | added_parts), "new")
    agent.learn(new_task, 30, settings, start_from="old")
    old_policy, new_policy = agent.policy("old"), agent.policy("new")
    for observation in OBSERVATIONS:
        action = new_policy(observation)
        for key, expected in old_policy(observation).items():
            assert action[key] == pytest.approx(expected, abs=1e-5)


def test_a_mixed_policy_is_not_copied_to_a_task_without_choices():
    mixed = create_action_task(Dict(gear=Discrete(2), pedal=UNIT_BOX)).format
    continuous = create_action_task(Dict(pedal=UNIT_BOX)).format
    assert not el.FormatMatch(continuous, mixed).has_comparable_actions


class MaskedAction(AnyAction):
    """Allows only gear 1, lamps [0, 1] and any last entry."""

    MASK = {"gear": np.int8([0, 0, 1]), "lamps": (([1, 0], [0, 1]), np.int8([1, 1]))}  # noqa: RUF012

    def reset(self, **arguments):
        return super().reset(**arguments)[0], {"action_mask": self.MASK}

    def step(self, action):
        assert (action["gear"], action["lamps"][0].tolist()) == (1, [0, 1])
        return *super().step(action)[:4], {"action_mask": self.MASK}


def test_a_mask_of_discrete_parts_may_be_nested_or_flat():
    task = el.Task(lambda: MaskedAction(DISCRETE), "masked", action_mask=True)
    policy = create_trained_agent(task, 40, **FEW_UPDATES).policy("masked")
    action = policy(OBSERVATIONS[0], action_mask=[1, 0, 0, 0, 1, 1, 0, 0, 1])
    assert (action["gear"], action["lamps"][0].tolist(), action["lamps"][1]) == (-1, [1, 0], 1)
    with pytest.raises(el.UsageError, match="An action mask must have a dict with the keys"):
        policy(OBSERVATIONS[0], action_mask={"gear": [1, 1, 1]})

    masks = {"gear": [[0, 0, 1]] * 2, "lamps": (np.int8([[1, 0, 0, 1]] * 2), np.ones((2, 2)))}
    episode = create_episode([{"gear": 1, "lamps": ([0, 1], 0)}], 1)
    (recorded,) = read_dataset([episode | {"infos": {"action_mask": masks}}], task)
    assert recorded.observations["<mask>"].sum(1).tolist() == [2, 2]


@pytest.mark.parametrize(
    ("space", "arguments", "message"),
    [
        (Dict(say=Text(4), gear=Discrete(2)), {}, "under 'say' are a Text space.*Wrap the env"),
        (Tuple([Dict(route=Sequence(UNIT_BOX))]), {}, "under '0/route' are a Sequence space"),
        (Dict(pedal=Box(0, np.inf, (1,))), {}, "under 'pedal' are unbounded.*finite bounds"),
        (Dict({"a/b": UNIT_BOX, "a": Dict(b=UNIT_BOX)}), {}, "one path. Rename a key"),
        (Dict(), {}, "action space is empty"),
        (DISCRETE, {"shift_actions": 1}, "shift_actions needs .* one Discrete space"),
        (MIXED, {"discretize": 3}, "discretize needs a bounded Box"),
        (MIXED, {"action_mask": True}, "action_mask needs discrete actions, with no continuous"),
        (MIXED, {"action_names": ["a"]}, "action_names has 1 names, and the env needs 8"),
    ],
)
def test_unsupported_parts_and_arguments_are_refused(space, arguments, message, actions_taken):
    with pytest.raises(el.UsageError, match=message):
        learn_task(create_agent(), create_action_task(space, **arguments))
    assert not actions_taken


def nest_outputs(names, outputs):
    if isinstance(names, dict):
        return {key: nest_outputs(name, outputs) for key, name in names.items()}
    if isinstance(names, list):
        return tuple(nest_outputs(name, outputs) for name in names)
    return outputs[names][0, ...]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("space", "memory"),
    [(MIXED, "reservoir"), (DISCRETE, "none")],
    ids=["mixed", "discrete"],
)
def test_onnx_has_an_output_for_each_part_and_matches_the_policy(space, memory, tmp_path):
    agent = create_trained_agent(create_action_task(space, memory=memory), 30, **FEW_UPDATES)
    randomize_weights(agent, "composite")
    save_and_reload(agent, tmp_path / "agent").export("composite", tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    interface = json.loads(session.get_modelmeta().custom_metadata_map["env_interface"])
    names = [port.name for port in session.get_outputs()]
    assert names[0] in ("action/arm/0", "action/gear")
    state = {p.name: np.zeros((1, p.shape[1]), np.float32) for p in session.get_inputs()[1:]}
    expected_actions = collect_actions(agent.policy("composite"), space)
    assert len(np.unique(expected_actions.round(), axis=0)) > 1
    for observation, expected in zip(OBSERVATIONS, expected_actions, strict=True):
        arrays = session.run(None, {"observation": observation[None], **state})
        outputs = dict(zip(names, arrays, strict=True))
        state = {"state": outputs["next_state"]} if state else {}
        action = nest_outputs(interface["action_output"], outputs)
        assert space.contains(action)
        assert flatten(space, action) == pytest.approx(expected, abs=1e-4)
