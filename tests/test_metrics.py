"""The metrics, against values worked out by hand."""

import pytest
from records import create_flat_curve, create_run_result, create_stage_result

from everlearn.experiments.intervals import Estimate
from everlearn.experiments.metrics import compute_metrics
from everlearn.experiments.scores import ScoreRange


def compute_first_variant(*runs):
    return next(iter(compute_metrics(runs).variants.values()))


def get_values(metrics, *names):
    estimates = [getattr(metrics, name) for name in names]
    return pytest.approx([estimate and estimate.value for estimate in estimates])


def create_single_task_run(name, level, **arguments):
    """One task, on which the AUC is a tenth of `level`."""
    return create_run_result(
        name, create_stage_result("a", {"a": 10}, create_flat_curve(level)), **arguments
    )


def test_final_performance_and_forgetting_are_unclipped_means_over_tasks():
    variant = compute_first_variant(
        create_run_result(
            "m",
            create_stage_result("a", {"a": 8}, seconds=2),
            create_stage_result(
                "b", {"a": 2, "b": 50}, score_range=(-100, 0), seconds=3, parameters=130
            ),
        )
    )
    names = ("final_performance", "forgetting", "parameters", "seconds")
    assert get_values(variant.tasks["a"], *names) == [0.2, 0.6, 100, 2]
    assert get_values(variant.tasks["b"], *names) == [1.5, 0, 30, 3]
    assert get_values(variant, *names) == [0.85, 0.3, 130, 5]


@pytest.mark.parametrize(
    ("curve", "area"),
    [
        pytest.param([(0, 0), (10, 10), (100, 5)], (5 + 67.5) / 100, id="irregular"),
        pytest.param([(0, -10), (50, 30), (100, 30)], (25 + 50) / 100, id="clipped"),
        pytest.param([(0, 0), (20, 8)], (8 + 64) / 100, id="stopped early"),
        pytest.param([(0, 0), (200, 10)], 0.25, id="past the budget"),
        pytest.param([(0, 3)], 0.3, id="one point"),
        pytest.param([], None, id="no curve"),
    ],
)
def test_auc_is_the_mean_of_the_clipped_curve_over_the_budget(curve, area):
    assert get_values(
        compute_first_variant(
            create_run_result("m", create_stage_result("a", {"a": 1}, curve))
        ).tasks["a"],
        "auc",
    ) == [area]


def test_forward_transfer_averages_seeds_first():
    scratch = [
        create_single_task_run("alone", v, seed=s, method="scratch") for s, v in enumerate([0, 8])
    ]
    variants = compute_metrics(
        [create_single_task_run("m", 6), create_single_task_run("m", 8, seed=1), *scratch]
    ).variants
    # (0.7 - 0.4) / (1 - 0.4). Seed by seed it would be 0.3.
    assert get_values(variants["m"], "forward_transfer") == [0.5]
    assert variants["m"].baseline == "alone"
    # The paired terms are 1 and 2 / 3, so the margin is t(1) / 6. Transfer cannot exceed 1.
    interval = variants["m"].tasks["a"].forward_transfer.interval
    assert interval == pytest.approx((0.5 - 12.7062 / 6, 1), abs=1e-4)
    assert variants["alone"].forward_transfer == Estimate(0, (0, 0))


@pytest.mark.parametrize(
    "other",
    [
        pytest.param(create_single_task_run("scratch", 2, method="finetune"), id="only the name"),
        pytest.param(create_single_task_run("scratch", 9.99), id="nothing to gain"),
        pytest.param(
            create_single_task_run("scratch", 2, sweep={"gamma": 0.5}), id="other sweep point"
        ),
        pytest.param(
            create_run_result("scratch", create_stage_result("a", {"a": 1})), id="no curve"
        ),
        pytest.param(
            create_run_result(
                "scratch", create_stage_result("a", {"a": 1}, create_flat_curve(2), budget=50)
            ),
            id="other budget",
        ),
        pytest.param(
            create_run_result(
                "scratch",
                create_stage_result("a", {"a": 1}, create_flat_curve(2), jointly_with=["b"]),
            ),
            id="joint",
        ),
    ],
)
def test_forward_transfer_is_null_without_a_matching_baseline(other):
    variant = compute_first_variant(create_single_task_run("m", 6), other)
    assert (variant.forward_transfer, variant.tasks["a"].forward_transfer) == (None, None)


def test_the_baseline_is_at_the_same_point_of_the_settings_that_it_has():
    baselines = [
        create_single_task_run("scratch", v, sweep={"gamma": g}) for g, v in [(0.5, 2), (0.9, 5)]
    ]
    variant = compute_first_variant(
        create_single_task_run("m", 6, sweep={"gamma": 0.9, "m.own": 1}), *baselines
    )
    assert get_values(variant, "forward_transfer") == [0.2]


