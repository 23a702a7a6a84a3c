"""The default bonus: the distance from the episode's memory, times the rarity over all episodes."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase
from torch import nn

from torchrl_ec.data.records import Records
from torchrl_ec.data.segment import Segment
from torchrl_ec.networks import ReachabilityNetwork
from torchrl_ec.scoring.history import History
from torchrl_ec.scoring.scorer import Scores
from torchrl_ec.scoring.strided_memory import StridedMemory
from torchrl_ec.scoring.termination import EarlyTerminations

# A segment is scored in blocks of steps, so that the time is linear in its length.
_MAX_BLOCK_STEPS, _MAX_BLOCK_CELLS = 64, 2**16
_STATISTICS_RATE = 0.5
_MAX_BONUS = 10
# The mean bonus if all episodes end early. At a mean of 0, ending one would cost the agent nothing.
_SURVIVAL_BONUS = 0.5
# Rounding removes the floating-point differences between batch shapes.
_BONUS_RESOLUTION = 1 / 16


class DistanceRule(nn.Module):
    """Scores frames by their embedding distances, and standardises the result.

    Attributes:
        mean: the value that is standardised to 0. It is the recent mean of the bonus, or less
            while episodes end early without a reward.
        std: its recent standard deviation, or 0 before the first measurement.
    """

    def __init__(self, capacity: int, lifelong: bool, seed: int) -> None:
        super().__init__()
        self.capacity, self.lifelong = capacity, lifelong
        self.history, self.generator = History(), torch.Generator().manual_seed(seed)
        self.mean, self.std = nn.Buffer(torch.tensor(0.0)), nn.Buffer(torch.tensor(0.0))
        self.terminations, self._records = EarlyTerminations(), Records()

    def create_state(
        self, network: ReachabilityNetwork, frames: list[torch.Tensor], keeps_frames: bool
    ) -> TensorDictBase:
        embedding = network.embed(*(x[:1] for x in frames))[0].float().to(frames[0].device)
        examples = [x[0] for x in frames] if keeps_frames else []
        return StridedMemory.create_state(self.capacity, embedding, examples, len(frames[0]))

    def open_memory(self, state: TensorDictBase) -> StridedMemory:
        return StridedMemory(state)

    def embed_memory(
        self, network: ReachabilityNetwork, memory: StridedMemory, mask: torch.Tensor
    ) -> None:
        memory.embed_again(network.embed_in_chunks, mask)

    def score_segment(
        self,
        network: ReachabilityNetwork,
        memory: StridedMemory,
        segment: Segment,
        embeddings: torch.Tensor,
    ) -> Scores:
        tensors = embeddings.float(), segment.is_first, segment.is_valid, *segment.observations
        step_count = max(1, min(_MAX_BLOCK_STEPS, _MAX_BLOCK_CELLS // len(embeddings)))
        if (block_count := round(embeddings.shape[1] / step_count)) > 1:
            blocks = zip(*(x.tensor_split(block_count, 1) for x in tensors), strict=True)
            results = zip(*(self._score_block(memory, *block) for block in blocks), strict=True)
            distance, is_inserted, rarity = (torch.cat(parts, 1) for parts in results)
        else:
            distance, is_inserted, rarity = self._score_block(memory, *tensors)
        bonus = (distance * rarity).sub_(self.mean).div_(self.std + (self.std == 0))
        bonus = bonus.clamp_(-_MAX_BONUS, _MAX_BONUS).div_(_BONUS_RESOLUTION).round_()
        return Scores(
            bonus.mul_(_BONUS_RESOLUTION),
            metrics={"insertion_rate": is_inserted},
            details={"distance": distance, "rarity": rarity, "inserted": is_inserted},
        )

    def _score_block(
        self,
        memory: StridedMemory,
        embeddings: torch.Tensor,
        is_first: torch.Tensor,
        is_valid: torch.Tensor,
        *frames: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        recall = memory.recall_and_store(embeddings, frames, is_first, is_valid)
        if not self.lifelong:
            return *recall, torch.ones_like(recall.distance)
        return *recall, self.history.compute_rarity(embeddings.flatten(0, 1)).view_as(is_valid)

    def record_scores(self, segment: Segment, scores: Scores) -> bool:
        """Records the scores of a segment. Returns whether an update is due."""
        distance, rarity = scores.details["distance"], scores.details["rarity"]
        return self._records.append(distance, rarity, segment.is_valid, segment.is_first)

    def update_statistics(self, memory: StridedMemory, *, is_ready: bool) -> None:
        """Updates the standardisation and the history's frames from the recorded segments.

        Until the network ``is_ready``, its distances change too quickly for a running average.
        """
        if not self._records:
            return
        distance, rarity, is_valid, is_first = self._records.pop_flattened()
        if len(bonus := (distance * rarity)[is_valid & ~is_first]) > 1:
            has_estimate = (self.std > 0) & is_ready
            rate = torch.where(has_estimate, _STATISTICS_RATE, 1)
            bonus, rate = bonus.to(self.mean), rate.to(self.mean)
            self.mean.add_(self.std, alpha=_SURVIVAL_BONUS * self.terminations.rate)
            # An outlier must not inflate the standard deviation.
            limit = torch.where(has_estimate, self.mean + _MAX_BONUS * self.std, torch.inf)
            bonus = bonus.minimum(limit)
            self.mean.lerp_(bonus.mean(), rate)
            self.std.lerp_((bonus - self.mean).square().mean().sqrt(), rate)
            self.terminations.update_rate()
            self.mean.sub_(self.std, alpha=_SURVIVAL_BONUS * self.terminations.rate)
        if self.lifelong:
            self.history.add_frames(memory, self.generator)
