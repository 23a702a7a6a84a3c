"""Transfers the weights of a network from the learner to its copies in worker processes.

The learner writes them to a named block of shared memory, which it creates once another process
may hold a copy. A copy reads the block whenever the block's counter has changed.
"""

from __future__ import annotations

import contextlib
import copy
import multiprocessing
import os
import secrets
import sys
import weakref
from multiprocessing.shared_memory import SharedMemory
from typing import Any

import torch
from torch import nn

# True in a batch that a worker scored with weights that no learner updates.
STALE_KEY = "curiosity_source"
_COUNTER_BYTES = 8


def is_worker_process() -> bool:
    ray = sys.modules.get("ray")
    return multiprocessing.parent_process() is not None or bool(
        ray is not None and ray.is_initialized() and ray.get_runtime_context().get_actor_id()
    )


def get_weights(module: nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(), *module.buffers()]


def serialize_weights(module: nn.Module) -> torch.Tensor:
    """The bytes of all parameters and buffers."""
    parts = [x.detach().reshape(-1).view(torch.uint8) for x in get_weights(module)]
    return torch.cat(parts) if parts else torch.empty(0, dtype=torch.uint8)


class WeightLink:
    """One network's end of the channel.

    Attributes:
        has_learner: whether a loss was constructed for this network or for its source.
    """

    def __init__(self) -> None:
        self.has_learner = False
        self._open_channel()

    def _open_channel(self) -> None:
        self._name, self._owner_pid = f"ec_{secrets.token_hex(8)}", os.getpid()
        self._block: SharedMemory | None = None
        self._size = self._counter = 0
        self._is_forked = True

    def __deepcopy__(self, memo: dict[int, Any]) -> WeightLink:
        return WeightLink()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_block": None, "_is_forked": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if self._owner_pid == os.getpid():
            self._detach()

    def _detach(self) -> None:
        self.has_learner = False
        self._open_channel()

    def register_learner(self) -> None:
        """Makes this process the source of the weights."""
        if self._owner_pid != os.getpid():
            self._open_channel()
        self.has_learner = True

    def publish(self, network: nn.Module, *, create: bool = False) -> None:
        """In the learner, writes the weights if another process may hold a copy."""
        is_needed = create or self._block is not None or multiprocessing.active_children()
        if self._owner_pid != os.getpid() or not is_needed:
            return
        # Collectors pickle a policy with its weights replaced by meta tensors.
        if any(tensor.is_meta for tensor in get_weights(network)):
            return
        content = serialize_weights(network).cpu()
        if self._block is not None and len(content) != self._size:
            # The dtype or the layers changed, so existing copies can no longer follow.
            self._view_block()[0].fill_(-1)
            self._open_channel()
        if self._block is None:
            self._size = len(content)
            self._block = SharedMemory(self._name, create=True, size=_COUNTER_BYTES + self._size)
            weakref.finalize(self, _unlink_block, self._block, self._owner_pid)
        counter, payload = self._view_block()
        counter.fill_(self._counter + 1)
        payload[: self._size] = content
        self._counter += 2
        counter.fill_(self._counter)

    def pull(self, network: nn.Module, policy: object = None) -> bool:
        """In a worker, reads the learner's weights. Returns whether they are stale.

        On another machine, the weights come from a network of the same type within ``policy``.
        """
        if self._owner_pid != os.getpid() and not is_worker_process():
            self._detach()  # Outside a worker, an unpickled network is an independent copy.
        if self._owner_pid == os.getpid() and (self.has_learner or not is_worker_process()):
            return False
        if self._owner_pid != os.getpid() and self._read_block(network):
            return False
        modules = policy.modules() if isinstance(policy, nn.Module) else ()
        source = next((module for module in modules if type(module) is type(network)), None)
        if source is None:
            return True
        if get_weights(network)[0].is_meta:
            network.to_empty(device=get_weights(source)[0].device)
        for own, new in zip(get_weights(network), get_weights(source), strict=True):
            own.detach().copy_(new.detach())
        return False

    def _read_block(self, network: nn.Module) -> bool:
        if self._block is None:
            with contextlib.suppress(FileNotFoundError):
                self._block = SharedMemory(self._name, track=False)
        if self._block is None:
            # The parent of a fork creates the block at its next update.
            return self._is_forked
        counter, payload = self._view_block()
        value, weights = int(counter), get_weights(network)
        if value < 0 or weights[0].is_meta:
            return False
        # The counter is odd during a write. If it changes meanwhile, the next call retries.
        if value != self._counter and value % 2 == 0:
            sizes = [tensor.nbytes for tensor in weights]
            parts = [part.clone() for part in payload[: sum(sizes)].split(sizes)]
            if int(counter) == value:
                for tensor, part in zip(weights, parts, strict=True):
                    # The old storage may be shared with the learner, so it is not written.
                    tensor.data = part.view(tensor.dtype).view(tensor.shape).to(tensor.device)
                self._counter = value
        return True

    def _view_block(self) -> tuple[torch.Tensor, torch.Tensor]:
        assert self._block is not None
        content = torch.frombuffer(self._block.buf, dtype=torch.uint8)
        return content[:_COUNTER_BYTES].view(torch.int64), content[_COUNTER_BYTES:]


def _unlink_block(block: SharedMemory, owner_pid: int) -> None:
    if os.getpid() == owner_pid:
        block.unlink()


class LinkedModule(nn.Module):
    """A network whose copies in worker processes follow its weights."""

    def __init__(self) -> None:
        super().__init__()
        self.link = WeightLink()
        self.register_load_state_dict_post_hook(_publish_loaded_weights)

    def __getstate__(self) -> dict[str, Any]:
        self.link.publish(self, create=True)
        return super().__getstate__()

    def __deepcopy__(self, memo: dict[int, Any]) -> LinkedModule:
        # The default implementation calls __getstate__, which would allocate shared memory.
        duplicate = memo[id(self)] = type(self).__new__(type(self))
        duplicate.__setstate__(copy.deepcopy(super().__getstate__(), memo))
        return duplicate


def _publish_loaded_weights(network: LinkedModule, _: object) -> None:
    network.link.publish(network)
