"""RLeXplore's own intrinsic rewards, fed from TorchRL batches."""

from __future__ import annotations

import sys
from typing import Any
from unittest import mock

import gymnasium
import numpy as np
import torch
from tensordict import TensorDictBase

INSTALL = "pip install --no-deps rllte-core==1.0.1 && pip install termcolor nvidia-ml-py"


class _Spaces(gymnasium.vector.VectorEnv):
    """All that RLeXplore reads of an env."""

    def __init__(self, shape: tuple[int, ...], actions: int, envs: int) -> None:
        self.single_observation_space = gymnasium.spaces.Box(0, 255, shape, np.float32)
        self.single_action_space = gymnasium.spaces.Discrete(actions)
        self.num_envs = envs


class RLeXplore:
    """One of ``rllte.xplore.reward``, with its defaults, for discrete actions."""

    def __init__(self, name: str, shape: tuple[int, ...], actions: int, envs: int, **options: Any):
        try:
            from rllte.xplore import reward
        except ImportError as error:
            sys.exit(f"{error}\nThe peers need RLeXplore, whose pins are stale. Run: {INSTALL}")
        # Its default CNN needs 36 pixels. Smaller images get its other one, and grids its MLP.
        if len(shape) == 3 and min(shape[:2]) <= 7 and shape[1] <= 7:
            shape = (int(np.prod(shape)),)
        elif len(shape) == 3 and min(shape[1:]) < 36:
            options["encoder_model"] = "espeholt"
        self.shape = shape
        # Priming the normalisation takes 2,560 steps of each env, and is not part of the timing.
        with mock.patch.object(getattr(reward, name), "init_normalization"):
            self.module = getattr(reward, name)(_Spaces(shape, actions, envs), **options)

    def __call__(self, batch: TensorDictBase, key: str = "observation") -> torch.Tensor:
        """Trains on a batch ``[envs, time]``, and returns its bonuses."""
        steps = batch.transpose(0, 1)

        def convert_frames(x: torch.Tensor) -> torch.Tensor:
            return x.float().reshape(*steps.shape, *self.shape).contiguous()

        samples = {
            "observations": convert_frames(steps[key]),
            "next_observations": convert_frames(steps["next", key]),
            "actions": steps["action"].contiguous(),
            "rewards": steps["next", "reward"].squeeze(-1),
            "terminateds": steps["next", "terminated"].squeeze(-1),
            "truncateds": steps["next", "done"].squeeze(-1),
        }
        return self.module.compute(samples).T
