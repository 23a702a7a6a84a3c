"""Elliptical episodic bonuses (Henaff et al. 2022), https://arxiv.org/abs/2210.05805."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import TensorSpec

from torchrl_ec import IntrinsicRewardTransform, Scorer, Scores, Segment, create_encoder
from torchrl_ec._checks import check_range
from torchrl_ec._torch import apply_in_chunks, is_trainable, resolve_seed, use_mode, use_seed
from torchrl_ec.baselines.normalization import Normalization, NormalizedScorer
from torchrl_ec.baselines.transitions import (
    ENCODER_OPTIONS,
    InverseModel,
    TransitionBuffer,
    embed_transitions,
)

_RIDGE = 0.1


class E3BScorer(Scorer):
    """``f @ inverse(C) @ f``, where ``C`` is a ridge plus the episode's sum of ``outer(f, f)``."""

    def __init__(self, exponent: float, seed: int) -> None:
        super().__init__()
        check_range("exponent", exponent, 0)
        self.exponent, self.seed, self.buffer = exponent, seed, TransitionBuffer(seed)

    def build(self, observation_specs: list[TensorSpec], action_spec: TensorSpec | None) -> None:
        with use_seed(self.seed):
            self.encoder = create_encoder(observation_specs, **ENCODER_OPTIONS)
            self.inverse_model = InverseModel(self.encoder.embedding_dim, action_spec)
        self.optimizer = torch.optim.Adam(self.parameters(), 1e-3, fused=True)

    def create_state(self, example: Segment) -> TensorDictBase:
        stream_count, size = len(example.is_valid), self.encoder.embedding_dim
        inverse = example.is_valid.new_zeros(stream_count, size, size, dtype=torch.float64)
        latest = TransitionBuffer.create_state(example)
        return TensorDict(inverse=inverse, latest=latest, batch_size=stream_count)

    def score_segment(self, segment: Segment, state: TensorDictBase) -> Scores:
        with use_mode(self.encoder, training=False):
            frames = [x.flatten(0, 1) for x in segment.observations]
            features = apply_in_chunks(self.encoder, *frames)
        # Features of 0 leave the matrix unchanged.
        features = features.view(*segment.is_valid.shape, -1, 1).double()
        features = features * segment.is_valid[..., None, None]
        inverse, columns = state.get("inverse"), []
        initial = torch.eye(inverse.shape[-1]).to(inverse) / _RIDGE
        for feature, is_first in zip(features.unbind(1), segment.is_first.unbind(1), strict=True):
            inverse[is_first] = initial
            projection = inverse @ feature
            columns.append(feature.mT @ projection)
            # The Sherman-Morrison formula.
            inverse.baddbmm_(projection / (1 + columns[-1]), projection.mT, alpha=-1)
        return Scores(torch.cat(columns, 1).squeeze(-1).clamp(min=0).float() ** self.exponent)

    def train_on_segment(self, segment: Segment, state: TensorDictBase) -> None:
        self.buffer.append(segment, state.get("latest"))
        for minibatch in self.buffer.pop_minibatches() if is_trainable(self) else ():
            before, after = embed_transitions(self.encoder, minibatch, training=True)
            self.inverse_model.compute_loss(before, minibatch.actions, after).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()


class E3BBonus(IntrinsicRewardTransform):
    """E3B: the novelty of features, learned by inverse dynamics, under the episode's covariance.

    Args:
        alpha: the scale of the normalised bonus.
        exponent: the power of the paper's quadratic form. With the paper's 1, the first steps of an
            episode dominate the variance, and the later bonuses are negligible once normalised.
        normalization: ``"standard"``, ``"return_std"`` or ``"none"``.
        warmup: the number of initial frames without a bonus.
        seed: seeds the networks. Defaults to torch's initial seed.
        **options: those of :class:`~torchrl_ec.IntrinsicRewardTransform`.
    """

    def __init__(
        self,
        alpha: float = 0.01,
        *,
        exponent: float = 0.5,
        normalization: Normalization = "standard",
        warmup: int = 8192,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        scorer = NormalizedScorer(E3BScorer(exponent, resolve_seed(seed)), normalization, warmup)
        super().__init__(scorer, alpha=alpha, **options)
