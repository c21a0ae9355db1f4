"""The manual's pages, their code blocks, and the environment in which those run."""

import re
import sys
from pathlib import Path

import pytest
from helpers import use_local_trackers

from everlearn.agent.task_registry import TaskRegistry
from everlearn.training import evaluation

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.S | re.M)
STAGE_STEPS, EPISODE_STEPS = 30, 20


def find_code_blocks(page, language):
    matches = BLOCK.findall(page.read_text(encoding="utf-8"))
    return [code for block_language, code in matches if block_language == language]


def parametrize_pages(language=None, slow_pages=()):
    cases = [
        pytest.param(page, id=page.stem, marks=[pytest.mark.slow] * (page.stem in slow_pages))
        for page in PAGES
        if language is None or find_code_blocks(page, language)
    ]
    return pytest.mark.parametrize("page", cases)


def prepare_examples(page, directory, monkeypatch):
    """Change to `directory`, write the page's files there, and shorten stages and episodes."""
    monkeypatch.chdir(directory)
    monkeypatch.syspath_prepend(directory)
    _write_named_blocks(page, monkeypatch)
    _limit_steps(monkeypatch)
    use_local_trackers(directory, monkeypatch)


def _write_named_blocks(page, monkeypatch):
    """Write each block whose first line is `# name.py` or `# name.toml`."""
    for code in find_code_blocks(page, "python") + find_code_blocks(page, "toml"):
        if match := re.match(r"# ((\w+)\.(?:py|toml))\n", code):
            Path(match[1]).write_text(code, encoding="utf-8")
            # Teardown removes the key, and with it a module that the example has imported.
            monkeypatch.setitem(sys.modules, match[2], None)
            del sys.modules[match[2]]


def _limit_steps(monkeypatch):
    resolve_request, play_episodes = TaskRegistry.resolve_request, evaluation._play_episodes

    def resolve_short_request(registry, task, steps, settings, *rest):
        short_settings = {**settings, "eval_every": 0, "learning_starts": 8}
        return resolve_request(registry, task, STAGE_STEPS, short_settings, *rest)

    def play_short_episodes(envs, actor, episode_seeds, step_limit, should_restart):
        step_limit = min(step_limit, EPISODE_STEPS)
        return play_episodes(envs, actor, episode_seeds, step_limit, should_restart)

    monkeypatch.setattr(TaskRegistry, "resolve_request", resolve_short_request)
    monkeypatch.setattr(evaluation, "_play_episodes", play_short_episodes)
