"""The intrinsic curiosity module of Pathak et al. (2017), https://arxiv.org/abs/1705.05363."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.utils import NestedKey
from torchrl.data import TensorSpec
from torchrl.envs import EnvBase
from torchrl.objectives import LossModule

from torchrl_ec import IntrinsicRewardTransform, Scorer, Scores, Segment, create_encoder
from torchrl_ec._checks import check_range
from torchrl_ec._torch import is_trainable, resolve_seed, use_seed
from torchrl_ec.baselines.normalization import Normalization, NormalizedScorer
from torchrl_ec.baselines.transitions import (
    ENCODER_OPTIONS,
    InverseModel,
    TransitionBuffer,
    Transitions,
    create_mlp,
    embed_transitions,
    get_latest_frames,
)
from torchrl_ec.data.keys import (
    find_observation_keys,
    get_enclosing_keys,
    get_stream_shape,
    read_flags,
    to_key_list,
    to_path,
)
from torchrl_ec.data.specs import create_spec, describe_spec
from torchrl_ec.networks.link import LinkedModule

_FORWARD_WEIGHT = 0.2
_MAX_BONUS = 10
_MAX_UNTRAINED_FRAMES = 65_536


class ICMModel(LinkedModule):
    """An encoder, an inverse model, and a forward model whose error is the bonus."""

    mean_error: torch.Tensor

    def __init__(
        self, observation_specs: list[TensorSpec], action_spec: TensorSpec | None, seed: int | None
    ) -> None:
        super().__init__()
        with use_seed(resolve_seed(seed)):
            self.encoder = create_encoder(observation_specs, **ENCODER_OPTIONS).eval()
            size = self.encoder.embedding_dim
            self.inverse_model = InverseModel(size, action_spec)
            self.forward_model = create_mlp(size + self.inverse_model.action_dim, size)
            self.register_buffer("mean_error", torch.tensor(0.0))

    def compute_error(
        self, before: torch.Tensor, actions: torch.Tensor, after: torch.Tensor
    ) -> torch.Tensor:
        """The forward model's mean squared error on embeddings."""
        inputs = torch.cat([before, self.inverse_model.encode_actions(actions)], -1)
        return (self.forward_model(inputs) - after).square().mean(-1)

    def compute_losses(
        self, transitions: Transitions, forward_weight: float, training: bool
    ) -> dict[str, torch.Tensor]:
        before, after = embed_transitions(self.encoder, transitions, training)
        inverse_loss = self.inverse_model.compute_loss(before, transitions.actions, after)
        error = self.compute_error(before, transitions.actions, after).mean()
        if training:
            self.mean_error.lerp_(error.detach(), 0.1 if self.mean_error > 0 else 1.0)
        # As in the paper, the forward loss is half the squared norm, and trains the encoder too.
        return {
            "loss_inverse": (1 - forward_weight) * inverse_loss,
            "loss_forward": forward_weight * 0.5 * after.shape[-1] * error,
        }


class ICMNetwork(ICMModel):
    """An encoder, an inverse model, and a forward model whose error is the bonus.

    Args:
        env: gives the specs. The encoder is the one that reachability would get.
        in_keys: the observations. By default, the one observation.
        seed: seeds the weights. Defaults to torch's initial seed.
    """

    def __init__(
        self, env: EnvBase, in_keys: Sequence[NestedKey] | None = None, *, seed: int | None = None
    ) -> None:
        keys = find_observation_keys(env.observation_spec, to_key_list(in_keys))
        dims = len(get_stream_shape(env.observation_spec, keys[0]))
        specs = [*(env.observation_spec[key] for key in keys), env.full_action_spec[env.action_key]]
        *observation_specs, action_spec = (create_spec(describe_spec(x, dims)) for x in specs)
        super().__init__(observation_specs, action_spec, seed)
        self.in_keys, self.action_key = keys, env.action_key


