"""One step's work, as the scheduler hands it to the model. It is a snapshot, and never changes."""

from collections.abc import Sequence
from typing import NamedTuple

from runner.engine.inputs import RequestInputs
from runner.engine.layout import StateSlots, Table


class Span(NamedTuple):
    """One sequence's share of a step: its tokens from position `start`, then its draft tokens."""

    key: int  # names the sequence for as long as it lives
    start: int  # the cache holds every position before this one
    tokens: tuple[int, ...]  # a negative one, ~i, stands for the i-th id that the step before is drawing
    tables: tuple[Table, ...]  # one for each group of layers; they reach `end`
    outputs: int  # logits are wanted for this many of the last inputs
    length: int  # of the whole sequence; `stop` is short of it inside a long prompt
    drafts: tuple[int, ...] = ()
    states: StateSlots | None = None  # for a model with recurrent layers
    request_inputs: RequestInputs | None = None
    wants_hidden_states: bool = False  # for its outputs, beside their logits

    @classmethod
    def of(
        cls,
        key: int,
        tokens: Sequence[int],
        start: int,
        stop: int,
        blocks: Sequence[int],
        outputs: int,
        drafts: tuple[int, ...] = (),
    ) -> "Span":
        """The span for `tokens[start:stop]` of a whole sequence, in a cache with one group."""
        return cls(
            key, start, tuple(tokens[start:stop]), (Table(tuple(blocks)),), outputs, len(tokens), drafts
        )

    @property
    def inputs(self) -> tuple[int, ...]:
        return self.tokens + self.drafts

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    @property
    def width(self) -> int:
        return len(self.tokens) + len(self.drafts)

    @property
    def end(self) -> int:
        return self.start + len(self.tokens) + len(self.drafts)

    def narrowed(self) -> "Span":
        """From the same start: without its drafts, or else about its first half. It may be no smaller."""
        stop = self.stop if self.drafts else self.start + max(1, self.width // 2)
        image = self.request_inputs and self.request_inputs.indivisible_at(stop)
        if image:
            stop = image.start if image.start > self.start else image.stop
        tokens = self.tokens[: stop - self.start]
        return self._replace(
            tokens=tokens, drafts=(), outputs=max(0, self.outputs - self.width + len(tokens))
        )


def wants_hidden_states(spans: Sequence[Span]) -> bool:
    return any(span.wants_hidden_states for span in spans)


def has_adapters(spans: Sequence[Span]) -> bool:
    return any(span.request_inputs is not None and span.request_inputs.adapter for span in spans)


class Plan(NamedTuple):
    """The spans of one forward pass, and the (source, target) blocks to copy before it."""

    spans: Sequence[Span] = ()
    copies: Sequence[tuple[int, int]] = ()
