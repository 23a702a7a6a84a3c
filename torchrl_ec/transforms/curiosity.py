"""The episodic curiosity transform."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torch import nn

from torchrl_ec._checks import check_choice, check_count
from torchrl_ec._torch import resolve_seed
from torchrl_ec.data.keys import to_key_list
from torchrl_ec.networks import ReachabilityNetwork
from torchrl_ec.pipeline import Auto
from torchrl_ec.scoring.reachability import ReachabilityScorer
from torchrl_ec.scoring.similarity import SimilaritySettings
from torchrl_ec.training.loss import check_network
from torchrl_ec.training.trainer import WARMUP, ReachabilityTrainer
from torchrl_ec.transforms.intrinsic import IntrinsicRewardTransform

_PAPER_PRESETS: dict[str, dict[str, Any]] = {
    "dmlab": {"alpha": 0.03, "capacity": 200},
    "ant": {
        "alpha": 1,
        "capacity": 1000,
        "beta": 1,
        "aggregation": "nth_largest",
        "novelty_threshold": 1,
    },
}
_SIMILARITY_OPTIONS = [field.name for field in dataclasses.fields(SimilaritySettings)]


class EpisodicCuriosityTransform(IntrinsicRewardTransform):
    """Rewards observations that are many steps from the episode's earlier ones, and rare overall.

    From Savinov et al., "Episodic Curiosity through Reachability" (2019),
    https://arxiv.org/abs/1810.02274. The defaults differ from the paper's; see :meth:`paper`.

    The bonus is standardised, so it is negative for familiar observations.
    Under ``"next"`` it writes ``"intrinsic_reward"`` (exactly what it added),
    ``"extrinsic_reward"`` (the env's own), and their mix as ``"reward"``. An episode's last step
    gets no bonus. When the network's weights change, the memory is embedded again.

    ``alpha`` and ``task_reward_scale`` can be assigned at any time. Assigning any other option
    raises ``AttributeError``.

    Args:
        network: given one, the transform only reads it. Given none, it builds one for the
            observation and trains it online, whatever the collector and the algorithm.
        encoder: your own module, for the network that the transform trains. If it is frozen, a
            small MLP is trained on its output. Pretrained BatchNorm layers are set to eval mode.
        k: for the network that the transform trains, the ``k`` of :class:`ReachabilityLoss`.
        in_keys: the observations to read. By default the network's, or the env's one observation.
        out_keys: where to write the bonus and the env's own reward.
        reward_key: the reward to add to. By default, the nearest to the observation. Agents
            that share a reward add the mean of their bonuses to it.
        alpha: the standard deviation of the bonus. ``"auto"`` derives it from the task's rewards,
            and reduces it as the task's return improves.
        task_reward_scale: the factor on the env's own reward.
        lifelong: multiply the bonus by the observation's rarity over all episodes.
        capacity: slots in each env's or agent's memory, by default 80. A longer episode is stored
            at a coarser stride.
        similarity: :class:`SimilaritySettings`, or their fields, for the paper's kind of bonus,
            with 200 slots by default and no rarity. :meth:`paper` sets it. Without it, a network
            with ``is_classifier``, or without a distance, gives 1 for each observation that is
            less than 80% similar to its memory.
        warmup: a network built here gives no bonus until it has seen this many frames and beats
            chance, and a given one until it is ``ready``. With 0, both give one at once.
        history: the frames that a network built here is trained on. By default 65,536, or 1 GiB.
        device: where to build the network. By default, on the device of the env or the data. A
            given network or encoder is never moved.
        seed: seeds all that is random here. Defaults to torch's initial seed.

    Examples:
        >>> from torchrl.envs import GymEnv
        >>> env = GymEnv("MountainCar-v0").append_transform(EpisodicCuriosityTransform())
        >>> step = env.rollout(10)["next"]
        >>> step["reward"].equal(step["extrinsic_reward"] + step["intrinsic_reward"])
        True
    """

    _read_only_options = (
        *IntrinsicRewardTransform._read_only_options,
        *("network", "encoder", "k", "lifelong", "capacity", "similarity", "warmup", "history"),
        *("seed", "trainer", "fade", *_SIMILARITY_OPTIONS),
    )

    def __init__(
        self,
        network: ReachabilityNetwork | None = None,
        *,
        encoder: nn.Module | None = None,
        k: int | None = None,
        in_keys: NestedKey | Sequence[NestedKey] | None = None,
        out_keys: NestedKey | Sequence[NestedKey] | None = None,
        reward_key: NestedKey | None = None,
        alpha: float | Auto = "auto",
        task_reward_scale: float = 1.0,
        lifelong: bool = True,
        capacity: int | None = None,
        similarity: SimilaritySettings | Mapping[str, Any] | None = None,
        warmup: int = WARMUP,
        history: int | None = None,
        device: torch.device | str | None = None,
        seed: int | None = None,
    ) -> None:
        seed = resolve_seed(seed)
        if isinstance(similarity, Mapping):
            similarity = SimilaritySettings(**similarity)
        check_choice("lifelong", lifelong, (True, False))
        if capacity is not None:
            check_count("capacity", capacity, 1 if similarity else 2)
        check_count("warmup", warmup, 0)
        check_count("k", 1 if k is None else k)
        check_count("history", 32 if history is None else history, 32)
        if encoder is not None and not isinstance(encoder, nn.Module):
            raise TypeError(f"encoder must be an instance of torch.nn.Module, got {encoder!r}.")
        if network is not None:
            check_network(network)
            if any(option is not None for option in (encoder, k, history, device)):
                raise ValueError(
                    "encoder, k, history and device apply only to a network that the transform "
                    "builds. Pass k to your ReachabilityLoss and history to your "
                    "ReachabilityTrainer, and call network.to(device) yourself."
                )
        scorer = ReachabilityScorer(
            network,
            encoder,
            similarity=similarity,
            capacity=capacity,
            lifelong=lifelong,
            k=k,
            warmup=warmup,
            history=history,
            seed=seed,
        )
        scorer.is_movable = network is None and (encoder is None or device is not None)
        super().__init__(
            scorer,
            in_keys=to_key_list(in_keys) or (network.in_keys if network is not None else None),
            out_keys=out_keys,
            reward_key=reward_key,
            alpha=alpha,
            task_reward_scale=task_reward_scale,
            device=device,
        )
        self.__dict__.update(capacity=capacity, similarity=similarity, warmup=warmup, k=k)

    @classmethod
    def paper(
        cls,
        network: ReachabilityNetwork | None,
        preset: Literal["dmlab", "ant"] = "dmlab",
        *,
        full_network: bool = False,
        **overrides: Any,
    ) -> EpisodicCuriosityTransform:
        """The paper's bonus exactly, with a fixed scale and no warm-up.

        Args:
            network: as for the constructor.
            preset: with ``"dmlab"``, the bonus is ``0.03 * (0.5 - c)``, where ``c`` is the 90th
                percentile of the similarities to 200 slots. With ``"ant"``, it is ``1 - c``, where
                ``c`` is the 10th largest of 1,000.
            full_network: build the paper's ResNet-18 and MLP comparator, and train them with its
                pairs and learning rate. This needs images, and a GPU to be practical.
            **overrides: fields of :class:`SimilaritySettings`, and options of the constructor.
        """
        check_choice("preset", preset, tuple(_PAPER_PRESETS))
        if overrides.get("lifelong"):
            raise ValueError("The paper's bonus has no lifelong factor. Use the default bonus.")
        options = {"warmup": 0, **_PAPER_PRESETS[preset], **overrides}
        fields = {name: options.pop(name) for name in _SIMILARITY_OPTIONS if name in options}
        if full_network:
            if network is not None or options.get("encoder") is not None:
                raise ValueError(
                    "full_network=True builds the network. Pass no network or encoder."
                )
            options.setdefault("k", 5)
        transform = cls(network, similarity=SimilaritySettings(**fields), **options)
        transform.scorer.has_paper_network = full_network
        return transform

    def compile(self, **options: Any) -> EpisodicCuriosityTransform:  # type: ignore[override]
        """Compiles the default bonus's scoring of single steps, and returns ``self``.

        Args:
            **options: those of :func:`torch.compile`.
        """
        self.pipeline.scorer.compile(**options)
        return self

    @property
    def network(self) -> ReachabilityNetwork:
        """The network that was given, or the one that the transform trains."""
        if (network := self.scorer.network) is None:
            raise RuntimeError(
                "There is no network yet. Append the transform to an env, or call it on a batch."
            )
        return network

    @property
    def trainer(self) -> ReachabilityTrainer | None:
        """The trainer of a network that the transform has built, with its ``loss``."""
        return self.scorer.trainer

    @property
    def memory(self) -> Any:
        """The memories of the running episodes, with envs and agents in one flat batch.

        It has a ``size`` for each, and a ``capacity``.
        """
        for states in (self._attachment.states, self._batch_states):
            if states.table is not None:
                return self.scorer.get_memory(states.table.get("state"))
        raise RuntimeError("There is no running episode. Reset the env first.")

    def health(self) -> dict[str, float]:
        """Adds ``ready``, ``insertion_rate``, ``memory_fill`` and ``filtered_inputs``.

        If the transform trains its network, it also adds the loss and the accuracies.
        """
        return super().health()

    def score(
        self, trajectories: TensorDictBase, *, resume: bool = False, details: bool = False
    ) -> TensorDictBase:
        """See :meth:`IntrinsicRewardTransform.score`."""
        result, scorer = super().score(trajectories, resume=resume, details=details), self.scorer
        if scorer.is_self_training and not scorer.trainer.frame_count and scorer.warmup:
            warnings.warn(
                "The network is untrained and score() never trains it, so the bonus is 0. Use "
                "batch = transform(batch), which trains, or load a trained state.",
                stacklevel=2,
            )
        return result

    def _build_scorer(self, *specs_and_device: Any) -> None:
        super()._build_scorer(*specs_and_device)
        scorer: Any = self.pipeline.scorer
        if scorer.is_self_training:
            scorer.network.in_keys = list(self.in_keys)
