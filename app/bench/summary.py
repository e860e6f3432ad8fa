"""The statistics of each level, or of each segment of a ramp."""

import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from app.client.records import MILLISECOND, SECOND, Experiment, Mode, Outcome, Record, Run


class Percentiles(NamedTuple):
    p50: float | None
    p90: float | None
    p99: float | None


@dataclass(frozen=True, kw_only=True)
class Summary:
    """One window of time. A figure that nothing in it measured is None.

    Counts, first tokens and latencies are those of the requests sent in the window. Gaps, speeds and
    throughput are those of every response that arrived in it.
    """

    mode: Mode
    level: float  # clients, requests a second, or requests launched so far
    seconds: float
    in_flight: float  # the mean over the window
    requests: int
    completed: int
    refused: int
    errors: int
    tokens_per_second: float | None
    requests_per_second: float
    stream_tokens_per_second: float | None  # the median stream's
    first_token_ms: Percentiles
    gap_ms: Percentiles
    latency_ms: Percentiles


def percentile(values: Iterable[float | None], share: float) -> float | None:
    """Interpolates between the two nearest values, as NumPy does."""
    ordered = sorted(value for value in values if value is not None)
    if not ordered:
        return None
    place = share * (len(ordered) - 1)
    low, high = ordered[math.floor(place)], ordered[math.ceil(place)]
    return low + (high - low) * (place % 1)


def summarize_run(run: Run) -> list[Summary]:
    return [summary for experiment in run.experiments for summary in summarize(experiment)]


def summarize(experiment: Experiment) -> list[Summary]:
    sent = [record.sent for record in experiment.records]  # in order, as they were launched
    cuts = [0, *(bisect_left(sent, moment) for moment in experiment.boundaries[1:-1]), len(sent)]
    windows = zip(itertools.pairwise(experiment.boundaries), itertools.pairwise(cuts), strict=True)
    return [
        _summarize_window(experiment, start, end, first, last)
        for (start, end), (first, last) in windows
        if first < last
    ]


def _summarize_window(experiment: Experiment, start: int, end: int, first: int, last: int) -> Summary:
    """The time from `start` to `end`, in which the records from `first` up to `last` were launched."""
    launched = experiment.records[first:last]
    completed = [record for record in launched if record.outcome is Outcome.COMPLETED]
    open_now = [record for record in experiment.records[:last] if record.ended >= start]
    portions = [_portion(record, start, end) for record in open_now]
    tokens = [portion.tokens for portion in portions if portion.tokens is not None]
    span = max(end - start, 1)
    finished = sum(record.outcome is Outcome.COMPLETED and start < record.ended <= end for record in open_now)
    time_in_flight = sum(min(record.ended, end) - max(record.sent, start) for record in open_now)
    return Summary(
        mode=experiment.mode,
        level=last if experiment.mode is Mode.RAMP else experiment.value,
        seconds=span / SECOND,
        in_flight=time_in_flight / span,
        requests=len(launched),
        completed=len(completed),
        refused=sum(record.outcome is Outcome.REFUSED for record in launched),
        errors=sum(record.outcome is Outcome.ERROR for record in launched),
        tokens_per_second=sum(tokens) * SECOND / span if tokens else None,
        requests_per_second=finished * SECOND / span,
        stream_tokens_per_second=percentile((portion.tokens_per_second for portion in portions), 0.5),
        first_token_ms=_percentiles([record.first_token_ms for record in launched]),
        gap_ms=_percentiles([gap / MILLISECOND for portion in portions for gap in portion.gaps]),
        latency_ms=_percentiles([record.latency_ms for record in completed]),
    )


class _Portion(NamedTuple):
    """The part of one stream that arrived in a window."""

    gaps: list[float]
    tokens: float | None = None
    tokens_per_second: float | None = None


def _portion(record: Record, start: int, end: int) -> _Portion:
    times = record.response_times
    low, high = bisect_right(times, start), bisect_right(times, end)
    gaps = _gaps(times[max(low - 1, 0) : high])
    if not record.completion_tokens or record.outcome is Outcome.ERROR or low == high:
        return _Portion(gaps)
    if len(times) == 1:
        return _Portion(gaps, record.completion_tokens)
    # `usage` gives only the total: the first response counts as one token, and the others share the rest.
    later_tokens = (record.completion_tokens - 1) * len(gaps) / (len(times) - 1)
    tokens = later_tokens + 1 if low == 0 else later_tokens
    speed = later_tokens * SECOND / sum(gaps) if any(gaps) else None
    return _Portion(gaps, tokens, speed)


def _gaps(times: Sequence[int]) -> list[float]:
    """The wait before each response but the first. Those that arrived together share one wait."""
    gaps: list[float] = []
    previous = times[0] if times else 0
    for arrived, burst in itertools.groupby(times[1:]):
        size = len(list(burst))
        gaps += [(arrived - previous) / size] * size
        previous = arrived
    return gaps


def _percentiles(values: Sequence[float | None]) -> Percentiles:
    return Percentiles(*(percentile(values, share) for share in (0.5, 0.9, 0.99)))
