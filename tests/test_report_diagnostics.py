"""Training diagnostics in run records, the terminal summary and the report."""

import json
from math import inf, nan
from pathlib import Path

from records import create_run_result, create_sequence_run, create_stage_result, write_runs

from everlearn.experiments.diagnostics import downsample_metrics
from everlearn.experiments.directory import ExperimentDirectory


def test_stored_metrics_are_rounded_bin_means_without_non_finite_values():
    metrics = {"loss": [(1, 1.0), (2, 1 / 3), (3, nan), (4, 5.0), (5, 7.0)], "q_value": [(1, inf)]}
    assert downsample_metrics(metrics, max_points=2) == {"loss": [(2, 0.667), (5, 6.0)]}


def test_results_of_a_large_study_keep_fewer_points_per_stage(tmp_path):
    run = create_sequence_run("grow", ["a", "b"])
    ExperimentDirectory(tmp_path).write_results([run] * 1000, None)
    stage = json.loads((tmp_path / "results.json").read_text())["runs"][0]["stages"][0]
    assert [step for step, _ in stage["metrics"]["loss"]] == [20, 40, 60, 80, 100]
    assert len(run.stages[0].metrics["loss"]) == 20


def test_the_report_draws_recorded_diagnostics_and_names_diverged_runs(run_command):
    metrics = {"q_value": [(50, 1.0), (100, 1e9)], "temperature": [(100, 0.2)]}
    diverged = create_stage_result("a", {"a": 1.0}, metrics=metrics, diverged_step=1500)
    without_metrics = create_stage_result("a", {"a": 1.0})
    runs = [create_run_result("grow", without_metrics), create_run_result("grow", diverged, seed=1)]
    output = run_command("report", write_runs("out", *runs))
    assert output.exit_code == 0
    for text in (output.stdout, Path("out/report.html").read_text()):
        assert text.count("diverged (seed 1 at step 1,500)") == 1
    figures = sorted(path.name for path in Path("out/report-files").glob("diagnostics-*.svg"))
    assert figures == ["diagnostics-1-q-value.svg", "diagnostics-2-temperature.svg"]
