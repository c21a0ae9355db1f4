"""`grow`: warm starts, compression and revisits."""

import pytest
from helpers import (
    collect_policy_outputs,
    create_agent,
    create_cue_task,
    create_method_settings,
    create_steer_task,
    save_and_reload,
)

import everlearn as el
from everlearn.methods.grow.compression import CompressedNetwork, NetworkCompressor

BASE_TASK = create_steer_task("base")
MAX_RETURN = 5


def train_with_grow(agent, task, steps=400, **settings):
    return agent.learn(
        task, steps, create_method_settings("grow", **{"gamma": 0.1, "envs": 4} | settings)
    )


def run_warm_start(agent, task, steps=600, **options):
    """Run a stage without a gradient step, which stores the initial policy."""
    return train_with_grow(
        agent,
        task,
        steps,
        steps_per_update=10_000,
        envs=8,
        grow={"fold": False} | options,
    )


@pytest.fixture(scope="module")
def load_expert(tmp_path_factory):
    """Return a function that loads a new copy of an agent trained on a task."""
    directories = {}

    def load_agent(task):
        if task not in directories:
            agent, directories[task] = create_agent("grow"), tmp_path_factory.mktemp("expert")
            train_with_grow(agent, task, steps_per_update=4 if task.action_names else 2)
            assert agent.evaluate(task).mean > 0.9 * MAX_RETURN
            agent.save(directories[task])
        return el.load(directories[task], "cpu", imports=["helpers"])

    return load_agent


@pytest.fixture
def expert(load_expert):
    return load_expert(BASE_TASK)


@pytest.mark.parametrize(
    "task",
    [BASE_TASK, create_steer_task(actions=None, memory="reservoir")],
    ids=["dqn", "sac with memory"],
)
def test_a_first_task_is_learned_exactly_as_from_scratch(task):
    grow_agent, scratch = create_agent("grow"), create_agent("scratch")
    settings = {"eval_every": 30, "eval_episodes": 2}
    stages = [
        a.learn(task, 60, create_method_settings(a.method.name, **settings))
        for a in (grow_agent, scratch)
    ]
    assert grow_agent.digest(task.name) == scratch.digest(task.name)
    assert collect_policy_outputs(grow_agent, task) == collect_policy_outputs(scratch, task)
    assert stages[0].curve == stages[1].curve


@pytest.mark.sampled(stride=3)
@pytest.mark.filterwarnings("ignore:.*too short to compare")
@pytest.mark.parametrize("steps", [37, 203])
@pytest.mark.parametrize(
    "task",
    [create_steer_task(gain=2), create_steer_task(gain=-1), create_cue_task(), BASE_TASK],
    ids=["related", "opposite", "unrelated", "revisit"],
)
def test_trials_and_selection_count_against_the_budget(expert, task, steps, actions_taken):
    actions_taken.clear()
    stage = train_with_grow(expert, task, steps, steps_per_update=16, envs=3)
    assert len(actions_taken) == stage.steps == steps


@pytest.mark.parametrize(
    "changes",
    [
        {"shift_actions": 1},
        {"inputs": ("wheel", "position", "speed"), "actions": ("right", "left", "stay")},
        {"inputs": ("dust", "position", "speed", "wheel", "fog")},
        {"inputs": ("speed", "wheel")},
        {"actions": ("honk", "left", "stay", "right")},
        {"actions": ("left", "right")},
    ],
    ids=[
        "shifted",
        "reordered",
        "more inputs",
        "fewer inputs",
        "more actions",
        "fewer actions",
    ],
)
@pytest.mark.sampled(stride=2)
def test_a_transferred_policy_scores_well_without_training(expert, changes):
    task = create_steer_task(**changes)
    assert run_warm_start(expert, task).notes["started_from"] == "base"
    assert expert.evaluate(task).mean >= 0.95 * MAX_RETURN


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        ({"as_dict": True}, {"as_dict": True, "inputs": ("fog", "position", "speed", "wheel")}),
        ({"actions": None}, {"actions": None, "inputs": ("speed", "fog", "wheel", "position")}),
    ],
    ids=["an added key", "continuous actions"],
)
def test_transfer_supports_dict_inputs_and_continuous_actions(load_expert, earlier, later):
    agent, task = load_expert(create_steer_task("earlier", **earlier)), create_steer_task(**later)
    assert run_warm_start(agent, task).notes["started_from"] == "earlier"
    assert agent.evaluate(task).mean >= 0.9 * MAX_RETURN


