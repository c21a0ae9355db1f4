"""`everlearn report`, on synthetic runs."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from filelock import FileLock
from records import (
    SPECIAL_CHARACTER_NAMES,
    create_flat_curve,
    create_run_result,
    create_sequence_run,
    create_stage_result,
    write_runs,
)

from everlearn.cli import display
from everlearn.experiments.reports import plots, sweeps
from everlearn.experiments.reports.provenance import SettingValue, collect_provenance
from everlearn.experiments.reports.study import read_studies

STORED = Path(__file__).parent / "stored" / "format-1" / "run"


def read_rows(name, directory="out"):
    with Path(directory, "report-files", name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read_figure_texts(pattern):
    """Return the text of each figure whose file matches."""
    return [
        [node.text for node in ElementTree.parse(path).iterfind(".//{*}text")]
        for path in sorted(Path("out/report-files").glob(pattern))
        if path.suffix == ".svg"
    ]


def read_page():
    return Path("out/report.html").read_text(encoding="utf-8")


def create_simple_run(name, value=5, task="a", **arguments):
    return create_run_result(name, create_stage_result(task, {task: value}), **arguments)


def create_study(directory, *runs):
    (study,) = read_studies([write_runs(directory, *runs)])
    return study


@pytest.fixture
def drawn_lines(monkeypatch):
    """The lines of each chart, by its title and x axis, recorded instead of drawn."""
    charts = {}

    def record(title, lines, labels, axis_titles, **_):
        charts[title, axis_titles[0]] = {line.label: np.array(line[1:]) for line in lines}

    for module in (plots, sweeps):
        monkeypatch.setattr(module, "draw_line_chart", record)
    return charts


def test_tables_and_curves_are_exported(run_command):
    seeds = [
        create_run_result("m", create_stage_result("a", {"a": v}, [(0, -1), (70, v)]), seed=v)
        for v in (2, 6)
    ]
    assert run_command("report", write_runs("out", *seeds)).exit_code == 0
    (row,) = read_rows("metrics.csv")
    performance = [float(row[f"final_performance{end}"]) for end in ("", "_low", "_high")]
    assert performance == pytest.approx([0.4, -2.141241, 2.941241])  # 0.4 ± t(1) * 0.2
    assert (row["method"], row["seeds"], row["forward_transfer"]) == ("m", "2", "")
    assert [list(point.values()) for point in read_rows("curves.csv")][:2] == [
        ["m", "2", "1", "a", "0", "-1.0", "-0.1"],
        ["m", "2", "1", "a", "70", "2.0", "0.2"],
    ]
    latex = Path("out/report-files/metrics.tex").read_text()
    assert r"m & 2 & 1 & 0.40 {\scriptsize {[}$-$2.14, 2.94]} & 0.00 & 100 & 1 \\" in latex


def test_a_curve_is_the_median_in_a_band_of_all_seeds(tmp_path, drawn_lines):
    curves = [[(0, 0), (100, 10)], [(0, 1), (50, 2)], [(0, 5), (100, 7)]]
    runs = [
        create_run_result(
            "m",
            create_stage_result("a", {"a": 1}, create_flat_curve(1)),
            create_stage_result("b", {"a": 1, "b": 1}, curve),
            seed=seed,
        )
        for seed, curve in enumerate(curves)
    ]
    study = create_study(tmp_path, *runs)
    list(plots.draw_stage_curves(study)), list(plots.draw_sequence_curves(study))
    steps, middle, low, high = drawn_lines["b", "env steps"]["m"].tolist()
    assert (steps, middle, low, high) == ([0, 50, 100], [1, 5, 7], [0, 2, 2], [5, 6, 10])
    positions, scores, *_ = drawn_lines["The task being learned", "each stage's steps"]["m"]
    np.testing.assert_allclose(positions[:6], [0, 1, np.nan, 1, 1.5, 2])
    np.testing.assert_allclose(scores[:6], [0.1, 0.1, np.nan, 0.1, 0.5, 0.7])


def test_a_sweep_is_plotted_against_each_setting(tmp_path, drawn_lines):
    points = [({"x": x, "kind": k}, x + v) for x in range(11) for k, v in [("p", 0), ("q", 2)]]
    study = create_study(
        tmp_path, *(create_simple_run("m", value, sweep=sweep) for sweep, value in points)
    )
    list(sweeps.draw_sweep_charts(study))
    assert drawn_lines["a", "x"]["m,kind=q"][:2].tolist() == [[*range(11)], [*range(2, 13)]]
    assert drawn_lines["Final performance", "kind"]["m"][1] == pytest.approx([0.5, 0.7])
    assert study.featured_labels == ["m,kind=q,x=10"]


def test_the_grids_show_scores_modules_and_routing(run_command):
    routing = {"fc2": [[0.25, 0.75], [1, 0]], "fc3": [[0.4, 0.6]]}
    first = create_stage_result(
        "a", {"a": 8}, path={"fc1": "new", "fc2": "new"}, notes={"routing": routing}
    )
    second = create_stage_result(
        "b",
        {"a": 2, "b": 7},
        path={"conv": "new", "fc2": "reuse"},
        sources={"fc2": "a"},
        success_rates={"b": 0.3},
        notes={"routing": "a user's own note"},
    )
    assert (
        run_command("report", write_runs("out", create_run_result("m", first, second))).exit_code
        == 0
    )
    assert read_figure_texts("scores-*") == [
        ["m", "a", "b", "after a", "8", "after b", "2", "7", "30% success"]
    ]
    assert read_figure_texts("modules-*") == [
        ["m, seed 0", "fc1", "conv", "fc2", "a", "new", "new", "b", "new", "reuse", "a"]
    ]
    (weights,) = read_figure_texts("routing-*")
    assert weights[3:] == [
        "fc2, to 1",
        "0.25",
        "0.75",
        "fc2, to 2",
        "1.00",
        "0.00",
        "fc3",
        "0.40",
        "0.60",
    ]


def test_settings_list_their_variants_only_where_they_differ(tmp_path):
    def create_run_with_settings(name, gamma):
        return create_run_result(
            name, create_stage_result("a", {"a": 1}, settings={"envs": 2, "gamma": gamma})
        )

    listings = collect_provenance(
        create_study(
            tmp_path, create_run_with_settings("m", 0.5), create_run_with_settings("n", 0.123456789)
        )
    )
    assert listings["Stage 1: a"]["envs"] == [SettingValue("2", "")]
    assert listings["Stage 1: a"]["gamma"] == [
        SettingValue("0.5", "m"),
        SettingValue("0.123456789", "n"),
    ]
    assert listings["Versions"] == {"torch": [SettingValue("2.13.0", "")]}


def test_the_summary_table_has_each_variant_s_metrics_and_each_task_s(run_command):
    write_runs(
        "out",
        create_run_result(
            "m",
            create_stage_result("a", {"a": 8}),
            create_stage_result("b", {"a": 2, "b": 6}, parameters=130),
        ),
    )
    lines = [line.split() for line in run_command("report", "out").stdout.splitlines()]
    assert ["m", "0.40", "0.30", "no", "curve", "130", "2"] in lines
    assert ["a", "0.20", "0.60", "no", "curve", "100", "1"] in lines


def test_success_rates_are_in_the_summary_table(capsys):
    display.print_returns(
        [create_run_result("m", create_stage_result("a", {"a": 1}, success_rates={"a": 0.7}))]
    )
    assert ["m", "a", "1", "1", "70%"] in map(str.split, capsys.readouterr().out.splitlines())


def test_names_stay_text(run_command, tmp_path):
    write_runs(
        "out",
        *(create_sequence_run(name, SPECIAL_CHARACTER_NAMES) for name in SPECIAL_CHARACTER_NAMES),
    )
    output = run_command("report", "out")
    assert (output.exit_code, output.stderr) == (0, "")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert "<b>" not in read_page()
    assert "&lt;b&gt;" in read_page()
    for pattern in ("sequence-*", "curves-1-*", "metrics-1-*", "scores-1-*", "modules-1-*"):
        assert set(read_figure_texts(pattern)[0]) >= set(SPECIAL_CHARACTER_NAMES)
    in_csv = {"'=1+1" if name == "=1+1" else name for name in SPECIAL_CHARACTER_NAMES}
    for name in ("tasks.csv", "curves.csv", "scores.csv"):
        assert (
            {row["method"] for row in read_rows(name)}
            == {r["task"] for r in read_rows(name)}
            == in_csv
        )
    latex = Path("out/report-files/tasks.tex").read_text(encoding="utf-8")
    assert r"\$x\$ & a\_b\% &" in latex
    assert r"\textless{}b\textgreater{} & ../x &" in latex


def test_a_run_in_progress_is_reported_while_its_directory_is_locked(run_command):
    first = create_stage_result("a", {"lost": None, "a": 4}, create_flat_curve(4))
    write_runs(
        "out",
        create_run_result("m", first, create_stage_result("b", {}, create_flat_curve(1))),
        create_run_result("n", create_stage_result("a", {})),
    )
    with FileLock("out/.lock"):
        assert run_command("report", "out").exit_code == 0
    assert [(row["method"], row["stages"]) for row in read_rows("metrics.csv")] == [("m", "1")]
    assert "m: seed 0 unfinished, measured after stage 1." in read_page()
    assert "n: seed 0 unfinished, excluded from the metrics." in read_page()
    assert not Path("out/results.json").exists()


def test_a_run_that_has_no_score_yet_is_reported(run_command):
    assert (
        run_command(
            "report", write_runs("out", create_run_result("m", create_stage_result("a", {})))
        ).exit_code
        == 0
    )


def test_variants_keep_the_order_of_the_experiment(run_command):
    write_runs("out", create_simple_run("a"), create_simple_run("z"))
    Path("out/results.json").write_text(json.dumps({"format": 1, "runs": [{"method": "z"}]}))
    run_command("report", "out")
    assert [row["method"] for row in read_rows("metrics.csv")] == ["z", "a"]


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (create_simple_run("n"), [("m", "1"), ("n", "1")]),
        (create_simple_run("m", seed=1), [("m", "2")]),
        (create_simple_run("m"), [("one: m", "1"), ("two: m", "1")]),
        (create_simple_run("m", seed=1, recipe="paper"), [("one: m", "1"), ("two: m", "1")]),
    ],
    ids=["another method", "another seed", "the same run", "another recipe"],
)
def test_directories_with_the_same_tasks_are_compared(other, expected, run_command):
    run_command(
        "report",
        write_runs("one", create_simple_run("m")),
        write_runs("two", other),
        "--out",
        "out",
    )
    assert [(row["method"], row["seeds"]) for row in read_rows("metrics.csv")] == expected


def test_a_joint_directory_is_compared_with_a_sequential_one(tmp_path):
    joint = create_simple_run("n")
    joint.stages[0].request["task"]["jointly"] = ["a"]
    directories = (
        write_runs(tmp_path / "one", create_simple_run("m")),
        write_runs(tmp_path / "two", joint),
    )
    assert [list(study.variants) for study in read_studies(directories)] == [["m", "n"]]


def test_a_variant_is_measured_against_the_baseline_in_its_own_directory(tmp_path):
    runs = [
        create_run_result(name, create_stage_result("a", {"a": 1}, create_flat_curve(2)))
        for name in ("m", "scratch")
    ]
    (study,) = read_studies([write_runs(tmp_path / name, *runs) for name in ("one", "two")])
    assert study.metrics.variants["two: m"].baseline == "two: scratch"


def test_directories_with_other_tasks_get_sections_of_their_own(run_command):
    directories = (
        write_runs("one", create_simple_run("m")),
        write_runs("two", create_simple_run("m", task="b")),
    )
    assert run_command("report", *directories, "--out", "out/report.html").exit_code == 0
    assert [read_rows(f"{number}-tasks.csv")[0]["task"] for number in (1, 2)] == ["a", "b"]


def test_rebuilding_removes_its_old_files_and_no_others(run_command):
    run_command("report", write_runs("one", create_simple_run("m")), "--out", "out")
    user_files = [Path("out/report-files", name) for name in ("mine.csv", "1-metrics.csv")]
    for path in user_files:
        path.touch()
    run_command("report", write_runs("two", create_simple_run("n")), "--out", "out")
    assert [figure[0] for figure in read_figure_texts("*.svg")] == ["n"]
    assert all(path.exists() for path in user_files)


def test_a_figure_that_fails_leaves_the_rest(run_command, monkeypatch):
    monkeypatch.setattr(plots, "draw_line_chart", lambda *_, **__: 1 / 0)
    output = run_command(
        "report",
        write_runs(
            "out", create_run_result("m", create_stage_result("a", {"a": 1}, create_flat_curve(1)))
        ),
    )
    assert output.exit_code == 1
    assert "Could not draw the curves" in output.stderr
    assert "Could not draw the curves" in read_page()
    assert len(read_rows("metrics.csv")) == len(read_figure_texts("scores-*")) == 1


@pytest.mark.parametrize("directory", ["missing", "."])
def test_a_directory_without_runs_exits_with_2(directory, run_command):
    output = run_command("report", directory)
    assert output.exit_code == 2
    assert "--out" in output.stderr


def test_a_directory_of_format_1_is_reported_without_importing_torch(tmp_path):
    directory = shutil.copytree(STORED, tmp_path / "run")
    arguments = [sys.executable, "-X", "importtime", "-m", "everlearn", "report", directory]
    process = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert not {"torch", "scipy"} & set(process.stderr.split())
    assert {row["method"] for row in read_rows("metrics.csv", directory)} == {
        "learn-to-grow",
        "soft-module",
    }
    assert (directory / "results.json").read_bytes() == (STORED / "results.json").read_bytes()
