"""Logit bias, and the repetition, presence and frequency penalties."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from runner.params import SamplingParams


@dataclass(frozen=True, slots=True)
class Edit:
    """A change to a few logits: divide the positive ones by `factor`, multiply the rest, add `shift`."""

    tokens: NDArray[np.int64]  # no id twice
    factor: float
    shift: NDArray[np.float32]  # one for each token


class Penalties:
    """The edits that one sequence's settings and history call for."""

    def __init__(self, params: SamplingParams, prompt: Sequence[int], token_limit: int) -> None:
        self._params = params
        self._prompt = prompt
        self._token_limit = token_limit
        self._reply = array("q")

    def record(self, token: int) -> None:
        self._reply.append(token)

    def edits(self) -> list[Edit]:
        """What to apply to the next logits, in order."""
        params, window = self._params, self._params.repeat_last_n
        edits = [self._bias] if params.logit_bias else []
        if window == 0:
            return edits
        recent = slice(-window if window > 0 else None, None)
        if params.repetition_penalty != 1:
            seen = np.zeros(self._token_limit, np.bool_)
            history = np.concatenate([self._prompt_ids[recent], np.array(self._reply[recent])])[recent]
            seen[history[history < self._token_limit]] = True
            tokens = np.flatnonzero(seen)
            edits.append(Edit(tokens, params.repetition_penalty, np.zeros(len(tokens), np.float32)))
        if params.presence_penalty or params.frequency_penalty:
            tokens, counts = np.unique(np.array(self._reply[recent]), return_counts=True)
            cost = params.presence_penalty + params.frequency_penalty * counts
            edits.append(Edit(tokens, 1.0, -cost.astype(np.float32)))
        return edits

    @cached_property
    def _prompt_ids(self) -> NDArray[np.int64]:
        return np.array(self._prompt, np.int64)

    @cached_property
    def _bias(self) -> Edit:
        bias = {token: value for token, value in self._params.logit_bias.items() if token < self._token_limit}
        return Edit(np.array(list(bias), np.int64), 1.0, np.array(list(bias.values()), np.float32))
