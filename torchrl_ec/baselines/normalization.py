"""The running normalisations that the authors of the baselines apply to their bonuses."""

from __future__ import annotations

from typing import Literal

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn
from torchrl.data import TensorSpec

from torchrl_ec import Scorer, Scores, Segment
from torchrl_ec._checks import check_choice, check_count
from torchrl_ec.networks.link import LinkedModule

Normalization = Literal["standard", "return_std", "none"]
# The statistics of "standard" retain this fraction of their value over this number of frames.
_MOMENTUM, _MOMENTUM_FRAMES = 0.85, 2048
_DISCOUNT = 0.99


class NormalizedScorer(Scorer):
    """Normalises another scorer's bonus, with statistics that include the scored segment.

    Args:
        scorer: computes the raw bonus.
        normalization: ``"standard"`` subtracts the recent mean and divides by the recent standard
            deviation. ``"return_std"`` divides by the standard deviation, over all of training, of
            each stream's discounted sum of bonuses. ``"none"`` leaves the bonus unchanged.
        warmup: the bonus is 0 until this number of frames has been trained on.
    """

    statistics: torch.Tensor

    def __init__(self, scorer: Scorer, normalization: Normalization, warmup: int = 0) -> None:
        super().__init__()
        check_choice("normalization", normalization, ("standard", "return_std", "none"))
        check_count("warmup", warmup, 0)
        self.scorer, self.normalization, self.warmup = scorer, normalization, warmup
        self.uses_actions, self.is_movable = scorer.uses_actions, scorer.is_movable
        # The number of frames, the mean and the variance.
        self.statistics = nn.Buffer(torch.zeros(3, dtype=torch.float64))

    def build(self, observation_specs: list[TensorSpec], action_spec: TensorSpec | None) -> None:
        self.scorer.build(observation_specs, action_spec)

    def get_followed_network(self) -> LinkedModule | None:
        return self.scorer.get_followed_network()

    def create_state(self, example: Segment) -> TensorDictBase:
        returns = torch.zeros_like(example.is_valid[:, 0], dtype=torch.float32)
        state = self.scorer.create_state(example)
        return TensorDict(inner=state, returns=returns, batch_size=len(returns))

    def score_segment(self, segment: Segment, state: TensorDictBase) -> Scores:
        bonus = self.scorer.score_segment(segment, state.get("inner")).bonus
        mask, samples = segment.is_valid & ~segment.is_first, bonus.clone()
        if self.normalization == "return_std":
            returns = state.get("returns")
            for column, is_scored in zip(samples.unbind(1), mask.unbind(1), strict=True):
                column.copy_(
                    returns.copy_((_DISCOUNT * returns + column).where(is_scored, returns))
                )
        count, mean, variance = self.statistics.to(bonus.device)
        is_ready, samples = count >= self.warmup, samples[mask].double()
        if len(samples):
            count, rate = count + len(samples), 1 - _MOMENTUM ** (len(samples) / _MOMENTUM_FRAMES)
            weight = (len(samples) / count).clamp(
                min=rate if self.normalization == "standard" else 0
            )
            spread = samples.var(correction=0) + (1 - weight) * (samples.mean() - mean).square()
            mean, variance = mean.lerp(samples.mean(), weight), variance.lerp(spread, weight)
        # They are kept only if the segment is also trained on.
        self._pending_statistics = torch.stack([count, mean, variance])
        if self.normalization != "none":
            bonus = bonus - mean if self.normalization == "standard" else bonus
            bonus = torch.where(variance == 0, 0, bonus * variance.rsqrt())
        return Scores(bonus * is_ready)

    def train_on_segment(self, segment: Segment, state: TensorDictBase) -> None:
        self.statistics.copy_(self._pending_statistics)
        self.scorer.train_on_segment(segment, state.get("inner"))
