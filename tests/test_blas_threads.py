"""The limit on NumPy's BLAS threads."""

import numpy as np
import threadpoolctl

import everlearn as el


def test_a_model_is_fitted_on_one_blas_thread_and_the_limit_is_restored(monkeypatch):
    def count_threads():
        return {pool["num_threads"] for pool in numpy_blas.info()}

    def solve_and_record(*arguments):
        thread_counts.update(count_threads())
        return solve(*arguments)

    pools = threadpoolctl.ThreadpoolController()
    numpy_blas = pools.select(
        filepath=[p["filepath"] for p in pools.info() if "numpy" in p["filepath"]]
    )
    solve, thread_counts = np.linalg.solve, set()
    monkeypatch.setattr(np.linalg, "solve", solve_and_record)
    with numpy_blas.limit(limits=2):
        el.Agent().learn("CartPole-v1", 40, {"eval_every": 0, "steps_per_update": 20})
        assert (thread_counts, count_threads()) == ({1}, {2})
