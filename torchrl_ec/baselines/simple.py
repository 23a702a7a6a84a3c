"""The oracle, the survival control and random network distillation."""

from __future__ import annotations

from typing import Any, Literal

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.utils import NestedKey

from torchrl_ec import EpisodicMemory, IntrinsicRewardTransform, Scorer, Scores, Segment
from torchrl_ec._checks import check_range
from torchrl_ec._torch import resolve_seed
from torchrl_ec.baselines.normalization import Normalization, NormalizedScorer
from torchrl_ec.scoring.distillation import DistillationScorer


class _CellScorer(Scorer):
    uses_actions = False

    def __init__(self, cell_size: float, capacity: int) -> None:
        super().__init__()
        check_range("cell_size", cell_size, 1e-12)
        self.cell_size = cell_size
        self.memory = EpisodicMemory(capacity, replacement="fifo")

    def _compute_cells(self, segment: Segment) -> torch.Tensor:
        positions = segment.observations[0].reshape(*segment.is_valid.shape, -1)
        return (positions / self.cell_size).floor()

    def create_state(self, example: Segment) -> TensorDictBase:
        memory = self.memory.create_batch(example.is_valid.shape[:1])
        memory.insert(self._compute_cells(example)[:, 0], example.is_valid)
        return TensorDict(memory.get_tensors(), memory.batch_size)

    def score_segment(self, segment: Segment, state: TensorDictBase) -> Scores:
        memory, columns = self.memory.create_batch(()), []
        memory.set_tensors(state)
        for time, cells in enumerate(self._compute_cells(segment).unbind(1)):
            memory.clear(segment.is_first[:, time])
            visited, filled = memory.read()
            columns.append(~((visited == cells.unsqueeze(1)).all(-1) & filled).any(-1))
            memory.insert(cells, columns[-1] & segment.is_valid[:, time])
        return Scores(torch.stack(columns, 1))


class GridOracle(IntrinsicRewardTransform):
    """Gives ``alpha`` for each cell of the true position that is new in this episode.

    It reads privileged state, so it is a reference and not a method.

    Args:
        alpha: the bonus for a cell.
        position_key: the position.
        cell_size: in the units of the position. Those of ``torchrl_ec.envs`` are cells already.
        capacity: the maximum number of cells stored for an episode.
        **options: those of :class:`~torchrl_ec.IntrinsicRewardTransform`.
    """

    def __init__(
        self,
        alpha: float = 0.01,
        *,
        position_key: NestedKey = ("info", "position"),
        cell_size: float = 1.0,
        capacity: int = 10_000,
        **options: Any,
    ) -> None:
        scorer = _CellScorer(cell_size, capacity)
        super().__init__(scorer, alpha=alpha, in_keys=[position_key], **options)


class _ConstantScorer(Scorer):
    def score_segment(self, segment: Segment, state: TensorDictBase) -> Scores:
        return Scores(segment.is_valid)


class SurvivalBonus(IntrinsicRewardTransform):
    """Gives ``alpha`` for each step but the last: the control for bonuses that are always positive.

    Args:
        alpha: the bonus for a step.
        **options: those of :class:`~torchrl_ec.IntrinsicRewardTransform`.
    """

    def __init__(self, alpha: float = 0.01, **options: Any) -> None:
        super().__init__(_ConstantScorer(), alpha=alpha, **options)


class RNDBonus(IntrinsicRewardTransform):
    """Random network distillation, trained online: the squared error of the predictor.

    Args:
        alpha: the scale of the normalised bonus.
        normalization: ``"mean"`` divides the error by its recent mean. The paper has
            ``"return_std"``. ``"standard"`` and ``"none"`` are also available.
        seed: seeds the networks. Defaults to torch's initial seed.
        **options: those of :class:`~torchrl_ec.IntrinsicRewardTransform`.
    """

    def __init__(
        self,
        alpha: float = 0.001,
        *,
        normalization: Normalization | Literal["mean"] = "mean",
        seed: int | None = None,
        **options: Any,
    ) -> None:
        scorer: Scorer = DistillationScorer(resolve_seed(seed), is_relative=normalization == "mean")
        if normalization != "mean":
            scorer = NormalizedScorer(scorer, normalization)
        super().__init__(scorer, alpha=alpha, **options)
