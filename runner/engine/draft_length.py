"""How many tokens a draft model should propose, by what steps cost and its acceptance rate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from runner.engine.pacing import Budget, Pacer

FIRST_RATE = 0.75  # the acceptance rate that is assumed until one has been seen
_MAX_DRAFTS = 8
_LEAST_GAIN = 1.1  # a smaller one is within the cost model's error
_MAX_STRETCH = 1.5  # of a step, where some of its streams do not draft
_PRIOR_TOKENS = 16  # a record counts for as much as what was expected after this many


@dataclass
class Acceptance:
    """The share of draft tokens that were accepted, among those whose predecessors were.

    It fades at every step, with drafts or without, or a bad spell would stop them for good.
    """

    memory: int  # in steps
    accepted: float = 0
    tried: float = 0

    def rate(self, expected: float) -> float:
        return (self.accepted + _PRIOR_TOKENS * expected) / (self.tried + _PRIOR_TOKENS)

    def record(self, drafted: int, accepted: int) -> None:
        self.accepted += accepted
        self.tried += min(drafted, accepted + 1)

    def fade(self) -> None:
        self.accepted -= self.accepted / self.memory
        self.tried -= self.tried / self.memory


class DraftLength(NamedTuple):
    tokens: int = 0
    saving: float = 0.0  # seconds, on each token of a stream that drafts


def best_length(budget: Budget, draft: Pacer, rates: Sequence[float]) -> DraftLength:
    """The length that writes the most tokens a second. `rates` has the acceptance of each drafting stream."""
    target, streams, drafting = budget.pacer, budget.streams, len(rates)
    plain_seconds = target.decode_seconds(streams, budget.context)
    best = DraftLength()
    if not plain_seconds:
        return best
    mean_context = budget.context // streams
    draft_seconds = draft.decode_seconds(drafting, drafting * mean_context)
    longest_step = _longest_step(budget, rates, plain_seconds)
    best_speed = _LEAST_GAIN * streams / plain_seconds
    expected_tokens = float(streams)
    for length in range(1, min(_MAX_DRAFTS, budget.tokens // drafting) + 1):
        rows = streams + drafting * length
        verifying = target.meter.decode(rows, budget.context)._replace(pairs=rows * mean_context)
        seconds = length * draft_seconds + target.cost.seconds(verifying)
        if seconds > longest_step:
            break
        expected_tokens += sum(rate**length for rate in rates)
        if expected_tokens / seconds > best_speed:
            best_speed = expected_tokens / seconds
            best = DraftLength(length, saving=plain_seconds - streams / best_speed)
    return best


def _longest_step(budget: Budget, rates: Sequence[float], plain_seconds: float) -> float:
    """The seconds that a step may take, for the sake of the stream that gains least from it."""
    promised = budget.pacer.step_limit or math.inf
    if len(rates) == budget.streams:
        return promised * (1 + min(rates))
    return min(promised, _MAX_STRETCH * plain_seconds)
