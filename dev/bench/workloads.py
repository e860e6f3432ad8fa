"""The workloads, and what is measured while one runs. A run that does not count raises CommandError."""

import asyncio
import json
import math
import os
import random
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from typing import Any

from app.bench.loads import Driver
from app.bench.summary import summarize
from app.bench.workload import Workload
from app.client.errors import CommandError
from app.client.records import Body, Experiment, Mode, Outcome
from app.client.session import connect
from app.client.target import Endpoint, Target
from dev.bench.contenders import Running

THROUGHPUT, FIRST_TOKEN, STEP = "Tokens/s", "First token, ms", "A stream's ms a token"
_CLIENTS_A_PROCESS, _MOST_PROCESSES = 32, 4  # so that reading the replies is never the limit
_QUESTIONS = (
    "Explain why the sky is blue to a ten-year-old.",
    "Write a Python function that merges two sorted lists.",
    "Write a short story about a lighthouse keeper.",
    "A train covers 180 km in 2.5 hours. What is its speed? Show each step.",
    "Draft a polite email that asks my landlord to mend the heating.",
    "What are the main differences between TCP and UDP?",
)


@dataclass(frozen=True)
class Load:
    """`clients` send `requests` between them. Lengths are uniform, and the same in every run."""

    clients: int
    requests: int
    prompt_tokens: tuple[int, int]
    reply_tokens: tuple[int, int]
    shared_tokens: int = 0  # that every prompt starts with
    sampled: bool = False  # at temperature 0.7 and top-p 0.9
    token_ids: range | None = None  # Prompts are drawn from these, and are otherwise common words.
    questions: tuple[str, ...] = ()  # real prompts, whose replies may end early

    def measure(self, server: Running, name: str, seed: int) -> dict[str, float | None]:
        target = server.target(Endpoint.COMPLETIONS if self.token_ids else Endpoint.CHAT)
        bodies = _with_fields(self._bodies(name, seed), server.fields)
        requests = list(islice(bodies, self.requests))
        # The warm-up of a card's workload also puts its shared prefix in the cache.
        warm_up = next(bodies) | {"max_tokens": 2}
        if not self.token_ids:
            warm_up["messages"] = [{"role": "user", "content": "Hello"}]
        _send(target, [warm_up], clients=1)

        before = server.counters()
        experiment = _send_from_processes(target, requests, self.clients)
        tokens = self._counted_tokens(experiment)
        spent = {counter: value - before[counter] for counter, value in server.counters().items()}
        [summary] = summarize(experiment)
        stream_speed = summary.stream_tokens_per_second
        return {
            THROUGHPUT: summary.tokens_per_second,
            FIRST_TOKEN: summary.first_token_ms.p50,
            STEP: 1000 / stream_speed if stream_speed else None,
            "p99 gap, ms": summary.gap_ms.p99,
            "Processor time a token, µs": 1e6 * spent["processor"] / tokens if spent else None,
            "The card is busy, %": 100 * spent["busy"] / spent["clock"] if "busy" in spent else None,
        }

    def _bodies(self, name: str, seed: int) -> Iterator[Body]:
        fields: Body = {"temperature": 0.7, "top_p": 0.9} if self.sampled else {"temperature": 0}
        fields |= {"seed": 1} if self.questions else {"ignore_eos": True}
        if self.token_ids:
            return (body | fields for body in self._id_bodies(self.token_ids, name, seed))
        workload = Workload(
            prompt_tokens=self.prompt_tokens,
            max_tokens=self.reply_tokens,
            shared_prefix_tokens=self.shared_tokens,
            prompts=[{"messages": [{"role": "user", "content": question}]} for question in self.questions],
            parameters=fields,
        )
        return workload.bodies(seed, name)

    def _id_bodies(self, token_ids: range, name: str, seed: int) -> Iterator[Body]:
        lengths, text = random.Random(name), random.Random(f"{name}{seed}")
        shared = text.choices(token_ids, k=self.shared_tokens)
        while True:
            prompt = shared + text.choices(token_ids, k=lengths.randint(*self.prompt_tokens))
            yield {"prompt": prompt, "max_tokens": lengths.randint(*self.reply_tokens)}

    def _counted_tokens(self, experiment: Experiment) -> int:
        for record in experiment.records:
            if record.outcome is not Outcome.COMPLETED:
                raise CommandError(record.detail)
            if record.completion_tokens != record.body["max_tokens"] and not self.questions:
                raise CommandError(
                    f"a reply had {record.completion_tokens} of {record.body['max_tokens']} tokens"
                )
        return sum(record.completion_tokens or 0 for record in experiment.records)


