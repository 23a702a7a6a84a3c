"""The paper's bonus, from the probabilities that a frame is near each slot of the memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase

from torchrl_ec._checks import check_choice, check_count, check_range
from torchrl_ec.data.segment import Segment, detect_changes
from torchrl_ec.networks import ReachabilityNetwork
from torchrl_ec.scoring.memory import REPLACEMENTS, EpisodicMemory, Replacement
from torchrl_ec.scoring.scorer import Scores


@dataclass(frozen=True)
class SimilaritySettings:
    """The options of the paper's bonus, ``alpha * (beta - c)``. The defaults are DMLab's.

    Attributes:
        rule: with ``"similarity"``, the paper's rule, ``c`` is the similarity to the memory. With
            ``"insertion"``, it is 0 for an observation that enters the memory, and 1 otherwise.
        beta: the offset of the bonus.
        aggregation: how the probabilities of being near each slot become one similarity.
        percentile: for ``aggregation="percentile"``, with linear interpolation.
        nth: for ``aggregation="nth_largest"``. With fewer entries, the smallest is taken.
        novelty_threshold: an observation enters the memory if its similarity is below this.
        replacement: which slot a full memory overwrites.
    """

    rule: Literal["similarity", "insertion"] = "similarity"
    beta: float = 0.5
    aggregation: Literal["percentile", "max", "nth_largest"] = "percentile"
    percentile: float = 90
    nth: int = 10
    novelty_threshold: float = 0.5
    replacement: Replacement = "random"

    def __post_init__(self) -> None:
        check_choice("rule", self.rule, ("insertion", "similarity"))
        check_choice("aggregation", self.aggregation, ("percentile", "max", "nth_largest"))
        check_choice("replacement", self.replacement, REPLACEMENTS)
        check_range("beta", self.beta)
        check_range("novelty_threshold", self.novelty_threshold, 0, 1)
        check_range("percentile", self.percentile, 0, 100)
        check_count("nth", self.nth)

    def aggregate_logits(self, logits: torch.Tensor, filled: torch.Tensor) -> torch.Tensor:
        """Aggregates logits ``[n, slots]`` into probabilities ``[n]``: 0 for an empty memory."""
        logits = torch.where(filled, logits, -torch.inf)
        if self.aggregation == "max":
            return logits.amax(-1).sigmoid()
        # The sigmoid keeps the order, so only the few largest logits need it.
        slots, last = logits.shape[-1], (filled.sum(-1, keepdim=True) - 1).clamp(min=0)
        if self.aggregation == "nth_largest":
            top = logits.topk(min(self.nth, slots)).values
            return top.gather(-1, last.clamp(max=self.nth - 1)).sigmoid().squeeze(-1)
        from_top = 1 - self.percentile / 100
        top = logits.topk(min(slots, int(from_top * slots) + 2)).values.sigmoid()
        rank = last.to(top.dtype) * from_top
        above = rank.long()
        below = torch.minimum(above + 1, last)
        return top.gather(-1, above).lerp(top.gather(-1, below), rank - above).squeeze(-1)


# The default for a network whose distances are not trained, or that has none.
INSERTION = SimilaritySettings("insertion", beta=1, aggregation="max", novelty_threshold=0.8)


class SimilarityMemory(NamedTuple):
    """The slots of each stream, and its last observation."""

    slots: EpisodicMemory
    latest: list[torch.Tensor]
    has_frames: bool


class SimilarityRule:
    """Queries and updates an :class:`EpisodicMemory`, one step after another."""

    def __init__(self, settings: SimilaritySettings, capacity: int, seed: int) -> None:
        self.settings = settings
        self._template = EpisodicMemory(capacity, replacement=settings.replacement, seed=seed)

    def create_state(
        self, network: ReachabilityNetwork, frames: list[torch.Tensor], keeps_frames: bool
    ) -> TensorDictBase:
        count, device = len(frames[0]), frames[0].device
        slot = network.prepare(network.embed(*(x[:1] for x in frames))).to(device)
        slots, mask = self._template.create_batch([count]), slot.new_zeros(count, dtype=torch.bool)
        slots.insert(slot.expand(count, -1), mask, attachments=frames if keeps_frames else ())
        latest = {str(index): x.clone() for index, x in enumerate(frames)}
        return TensorDict(slots=slots.get_tensors(), latest=latest, batch_size=count)

    def open_memory(self, state: TensorDictBase) -> SimilarityMemory:
        slots, tensors = self._template.create_batch(()), state.get("slots")
        slots.set_tensors(tensors)
        return SimilarityMemory(slots, [*state.get("latest").values()], "slots_1" in tensors)

    def embed_memory(
        self, network: ReachabilityNetwork, memory: SimilarityMemory, mask: torch.Tensor
    ) -> None:
        slots, latest, has_frames = memory
        mask = mask & (slots.size > 0)
        if not has_frames:
            slots.clear(mask)
        elif mask.any():
            slots.rewrite(network.prepare(network.embed_in_chunks(*slots.attachments())))
        if self.settings.rule == "insertion" or not has_frames:
            # If the current state is novel to the new weights, it is inserted without a bonus.
            self._query_and_insert(network, memory, network.embed_in_chunks(*latest), latest, mask)

    def score_segment(
        self,
        network: ReachabilityNetwork,
        memory: SimilarityMemory,
        segment: Segment,
        embeddings: torch.Tensor,
    ) -> Scores:
        settings, columns = self.settings, []
        changed = detect_changes(segment.observations, segment.shift_observations(memory.latest), 2)
        tensors = embeddings, segment.is_first, segment.is_valid, *segment.observations
        for embedding, is_first, is_valid, *frames in zip(
            *(x.unbind(1) for x in tensors), strict=True
        ):
            memory.slots.clear(is_first)
            result = self._query_and_insert(network, memory, embedding, frames, is_valid, is_first)
            columns.append((*result, memory.slots.size))
        similarity, inserted, size = (torch.stack(x, 1) for x in zip(*columns, strict=True))
        is_novel = (similarity < settings.novelty_threshold) & changed
        return Scores(
            settings.beta - (similarity if settings.rule == "similarity" else 1 - is_novel.float()),
            metrics={"insertion_rate": inserted},
            details={"similarity": similarity, "inserted": inserted, "memory_size": size},
        )

    def _query_and_insert(
        self,
        network: ReachabilityNetwork,
        memory: SimilarityMemory,
        embedding: torch.Tensor,
        frames: list[torch.Tensor],
        mask: torch.Tensor,
        is_forced: torch.Tensor | bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        slots, filled = memory.slots.read()
        similarity = self.settings.aggregate_logits(network.query(embedding, slots), filled)
        inserted = (mask & (similarity < self.settings.novelty_threshold)) | is_forced
        attachments = frames if memory.has_frames else ()
        memory.slots.insert(network.prepare(embedding), inserted, attachments=attachments)
        return similarity, inserted
