"""What the server adds to the model: time to start, memory, and the cost of HTTP with 128 streams."""

import argparse
import asyncio
from itertools import islice
from statistics import median

import psutil

from app.bench.loads import Driver
from app.bench.summary import summarize
from app.bench.workload import Workload
from app.client.session import connect
from app.client.target import Target
from dev.bench.timing import fixed_length, seconds
from dev.results import print_table
from dev.servers import REFERENCE_MODEL, worker
from runner import LLMPipeline

STREAMS, NEW_TOKENS, CACHE_BYTES = 128, 64, 10**9
WORKLOAD = Workload(
    prompt_tokens=(16, 16),
    max_tokens=(NEW_TOKENS, NEW_TOKENS),
    parameters={"temperature": 0, "ignore_eos": True},
)


async def over_http(url: str, seed: int) -> float:
    async with connect(Target(url, timeout=600)) as client:
        [row] = summarize(await Driver(client, WORKLOAD.bodies(seed, "overhead")).steady(STREAMS, STREAMS))
    if row.completed != STREAMS or row.tokens_per_second is None:
        raise SystemExit(f"only {row.completed} of {STREAMS} requests completed")
    return row.tokens_per_second


def in_library(llm: LLMPipeline, seed: int) -> float:
    prompts = [body["messages"] for body in islice(WORKLOAD.bodies(seed, "overhead"), STREAMS)]
    return STREAMS * NEW_TOKENS / seconds(lambda: llm.generate_batch(prompts, fixed_length(NEW_TOKENS)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REFERENCE_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with (
        LLMPipeline(args.model, speculation="off", kv_cache_bytes=CACHE_BYTES) as llm,
        worker(args.model, SPECULATION="off", CAPACITY=STREAMS, KV_CACHE_BYTES=CACHE_BYTES) as server,
    ):
        process, info = psutil.Process(server.pid), llm.info
        ready = process.memory_info().rss
        rounds = [(asyncio.run(over_http(server.url, i)), in_library(llm, i)) for i in range(args.rounds)]
        loaded = process.memory_info().rss
    http, library = (median(column) for column in zip(*rounds, strict=True))
    allowance = f"weights {info.weight_bytes / 1e6:.0f} MB, cache budget {info.cache_bytes / 1e6:.0f} MB"
    print_table(
        ("Measure", "Figure"),
        [
            ("Seconds until ready", f"{server.seconds_to_start:.1f}"),
            (
                f"Resident when ready, then after the load ({allowance})",
                f"{ready / 1e6:.0f}, {loaded / 1e6:.0f} MB",
            ),
            ("HTTP against the library", f"{http:.1f} / {library:.1f} tokens/s = {http / library:.2f}"),
        ],
    )


if __name__ == "__main__":
    main()