@dataclass(frozen=True)
class Perplexity:
    """By default of the CC0 dedication, itself in the public domain, where Debian and Ubuntu keep it."""

    text: Path = Path("/usr/share/common-licenses/CC0-1.0")

    def measure(self, server: Running, name: str, seed: int) -> dict[str, float | None]:
        prompt = " ".join(self.text.read_text(encoding="utf-8-sig").split())
        scoring = {"prompt": prompt, "max_tokens": 0, "echo": True, "logprobs": 0}
        [body] = _with_fields([scoring], server.fields)
        logprobs = asyncio.run(_complete(server.target(Endpoint.COMPLETIONS), body))["logprobs"]
        return {"Perplexity": math.exp(-fmean(logprobs["token_logprobs"][1:]))}


CPU_WORKLOADS = {
    "solo": Load(1, 4, (64, 64), (128, 128)),
    "five": Load(5, 15, (32, 160), (48, 144)),
    "crowd": Load(32, 64, (32, 160), (48, 144)),
    "sampled": Load(16, 32, (32, 160), (48, 144), sampled=True),
    "shared": Load(8, 24, (16, 48), (32, 32), shared_tokens=1000),
    "long": Load(4, 4, (2000, 2000), (64, 64)),
}
_IDS = range(1000, 100_000)
GPU_WORKLOADS = {
    "gpu-solo": Load(1, 2, (128, 128), (128, 128), token_ids=_IDS),
    "gpu-eight": Load(8, 16, (128, 1024), (64, 192), sampled=True, token_ids=_IDS),
    "gpu-crowd": Load(64, 128, (64, 512), (64, 256), sampled=True, token_ids=_IDS),
    "gpu-agent": Load(8, 32, (100, 400), (32, 96), shared_tokens=8000, sampled=True, token_ids=_IDS),
    "gpu-long": Load(2, 2, (16_000, 16_000), (64, 64), sampled=True, token_ids=_IDS),
    "gpu-flood": Load(256, 512, (32, 128), (64, 192), sampled=True, token_ids=_IDS),
}
_CHAT = Load(1, len(_QUESTIONS), (0, 0), (96, 96), questions=_QUESTIONS)
WORKLOADS: dict[str, Load | Perplexity] = {
    **CPU_WORKLOADS,
    "chat": _CHAT,
    "chat-sampled": replace(_CHAT, sampled=True),
    "perplexity": Perplexity(),
    **GPU_WORKLOADS,
}


def _with_fields(bodies: Iterable[Body], fields: Mapping[str, Any]) -> Iterator[Body]:
    models = cycle(str(fields.get("model")).split(","))
    for body in bodies:
        body = {name: value for name, value in {**body, **fields}.items() if value is not None}
        yield body | {"model": next(models)} if "model" in fields else body


def _send_from_processes(target: Target, bodies: list[Body], clients: int) -> Experiment:
    spare_cores = (os.cpu_count() or 1) // 2
    count = max(1, min(clients // _CLIENTS_A_PROCESS, spare_cores, _MOST_PROCESSES))
    process_bodies = [bodies[process::count] for process in range(count)]
    process_clients = [len(range(process, clients, count)) for process in range(count)]
    with ProcessPoolExecutor(count) as pool:
        parts = list(pool.map(partial(_send, target), process_bodies, process_clients))
    records = [record for part in parts for record in part.records]
    records.sort(key=lambda record: record.sent)
    end = max(part.boundaries[-1] for part in parts)
    return Experiment(Mode.STEADY, clients, records, boundaries=[records[0].sent, end])


def _send(target: Target, bodies: list[Body], clients: int) -> Experiment:
    async def send() -> Experiment:
        async with connect(target) as client:
            return await Driver(client, iter(bodies)).steady(clients, len(bodies))

    return asyncio.run(send())


async def _complete(target: Target, body: Body) -> Any:
    async with connect(target) as client:
        answer = await client.fetch("/v1/completions", {"model": client.model} | body)
    if answer.status != 200:
        raise CommandError(f"HTTP {answer.status}: {answer.text}")
    return json.loads(answer.text)["choices"][0]
