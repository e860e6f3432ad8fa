"""Logit bias, and the repetition, presence and frequency penalties."""

import copy
from array import array
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from runner.params import SamplingParams


@dataclass(frozen=True, slots=True)
class Edit:
    """A change to a few logits: divide the positive ones by `factor`, multiply the rest, add `shift`."""

    tokens: NDArray[np.int64]  # no id twice
    factor: float
    shift: NDArray[np.float32]  # one for each token


class _Tally:
    """How often each token occurs among the last `window` (-1: all), kept up token by token."""

    def __init__(self, window: int, tokens: Sequence[int]) -> None:
        self._recent = deque(tokens[-window:], window) if window > 0 else None
        counts = Counter(tokens if self._recent is None else self._recent)
        self._places = {token: place for place, token in enumerate(counts)}
        self._tokens = array("q", counts)
        self._counts = array("q", counts.values())

    def copy(self) -> "_Tally":
        twin = copy.copy(self)
        twin._recent = copy.copy(self._recent)
        twin._places = dict(self._places)
        twin._tokens = self._tokens[:]
        twin._counts = self._counts[:]
        return twin

    def add(self, token: int) -> None:
        recent = self._recent
        if recent is not None:
            if len(recent) == recent.maxlen:
                self._counts[self._places[recent[0]]] -= 1
            recent.append(token)
        if token not in self._places:
            self._places[token] = len(self._tokens)
            self._tokens.append(token)
            self._counts.append(0)
        self._counts[self._places[token]] += 1

    def counts(self, limit: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The tokens below `limit` that occur, and how often."""
        tokens, counts = np.array(self._tokens), np.array(self._counts)
        occurs = (counts > 0) & (tokens < limit)
        return tokens[occurs], counts[occurs]


class Penalties:
    """The edits that one sequence's settings and history call for."""

    def __init__(self, params: SamplingParams, prompt: Sequence[int], token_limit: int) -> None:
        self._params = params
        self._token_limit = token_limit
        self._bias: list[Edit] = []
        bias = {token: value for token, value in params.logit_bias.items() if token < token_limit}
        if bias:
            tokens, shift = np.array(list(bias), np.int64), np.array(list(bias.values()), np.float32)
            self._bias.append(Edit(tokens, 1.0, shift))
        window = min(params.repeat_last_n, 2**31)
        self._seen: _Tally | None = None  # in the prompt and the reply, for the repetition penalty
        self._written: _Tally | None = None  # in the reply, for the presence and frequency penalties
        if window and params.repetition_penalty != 1:
            self._seen = _Tally(window, prompt)
        if window and (params.presence_penalty or params.frequency_penalty):
            self._written = _Tally(window, ())
        self.has_edits = bool(self._bias or self._seen or self._written)

    def copy(self) -> "Penalties":
        if not (self._seen or self._written):
            return self
        twin = copy.copy(self)
        if self._seen:
            twin._seen = self._seen.copy()
        if self._written:
            twin._written = self._written.copy()
        return twin

    def record(self, token: int) -> None:
        if self._seen:
            self._seen.add(token)
        if self._written:
            self._written.add(token)

    def edits(self) -> list[Edit]:
        """What to apply to the next logits, in order."""
        params, edits = self._params, list(self._bias)
        if self._seen:
            tokens, _ = self._seen.counts(self._token_limit)
            edits.append(Edit(tokens, params.repetition_penalty, np.zeros(len(tokens), np.float32)))
        if self._written:
            tokens, counts = self._written.counts(self._token_limit)
            cost = params.presence_penalty + params.frequency_penalty * counts
            edits.append(Edit(tokens, 1.0, -cost.astype(np.float32)))
        return edits
