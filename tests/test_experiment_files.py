"""Parsing of experiment files and presets, and the flags that override them."""

import pytest
from helpers import format_task_table

import everlearn as el
from everlearn.experiments.parsing import CommandLineOverrides, read_experiment
from everlearn.experiments.presets import list_presets

LAYERED = """
methods = ["scratch", { name = "tuned", method = "finetune", settings = { n_step = 2, envs = 2 } }]
seeds = [4, 9]

[settings]
n_step = 1
envs = 1
gamma = 0.1
paper.gamma = 0.2

[[tasks]]
env = "CartPole-v1"
steps = { fast = 10, paper = 20 }

[[tasks]]
name = "CartPole-v1"
steps = 30
settings = { envs = 3 }
"""


@pytest.fixture
def parse_experiment(tmp_path):
    def parse_experiment(text, **flags):
        (tmp_path / "file.toml").write_bytes(text.encode())
        return read_experiment(str(tmp_path / "file.toml"), CommandLineOverrides(**flags))

    return parse_experiment


def get_settings(experiment):
    return {v.label: [request.settings for request in v.task_requests] for v in experiment.variants}


def get_steps(experiment):
    return [request.steps for request in experiment.variants[0].task_requests]


def test_a_task_s_settings_override_a_method_s_which_override_the_file_s(parse_experiment):
    assert get_settings(parse_experiment(LAYERED)) == {
        "scratch": [{"n_step": 1, "envs": 1, "gamma": 0.1}, {"n_step": 1, "envs": 3, "gamma": 0.1}],
        "tuned": [{"n_step": 2, "envs": 2, "gamma": 0.1}, {"n_step": 2, "envs": 3, "gamma": 0.1}],
    }


def test_flags_override_everything_in_the_file(parse_experiment):
    flags = {"methods": ["tuned"], "seeds": 3, "steps": 7, "settings": {"envs": 5, "gamma": 0.5}}
    experiment = parse_experiment(LAYERED, recipe="paper", **flags)
    assert get_settings(experiment) == {"tuned": [{"n_step": 2, "envs": 5, "gamma": 0.5}] * 2}
    assert (experiment.seeds, get_steps(experiment)) == ([0, 1, 2], [7, 7])


@pytest.mark.parametrize(("recipe", "gamma", "steps"), [(None, 0.1, 10), ("paper", 0.2, 20)])
def test_settings_and_steps_may_be_scoped_to_a_recipe(parse_experiment, recipe, gamma, steps):
    experiment = parse_experiment(LAYERED, recipe=recipe)
    assert get_settings(experiment)["scratch"][0]["gamma"] == gamma
    assert get_steps(experiment) == [steps, 30]


def test_a_byte_order_mark_and_windows_line_ends_change_nothing(parse_experiment):
    assert parse_experiment("\ufeff" + LAYERED.replace("\n", "\r\n")) == parse_experiment(LAYERED)


def test_a_sweep_is_every_combination(parse_experiment):
    sweep = '[sweep]\ngamma = [0.5, 0.9]\nreservoir.leak = [0.1, 1.0]\n"reservoir.units" = [4]'
    variants = parse_experiment(
        sweep + format_task_table("a", extra='settings.gamma = 0.0\nmemory = "reservoir"')
    ).variants
    assert [variant.task_requests[0].settings for variant in variants] == [
        {"gamma": gamma, "reservoir.leak": leak, "reservoir.units": 4}
        for gamma in (0.5, 0.9)
        for leak in (0.1, 1.0)
    ]


def test_a_flag_fixes_a_swept_setting(parse_experiment):
    experiment = parse_experiment(
        "[sweep]\ngamma = [0.5, 0.9]" + format_task_table("a"), settings={"gamma": 0.1}
    )
    assert list(get_settings(experiment).values()) == [[{"gamma": 0.1}]]


