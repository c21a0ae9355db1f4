"""Draw the fraction of seeds that solved each task against the spectral radius, for both readouts.

Needs matplotlib. Usage: python plot_study.py RESULTS.json FIGURE.svg
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import matplotlib.pyplot as plt


def main(results_path: str, figure_path: str) -> None:
    """Print the counts, and save the figure."""
    solved = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for run in json.loads(Path(results_path).read_text())["runs"]:
        readout, radius = (
            run["sweep"][f"reservoir.{key}"] for key in ("readout", "spectral_radius")
        )
        for stage in run["stages"]:
            solved[stage["task"]][readout][radius].append(stage["solved_episode"] is not None)

    figure, (axes,) = plt.subplots(
        1, len(solved), figsize=(2.6 * len(solved), 2.8), sharey=True, squeeze=False
    )
    for axis, (task, readouts) in zip(axes, solved.items(), strict=True):
        for readout, by_radius in readouts.items():
            radii = sorted(by_radius)
            axis.plot(
                radii, [100 * fmean(by_radius[radius]) for radius in radii], "o-", label=readout
            )
            print(
                task,
                readout,
                {radius: f"{sum(by_radius[radius])}/{len(by_radius[radius])}" for radius in radii},
            )
        axis.set(title=task, xlabel="spectral radius g", ylim=(-5, 105))
    axes[0].set_ylabel("seeds solved (%)")
    axes[-1].legend(title="readout")
    figure.savefig(figure_path, bbox_inches="tight", dpi=130)


if __name__ == "__main__":
    main(*sys.argv[1:])
