"""The manual's commands and experiment files run, on small budgets."""

import json
import re
import shlex
from pathlib import Path

import pytest
from doc_pages import PAGES, find_code_blocks, parametrize_pages, prepare_examples

from everlearn.cli.main import app
from everlearn.experiments.parsing import CommandLineOverrides, read_experiment

PLACEHOLDER = re.compile(r"\b[A-Z]{3,}\b")


def find_commands(page):
    """Return the arguments of each `everlearn` command. Brackets mark a synopsis."""
    lines = "".join(find_code_blocks(page, "")).splitlines()
    lines = [line for line in lines if line.startswith("everlearn ") and "[" not in line]
    return [shlex.split(line, comments=True)[1:] for line in lines]


def find_complete_commands(page):
    return [command for command in find_commands(page) if not PLACEHOLDER.search(" ".join(command))]


def remove_flag(arguments, flag):
    index = arguments.index(flag) if flag in arguments else len(arguments)
    return arguments[:index] + arguments[index + 2 :]


@parametrize_pages("")
def test_an_example_command_parses(page):
    for arguments in find_commands(page):
        app.parse_args(arguments, exit_on_error=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", list(filter(find_complete_commands, PAGES)), ids=lambda page: page.stem
)
def test_a_page_s_commands_run_in_order(page, tmp_path, monkeypatch, run_command):
    prepare_examples(page, tmp_path, monkeypatch)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    commands = find_complete_commands(page)
    if any(argument.startswith("runs/demo/") for argument in commands[0]):
        commands.insert(0, ["train", "demo", "--out", "runs/demo"])  # As `make demo` does.
    for arguments in commands:
        if arguments[0] == "train":  # Other processes would not have the small budgets.
            arguments = [*remove_flag(arguments, "--seeds"), "--seeds", 1, "--jobs", 1]
        output = run_command(*arguments)
        assert output.exit_code == 0, (arguments, output.stderr)


@parametrize_pages("toml")
def test_an_example_file_passes_the_check_before_training(page, tmp_path, monkeypatch):
    prepare_examples(page, tmp_path, monkeypatch)
    for text in find_code_blocks(page, "toml"):
        Path("example.toml").write_text(text, encoding="utf-8")
        experiment = read_experiment("example.toml", CommandLineOverrides())
        variant = experiment.variants[-1]
        configs = experiment.create_initial_agent(variant, 0).check(variant.task_requests)
        assert len(configs) == text.count("[[tasks]]")


@pytest.mark.slow
@parametrize_pages("toml")
def test_an_example_file_trains_every_task(page, tmp_path, monkeypatch, run_train_command):
    prepare_examples(page, tmp_path, monkeypatch)
    for index, text in enumerate(find_code_blocks(page, "toml")):
        Path("example.toml").write_text(text, encoding="utf-8")
        output = run_train_command("example.toml", "--seeds", 1, out=f"out-{index}")
        assert output.exit_code == 0, output.stderr
        runs = json.loads(Path(f"out-{index}/results.json").read_text(encoding="utf-8"))["runs"]
        assert {len(run["stages"]) for run in runs} == {text.count("[[tasks]]")}
