"""What a caller asks for: a prompt, and how to sample its reply."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, TypeAlias

from runner.errors import InvalidRequestError

Message: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True)
class Chat:
    """A conversation with tools or template options. Messages and tools have OpenAI's shapes.

    docs/tools.md describes each field.
    """

    messages: Sequence[Message]
    _: KW_ONLY
    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    reasoning_effort: str | None = None  # "none" turns thinking off, and any other turns it on
    add_generation_prompt: bool | None = None  # None: unless the final message is continued
    continue_final_message: bool = False
    documents: Sequence[Mapping[str, Any]] = ()  # for a template that grounds its answer in them


@dataclass(frozen=True)
class Infill:
    """Fill in the middle (FIM): the reply is the text that belongs between `prefix` and `suffix`."""

    prefix: str
    suffix: str


# Text and token ids are continued as they are; messages go through the chat template.
Prompt: TypeAlias = str | Sequence[int] | Sequence[Message] | Chat | Infill
PoolingInput: TypeAlias = str | Sequence[int]

CONSTRAINTS = ("json_schema", "grammar", "regex", "choice")
_OPTIONAL = (
    "max_tokens",
    "seed",
    "logprobs",
    "prompt_logprobs",
    "thinking_token_budget",
    "truncate_prompt_tokens",
)
_WHOLE_NUMBERS: dict[str, tuple[float, float]] = {
    "max_tokens": (0, math.inf),
    "min_tokens": (0, math.inf),
    "thinking_token_budget": (0, math.inf),
    "truncate_prompt_tokens": (-1, math.inf),
    "n": (1, math.inf),
    "top_k": (-1, math.inf),
    "repeat_last_n": (-1, math.inf),
    "mirostat": (0, 2),
    "seed": (-(2**63), 2**64 - 1),
    "logprobs": (0, math.inf),
    "prompt_logprobs": (0, math.inf),
}
_NUMBERS: dict[str, tuple[float, float]] = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "typical_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
    "mirostat_tau": (0, 100),
    "mirostat_eta": (0, 1),
}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How one request chooses its tokens and when it ends. docs/sampling.md describes each field."""

    max_tokens: int | None = 256  # None: until the context is full
    min_tokens: int = 0
    thinking_token_budget: int | None = None  # thinking is closed after this many tokens
    truncate_prompt_tokens: int | None = None  # keep only the prompt's last tokens; -1: as many as fit
    n: int = 1
    seed: int | None = None

    temperature: float = 1.0  # 0: greedy
    top_k: int = 0  # 0 or -1: off
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    mirostat: int = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1

    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    repeat_last_n: int = -1  # how far back the penalties look; -1: all the way
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] = ()

    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False

    json_schema: Mapping[str, Any] | None = None
    grammar: str | None = None  # GBNF
    regex: str | None = None
    choice: Sequence[str] | None = None

    logprobs: int | None = None  # None: off; else each token's, with this many alternatives
    prompt_logprobs: int | None = None

    def __post_init__(self) -> None:
        for name, bounds in _WHOLE_NUMBERS.items():
            value = getattr(self, name)
            if value is None and name in _OPTIONAL:
                continue
            _check_number(name, value, *bounds, whole=True)
        for name, bounds in _NUMBERS.items():
            _check_number(name, getattr(self, name), *bounds, whole=False)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            message = f"min_tokens ({self.min_tokens}) exceeds max_tokens ({self.max_tokens})"
            raise InvalidRequestError(message, "min_tokens")
        if self.truncate_prompt_tokens == 0:
            raise InvalidRequestError(
                "truncate_prompt_tokens must be -1, or 1 or more", "truncate_prompt_tokens"
            )
        given = [name for name in CONSTRAINTS if getattr(self, name) is not None]
        if len(given) > 1:
            raise InvalidRequestError(f"{' and '.join(given)} cannot be combined; give one", given[1])
        self._copy_collections()

    def _copy_collections(self) -> None:
        """Keep our own copies, so that a caller's later edits cannot reach a running request."""
        for name in ("stop_token_ids", "allowed_token_ids"):
            for token in getattr(self, name) or ():
                _check_number(name, token, 0, math.inf, whole=True)
        for token, bias in self.logit_bias.items():
            _check_number("logit_bias", token, 0, math.inf, whole=True)
            if bias != -math.inf:  # which bans the token outright
                _check_number("logit_bias", bias, -100, 100, whole=False)
        object.__setattr__(self, "stop_token_ids", tuple(self.stop_token_ids))
        object.__setattr__(self, "logit_bias", dict(self.logit_bias))
        object.__setattr__(self, "stop", tuple(filter(None, _strings("stop", self.stop))))
        object.__setattr__(self, "bad_words", tuple(filter(None, _strings("bad_words", self.bad_words))))
        if self.allowed_token_ids is not None:
            object.__setattr__(self, "allowed_token_ids", tuple(self.allowed_token_ids))
            if not self.allowed_token_ids:
                raise InvalidRequestError("allowed_token_ids must list at least one id", "allowed_token_ids")
        if self.choice is not None:
            object.__setattr__(self, "choice", _strings("choice", self.choice))
            if not self.choice:
                raise InvalidRequestError("choice must list at least one string", "choice")


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    """How one request embeds or reranks. docs/embeddings.md describes each field."""

    dimensions: int | None = None
    prompt_name: str | None = None  # one of the model's own prompts, such as "query"
    instruction: str | None = None  # a prompt's text, in place of that
    truncate_prompt_tokens: int | None = None  # -1: as many as fit; None: a long input is an error
    truncation_side: Literal["left", "right"] | None = None  # None: the tokenizer's own
    max_tokens_per_query: int | None = None
    max_tokens_per_doc: int | None = None
    use_activation: bool = True  # False leaves an embedding unnormalised, and a score a logit

    def __post_init__(self) -> None:
        for name in ("dimensions", "truncate_prompt_tokens", "max_tokens_per_query", "max_tokens_per_doc"):
            value = getattr(self, name)
            is_as_many_as_fit = name == "truncate_prompt_tokens" and value == -1
            if value is not None and not is_as_many_as_fit:
                _check_number(name, value, 1, math.inf, whole=True)
        if self.truncation_side not in (None, "left", "right"):
            message = f"truncation_side must be left or right, not {self.truncation_side!r:.40}"
            raise InvalidRequestError(message, "truncation_side")


def advised_sampling(generation_config: Mapping[str, Any]) -> dict[str, float]:
    """The sampling settings that a model's makers advise, less any that we could not use."""
    advised = {}
    for name in ("temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty"):
        with suppress(KeyError, InvalidRequestError):
            advised[name] = getattr(SamplingParams(**{name: generation_config[name]}), name)
    return advised


def _check_number(name: str, value: object, low: float, high: float, *, whole: bool) -> None:
    is_number = isinstance(value, int) or (isinstance(value, float) and not whole)
    if isinstance(value, bool) or not is_number or not low <= value <= high:  # type: ignore[operator]
        kind = "a whole number" if whole else "a number"
        limit = f"of {low} or more" if high == math.inf else f"from {low} to {high}"
        raise InvalidRequestError(f"{name} must be {kind} {limit}, not {value!r:.40}", name)


def _strings(name: str, value: Sequence[str] | None) -> tuple[str, ...]:
    strings = (value,) if isinstance(value, str) else tuple(value or ())
    if not all(isinstance(string, str) for string in strings):
        raise InvalidRequestError(f"{name} must be a string or a list of strings", name)
    return strings
