"""The two objectives, as functions of the distances or logits within windows of frames."""

from __future__ import annotations

import torch
from torch.nn import functional as F

# The time constant of the neighbour distribution, as a fraction of the sampled span.
_NEIGHBOUR_SPAN_FRACTION = 1 / 16
# For the accuracy, a frame is far if its gap is at least this multiple of the smallest.
_FAR_GAP_FACTOR = 2
_EXCLUDED_LOGIT = -1e9
# A probability of 0.88, above the novelty threshold of the insertion rule.
_ADJACENT_LOGIT = 2.0
# The weight of the hinge loss rises from 0 to 1 between these accuracies.
_HINGE_START, _HINGE_END = 0.6, 0.75


def label_neighbours(gaps: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For each frame, masks of its nearest frames in time, and of those that are much farther."""
    smallest = gaps.where(gaps > 0, gaps.max() + 1).amin(-1, keepdim=True)
    return gaps == smallest, gaps >= _FAR_GAP_FACTOR * smallest


def compute_neighbour_losses(
    distances: torch.Tensor, gaps: torch.Tensor, spans: torch.Tensor
) -> torch.Tensor:
    """The cross-entropy between each frame's neighbours in time and in the embedding."""
    is_other = gaps > 0
    targets = (gaps / (-_NEIGHBOUR_SPAN_FRACTION * spans)).where(is_other, _EXCLUDED_LOGIT)
    log_probabilities = (-distances).where(is_other, _EXCLUDED_LOGIT).log_softmax(-1)
    return -(targets.softmax(-1) * is_other * log_probabilities).sum(-1).mean(-1)


def compute_ranking_accuracies(
    distances: torch.Tensor, near: torch.Tensor, far: torch.Tensor
) -> torch.Tensor:
    """In each window, how often a far frame is more distant than a near one. Ties count half."""
    near_distance = distances.gather(-1, near.byte().argmax(-1, keepdim=True))
    signs = ((distances - near_distance).sign() * far).sum((1, 2))
    return 0.5 + 0.5 * signs / far.sum((1, 2))


def classify_pairs(
    logits: torch.Tensor,
    near: torch.Tensor,
    far: torch.Tensor,
    adjacent: torch.Tensor | None = None,
    continuity: float = 0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The class-balanced logistic loss and accuracy of each window."""
    weight = (near / near.sum() + far / far.sum()) / 2
    margin = torch.where(near, logits, -logits)
    accuracies = 0.5 + len(near) * (weight * ((margin > 0).float() - 0.5)).sum((1, 2))
    losses = weight * F.softplus(-margin)
    if continuity and adjacent is not None:
        ramp = ((accuracies.mean() - _HINGE_START) / (_HINGE_END - _HINGE_START)).clamp(0, 1)
        hinge = (_ADJACENT_LOGIT - logits).relu().square() * adjacent
        losses = losses + continuity * ramp * hinge / adjacent.sum().clamp(min=1)
    return len(near) * losses.sum((1, 2)), accuracies
