"""The ranks' connection, over Gloo: messages, tensors on the CPU, and a pulse that shows who is alive."""

import json
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NoReturn

import torch
from torch import Tensor, distributed

from runner.engine.loop import settle
from runner.errors import EngineError

dist: Any = distributed  # whose classes depend on how torch was built

FOR_EVER = 10 * 365 * 86400.0  # seconds
START_SECONDS = 600.0  # for the ranks to find each other

_MESSAGES, _TENSORS, _BEATS, _NOTHING = range(4)  # tags
_FRAME_BYTES = 1024  # A message that fits, with its length, takes one transfer.
_BEAT_SECONDS = 0.5
_FAULT = "fault"


class Link:
    """Once any rank is lost, so is the link: every call, and every wait in one, raises EngineError.

    It is not torch's default group, so a process may have several, and its own beside them.
    """

    def __init__(self, store: Any, rank: int, size: int, address: str | None) -> None:
        """It listens at `address`, or else where Gloo would."""
        self.store, self.rank, self.size = store, rank, size
        self.peers = [peer for peer in range(size) if peer != rank]
        self.ended: Future[str | None] = Future()  # why it was lost; None once it is closed
        self.timeout = FOR_EVER  # of a wait for another rank
        self.longest_silence = FOR_EVER  # before a rank counts as lost
        with ThreadPoolExecutor(1) as pool:
            self._group = pool.submit(_gloo_group, store, rank, size, address).result()
        self._silences = dict.fromkeys([0] if rank else self.peers, 0.0)
        self._ending = threading.Event()
        self._threads = [
            threading.Thread(target=self._count_silences, name="llm-ranks", daemon=True),
            *(threading.Thread(target=self._beat, args=(it,), daemon=True) for it in self._silences),
        ]
        for thread in self._threads:
            thread.start()

    def send(self, peer: int, message: bytes) -> None:
        data = bytearray((len(message).to_bytes(8) + message).ljust(_FRAME_BYTES))
        with self._talking_to(peer):
            for part in filter(len, torch.frombuffer(data, dtype=torch.uint8).tensor_split([_FRAME_BYTES])):
                self._group.send([part], peer, _MESSAGES).wait(timedelta(seconds=self.timeout))

    def receive(self, peer: int, timeout: float | None = None) -> bytes:
        def read(count: int) -> bytearray:
            buffer = torch.frombuffer(data := bytearray(count), dtype=torch.uint8)
            self._group.recv([buffer], peer, _MESSAGES).wait(timedelta(seconds=timeout or self.timeout))
            return data

        with self._talking_to(peer):
            data = read(_FRAME_BYTES)
            if (end := 8 + int.from_bytes(data[:8])) > _FRAME_BYTES:
                data += read(end - _FRAME_BYTES)
        return bytes(memoryview(data)[8:end])

    def poll(self, value: Any = None) -> list[Any]:
        """Every rank's `value`, through JSON, once all have come this far."""
        if self.rank:
            self.send(0, json.dumps(value).encode())
            message = self.receive(0)
        else:
            message = b"[%s]" % b",".join([json.dumps(value).encode(), *map(self.receive, self.peers)])
            for peer in self.peers:
                self.send(peer, message)
        return list(json.loads(message))

    def exchange(self, own: Tensor, tag: int = _TENSORS, peers: list[int] | None = None) -> list[Tensor]:
        """Each rank's tensor. Gloo's own collectives pass through a thread, and take three times as long."""
        parts, transfers = {peer: torch.empty_like(own) for peer in peers or self.peers}, []
        for peer in parts:
            with self._talking_to(peer):
                receiving = self._group.recv([parts[peer]], peer, tag)
                transfers += [(peer, receiving), (peer, self._group.send([own], peer, tag))]
        for peer, transfer in transfers:
            with self._talking_to(peer):
                transfer.wait(timedelta(seconds=FOR_EVER if tag == _BEATS else self.timeout))
        return [parts.get(rank, own) for rank in sorted([*parts, self.rank])]

    def give_up(self, reason: str) -> None:
        """Leave, with a reason for rank 0's log."""
        if not self.ended.done():
            with suppress(RuntimeError):
                self.store.compare_set(_FAULT, "", f"on rank {self.rank}, {reason}")
        self.close()

    def lose(self, reason: str) -> NoReturn:
        self._end(reason)
        raise EngineError(self.ended.result() or "the ranks have been stopped")

    def close(self) -> None:
        self._end(None)
        for thread in self._threads:
            thread.join()

    @contextmanager
    def _talking_to(self, peer: int) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            reason = f"rank {peer} {'does not answer' if 'Timed out' in str(error) else 'has stopped'}"
            with suppress(RuntimeError):
                if not (self.rank or self.ended.done()) and self.store.check([_FAULT]):
                    reason = self.store.get(_FAULT).decode()
            self.lose(reason)

    def _end(self, reason: str | None) -> None:
        """Gloo has no call that hangs up, but a wait that times out closes all of a group's connections."""
        settle(self.ended.set_result, reason)
        self._ending.set()
        for peer in self.peers:
            with suppress(RuntimeError):
                self._group.recv([torch.empty(1)], peer, _NOTHING).wait(timedelta(milliseconds=1))

    def _beat(self, peer: int) -> None:
        with suppress(EngineError):
            while not self._ending.wait(_BEAT_SECONDS):
                self.exchange(torch.zeros(1, dtype=torch.uint8, device="cpu"), _BEATS, [peer])
                self._silences[peer] = 0.0

    def _count_silences(self) -> None:
        """Adds up its own ticks, so that time in which this process was paused does not count."""
        while not self._ending.wait(_BEAT_SECONDS):
            for peer in self._silences:
                self._silences[peer] += _BEAT_SECONDS
                if self._silences[peer] > self.longest_silence:
                    self._end(f"rank {peer} does not answer")


def _gloo_group(store: Any, rank: int, size: int, address: str | None) -> Any:
    """On a thread of its own, whose scheduling Gloo's threads inherit.

    Gloo's reader spins while a sender holds their socket's lock. If it took that sender's core when it woke,
    each transfer would last a whole time slice.
    """
    with suppress(AttributeError, OSError):  # Linux only
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    gloo, settings = dist.ProcessGroupGloo, timedelta(seconds=START_SECONDS)
    if address:
        options = gloo._Options()
        options._timeout, options._devices = settings, [gloo.create_device(hostname=address)]
        settings = options
    return gloo(dist.PrefixStore("gloo", store), rank, size, settings)
