"""Tensor and module utilities."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

_MAX_DIRECT_QUERIES = 16


def resolve_seed(seed: int | None) -> int:
    """Follows ``torch.manual_seed`` by default, without drawing from the global generator."""
    return (torch.initial_seed() if seed is None else seed) % 2**63


@contextlib.contextmanager
def use_seed(seed: int) -> Iterator[None]:
    """Seeds the modules constructed in the block, and restores the global generator."""
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        torch.default_generator.manual_seed(seed)
        yield


@contextlib.contextmanager
def use_mode(module: nn.Module, *, training: bool) -> Iterator[None]:
    """Sets the mode of ``module`` for the block, and restores that of each submodule."""
    modes = [(submodule, submodule.training) for submodule in module.modules()]
    module.train(training)
    try:
        yield
    finally:
        for submodule, mode in modes:
            submodule.training = mode


def isolate_autograd(device: torch.device, *, enable_grad: bool) -> Any:
    """Returns a context that overrides the caller's gradient mode, inference mode and autocast."""
    if torch.is_inference_mode_enabled() or torch.is_autocast_enabled(device.type):
        return _override_all_modes(device, enable_grad)
    return torch.set_grad_enabled(enable_grad)


@contextlib.contextmanager
def _override_all_modes(device: torch.device, enable_grad: bool) -> Iterator[None]:
    autocast = torch.autocast(device.type, enabled=False)
    with torch.inference_mode(False), autocast, torch.set_grad_enabled(enable_grad):
        yield


def is_trainable(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def is_cpu_tensor(tensor: torch.Tensor) -> bool:
    """Whether reading ``tensor`` neither synchronises with a device nor breaks a graph."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


def apply_in_chunks(function: Callable[..., torch.Tensor], *batches: torch.Tensor) -> torch.Tensor:
    """Returns ``function(*batches)``, from chunks of rows that are small enough for a CPU cache."""
    size = max(16, min(4096, 2**20 // sum(x.shape[1:].numel() for x in batches)))
    if len(batches[0]) <= size:
        return function(*batches)
    chunks = zip(*(x.split(size) for x in batches), strict=True)
    return torch.cat([function(*chunk) for chunk in chunks])


def find_nearest_distances(
    queries: torch.Tensor, keys: torch.Tensor, masks: torch.Tensor | None = None
) -> torch.Tensor:
    """The distance from each of ``queries`` ``[b, q, d]`` to the nearest of ``keys`` ``[b, k, d]``.

    With ``masks`` ``[m, b, q, k]``, the result is ``[m, b, q]``, and 0 where no key is allowed.
    """
    if queries.shape[1] <= _MAX_DIRECT_QUERIES:
        distances = compute_distances(queries, keys)
        distances = distances if masks is None else distances.where(masks, torch.inf)
        return distances.amin(-1).nan_to_num_(torch.nan, 0)
    # A matrix product selects the key quickly, but is too imprecise for the distance itself.
    origin = queries.mean(1, keepdim=True)
    centred = keys - origin
    ranks = torch.baddbmm(
        centred.square().sum(2).unsqueeze(1), queries - origin, centred.mT, alpha=-2
    )
    best, index = (ranks if masks is None else ranks.where(masks, torch.inf)).min(-1)
    index += torch.arange(0, keys.shape[:2].numel(), keys.shape[1], device=keys.device).unsqueeze(1)
    nearest = keys.flatten(0, 1).index_select(0, index.flatten()).view(*index.shape, -1)
    return torch.linalg.vector_norm(nearest - queries, dim=-1).masked_fill_(best == torch.inf, 0)


def compute_distances(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if torch.compiler.is_compiling():  # The compiler fuses this form, and not cdist.
        return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), dim=-1)
    # The matrix-product form loses the small distances, which decide the novelty.
    return torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist")


def average_blocks(images: torch.Tensor, size: int) -> torch.Tensor:
    """As ``avg_pool2d(images.float(), size, ceil_mode=True)``, but about twice as fast on a CPU."""
    counts = []
    for dim in (-2, -1):
        lines = images.movedim(dim, 0)
        sums = lines[::size].to(torch.float, copy=True)
        for offset in range(1, size):
            addend = lines[offset::size]
            sums[: len(addend)].add_(addend)
        images = sums.movedim(0, dim)
        counts.append(torch.arange(len(lines), 0, -size, device=sums.device).clamp_(max=size))
    return images.div_(torch.outer(*counts))


def allocate_storage(shape: Sequence[int], like: torch.Tensor, option: str) -> torch.Tensor:
    """Returns uninitialised storage, whose size the user controls through ``option``."""
    try:
        # An inference tensor could not be updated outside inference mode.
        with torch.inference_mode(False):
            return torch.empty(shape, dtype=like.dtype, device=like.device)
    except RuntimeError as error:
        gib = math.prod(shape) * like.element_size() / 2**30
        raise MemoryError(
            f"Cannot allocate {gib:,.1f} GiB for shape {tuple(shape)} on {like.device}. "
            f"Lower `{option}`, or use fewer envs or smaller observations."
        ) from error


def resize_tensor(tensor: torch.Tensor, shape: Sequence[int]) -> None:
    """Replaces other shapes with zeros in place, so that an optimiser's reference remains valid."""
    if tensor.shape != tuple(shape):
        with torch.inference_mode(False):
            tensor.data, tensor.grad = tensor.new_zeros(shape), None


def encode_json(content: Any) -> torch.Tensor:
    """Encodes ``content`` for a state dict, in which multiprocess collectors need tensors."""
    return torch.frombuffer(bytearray(json.dumps(content).encode()), dtype=torch.uint8)


def decode_json(tensor: torch.Tensor) -> Any:
    return json.loads(bytes(tensor.tolist()))
