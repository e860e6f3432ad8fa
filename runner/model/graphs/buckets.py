"""The shapes that graphs are recorded for, which of them a step is padded to, and what that costs."""

import sys
from bisect import bisect_left
from collections.abc import Sequence
from copy import copy
from typing import NamedTuple

from runner.engine.cost import Meter, Work, attention_pairs
from runner.engine.plan import Span
from runner.model.paged.collator import StepShape
from runner.model.paged.request_inputs import has_embeddings

# Tokens in a step. One that only decodes has graphs of its own, whose kernels suit single tokens.
DECODE_TOKENS = (1, 2, 4, *range(8, 64, 8), *range(64, 257, 16))
MIXED_TOKENS = (
    8,
    16,
    *range(32, 192, 32),
    *range(192, 512, 64),
    *range(512, 1024, 128),
    *range(1024, 2049, 256),
)
DRAFT_OUTPUTS = 64  # the most rows of logits that a step with draft tokens asks for


class GraphLimits(NamedTuple):
    """The largest steps that are replayed. A larger one hides its launches behind its own work."""

    tokens: int  # 0 leaves only the steps that decode
    # A chunk this wide, with this many query-key pairs, goes to torch's attention, which no graph holds.
    chunk_width: int = sys.maxsize
    chunk_pairs: int = sys.maxsize


class Buckets:
    """For steps of up to `sequences` sequences of `context` tokens. Both lists of shapes ascend."""

    def __init__(self, limits: GraphLimits, sequences: int, context: int) -> None:
        self.limits = limits
        self.decode = [
            StepShape(size, size, size, 1, context) for size in _reaching(DECODE_TOKENS, sequences)
        ]
        outputs = max(sequences, DRAFT_OUTPUTS)
        self.mixed = [
            # One more sequence holds the padding.
            StepShape(size, min(size, sequences + 1), min(size, outputs), size, context)
            for size in (_reaching(MIXED_TOKENS, limits.tokens) if limits.tokens else ())
        ]
        self._most_sequences = sequences
        self.takes_adapters = False

    @property
    def capacity(self) -> StepShape:
        """The least shape that holds them all."""
        return StepShape(*map(max, zip(*self.decode, *self.mixed, strict=True)))

    def largest(self) -> "Buckets":
        """Only the last of each list."""
        buckets = copy(self)
        buckets.decode, buckets.mixed = self.decode[-1:], self.mixed[-1:]
        return buckets

    def with_adapters(self) -> "Buckets":
        """Each gets a second graph for steps with adapters, so that the others launch nothing more."""
        buckets = copy(self)
        buckets.takes_adapters = True
        return buckets

    def without_prompts(self) -> "Buckets":
        buckets = copy(self)
        buckets.limits, buckets.mixed = GraphLimits(0), []
        return buckets

    def for_step(self, spans: Sequence[Span]) -> StepShape | None:
        """The smallest bucket that holds `spans`; None if the step is launched from Python."""
        shape = StepShape.of(spans)
        if shape.sequences > self._most_sequences or has_embeddings(spans):
            return None
        if shape.max_query_len == 1:
            bucket = next((bucket for bucket in self.decode if bucket.tokens >= shape.tokens), None)
            if bucket and bucket.holds(shape):
                return bucket
        if any(self.is_long_chunk(span.start, span.width) for span in spans):
            return None
        return next((bucket for bucket in self.mixed if bucket.holds(shape)), None)

    def is_long_chunk(self, start: int, width: int) -> bool:
        return width >= self.limits.chunk_width and attention_pairs(start, width) >= self.limits.chunk_pairs


class GraphMeter(Meter):
    """Counts a replayed step's padding, and for any other step its launch from Python."""

    least_chunk = 128  # Among smaller chunks, noise hides what a token costs.
    least_prefill_seconds = 0.05  # A decode step is so short that a reader does not notice ten of them.

    def __init__(self, buckets: Buckets) -> None:
        self.buckets = buckets
        self._decode_tokens = [bucket.tokens for bucket in buckets.decode]
        self._mixed_tokens = [bucket.tokens for bucket in buckets.mixed]
        self._most_outputs = buckets.capacity.outputs
        if not buckets.mixed:
            self.prefill_overhead = Work(eager=1)

    def step(self, spans: Sequence[Span]) -> Work:
        work, bucket = super().step(spans), self.buckets.for_step(spans)
        if bucket is None:
            return work._replace(eager=1)
        return work._replace(tokens=bucket.tokens)

    def decode(self, sequences: int, context: int) -> Work:
        work, padded = super().decode(sequences, context), self._padded_streams(sequences)
        if padded is None:
            return work._replace(eager=1)
        return work._replace(tokens=padded)

    def chunk(self, start: int, width: int, outputs: int = 0, beside: int = 0) -> Work:
        work = super().chunk(start, width, outputs)
        before, after = self._padded_streams(beside), _padded(self._mixed_tokens, beside + width)
        if before is None or not self.buckets.mixed:
            return work  # The step's launch is counted elsewhere.
        if after is None or outputs > self._most_outputs or self.buckets.is_long_chunk(start, width):
            return work._replace(eager=1)
        return work._replace(tokens=max(0, after - before))

    def _padded_streams(self, count: int) -> int | None:
        if not count:
            return 0
        return _padded(self._decode_tokens, count) or _padded(self._mixed_tokens, count)


def _padded(sizes: Sequence[int], needed: int) -> int | None:
    """The first of the ascending `sizes` that is large enough."""
    index = bisect_left(sizes, needed)
    return sizes[index] if index < len(sizes) else None


def _reaching(sizes: Sequence[int], needed: int) -> Sequence[int]:
    """The ascending `sizes`, up to the first that is large enough."""
    return sizes[: bisect_left(sizes, needed) + 1]
