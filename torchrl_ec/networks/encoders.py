"""Encoders: observations of any dtype and scale in, embeddings out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from torchrl_ec._checks import check_count
from torchrl_ec._torch import average_blocks, resize_tensor
from torchrl_ec.networks.normalization import NormalizeContrast, Standardize

# A table's entries learn one at a time, so they must move faster than a layer's weights.
_TABLE_GAIN = 30
_HIDDEN_SIZE = 128
# Anything smaller is taken for a grid of category codes.
MIN_IMAGE_SIZE = 12
# The weights of the second convolution's mean over each row, and of the first one's over the image.
_ROW_MEAN_WEIGHT, _APPEARANCE_WEIGHT = 2.0, 6.0


class Encoder(nn.Module):
    """Base of the built-in encoders, which take raw observations and can be rebuilt.

    Attributes:
        config: the constructor's arguments, as plain data.
        embedding_dim: the size of the output.
    """

    def __init__(self, **config: Any) -> None:
        super().__init__()
        check_count("embedding_dim", config["embedding_dim"])
        self.config = config
        self.embedding_dim: int = config["embedding_dim"]

    def compress(self, *observations: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Returns observations that are no larger, and have the same embeddings."""
        return observations

    def _set_embedding_dim(self, embedding_dim: int) -> None:
        self.config["embedding_dim"] = self.embedding_dim = embedding_dim

    def _check_shape(self, observation: torch.Tensor) -> None:
        if list(observation.shape[1:]) != self.config["shape"]:
            raise ValueError(
                f"This {type(self).__name__} takes observations of shape "
                f"{tuple(self.config['shape'])}, got {tuple(observation.shape[1:])}. Build the "
                "network for this env, or give it the in_keys that it was trained on."
            )


def _create_head(features: int, embedding_dim: int, bounded: bool) -> list[nn.Module]:
    return [
        nn.Linear(features, _HIDDEN_SIZE),
        nn.LayerNorm(_HIDDEN_SIZE) if bounded else nn.Identity(),
        nn.ReLU(inplace=True),
        nn.Linear(_HIDDEN_SIZE, embedding_dim),
    ]


def _adapt_head(encoder: Any, state: dict[str, Any], prefix: str) -> None:
    """Gives the head the layers of a saved one. Formats 1 to 3 are bounded, and have 64 outputs."""
    layers, prefix = encoder.layers, f"{prefix}layers."
    if (weight := state.get(f"{prefix}{len(layers) - 1}.weight")) is None:
        return
    bounded = f"{prefix}{len(layers) - 3}.weight" in state
    if bounded != encoder.config["bounded"]:
        layers[-3] = _create_head(1, 1, bounded)[1].to(layers[-1].weight)
        encoder.config["bounded"] = bounded
        layers[-1].out_features = len(weight)
        encoder._set_embedding_dim(len(weight))
        resize_tensor(layers[-1].weight, weight.shape)
        resize_tensor(layers[-1].bias, weight.shape[:1])


class MLPEncoder(Encoder):
    """Embeds vectors whose features have any offset and scale.

    Args:
        shape: the shape of one observation. It is flattened.
        embedding_dim: the size of the output.
        double: standardise in float64, for float64 observations with large offsets.
        bounded: clip the inputs and add a LayerNorm. Distant states then have similar embeddings.

    Examples:
        >>> MLPEncoder([3])(torch.zeros(5, 3)).shape
        torch.Size([5, 64])
    """

    def __init__(
        self,
        shape: Sequence[int],
        embedding_dim: int = 64,
        *,
        double: bool = False,
        bounded: bool = False,
    ) -> None:
        super().__init__(
            shape=list(shape), embedding_dim=embedding_dim, double=double, bounded=bounded
        )
        features = math.prod(shape)
        self.standardize = Standardize([features], double=double, bounded=bounded)
        self.first = nn.Linear(features, _HIDDEN_SIZE)
        head = _create_head(_HIDDEN_SIZE, embedding_dim, bounded)
        self.layers = nn.Sequential(nn.ReLU(inplace=True), *head)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        _adapt_head(self, state, prefix)
        self.standardize.bounded = self.config["bounded"]
        super()._load_from_state_dict(state, prefix, *args)

    def forward(self, observation: torch.Tensor) -> torch.Tensor:
        self._check_shape(observation)
        x = self.standardize(observation.reshape(len(observation), -1))
        return self.layers(self.first(x.to(self.first.weight.dtype)))


