"""TorchRL's SAC on MountainCarContinuous, whose action cost deters exploration."""

import argparse
from collections import deque

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import ObservationNorm
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate

from torchrl_ec import EpisodicCuriosityTransform
from torchrl_ec.envs import make_env


def train(frames: int, seed: int, curiosity: bool) -> float:
    """Returns the fraction of the last 50 episodes that reached the flag."""
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    env = make_env("MountainCarContinuous-v0", 16, seed=seed)
    env.append_transform(
        ObservationNorm([-0.5, 0.0], [0.4, 0.02], ["observation"], standard_normal=True)
    )
    if curiosity:
        # The bonus is part of the stored reward, so the buffer and the loss need no change.
        env.append_transform(EpisodicCuriosityTransform())

    layers = {"num_cells": [64, 64], "activation_class": torch.nn.ReLU}
    network = torch.nn.Sequential(MLP(2, 2, **layers), NormalParamExtractor())
    actor = ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        spec=env.action_spec_unbatched,
        distribution_class=TanhNormal,
    )
    loss = SACLoss(
        actor, ValueOperator(MLP(3, 1, **layers), ["observation", "action"]), alpha_init=0.1
    )
    optimizer, targets = (
        torch.optim.Adam(loss.parameters(), 3e-3, fused=True),
        SoftUpdate(loss, tau=0.05),
    )
    buffer = ReplayBuffer(storage=LazyTensorStorage(50_000), batch_size=256)
    options = {"frames_per_batch": 256, "auto_register_policy_transforms": False}
    collector, successes = Collector(env, actor, total_frames=frames, **options), deque(maxlen=50)
    for index, batch in enumerate(collector, 1):
        successes.extend(batch["next", "terminated"][batch["next", "done"]].tolist())
        buffer.extend(batch.exclude("info", ("next", "info")).reshape(-1))
        for _ in range(8):
            losses = loss(buffer.sample())
            (losses["loss_actor"] + losses["loss_qvalue"] + losses["loss_alpha"]).backward()
            optimizer.step()
            optimizer.zero_grad()
            targets.step()
        if index % 40 == 0:
            print(f"{256 * index:>7,} frames: {sum(successes)} of the last {len(successes)} won")
    collector.shutdown()
    return sum(successes) / max(1, len(successes))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=61_440)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--curiosity", action=argparse.BooleanOptionalAction, default=True)
    print(f"success rate: {train(**vars(parser.parse_args())):.2f}")
