"""Checks that our E3B and RLeXplore's give the same bonuses on MultiRoom, given one encoder."""

from __future__ import annotations

import sys

import torch
from peers import RLeXplore
from torch import nn

from torchrl_ec.baselines import E3BBonus
from torchrl_ec.envs import make_env

_ENV_COUNT, _STEP_COUNT, _TOLERANCE = 16, 300, 0.001


def compute_relative_errors() -> torch.Tensor:
    env = make_env("MiniGrid-MultiRoom-N6-v0", _ENV_COUNT, seed=0)
    bonus = E3BBonus(1, exponent=1, normalization="none", warmup=0, in_keys=["observation"], seed=0)
    bonus(env.rollout(_STEP_COUNT, break_when_any_done=False))
    batch = env.rollout(_STEP_COUNT, break_when_any_done=False)
    actual = bonus.score(batch)["next", "intrinsic_reward"].squeeze(-1)

    encoder, shape = bonus.scorer.scorer.encoder.eval(), batch["observation"].shape[2:]
    options = {"latent_dim": encoder.embedding_dim, "rwd_norm_type": "none"}
    peer = RLeXplore("E3B", shape, env.action_spec.n, _ENV_COUNT, **options)
    peer.module.encoder = nn.Sequential(nn.Unflatten(1, shape), encoder)
    # RLeXplore scores the observation before each step, and ours the one after it.
    expected, is_scored = peer(batch)[:, 1:], ~batch["next", "done"][:, :-1, 0]
    return (actual[:, :-1] / expected - 1).abs()[is_scored]


if __name__ == "__main__":
    errors = compute_relative_errors()
    print(f"The largest relative error of {len(errors):,} bonuses is {errors.max():.1e}.")
    sys.exit(0 if errors.max() < _TOLERANCE else f"That is not within {_TOLERANCE}.")
