"""Action distributions for each kind of action spec, and the policy's action history."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from torch import distributions, nn
from torch.nn import functional as F
from torchrl.data import Categorical, Composite, MultiCategorical, TensorSpec, Unbounded
from torchrl.envs import Transform
from torchrl.modules import IndependentNormal

_POLICY_ACTION_KEY = "_policy_action"


class _Categorical(distributions.Distribution):
    """As ``distributions.Categorical``, with fewer operations, which dominate small batches."""

    def __init__(self, logits: torch.Tensor) -> None:
        self.logits = logits.log_softmax(-1)
        super().__init__(logits.shape[:-1], validate_args=False)

    @property
    def mode(self) -> torch.Tensor:
        return self.logits.argmax(-1)

    def sample(self, sample_shape: Sequence[int] = ()) -> torch.Tensor:
        # The Gumbel-max trick.
        noise = self.logits.new_empty((*sample_shape, *self.logits.shape)).exponential_()
        return (self.logits - noise.log_()).argmax(-1)

    def log_prob(self, value: torch.Tensor) -> torch.Tensor:
        return self.logits.gather(-1, value.unsqueeze(-1)).squeeze(-1)

    def entropy(self) -> torch.Tensor:
        return -(self.logits.exp() * self.logits).sum(-1)


class DiscreteActions(nn.Module):
    """A categorical action, or several independent ones."""

    def __init__(self, spec: TensorSpec) -> None:
        super().__init__()
        is_multi = isinstance(spec, MultiCategorical)
        counts = spec.nvec[0] if is_multi else torch.tensor(spec.n)
        is_padding = torch.arange(int(counts.max())) >= counts[..., None]
        self.is_padding = nn.Buffer(is_padding, persistent=False)
        self.one_hot = nn.Buffer(torch.eye(is_padding.shape[-1]), persistent=False)
        self.is_multi, self.size = is_multi, is_padding.numel()

    def create_distribution(
        self, logits: torch.Tensor, log_std: torch.Tensor
    ) -> distributions.Distribution:
        if not self.is_multi:
            return _Categorical(logits)
        logits = logits.unflatten(-1, self.is_padding.shape).masked_fill(self.is_padding, -1e9)
        return distributions.Independent(_Categorical(logits), 1, validate_args=False)

    def encode_action(self, action: torch.Tensor) -> torch.Tensor:
        return F.embedding(action, self.one_hot).flatten(1)


class ContinuousActions(nn.Module):
    """A diagonal Gaussian. With ``scale_actions``, [-1, 1] maps to the finite bounds."""

    def __init__(self, spec: TensorSpec, scale_actions: bool) -> None:
        super().__init__()
        low, high = spec.low[0].float(), spec.high[0].float()
        is_scaled = (high - low).isfinite() & (high > low) & scale_actions
        center = torch.where(is_scaled, (high + low) / 2, 0)
        self.center = nn.Buffer(center, persistent=False)
        self.half_range = nn.Buffer(torch.where(is_scaled, (high - low) / 2, 1), persistent=False)
        self.size = center.numel()

    def create_distribution(
        self, output: torch.Tensor, log_std: torch.Tensor
    ) -> distributions.Distribution:
        mean = self.center + self.half_range * output.unflatten(-1, self.center.shape)
        std = (self.half_range * log_std.exp()).expand_as(mean)
        return IndependentNormal(mean, std, event_dim=self.center.ndim)

    def encode_action(self, action: torch.Tensor) -> torch.Tensor:
        return ((action - self.center) / self.half_range).flatten(1).clamp(-1, 1).float()


def create_action_codec(
    spec: TensorSpec, scale_actions: bool
) -> DiscreteActions | ContinuousActions:
    """Returns the module for an action spec of shape ``[envs, ...]``."""
    if isinstance(spec, Categorical | MultiCategorical):
        return DiscreteActions(spec)
    return ContinuousActions(spec, scale_actions)


class RecentActions(Transform):
    """Writes ``"recent_actions"``: the last action, and an exponentially decaying sum of all."""

    def __init__(self, action_spec: TensorSpec, scale_actions: bool) -> None:
        super().__init__()
        self.codec = create_action_codec(action_spec, scale_actions)

    def transform_observation_spec(self, spec: Composite) -> Composite:
        shape = (*spec.shape, 2 * self.codec.size)
        return spec.set("recent_actions", Unbounded(shape, device=spec.device))

    def _reset(self, tensordict: TensorDictBase, reset: TensorDictBase) -> TensorDictBase:
        zeros = torch.zeros(*reset.shape, 2 * self.codec.size, device=reset.device)
        return reset.set("recent_actions", zeros)

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        # NoisyTV replaces the action before the step.
        return tensordict.set(_POLICY_ACTION_KEY, tensordict.get("action"))

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        codec = self.codec
        last = codec.encode_action(tensordict.get(_POLICY_ACTION_KEY))
        trace = (0.8 * tensordict.get("recent_actions")[:, codec.size :]).add_(last, alpha=0.4)
        return next_tensordict.set("recent_actions", torch.cat([last, trace], -1))
