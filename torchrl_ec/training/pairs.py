"""Samples windows of frames from episodes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch

DEFAULT_K = 3
WINDOW_SPAN = 128


class Windows(NamedTuple):
    """Groups of frames, each from one episode.

    Attributes:
        observations: ``[windows * frames, ...]``, one tensor for each key.
        gaps: ``[windows, frames, frames]``, the number of steps between each two frames.
        spans: ``[windows, 1, 1]``, the number of steps that the frames were sampled from.
    """

    observations: list[torch.Tensor]
    gaps: torch.Tensor
    spans: torch.Tensor


class Episodes:
    """Frames grouped by episode.

    Args:
        observations: ``[rows, ...]``, one tensor for each key.
        labels: the episode of each row. Negative for rows to exclude.
        rows: the rows to use, in time order.
        actions: the action that led to each row, if known.
    """

    def __init__(
        self,
        observations: Sequence[torch.Tensor],
        labels: torch.Tensor,
        rows: torch.Tensor,
        actions: torch.Tensor | None = None,
    ) -> None:
        self.observations, self.actions = observations, actions
        rows = rows[labels[rows] >= 0]
        labels, order = labels[rows].sort(stable=True)
        self.rows = rows[order].cpu()
        self.lengths = labels.unique_consecutive(return_counts=True)[1].cpu()
        self.ends = self.lengths.cumsum(0)

    @cached_property
    def median_length(self) -> int:
        """The length of the episode that the median frame is in."""
        lengths = self.lengths.sort().values
        return int(lengths[torch.searchsorted(lengths.cumsum(0), len(self.rows) // 2)])

    def get_horizons(self, k: int | None, gap: float) -> tuple[int, int]:
        """The largest step distance of a near pair, and the largest that is not far."""
        if k is not None:
            return k, int(gap * k)
        # Short episodes hold no pairs that far apart, so both horizons shrink.
        half = self.median_length // 2
        k = int(min(DEFAULT_K, max(1, half // gap)))
        return k, max(k, min(int(gap * k), half))

    def sample_windows(
        self, shape: tuple[int, int, int], span: int, cluster_span: int, generator: torch.Generator
    ) -> Windows:
        """Samples ``[windows, clusters, frames]``, so that each frame takes part in many pairs.

        A window's clusters lie within ``span`` steps, and a cluster's frames within
        ``cluster_span``. Both are limited by the length of the episode.
        """
        centre = torch.randint(len(self.rows), (shape[0], 1, 1), generator=generator)
        episode = torch.searchsorted(self.ends, centre, right=True)
        end, length = self.ends[episode], self.lengths[episode]
        spans, cluster_spans = length.clamp(max=span), length.clamp(max=cluster_span)
        first = (centre - spans // 2).clamp(end - length, end - spans)
        draws = torch.randint(2**31, (*shape[:2], shape[2] + 1), generator=generator)
        anchors = first + draws[..., :1] % (spans - cluster_spans + 1)
        position = (anchors + draws[..., 1:] % cluster_spans).flatten(1)
        rows = self.rows[position.flatten()]
        return Windows(
            [x.index_select(0, rows.to(x.device)) for x in self.observations],
            (position.unsqueeze(2) - position.unsqueeze(1)).abs(),
            cluster_spans,
        )

    def sample_triples(self, count: int, generator: torch.Generator) -> torch.Tensor:
        """The rows ``[3, n]`` of up to ``count`` distinct triples of consecutive frames."""
        position = torch.randperm(len(self.rows), generator=generator)[:count]
        position = position[
            position + 2 < self.ends[torch.searchsorted(self.ends, position, right=True)]
        ]
        return self.rows[position + torch.arange(3).unsqueeze(1)]
