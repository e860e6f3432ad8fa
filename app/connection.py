"""Limits on a connection that an ASGI application cannot set, and uvicorn does not."""

import asyncio
import json
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from app.http.errors import is_for_gateway
from app.settings import Settings

MAX_HEADER_BYTES = 64 * 1024
MAX_BODY_CHUNKS = 100_000  # each is a call into Python, on the event loop


class Connection(HttpToolsProtocol):
    """Drops a client whose headers never end, whose body has too many chunks, or that has stopped reading."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._settings: Settings = self.app_state["settings"]
        self._header_bytes: int | None = None  # counted only while headers arrive
        self._body_chunks = 0
        self._header_timer: asyncio.TimerHandle | None = None
        self._write_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_headers()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in (self._header_timer, self._write_timer):
            if timer:
                timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self.cycle and self.cycle.response_complete:
            self._expect_headers()  # also bounds the rest of a body that was refused early
        super().data_received(data)
        if self._header_bytes is not None and not self.transport.is_closing():
            self._header_bytes += len(data)
            if self._header_bytes > MAX_HEADER_BYTES:
                self.send_400_response(f"The headers exceed {MAX_HEADER_BYTES:,} bytes.")

    def on_message_begin(self) -> None:
        self._header_bytes = 0
        self._body_chunks = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if self._header_timer:
            self._header_timer.cancel()
        self._header_timer = None
        self._header_bytes = None
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._body_chunks += 1
        if self._body_chunks <= MAX_BODY_CHUNKS:
            super().on_body(body)
        elif not self.transport.is_closing():
            self.send_400_response(f"The body has over {MAX_BODY_CHUNKS:,} chunks; send larger ones.")

    def send_400_response(self, msg: str) -> None:
        self._refuse(HTTPStatus.BAD_REQUEST, msg)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_timer = self.loop.call_later(self._settings.send_timeout_seconds, self._cut_off)

    def resume_writing(self) -> None:
        if self._write_timer:
            self._write_timer.cancel()
        super().resume_writing()

    def _cut_off(self) -> None:
        if record := self.cycle.scope["state"].get("record"):
            record.ending = "stalled"
        self.transport.abort()  # closing would wait for the client to read what is buffered

    def _expect_headers(self) -> None:
        if self._header_timer is None:
            self._header_timer = self.loop.call_later(self._settings.receive_timeout_seconds, self._time_out)

    def _time_out(self) -> None:
        if self._header_bytes is not None and not self.transport.is_closing():
            path = self.url.partition(b"?")[0].decode("latin-1")
            status = HTTPStatus(400 if is_for_gateway(path, self._settings) else 408)
            self._refuse(status, "The headers took over RECEIVE_TIMEOUT_SECONDS to arrive.")
        self.transport.close()

    def _refuse(self, status: HTTPStatus, message: str) -> None:
        body = json.dumps({"detail": {"msg": message}})
        headers = f"connection: close\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
        self.transport.write(f"HTTP/1.1 {status} {status.phrase}\r\n{headers}\r\n\r\n{body}".encode())
        self.transport.close()
