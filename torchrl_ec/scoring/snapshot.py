"""The copy of a network that computes the bonuses."""

from __future__ import annotations

import copy
import time
import warnings

import torch

from torchrl_ec._torch import is_trainable
from torchrl_ec.networks import CNNEncoder, DistanceComparator, ReachabilityNetwork
from torchrl_ec.networks.link import get_weights, serialize_weights
from torchrl_ec.training.trainer import WARMUP

_POLL_INTERVAL = 64
# With a learner, a network may be constant for as long as one batch takes.
_MAX_BATCH_STEPS = 1024


class NetworkSnapshot:
    """An inference copy, so that stored embeddings always belong to the weights that read them.

    A change is detected by comparing the weights, because fused optimisers and TensorDict write
    them without incrementing any version counter.

    Attributes:
        network: the copy, in eval mode.
        version: changes whenever the copy changes.
        is_ready: its ``ready`` flag.
        has_distances: whether the bonus reads its embedding distances, which follow time.
    """

    network: ReachabilityNetwork

    def __init__(self, source: ReachabilityNetwork, *, uses_similarity: bool) -> None:
        self._uses_similarity = uses_similarity
        # Distinct from the versions of an earlier snapshot, which a state may still hold.
        self.version = time.monotonic_ns()
        self._has_warned = False
        self._layout: list[tuple[torch.Size, torch.dtype, torch.device]] = []
        self._copy_network(source, serialize_weights(source))

    def _copy_network(self, source: ReachabilityNetwork, content: torch.Tensor) -> None:
        weights = [x.detach() for x in get_weights(source)]
        floats = [x for x in weights if x.is_floating_point()]
        if torch.stack(torch._foreach_norm(floats)).isnan().any():
            raise ValueError(
                "The reachability network holds a NaN, so it cannot compute a bonus. Restore a "
                "checkpoint, and lower the learning rate or the scale of the encoder's input."
            )
        layout = [(x.shape, x.dtype, x.device) for x in weights]
        if layout == self._layout:
            torch._foreach_copy_(get_weights(self.network), weights)
        else:
            self.network, self._layout = copy.deepcopy(source).eval().requires_grad_(False), layout
        self.is_ready = bool(source.ready)
        is_metric = isinstance(source.comparator, DistanceComparator)
        self.has_distances = is_metric and not (source.is_classifier or self._uses_similarity)
        for module in self.network.modules():
            if isinstance(module, CNNEncoder):
                module.adds_appearance = self.has_distances
        self._content, self.version = content, self.version + 1
        self._step_count = self._frame_count = self._next_poll = 0

    def request_poll(self) -> None:
        self._next_poll = 0

    def poll(self, source: ReachabilityNetwork) -> bool:
        """Copies ``source`` if it has changed, and returns whether it had."""
        content = serialize_weights(source)
        if is_changed := content.device != self._content.device or not content.equal(self._content):
            self._copy_network(source, content)
        self._next_poll = self._step_count + _POLL_INTERVAL
        return is_changed

    def update(self, source: ReachabilityNetwork, shape: torch.Size, *, is_external: bool) -> bool:
        """Polls ``source``, if that is due, before a segment of ``shape`` is scored.

        ``is_external`` is whether the weights can change without a call of :meth:`poll`.
        """
        # A comparison synchronises with an accelerator.
        is_due = shape[1] > 1 or (is_external and self._content.is_cpu)
        is_due |= self._step_count >= self._next_poll or source.gain.device != self._content.device
        is_changed = is_due and self.poll(source)
        self._step_count += shape[1]
        self._frame_count += shape.numel()
        return is_changed

    def warn_if_untrained(self, source: ReachabilityNetwork, *, needs_ready: bool) -> None:
        """Warns once if ``source``, which the user must train, stays untrained."""
        has_learner = source.link.has_learner
        is_late = self._frame_count >= 2 * WARMUP and (
            not has_learner
            or (self._step_count > _MAX_BATCH_STEPS and self._frame_count > 4 * WARMUP)
        )
        if self._has_warned or (has_learner and not is_late):
            return
        is_untrained = is_late and not source.updates and is_trainable(source.encoder)
        if is_untrained or (needs_ready and not source.ready):
            self._has_warned = True
            warnings.warn(
                "The reachability network is untrained or has not finished its warm-up, and "
                "nothing is training it, so there is no useful bonus. Call "
                "ReachabilityTrainer(network).update(batch) on each batch, with the same network "
                "object, or pass no network so that the transform trains its own. If the network "
                "is pretrained, call requires_grad_(False).",
                stacklevel=2,
            )
