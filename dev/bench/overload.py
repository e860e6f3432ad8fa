"""Offer a worker that promises a speed three times what it can take, and see whether it keeps the promise.

The yardstick is the best fixed CAPACITY that keeps the same promise under the same arrivals. That gate is
played by the client, which saves a restart for each capacity tried and spares the yardstick the cost of
refusing.
"""

import argparse
import asyncio
import math
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace

from app.bench.loads import Driver
from app.bench.summary import percentile, summarize
from app.bench.tables import number
from app.bench.workload import Workload
from app.client.records import SECOND, Body, Experiment, Outcome, Record
from app.client.session import OnResponse, connect
from app.client.syntax import parse_length
from app.client.target import Target
from dev.results import Check, conclude, say
from dev.servers import REFERENCE_MODEL, worker

FAST_ENOUGH = 0.9  # of the promised speed
KEPT_SHARE = 0.99  # of admitted streams
TIMEOUT_SECONDS = 30
SETTLING_SHARE = 0.2  # of a run, left out of its throughput while the worker fills
SATURATING_CLIENTS = 32
OVERLOAD = 3
DRAIN_ALLOWANCE = 1.25  # The saturating run ends half empty, so it understates what the worker can take.
NO_LIMIT = 512
LEAST_TOKENS = 16  # fewer would be too few to time


