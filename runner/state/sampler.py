"""Draws a context's tokens one at a time, on the caller's thread."""

from collections.abc import Iterable

from torch import Tensor

from runner.request import Recipe
from runner.sampling.grammar_state import GrammarState
from runner.sampling.rules import TokenRules
from runner.sampling.sampler import sample
from runner.sampling.state import Draw, SamplingState


class ContextSampler:
    """One reply's sampling state and its place in the grammar, after the draws in `earlier`."""

    def __init__(self, rules: TokenRules, recipe: Recipe, earlier: Iterable[Draw]) -> None:
        self.end_tokens = rules.end_tokens
        self._state = SamplingState(rules, seed=recipe.seed, index=recipe.index)
        self._grammar = None if rules.grammar is None else GrammarState(rules)
        for draw in earlier:
            self.advance(draw)

    def draw(self, logits: Tensor) -> Draw:
        """From one row of logits. It takes effect only in `advance`."""
        if self._grammar is not None and self._state.lacks_mask:
            self._state.set_grammar_mask(self._grammar.next_mask())
        (outcome,) = sample(logits[None], [self._state])
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def advance(self, draw: Draw) -> None:
        self._state.advance(draw.token, draw.mu)
        if self._grammar is not None:
            self._grammar.advance(draw.token)
