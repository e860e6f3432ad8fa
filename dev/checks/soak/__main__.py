"""Mix every feature with overload, waits, hang-ups and bad input, then check that nothing was lost or leaked.

    python -m dev.checks.soak             a tiny model that sees: 40,000 requests, plus one for each 503
    python -m dev.checks.soak --padded    a tiny BLOOM, which takes the padded backend
    python -m dev.checks.soak --model MODEL --minutes 20

The worker starts its threads as it needs them, so the starting counts are taken after the first round.
"""

import argparse
import asyncio
import itertools
import math
import random
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import aiohttp

from dev.checks.soak.audit import (
    Holdings,
    check_accounts,
    check_holdings,
    check_waits,
    read_metrics,
    settled_holdings,
)
from dev.checks.soak.traffic import (
    ADMIN_TOKEN,
    CAPACITY,
    CONTEXT,
    Ask,
    largest_images,
    next_ask,
    slow_off_the_loop,
)
from dev.checks.soak.visits import Visit, hang_up, see_through
from dev.results import Check, conclude, say
from dev.servers import Server, save_seeing_model, save_tiny_model, takes_images, worker

ROUNDS = 11
CLIENTS = CAPACITY + 8
# So that at the gate some wait and are served, some wait in vain, and some find the queue full.
QUEUE_SECONDS, MAX_QUEUED_REQUESTS = 0.25, 8
HANG_UP_SHARE = 0.15


async def one_round(
    server: Server, visits: list[Visit], rng: random.Random, count: float, seconds: float
) -> None:
    url, with_images = server.url, takes_images(server)
    largest = largest_images(rng) if with_images else []
    deadline = time.monotonic() + seconds

    async def keep_visiting(session: aiohttp.ClientSession) -> None:
        nonlocal count
        while count > 0 and time.monotonic() < deadline:
            count -= 1
            visit = Visit(f"soak-{len(visits)}", next_ask(rng, with_images=with_images))
            visits.append(visit)
            if rng.random() < HANG_UP_SHARE:
                await hang_up(url, visit, rng)
                continue
            await see_through(session, url, visit)
            if visit.status == 503:
                count += 1
                await asyncio.sleep(rng.uniform(0, 0.4))

    async def insist(session: aiohttp.ClientSession, ask: Ask) -> None:
        """The largest images are too costly to leave to chance. In each round, each is left, then served."""
        for attempt in itertools.count():
            visit = Visit(f"soak-{len(visits)}", ask)
            visits.append(visit)
            await (see_through(session, url, visit) if attempt else hang_up(url, visit, rng))
            visit.ask = replace(ask, data=ask.data[-200:])  # The visits are all kept.
            if attempt and visit.status != 503:
                return

    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=300)) as session:
        crowd = [keep_visiting(session) for _ in range(CLIENTS)]
        await asyncio.gather(*crowd, *(insist(session, ask) for ask in largest))


async def fill_thread_pools(url: str, visits: list[Visit], rng: random.Random) -> None:
    """Pools start a thread only when all are busy. Left to chance, that would look like a leak."""
    async with aiohttp.ClientSession() as session:
        for turn in range(9):
            ask = slow_off_the_loop(rng, turn)
            burst = [Visit(f"soak-{len(visits) + index}", ask) for index in range(CAPACITY)]
            visits += burst
            await asyncio.gather(*(see_through(session, url, visit) for visit in burst))


def soak(
    server: Server, visits: list[Visit], rng: random.Random, count: float, seconds: float
) -> list[Holdings]:
    """What the worker holds after each round. Ctrl-C or a failed worker ends it early."""
    start = time.monotonic()
    history: list[Holdings] = []
    with suppress(KeyboardInterrupt):
        asyncio.run(fill_thread_pools(server.url, visits, rng))
        while len(history) < ROUNDS and read_metrics(server)["ready"]:
            asyncio.run(one_round(server, visits, rng, count, seconds))
            history.append(settled_holdings(server))
            faults = sum(bool(visit.fault) for visit in visits)
            say(f"{time.monotonic() - start:5.0f} s, {len(visits):,} sent, {faults} wrong: {history[-1]}")
    return history


def small_cache(args: argparse.Namespace) -> str:
    if args.model:
        return "56MiB"
    return "4608KiB" if args.padded else "864KiB"


def tiny_model(folder: Path, *, padded: bool) -> str:
    return save_tiny_model(folder, "bloom") if padded else save_seeing_model(folder)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    model = parser.add_mutually_exclusive_group()
    model.add_argument("--model", help="default: a tiny random one")
    model.add_argument("--padded", action="store_true")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--requests", type=int, default=40_000)
    length.add_argument("--minutes", type=float)
    parser.add_argument("--kv-cache-bytes", help="small, to force preemption; default: about 1,200 tokens")
    parser.add_argument("--queue-seconds", type=float, default=QUEUE_SECONDS, help="0: nothing waits")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    count = math.inf if args.minutes else args.requests / ROUNDS
    seconds = 60 * args.minutes / ROUNDS if args.minutes else math.inf
    visits: list[Visit] = []
    with (
        tempfile.TemporaryDirectory() as folder,
        worker(
            args.model or tiny_model(Path(folder, "tiny"), padded=args.padded),
            CAPACITY=CAPACITY,
            QUEUE_SECONDS=args.queue_seconds,
            MAX_QUEUED_REQUESTS=MAX_QUEUED_REQUESTS,
            MAX_MODEL_LEN=CONTEXT,
            KV_CACHE_BYTES=args.kv_cache_bytes or small_cache(args),
            ADMIN_TOKEN=ADMIN_TOKEN,
            SLOT_SAVE_PATH=Path(folder, "slots"),
            LOG_FORMAT="json",
            THREADS="" if args.model else 1,  # A tiny model's steps are too short to share out.
        ) as server,
    ):
        history = soak(server, visits, random.Random(args.seed), count, seconds)
        complete = Check("Rounds completed", str(len(history)), str(ROUNDS), len(history) == ROUNDS)
        if not complete.passed:
            history.append(settled_holdings(server))
        checks = [complete, *check_accounts(server, visits), *check_holdings(history)]
        if args.queue_seconds:
            checks += check_waits(server)
        return conclude(checks)


if __name__ == "__main__":
    sys.exit(main())
