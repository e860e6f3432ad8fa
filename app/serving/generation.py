"""One request's way from the gate to its last chunk. Every route that generates text comes through here."""

from __future__ import annotations

import asyncio
import dataclasses
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial

import runner
from app.http.errors import ApiError
from app.http.pacing import logprob_count
from app.http.record import RequestRecord
from app.serving.gate import Permit
from app.serving.worker import Worker
from runner import Chunk, GenerationError, OverloadedError, Prompt, SamplingParams, Usage

Deliver = Callable[[list[Chunk]], Awaitable[None]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    """What a client asks for, in any wire format."""

    prompts: Sequence[Prompt]
    params: SamplingParams
    unset: frozenset[str] = frozenset()  # the fields of `params` that the client left out
    stream: bool
    slot_id: int | None
    cache_prompt: bool
    cache_salt: str | None
    adapter: str | None = None

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.params.n


class Generation:
    """An admitted job. Choice `i` of prompt `p` has the index `p * n + i`."""

    def __init__(
        self,
        worker: Worker,
        llm: runner.LLMPipeline,
        job: GenerationRequest,
        permit: Permit,
        record: RequestRecord,
    ) -> None:
        self.llm = llm
        self.prompt_token_ids: list[tuple[int, ...]] = []  # of each prompt, once it has started
        self.unfinished = set(range(job.choices))
        self._worker = worker
        self._job = job
        self._permit = permit
        self._record = record
        self._streams: list[runner.Stream] = []
        self._usages: list[Usage] = []  # each stream's, as last added to `_usage_so_far`
        self._usage_so_far = Usage()
        self._logprobs = 0
        self._closed = threading.Event()
        self._last_token_at: dict[int, float] = {}

    @property
    def max_tokens(self) -> int | None:
        """The client's limit or the operator's, whichever is lower."""
        overrides = self._worker.settings.override_generation_config or {}
        limits = (self._job.params.max_tokens, overrides.get("max_new_tokens"))
        return min((limit for limit in limits if limit is not None), default=None)

    @property
    def usage(self) -> Usage:
        return _total([stream.usage for stream in self._streams])

    async def start(self) -> None:
        """Check every prompt, then submit them all. Whatever this raises comes before any reply."""
        worker = self._worker
        await worker.within_promise(self._record, self._check_room)  # spares a busy worker the tokenising
        try:
            requests = await asyncio.get_running_loop().run_in_executor(worker.prompt_threads, self._prepare)
        except OverloadedError as error:
            raise worker.refusal("speed", str(error), error.retry_after) from None
        self.prompt_token_ids = [request.prompt_token_ids for request in requests]
        await worker.within_promise(self._record, partial(self._submit, requests))

    async def run(self, deliver: Deliver) -> None:
        """Hand over the chunks as they gather. Raises `GenerationError` unless every choice ends properly."""
        if len(self._streams) == 1:
            await self._forward(0, deliver)
        else:
            try:
                async with asyncio.TaskGroup() as group:
                    for number in range(len(self._streams)):
                        group.create_task(self._forward(number, deliver))
                        await asyncio.sleep(0)  # Each starts a thread; all at once would hold up the loop.
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
        if self.unfinished:
            raise GenerationError("the worker is shutting down; send the request again")

    async def collect(self) -> list[Chunk]:
        """All the chunks, for a reply that is not streamed."""
        chunks: list[Chunk] = []

        async def keep(arrived: list[Chunk]) -> None:
            self._count_logprobs(sum(map(logprob_count, arrived)))
            chunks.extend(arrived)

        await self.run(keep)
        return chunks

    def close(self) -> None:
        """Stop generating and give the places back."""
        self._closed.set()
        for stream in self._streams:
            stream.close()
        self._worker.streams.difference_update(self._streams)
        self._permit.release()

    def report(self) -> None:
        metrics, record = self._worker.metrics, self._record
        if self._streams:
            record.usage, record.queue_seconds = self.usage, self._streams[0].queue_seconds
            metrics.request_seconds.observe(time.monotonic() - record.arrived)
        if record.queue_seconds is not None:
            metrics.queue_seconds.observe(record.queue_seconds)

    def _count_logprobs(self, count: int) -> None:
        """Refuse a reply that would hold too many at once."""
        self._logprobs += count
        limit = self._worker.settings.max_reply_logprobs
        if self._logprobs > limit:
            reason = f"the reply would hold {self._logprobs:,} log-probabilities or more"
            cure = "ask for fewer tokens, choices or alternatives"
            raise ApiError(400, f"{reason}, over MAX_REPLY_LOGPROBS ({limit:,}); {cure}", field="logprobs")

    def _check_room(self) -> None:
        if not self.llm.has_room():
            raise OverloadedError("another stream would slow the rest too much")

    def _submit(self, requests: list[runner.Request]) -> None:
        worker, n = self._worker, self._job.params.n
        if worker.cut_off:
            raise worker.refusal("draining", "the worker is shutting down")
        self._streams = self.llm.submit_all(requests, max_unread=worker.settings.max_unread_chunks * n)
        worker.streams.update(self._streams)
        for index, place in enumerate(self._permit.places):
            worker.slots[place.id].assign(self._streams[index // n], index % n)
            worker.gate.mark_filled(place)

    def _prepare(self) -> list[runner.Request]:
        job, params = self._job, self._params_with_defaults()
        prepare = partial(
            self.llm.prepare, cache_prompt=job.cache_prompt, cache_salt=job.cache_salt, adapter=job.adapter
        )
        requests = []
        for prompt in job.prompts:
            if self._closed.is_set():
                break
            requests.append(prepare(prompt, params, cancelled=self._closed))
        if params.prompt_logprobs is not None:
            tokens = params.n * sum(len(request.prompt_token_ids) for request in requests)
            self._count_logprobs(tokens * (1 + params.prompt_logprobs))
        return requests

    def _params_with_defaults(self) -> SamplingParams:
        """The operator's defaults, over the model's if those are wanted, fill what the client left out."""
        settings, job = self._worker.settings, self._job
        advised = self.llm.info.sampling_defaults if settings.generation_config == "auto" else {}
        defaults = {**advised, **(settings.override_generation_config or {})}
        if not defaults:
            return job.params
        filled = {name: value for name, value in defaults.items() if name in job.unset}
        return dataclasses.replace(job.params, **filled, max_tokens=self.max_tokens)

    async def _forward(self, number: int, deliver: Deliver) -> None:
        stream, first_index = self._streams[number], number * self._job.params.n
        async for first in stream:
            chunks = [first, *stream.read_arrived()]
            if len(self._streams) > 1:
                usage = self._running_usage(number)
                chunks = [dataclasses.replace(c, index=first_index + c.index, usage=usage) for c in chunks]
            self._measure(chunks)
            self.unfinished.difference_update([chunk.index for chunk in chunks if chunk.finish_reason])
            await deliver(chunks)

    def _running_usage(self, number: int) -> Usage:
        """The total, updated for one stream. To add up every stream for each chunk would hold up the loop."""
        if not self._usages:
            self._usages = [stream.usage for stream in self._streams]
            self._usage_so_far = _total(self._usages)
        total = self._usage_so_far
        old, new = self._usages[number], self._streams[number].usage
        self._usages[number] = new
        self._usage_so_far = dataclasses.replace(
            total,
            completion_tokens=total.completion_tokens + new.completion_tokens - old.completion_tokens,
            cached_tokens=total.cached_tokens + new.cached_tokens - old.cached_tokens,
        )
        return self._usage_so_far

    def _measure(self, chunks: list[Chunk]) -> None:
        """Record the first token's latency, and the gaps. Tokens that arrive together split one gap."""
        now, metrics = time.monotonic(), self._worker.metrics
        if not self._last_token_at:
            self._record.first_token_seconds = now - self._record.arrived
            metrics.first_token_seconds.observe(now - self._record.arrived)
        indices = [chunk.index for chunk in chunks]
        for index in set(indices):
            is_first = index not in self._last_token_at
            gaps = indices.count(index) - is_first
            waited = 0.0 if is_first else now - self._last_token_at[index]
            for _ in range(gaps):
                metrics.token_gap_seconds.observe(waited / gaps)
            self._last_token_at[index] = now


def _total(parts: list[Usage]) -> Usage:
    return Usage(
        prompt_tokens=sum(part.prompt_tokens for part in parts),
        completion_tokens=sum(part.completion_tokens for part in parts),
        cached_tokens=sum(part.cached_tokens for part in parts),
    )


@asynccontextmanager
async def admitted(
    worker: Worker, job: GenerationRequest, record: RequestRecord
) -> AsyncIterator[Generation]:
    """Pass the gate and start generating. However the block ends, nothing stays held."""
    async with worker.admit(record, job.choices, job.slot_id) as permit:
        generation = Generation(worker, await worker.pipeline("generate"), job, permit, record)
        try:
            await generation.start()
            yield generation
        finally:
            generation.close()
            generation.report()
