"""How many tokens a draft model should propose, by what steps cost and how often its tokens are kept."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from runner.engine.pacing import Budget, Pacer

FIRST_RATE = 0.75
_MAX_DRAFTS = 8
_LEAST_GAIN = 1.1  # a smaller one is within the cost model's error
_MAX_STRETCH = 1.5  # of a step, where some of its streams do not draft
_PRIOR_TOKENS = 16  # a record counts for as much as what was expected after this many


@dataclass
class Acceptance:
    """The share of draft tokens that were kept, among those whose predecessors were.

    It fades at every step, with drafts or without, or a bad spell would stop them for good.
    """

    memory: int  # in steps
    kept: float = 0
    tried: float = 0

    def rate(self, expected: float) -> float:
        return (self.kept + _PRIOR_TOKENS * expected) / (self.tried + _PRIOR_TOKENS)

    def record(self, drafted: int, accepted: int) -> None:
        self.kept += accepted
        self.tried += min(drafted, accepted + 1)

    def fade(self) -> None:
        self.kept -= self.kept / self.memory
        self.tried -= self.tried / self.memory


class DraftLength(NamedTuple):
    tokens: int = 0
    saving: float = 0.0  # seconds, on each token of a stream that drafts


def best_length(budget: Budget, draft: Pacer, rates: Sequence[float]) -> DraftLength:
    """The length that writes the most tokens a second. `rates` has the acceptance of each drafting stream."""
    target, streams, count = budget.pacer, budget.streams, len(rates)
    context, best = budget.context // streams, DraftLength()
    if not (plain := target.decode_seconds(streams, budget.context)):
        return best
    one_round = draft.decode_seconds(count, count * context)
    fastest, tokens = _LEAST_GAIN * streams / plain, float(streams)
    slowest = target.step_limit or math.inf  # for a stream that gains little or nothing
    slowest = slowest * (1 + min(rates)) if count == streams else min(slowest, _MAX_STRETCH * plain)
    for length in range(1, min(_MAX_DRAFTS, budget.tokens // count) + 1):
        rows = streams + count * length
        verifying = target.meter.decode(rows, budget.context)._replace(pairs=rows * context)
        seconds = length * one_round + target.cost.seconds(verifying)
        if seconds > slowest:
            break
        tokens += sum(rate**length for rate in rates)
        if tokens / seconds > fastest:
            best, fastest = DraftLength(length, plain - seconds * streams / tokens), tokens / seconds
    return best
