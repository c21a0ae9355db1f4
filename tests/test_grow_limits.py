"""Selection with few episodes, early stops, and unusual input formats."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from helpers import (
    create_agent,
    create_cue_task,
    create_method_settings,
    create_quick_settings,
    learn_task,
)
from probes import ClassificationEnv, Dial, Drift, Endless, Probe

import everlearn as el
from everlearn.core.formats import Input
from everlearn.methods.grow import dynamics
from everlearn.methods.grow.low_rank import LowRankLinear, create_trainable_copy


class DelayedRewardEnv(Endless):
    """Episodes of 30 steps, of which the last ten reward the second action."""

    def compute_outcome(self, action):
        return float(self.step_count > 20 and action == 1), self.step_count == 30


def train_with_grow(agent, task, steps, **settings):
    return agent.learn(task, steps, create_method_settings("grow", **settings))


def test_a_revisit_is_compared_on_whole_episodes_with_a_zero_choosing_share():
    agent, task = create_agent("grow", seed=1), el.Task(DelayedRewardEnv)
    train_with_grow(agent, task, 80, learning_rate=0)
    with torch.no_grad():
        agent.method.networks[task.name].layers[-1].bias[0] += 1
    assert agent.evaluate(task).mean == 0
    stage = train_with_grow(
        agent, task, 600, gamma=0.0, learning_rate=0.01, grow={"choosing_share": 0}
    )
    assert stage.notes["whole_episodes"] >= 3
    assert (stage.steps, agent.evaluate(task).mean) == (600, 10)


def test_an_early_stop_reduces_the_reserve_in_proportion():
    agent, task = create_agent("grow"), el.Task(DelayedRewardEnv)
    train_with_grow(agent, task, 60)
    stage = train_with_grow(agent, task, 10**6, max_episodes=4, grow={"trial_share": 0})
    assert stage.steps == 120 + 10 * 30


def test_packnet_stopped_early_keeps_the_policy_that_its_curve_shows():
    agent, task = create_agent("packnet"), create_cue_task(size=4, actions=4)
    stage = learn_task(agent, task, 10_000, max_episodes=300, eval_every=5_000, eval_episodes=10)
    assert stage.curve[-1][1] == agent.evaluate(task).mean == 1
    assert agent.method.networks[task.name].layers[1].mask0.sum() == round(16 * 16 / 11)


def test_the_row_count_for_large_images_is_limited_by_bytes():
    camera = Input("camera", "image", (3, 480, 640), "uint8", (480, 640, 3))
    assert (
        dynamics.compute_max_rows(el.TaskFormat((camera,), create_cue_task().format.actions)) == 52
    )


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize("memories", [("none", "reservoir"), ("reservoir", "none")], ids=str)
def test_a_dict_of_vectors_teaches_itself_with_or_without_memory(memories):
    space = Dict(a=Box(0, 1, (1,)), b=Box(0, 1, (2,)))
    observations = [{"a": np.float32([n]), "b": np.float32([0, 1 - n])} for n in (0, 1)]
    first, second = (
        el.Task(
            ClassificationEnv,
            memory,
            kwargs={"space": space, "observations": observations},
            memory=memory,
        )
        for memory in memories
    )
    agent = create_agent("grow")
    train_with_grow(agent, first, 200)
    stage = train_with_grow(agent, second, 100, termination_reward=0.0)
    assert (stage.notes["teachers"], agent.evaluate(second).mean) == ([[first.name, 1]], 1)


def build_convolutional_trunk(task):
    (image,) = task.inputs
    size = 2 * (image.shape[1] - 2) ** 2
    trunk = [el.Conv("conv", 1, 2, kernel=3)]
    return el.Blueprint({image.name: []}, trunk, el.Head("out", size, task.actions.count))


class ImageEnv(Dial):
    def __init__(self, side):
        super().__init__([0], [1])
        self.observation_space = Box(0, 1, (side, side, 1))

    def observe(self):
        return np.ones(self.observation_space.shape, np.float32)


@pytest.mark.parametrize("method", ["scratch", "progressive"])
def test_images_of_several_sizes_may_go_straight_into_a_convolutional_trunk(method):
    agent = create_agent(method, network=build_convolutional_trunk)
    for side in (6, 7, 8):
        task = el.Task(ImageEnv, str(side), kwargs={"side": side}, max_episode_steps=3)
        agent.learn(task, 30, create_quick_settings())
        assert 0 <= agent.policy(task)(np.ones((side, side, 1), np.float32))[0] <= 1


@pytest.mark.parametrize("actions", [3, 300])
def test_a_dueling_head_gives_the_affine_map_that_it_was_built_from(actions):
    head, x = el.Head("out", 4, actions, dueling=True), torch.randn(5, 4)
    weight, bias = torch.randn(actions, 4), torch.randn(actions)
    module = head.build_from(weight, bias)
    assert torch.allclose(module(x), x @ weight.T + bias, atol=1e-5)
    assert torch.allclose(head.affine_map(module)[0], weight, atol=1e-5)


def test_an_unrelated_task_is_learned_exactly_as_from_scratch():
    digests = []
    for method in ("grow", "scratch"):
        agent = create_agent(method)
        agent.learn(create_cue_task(size=5), 40, create_method_settings(method))
        settings = create_method_settings(method, priority_exponent=0.6, epsilon_end=0.1)
        assert agent.learn(el.Task(Drift), 300, settings).notes == {}
        digests.append(agent.digest("Drift"))
    assert digests[0] == digests[1]


def build_wide_encoder(task):
    (entry,) = task.inputs
    head = el.Head("out", 256, task.actions.count)
    return el.Blueprint({entry.name: [el.Dense("fc1", entry.size, 256)]}, [], head)


def test_a_wide_layer_is_factorised_with_the_same_actions_and_no_env_steps(tmp_path):
    agent = create_agent("grow", network=build_wide_encoder)
    train_with_grow(agent, el.Task(Drift), 30)
    task = create_cue_task(size=512, actions=4)
    stage = train_with_grow(agent, task, 120, learning_rate=1e-3)
    assert (stage.steps, stage.notes["kept"], stage.notes["rank"]) == (120, "fold", 8)
    # Drift's two layers; then the two factors and the head. Four states are too few for pruning.
    assert stage.parameters == (3 * 256 + 257 * 2) + (513 * 8 + 9 * 256 + 257 * 4)
    agent.save(tmp_path)
    assert el.load(tmp_path, network=build_wide_encoder).evaluate(task, 20).mean == 1


class MostlyConstantEnv(Probe):
    """One step that rewards the sign of input 300. Only inputs 100 and 300 of 512 vary."""

    observation_space = Box(-1, 1, (512,))

    def observe(self):
        self.observation = np.zeros(512, np.float32)
        self.observation[[100, 300]] = self.np_random.uniform(-1, 1, 2)
        return self.observation

    def compute_outcome(self, action):
        return float(action == (self.observation[300] > 0)), True


def test_constant_inputs_of_a_factorised_layer_are_pruned(tmp_path):
    agent, task = create_agent("grow", network=build_wide_encoder), el.Task(MostlyConstantEnv)
    train_with_grow(agent, el.Task(Drift), 30)
    stage = train_with_grow(agent, task, 8_000, learning_rate=1e-3, envs=32, steps_per_update=64)
    # Drift's two layers; then factors of rank 8 on the minimum of 8 inputs, and the head.
    assert stage.parameters == (3 * 256 + 257 * 2) + (9 * 8 + 9 * 256 + 257 * 2)
    agent.save(tmp_path)
    loaded = el.load(tmp_path, network=build_wide_encoder)
    assert loaded.digest(task) == agent.digest(task)
    assert loaded.evaluate(task, 100).mean > 0.9


@pytest.mark.parametrize("shape", [(12,), (3, 2, 2)], ids=["vector", "image"])
def test_a_trainable_copy_of_factors_on_selected_inputs_has_the_same_outputs(shape):
    layer, x = el.Dense("fc", 12, 5), torch.randn(4, *shape)
    module = LowRankLinear(layer, 2, None, selected_count=3)
    module.input_indices = torch.tensor([1, 6, 10])
    torch.nn.init.normal_(module.up.weight)
    dense = create_trainable_copy(layer, module)
    assert dense.weight.any(dim=0).nonzero().ravel().tolist() == [1, 6, 10]
    assert torch.allclose(dense(x), module(x), atol=1e-5)
