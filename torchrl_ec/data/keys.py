"""Resolves the observation, action, reward and done keys, in specs and in data alike."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase, unravel_key
from tensordict.utils import NestedKey
from torchrl.data import Composite, NonTensor, TensorSpec

type Source = Composite | TensorDictBase
_PREFERRED_NAMES = {"pixels", "observation", "image"}
_METADATA_NAMES = {"step_count", "is_init", "done", "terminated", "truncated"}


def to_path(key: NestedKey) -> tuple[str, ...]:
    flat_key: Any = unravel_key(key)
    return (flat_key,) if isinstance(flat_key, str) else flat_key


def to_key_list(keys: NestedKey | Sequence[NestedKey] | None) -> list[NestedKey]:
    """A list holds several keys. As everywhere in TorchRL, a tuple is one nested key."""
    if keys is None:
        return []
    if isinstance(keys, str | tuple):
        return [unravel_key(keys)]
    return [unravel_key(key if isinstance(key, str) else tuple(key)) for key in keys]


def get_sibling_key(key: NestedKey, name: str) -> NestedKey:
    return unravel_key((*to_path(key)[:-1], name))


def get_copy_key(key: NestedKey) -> NestedKey:
    """The key of the copy that a transform keeps of an observation that later ones overwrite."""
    return get_sibling_key(key, f"curiosity_{to_path(key)[-1]}")


def get_enclosing_keys(key: NestedKey, name: str) -> list[NestedKey]:
    """The keys at which an entry ``name`` would apply to ``key``, outermost first."""
    path = to_path(key)
    return [unravel_key((*path[:depth], name)) for depth in range(len(path))]


def get_tensor_keys(source: Source) -> list[NestedKey]:
    return [
        key
        for key, value in source.items(True, True)
        if isinstance(value, torch.Tensor | TensorSpec) and not isinstance(value, NonTensor)
    ]


def get_stream_shape(source: Source, key: NestedKey) -> torch.Size:
    """The batch shape of the group that holds ``key``: envs, and then agents if any."""
    return source.shape if isinstance(key, str) else source[to_path(key)[:-1]].shape


def find_observation_keys(
    source: Source, keys: Sequence[NestedKey], excluded: Collection[NestedKey] = ()
) -> list[NestedKey]:
    """Validates ``keys`` against ``source``, or infers the observation if ``keys`` is empty."""
    available = get_tensor_keys(source)
    if not keys:
        candidates = [k for k in available if k not in excluded and is_observation_key(k)]
        keys = [key for key in candidates if to_path(key)[-1] in _PREFERRED_NAMES] or candidates
        if len(keys) != 1:
            raise ValueError(
                f"The observation is ambiguous: the candidates are {keys or available}. "
                "Name one or more of them with in_keys=[...]."
            )
    for key in keys:
        if key not in available:
            raise KeyError(f"There is no tensor at {key!r}. Choose in_keys among {available}.")
    if len({get_stream_shape(source, key) for key in keys}) > 1:
        raise ValueError(
            f"The keys {keys} belong to groups with different batch shapes. "
            "Use one transform for each group of agents."
        )
    return list(keys)


def is_observation_key(key: NestedKey) -> bool:
    path = to_path(key)
    # "info" holds privileged state, such as the true position.
    return not (
        {"info", "next", "collector"} & set(path)
        or path[-1] in _METADATA_NAMES
        or path[-1].endswith(("reward", "mask"))
        or path[-1].startswith(("_", "curiosity_", "recurrent_state"))
    )


def find_nearest_key(source: Source, name: str, observation_key: NestedKey) -> NestedKey | None:
    """The only key of ``source``, or else the entry ``name`` nearest to the observation."""
    available = get_tensor_keys(source)
    candidates = available if len(available) == 1 else get_enclosing_keys(observation_key, name)
    return next((key for key in reversed(candidates) if key in available), None)


def broadcast_mask(mask: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Converts a flag of an env or of its agents, with or without a trailing 1, to ``shape``."""
    if mask.ndim > len(shape):
        is_single = mask.numel() == shape.numel()
        mask = mask.reshape(shape) if is_single else mask.flatten(len(shape)).any(-1)
    if mask.shape != shape:
        mask = mask.reshape(*mask.shape, *[1] * (len(shape) - mask.ndim)).expand(shape)
    return mask


def read_flags(
    data: TensorDictBase, keys: Sequence[NestedKey], shape: torch.Size, device: torch.device
) -> torch.Tensor:
    """Whether any of the flags that ``data`` has at ``keys`` is set, in ``shape``."""
    flags = [flag for key in keys if (flag := data.get(key, None)) is not None]
    if not flags:
        return torch.zeros(shape, dtype=torch.bool, device=device)
    return functools.reduce(torch.logical_or, [broadcast_mask(f.to(device), shape) for f in flags])


def read_agent_mask(data: TensorDictBase, key: NestedKey) -> torch.Tensor | None:
    """The ``"mask"`` with which a multi-agent env marks the agents that have an observation."""
    if isinstance(key, str):
        return None
    mask, shape = data.get(get_sibling_key(key, "mask"), None), get_stream_shape(data, key)
    if mask is None or mask.dtype != torch.bool or mask.numel() != shape.numel():
        return None
    return mask.reshape(shape)


def sum_stream_rewards(reward: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """The total of each stream in ``shape``, in float32. Agents that share a reward each get it."""
    dims = len(shape)
    while reward.shape[:dims] != shape[:dims]:
        dims -= 1
    totals = reward.detach().reshape(*shape[:dims], *[1] * (len(shape) - dims), -1)
    return totals.sum(-1, dtype=torch.float32).expand(shape)


def read_action(
    data: TensorDictBase, key: NestedKey | None, shape: torch.Size
) -> torch.Tensor | None:
    """The action of each stream in ``shape``. Agents that share an action each get a copy."""
    action = None if key is None else data.get(key, None)
    if key is None or not isinstance(action, torch.Tensor):
        return None
    dims = min(len(shape), len(get_stream_shape(data, key)))
    if dims == len(shape):
        return action.detach()
    action_shape = action.shape[dims:]
    action = action.detach().reshape(shape[:dims] + (1,) * (len(shape) - dims) + action_shape)
    return action.expand(shape + action_shape)
