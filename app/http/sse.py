"""Server-sent events."""

from typing import Any

from pydantic_core import to_json

MEDIA_TYPE = "text/event-stream"
DONE = b"data: [DONE]\n\n"
PING = b": ping\n\n"  # a comment, which clients skip
PING_SECONDS = 10.0  # of silence, well within the idle timeouts of proxies and clients
HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds tokens back until its buffer fills
]


def event(payload: Any) -> bytes:
    # ASCII, because some clients also end a line at U+2028 or U+0085.
    return b"data: %b\n\n" % to_json(payload, ensure_ascii=True)
