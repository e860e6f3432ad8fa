"""Compare a worker's embeddings over HTTP with calling sentence-transformers' `encode` in a program.

PYTHON is the interpreter of an environment that has `sentence-transformers`. The two take turns in each
round, with the same sentences, and the worker shares the machine with its clients.
"""

import argparse
import asyncio
import json
import random
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import aiohttp
import psutil

from dev.bench.figures import Figures
from dev.servers import worker

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CLIENTS, SINGLE_TEXTS, BATCH_TEXTS = 32, 1024, 2048
_WORDS = (
    "the of and a in to is was that for with river city people history science water music because during "
    "large small green open between several under government temperature manufacturer photosynthesis"
)
# Reads a list of inputs from each line, calls `encode` for each input, and prints the seconds.
_PEER = """
import json, sys, time
from sentence_transformers import SentenceTransformer
model = SentenceTransformer(sys.argv[1])
for line in sys.stdin:
    inputs, start = json.loads(line), time.perf_counter()
    for each in inputs:
        model.encode(each)
    print(time.perf_counter() - start, flush=True)
"""

Inputs = list[str] | list[list[str]]


class Peer:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        assert process.stdin is not None
        assert process.stdout is not None
        self._stdin, self._stdout = process.stdin, process.stdout

    def seconds(self, inputs: Inputs) -> float:
        print(json.dumps(inputs), file=self._stdin, flush=True)
        return float(self._stdout.readline())


@contextmanager
def started_peer(python: str, model: str) -> Iterator[Peer]:
    command = [python, "-c", _PEER, model]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield Peer(process)


def worker_seconds(url: str, inputs: Inputs) -> float:
    return asyncio.run(_send(url, inputs))


async def _send(url: str, inputs: Inputs) -> float:
    """Each input is a request, in the encoding that OpenAI's client asks for."""
    unsent = iter(inputs)

    async def client() -> None:
        for each in unsent:
            async with session.post(
                "/v1/embeddings", json={"input": each, "encoding_format": "base64"}
            ) as reply:
                await reply.json()

    async with aiohttp.ClientSession(url, raise_for_status=True) as session:
        start = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(CLIENTS)))
        return time.perf_counter() - start


def processor_seconds() -> float:
    """Of the clients, the worker and the peer together. Whichever is not being measured is idle."""
    own = psutil.Process()
    return sum(sum(process.cpu_times()[:2]) for process in (own, *own.children()))


def sentences(count: int, seed: int) -> list[str]:
    """Of 5 to 30 words."""
    draw, words = random.Random(seed), _WORDS.split()
    return [" ".join(draw.choices(words, k=draw.randint(5, 30))).capitalize() + "." for _ in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("python", metavar="PYTHON")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    figures = Figures(["sentence-transformers", "llm-runner"])
    with worker(options.model) as server, started_peer(options.python, options.model) as peer:
        contenders: list[Callable[[Inputs], float]] = [peer.seconds, partial(worker_seconds, server.url)]
        for seconds in contenders:
            seconds(sentences(2 * CLIENTS, seed=-1))  # to warm up
        for number in range(options.rounds):
            figures.begin_round()
            texts = sentences(BATCH_TEXTS, seed=number)
            workloads: list[tuple[str, int, Inputs]] = [
                (f"one sentence each, from {CLIENTS} clients", SINGLE_TEXTS, texts[:SINGLE_TEXTS]),
                (f"one request of {BATCH_TEXTS:,}", BATCH_TEXTS, [texts]),
            ]
            for name, count, inputs in workloads:
                for column, seconds in enumerate(contenders):
                    before = processor_seconds()
                    speed = count / seconds(inputs)
                    spent = 1000 * (processor_seconds() - before) / count
                    figures.add(column, name, {"texts/s": speed, "processor ms a text": spent})
    figures.print()


if __name__ == "__main__":
    main()