def test_sweeping_one_method_s_option_does_not_repeat_the_other_methods(parse_experiment):
    text = 'methods = ["scratch", "soft-module"]\n[sweep]\n"soft-module.modules" = [2, 3]'
    assert [
        (v.name, v.sweep) for v in parse_experiment(text + format_task_table("a")).variants
    ] == [
        ("scratch", {}),
        ("soft-module", {"soft-module.modules": 2}),
        ("soft-module", {"soft-module.modules": 3}),
    ]


def test_an_env_id_is_an_experiment_of_one_task():
    (variant,) = read_experiment("CartPole-v1", CommandLineOverrides(steps=5)).variants
    assert [(request.task, request.steps) for request in variant.task_requests] == [
        (el.Task("CartPole-v1"), 5)
    ]


@pytest.mark.filterwarnings("ignore:.*will learn nothing")
@pytest.mark.parametrize("recipe", ["fast", "paper"])
@pytest.mark.parametrize("name", list_presets())
@pytest.mark.sampled(stride=7)
def test_every_preset_passes_the_check_before_training(name, recipe):
    if package := {"continual-world": "metaworld", "minigrid-curriculum": "minigrid"}.get(name):
        pytest.importorskip(package)
    # A small replay keeps the result independent of this machine's memory.
    experiment = read_experiment(
        name, CommandLineOverrides(recipe=recipe, settings={"replay_size": 1000})
    )
    for variant in (experiment.variants[0], experiment.variants[-1]):
        configs = el.Agent(variant.method, recipe, device="cpu").check(variant.task_requests)
        assert [config.lesson.steps for config in configs] == get_steps(experiment)


@pytest.mark.parametrize("name", ["thesis-1", "thesis-2", "thesis-3"])
def test_thesis_presets_return_to_their_first_task_without_sticky_actions(name):
    experiment = read_experiment(name, CommandLineOverrides(recipe="paper"))
    first, second, third = (request.task for request in experiment.variants[0].task_requests)
    assert third == first.name != second.name
    assert get_steps(experiment) == [5_000_000] * 3
    assert [task.kwargs["repeat_action_probability"] for task in (first, second)] == [0, 0]


@pytest.mark.parametrize(
    ("name", "visible", "actions", "success"),
    [
        ("cartpole", 2, 2, "truncated"),
        ("mountaincar", 1, 3, "terminated"),
        ("acrobot", 4, 3, "terminated"),
        ("pendulum", 2, 3, -400),
    ],
)
def test_reservoir_presets_hide_velocities_and_reshape_no_reward(name, visible, actions, success):
    ((task, _, settings, *_),) = (
        read_experiment(f"reservoir-{name}", CommandLineOverrides()).variants[0].task_requests
    )
    task_format = task.format
    assert (task_format.inputs[0].size, task_format.actions.count, task_format.step_limit) == (
        visible,
        actions,
        200,
    )
    assert (task.memory, task.success) == ("reservoir", success)
    assert "termination_reward" not in settings


def test_the_study_covers_both_readouts_and_radii_from_zero_to_two():
    experiment = read_experiment("reservoir-study", CommandLineOverrides())
    points = {tuple(v.sweep.values()) for v in experiment.variants}
    assert points >= {(readout, g) for readout in ("linear", "multilayer") for g in (0, 0.9, 2)}
    assert (len(experiment.seeds), len(get_steps(experiment))) == (100, 4)


def test_a_revisit_keeps_its_task_s_own_settings_over_the_common_ones(parse_experiment):
    tasks = format_task_table("a", extra="settings.gamma = 0.5") + format_task_table("a", env="")
    (variant,) = parse_experiment("[settings]\ngamma = 0.99" + tasks).variants
    assert [request.settings for request in variant.task_requests] == [{"gamma": 0.5}] * 2


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        (format_task_table("a", extra="seeds = 3"), "above all"),
        ("steps = 5" + format_task_table("a"), "under each"),
        ('[tasks]\nenv = "CartPole-v1"', "two brackets"),
        ("[sweep]\nreservoir.leak = [0.5, 1.0]" + format_task_table("a"), "no task has memory"),
    ],
)
def test_a_misplaced_key_error_names_its_table(parse_experiment, text, advice):
    with pytest.raises(el.UsageError, match=advice):
        parse_experiment(text)
