"""ViZDoom's MyWayHome, with the three starts of Pathak et al. (2017)."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal

import numpy as np
import vizdoom

from torchrl_ec._checks import check_choice
from torchrl_ec.envs._engine import DoomSimulator

# x, y, and the range of the angle. The dense variant keeps the map's own 17 starts.
_STARTS = {
    "dense": None,
    "sparse": (240, -176, (0.0, 3.6)),
    "very-sparse": (544, -672, (176.4, 183.6)),
}


class MyWayHome(DoomSimulator):
    """One MyWayHome maze: +1 at the goal, which ends the episode, and nothing else.

    Args:
        variant: where episodes start.
        resolution: height and width of the observation.
        max_steps: steps before truncation. A step is four engine tics.
    """

    def __init__(
        self,
        variant: Literal["dense", "sparse", "very-sparse"] = "very-sparse",
        *,
        resolution: tuple[int, int] = (30, 40),
        max_steps: int = 525,
    ) -> None:
        check_choice("variant", variant, _STARTS)
        super().__init__(resolution)
        self.start = _STARTS[variant]
        self.max_steps = max_steps
        self.game.set_doom_scenario_path(str(Path(vizdoom.scenarios_path) / "my_way_home.wad"))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.start_episode()
        if self.start is not None:
            x, y, angles = self.start
            self.move_player(x, y, self.np_random.uniform(*angles))
        self.steps = 0
        self.update_observation()
        return self.pixels, self.get_info()

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        # The reward comes a tic before the engine ends the episode, so it marks the win.
        won = self.apply_action(action) > 0
        self.steps += 1
        self.update_observation()
        truncated = not won and self.steps >= self.max_steps
        return self.pixels, float(won), won, truncated, self.get_info(success=won)
