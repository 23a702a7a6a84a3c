"""The episodic state of each stream, and the matching of streams across batches."""

from __future__ import annotations

import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase

from torchrl_ec.data.segment import Segment, normalize_segment

_MIN_IDLE_BATCHES = 32
# An evicted stream's boundary is kept this much longer, to detect that it returns.
_BOUNDARY_RETENTION = 16


class Boundary(NamedTuple):
    """What the end of a sequence of steps has in common with the start of its continuation."""

    checksum: int
    trajectory_id: int | None
    row: int


class _OpenEpisode(NamedTuple):
    boundary: Boundary
    stream: int | None
    batch_index: int
    is_done: bool


class StreamEntries(NamedTuple):
    """The rows of some streams.

    Attributes:
        state: the scorer's state.
        is_started: whether the stream is within an episode.
        returns: the task's return so far in that episode, or NaN before the first one.
        lengths: the number of its steps so far.
    """

    state: TensorDictBase
    is_started: torch.Tensor
    returns: torch.Tensor
    lengths: torch.Tensor


class StreamStates:
    """Holds a state for each stream of one data source: an env, or a sequence of batches."""

    def __init__(self) -> None:
        self.table: Any = None
        self._entries: StreamEntries | None = None
        self._open: list[_OpenEpisode] = []
        self._batch_index = 0
        self._max_idle_batches = _MIN_IDLE_BATCHES

    def process_segment[T](
        self,
        segment: Segment,
        streams: Sequence[int] | None,
        create_state: Callable[[Segment], TensorDictBase],
        process: Callable[[Segment, StreamEntries], T],
    ) -> T:
        """Calls ``process`` with the normalised segment and its state.

        ``streams`` gives the stream of each row of ``segment``. By default, it is the row index.
        """
        row_count, device = len(segment.is_valid), segment.is_valid.device
        entries = self._entries
        if streams is not None and list(streams) == list(range(row_count)):
            streams = None
        if (
            streams is None
            and entries
            and len(entries.returns) == row_count
            and entries.returns.device == device
        ):
            return process(normalize_segment(segment, entries.is_started), entries)
        self._resize_table(
            segment, row_count if streams is None else max(streams) + 1, create_state
        )
        index = slice(row_count) if streams is None else torch.tensor(streams)
        is_whole = streams is None and len(self.table) == row_count
        rows = self.table if is_whole else self.table[index]
        entries = StreamEntries(*(rows.get(name) for name in StreamEntries._fields))
        self._entries = entries if is_whole else None
        result = process(normalize_segment(segment, entries.is_started), entries)
        if not is_whole:
            self.table[index] = rows
            # A scorer may cache views of a state object, so a partial update invalidates it.
            self.table = self.table.copy()
        return result

    def _resize_table(
        self, segment: Segment, size: int, create_state: Callable[[Segment], TensorDictBase]
    ) -> None:
        current, device = 0 if self.table is None else len(self.table), segment.is_valid.device
        if current and self.table.get("is_started").device != device:
            self.table = self.table.to(device).clear_device_()
        if size > current:
            count = max(size - current, current // 2)
            example = segment.apply(lambda x: x.new_zeros(count, 1, *x.shape[2:]))
            is_started = example.is_valid[:, 0].clone()
            added = TensorDict(
                state=create_state(normalize_segment(example, is_started)),
                is_started=is_started,
                returns=torch.full((count, 1), torch.nan, device=device),
                lengths=torch.zeros(count, 1, device=device),
                batch_size=count,
            )
            self.table = added if self.table is None else torch.cat([self.table, added])

    def end_episodes(self, is_reset: torch.Tensor, streams: Sequence[int] | None) -> None:
        """Records resets, ``[rows, 1]``, without scoring. The next observation is then a first."""
        if self.table is not None:
            is_started = self.table.get("is_started")
            index = slice(len(is_reset)) if streams is None else torch.tensor(streams)
            is_started[index] &= ~is_reset[:, 0].to(is_started.device)

    def match_episodes(
        self, starts: dict[int, Boundary], rows: set[int], *, has_stable_ids: bool
    ) -> dict[int, tuple[int, bool]]:
        """Finds the open episodes that ``starts`` continue, and removes them from the open ones.

        Returns, for each matched key of ``starts``, the stream and whether its last step was done.
        ``rows`` holds the rows of the batch that have any step.
        """
        matches: dict[int, _OpenEpisode] = {}
        # Asynchronous collectors reorder rows, and split_trajs=True renumbers trajectories.
        for field_count in (3, 2) if has_stable_ids else (3, 2, 1):
            candidates = defaultdict[tuple, deque[_OpenEpisode]](deque)
            for episode in self._open:
                candidates[episode.boundary[:field_count]].append(episode)
            for key, boundary in starts.items():
                is_identified = field_count == 3 or boundary.trajectory_id is not None
                queue = candidates.get(boundary[:field_count])
                if queue and is_identified and key not in matches:
                    matches[key] = queue.popleft()
            self._open = [episode for queue in candidates.values() for episode in queue]
        oldest = min((e.batch_index for e in matches.values()), default=self._batch_index)
        self._max_idle_batches = max(self._max_idle_batches, 4 * (self._batch_index - oldest))
        if any(episode.stream is None for episode in matches.values()):
            warnings.warn(
                "An env was absent from so many batches that its episodic memory was released, "
                "so the rest of that episode is scored as a new one. The limit is now "
                f"{self._max_idle_batches} batches. A larger frames_per_batch avoids this.",
                stacklevel=2,
            )
        # Without trajectory ids there is one source, so an unmatched row has been reset.
        self._open = [
            e
            for e in self._open
            if e.boundary.trajectory_id is not None or e.boundary.row not in rows
        ]
        return {key: (e.stream, e.is_done) for key, e in matches.items() if e.stream is not None}

    def assign_streams(
        self, matched: Sequence[int | None], ends: Sequence[tuple[Boundary, bool] | None]
    ) -> list[int]:
        """Gives a free stream to each row without one, and records the rows that end open."""
        self._batch_index += 1
        oldest = self._batch_index - self._max_idle_batches
        self._open = [
            episode if episode.batch_index >= oldest else episode._replace(stream=None)
            for episode in self._open
            if episode.batch_index >= oldest - _BOUNDARY_RETENTION * self._max_idle_batches
        ]
        used = {*matched, *(episode.stream for episode in self._open)}
        free = (stream for stream in range(len(used) + len(matched)) if stream not in used)
        streams = [next(free) if stream is None else stream for stream in matched]
        for stream, end in zip(streams, ends, strict=True):
            if end is not None:
                self._open.append(_OpenEpisode(end[0], stream, self._batch_index, end[1]))
        return streams
