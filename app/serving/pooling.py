"""The way of a request to embed or rerank, from the gate to its results."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

import runner
from app.http.record import RequestRecord
from app.serving.worker import Worker


async def run_pooling(
    worker: Worker,
    record: RequestRecord,
    task: str,
    prepare: Callable[[runner.LLMPipeline], runner.PoolingRequest],
) -> runner.PoolingOutput:
    """It takes one place, however many texts it has: the engine is given only a few of them at a time."""
    async with worker.admit(record, 1, None):
        llm = await worker.pipeline(task)
        request = await asyncio.get_running_loop().run_in_executor(worker.prompt_threads, prepare, llm)
        if worker.cut_off:
            raise worker.refusal("draining", "the worker is shutting down")
        output = await _result(worker, asyncio.wrap_future(llm.submit_pooling(request)))
    record.usage, record.queue_seconds = output.usage, output.queue_seconds
    worker.metrics.queue_seconds.observe(output.queue_seconds)
    worker.metrics.request_seconds.observe(time.monotonic() - record.arrived)
    return output


async def _result(worker: Worker, pooling: asyncio.Future[runner.PoolingOutput]) -> runner.PoolingOutput:
    worker.poolings.add(pooling)
    try:
        await asyncio.wait([pooling])
    finally:
        worker.poolings.discard(pooling)
        pooling.cancel()  # if the client has left
    if pooling.cancelled():
        raise runner.GenerationError("the worker is shutting down; send the request again")
    return pooling.result()
