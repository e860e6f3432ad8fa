"""Reads a streamed reply: bytes to server-sent events, and an event to what it says."""

import codecs
import json
import re
from dataclasses import dataclass
from typing import Any

MAX_EVENT_CHARS = 4 * 2**20
_ANSWER_PARTS = ("text", "output_text")
_LINE_END = re.compile(r"\r\n|\r|\n")


class StreamError(Exception):
    """The stream reported a failure, or is not a stream of completions."""


class EventReader:
    """Splits bytes into events as the HTML standard says, wherever the network cuts them."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8-sig")(errors="replace")
        self._line = ""
        self._after_cr = False
        self._data: list[str] = []
        self._data_chars = 0

    def feed(self, piece: bytes) -> list[str]:
        """Return the data of each event that this piece completes."""
        text = self._decoder.decode(piece)
        if not text:
            return []
        ends_crlf = self._after_cr and text[0] == "\n"
        self._after_cr = text[-1] == "\r"
        lines = _LINE_END.split(text[1:] if ends_crlf else text)
        lines[0] = self._line + lines[0]
        self._line = lines.pop()
        events = []
        for line in lines:
            name, _, value = line.partition(":")
            if name == "data":
                self._data.append(value.removeprefix(" "))
                self._data_chars += len(line)
            elif not line and self._data:
                events.append("\n".join(self._data))
                self._data, self._data_chars = [], 0
        if self._data_chars + len(self._line) > MAX_EVENT_CHARS:
            raise StreamError(f"an event is longer than {MAX_EVENT_CHARS:,} characters")
        return events


@dataclass(kw_only=True)
class Event:
    """One event of `/llm` or of OpenAI's two completion routes."""

    text: str = ""
    reasoning: str = ""
    calls_tool: bool = False
    finished: bool = False
    prompt_tokens: int | None = None
    completion_tokens: int | None = None

    @property
    def has_output(self) -> bool:
        return bool(self.text or self.reasoning or self.calls_tool)


def parse_event(data: str) -> Event:
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise StreamError(f"an event is not a JSON object: {data!r:.80}")
    if fields.get("error"):
        raise StreamError(f"the stream reported an error: {error_message(data)}")
    usage = _field(fields, "usage", dict)
    event = Event(
        prompt_tokens=token_count(usage.get("prompt_tokens")),
        completion_tokens=token_count(usage.get("completion_tokens")),
    )
    for choice in _field(fields, "choices", list):
        reason, delta = _field(choice, "finish_reason", str), _field(choice, "delta", dict)
        if reason == "error":
            raise StreamError('the stream ended with finish_reason "error"')
        event.finished |= bool(reason)
        event.text += _field(delta, "content", str) or _field(choice, "text", str)
        event.reasoning += _field(delta, "reasoning_content", str) or _field(delta, "reasoning", str)
        event.calls_tool |= bool(delta.get("tool_calls"))
    return event


def reply_text(reply: dict[str, Any]) -> str:
    """The answer in an unstreamed reply of any generating route; of several choices, the first."""
    choices = _field(reply, "choices", list)
    if choices:
        message = _field(choices[0], "message", dict)
        return str(_field(message, "content", str) or _field(choices[0], "text", str))
    holders = [reply, *_field(reply, "output", list)]  # Anthropic's message, or the Responses API's items
    parts = (part for holder in holders for part in _field(holder, "content", list))
    return "".join(_field(part, "text", str) for part in parts if _field(part, "type", str) in _ANSWER_PARTS)


def error_message(body: str) -> str:
    """The message in an error of OpenAI's, Livepeer's or FastAPI's shape, as one short printable line."""
    try:
        found = json.loads(body)
    except (ValueError, RecursionError):
        found = body
    for name in ("error", "detail", "message", "msg"):
        if isinstance(found, dict):
            found = found.get(name, found)
    message = found if isinstance(found, str) else body
    line = " ".join(message.split())[:300]
    return "".join(filter(str.isprintable, line))


def token_count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 2**53 else None


def _field(parent: object, name: str, kind: type) -> Any:
    """Servers send null for what they lack, so anything of the wrong kind reads as empty."""
    value = parent.get(name) if isinstance(parent, dict) else None
    return value if isinstance(value, kind) else kind()
