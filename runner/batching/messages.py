"""What a request's two halves say to each other. No message changes once it has been sent."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torch import Tensor

from runner.engine.inputs import RequestInputs
from runner.errors import GenerationError
from runner.sampling.rules import Mask, TokenRules
from runner.sampling.state import Draw

Ending = Literal["stop", "length"]
# `PromptRead` carries the last token's logits, or a copy of the KV cache. `HiddenStates` come before it.
PromptOutput = Literal["logits", "cache", "last_hidden_state", "all_hidden_states"]

_request_ids = itertools.count()


@dataclass(frozen=True, kw_only=True)
class GenerationSettings:
    """How to draw the tokens that follow a prompt, for each of `rules.params.n` choices."""

    rules: TokenRules
    seed: int
    first_index: int  # of the first choice; a choice's index is part of its randomness
    start: int  # the reply's first position
    limit: int  # the most tokens that a choice may have; at least one
    earlier: Sequence[Draw] = ()  # of a reply that is being resumed; the prompt ends with their tokens

    def ending(self, token: int, length: int) -> Ending | None:
        """Why a choice ends at `token`, with which it is `length` tokens long; None if it goes on."""
        if token in self.rules.end_tokens:
            return "stop"
        return "length" if length >= self.limit else None


@dataclass(frozen=True, kw_only=True)
class EngineRequest:
    """A prompt to read. With a `generation`, tokens follow it; without one, it ends in `PromptRead`."""

    prompt: Sequence[int]
    salt: bytes | None = None  # only requests with the same salt share cached prefixes; None shares none
    block_hashes: Sequence[bytes] = ()  # the prompt's, if they are known already
    request_inputs: RequestInputs | None = None
    context: int | None = None  # a context whose cache holds the prompt's start, and keeps what is added
    prompt_logprobs: int | None = None  # score the prompt, with this many alternatives for each token
    output: PromptOutput | None = None
    generation: GenerationSettings | None = None
    max_gathered: int | None = None  # the most tokens that may wait in the channel to be sent together
    id: int = field(default_factory=lambda: next(_request_ids))

    @property
    def is_context_call(self) -> bool:
        """Whether a context only wants its tokens computed, as for `eval` or `save_state`."""
        return self.context is not None and self.output is not None

    @property
    def wants_hidden_states(self) -> bool:
        return self.output in ("last_hidden_state", "all_hidden_states")


class Started(NamedTuple):
    """The prompt's first chunk has been launched."""

    queue_seconds: float
    cached_tokens: int


class PromptScored(NamedTuple):
    """The next rows of the prompt's log-probabilities, as `logprob_table` lays them out."""

    table: Tensor


class HiddenStates(NamedTuple):
    """The next of the rows that the request asked for, on the CPU."""

    rows: Tensor  # [tokens, hidden]
    request_id: int


class PromptRead(NamedTuple):
    """The last message for a request that draws no tokens. Its tensors are on the CPU."""

    tensors: dict[str, Tensor]
    request_id: int  # The texts of a request to embed share one channel.


class Token(NamedTuple):
    choice: int
    draw: Draw
    ending: Ending | None


class Flush(NamedTuple):
    """The tokens before this one are due to their reader."""


class Failed(NamedTuple):
    error: GenerationError
    choice: int | None = None  # None for the whole request


FromEngine = Started | PromptScored | HiddenStates | PromptRead | Token | Flush | Failed


class GrammarMask(NamedTuple):
    """To the engine: the tokens that a choice's grammar allows next."""

    choice: int
    allowed: Mask
    is_slow: bool  # The request's next masks are not worth waiting for inside a step.
