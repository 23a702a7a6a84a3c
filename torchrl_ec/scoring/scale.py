"""The scale of the bonus under ``alpha="auto"``."""

from __future__ import annotations

import math

import torch
from torch import nn

DEFAULT_SCALE = 0.01
_COST_FRACTION, _COST_NOISE_FRACTION, _GOAL_FRACTION = 0.1, 0.5, 0.015
# Positive rewards are goals if at most this fraction of the steps has one.
_MAX_GOAL_RATE = 0.1
_BASELINE_EPISODES, _RECENT_EPISODES, _KEPT_EPISODES = 16, 32, 256
# The bonus still leads to a sparse goal after the first successes, so there it declines slowly.
_GOAL_PROGRESS_EXPONENT, _PROGRESS_EXPONENT, _MIN_PROGRESS_FACTOR = 1, 3, 0.03


def accumulate_returns(
    rewards: torch.Tensor, is_first: torch.Tensor, carry: torch.Tensor
) -> torch.Tensor:
    """Returns the return before each cell ``[streams, time]``, and updates ``carry`` in place.

    At a first observation, that is the return of the preceding episode.
    """
    if rewards.shape[1] == 1:
        before = carry.clone()
        carry.add_(rewards).masked_fill_(is_first, 0)
        return before
    totals = rewards.double().cumsum(1)
    times = torch.arange(1, rewards.shape[1] + 1, device=rewards.device)
    origins = torch.cat([-carry, totals], 1).gather(1, (times * is_first).cummax(1).values)
    returns = torch.cat([carry, (totals - origins).float()], 1)
    carry.copy_(returns[:, -1:])
    return returns[:, :-1]


class AutoScale(nn.Module):
    """Derives the scale from the task's rewards, and reduces it as the task's return improves.

    Attributes:
        value: the current scale.
        base: the scale before that reduction, or 0 until the task has given a reward.
        goal_statistics: the number of sparse positive rewards, and the sum of their logarithms.
        episode_count: the number of finished episodes.
        baseline: the median return of the first ones.
        returns: the returns of the last ones.
    """

    def __init__(self) -> None:
        super().__init__()
        self.value = nn.Buffer(torch.tensor(DEFAULT_SCALE))
        self.base = nn.Buffer(torch.tensor(0.0))
        self.goal_statistics = nn.Buffer(torch.zeros(2))
        self.episode_count, self.baseline = nn.Buffer(torch.tensor(0)), nn.Buffer(torch.tensor(0.0))
        self.returns = nn.Buffer(torch.zeros(_KEPT_EPISODES))

    def update(self, rewards: torch.Tensor, is_step: torch.Tensor, returns: torch.Tensor) -> None:
        """Takes recent rewards, which of them are not of a last step, and the finished returns."""
        self._record_returns(returns.to(self.returns))
        rewards = rewards.nan_to_num(0, 0, 0)
        if len(step_rewards := rewards[is_step]) < 2:
            return
        is_dense = bool((step_rewards > 0).float().mean() > _MAX_GOAL_RATE)
        if not is_dense and len(goals := rewards[rewards > 0]):
            self.goal_statistics[0] += len(goals)
            self.goal_statistics[1] += float(goals.log().sum())
        count, log_sum = self.goal_statistics.tolist()
        scale = _GOAL_FRACTION * math.exp(log_sum / count) if count else DEFAULT_SCALE
        if not is_dense:
            costs = (-step_rewards).clamp(min=0)
            # The median of the differences measures a cost that varies with each action.
            noise = float(costs.diff().abs().median())
            scale = max(scale, _COST_FRACTION * float(costs.median()), _COST_NOISE_FRACTION * noise)
        if self.base or rewards.any():
            self.base.fill_(scale)
        factor = (1 - self.compute_progress()) ** (
            _GOAL_PROGRESS_EXPONENT if count else _PROGRESS_EXPONENT
        )
        self.value.fill_(scale * max(factor, _MIN_PROGRESS_FACTOR))

    def _record_returns(self, returns: torch.Tensor) -> None:
        self.returns.copy_(torch.cat([self.returns, returns])[-_KEPT_EPISODES:])
        count = int(self.episode_count) + len(returns)
        if self.episode_count < _BASELINE_EPISODES <= count:
            self.baseline.copy_(self.returns[-count:].median())
        self.episode_count.fill_(count)

    def compute_progress(self) -> float:
        """Where the recent mean return lies, from the baseline (0) to the best recent one (1)."""
        count = int(self.episode_count)
        gains = self.returns[-count:] - self.baseline
        # A smaller gain is the rounding error of a constant return.
        if count < _RECENT_EPISODES or gains.max() <= 1e-4 * self.baseline.abs():
            return 0.0
        return max(0.0, float(gains[-_RECENT_EPISODES:].mean() / gains.max()))
