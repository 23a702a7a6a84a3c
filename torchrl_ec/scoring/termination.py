"""Detects that a task can end an episode early without any reward, as by a fall or a trap."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import Any

import torch

_RECENT_EPISODES, _KEPT_EPISODES = 32, 256


class EarlyTerminations:
    """Counts the unrewarded episodes that are shorter than the longest recent episode.

    It compares lengths, because many envs also report their time limit as a termination.

    Attributes:
        rate: their fraction of the last 32 episodes, as of the last :meth:`update_rate`.
    """

    def __init__(
        self,
        lengths: Iterable[float] = (),
        unrewarded_lengths: Iterable[float] = (),
        rate: float = 0,
    ) -> None:
        self._lengths = deque(lengths, _KEPT_EPISODES)
        self._unrewarded_lengths = deque(unrewarded_lengths, _RECENT_EPISODES)
        self.rate = rate

    def get_arguments(self) -> dict[str, Any]:
        """Returns the constructor's arguments for a copy, in JSON types."""
        return {
            "lengths": list(self._lengths),
            "unrewarded_lengths": list(self._unrewarded_lengths),
            "rate": self.rate,
        }

    def record_episodes(self, returns: torch.Tensor, lengths: torch.Tensor) -> None:
        self._lengths.extend(lengths.tolist())
        self._unrewarded_lengths.extend(lengths.where(returns == 0, torch.inf).tolist())

    def update_rate(self) -> None:
        longest = max(self._lengths, default=0)
        self.rate = sum(x < longest for x in self._unrewarded_lengths) / _RECENT_EPISODES
