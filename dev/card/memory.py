"""A card's memory: tensors that torch takes for CUDA's, over bytes that the CPU can read."""

import ctypes
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

_GRAIN = 512  # torch's allocator rounds sizes up to this
_DLPACK_CUDA = 2
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(eq=False)
class Pool:
    """The memory that graphs share. It stays taken, at its peak, for as long as one of them lives."""

    live: int = 0
    peak: int = 0
    captures: int = 0
    blocks: set["Block"] = field(default_factory=set)


@dataclass(eq=False)
class Card:
    """One GPU. Its memory is only an account: the host gives pages to what is written."""

    memory: int = 24 * 2**30
    taken: int = 0  # by other processes
    capability: tuple[int, int] = (8, 6)
    multiprocessors: int = 82

    index: int = field(default=0, init=False)
    allocated: int = field(default=0, init=False)
    peak: int = field(default=0, init=False)
    replays: int = field(default=0, init=False)
    queued_seconds: float = field(default=0.0, init=False)
    pools: WeakValueDictionary[Any, Pool] = field(default_factory=WeakValueDictionary, init=False)

    @property
    def free(self) -> int:
        return self.memory - self.taken - self.reserved

    @property
    def reserved(self) -> int:
        return self.allocated + (sum(it.peak - it.live for it in self.pools.values()) if self.pools else 0)


class Block:
    """One allocation, and the launches that last used it, each as a stream and a count of its launches."""

    def __init__(self, card: Card, host: Tensor, stream: Any, pool: Pool | None) -> None:
        self.size = -(-host.untyped_storage().nbytes() // _GRAIN) * _GRAIN
        if self.size > card.free + (pool.peak - pool.live if pool else 0):
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {self.size} bytes; GPU {card.index} has {card.free}"
            )
        self.card, self.host, self.stream, self.pool = card, host, stream, pool
        self.capture = pool.captures if pool else 0
        self.written: dict[Any, int] = {}
        self.read: dict[Any, int] = {}
        self.freed = self.shared = False
        card.allocated += self.size
        card.peak = max(card.peak, card.allocated)
        if pool:
            pool.blocks.add(self)
            pool.live += self.size
            pool.peak = max(pool.peak, pool.live)

    def free(self) -> None:
        self.freed = True
        self.card.allocated -= self.size
        if self.pool:
            self.pool.blocks.discard(self)
            self.pool.live -= self.size


def disguised(host: Tensor, index: int) -> Tensor:
    """`host`'s memory as a tensor of `cuda:index`. DLPack takes the producer's word for the device."""
    capsule = torch._C._to_dlpack(host)
    device = (ctypes.c_int32 * 2).from_address(_capsule_address(capsule, b"dltensor") + 8)
    device[0], device[1] = _DLPACK_CUDA, index
    return torch._C._from_dlpack(capsule)


def block_of(tensor: Tensor) -> Block:
    block: Block = tensor.untyped_storage().block  # type: ignore[attr-defined]
    return block


def on_host(tensor: Tensor) -> Tensor:
    """A CPU tensor over the same bytes, which does not keep the card's allocation alive."""
    host = block_of(tensor).host
    offset = host.storage_offset() * host.itemsize // tensor.itemsize + tensor.storage_offset()
    if host.dtype == tensor.dtype:
        return host.as_strided(tensor.shape, tensor.stride(), offset)
    blank = host.new_empty(0, dtype=tensor.dtype)
    return blank.set_(host.untyped_storage(), offset, tensor.shape, tensor.stride())


def spoil(host: Tensor) -> None:
    """Fill with what no right result holds, so that using it shows."""
    if host.is_floating_point():
        host.fill_(torch.nan)
    else:
        host.fill_(True if host.dtype == torch.bool else torch.iinfo(host.dtype).max)
