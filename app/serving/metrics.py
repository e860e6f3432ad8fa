"""What `/metrics` reports."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from runner import EngineStats

_PREFIX = "llm_runner_"
_WAITS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_GAPS = (0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 10)
_REFUSAL_REASONS = ("capacity", "speed", "slot", "queue", "draining")
_ENGINE_COUNTERS = {
    "prompt_tokens": "Prompt tokens, cached ones included.",
    "cached_tokens": "Prompt tokens that came from the prefix cache.",
    "completion_tokens": "Tokens generated.",
    "preemptions": "Sequences that gave up their cache blocks, to be recomputed.",
    "steps": "Forward passes.",
    "guessed_tokens": "Tokens guessed by prompt lookup.",
    "accepted_guesses": "Guessed tokens that the model confirmed.",
}


@dataclass(frozen=True, kw_only=True)
class WorkerLoad:
    """The worker at the moment of a scrape."""

    ready: bool
    capacity: int
    in_flight: int
    queued: int
    queued_bytes: int
    held_image_bytes: int = 0
    engine: EngineStats

    @property
    def cache_usage(self) -> float:
        return self.engine.blocks_used / max(self.engine.blocks_total, 1)


class Metrics(Collector):
    """Requests are measured as they run; the gate and the engine are read at each scrape."""

    def __init__(self, read_load: Callable[[], WorkerLoad]) -> None:
        self._read_load = read_load
        self.registry = CollectorRegistry()
        self.requests = self._counter("requests", "Requests that have ended.", "route", "outcome")
        self.refusals = self._counter("refusals", "Requests that the gate turned away.", "reason")
        self.gate_seconds = self._histogram("gate_seconds", "The wait for admission.", _WAITS)
        self.queue_seconds = self._histogram("queue_seconds", "From submission to the first step.", _WAITS)
        self.first_token_seconds = self._histogram("first_token_seconds", "From arrival to a token.", _WAITS)
        self.token_gap_seconds = self._histogram("token_gap_seconds", "Between a choice's chunks.", _GAPS)
        self.request_seconds = self._histogram("request_seconds", "From arrival to the reply's end.", _WAITS)
        for reason in _REFUSAL_REASONS:
            self.refusals.labels(reason)  # rate() misses the first refusal of a series that starts at 1
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def render(self) -> bytes:
        return generate_latest(self.registry)

    def collect(self) -> Iterator[Metric]:
        load = self._read_load()
        engine = load.engine
        gauges = (
            ("ready", "1 while /ready answers 200.", load.ready),
            ("capacity", "Places at the gate.", load.capacity),
            ("in_flight", "Places taken.", load.in_flight),
            ("occupancy", "The share of places taken.", load.in_flight / load.capacity),
            ("queued", "Requests that wait for admission.", load.queued),
            ("queued_bytes", "The memory that their parsed bodies take.", load.queued_bytes),
            ("held_image_bytes", "What large bodies take of MAX_HELD_IMAGE_BYTES.", load.held_image_bytes),
            ("batch_size", "Sequences in the latest step.", engine.batch_size),
            ("sequences_running", "Sequences that the engine is advancing.", engine.running),
            ("sequences_waiting", "Sequences that wait for the engine.", engine.waiting),
            ("cache_blocks", "Blocks in the KV cache.", engine.blocks_total),
            ("cache_blocks_used", "Blocks that sequences hold.", engine.blocks_used),
            ("cache_usage", "The share of blocks held.", load.cache_usage),
        )
        for name, meaning, value in gauges:
            yield GaugeMetricFamily(_PREFIX + name, meaning, value=float(value))
        for name, meaning in _ENGINE_COUNTERS.items():
            yield CounterMetricFamily(_PREFIX + name, meaning, value=getattr(engine, name))

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(_PREFIX + name, meaning, labels, registry=self.registry)

    def _histogram(self, name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(_PREFIX + name, meaning, buckets=buckets, registry=self.registry)
