"""The recent frames that a network is trained on."""

from __future__ import annotations

import functools
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

from torchrl_ec._torch import allocate_storage, is_cpu_tensor
from torchrl_ec.data.segment import Segment, normalize_segment
from torchrl_ec.training.pairs import WINDOW_SPAN, Episodes

_DEFAULT_CAPACITY = 65_536
_DEFAULT_BYTES = 2**30


def extract_episodes(segment: Segment) -> Episodes:
    """The episodes of a segment that continues no earlier one."""
    segment = normalize_segment(segment, torch.zeros_like(segment.is_valid[:, 0]))
    labels = segment.is_first.flatten().cumsum(0).masked_fill(~segment.is_valid.flatten(), -1)
    rows = torch.arange(len(labels), device=labels.device)
    return Episodes([x.flatten(0, 1) for x in segment.observations], labels, rows)


@functools.lru_cache(maxsize=8)
def _select_streams(stream_count: int, count: int, device: torch.device) -> torch.Tensor:
    return torch.randperm(stream_count, generator=torch.Generator().manual_seed(0))[:count].to(
        device
    )


class FrameBuffer:
    """A ring buffer of frames in their own dtype, each with its episode label and its action.

    With many streams it stores a fixed subset of them, so that it holds at least ``WINDOW_SPAN``
    consecutive frames of each.

    Args:
        capacity: in frames. By default 65,536, or as many as fit in 1 GiB if that is fewer.

    Attributes:
        unseen_count: the number of frames written since the owner set it to 0.
    """

    def __init__(self, capacity: int | None = None) -> None:
        self.capacity = capacity
        self.unseen_count = self._write_count = self._stream_count = 0
        # The labels, the frames of each key, and the actions if there are any.
        self._columns: list[torch.Tensor] = []
        self._layout: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        # Frames are cheap to collect again, and too large to send to every worker.
        return {**self.__dict__, "_columns": [], "_write_count": 0, "unseen_count": 0}

    def __len__(self) -> int:
        return min(self._write_count, len(self._columns[0])) if self._columns else 0

    @property
    def is_full(self) -> bool:
        return bool(self._columns) and self._write_count >= len(self._columns[0])

    def create_state(self, example: Segment) -> TensorDictBase:
        """Returns each stream's episode label, which no other stream reaches."""
        count, device = len(example.is_valid), example.is_valid.device
        labels = torch.arange(self._stream_count, self._stream_count + count, device=device) << 32
        self._stream_count += count
        return TensorDict(episode=labels.unsqueeze(1), batch_size=count)

    def _allocate(self, columns: list[torch.Tensor]) -> None:
        items = [x[0, 0] for x in columns]
        capacity = self.capacity or min(
            _DEFAULT_CAPACITY, _DEFAULT_BYTES // sum(x.nbytes for x in items)
        )
        self._columns = [allocate_storage([capacity, *x.shape], x, "history") for x in items]
        self.unseen_count = self._write_count = 0

    def append(self, segment: Segment, state: TensorDictBase) -> tuple[int, int]:
        """Stores the valid frames. Returns the numbers of frames and of streams that it stored."""
        is_valid, episode = segment.is_valid, state.get("episode")
        if is_valid.shape[1] == 1:
            labels = episode.add_(segment.is_first)
        else:
            labels = episode + segment.is_first.cumsum(1)
            episode.copy_(labels[:, -1:])
        columns = [labels.where(is_valid, -1), *segment.observations]
        columns += [] if segment.actions is None else [segment.actions]
        layout = [(x.shape[2:], x.dtype, x.device) for x in columns]
        if not self._columns or layout != self._layout:
            self._allocate(columns)
            self._layout, self._has_actions = layout, segment.actions is not None
        capacity = len(self._columns[0])
        if len(labels) > (max_streams := max(1, capacity // WINDOW_SPAN)):
            streams = _select_streams(len(labels), max_streams, labels.device)
            is_valid, *columns = (x.index_select(0, streams) for x in (is_valid, *columns))
        # On a device, a step keeps its invalid cells, because removing them would synchronise.
        if is_valid.shape[1] == 1 and (not is_cpu_tensor(is_valid) or is_valid.all()):
            self._write([x.squeeze(1) for x in columns])
            return len(is_valid), len(is_valid)
        # Time-major order makes an oversized segment lose its oldest steps, not whole streams.
        times, streams = is_valid.T.nonzero().unbind(1)
        cells = times.add(streams, alpha=is_valid.shape[1])[-capacity:]
        self._write([x.flatten(0, 1).index_select(0, cells) for x in columns])
        return len(times), len(is_valid)

    def _write(self, columns: list[torch.Tensor]) -> None:
        count, capacity = len(columns[0]), len(self._columns[0])
        start = self._write_count % capacity
        for storage, values in zip(self._columns, columns, strict=True):
            if start + count <= capacity:
                storage[start : start + count] = values
            else:
                storage[start:], storage[: start + count - capacity] = values.tensor_split(
                    [capacity - start]
                )
        self._write_count += count
        self.unseen_count += count

    def get_episodes(
        self, newest: int | None = None, *, excluded: torch.Tensor | None = None
    ) -> Episodes:
        """All frames or the ``newest`` ones, without the slots in ``excluded``."""
        count = len(self) if newest is None else min(newest, len(self))
        slots = torch.arange(self._write_count - count, self._write_count) % len(self._columns[0])
        return self.select_slots(slots if excluded is None else slots[~torch.isin(slots, excluded)])

    def select_slots(self, slots: torch.Tensor) -> Episodes:
        labels, *frames = self._columns
        actions = frames.pop() if self._has_actions else None
        return Episodes(frames, labels, slots.to(labels.device), actions)
