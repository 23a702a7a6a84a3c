"""Episode statistics of a run: the contents of log.csv, coverage.json and summary.json."""

from __future__ import annotations

import json
from collections import Counter
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from tensordict import TensorDictBase

from torchrl_ec.runs import files

WINDOW_SIZE, SUCCESS_COUNT_TO_SOLVE = 50, 45
# The keys under "info" and their log columns. "cells" is last because it is optional.
_COLUMNS = {
    "task_return": "task_return",
    "success": "success_rate",
    "score": "score",
    "cells": "cells",
}
_FRAMES_PER_COVERAGE_PERIOD = 16_384
_STATE_ATTRIBUTES = ("frames", "seconds", "solved_at", "rows", "episodes", "coverage")


class RunLog:
    """Accumulates the episodes of a ``torchrl_ec.envs`` task.

    Args:
        reward_threshold: the mean return over 50 episodes that solves the task. With None, the
            task is solved by 45 successes in 50 episodes.

    Attributes:
        frames: the frame count, including pre-training.
        seconds: the training time.
        solved_at: the first frame count at which the task was solved, or None.
        rows: one dictionary of metrics per batch.
    """

    def __init__(self, reward_threshold: float | None = None) -> None:
        self.reward_threshold = reward_threshold
        self.frames = 0
        self.seconds = 0.0
        self.solved_at: int | None = None
        self.rows: list[dict[str, float]] = []
        self.episodes: list[list[float]] = []
        self.coverage: list[dict[str, Any]] = []

    def add_batch(self, batch: TensorDictBase, metrics: dict[str, float]) -> dict[str, float]:
        """Adds a batch of shape ``[envs, time]``, and returns its row of the log."""
        info, done = batch["next", "info"].cpu(), batch["next", "done"].squeeze(-1).cpu()
        values = torch.stack([info[key] for key in _COLUMNS if key in info], -1)
        for time_index, env_index in done.T.nonzero().tolist():
            episode = values[env_index, time_index].tolist()
            self.episodes = [*self.episodes[1 - WINDOW_SIZE :], episode]
            if self.solved_at is None and self._is_solved():
                self.solved_at = self.frames + (time_index + 1) * len(done)
        if "position" in info:
            self._count_visits(info["position"])
        self.frames += batch.numel()
        row = {"frames": self.frames, "seconds": self.seconds, **self.compute_means(), **metrics}
        self.rows.append(row)
        return row

    def compute_means(self) -> dict[str, float]:
        """Returns the means over the last 50 episodes, or nothing before the first one ends."""
        means = map(fmean, zip(*self.episodes, strict=False))
        return dict(zip(_COLUMNS.values(), means, strict=False))

    def _is_solved(self) -> bool:
        if len(self.episodes) < WINDOW_SIZE:
            return False
        means = self.compute_means()
        if self.reward_threshold is not None:
            return means["task_return"] >= self.reward_threshold
        return round(means["success_rate"] * WINDOW_SIZE) >= SUCCESS_COUNT_TO_SOLVE

    def _count_visits(self, position: torch.Tensor) -> None:
        periods = self.coverage
        if not periods or self.frames - periods[-1]["frames"] >= _FRAMES_PER_COVERAGE_PERIOD:
            periods.append({"frames": self.frames, "visits": Counter()})
        cells = position.flatten(0, -2).floor().long().tolist()
        periods[-1]["visits"].update(f"{x},{y}" for x, y in cells)

    def write_files(self, run_directory: Path, **summary: Any) -> None:
        """Writes ``log.csv``, ``summary.json`` and, if there are positions, ``coverage.json``."""
        files.write_log(run_directory, self.rows)
        if self.coverage:
            files.write_text(run_directory / "coverage.json", json.dumps(self.coverage))
        totals = {"frames": self.frames, "seconds": self.seconds, "solved_at": self.solved_at}
        content = {**totals, "success_rate": 0.0, **self.compute_means(), **summary}
        files.write_json(run_directory / "summary.json", content)

    def state_dict(self) -> dict[str, Any]:
        return {"json": json.dumps({name: getattr(self, name) for name in _STATE_ATTRIBUTES})}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state = json.loads(state_dict["json"])
        for name in _STATE_ATTRIBUTES:
            setattr(self, name, state[name])
        for period in self.coverage:
            period["visits"] = Counter(period["visits"])
