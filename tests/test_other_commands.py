"""`eval`, `presets` and the command's entry point."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import create_trained_agent, learn_task

import everlearn as el
from everlearn.experiments.parsing import CommandLineOverrides, read_experiment
from everlearn.experiments.presets import list_presets


@pytest.fixture
def agent(tmp_path):
    agent = create_trained_agent(el.Task("CartPole-v1", "[bold]pole"), 24)
    learn_task(agent, el.Task("probes:Corridor", "corridor"), 24)
    agent.save(tmp_path / "agent")
    return agent


def test_eval_prints_the_returns_that_the_library_gives(agent, run_command):
    output = run_command(
        "eval", "agent", "--json", "--episodes", 4, "--seed", 7, "--import", "probes"
    )
    expected = {task: agent.evaluate(task, 4, seed=7) for task in agent.tasks}
    assert output.exit_code == 0
    assert {task: (s["mean"], s["returns"]) for task, s in json.loads(output.stdout).items()} == {
        task: (evaluation.mean, evaluation.returns) for task, evaluation in expected.items()
    }


def test_eval_of_one_task_prints_its_row_alone(agent, run_command):
    output = run_command("eval", "agent", "--task", "corridor", "--import", "probes")
    assert ["corridor", "3", "3", "3", "10"] in [
        line.split() for line in output.stdout.splitlines()
    ]
    assert "pole" not in output.stdout


def test_eval_scores_what_it_may_and_says_what_to_import_for_the_rest(agent, run_command):
    output = run_command("eval", "agent")
    assert output.exit_code == 2
    assert "[bold]pole" in output.stdout
    assert "--import probes" in output.stderr


def test_eval_of_a_misspelt_task_names_the_nearest(agent, run_command):
    output = run_command("eval", "agent", "--task", "coridor")
    assert output.exit_code == 2
    assert "Did you mean 'corridor'?" in output.stderr


def test_eval_of_a_damaged_agent_exits_with_1(agent, run_command):
    Path("agent/agent.json").write_text("{")
    output = run_command("eval", "agent")
    assert output.exit_code == 1
    assert "damaged" in output.stderr


def test_eval_of_a_run_directory_points_to_the_agent_in_it(agent, run_command):
    agent.save("out/scratch/seed-0/agent")
    assert f"Did you mean {Path('out/scratch/seed-0/agent')}?" in run_command("eval", "out").stderr


def test_presets_are_listed_with_a_description(run_command):
    listed = dict(line.split(maxsplit=1) for line in run_command("presets").stdout.splitlines())
    reservoirs = ("cartpole", "mountaincar", "acrobot", "pendulum", "study")
    documented = {
        "demo",
        "thesis-1",
        "thesis-2",
        "thesis-3",
        "freeway-modes",
        "minigrid-curriculum",
        *(f"reservoir-{r}" for r in reservoirs),
    }
    assert set(listed) >= documented


@pytest.mark.parametrize("name", list_presets())
def test_a_printed_preset_is_the_same_experiment_as_a_file(name, run_command):
    Path("mine.toml").write_text(run_command("presets", name).stdout, encoding="utf-8")
    assert read_experiment("mine.toml", CommandLineOverrides()) == read_experiment(
        name, CommandLineOverrides()
    )


def test_a_misspelt_preset_exits_with_2_from_a_real_process_without_importing_torch():
    arguments = [sys.executable, "-X", "importtime", "-m", "everlearn", "presets", "dmeo"]
    process = subprocess.run(arguments, capture_output=True, text=True, check=False)
    assert process.returncode == 2
    assert "Did you mean 'demo'?" in process.stderr
    assert "Traceback" not in process.stderr
    assert "torch" not in process.stderr.split()
