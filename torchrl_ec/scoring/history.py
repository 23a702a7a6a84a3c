"""A sample of the frames of all episodes so far, against which a frame's rarity is measured."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from torchrl_ec._torch import find_nearest_distances, resize_tensor
from torchrl_ec.networks.architecture import EMBEDDING_DIM
from torchrl_ec.scoring.strided_memory import StridedMemory

_RESERVOIR_SIZE, _RESERVOIR_BYTES, _MIN_REPLACED_FRACTION = 4096, 2**26, 1 / 128
_SAMPLE_SIZE, _GROUP_COUNT = 256, 4
_PROBE_COUNT, _MAX_RARITY = 64, 5
# Relative to the spread of the sample. It keeps the rarity finite among a few discrete states.
_DISTANCE_OFFSET = 0.02


class History(nn.Module):
    """Keeps a reservoir of frames, and the embeddings of a sample of them.

    The rarity of a frame is its distance to the nearest embedding in each of four groups, relative
    to that of a typical recent frame. Only the embeddings are part of the state dict.
    """

    def __init__(self) -> None:
        super().__init__()
        self.embeddings = nn.Buffer(
            torch.zeros(_GROUP_COUNT, _SAMPLE_SIZE // _GROUP_COUNT, EMBEDDING_DIM)
        )
        # The rarity is `offset + slope * distance`, so it is 1 until there is a sample.
        self.offset, self.slope = nn.Buffer(torch.tensor(1.0)), nn.Buffer(torch.tensor(0.0))
        self._has_frames = False
        self._clear_reservoir()

    def _clear_reservoir(self) -> None:
        self._reservoir: list[torch.Tensor] = []
        self._sample: list[torch.Tensor] = []
        self._addition_count = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_reservoir": [], "_sample": [], "_addition_count": 0}

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        self._clear_reservoir()
        width = state.get(f"{prefix}embeddings", self.embeddings).shape[-1]
        resize_tensor(self.embeddings, (*self.embeddings.shape[:-1], width))
        super()._load_from_state_dict(state, prefix, *args)

    def add_frames(self, memory: StridedMemory, generator: torch.Generator) -> None:
        """Replaces a part of the reservoir, so that all calls so far have about the same weight."""
        if self._has_frames != bool(memory.frames):
            self._clear_reservoir()
        self._has_frames = bool(memory.frames)
        item_bytes = sum(x[0, 0].nbytes for x in memory.frames or [memory.embeddings])
        size = max(2 * _SAMPLE_SIZE, min(_RESERVOIR_SIZE, _RESERVOIR_BYTES // item_bytes))
        count = int(size * max(1 / (self._addition_count + 1), _MIN_REPLACED_FRACTION))
        if not (items := memory.sample_items(count + _PROBE_COUNT, generator)):
            return
        self._reservoir = [x.to(items[0].device) for x in self._reservoir] or [
            x[:size].clone() for x in items
        ]
        replaced = torch.randperm(size, generator=generator)[:count]
        for storage, new in zip(self._reservoir, items, strict=True):
            storage[replaced] = new[:count]
        self._addition_count += 1
        # The recent frames after the sample measure the typical distance.
        chosen = torch.randperm(size, generator=generator)[:_SAMPLE_SIZE]
        self._sample = [
            torch.cat([x[chosen], new[count:]])
            for x, new in zip(self._reservoir, items, strict=True)
        ]

    def embed_sample(self, embed: Callable[..., torch.Tensor]) -> None:
        if not self._sample:
            return
        features = embed(*self._sample).float() if self._has_frames else self._sample[0]
        resize_tensor(self.embeddings, (*self.embeddings.shape[:-1], features.shape[1]))
        self.embeddings.copy_(features[:_SAMPLE_SIZE].view_as(self.embeddings))
        offset = _DISTANCE_OFFSET * (features - features.mean(0)).norm(dim=1).median()
        distances = self._compute_distances(features[_SAMPLE_SIZE:]) + offset
        # A few outliers must not make all other frames common.
        typical = distances.clamp(max=_MAX_RARITY * distances.median()).mean()
        self.slope.copy_(torch.where(typical > 0, 1 / typical, 0))
        self.offset.copy_(torch.where(typical > 0, offset / typical, 1))

    def _compute_distances(self, features: torch.Tensor) -> torch.Tensor:
        queries = features.expand(_GROUP_COUNT, -1, -1)
        return find_nearest_distances(queries, self.embeddings.to(queries)).mean(0)

    def compute_rarity(self, embeddings: torch.Tensor) -> torch.Tensor:
        """Maps embeddings ``[n, d]`` to rarities ``[n]``, which are about 1 for recent frames."""
        # The widths differ before the first sample, and in a state that holds only 32 values.
        if padding := self.embeddings.shape[-1] - embeddings.shape[1]:
            embeddings = F.pad(embeddings, (0, padding))
        distances = self._compute_distances(embeddings)
        return self.offset.addcmul(self.slope, distances).clamp_(max=_MAX_RARITY)
