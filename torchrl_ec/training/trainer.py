"""Online training of a reachability network on recent trajectories."""

from __future__ import annotations

import copy
import math
import warnings
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.trainers import Trainer, TrainerHookBase

from torchrl_ec._checks import check_count, check_range
from torchrl_ec._torch import is_trainable, isolate_autograd
from torchrl_ec.data.records import ROUND_FRAMES, ROUND_STEPS
from torchrl_ec.data.segment import Segment
from torchrl_ec.data.streams import StreamStates
from torchrl_ec.networks import ReachabilityNetwork
from torchrl_ec.networks.link import serialize_weights
from torchrl_ec.training.frame_buffer import FrameBuffer
from torchrl_ec.training.influence import InfluenceTest
from torchrl_ec.training.loss import ReachabilityLoss
from torchrl_ec.training.pairs import WINDOW_SPAN, Episodes

WARMUP = 4096
_WARMUP_UPDATE_FACTOR = 6
_MAX_ROUND_UPDATES, _MAX_WARMUP_ROUND_UPDATES = 32, 64
# A network is ready once its held-out accuracy exceeds chance by both of these margins.
_READY_MARGIN, _READY_STANDARD_ERRORS = 0.03, 4.5
_MAX_TEST_WINDOWS = 128
_ROUNDS_PER_TEST = 4
# The influence test reads more frames at first, so that large inputs are filtered as early.
_WARMUP_CHUNKS = 8
_MIN_SPLIT_FRAMES = 4096
# Online updates sample these last frames, or one window of each stream if that is more.
_RECENT_FRAMES = 16_384


