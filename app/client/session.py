"""Sends a request: a streaming one, whose events it times, or a plain one."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import TypeAlias

import aiohttp

from app.client.errors import CommandError
from app.client.events import Event, EventReader, StreamError, error_message, parse_event, token_count
from app.client.records import SECOND, Body, Outcome, Record
from app.client.target import Endpoint, Target

OnResponse: TypeAlias = Callable[[Event], None]

_MAX_ERROR_BYTES = 2**16
_RESPONSES_PER_TOKEN = 32  # generous, since a server may send a character at a time
_SECONDS_TO_CLOSE = 1.0


class UnreachableError(CommandError):
    """No reply came. The message says why."""


@dataclass(frozen=True)
class Answer:
    """An unstreamed reply."""

    status: int
    text: str
    request_id: str | None
    retry_after: float

    @property
    def is_refusal(self) -> bool:
        return _is_refusal(self.status, self.text)


class Client:
    """Talks to one server. Times follow the event loop's clock, which never steps back."""

    def __init__(
        self, session: aiohttp.ClientSession, target: Target, endpoint: Endpoint, model: str
    ) -> None:
        self.target, self.endpoint, self.model = target, endpoint, model
        self._session = session
        self._loop = asyncio.get_running_loop()
        self._epoch = time.time_ns() - round(self._loop.time() * SECOND)

    def now(self) -> int:
        return self._epoch + round(self._loop.time() * SECOND)

    def begin(self, body: Body) -> Record:
        """Start a request's record. The caller keeps it, so that it outlives a cancelled `send`."""
        now = self.now()
        return Record(body=self.endpoint.streaming_request(body, self.model), sent=now, ended=now)

    async def send(self, record: Record, on_response: OnResponse | None = None) -> Record:
        """Fill the record in. A failure of the server or the network is its outcome, not an exception."""
        url = f"{self.target.url}/{self.endpoint.path}"
        try:
            async with (
                asyncio.timeout(self.target.timeout) as deadline,
                self._session.post(url, json=record.body, allow_redirects=False) as response,
            ):
                if response.status == 200:
                    await self._read_stream(response, record, deadline, on_response)
                else:
                    await _read_rejection(response, record)
        except TimeoutError:
            _fail(record, f"timed out: no output for {self.target.timeout:g} s")
        except aiohttp.ClientSSLError as error:
            raise _unreachable(self.target, error) from None  # every other request would fail alike
        except (StreamError, aiohttp.ClientError, OSError) as error:
            _fail(record, error_message(str(error)) or type(error).__name__)
        finally:
            if record.outcome is not Outcome.COMPLETED:
                record.ended = self.now()
        return record

    async def fetch(self, path: str, body: Body | None = None) -> Answer:
        """POST `body`, or GET without one. Raises `TimeoutError` or `UnreachableError`."""
        method = "GET" if body is None else "POST"
        url = self.target.url + path
        async with asyncio.timeout(self.target.timeout):
            try:
                async with self._session.request(method, url, json=body, allow_redirects=False) as response:
                    text = (await response.read()).decode(errors="replace")
            except (aiohttp.ClientError, OSError, UnicodeError) as error:
                raise _unreachable(self.target, error) from None
        wait = response.headers.get("Retry-After", "")
        seconds = max(float(wait), 1) if wait.isdecimal() else 1
        return Answer(response.status, text, response.headers.get("X-Request-Id"), seconds)

    async def _read_stream(
        self,
        response: aiohttp.ClientResponse,
        record: Record,
        deadline: asyncio.Timeout,
        on_response: OnResponse | None,
    ) -> None:
        finished = False
        most_responses = _most_responses(record.body)
        async for data, arrived in _events(response, self.now):
            record.ended = arrived
            if data == "[DONE]":
                record.outcome = Outcome.COMPLETED
                deadline.reschedule(None)
                await _wait_for_close(response)
                return
            event = parse_event(data)
            finished |= event.finished
            if event.completion_tokens is not None:
                record.prompt_tokens, record.completion_tokens = event.prompt_tokens, event.completion_tokens
            if event.has_output:
                record.response_times.append(record.ended)
                record.responses.append(data)
                if len(record.responses) > most_responses:
                    raise StreamError("the server streams on, far past max_tokens")
                deadline.reschedule(self._loop.time() + self.target.timeout)
                if on_response:
                    on_response(event)
        if finished:
            record.outcome = Outcome.COMPLETED
        elif response.content_type == "text/event-stream":
            raise StreamError("the stream ended without its final event")
        else:
            raise StreamError(f"the reply is {response.content_type}, not an event stream")


