"""Episodic memories that keep every recent frame, and older frames at a growing stride."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase

from torchrl_ec._torch import allocate_storage, find_nearest_distances, is_cpu_tensor

_RECENT_SLOTS = 16


class Recall(NamedTuple):
    """For each frame of a segment ``[streams, time]``, what the memory held before it.

    Attributes:
        distance: to the nearest earlier frame, plus that to the nearest frame that is not recent.
        is_inserted: whether the frame enters the strided slots.
    """

    distance: torch.Tensor
    is_inserted: torch.Tensor


class StridedMemory:
    """Operates in place on the tensors of :meth:`create_state`, which hold one memory per stream.

    The slot of a frame depends only on its step index, so a segment needs no loop over time.
    Step ``t`` goes to the slot ``t % n`` if it is a multiple of the stride, which doubles whenever
    the ``n`` strided slots are full. As ``n`` is odd, it only replaces a frame off the new stride.
    A last, spare slot takes the writes of the frames that are not stored.
    """

    def __init__(self, state: TensorDictBase) -> None:
        self.embeddings, self._positions = state.get("embeddings"), state.get("positions")
        self.frames = [frames for _, frames in sorted(state.get("frames").items())]
        # Positions count a stream's valid frames over all episodes, so a reset clears nothing.
        self._latest, self._start = state.get("latest"), state.get("start")
        self.capacity, device = self._positions.shape[1] - 1, self._positions.device
        self._recent_count = min(_RECENT_SLOTS, self.capacity // 2)
        self._recent_count += (self.capacity - self._recent_count + 1) % 2
        self._strided_count = self.capacity - self._recent_count
        self._rows = torch.arange(len(self._positions), device=device).unsqueeze(1)
        self._strides = 2 ** torch.arange(31, dtype=torch.int32, device=device)
        self._limits = self._strided_count * self._strides.long()

    @staticmethod
    def create_state(
        capacity: int, embedding: torch.Tensor, frames: Sequence[torch.Tensor], stream_count: int
    ) -> TensorDictBase:
        """Returns empty memories for items like ``embedding`` and, if given, ``frames``."""
        shape = stream_count, capacity + 1
        embeddings, *storages = (
            allocate_storage((*shape, *x.shape), x, "capacity") for x in (embedding, *frames)
        )
        positions = embedding.new_zeros(shape, dtype=torch.int32)
        return TensorDict(
            embeddings=embeddings.zero_(),
            frames={str(index): storage for index, storage in enumerate(storages)},
            positions=positions,
            latest=positions[:, :1].clone(),
            start=positions[:, :1] + 1,
            batch_size=stream_count,
        )

    @property
    def size(self) -> torch.Tensor:
        """The number of slots that each memory uses."""
        return self._get_used_slots().sum(1)

    @property
    def stride(self) -> torch.Tensor:
        """The number of steps between the older frames that each memory holds, ``[streams, 1]``."""
        return self._get_stride(self._latest + 1 - self._start)

    def _get_stride(self, steps: torch.Tensor) -> torch.Tensor:
        return self._strides[torch.bucketize(steps, self._limits, right=True)]

    def _get_used_slots(self) -> torch.Tensor:
        indices = self._positions[:, :-1] - self._start
        is_used = indices % self.stride == 0
        is_used |= self._positions[:, :-1] > self._latest - self._recent_count
        return is_used & (indices >= 0)

    def embed_again(self, embed: Callable[..., torch.Tensor], mask: torch.Tensor) -> None:
        """Updates the streams in ``mask`` to new weights. Without frames, it empties them."""
        if not self.frames:
            self._start.copy_(torch.where(mask.unsqueeze(1), self._latest + 1, self._start))
        elif len(slots := (self._get_used_slots() & mask.unsqueeze(1)).nonzero()):
            index = slots[:, 0] * (self.capacity + 1) + slots[:, 1]
            embeddings = embed(*(x.flatten(0, 1).index_select(0, index) for x in self.frames))
            self.embeddings.flatten(0, 1).index_copy_(0, index, embeddings.to(self.embeddings))

    def sample_items(self, count: int, generator: torch.Generator) -> list[torch.Tensor]:
        """Samples frames, or else embeddings, of the current episodes and the preceding steps."""
        oldest = self._start.minimum(self._latest - self.capacity).clamp(min=1)
        rows, slots = (self._positions[:, : self._strided_count] >= oldest).nonzero().unbind(1)
        if not len(rows):
            return []
        chosen = torch.randint(len(rows), (count,), generator=generator).to(rows.device)
        return [x[rows[chosen], slots[chosen]] for x in self.frames or [self.embeddings]]

    def recall_and_store(
        self,
        embeddings: torch.Tensor,
        frames: Sequence[torch.Tensor],
        is_first: torch.Tensor,
        is_valid: torch.Tensor,
    ) -> Recall:
        """Compares each frame ``[streams, time, ...]`` with the earlier ones, and stores it."""
        is_single = is_valid.shape[1] == 1
        positions = self._latest + (is_valid if is_single else is_valid.cumsum(1).int())
        starts = torch.where(is_first, positions, self._start)
        candidates, candidate_positions = self.embeddings, self._positions
        if not is_single:
            starts = starts.cummax(1).values
            candidates = torch.cat([candidates, embeddings], 1)
            candidate_positions = torch.cat([candidate_positions, positions * is_valid], 1)
        steps = positions - starts
        strides = self._get_stride(steps)

        indices = candidate_positions.unsqueeze(1) - starts.unsqueeze(2)
        ages = steps.unsqueeze(2) - indices
        is_on_stride = indices & (strides - 1).unsqueeze(2) == 0
        ages *= (indices >= 0) & (is_on_stride | (ages <= self._recent_count))
        # The lag grows with the stride, so that a gap between stored frames is not scored as novel.
        lags = (2 * strides).clamp_(min=_RECENT_SLOTS).minimum(steps).clamp_(min=1)
        masks = torch.stack([ages > 0, ages >= lags.unsqueeze(2)])
        distance = find_nearest_distances(embeddings, candidates, masks).sum(0)

        is_inserted = is_valid & (steps % strides == 0)
        is_strided, is_recent = is_inserted, is_valid
        if not is_single:
            # Only the frames that outlast the segment are written, so no two share a slot.
            is_current = is_valid & (starts == starts[:, -1:])
            is_strided = is_current & (steps % strides[:, -1:] == 0)
            is_recent = is_current & (positions > positions[:, -1:] - self._recent_count)
        strided_slots = torch.where(is_strided, steps % self._strided_count, self.capacity)
        recent_slots = self._strided_count + positions % self._recent_count
        slots = torch.stack([strided_slots, torch.where(is_recent, recent_slots, self.capacity)])
        self._write(slots.long(), [positions, embeddings, *frames])
        self._latest.copy_(positions if is_single else positions[:, -1:])
        self._start.copy_(starts if is_single else starts[:, -1:])
        return Recall(distance, is_inserted)

    def _write(self, slots: torch.Tensor, values: list[torch.Tensor]) -> None:
        rows = self._rows
        if slots.shape[2] > 1 and is_cpu_tensor(slots):
            kinds, rows, times = (slots < self.capacity).nonzero().unbind(1)
            slots, values = slots[kinds, rows, times], [x[rows, times] for x in values]
        storages = self._positions, self.embeddings, *self.frames
        for storage, value in zip(storages, values, strict=False):
            storage.index_put_((rows, slots), value.to(storage.dtype))
        self._positions.select(1, -1).zero_()
