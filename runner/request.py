"""A prompt made ready for the engine."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from runner.engine.inputs import RequestInputs
from runner.params import PoolingParams, SamplingParams
from runner.sampling.grammar import GrammarSource
from runner.sampling.rules import TokenRules
from runner.text.inputs.special_tokens import TokenizedInput
from runner.text.reply.format import ReplyFormat


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """With a reply's tokens, all that is needed to rebuild its sampling and decoding state."""

    params: SamplingParams
    start: int  # the reply's first position
    continues: bool  # it carries on the prompt's own text, so a leading space matters
    reply_format: ReplyFormat
    grammar_source: GrammarSource | None
    seed: int = 0
    index: int = 0

    def seeded(self) -> "Recipe":
        """With the caller's seed, or else a fresh one."""
        seed = secrets.randbits(63) if self.params.seed is None else self.params.seed
        return replace(self, seed=seed)


@dataclass(frozen=True, kw_only=True)
class Request:
    """A checked and tokenised prompt, from `LLMPipeline.prepare`. It may be submitted any number of times."""

    prompt_token_ids: tuple[int, ...] = field(repr=False)
    cache_prompt: bool = True
    cache_salt: str | None = field(default=None, repr=False)
    _recipe: Recipe = field(repr=False)
    _rules: TokenRules = field(repr=False, compare=False)
    _inputs: RequestInputs | None = field(default=None, repr=False)
    # By block size. Hashing a long prompt would hold up the engine.
    _block_hashes: Mapping[int, Sequence[bytes]] = field(default_factory=dict, repr=False, compare=False)

    @property
    def params(self) -> SamplingParams:
        return self._recipe.params


@dataclass(frozen=True, kw_only=True, eq=False)
class PoolingRequest:
    """Checked and tokenised inputs, from `LLMPipeline.prepare_embed` or `prepare_rerank`."""

    params: PoolingParams
    prompt_tokens: int  # of all the inputs
    cache_salt: str | None = field(repr=False)
    _inputs: Sequence[TokenizedInput] = field(repr=False)
    _unpooled_tokens: int = field(repr=False)  # at the start of each input
    _block_hashes: Sequence[Sequence[bytes]] = field(repr=False)  # of each input, for a decoder


def salt_bytes(cache_salt: str | None) -> bytes:
    return (cache_salt or "").encode(errors="surrogatepass")
