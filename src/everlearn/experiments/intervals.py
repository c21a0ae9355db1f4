"""Estimates over seeds, with 95% confidence intervals. See docs/metrics.md."""

from math import inf, isfinite

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from everlearn.experiments.scores import FloatArray

_CONFIDENCE = 0.95


class Estimate(msgspec.Struct, frozen=True):
    """A value over seeds, and its 95% interval if there are several seeds."""

    value: float
    interval: tuple[float, float] | None = None


def estimate_means(sample: FloatArray) -> list[Estimate | None]:
    """Return each column's mean with Student's t interval, or None. Rows are seeds."""
    return estimate_values(sample.mean(axis=0), sample)


def estimate_values(values: FloatArray, *samples: FloatArray) -> list[Estimate | None]:
    """Add t intervals to `values`, whose errors are the sum of the `samples`' column mean errors.

    The samples are independent and have one row per seed. The degrees of freedom are
    Welch-Satterthwaite's, which for a single sample is its row count minus one.
    """
    if min(map(len, samples)) < 2:
        return [Estimate(value) if isfinite(value) else None for value in values.tolist()]

    from scipy.stats import t  # The import takes about 0.5 s, and one seed does not need it.

    row_counts = np.array([[len(sample)] for sample in samples])
    variances = np.array([sample.var(axis=0, ddof=1) for sample in samples]) / row_counts
    variance = variances.sum(axis=0)
    weights = np.divide(variances, variance, out=np.ones_like(variances), where=variance > 0)
    degrees_of_freedom = 1 / (weights**2 / (row_counts - 1)).sum(axis=0)
    margins = t.ppf((1 + _CONFIDENCE) / 2, degrees_of_freedom) * np.sqrt(variance)
    return [
        Estimate(value, (value - margin, value + margin)) if isfinite(value) else None
        for value, margin in zip(values.tolist(), margins.tolist(), strict=True)
    ]


def estimate_proportion(outcomes: ArrayLike) -> Estimate | None:
    """Return the mean of binary `outcomes` with Wilson's interval, or None for NaN."""
    success_count, seed_count = float(np.sum(outcomes)), np.size(outcomes)
    if not isfinite(success_count):
        return None
    if seed_count < 2:
        return Estimate(success_count)

    from scipy.stats import binomtest

    low, high = binomtest(int(success_count), seed_count).proportion_ci(_CONFIDENCE, "wilson")
    return Estimate(success_count / seed_count, (float(low), float(high)))


def clip_interval(
    estimate: Estimate | None, lower_bound: float = -inf, upper_bound: float = inf
) -> Estimate | None:
    """Restrict the interval to the metric's possible values, which does not change its coverage."""
    if estimate is None or estimate.interval is None:
        return estimate
    low, high = estimate.interval
    # Bounds never exclude the value itself: a user's method may remove parameters, for example.
    low = max(low, lower_bound) if estimate.value >= lower_bound else low
    return Estimate(estimate.value, (low, min(high, max(upper_bound, estimate.value))))
