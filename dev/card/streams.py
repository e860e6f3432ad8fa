"""`torch.cuda`'s streams, events and graphs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch

from dev.card.machine import Capture, Launch, Machine, Point, Queue
from dev.card.memory import Card, Pool, spoil


class OnMachine:
    """`simulated` makes subclasses that know their machine."""

    machine: ClassVar[Machine]


class Stream(OnMachine):
    def __init__(self, device: Any = None, priority: int = 0, *, queue: Queue | None = None) -> None:
        self.queue = queue or Queue(self.machine.card(device))
        self.device = torch.device("cuda", self.queue.card.index)
        self.machine.queues.add(self.queue)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.queue is self.queue

    def __hash__(self) -> int:
        return hash(self.queue)

    def synchronize(self) -> None:
        self.machine.synchronize(self.queue, "stream")

    def query(self) -> bool:
        return _has_passed(self.machine, self.queue.point())

    def wait_event(self, event: "Event") -> None:
        event.wait(self)

    def wait_stream(self, other: "Stream") -> None:
        self.wait_event(other.record_event())

    def record_event(self, event: "Event | None" = None) -> "Event":
        marker: Any = event or torch.cuda.Event()
        marker.record(self)
        return marker  # type: ignore[no-any-return]


class Event(OnMachine):
    def __init__(self, enable_timing: bool = False, blocking: bool = False) -> None:
        self._timing = enable_timing
        self._point = Point()
        self._card: Card | None = None

    def record(self, stream: Stream | None = None) -> None:
        queue = self._queue(stream)
        if self._card not in (None, queue.card):
            raise RuntimeError("Event device does not match recording stream's device")
        self._card, self._point = queue.card, Point(dict(queue.after), max(queue.time, self.machine.now()))

    def wait(self, stream: Stream | None = None) -> None:
        self._queue(stream).follow(self._point)

    def synchronize(self) -> None:
        self.machine.wait(self._point, "event")

    def query(self) -> bool:
        return _has_passed(self.machine, self._point)

    def elapsed_time(self, end: "Event") -> float:
        if not (self._timing and end._timing):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if not (self.machine.has_waited(self._point) and self.machine.has_waited(end._point)):
            self.machine.fault("the host asked for the time between events without waiting for them")
        return 1000 * (end._point.time - self._point.time)

    def _queue(self, stream: Stream | None) -> Queue:
        queue = stream.queue if stream else self.machine.queue(self.machine.card())
        if queue.capture:
            raise NotImplementedError("the simulated card does not capture events")
        return queue


class CUDAGraph(OnMachine):
    """Replays the same operations on the same memory, with no Python of the caller's between them."""

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global") -> None:
        card = self.machine.card()
        self._queue = self.machine.queue(card)
        if self._queue is self.machine.defaults[card] or self._queue.capture:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream that is not capturing.")
        self._handle = pool or object()
        self._capture = self._queue.capture = Capture(card.pools.setdefault(self._handle, Pool()))
        self._capture.pool.captures += 1
        self._number = self._capture.pool.captures

    def capture_end(self) -> None:
        if self.machine.queue(self.machine.card()) is not self._queue or not self._queue.capture:
            raise RuntimeError("Capture must end on the same stream it began on.")
        self._queue.capture = None
        if self._capture.voided:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        launches = self._capture.launches
        self._reads = list({block for launch in launches for block in launch.reads})
        self._writes = list({block for launch in launches for block in launch.writes})
        self._outside = [
            block for block in self._reads + self._writes if block.pool is not self._capture.pool
        ]
        self._seconds = sum(launch.seconds for launch in launches)
        self._spoil(self._number)  # Capturing computes nothing.

    def replay(self) -> None:
        self.machine.simulate(self._replay)

    def _replay(self) -> None:
        machine, card = self.machine, self._queue.card
        if any(block.freed for block in self._outside):
            machine.fault("a graph was replayed over a tensor that has been freed")
        stated = machine.hollow(self._capture.launches)
        launch = Launch("graph", self._run, self._reads, self._writes, stated or self._seconds)
        card.replays += 1
        if machine.submit(machine.queue(card), launch) and stated is None:
            self._run()

    def pool(self) -> Any:
        return self._handle

    def _run(self) -> None:
        self._spoil(self._number + 1)  # What later captures keep may lie in this one's scratch memory.
        with torch.inference_mode():
            for launch in self._capture.launches:
                launch.run()

    def _spoil(self, first_capture: int) -> None:
        with torch.inference_mode():
            for block in list(self._capture.pool.blocks):
                if block.capture >= first_capture and block.host.is_floating_point():
                    spoil(block.host)


@contextmanager
def on_stream(machine: Machine, stream: Stream | None) -> Iterator[None]:
    """`torch.cuda.stream`: makes the stream current on its card, and that card current."""
    current = machine.current
    before = current.index, dict(current.queues)
    if stream:
        current.index, current.queues[stream.queue.card] = stream.queue.card.index, stream.queue
    try:
        yield
    finally:
        current.index, current.queues = before


def _has_passed(machine: Machine, point: Point) -> bool:
    if passed := point.time <= machine.now():
        machine.learn(point)
    return passed
