"""The load that `bench` was asked for, checked before anything is sent."""

import math
from dataclasses import dataclass

from app.bench.workload import Workload
from app.client.errors import CommandError
from app.client.records import Mode
from app.client.syntax import parse_levels, parse_ramp, parse_rates

DEFAULT_PERIOD = 10
# The size of a level that has neither a count nor a duration.
_REQUESTS_PER_CLIENT = 4
_SECONDS_PER_RATE = 20
_FEWEST_REQUESTS = 10


@dataclass(frozen=True)
class Levels:
    """Steady or Poisson levels, one after another."""

    mode: Mode
    values: list[int] | list[float]
    count: int | None = None
    seconds: float = math.inf

    def requests_at(self, value: float) -> int | None:
        """None where only time ends the level."""
        if self.count is not None or self.seconds != math.inf:
            return self.count
        factor = _REQUESTS_PER_CLIENT if self.mode is Mode.STEADY else _SECONDS_PER_RATE
        return max(_FEWEST_REQUESTS, math.ceil(value * factor))


@dataclass(frozen=True)
class Ramp:
    totals: range
    period: int


def plan_load(
    workload: Workload,
    *,
    levels: str | None = None,
    rates: str | None = None,
    ramp: str | None = None,
    period: int | None = None,
    count: int | None = None,
    seconds: float | None = None,
) -> Levels | Ramp:
    modes = {"--concurrency-range": levels, "--request-rate": rates, "--periodic-concurrency-range": ramp}
    given = [name for name, text in modes.items() if text is not None]
    if len(given) > 1:
        raise CommandError(f"{' and '.join(given)} cannot be combined: a run has one mode")
    if ramp is not None:
        if count is not None or seconds is not None:
            raise CommandError("a ramp launches exactly its end; leave out --request-count and --duration")
        return _plan_ramp(parse_ramp(ramp), DEFAULT_PERIOD if period is None else period, workload)
    if period is not None:
        raise CommandError("--request-period needs --periodic-concurrency-range")
    if seconds is not None and not 0 < seconds < math.inf:
        raise CommandError(f"--duration must be a number of seconds above 0, not {seconds}")
    if rates is not None:
        return Levels(Mode.POISSON, parse_rates(rates), count, seconds or math.inf)
    clients = [1] if levels is None else parse_levels(levels)
    if count is not None and count < max(clients):
        raise CommandError(
            f"--request-count ({count}) is too few to keep {max(clients)} clients busy; raise it"
        )
    return Levels(Mode.STEADY, clients, count, seconds or math.inf)


def _plan_ramp(totals: range, period: int, workload: Workload) -> Ramp:
    if period < 1:
        raise CommandError(f"--request-period must be 1 or more, not {period}")
    limit = workload.least_max_tokens()
    if period > limit:
        raise CommandError(
            f"--request-period ({period}) is above max_tokens ({limit}), so no request could reach it; "
            "lower the period or raise --max-tokens"
        )
    return Ramp(totals, period)
