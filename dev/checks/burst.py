"""Ask a worker that has QUEUE_SECONDS many questions at once, from OpenAI's client on its default settings.

Every question must be answered, and the worker's memory must stay level from one burst to the next.
"""

import argparse
import asyncio
import sys
import time
from dataclasses import dataclass

import openai
import psutil

from dev.checks.soak.audit import read_metrics
from dev.results import Check, conclude, say
from dev.servers import REFERENCE_MODEL, Server, worker

BURSTS = 3
MEMORY_GROWTH = 0.01  # of the peak, from the second burst on: the first fills the cache and the pools


@dataclass
class Burst:
    answered: int = 0
    most_queued: int = 0
    peak_mb: float = 0.0


async def ask_all(server: Server, count: int, max_tokens: int) -> Burst:
    burst, process = Burst(), psutil.Process(server.pid)

    async def ask(number: int) -> None:
        question = f"What is {number} plus one?"
        try:
            await client.chat.completions.create(
                model="", messages=[{"role": "user", "content": question}], max_tokens=max_tokens
            )
            burst.answered += 1
        except openai.APIError as error:
            say(f"Question {number}: {error}")

    async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        questions = asyncio.gather(*map(ask, range(count)))
        while not questions.done():
            metrics = await asyncio.to_thread(read_metrics, server)
            burst.most_queued = max(burst.most_queued, metrics["queued"])
            burst.peak_mb = max(burst.peak_mb, process.memory_info().rss / 1e6)
            await asyncio.wait([questions], timeout=0.5)
        await questions
    return burst


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REFERENCE_MODEL)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--max-tokens", type=int, default=4)
    args = parser.parse_args()
    bursts = []
    # The system counts a cache block as resident only once it is used. One burst uses all of a small cache.
    with worker(args.model, QUEUE_SECONDS=600, KV_CACHE_BYTES="128MiB") as server:
        say(f"Idle: {psutil.Process(server.pid).memory_info().rss / 1e6:.0f} MB")
        for _ in range(BURSTS):
            started = time.monotonic()
            bursts.append(asyncio.run(ask_all(server, args.requests, args.max_tokens)))
            say(f"{time.monotonic() - started:.0f} s: {bursts[-1]}")
        refusals = read_metrics(server)["refusals_total"]

    asked, answered = BURSTS * args.requests, sum(burst.answered for burst in bursts)
    peaks = " → ".join(f"{burst.peak_mb:.0f}" for burst in bursts)
    is_level = bursts[-1].peak_mb <= bursts[1].peak_mb * (1 + MEMORY_GROWTH)
    level = f"at most {MEMORY_GROWTH:.0%} more after the second"
    return conclude(
        [
            Check("Questions answered", f"{answered:,}", f"{asked:,}", answered == asked),
            Check("Refusals, which a retry would hide", str(refusals), "0", not refusals),
            Check("Peak resident MB in each burst", peaks, level, is_level),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
