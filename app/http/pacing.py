"""Formats large replies off the event loop, with rests: the engine needs the GIL many times in each step."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import TypeVar

from runner import Chunk

Item = TypeVar("Item")
Made = TypeVar("Made")

_INLINE_ITEMS = 512  # chunks and log-probabilities; the event loop takes about a millisecond for them
_WORK_SECONDS = 0.0005
_REST_SECONDS = 0.001
_rested_at: ContextVar[float | None] = ContextVar("rested_at", default=None)  # None on the event loop


def logprob_count(chunk: Chunk) -> int:
    if not chunk.logprobs:
        return 0
    alternatives = len(chunk.logprobs[0].top)
    return len(chunk.logprobs) * (1 + alternatives)


def is_large(chunks: Sequence[Chunk]) -> bool:
    if len(chunks) > _INLINE_ITEMS or any(chunk.prompt_logprobs for chunk in chunks):
        return True
    return sum(map(logprob_count, chunks)) > _INLINE_ITEMS


async def apart(work: Callable[[], bytes]) -> bytes:
    """Run `work` on a thread, where `paced` takes rests."""

    def start() -> bytes:
        _rested_at.set(time.perf_counter())
        return work()

    return await asyncio.to_thread(start)


def paced(make: Callable[[Item], Made], items: Sequence[Item]) -> Iterable[Made]:
    """`make` for each item. pydantic's `to_json` takes an iterator as a list, and keeps none of its items."""
    if _rested_at.get() is None:
        return list(map(make, items))
    return _with_rests(map(make, items))


def _with_rests(items: Iterator[Made]) -> Iterator[Made]:
    for item in items:
        yield item
        if time.perf_counter() - (_rested_at.get() or 0) > _WORK_SECONDS:
            time.sleep(_REST_SECONDS)
            _rested_at.set(time.perf_counter())
