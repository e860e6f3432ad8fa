"""Follows one sequence through its grammar. That can be slow, so it is never done on the engine's thread."""

from collections.abc import Iterable

from runner.sampling.grammar import GrammarMatcher
from runner.sampling.rules import Mask, TokenRules
from runner.sampling.state import Draw


class GrammarState:
    """For rules that have a grammar. All the work is left to `next_mask`."""

    def __init__(self, rules: TokenRules, earlier: Iterable[Draw] = ()) -> None:
        assert rules.grammar is not None
        assert rules.end_mask is not None
        self._grammar = rules.grammar
        self._end_mask = rules.end_mask
        self._min_tokens = rules.params.min_tokens
        self._matcher: GrammarMatcher | None = None
        self._unconsumed = [draw.token for draw in earlier]
        self._length = len(self._unconsumed)

    def advance(self, token: int) -> None:
        self._unconsumed.append(token)
        self._length += 1

    def next_mask(self) -> Mask:
        """The tokens that may come next. Raises GenerationError if the grammar cannot go on."""
        if self._matcher is None:
            self._matcher = self._grammar.start()
        tokens, self._unconsumed = self._unconsumed, []
        for token in tokens:
            self._matcher.consume(token)
        mask = self._matcher.mask()[: len(self._end_mask)] & ~self._end_mask
        # A grammar with nothing left to say ends the reply, whatever min_tokens asks.
        is_too_early = self._length < self._min_tokens and mask.any()
        if self._matcher.may_end() and not is_too_early:
            mask |= self._end_mask
        return mask