class ICMScorer(Scorer):
    """The forward model's error, optionally divided by its recent mean. It is 0 before training."""

    def __init__(self, network: ICMModel | None, seed: int, is_relative: bool) -> None:
        super().__init__()
        self.network: Any = network
        self.seed, self.is_relative, self.is_movable = seed, is_relative, network is None
        self.buffer = TransitionBuffer(seed) if network is None else None
        self._untrained_frames = 0

    def build(self, observation_specs: list[TensorSpec], action_spec: TensorSpec | None) -> None:
        if self.network is None:
            self.network = ICMModel(observation_specs, action_spec, self.seed)
            self.optimizer = torch.optim.Adam(self.network.parameters(), 1e-3, fused=True)

    def get_followed_network(self) -> LinkedModule | None:
        return self.network if self.buffer is None else None

    def create_state(self, example: Segment) -> TensorDictBase:
        states = {name: TransitionBuffer.create_state(example) for name in ("scored", "stored")}
        return TensorDict(states, len(example.is_valid))

    def score_segment(self, segment: Segment, state: TensorDictBase) -> Scores:
        assert segment.actions is not None
        before = segment.shift_observations(get_latest_frames(state["scored"]))
        flat = segment.apply(lambda x: x.flatten(0, 1))
        actions = segment.actions.flatten(0, 1)
        transitions = Transitions([x.flatten(0, 1) for x in before], actions, [*flat.observations])
        first, second = embed_transitions(self.network.encoder, transitions, training=False)
        error, mean = self.network.compute_error(first, actions, second), self.network.mean_error
        if self.buffer is None and not mean:
            self._warn_if_untrained(len(error))
        bonus = (
            (error / mean).clamp(max=_MAX_BONUS) if self.is_relative else first.shape[1] * error / 2
        )
        return Scores(torch.where(mean == 0, 0, bonus).view_as(segment.is_valid))

    def _warn_if_untrained(self, frame_count: int) -> None:
        if self._untrained_frames < _MAX_UNTRAINED_FRAMES <= self._untrained_frames + frame_count:
            warnings.warn(
                "The ICM network has not been trained, so the bonus is 0. Optimise ICMLoss on the "
                "same network object, or pass no network so that the transform trains its own.",
                stacklevel=2,
            )
        self._untrained_frames += frame_count

    def train_on_segment(self, segment: Segment, state: TensorDictBase) -> None:
        if self.buffer is not None and is_trainable(self):
            self.buffer.append(segment, state["stored"])
            for minibatch in self.buffer.pop_minibatches():
                losses = self.network.compute_losses(minibatch, _FORWARD_WEIGHT, training=True)
                (losses["loss_inverse"] + losses["loss_forward"]).backward()
                self.optimizer.step()
                self.optimizer.zero_grad()


class ICMTransform(IntrinsicRewardTransform):
    """Rewards the error of the forward model. The bonus is 0 before any training.

    Args:
        network: the same object that :class:`ICMLoss` trains. Given none, the transform builds
            and trains its own.
        alpha: the scale of the normalised bonus.
        normalization: ``"mean"`` divides the error by its recent mean. The paper has ``"none"``,
            with which the bonus is half the squared norm of the error. ``"standard"`` and
            ``"return_std"`` are also available.
        seed: seeds a network built here. Defaults to torch's initial seed.
        **options: those of :class:`~torchrl_ec.IntrinsicRewardTransform`.
    """

    def __init__(
        self,
        network: ICMNetwork | None = None,
        alpha: float = 0.001,
        *,
        normalization: Normalization | Literal["mean"] = "mean",
        seed: int | None = None,
        **options: Any,
    ) -> None:
        if network is not None:
            options.setdefault("in_keys", network.in_keys)
        scorer: Scorer = ICMScorer(network, resolve_seed(seed), normalization == "mean")
        if normalization != "mean":
            scorer = NormalizedScorer(scorer, normalization)
        super().__init__(scorer, alpha=alpha, **options)

    @property
    def network(self) -> ICMModel | None:
        """The network that was given, or the one that the transform trains."""
        return getattr(self.scorer, "scorer", self.scorer).network


class ICMLoss(LossModule):
    """Returns ``loss_inverse`` and ``loss_forward`` for transitions in any order.

    Args:
        network: the same object that :class:`ICMTransform` reads.
        forward_weight: the forward loss's share, which the paper calls beta.
    """

    @dataclass
    class _AcceptedKeys:
        """The keys are the network's."""

    default_keys = _AcceptedKeys
    out_keys = ["loss_inverse", "loss_forward"]  # noqa: RUF012

    def __init__(self, network: ICMNetwork, *, forward_weight: float = _FORWARD_WEIGHT) -> None:
        super().__init__()
        check_range("forward_weight", forward_weight, 0, 1)
        self.network, self.forward_weight = network, forward_weight
        network.link.register_learner()

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        network, keys = self.network, self.network.in_keys
        shape, device = get_stream_shape(tensordict, keys[0]), tensordict.get(keys[0]).device
        # The last observation of an episode may be undefined.
        mask = ~read_flags(tensordict["next"], get_enclosing_keys(keys[0], "done"), shape, device)
        if not mask.any():
            zero = sum(0 * parameter.sum() for parameter in network.parameters())
            return TensorDict(dict.fromkeys(self.out_keys, zero))
        batch = tensordict.to(network.mean_error.device)
        transitions = Transitions(
            [batch[key][mask] for key in keys],
            batch[network.action_key][mask],
            [batch["next", *to_path(key)][mask] for key in keys],
        )
        losses = network.compute_losses(transitions, self.forward_weight, self.training)
        network.link.publish(network)
        return TensorDict(losses)
