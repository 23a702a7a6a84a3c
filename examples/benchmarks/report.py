"""Builds the benchmark's table and figure from the stored results."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tyro
from matplotlib.figure import Figure
from records import CURVE_LENGTH, RESULTS_PATH, Key, Record, get_tasks, read_records, select_scale
from scipy import stats
from suite import COMPARED_METHODS, METHODS, REPORT_SEEDS, SPARSE_TASKS, TASKS

Results = dict[str, list[Record]]


class Variant(NamedTuple):
    """A method with one ``scale`` for the whole suite, or else with its best for each task."""

    method: str
    scale: float | None = None

    @property
    def label(self) -> str:
        if self.scale is not None:
            return f"{self.method}, alpha={self.scale}"
        return self.method + (", tuned per task" if len(METHODS[self.method].scales) > 1 else "")


@dataclass
class Args:
    """Builds the benchmark's table and figure from the stored results."""

    methods: tuple[str, ...] = COMPARED_METHODS
    """Names from suite.py. Each is compared with the first."""
    tasks: tuple[str, ...] = tuple(TASKS)
    results: Path = RESULTS_PATH
    figure: Path = Path("benchmark.png")


def collect_results(
    records: dict[Key, Record], names: Iterable[str] = COMPARED_METHODS
) -> dict[Variant, Results]:
    """The report runs of each method, with one scale and with one per task.

    A method has only the tasks on which all of its tuning runs and report runs exist.
    """
    variants: dict[Variant, Results] = defaultdict(dict)
    for name in names:
        tasks = get_tasks(name, TASKS)
        for task, is_per_task in itertools.product(tasks, (False, True)):
            with contextlib.suppress(LookupError):
                scale = select_scale(records, name, [task] if is_per_task else tasks)
                runs = [records[task, name, scale, seed] for seed in REPORT_SEEDS]
                variants[Variant(name, None if is_per_task else scale)][task] = runs
    return dict(variants)


def format_estimate(statistic: Callable[..., np.ndarray], samples: list[np.ndarray]) -> str:
    """The statistic and its 95% interval. Each sample is resampled alone, which stratifies."""
    options = {"n_resamples": 2000, "method": "percentile", "rng": np.random.default_rng(0)}
    low, high = stats.bootstrap(samples, statistic, vectorized=True, **options).confidence_interval
    return f"{statistic(*samples):.2f} [{low:.2f}, {high:.2f}]"


def compute_iqm(*task_scores: np.ndarray, axis: int = -1) -> np.ndarray:
    return stats.trim_mean(np.concatenate(task_scores, axis), 0.25, axis)


def compute_improvement(*samples: np.ndarray, axis: int = -1) -> np.ndarray:
    """The probability that a run of the first half of ``samples`` beats one of the second half."""
    count = len(samples) // 2
    pairs = zip(samples[:count], samples[count:], strict=True)
    signs = [np.sign(a[..., :, None] - b[..., None, :]).mean((-2, -1)) for a, b in pairs]
    return (1 + np.mean(signs, 0)) / 2


def get_scores(results: Results, tasks: list[str]) -> list[np.ndarray]:
    return [np.array([record.score for record in results[task]]) for task in tasks]


def compute_frame_ratio(*samples: np.ndarray, axis: int = -1) -> np.ndarray:
    """The geometric mean of the first half of ``samples``, relative to that of the second half."""
    first, second = np.split(np.array([np.log(x).mean(axis) for x in samples]), 2)
    return np.exp((first - second).mean(0))


def get_frames(results: Results, tasks: list[str]) -> list[np.ndarray]:
    """The frames to solve each task. An unsolved run counts as the task's budget."""
    return [np.array([x.solved_at or TASKS[task].frames for x in results[task]]) for task in tasks]


def select_best_scales(variants: dict[Variant, Results]) -> dict[str, Results]:
    """The results of each method, with its best scale for each task."""
    return {variant.method: x for variant, x in variants.items() if variant.scale is None}


def format_rows(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def format_summary(variants: dict[Variant, Results], reference: str = "ec") -> str:
    """One row for each method, with its suite score and its comparison with ``reference``."""
    reference_results, rows = variants.get(Variant(reference), {}), []
    for variant, results in variants.items():
        shared = [
            task for task in results if variant != Variant(reference) and task in reference_results
        ]
        sparse = [task for task in shared if task in SPARSE_TASKS]
        # A score over fewer tasks is not comparable.
        complete = list(TASKS) if len(results) == len(TASKS) else []
        estimates = [
            (compute_iqm, get_scores(results, complete)),
            (
                compute_improvement,
                get_scores(reference_results, shared) + get_scores(results, shared),
            ),
            (
                compute_frame_ratio,
                get_frames(reference_results, sparse) + get_frames(results, sparse),
            ),
        ]
        cells = [format_estimate(statistic, x) if x else "" for statistic, x in estimates]
        rows.append([variant.label, str(len(results)), *cells])
    comparisons = [f"P(`{reference}` is better)", f"Frames of `{reference}`, relative"]
    return format_rows(["Method", "Tasks", "Suite score", *comparisons], rows)


def format_table(methods: dict[str, Results]) -> str:
    rows = ([task, *(format_cell(x.get(task)) for x in methods.values())] for task in TASKS)
    return format_rows(["Task", *methods], (row for row in rows if any(row[1:])))


def format_cell(records: list[Record] | None) -> str:
    """The mean score, how many runs solve the task and, if most do, the median frames."""
    if records is None:
        return ""
    frames = np.array([record.solved_at or np.inf for record in records])
    cell = f"{np.mean([record.score for record in records]):.2f}"
    if solved_count := np.isfinite(frames).sum():
        median = f", {np.median(frames) / 1000:.0f}k" if np.isfinite(np.median(frames)) else ""
        cell += f" ({solved_count}/{len(records)}{median})"
    return cell


def draw_curves(methods: dict[str, Results], path: Path) -> None:
    """Draws each method's mean normalised curve, and the standard error over seeds."""
    names = [name for name in TASKS if any(name in results for results in methods.values())]
    row_count, labels = -(-len(names) // 4), list(methods)
    figure, handles = Figure((12, 0.4 + 2.4 * row_count), layout="constrained"), {}
    for position, name in enumerate(names, 1):
        panel, task = figure.add_subplot(row_count, 4, position), TASKS[name]
        frames = (np.arange(CURVE_LENGTH) + 0.5) * task.frames / CURVE_LENGTH / 1000
        for index, label in enumerate(labels):
            if curves := [record.normalize_curve() for record in methods[label].get(name, [])]:
                mean, error = np.mean(curves, 0), stats.sem(curves, 0)
                (handles[label],) = panel.plot(frames, mean, f"C{index}")
                panel.fill_between(frames, mean - error, mean + error, color=f"C{index}", alpha=0.2)
        panel.set(title=name, xlabel="thousand frames", ylabel="score", ylim=(-0.03, 1.03))
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=8, frameon=False)
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    args = tyro.cli(Args)
    for given, known in ((args.methods, METHODS), (args.tasks, TASKS)):
        if unknown := set(given) - set(known):
            sys.exit(f"{sorted(unknown)} is not among {list(known)}.")
    stored = {key: x for key, x in read_records(args.results).items() if x.task in args.tasks}
    if not (complete := collect_results(stored, args.methods)):
        sys.exit("No method has all of its runs on any task. Run both stages of sweep.py.")
    draw_curves(best := select_best_scales(complete), args.figure)
    print(format_summary(complete, args.methods[0]), format_table(best), sep="\n\n")
