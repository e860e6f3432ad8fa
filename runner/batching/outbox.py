"""Decides when each request's thread is woken to send its tokens on.

Waking a thread and writing to a socket cost more than all else that a token does, and hold the GIL that
the engine needs. So a few streams get each token as it comes, and a crowd's tokens gather. Threads are
woken only between steps: one that wakes during a forward pass stalls the CPU's kernels.
"""

import math
import random
import time

from runner.batching.messages import Flush, FromEngine
from runner.batching.running import RunningRequest

# A host that drives a GPU has time to spare. On a CPU, each write takes its time from the forward pass.
_FEW_STREAMS_ON_GPU, _FEW_STREAMS_ON_CPU = 8, 2
_FEW_WRITES_PER_SECOND = 1000  # for all of them together; only steps of a few milliseconds reach it
_CROWD_WRITES_PER_SECOND = 640
_LEAST_GATHER_SECONDS, _MOST_GATHER_SECONDS = 0.05, 0.25
_FLUSH = Flush()
_jitter = random.Random()  # not the caller's generator


class Outbox:
    """Flushes a request's first token and its last at once, and the others when they are due."""

    def __init__(self, *, on_device: bool) -> None:
        self._few_streams = _FEW_STREAMS_ON_GPU if on_device else _FEW_STREAMS_ON_CPU
        self._unflushed: dict[RunningRequest, None] = {}  # in the order in which they came
        self._last_step_at = time.monotonic()

    def post(self, request: RunningRequest, message: FromEngine, *, urgent: bool = False) -> None:
        request.channel.post(message)
        request.gathered += 1
        if urgent or request.gathered == request.spec.max_gathered:
            request.flush_at = 0.0
        self._unflushed[request] = None

    def flush_due(self) -> None:
        """After a step: flush whatever would fall due before the next one ends, if that takes as long."""
        now = time.monotonic()
        step_seconds = now - self._last_step_at
        self._last_step_at = now
        self._flush(now, until=now + step_seconds)

    def flush_all(self) -> None:
        """Before the engine rests."""
        self._flush(time.monotonic(), until=math.inf)

    def _flush(self, now: float, *, until: float) -> None:
        streams = len(self._unflushed)
        for request in list(self._unflushed):
            if request.flush_at <= until:
                del self._unflushed[request]
                request.flush_at = now + self._gather_seconds(streams)
                request.gathered = 0
                request.channel.post(_FLUSH)
                request.channel.wake()
            elif request.has_grammar:
                request.channel.wake()  # It needs each token at once, for the next one's mask.

    def _gather_seconds(self, streams: int) -> float:
        if streams <= self._few_streams:
            return streams / _FEW_WRITES_PER_SECOND
        seconds = streams / _CROWD_WRITES_PER_SECOND
        seconds = min(max(seconds, _LEAST_GATHER_SECONDS), _MOST_GATHER_SECONDS)
        # Requests that began in one step would otherwise all wake at once, and stall the engine.
        return seconds * _jitter.uniform(0.75, 1.25)
