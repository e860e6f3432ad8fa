"""Counts a step's work on experts in host memory, which does not grow in proportion to its tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from runner.engine.cost import Meter, Work
from runner.engine.plan import Span


@dataclass(frozen=True)
class ExpertTimes:
    """The seconds that one card's experts in host memory take, by the tokens in a step. Both ascend.

    They rise steeply until most experts are read, and no further once copying the experts is faster.
    """

    tokens: Sequence[int]
    seconds: Sequence[float]
    most_cpu_tokens: int

    def at(self, tokens: int) -> float:
        return float(np.interp(min(tokens, self.most_cpu_tokens), self.tokens, self.seconds))


def copies_experts(times: Sequence[ExpertTimes], step_tokens: int) -> bool:
    """Whether a full step copies any card's experts to it."""
    return any(each.most_cpu_tokens < step_tokens for each in times)


class HostExpertsMeter(Meter):
    """Adds that work to what the backend's own meter counts. Padding costs the CPU nothing."""

    waits_for_host = True

    def __init__(self, backend: Meter, times: Sequence[ExpertTimes], step_tokens: int) -> None:
        self._backend, self._times, self._step_tokens = backend, times, step_tokens
        self.prefill_overhead = backend.prefill_overhead
        self.least_prefill_seconds = backend.least_prefill_seconds
        # A small chunk reads nearly every expert too, so a prompt in full steps holds the streams up least.
        self.least_chunk = step_tokens if copies_experts(times, step_tokens) else backend.least_chunk

    def step(self, spans: Sequence[Span]) -> Work:
        tokens = sum(span.width for span in spans)
        return self._backend.step(spans)._replace(host_experts=self._seconds(tokens))

    def decode(self, sequences: int, context: int) -> Work:
        return self._backend.decode(sequences, context)._replace(host_experts=self._seconds(sequences))

    def chunk(self, start: int, width: int, outputs: int = 0, beside: int = 0) -> Work:
        added = self._seconds(beside + width) - self._seconds(beside)
        return self._backend.chunk(start, width, outputs, beside)._replace(host_experts=added)

    def _seconds(self, tokens: int) -> float:
        """Admission asks about whole prompts, which take several steps."""
        full_steps, rest = divmod(tokens, self._step_tokens)
        return sum(full_steps * each.at(self._step_tokens) + each.at(rest) for each in self._times)
