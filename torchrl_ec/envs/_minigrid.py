"""Adapts MiniGrid and BabyAI levels: numeric observations, a position and an observation cache."""

from __future__ import annotations

import functools
import itertools
import zlib
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from minigrid.core.mission import MissionSpace
from minigrid.core.world_object import Wall
from minigrid.minigrid_env import MiniGridEnv

MISSION_FEATURE_COUNT = 256


@functools.lru_cache(maxsize=4096)
def encode_mission(mission: str) -> np.ndarray:
    """Counts hashed words and word pairs. The pairs associate a colour with its object."""
    words = mission.split()
    terms = [*words, *map(" ".join, itertools.pairwise(words))]
    indices = [zlib.crc32(term.encode()) % MISSION_FEATURE_COUNT for term in terms]
    return np.bincount(indices, minlength=MISSION_FEATURE_COUNT).astype(np.float32)


class ObservationCache:
    """Memoises ``level.gen_obs()`` by the agent's pose, until any object moves or changes."""

    def __init__(self, level: MiniGridEnv) -> None:
        self.level = level
        self._cells: list[Any] = []
        self._objects: list[Any] = []
        self._encodings: list[tuple[int, int, int]] = []
        self._images: dict[tuple[Any, ...], np.ndarray] = {}

    def __call__(self) -> dict[str, Any]:
        level = self.level
        if level.grid.grid != self._cells or self._encode_objects() != self._encodings:
            self._cells = level.grid.grid.copy()
            self._objects = [cell for cell in self._cells if cell and type(cell) is not Wall]
            self._encodings = self._encode_objects()
            self._images.clear()
        key = (*level.agent_pos, level.agent_dir, level.carrying and level.carrying.encode())
        if (image := self._images.get(key)) is None:
            image = self._images[key] = type(level).gen_obs(level)["image"]
        return {"image": image, "direction": level.agent_dir, "mission": level.mission}

    def _encode_objects(self) -> list[tuple[int, int, int]]:
        return [cell.encode() for cell in self._objects]


class MiniGridAdapter(gymnasium.Wrapper):
    """Observes the view as ``"observation"`` and, if it varies, the encoded ``"mission"``."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._level = level = env.unwrapped
        # An overridden gen_obs() may depend on state that is not in the cache key.
        if type(level).gen_obs is MiniGridEnv.gen_obs:
            level.gen_obs = ObservationCache(level)
        mission_space = env.observation_space["mission"]
        self._has_variable_mission = type(mission_space) is not MissionSpace or bool(
            mission_space.ordered_placeholders
        )
        entries = {"observation": env.observation_space["image"]}
        if self._has_variable_mission:
            entries["mission"] = spaces.Box(0, np.inf, (MISSION_FEATURE_COUNT,), np.float32)
        self.observation_space = spaces.Dict(list(entries.items()))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._convert_observation(observation), {**info, "position": self._level.agent_pos}

    def step(self, action: int) -> tuple[dict[str, np.ndarray], float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        info["position"] = self._level.agent_pos
        return self._convert_observation(observation), reward, terminated, truncated, info

    def _convert_observation(self, observation: dict[str, Any]) -> dict[str, np.ndarray]:
        entries = {"observation": observation["image"]}
        if self._has_variable_mission:
            entries["mission"] = encode_mission(observation["mission"])
        return entries
