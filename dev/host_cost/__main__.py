"""The host's cost of serving from a GPU, over HTTP, beside an earlier commit on the same simulated card.

The time that simulating takes is left out of the server's processor time, and the card's clock stops for it.
What remains of a simulated launch, torch's call into Python, counts as a real launch would.
"""

import argparse
import asyncio
import io
import random
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Client
from pathlib import Path
from statistics import median
from typing import Any

import aiohttp

from dev.host_cost.server import VOCABULARY
from dev.results import Check, conclude, print_table, say
from dev.servers import started
from runner.checkpoint.synthetic import ModelShape, save_random_model

ROOT = Path(__file__).parents[2]
SHAPE = ModelShape(layers=2, heads=4, kv_heads=2, hidden=64, intermediate=128, vocab=VOCABULARY)
SETTINGS = {
    "CAPACITY": "512",
    "MAX_NUM_SEQS": "256",
    "DTYPE": "float32",
    "OMP_NUM_THREADS": "1",  # or the simulation's arithmetic would leave threads spinning
    "USE_HUB_KERNELS": "NO",  # or a5dd0d1 would download kernels
}
SHORT_STEP, LONG_STEP = 0.007, 0.020
LONG_PROMPT, FIXED_CHUNK = 4000, 2048


@dataclass
class Worker:
    url: str
    control: str
    sampling: dict[str, float]
    tokens: int = 0  # received so far

    def counters(self, step_seconds: float) -> dict[str, Any]:
        with Client(self.control) as connection:
            connection.send(step_seconds)
            counters: dict[str, Any] = connection.recv()
        if counters["faults"]:
            raise SystemExit(f"the card met a fault: {counters['faults'][0]}")
        return counters | {"tokens": self.tokens}

    async def stream(self, prompt_tokens: int, max_tokens: int, began: asyncio.Event) -> None:
        words = " ".join(f"w{random.randrange(VOCABULARY)}" for _ in range(prompt_tokens))
        body = {"messages": [{"role": "user", "content": words}], "max_tokens": max_tokens, "stream": True}
        url = f"{self.url}/v1/chat/completions"
        async with aiohttp.request("POST", url, json=body | self.sampling, raise_for_status=True) as response:
            async for data in response.content.iter_any():
                if count := data.count(b'"content":" w') + data.count(b'"content":"w'):
                    self.tokens += count
                    began.set()

    @asynccontextmanager
    async def streaming(self, count: int) -> AsyncIterator[None]:
        """The block runs while `count` streams are decoding."""
        began = [asyncio.Event() for _ in range(count)]
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self.stream(16, 8000, event)) for event in began]
            await asyncio.wait_for(asyncio.gather(*(event.wait() for event in began)), 120)
            await asyncio.sleep(0.5)
            yield
            if not all([task.cancel() for task in tasks]):  # noqa: C419
                raise SystemExit("a stream ended early")
        await asyncio.sleep(0.5)

    async def decode(self, streams: int, step_seconds: float, seconds: float) -> tuple[float, float]:
        """The share of the time that the card is busy, and the server's microseconds for a token."""
        self.counters(step_seconds)
        async with self.streaming(streams):
            before = self.counters(step_seconds)
            await asyncio.sleep(seconds)
            after = self.counters(step_seconds)
        clock, busy, processor, tokens = (
            after[name] - before[name] for name in ("clock", "busy", "processor", "tokens")
        )
        return busy / clock, 1e6 * processor / tokens

    async def first_token(self, streams: int) -> float:
        """Milliseconds for a long prompt. With no stream beside it, its chunks have the fixed size."""
        self.counters(SHORT_STEP)
        async with self.streaming(streams):
            self.counters(SHORT_STEP)
            began, start = asyncio.Event(), time.perf_counter()
            await self.stream(LONG_PROMPT, 1, began)
            elapsed, chunks = time.perf_counter() - start, self.counters(SHORT_STEP)["chunks"]
        if not began.is_set() or (not streams and chunks != [FIXED_CHUNK, LONG_PROMPT - FIXED_CHUNK]):
            raise SystemExit(f"the long prompt was not answered as expected; its chunks were {chunks}")
        return 1000 * elapsed


@contextmanager
def worker(source: Path, model: str, sampling: dict[str, float]) -> Iterator[Worker]:
    """Serve with the code in `source`, and this checkout's card."""
    with tempfile.TemporaryDirectory() as folder:
        control = f"{folder}/control"
        command = [sys.executable, "-P", "-m", "dev.host_cost.server", control, "serve", model]
        settings = SETTINGS | {"PYTHONPATH": f"{source}:{ROOT}", "HOST": "127.0.0.1"}
        with started([*command, "--port", "{port}"], "/ready", settings) as server:
            if "CUDA graphs" not in server.log.read_text().partition("Kernels:")[2].partition("\n")[0]:
                raise SystemExit(f"the server has no CUDA graphs:\n{server.log.read_text()}")
            yield Worker(server.url, control, sampling)


def export(commit: str, folder: Path) -> Path:
    archive = subprocess.check_output(["git", "archive", commit, "app", "runner"], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder


async def measure(server: Worker, seconds: float) -> list[float]:
    firsts = [await server.first_token(streams) for streams in (1, 0)]
    busy, microseconds = await server.decode(64, SHORT_STEP, seconds)
    crowded, _ = await server.decode(256, LONG_STEP, seconds)
    return [microseconds, 100 * busy, 100 * crowded, *firsts]


MEASURES = (
    "Server's processor time for a token at 64 streams, µs",
    "A 7 ms card is busy at 64 streams, %",
    "A 20 ms card is busy at 256 streams, %",
    "First token of a 4,000-token prompt beside a stream, ms",
    "The same in fixed 2,048-token chunks, ms",
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default="a5dd0d1", help="to measure beside")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=4, help="of steady decoding, for each figure")
    parser.add_argument("--top-p", action="store_true", help="sample with top-p 0.9, not greedily")
    args = parser.parse_args()
    sampling = {"temperature": 0.8, "top_p": 0.9} if args.top_p else {"temperature": 0.0}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        save_random_model(model := f"{folder}/model", SHAPE)
        sources = {"this checkout": ROOT, args.commit: export(args.commit, Path(folder, "source"))}
        servers = {name: stack.enter_context(worker(path, model, sampling)) for name, path in sources.items()}
        results: dict[str, list[list[float]]] = {name: [] for name in servers}
        for _ in range(args.rounds):
            for name, server in servers.items():
                results[name].append(asyncio.run(measure(server, args.seconds)))
                say(f"{name}: {', '.join(f'{figure:.0f}' for figure in results[name][-1])}")
    ours, theirs = ([median(column) for column in zip(*rows, strict=True)] for rows in results.values())
    rows = [
        (name, f"{own:.0f}", f"{other:.0f}") for name, own, other in zip(MEASURES, ours, theirs, strict=True)
    ]
    print_table(("Median", *results), rows)
    cost, wait = ours[0] / theirs[0], ours[3] / ours[4]
    return conclude(
        [
            Check(f"Processor time against {args.commit}", f"{cost:.2f}", "0.5 or less", cost <= 0.5),
            Check("Busy at 64 streams", f"{ours[1]:.0f}%", "90%", ours[1] >= 90),
            Check("Busy at 256 streams", f"{ours[2]:.0f}%", "80%", ours[2] >= 80),
            Check("First token against fixed chunks", f"{wait:.2f}", "2 or less", wait <= 2),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
