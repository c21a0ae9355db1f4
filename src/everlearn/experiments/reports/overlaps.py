"""Finds where the lines of a chart hide each other. All coordinates are in points."""

from collections.abc import Iterator, Sequence
from math import nan

import numpy as np
from numpy.typing import NDArray

from everlearn.experiments.scores import FloatArray

_TOLERANCE = 0.6
_DASH_LENGTH = 6.0
_SAMPLE_SPACING = 0.2
# Lines that only cross are within the tolerance for fewer samples. The count must be odd.
_MIN_OVERLAP_SAMPLES = 61


def interleave_dashes(lines: Sequence[FloatArray]) -> Iterator[tuple[int, FloatArray]]:
    """Divide the sections where lines coincide into dashes, which those lines own in turn.

    Yields a line's index and its dashes. Lines and dashes have shape (point, 2), and rows of NaN
    separate their parts.
    """
    all_x = np.concatenate([line[:, 0] for line in lines])
    if len(lines) < 2 or not np.isfinite(all_x).any():
        return
    x = np.arange(np.nanmin(all_x), np.nanmax(all_x), _SAMPLE_SPACING)
    if len(x) < _MIN_OVERLAP_SAMPLES:
        return
    heights = np.array([_sample_heights(line, x) for line in lines])
    rises = np.nan_to_num(np.diff(heights, prepend=nan))
    dash_numbers = np.cumsum(np.hypot(rises, _SAMPLE_SPACING), axis=1) // _DASH_LENGTH
    for index, y in enumerate(heights):
        is_close = abs(heights - y) < _TOLERANCE  # By line and sample.
        line_counts = is_close.sum(axis=0)
        # Coinciding lines all count dashes along the first of them.
        turns = dash_numbers[is_close.argmax(axis=0), np.arange(len(x))] % line_counts.clip(1)
        is_owned = _remove_short_runs(line_counts > 1) & (turns == is_close[:index].sum(axis=0))
        if is_owned.any():
            is_owned[1:] |= is_owned[:-1].copy()  # Each dash reaches the start of the next.
            yield index, np.column_stack([x, np.where(is_owned, y, nan)])


def divide_markers(lines: Sequence[FloatArray]) -> Iterator[tuple[int, int, int, FloatArray]]:
    """Divide the markers of coinciding points into equal sectors, one for each line.

    Yields a line's index, its sector's index, the sector count, and the points that have those.
    """
    for index, line in enumerate(lines):
        offsets = [abs(line[:, None] - other).max(axis=2) for other in lines]
        is_close = np.array([(o < 2 * _TOLERANCE).any(axis=1) for o in offsets])  # By line, point.
        sectors = np.column_stack([is_close[:index].sum(axis=0), is_close.sum(axis=0)])
        for sector, count in np.unique(sectors[sectors[:, 1] > 1], axis=0).tolist():
            yield index, sector, count, line[(sectors == (sector, count)).all(axis=1)]


def _sample_heights(line: FloatArray, x: FloatArray) -> FloatArray:
    heights = np.full(len(x), nan)
    for part in np.ma.clump_unmasked(np.ma.masked_invalid(line.sum(axis=1))):
        part_x, part_y = line[part].T
        # The gap keeps a part unconnected to one that starts where it ends.
        is_inside = (x >= part_x[0]) & (x < part_x[-1] - 2 * _SAMPLE_SPACING)
        heights[is_inside] = np.interp(x[is_inside], part_x, part_y)
    return heights


def _remove_short_runs(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    window = np.ones(_MIN_OVERLAP_SAMPLES)
    is_run_centre = np.convolve(mask, window, "same") == len(window)
    return np.convolve(is_run_centre, window, "same") > 0
