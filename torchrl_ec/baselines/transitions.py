"""What the baselines that learn from single transitions share."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn
from torch.nn import functional as F
from torchrl.data import Categorical, OneHot, TensorSpec

from torchrl_ec import Segment
from torchrl_ec._torch import use_mode
from torchrl_ec.data.records import ROUND_FRAMES

MINIBATCH_SIZE = 256
ENCODER_OPTIONS: dict[str, Any] = {"embedding_dim": 64, "bounded": True}


class Transitions(NamedTuple):
    """Flat batches of observations, actions and the following observations."""

    before: list[torch.Tensor]
    actions: torch.Tensor
    after: list[torch.Tensor]


def embed_transitions(
    encoder: nn.Module, transitions: Transitions, training: bool
) -> list[torch.Tensor]:
    """Returns the embeddings before and after the actions, from one forward pass."""
    pairs = zip(transitions.before, transitions.after, strict=True)
    with use_mode(encoder, training=training):
        return list(encoder(*[torch.cat(pair) for pair in pairs]).chunk(2))


def get_latest_frames(state: Any) -> list[torch.Tensor]:
    """The tensors of a state that :meth:`TransitionBuffer.create_state` returned."""
    return list(state.values())


class TransitionBuffer:
    """Collects the transitions of segments, and releases them in shuffled minibatches."""

    def __init__(self, seed: int) -> None:
        self._generator = torch.Generator().manual_seed(seed)
        self._parts: list[list[torch.Tensor]] = []

    @staticmethod
    def create_state(example: Segment) -> TensorDictBase:
        frames = {str(index): x[:, 0].clone() for index, x in enumerate(example.observations)}
        return TensorDict(frames, len(example.is_valid))

    def append(self, segment: Segment, state: TensorDictBase) -> None:
        assert segment.actions is not None
        before = segment.shift_observations(get_latest_frames(state))
        mask = segment.is_valid & ~segment.is_first
        self._parts.append([x[mask] for x in (*before, segment.actions, *segment.observations)])

    def pop_minibatches(self) -> Iterator[Transitions]:
        """Yields one epoch if a round of frames has been collected, and nothing otherwise."""
        if sum(len(part[0]) for part in self._parts) < ROUND_FRAMES:
            return
        columns = [torch.cat(column) for column in zip(*self._parts, strict=True)]
        self._parts, key_count = [], len(columns) // 2
        order = torch.randperm(len(columns[0]), generator=self._generator)
        for indices in order.tensor_split(round(len(order) / MINIBATCH_SIZE)):
            rows = [column[indices] for column in columns]
            yield Transitions(rows[:key_count], rows[key_count], rows[key_count + 1 :])


class InverseModel(nn.Sequential):
    """Predicts the action from the embeddings before and after it."""

    def __init__(self, embedding_dim: int, action_spec: TensorSpec | None) -> None:
        if action_spec is None:
            raise ValueError(
                "This bonus needs an action that is one tensor of a fixed shape, at 'action'."
            )
        self.is_index = type(action_spec) is Categorical and not action_spec.shape
        self.is_discrete = self.is_index or type(action_spec) is OneHot
        self.action_dim: int = action_spec.n if self.is_index else action_spec.shape.numel()
        super().__init__(*create_mlp(2 * embedding_dim, self.action_dim))

    def encode_actions(self, actions: torch.Tensor) -> torch.Tensor:
        if self.is_index and actions.max() >= self.action_dim:
            raise ValueError(
                f"The action {int(actions.max())} did not occur in the first batch. Call "
                "transform.build(env) first, so that the bonus knows the number of actions."
            )
        actions = F.one_hot(actions, self.action_dim) if self.is_index else actions
        return actions.reshape(len(actions), self.action_dim).float()

    def compute_loss(
        self, before: torch.Tensor, actions: torch.Tensor, after: torch.Tensor
    ) -> torch.Tensor:
        prediction = self(torch.cat([before, after], -1))
        loss_function = F.cross_entropy if self.is_discrete else F.mse_loss
        return loss_function(prediction, self.encode_actions(actions))


def create_mlp(input_dim: int, output_dim: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(input_dim, 256), nn.ReLU(), nn.Linear(256, output_dim))
