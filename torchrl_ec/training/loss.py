"""The loss that trains a reachability network."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.utils import NestedKey
from torchrl.objectives import LossModule

from torchrl_ec._checks import check_choice, check_count, check_range
from torchrl_ec._torch import compute_distances, is_trainable, resolve_seed, use_mode
from torchrl_ec.data.batch import TRAJECTORY_KEY, Trajectories, get_input_keys
from torchrl_ec.data.keys import find_nearest_key, find_observation_keys, to_key_list
from torchrl_ec.data.streams import StreamStates
from torchrl_ec.networks import DistanceComparator, ReachabilityNetwork
from torchrl_ec.networks.encoders import Encoder
from torchrl_ec.networks.link import STALE_KEY
from torchrl_ec.training.frame_buffer import extract_episodes
from torchrl_ec.training.objectives import (
    classify_pairs,
    compute_neighbour_losses,
    compute_ranking_accuracies,
    label_neighbours,
)
from torchrl_ec.training.pairs import DEFAULT_K, WINDOW_SPAN, Episodes, Windows

# The clusters in a window, and the frames in a cluster.
_NEIGHBOUR_LAYOUT, _CLASSIFIER_LAYOUT = (2, 8), (8, 4)
_NEIGHBOUR_SPAN = 4 * WINDOW_SPAN
_GAIN_RATE = 0.1


class ReachabilityLoss(LossModule):
    """Teaches a network to tell observations few steps apart from those many steps apart.

    From Savinov et al., "Episodic Curiosity through Reachability" (2019),
    https://arxiv.org/abs/1810.02274.

    By default, the distances between embeddings learn to follow time: among frames of one episode,
    each must select its neighbours in time by their distance. With ``k``, or with a comparator
    that is not a distance, the loss is the paper's: it classifies pairs as near or far.

    It takes trajectories in time order: a collector's batch (flattened or not), a rollout, or
    slices from a replay buffer. Shuffled samples raise an error. No pair crosses an episode or
    a sub-env. Without both near and far pairs, the loss is zero.

    Frozen modules run in eval mode, and your own encoder is never switched to training mode.

    The output holds ``loss_reachability`` and an ``accuracy`` whose chance level is 0.5.

    Args:
        network: the same object that the transform reads.
        k: pairs at most this many steps apart are near. The paper has 5. A classifier without it
            has 3, or less where trajectories are too short to hold far pairs.
        gap: for a classifier, pairs more than ``gap * k`` steps apart are far.
        continuity: for a classifier, the weight of a squared hinge that keeps frames one step
            apart near each other. It fades out as the accuracy nears chance. The paper has 0.
        span: for a classifier, the most steps between the frames of a far pair. By default 128,
            or 5 times the least.
        frames: how many frames one call samples and embeds.
        reduction: ``"none"`` gives one loss for each window of frames.
        seed: seeds the sampling. Defaults to torch's initial seed.

    Examples:
        >>> from torchrl.envs import PendulumEnv
        >>> env = PendulumEnv()
        >>> network = ReachabilityNetwork.from_spec(env.observation_spec, ["th", "thdot"])
        >>> output = ReachabilityLoss(network)(env.rollout(60))
        >>> output["loss_reachability"].backward()
        >>> sorted(output.keys())
        ['accuracy', 'loss_reachability']
    """

    @dataclass
    class _AcceptedKeys:
        """The keys that :meth:`set_keys` changes.

        Attributes:
            observation: one key, or a list. By default the network's ``in_keys``, or else the
                one observation in the batch.
            done: the done flag, without ``"next"``. By default, all that apply to the observation.
            traj_ids: the trajectory ids, which a batch need not have.
        """

        observation: NestedKey | list[NestedKey] | None = None
        done: NestedKey | None = None
        traj_ids: NestedKey = TRAJECTORY_KEY

    default_keys = _AcceptedKeys
    tensor_keys: _AcceptedKeys
    out_keys = ["loss_reachability", "accuracy"]  # noqa: RUF012

    def __init__(
        self,
        network: ReachabilityNetwork,
        *,
        k: int | None = None,
        gap: float = 5,
        continuity: float = 1.0,
        span: int | None = None,
        frames: int = 256,
        reduction: Literal["mean", "sum", "none"] = "mean",
        seed: int | None = None,
    ) -> None:
        super().__init__()
        check_network(network)
        if k is not None:
            check_count("k", k)
        check_range("gap", gap, 1)
        check_range("continuity", continuity, 0)
        if span is not None:
            check_count("span", span, int(gap * (k or DEFAULT_K)) + 2)
        check_count("frames", frames, 32)
        check_choice("reduction", reduction, ("mean", "sum", "none"))
        self.network = network
        self.k, self.gap, self.frames, self.reduction = k, gap, frames, reduction
        self.continuity, self.span = continuity, span
        self.generator = torch.Generator().manual_seed(resolve_seed(seed))
        network.link.register_learner()

    @property
    def in_keys(self) -> list[NestedKey]:
        """The keys that the loss reads. All but the observations are optional."""
        keys = to_key_list(self.tensor_keys.observation) or self.network.in_keys
        keys = get_input_keys(keys or ["observation"], self.tensor_keys.done)
        return [*keys, self.tensor_keys.traj_ids, ("next", STALE_KEY)]

    def _forward_value_estimator_keys(self, **kwargs: Any) -> None:
        pass

    def reset_parameters_recursive(self) -> None:
        """Reinitialises the network."""
        for module in self.network.modules():
            if callable(reset := getattr(module, "reset_parameters", None)):
                reset()
        self.network.updates.zero_()
        self.network.gain.fill_(1)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        episodes = extract_episodes(self.read(tensordict).segment)
        losses, accuracies = self.compute_losses(episodes, training=self.training)
        accuracy = accuracies.mean() if len(accuracies) else losses.new_tensor(0.5)
        # This is the first opportunity to publish the previous step of the caller's optimiser.
        self.network.link.publish(self.network)
        return TensorDict(loss_reachability=self._reduce_loss(losses), accuracy=accuracy)

    def read(
        self,
        batch: TensorDictBase,
        states: StreamStates | None = None,
        *,
        reads_actions: bool = False,
    ) -> Trajectories:
        """Validates a batch, and finds its trajectories. They continue those of ``states``."""
        is_stale = batch.get(("next", STALE_KEY), None)
        if is_stale is not None and is_stale.dtype == torch.bool and is_stale.any():
            raise RuntimeError(
                "The weights in the workers are stale: this batch was scored by a network that "
                "does not follow the one being trained. Score in the learner, with `batch = "
                "curiosity(batch)`, or let the env factory close over the network: `lambda: "
                "make_env(network)`. If workers run on other machines, also set "
                "`policy.reachability = network` before you build the collector. To train on "
                f"data whose bonuses you do not use, pass batch.exclude(('next', '{STALE_KEY}'))."
            )
        keys = to_key_list(self.tensor_keys.observation) or self.network.in_keys
        keys = find_observation_keys(batch, keys)
        return Trajectories(
            batch,
            keys,
            states or StreamStates(),
            action_key=find_nearest_key(batch, "action", keys[0]) if reads_actions else None,
            done_key=self.tensor_keys.done,
            trajectory_key=self.tensor_keys.traj_ids,
        )

    def compute_losses(
        self, episodes: Episodes, *, training: bool = True
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the loss and the accuracy of each window of one sample.

        If the sample lacks near or far pairs, the losses are 0, and there are no accuracies.
        """
        network = self.network
        is_metric = isinstance(network.comparator, DistanceComparator)
        is_classifier = self.k is not None or not is_metric or bool(network.is_classifier)
        clusters, size = _CLASSIFIER_LAYOUT if is_classifier else _NEIGHBOUR_LAYOUT
        shape = self.frames // (clusters * size), clusters, size
        if len(episodes.rows):
            if is_classifier:
                k, far_steps = episodes.get_horizons(self.k, self.gap)
                span = self.span or max(WINDOW_SPAN, 5 * far_steps)
                windows = episodes.sample_windows(shape, span, k + 1, self.generator)
                near, far = (windows.gaps > 0) & (windows.gaps <= k), windows.gaps > far_steps
            else:
                windows = episodes.sample_windows(
                    shape, _NEIGHBOUR_SPAN, WINDOW_SPAN, self.generator
                )
                near, far = label_neighbours(windows.gaps)
            if near.any() and far.any():
                return self._compute_window_losses(windows, near, far, is_classifier, training)
        # The zero depends on the parameters, so that backward() succeeds.
        zeros = network.gain.new_zeros(shape[0])
        return sum((0 * p.flatten()[0] for p in network.parameters()), zeros), zeros[:0]

    def _get_eval_modules(self) -> list[torch.nn.Module]:
        """The modules whose statistics must not change in a training step."""
        encoder = self.network.encoder
        own_modules = [] if isinstance(encoder, Encoder) else list(encoder.modules())
        frozen = []
        if not all(parameter.requires_grad for parameter in self.network.parameters()):
            frozen = [
                m for m in self.network.modules() if [*m.parameters()] and not is_trainable(m)
            ]
        return [*frozen, *(m for m in own_modules if not m.training and not [*m.children()])]

    def _compute_window_losses(
        self,
        windows: Windows,
        near: torch.Tensor,
        far: torch.Tensor,
        is_classifier: bool,
        training: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        network, eval_modules = self.network, self._get_eval_modules()
        comparator, device = network.comparator, network.gain.device
        gaps, spans, near, far = (x.to(device) for x in (windows.gaps, windows.spans, near, far))
        with use_mode(network, training=training):
            for module in eval_modules:
                module.eval()
            embeddings = network.embed(*windows.observations).unflatten(0, near.shape[:2])
            if isinstance(comparator, DistanceComparator):
                distances = comparator.scale * compute_distances(embeddings, embeddings)
                logits = comparator.offset - (distances if is_classifier else distances.detach())
                if training and network.head is None and not isinstance(network.encoder, Encoder):
                    self._calibrate_gain(comparator, distances, near, far)
            else:
                near, far = self._subsample_pairs(near), self._subsample_pairs(far)
                window, a, b = (near | far).nonzero(as_tuple=True)
                scores = network.compare(embeddings[window, a], embeddings[window, b])
                logits = scores.new_zeros(near.shape).index_put((window, a, b), scores)
        network.updates += training
        if is_classifier:
            return classify_pairs(logits, near, far, near & (gaps == 1), self.continuity)
        # The first term trains only the offset, which keeps the network's probabilities usable.
        losses = classify_pairs(logits, near, far)[0] + compute_neighbour_losses(
            distances, gaps, spans
        )
        accuracies = compute_ranking_accuracies(distances.detach(), near, far)
        return losses, accuracies[far.flatten(1).any(1)]

    @torch.no_grad()
    def _calibrate_gain(
        self,
        comparator: DistanceComparator,
        distances: torch.Tensor,
        near: torch.Tensor,
        far: torch.Tensor,
    ) -> None:
        """Moves the logit 0 to the geometric mean of the near and the far distances."""
        is_initial = not self.network.updates
        if is_initial or not is_trainable(self.network.encoder):
            far_mean = distances[far].mean()
            boundary = (distances[near].mean().clamp(min=0.01 * far_mean) * far_mean).sqrt()
            ratio = torch.where(boundary > 0, comparator.offset.clamp(min=1) / boundary, 1)
            self.network.gain *= ratio ** (1 if is_initial else _GAIN_RATE)

    def _subsample_pairs(self, mask: torch.Tensor) -> torch.Tensor:
        """Keeps ``frames`` random pairs, since a learned comparator's cost is per pair."""
        indices = mask.flatten().nonzero()[:, 0]
        order = torch.randperm(len(indices), generator=self.generator)[: self.frames]
        kept = torch.zeros_like(mask).flatten().index_fill_(0, indices[order.to(mask.device)], True)
        return kept.view_as(mask)


def check_network(network: object) -> None:
    if not isinstance(network, ReachabilityNetwork):
        raise TypeError(
            f"network must be a ReachabilityNetwork, got {type(network).__name__}. Pass "
            "your module as encoder=module, wrap it in ReachabilityNetwork(encoder, comparator), "
            "or read a file with "
            "ReachabilityNetwork.load(path)."
        )
