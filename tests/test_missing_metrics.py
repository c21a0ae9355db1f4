"""The reasons that replace missing metrics, and the comparison with the baseline."""

from pathlib import Path

import pytest
from records import create_flat_curve, create_run_result, create_stage_result, write_runs

from everlearn.experiments.metrics import compute_metrics
from everlearn.experiments.missing_metrics import EXPLANATIONS
from everlearn.experiments.reports.tables import build_task_table, build_variant_table
from everlearn.experiments.reports.text import describe_baseline_comparisons


def create_run(method="m", value=5, request=None, **stage_fields):
    fields = {"returns": {"a": value}, "curve": create_flat_curve(value)} | stage_fields
    return create_run_result(method, create_stage_result("a", **fields), **request or {})


FROM_AGENT, SUCCESS = {"from": "agent"}, {"score": "success"}
WITH_INHERITED_TASKS = create_run(request=FROM_AGENT, returns={"lost": None, "old": 3, "a": 5})
CASES = [
    ([create_run()], "a", "forward_transfer", "no baseline"),
    ([create_run(), create_run("scratch", budget=50)], "a", "forward_transfer", "no baseline"),
    ([create_run(), create_run("scratch", 10)], "a", "forward_transfer", "no headroom"),
    ([create_run(), create_run("scratch", curve=[])], "a", "forward_transfer", "no curve"),
    ([create_run(curve=[]), create_run("scratch")], "a", "forward_transfer", "no curve"),
    ([create_run(budget=0)], "a", "auc", "no curve"),
    ([create_run(score_range=None)], "a", "final_performance", "no range"),
    ([create_run(score_range=None)], "a", "auc", "no range"),
    ([create_run()], "a", "success_rate", "no criterion"),
    ([create_run()], "a", "solved_episode", "no criterion"),
    ([create_run(success="terminated")], "a", "solved_episode", "unsolved"),
    ([create_run(request=SUCCESS)], "a", "final_performance", "no criterion"),
    ([create_run(request=SUCCESS, success_rates={"a": 1})], "a", "auc", "no episodes"),
    ([WITH_INHERITED_TASKS], "lost", "final_performance", "no env"),
    ([WITH_INHERITED_TASKS], "old", "forgetting", "inherited"),
    ([WITH_INHERITED_TASKS], "a", "parameters", "inherited"),
    (
        [create_run(), create_run("sac", critic_parameters=9)],
        None,
        "critic_parameters",
        "no critics",
    ),
]


@pytest.mark.parametrize(("runs", "task", "key", "expected"), CASES)
def test_every_cell_has_a_value_or_an_explained_reason(runs, task, key, expected):
    metrics = compute_metrics(runs)
    variant = metrics.variants["m"]
    assert (variant.tasks[task] if task else variant).missing[key] == expected
    for table in (build_variant_table(metrics), build_task_table(metrics)):
        explained_reasons = {line.partition(":")[0] for line in table.explain_missing_values()}
        for row in table.rows:
            for column in table.columns:
                is_explained = column.format_cell(row.metrics)[0] in explained_reasons
                assert is_explained == (column.get_estimate(row.metrics) is None)


def test_the_terminal_the_page_and_latex_give_the_reason(run_command):
    runs = [create_run("scratch", 5), create_run(budget=50)]
    output = run_command("report", write_runs("out", *runs))
    files = [Path("out", name) for name in ("report.html", "report-files/metrics.tex")]
    for text in (output.stdout, *(path.read_text("utf-8") for path in files)):
        assert f"no baseline: {EXPLANATIONS['no baseline']}" in text
        assert text.count("no baseline") >= 2


def test_variants_are_compared_with_the_baseline():
    def create_two_task_run(method, second_return, parameter_count):
        first = create_stage_result("a", {"a": 6}, create_flat_curve(6))
        returns, curve = {"a": 6, "b": second_return}, create_flat_curve(second_return)
        second = create_stage_result("b", returns, curve, parameters=parameter_count)
        return create_run_result(method, first, second)

    runs = [create_two_task_run("grow", 9, 150), create_two_task_run("scratch", 6, 200)]
    assert describe_baseline_comparisons(compute_metrics(runs)) == [
        "grow against scratch: final performance +0.15, parameters -25%, "
        "forward transfer from 0.00 to 0.75 (b)."
    ]
    assert describe_baseline_comparisons(compute_metrics(runs[:1])) == []
