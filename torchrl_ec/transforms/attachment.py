"""Converts the resets and steps of one env into segments."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torchrl.envs import EnvBase, Transform

from torchrl_ec.data.keys import (
    broadcast_mask,
    get_enclosing_keys,
    get_stream_shape,
    read_action,
    read_agent_mask,
    read_flags,
    sum_stream_rewards,
)
from torchrl_ec.data.segment import Segment
from torchrl_ec.data.streams import StreamStates

# The action at this transform's position, which earlier transforms may change for the env.
ACTION_KEY = "_curiosity_action"
# An env that is not batch-locked steps a subset of its rows, so each row carries its index.
ROW_KEY = "curiosity_row"


class Attachment:
    """The state that belongs to one base env, shared by the clones of a transform on that env.

    Attributes:
        shape: the stream shape of the last reset.
        autoreset_output: the output of a step in which the env may have reset itself.
    """

    def __init__(self, evaluation: bool = False) -> None:
        self.env: weakref.ref[EnvBase] | None = None
        self.evaluation = evaluation
        self.states = StreamStates()
        self.shape: torch.Size | None = None
        self.autoreset_output: TensorDictBase | None = None
        # TorchRL's partial clones of a chain cannot see the transforms that cause these.
        self.has_multi_action = self.skips_frames = self.copies_observations = False
        self.reward_transforms: list[Transform] = []

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "env": None}


class StepReader(NamedTuple):
    """The keys of a transform, resolved for one env."""

    keys: Sequence[NestedKey]
    done_keys: Sequence[NestedKey]
    zero_action: torch.Tensor | None

    def read_reset_mask(self, data: TensorDictBase | None) -> torch.Tensor | None:
        """As in TorchRL, the outermost mask applies. ``None`` stands for all streams."""
        if data is None:
            return None
        keys = get_enclosing_keys(self.keys[0], "_reset")
        return next((mask for key in keys if (mask := data.get(key, None)) is not None), None)

    def read_done(self, output: TensorDictBase) -> torch.Tensor:
        shape, device = get_stream_shape(output, self.keys[0]), output.get(self.keys[0]).device
        return read_flags(output, self.done_keys, shape, device)

    def read_reset(self, output: TensorDictBase, mask: torch.Tensor | None) -> Segment:
        shape, device = get_stream_shape(output, self.keys[0]), output.get(self.keys[0]).device
        mask = torch.ones((), dtype=torch.bool, device=device) if mask is None else mask
        is_reset = broadcast_mask(mask.to(device), shape)
        action = self.zero_action
        action = None if action is None else action.new_zeros(shape + action.shape, device=device)
        rewards = torch.zeros(shape, device=device)
        return self._create_segment(output, action, is_reset, is_reset, rewards)

    def read_step(
        self, data: TensorDictBase, output: TensorDictBase, reward: torch.Tensor
    ) -> Segment:
        is_valid, action = ~self.read_done(output), None
        rewards = sum_stream_rewards(reward.to(is_valid.device), is_valid.shape)
        if (is_stepped := data.get("_step", None)) is not None:
            is_stepped = broadcast_mask(is_stepped.to(is_valid.device), is_valid.shape)
            is_valid, rewards = is_valid & is_stepped, rewards * is_stepped
        if self.zero_action is not None:
            action = data.get(ACTION_KEY, self.zero_action)
            action = action.to(is_valid.device).expand(is_valid.shape + self.zero_action.shape)
        return self._create_segment(output, action, torch.zeros_like(is_valid), is_valid, rewards)

    def record_action(self, data: TensorDictBase, action_key: NestedKey | None) -> None:
        if self.zero_action is not None and data.get(self.keys[0], None) is not None:
            action = read_action(data, action_key, get_stream_shape(data, self.keys[0]))
            if action is not None:
                data.set(ACTION_KEY, action)

    def _create_segment(
        self,
        output: TensorDictBase,
        action: torch.Tensor | None,
        is_reset: torch.Tensor,
        is_valid: torch.Tensor,
        rewards: torch.Tensor,
    ) -> Segment:
        if (is_present := read_agent_mask(output, self.keys[0])) is not None:
            is_valid = is_valid & is_present
        observations = tuple(output.get(key).detach() for key in self.keys)
        segment, dims = Segment(observations, action, is_reset, is_valid, rewards), is_valid.ndim
        if dims == 1:
            return segment.apply(lambda x: x.unsqueeze(1))
        return segment.apply(lambda x: x.reshape(-1, 1, *x.shape[dims:]))
