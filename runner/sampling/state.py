"""What one sequence remembers between draws."""

import copy
import hashlib
import struct
from typing import NamedTuple

from runner.replies import TokenLogprob
from runner.sampling.rules import Mask, TokenRules, both
from runner.sampling.thinking import Thought

_GREEDY_BELOW = 1e-5  # dividing by a smaller temperature overflows float32


class Draw(NamedTuple):
    """A chosen token. It takes effect only when it is passed to `SamplingState.advance`."""

    token: int
    mu: float | None = None  # mirostat's μ after this token
    logprob: TokenLogprob | None = None


class SamplingState:
    """One sequence's penalty history, thinking and mirostat μ. A `GrammarState` supplies its masks.

    It holds no generator: a draw's randomness is a function of seed, choice index and position, so
    replaying the tokens through `advance` restores everything.
    """

    def __init__(self, rules: TokenRules, *, seed: int, index: int) -> None:
        self.rules = rules
        self.params = params = rules.params
        self.token_limit = rules.token_limit
        self.greedy = params.temperature < _GREEDY_BELOW
        self.penalties = rules.penalties.copy()
        self.mu: float | None = 2.0 * params.mirostat_tau if params.mirostat else None
        self.generated = 0
        self.lacks_mask = rules.grammar is not None  # until `set_grammar_mask`
        self._seed = seed % 2**64
        self._index = index
        self._recent: tuple[int, ...] = ()
        self._thought = Thought(rules.thinking.opened) if rules.thinking else None
        self._grammar_mask: Mask | None = None

    def advance(self, token: int, mu: float | None = None) -> None:
        """Commit a drawn token."""
        rules = self.rules
        self.penalties.record(token)
        if rules.lookback:
            self._recent = (*self._recent, token)[-rules.lookback :]
        if self._thought and rules.thinking:
            self._thought = rules.thinking.after(self._thought, self.generated, token)
        self.generated += 1
        if mu is not None:
            self.mu = mu
        self.lacks_mask = rules.grammar is not None

    def supposing(self, token: int, mu: float | None = None) -> "SamplingState":
        """A copy that has advanced by a draft token. Not for a state with a grammar."""
        twin = copy.copy(self)
        twin.penalties = self.penalties.copy()
        twin.advance(token, mu)
        return twin

    def random_bytes(self, count: int) -> bytes:
        """The next draw's randomness. A longer run begins with a shorter one."""
        return hashlib.shake_128(struct.pack("<3Q", self._seed, self._index, self.generated)).digest(count)

    def set_grammar_mask(self, mask: Mask) -> None:
        """What the grammar allows next. With a grammar, each draw needs one."""
        self._grammar_mask = mask
        self.lacks_mask = False

    def allowed(self) -> Mask | None:
        """The tokens that may come next; None when any may."""
        assert not self.lacks_mask
        rules, mask = self.rules, self._grammar_mask
        forced = self._forced_token()
        if forced is not None:
            only_forced = both(mask, rules.mask_of([forced]))
            if only_forced.any():
                return only_forced
        # A grammar's mask has seen to min_tokens already.
        if mask is None and rules.end_mask is not None and self.generated < self.params.min_tokens:
            mask = ~rules.end_mask
        listed = rules.allowed_after(self._recent)
        return mask if listed is None else both(mask, listed)

    def _forced_token(self) -> int | None:
        """The next token of the text that closes a thought, once the thinking budget is spent."""
        if self._thought is None or self.rules.thinking is None:
            return None
        return self.rules.thinking.forced(self._thought, self.generated)