def test_action_effects_are_estimated_with_a_zero_discount():
    agent = create_agent("grow")
    train_with_grow(agent, BASE_TASK, steps_per_update=4, gamma=0.0)
    assert (
        run_warm_start(agent, create_steer_task(shift_actions=1)).notes.get("started_from")
        == "base"
    )


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize("hide", [(), (1,)], ids=["all inputs", "hidden speed"])
def test_a_policy_that_cannot_be_copied_teaches_a_task_with_memory(expert, hide):
    task = create_steer_task(hide=hide, memory="reservoir")
    # Without rewards to learn from, the score is due to imitation.
    stage = train_with_grow(expert, task, 600, termination_reward=0.0, imitation_weight=10)
    assert stage.notes == {"teachers": [["base", MAX_RETURN]]}
    # A hidden speed cannot be inferred on the first of the five steps.
    assert expert.evaluate(task, 40).mean >= (3 if hide else 4.5)


def test_teach_false_uses_no_stored_teacher(expert):
    task = create_steer_task(memory="reservoir")
    assert train_with_grow(expert, task, 40, grow={"teach": False}).notes == {}


def test_a_copy_has_the_critics_of_its_source_if_inputs_and_actions_are_the_same(load_expert):
    agent = load_expert(create_steer_task("earlier", actions=None))
    same = create_steer_task("same", actions=None, gain=2)
    wider = create_steer_task("wider", actions=None, inputs=("position", "speed", "wheel", "fog"))
    for task in (same, wider):
        assert run_warm_start(agent, task).notes["started_from"] in ("earlier", "same")
    source, copied, new = (
        record.algorithm_state["critics.output.weight"]
        for record in agent._registry.records.values()
    )
    assert source.any()
    assert copied.equal(source)
    assert not new.any()


