"""A point mass in a maze, with a reward only at the goal."""

from __future__ import annotations

import math
from typing import Any, Literal

import gymnasium
import numpy as np

from torchrl_ec._checks import check_choice

_LAYOUT = (
    "#######",
    "#S..#G#",
    "###.#.#",
    "#...#.#",
    "#.###.#",
    "#.....#",
    "#######",
)
_START = 1.5, 1.5
_COLOURS, _CELL_PIXELS = {"#": (70, 70, 70), ".": (240, 240, 240), "G": (60, 170, 80)}, 20
# The speed approaches 0.3 cells per step.
_DAMPING, _ACCELERATION = 0.8, 0.06
_DRIFT_FEATURE_COUNT, _DRIFT_CORRELATION = 8, 0.99


class PointMaze(gymnasium.Env):
    """The observation is the position and the velocity, and the action is the acceleration.

    The goal is 16 cells from the start. It gives a reward of 1, and ends the episode.

    Args:
        variant: ``"maze-drift"`` appends 8 features that follow a random process of their own.
        max_steps: steps before truncation.
    """

    render_mode = "rgb_array"

    def __init__(
        self, variant: Literal["maze", "maze-drift"] = "maze", *, max_steps: int = 300
    ) -> None:
        check_choice("variant", variant, ("maze", "maze-drift"))
        self.max_steps = max_steps
        self._drift_count = _DRIFT_FEATURE_COUNT if variant == "maze-drift" else 0
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (4 + self._drift_count,))
        self.action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._position = (_START + self.np_random.uniform(-0.25, 0.25, 2)).tolist()
        self._velocity, self._step_count = [0.0, 0.0], 0
        self._drift = self.np_random.standard_normal(self._drift_count)
        return self._create_observation(), {"position": (*self._position,)}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        # The axes move in turn, so the mass slides along a wall.
        for axis, force in enumerate(action.tolist()):
            previous = self._position[axis]
            self._velocity[axis] = _DAMPING * self._velocity[axis] + _ACCELERATION * force
            self._position[axis] += self._velocity[axis]
            if self._get_cell() == "#":
                self._position[axis], self._velocity[axis] = previous, 0.0
        if self._drift_count:
            noise = self.np_random.normal(
                0, math.sqrt(1 - _DRIFT_CORRELATION**2), self._drift_count
            )
            self._drift = _DRIFT_CORRELATION * self._drift + noise
        self._step_count += 1
        is_success = self._get_cell() == "G"
        is_truncated = not is_success and self._step_count >= self.max_steps
        info = {"position": (*self._position,), "success": is_success}
        return self._create_observation(), float(is_success), is_success, is_truncated, info

    def render(self) -> np.ndarray:
        """Returns an RGB image of the maze, the goal and the mass."""
        image = np.array(
            [[_COLOURS.get(x, _COLOURS["."]) for x in row] for row in _LAYOUT], np.uint8
        )
        image = image.repeat(_CELL_PIXELS, 0).repeat(_CELL_PIXELS, 1)
        x, y = (int(value * _CELL_PIXELS) for value in self._position)
        image[y - 3 : y + 3, x - 3 : x + 3] = 200, 40, 40
        return image

    def _get_cell(self) -> str:
        return _LAYOUT[int(self._position[1])][int(self._position[0])]

    def _create_observation(self) -> np.ndarray:
        return np.array([*self._position, *self._velocity, *self._drift.tolist()], np.float32)
