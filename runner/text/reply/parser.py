"""Sort a reply's text into answer, reasoning and tool calls."""

from collections.abc import Sequence
from typing import NamedTuple

from runner.replies import ToolCall
from runner.text.markup import trailing_spaces
from runner.text.reply.format import ReplyFormat, Thinking
from runner.text.reply.thought_calls import ThoughtCalls
from runner.text.scanner import Found, Scanner, Waiting, choices, discard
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


class _Marks:
    """The markup that the parser looks for. In each set of choices, the heads of calls come first."""

    def __init__(self, form: ReplyFormat) -> None:
        self.call_forms: list[CallFormat] = []  # for each head
        all_heads, tagged_heads = [], []
        for call_form in form.calls:
            for head in heads(call_form, call_form.opener):
                self.call_forms.append(call_form)
                all_heads.append(head)
                tagged_heads.append("" if call_form.bare else head)

        thinking = form.thinking or Thinking(opener="", closer="")
        others = (thinking.opener, thinking.closer, thinking.sequel, *form.answer_openers)
        self.at_start = choices(*all_heads, *map(str.strip, others))
        self.thought_opener = len(all_heads)  # its place in `at_start`
        self.thought_closer = len(all_heads) + 1
        self.in_answer = choices(*tagged_heads, form.answer_closer.strip())
        # Under a constraint an empty answer may be meant, so a call in the thought is never made.
        self.calls_in_thought = choices() if form.constrained else choices(*tagged_heads)
        self.in_thought = choices(*([] if form.constrained else tagged_heads), thinking.closer.strip())


class ReplyParser:
    """Parses one choice's text as it streams. Stop strings apply to the answer alone."""

    def __init__(self, form: ReplyFormat, stop: Sequence[str] = (), *, include_stop: bool = False) -> None:
        self._form = form
        self._stops = StopFilter(stop, include=include_stop)
        self._may_stop = True
        self._scanner = Scanner()
        self._calls = CallReader(self._scanner, form.tools)
        self._reasoning = _Trimmed()
        self._answer = _Trimmed()
        self._settled: list[str] = []  # the answer's pieces that have passed the stop strings
        self._at_start = True  # no text has come since the reply's start, or since the latest markup
        self._is_plain = not (form.thinking or form.calls or form.answer_openers or form.answer_closer)
        self._reading = self._read()

    def feed(self, text: str, *, may_stop: bool = True, last: bool = False) -> Parsed:
        """Return what `text` settles. The `last` piece also gives up whatever was held back."""
        if self._is_plain:
            text = self._stops.feed(text, may_stop=may_stop)
            if last:
                text += self._stops.flush()
            return Parsed(text, stop_sequence=self._stops.found)

        self._may_stop = may_stop
        self._scanner.ended = last
        self._scanner.add(text)
        next(self._reading, None)
        if last:
            ends_with_call = self._at_start and self._calls.count > 0
            self._settle(with_spaces=not ends_with_call)
            self._settled.append(self._stops.flush())
        else:
            markup_may_follow = self._at_start or self._form.calls or self._form.answer_closer
            self._settle(with_spaces=not markup_may_follow)

        answer = "".join(self._settled)
        self._settled.clear()
        calls = self._calls.drain()
        if not self._form.parallel_tool_calls:
            calls = [call for call in calls if call.index == 0]
        return Parsed(answer, self._reasoning.drain(), tuple(calls), self._stops.found, self._calls.count > 0)

    def _settle(self, *, with_spaces: bool) -> None:
        text = self._answer.drain(with_spaces=with_spaces)
        self._settled.append(self._stops.feed(text, may_stop=self._may_stop))

    def _read(self) -> Waiting[None]:
        scanner, thinking, marks = self._scanner, self._form.thinking, _Marks(self._form)
        if thinking and thinking.opened:
            yield from scanner.spaces(discard)
            yield from scanner.skip(choices(thinking.opener.strip()))  # some models write it again
            yield from self._thought(thinking, marks)
        while found := (yield from self._answer_until_markup(marks)):
            self._settle(with_spaces=False)
            if self._stops.found is not None:
                return
            if found.choice < len(marks.call_forms):
                yield from self._section(marks.call_forms[found.choice], found)
            else:
                yield from self._other_markup(found, marks)

    def _answer_until_markup(self, marks: _Marks) -> Waiting[Found | None]:
        """Read answer text up to the next markup, which is left unread."""
        if self._at_start:
            yield from self._scanner.spaces(self._answer.add)
            if not (yield from self._scanner.peek()):
                return None
            found = yield from self._scanner.look(marks.at_start)
            if found:
                return found
            self._at_start = False
        return (yield from self._scanner.until(marks.in_answer, self._answer.add))

    def _other_markup(self, found: Found, marks: _Marks) -> Waiting[None]:
        """Read a thought, or pass over a header or a mark around the answer."""
        thinking = self._form.thinking
        opens_thought = self._at_start and found.choice == marks.thought_opener
        declines_thought = self._at_start and found.choice == marks.thought_closer  # an empty one, unopened
        self._answer.spaces = ""
        self._at_start = True
        if not declines_thought:
            self._scanner.take(len(found.text))
        if thinking and (opens_thought or declines_thought):
            yield from self._thought(thinking, marks)
        else:
            yield from self._leading_spaces()

    def _thought(self, thinking: Thinking, marks: _Marks) -> Waiting[None]:
        """Read from after a thought's opener to the start of what follows it."""
        scanner, closer = self._scanner, choices(thinking.closer.strip())
        yield from scanner.spaces(discard)
        found = yield from scanner.until(marks.in_thought, self._reasoning.add)
        held = None
        if found and not closer.begins(found.text):
            held = ThoughtCalls(self._form, marks.calls_in_thought, marks.call_forms, self._reasoning.add)
            yield from scanner.until(closer, held.feed)
        yield from scanner.skip(closer)
        yield from scanner.skip(choices(trailing_spaces(thinking.closer)))
        yield from self._leading_spaces()
        if held:
            ends_reply = not (yield from scanner.peek())
            scanner.add(held.finish(ends_reply=ends_reply))  # read again, as calls after the thought
        self._reasoning.spaces = ""
        yield from scanner.skip(choices(thinking.sequel))

    def _leading_spaces(self) -> Waiting[None]:
        if not self._form.constrained:
            yield from self._scanner.spaces(discard)

    def _section(self, form: CallFormat, head: Found | None) -> Waiting[None]:
        """Read calls for as long as they follow each other. What proves not to be one is text."""
        while head:
            not_a_call = yield from self._calls.read(form, head)
            if not_a_call is not None:
                self._answer.add(not_a_call)
                self._at_start = False
                return
            self._answer.spaces = ""
            self._at_start = True
            self._settled.append(self._stops.flush())
            yield from self._scanner.spaces(self._answer.add)
            head = yield from self._calls.next_head(form)
        if (yield from self._calls.skip_closer(form)):
            self._answer.spaces = ""
