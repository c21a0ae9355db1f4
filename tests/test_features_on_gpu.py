"""Each feature keeps its tensors on the agent's device. Without a GPU, one is emulated."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from action_probes import MIXED, create_action_task
from goal_probes import PointReacher
from helpers import (
    ALL_METHODS,
    collect_policy_outputs,
    create_agent,
    create_steer_task,
    save_and_reload,
    steer_by_speed,
    tiny,
)
from probes import MaskedRoomsEnv
from test_datasets import record_episodes
from test_devices import create_image_task
from user_loops import run_steps

import everlearn as el
from everlearn.backend import devices

# The recipe's own settings otherwise, so that every default mechanism runs.
SETTINGS = {
    "learning_starts": 16,
    "steps_per_update": 8,
    "batch_size": 8,
    "critic_width": 8,
    "critic_warm_up": 0,
    "eval_every": 20,
    "eval_episodes": 1,
    "envs": 2,
    "cores": 1,
}
STEPS = 40
TASKS = {
    "dqn": create_steer_task("dqn"),
    "sac": create_steer_task("sac", actions=None),
    "images": create_image_task("images", continuous=False),
    "sac on images": create_image_task("sac-images", continuous=True),
    "memory": create_steer_task("memory", "reservoir"),
    "tapes and counts": el.Task("FrozenLake-v1", memory="reservoir", max_episode_steps=5),
    "masks": el.Task(MaskedRoomsEnv, action_mask=True, max_episode_steps=5),
    "hindsight": el.Task(PointReacher, kwargs={"size": 3}, max_episode_steps=5),
    "mixed actions": create_action_task(MIXED),
    "ram": el.Task("ALE/Freeway-v5", observe="ram", max_episode_steps=5),
}
for_each_algorithm = pytest.mark.parametrize("actions", [("left", "stay", "right"), None])


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: x + torch.ones(2),
        lambda x: x.detach().numpy(),
        lambda x: np.asarray(x[:1] * 2),
        lambda x: torch.ones(2)[x.long()],
        lambda x: torch.nn.Linear(2, 1)(x),
    ],
)
def test_mixing_devices_is_an_error(misuse, gpu):
    tensor = torch.ones(2).to(gpu)
    assert (tensor * torch.tensor(2.0)).cpu().numpy().tolist() == [2, 2]
    with pytest.raises((RuntimeError, TypeError), match=r"device|cuda"):
        misuse(tensor)


@pytest.mark.parametrize(
    ("task", "steps", "population", "expected"),
    [
        ("dqn", 10**6, 1, False),
        ("dqn", 20_000, 16, True),
        ("sac", 20_000, 1, True),
        ("images", 20_000, 1, True),
        ("images", 19_999, 1, False),
    ],
)
def test_only_large_stages_get_a_gpu(task, steps, population, expected, gpu):
    assert bool(devices.choose_gpu(TASKS[task].format, steps, population)) == expected


@pytest.mark.sampled(stride=3)
@pytest.mark.parametrize(
    ("method", "arguments", "expected"),
    [
        ("grow", {}, "cuda"),
        pytest.param("ewc", {}, "cuda", marks=pytest.mark.slow),
        ("grow", {"device": "cpu"}, "cpu"),
        ("grow", {"network": tiny}, "cpu"),
    ],
)
def test_auto_moves_an_agent_with_its_earlier_tasks(method, arguments, expected, gpu, monkeypatch):
    monkeypatch.setattr(devices, "_MIN_STEPS_FOR_GPU", STEPS)
    agent, task = el.Agent(method, **arguments), TASKS["sac"]
    assert agent.learn(task, STEPS // 2, SETTINGS).settings["device"] == "cpu"
    assert agent.learn(task, STEPS, SETTINGS).settings["device"] == expected
    stage = agent.learn(create_steer_task("next", actions=None), STEPS // 2, SETTINGS)
    assert stage.settings["device"] == agent.device.type == expected


def test_auto_stays_on_the_cpu_after_an_invalid_call(gpu):
    agent = el.Agent()
    with pytest.raises(el.UsageError, match="typo"):
        agent.learn(TASKS["sac"], 50_000, {"typo": 1})
    assert agent.device.type == "cpu"


def test_auto_avoids_a_gpu_that_cannot_be_initialized(gpu, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "mem_get_info", Mock(side_effect=RuntimeError("out of memory")))
        assert devices.choose_gpu(TASKS["sac"].format, 50_000, 1) is None


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_a_task_is_learned_and_continued(task, gpu, tmp_path):
    agent = create_agent("grow", network=None, device=gpu)
    for _ in range(2):
        stage = agent.learn(task, STEPS, SETTINGS, checkpoints=tmp_path / "checkpoints")
        assert stage.settings["device"] == "cuda"
    loaded = save_and_reload(agent, tmp_path / "agent")
    assert loaded.digest(task.name) == agent.digest(task.name)


@for_each_algorithm
@pytest.mark.parametrize("method", ALL_METHODS)
@pytest.mark.slow
def test_a_method_learns_a_second_task_and_a_revisit(method, actions, gpu):
    agent = create_agent(method, device=gpu)
    tasks = [create_steer_task(f"gain {gain}", actions=actions, gain=gain) for gain in (1, 2)]
    for task in (*tasks, tasks[0]):
        assert agent.learn(task, 2 * STEPS, SETTINGS).steps <= 2 * STEPS
    assert agent.summary()
    agent.drop(tasks[1])
    assert len(agent.evaluate(tasks[0], 2).returns) == 2


@for_each_algorithm
@pytest.mark.slow
def test_grow_copies_and_distils(actions, gpu):
    agent = create_agent("grow", device=gpu)
    source, target = (create_steer_task(name, actions=actions) for name in ("source", "target"))
    teacher = steer_by_speed if actions else lambda observation: np.sign(observation[1:2])
    imitation = {"steps_per_update": 2, "imitation_weight": 10, "learning_rate": 0.02}
    agent.learn(source, 120, SETTINGS | imitation, teachers=[teacher])
    options = {"trial_share": 0.1, "choosing_share": 0.3, "fold_updates": 2}
    notes = agent.learn(target, 300, SETTINGS | {"grow": options, "steps_per_update": 32}).notes
    assert (notes["started_from"], bool(notes["folds"])) == ("source", True)


@for_each_algorithm
@pytest.mark.parametrize("memory", ["none", "reservoir"])
@pytest.mark.slow
def test_a_stored_teacher_and_a_dataset_guide_a_stage(actions, memory, gpu):
    agent = create_agent("grow", device=gpu)
    source = create_steer_task("source", actions=actions)
    agent.learn(source, STEPS, SETTINGS)
    task = create_steer_task("student", memory, hide=[0], actions=actions)
    dataset = record_episodes(task, lambda _: 0 if actions else np.zeros(1, np.float32), 4)
    stage = agent.learn(task, STEPS, SETTINGS | {"pretraining_updates": 2}, dataset=dataset)
    assert (stage.notes["teachers"][0][0], stage.notes["dataset_steps"]) == ("source", 20)


@for_each_algorithm
@pytest.mark.slow
def test_populations_and_joint_tasks_train(actions, gpu):
    agents = [create_agent("finetune", seed, device=gpu) for seed in range(2)]
    stages = el.learn_together(agents, create_steer_task(actions=actions), STEPS, SETTINGS)
    assert [stage.settings["population"] for stage in stages] == [2, 2]
    tasks = [create_steer_task(name, actions=actions) for name in ("a", "b")]
    assert [stage.steps for stage in agents[0].learn(tasks, 2 * STEPS, SETTINGS)] == [STEPS] * 2


def test_an_agent_on_the_gpu_infers_its_task(gpu):
    agent, task = create_agent(device=gpu), TASKS["memory"]
    agent.learn(task, STEPS, SETTINGS)
    agent.fit_env_model(task, 100)
    observation, _ = task.make_env().reset(seed=0)
    assert agent.policy()(observation) == agent.policy(task)(observation)
    assert collect_policy_outputs(agent, task, 1)


@for_each_algorithm
@pytest.mark.slow
def test_a_trainer_learns_from_the_user_s_loop(actions, gpu):
    agent, env = create_agent(device=gpu), create_steer_task(actions=actions).make_env()
    settings = SETTINGS | {"envs": 1, "eval_every": 0}
    trainer = agent.create_trainer("own", env.observation_space, env.action_space, STEPS, settings)
    run_steps(trainer, env)
    assert trainer.finish().steps == STEPS
