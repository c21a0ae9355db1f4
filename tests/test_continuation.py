"""Consecutive calls of `learn` on one task continue it, and critics are stored with their task."""

import gc
import signal
import warnings
import weakref

import numpy as np
import pytest
import torch
from helpers import (
    ALL_METHODS,
    collect_policy_outputs,
    create_agent,
    create_method_settings,
    create_quick_settings,
    create_steer_task,
    format_task_table,
    save_and_reload,
    write_experiment,
)
from probes import Recall

import everlearn as el
from everlearn.backend.module_stack import ModuleStack
from everlearn.training.continuation import import_moments
from everlearn.training.task_trainer import TaskTrainer

SETTINGS = create_quick_settings(continuation_megabytes=1, restore_best=True)
DISCRETE, CONTINUOUS = create_steer_task("a"), create_steer_task("a", actions=None)
# Two critics of 4 inputs, two hidden layers of 16 and one output; temperature and pessimism.
CRITIC_SIZE = 2 * (5 * 16 + 17 * 16 + 17) + 2
both_algorithms = pytest.mark.parametrize("task", [DISCRETE, CONTINUOUS], ids=["dqn", "sac"])


@pytest.fixture(autouse=True)
def _shorten_fisher_estimate(monkeypatch):
    monkeypatch.setattr("everlearn.methods.ewc._FISHER_BATCH_COUNT", 3)


@pytest.fixture
def starts(monkeypatch):
    """Return a list that receives the training state at the start of each stage."""
    records, initialize = [], TaskTrainer.__init__

    def initialize_and_record(self, *arguments, **keywords):
        initialize(self, *arguments, **keywords)
        algorithm = self.scheduler._algorithm
        moments = {
            name: convert_to_lists(optimizer.get_state()["moments"].values())
            for name, (optimizer, _) in self.scheduler.get_optimizers().items()
        }
        records.append(
            {
                "transitions": len(self.collector.replay),
                "critics": {k: v.tolist() for k, v in algorithm.export_weights(0).items()},
                "moments": moments,
            }
        )

    monkeypatch.setattr(TaskTrainer, "__init__", initialize_and_record)
    return records


def convert_to_lists(moments):
    return [[tensor.tolist() for tensor in tensors] for tensors in moments]


def get_continuation(agent, name="a"):
    return agent._registry.records[name].continuation


def get_critics(agent, name="a"):
    return {k: v.tolist() for k, v in agent._registry.records[name].algorithm_state.items()}


def train_agent(task, method="scratch", steps=40, **settings):
    agent = create_agent(method)
    agent.learn(task, steps, SETTINGS | settings)
    return agent


@both_algorithms
@pytest.mark.parametrize("method", ALL_METHODS)
@pytest.mark.sampled(stride=10)
def test_every_method_continues_a_second_task(method, task, starts):
    settings = create_method_settings(method, continuation_megabytes=1, restore_best=True)
    agent, first = create_agent(method), create_steer_task("first", gain=2, **task.kwargs)
    agent.learn(first, 30, settings)
    outputs = collect_policy_outputs(agent, first)
    agent.learn(task, 60, settings)
    transition_count, digest = get_continuation(agent).transition_count, agent.digest("a")
    stage = agent.learn("a", 30)
    assert starts[-1]["transitions"] == transition_count >= 20
    assert stage.settings["learning_starts"] == 0
    assert agent.digest("a") != digest
    if method not in ("finetune", "soft-module", "ewc"):
        assert collect_policy_outputs(agent, first) == outputs


@pytest.mark.parametrize("store_critics", [True, False])
def test_critics_and_moments_are_carried_over(store_critics, starts):
    agent = train_agent(CONTINUOUS, store_critics=store_critics)
    state = get_continuation(agent).state
    agent.learn("a", 20)
    assert starts[1]["critics"] == {k: v.tolist() for k, v in state.algorithm_state.items()}
    assert np.any(starts[1]["critics"]["critics.output.weight"])  # New critics have zeros here.
    for name in ("policy", "critics"):
        assert starts[1]["moments"][name] == convert_to_lists(state.moments[name].values())
        # Updates follow steps 22 to 38 of the first call, and steps 2 to 18 of the second.
        assert {int(m[0]) for m in get_continuation(agent).state.moments[name].values()} == {18}
    assert agent.critic_parameter_count == CRITIC_SIZE * store_critics


