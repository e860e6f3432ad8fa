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

import runner
from app.http import sse
from app.http.body import hang_up
from app.http.errors import ApiError, as_api_error
from app.http.pacing import apart, is_large, logprob_count, paced
from app.http.record import RequestRecord
from app.serving.generation import Generation, GenerationRequest, admitted
from app.serving.worker import Worker
from runner import Chunk, Usage

_WRITE_BYTES = 2**20  # a larger write would hold up the event loop, and fill the transport's buffer


class WireFormat(Protocol):
    """Translates one request's chunks into one API's replies."""

    def whole(self, chunks: Sequence[Chunk]) -> dict[str, Any]:
        """The unstreamed reply."""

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
        self, worker: Worker, job: GenerationRequest, wire: Callable[[runner.LLMPipeline], WireFormat]
    ) -> None:
        super().__init__()
        self._worker = worker
        self._job = job
        self._wire = wire
        self._sending_since: float | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record: RequestRecord = scope["state"]["record"]
        reply = asyncio.create_task(self._reply(scope, receive, send, record))
        left = asyncio.create_task(hang_up(receive))
        patience = self._worker.settings.send_timeout_seconds
        try:
            while not (reply.done() or left.done() or self._is_stalled(patience)):
                await asyncio.wait((reply, left), timeout=patience, return_when=asyncio.FIRST_COMPLETED)
            if not reply.done():
                record.ending = record.ending or ("cancelled" if left.done() else "stalled")
        finally:
            left.cancel()
            if reply.cancel():
                await asyncio.wait((reply,))
        if not reply.cancelled():
            reply.result()

    def _is_stalled(self, patience: float) -> bool:
        """`Connection` drops such a client sooner. This frees its place under a plain uvicorn too."""
        return self._sending_since is not None and time.monotonic() - self._sending_since > 1.5 * patience

    async def _reply(self, scope: Scope, receive: Receive, send: Send, record: RequestRecord) -> None:
        chunks: list[Chunk] = []

        async def keep(arrived: list[Chunk]) -> None:
            generation.count_logprobs(sum(map(logprob_count, arrived)))
            chunks.extend(arrived)

        async with admitted(self._worker, self._job, record) as generation:
            wire = self._wire(generation.llm)
            if self._job.stream:
                await self._stream(generation, wire, send, record)
                return
            await generation.run(keep)

        def encode() -> bytes:
            return to_json(wire.whole(chunks))

        body = await apart(encode) if is_large(chunks) else encode()
        chunks.clear()
        headers = [(b"content-length", b"%d" % len(body)), (b"content-type", b"application/json")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._write(send, body, more=False)

    async def _write(self, send: Send, data: bytes, *, more: bool = True) -> None:
        for start in range(0, len(data) or 1, _WRITE_BYTES):
            self._sending_since, end = time.monotonic(), start + _WRITE_BYTES
            await send(
                {"type": "http.response.body", "body": data[start:end], "more_body": more or end < len(data)}
            )
            self._sending_since = None

    async def _stream(
        self, generation: Generation, wire: WireFormat, send: Send, record: RequestRecord
    ) -> None:
        last_events, turn = b"", asyncio.Lock()  # several prompts' events must not be written into each other

        def encode(chunks: list[Chunk]) -> bytes:
            return b"".join(paced(wire.events, chunks))

        async def deliver(chunks: list[Chunk]) -> None:
            nonlocal last_events
            is_last = not generation.unfinished
            async with turn:
                data = await apart(partial(encode, chunks)) if is_large(chunks) else encode(chunks)
                if is_last:
                    last_events = data  # sent in one write with the ending: a relay hangs up on seeing it
                elif data:
                    await self._write(send, data)

        await send({"type": "http.response.start", "status": 200, "headers": sse.HEADERS})
        try:
            await generation.run(deliver)
            ending = last_events + wire.ending(generation.usage)
        except Exception as error:
            record.ending = "failed"
            ending = wire.failure(as_api_error(error), sorted(generation.unfinished) or [0], generation.usage)
        generation.close()  # before the client can see the end, so that its next request finds a place
        await self._write(send, ending, more=False)
