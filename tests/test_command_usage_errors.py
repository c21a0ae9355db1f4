"""A usage error anywhere in an experiment is refused before the first step."""

from pathlib import Path

import pytest
from helpers import format_task_table, write_experiment

VALID_TASK = format_task_table("first-task")


def append_task(extra="", **arguments):
    return VALID_TASK + format_task_table(arguments.pop("name", "last"), extra=extra, **arguments)


@pytest.fixture
def get_error_message(run_train_command, actions_taken):
    def get_error_message(*arguments):
        code, out, err = run_train_command(*arguments)
        assert (code, out, actions_taken) == (2, "", [])
        assert not Path("out").exists()
        assert "Traceback" not in err
        assert len(err) < 1000
        return err

    return get_error_message


MISSPELT = [
    (append_task(env="CartPol-v1"), "CartPole-v1"),
    (append_task(env="ALE/Freewy-v5"), "ALE/Freeway-v5"),
    (append_task(env="probes:Coridor"), "Corridor"),
    (append_task(name="frist-task", env=None), "first-task"),
    (append_task("shift_action = 1"), "shift_actions"),
    (append_task('memory = "resevoir"'), "reservoir"),
    (append_task('observe = "pixel"', env="ALE/Pong-v5"), "pixels"),
    (append_task("kwargs = { sise = 3 }"), "size"),
    (append_task("settings = { gama = 0.5 }"), "gamma"),
    (append_task("settings.paper.gama = 0.5"), "gamma"),
    (append_task("settings.reservoir.unit = 5"), "reservoir.units"),
    (append_task('settings.optimizer = "adma"'), "adam"),
    (append_task('settings.reservoir.connectivity = "orthogonl"'), "orthogonal"),
    (append_task(steps="{ fast = 30, papr = 30 }"), "paper"),
    ('methods = ["scratch", "fintune"]' + VALID_TASK, "finetune"),
    ('methods = [{ name = "a", metod = "scratch" }]' + VALID_TASK, "method"),
    ('methods = [{ method = "scratch", settings = { batchsize = 4 } }]' + VALID_TASK, "batch_size"),
    ('recipe = "fats"' + VALID_TASK, "fast"),
    ("seed = 3" + VALID_TASK, "seeds"),
    ("[sweep]\nlearning_rat = [0.1]" + VALID_TASK, "learning_rate"),
]


@pytest.mark.parametrize(
    ("text", "suggestion"), MISSPELT, ids=[suggestion for _, suggestion in MISSPELT]
)
def test_a_misspelt_name_is_refused_with_the_nearest_valid_one(
    text, suggestion, get_error_message, tmp_path
):
    assert f"Did you mean '{suggestion}'?" in get_error_message(write_experiment(tmp_path, text))


INVALID = [
    (append_task("settings.gamma = 1.5"), "gamma cannot be 1.5"),
    (append_task("settings.gamma = nan"), "gamma must be a finite number"),
    (append_task("settings.batch_size = 0"), "batch_size cannot be 0"),
    (append_task("settings.envs = true"), "envs cannot be True"),
    (append_task("settings.reservoir.leak = 0"), "reservoir.leak cannot be 0"),
    (append_task("settings = 3"), "Settings must be a table"),
    (append_task(steps=-5), "steps cannot be -5"),
    (append_task(steps="{ paper = 30 }"), "It needs steps"),
    (append_task("hide = [7]"), "hide names entry 7"),
    (append_task("kwargs = { low = [0], high = [inf] }", env="probes:Dial"), "unbounded"),
    (append_task("hide = [0]", name="first-task"), "already defined with hide"),
    (append_task("hide = [0]", name="first-task", env=None), "It needs an env"),
    (append_task('settings.reward_scaling = "none"', name="first-task", env=None), "cannot change"),
    (append_task("settings.replay_size = 1e12", steps="1e12"), "Lower replay_size"),
    ("[sweep]\ngamma = [0.5, 2.0]" + VALID_TASK, "gamma cannot be 2.0"),
    ("[sweep]\ngamma = 0.5" + VALID_TASK, "needs a list"),
    ("seeds = 0" + VALID_TASK, "seeds must be a count"),
    ("seeds = [1, 1]" + VALID_TASK, "listed 2 times"),
    ('methods = ["scratch", "scratch"]' + VALID_TASK, "listed 2 times"),
    ("", "has no tasks"),
    ("[[tasks]", "not valid TOML"),
]


@pytest.mark.parametrize(("text", "reason"), INVALID, ids=[reason for _, reason in INVALID])
def test_an_invalid_value_is_refused_with_the_reason(text, reason, get_error_message, tmp_path):
    assert reason in get_error_message(write_experiment(tmp_path, text))


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--methods", "scratch,fintune"], "Did you mean 'finetune'?"),
        (["--recipe", "papr"], "Did you mean 'paper'?"),
        (["--set", "gama=0.5"], "Did you mean 'gamma'?"),
        (["--set", "gamma=high"], "gamma cannot be 'high'"),
        (["--set", "gamma"], "key=value"),
        (["--steps", "many"], "steps cannot be 'many'"),
        (["--seeds", "1,x"], "seeds cannot be"),
        (["--jobs", "0"], "--jobs"),
        (["--device", "gpu"], "Unknown device"),
        (["--from", "nowhere"], "not a saved agent"),
        (["--sedes", "2"], "--seeds"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_a_wrong_flag_is_refused(flags, reason, get_error_message, tmp_path):
    assert reason in get_error_message(write_experiment(tmp_path, VALID_TASK), *flags)


@pytest.mark.parametrize(
    ("what", "suggestion"),
    [("thesis1", "thesis-1"), ("Acrobot-v9", "Acrobot-v1"), ("experimnt.toml", "experiment.toml")],
)
def test_a_misspelt_preset_id_or_file_is_refused(what, suggestion, get_error_message, tmp_path):
    write_experiment(tmp_path, VALID_TASK)
    assert f"Did you mean '{suggestion}'?" in get_error_message(what)


def test_a_file_in_another_encoding_is_refused(get_error_message):
    Path("wide.toml").write_text(VALID_TASK, encoding="utf-16")
    assert "not UTF-8" in get_error_message("wide.toml")
