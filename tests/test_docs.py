"""The manual's Python examples run, on small budgets, and its links resolve."""

import json
import re
import sys
from types import ModuleType

from doc_pages import BLOCK, ROOT, find_code_blocks, parametrize_pages, prepare_examples

# `py` marks Python that is only compiled: signatures, and code that needs a cluster.
LANGUAGES = {"", "json", "py", "python", "toml"}


def read_prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def find_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@parametrize_pages("python", slow_pages={"from-sb3", "shipping", "teachers", "trackers"})
def test_a_page_s_python_examples_run_in_order(page, tmp_path, monkeypatch):
    prepare_examples(page, tmp_path, monkeypatch)
    script = ModuleType("example")
    monkeypatch.setitem(sys.modules, script.__name__, script)
    for number, code in enumerate(find_code_blocks(page, "python"), start=1):
        exec(compile(code, f"{page.name}, example {number}", "exec"), vars(script))


@parametrize_pages("py")
def test_an_example_that_cannot_run_here_compiles(page):
    for code in find_code_blocks(page, "py"):
        compile(code, page.name, "exec")


@parametrize_pages()
def test_the_scripts_and_make_targets_that_a_page_names_exist(page):
    text, makefile = page.read_text("utf-8"), (ROOT / "Makefile").read_text("utf-8")
    paths = re.findall(r"\b(?:benchmarks|examples)/[a-z0-9_/-]+\.(?:py|toml|json)\b", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []
    targets = re.findall(r"(?:^|`)make ([a-z-]+)(?=`| +#|$)", text, re.M)
    assert [target for target in targets if f"\n{target}:" not in makefile] == []


@parametrize_pages("json")
def test_a_json_example_parses(page):
    for text in find_code_blocks(page, "json"):
        assert json.loads(text)


@parametrize_pages()
def test_every_code_block_has_a_tested_language(page):
    assert {language for language, _ in BLOCK.findall(page.read_text("utf-8"))} <= LANGUAGES


@parametrize_pages()
def test_relative_links_and_their_anchors_resolve(page):
    def is_valid_link(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in find_anchors(target))

    links = re.findall(r"\]\(([^):]+)\)", read_prose(page))
    assert [link for link in links if not is_valid_link(link)] == []
