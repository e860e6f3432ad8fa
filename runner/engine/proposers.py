"""Speculative decoding: what proposes draft tokens, and prompt lookup (n-grams), which needs no model."""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Protocol

from runner.engine.pacing import Budget
from runner.engine.sequence import Sequence

Drafts = dict[Sequence, tuple[int, ...]]

_NGRAM = 3
_CANDIDATES = 4  # earlier places that are compared
_LONGEST_MATCH = 16
_TOKEN_BYTES = array("i").itemsize
_TOKENS_A_STEP = 8192  # a long prompt is taken in over several steps, so that none stalls


class Proposer(Protocol):
    # Whether it works on a device at present. It then needs each step's tokens before it can propose.
    is_running: bool

    def may_propose(self, budget: Budget) -> bool:
        """False if this step is too full for it. It is then offered nothing."""

    def propose(self, offers: Mapping[Sequence, int], budget: Budget) -> Drafts:
        """Draft tokens for any of a step's streams, each up to the number that it is offered."""

    def record(self, key: int, drafted: int, accepted: int) -> None:
        """Learn how a sequence's last drafts fared."""

    def forget(self, key: int) -> None:
        """That sequence has stopped running."""


class PromptLookups:
    """Proposing costs it nothing, so it fills the rows that a step has to spare."""

    is_running = False

    def __init__(self) -> None:
        self._lookups: dict[int, PromptLookup] = defaultdict(PromptLookup)

    def may_propose(self, budget: Budget) -> bool:
        return budget.drafts > 0

    def propose(self, offers: Mapping[Sequence, int], budget: Budget) -> Drafts:
        drafts, rows = {}, budget.drafts
        for sequence, most in offers.items():
            if not rows:
                break
            tokens = self._lookups[sequence.key].propose(sequence.tokens, min(most, rows))
            if tokens:
                drafts[sequence] = tokens
                rows -= len(tokens)
        return drafts

    def record(self, key: int, drafted: int, accepted: int) -> None:
        self._lookups[key].record(drafted, accepted)

    def forget(self, key: int) -> None:
        self._lookups.pop(key, None)


class PromptLookup:
    """Drafts from an earlier place where one sequence said the same thing.

    It drafts further after a longer match, and wants a longer match after each draft that fails.
    """

    def __init__(self) -> None:
        self._text = bytearray()  # the tokens as bytes, which Python searches quickly with no index
        self._wanted_match = _NGRAM

    def propose(self, tokens: list[int], most: int) -> tuple[int, ...]:
        """Up to `most` tokens to follow `tokens`, of which the last may be a placeholder."""
        placeholders = 1 if tokens[-1] < 0 else 0
        end = len(tokens) - placeholders
        indexed = len(self._text) // _TOKEN_BYTES
        self._text += array("i", tokens[indexed : min(end, indexed + _TOKENS_A_STEP)])
        if end <= _NGRAM:
            return ()
        matches = ((_match_length(tokens, place, end), place) for place in self._places(tokens, end))
        matched, place = max(matches, default=(0, 0))
        if matched < self._wanted_match:
            return ()
        first = place + placeholders
        count = min(most, matched - self._wanted_match + 2, end - first)
        return tuple(tokens[first : first + count])

    def record(self, drafted: int, accepted: int) -> None:
        if accepted == 0:
            self._wanted_match = min(self._wanted_match + 2, _LONGEST_MATCH)
        elif accepted == drafted:
            self._wanted_match = max(self._wanted_match - 1, _NGRAM)

    def _places(self, tokens: list[int], end: int) -> Iterator[int]:
        """The latest positions before `end` that follow the same few tokens as `end` does."""
        ngram = array("i", tokens[end - _NGRAM : end]).tobytes()
        before = (end - 1) * _TOKEN_BYTES
        for _ in range(_CANDIDATES):
            found = self._text.rfind(ngram, 0, before)
            if found < 0:
                return
            before = found + len(ngram) - 1
            if found % _TOKEN_BYTES == 0:  # Otherwise the bytes match across two tokens.
                yield found // _TOKEN_BYTES + _NGRAM


def _match_length(tokens: list[int], place: int, end: int) -> int:
    length = _NGRAM
    while length < min(place, _LONGEST_MATCH) and tokens[place - length - 1] == tokens[end - length - 1]:
        length += 1
    return length
