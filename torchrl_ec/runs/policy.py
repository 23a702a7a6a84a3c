"""The example's actor-critic."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType, TensorDictModuleBase
from torch import distributions, nn
from torchrl.envs import EnvBase, exploration_type

from torchrl_ec.runs.actions import DiscreteActions, create_action_codec
from torchrl_ec.runs.encoders import HIDDEN_SIZE, GridEncoder, ImageEncoder, VectorEncoder

_SPATIAL_ENCODERS = {"grid": GridEncoder, "image": ImageEncoder}
_MIN_VALUE_SCALE = 1e-3
# The critic learns a smaller drop of the values quickly enough by itself.
_MAX_RESCALE_FACTOR = 1 / 8


class ActorCritic(TensorDictModuleBase):
    """A policy and a value function on shared features.

    A call writes ``"action"``, ``"action_log_prob"`` and ``"state_value"``. It samples the action,
    unless a deterministic ``ExplorationType`` is set.

    Args:
        env: gives the specs, with one batch dimension.
        inputs: maps each observation key to its encoder: ``"grid"``, ``"image"`` or ``"vector"``.
        scale_actions: whether continuous actions are scaled to their bounds.
        log_std: the initial log standard deviation of continuous actions.
    """

    def __init__(
        self, env: EnvBase, inputs: Mapping[str, str], scale_actions: bool, log_std: float = 0.0
    ) -> None:
        super().__init__()
        self.in_keys = ["recent_actions", *inputs]
        self.out_keys = ["action", "action_log_prob", "state_value"]
        self.dist_sample_keys, self.log_prob_keys = ["action"], ["action_log_prob"]
        specs = env.observation_spec
        self.encoders, self.encoder_keys = nn.ModuleList(), []
        for key, kind in inputs.items():
            if kind != "vector":
                self.encoders.append(_SPATIAL_ENCODERS[kind](specs[key]))
                self.encoder_keys.append([key])
        if vector_keys := [key for key, kind in inputs.items() if kind == "vector"]:
            self.encoders.append(VectorEncoder([specs[key] for key in vector_keys]))
            self.encoder_keys.append(vector_keys)
        self.codec = create_action_codec(env.action_spec, scale_actions)
        self.is_discrete = isinstance(self.codec, DiscreteActions)
        # Checkpoints store the optimiser's state in the order of these parameters.
        self.log_std = nn.Parameter(torch.full(env.action_spec.shape[1:], float(log_std)))
        self.recent = nn.Linear(2 * self.codec.size, HIDDEN_SIZE, bias=False)
        self.norm = nn.LayerNorm(HIDDEN_SIZE)
        self.actor = nn.Linear(HIDDEN_SIZE, self.codec.size)
        self.critic = nn.Linear(HIDDEN_SIZE, 1)
        self.value_scale = nn.Buffer(torch.tensor(_MIN_VALUE_SCALE))
        for layer in [*self.encoders.modules(), self.actor, self.critic]:
            if isinstance(layer, nn.Linear | nn.Conv2d):
                gain = 0.01 if layer in (self.actor, self.critic) else 2**0.5
                nn.init.orthogonal_(layer.weight, gain)
                nn.init.zeros_(layer.get_parameter("bias"))
        nn.init.normal_(self.recent.weight, std=0.3)

    def get_dist(self, tensordict: TensorDictBase) -> distributions.Distribution:
        """Returns the action distribution, as TorchRL's losses require, and writes the value."""
        recent_actions = tensordict.get("recent_actions")
        hidden, last_batch_dim = self.recent(recent_actions), recent_actions.ndim - 2
        for encoder, keys in zip(self.encoders, self.encoder_keys, strict=True):
            observations = [tensordict.get(key).flatten(0, last_batch_dim) for key in keys]
            hidden = hidden + encoder(*observations).view_as(hidden)
        hidden = self.norm(hidden).relu()
        tensordict.set("state_value", self.critic(hidden) * self.value_scale)
        return self.codec.create_distribution(self.actor(hidden), self.log_std)

    def forward(self, tensordict: TensorDictBase, **kwargs: Any) -> TensorDictBase:
        distribution = self.get_dist(tensordict)
        is_random = exploration_type() in (None, InteractionType.RANDOM)
        action = distribution.sample() if is_random else distribution.mode.detach()
        return tensordict.set("action", action).set(
            "action_log_prob", distribution.log_prob(action)
        )

    @torch.no_grad()
    def compute_next_values(self, batch: TensorDictBase) -> torch.Tensor:
        """Returns the value of each next state of a ``[envs, time]`` batch from this policy."""
        values = batch["state_value"].roll(-1, 1)
        # Elsewhere, the next state is the following step's state, whose value is known.
        is_last = batch["next", "done"].squeeze(-1).clone()
        is_last[:, -1] = True
        last_states = batch["next"].select(*self.in_keys)[is_last]
        self.get_dist(last_states)
        values[is_last] = last_states["state_value"]
        return values

    def shrink_images(self, samples: TensorDictBase) -> TensorDictBase:
        """Returns a flat batch with the same outputs, so that no epoch shrinks its images again."""
        samples = samples.copy()
        for encoder, (key, *_) in zip(self.encoders, self.encoder_keys, strict=True):
            if isinstance(encoder, ImageEncoder):
                samples.set(key, encoder.shrink_images(samples.get(key)))
        return samples

    @torch.no_grad()
    def update_value_scale(self, value_targets: torch.Tensor) -> None:
        """Moves ``value_scale`` towards the RMS of ``value_targets``, and preserves the values."""
        target_scale = value_targets.square().mean().sqrt().clamp(min=_MIN_VALUE_SCALE)
        scale = self.value_scale.lerp(target_scale, 0.2)
        for parameter in self.critic.parameters():
            parameter.mul_(self.value_scale / scale)
        self.value_scale.copy_(scale)

    def rescale_values(self, rewards: torch.Tensor, bonus: float, ratio: float) -> None:
        """Follows a large drop of the bonus's scale, in the part of the values that is from it.

        Otherwise, values that were learned from a large bonus would hide a much smaller goal.

        Args:
            rewards: recent rewards, which include the bonus.
            bonus: the mean magnitude of the bonus in ``rewards``.
            ratio: the new scale of the bonus, divided by its scale in ``rewards``.
        """
        fraction = bonus / max(bonus, float(rewards.abs().mean()))
        if (factor := 1 + (ratio - 1) * fraction) < _MAX_RESCALE_FACTOR:
            self.value_scale.mul_(factor)

    @torch.no_grad()
    def update_input_statistics(self, samples: TensorDictBase) -> None:
        """Updates the standardisation of vector observations from a flat batch."""
        for encoder, keys in zip(self.encoders, self.encoder_keys, strict=True):
            if isinstance(encoder, VectorEncoder):
                encoder.update_statistics(*(samples[key] for key in keys))
