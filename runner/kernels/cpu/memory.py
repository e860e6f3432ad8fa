"""Memory for weights and caches: on huge pages where the system has them, and resident only once written."""

import contextlib
import ctypes
import gc
import itertools
import mmap

import torch
from torch import Tensor

_HUGE_PAGE = 2**21
_CACHE_LINE = 64
_ARENA_BYTES = 64 * 2**20
_STAGGER = itertools.count(0, 19 * 2**16)  # whole pages, about 0.6 of a huge one, which spreads evenly


def reserve(size: int, offset: int = 0) -> Tensor:
    """`size` zeroed bytes from `offset` in a huge page, given back when the last view of them goes."""
    region = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    whole = torch.frombuffer(region, dtype=torch.uint8)
    start = (offset - whole.data_ptr()) % _HUGE_PAGE
    with contextlib.suppress(AttributeError, OSError):
        # Only this range, or a huge page at either end would be resident beyond what was asked for.
        region.madvise(mmap.MADV_HUGEPAGE, start, size)
    return whole[start : start + size]


def reserve_staggered(size: int) -> Tensor:
    """`reserve`, starting at a different place in a huge page each time.

    The layers' caches fill in step. Aligned, all would touch a new huge page in one step, and stall it.
    """
    return reserve(size, next(_STAGGER))


class Arena:
    """Lays matrices end to end, so that those smaller than a huge page can share one."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        if size > len(self._free):
            self._free = reserve(max(size, _ARENA_BYTES))
        taken, self._free = self._free[:size], self._free[size + -size % _CACHE_LINE :]
        return taken


def release_freed() -> None:
    """Give the system back what glibc keeps of freed tensors."""
    gc.collect()
    trim_heap()


def trim_heap() -> None:
    """Unlike a collection, this does not hold the GIL, so it may run beside the engine."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
