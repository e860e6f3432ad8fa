"""Constrained output through llguidance, which is imported on first use."""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from runner.errors import GenerationError, InvalidRequestError
from runner.params import CONSTRAINTS, SamplingParams
from runner.sampling.grammar_trial import LAYOUT

if TYPE_CHECKING:
    from llguidance import LLMatcher


@dataclass(frozen=True)
class GrammarSource:
    """A constraint as plain strings, so that it can be a cache key and be saved as JSON."""

    kind: str  # "json_schema", "gbnf", "regex", "choice", "lark" or "composite"
    text: str
    field: str  # the request's field, for errors


def is_constrained(params: SamplingParams) -> bool:
    """As `grammar_source` would say, without writing out a schema."""
    return any(getattr(params, name) is not None for name in CONSTRAINTS)


def grammar_source(params: SamplingParams) -> GrammarSource | None:
    """The constraint that `params` asks for, if any."""
    if params.json_schema is not None:
        return GrammarSource("json_schema", schema_text(params.json_schema, "json_schema"), "json_schema")
    if params.grammar is not None:
        return GrammarSource("gbnf", params.grammar, "grammar")
    if params.regex is not None:
        return GrammarSource("regex", params.regex, "regex")
    if params.choice is not None:
        return GrammarSource("choice", json.dumps(list(params.choice), ensure_ascii=False), "choice")
    return None


def schema_text(schema: Any, field: str) -> str:
    """A JSON schema with our layout."""
    try:
        return json.dumps({**schema, "x-guidance": LAYOUT}, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{field}: a schema must be a JSON object ({error})", field) from None


class GrammarMatcher:
    """One sequence's position in a grammar."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher

    def mask(self) -> NDArray[np.uint8]:
        """A bit for each token that may come next, lowest bit first."""
        bits = self._matcher.compute_bitmask()
        self._check()
        return np.frombuffer(bits, np.uint8).copy()

    def may_end(self) -> bool:
        return self._matcher.is_accepting()

    def consume(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise GenerationError(f"the constraint failed: {brief(self._matcher.get_error())}")


class Grammar:
    """A compiled constraint. It never changes, so any number of sequences can share it."""

    def __init__(self, start: "LLMatcher") -> None:
        self._start = start

    def start(self) -> GrammarMatcher:
        return GrammarMatcher(self._start.deep_copy())


def brief(error: str) -> str:
    """llguidance's error as one short line."""
    if error.startswith("NoExtension"):
        return "no text can satisfy it"
    return " ".join(error[:300].partition("<non-verbose/>")[0].split())
