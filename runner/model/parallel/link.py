"""The ranks' connection over Gloo, for messages and for tensors on the CPU.

It is built on Gloo's send and receive. Gloo's own collectives pass through a thread: with them a step's
messages take three times as long, and an all-reduce twice as long.
"""

import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NoReturn

import torch
from torch import Tensor, distributed

from runner.engine.loop import settle
from runner.errors import EngineError
from runner.model.parallel import messages
from runner.model.parallel.heartbeat import Heartbeat

dist: Any = distributed  # whose classes depend on how torch was built

FOR_EVER = 10 * 365 * 86400.0  # seconds
START_SECONDS = 600.0  # for the ranks to find each other

_MESSAGES, _TENSORS, _BEATS, _NOTHING = range(4)  # tags
_LENGTH_BYTES = 8
_FRAME_BYTES = 1024  # A message that fits, with its length, takes one transfer.
_FAULT_KEY = "fault"


class Link:
    """Once any rank is lost, so is the link: every call, and every wait in one, raises EngineError.

    It is not torch's default process group, so a process may have several, and its own beside them.
    """

    def __init__(self, store: Any, rank: int, size: int, address: str | None) -> None:
        """It listens at `address`, or else where Gloo would."""
        self.store, self.rank, self.size = store, rank, size
        self.peers = [peer for peer in range(size) if peer != rank]
        self.ended: Future[str | None] = Future()  # why it was lost; None once it is closed
        self.timeout = FOR_EVER  # of a wait for another rank
        with ThreadPoolExecutor(1) as pool:
            self._group = pool.submit(_gloo_group, store, rank, size, address).result()
        watched = self.peers if rank == 0 else [0]
        self.heartbeat = Heartbeat(
            watched, self._beat, lambda peer: self._end(f"rank {peer} does not answer")
        )
        self.heartbeat.start()

    def send(self, peer: int, message: bytes) -> None:
        framed = len(message).to_bytes(_LENGTH_BYTES) + message
        data = torch.frombuffer(bytearray(framed.ljust(_FRAME_BYTES)), dtype=torch.uint8)
        with self._talking_to(peer):
            for part in data.tensor_split([_FRAME_BYTES]):
                if len(part):
                    self._group.send([part], peer, _MESSAGES).wait(timedelta(seconds=self.timeout))

    def receive(self, peer: int, timeout: float | None = None) -> bytes:
        data = self._read(peer, _FRAME_BYTES, timeout or self.timeout)
        end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES])
        if end > _FRAME_BYTES:
            data += self._read(peer, end - _FRAME_BYTES, timeout or self.timeout)
        return bytes(memoryview(data)[_LENGTH_BYTES:end])

    def broadcast_object(self, value: object) -> None:
        """The other ranks call `receive_object`."""
        message = messages.dumps(value)
        for peer in self.peers:
            self.send(peer, message)

    def receive_object(self, peer: int, timeout: float | None = None) -> Any:
        return messages.loads(self.receive(peer, timeout))

    def all_gather_object(self, value: object) -> list[Any]:
        """Every rank's `value`, once all have come this far."""
        if self.rank:
            self.send(0, messages.dumps(value))
            return list(self.receive_object(0))
        values = [value, *map(self.receive_object, self.peers)]
        self.broadcast_object(values)
        return values

    def barrier(self) -> None:
        self.all_gather_object(None)

    def all_gather(self, own: Tensor) -> list[Tensor]:
        """Every rank's tensor, in the ranks' order."""
        parts = self._exchange(own, self.peers, _TENSORS, self.timeout)
        parts.insert(self.rank, own)
        return parts

    def give_up(self, reason: str) -> None:
        """Leave, with a reason for rank 0's log."""
        if not self.ended.done():
            with suppress(RuntimeError):
                self.store.compare_set(_FAULT_KEY, "", f"on rank {self.rank}, {reason}")
        self.close()

    def lose(self, reason: str) -> NoReturn:
        self._end(reason)
        raise EngineError(self.ended.result() or "the ranks have been stopped")

    def close(self) -> None:
        self._end(None)
        self.heartbeat.join()

    def _read(self, peer: int, count: int, timeout: float) -> bytearray:
        data = bytearray(count)
        with self._talking_to(peer):
            receiving = self._group.recv([torch.frombuffer(data, dtype=torch.uint8)], peer, _MESSAGES)
            receiving.wait(timedelta(seconds=timeout))
        return data

    def _exchange(self, own: Tensor, peers: list[int], tag: int, timeout: float) -> list[Tensor]:
        """Send `own` to each of `peers`, and return theirs."""
        received = [torch.empty_like(own) for _ in peers]
        transfers = []
        for peer, target in zip(peers, received, strict=True):
            with self._talking_to(peer):
                transfers.append((peer, self._group.recv([target], peer, tag)))
                transfers.append((peer, self._group.send([own], peer, tag)))
        for peer, transfer in transfers:
            with self._talking_to(peer):
                transfer.wait(timedelta(seconds=timeout))
        return received

    def _beat(self, peer: int) -> None:
        self._exchange(torch.zeros(1, dtype=torch.uint8, device="cpu"), [peer], _BEATS, FOR_EVER)

    @contextmanager
    def _talking_to(self, peer: int) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            symptom = "does not answer" if "Timed out" in str(error) else "has stopped"
            self.lose(self._reason_left() or f"rank {peer} {symptom}")

    def _reason_left(self) -> str | None:
        """By a rank that gave up. Only rank 0 asks, since the store may have gone with it."""
        if self.rank or self.ended.done():
            return None
        with suppress(RuntimeError):
            if self.store.check([_FAULT_KEY]):
                return str(self.store.get(_FAULT_KEY).decode())
        return None

    def _end(self, reason: str | None) -> None:
        """Gloo has no call that hangs up, but a wait that times out closes all of a group's connections."""
        settle(self.ended.set_result, reason)
        self.heartbeat.stop()
        for peer in self.peers:
            with suppress(RuntimeError):
                self._group.recv([torch.empty(1)], peer, _NOTHING).wait(timedelta(milliseconds=1))


def _gloo_group(store: Any, rank: int, size: int, address: str | None) -> Any:
    """Call it on a thread of its own, whose scheduling Gloo's threads inherit.

    Gloo's reader spins while a sender holds their socket's lock. If it took that sender's core when it woke,
    each transfer would last a whole time slice.
    """
    with suppress(AttributeError, OSError):  # Linux only
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    store, timeout = dist.PrefixStore("gloo", store), timedelta(seconds=START_SECONDS)
    if not address:
        return dist.ProcessGroupGloo(store, rank, size, timeout)
    options = dist.ProcessGroupGloo._Options()
    options._timeout = timeout
    options._devices = [dist.ProcessGroupGloo.create_device(hostname=address)]
    return dist.ProcessGroupGloo(store, rank, size, options)
