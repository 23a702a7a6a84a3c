"""Chooses built-in parts for an observation, and turns them into plain data and back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torchrl.data import Categorical, TensorSpec
from torchrl.data.tensor_specs import Binary

from torchrl_ec.data.specs import describe_spec
from torchrl_ec.networks.comparators import DistanceComparator, MLPComparator
from torchrl_ec.networks.encoders import (
    CNNEncoder,
    DiscreteEncoder,
    Encoder,
    JointEncoder,
    MLPEncoder,
    ResNet18Encoder,
    find_height_dim,
)

EMBEDDING_DIM = 32
# A smaller matrix of floats may be a stack of vectors, each feature with its own scale.
_MIN_FLOAT_MATRIX_SIZE = 128 * 128
_PARTS: dict[str, type[nn.Module]] = {
    part.__name__: part
    for part in (
        CNNEncoder,
        DiscreteEncoder,
        MLPEncoder,
        ResNet18Encoder,
        DistanceComparator,
        MLPComparator,
        nn.Identity,
    )
}


def create_encoder(
    specs: Sequence[TensorSpec],
    batch_dims: int = 0,
    kind: str = "auto",
    *,
    embedding_dim: int = EMBEDDING_DIM,
    bounded: bool = False,
) -> Encoder:
    """Returns the built-in encoder for observations, which takes one tensor for each spec.

    Args:
        specs: the spec of each observation.
        batch_dims: the number of leading dimensions of the specs that are batch dimensions.
        kind: as ``encoder`` in :meth:`ReachabilityNetwork.from_spec`.
        embedding_dim: the size of each observation's embedding. ResNet-18 has 512.
        bounded: as for :class:`MLPEncoder` and :class:`CNNEncoder`.
    """
    parts = [_create_leaf_encoder(spec, batch_dims, kind, embedding_dim, bounded) for spec in specs]
    return parts[0] if len(parts) == 1 else JointEncoder(parts)


def _create_leaf_encoder(
    spec: TensorSpec, batch_dims: int, kind: str, embedding_dim: int, bounded: bool
) -> Encoder:
    shape = spec.shape[batch_dims:]
    if kind == "resnet18":
        return ResNet18Encoder(shape)
    if kind == "cnn" or (kind == "auto" and is_image(shape, spec.dtype)):
        return CNNEncoder(shape, embedding_dim, bounded=bounded)
    if kind == "auto" and isinstance(spec, Categorical) and not isinstance(spec, Binary):
        description = describe_spec(spec, batch_dims)
        return DiscreteEncoder(description.get("nvec") or description["n"], shape, embedding_dim)
    return MLPEncoder(shape, embedding_dim, double=spec.dtype == torch.float64, bounded=bounded)


def is_image(shape: torch.Size, dtype: torch.dtype) -> bool:
    is_small_matrix = len(shape) == 2 and shape.numel() < _MIN_FLOAT_MATRIX_SIZE
    if len(shape) < 2 or (is_small_matrix and dtype.is_floating_point):
        return False
    return min(shape[find_height_dim(shape) :][:2]) >= 5


def describe_module(module: nn.Module) -> dict[str, Any]:
    """The description of a built-in part. Of any other module, only its name."""
    name = type(module).__name__
    if type(module) is JointEncoder:
        return {"name": name, "parts": [describe_module(part) for part in module.encoders]}
    if _PARTS.get(name) is type(module):
        return {"name": name, "config": getattr(module, "config", {})}
    return {"name": name}


def build_module(description: dict[str, Any], existing: nn.Module | None = None) -> Any:
    """Builds a built-in part. For any other, it returns ``existing``."""
    if "parts" in description:
        return JointEncoder([build_module(part) for part in description["parts"]])
    if "config" not in description:
        if existing is not None:
            return existing
        raise ValueError(
            f"The saved network holds a {description['name']}, which is not a built-in part. Build "
            "the network yourself, and call ReachabilityNetwork.load(path, into=network)."
        )
    part = _PARTS[description["name"]]
    # In formats 1 to 3, these have no such option, and are always bounded.
    defaults = {"bounded": True} if part in (CNNEncoder, MLPEncoder) else {}
    return part(**defaults | description["config"])
