"""What a request's settings say about tokens, worked out once and off the engine's thread."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from runner.kernels.top_filter import TopFilter, reference_top_filter
from runner.params import SamplingParams
from runner.sampling.grammar import Grammar
from runner.sampling.penalties import Penalties
from runner.sampling.thinking import ThinkingBudget

Mask = NDArray[np.uint8]  # a bit for each token below the limit, lowest bit first


class TokenRules:
    """It never changes, so all of a request's choices share it."""

    def __init__(
        self,
        params: SamplingParams,
        *,
        prompt: Sequence[int],
        end_tokens: frozenset[int],
        token_limit: int,
        grammar: Grammar | None = None,
        bad_words: Iterable[Sequence[int]] = (),
        thinking: ThinkingBudget | None = None,
        top_filter: TopFilter = reference_top_filter,
    ) -> None:
        self.params = params
        self.end_tokens = end_tokens
        self.token_limit = token_limit  # ids from here up are padding
        self.grammar = grammar
        self.thinking = thinking
        self.top_filter = top_filter  # for a device; it is the same for every request to one model
        self.penalties = Penalties(params, prompt, token_limit)  # as they stand before the reply
        self.end_mask = self.mask_of(end_tokens) if grammar or params.min_tokens else None

        # The last token of each bad word, by the tokens that come before it.
        self._last_tokens: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for word in bad_words:
            self._last_tokens[tuple(word[:-1])].append(word[-1])
        banned = self._last_tokens.pop((), None)  # words of one token
        self._lengths = sorted(set(map(len, self._last_tokens)))
        self.lookback = max(self._lengths, default=0)  # how many of the latest tokens `allowed_after` needs
        self._allowed = None if params.allowed_token_ids is None else self.mask_of(params.allowed_token_ids)
        if banned:
            self._allowed = both(self._allowed, ~self.mask_of(banned))
        # Most requests are plain, and a crowd's step spends less time on each of those.
        self.is_plain = not (
            self.lookback
            or thinking
            or self.penalties.has_edits
            or self.end_mask is not None
            or self._allowed is not None
        )

    def allowed_after(self, recent: tuple[int, ...]) -> Mask | None:
        """What `allowed_token_ids` and `bad_words` leave; None for everything."""
        banned: list[int] = []
        for length in self._lengths:
            banned += self._last_tokens.get(recent[-length:], ())
        return both(self._allowed, ~self.mask_of(banned)) if banned else self._allowed

    def mask_of(self, tokens: Collection[int]) -> Mask:
        bits = np.zeros(self.token_limit, np.bool_)
        bits[[token for token in tokens if token < self.token_limit]] = True
        return np.packbits(bits, bitorder="little")


def both(first: Mask | None, second: Mask) -> Mask:
    """The tokens that both allow. None allows all."""
    return second if first is None else first & second
