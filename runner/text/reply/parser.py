"""Sort a reply's text into answer, reasoning and tool calls."""

from collections.abc import Sequence
from typing import NamedTuple

from runner.replies import ToolCall
from runner.text.markup import NAME
from runner.text.reply.format import ReplyFormat, Thinking
from runner.text.scanner import Found, Scanner, Waiting, choices
from runner.text.stops import StopFilter
from runner.text.tools.calls import CallReader, heads
from runner.text.tools.formats import CallFormat

_HELD_SPACES = 64


class Parsed(NamedTuple):
    """What a piece of text added to each part of the reply."""

    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    stop_sequence: str | None = None  # the stop string that has ended the reply
    called_tools: bool = False  # in the whole reply so far


class _Trimmed:
    """Collects text, but holds back the whitespace at its end: that is dropped if markup follows."""

    def __init__(self) -> None:
        self.spaces = ""
        self._parts: list[str] = []

    def add(self, piece: str) -> None:
        text = self.spaces + piece
        cut = max(len(text.rstrip()), len(text) - _HELD_SPACES)
        self._parts.append(text[:cut])
        self.spaces = text[cut:]

    def drain(self, *, with_spaces: bool = False) -> str:
        parts, self._parts = self._parts, []
        if with_spaces:
            parts.append(self.spaces)
            self.spaces = ""
        return "".join(parts)


class ReplyParser:
    """Parses one choice's text as it streams. Stop strings apply to the answer alone."""

    def __init__(self, form: ReplyFormat, stop: Sequence[str] = (), *, include_stop: bool = False) -> None:
        self._form = form
        self._stops = StopFilter(stop, include=include_stop)
        self._may_stop = True
        self._scanner = Scanner()
        self._calls = CallReader(self._scanner, form.tools)
        self._reasoning, self._answer, self._text = _Trimmed(), _Trimmed(), list[str]()
        self._at_start = True  # no text has come since the reply's start, or since the latest markup
        self._is_plain = not (form.thinking or form.calls or form.answer_openers or form.answer_closer)
        self._reading = self._read()

    def feed(self, text: str, *, may_stop: bool = True, last: bool = False) -> Parsed:
        """Return what `text` settles. The `last` piece also gives up whatever was held back."""
        if self._is_plain:
            text = self._stops.feed(text, may_stop=may_stop) + (self._stops.flush() if last else "")
            return Parsed(text, stop_sequence=self._stops.found)
        self._may_stop, self._scanner.ended = may_stop, last
        self._scanner.add(text)
        next(self._reading, None)
        awaits_markup = self._at_start or self._form.calls or self._form.answer_closer
        self._settle(with_spaces=not (self._at_start and self._calls.count) if last else not awaits_markup)
        answer, self._text = "".join(self._text) + (self._stops.flush() if last else ""), []
        calls = (call for call in self._calls.drain() if self._form.parallel_tool_calls or not call.index)
        return Parsed(answer, self._reasoning.drain(), tuple(calls), self._stops.found, self._calls.count > 0)

    def _settle(self, *, with_spaces: bool) -> None:
        self._text.append(
            self._stops.feed(self._answer.drain(with_spaces=with_spaces), may_stop=self._may_stop)
        )

    def _read(self) -> Waiting[None]:
        scanner, form, thinking = self._scanner, self._form, self._form.thinking
        calls = [(each, head) for each in form.calls for head in heads(each, each.opener)]
        openers = [thinking.opener.strip() if thinking else "", *map(str.strip, form.answer_openers)]
        at_start = choices(*(head for _, head in calls), *openers)
        anywhere = choices(*("" if each.bare else head for each, head in calls), form.answer_closer.strip())
        if thinking and thinking.opened:
            yield from scanner.spaces(len)
            yield from scanner.skip(choices(openers[0]))  # some models write it again
            yield from self._thought(thinking)
        while self._stops.found is None:
            found = None
            if self._at_start:
                yield from scanner.spaces(self._answer.add)
                if not (yield from scanner.peek()):
                    return
                found = yield from scanner.look(at_start)
                self._at_start = found is not None
            if not (found := found or (yield from scanner.until(anywhere, self._answer.add))):
                return
            self._settle(with_spaces=False)
            if self._stops.found is not None:
                return
            if found.choice < len(calls):
                yield from self._section(calls[found.choice][0], found)
                continue
            scanner.take(len(found.text))
            is_thought = self._at_start and found.choice == len(calls)
            self._answer.spaces, self._at_start = "", True
            yield from self._thought(thinking) if thinking and is_thought else self._leading_spaces()

    def _thought(self, thinking: Thinking) -> Waiting[None]:
        yield from self._scanner.spaces(len)
        if found := (yield from self._scanner.until(choices(thinking.closer.strip()), self._reasoning.add)):
            self._scanner.take(len(found.text))
        self._reasoning.spaces = ""
        yield from self._scanner.skip(choices(thinking.closer[len(thinking.closer.rstrip()) :]))
        yield from self._leading_spaces()

    def _leading_spaces(self) -> Waiting[None]:
        if not self._form.constrained:
            yield from self._scanner.spaces(len)

    def _section(self, form: CallFormat, head: Found | None) -> Waiting[None]:
        """Read calls for as long as they follow each other. What proves not to be one is text."""
        scanner = self._scanner
        while head:
            if (text := (yield from self._calls.read(form, head))) is not None:
                self._answer.add(text)
                self._at_start = False
                return
            self._answer.spaces, self._at_start = "", True
            self._text.append(self._stops.flush())
            separator, closer = (
                m.replace(NAME, self._calls.name) for m in (form.separator or "", form.closer)
            )
            yield from scanner.spaces(self._answer.add)
            again = heads(form, separator) if separator.strip() else ()
            head = yield from scanner.look(choices(*again, "{" if form.keys else ""))
            if head is None or not (form.keys or head.name in self._form.tools):
                if (yield from scanner.skip(choices(closer.strip()))):
                    self._answer.spaces = ""
                scanner.drop_if_begun(choices(closer.strip()))
                return