@dataclass(frozen=True, kw_only=True)
class OpenEnded(Workload):
    """Clients that send no `max_tokens`. Their replies end by chance, and are as long on average."""

    def bodies(self, seed: int, name: str = "") -> Iterator[Body]:
        # At this temperature each allowed token is as likely as the next, and one of them ends the reply.
        tokens = list(range(1000, 1000 + sum(self.max_tokens) // 2 - LEAST_TOKENS))
        ending = {"allowed_token_ids": tokens, "stop_token_ids": tokens[:1], "min_tokens": LEAST_TOKENS}
        for index, body in enumerate(super().bodies(seed, name)):
            del body["max_tokens"]
            yield body | ending | {"temperature": 100, "seed": index}


@dataclass
class GatedDriver(Driver):
    """Drops each arrival that a gate of fixed capacity would refuse."""

    free_places: float = math.inf

    async def launch(self, experiment: Experiment, on_response: OnResponse | None = None) -> Record:
        if not self.free_places:
            return replace(self.client.begin(next(self.bodies)), outcome=Outcome.REFUSED)
        self.free_places -= 1
        try:
            return await super().launch(experiment, on_response)
        finally:
            self.free_places += 1


@dataclass(frozen=True)
class Result:
    admitted: int
    fast_share: float
    slowest: float
    failures: int
    refusal_ms: list[float]
    tokens_per_second: float
    in_flight: float
    first_token_ms: float | None

    def __str__(self) -> str:
        return (
            f"{self.tokens_per_second:.1f} tokens/s with {self.in_flight:.1f} in flight; "
            f"{self.fast_share:.1%} of {self.admitted} streams fast enough, slowest {self.slowest:.1f}; "
            f"median first token {number(self.first_token_ms)} ms; {self.failures} failed"
        )


@dataclass(frozen=True)
class Offer:
    """The same requests at the same moments, for every gate."""

    workload: Workload
    promise: float
    rate: float

    async def run(self, url: str, seconds: float, capacity: float = math.inf) -> Result:
        async with connect(Target(url, timeout=TIMEOUT_SECONDS)) as client:
            driver = GatedDriver(client, _new_bodies(self.workload), free_places=capacity)
            experiment = await driver.poisson(self.rate, random.Random(0), seconds=seconds)
        admitted = [record for record in experiment.records if record.outcome is not Outcome.REFUSED]
        speeds = [record.tokens_per_second or 0.0 for record in admitted]
        start = experiment.boundaries[0]
        window = [start + round(seconds * share * SECOND) for share in (SETTLING_SHARE, 1)]
        [settled] = summarize(replace(experiment, boundaries=window))
        return Result(
            admitted=len(admitted),
            fast_share=sum(speed >= FAST_ENOUGH * self.promise for speed in speeds) / len(speeds),
            slowest=min(speeds),
            failures=sum(record.outcome is Outcome.ERROR for record in admitted),
            refusal_ms=[r.latency_ms for r in experiment.records if r.outcome is Outcome.REFUSED],
            tokens_per_second=settled.tokens_per_second or 0.0,
            in_flight=settled.in_flight,
            first_token_ms=settled.first_token_ms.p50,
        )


def _new_bodies(workload: Workload) -> Iterator[Body]:
    return workload.bodies(random.randrange(10**9))  # new text of the same lengths, so that none is cached


async def saturate(url: str, workload: Workload) -> tuple[float, float]:
    """The requests and tokens a second that the worker manages when it promises nothing."""
    async with connect(Target(url)) as client:
        experiment = await Driver(client, _new_bodies(workload)).steady(
            SATURATING_CLIENTS, SATURATING_CLIENTS
        )
    [row] = summarize(experiment)
    if row.completed < row.requests or not row.tokens_per_second:
        sys.exit(f"the worker failed with no promise set: {max(r.detail for r in experiment.records)}")
    return row.requests_per_second, row.tokens_per_second


def best_fixed(offer: Offer, url: str, seconds: float, guess: int) -> tuple[int, float]:
    """The capacity with the most throughput among those that keep the promise, and that throughput."""
    kept, low, high, capacity = {0: 0.0}, 0, None, guess
    while capacity > low * 1.08:  # A finer search would only measure noise.
        result = asyncio.run(offer.run(url, seconds, capacity))
        say(f"CAPACITY={capacity}: {result}")
        if result.fast_share >= KEPT_SHARE and not result.failures:
            kept[capacity], low = result.tokens_per_second, capacity
        else:
            high = capacity
        capacity = (low + high) // 2 if high else min(math.ceil(low * 1.4), NO_LIMIT)
    return max(kept.items(), key=lambda item: item[1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REFERENCE_MODEL)
    parser.add_argument("--min-tokens-per-second", type=float, default=15.0)
    parser.add_argument("--prompt-tokens", default="16:512", metavar="LOW:HIGH")
    parser.add_argument("--max-tokens", default="48:144", metavar="LOW:HIGH")
    parser.add_argument("--seconds", type=float, default=75.0, help="of each gate's run")
    parser.add_argument(
        "--no-max-tokens", action="store_true", help="replies end by chance, with a long tail"
    )
    args = parser.parse_args()
    promise = args.min_tokens_per_second
    workload = (OpenEnded if args.no_max_tokens else Workload)(
        prompt_tokens=parse_length("--prompt-tokens", args.prompt_tokens),
        max_tokens=parse_length("--max-tokens", args.max_tokens),
        parameters={"ignore_eos": True, "temperature": 0},
    )
    settings = {"CAPACITY": NO_LIMIT, "SPECULATION": "off"}
    with worker(args.model, MIN_TOKENS_PER_SECOND="", **settings) as plain:
        requests, tokens = asyncio.run(saturate(plain.url, workload))
        offer = Offer(workload, promise, OVERLOAD * DRAIN_ALLOWANCE * requests)
        say(f"Saturated: {requests:.2f} requests/s, {tokens:.1f} tokens/s. Offering {offer.rate:.2f}/s.")
        with worker(args.model, MIN_TOKENS_PER_SECOND=promise, **settings) as promising:
            result = asyncio.run(offer.run(promising.url, args.seconds))
        say(f"MIN_TOKENS_PER_SECOND={promise:g}: {result}")
        capacity, fixed = best_fixed(offer, plain.url, args.seconds, max(1, round(result.in_flight)))
    refusal_ms = percentile(result.refusal_ms, 0.5)
    ratio = result.tokens_per_second / fixed if fixed else math.nan
    offered = offer.rate * sum(workload.max_tokens) / 2 / max(result.tokens_per_second, fixed)
    return conclude(
        [
            Check("Tokens asked for against served", f"{offered:.1f}×", f"{OVERLOAD}×", offered >= OVERLOAD),
            Check(
                f"Admitted streams at {FAST_ENOUGH:.0%} of {promise:g} tokens/s or more",
                f"{result.fast_share:.1%} of {result.admitted}",
                f"{KEPT_SHARE:.0%}",
                result.fast_share >= KEPT_SHARE,
            ),
            Check("Time-outs and errors", str(result.failures), "0", not result.failures),
            Check(
                "Median time to refuse",
                f"{number(refusal_ms)} ms over {len(result.refusal_ms)} refusals",
                "under 20 ms",
                refusal_ms is not None and refusal_ms < 20,
            ),
            Check(
                f"Throughput against the best fixed capacity ({capacity})",
                f"{ratio:.0%}: {result.tokens_per_second:.1f} against {fixed:.1f} tokens/s",
                "90%",
                ratio >= 0.9,
            ),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
