"""Describes the observation or action of one stream as plain data, which a checkpoint can hold."""

from __future__ import annotations

from typing import Any

import torch
from torchrl.data import Binary, Categorical, MultiCategorical, OneHot, TensorSpec, Unbounded

Description = dict[str, Any]


def describe_spec(spec: TensorSpec, batch_dims: int) -> Description:
    shape = list(spec.shape[batch_dims:])
    description: Description = {"shape": shape, "dtype": str(spec.dtype).removeprefix("torch.")}
    if isinstance(spec, MultiCategorical):
        description["nvec"] = spec.nvec.expand(spec.shape)[(0,) * batch_dims].tolist()
    elif isinstance(spec, Categorical) and not isinstance(spec, Binary):
        description["n"] = int(spec.n)
    elif type(spec) is OneHot:
        description["one_hot"] = True
    return description


def describe_tensor(tensor: torch.Tensor, batch_dims: int, min_categories: int = 1) -> Description:
    """Infers a description from data, in which a single integer is taken for a category."""
    description = describe_spec(Unbounded(tensor.shape[batch_dims:], dtype=tensor.dtype), 0)
    if tensor.dtype == torch.int64 and tensor.ndim == batch_dims:
        description["n"] = max(min_categories, int(tensor.max()) + 1)
    elif tensor.dtype in (torch.int64, torch.bool) and tensor.ndim == batch_dims + 1:
        description["one_hot"] = bool(((tensor == 1).sum(-1) == tensor.ne(0).sum(-1)).all())
    return description


def create_spec(description: Description) -> TensorSpec:
    shape, dtype = torch.Size(description["shape"]), getattr(torch, description["dtype"])
    if "nvec" in description:
        return MultiCategorical(description["nvec"], shape, dtype=dtype, remove_singleton=False)
    if "n" in description:
        return Categorical(description["n"], shape, dtype=dtype)
    if description.get("one_hot"):
        return OneHot(shape[-1], shape, dtype=dtype)
    return Unbounded(shape, dtype=dtype)
