"""The response that carries a generation to its client, streamed or whole, for as long as it listens."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from app.http import sse
from app.http.body import hang_up
from app.http.errors import ApiError, as_api_error
from app.http.pacing import apart, is_large, paced
from app.http.record import RequestRecord
from app.serving.generation import Generation, GenerationRequest, admitted
from app.serving.worker import Worker
from runner import Chunk, Usage

_WRITE_BYTES = 2**20  # a larger write would hold up the event loop, and fill the transport's buffer


class WireFormat(Protocol):
    """Translates one request's chunks into one API's replies."""

    def whole(self, chunks: Sequence[Chunk]) -> dict[str, Any]:
        """The unstreamed reply."""

    def opening(self, usage: Usage) -> bytes:
        """What begins a stream, before the prompt has been read; nothing if the API has no such event."""

    def ping(self) -> bytes:
        """What keeps a silent stream open; nothing if the API allows no such event."""

    def events(self, chunk: Chunk) -> bytes:
        """The events for one chunk; none if it has nothing to say."""

    def ending(self, usage: Usage) -> bytes:
        """The end of a complete stream."""

    def failure(self, error: ApiError, unfinished: Sequence[int], usage: Usage) -> bytes:
        """The end of a stream whose `unfinished` choices were cut short."""


def token_counts(usage: Usage) -> dict[str, int]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
    }


class GenerationResponse(Response):
    """Admission happens in here, so that no place can be taken for a response that is never sent."""

    def __init__(
        self, worker: Worker, job: GenerationRequest, wire: Callable[[Generation], WireFormat]
    ) -> None:
        super().__init__()
        self._worker = worker
        self._job = job
        self._wire = wire

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record: RequestRecord = scope["state"]["record"]
        writer = _Writer(send)
        reply = asyncio.create_task(self._reply(writer, record))
        left = asyncio.create_task(hang_up(receive))
        timeout = self._worker.settings.send_timeout_seconds
        try:
            while not (reply.done() or left.done() or writer.is_stalled(timeout)):
                await asyncio.wait((reply, left), timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            if not (reply.done() or record.ending):
                record.ending = "cancelled" if left.done() else "stalled"
        finally:
            left.cancel()
            if reply.cancel():
                await asyncio.wait((reply,))
        if not reply.cancelled():
            reply.result()

    async def _reply(self, writer: _Writer, record: RequestRecord) -> None:
        async with admitted(self._worker, self._job, record) as generation:
            wire = self._wire(generation)
            if self._job.stream:
                await _EventStream(generation, wire, writer).send(record)
                return
            chunks = await generation.collect()

        def encode() -> bytes:
            return to_json(wire.whole(chunks))

        body = await apart(encode) if is_large(chunks) else encode()
        chunks.clear()  # a slow client should hold only the bytes
        await writer.start([(b"content-length", b"%d" % len(body)), (b"content-type", b"application/json")])
        await writer.write(body, is_last=True)


class _Writer:
    """Sends a 200 and its body, and knows for how long the client has left a write waiting."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._waiting_since: float | None = None

    async def start(self, headers: list[tuple[bytes, bytes]]) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def write(self, data: bytes, *, is_last: bool = False) -> None:
        for start in range(0, max(len(data), 1), _WRITE_BYTES):
            end = start + _WRITE_BYTES
            has_more = end < len(data) or not is_last
            self._waiting_since = time.monotonic()
            await self._send({"type": "http.response.body", "body": data[start:end], "more_body": has_more})
            self._waiting_since = None

    def is_stalled(self, timeout: float) -> bool:
        """`Connection` drops such a client sooner. This frees its place under a plain uvicorn too."""
        return self._waiting_since is not None and time.monotonic() - self._waiting_since > 1.5 * timeout


class _EventStream:
    """Sends a generation's chunks as they come, and pings while none do."""

    def __init__(self, generation: Generation, wire: WireFormat, writer: _Writer) -> None:
        self._generation = generation
        self._wire = wire
        self._writer = writer
        self._lock = asyncio.Lock()  # several prompts' events, and pings, must not be written into each other
        self._written_at = time.monotonic()
        self._last_events = b""

    async def send(self, record: RequestRecord) -> None:
        generation, wire = self._generation, self._wire
        await self._writer.start(sse.HEADERS)
        await self._write(wire.opening(generation.usage))
        pings = asyncio.create_task(self._ping_while_silent())
        try:
            await generation.run(self._deliver)
            ending = self._last_events + wire.ending(generation.usage)
        except Exception as error:
            record.ending = "failed"
            unfinished = sorted(generation.unfinished) or [0]
            ending = wire.failure(as_api_error(error), unfinished, generation.usage)
        finally:
            pings.cancel()
        generation.close()  # before the client can see the end, so that its next request finds a place
        await self._writer.write(ending, is_last=True)

    async def _deliver(self, chunks: list[Chunk]) -> None:
        is_last = not self._generation.unfinished
        async with self._lock:
            data = await apart(partial(self._encode, chunks)) if is_large(chunks) else self._encode(chunks)
            if is_last:
                self._last_events = data  # sent in one write with the ending: a relay hangs up on seeing it
            else:
                await self._write(data)

    def _encode(self, chunks: list[Chunk]) -> bytes:
        return b"".join(paced(self._wire.events, chunks))

    async def _ping_while_silent(self) -> None:
        """A long prompt's prefill is silent, and so is a call that the parser holds back."""
        while True:
            written_at = self._written_at
            await asyncio.sleep(written_at + sse.PING_SECONDS - time.monotonic())
            async with self._lock:
                if self._written_at == written_at:
                    await self._write(self._wire.ping())
                    self._written_at = time.monotonic()  # even if this API has no pings

    async def _write(self, data: bytes) -> None:
        if data:
            await self._writer.write(data)
            self._written_at = time.monotonic()
