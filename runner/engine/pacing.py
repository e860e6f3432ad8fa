"""How much a step may take on beside the streams that are already running."""

import math
from bisect import bisect_right
from dataclasses import dataclass

from runner.engine.cost import Meter, StepCost

MAX_SCORED_ROWS = 256  # of prompts' logits in a step; each row is as wide as the vocabulary
_MAX_STRETCH = 3.0  # prompts may make a step this many times as long as the smallest chunk would
_PROMISE_MARGIN = 0.95  # of the promised gap; the rest is for the estimate's error
_DRAFT_ROWS = (5, 64)
_LEAST_SPARE_SHARE = 0.15  # which admission keeps free for prompts


class Pacer:
    """Sizes prefill chunks and drafts from the learnt step cost."""

    def __init__(
        self, cost: StepCost, meter: Meter, max_tokens: int, min_tokens_per_second: float | None = None
    ) -> None:
        self.cost = cost
        self.meter = meter
        self.max_tokens = max_tokens
        self.step_limit = _PROMISE_MARGIN / min_tokens_per_second if min_tokens_per_second else None
        self.spare_share = 1.0  # of the time, that the latest step's streams do not need to keep the promise

    def decode_seconds(self, streams: int, context: int) -> float:
        return self.cost.seconds(self.meter.decode(streams, context))

    def chunk_seconds(self, start: int, width: int, outputs: int = 0, beside: int = 0) -> float:
        return self.cost.seconds(self.meter.chunk(start, width, outputs, beside))

    def mixed_seconds(self, streams: int, context: int) -> float:
        """A step of these streams with a prompt beside them, before any of the prompt's tokens."""
        return self.decode_seconds(streams, context) + self.cost.seconds(self.meter.prefill_overhead)

    def budget(self, streams: int, context: int) -> "Budget":
        """What is left once `streams` sequences, `context` tokens long in all, have a token each."""
        budget = Budget(self, self.max_tokens - streams, streams=streams, context=context)
        if not streams:
            self.spare_share = 1.0
            return budget
        taken = self.mixed_seconds(streams, context)
        if self.step_limit:
            budget.seconds = self.step_limit - taken
            self.spare_share = max(budget.seconds / self.step_limit, _LEAST_SPARE_SHARE)
        else:
            budget.seconds = max((_MAX_STRETCH - 1) * taken, self.meter.least_prefill_seconds)
            budget.least = self.meter.least_chunk
        budget.drafts = max(0, min(budget.tokens, self._cheap_rows() - streams))
        return budget

    def _cheap_rows(self) -> int:
        """The rows that cost as much as reading the weights. Past them a draft is as dear as a token."""
        rates, (fewest, most) = self.cost.rates, _DRAFT_ROWS
        row = rates.tokens + rates.outputs
        if rates.host_experts:  # Each row reads experts of its own.
            row += rates.host_experts * self.meter.chunk(0, 1, beside=1).host_experts
        return most if row * most <= rates.steps else max(fewest, math.ceil(rates.steps / row))


@dataclass
class Budget:
    """What is left of one step."""

    pacer: Pacer
    tokens: int
    seconds: float = math.inf
    least: int = 1  # the step's first chunk gets this much whatever it costs, so prompts always advance
    streams: int = 0
    context: int = 0  # their lengths, added up
    drafts: int = 0  # rows that cost little
    scored_rows: int = MAX_SCORED_ROWS

    def take(self, start: int, wanted: int, *, scored: bool = False) -> int:
        """Spend the budget on up to `wanted` prompt tokens from position `start`; return how many."""

        beside = self.pacer.max_tokens - self.tokens

        def seconds(width: int) -> float:
            return self.pacer.chunk_seconds(start, width, width if scored else 0, beside)

        width = min(wanted, self.tokens)
        if scored:
            width = min(width, self.scored_rows)
        if self.seconds < math.inf:
            affordable = bisect_right(range(1, width + 1), self.seconds, key=seconds)
            width = min(width, max(affordable, self.least))
            self.seconds -= seconds(width)
        if width < wanted and not self.pacer.meter.splits_prompts:
            width = wanted if self.least else 0  # One that is longer than any step runs alone.
        # A prompt that is cut ends the step.
        self.tokens = max(0, self.tokens - width) if width == wanted else 0
        if scored:
            self.scored_rows -= width
        self.least = 0
        return width
