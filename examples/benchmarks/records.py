"""The stored result of each benchmark run, and the selection of each method's scale."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
from suite import ALL_TASKS, METHODS, TUNING_SEEDS

RESULTS_PATH = Path(__file__).with_name("results.jsonl")
CURVE_LENGTH = 20
Key = tuple[str, str, float | None, int]


@dataclass(frozen=True)
class Record:
    """One run. ``curve`` holds the mean of the task's metric in each twentieth of the budget."""

    task: str
    method: str
    alpha: float | None
    seed: int
    commit: str
    seconds: int
    solved_at: int | None
    curve: list[float]

    @property
    def key(self) -> Key:
        return self.task, self.method, self.alpha, self.seed

    def normalize_curve(self) -> np.ndarray:
        task = ALL_TASKS[self.task]
        low, high = task.bounds
        curve = ((np.array(self.curve) - low) / (high - low)).clip(0, 1)
        if task.stops_when_solved and self.solved_at is not None:
            curve[np.arange(CURVE_LENGTH) * task.frames / CURVE_LENGTH >= self.solved_at] = 1
        return curve

    @property
    def score(self) -> float:
        return float(self.normalize_curve().mean())


def compute_curve(task_name: str, rows: list[dict[str, float]]) -> list[float]:
    """Resamples a run's log. Until an episode has ended, the metric is at its lower bound."""
    task = ALL_TASKS[task_name]
    values = [row.get(task.metric, task.bounds[0]) for row in rows]
    frames = np.linspace(0, task.frames, 50 * CURVE_LENGTH)
    samples = np.interp(frames, [row["frames"] for row in rows], values, left=task.bounds[0])
    return samples.reshape(CURVE_LENGTH, -1).mean(1).round(3).tolist()


def read_records(path: Path) -> dict[Key, Record]:
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return {record.key: record for record in (Record(**json.loads(line)) for line in lines)}


def append_record(path: Path, record: Record) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(asdict(record), separators=(",", ":")) + "\n")


def get_tasks(method: str, tasks: Iterable[str]) -> list[str]:
    return [t for t in tasks if method != "oracle" or ALL_TASKS[t].oracle_options is not None]


def get_tuning_task(task: str) -> str:
    return ALL_TASKS[task].tuning_task or task


def select_scale(records: dict[Key, Record], method: str, tasks: Iterable[str]) -> float | None:
    """The scale with the best mean tuning score over ``tasks``. Ties go to the smallest.

    Raises:
        LookupError: if a tuning run is missing.
    """
    scales, scores = METHODS[method].scales, defaultdict(list)
    if len(scales) == 1:
        return scales[0]
    for key in (
        (t, method, a, s) for t in get_tasks(method, tasks) for a in scales for s in TUNING_SEEDS
    ):
        if key not in records:
            raise LookupError(f"The tuning run {key} is missing. Run sweep.py --stage tune first.")
        scores[key[2]].append(records[key].score)
    return max(scales, key=lambda scale: fmean(scores[scale]))