class ReachabilityTrainer(TrainerHookBase):
    """Keeps recent trajectories, and trains a network on them with Adam.

    Call it on each batch of your own loop, or :meth:`register` it with a TorchRL ``Trainer``.
    A transform that is given no network runs one of these internally. It also updates the
    network's ``filters`` from the actions.

    Args:
        loss: the loss, or a network to get the default loss.
        lr: the learning rate.
        frames_per_update: the number of new frames for each gradient step. One round of training
            has at most 32 steps, however many envs there are.
        history: the number of frames kept. By default 65,536, or 1 GiB if that is less. Only as
            many envs are recorded as fit with 128 frames each.
        warmup: an untrained network is not ``ready``, and so gives no bonus, until it has seen
            this many frames and beats chance on held-out ones. Training is faster until then.

    Attributes:
        metrics: the last ``loss_reachability`` and ``accuracy``, and the ``held_out_accuracy``
            on frames that had not been trained on.

    Examples:
        >>> from torchrl.envs import PendulumEnv
        >>> env = PendulumEnv()
        >>> network = ReachabilityNetwork.from_spec(env.observation_spec, ["th", "thdot"])
        >>> trainer = ReachabilityTrainer(network, warmup=0)
        >>> metrics = trainer.update(env.rollout(1024))
        >>> int(network.updates)
        2
    """

    def __init__(
        self,
        loss: ReachabilityLoss | ReachabilityNetwork,
        *,
        lr: float = 2e-3,
        frames_per_update: int = 512,
        history: int | None = None,
        warmup: int = WARMUP,
    ) -> None:
        check_range("lr", lr, 0)
        check_count("frames_per_update", frames_per_update)
        check_count("warmup", warmup, 0)
        if history is not None:
            check_count("history", history, 32)
        self.loss = loss if isinstance(loss, ReachabilityLoss) else ReachabilityLoss(loss)
        self.network = self.loss.network
        self.optimizer = torch.optim.Adam(self.network.parameters(), lr, fused=True)
        self.frames_per_update, self.warmup = frames_per_update, warmup
        self.buffer = FrameBuffer(history)
        self.metrics: dict[str, float] = {}
        self.frame_count = self._new_frame_count = self._round_count = 0
        self._pending_updates = 0.0
        self._states = StreamStates()
        self._held_out_slots: torch.Tensor | None = None
        self._held_out_accuracies = torch.empty(0)
        self._influence_test = InfluenceTest()
        self._has_warned = False
        if warmup and not self.network.updates:
            self.network.ready.fill_(False)
            self.network.link.publish(self.network)

    def update(self, batch: TensorDictBase) -> dict[str, float]:
        """Stores a batch of trajectories, trains if a round is due, and returns the metrics."""
        with isolate_autograd(self.network.gain.device, enable_grad=False):
            reads_actions = bool(self.network.filters)
            trajectories = self.loss.read(batch, self._states, reads_actions=reads_actions)
            segment = trajectories.segment
            frames = self.network.compress(*(x.flatten(0, 1) for x in segment.observations))
            device, shape = segment.is_valid.device, segment.is_valid.shape
            _, stream_count = self._states.process_segment(
                segment._replace(
                    observations=tuple(x.to(device).unflatten(0, shape) for x in frames)
                ),
                trajectories.streams,
                self.buffer.create_state,
                lambda segment, entries: self.buffer.append(segment, entries.state),
            )
        self._advance(trajectories.step_count * stream_count // shape[0], stream_count)
        return dict(self.metrics)

    def add_segment(self, segment: Segment, state: TensorDictBase) -> bool:
        """As :meth:`update`, for a segment of a scorer. Returns whether it completed a round."""
        # An episode's first observation is counted instead of its last step, which is not valid.
        return self._advance(*self.buffer.append(segment, state))

    def _advance(self, frame_count: int, stream_count: int) -> bool:
        self.frame_count += frame_count
        self._new_frame_count += frame_count
        is_early = self.frame_count - self._new_frame_count < 2 * self.warmup
        # Each round makes the scorer embed its memories again, so later rounds are longer.
        step_count = ROUND_STEPS * (1 if is_early or not self._round_count else 2)
        if self._new_frame_count < max(ROUND_FRAMES, step_count * stream_count):
            return False
        new_frame_count, self._new_frame_count = self._new_frame_count, 0
        self._held_out_slots = None
        if is_early or not self.network.ready or self._round_count % _ROUNDS_PER_TEST == 0:
            self._test_unseen_frames(is_early)
        self.buffer.unseen_count = 0
        # Require `warmup // 2` frames to prevent overfitting, also after a restored checkpoint.
        if len(self.buffer) >= self.warmup // 2 or self.buffer.is_full:
            self._round_count += 1
            factor, limit = (
                (_WARMUP_UPDATE_FACTOR, _MAX_WARMUP_ROUND_UPDATES)
                if is_early
                else (1, _MAX_ROUND_UPDATES)
            )
            self._pending_updates += min(factor * new_frame_count / self.frames_per_update, limit)
            self._pending_updates, updates = math.modf(self._pending_updates)
            newest = max(_RECENT_FRAMES, new_frame_count, WINDOW_SPAN * stream_count)
            self._train_on_newest(int(updates), newest)
            self._warn_if_stalled()
        return True

    def _test_unseen_frames(self, is_early: bool) -> None:
        unseen = self.buffer.get_episodes(self.buffer.unseen_count)
        if self.network.filters and is_trainable(self.network):
            self._influence_test.update_filters(
                self.network.filters, unseen, self.loss.generator, _WARMUP_CHUNKS if is_early else 1
            )
            if (fraction := self._influence_test.controlled_fraction) is not None:
                self.metrics["controlled_inputs"] = fraction
        if self.network.updates:
            self._test_network(unseen)
        # No later batch may follow a large one, so a part of it is held out to end the warm-up.
        is_warming_up = not self.network.ready and self.frame_count >= self.warmup
        if is_warming_up and len(unseen.rows) >= _MIN_SPLIT_FRAMES:
            self._held_out_slots = unseen.rows[-len(unseen.rows) // 4 :]

    def train(self, updates: int) -> None:
        """Takes gradient steps on the stored frames. Call it yourself to pre-train for longer."""
        if not len(self.buffer):
            raise RuntimeError("There is nothing to train on. Call update(batch) first.")
        self._train_on_newest(updates, None)

    def _train_on_newest(self, updates: int, newest: int | None) -> None:
        episodes, outputs = self.buffer.get_episodes(newest, excluded=self._held_out_slots), []
        with isolate_autograd(self.network.gain.device, enable_grad=True):
            for _ in range(updates if is_trainable(self.network) else 0):
                losses, accuracies = self.loss.compute_losses(episodes)
                if len(accuracies):
                    (loss := losses.mean()).backward()
                    self.optimizer.step()
                    self.optimizer.zero_grad()
                    outputs.append(torch.stack([loss.detach(), accuracies.mean()]))
        if outputs:
            self.metrics |= zip(
                self.loss.out_keys, torch.stack(outputs).mean(0).tolist(), strict=True
            )
        if self._held_out_slots is not None:
            self._test_network(self.buffer.select_slots(self._held_out_slots))
            self._held_out_slots = None if self.network.ready else self._held_out_slots
        self.network.link.publish(self.network)

    def _test_network(self, episodes: Episodes) -> None:
        with isolate_autograd(self.network.gain.device, enable_grad=False):
            _, accuracies = self.loss.compute_losses(episodes, training=False)
        if len(accuracies) < 2:
            return
        self.metrics["held_out_accuracy"] = float(accuracies.mean())
        # One test would exceed chance by luck sooner or later, so the last ones are pooled.
        pooled = torch.cat([self._held_out_accuracies, accuracies.cpu()])[-_MAX_TEST_WINDOWS:]
        self._held_out_accuracies = pooled
        margin = max(
            _READY_MARGIN, _READY_STANDARD_ERRORS * pooled.std().item() / len(pooled) ** 0.5
        )
        if (
            self.frame_count >= self.warmup
            and self.network.updates
            and pooled.mean() > 0.5 + margin
        ):
            self.network.ready.fill_(True)

    def _warn_if_stalled(self) -> None:
        is_untrained = not self.network.updates and self.frame_count >= 2 * max(self.warmup, WARMUP)
        is_late = self.frame_count >= 8 * self.warmup and self._round_count >= 8
        if self._has_warned or not (is_untrained or (is_late and not self.network.ready)):
            return
        if not is_trainable(self.network):
            cause = "it is frozen. Call requires_grad_(True), or load a trained network"
        elif is_untrained:
            cause = (
                "the episodes are too short to hold far pairs, which need 3 steps by default and "
                "more than gap * k with an explicit k. Use longer episodes or a smaller k"
            )
        else:
            cause = (
                "its held-out accuracy is at chance level, so the observation does "
                "not indicate how far apart two steps are. Choose other in_keys, or stack frames"
            )
        self._has_warned = True
        warnings.warn(
            f"The reachability network has not learned after {self.frame_count:,} frames, so "
            f"there is no useful bonus: {cause}.",
            stacklevel=2,
        )

    def register(self, trainer: Trainer, name: str = "reachability") -> None:
        """Trains on every batch of ``trainer``, logs through it, and joins its checkpoints.

        If the collector's transform holds an identical copy of the network, as after Hydra has
        instantiated one config twice, the transform is switched to this one.
        """
        if (
            trainer.async_collection
            or getattr(trainer.collector, "replay_buffer", None) is not None
        ):
            raise ValueError(
                "A collector that fills a replay buffer passes no batches to trainer hooks. "
                "Append EpisodicCuriosityTransform() without a network, which trains itself."
            )
        for module in find_collector_modules(trainer.collector):
            network = getattr(module, "_modules", {}).get("network")
            if isinstance(network, ReachabilityNetwork) and not network.link.has_learner:
                pair = [torch.nn.ParameterList(n.parameters()) for n in (network, self.network)]
                if serialize_weights(pair[0]).cpu().equal(serialize_weights(pair[1]).cpu()):
                    module.network = self.network
        trainer.register_op("batch_process", self)
        trainer.register_op("post_steps_log", self._get_log_entries)
        trainer.register_module(name, self)

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        self.update(batch)
        return batch

    def _get_log_entries(self, batch: TensorDictBase) -> dict[str, float]:
        return {f"curiosity/{name}": value for name, value in self.metrics.items()}

    def state_dict(self) -> dict[str, Any]:
        """The network, the optimiser and the schedule, without the stored frames."""
        return {
            "network": self.network.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "generator": self.loss.generator.get_state(),
            "frames": self.frame_count,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.network.check_fit(state_dict["network"])
        self.network.load_state_dict(state_dict["network"])
        # A network of an earlier format has other layers.
        self.optimizer.param_groups[0]["params"] = list(self.network.parameters())
        # Adam would otherwise update the tensors of `state_dict` itself.
        self.optimizer.load_state_dict(copy.deepcopy(state_dict["optimizer"]))
        self.loss.generator.set_state(state_dict["generator"].cpu())
        self.frame_count = state_dict["frames"]


def find_collector_modules(collector: Any) -> list[Any]:
    """The modules that process the data of ``collector`` in this process."""
    attributes = vars(collector)
    roots = [getattr(attributes.get("env"), "__dict__", {}).get("_modules", {}).get("_transform")]
    # MultiAsyncCollector runs copies of its postproc.
    roots += attributes.get("_postproc_per_device", {}).values() or [attributes.get("postproc")]
    return [m for root in roots if isinstance(root, torch.nn.Module) for m in root.modules()]
