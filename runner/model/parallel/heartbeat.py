"""Notices a rank that has died, frozen or been cut off, even while no step is running.

A collective's timeout cannot: an idle worker is in none, and a step's must allow for the slowest step.
"""

import math
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress

from runner.errors import EngineError

_BEAT_SECONDS = 0.5


class Heartbeat:
    """`beat(peer)` returns once that peer has answered, or raises EngineError if it has gone."""

    def __init__(
        self, peers: Iterable[int], beat: Callable[[int], object], on_silence: Callable[[int], object]
    ) -> None:
        self.longest_silence = math.inf  # seconds, before `on_silence` is called with the peer
        self._beat, self._on_silence = beat, on_silence
        self._silences = dict.fromkeys(peers, 0.0)
        self._stopped = threading.Event()
        self._threads = [threading.Thread(target=self._count_silences, name="llm-ranks", daemon=True)]
        for peer in self._silences:
            self._threads.append(threading.Thread(target=self._keep_beating, args=(peer,), daemon=True))

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stopped.set()

    def join(self) -> None:
        for thread in self._threads:
            thread.join()

    def _keep_beating(self, peer: int) -> None:
        with suppress(EngineError):
            while not self._stopped.wait(_BEAT_SECONDS):
                self._beat(peer)
                self._silences[peer] = 0.0

    def _count_silences(self) -> None:
        """Adds up its own ticks, so that time in which this process was paused does not count."""
        while not self._stopped.wait(_BEAT_SECONDS):
            for peer in self._silences:
                self._silences[peer] += _BEAT_SECONDS
                if self._silences[peer] > self.longest_silence:
                    self._on_silence(peer)
