"""A running statistical test of which inputs the agent controls."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.nn import functional as F

from torchrl_ec.networks.filter import InputFilter
from torchrl_ec.training.pairs import Episodes

_MAX_ELEMENTS, _MIN_SAMPLES, _MAX_SAMPLES = 2**20, 64, 2048
# The statistics forget over this number of samples.
_WINDOW = 8192
# An input is filtered only after it has changed this often without a significant dependence.
_MIN_CHANGES = 2000
_SIGNIFICANT_CHI_SQUARED = 25
# At this value for one input, another with half of its correlation would still be significant.
_DECISIVE_CHI_SQUARED = 4 * _SIGNIFICANT_CHI_SQUARED
# The index of a categorical action has no order, so it is one-hot encoded modulo this number.
_ACTION_CLASSES = 8
# A second difference below this fraction of the first is rounding error, as in a float clock.
_ROUNDING_TOLERANCE = 1e-3
# An input is random if this many of its changes show no autocorrelation.
_MIN_RANDOM_CHANGES, _AUTOCORRELATION_CHI_SQUARED = 700, 16
# An input that changes at nearly every step cannot hold a random value for the encoder to use.
_MAX_RANDOM_CHANGE_RATE = 0.9
# If fewer inputs are autocorrelated, the others may be all that shows the state.
_MIN_AUTOCORRELATED_FRACTION = 0.1


class InfluenceTest:
    """Filters each input that changes independently of the actions, or that they only randomise."""

    def __init__(self) -> None:
        self._dependence = _DependenceTest()
        self._randomness: _RandomnessTest | None = None

    @property
    def controlled_fraction(self) -> float | None:
        """The fraction of the inputs that depend on the actions directly, once that is known."""
        return self._dependence.controlled_fraction

    @torch.no_grad()
    def update_filters(
        self,
        filters: Sequence[InputFilter],
        episodes: Episodes,
        generator: torch.Generator,
        max_chunks: int,
    ) -> None:
        """Tests up to ``max_chunks`` chunks of frames, each of a bounded size."""
        sizes, device = [module.fill.numel() for module in filters], filters[0].fill.device
        chunk_size = max(_MAX_ELEMENTS // sum(sizes), _MIN_SAMPLES)
        triples = episodes.sample_triples(min(max_chunks * chunk_size, _MAX_SAMPLES), generator)
        if episodes.actions is None or triples.shape[1] < 2:
            return
        if self._randomness is None:  # The filters of a checkpoint hold until there is evidence.
            is_filtered = ~torch.cat([module.is_kept.flatten() for module in filters])
            self._randomness = _RandomnessTest(is_filtered)
        triples = triples.to(episodes.actions.device)
        for rows in triples.tensor_split(-(-triples.shape[1] // chunk_size), 1):
            frames = [x[rows].to(device) for x in episodes.observations]
            # The first row holds the values, relative to one frame, and the others their changes.
            steps = torch.cat([_compute_steps(x, x[:1, :1]) for x in frames], -1)
            actions = episodes.actions[rows[1:]].to(device)
            if actions.dtype in (torch.int32, torch.int64) and actions[0, 0].numel() == 1:
                actions = F.one_hot(actions.long() % _ACTION_CLASSES, _ACTION_CLASSES)
            action_steps = _compute_steps(actions)[0]
            is_kept = self._dependence.find_kept_inputs(steps[1:], action_steps)
            is_kept &= ~self._randomness.find_random_inputs(steps)
        for module, kept, x in zip(filters, is_kept.split(sizes), frames, strict=True):
            module.fill.copy_(torch.where(module.is_kept, x[0, 0], module.fill))
            module.is_kept.copy_(kept.view_as(module.is_kept))


class _DependenceTest:
    """Rejects each input that changes often, but independently of what the agent does.

    For three consecutive frames, it correlates each input's second difference, its magnitude and
    the growth of its first difference with the change of action, and with the activity of the
    inputs that depend on that change. Differences cancel most of the policy's own dependence on
    an input.
    """

    def __init__(self) -> None:
        self.controlled_fraction: float | None = None
        self._sums: list[torch.Tensor] = []
        self._activity_weights: torch.Tensor | None = None

    def find_kept_inputs(self, steps: torch.Tensor, action_steps: torch.Tensor) -> torch.Tensor:
        change, curvature = steps[1].abs(), steps[1] - steps[0]
        curvature *= curvature.abs() > _ROUNDING_TOLERANCE * change
        weights = self._activity_weights
        activity = 0 * change[:, 0] if weights is None else change @ weights.to(change)
        regressors = torch.cat([action_steps, action_steps.abs(), activity.unsqueeze(1)], 1)
        regressors = (regressors - regressors.mean(0)).T
        growth = (change - steps[0].abs()).mul_(curvature != 0)
        responses = torch.stack([curvature, curvature.abs(), growth])
        sums = [
            regressors @ responses,
            change.sum(0),
            regressors.square() @ responses.square_(),
            change.square().sum(0),
        ]
        _accumulate_sums(sums, self._sums, (1, 1, 2, 2), len(change))
        self._sums = covariance, total, variance, total_square = sums
        covariance_square = covariance.square()
        is_dependent = (covariance_square > _SIGNIFICANT_CHI_SQUARED * variance).any(0)
        is_direct = is_dependent[:-1].any(0)
        self._activity_weights = torch.where(is_direct & (total > 0), 1 / total, 0)
        is_frequent = total.square() > _MIN_CHANGES * total_square
        if is_direct.any() or is_frequent.any():
            self.controlled_fraction = float(is_direct.float().mean())
        # While even the strongest dependence is marginal, the test cannot tell the inputs apart.
        is_decisive = (covariance_square > _DECISIVE_CHI_SQUARED * variance)[:, :-1].any()
        return is_dependent.any(0) | ~is_frequent | ~is_decisive


class _RandomnessTest:
    """Finds each input that an action switches to a random value.

    After each change and one step later, such an input is uncorrelated with its earlier value.
    """

    def __init__(self, is_random: torch.Tensor) -> None:
        self._is_random = is_random
        self._sums: list[torch.Tensor] = []

    def find_random_inputs(self, steps: torch.Tensor) -> torch.Tensor:
        is_changed = (steps[1] != 0).float()
        count = is_changed.sum(0)
        weights = is_changed / count.clamp(min=1)
        # Signs keep a few large values from hiding the autocorrelation.
        signs = steps.cumsum(0).sub_((steps[0] * weights).sum(0)).sign_()
        products = signs.sub_((signs[0] * weights).sum(0))[1:] * signs[0].mul_(is_changed)
        sums = [products.sum(1), count, products.square_().sum(1), count.new_tensor(len(weights))]
        _accumulate_sums(sums, self._sums, (1, 1, 2, 1), len(weights))
        self._sums = covariance, count, variance, sample_count = sums
        is_correlated = (covariance.square() > _AUTOCORRELATION_CHI_SQUARED * variance).any(0)
        is_tested = count >= _MIN_RANDOM_CHANGES
        # The result outlasts the evidence, since an agent that gets no bonus switches it less.
        is_random = is_tested & (count < _MAX_RANDOM_CHANGE_RATE * sample_count)
        is_random |= self._is_random.to(count.device)
        is_random &= is_correlated.sum() >= _MIN_AUTOCORRELATED_FRACTION * is_tested.sum()
        self._is_random = is_random & ~is_correlated
        return self._is_random


def _accumulate_sums(
    sums: list[torch.Tensor], earlier: list[torch.Tensor], powers: Sequence[int], count: int
) -> None:
    """Adds the decayed ``earlier`` sums to those of ``count`` new samples, in place."""
    for new, old, power in zip(sums, earlier, powers, strict=False):
        new.add_(old.to(new).nan_to_num(0, 0, 0), alpha=(1 - count / _WINDOW) ** power)


def _compute_steps(values: torch.Tensor, origin: torch.Tensor | None = None) -> torch.Tensor:
    """The flat float32 differences of ``[time, n, ...]`` along time, from ``origin`` if given."""
    values = values if origin is None else torch.cat([origin.expand_as(values[:1]), values])
    values = values.reshape(*values.shape[:2], -1)
    return values.to(torch.promote_types(values.dtype, torch.float32)).diff(dim=0).float()