def test_schedules_span_consecutive_calls():
    agent = train_agent(DISCRETE, steps=60, epsilon_end=0.2, epsilon_steps=120)
    settings = agent.learn("a", 20).settings
    assert (settings["epsilon_start"], settings["epsilon_steps"]) == (pytest.approx(0.6), 60)
    assert settings["learning_rate"] == pytest.approx(0.01 * (0.25 / 0.5) ** 0.5)
    assert settings["replay_size"] == 80


def test_an_epsilon_schedule_in_episodes_continues():
    settings = {"epsilon_end": 0.25, "epsilon_episodes": 16}
    agent = create_agent()
    agent.learn(
        DISCRETE, 40, {k: v for k, v in SETTINGS.items() if k != "epsilon_steps"} | settings
    )
    assert agent.learn("a", 40).metrics["epsilon"][-1][1] == pytest.approx(0.25)


def test_a_task_with_memory_continues_with_other_envs(starts):
    task = el.Task(Recall, "a", kwargs={"kind": "image"}, memory="reservoir")
    agent = el.Agent("scratch", device="cpu", network=build_conv_model)
    agent.learn(task, 240, SETTINGS | {"learning_starts": 200})
    agent.learn("a", 30, {"envs": 3})
    assert (starts[1]["transitions"], get_continuation(agent).transition_count) == (240, 270)


def build_conv_model(task):
    encoders = {
        entry.name: [el.Conv("c", entry.network_shape[0], 2, 3, 3), el.Dense("fc1", 8, 8)]
        if entry.kind == "image"
        else [el.Dense("fc1", entry.size, 8)]
        for entry in task.inputs
    }
    return el.Blueprint(encoders, [], el.Head("fc3", 8, task.actions.count))


@pytest.mark.parametrize(
    "change",
    [{"gamma": 0.5}, {"optimizer": "rmsprop"}, {"critic_width": 8}, {"continuation_megabytes": 0}],
    ids=str,
)
def test_an_incompatible_setting_makes_the_call_a_revisit(change, starts):
    stage = train_agent(CONTINUOUS).learn("a", 30, change)
    assert (starts[1]["transitions"], starts[1]["moments"]["policy"]) == (0, [])
    assert stage.settings["learning_starts"] == 20


@pytest.mark.parametrize("method", ["grow", "scratch", "ewc"])
@pytest.mark.parametrize("action", ["another task", "the same task", "drop"])
@pytest.mark.sampled(stride=13)
def test_retained_replay_is_released(action, method):
    agent = train_agent(DISCRETE, method)
    references = list(map(weakref.ref, get_continuation(agent).state.replay.frames.values()))

    def assert_is_released(_=None):
        gc.collect()
        assert [reference() for reference in references] == [None]

    if action == "another task":
        callback = el.Callback()
        callback.handle_stage_start = lambda *_: assert_is_released()
        agent.learn(create_steer_task("b"), 30, SETTINGS, callbacks=callback)
    elif action == "drop":
        agent.drop("a")
    else:
        agent.learn("a", 10)
    assert_is_released()


@pytest.mark.sampled(stride=2)
@both_algorithms
def test_a_population_continues_like_single_agents(task):
    singles, population = ([create_agent(seed=seed) for seed in range(2)] for _ in range(2))
    for steps in (40, 20):
        stages = el.learn_together(population, task, steps, SETTINGS)
        for agent in singles:
            agent.learn(task, steps, SETTINGS)
    assert [(s.settings["population"], s.settings["learning_starts"]) for s in stages] == [
        (2, 0)
    ] * 2
    for single, batched in zip(singles, population, strict=True):
        expected = collect_policy_outputs(single, task)
        assert collect_policy_outputs(batched, task) == pytest.approx(expected, abs=1e-3)


