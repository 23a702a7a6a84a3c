"""Converts Gymnasium spaces to specs."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torchrl.data import Categorical, Composite, MultiCategorical, TensorSpec, Unbounded


def convert_space(space: Any) -> TensorSpec | None:
    """Returns the spec of one value of ``space``, or None if that has no fixed shape, as text.

    The entries of a ``Tuple`` get the keys ``"0"``, ``"1"`` and so on.
    """
    from gymnasium import spaces

    if isinstance(space, spaces.Dict | spaces.Tuple):
        items = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        specs = {str(name): convert_space(entry) for name, entry in items}
        return Composite({name: spec for name, spec in specs.items() if spec is not None})
    if isinstance(space, spaces.Discrete):
        return Categorical(int(space.n))
    if isinstance(space, spaces.MultiDiscrete):
        return MultiCategorical(torch.tensor(space.nvec), space.shape, remove_singleton=False)
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return Unbounded(space.shape, dtype=torch.from_numpy(np.zeros((), space.dtype)).dtype)
    return None


def convert_observation_space(space: Any) -> Composite:
    """As :func:`convert_space`. A space without entries gets the key ``"observation"``."""
    if (spec := convert_space(space)) is None:
        raise TypeError(
            "Expected a TorchRL spec, or a Gymnasium space of arrays with a fixed shape, got "
            f"{space!r}. Convert the observation to arrays in an earlier wrapper."
        )
    return spec if isinstance(spec, Composite) else Composite(observation=spec)
