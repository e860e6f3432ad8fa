"""Put a drain between a stop signal and uvicorn, which would close the port at once."""

import asyncio
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from app.serving.worker import Worker


class Shutdown:
    """Wraps uvicorn's signal handlers, so make it on the event loop once uvicorn has set them."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._loop = asyncio.get_running_loop()
        self._stop_server: dict[int, Callable[[int, FrameType | None], Any]] = {}
        self._drain: asyncio.Task[None] | None = None
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                handler = signal.getsignal(number)
                if callable(handler):
                    self._stop_server[number] = handler
                    signal.signal(number, self._on_signal)

    def begin(self, number: int = signal.SIGTERM) -> None:
        if self._drain is None:
            self._drain = asyncio.create_task(self._worker.drain())
            self._drain.add_done_callback(lambda _: self._stop(number))
        elif number == signal.SIGINT:  # a second Ctrl-C
            self._worker.end_streams()

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        self._loop.call_soon_threadsafe(self.begin, number)

    def _stop(self, number: int) -> None:
        if number in self._stop_server:
            self._stop_server[number](number, None)
