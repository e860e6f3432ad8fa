"""Errors as clients see them: Anthropic's or OpenAI's shape under /v1, and Livepeer's everywhere else."""

import logging
import math
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Literal

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from app.http import sse
from app.settings import Settings
from runner import GenerationError, InvalidRequestError, RunnerError

logger = logging.getLogger(__name__)

HUNG_UP = 499  # nginx's status for a client that left; it reaches only the log
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {500: "api_error", 503: "overloaded_error"}
_MEANINGS = {
    400: "The request is invalid or past a limit. The message names the field.",
    401: "The bearer token is missing or wrong.",
    403: "This needs ADMIN_TOKEN.",
    404: "There is no such model.",
    408: "The body did not arrive within RECEIVE_TIMEOUT_SECONDS.",
    413: "The body is too large.",
    500: "The worker failed; or it is full, and OVERLOAD_STATUS is 500.",
    503: "The worker cannot take this now. Try again after Retry-After seconds.",
    507: "The disk is full.",
}


class ErrorMessage(BaseModel):
    msg: str


class HTTPError(BaseModel):
    detail: ErrorMessage


class OpenAIErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAIError(BaseModel):
    error: OpenAIErrorDetail


class AnthropicErrorDetail(BaseModel):
    type: str
    message: str


class AnthropicError(BaseModel):
    type: Literal["error"]
    error: AnthropicErrorDetail


class ApiError(Exception):
    """A reply other than 200. Its message is written for the client."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        field: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.field = field
        self.code = code
        self.headers = headers

    def openai_body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _OPENAI_TYPES.get(self.status, usual)
        return {"error": {"message": str(self), "type": kind, "param": self.field, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}


class RefusedError(ApiError):
    """The gate has no place for a request now. `reason` labels the refusal in the metrics."""

    def __init__(self, status: int, reason: str, detail: str, retry_after: float = 1.0) -> None:
        # An orchestrator looks for these two words, and then retries elsewhere without a penalty.
        message = f"insufficient capacity: {detail}"
        headers = {"Retry-After": str(max(1, math.ceil(min(retry_after, 30))))}
        super().__init__(status, message, code="insufficient_capacity", headers=headers)
        self.reason = reason


def as_api_error(error: Exception) -> ApiError:
    """What a client may know of `error`. One that nobody foresaw is logged, and its text withheld."""
    match error:
        case ApiError():
            return error
        case InvalidRequestError(code="model_not_found"):  # An adapter was unloaded while the request waited.
            return ApiError(404, f"model: {error}", field="model", code=error.code)
        case InvalidRequestError():
            return ApiError(400, str(error), field=error.field, code=error.code)
        case GenerationError():
            return ApiError(500, str(error))
        case RequestValidationError():
            first = error.errors()[0]
            return ApiError(400, f"{first['loc'][-1]}: {first['msg']}", field=str(first["loc"][-1]))
        case HTTPException():
            return ApiError(error.status_code, error.detail, headers=error.headers)
    logger.error("Unexpected failure in a request", exc_info=error)
    return ApiError(500, "internal error; the worker's log has the details")


def is_for_gateway(path: str, settings: Settings) -> bool:
    return settings.serves_gateway and path.rstrip("/") == "/llm"


def _for_gateway(error: ApiError, settings: Settings) -> ApiError:
    """A gateway takes any status but 400, 401 and 500 for an empty success, and pays for it."""
    headers = dict(error.headers or {})
    if isinstance(error, RefusedError):
        status: int = settings.overload_status
    elif error.status in (401, 403):
        status = 401
        headers["WWW-Authenticate"] = "Bearer"
    else:
        status = 400 if error.status < 500 else 500
    return ApiError(status, str(error), headers=headers)


def _no_such_route(app: FastAPI) -> ApiError:
    routes = [
        f"{method.upper()} {path}"
        for path, methods in sorted(app.openapi()["paths"].items())
        if path.startswith("/v1/")
        for method in methods
    ]
    return ApiError(404, f"there is no such route; under /v1 this worker has {', '.join(routes)}")


def stream_errors(request: Request, as_events: Callable[[ApiError], Awaitable[bytes | None]]) -> None:
    """For a client that would misread a 400: answer 200 instead, wherever `as_events` gives a stream."""
    request.state.error_as_events = as_events


async def error_response(request: Request, cause: Exception) -> Response:
    error = as_api_error(cause)
    record = request.state.record
    record.field_at_fault = error.field
    if isinstance(error, RefusedError):
        record.refusal = error.reason

    as_events = getattr(request.state, "error_as_events", None)
    events = await as_events(error) if as_events else None
    if events:
        record.ending = "invalid"
        return Response(events, media_type=sse.MEDIA_TYPE)

    settings = request.app.state.worker.settings
    if is_for_gateway(request.url.path, settings):
        error = _for_gateway(error, settings)
    path = request.url.path + "/"
    if path.startswith("/v1/") and isinstance(cause, HTTPException) and error.status == 404:
        error = _no_such_route(request.app)
    return JSONResponse(_error_body(error, path), error.status, error.headers)


def _error_body(error: ApiError, path: str) -> dict[str, Any]:
    if path.startswith("/v1/messages/"):
        return error.anthropic_body()
    if path.startswith(("/v1/", "/v2/", "/rerank/")):
        return error.openai_body()
    return {"detail": {"msg": str(error)}}


def handle_errors(app: FastAPI) -> None:
    for kind in (ApiError, RunnerError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, error_response)


def documented(*statuses: int, shape: type[BaseModel] = HTTPError) -> dict[int | str, dict[str, Any]]:
    """A route's error replies, for the OpenAPI file."""
    return {status: {"model": shape, "description": _MEANINGS[status]} for status in statuses}
