"""Match markup in text that arrives in pieces, with the same result however it is split.

A parser is a generator that yields whenever it needs more text. Every pattern has a bounded length, and
only text that may begin one is looked at again, so parsing is linear in the reply.
"""

import re
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias, TypeVar

from runner.text.markup import ANY, ID, INDEX, KEY, NAME, atoms

T = TypeVar("T")
Waiting: TypeAlias = Generator[None, None, T]  # gives a T, perhaps after waiting for more text
Sink: TypeAlias = Callable[[str], object]

_SPACES = r"\s{0,64}"
_NEVER = "(?!)"
_SLOTS = {
    NAME: r"[\w.:/-]{1,128}",
    KEY: r'(?!/)[^\n<>"=,(){}]{1,128}?',
    ID: r"[\w-]{1,64}",
    INDEX: r"\d{1,6}",
    ANY: r".{0,64}?",
}


def discard(text: str) -> None:
    """A sink for text that is not wanted."""


@dataclass(frozen=True)
class Choices:
    """Pieces of markup to look for at once. Where two begin at one place, the earlier in the list wins."""

    whole: re.Pattern[str]
    begun: re.Pattern[str]  # also matches one that the text's end has cut short

    def begins(self, text: str) -> bool:
        """Whether `text` begins with the whole of one of them."""
        return self.whole.match(text) is not None


@dataclass(frozen=True, slots=True)
class Found:
    choice: int  # its place among the choices
    text: str
    name: str  # what stood in its NAME slot
    key: str  # and in its KEY slot


@lru_cache(maxsize=512)
def choices(*markups: str) -> Choices:
    """Whitespace inside markup may vary; at its ends it must be as given. An empty one never matches."""
    whole, begun = [], []
    for number, markup in enumerate(markups):
        steps = _steps(markup, number) or [_NEVER]
        steps_or_end = [rf"(?:{step}|\Z)" for step in steps]
        whole.append(f"(?P<choice{number}>{''.join(steps)})")
        begun.append(f"(?P<choice{number}>{''.join(steps_or_end)})")
    return Choices(whole=_any_of(whole), begun=_any_of(begun))


def _any_of(patterns: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(patterns) or _NEVER, re.DOTALL)


def _steps(markup: str, number: int) -> list[str]:
    """A pattern for each character, slot and gap of `markup`. The text may end between any two."""
    inner = markup.strip()
    before, after = markup.split(inner) if inner else (markup, "")
    captures = {NAME: f"?P<name{number}>", KEY: f"?P<key{number}>"}  # for the first slot of each kind
    steps = list(map(re.escape, before))
    previous, is_spaced = "", False
    for atom in atoms(inner):
        if atom.isspace():
            is_spaced = True
            continue
        if previous:
            steps += _gap(previous, atom, is_spaced)
        if atom in _SLOTS:
            steps.append(f"({captures.pop(atom, '?:')}{_SLOTS[atom]})")
        else:
            steps += map(re.escape, atom)
        previous, is_spaced = atom, False
    return steps + list(map(re.escape, after))


def _gap(left: str, right: str, is_spaced: bool) -> list[str]:
    """Whitespace is optional, except between words and slots: there it must be as the markup has it."""
    are_words = all(re.match(r"[\w«]", atom) for atom in (left, right))
    if not are_words:
        return [_SPACES]
    return [r"\s", _SPACES] if is_spaced else []


class Scanner:
    """The unread text. A match that more text could change waits for that, or for the reply's end."""

    def __init__(self) -> None:
        self.ended = False
        self.dropped = ""  # the start of markup in which the reply ended, if `until` dropped one
        self._text = ""
        self._at = 0

    def add(self, piece: str) -> None:
        self._text = self._text[self._at :] + piece
        self._at = 0

    def take(self, count: int) -> str:
        self._at += count
        return self._text[self._at - count : self._at]

    def peek(self) -> Waiting[str]:
        """The next character; none at the reply's end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def spaces(self, sink: Sink) -> Waiting[None]:
        while (yield from self.peek()).isspace():
            sink(self.take(1))

    def look(self, wanted: Choices) -> Waiting[Found | None]:
        """Which of them comes next. It is left unread."""
        while not self.ended:
            match = wanted.begun.match(self._text, self._at)
            if match is None or self._is_decided(match, wanted):
                return _found(match)
            yield
        return _found(wanted.whole.match(self._text, self._at))

    def skip(self, wanted: Choices) -> Waiting[Found | None]:
        found = yield from self.look(wanted)
        if found:
            self.take(len(found.text))
        return found

    def until(self, wanted: Choices, sink: Sink, *, drop_begun: bool = False) -> Waiting[Found | None]:
        """Give `sink` the text before the next of them, which is left unread, or before the reply's end.

        With `drop_begun`, it does not get the start of one that the reply's end has cut short.
        """
        while not self.ended:
            match = wanted.begun.search(self._text, self._at)
            self._pass_text_before(match, sink)
            if match and self._is_decided(match, wanted):
                return _found(match)
            yield
        match = wanted.whole.search(self._text, self._at)
        if match:
            self._pass_text_before(match, sink)
            return _found(match)
        self._pass_text_before(wanted.begun.search(self._text, self._at) if drop_begun else None, sink)
        self.dropped = self._take_rest()
        return None

    def drop_if_begun(self, wanted: Choices) -> None:
        """At the reply's end, forget what is only the start of one of them."""
        if self.ended and wanted.begun.fullmatch(self._text, self._at):
            self._take_rest()

    def _take_rest(self) -> str:
        return self.take(len(self._text) - self._at)

    def _pass_text_before(self, match: re.Match[str] | None, sink: Sink) -> None:
        end = match.start() if match else len(self._text)
        if end > self._at:
            sink(self.take(end - self._at))

    def _is_decided(self, match: re.Match[str], wanted: Choices) -> bool:
        """Whether `match`, of `wanted.begun`, is a whole choice that more text cannot change."""
        if match.end() < len(self._text):
            return True
        whole = wanted.whole.match(self._text, match.start())
        if whole is None or whole.regs != match.regs:
            return False
        # The match and its choice's group end here. A third group would be a slot, which could still grow.
        group_ends = [end for _, end in whole.regs]
        return group_ends.count(whole.end()) == 2


def _found(match: re.Match[str] | None) -> Found | None:
    if match is None:
        return None
    number = str(match.lastgroup).removeprefix("choice")
    groups = match.groupdict()
    name = groups.get(f"name{number}") or ""
    key = groups.get(f"key{number}") or ""
    return Found(int(number), match[0], name, key.strip())
