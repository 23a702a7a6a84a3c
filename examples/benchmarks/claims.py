"""Prints the final performance of each method on the paper's experiments, from stored results."""

from __future__ import annotations

import contextlib
import itertools
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tyro
from records import RESULTS_PATH, Key, Record, get_tuning_task, read_records, select_scale
from report import format_estimate, format_rows
from suite import METHODS, PAPER_SEEDS, PAPER_TASKS


@dataclass
class Args:
    """Prints the final performance of each method on the paper's experiments."""

    results: Path = RESULTS_PATH


def collect_rows(records: dict[Key, Record]) -> list[list[str]]:
    """One row for each task and method that has all of its runs."""
    rows = []
    for task, method in itertools.product(PAPER_TASKS, METHODS):
        with contextlib.suppress(LookupError):
            scale = select_scale(records, method, [get_tuning_task(task)])
            values = np.array([records[task, method, scale, s].curve[-1] for s in PAPER_SEEDS])
            seeds = ", ".join(f"{value:.1f}" for value in values)
            rows.append([task, method, format_estimate(np.mean, [values]), seeds])
    return rows


if __name__ == "__main__":
    if not (table := collect_rows(read_records(tyro.cli(Args).results))):
        sys.exit(f"No method has all of its runs on any of {list(PAPER_TASKS)}. Run sweep.py.")
    print(format_rows(["Task", "Method", "Mean", "By seed"], table))
