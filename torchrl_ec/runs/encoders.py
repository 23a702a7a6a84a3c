"""The policy's observation encoders. Each maps ``[batch, ...]`` to ``[batch, HIDDEN_SIZE]``."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional as F
from torchrl.data import Categorical, TensorSpec
from torchrl.envs.transforms.rnd import RunningMeanStd

from torchrl_ec._torch import apply_in_chunks, average_blocks

HIDDEN_SIZE = 128
# MiniGrid's object types, colours and states.
_CODE_COUNTS = (11, 6, 3)
# Four row indices must fit in one int64.
_MAX_TABLE_SIZE = 55_000
_TARGET_IMAGE_SIZE = 28


def _create_convolutions(
    shape: Sequence[int], first: tuple[int, int], second: tuple[int, int]
) -> nn.Sequential:
    """``first`` and ``second`` are the kernel size and stride of the two convolutions."""
    layers = nn.Sequential(
        nn.Conv2d(shape[0], 16, *first),
        nn.ReLU(inplace=True),
        nn.Conv2d(16, 32, *second),
        nn.ReLU(inplace=True),
        nn.Flatten(),
    )
    return layers.append(nn.Linear(layers(torch.zeros(1, *shape)).shape[1], HIDDEN_SIZE))


class VectorEncoder(nn.Module):
    """An MLP on the standardised concatenation of observations. Categories become one-hot."""

    def __init__(self, specs: Sequence[TensorSpec]) -> None:
        super().__init__()
        self.category_counts = [spec.n if isinstance(spec, Categorical) else 0 for spec in specs]
        size = self._concatenate([spec.zero() for spec in specs]).shape[1]
        self.statistics = RunningMeanStd((size,))
        self.layers = nn.Sequential(
            nn.Linear(size, HIDDEN_SIZE), nn.ReLU(), nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE)
        )

    def _concatenate(self, observations: Sequence[torch.Tensor]) -> torch.Tensor:
        pairs = zip(observations, self.category_counts, strict=True)
        columns = [F.one_hot(x, count) if count else x for x, count in pairs]
        return torch.cat([x.reshape(len(x), -1).float() for x in columns], 1)

    def update_statistics(self, *observations: torch.Tensor) -> None:
        self.statistics.update(self._concatenate(observations))

    def forward(self, *observations: torch.Tensor) -> torch.Tensor:
        normalized = self.statistics.normalize(self._concatenate(observations))
        return self.layers(normalized.clamp(-10, 10))


class ImageEncoder(nn.Module):
    """A small CNN on pixels in [0, 255], with channels first or last."""

    def __init__(self, spec: TensorSpec) -> None:
        super().__init__()
        self.is_channels_last = spec.shape[-1] <= 4
        channels, *size = self._to_channels_first(spec.zero()).shape[1:]
        self.block_size = max(1, min(size) // _TARGET_IMAGE_SIZE)
        self.shrunk_shape = channels, *(side // self.block_size for side in size)
        self.layers = _create_convolutions(self.shrunk_shape, (6, 3), (3, 2))

    def _to_channels_first(self, pixels: torch.Tensor) -> torch.Tensor:
        return pixels.movedim(3, 1) if self.is_channels_last else pixels

    def shrink_images(self, pixels: torch.Tensor) -> torch.Tensor:
        """Averages blocks of pixels, in the same layout. Its own output is returned unchanged."""
        images = self._to_channels_first(pixels)
        if images.shape[1:] == self.shrunk_shape:
            return pixels
        _, height, width = self.shrunk_shape
        images = apply_in_chunks(lambda x: average_blocks(x, self.block_size), images)
        images = images[..., :height, :width]
        return images.movedim(1, 3) if self.is_channels_last else images

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        images = self._to_channels_first(self.shrink_images(pixels))
        # CPU convolutions are faster in the channels-last memory format.
        x = images.to(torch.float, memory_format=torch.channels_last, copy=True)
        return self.layers(x.div_(64).sub_(1))


class GridEncoder(nn.Module):
    """Two 2x2 convolutions on MiniGrid's one-hot cells.

    A batch has few distinct windows, so on the CPU each is convolved once. ``table`` then holds
    the distinct feature vectors, and ``indices`` holds each cell's row in it.
    """

    def __init__(self, spec: TensorSpec) -> None:
        super().__init__()
        self.layers = _create_convolutions((sum(_CODE_COUNTS), *spec.shape[1:3]), (2, 1), (2, 1))
        codes = torch.cartesian_prod(*map(torch.arange, _CODE_COUNTS))
        self.one_hot = nn.Buffer(
            torch.cat([F.one_hot(x) for x in codes.T], 1).float(), persistent=False
        )

    def forward(self, grid: torch.Tensor) -> torch.Tensor:
        first, second = (layer for layer in self.layers if isinstance(layer, nn.Conv2d))
        kind, color, state = grid.long().unbind(-1)
        indices = state.add(color.add(kind, alpha=_CODE_COUNTS[1]), alpha=_CODE_COUNTS[2])
        # On an accelerator, unique() would synchronise with the host.
        if grid.is_cpu and indices.numel() <= _MAX_TABLE_SIZE:
            table, indices = _convolve_distinct_windows(first, self.one_hot, indices)
            table, indices = _convolve_distinct_windows(second, table, indices)
            features = table.index_select(0, indices.flatten())
        else:
            cells = self.one_hot[indices].movedim(3, 1)
            features = second(first(cells).relu()).relu().movedim(1, 3)
        # Flattening with the channels last avoids a transposition.
        return self.layers[-1](features.reshape(len(grid), -1))


def _convolve_distinct_windows(
    convolution: nn.Conv2d, table: torch.Tensor, indices: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Applies a 2x2 ``convolution`` and a ReLU to ``table[indices]``, and returns the same form."""
    base = len(table)
    pairs = indices[:, :, 1:].add(indices[:, :, :-1], alpha=base)
    windows, indices = pairs[:, 1:].add(pairs[:, :-1], alpha=base**2).unique(return_inverse=True)
    rows = windows[:, None] // torch.tensor([base**3, base**2, base, 1]) % base
    inputs = table.index_select(0, rows.flatten()).view(len(rows), 4, -1).mT.flatten(1)
    return F.linear(inputs, convolution.weight.flatten(1), convolution.bias).relu_(), indices
