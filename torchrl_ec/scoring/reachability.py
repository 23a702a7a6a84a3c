"""The scorer of episodic curiosity: a network, its training, and the rule that reads it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn
from torchrl.data import TensorSpec

from torchrl_ec._torch import decode_json, encode_json, is_trainable, use_mode, use_seed
from torchrl_ec.data.segment import Segment, to_supported_dtype
from torchrl_ec.networks import DistanceComparator, MLPComparator, MLPEncoder, ReachabilityNetwork
from torchrl_ec.networks.architecture import EMBEDDING_DIM, create_encoder
from torchrl_ec.scoring.distance import DistanceRule
from torchrl_ec.scoring.distillation import DistillationScorer
from torchrl_ec.scoring.scorer import Scorer, Scores
from torchrl_ec.scoring.similarity import INSERTION, SimilarityRule, SimilaritySettings
from torchrl_ec.scoring.snapshot import NetworkSnapshot
from torchrl_ec.scoring.termination import EarlyTerminations
from torchrl_ec.training.loss import ReachabilityLoss
from torchrl_ec.training.trainer import ReachabilityTrainer

_DISTANCE_CAPACITY, _SIMILARITY_CAPACITY = 80, 200
# The options of the loss and of the trainer. The paper's batch of 64 pairs has 128 frames.
_PAPER_TRAINING: tuple[dict[str, Any], dict[str, Any]] = (
    {"continuity": 0, "frames": 128, "span": 2**30},
    {"lr": 1e-4, "frames_per_update": 64},
)


class _StateViews(NamedTuple):
    """The tensors of a state, which are slow to look up."""

    state: TensorDictBase
    rule: Any
    memory: Any
    version: torch.Tensor


@dataclass
class _Cache:
    """What a scorer keeps between calls, but not in a copy. A module is slow to assign to."""

    views: _StateViews | None = None
    training_views: _StateViews | None = None
    result: tuple[Segment, Scores] | None = None
    compiled_function: Callable[..., Any] | None = None


def _score_observations(
    rule: Any, network: ReachabilityNetwork, memory: Any, segment: Segment
) -> tuple[tuple[torch.Tensor, ...], Scores]:
    """Returns the compressed observations, and their scores."""
    shape = segment.is_valid.shape
    frames = network.compress(*(x.flatten(0, 1) for x in segment.observations))
    embeddings = network.embed_in_chunks(*frames).view(*shape, -1)
    segment = segment._replace(observations=tuple(x.unflatten(0, shape) for x in frames))
    return segment.observations, rule.score_segment(network, memory, segment, embeddings)


class ReachabilityScorer(Scorer):
    """Scores observations against episodic memories, and trains its network unless given one.

    The arguments are those of :class:`~torchrl_ec.EpisodicCuriosityTransform`.
    """

    def __init__(
        self,
        network: ReachabilityNetwork | None,
        encoder: nn.Module | None,
        *,
        similarity: SimilaritySettings | None,
        capacity: int | None,
        lifelong: bool,
        k: int | None,
        warmup: int,
        history: int | None,
        seed: int,
    ) -> None:
        super().__init__()
        self.network, self.is_self_training = network, network is None
        if encoder is not None:
            device = next(encoder.parameters(), torch.empty(0)).device
            self.network = ReachabilityNetwork(encoder, DistanceComparator().to(device))
        self.uses_actions, self.uses_similarity = network is None, similarity is not None
        with torch.inference_mode(False):
            self.distance_rule = DistanceRule(capacity or _DISTANCE_CAPACITY, lifelong, seed)
        self.similarity_rule = SimilarityRule(
            similarity or INSERTION, capacity or _SIMILARITY_CAPACITY, seed
        )
        self.k, self.warmup, self.history, self.seed = k, warmup, history, seed
        # Only a state of formats 2 and 3 has this factor on the bonus.
        self.lifelong: DistillationScorer | None = None
        self.trainer: ReachabilityTrainer | None = None
        self.has_paper_network = False
        self._snapshot: NetworkSnapshot | None = None
        self.compile_options: dict[str, Any] | None = None
        self._cache = _Cache()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_cache": _Cache()}

    def compile(self, **options: Any) -> None:  # type: ignore[override]
        if self.uses_similarity:
            raise ValueError("Only the default bonus compiles. With similarity, omit compile().")
        self.compile_options, self._cache.compiled_function = {"dynamic": False, **options}, None

    def build(self, observation_specs: list[TensorSpec], action_spec: TensorSpec | None) -> None:
        if not self.is_self_training or self.trainer is not None:
            return
        examples = [to_supported_dtype(spec.zero([2])) for spec in observation_specs]
        with use_seed(self.seed):
            if self.has_paper_network:
                encoder = create_encoder(observation_specs, kind="resnet18")
                comparator = MLPComparator(encoder.embedding_dim)
                self.network = ReachabilityNetwork(encoder, comparator).eval()
            elif self.network is None:
                encoder = create_encoder(observation_specs)
                self.network = ReachabilityNetwork(encoder, DistanceComparator()).eval()
            else:
                _adapt_encoder(self.network, examples)
        self.network.is_classifier.fill_(self.uses_similarity)
        self.network.add_filters(*examples)
        self._create_trainer()

    def _create_trainer(self) -> None:
        assert self.network is not None
        loss_options, options = _PAPER_TRAINING if self.has_paper_network else ({}, {})
        loss = ReachabilityLoss(self.network, k=self.k, seed=self.seed, **loss_options)
        self.trainer = ReachabilityTrainer(
            loss, warmup=self.warmup, history=self.history, **options
        )
        self.optimizer, self._snapshot = self.trainer.optimizer, None

    def get_followed_network(self) -> ReachabilityNetwork | None:
        return None if self.is_self_training else self.network

    def get_device(self) -> torch.device | None:
        return None if self.network is None else self.network.gain.device

    def _get_snapshot(self) -> NetworkSnapshot:
        assert self.network is not None
        if self._snapshot is None:
            self._snapshot = NetworkSnapshot(self.network, uses_similarity=self.uses_similarity)
            self._embed_history()
        return self._snapshot

    def _embed_history(self) -> None:
        network = self._get_snapshot().network
        self.distance_rule.to(network.gain.device).history.embed_sample(network.embed_in_chunks)

    def _get_rule(self) -> Any:
        return self.distance_rule if self._get_snapshot().has_distances else self.similarity_rule

    def create_state(self, example: Segment) -> TensorDictBase:
        assert self.network is not None
        snapshot, stream_count = self._get_snapshot(), len(example.is_valid)
        frames = list(snapshot.network.compress(*(x[:, 0] for x in example.observations)))
        # A frozen network never embeds its memory again, so it needs no observations there.
        memory = self._get_rule().create_state(snapshot.network, frames, is_trainable(self.network))
        # The version is on the CPU, so that reading it does not synchronise with a device.
        version = torch.full([stream_count], snapshot.version)
        state = TensorDict(memory=memory, version=version, batch_size=stream_count)
        return state.update(self.trainer.buffer.create_state(example)) if self.trainer else state

    def open_state(self, state: TensorDictBase) -> _StateViews:
        """Returns a memory that operates on the tensors of ``state``."""
        if self._cache.views is None or self._cache.views.state is not state:
            memory = state.get("memory")
            rule = self.similarity_rule if "slots" in memory else self.distance_rule
            self._cache.views = _StateViews(
                state, rule, rule.open_memory(memory), state.get("version")
            )
        return self._cache.views

    def get_memory(self, state: TensorDictBase) -> Any:
        """Returns the slots of the streams of ``state``."""
        views = self.open_state(state)
        return views.memory if views.rule is self.distance_rule else views.memory.slots

    def score_segment(self, segment: Segment, state: TensorDictBase) -> Scores:
        assert self.network is not None
        snapshot, shape = self._get_snapshot(), segment.is_valid.shape
        if snapshot.update(self.network, shape, is_external=not self.is_self_training):
            self._embed_history()
        if not self.is_self_training:
            snapshot.warn_if_untrained(self.network, needs_ready=self.warmup > 0)
        if self.open_state(state).rule is not self._get_rule():
            # Weights of another kind were loaded, so the episodes continue with empty memories.
            state.set("memory", self.create_state(segment).get("memory"))
            self._cache.views = None
        (_, rule, memory, version), network = self.open_state(state), snapshot.network
        if int(version.min()) != snapshot.version:
            # Otherwise, the drift of the weights would be scored as novelty.
            is_outdated = (version != snapshot.version).to(segment.is_valid.device)
            rule.embed_memory(network, memory, is_outdated)
            version.fill_(snapshot.version)

        score, inputs = _score_observations, segment._replace(actions=None, rewards=None)
        if self.compile_options is not None and shape[1] == 1 and rule is self.distance_rule:
            score = self._cache.compiled_function or torch.compile(score, **self.compile_options)
            self._cache.compiled_function = score
            # The strides differ between resets and steps, which would cause a recompilation.
            inputs = inputs.apply(lambda x: x.clone(memory_format=torch.contiguous_format))
        frames, scores = score(rule, network, memory, inputs)
        self._cache.result = segment._replace(observations=frames), scores
        if self.lifelong is not None:
            self.lifelong.to(segment.is_valid.device)
            scores.bonus.mul_(self.lifelong.score_segment(segment, state).bonus)
        if self.warmup and not snapshot.is_ready:
            scores.bonus.zero_()
        return scores

    def train_on_segment(self, segment: Segment, state: TensorDictBase) -> None:
        assert self.network is not None and self._cache.result is not None
        views = self._cache.training_views = self.open_state(state)
        if self.lifelong is not None:
            self.lifelong.train_on_segment(segment, state)
        (compressed, scores), self._cache.result = self._cache.result, None
        is_trained = self.trainer is not None and self.trainer.add_segment(compressed, state)
        is_due = views.rule is self.distance_rule and views.rule.record_scores(segment, scores)
        # While the network trains, both follow its rounds, so that the history is embedded once.
        if is_trained or (is_due and self.trainer is None):
            with torch.no_grad():
                if views.rule is self.distance_rule:
                    views.rule.update_statistics(
                        views.memory, is_ready=self._get_snapshot().is_ready
                    )
                self._get_snapshot().poll(self.network)
                self._embed_history()

    def record_episodes(self, returns: torch.Tensor, lengths: torch.Tensor) -> None:
        self.distance_rule.terminations.record_episodes(returns, lengths)

    def get_metrics(self) -> dict[str, float]:
        metrics = dict(self.trainer.metrics) if self.trainer else {}
        if self.network is not None:
            metrics["ready"] = float(self.network.ready or not self.warmup)
            metrics["updates"] = float(self.network.updates)
            if kept := [module.is_kept.flatten() for module in self.network.filters]:
                metrics["filtered_inputs"] = 1 - float(torch.cat(kept).float().mean())
        if (views := self._cache.training_views) is not None:
            memory = self.get_memory(views.state)
            metrics["memory_fill"] = float(memory.size.float().mean()) / memory.capacity
            if views.rule is self.distance_rule:
                metrics["memory_stride"] = float(memory.stride.median())
        return metrics

    def train(self, mode: bool = True) -> ReachabilityScorer:
        # TorchRL calls eval() on every transform, which must not reach a network in training.
        self.training = mode
        return self

    def get_extra_state(self) -> torch.Tensor:
        description: dict[str, Any] = {
            "terminations": self.distance_rule.terminations.get_arguments()
        }
        if self.trainer is not None:
            description["architecture"] = self.trainer.network.architecture()
            description["frame_count"] = self.trainer.frame_count
            description["generator"] = self.trainer.loss.generator.get_state().tolist()
        return encode_json(description)

    def set_extra_state(self, state: torch.Tensor) -> None:
        description = decode_json(state)
        self.distance_rule.terminations = EarlyTerminations(**description.get("terminations", {}))
        if "generator" in description and self.trainer is not None:
            self.trainer.frame_count = description["frame_count"]
            generator_state = torch.tensor(description["generator"], dtype=torch.uint8)
            self.trainer.loss.generator.set_state(generator_state)
        if self._snapshot is not None:
            self._snapshot.request_poll()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        header = state.get(f"{prefix}_extra_state")
        if architecture := header is not None and decode_json(header).get("architecture"):
            self._adopt_architecture(architecture)
        if any(key.startswith(f"{prefix}lifelong.") for key in state):
            self.lifelong = self.lifelong or DistillationScorer(self.seed, exponent=0.5)
        super()._load_from_state_dict(state, prefix, *args)

    def _adopt_architecture(self, architecture: dict[str, Any]) -> None:
        """Rebuilds the built-in network if the saved one has other layers."""
        if not self.is_self_training:
            raise ValueError(
                "This state is from a transform that trained its own network. Load it into a "
                "transform that was given none."
            )
        network = self.network
        if network is None or network.architecture() != architecture:
            self.network = ReachabilityNetwork.from_architecture(architecture, like=network)
            self._create_trainer()


def _adapt_encoder(network: ReachabilityNetwork, examples: list[torch.Tensor]) -> None:
    """Prepares a network with the user's encoder for training."""
    for module in network.encoder.modules():
        # A running mean other than 0 marks a pretrained normalisation layer.
        if (mean := getattr(module, "running_mean", None)) is not None and mean.any():
            module.eval()
    # The first call also materialises lazy modules.
    with torch.no_grad(), use_mode(network, training=False):
        features = network.embed(*examples)
    if not is_trainable(network.encoder):
        network.head = MLPEncoder(features.shape[1:], EMBEDDING_DIM).to(features.device)
