"""The speed promise: admit a request only if every stream can be expected to keep its pace to the end."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from runner.engine.layout import CacheLayout
from runner.engine.pacing import Pacer

MAX_RETRY_AFTER = 30.0  # seconds; OpenAI's client sleeps for as long as it is told, or gives up
_MAX_PROMPT_WAIT = 2.0  # seconds that a new prompt may spend behind other prompts
_PROMPT_SHARE = 0.15  # of each step stays free for prompts, or a full batch would never start its last
_REMEMBERED = 256  # replies
_FIRST_GUESS = (512,) * 8  # lengths that stand in until real ones push them out of the quantile
_LONG, _TYPICAL = 0.9, 0.5  # quantiles


@dataclass(frozen=True, slots=True)
class Load:
    """One sequence, at one moment."""

    length: int
    unread: int  # prompt tokens not yet computed; 0 once it streams
    most: int  # the tokens that it may still write
    least: int = 0  # and those that it must
    written: int = 0


class _Forecast(NamedTuple):
    length: int
    unread: int
    remaining: int


class Admission:
    """Judges by the learnt step cost, and by the lengths of recent replies."""

    def __init__(self, pacer: Pacer, *, max_sequences: int, layout: CacheLayout) -> None:
        self._pacer = pacer
        self._max_sequences = max_sequences
        self._layout = layout
        self._lengths = deque(_FIRST_GUESS, _REMEMBERED)

    def observe(self, length: int, *, cut_short: bool) -> None:
        """Learn from a finished reply. One cut short by its limit shows only that replies get that long."""
        if not cut_short or length >= _expected_length(sorted(self._lengths.copy()), 0, _TYPICAL):
            self._lengths.append(length)

    def admits(self, active: Sequence[Load], new: Sequence[Load]) -> bool:
        limit = self._pacer.step_limit
        if limit is None or not active:
            return True
        if len(active) + len(new) > self._max_sequences or self._prompt_seconds(active) > _MAX_PROMPT_WAIT:
            return False
        for streams, context in _peaks(self._forecast([*active, *new], _LONG)):
            keeps_pace = self._pacer.mixed_seconds(streams, context) <= limit * (1 - _PROMPT_SHARE)
            if not (keeps_pace and self._fits(streams, context)):
                return False
        return True

    def retry_after(self, active: Sequence[Load]) -> float:
        """Seconds until the waiting prompts are nearly read and the first sequence has ended."""
        if not active:
            return 0.0
        step = self._pacer.decode_seconds(len(active), sum(load.length for load in active))
        first_end = step * min(each.remaining for each in self._forecast(active, _TYPICAL))
        return min(max(first_end, self._prompt_seconds(active) - _MAX_PROMPT_WAIT), MAX_RETRY_AFTER)

    def _fits(self, count: int, context: int) -> bool:
        """A preempted stream would stall. With windows, sequences of equal length take the most blocks."""
        layout = self._layout
        return count * layout.most_held(context // max(1, count) + layout.block_size) <= layout.blocks

    def _forecast(self, loads: Sequence[Load], quantile: float) -> list[_Forecast]:
        lengths = sorted(self._lengths.copy())  # the copy is atomic, and other threads append
        usual = _expected_length(lengths, 0, _LONG)
        # Replies that are running longer than usual are news too, and more recent than any finished one.
        running_long = [2 * load.written for load in loads if load.written > usual > load.least]
        lengths = sorted(lengths + running_long)
        forecasts = []
        for load in loads:
            remaining = _expected_length(lengths, load.written, quantile) - load.written
            forecasts.append(_Forecast(load.length, load.unread, min(max(remaining, load.least), load.most)))
        return forecasts

    def _prompt_seconds(self, loads: Sequence[Load]) -> float:
        """How long the unread prompts will take, in the part of each step that streams leave them."""
        pacer = self._pacer
        work = sum(
            pacer.chunk_seconds(each.length - each.unread, each.unread) for each in loads if each.unread
        )
        streams = [load.length for load in loads if not load.unread]
        if pacer.step_limit is None or not streams:
            return work
        taken = pacer.mixed_seconds(len(streams), sum(streams)) / pacer.step_limit
        return work / max(1 - taken, _PROMPT_SHARE)


def _expected_length(lengths: list[int], written: int, quantile: float) -> int:
    """That quantile of the sorted `lengths` that exceed `written`; twice `written` if none does."""
    first = bisect_right(lengths, written)
    longer = len(lengths) - first
    if not longer:
        return 2 * written
    return lengths[first + int(longer * quantile)]


def _peaks(forecasts: Sequence[_Forecast]) -> Iterator[tuple[int, int]]:
    """(sequences, total context) just before each sequence ends: steps only grow between those moments.

    A sequence whose prompt is unread starts later than the streams, and so may outlast any of them.
    """
    starting = [each for each in forecasts if each.unread]
    yield len(starting), sum(each.length + each.remaining for each in starting)
    context = 0
    streams = sorted((each for each in forecasts if not each.unread), key=lambda each: -each.remaining)
    for count, stream in enumerate(streams, start=1):
        context += stream.length
        grown = sum(each.length + min(each.remaining, stream.remaining) for each in starting)
        yield count + len(starting), context + count * stream.remaining + grown
