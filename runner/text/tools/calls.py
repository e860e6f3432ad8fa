"""Read tool calls as they are written, in any format."""

import json
import secrets
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from runner.replies import ToolCall
from runner.text.markup import ARGUMENTS, NAME
from runner.text.scanner import Choices, Found, Scanner, Waiting, choices, discard
from runner.text.tools.formats import CallFormat
from runner.text.tools.literals import read_literal
from runner.text.tools.pairs import PairReader
from runner.text.tools.schemas import ArgumentTypes
from runner.text.tools.value_ends import key_markup

_USUAL_KEYS = ("arguments", "parameters")  # models mix up what their format calls the arguments


@lru_cache(maxsize=256)
def heads(form: CallFormat, before: str) -> tuple[str, ...]:
    """How a call that follows the markup `before` may begin."""
    if form.keys:
        return ((before + "{").lstrip(),)
    start = (before + form.call.removesuffix(ARGUMENTS)).lstrip()
    if form.pairs is None:
        return (start + "{",)
    with_key = start + form.pairs.first + key_markup(form.pairs)
    without_keys = (start + form.pairs.empty).rstrip()
    return (with_key, without_keys)


class CallReader:
    """A call is announced once it has named a listed tool; its arguments then stream as JSON."""

    def __init__(self, scanner: Scanner, tools: Mapping[str, ArgumentTypes]) -> None:
        self.count = 0
        self._name = ""  # of the latest call
        self._scanner = scanner
        self._tools = tools
        self._deltas: list[tuple[ToolCall, list[str]]] = []  # each with its pieces of arguments

    def drain(self) -> list[ToolCall]:
        """The deltas of the calls that were read since the last time."""
        deltas, self._deltas = self._deltas, []
        return [
            ToolCall(index=call.index, id=call.id, name=call.name, arguments="".join(pieces))
            for call, pieces in deltas
        ]

    def read(self, form: CallFormat, head: Found) -> Waiting[str | None]:
        """Read the call that begins with `head`, which is next. If it is none, return the text it took."""
        if form.keys:
            before = self._take_up_to_brace(head)
            text = yield from self._object(*form.keys, form.call)
            return None if text is None else before + text
        if head.name not in self._tools:
            return self._scanner.take(1)
        self._begin(head.name)
        if form.pairs:
            self._scanner.take(len(head.text))
            reader = PairReader(self._scanner, form, head.name, self._tools[head.name], self._write)
            yield from reader.read(head.key)
        else:
            self._take_up_to_brace(head)
            yield from read_literal(self._scanner, self._write)
        return None

    def next_head(self, form: CallFormat) -> Waiting[Found | None]:
        """After a call, the head of the next one in the same section, left unread."""
        separator = (form.separator or "").replace(NAME, self._name)
        separated = heads(form, separator) if separator.strip() else ()
        head = yield from self._scanner.look(choices(*separated, "{" if form.keys else ""))
        if head and (form.keys or head.name in self._tools):
            return head
        return None

    def skip_closer(self, form: CallFormat) -> Waiting[bool]:
        """Read what closes a section of calls, and say whether all of it was there."""
        closer = choices(form.closer.replace(NAME, self._name).strip())
        found = yield from self._scanner.skip(closer)
        self._scanner.drop_if_begun(closer)
        return found is not None

    def _object(self, name_key: str, arguments_key: str, call: str) -> Waiting[str | None]:
        """Read a call that is one JSON object. If it is none, return its text."""
        scanner = self._scanner
        head = yield from scanner.look(_object_heads(call, arguments_key))
        if head and head.name in self._tools:
            self._begin(head.name)
            self._take_up_to_brace(head)
            yield from read_literal(scanner, self._write)
            yield from read_literal(scanner, discard, is_in_object=True)
            return None

        # Its keys are in another order, or its arguments are absent or quoted, so it cannot stream.
        parts: list[str] = []
        yield from read_literal(scanner, parts.append)
        text = "".join(parts)
        try:
            name, arguments = _name_and_arguments(text, name_key, arguments_key)
        except (ValueError, RecursionError):
            return text
        if name not in self._tools:
            return text
        self._begin(name)
        self._write(arguments)
        return None

    def _take_up_to_brace(self, head: Found) -> str:
        return self._scanner.take(len(head.text) - 1)

    def _begin(self, name: str) -> None:
        self._deltas.append((ToolCall(index=self.count, id=f"call_{secrets.token_hex(12)}", name=name), []))
        self.count += 1
        self._name = name

    def _write(self, text: str) -> None:
        if not self._deltas:
            self._deltas.append((ToolCall(index=self.count - 1), []))
        _, pieces = self._deltas[-1]
        pieces.append(text)


def _name_and_arguments(text: str, name_key: str, arguments_key: str) -> tuple[str, str]:
    """The function that the JSON object `text` names, and its arguments as JSON."""
    call = json.loads(text)
    given = (call[key] for key in (arguments_key, *_USUAL_KEYS) if call.get(key))
    arguments: Any = next(given, {})
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(call.get(name_key), str) or not isinstance(arguments, dict):
        raise ValueError("not a call")
    return call[name_key], json.dumps(arguments, allow_nan=False)


@lru_cache(maxsize=64)
def _object_heads(call: str, arguments_key: str) -> Choices:
    start = call.partition(ARGUMENTS)[0] + "{"
    return choices(
        *(start.replace(f'"{arguments_key}"', f'"{key}"') for key in (arguments_key, *_USUAL_KEYS))
    )
