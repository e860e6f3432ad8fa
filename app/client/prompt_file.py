"""Reads JSON Lines, a JSON array, or text with one prompt a line, holding little more than one entry."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from app.client.errors import CommandError
from app.client.records import Body

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TEXT_KEYS = ("prompt", "text", "text_input")
_BLOCK_CHARS = 2**16
_VALUE_START = re.compile(r"[^\s,\ufeff\x1a]")  # Joined files keep a byte-order mark at each seam.
_OBJECT_START = re.compile(r"[ \t]*(?=\{)")
_ARRAY_OF_ROWS = re.compile(r'\[[ \t]*\n(?!\s*\{\s*"(role|content)")')  # and not a conversation
_KEY = re.compile(r'[ \t]*"[^"\n]*"[ \t]*:')
_UNDECODED = re.compile("[\ud800-\udfff]")
_ENCODINGS = {  # UTF-32's mark begins with UTF-16's, so it comes first.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class EntryError(Exception):
    """One entry cannot be used. The others may be."""


@dataclass(frozen=True)
class Entry:
    place: str
    value: object  # with a `fault`, the text at fault
    fault: str | None = None

    def fields(self) -> Body:
        """The entry as an object, without nulls, and with its keys in lower case."""
        if self.fault:
            raise EntryError(self.fault)
        if not isinstance(self.value, dict):
            return {"messages" if isinstance(self.value, list) else "prompt": self.value}
        return {name.strip().lower(): value for name, value in self.value.items() if value is not None}

    def request(self) -> Body:
        """Its fields, with the prompt as `messages`."""
        fields = self.fields()
        texts = [fields.pop(key) for key in _TEXT_KEYS if key in fields]
        if "messages" not in fields and texts and isinstance(texts[0], str) and texts[0].strip():
            fields["messages"] = [{"role": "user", "content": texts[0]}]
        if not _is_conversation(fields.get("messages")):
            forms = '{"prompt": "text"} or {"messages": [{"role": ..., "content": ...}]}'
            raise EntryError(f"expected {forms}, not {json.dumps(self.value):.80}")
        limit = fields.pop("max_tokens", "")
        if limit != "":
            fields["max_tokens"] = _max_tokens(limit)
        return fields


def _max_tokens(limit: object) -> int:
    """Spreadsheets export a number as "12" or as 12.0."""
    whole = re.fullmatch(r"\s*([1-9][0-9]{0,8})(\.0*)?\s*", str(limit))
    if not whole:
        raise EntryError(f"max_tokens must be a whole number of 1 or more, not {limit!r:.40}")
    return int(whole[1])


def read_prompts(path: Path) -> list[Body]:
    """Each prompt as `messages`, with `max_tokens` where the file gives it. One bad entry fails them all."""
    prompts: list[Body] = []
    for entry in read_entries(path):
        try:
            request = entry.request()
        except EntryError as error:
            raise CommandError(f"{path}, {entry.place}: {error}") from None
        prompts.append({name: request[name] for name in ("messages", "max_tokens") if name in request})
    return prompts


def read_entries(path: Path) -> Iterator[Entry]:
    """Every entry, good or bad. Raises `CommandError` for what is wrong with the file as a whole."""
    found = False
    try:
        with path.open("rb") as raw:
            start = raw.peek(4)
            encoding = next((name for mark, name in _ENCODINGS.items() if start.startswith(mark)), "utf-8")
            text = _Text(io.TextIOWrapper(raw, encoding, "surrogateescape"))
            opening = re.match(r'[\s\ufeff]*(\[\s*)?\{\s*"', text.held)
            is_json = opening or path.suffix.lower() in _JSON_SUFFIXES
            entries = _json_entries(text) if is_json else _lines(text)
            for entry in entries:
                found = True
                yield entry
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        reason = "is not text, is damaged, or is UTF-16 with no byte-order mark"
        raise CommandError(f"{path} {reason}; save it as UTF-8") from None
    if not found:
        raise CommandError(f"{path} holds no prompts")


class _Text:
    """A window on a file. It always ends at the end of a line."""

    def __init__(self, file: io.TextIOWrapper) -> None:
        self._file = file
        self.held = ""
        self.at = 0  # where its unread part begins
        self.line = 1  # the number of that line in the file
        self.read_more()

    def read_more(self) -> bool:
        """Doubles what is unread, so that a value of any size is parsed only a few times."""
        unread = self.held[self.at :]
        more = self._file.read(max(_BLOCK_CHARS, len(unread))) + self._file.readline()
        if "\0" in more:
            raise UnicodeError
        self.held, self.at = unread + more, 0
        return bool(more)

    def has_more(self) -> bool:
        return self.at < len(self.held) or self.read_more()

    def take(self, end: int) -> str:
        taken, self.at = self.held[self.at : end], end
        self.line += taken.count("\n")
        return taken

    def take_line(self) -> str:
        return self.take(self.held.find("\n", self.at) + 1 or len(self.held))


def _lines(text: _Text) -> Iterator[Entry]:
    while text.has_more():
        place = f"line {text.line}"
        line = text.take_line().lstrip("\ufeff").rstrip("\x1a").strip()
        if line:
            yield Entry(place, line, _encoding_fault(line))


def _json_entries(text: _Text) -> Iterator[Entry]:
    """Values are read one after another, so they may span lines."""
    open_array = None  # the place of a broken array, whose items are being read one by one
    while text.has_more():
        found = _VALUE_START.search(text.held, text.at)
        gap = text.take(found.start() if found else len(text.held))
        if not found:
            continue
        if open_array and found[0] == "]":
            text.take(text.at + 1)
            open_array = None
            continue
        place = f"line {text.line}"
        try:
            value, end = _decode(text)
        except EntryError as error:
            if not open_array and _ARRAY_OF_ROWS.match(text.held, text.at):
                text.take(text.at + 1)
                open_array = place
            else:
                indent = len(gap.rpartition("\n")[2])
                yield Entry(place, _take_broken_value(text, indent), str(error))
        else:
            yield from _entries_in(place, value, source=text.take(end))
    if open_array:
        yield Entry(open_array, "[", "not valid JSON (the array is never closed)")


def _entries_in(place: str, value: object, source: str) -> Iterator[Entry]:
    if fault := _encoding_fault(source):
        yield Entry(place, source, fault)
    elif isinstance(value, list) and value and not _is_conversation(value):
        for number, item in enumerate(value, 1):
            yield Entry(f"{place}, item {number}", item)
    else:
        yield Entry(place, value)


def _decode(text: _Text, skip: int = 0) -> tuple[object, int]:
    """The value that starts `skip` characters on, and its end. It takes nothing. Raises `EntryError`."""
    while True:
        try:
            return json.JSONDecoder(strict=False).raw_decode(text.held, text.at + skip)
        except json.JSONDecodeError as error:
            line = text.line + text.held.count("\n", text.at, error.pos)
            is_cut = error.pos >= len(text.held) or error.msg.startswith("Unterminated")
            if not (is_cut and text.read_more()):
                reason = error.msg.removesuffix(" at")
                raise EntryError(f"not valid JSON ({reason}, at line {line})") from None
        except (ValueError, RecursionError):
            raise EntryError("the JSON is nested too deeply or holds too long a number") from None


def _take_broken_value(text: _Text, indent: int) -> str:
    """Take this line, and those that are laid out as its inside and its end. Returns the first."""
    first = text.take_line().strip()
    inside = re.compile(rf"[ \t]{{{indent}}}[ \t\]}}]")
    goes_on = first.endswith(("{", "[", ",", ":")) or (text.has_more() and _KEY.match(text.held, text.at))
    if goes_on:
        while text.has_more() and inside.match(text.held, text.at) and not _starts_a_row(text):
            text.take_line()
    return first


def _starts_a_row(text: _Text) -> bool:
    opening = _OBJECT_START.match(text.held, text.at)
    if not opening:
        return False
    try:
        value, _ = _decode(text, skip=len(opening[0]))
    except EntryError:
        return False
    fields = Entry("", value).fields()
    is_part_of_a_message = "role" in fields or fields.get("type") in ("text", "input_text")
    return not is_part_of_a_message and any(key in fields for key in (*_TEXT_KEYS, "messages", "body"))


def _encoding_fault(source: str) -> str | None:
    return "not valid UTF-8; save the file as UTF-8" if _UNDECODED.search(source) else None


def _is_conversation(value: object) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(message, dict) and "role" in message for message in value)
