"""Bounded memories, one for each stream."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal, Self

import torch

from torchrl_ec._checks import check_choice, check_count
from torchrl_ec._torch import allocate_storage, is_cpu_tensor, resolve_seed

Replacement = Literal["random", "fifo"]
REPLACEMENTS = ("random", "fifo")


class EpisodicMemory:
    """One bounded memory for each sub-env, held in tensors.

    From Savinov et al., "Episodic Curiosity through Reachability" (2019),
    https://arxiv.org/abs/1810.02274. Storage is allocated at the first insertion, with the
    dtype and on the device of what is inserted.

    Args:
        capacity: slots in each memory.
        batch_size: the shape of the batch of memories. Empty for a single one.
        replacement: which slot a full memory overwrites: a ``"random"`` one, or the oldest
            (``"fifo"``). The random slot depends only on the seed and on the number of
            insertions since the last clear, so sub-envs never affect each other.
        seed: seeds the replacement. Defaults to torch's initial seed.

    Examples:
        >>> memory = EpisodicMemory(capacity=200, batch_size=[2])
        >>> memory.insert(torch.zeros(2, 8))
        >>> memory.insert(torch.ones(2, 8), mask=torch.tensor([True, False]))
        >>> memory.size
        tensor([2, 1])
        >>> embeddings, filled = memory.read()
        >>> embeddings.shape, filled.tolist()
        (torch.Size([2, 2, 8]), [[True, True], [True, False]])
    """

    def __init__(
        self,
        capacity: int = 200,
        batch_size: Sequence[int] = (),
        *,
        replacement: Replacement = "random",
        seed: int | None = None,
    ) -> None:
        check_count("capacity", capacity)
        check_choice("replacement", replacement, REPLACEMENTS)
        self.capacity = capacity
        self.batch_size = torch.Size(batch_size)
        self.replacement = replacement
        self._seed = resolve_seed(seed) % 2**31
        self._storage: list[torch.Tensor] = []
        with torch.inference_mode(False):
            self._counts = torch.zeros(self.batch_size, dtype=torch.long)
        self._max_size = 0

    @property
    def size(self) -> torch.Tensor:
        """The number of filled slots in each memory."""
        return self._counts.clamp(max=self.capacity)

    def insert(
        self,
        embedding: torch.Tensor,
        mask: torch.Tensor | None = None,
        *,
        attachments: Sequence[torch.Tensor] = (),
    ) -> None:
        """Stores ``embedding``, shaped ``[*batch_size, ...]``, wherever ``mask`` is true.

        ``attachments`` are further tensors to keep in the same slot, such as the observation.
        """
        values = [embedding, *attachments]
        if not self._storage and embedding.shape[: len(self.batch_size)] == self.batch_size:
            with torch.inference_mode(False):
                self.set_tensors(self._allocate(values))
        self._check_shapes(values)
        mask = self._validate_mask(mask)
        slot = self._counts
        if self._max_size == self.capacity:
            replaced = (
                self._get_random_slot() if self.replacement == "random" else slot % self.capacity
            )
            slot = torch.where(slot < self.capacity, slot, replaced)
        # Rows that are masked out write to a spare slot, so that no shape depends on the data.
        self._write(torch.where(mask, slot, self.capacity), values)
        self._counts += mask
        self._update_max_size(self._max_size + 1)

    def clear(self, mask: torch.Tensor | None = None) -> None:
        """Empties the memories where ``mask`` is true, or all of them."""
        self._counts.masked_fill_(self._validate_mask(mask), 0)
        self._update_max_size(self._max_size)

    def read(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns a view ``[*batch_size, slots, ...]`` of the embeddings, and which are filled.

        On the CPU, the slots that no memory has filled are omitted.
        """
        if not self._storage:
            raise RuntimeError("read() requires a preceding insert().")
        slots = max(1, self._max_size)
        filled = self._slots[:slots] < self._counts.unsqueeze(-1)
        return self._storage[0].narrow(len(self.batch_size), 0, slots), filled

    def attachments(self) -> list[torch.Tensor]:
        """Returns the attachments of all filled slots, each flat, in the order of :meth:`read`."""
        filled = self.read()[1].nonzero(as_tuple=True)
        index = self._first_slot[filled[:-1]] + filled[-1]
        dims = len(self.batch_size)
        return [storage.flatten(0, dims).index_select(0, index) for storage in self._storage[1:]]

    def rewrite(self, embeddings: torch.Tensor) -> None:
        """Replaces the embeddings of all filled slots, given in the order of the attachments."""
        storage = self._storage[0]
        storage[self.read()[1].nonzero(as_tuple=True)] = embeddings.detach().to(storage.dtype)

    def create_batch(self, batch_size: Sequence[int]) -> Self:
        """Returns empty memories with the same options."""
        return type(self)(self.capacity, batch_size, replacement=self.replacement, seed=self._seed)

    def get_tensors(self) -> dict[str, torch.Tensor]:
        """Returns the tensors, each ``[*batch_size, ...]``, that the memory updates in place."""
        return {"count": self._counts, **{f"slots_{i}": x for i, x in enumerate(self._storage)}}

    def set_tensors(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Makes the memory operate on ``tensors``, which may be rows of :meth:`get_tensors`."""
        self._counts = tensors["count"]
        self._storage = [tensor for name, tensor in sorted(tensors.items()) if "slots" in name]
        self.batch_size, device = self._counts.shape, self._counts.device
        self._slots = torch.arange(self.capacity, device=device)
        stride = self.capacity + 1
        offsets = torch.arange(0, self.batch_size.numel() * stride, stride, device=device)
        self._first_slot = offsets.view(self.batch_size)
        self._update_max_size(self.capacity)

    def _update_max_size(self, upper_bound: int) -> None:
        max_size = int(self._counts.max()) if is_cpu_tensor(self._counts) else upper_bound
        self._max_size = min(max_size, self.capacity)

    def _allocate(self, values: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        dims, shape = len(self.batch_size), (*self.batch_size, self.capacity + 1)
        tensors = {"count": self._counts.to(values[0].device)}
        for index, value in enumerate(values):
            storage = allocate_storage((*shape, *value.shape[dims:]), value, "capacity")
            tensors[f"slots_{index}"] = storage if index else storage.zero_()
        return tensors

    def _check_shapes(self, values: list[torch.Tensor]) -> None:
        dims = len(self.batch_size)
        expected = [(*self.batch_size, *storage.shape[dims + 1 :]) for storage in self._storage]
        given = [tuple(value.shape) for value in values]
        if given != expected:
            raise ValueError(
                f"A memory with batch_size {tuple(self.batch_size)} takes shapes "
                f"{expected or 'that start with it'}, "
                f"got {given}. Build one memory for each shape."
            )

    def _validate_mask(self, mask: torch.Tensor | None) -> torch.Tensor:
        if mask is None:
            return torch.ones_like(self._counts, dtype=torch.bool)
        if mask.dtype != torch.bool or mask.shape not in (self.batch_size, (*self.batch_size, 1)):
            raise ValueError(
                f"mask must be a bool tensor of shape {tuple(self.batch_size)}, "
                f"got {mask.dtype} of shape {tuple(mask.shape)}."
            )
        mask = mask.squeeze(-1) if mask.ndim > len(self.batch_size) else mask
        return mask.to(self._counts.device)

    def _write(self, slot: torch.Tensor, values: list[torch.Tensor]) -> None:
        dims = len(self.batch_size)
        index = (self._first_slot + slot).view(-1)
        for storage, value in zip(self._storage, values, strict=True):
            rows = value.detach().reshape(-1, *value.shape[dims:])
            storage.flatten(0, dims).index_put_((index,), rows.to(storage.dtype))

    def _get_random_slot(self) -> torch.Tensor:
        # An integer hash of the count: stateless, the same on every device, and compilable.
        bits = (self._counts * 2654435761 + self._seed) & 0xFFFFFFFF
        for _ in range(2):
            bits = ((bits ^ (bits >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
        return (bits ^ (bits >> 16)) % self.capacity
