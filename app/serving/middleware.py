"""What surrounds every request: an id, one log line, a count by outcome, and a last resort for errors."""

import logging
import re
import uuid
from urllib.parse import quote

from fastapi import Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.http.auth import SESSION_HEADER
from app.http.errors import HUNG_UP, error_response
from app.http.record import RequestRecord
from app.serving.worker import Worker

logger = logging.getLogger("app.requests")

_SAFE_ID = re.compile(r"[\w.:/+=-]{1,128}", re.ASCII)
_POLLED = {"/health", "/ready", "/metrics", "/capacity", "/status", "/hardware/stats"}


class RequestMiddleware:
    """Plain ASGI, since Starlette's `BaseHTTPMiddleware` hides a client's disconnection."""

    def __init__(self, app: ASGIApp, worker: Worker) -> None:
        self._app = app
        self._worker = worker

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        scope["path"] = scope["path"].rstrip("/") or "/"  # orchestrators follow no redirects
        headers = Headers(scope=scope)
        is_session = SESSION_HEADER in headers
        given_id = headers.get("x-request-id", "")
        record = RequestRecord(given_id if _SAFE_ID.fullmatch(given_id) else uuid.uuid4().hex)
        scope.setdefault("state", {})["record"] = record

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", record.id.encode())]
            await send(message)

        self._worker.sessions += is_session
        try:
            await self._app(scope, receive, send_with_id)
        except Exception as error:
            record.ending = "failed"
            if record.status != HUNG_UP:
                raise  # the reply has begun; uvicorn breaks the connection
            response = await error_response(Request(scope), error)
            await response(scope, receive, send_with_id)
        finally:
            self._worker.sessions -= is_session
            self._worker.image_budget.release(record)
            self._report(scope, record)

    def _report(self, scope: Scope, record: RequestRecord) -> None:
        route = getattr(scope.get("route"), "path", "other")  # never the raw path: labels must be few
        metrics = self._worker.metrics
        if route not in _POLLED:
            metrics.requests.labels(route, record.outcome).inc()
        if record.refusal:
            metrics.refusals.labels(record.refusal).inc()
        if record.gate_seconds:
            metrics.gate_seconds.observe(record.gate_seconds)
        level = logging.DEBUG if route in _POLLED else logging.INFO
        if logger.isEnabledFor(level):
            fields = {"request_id": record.id, "method": scope["method"], "path": quote(scope["path"][:200])}
            logger.log(level, "request", extra={"fields": fields | record.fields()})
