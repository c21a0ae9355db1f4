"""An integer field refuses `30.000`, which may mean 30 or 30,000."""

import pytest
from helpers import format_task_table, write_experiment

from everlearn.experiments.parsing import CommandLineOverrides, read_experiment

TASK = format_task_table("cue")


@pytest.mark.parametrize(
    "text",
    [
        format_task_table("cue", "30.000"),
        format_task_table("cue", '"30.000"'),
        format_task_table("cue", "{ fast = 30.000 }"),
        TASK + "max_episode_steps = 30.000",
        TASK + "hide = [30.000]",
        TASK + "settings.replay_size = 30.000",
        TASK + "settings.fast.reservoir.units = 30.000",
        TASK + 'settings."grow.fold_updates" = 30.000',
        "seeds = 30.000" + TASK,
        "sweep.batch_size = [8, 30.000]" + TASK,
        'methods = [{ name = "scratch", settings = { eval_every = 30.000 } }]' + TASK,
    ],
)
def test_ambiguous_integer_in_a_file_is_refused(text, run_train_command, tmp_path):
    output = run_train_command(write_experiment(tmp_path, text))
    assert output.exit_code == 2
    assert "30.000 is ambiguous. Write 30_000, or 30 " in output.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        "train CartPole-v1 --out out --steps 30.000",
        "train CartPole-v1 --out out --seeds 1,30.000",
        "train CartPole-v1 --out out --jobs 30.000",
        "train CartPole-v1 --out out --set replay_size=30.000",
        "eval agent --episodes 30.000",
        "play agent --task cue --max-steps 30.000",
    ],
)
def test_ambiguous_integer_in_a_flag_is_refused(arguments, run_command):
    output = run_command(*arguments.split())
    assert output.exit_code == 2
    assert "30.000 is ambiguous. Write 30_000, or 30 " in output.stderr


def test_fraction_in_an_integer_flag_is_not_rounded(run_command):
    assert "--episodes cannot be 2.5" in run_command("eval", "agent", "--episodes", "2.5").stderr


@pytest.mark.parametrize(
    ("literal", "expected"),
    [("1e5", 100_000), ("2.5e4", 25_000), ("1.250e3", 1250), ("30_000", 30_000), ("30.0", 30)],
)
def test_unambiguous_integers_and_float_fields_are_accepted(literal, expected, tmp_path):
    floats = "settings.gamma = 1.000\nsuccess = 475.000\nkwargs = { steps = 2.000 }"
    path = write_experiment(tmp_path, format_task_table("cue", literal, extra=floats))
    (request,) = read_experiment(str(path), CommandLineOverrides()).variants[0].task_requests
    assert (request.steps, request.settings["gamma"], request.task.success) == (expected, 1, 475)