def test_trial_steps_count_towards_updates(expert, monkeypatch):
    updates, update = [], el.Plan.update
    monkeypatch.setattr(el.Plan, "update", lambda *a: updates.append(a[1]) or update(*a))
    train_with_grow(expert, create_steer_task(gain=2), 400, grow={"fold": False})
    # Two trials of 40 steps. The last of the 400 steps is followed by no update.
    assert (updates[0], len(updates)) == (80, (396 - 20) // 2)


def test_start_from_overrules_the_trials(expert):
    settings = create_method_settings("grow", steps_per_update=10_000)
    task = create_steer_task(gain=-1)
    assert expert.learn(task, 200, settings, start_from="base").notes["started_from"] == "base"
    assert expert.evaluate(task).mean == -MAX_RETURN


@pytest.mark.parametrize(
    ("task", "source", "message"),
    [
        (create_steer_task(), "bass", "Did you mean 'base'"),
        (create_steer_task(actions=None), "base", "cannot start from 'base'"),
        (BASE_TASK, "base", "applies to a new task"),
    ],
)
def test_an_impossible_start_from_is_refused_before_training(
    expert, task, source, message, actions_taken
):
    actions_taken.clear()
    with pytest.raises(el.UsageError, match=message):
        expert.learn(task, 200, create_method_settings("grow"), start_from=source)
    assert (expert.tasks, actions_taken) == (["base"], [])


def test_a_stored_policy_worse_than_random_is_not_selected(expert):
    task = create_steer_task(gain=-1)
    stage = train_with_grow(expert, task, steps_per_update=4)
    assert stage.notes["trials"] == [["base", pytest.approx(-MAX_RETURN, abs=0.5)]]
    assert "started_from" not in stage.notes
    assert expert.evaluate(task).mean == MAX_RETURN


def test_the_best_of_several_stored_policies_is_selected(expert):
    train_with_grow(expert, create_steer_task("opposite", gain=-1), steps_per_update=4)
    for gain, source_task in ((2, "base"), (-2, "opposite")):
        assert (
            run_warm_start(expert, create_steer_task(f"gain {gain}", gain=gain)).notes[
                "started_from"
            ]
            == source_task
        )


def test_a_related_task_adds_only_a_head_and_works_after_its_source_is_dropped(expert, tmp_path):
    before, task = expert.parameter_count, create_steer_task(shift_actions=1)
    stage = train_with_grow(expert, task, 600, steps_per_update=16, learning_rate=1e-3)
    assert stage.path == {"fc1": "reuse", "fc2": "reuse", "fc3": "new"}
    assert stage.sources == {"fc1": "base", "fc2": "base"}
    assert stage.parameters == before + 17 * 3
    assert str(expert.summary()["steer"]["fc2"]) == "reuse from 'base'"
    assert expert.evaluate(task).mean == MAX_RETURN
    expected = collect_policy_outputs(expert, task)
    expert.drop("base")
    loaded = save_and_reload(expert, tmp_path)
    assert (loaded.parameter_count, collect_policy_outputs(loaded, task)) == (before, expected)


def test_an_adapter_is_saved_with_and_without_the_task_whose_layer_it_adapts(
    expert, tmp_path, monkeypatch
):
    generate_candidates, task = NetworkCompressor.generate_candidates, create_steer_task(gain=2)
    monkeypatch.setattr(
        NetworkCompressor,
        "generate_candidates",
        lambda self: iter(list(generate_candidates(self))[1:]),
    )
    assert (
        train_with_grow(expert, task, steps_per_update=16, learning_rate=1e-3).path["fc2"]
        == "adapt"
    )
    expected = collect_policy_outputs(expert, task)
    loaded = save_and_reload(expert, tmp_path)
    assert (collect_policy_outputs(loaded, task), loaded.summary()) == (expected, expert.summary())
    loaded.drop("base")
    loaded = save_and_reload(loaded, tmp_path)
    assert collect_policy_outputs(loaded, task) == expected
    assert (
        run_warm_start(loaded, create_steer_task("dependent", gain=3)).notes["started_from"]
        == "steer"
    )
    assert loaded.evaluate("dependent").mean == 3 * MAX_RETURN


def test_a_student_that_loses_return_is_rejected_despite_zero_distillation_error(
    expert, monkeypatch
):
    generate_candidates = NetworkCompressor.generate_candidates

    def generate_negated_candidates(self):
        for candidate in generate_candidates(self):
            for weight in candidate.network.layers[-1].parameters():
                weight.data = -weight.data
            yield CompressedNetwork(candidate.network, distillation_error=0.0)

    monkeypatch.setattr(NetworkCompressor, "generate_candidates", generate_negated_candidates)
    stage = train_with_grow(
        expert, create_steer_task(gain=2), steps_per_update=16, learning_rate=1e-3
    )
    assert stage.notes["folds"][0]["score"] == -2 * MAX_RETURN
    assert (stage.notes["kept"], set(stage.path.values())) == ("learned", {"new"})
    assert expert.evaluate("steer").mean == 2 * MAX_RETURN


@pytest.mark.filterwarnings("ignore:.*have diverged")
@pytest.mark.parametrize("learning_rate", [1e-3, 3.0], ids=["equal", "diverged"])
def test_a_revisit_that_is_no_better_keeps_the_policy_and_preprocessor(learning_rate):
    agent = create_agent("grow")
    # After so short a first stage, the revisit fits the preprocessor again.
    train_with_grow(agent, BASE_TASK, 160, steps_per_update=1, learning_rate=0.02)
    assert agent.evaluate(BASE_TASK).mean == MAX_RETURN
    before, digest = collect_policy_outputs(agent, BASE_TASK), agent.digest("base")
    settings = {"gap_increase": 0.5, "eval_every": 200, "eval_episodes": 2}
    stage = train_with_grow(
        agent, BASE_TASK, 300, steps_per_update=8, learning_rate=learning_rate, **settings
    )
    assert (stage.notes["kept"], stage.curve[-1]) == ("earlier", (300, MAX_RETURN))
    assert (collect_policy_outputs(agent, BASE_TASK), agent.digest("base")) == (before, digest)


def test_a_better_revisit_replaces_the_policy_without_changing_dependent_tasks():
    agent, dependent_task = create_agent("grow"), create_steer_task("dependent", gain=2)
    train_with_grow(agent, BASE_TASK, 40, learning_rate=0.0)
    assert agent.evaluate(BASE_TASK).mean < 2
    run_warm_start(agent, dependent_task, 100)
    networks = agent.method.networks
    networks["dependent"] = el.Network(networks["base"].layout, networks["base"].by_slot.get)
    before = collect_policy_outputs(agent, dependent_task)
    assert train_with_grow(agent, BASE_TASK, 500, steps_per_update=4).notes["kept"] != "earlier"
    assert agent.evaluate(BASE_TASK).mean == MAX_RETURN
    assert collect_policy_outputs(agent, dependent_task) == before