@pytest.mark.sampled(stride=3)
@pytest.mark.parametrize("method", ["finetune", "grow", "ewc"])
def test_joint_tasks_continue(method, starts):
    agent, tasks = create_agent(method), [CONTINUOUS, create_steer_task("b")]
    settings = SETTINGS | ({"grow.fold": False} if method == "grow" else {})
    agent.learn(tasks, [40, 30], settings)
    agent.learn(tasks, [10, 10])
    agent.learn("b", 10)
    assert [start["transitions"] for start in starts] == [0, 0, 40, 30, 40]
    assert get_continuation(agent) is None


@pytest.mark.parametrize("is_interrupt", [False, True], ids=["StopLearning", "Ctrl-C"])
def test_a_stopped_call_is_continued(is_interrupt, starts):
    class Stopper(el.Callback):
        has_signalled = False

        def handle_episode_end(self, steps, *_):
            if steps == 40 and not is_interrupt:
                raise el.StopLearning
            if steps == 40 and not self.has_signalled:
                self.has_signalled = True
                signal.raise_signal(signal.SIGINT)

    agent = create_agent()
    if is_interrupt:
        with pytest.raises(KeyboardInterrupt):
            agent.learn(CONTINUOUS, 1000, SETTINGS, callbacks=Stopper())
    else:
        agent.learn(CONTINUOUS, 1000, SETTINGS, callbacks=Stopper())
    critics = get_critics(agent)
    agent.learn("a", 20)
    assert (starts[1]["transitions"], starts[1]["critics"]) == (40, critics)
    assert get_continuation(agent).step_count == 60


def test_check_resolves_consecutive_requests_as_continuations():
    agent, other = create_agent(), create_steer_task("b")
    with warnings.catch_warnings(action="error"):  # 10 steps are fewer than `learning_starts`.
        configs = agent.check(
            [(DISCRETE, 40, SETTINGS), ("a", 10, {}), (other, 40, SETTINGS), ("a", 40, {})]
        )
    assert [config.lesson.is_continuation for config in configs] == [False, True, False, False]


def test_packnet_claims_no_further_weights_in_a_continuing_call():
    def count_claimed_weights():
        return sum(int(mask.sum()) for mask in agent.method.networks["a"].buffers())

    agent = train_agent(DISCRETE, "packnet")
    expected = count_claimed_weights()
    agent.learn("a", 40)
    assert count_claimed_weights() == expected == round(3 * 16 / 11) + round(16 * 16 / 11)


def test_ewc_keeps_the_first_penalty_and_counts_a_continued_task_once():
    agent = train_agent(create_steer_task("first"), "ewc")
    weights = [weight.detach().clone() for weight in agent.method.networks["first"].parameters()]
    for _ in range(3):
        agent.learn(DISCRETE, 40, SETTINGS)
    state = get_continuation(agent).state.plan_state
    anchors = [tensor for key, tensor in state.items() if key.startswith("anchor/")]
    assert len(anchors) == 4
    assert all(any(torch.equal(anchor, weight) for weight in weights) for anchor in anchors)
    # Each task's importances sum to 1, plus the floor of 0.01.
    assert sum(float(t.sum()) for t in agent.method.tensors.values()) == pytest.approx(2.02)


def test_a_revisit_after_load_starts_from_the_stored_critics(starts, tmp_path):
    agent = train_agent(CONTINUOUS)
    loaded = save_and_reload(agent, tmp_path)
    assert loaded.critic_parameter_count == CRITIC_SIZE
    loaded.learn(CONTINUOUS, 30)
    assert (starts[1]["transitions"], starts[1]["critics"]) == (0, get_critics(agent))


