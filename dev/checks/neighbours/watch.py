"""Sends requests while it watches a steady stream, /health and the worker's memory."""

import http.client
import json
import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import pairwise

import psutil

from app.client.records import Body
from dev.checks.neighbours.cases import COMPLETIONS, completion
from dev.servers import Server

_LEAST_SECONDS = 1.0  # a shorter window would hold too few of the stream's writes
_KEPT_BYTES = 4096


@dataclass(frozen=True)
class Answer:
    status: int  # 0 if the client left first
    ending: str  # the body's last bytes

    @property
    def limit(self) -> str | None:
        """The setting that an error names."""
        has_failed = self.status >= 400 or '"error"' in self.ending
        named = re.search(r"\b(MAX_[A-Z_]+|CAPACITY)\b", self.ending)
        return named[0] if has_failed and named else None

    def count(self, name: str) -> int:
        """A figure from the reply's usage."""
        found = re.findall(rf'"{name}":(\d+)', self.ending)
        return int(found[-1]) if found else 0


@dataclass
class Seen:
    answers: list[Answer] = field(default_factory=list)
    seconds: float = 0.0
    tokens_per_second: float = 0.0  # of the steady stream
    longest_gap: float = 0.0  # seconds between its writes
    health_ms: float = 0.0  # the slowest
    resident_bytes: int = 0  # the most, with its child processes


def watch(server: Server, path: str, bodies: list[Body], leave_after: float | None = None) -> Seen:
    encoded = [json.dumps(body, separators=(",", ":")).encode() for body in bodies]
    seen, process, arrivals = Seen(), psutil.Process(server.pid), list[tuple[float, int]]()

    def stream() -> None:
        body = completion(8, 256, stream=True, logprobs=0, temperature=0)  # logprobs: an event for each token
        with _posted(server, COMPLETIONS, json.dumps(body).encode()) as connection:
            response = connection.getresponse()
            while piece := response.read1():
                arrivals.append((time.monotonic(), piece.count(b"data: {")))

    def poll() -> None:
        began = time.monotonic()
        with closing(_connect(server)) as connection:
            connection.request("GET", "/health")
            connection.getresponse().read()
        seen.health_ms = max(seen.health_ms, 1000 * (time.monotonic() - began))
        seen.resident_bytes = max(seen.resident_bytes, _resident_bytes(process))
        time.sleep(0.03)

    with _repeating(stream), _repeating(poll), ThreadPoolExecutor(len(bodies)) as clients:
        while not arrivals:
            time.sleep(0.01)
        began = time.monotonic()
        seen.answers = list(clients.map(lambda data: send(server, path, data, leave_after), encoded))
        seen.seconds = time.monotonic() - began
        time.sleep(max(0.0, _LEAST_SECONDS - seen.seconds))
        window = time.monotonic() - began
        within = [(at, tokens) for at, tokens in list(arrivals) if began < at <= began + window]
        seen.tokens_per_second = sum(tokens for _, tokens in within) / window
        moments = [began, *(at for at, _ in within), began + window]
        seen.longest_gap = max(later - earlier for earlier, later in pairwise(moments))
    return seen


def _resident_bytes(worker: psutil.Process) -> int:
    total = 0
    for process in (worker, *worker.children()):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


def send(server: Server, path: str, data: bytes, leave_after: float | None = None) -> Answer:
    with _posted(server, path, data) as connection:
        if leave_after is not None:
            time.sleep(leave_after)
            return Answer(0, "")
        response, ending = connection.getresponse(), b""
        while piece := response.read1(2**20):
            ending = (ending + piece)[-_KEPT_BYTES:]
        return Answer(response.status, ending.decode(errors="replace"))


def _connect(server: Server) -> http.client.HTTPConnection:
    return http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=600)


@contextmanager
def _posted(server: Server, path: str, data: bytes) -> Iterator[http.client.HTTPConnection]:
    with closing(_connect(server)) as connection:
        with suppress(BrokenPipeError, ConnectionResetError):  # a body that is too large is refused early
            connection.request("POST", path, data, {"Content-Type": "application/json"})
        yield connection


@contextmanager
def _repeating(work: Callable[[], None]) -> Iterator[None]:
    ended = threading.Event()

    def repeat() -> None:
        while not ended.is_set():
            work()

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(repeat)
        try:
            yield
        finally:
            ended.set()
            running.result()
