"""Random network distillation, a bonus that lasts across episodes."""

from __future__ import annotations

import math

import torch
from tensordict import TensorDictBase
from torchrl.data import TensorSpec
from torchrl.envs.transforms import RunningMeanStd

from torchrl_ec._torch import decode_json, encode_json, is_trainable, use_seed
from torchrl_ec.data.segment import Segment
from torchrl_ec.networks import CNNEncoder, MLPEncoder
from torchrl_ec.networks.architecture import is_image
from torchrl_ec.scoring.scorer import Scorer, Scores

_MINIBATCH_SIZE = 256
_OBSERVATION_CLIP = 5


class DistillationScorer(Scorer):
    """The error of a predictor of a random network's output, divided by its recent mean.

    From Burda et al., "Exploration by Random Network Distillation" (2018),
    https://arxiv.org/abs/1810.12894.

    Args:
        seed: seeds the networks and the minibatches.
        exponent: the power to which the squared error is raised.
        is_relative: if false, the error is not divided by its mean, and is 0 before training.
    """

    mean_error: torch.Tensor
    uses_actions = False

    def __init__(self, seed: int, exponent: float = 1.0, is_relative: bool = True) -> None:
        super().__init__()
        self.seed, self.exponent, self.is_relative = seed, exponent, is_relative
        self.shape: list[int] = []
        self._pending: list[torch.Tensor] = []
        self.register_buffer("mean_error", torch.tensor(0.0))

    def build(self, observation_specs: list[TensorSpec], action_spec: TensorSpec | None) -> None:
        first, size = observation_specs[0], sum(spec.shape.numel() for spec in observation_specs)
        has_one_image = len(observation_specs) == 1 and is_image(first.shape, first.dtype)
        self._create_networks(list(first.shape) if has_one_image else [size])

    def _create_networks(self, shape: list[int]) -> None:
        if shape and not self.shape:
            self.shape, encoder_class = shape, CNNEncoder if len(shape) > 1 else MLPEncoder
            with use_seed(self.seed + 1):
                self.target = encoder_class(shape, bounded=True).requires_grad_(False)
                self.predictor = encoder_class(shape, bounded=True)
                self.statistics = RunningMeanStd((math.prod(shape),))
            self.optimizer = torch.optim.Adam(self.predictor.parameters(), 1e-3, fused=True)
            self.train(False).to(self.mean_error.device)

    def train(self, mode: bool = True) -> DistillationScorer:
        # In training mode, the encoders would standardise their input a second time.
        return super().train(False)

    def _flatten_frames(self, segment: Segment) -> torch.Tensor:
        frame_count = segment.is_valid.numel()
        return torch.cat([x.reshape(frame_count, -1).float() for x in segment.observations], 1)

    def _compute_error(self, frames: torch.Tensor) -> torch.Tensor:
        inputs = self.statistics.normalize(frames).clamp(-_OBSERVATION_CLIP, _OBSERVATION_CLIP)
        inputs = inputs.view(-1, *self.shape)
        return (self.predictor(inputs) - self.target(inputs)).square().mean(-1)

    def score_segment(self, segment: Segment, state: TensorDictBase) -> Scores:
        chunks = self._flatten_frames(segment).split(_MINIBATCH_SIZE)
        error = torch.cat([self._compute_error(chunk) for chunk in chunks]) ** self.exponent
        bonus = error / self.mean_error if self.is_relative else error
        bonus = torch.where(self.mean_error == 0, float(self.is_relative), bonus)
        return Scores(bonus.view_as(segment.is_valid))

    def train_on_segment(self, segment: Segment, state: TensorDictBase) -> None:
        if not is_trainable(self.predictor):
            return
        self._pending.append(self._flatten_frames(segment)[segment.is_valid.flatten()])
        if sum(len(frames) for frames in self._pending) < 2 * _MINIBATCH_SIZE:
            return
        frames, self._pending = torch.cat(self._pending), []
        self.statistics.update(frames)
        generator = torch.Generator().manual_seed(self.seed + int(self.statistics.count))
        trained, held_out = torch.randperm(len(frames), generator=generator).chunk(2)
        for indices in trained.split(_MINIBATCH_SIZE):
            self._compute_error(frames[indices]).mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        with torch.no_grad():
            error = self._compute_error(frames[held_out[:_MINIBATCH_SIZE]]) ** self.exponent
            self.mean_error.lerp_(error.mean(), 0.5 if self.mean_error > 0 else 1.0)

    def get_extra_state(self) -> torch.Tensor:
        return encode_json({"shape": self.shape})

    def set_extra_state(self, state: torch.Tensor) -> None:
        self._create_networks(decode_json(state)["shape"])
