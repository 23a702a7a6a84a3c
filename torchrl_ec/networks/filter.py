"""Replaces the inputs that the agent does not influence with constants."""

from __future__ import annotations

import torch
from torch import nn

from torchrl_ec._torch import is_cpu_tensor


class InputFilter(nn.Module):
    """Passes the elements of an observation that are kept, and replaces the others.

    Attributes:
        is_kept: false for an element that changes independently of the actions.
        fill: the constant that replaces such an element.
    """

    def __init__(self, example: torch.Tensor) -> None:
        super().__init__()
        self.is_kept = nn.Buffer(torch.ones_like(example, dtype=torch.bool))
        self.fill = nn.Buffer(torch.zeros_like(example))

    def reset_parameters(self) -> None:
        self.is_kept.fill_(True)

    def forward(self, observation: torch.Tensor) -> torch.Tensor:
        if observation.shape[1:] != self.fill.shape:
            raise ValueError(
                f"This network takes observations of shape {tuple(self.fill.shape)}, got "
                f"{tuple(observation.shape[1:])}. Build the network for this env, or give it the "
                "in_keys that it was trained on."
            )
        if is_cpu_tensor(self.is_kept) and self.is_kept.all():
            return observation
        return torch.where(self.is_kept, observation, self.fill.to(observation.dtype))
