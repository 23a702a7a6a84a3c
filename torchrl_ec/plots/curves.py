"""Plots over training, from run directories."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from torchrl_ec._checks import check_count
from torchrl_ec.runs.files import PathLike, parse_json, read_log

_MAX_BINS_PER_AXIS = 200


def learning_curves(
    runs: Mapping[str, Sequence[PathLike]],
    path: PathLike,
    *,
    figures: Sequence[str] = ("success_rate", "task_return", "cells"),
    title: str = "",
    bands: bool = False,
) -> None:
    """Draws one line for each run, with one colour for each label.

    Args:
        runs: the run directories under each label, such as the seeds of a method.
        path: the image to write.
        figures: the columns of the log, one panel each.
        title: the image's title.
        bands: draw each label's mean, with a band of one standard error, instead of its runs.
    """
    figure = Figure((0.6 + 3.4 * len(figures), 3), layout="constrained")
    figure.suptitle(title, parse_math=False)
    panels = figure.subplots(1, len(figures), squeeze=False)[0]
    handles = {}
    for colour, (label, run_directories) in enumerate(runs.items()):
        logs = [read_log(directory) for directory in run_directories]
        for panel, name in zip(panels, figures, strict=True):
            curves = [
                np.array([(r["frames"] / 1000, r[name]) for r in rows if name in r])
                .reshape(-1, 2)
                .T
                for rows in logs
            ]
            if bands and len(nonempty := [curve for curve in curves if curve.size]) > 1:
                frames, mean, error = _compute_band(nonempty)
                panel.fill_between(frames, mean - error, mean + error, fc=f"C{colour}", alpha=0.2)
                curves = [np.stack([frames, mean])]
            for curve in curves:
                (handles[label],) = panel.plot(*curve, f"C{colour}", lw=1.2)
    for panel, name in zip(panels, figures, strict=True):
        panel.set(xlabel="thousand frames", ylabel=name.replace("_", " "))
        if name == "success_rate":
            panel.set_ylim(-0.03, 1.03)
        panel.grid(alpha=0.3)
    legend = figure.legend(handles.values(), handles, loc="outside right center", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.savefig(path, dpi=90)


def _compute_band(curves: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The frames, the mean and its standard error. A run that has ended keeps its last value."""
    frames = np.linspace(max(x[0, 0] for x in curves), max(x[0, -1] for x in curves), 200)
    values = np.stack([np.interp(frames, *curve) for curve in curves])
    return frames, values.mean(0), values.std(0, ddof=1) / len(curves) ** 0.5


def coverage_map(folder: PathLike, path: PathLike, *, stages: int = 4) -> None:
    """Draws how often each cell was visited, in successive stages of a run."""
    check_count("stages", stages)
    coverage_path = Path(folder, "coverage.json")
    periods = parse_json(coverage_path) if coverage_path.exists() else []
    if not periods:
        raise FileNotFoundError(
            f"There are no visited cells in {coverage_path}. Name the directory of a run whose "
            "task reports a position."
        )
    groups = np.array_split(periods, min(stages, len(periods)))
    counts = [sum((Counter(period["visits"]) for period in group), Counter()) for group in groups]
    cells = [np.array([name.split(",") for name in count], float) for count in counts]
    all_cells = np.concatenate(cells)
    low, extent = all_cells.min(0), np.ptp(all_cells, axis=0) + 1
    # A larger area is drawn with several cells per bin, which bounds the memory.
    bin_size = np.ceil(extent.max() / _MAX_BINS_PER_AXIS)
    shape = ((extent - 1) // bin_size).astype(int) + 1
    grids = np.zeros((len(groups), *shape))
    for grid, count, positions in zip(grids, counts, cells, strict=True):
        np.add.at(grid, tuple(((positions - low) // bin_size).astype(int).T), list(count.values()))
    scale = LogNorm(1, max(2, grids.max()))
    figure = Figure((1 + 2.6 * len(groups), 2.8), layout="constrained")
    panels = figure.subplots(1, len(groups), squeeze=False)[0]
    for panel, group, grid in zip(panels, groups, grids, strict=True):
        image = panel.imshow(np.ma.masked_equal(grid.T, 0), origin="lower", norm=scale)
        panel.set(title=f"from {group[0]['frames']:,} frames", xticks=[], yticks=[])
    figure.colorbar(image, ax=panels, label="visits")
    figure.savefig(path, dpi=90)
