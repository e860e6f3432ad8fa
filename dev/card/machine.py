"""The cards' clock and streams: when a launch ends, and who has waited for it."""

import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from dev.card.memory import Block, Card, Pool, disguised

T = TypeVar("T")

KERNEL_SECONDS = 1e-5
MEASURED_LAUNCH_SECONDS = 42e-6  # An H100's host took 44 ms for a step of 1,051 launches from Python.


class CardFault(RuntimeError):  # noqa: N818
    """Something that a real card would get wrong in silence, or only now and then."""


@dataclass(slots=True)
class Launch:
    """Work for a stream. `run` does its arithmetic."""

    name: str
    run: Callable[[], object]
    reads: Sequence[Block] = ()
    writes: Sequence[Block] = ()
    seconds: float = 0.0


@dataclass(eq=False)
class Capture:
    """What a stream has been given since it began to record a graph."""

    pool: Pool
    launches: list[Launch] = field(default_factory=list)
    voided: bool = False


@dataclass(frozen=True)
class Point:
    """A place in a stream: how many launches of each stream come before it, and when they end."""

    after: dict["Queue", int] = field(default_factory=dict)
    time: float = 0.0


@dataclass(eq=False)
class Queue:
    """The card's side of a stream."""

    card: Card
    after: dict["Queue", int] = field(default_factory=dict)
    time: float = 0.0
    capture: Capture | None = None
    landings: deque[tuple[int, Callable[[], None]]] = field(default_factory=deque)

    def point(self) -> Point:
        return Point(dict(self.after), self.time)

    def follow(self, point: Point) -> None:
        self.time = max(self.time, point.time)
        for queue, count in point.after.items():
            self.after[queue] = max(self.after.get(queue, 0), count)


class _Current(threading.local):
    """As in CUDA, each thread starts on card 0 and on every card's default stream."""

    latest: Queue

    def __init__(self) -> None:
        self.index = 0
        self.queues: dict[Card, Queue] = {}
        self.began: float | None = None  # simulating, by the stopwatch