class DiscreteEncoder(Encoder):
    """Embeds categorical observations, with one table row for each value of each column.

    Args:
        n: the number of consecutive values, or one such number for each column.
        shape: the shape of one observation, if it holds several integers.
        embedding_dim: the size of the output.
    """

    sizes: torch.Tensor

    def __init__(
        self, n: int | Sequence[int], shape: Sequence[int] = (), embedding_dim: int = 64
    ) -> None:
        sizes = torch.as_tensor(n).flatten().expand(math.prod(shape)).clone()
        super().__init__(n=sizes.tolist(), shape=list(shape), embedding_dim=embedding_dim)
        self.register_buffer("sizes", sizes)
        self.table = nn.Parameter(torch.empty(self._get_table_shape(sizes)))
        self.reset_parameters()

    def _get_table_shape(self, sizes: torch.Tensor) -> tuple[int, int, int]:
        blocks = len(sizes) if sizes.min() == sizes.max() else 1
        return blocks, int(sizes.sum()) // blocks, self.embedding_dim

    def reset_parameters(self) -> None:
        fan_in = len(self.sizes) * self.embedding_dim
        nn.init.normal_(self.table, std=1 / (_TABLE_GAIN * fan_in**0.5))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        # Formats 1 and 2 give every column the size of the largest.
        uniform = torch.full_like(self.sizes, int(self.sizes.max()))
        sizes = state.setdefault(f"{prefix}sizes", uniform)
        if sizes.tolist() in (uniform.tolist(), self.sizes.tolist()) and f"{prefix}table" in state:
            self._set_embedding_dim(state[f"{prefix}table"].shape[-1])
            resize_tensor(self.table, self._get_table_shape(sizes))
        super()._load_from_state_dict(state, prefix, *args)

    def forward(self, observation: torch.Tensor) -> torch.Tensor:
        self._check_shape(observation)
        # The remainder is distinct for any range of consecutive values, whatever its start.
        values = observation.long().reshape(len(observation), -1) % self.sizes
        rows = values + self.sizes.cumsum(0) - self.sizes
        return _TABLE_GAIN * self.table.flatten(0, 1)[rows].sum(1)


def find_height_dim(shape: Sequence[int]) -> int:
    """The index of an image's height: of adjacent dimensions, the largest and squarest pair."""
    return max(
        range(len(shape) - 1), key=lambda i: (min(shape[i : i + 2]), shape[i] == shape[i + 1], i)
    )


class _ImageEncoder(Encoder):
    """Takes grey, channels-first, channels-last and stacked images alike."""

    def __init__(self, shape: Sequence[int], embedding_dim: int, **config: Any) -> None:
        super().__init__(shape=list(shape), embedding_dim=embedding_dim, **config)
        if len(shape) < 2 or min(shape[find_height_dim(shape) :][:2]) < 3:
            raise ValueError(f"{tuple(shape)} is not the shape of an image. Use MLPEncoder.")
        self._height_dim = find_height_dim(shape)
        self.height, self.width = shape[self._height_dim : self._height_dim + 2]
        self.channels = math.prod(shape) // (self.height * self.width)
        self.standardize = Standardize([self.channels, 1, 1])
        self.register_buffer("kept_pixels", None)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        # A network of formats 2 and 3 may have learned to mask a noisy screen.
        state.pop(f"{prefix}mask.share", None)
        if (kept := state.pop(f"{prefix}mask.kept", None)) is not None and not kept.all():
            state[f"{prefix}kept_pixels"] = kept
        kept = state.get(f"{prefix}kept_pixels")
        self.kept_pixels = (
            None if kept is None else kept.to(self.standardize.mean.device, copy=True)
        )
        super()._load_from_state_dict(state, prefix, *args)

    def _to_channels_first(self, observation: torch.Tensor) -> torch.Tensor:
        self._check_shape(observation)
        x = observation.movedim((self._height_dim + 1, self._height_dim + 2), (-2, -1))
        x = x.reshape(-1, self.channels, self.height, self.width)
        return x if self.kept_pixels is None else x * self.kept_pixels


