"""Normalises the inputs of the encoders."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn

_CLIP_STDS, _LINEAR_STDS = 10, 5
_INITIAL_TRIM_FRACTION = 0.02
# Both keep some information about the contrast and the brightness of an image.
_MIN_CONTRAST = _BRIGHTNESS_WEIGHT = 0.05


class Standardize(nn.Module):
    """Brings each feature or channel (dimension 1) to zero mean and unit variance.

    The statistics cover all batches seen in training mode. They ignore outliers, and outputs
    are limited, so that a feature that was nearly constant so far cannot dominate the others.

    Args:
        shape: the shape of the statistics.
        double: compute in float64.
        bounded: clip to ±10. Otherwise, large outputs grow with the logarithm of the input.
    """

    mean: torch.Tensor
    variance: torch.Tensor
    scale: torch.Tensor
    batches: torch.Tensor

    def __init__(self, shape: Sequence[int], *, double: bool = False, bounded: bool = True) -> None:
        super().__init__()
        self.bounded = bounded
        dtype = torch.float64 if double else torch.float32
        for name in ("mean", "variance", "scale"):
            self.register_buffer(name, torch.empty(shape, dtype=dtype))
        self.register_buffer("batches", torch.empty((), dtype=torch.long))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for buffer in self.buffers():
            buffer.zero_()
        self.scale.fill_(1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self._update_if_training(x)
        x = x.to(self.mean.dtype, copy=True).sub_(self.mean).mul_(self.scale)
        if self.bounded:
            return x.clamp_(-_CLIP_STDS, _CLIP_STDS)
        return x.div_(_LINEAR_STDS).asinh().mul_(_LINEAR_STDS)

    def _clip_outliers(self, x: torch.Tensor) -> torch.Tensor:
        if self.batches:
            limit = torch.where(self.variance > 0, _CLIP_STDS / self.scale, torch.inf)
            return x.clamp(self.mean - limit, self.mean + limit)
        values = x.transpose(0, 1).flatten(1).sort().values
        count = int(_INITIAL_TRIM_FRACTION * values.shape[1])
        return x.clamp(
            values[:, count].view_as(self.mean), values[:, -1 - count].view_as(self.mean)
        )

    def _update_if_training(self, x: torch.Tensor) -> None:
        if not self.training:
            return
        # A few images have enough pixels for the statistics.
        x = (x[:: max(1, len(x) // 8)] if x.ndim > 2 else x).detach().to(self.mean.dtype)
        x, dims = self._clip_outliers(x), [0, *range(2, x.ndim)]
        # Around a sample, so that a constant feature has a variance of exactly zero.
        origin = x[0].flatten(1)[:, 0].view_as(self.mean) if x.ndim > 2 else x[0]
        mean = origin + (x - origin).mean(dims).view_as(origin)
        variance = (x - mean).square_().mean(dims).view_as(mean)
        self.batches += 1
        weight = 1 / self.batches.to(mean.dtype)
        self.variance.lerp_(variance + (1 - weight) * (mean - self.mean).square(), weight)
        self.mean.lerp_(mean, weight)
        self.scale.copy_(self.variance.rsqrt().nan_to_num_(posinf=1.0))


class NormalizeContrast(Standardize):
    """Gives each image ``[channels, height, width]`` about the same mean and contrast.

    Otherwise, a step in a dark area would be shorter than a step in a bright one. The running
    statistics only bring the channels to one scale.
    """

    def __init__(self, channels: int) -> None:
        super().__init__([channels, 1, 1])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self._update_if_training(x)
        x = x.to(self.scale.dtype, copy=True).mul_(self.scale)
        mean = x.mean((1, 2, 3), keepdim=True)
        norm = torch.linalg.vector_norm(x.sub_(mean), dim=(1, 2, 3), keepdim=True)
        x.div_(norm / x[0].numel() ** 0.5 + _MIN_CONTRAST)
        return x.add_(mean, alpha=_BRIGHTNESS_WEIGHT)
