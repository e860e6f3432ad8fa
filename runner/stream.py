"""A request's chunks, as its caller reads them."""

import asyncio
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Self

from runner.delivery.delivery import Delivery
from runner.errors import GenerationError
from runner.replies import Chunk, Usage


class Stream:
    """Iterate it with `for` or `async for`. Closing it, or dropping it, cancels the request.

    A request that fails raises `GenerationError` after the chunks that it had produced.
    """

    def __init__(
        self,
        delivery: Delivery,
        on_close: Callable[[], None],
        on_chunk: Callable[[Chunk], None] | None = None,
    ) -> None:
        self._delivery = delivery
        self._on_chunk = on_chunk
        self._open_choices = len(delivery.choices)
        self._lock = threading.Lock()
        self._finalizer = weakref.finalize(self, _close, delivery, on_close)

    @property
    def usage(self) -> Usage:
        """The tokens written so far, which may be ahead of the chunks read."""
        return self._delivery.usage

    @property
    def queue_seconds(self) -> float | None:
        """How long the request waited for its first step; None while it still does."""
        return self._delivery.queue_seconds

    def close(self) -> None:
        """Cancel the request. Safe from any thread; a reader that is waiting sees the stream end."""
        with self._lock:
            self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        self._delivery.start()
        chunk = self._read()
        if chunk is None:
            raise StopIteration
        return chunk

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        self._delivery.start()
        await self._until_readable()
        chunk = self._read()
        if chunk is None:
            raise StopAsyncIteration
        return chunk

    def read_arrived(self) -> list[Chunk]:
        """The chunks that have come since the last one read. A server sends them in one write."""
        return self._hand_over(self._delivery.streamer.take_unread())

    @property
    def _is_open(self) -> bool:
        return self._finalizer.alive

    async def _until_readable(self) -> None:
        """The request's own thread wakes the event loop, so the loop never blocks on the streamer."""
        streamer, loop = self._delivery.streamer, asyncio.get_running_loop()
        while self._is_open and not streamer.unread:
            woken = loop.create_future()
            streamer.wake_reader = partial(_wake, loop, woken)
            if not streamer.unread:  # A chunk that came just before the line above has woken nobody.
                await woken
        streamer.wake_reader = None

    def _read(self) -> Chunk | None:
        """Wait for the next chunk. None at the end, and once the stream is closed."""
        if not self._is_open:
            return None
        try:
            chunk = next(self._delivery.streamer, None)
        except GenerationError:
            with self._lock:
                if not self._is_open:
                    return None
                self._finalizer()
            raise
        if chunk is None:
            self.close()
            return None
        return chunk if self._hand_over([chunk]) else None

    def _hand_over(self, chunks: list[Chunk]) -> list[Chunk]:
        """Count these as read, or return none of them if another thread has closed the stream."""
        with self._lock:
            if not self._is_open:
                return []
            for chunk in chunks:
                if self._on_chunk is not None:
                    self._on_chunk(chunk)
                if chunk.finish_reason is not None:
                    self._open_choices -= 1
            if not self._open_choices:
                self._finalizer()
            return chunks


def _close(delivery: Delivery, on_close: Callable[[], None]) -> None:
    delivery.close()
    on_close()


def _wake(loop: asyncio.AbstractEventLoop, woken: asyncio.Future[None]) -> None:
    def resolve() -> None:
        if not woken.done():
            woken.set_result(None)

    with suppress(RuntimeError):  # The loop has closed, so nobody is listening.
        loop.call_soon_threadsafe(resolve)
