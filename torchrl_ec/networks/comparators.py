"""Comparators: two embeddings in, the logit that they are near in time out."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from torchrl_ec._checks import check_count, check_range
from torchrl_ec._torch import compute_distances


class Comparator(nn.Module):
    """Base of comparators that can score many pairs faster than by broadcasting.

    Any other module works too, if ``module(a, b)`` broadcasts over leading dimensions.
    """

    def prepare(self, embedding: torch.Tensor) -> torch.Tensor:
        """Precomputes the part of the comparison that does not depend on the query."""
        return embedding

    def query(self, embedding: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        """Logits ``[n, m]`` of embeddings ``[n, d]`` against prepared slots ``[n, m, ...]``."""
        raise NotImplementedError


class DistanceComparator(Comparator):
    """``offset - scale * |a - b|``, with a learned offset.

    Args:
        offset: the initial logit of two equal embeddings.
        scale: a fixed factor on the distance.

    Examples:
        >>> DistanceComparator()(torch.zeros(2), torch.tensor([3.0, 4.0])).item()
        -2.0
    """

    def __init__(self, offset: float = 3.0, scale: float = 1.0) -> None:
        super().__init__()
        check_range("offset", offset)
        check_range("scale", scale, 0)
        self.config = {"offset": offset, "scale": scale}
        self.scale = scale
        self.offset = nn.Parameter(torch.tensor(float(offset)))

    def reset_parameters(self) -> None:
        nn.init.constant_(self.offset, self.config["offset"])

    def forward(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return torch.sub(self.offset, torch.linalg.vector_norm(a - b, dim=-1), alpha=self.scale)

    def query(self, embedding: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        return self.all_pairs(embedding.unsqueeze(-2), slots.to(embedding.dtype)).squeeze(-2)

    def all_pairs(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        """Logits ``[n, p, q]`` of embeddings ``[n, p, d]`` against ``[n, q, d]``."""
        return torch.sub(self.offset, compute_distances(a, b), alpha=self.scale)


class MLPComparator(Comparator):
    """The paper's comparator: both embeddings side by side, through an MLP with BatchNorm.

    Args:
        embedding_dim: the size of one embedding.
        hidden: the width of the hidden layers.
        depth: the number of hidden layers.
        bfloat16: query the memory in bfloat16, which is faster where the hardware has it and
            keeps two to three digits. Training is unaffected.

    Examples:
        >>> MLPComparator(8).eval()(torch.zeros(4, 1, 8), torch.zeros(5, 8)).shape
        torch.Size([4, 5])
    """

    def __init__(
        self, embedding_dim: int = 512, hidden: int = 512, depth: int = 4, *, bfloat16: bool = False
    ) -> None:
        super().__init__()
        sizes = {"embedding_dim": embedding_dim, "hidden": hidden, "depth": depth}
        for name, size in sizes.items():
            check_count(name, size)
        self.config = {**sizes, "bfloat16": bfloat16}
        self.bfloat16_queries = bfloat16
        self.input_norm = nn.BatchNorm1d(2 * embedding_dim)
        widths = [2 * embedding_dim] + [hidden] * (depth - 1)
        self.linears: Any = nn.ModuleList(nn.Linear(width, hidden) for width in widths)
        self.norms: Any = nn.ModuleList(nn.BatchNorm1d(hidden) for _ in widths)
        # One logit is the paper's two-way softmax.
        self.classifier = nn.Linear(hidden, 1)

    def forward(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        pairs = torch.cat(torch.broadcast_tensors(a, b), -1)
        x = self.input_norm(pairs.reshape(-1, pairs.shape[-1])).relu()
        for linear, norm in zip(self.linears, self.norms, strict=True):
            x = norm(linear(x)).relu()
        return self.classifier(x).view(pairs.shape[:-1])

    def prepare(self, embedding: torch.Tensor) -> torch.Tensor:
        return self._apply_first_layer(embedding, half=1)

    def query(self, embedding: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        dtype = slots.dtype
        scale, shift = _get_affine_terms(self.norms[0])
        own = self._apply_first_layer(embedding, half=0) + (self.linears[0].bias * scale + shift)
        x = (slots + own.to(dtype).unsqueeze(-2)).relu_()
        for linear, norm in zip(self.linears[1:], self.norms[1:], strict=True):
            scale, shift = _get_affine_terms(norm)
            weight, bias = linear.weight * scale.unsqueeze(1), linear.bias * scale + shift
            x = F.linear(x, weight.to(dtype), bias.to(dtype)).relu_()
        return (x @ self.classifier.weight[0].to(dtype)).to(embedding.dtype) + self.classifier.bias

    def _apply_first_layer(self, embedding: torch.Tensor, half: int) -> torch.Tensor:
        """One embedding's share of the first layer, which is a sum over the two."""
        scale, shift = (part.chunk(2)[half] for part in _get_affine_terms(self.input_norm))
        weight = self.linears[0].weight.chunk(2, dim=1)[half]
        x = (
            F.linear((embedding * scale + shift).relu(), weight)
            * _get_affine_terms(self.norms[0])[0]
        )
        return x.bfloat16() if self.bfloat16_queries else x


def _get_affine_terms(norm: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """A BatchNorm in eval mode, as a scale and a shift."""
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return scale, norm.bias - norm.running_mean * scale
