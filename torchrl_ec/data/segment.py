"""The input of every scorer."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from tensordict.utils import expand_as_right

from torchrl_ec._torch import is_cpu_tensor


class Segment(NamedTuple):
    """Consecutive observations of several streams. A stream is one env, or one agent of an env.

    Every tensor has the shape ``[streams, time, ...]``. A step or a reset of an env is a segment
    with ``time == 1``, and a collector's batch is a longer one.

    Attributes:
        observations: one tensor for each of the transform's ``in_keys``.
        actions: the action that preceded each observation, undefined where ``is_first``. It is
            ``None`` unless the action is one tensor of a fixed shape.
        is_first: true for the first observation of an episode, whose bonus is discarded.
        is_valid: false for padding, skipped steps and the last step of an episode. There the
            values are finite but undefined, the state must not change, and the bonus is discarded.
        rewards: the task's reward for the step that led to each observation, also for an
            episode's last step. It is 0 for first observations and padding, and may be ``None``.
    """

    observations: tuple[torch.Tensor, ...]
    actions: torch.Tensor | None
    is_first: torch.Tensor
    is_valid: torch.Tensor
    rewards: torch.Tensor | None = None

    def apply(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Segment:
        """Returns a segment with ``function`` applied to every tensor."""
        return Segment(
            tuple(function(x) for x in self.observations),
            None if self.actions is None else function(self.actions),
            function(self.is_first),
            function(self.is_valid),
            None if self.rewards is None else function(self.rewards),
        )

    def shift_observations(self, latest: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Returns the last valid observation before each one, and updates ``latest`` in place.

        Args:
            latest: for each key, the last valid observation before the segment, ``[streams, ...]``.
        """
        stream_count, length = self.is_valid.shape
        pairs = list(zip(latest, self.observations, strict=True))
        if length == 1:
            previous = [old.unsqueeze(1).clone() for old in latest]
            for old, new in pairs:
                old.copy_(select_rows(self.is_valid[:, 0], new[:, 0], old))
            return previous
        times = torch.arange(length + 1, device=self.is_valid.device)
        times = (times * torch.nn.functional.pad(self.is_valid, (1, 0))).cummax(1).values
        rows = torch.arange(stream_count, device=times.device).unsqueeze(1)
        shifted = [torch.cat([old.unsqueeze(1), new], 1)[rows, times] for old, new in pairs]
        for old, frames in zip(latest, shifted, strict=True):
            old.copy_(frames[:, -1])
        return [frames[:, :-1] for frames in shifted]


def select_rows(mask: torch.Tensor, new: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
    """Selects ``new`` where ``mask`` is true, and ``old`` elsewhere. It may return ``new``."""
    if is_cpu_tensor(mask) and mask.all():
        return new
    return torch.where(expand_as_right(mask, new), new, old)


def to_supported_dtype(observation: torch.Tensor) -> torch.Tensor:
    """Converts the unsigned types that most torch operations do not implement."""
    is_supported = observation.dtype not in (torch.uint16, torch.uint32, torch.uint64)
    return observation if is_supported else observation.float()


def view_as_bytes(tensor: torch.Tensor, batch_dims: int) -> torch.Tensor:
    size = tensor.shape[batch_dims:].numel() * tensor.element_size()
    flat = tensor.reshape(-1)
    flat = flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).view(*tensor.shape[:batch_dims], size)


def detect_changes(
    first: Sequence[torch.Tensor], second: Sequence[torch.Tensor], batch_dims: int
) -> torch.Tensor:
    """Whether the observations differ in any bit of any key."""
    # On the CPU, amax() is much faster than any().
    changes = [
        (view_as_bytes(a, batch_dims) ^ view_as_bytes(b, batch_dims)).amax(-1)
        for a, b in zip(first, second, strict=True)
    ]
    return (changes[0] if len(changes) == 1 else torch.stack(changes).amax(0)).bool()


def normalize_segment(segment: Segment, is_started: torch.Tensor) -> Segment:
    """Establishes the guarantees of :class:`Segment`, and updates ``is_started`` in place.

    In the input, ``is_first`` marks resets, also those without a valid observation. An episode
    then starts at its first valid observation, as does that of a stream with ``is_started`` false.
    """
    is_reset, is_valid = segment.is_first, segment.is_valid
    if is_valid.shape[1] == 1:
        is_running = is_started.unsqueeze(1)
        is_first = is_valid > is_running.masked_fill_(is_reset, False)
        is_running |= is_valid
    else:
        episodes = is_reset.cumsum(1) + 1
        started = torch.cat([is_started.unsqueeze(1), episodes * is_valid], 1).cummax(1).values
        is_first = started.diff(dim=1) > 0
        is_started.copy_(started[:, -1] == episodes[:, -1])
    observations = tuple(_sanitize(to_supported_dtype(x), is_valid) for x in segment.observations)
    return segment._replace(observations=observations, is_first=is_first)


def _sanitize(observation: torch.Tensor, is_valid: torch.Tensor) -> torch.Tensor:
    if not observation.is_floating_point():
        return observation
    if is_valid.shape[1] == 1 and not is_cpu_tensor(is_valid):
        # Reading the result would synchronise. The pipeline's check of the bonus reports it later.
        return select_rows(is_valid, observation, observation.new_zeros(()))
    if math.isfinite(observation.sum()):
        return observation
    observation = select_rows(is_valid, observation, observation.new_zeros(()))
    if not observation.isfinite().all():
        stream = int((~observation.isfinite()).nonzero()[0, 0])
        raise ValueError(
            f"An observation of stream {stream} is not finite (NaN or inf) in mid-episode. "
            "Fix the env, or replace such values in an earlier transform."
        )
    return observation
