"""Parse a body that is mostly images. Their base64 is set aside, so only the text is measured and parsed.

Text costs far more than base64 at every later step, so the room for images must never become room for text.
"""

import re
import secrets
from collections.abc import Callable, Iterator
from typing import Any

from pydantic_core import from_json

from app.http.errors import ApiError

Span = tuple[int, int]  # a JSON string's place in the body, with its quotes

_IMAGE_TYPES = ("image", "image_url", "input_image")
_KEYS = ("url", "image_url", "image", "data")
_LEAST_BYTES = 4096  # A smaller image counts as text, which keeps the spans few.
_LONG_VALUE = re.compile(rb'"(?:%b)"\s{0,9}:\s{0,9}(?="[^"]{%d})' % ("|".join(_KEYS).encode(), _LEAST_BYTES))


def is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _IMAGE_TYPES


def parse_with_images(data: bytes | bytearray, parse: Callable[[bytes], Any], max_text_bytes: int) -> Any:
    """`parse` is given the body without its images. It must refuse more than `max_text_bytes`."""
    salt = secrets.token_hex(8)
    spans = {f"{salt}{start}": (start, end) for start, end in _long_values(data, max_text_bytes)}
    fields = parse(_with_names(data, spans, max_text_bytes))
    places = _places_of(spans, fields)
    if len(places) < len(spans):  # Some only looked like images.
        names = {holder[key] for holder, key in places}
        spans = {name: span for name, span in spans.items() if name in names}
        fields = parse(_with_names(data, spans, max_text_bytes))
        places = _places_of(spans, fields)
    for holder, key in places:
        holder[key] = _string(data, spans[holder[key]])
    return fields


def _long_values(data: bytes | bytearray, max_text_bytes: int) -> Iterator[Span]:
    """The long strings under the keys that images have. It looks no further than the text may go."""
    position, text_left = 0, max_text_bytes
    while key := _LONG_VALUE.search(data, position, position + text_left + _LEAST_BYTES):
        start = key.end()
        end = data.find(b'"', start + 1) + 1
        if end == 0:
            return
        if data[end - 2 : end] == b'\\"':  # The string goes on, and no base64 has a quote.
            text_left -= end - position
        else:
            text_left -= start - position
            yield start, end
        position = end


def _with_names(data: bytes | bytearray, spans: dict[str, Span], max_text_bytes: int) -> bytes:
    """The body with each span's name in its place. It is cut off just past the limit."""
    text, position = bytearray(), 0
    for name, (start, end) in spans.items():
        text += data[position : min(start, position + max_text_bytes + 1 - len(text))]
        if len(text) > max_text_bytes:
            return bytes(text)
        text += f'"{name}"'.encode()
        position = end
    text += data[position : position + max_text_bytes + 1 - len(text)]
    return bytes(text)


def _places_of(spans: dict[str, Span], fields: Any) -> list[tuple[dict[str, Any], str]]:
    """Each object and key where an image part holds the name of a span."""
    if not spans or not isinstance(fields, dict):
        return []
    contents = [message.get("content") for message in _objects(fields.get("messages"))]
    for item in _objects(fields.get("input")):
        contents += [item.get("content"), item.get("output")]
    places = []
    for part in _image_parts(contents):
        for holder in _objects([part, part.get("image_url"), part.get("source")]):
            places += [(holder, key) for key in _KEYS if isinstance(holder.get(key), str)]
    return [(holder, key) for holder, key in places if holder[key] in spans]


def _image_parts(contents: list[Any]) -> Iterator[dict[str, Any]]:
    """Anthropic's tool results and documents have contents of their own."""
    while contents:
        for part in _objects(contents.pop()):
            if is_image(part):
                yield part
            else:
                contents += [holder.get("content") for holder in _objects([part, part.get("source")])]


def _objects(values: Any) -> list[dict[str, Any]]:
    return [value for value in values if isinstance(value, dict)] if isinstance(values, list) else []


def _string(data: bytes | bytearray, span: Span) -> str:
    start, end = span
    try:
        text: str = from_json(data[start:end])
    except ValueError as error:
        raise ApiError(400, f"an image in the body is not a valid JSON string: {error}") from None
    # With one emoji, all of it would take four times the memory. This little is refused for the same cause.
    return text if text.isascii() else text[:256] + "…"
