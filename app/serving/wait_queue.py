"""Requests that wait for admission, first come first served, for up to QUEUE_SECONDS."""

import asyncio
import bisect
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from app.http.record import RequestRecord
from app.serving.gate import NoRoomError
from app.settings import Settings

Admitted = TypeVar("Admitted")

_RETRY_SECONDS = 0.05  # the speed promise can find room while no request ends


@dataclass(eq=False)
class _Waiter:
    record: RequestRecord
    try_admit: Callable[[], Any]
    admitted: asyncio.Future[Any]
    obstacle: NoRoomError | None = None  # from its own latest try


class WaitQueue:
    """Used only on the event loop. With QUEUE_SECONDS at 0 it is always empty."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._waiters: list[_Waiter] = []  # by arrival
        self._retry: asyncio.TimerHandle | None = None
        self._closed = False
        self.held_bytes = 0
        self.obstacle: NoRoomError | None = None  # what holds up the front, and so all behind it

    def __len__(self) -> int:
        return len(self._waiters)

    async def admit(self, record: RequestRecord, try_admit: Callable[[], Admitted]) -> Admitted:
        """Call `try_admit` in this request's turn, until it stops raising `NoRoomError` or time is up.

        The caller may be cancelled just after a success, so `try_admit` must leave whatever it acquires
        where the caller's clean-up finds it.
        """
        admitted: asyncio.Future[Admitted] = asyncio.get_running_loop().create_future()
        waiter = _Waiter(record, try_admit, admitted)
        bisect.insort(self._waiters, waiter, key=lambda each: each.record.arrived)
        self.held_bytes += record.parsed_bytes
        try:
            self.advance()
            if not admitted.done():
                await self._wait(waiter)
            return admitted.result()
        finally:
            if not admitted.done():
                self._remove(waiter)
                self.advance()  # the next may need fewer places
            else:
                admitted.exception()  # or asyncio logs one that a cancelled caller never read

    def advance(self) -> None:
        """Admit requests from the front for as long as there is room."""
        self.obstacle = None
        index = 0
        while index < len(self._waiters) and self.obstacle is None:
            waiter = self._waiters[index]
            try:
                waiter.admitted.set_result(waiter.try_admit())
            except NoRoomError as error:
                waiter.obstacle = error
                if error.reason != "slot":  # one that waits for its own slot lets the others pass
                    self.obstacle = error
                index += 1
                continue
            except Exception as error:
                waiter.admitted.set_exception(error)
            self._remove(waiter)
        self._schedule_retry()

    def close(self) -> None:
        """Refuse those that wait, and let no more wait."""
        self._closed = True
        for waiter in list(self._waiters):
            waiter.admitted.set_exception(shutting_down())
            self._remove(waiter)
        self.advance()

    async def _wait(self, waiter: _Waiter) -> None:
        limit, record = self._settings.queue_seconds, waiter.record
        if not limit:
            raise self._refusal(waiter, "set QUEUE_SECONDS to let requests wait their turn")
        if self._closed:
            raise shutting_down()
        self._check_bounds()
        started = time.monotonic()
        try:
            await asyncio.wait([waiter.admitted], timeout=limit - record.gate_seconds)
        finally:
            record.gate_seconds += time.monotonic() - started
        if not waiter.admitted.done():
            raise self._refusal(waiter, f"it has waited for QUEUE_SECONDS ({limit:g})")

    def _check_bounds(self) -> None:
        max_requests, max_bytes = self._settings.max_queued_requests, self._settings.max_queued_bytes
        if len(self._waiters) > max_requests:
            raise NoRoomError("queue", f"the queue is full, at MAX_QUEUED_REQUESTS ({max_requests:,})")
        if self.held_bytes > max_bytes:
            raise NoRoomError("queue", f"the queue would exceed MAX_QUEUED_BYTES ({max_bytes:,})")

    def _refusal(self, waiter: _Waiter, remark: str) -> NoRoomError:
        if waiter.obstacle:
            return NoRoomError(waiter.obstacle.reason, f"{waiter.obstacle}; {remark}")
        assert self.obstacle  # only that keeps a request from being tried
        return NoRoomError(self.obstacle.reason, f"earlier requests are ahead of this one; {remark}")

    def _remove(self, waiter: _Waiter) -> None:
        self._waiters.remove(waiter)
        self.held_bytes -= waiter.record.parsed_bytes

    def _schedule_retry(self) -> None:
        if self._retry:
            self._retry.cancel()
            self._retry = None
        if self._waiters:
            self._retry = asyncio.get_running_loop().call_later(_RETRY_SECONDS, self.advance)


def shutting_down() -> NoRoomError:
    return NoRoomError("draining", "the worker is shutting down")
