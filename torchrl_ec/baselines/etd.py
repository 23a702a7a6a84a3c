"""Episodic novelty through temporal distance (Jiang et al. 2025)."""

from __future__ import annotations

import math
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch.nn import functional as F
from torchrl.data import TensorSpec

from torchrl_ec import (
    EpisodicMemory,
    IntrinsicRewardTransform,
    Scorer,
    Scores,
    Segment,
    create_encoder,
)
from torchrl_ec._torch import apply_in_chunks, is_trainable, resolve_seed, use_mode, use_seed
from torchrl_ec.baselines.normalization import Normalization, NormalizedScorer
from torchrl_ec.baselines.transitions import MINIBATCH_SIZE, create_mlp
from torchrl_ec.data.records import ROUND_FRAMES
from torchrl_ec.training.frame_buffer import FrameBuffer
from torchrl_ec.training.pairs import Episodes

_DISCOUNT = 0.99


def compute_quasimetric(start: torch.Tensor, goal: torch.Tensor) -> torch.Tensor:
    """An asymmetric maximum over the first half of the embedding, plus a norm over the rest."""
    asymmetric, symmetric = (start - goal).chunk(2, -1)
    return asymmetric.amax(-1).relu() + torch.linalg.vector_norm(symmetric, dim=-1)


def compute_all_quasimetrics(starts: torch.Tensor, goals: torch.Tensor) -> torch.Tensor:
    """As :func:`compute_quasimetric` for all pairs, without a gradient for each difference."""
    (first, symmetric_first), (second, symmetric_second) = starts.chunk(2, 1), goals.chunk(2, 1)
    index = (first.detach().unsqueeze(1) - second.detach()).max(-1).indices
    asymmetric = first.gather(1, index) - second.T.gather(0, index)
    return asymmetric.relu() + torch.cdist(symmetric_first, symmetric_second)


class ETDScorer(Scorer):
    """The learned temporal distance from the nearest earlier frame of the episode."""

    version: torch.Tensor
    uses_actions = False

    def __init__(self, capacity: int, seed: int) -> None:
        super().__init__()
        self.seed, self.buffer = seed, FrameBuffer()
        self.memory = EpisodicMemory(capacity, seed=seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.register_buffer("version", torch.tensor(0))

    def build(self, observation_specs: list[TensorSpec], action_spec: TensorSpec | None) -> None:
        with use_seed(self.seed):
            self.encoder = create_encoder(observation_specs, embedding_dim=64)
            self.potential = create_mlp(self.encoder.embedding_dim, 1)
        self.optimizer = torch.optim.Adam(self.parameters(), 1e-3, fused=True)

    def create_state(self, example: Segment) -> TensorDictBase:
        version, frames = example.is_valid[:, 0].long(), [x[:, 0] for x in example.observations]
        memory = self.memory.create_batch(version.shape)
        embeddings = torch.zeros(len(version), self.encoder.embedding_dim, device=version.device)
        memory.insert(embeddings, example.is_valid, attachments=frames)
        state = TensorDict(memory=memory.get_tensors(), version=version, batch_size=len(version))
        return state.update(self.buffer.create_state(example))

    def score_segment(self, segment: Segment, state: TensorDictBase) -> Scores:
        memory, columns = self.memory.create_batch(()), []
        memory.set_tensors(state.get("memory"))
        with use_mode(self.encoder, training=False):
            if (state.get("version") != self.version).any() and memory.size.any():
                memory.rewrite(apply_in_chunks(self.encoder, *memory.attachments()))
            frames = [x.flatten(0, 1) for x in segment.observations]
            embeddings = apply_in_chunks(self.encoder, *frames)
        state.get("version").copy_(self.version)
        for time, embedding in enumerate(embeddings.unflatten(0, segment.is_valid.shape).unbind(1)):
            memory.clear(segment.is_first[:, time])
            earlier, filled = memory.read()
            distances = compute_quasimetric(earlier, embedding.unsqueeze(1))
            columns.append(distances.where(filled, torch.inf).amin(1))
            frames = [x[:, time] for x in segment.observations]
            memory.insert(embedding, segment.is_valid[:, time], attachments=frames)
        return Scores(torch.stack(columns, 1).where(segment.is_valid & ~segment.is_first, 0))

    def train_on_segment(self, segment: Segment, state: TensorDictBase) -> None:
        self.buffer.append(segment, state)
        if self.buffer.unseen_count < ROUND_FRAMES or not is_trainable(self):
            return
        episodes = self.buffer.get_episodes(self.buffer.unseen_count)
        self.buffer.unseen_count = 0
        pairs = self._sample_pairs(episodes).to(self.version.device)
        for rows in pairs.tensor_split(max(1, round(len(pairs) / MINIBATCH_SIZE))):
            with use_mode(self.encoder, training=True):
                embeddings = self.encoder(*(x[rows.T.flatten()] for x in episodes.observations))
            starts, goals = embeddings.chunk(2)
            logits = self.potential(goals).T - compute_all_quasimetrics(starts, goals)
            targets = torch.arange(len(logits), device=logits.device)
            (F.cross_entropy(logits, targets) + F.cross_entropy(logits.T, targets)).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.version += 1

    def _sample_pairs(self, episodes: Episodes) -> torch.Tensor:
        """Pairs each frame with one at a geometric offset, truncated at the episode's end."""
        starts = torch.randperm(len(episodes.rows), generator=self.generator)
        remaining = episodes.ends.repeat_interleave(episodes.lengths)[starts] - starts
        quantiles = torch.rand(len(starts), generator=self.generator) * (1 - _DISCOUNT**remaining)
        offsets = ((-quantiles).log1p() / math.log(_DISCOUNT)).long().minimum(remaining - 1)
        return episodes.rows[torch.stack([starts, starts + offsets], 1)]


class ETDBonus(IntrinsicRewardTransform):
    """ETD: the distance from the episode's nearest earlier frame, in a contrastive quasimetric.

    Args:
        alpha: the scale of the normalised bonus.
        normalization: ``"standard"``, ``"return_std"`` or ``"none"``.
        warmup: the number of initial frames without a bonus.
        capacity: the number of frames kept of an episode. Longer ones overwrite random frames.
        seed: seeds the networks. Defaults to torch's initial seed.
        **options: those of :class:`~torchrl_ec.IntrinsicRewardTransform`.
    """

    def __init__(
        self,
        alpha: float = 0.01,
        *,
        normalization: Normalization = "standard",
        warmup: int = 8192,
        capacity: int = 1024,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        scorer = NormalizedScorer(ETDScorer(capacity, resolve_seed(seed)), normalization, warmup)
        super().__init__(scorer, alpha=alpha, **options)
