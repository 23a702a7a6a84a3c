"""Off-policy curiosity: DQN learns MountainCar when the only reward is at the flag."""

from __future__ import annotations

import argparse
from collections import deque

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import ObservationNorm, Transform
from torchrl.modules import MLP, EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate

from torchrl_ec import EpisodicCuriosityTransform
from torchrl_ec.envs import make_env

ENVS, STEPS = 16, 16


def train(frames: int, seed: int, curiosity: bool) -> float:
    """Returns the fraction of the last 50 episodes that reached the flag."""
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    env = make_env("MountainCar-v0", ENVS, seed=seed).append_transform(GoalReward())
    env.append_transform(
        ObservationNorm([-0.5, 0.0], [0.4, 0.02], ["observation"], standard_normal=True)
    )
    if curiosity:
        # The bonus is part of the stored reward, so the buffer and the loss need no change.
        env.append_transform(EpisodicCuriosityTransform())

    actor = QValueActor(
        MLP(2, 3, num_cells=[64, 64], activation_class=torch.nn.ReLU),
        spec=env.action_spec_unbatched,
    )
    explore = EGreedyModule(env.action_spec, eps_init=1.0, eps_end=0.05, annealing_num_steps=20_000)
    loss = DQNLoss(actor, action_space="categorical", double_dqn=True)
    loss.make_value_estimator(gamma=0.98)
    optimizer, targets = torch.optim.Adam(loss.parameters(), 2e-3), SoftUpdate(loss, tau=0.1)
    buffer = ReplayBuffer(storage=LazyTensorStorage(50_000), batch_size=256)
    collector = Collector(
        env,
        TensorDictSequential(actor, explore),
        frames_per_batch=ENVS * STEPS,
        total_frames=frames,
        auto_register_policy_transforms=False,
    )
    wins: deque[bool] = deque(maxlen=50)
    for index, batch in enumerate(collector, 1):
        wins.extend(batch["next", "terminated"][batch["next", "done"]].tolist())
        buffer.extend(batch.exclude("info", ("next", "info")).reshape(-1))
        explore.step(batch.numel())
        for _ in range(12):
            loss(buffer.sample())["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
            targets.step()
        if index % 40 == 0:
            print(f"{index * batch.numel():>7,} frames: {sum(wins)} of the last {len(wins)} won")
    collector.shutdown()
    return sum(wins) / max(1, len(wins))


class GoalReward(Transform):
    """Replaces the -1 for each step with +1 at the flag."""

    def _step(self, tensordict: TensorDictBase, after: TensorDictBase) -> TensorDictBase:
        return after.set("reward", after["terminated"].float())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=153_600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--curiosity", action=argparse.BooleanOptionalAction, default=True)
    print(f"success rate: {train(**vars(parser.parse_args())):.2f}")
