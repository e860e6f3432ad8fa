"""A budget for thinking: once it is spent, the reply is made to close its reasoning and answer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple


class Thought(NamedTuple):
    """Where a reply stands before its answer has begun."""

    inside: bool  # False until the opener is complete
    tail: bytes = b""  # the latest text, which may hold the start of a marker
    closing: int = 0  # tokens of the forced ending that are written


@dataclass(frozen=True, kw_only=True)
class ThinkingBudget:
    """Follows the reply's bytes, since a model may spell a marker with any tokens."""

    tokens: int  # of the reply, after which thinking is closed
    opener: bytes
    closer: bytes
    opened: bool  # by the prompt
    ending: tuple[int, ...]  # the tokens that close it
    token_bytes: Callable[[int], bytes]

    def forced(self, thought: Thought, position: int) -> int | None:
        """The token that must come at `position` of the reply, if one must."""
        if thought.inside and position >= self.tokens:
            return self.ending[thought.closing]
        return None

    def after(self, thought: Thought, position: int, token: int) -> Thought | None:
        """None once the answer has begun."""
        if token == self.forced(thought, position):
            closing = thought.closing + 1
            return Thought(inside=True, closing=closing) if closing < len(self.ending) else None
        text = thought.tail + self.token_bytes(token)
        if not thought.inside:
            text = text.lstrip()
            if not text.startswith(self.opener):
                return Thought(inside=False, tail=text) if self.opener.startswith(text) else None
            text = text.removeprefix(self.opener)
        if self.closer in text:
            return None
        return Thought(inside=True, tail=text[-len(self.closer) :], closing=thought.closing)