def test_an_agent_saved_without_critics_acts_the_same(tmp_path):
    agent = train_agent(CONTINUOUS)
    agent.save(tmp_path, critics=False)
    loaded = el.load(tmp_path, "cpu", imports=["helpers", "probes"])
    assert (loaded.critic_parameter_count, agent.critic_parameter_count) == (0, CRITIC_SIZE)
    assert (loaded.digest("a"), loaded.parameter_count) == (
        agent.digest("a"),
        agent.parameter_count,
    )
    assert loaded.learn(CONTINUOUS, 30).critic_parameters == CRITIC_SIZE


def test_a_rejected_revisit_keeps_the_critics(tmp_path):
    agent = save_and_reload(train_agent(CONTINUOUS, "grow"), tmp_path)
    critics, digest = get_critics(agent), agent.digest("a")
    agent.learn(CONTINUOUS, 400, {"actor_rate": 0.0, "steps_per_update": 10})
    assert (agent.digest("a"), get_critics(agent)) == (digest, critics)
    assert get_continuation(agent) is None


def test_the_paper_recipe_retains_and_restores_nothing(starts):
    agent, settings = create_agent(recipe="paper"), {"learning_starts": 20, "eval_every": 0}
    stages = [agent.learn(CONTINUOUS, 30, settings) for _ in range(2)]
    assert (starts[1]["transitions"], agent.critic_parameter_count) == (0, 0)
    assert not stages[1].settings["restore_best"]


def test_the_summary_lists_the_critics():
    agent = train_agent(CONTINUOUS)
    agent.learn(create_steer_task("b"), 30, SETTINGS)
    summary = agent.summary()
    assert summary.critic_parameters == {"a": CRITIC_SIZE, "b": 0}
    assert str(summary).count(f"critics: {CRITIC_SIZE}") == str(summary).count("critics") == 1


def test_the_command_and_the_report_show_the_critics(run_train_command, tmp_path):
    table = format_task_table("a", env="Pendulum-v1", extra="max_episode_steps = 5")
    result = run_train_command(write_experiment(tmp_path, f'methods = ["scratch"]\n{table}'))
    assert f"+{CRITIC_SIZE}" in result.stdout
    page = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert "critic parameters" in page
    assert str(CRITIC_SIZE) in page


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize("memory", ["none", "reservoir"])
def test_calls_shorter_than_the_calibration_keep_their_replay(memory, starts):
    task, agent = el.Task(Recall, "a", memory=memory), create_agent()
    for _ in range(7):
        agent.learn(task, 40, SETTINGS)
    counts = [start["transitions"] for start in starts]
    # The end of each call takes an extra frame, which can displace the oldest transitions.
    assert counts == pytest.approx([0, 40, 80, 120, 160, 200, 240], rel=0.05)


def test_a_default_that_depends_on_the_budget_does_not_prevent_continuing():
    agent, task = create_agent(), el.Task("FrozenLake-v1", "a")
    first, second = agent.check([(task, 50_000, {}), ("a", 50_000, {})])
    assert agent.check([(task, 100_000, {})])[0].settings.gamma != first.settings.gamma
    assert (second.lesson.is_continuation, second.settings.gamma) == (True, first.settings.gamma)


def test_agents_with_different_earlier_calls_continue_together():
    agents = [create_agent(seed=seed) for seed in range(2)]
    for agent, budgets in zip(agents, [[40], [26, 14]], strict=True):
        for steps in budgets:
            agent.learn(DISCRETE, steps, SETTINGS)
    el.learn_together(agents, "a", 20)
    assert [get_continuation(agent).transition_count for agent in agents] == [60, 60]


def test_a_population_imports_moments_from_different_devices():
    stack = ModuleStack([torch.nn.Linear(1, 1, device="meta") for _ in range(2)])
    moments = [torch.zeros(()), torch.zeros(1), torch.zeros(1)]
    by_seed = [{"bias": [tensor.to(device) for tensor in moments]} for device in ("cpu", "meta")]
    import_moments(optimizer := el.Adam(0.1), stack, by_seed)
    imported = optimizer.get_state()["moments"][stack.module.bias]
    assert [tensor.device.type for tensor in imported] == ["meta"] * 3
