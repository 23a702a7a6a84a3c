"""TorchRL's PPO on a frozen lake, rewarded only at the goal. Compare with --no-curiosity."""

import argparse

import gymnasium
import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import DTypeCastTransform, GymWrapper
from torchrl.modules import MLP, OneHotCategorical, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from torchrl_ec import EpisodicCuriosityTransform

# The agent walks from S on frozen cells. A hole ends the episode, and only G has a reward.
LAKE = [
    "SFFFHHFFFFFF",
    "FFFFHHFFFFFF",
    "FFFFHHFFHHFF",
    "HHFFHHFFHHFF",
    "HHFFFFFFHHFF",
    "HHFFFFFFHHFG",
]


def train(seed: int = 0, curiosity: bool = True, total_frames: int = 102_400) -> int | None:
    """Returns the frame count at which 45 of the last 50 episodes reached the goal, or None."""
    torch.manual_seed(seed)
    torch.set_num_threads(1)

    # TorchRL resets the finished envs, so Gymnasium must not.
    options = {"autoreset_mode": gymnasium.vector.AutoresetMode.DISABLED}
    simulators = gymnasium.make_vec(
        "FrozenLake-v1", 32, "sync", options, desc=LAKE, is_slippery=False
    )
    env = GymWrapper(simulators)
    env.set_seed(seed)
    # The observation is the agent's cell, one-hot.
    to_float = DTypeCastTransform(torch.int64, torch.float32, ["observation"], in_keys_inv=[])
    env = env.append_transform(to_float)
    if curiosity:
        env = env.append_transform(EpisodicCuriosityTransform())  # The only addition to PPO.

    cell_count = env.observation_spec["observation"].shape[-1]
    actor = TensorDictModule(MLP(cell_count, 4, num_cells=[64, 64]), ["observation"], ["logits"])
    policy = ProbabilisticActor(
        actor, ["logits"], distribution_class=OneHotCategorical, return_log_prob=True
    )
    critic = ValueOperator(MLP(cell_count, 1, num_cells=[64, 64]), ["observation"])
    advantage = GAE(gamma=0.99, lmbda=0.95, value_network=critic, average_gae=True)
    loss = ClipPPOLoss(policy, critic, entropy_coeff=0.1, functional=False)
    optimizer = torch.optim.Adam(loss.parameters(), 3e-3)

    collector = Collector(
        env,
        policy,
        frames_per_batch=2048,
        total_frames=total_frames,
        auto_register_policy_transforms=False,
    )
    successes, solved_at = [], None
    for index, batch in enumerate(collector, start=1):
        with torch.no_grad():
            samples = advantage(batch).reshape(-1)
        samples = samples.exclude("next")
        for _ in range(4):
            for minibatch in samples[torch.randperm(len(samples))].split(512):
                losses = loss(minibatch)
                total = losses["loss_objective"] + losses["loss_critic"] + losses["loss_entropy"]
                total.backward()
                torch.nn.utils.clip_grad_norm_(loss.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()

        successes += (batch["next", "reward"][batch["next", "done"]] >= 1).tolist()
        frame_count, success_count = index * batch.numel(), sum(successes[-50:])
        print(f"{frame_count:7,} frames: {success_count} of the last 50 episodes reached the goal")
        if success_count >= 45:
            solved_at = frame_count
            break
    collector.shutdown()
    return solved_at


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--curiosity", action=argparse.BooleanOptionalAction, default=True)
    solved_at = train(**vars(parser.parse_args()))
    print(f"Solved at {solved_at:,} frames." if solved_at else "Not solved.")
