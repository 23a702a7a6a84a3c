"""Logs intrinsic rewards under a TorchRL ``Trainer``."""

from __future__ import annotations

import statistics
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torchrl.trainers import Trainer, TrainerHookBase

from torchrl_ec.data.batch import TRAJECTORY_KEY
from torchrl_ec.data.keys import to_path
from torchrl_ec.training.trainer import find_collector_modules
from torchrl_ec.transforms.intrinsic import IntrinsicRewardTransform


class IntrinsicRewardHook(TrainerHookBase):
    """Logs the metrics of a trainer's intrinsic reward, and the return of the task alone.

    It finds the transform in the collector's env or ``postproc``, logs its ``health()`` and
    ``task_return`` under ``curiosity/``, and adds a ``postproc`` to the trainer's checkpoints.
    If the transform is in worker processes, only ``task_return`` is available.

    Args:
        task_reward_key: the env's own reward. By default, the key that the transform writes.
    """

    def __init__(self, task_reward_key: NestedKey | None = None) -> None:
        self.task_reward_key = task_reward_key
        self._transforms: list[IntrinsicRewardTransform] = []
        self._returns: dict[int, float] = {}
        self._truncated_ids: set[int] = set()

    def register(self, trainer: Trainer, name: str = "intrinsic_reward") -> None:
        """Logs after each batch of ``trainer``, and joins its checkpoints."""
        modules = find_collector_modules(trainer.collector)
        self._transforms = [m for m in modules if isinstance(m, IntrinsicRewardTransform)]
        trainer.register_op("pre_steps_log", self._get_log_entries)
        trainer.register_module(name, self)

    def _get_log_entries(self, batch: TensorDictBase | None) -> dict[str, float]:
        metrics = {k: v for transform in self._transforms for k, v in transform.health().items()}
        if batch is not None and (returns := self._accumulate_returns(batch)):
            metrics["task_return"] = statistics.fmean(returns)
        return {f"curiosity/{name}": value for name, value in metrics.items()}

    def _accumulate_returns(self, batch: TensorDictBase) -> list[float]:
        """Returns the task's return for each episode that is known to have ended."""
        default = self._transforms[0].out_keys[1] if self._transforms else "extrinsic_reward"
        key = self.task_reward_key or default
        if ("next", *to_path(key)) not in batch.keys(True):
            raise KeyError(
                f"The batch has no {key!r} under 'next'. Append an intrinsic reward transform to "
                "the env, or pass the key of the env's own reward as task_reward_key."
            )
        rewards = batch["next"][key].reshape(batch.numel(), -1).mean(1).double().cpu()
        ids, inverse = batch[TRAJECTORY_KEY].cpu().flatten().unique(return_inverse=True)
        sums = torch.zeros(len(ids), dtype=torch.double).index_add_(0, inverse, rewards)
        for trajectory_id, total in zip(ids.tolist(), sums.tolist(), strict=True):
            self._returns[trajectory_id] = self._returns.get(trajectory_id, 0.0) + total
        done, terminated = (batch["next", n].reshape(batch.shape) for n in ("done", "terminated"))
        # With set_truncated=True, the last step is done although the episode continues.
        is_uncertain = torch.zeros_like(done)
        is_uncertain[..., -1] = done[..., -1].all() & ~terminated[..., -1]
        ended = set(batch[TRAJECTORY_KEY][done & ~is_uncertain].tolist())
        ended |= self._truncated_ids.difference(ids.tolist())
        self._truncated_ids = set(batch[TRAJECTORY_KEY][is_uncertain].tolist())
        return [self._returns.pop(trajectory_id) for trajectory_id in ended]

    def state_dict(self) -> dict[str, Any]:
        """The state of the transforms that the collector's own state does not include."""
        return {name: transform.state_dict() for name, transform in self._get_postprocs().items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for name, transform in self._get_postprocs().items():
            transform.load_state_dict(state_dict[name])

    def _get_postprocs(self) -> dict[str, IntrinsicRewardTransform]:
        return {str(i): t for i, t in enumerate(self._transforms) if t._env is None}
