"""Tracks an episode's task metrics, independently of any bonus."""

from __future__ import annotations

import math
from typing import Any

import gymnasium

METRIC_NAMES = ("task_return", "success", "score", "cells")


def parse_position(value: Any) -> tuple[float, float] | None:
    """Returns the first two coordinates of ``value``, or None unless both are finite numbers."""
    try:
        x, y = float(value[0]), float(value[1])
    except (TypeError, ValueError, LookupError):
        return None
    return (x, y) if math.isfinite(x + y) and not isinstance(value, str) else None


class Scoreboard(gymnasium.Wrapper):
    """Tracks the return, the visited cells and the success of the current episode.

    A simulator may report ``"position"`` (x and y, in cells) and ``"success"`` in its info. The
    score is the return, or the cell count if the simulator's metadata has ``"score": "cells"``.
    If no success is reported, an episode succeeds if its return reaches the env's registered
    reward threshold or, without a threshold, if it terminates on a positive reward.

    Attributes:
        position: the last position reported in this episode, or None.
        reward_threshold: the env's registered reward threshold, or None.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        spec = self.unwrapped.spec
        self.reward_threshold: float | None = None if spec is None else spec.reward_threshold
        self._scores_cells = self.metadata.get("score") == "cells"

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self.position: tuple[float, float] | None = None
        self._return = 0.0
        self._is_success = False
        self._cells: set[tuple[int, int]] = set()
        self._record_position(info)
        return observation, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        reward = float(reward)
        self._return += reward
        self._record_position(info)
        success = info.get("success", info.get("is_success"))
        if success is None and (terminated or truncated):
            threshold = self.reward_threshold
            success = terminated and reward > 0 if threshold is None else self._return >= threshold
        self._is_success = self._is_success or bool(success)
        return observation, reward, terminated, truncated, info

    def get_metrics(self) -> tuple[float, ...]:
        """Returns the values of ``METRIC_NAMES``, then the position's x and y."""
        score = len(self._cells) if self._scores_cells else self._return
        return self._return, self._is_success, score, len(self._cells), *(self.position or (0, 0))

    def _record_position(self, info: dict[str, Any]) -> None:
        if "position" in info and (position := parse_position(info["position"])):
            self.position = position
            self._cells.add((math.floor(position[0]), math.floor(position[1])))
