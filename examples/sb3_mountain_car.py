"""Stable-Baselines3's PPO on MountainCar. Compare with --no-curiosity."""

import argparse

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from torchrl_ec.wrappers.sb3 import CuriosityCallback, VecEpisodicCuriosity


def train(frames: int, seed: int, curiosity: bool) -> float:
    """Returns the fraction of the last 100 episodes that reached the flag."""
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    venv = make_vec_env("MountainCar-v0", 16, seed)
    if curiosity:
        venv = VecEpisodicCuriosity(venv)  # The only addition to PPO, besides the logging.
    options = {"n_steps": 64, "batch_size": 256, "n_epochs": 4, "gamma": 0.98, "ent_coef": 0.01}
    model = PPO("MlpPolicy", venv, 3e-3, seed=seed, device="cpu", verbose=1, **options)
    model.learn(frames, CuriosityCallback() if curiosity else None, log_interval=10)
    episodes = model.ep_info_buffer
    return sum(episode["l"] < 200 for episode in episodes) / max(1, len(episodes))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=163_840)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--curiosity", action=argparse.BooleanOptionalAction, default=True)
    print(f"success rate: {train(**vars(parser.parse_args())):.2f}")
