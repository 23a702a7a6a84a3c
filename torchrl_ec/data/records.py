"""Defers statistics, so that a single step costs no reduction and no device synchronisation."""

from __future__ import annotations

import itertools

import torch

# Somewhat under 1,024 frames and 32 steps, so that a batch of that size is always a full round.
ROUND_FRAMES, ROUND_STEPS = 768, 24


class Records:
    """Collects tuples of tensors shaped ``[streams, time]``, which must not change afterwards."""

    def __init__(self) -> None:
        self._entries: list[tuple[torch.Tensor, ...]] = []
        self._frame_count = self._step_count = 0

    def __bool__(self) -> bool:
        return bool(self._entries)

    def append(self, *tensors: torch.Tensor) -> bool:
        """Returns whether the records now fill a round."""
        self._entries.append(tensors)
        self._frame_count += tensors[0].numel()
        self._step_count += tensors[0].shape[1]
        return self._frame_count >= ROUND_FRAMES and self._step_count >= ROUND_STEPS

    def pop_flattened(self) -> list[torch.Tensor]:
        """Returns and clears the records. A stream's consecutive steps are mostly adjacent."""
        entries, self._entries = self._entries, []
        self._frame_count = self._step_count = 0
        groups = [
            [torch.cat(column, 1).flatten() for column in zip(*group, strict=True)]
            for _, group in itertools.groupby(entries, lambda x: (len(x[0]), x[0].device))
        ]
        device = entries[-1][0].device
        return [torch.cat([x.to(device) for x in column]) for column in zip(*groups, strict=True)]
