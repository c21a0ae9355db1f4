"""Metrics and reports of experiments with `score = "success"`."""

import json
from pathlib import Path

import pytest
from helpers import format_task_table, write_experiment
from records import create_flat_curve, create_run_result, create_stage_result, write_runs

from everlearn.experiments.metrics import compute_metrics
from everlearn.experiments.reports.study import read_studies
from everlearn.experiments.reports.text import describe_missing_success
from everlearn.experiments.scores import compute_success_area


def create_stage(task, rates, points, **fields):
    """Create a stage whose returns are at the maximum, whatever its success rates."""
    return create_stage_result(
        task,
        dict.fromkeys([*rates, task], 10.0),
        create_flat_curve(10.0),
        success_rates=rates,
        metrics={"success_rate": points} if points else {},
        **fields,
    )


def create_run(method, *stages):
    return create_run_result(method, *stages, score="success")


@pytest.mark.parametrize(
    ("points", "expected"),
    [
        ([(20, 0.5), (60, 1.0)], (40 * 0.75 + 40) / 100),
        ([(50, 0.0), (150, 1.0)], 50 * 0.25 / 100),
        ([(100, 1.0)], 0.0),
    ],
)
def test_the_auc_counts_0_before_the_first_point_and_ends_at_the_budget(points, expected):
    assert compute_success_area(create_stage("a", {}, points)) == pytest.approx(expected)


def test_metrics_come_from_success_rates_and_not_from_returns():
    points = [(0, 0.0), (20, 0.2), (40, 0.4), (60, 0.6), (80, 0.8), (100, 1.0)]
    grow = create_run(
        "grow",
        create_stage("a", {"a": 0.9}, points),
        create_stage("b", {"a": 0.5, "b": 1.0}, [(20, 1.0)]),
    )
    scratch = create_run(
        "scratch",
        create_stage("a", {"a": 0.9}, points),
        create_stage("b", {"a": 0.9, "b": 1.0}, [(80, 1.0)]),
    )
    metrics = compute_metrics([grow, scratch])
    variant = metrics.variants["grow"]
    assert variant.final_performance.value == pytest.approx((0.5 + 1.0) / 2)
    assert variant.forgetting.value == pytest.approx((0.4 + 0) / 2)
    assert [task.auc.value for task in variant.tasks.values()] == pytest.approx([0.5, 0.8])
    assert variant.forward_transfer.value == pytest.approx((0 + 0.6 / 0.8) / 2)
    assert variant.training_success.value == pytest.approx((0.6 + 1.0) / 2)
    assert describe_missing_success(metrics) == []


def test_a_task_without_success_has_no_score_and_the_report_says_why(run_command):
    run = create_run(
        "grow",
        create_stage("a", {"a": 0.5}, [], budget=0),
        create_stage("b", {"a": 0.5}, []),
    )
    variant = compute_metrics([run]).variants["grow"]
    task = variant.tasks["b"]
    assert (task.final_performance, task.forgetting, task.auc) == (None, None, None)
    assert (variant.final_performance.value, variant.tasks["a"].auc) == (0.5, None)
    assert run_command("report", write_runs("out", run)).exit_code == 0
    page = Path("out/report.html").read_text()
    assert "Scores are success rates" in page
    assert "its env reports no success" in page
    assert "no training episode ended" in page


def test_directories_with_different_scores_are_not_compared(tmp_path):
    stage = create_stage("a", {"a": 0.5}, [(0, 0.5)])
    paths = [
        write_runs(tmp_path / "first", create_run("grow", stage)),
        write_runs(tmp_path / "second", create_run_result("scratch", stage)),
    ]
    assert [study.metrics.score for study in read_studies(paths)] == ["success", "return"]


def test_the_command_stores_the_score_and_every_point(run_train_command, tmp_path):
    def train(header):
        task = format_task_table("cue", 80, extra="success = 1")
        return run_train_command(write_experiment(tmp_path, f'methods = "scratch"\n{header}{task}'))

    assert train('score = "reward"').exit_code == 2
    result = train('score = "success"')
    assert "scratch: training success" in result.stdout
    results = json.loads(Path("out/results.json").read_text())
    assert results["metrics"]["score"] == "success"
    metrics = results["runs"][0]["stages"][0]["metrics"]
    assert len(metrics["success_rate"]) > len(metrics["steps_per_second"]) == 20
    assert "score was success, and is now return" in train("").stderr
