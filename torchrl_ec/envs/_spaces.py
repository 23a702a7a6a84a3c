"""Converts Gymnasium spaces to TorchRL specs, and actions back to their space."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torchrl.data import Bounded, Categorical, MultiCategorical, TensorSpec, Unbounded

from torchrl_ec.networks.encoders import MIN_IMAGE_SIZE


def get_observation_spaces(space: spaces.Space) -> dict[str, spaces.Space]:
    """Returns the numeric entries of ``space`` by key, and warns about text entries."""
    entries = space.spaces if isinstance(space, spaces.Dict) else {_choose_key(space): space}
    text_keys = [k for k, v in entries.items() if isinstance(v, spaces.Text) or v.dtype == str]
    if len(text_keys) == len(entries):
        raise TypeError(f"The observation space {space} has no numeric entry. Encode its text.")
    if text_keys:
        warnings.warn(
            f"The text observations {text_keys} are dropped. If the task depends on them, "
            "encode them as numbers in a gymnasium.ObservationWrapper.",
            stacklevel=2,
        )
    return {key: entry for key, entry in entries.items() if key not in text_keys}


def _choose_key(space: spaces.Space) -> str:
    shape = space.shape or ()
    is_image = space.dtype == np.uint8 and len(shape) == 3 and sorted(shape)[1] >= MIN_IMAGE_SIZE
    return "pixels" if is_image else "observation"


def create_observation_spec(space: spaces.Space, env_count: int) -> TensorSpec:
    if isinstance(space, spaces.Discrete):
        return Categorical(int(space.n), (env_count,))
    box = space if isinstance(space, spaces.Box) else spaces.flatten_space(space)
    return Unbounded((env_count, *box.shape), dtype=torch.from_numpy(box.low).dtype)


def convert_observations(space: spaces.Space, values: Sequence[Any]) -> np.ndarray:
    """Stacks one observation per env, in the layout of ``create_observation_spec``."""
    if isinstance(space, spaces.Discrete):
        return np.array(values, np.int64) - space.start
    if isinstance(space, spaces.Box):
        return np.array(values, space.dtype).reshape(len(values), *space.shape)
    return np.array([spaces.flatten(space, value) for value in values])


def create_action_spec(space: spaces.Space, env_count: int) -> TensorSpec:
    """Discrete actions start at 0, multi-discrete ones are flat, and a scalar Box has size 1."""
    if isinstance(space, spaces.Discrete):
        return Categorical(int(space.n), (env_count,))
    if isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary):
        sizes = space.nvec if isinstance(space, spaces.MultiDiscrete) else np.full(space.shape, 2)
        return MultiCategorical(sizes.ravel().tolist(), (env_count, sizes.size))
    if isinstance(space, spaces.Box):
        shape = (env_count, *(space.shape or (1,)))
        low, high = (torch.tensor(bound).expand(shape) for bound in (space.low, space.high))
        dtype = low.dtype if low.is_floating_point() else torch.float32
        return Bounded(low.to(dtype), high.to(dtype), shape, dtype=dtype)
    raise TypeError(
        f"The action space must be Box, Discrete, MultiDiscrete or MultiBinary, got {space}. "
        "Convert it with a gymnasium.ActionWrapper."
    )


def convert_actions(space: spaces.Space, actions: np.ndarray) -> list[Any]:
    """Returns one element of ``space`` per env, from the layout of ``create_action_spec``."""
    if isinstance(space, spaces.Discrete):
        return (actions + space.start).tolist()
    actions = actions.reshape(len(actions), *space.shape)
    if isinstance(space, spaces.Box):
        is_float = np.issubdtype(space.dtype, np.floating)
        actions = (actions if is_float else actions.round()).clip(space.low, space.high)
    elif isinstance(space, spaces.MultiDiscrete):
        actions = actions + space.start
    return [np.array(action, space.dtype) for action in actions]
