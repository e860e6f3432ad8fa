"""Request bodies: read under limits of size and time, and decoded as people really send them."""

import asyncio
import codecs
import re
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError
from python_multipart.multipart import Field, File, FormParser, parse_options_header
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from app.charsets import decode_text
from app.http.errors import HUNG_UP, ApiError
from app.http.image_budget import ImageBudget
from app.http.inline_images import parse_with_images
from app.http.json_text import parse_json
from app.http.record import RequestRecord
from app.settings import Settings

Model = TypeVar("Model", bound=BaseModel)
Result = TypeVar("Result")

MULTIPART = "multipart/form-data"
URL_ENCODED = "application/x-www-form-urlencoded"
_PARSED_INLINE = 64 * 1024  # bytes; below this a thread costs more than the parsing
_PARSER_THREAD = ThreadPoolExecutor(1, "parse")  # more would only take the GIL from the engine more often
_REST_SECONDS_A_BYTE = 0.2 / 2**20  # before the next large body, while this one's prompt is prepared
_BYTES_A_VALUE = 64  # about what a small Python object takes
_MAX_FORM_FIELDS = 100
_MAX_BARE_PERCENTS = 65_536
_BARE_PERCENT = re.compile(rb"%(?![0-9A-Fa-f][0-9A-Fa-f])")  # as `curl -d 'prompt=100% sure'` sends
_FORM_START = re.compile(rb"(\xef\xbb\xbf)?[\s&]*+[\w.%+-]++=")
_CHARSETS = ("utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "iso8859-1", "cp1252", "ascii")


@dataclass
class Body:
    data: bytes | bytearray
    content_type: str
    settings: Settings
    receive: Receive
    record: RequestRecord
    limit_name: str = "max_body_bytes"  # the setting that limits its text
    may_hold_images: bool = False  # which come on top of that
    _text_bytes: int = 0  # parsed so far
    _values: int = 0

    @property
    def is_form(self) -> bool:
        if self._media_type == URL_ENCODED:  # `curl -d` labels JSON so too
            return _FORM_START.match(self.data, 0, self._text_limit) is not None
        return self._media_type == MULTIPART

    async def as_json(self, model: type[Model], *, token_ids: bool = False) -> Model:
        """With `token_ids`, the body may hold long lists of numbers."""

        def parse_text(data: bytes | bytearray) -> Any:
            return parse_json(
                self._text(self._measured(data)), "the body", self.settings, token_ids=token_ids
            )

        def decode() -> Any:
            if self.may_hold_images:
                return parse_with_images(self.data, parse_text, self._text_limit)
            return parse_text(self.data)

        return await self._parse(model, decode)

    async def as_form(self, model: type[Model]) -> Model:
        return await self._parse(model, self._form_fields)

    async def _parse(self, model: type[Model], decode: Callable[[], Any]) -> Model:
        def parse() -> Model:
            fields = decode()
            if not isinstance(fields, dict):
                raise ApiError(400, "the body must be a JSON object")
            size = len(self.data) - self.record.image_bytes
            self.record.parsed_bytes = size + _BYTES_A_VALUE * self._values
            try:
                return model.model_validate(fields, context=self.settings)
            except ValidationError as error:
                raise _invalid(error) from None

        if len(self.data) <= _PARSED_INLINE:
            return parse()
        return await self._on_parser_thread(parse)

    async def _on_parser_thread(self, parse: Callable[[], Model]) -> Model:
        parsing = _PARSER_THREAD.submit(parse)
        rest = _PARSER_THREAD.submit(lambda: time.sleep(self._text_bytes * _REST_SECONDS_A_BYTE))
        parsed = asyncio.wrap_future(parsing)
        left = asyncio.create_task(hang_up(self.receive))
        try:
            await asyncio.wait((parsed, left), return_when=asyncio.FIRST_COMPLETED)
        finally:
            left.cancel()
        if parsing.cancel():  # Its client left before its turn.
            rest.cancel()
            raise ApiError(HUNG_UP, "the client hung up")
        return await parsed

    def _measured(self, text: bytes | bytearray) -> bytes:
        """Hold the body's text to its limit, and note what parsing it costs."""
        self._text_bytes += len(text)
        if len(text) > self._text_limit:
            raise _too_large(self.settings, self.limit_name, "the body, apart from its images,")
        self._values = sum(map(text.count, b",[{"))
        return bytes(text)

    @property
    def _text_limit(self) -> int:
        limit: int = getattr(self.settings, self.limit_name)
        return limit

    @property
    def _media_type(self) -> str:
        return self.content_type.partition(";")[0].strip().lower()

    @cached_property
    def _options(self) -> dict[bytes, bytes]:
        return parse_options_header(self.content_type)[1]

    def _text(self, data: bytes) -> str:
        label = self._options.get(b"charset", b"").decode("latin-1") or "UTF-8"
        try:
            charset = codecs.lookup(label).name
            if charset not in _CHARSETS:
                raise LookupError(label)
            return decode_text(data, charset)
        except UnicodeError:
            raise ApiError(400, f"the body is not valid {label:.40} text") from None
        except (LookupError, ValueError):
            raise ApiError(400, f"the charset {label!r:.40} is not supported; send UTF-8") from None

    def _form_fields(self) -> dict[str, str]:
        data = self._measured(self.data)
        try:
            pairs = self._multipart(data) if self._media_type == MULTIPART else _url_encoded(data)
        except ValueError as error:
            raise ApiError(400, f"the form cannot be read: {error!s:.200}") from None
        return {name: self._text(value) for name, value in pairs if value}

    def _multipart(self, data: bytes) -> list[tuple[str, bytes]]:
        pairs: list[tuple[str, bytes]] = []

        def add(name: bytes | None, value: bytes | None) -> None:
            if len(pairs) == _MAX_FORM_FIELDS:
                raise ValueError(f"it has over {_MAX_FORM_FIELDS} fields")
            pairs.append(((name or b"").decode("latin-1"), value or b""))

        def on_field(field: Field) -> None:
            add(field.field_name, field.value)

        def on_file(file: File) -> None:  # as `curl -F prompt=@prompt.txt` sends
            file.file_object.seek(0)
            add(file.field_name, file.file_object.read())

        in_memory: Any = {"MAX_MEMORY_FILE_SIZE": len(data)}
        boundary = self._options.get(b"boundary") or None
        parser = FormParser(MULTIPART, on_field, on_file, boundary=boundary, config=in_memory)
        for start in range(0, len(data), _PARSED_INLINE):  # a search for the boundary holds the GIL
            parser.write(data[start : start + _PARSED_INLINE])
        parser.finalize()
        return pairs


async def read_body(
    request: Request,
    settings: Settings,
    limit_name: str = "max_body_bytes",
    *,
    images: ImageBudget | None = None,
) -> Body:
    """Receive the whole body. This comes before the gate, so a slow upload holds no place.

    With `images`, it may hold MAX_IMAGE_BYTES of those besides.
    """
    record = request.state.record
    text_limit: int = getattr(settings, limit_name)
    limit = text_limit
    too_large = _too_large(settings, limit_name, "the body")
    if images is not None:
        limit += settings.max_image_bytes
        too_large = _too_large(
            settings, "max_image_bytes", f"what the body holds beyond {limit_name.upper()}"
        )
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(settings.receive_timeout_seconds):
            async for piece in request.stream():
                data += piece
                if len(data) > limit:
                    raise too_large
                if images is not None and len(data) > text_limit:
                    images.hold(record, len(data) - text_limit)
    except TimeoutError:
        seconds = settings.receive_timeout_seconds
        message = f"the body took over RECEIVE_TIMEOUT_SECONDS ({seconds:g}) to arrive"
        raise ApiError(408, message, headers={"Connection": "close"}) from None
    except ClientDisconnect:
        raise ApiError(HUNG_UP, "the client hung up") from None
    content_type = request.headers.get("content-type", "")
    return Body(data, content_type, settings, request.receive, record, limit_name, images is not None)


async def hang_up(receive: Receive) -> None:
    """Return once the client has left. Its body must have been read."""
    while (await receive())["type"] != "http.disconnect":
        pass


async def while_connected(receive: Receive, work: Coroutine[Any, Any, Result]) -> Result:
    """Await `work`, and cancel it if the client leaves first."""
    working = asyncio.create_task(work)
    left = asyncio.create_task(hang_up(receive))
    try:
        await asyncio.wait((working, left), return_when=asyncio.FIRST_COMPLETED)
    finally:
        left.cancel()
        if working.cancel():
            await asyncio.wait((working,))
    if working.cancelled():
        raise ApiError(HUNG_UP, "the client hung up")
    return working.result()


def _too_large(settings: Settings, limit_name: str, what: str) -> ApiError:
    limit = f"{limit_name.upper()} ({getattr(settings, limit_name):,} bytes)"
    return ApiError(413, f"{what} exceeds {limit}; send less")


def _url_encoded(data: bytes) -> list[tuple[str, bytes]]:
    data = data.removeprefix(codecs.BOM_UTF8).strip()
    if data.count(b"&") >= _MAX_FORM_FIELDS:
        raise ValueError(f"it has over {_MAX_FORM_FIELDS} fields")
    pairs = (field.partition(b"=") for field in data.split(b"&"))
    return [(_unquote(name).decode("latin-1"), _unquote(value)) for name, _, value in pairs]


def _unquote(value: bytes) -> bytes:
    """Decode %XX as \\xXX, in C. On a large form, `urllib.parse` takes seconds and 200 times its memory."""
    escaped, bare = _BARE_PERCENT.subn(b"%25", value, _MAX_BARE_PERCENTS + 1)
    if bare > _MAX_BARE_PERCENTS:
        raise ValueError(f"a field has over {_MAX_BARE_PERCENTS:,} bare % signs; write each as %25")
    escaped = escaped.replace(b"+", b" ").replace(b"\\", b"%5c").replace(b"%", b"\\x")
    return escaped.decode("unicode_escape").encode("latin-1")


def _invalid(error: ValidationError) -> ApiError:
    first = error.errors(include_input=False, include_url=False)[0]
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part:.40}" for part in first["loc"])
    field = path.removeprefix(".")
    return ApiError(400, f"{field}: {first['msg'].removeprefix('Value error, ')}", field=field)
