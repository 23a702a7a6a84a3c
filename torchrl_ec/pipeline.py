"""The one path from a segment to a reward: scoring, training, scaling and metrics."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import nn

from torchrl_ec._torch import is_cpu_tensor, isolate_autograd
from torchrl_ec.data.records import Records
from torchrl_ec.data.segment import Segment
from torchrl_ec.data.specs import Description, create_spec
from torchrl_ec.data.streams import StreamEntries, StreamStates
from torchrl_ec.scoring.scale import AutoScale, accumulate_returns
from torchrl_ec.scoring.scorer import Scorer, Scores

Auto = Literal["auto"]
_RECENT_FRAMES = 8192


class RewardPipeline(nn.Module):
    """Owns everything that the clones of a transform share.

    Attributes:
        specs: the descriptions that the scorer was built from, or ``None`` before that.
        is_used: whether a segment has been scored in this process.
    """

    def __init__(self, scorer: Scorer, device: torch.device | str | None) -> None:
        super().__init__()
        self.scorer = scorer
        self.specs: dict[str, Any] | None = None
        self.is_used, self.is_frozen = False, False
        self._device = None if device is None else torch.device(device)
        self.alpha: float | Auto = "auto"
        self.has_explicit_alpha, self.task_reward_scale = False, 1.0
        with torch.inference_mode(False):
            self.auto_scale = AutoScale()
        self._reward_records, self._metric_records = Records(), Records()
        self._metric_names: tuple[str, ...] = ()
        self._totals: Any = Counter()
        self._recent_totals: dict[str, float] = {}
        self._frame_count = 0.0

    def build_scorer(
        self,
        observations: list[Description],
        action: Description | None,
        device: torch.device | None = None,
    ) -> None:
        """Builds the scorer at the first call. ``device`` is that of the data."""
        if self.specs is not None:
            return
        with torch.inference_mode(False):
            self.scorer.build(
                [create_spec(x) for x in observations], action and create_spec(action)
            )
            self.specs = {"observations": observations, "action": action}
            if self.is_frozen:
                self.scorer.requires_grad_(False)
            own_device = self.auto_scale.value.device
            self.scorer.to(self._device or (device if own_device.type == "cpu" else own_device))
        self.scorer.is_movable &= self._device is None

    def compute_bonus(
        self,
        segment: Segment,
        states: StreamStates,
        streams: Sequence[int] | None = None,
        *,
        train: bool,
    ) -> Scores:
        """Returns the scaled bonus of a segment. It is 0 for first and invalid observations."""
        if not self.is_used:  # A module is slow to assign to.
            self.is_used = True
        source = segment.is_valid.device
        device = self.scorer.get_device() or source
        with isolate_autograd(device, enable_grad=False):
            return states.process_segment(
                segment if device == source else segment.apply(lambda x: x.to(device)),
                streams,
                self.scorer.create_state,
                functools.partial(self._score_and_train, train=train),
            )

    def _score_and_train(self, segment: Segment, entries: StreamEntries, *, train: bool) -> Scores:
        scores = self.scorer.score_segment(segment, entries.state)
        if scores.bonus.shape != segment.is_valid.shape:
            raise ValueError(
                f"{type(self.scorer).__name__}.score_segment() must return a bonus of shape "
                f"[streams, time] = {list(segment.is_valid.shape)}, got {list(scores.bonus.shape)}."
            )
        mask = segment.is_valid ^ segment.is_first
        bonus = torch.where(mask, scores.bonus.float(), 0).mul_(self._get_scale(mask.device))
        # For a step on a device, the check is deferred to the end of the round.
        if not train or mask.shape[1] > 1 or is_cpu_tensor(mask):
            self._check_finite(bonus)
        if train:
            self._record_segment(segment, entries, mask, bonus, scores)
            with torch.enable_grad():
                self.scorer.train_on_segment(segment, entries.state)
        return Scores(bonus, scores.metrics, scores.details)

    def _get_scale(self, device: torch.device) -> torch.Tensor | float:
        if self.alpha != "auto":
            return self.alpha
        value = self.auto_scale.value
        return value if value.is_cpu else value.to(device)

    def _check_finite(self, bonus: torch.Tensor) -> None:
        if not math.isfinite(bonus.sum()):
            raise ValueError(
                f"{type(self.scorer).__name__} computed a bonus that is not finite (NaN or inf). "
                "Check its weights and the observations, and restore a checkpoint if the weights "
                "have diverged."
            )

    def _record_segment(
        self,
        segment: Segment,
        entries: StreamEntries,
        mask: torch.Tensor,
        bonus: torch.Tensor,
        scores: Scores,
    ) -> None:
        assert segment.rewards is not None
        returns = accumulate_returns(segment.rewards, segment.is_first, entries.returns)
        lengths = accumulate_returns(mask, segment.is_first, entries.lengths)
        if self._reward_records.append(segment.rewards, returns, lengths, mask, segment.is_first):
            rewards, returns, lengths, is_step, is_first = self._reward_records.pop_flattened()
            scale, is_finished = self.task_reward_scale, is_first & returns.isfinite()
            self.auto_scale.update(scale * rewards, is_step, scale * returns[is_finished])
            self.scorer.record_episodes(returns[is_finished], lengths[is_finished])
        if (names := tuple(scores.metrics)) != self._metric_names:
            self._reduce_metrics()
            self._metric_names = names
        if self._metric_records.append(mask, bonus, segment.rewards, *scores.metrics.values()):
            self._reduce_metrics()

    def _reduce_metrics(self) -> None:
        if self._metric_records:
            mask, bonus, rewards, *values = self._metric_records.pop_flattened()
            self._check_finite(bonus)
            sums = {"count": mask, "bonus": bonus.abs(), "task_reward": rewards.abs()}
            sums |= {name: x * mask for name, x in zip(self._metric_names, values, strict=True)}
            sums["signed_task_reward"] = rewards
            totals = {name: float(x.sum()) for name, x in sums.items()}
            decay = math.exp(-totals["count"] / _RECENT_FRAMES)
            self._recent_totals = {
                k: x + decay * self._recent_totals.get(k, 0) for k, x in totals.items()
            }
            self._totals.update(totals)
            self._frame_count += totals["count"]

    def mix_rewards(
        self, bonus: torch.Tensor | None, task_reward: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the bonus in the shape of the reward, and the mixed reward.

        ``bonus`` has one value for each step of each env or agent. It is None in evaluation.
        """
        if bonus is None:
            return torch.zeros_like(task_reward), task_reward.clone()
        bonus = bonus.to(task_reward)
        while bonus.shape != task_reward.shape[: bonus.ndim]:
            bonus = bonus.mean(-1)  # Agents share this reward.
        # The components of a vector reward share the bonus, so that their sum includes it once.
        bonus = bonus.view(*bonus.shape, *[1] * (task_reward.ndim - bonus.ndim))
        added = bonus.expand_as(task_reward) / (task_reward.numel() // bonus.numel())
        return added, added.add(task_reward, alpha=self.task_reward_scale)

    def pop_metrics(self) -> dict[str, float]:
        """Returns the means since the previous call, the scale, and the scorer's own metrics."""
        self._reduce_metrics()
        totals, self._totals = self._totals, Counter()
        return self._compute_metrics(totals)

    def get_recent_metrics(self) -> dict[str, float]:
        """As :meth:`pop_metrics`, with exponential averages over the last frames."""
        self._reduce_metrics()
        return self._compute_metrics(dict(self._recent_totals))

    def _compute_metrics(self, totals: dict[str, float]) -> dict[str, float]:
        count = totals.pop("count", 0)
        metrics = {name: total / count for name, total in totals.items() if count}
        metrics["scale"] = float(self._get_scale(torch.device("cpu")))
        metrics["scored_frames"] = self._frame_count
        if self.alpha != "auto" and self.auto_scale.base:
            metrics["suggested_scale"] = float(self.auto_scale.base)
        return metrics | self.scorer.get_metrics()
