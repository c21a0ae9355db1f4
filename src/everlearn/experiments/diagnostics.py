"""The compact form in which run records store `Stage.metrics`."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from math import isfinite
from statistics import fmean

MAX_STORED_POINTS = 20


def downsample_metrics(
    metrics: Mapping[str, Sequence[tuple[int, float]]], max_points: int = MAX_STORED_POINTS
) -> dict[str, list[tuple[int, float]]]:
    """Reduce each metric to `max_points` bins: their last step and their mean, to three digits.

    Non-finite values are dropped, because JSON cannot represent them.
    """
    downsampled = {}
    for name, points in metrics.items():
        if finite := [point for point in points if isfinite(point[1])]:
            bin_count = min(max_points, len(finite))
            edges = (index * len(finite) // bin_count for index in range(bin_count + 1))
            downsampled[name] = [
                (finite[end - 1][0], float(f"{fmean([v for _, v in finite[start:end]]):.3g}"))
                for start, end in pairwise(edges)
            ]
    return downsampled
