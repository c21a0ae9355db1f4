"""The page in Chromium, which must be on the PATH."""

import shutil

import pytest
from playwright.sync_api import sync_playwright
from records import create_sequence_run, write_runs

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
TASKS = ["<b>", "a-long-name-" * 8, "<img src=x>"]


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed.")
def test_the_page_is_self_contained_and_fits_a_phone_and_a_laptop(run_command, tmp_path):
    runs = [
        create_sequence_run("x" * 60, TASKS, seed, retention, sweep={"reservoir.leak": retention})
        for retention in (0.5, 1.0)
        for seed in (0, 1)
    ]
    assert run_command("report", write_runs("out", *runs)).exit_code == 0
    url = shutil.copyfile("out/report.html", tmp_path / "alone.html").as_uri()
    requests, console_messages = [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: console_messages.append(message.text))
        page.goto(url)
        page.eval_on_selector_all("details", "all => all.forEach(part => part.open = true)")
        for width in (320, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        scale_factors = page.eval_on_selector_all(
            "img", "all => all.map(i => i.width / i.naturalWidth)"
        )
        headings = page.locator("h2").all_inner_texts()
        text = page.inner_text("body")
    assert ([r for r in requests if not r.startswith("data:")], console_messages) == ([url], [])
    assert all(0.7 < factor < 1.1 for factor in scale_factors)
    assert headings == [
        "Metrics",
        "Sweep",
        "Forgetting",
        "Learning curves",
        "Diagnostics",
        "Scores by task and stage",
        "Parameter growth",
        "Which task uses which module",
        "Routing",
        "Settings and versions",
    ]
    assert "no baseline: Add the method scratch" in text
    assert all(task in text for task in TASKS)
