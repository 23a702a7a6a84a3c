"""First-person procedural mazes on the ViZDoom engine, in place of the paper's DMLab tasks."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np
import vizdoom

from torchrl_ec._checks import check_choice, check_count, check_range
from torchrl_ec.envs._engine import DoomSimulator
from torchrl_ec.envs._wad import Layout, build_wad, get_tile_center

Variant = Literal["sparse", "very-sparse", "doors", "no-reward", "no-reward-fire", "dense"]
VARIANTS = ("sparse", "very-sparse", "doors", "no-reward", "no-reward-fire", "dense")
# With a smaller radius, the engine would let the player pick the goal's marker up.
_GOAL_RADIUS = 64


class Maze(DoomSimulator):
    """A new maze in each episode. Episodes have a fixed length.

    Reaching the green armour gives 1, and puts the player back at a new start.

    Args:
        variant: ``"sparse"`` starts anywhere but beside the goal, and ``"very-sparse"`` in the
            part of the maze farthest from it. ``"doors"`` is ``"sparse"`` with doors in half the
            passages. ``"no-reward"`` has no goal, and ``"no-reward-fire"`` adds a pistol to it.
            ``"dense"`` has no goal, and gives 1 for each of the flasks on half the tiles.
        size: junctions along each side, from 2 to 32.
        held_out: draw from the mazes for evaluation, whose random stream training never uses.
        resolution: height and width of the observation.
        max_steps: the length of an episode. A step is four engine tics.
    """

    def __init__(
        self,
        variant: Variant = "sparse",
        *,
        size: int = 5,
        held_out: bool = False,
        resolution: tuple[int, int] = (30, 40),
        max_steps: int = 450,
    ) -> None:
        check_choice("variant", variant, VARIANTS)
        check_count("size", size, 2)
        check_range("size", size, 2, 32)
        super().__init__(resolution, fire=variant == "no-reward-fire")
        self.variant, self.size, self.held_out, self.max_steps = variant, size, held_out, max_steps
        self.metadata = {"score": "cells" if "no-reward" in variant else "return"}
        # The engine reads this file anew for each episode.
        self.game.set_doom_map("file:maze.wad")

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        rng = np.random.default_rng([int(self.np_random.integers(2**63)), int(self.held_out)])
        self.layout = layout = Layout.generate(self.size, rng)
        junctions = layout.tiles[: self.size**2]
        self.goal, self._starts, pickups, doors = None, junctions, [], []
        if self.variant in ("sparse", "very-sparse", "doors"):
            self.goal = junctions[rng.integers(len(junctions))]
            distance = layout.compute_distances(self.goal)
            nearest = 0.75 * max(distance.values()) if self.variant == "very-sparse" else 4
            self._starts = [tile for tile in junctions if distance[tile] >= nearest]
        if self.variant == "doors":
            doors = [tile for tile in layout.passages if rng.random() < 0.5]
        if self.variant == "dense":
            pickups = layout.passages
        wad = build_wad(layout, rng, goal=self.goal, pickups=pickups, doors=doors)
        (self.directory / "maze.wad").write_bytes(wad)
        self.start_episode()
        self.steps = self._items = 0
        self._spawn_player()
        return self.pixels, self.get_info()

    def _spawn_player(self) -> None:
        start = self._starts[self.np_random.integers(len(self._starts))]
        self.move_player(*get_tile_center(start), self.np_random.uniform(0, 360))
        self.update_observation()

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.apply_action(action)
        self.steps += 1
        self.update_observation()
        items = int(self.game.get_game_variable(vizdoom.GameVariable.ITEMCOUNT))
        reward, self._items = items - self._items, items
        if (
            self.goal is not None
            and math.dist(self.position, get_tile_center(self.goal)) < _GOAL_RADIUS
        ):
            reward = 1
            self._spawn_player()
        truncated = self.steps >= self.max_steps
        return self.pixels, float(reward), False, truncated, self.get_info(success=reward > 0)