@asynccontextmanager
async def connect(target: Target, connector: aiohttp.BaseConnector | None = None) -> AsyncIterator[Client]:
    """Open a client, asking the server for whatever the target leaves unsaid."""
    async with aiohttp.ClientSession(
        connector=connector or aiohttp.TCPConnector(limit=0),
        headers={"Authorization": f"Bearer {target.token}"} if target.token else None,
        timeout=aiohttp.ClientTimeout(total=None),
    ) as session:
        model = target.model if target.model is not None else await _first_model(session, target)
        endpoint = target.endpoint or (Endpoint.LLM if model is None else Endpoint.CHAT)
        if model is None and endpoint is not Endpoint.LLM:
            raise CommandError(f"{target.url}/v1/models names no model; pass --model")
        yield Client(session, target, endpoint, model or "")


async def _first_model(session: aiohttp.ClientSession, target: Target) -> str | None:
    url = f"{target.url}/v1/models"
    try:
        async with asyncio.timeout(target.timeout), session.get(url, allow_redirects=False) as response:
            if response.status in (401, 403):
                raise CommandError(f"{url} answered {response.status}; pass the right --auth-token")
            if response.status not in (200, 404, 405):
                raise CommandError(f"{url} answered {response.status}: {await _error_text(response)}")
            with suppress(ValueError, LookupError, TypeError):
                return str((await response.json(content_type=None))["data"][0]["id"])
    except TimeoutError:
        raise CommandError(f"{url} did not answer in {target.timeout:g} s") from None
    except (aiohttp.ClientError, OSError, UnicodeError) as error:
        raise _unreachable(target, error) from None
    return None


def _unreachable(target: Target, error: Exception) -> UnreachableError:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        reason = getattr(error.certificate_error, "verify_message", error.certificate_error)
        cure = "use the name that it was issued for, and if you signed it yourself, set SSL_CERT_FILE to it"
        return UnreachableError(f"the certificate of {target.url} is not trusted ({reason}); {cure}")
    if isinstance(error, aiohttp.ClientSSLError):
        return UnreachableError(f"no TLS connection could be made with {target.url}; does it speak http://?")
    if isinstance(error, aiohttp.ClientConnectorError):
        return UnreachableError(f"cannot reach {target.url}; is the server running? ({error})")
    hint = "; does it speak https://?" if target.url.startswith("http:") else ""
    return UnreachableError(f"{target.url} broke the connection ({error_message(str(error))}){hint}")


def _is_refusal(status: int, message: str) -> bool:
    return status in (429, 503) or (status == 500 and "insufficient capacity" in message)


async def _events(response: aiohttp.ClientResponse, now: Callable[[], int]) -> AsyncIterator[tuple[str, int]]:
    """Each event's data and when it arrived. Those of one read have one time."""
    reader = EventReader()
    while True:
        piece = await response.content.readany()
        arrived = now()
        for data in reader.feed(piece or b"\n\n"):  # Some servers leave out the last blank line.
            if data.strip():
                yield data.strip(), arrived
        if not piece:
            return


async def _wait_for_close(response: aiohttp.ClientResponse) -> None:
    """A server frees a request's place when the reply ends, so the next request must not race that."""
    with suppress(TimeoutError, aiohttp.ClientError):
        async with asyncio.timeout(_SECONDS_TO_CLOSE):
            while await response.content.readany():
                pass


async def _read_rejection(response: aiohttp.ClientResponse, record: Record) -> None:
    message = await _error_text(response)
    record.outcome = Outcome.REFUSED if _is_refusal(response.status, message) else Outcome.ERROR
    record.detail = f"HTTP {response.status}: {message or response.reason}"


async def _error_text(response: aiohttp.ClientResponse) -> str:
    try:
        body = await response.content.readexactly(_MAX_ERROR_BYTES)
    except asyncio.IncompleteReadError as short:
        body = short.partial
    return error_message(body.decode(errors="replace"))


def _most_responses(body: Body) -> float:
    tokens = token_count(body.get("max_completion_tokens")) or token_count(body.get("max_tokens")) or math.inf
    choices = token_count(body.get("n")) or 1
    return tokens * choices * _RESPONSES_PER_TOKEN


def _fail(record: Record, detail: str) -> None:
    record.outcome, record.detail = Outcome.ERROR, detail
