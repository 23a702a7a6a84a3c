"""The interface that a bonus implements."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn
from torchrl.data import TensorSpec

from torchrl_ec.data.segment import Segment
from torchrl_ec.networks.formats import flatten_optimizer_state
from torchrl_ec.networks.link import LinkedModule


class Scores(NamedTuple):
    """The output of a scorer. Every tensor has the shape ``[streams, time]``.

    Attributes:
        bonus: the bonus before scaling.
        metrics: values whose means per step ``health()`` reports.
        details: values that ``score(details=True)`` writes.
    """

    bonus: torch.Tensor
    metrics: Mapping[str, torch.Tensor] = {}
    details: Mapping[str, torch.Tensor] = {}


class Scorer(nn.Module):
    """Base class of bonuses, which an :class:`IntrinsicRewardTransform` connects to an env.

    Only :meth:`score_segment` is required. What belongs to an episode goes in the state, and what
    lasts across episodes goes in buffers and submodules. Those are checkpointed, as is every
    optimiser that is an attribute of the scorer.

    Attributes:
        uses_actions: if false, ``Segment.actions`` is ``None``, which saves time.
        is_movable: if false, the scorer ignores ``to()``, which TorchRL calls on transforms.
    """

    uses_actions = is_movable = True

    def build(self, observation_specs: list[TensorSpec], action_spec: TensorSpec | None) -> None:
        """Creates the modules whose sizes depend on the env. It is called once.

        The specs give the shape, dtype and categories of one stream's data, but no bounds.
        """

    def create_state(self, example: Segment) -> TensorDictBase:
        """Returns the state of the streams of ``example``, with ``batch_size=[streams]``."""
        return TensorDict(batch_size=len(example.is_valid))

    def score_segment(self, segment: Segment, state: TensorDictBase) -> Scores:
        """Returns the bonuses, and updates ``state``. It runs without gradients."""
        raise NotImplementedError(f"{type(self).__name__} must implement score_segment().")

    def train_on_segment(self, segment: Segment, state: TensorDictBase) -> None:
        """Learns from a segment that was just scored. Gradients are enabled."""

    def record_episodes(self, returns: torch.Tensor, lengths: torch.Tensor) -> None:
        """Receives the task's return and the step count of the episodes since the last call."""

    def get_metrics(self) -> dict[str, float]:
        """Returns further entries for ``health()``."""
        return {}

    def get_followed_network(self) -> LinkedModule | None:
        """Returns the network, if any, whose weights a learner in another process may update."""
        return None

    def get_device(self) -> torch.device | None:
        """Returns the device to which segments are moved, or None to leave them where they are."""
        return next((x.device for x in itertools.chain(self.parameters(), self.buffers())), None)

    def _get_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return {k: v for k, v in vars(self).items() if isinstance(v, torch.optim.Optimizer)}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, optimizer in self._get_optimizers().items():
            destination.update(flatten_optimizer_state(prefix + name, optimizer.state_dict()))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        # The extra state comes first, since it may create an optimiser.
        if f"{prefix}_extra_state" in state:
            self.set_extra_state(state[f"{prefix}_extra_state"])
        for name, optimizer in self._get_optimizers().items():
            entries: dict[int, dict[str, torch.Tensor]] = {}
            for key in [key for key in state if key.startswith(f"{prefix}{name}.")]:
                *_, index, field = key.split(".")
                entries.setdefault(int(index), {})[field] = state.pop(key).clone()
            optimizer.load_state_dict({**optimizer.state_dict(), "state": entries})
        super()._load_from_state_dict(state, prefix, *args)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        if self.is_movable:
            super()._apply(fn, recurse)
            for optimizer in self._get_optimizers().values():
                # This casts the optimiser's state to the device and dtype of the parameters.
                optimizer.load_state_dict(optimizer.state_dict())
        return self