def test_a_revisit_counts_for_forgetting_and_not_for_transfer():
    def create_revisit_run(name, level):
        return create_run_result(
            name,
            create_stage_result("a", {"a": 5}, create_flat_curve(level)),
            create_stage_result("a", {"a": 9}, create_flat_curve(10)),
            create_stage_result("b", {"a": 6, "b": 1}),
        )

    task = compute_first_variant(
        create_revisit_run("m", 6), create_revisit_run("scratch", 2)
    ).tasks["a"]
    assert get_values(task, "auc", "forward_transfer", "forgetting", "seconds") == [
        0.6,
        0.5,
        0.3,
        2,
    ]


def test_a_task_without_a_range_takes_the_extremes_of_all_variants():
    metrics = compute_metrics(
        [
            create_run_result(
                "m", create_stage_result("a", {"a": -20}, [(0, -100), (100, -30)], score_range=None)
            ),
            create_run_result(
                "other",
                create_stage_result("a", {"a": 50}, [(0, -90), (100, 100)], score_range=None),
            ),
        ]
    )
    assert metrics.score_ranges == {"a": ScoreRange(-100, 100, given=False)}
    assert [v.final_performance.value for v in metrics.variants.values()] == [0.4, 0.75]


def test_a_task_with_one_return_and_no_range_has_no_score():
    variant = compute_first_variant(
        create_run_result(
            "m", create_stage_result("a", {"a": 3}, create_flat_curve(3), score_range=None)
        )
    )
    names = ("final_return", "final_performance", "auc", "forgetting")
    assert get_values(variant.tasks["a"], *names) == [3, None, None, 0]
    assert variant.final_performance is None


def test_the_interval_of_a_mean_is_students_t():
    runs = [
        create_run_result("m", create_stage_result("a", {"a": 10 * (seed % 2)}), seed=seed)
        for seed in range(100)
    ]
    performance = compute_first_variant(*runs).final_performance
    # 0.5 ± t(99) * 0.5 / sqrt(99), with t(99) = 1.9842.
    assert performance.interval == pytest.approx((0.4003, 0.5997), abs=1e-4)
    assert compute_first_variant(runs[1]).final_performance == Estimate(1, None)


def test_joint_stages_count_their_time_and_parameters_once():
    def create_joint_run(seconds):
        shared = {"returns": {"a": 4, "b": 6}, "seconds": seconds}
        return [
            create_stage_result("a", jointly_with=["b"], **shared),
            create_stage_result("b", jointly_with=["a"], **shared),
        ]

    variant = compute_first_variant(
        create_run_result("m", *create_joint_run(10), *create_joint_run(4))
    )
    assert get_values(variant, "seconds", "parameters", "forgetting") == [14, 100, 0]
    assert get_values(variant.tasks["b"], "seconds", "parameters") == [7, 50]


def test_only_the_seeds_with_the_most_stages_count():
    first, second = create_stage_result("a", {"a": 2}), create_stage_result("b", {"a": 2, "b": 6})
    metrics = compute_metrics(
        [
            create_run_result("m", first, create_stage_result("b", {}), seed=0),
            create_run_result("m", first, second, create_stage_result("c", {}), seed=1),
            create_run_result("unscored", create_stage_result("a", {})),
        ]
    )
    (variant,) = metrics.variants.values()
    assert (variant.seeds, variant.stages, list(variant.tasks)) == ([1], 2, ["a", "b"])
    assert get_values(variant, "final_performance", "seconds") == [0.4, 2]


def test_a_saved_agent_s_tasks_have_only_the_metrics_that_can_be_known():
    stages = [
        create_stage_result("a", {"lost": None, "old": 4, "a": 8}),
        create_stage_result(
            "old", {"lost": None, "old": 6, "a": 8}, create_flat_curve(5), parameters=120
        ),
    ]
    variant = compute_first_variant(
        *(create_run_result("m", *stages, seed=s, **{"from": "hash"}) for s in (0, 1))
    )
    names = ("final_performance", "auc", "parameters")
    assert get_values(variant.tasks["lost"], *names) == [None, None, None]
    assert get_values(variant.tasks["old"], *names) == [0.6, None, 20]
    assert get_values(variant.tasks["a"], *names) == [0.8, None, None]
    assert get_values(variant, "final_performance") == [0.7]


def test_success_is_reported_where_the_task_defines_it():
    def create_attempt_run(seed, rate, episode):
        fields = {"success": "terminated", "success_rates": {"a": rate}, "solved_episode": episode}
        return create_run_result("m", create_stage_result("a", {"a": 1}, **fields), seed=seed)

    task = compute_first_variant(
        create_attempt_run(0, 1, 10), create_attempt_run(1, 0.5, 30), create_attempt_run(2, 0, None)
    ).tasks["a"]
    assert get_values(task, "success_rate", "solved") == [0.5, 2 / 3]
    assert task.solved_episode == 30
