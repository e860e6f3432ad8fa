"""Read arguments that are written key by key, in tags or as in Python, and write them as JSON."""

import json
from collections.abc import Sequence
from dataclasses import replace

from runner.text.markup import KEY, trailing_spaces
from runner.text.scanner import Found, Scanner, Sink, Waiting, choices, discard
from runner.text.tools.formats import CallFormat, Nesting, Pairs
from runner.text.tools.literals import read_literal
from runner.text.tools.schemas import ArgumentTypes, path_inside, top_keys
from runner.text.tools.value_ends import ValueEnds, key_markup, value_ends
from runner.text.tools.values import as_json

_MAX_DEPTH = 32  # of nested elements; what is deeper is read as text
_END_OF_REPLY = Found(choice=0, text="", name="", key="")  # stands for the call's last tags, left unwritten


class PairReader:
    """Reads one call's arguments. If the reply is cut short, what it wrote is the start of the whole's JSON.

    Each method that reads a value returns the markup that ends it, left unread; None if the reply ends first.
    """

    def __init__(
        self, scanner: Scanner, form: CallFormat, name: str, types: ArgumentTypes, write: Sink
    ) -> None:
        assert form.pairs is not None
        self._scanner = scanner
        self._form = form
        self._pairs: Pairs = form.pairs
        self._name = name
        self._types = types
        self._write = write
        self._key = ""
        self._unseen = top_keys(types)  # the listed keys that have not come yet

    def read(self, first_key: str) -> Waiting[None]:
        """Read from the first value on. With no arguments, `first_key` is empty."""
        self._write("{")
        self._key = first_key
        while self._key:
            self._unseen.discard(self._key)
            self._write(_json_key(self._key))
            for space in trailing_spaces(self._pairs.assign):  # any more belongs to the value
                yield from self._scanner.skip(choices(space))
            end = yield from self._value(self._types.get(self._key, ()))
            if end is None:
                return
            if end.key or self._pairs.last.strip():  # or else it is what follows the call
                self._scanner.take(len(end.text))
            if end.key:
                self._write(", ")
            self._key = end.key
        self._write("}")

    def _value(self, types: Sequence[str]) -> Waiting[Found | None]:
        scanner, pairs = self._scanner, self._pairs
        if pairs.quotes or pairs.padded:
            yield from scanner.spaces(discard)
        if pairs.own_quotes and (yield from scanner.skip(choices(pairs.own_quotes[0]))):
            return (yield from self._quoted(types, pairs.own_quotes[1]))
        if pairs.verbatim:
            opener = choices(pairs.verbatim[0])
            if (yield from scanner.skip(opener)):
                return (yield from self._verbatim(types, pairs.verbatim[1]))
            scanner.drop_if_begun(opener)
        if pairs.nesting and (yield from self._elements(pairs.nesting, self._key, depth=0)):
            return (yield from self._until_end(discard))
        return (yield from self._unquoted(types))

    def _unquoted(self, types: Sequence[str]) -> Waiting[Found | None]:
        """Plain text, or a JSON or Python literal."""
        scanner, pairs = self._scanner, self._pairs
        value = _Value(self._write, pairs, types)
        if pairs.quotes and (yield from scanner.peek()) in ("{", "[", '"', "'"):
            yield from read_literal(scanner, value.add, quotes=pairs.own_quotes or ("'", "'"))
        end = yield from self._until_end(value.add)
        if end:
            value.finish()
        return end

    def _quoted(self, types: Sequence[str], quote: str) -> Waiting[Found | None]:
        """A string in the format's own quotes, which cannot occur inside it."""
        value = self._enclosed_value(types)
        found = yield from self._scanner.until(choices(quote), value.add, drop_begun=True)
        if found is None:
            return None
        value.finish()
        self._scanner.take(len(found.text))
        return (yield from self._until_end(discard))

    def _verbatim(self, types: Sequence[str], quote: str) -> Waiting[Found | None]:
        """A string that may hold its own closing `quote`, as `'it's'` does."""
        value = self._enclosed_value(types)
        end = yield from self._until_end(value.add, quote)
        holds_quote = quote in value.text
        while end and holds_quote and self._is_unexpected(end):  # as in `code='f(a='x', b='y')'`
            value.add(self._scanner.take(1))
            end = yield from self._until_end(value.add, quote)
        if end is None:
            return None
        value.finish()
        if end is _END_OF_REPLY:
            return end
        yield from self._scanner.skip(choices(quote))
        return (yield from self._until_end(discard))

    def _is_unexpected(self, end: Found) -> bool:
        """Whether `end` leads to a key that the tool lacks, or that the call has already given."""
        return bool(end.key and self._types) and end.key not in self._unseen

    def _enclosed_value(self, types: Sequence[str]) -> "_Value":
        """Quotes show that a value is a string, unless its schema allows none."""
        if "string" in types or not types:
            types = ["string"]
        return _Value(self._write, replace(self._pairs, quotes=None, padded=False, escapes=()), types)

    def _elements(self, nesting: Nesting, path: str, depth: int) -> Waiting[bool]:
        """Read the elements of the object or list at `path`, if that is what comes next."""
        scanner, types = self._scanner, self._types.get(path, ())
        if list(types) == ["string"] or depth == _MAX_DEPTH:
            return False
        if types and "string" not in types:
            yield from scanner.spaces(discard)
        opening = choices(nesting.opener + key_markup(self._pairs))
        child = yield from scanner.skip(opening)
        if child is None:
            return False
        is_list = child.key == nesting.item and ("array" in types or "object" not in types)
        self._write("[" if is_list else "{")
        while child:
            if not is_list:
                self._write(_json_key(child.key))
            yield from self._element(nesting, child.key, path_inside(self._types, path, child.key), depth + 1)
            yield from scanner.spaces(discard)
            child = yield from scanner.skip(opening)
            if child:
                self._write(", ")
        scanner.drop_if_begun(opening)
        if (yield from scanner.peek()):
            self._write("]" if is_list else "}")
        return True

    def _element(self, nesting: Nesting, key: str, path: str, depth: int) -> Waiting[None]:
        """Read one element's value, and its closing tag."""
        scanner, closer = self._scanner, choices(nesting.closer.replace(KEY, key).strip())
        if (yield from self._elements(nesting, path, depth)):
            yield from scanner.until(closer, discard, drop_begun=True)
        else:
            value = _Value(self._write, self._pairs, self._types.get(path, ()))
            if (yield from scanner.until(closer, value.add, drop_begun=True)):
                value.finish()
        yield from scanner.skip(closer)

    def _until_end(self, sink: Sink, quote: str = "") -> Waiting[Found | None]:
        ends = self._ends(quote)
        end = yield from self._scanner.until(ends.whole, sink, drop_begun=True)
        if end:
            return end
        dropped = self._scanner.dropped
        has_every_key = bool(self._types) and not self._unseen
        if ends.final.begins(dropped) or (has_every_key and ends.closer.begins(dropped)):
            return _END_OF_REPLY
        return None

    def _ends(self, quote: str) -> ValueEnds:
        names_key = KEY in self._pairs.between + self._pairs.last  # if not, all keys share one pattern
        return value_ends(self._form, self._name, self._key if names_key else "", quote)


class _Value:
    """Turns one value's text into JSON. A string that is written as it is streams; all else waits."""

    def __init__(self, write: Sink, pairs: Pairs, types: Sequence[str]) -> None:
        self._write = write
        self._pairs = pairs
        self._types = types
        self._parts: list[str] = []
        self._streams = list(types) == ["string"] and not (pairs.quotes or pairs.padded or pairs.escapes)
        if self._streams:
            write('"')

    @property
    def text(self) -> str:
        return "".join(self._parts)

    def add(self, text: str) -> None:
        self._parts.append(text)
        if self._streams:
            self._write(json.dumps(text, ensure_ascii=False)[1:-1])

    def finish(self) -> None:
        if self._streams:
            self._write('"')
            return
        text = self.text.rstrip() if self._pairs.padded else self.text
        self._write(as_json(self._pairs.unescape(text), self._types, self._pairs.quotes))


def _json_key(key: str) -> str:
    return json.dumps(key, ensure_ascii=False) + ": "