class Machine:
    """Cards in one host.

    `launches` and `syncs` count by name what the host has queued and where it has had to wait; a graph's
    replay is one launch, named "graph". `duration` gives a launch's seconds from its name and arguments.
    """

    def __init__(self, cards: Sequence[Card]) -> None:
        self.cards = list(cards)
        self.launches: Counter[str] = Counter()
        self.syncs: Counter[str] = Counter()
        self.faults: list[str] = []
        self.duration: Callable[[str, Sequence[Any]], float] = lambda name, arguments: KERNEL_SECONDS
        # Where this gives seconds for a graph's launches, a replay takes that long and computes nothing.
        self.hollow: Callable[[Sequence[Launch]], float | None] = lambda launches: None
        self.launch_seconds = 0.0  # that each launch costs the host, beyond what its Python takes here
        self._launching = 0.0
        self.stopwatch: Callable[[], float] = time.perf_counter
        self.overhead = 0.0  # the seconds that simulating has taken, by `stopwatch`
        self.current = _Current()
        self.defaults = {card: Queue(card) for card in cards}
        self.queues = weakref.WeakSet(self.defaults.values())
        self._waited: dict[Queue, int] = {}
        self._held: dict[weakref.ref[Any], Block] = {}  # by their storage
        self._lock = threading.RLock()
        for index, card in enumerate(cards):
            card.index = index

    def pace(self, seconds: Callable[[int], float]) -> None:
        """Make each layer's attention take `seconds(tokens)`, and all else no time. Graphs keep theirs."""
        self.duration = lambda name, arguments: seconds(len(arguments[0])) if name == "attend" else 0.0

    def now(self) -> float:
        """The cards' clock, which stands still while the host does their arithmetic."""
        began = self.current.began
        simulating = 0 if began is None else self.stopwatch() - began
        return time.perf_counter() + self._launching - self.overhead - simulating

    def busy_seconds(self, card: Card) -> float:
        """How long `card` has worked so far."""
        return card.queued_seconds - max(0.0, self.defaults[card].time - self.now())

    def simulate(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call `function`, whose time is the simulation's and not the host's, but for its waits."""
        current = self.current
        if current.began is not None:
            return function(*args, **kwargs)
        current.began = self.stopwatch()
        try:
            return function(*args, **kwargs)
        finally:
            spent, current.began = self.stopwatch() - current.began, None
            self.overhead += spent

    def card(self, device: Any = None) -> Card:
        """The card that an argument of torch's names; the current one for None or a bare "cuda"."""
        named: Any = torch.device(device) if isinstance(device, str) else device
        index: int | None = getattr(named, "index", named)
        index = self.current.index if index is None else index
        if not 0 <= index < len(self.cards):
            raise RuntimeError("CUDA error: invalid device ordinal")
        return self.cards[index]

    def queue(self, card: Card) -> Queue:
        """This thread's current stream on `card`."""
        return self.current.queues.get(card) or self.defaults[card]

    def allocate(self, host: Tensor, card: Card) -> Tensor:
        """Put a new CPU tensor on `card`."""
        queue = self.queue(card)
        with self._lock:
            block = Block(card, host, queue, queue.capture.pool if queue.capture else None)
        tensor = disguised(host, card.index)
        storage: Any = tensor.untyped_storage()
        storage.block = block
        self._held[weakref.ref(storage, self._free)] = block
        return tensor

    def submit(self, queue: Queue, launch: Launch) -> bool:
        """Queue `launch`, or record it if the stream is capturing. True if its arithmetic is due now."""
        if queue.capture:
            queue.capture.launches.append(launch)
            return False
        with self._lock:
            for block in (*launch.reads, *launch.writes):
                if not self._ordered(block.written, queue):
                    self.fault(f"{launch.name} uses a tensor that another stream may still be writing")
            for block in launch.writes:
                if not self._ordered(block.read, queue):
                    self.fault(f"{launch.name} writes to a tensor that another stream may still be reading")
            count = queue.after[queue] = queue.after.get(queue, 0) + 1
            for block in launch.reads:
                block.read[queue] = count
            for block in launch.writes:
                block.written, block.read = {queue: count}, {}
            self._launching += self.launch_seconds
            queue.time = max(queue.time, self.now()) + launch.seconds
            queue.card.queued_seconds += launch.seconds
            self.launches[launch.name] += 1
        self.current.latest = queue
        return True

    def once_waited_for(self, landing: Callable[[], None]) -> None:
        """Call `landing` when the host learns that this thread's latest launch has ended."""
        queue = self.current.latest
        queue.landings.append((queue.after[queue], landing))

    def synchronize(self, queue: Queue, cause: str) -> None:
        if queue.capture:
            self.refuse(queue.capture)
        self.wait(queue.point(), cause)

    def wait(self, point: Point, cause: str) -> None:
        """Hold the host until `point`. It counts unless the host already knew that the point had passed."""
        if not self.has_waited(point):
            self.syncs[cause] += 1
        while (left := point.time - self.now()) > 0:
            start = self.stopwatch()
            time.sleep(left)
            if self.current.began is not None:
                self.current.began += self.stopwatch() - start
        self.simulate(self.learn, point)

    def has_waited(self, point: Point) -> bool:
        return self._ordered(point.after, None)

    def learn(self, point: Point) -> None:
        with self._lock:
            for queue, count in point.after.items():
                self._waited[queue] = max(self._waited.get(queue, 0), count)
                while queue.landings and queue.landings[0][0] <= count:
                    queue.landings.popleft()[1]()

    def finish(self) -> None:
        """End all launches. A library may keep a tensor and use it on a later machine."""
        for block in self._held.copy().values():
            block.written, block.read = {}, {}

    def refuse(self, capture: Capture) -> NoReturn:
        capture.voided = True
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    def fault(self, message: str) -> NoReturn:
        """Also noted, since the code that meets it may catch it and carry on."""
        self.faults.append(message)
        raise CardFault(f"CUDA error: {message}")

    def _ordered(self, uses: dict[Queue, int], queue: Queue | None) -> bool:
        """Whether `queue`, or the host, has waited for all of `uses`."""
        for user, count in uses.items():
            if count > (queue.after.get(user, 0) if queue else 0) and count > self._waited.get(user, 0):
                return False
        return True

    def _free(self, storage: weakref.ref[Any]) -> None:
        with self._lock:
            (block := self._held.pop(storage)).free()
            reusable = self._ordered(block.read, block.stream) and self._ordered(block.written, block.stream)
            if not (reusable or block.shared or block.pool):
                self.faults.append("a tensor was freed while a stream other than its own may still use it")