class CNNEncoder(_ImageEncoder):
    """Two small convolutions, for images and for grids of category codes.

    Images are first shrunk by a whole factor, to a shorter side of less than 56 pixels. The
    features of an image include their mean over each row, which changes little as a camera turns.

    Args:
        shape: the shape of one observation: grey, channels first or last, or stacked frames.
        embedding_dim: the size of the output.
        bounded: add a LayerNorm, instead of normalising the contrast of each image.

    Attributes:
        adds_appearance: add the first convolution's mean over an image to the embedding. It
            responds to new colours and textures, which the trained layers learn to ignore.

    Examples:
        >>> CNNEncoder([7, 7, 3])(torch.zeros(5, 7, 7, 3, dtype=torch.uint8)).shape
        torch.Size([5, 64])
    """

    is_padded: torch.Tensor
    adds_appearance = False

    def __init__(
        self, shape: Sequence[int], embedding_dim: int = 64, *, bounded: bool = False
    ) -> None:
        super().__init__(shape, embedding_dim, bounded=bounded)
        side = min(self.height, self.width)
        self.shrink = max(1, side // 28)
        first, second = (4, 2) if side < 28 else (6, 3), (3, 2)
        self._is_grid = side < MIN_IMAGE_SIZE
        if self._is_grid:
            first = second = (2, 1)
        self._kernels = first, second
        self._configure_contrast()
        self.register_buffer("is_padded", torch.tensor(True))
        self.row_mean_weight = nn.Buffer(torch.tensor(_ROW_MEAN_WEIGHT))
        self.appearance_weight = nn.Buffer(torch.tensor(_APPEARANCE_WEIGHT))
        self.first = nn.Conv2d(self.channels, 16, *first)
        self.layers = nn.Sequential(
            nn.ReLU(inplace=True),
            nn.Conv2d(16, 32, *second),
            nn.ReLU(inplace=True),
            nn.Flatten(),
            *_create_head(self._configure_padding(True), embedding_dim, bounded),
        )

    def _configure_contrast(self) -> None:
        is_needed = not (self._is_grid or self.config["bounded"])
        contrast = NormalizeContrast(self.channels).train(self.training) if is_needed else None
        self.contrast = contrast and contrast.to(self.standardize.mean.device)

    def _configure_padding(self, is_padded: bool) -> int:
        """Pads so that the strides reach every pixel. Returns the number of output features."""
        (first_kernel, first_stride), (second_kernel, second_stride) = self._kernels
        field = first_kernel + first_stride * (second_kernel - 1)
        stride, round_size = first_stride * second_stride, math.ceil if is_padded else math.floor
        inputs = [round_size(side / self.shrink) for side in (self.height, self.width)]
        outputs = [round_size((side - field) / stride) + 1 for side in inputs]
        height, width = (
            max(0, math.ceil((field + stride * (output - 1) - side) / 2))
            for side, output in zip(inputs, outputs, strict=True)
        )
        self.first.padding = height, width
        self._shrunk_shape = self.channels, *inputs
        return 32 * math.prod(outputs)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        _adapt_head(self, state, prefix)
        if (self.contrast is None) != self.config["bounded"]:
            self._configure_contrast()
        # Formats 1 to 4 use neither mean.
        for name in ("row_mean_weight", "appearance_weight"):
            state.setdefault(prefix + name, torch.tensor(0.0))
        # Formats 1 and 2 have no padding.
        is_padded = bool(state.setdefault(f"{prefix}is_padded", torch.tensor(False)))
        linear: Any = self.layers[4]
        linear.in_features = self._configure_padding(is_padded)
        resize_tensor(linear.weight, (linear.out_features, linear.in_features))
        super()._load_from_state_dict(state, prefix, *args)

    def compress(self, *observations: torch.Tensor) -> tuple[torch.Tensor, ...]:
        (observation,) = observations
        if self.shrink == 1 or observation.shape[1:] == self._shrunk_shape:
            return observations
        chunks = observation.split(max(1, 2**20 // observation[0].numel()))
        return (torch.cat([self._shrink_images(chunk) for chunk in chunks]),)

    def _shrink_images(self, images: torch.Tensor) -> torch.Tensor:
        _, height, width = self._shrunk_shape
        x = average_blocks(self._to_channels_first(images), self.shrink)[..., :height, :width]
        # The networks of formats 1 to 3, which are bounded, were trained without rounding.
        return (
            x.round_().byte() if images.dtype == torch.uint8 and not self.config["bounded"] else x
        )

    def forward(self, observation: torch.Tensor) -> torch.Tensor:
        x = (
            self.compress(observation)[0]
            if self.shrink > 1
            else self._to_channels_first(observation)
        )
        if self.contrast is not None:
            # Its reductions are twice as slow in the channels-last memory format.
            x = self.contrast(x.contiguous())
        x = self.first(self.standardize(x).to(self.first.weight.dtype))
        if self._is_grid:
            return self.layers(x)
        activation, convolution, _, *head = self.layers
        first_features = activation(x)
        x = activation(convolution(first_features))
        x = x.addcmul(x.mean(3, keepdim=True), self.row_mean_weight)
        for layer in head:
            x = layer(x)
        if not self.adds_appearance:
            return x
        appearance = first_features.mean((2, 3))
        appearance = F.pad(appearance, (0, x.shape[1] - appearance.shape[1]))
        return x.addcmul(appearance, self.appearance_weight)


def _create_convolution(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False),
        nn.BatchNorm2d(outputs),
    )


class _ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.branch = nn.Sequential(
            _create_convolution(inputs, outputs, 3, stride),
            nn.ReLU(inplace=True),
            _create_convolution(outputs, outputs, 3, 1),
        )
        self.shortcut = (
            nn.Identity() if stride == 1 else _create_convolution(inputs, outputs, 1, stride)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.relu(self.branch(x) + self.shortcut(x))


class ResNet18Encoder(_ImageEncoder):
    """The paper's encoder, a ResNet-18 (He et al. 2016, https://arxiv.org/abs/1512.03385).

    Args:
        shape: the shape of one observation. The paper uses 120 by 160 RGB.
        embedding_dim: the size of the output.
    """

    def __init__(self, shape: Sequence[int], embedding_dim: int = 512) -> None:
        super().__init__(shape, embedding_dim)
        widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
        self.layers = nn.Sequential(
            _create_convolution(self.channels, 64, 7, 2),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(3, 2, 1),
            *map(_ResidualBlock, widths, widths[1:]),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
        )
        self.last = nn.Linear(512, embedding_dim)

    def forward(self, observation: torch.Tensor) -> torch.Tensor:
        x = self.standardize(self._to_channels_first(observation))
        return self.last(self.layers(x.to(self.last.weight.dtype)))


class JointEncoder(Encoder):
    """Embeds several observations at once, one encoder each, side by side.

    Args:
        encoders: built-in encoders, in the order of the keys.
    """

    def __init__(self, encoders: Sequence[Encoder]) -> None:
        super().__init__(embedding_dim=sum(encoder.embedding_dim for encoder in encoders))
        self.encoders: Any = nn.ModuleList(encoders)

    def compress(self, *observations: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(e.compress(x)[0] for e, x in zip(self.encoders, observations, strict=True))

    def forward(self, *observations: torch.Tensor) -> torch.Tensor:
        parts = [encode(x) for encode, x in zip(self.encoders, observations, strict=True)]
        # Distances keep the size that they have with one key.
        return torch.cat(parts, -1) / math.sqrt(len(parts))
