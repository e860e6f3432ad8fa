"""Learns how long a step takes on this machine."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import mul
from typing import NamedTuple

import numpy as np

from runner.engine.plan import Span

_REFIT_STEPS = 32
_SMOOTHING = 0.15


class Work(NamedTuple):
    """What a step is made of. `StepCost.rates` has the same fields, in seconds for one of each."""

    steps: float = 0  # reading the weights once
    outputs: float = 0  # rows of logits, sampled and delivered
    tokens: float = 0  # with their padding
    context: float = 0  # cached positions read
    pairs: float = 0  # query and key pairs
    eager: float = 0  # launching from Python a step that no graph covers
    host_experts: float = 0  # the seconds that experts in host memory took for such a step, at load


def attention_pairs(start: int, width: int) -> float:
    """The query-key pairs of `width` tokens from position `start`."""
    return width * (start + (width + 1) / 2)


class Meter:
    """How a backend counts its work. This one runs a step in one pass, with no padding and no graph."""

    prefill_overhead = Work()  # what a step pays for holding a prompt at all, however small the chunk
    least_chunk = 8  # prompt tokens that a step takes whatever they cost, where no speed is promised
    least_prefill_seconds = 0.0  # and the time that prompts may then add to a step, however short it is
    splits_prompts = True  # False for an encoder, which must see a text whole
    waits_for_host = False  # True where the CPU computes part of a GPU's step, which cannot then run ahead

    def step(self, spans: Sequence[Span]) -> Work:
        outputs = tokens = context = pairs = 0.0
        for span in spans:
            width = span.width
            outputs += span.outputs
            tokens += width
            context += span.start + width
            pairs += attention_pairs(span.start, width)
        return Work(1, outputs, tokens, context, pairs)

    def decode(self, sequences: int, context: int) -> Work:
        """A step that gives one token each to sequences whose lengths add up to `context`."""
        return Work(1, sequences, sequences, context, context)

    def chunk(self, start: int, width: int, outputs: int = 0, beside: int = 0) -> Work:
        """What `width` prompt tokens from position `start` add to a step of `beside` tokens.

        That is without `prefill_overhead`.
        """
        return Work(0, outputs, width, start + width, attention_pairs(start, width))


@dataclass
class _Average:
    work: list[float]
    seconds: float
    count: int = 1


class StepCost:
    """A non-negative linear fit of step time to `Work`.

    It is fitted to one running average for each size of step, not to recent steps: an hour of decoding
    must not make it forget what a prompt costs. `_drift` follows quick changes, such as a busy neighbour.
    """

    def __init__(self) -> None:
        self.rates = Work()
        self._drift = 1.0
        self._averages: dict[tuple[int, ...], _Average] = {}
        self._observed = 0

    def seconds(self, work: Work) -> float:
        return self._drift * float(sum(map(mul, self.rates, work)))

    def observe(self, work: Work, seconds: float) -> None:
        expected = self.seconds(work)
        if expected > 0:
            seconds = min(seconds, 4 * expected)  # one stall says little about the next step
            self._drift *= (max(seconds, expected / 4) / expected) ** _SMOOTHING
        amounts = (work.steps, work.outputs, work.tokens, work.context, work.eager)
        size = tuple(int(amount).bit_length() for amount in amounts)
        average = self._averages.get(size)
        if average is None:
            self._averages[size] = _Average(list(work), seconds)
        else:
            average.count += 1
            share = max(_SMOOTHING, 1 / average.count)
            average.work = [old + share * (new - old) for old, new in zip(average.work, work, strict=True)]
            average.seconds += share * (seconds - average.seconds)
        self._observed += 1
        if average is None or self._observed % _REFIT_STEPS == 0:
            self._refit(work)

    def _refit(self, latest: Work) -> None:
        averages = list(self._averages.values())
        weights = np.sqrt([min(average.count, 16) for average in averages])
        # Dividing by the time makes the fit minimise relative error, so long steps do not drown short ones.
        rows = np.array([np.divide(average.work, max(average.seconds, 1e-9)) for average in averages])
        before = self.seconds(latest)
        self.rates = Work(*_non_negative_fit(rows * weights[:, None], weights).tolist())
        after = self.seconds(latest)
        if before > 0 and after > 0:
            # What the new rates now explain must leave the drift, or it would count twice.
            low, high = sorted((1.0, self._drift))
            self._drift = min(max(self._drift * before / after, low), high)


def _non_negative_fit(rows: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Least squares, dropping the most negative term until none is left."""
    scale = np.maximum(np.linalg.norm(rows, axis=0), 1e-12)
    active = np.ones(rows.shape[1], dtype=bool)
    while True:
        fit = np.zeros(rows.shape[1])
        fit[active] = np.linalg.lstsq((rows / scale)[:, active], targets, rcond=1e-4)[0]
        if fit.min() >= 0:
            return np.asarray(fit / scale)
        active[fit.argmin()] = False
