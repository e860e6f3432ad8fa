"""What one sequence remembers between draws."""

import hashlib
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from runner.params import SamplingParams
from runner.replies import TokenLogprob
from runner.sampling.grammar import Grammar, GrammarMatcher
from runner.sampling.penalties import Penalties

_GREEDY_BELOW = 1e-5  # dividing by a smaller temperature overflows float32


@dataclass(frozen=True, slots=True)
class Draw:
    """A chosen token. It takes effect only when it is passed to `SamplingState.advance`."""

    token: int
    mu: float | None = None  # mirostat's μ after this token
    logprob: TokenLogprob | None = None


class SamplingState:
    """One sequence's settings, penalty history, grammar position and mirostat μ.

    It holds no generator: a draw's randomness is a function of seed, choice index and position, so
    replaying the tokens through `advance` restores everything.
    """

    def __init__(
        self,
        params: SamplingParams,
        *,
        seed: int,
        index: int,
        prompt: Sequence[int],
        end_tokens: frozenset[int],
        token_limit: int,
        grammar: Grammar | None,
    ) -> None:
        self.params = params
        self.token_limit = token_limit  # ids from here up are padding
        self.greedy = params.temperature < _GREEDY_BELOW
        self.penalties = Penalties(params, prompt, token_limit)
        self.mu: float | None = 2.0 * params.mirostat_tau if params.mirostat else None
        self.generated = 0
        self._seed = seed % 2**64
        self._index = index
        self._end_tokens = end_tokens
        self._grammar = grammar

    def advance(self, token: int, mu: float | None = None) -> None:
        """Commit a drawn token."""
        if self._matcher is not None and token not in self._end_tokens:
            self._matcher.consume(token)
        self.penalties.record(token)
        self.generated += 1
        if mu is not None:
            self.mu = mu

    def noise(self, count: int) -> NDArray[np.float32]:
        """The next draw's random numbers: exponentially distributed, and never zero."""
        stream = hashlib.shake_128(struct.pack("<3Q", self._seed, self._index, self.generated))
        uniform = (np.frombuffer(stream.digest(4 * count), "<u4") + 0.5) * 2.0**-32
        return np.asarray(-np.log(uniform), np.float32)

    def allowed(self) -> NDArray[np.uint8] | None:
        """A bit for each token below the limit, lowest bit first; None when any of them may come next."""
        too_early = self.generated < self.params.min_tokens
        size = -(-self.token_limit // 8)
        if self._matcher is None:
            return self._mark_ends(np.full(size, 255, np.uint8), allow=False) if too_early else None
        mask = self._mark_ends(self._matcher.mask()[:size], allow=False)
        # A grammar with nothing left to say ends the reply, whatever min_tokens asks.
        if self._matcher.may_end() and not (too_early and mask.any()):
            self._mark_ends(mask, allow=True)
        return mask

    def _mark_ends(self, mask: NDArray[np.uint8], *, allow: bool) -> NDArray[np.uint8]:
        for token in self._end_tokens:
            if token < self.token_limit:
                byte, bit = token // 8, 1 << token % 8
                mask[byte] = mask[byte] | bit if allow else mask[byte] & (255 - bit)
        return mask

    @cached_property
    def _matcher(self) -> GrammarMatcher | None:
        # Made on first use, to keep the copy of the grammar's tables off the caller's thread.
        return None if self._grammar is None else self._grammar.start()
