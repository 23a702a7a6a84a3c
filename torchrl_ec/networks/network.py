"""The reachability network."""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Sequence
from typing import Any, Literal

import torch
from tensordict.utils import NestedKey
from torch import nn
from torchrl.data import Composite, TensorSpec

from torchrl_ec._checks import check_choice
from torchrl_ec._torch import apply_in_chunks, resolve_seed, use_seed
from torchrl_ec.data.keys import find_observation_keys, get_stream_shape, to_key_list
from torchrl_ec.data.segment import to_supported_dtype
from torchrl_ec.data.spaces import convert_observation_space
from torchrl_ec.networks.architecture import build_module, create_encoder, describe_module
from torchrl_ec.networks.archive import load_archive, save_archive
from torchrl_ec.networks.comparators import Comparator, DistanceComparator, MLPComparator
from torchrl_ec.networks.encoders import Encoder
from torchrl_ec.networks.filter import InputFilter
from torchrl_ec.networks.link import LinkedModule, get_weights


class ReachabilityNetwork(LinkedModule):
    """The siamese network ``C(E(a), E(b))``: the logit that two observations are few steps apart.

    From Savinov et al., "Episodic Curiosity through Reachability" (2019),
    https://arxiv.org/abs/1810.02274.

    Args:
        encoder: maps observations ``[n, ...]`` to embeddings ``[n, d]``. It gets one argument
            for each key. Your own encoder gets ``uint8``, bool and float observations in the
            dtype of the parameters, unscaled, and other integers as they are. Its output is
            flattened, and multiplied by ``gain``.
        comparator: ``comparator(a, b)`` returns logits, with or without a last dimension of 1,
            and broadcasts over leading dimensions.
        in_keys: what the transform and the loss read, unless they are told otherwise.
        head: an optional module that maps the output of the encoder to the embedding.

    Attributes:
        updates: the number of losses computed for training so far.
        ready: false while a :class:`~torchrl_ec.ReachabilityTrainer` warms the network up.
        is_classifier: true if the loss classifies pairs as near or far, as in the paper, whatever
            the comparator. It is so for the networks that versions before 0.3 saved.
        filters: for each observation, an ``InputFilter``, if the shapes are known from a spec.
        gain: scales the output of your own encoder. The loss calibrates it for a
            :class:`~torchrl_ec.DistanceComparator`, so that the features may have any scale.

    Examples:
        >>> from torchrl.data import Unbounded
        >>> network = ReachabilityNetwork.from_spec(Unbounded(3))
        >>> network(torch.zeros(5, 3), torch.ones(5, 3)).shape
        torch.Size([5])
    """

    updates: torch.Tensor
    ready: torch.Tensor
    is_classifier: torch.Tensor
    gain: torch.Tensor

    def __init__(
        self,
        encoder: nn.Module,
        comparator: nn.Module,
        *,
        in_keys: Sequence[NestedKey] | None = None,
        head: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.encoder, self.comparator, self.head = encoder, comparator, head
        self.in_keys = to_key_list(in_keys)
        self.filters: Any = nn.ModuleList()
        device = next(iter(get_weights(self)), torch.empty(0)).device
        with torch.inference_mode(False):
            for name, value in {
                "updates": 0,
                "ready": True,
                "is_classifier": False,
                "gain": 1.0,
            }.items():
                self.register_buffer(name, torch.tensor(value, device=device))

    @classmethod
    def from_spec(
        cls,
        spec: TensorSpec | Any,
        in_keys: Sequence[NestedKey] | None = None,
        *,
        encoder: Literal["auto", "cnn", "mlp", "resnet18"] = "auto",
        comparator: Literal["distance", "mlp"] = "distance",
        seed: int | None = None,
    ) -> ReachabilityNetwork:
        """Builds a network whose sizes suit an observation, on the device of the spec.

        Args:
            spec: an env's ``observation_spec``, batched or not, or one observation's own spec
                without batch dimensions, or a single env's Gymnasium space.
            in_keys: the entries to read. By default, the one observation.
            encoder: ``"auto"`` picks a CNN for images and grids, a table for discrete states
                and an MLP for the rest. The paper's is ``"resnet18"``.
            comparator: the paper's is ``"mlp"``.
            seed: seeds the weights. Defaults to torch's initial seed.
        """
        check_choice("encoder", encoder, ("auto", "cnn", "mlp", "resnet18"))
        check_choice("comparator", comparator, ("distance", "mlp"))
        spec = spec if isinstance(spec, TensorSpec) else convert_observation_space(spec)
        keys, leaves, batch_dims = [], [spec], 0
        if isinstance(spec, Composite):
            keys = find_observation_keys(spec, to_key_list(in_keys))
            leaves, batch_dims = [spec[key] for key in keys], len(get_stream_shape(spec, keys[0]))
        with use_seed(resolve_seed(seed)):
            module = create_encoder(leaves, batch_dims, encoder)
            size = module.embedding_dim
            compare = (
                MLPComparator(size, max(size, 64)) if comparator == "mlp" else DistanceComparator()
            )
            network = cls(module, compare, in_keys=keys)
            network.add_filters(
                *(torch.zeros(1, *x.shape[batch_dims:], dtype=x.dtype) for x in leaves)
            )
            return network.to(leaves[0].device).eval()

    def add_filters(self, *examples: torch.Tensor) -> None:
        """Lets a trainer filter the inputs that the agent does not influence.

        ``examples`` are observations ``[n, ...]``, one tensor for each key.
        """
        self.filters = nn.ModuleList(InputFilter(x[0]) for x in self.compress(*examples))

    def compress(self, *observations: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Returns what to store of observations: they have the same embeddings, and are smaller."""
        device = self.gain.device
        inputs = tuple(to_supported_dtype(x).to(device) for x in observations)
        return self.encoder.compress(*inputs) if isinstance(self.encoder, Encoder) else inputs

    def forward(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        """Logits ``[n]`` for two batches of observations. With several keys, use :meth:`embed`."""
        return self.compare(self.embed(a), self.embed(b))

    def embed(self, *observations: torch.Tensor) -> torch.Tensor:
        """Embeds observations ``[n, ...]``, one tensor for each key, from any device."""
        inputs = list(self.compress(*observations))
        for index, module in enumerate(self.filters):
            inputs[index] = module(inputs[index])
        if isinstance(self.encoder, Encoder):
            features = self.encoder(*inputs)
        else:
            dtype = next(self.parameters(), self.gain).dtype
            inputs = [x if x.dtype in (torch.int32, torch.int64) else x.to(dtype) for x in inputs]
            # The loss updates the gain in place, before the backward pass.
            features = self.encoder(*inputs).reshape(len(inputs[0]), -1) * self.gain.clone()
        return features if self.head is None else self.head(features)

    def compare(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        """Logits for two embeddings, broadcast over leading dimensions."""
        logits = self.comparator(a, b)
        return logits.squeeze(-1) if logits.ndim == max(a.ndim, b.ndim) else logits

    def prepare(self, embedding: torch.Tensor) -> torch.Tensor:
        """What to keep of an embedding in a memory that :meth:`query` will read."""
        if isinstance(self.comparator, Comparator):
            return self.comparator.prepare(embedding)
        return embedding

    def query(self, embedding: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        """Eval-mode logits ``[..., m]`` of ``[..., d]`` against prepared slots ``[..., m, d]``."""
        if isinstance(self.comparator, Comparator):
            return self.comparator.query(embedding, slots)
        return self.compare(embedding.unsqueeze(-2), slots)

    def architecture(self) -> dict[str, Any]:
        """The parts and keys, as plain data for :meth:`from_architecture`."""
        return {
            "encoder": describe_module(self.encoder),
            "comparator": describe_module(self.comparator),
            "head": None if self.head is None else describe_module(self.head),
            "in_keys": [key if isinstance(key, str) else list(key) for key in self.in_keys],
        }

    @classmethod
    def from_architecture(
        cls, architecture: dict[str, Any], *, like: ReachabilityNetwork | None = None
    ) -> ReachabilityNetwork:
        """Builds an untrained network. Its device, and any part of your own, come from ``like``."""
        with use_seed(0):
            encoder, comparator, head = (
                build_module(architecture[name], getattr(like, name, None))
                if architecture.get(name)
                else None
                for name in ("encoder", "comparator", "head")
            )
            assert encoder is not None and comparator is not None
            network = cls(encoder, comparator, in_keys=architecture["in_keys"], head=head)
        for module in network.children():
            if like is None or module is not like.encoder:
                module.eval()
        network.training = False
        return network if like is None else network.to(like.gain.device)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the network to one file, which is replaced either whole or not at all."""
        save_archive(path, {"architecture": self.architecture(), "state_dict": self.state_dict()})

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, into: ReachabilityNetwork | None = None
    ) -> ReachabilityNetwork:
        """Reads a file of :meth:`save` on to the CPU, without running any code from it.

        Args:
            path: the file.
            into: a network to fill in place, which is needed if it has modules of your own.
                It stays as it was if the file does not fit.
        """
        content = load_archive(path, "state_dict", "network", "ReachabilityNetwork.save()")
        state = content["state_dict"]
        if into is not None:
            into.check_fit(state)
        network = cls.from_architecture(content["architecture"]) if into is None else into
        network.load_state_dict(state)
        return network

    def check_fit(self, state: dict[str, torch.Tensor]) -> None:
        """Raises unless ``state`` can be loaded into this network."""
        # Loading adapts a network to earlier formats, so the comparison needs a trial copy.
        trial = copy.deepcopy(self)
        try:
            trial.load_state_dict(state)
        except RuntimeError as error:
            raise ValueError(
                "The saved network does not fit. Use the observation, encoder and comparator "
                f"that it was trained with. {error}"
            ) from error

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        # Formats 1 and 2 have no gain.
        state.setdefault(f"{prefix}gain", torch.ones_like(self.gain))
        # Formats 1 to 3 are classifiers without filters.
        state.setdefault(f"{prefix}is_classifier", torch.ones_like(self.is_classifier))
        fills = [
            x
            for key, x in state.items()
            if re.fullmatch(rf"{re.escape(prefix)}filters\.\d+\.fill", key)
        ]
        if len(fills) != len(self.filters):
            self.filters = nn.ModuleList(InputFilter(x.to(self.gain.device)) for x in fills)
        super()._load_from_state_dict(state, prefix, *args)

    def embed_in_chunks(self, *observations: torch.Tensor) -> torch.Tensor:
        """As :meth:`embed`, with bounded memory for any number of observations."""
        return apply_in_chunks(self.embed, *observations)
