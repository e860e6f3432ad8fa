"""The profiler's option syntax: ranges, lengths and request parameters."""

import math
from collections.abc import Callable
from decimal import Decimal

from app.client.errors import CommandError

MAX_CONCURRENCY = 100_000
MAX_RATE = 100_000
MAX_RATE_LEVELS = 1_000
MAX_LENGTH = 10_000_000


def parse_ramp(text: str) -> range:
    """`start:end[:step]` as the number launched after each launch: `4:8:2` is 4, 6, 8."""
    option = "--periodic-concurrency-range"
    numbers = _whole_numbers(option, text, ":", "start:end[:step]", MAX_CONCURRENCY)
    if len(numbers) not in (2, 3):
        raise CommandError(f"{option} must be start:end[:step], not {text!r}")
    ramp = _span(option, *numbers)
    if ramp[-1] != numbers[1]:
        difference = f"end - start ({numbers[1]} - {ramp.start})"
        raise CommandError(f"{option}: the step ({ramp.step}) must divide {difference}")
    return ramp


def parse_levels(text: str) -> list[int]:
    """`start[:end[:step]]`, or a list such as `1,2,4,8`."""
    option, form = "--concurrency-range", "start[:end[:step]] or a list such as 1,2,4"
    is_list = "," in text
    numbers = _whole_numbers(option, text, "," if is_list else ":", form, MAX_CONCURRENCY)
    if is_list or len(numbers) == 1:
        for level in numbers:
            _check_start(option, level)
        return numbers
    if len(numbers) > 3:
        raise CommandError(f"{option} must be {form}, not {text!r}")
    return list(_span(option, *numbers))


def parse_rates(text: str) -> list[float]:
    """Requests a second: `start[:end[:step]]`, or a list such as `0.5,1,2`."""
    try:
        numbers = [float(part) for part in text.split("," if "," in text else ":")]
    except ValueError:
        numbers = []
    if not numbers or text.count(":") > 2:
        raise CommandError(
            f"--request-rate must be start[:end[:step]] or a list such as 0.5,1,2, not {text!r}"
        )
    if not all(0.001 <= number <= MAX_RATE for number in numbers):
        raise CommandError(f"--request-rate: each number must be from 0.001 to {MAX_RATE:,}, not {text!r}")
    if ":" not in text:
        return numbers
    return _rates(*(Decimal(str(number)) for number in numbers))


def _rates(start: Decimal, end: Decimal, step: Decimal = Decimal(1)) -> list[float]:
    """In decimal, so that 0.1:0.3:0.1 ends at 0.3."""
    if start > end:
        raise CommandError(f"--request-rate: the start ({start}) is above the end ({end})")
    count = int((end - start) / step) + 1
    if count > MAX_RATE_LEVELS:
        raise CommandError(
            f"--request-rate: {count:,} levels are more than {MAX_RATE_LEVELS:,}; raise the step"
        )
    return [float(start + index * step) for index in range(count)]


def parse_length(option: str, text: str) -> tuple[int, int]:
    """`N`, or `low:high` for lengths drawn evenly from that range."""
    numbers = _whole_numbers(option, text, ":", "N or low:high", MAX_LENGTH)
    if len(numbers) > 2:
        raise CommandError(f"{option} must be N or low:high, not {text!r}")
    lengths = _span(option, numbers[0], numbers[-1])
    return lengths[0], lengths[-1]


def parse_parameter(text: str) -> tuple[str, object]:
    """`name:value:type`. The value may hold colons."""
    name, _, rest = text.partition(":")
    value, colon, kind = rest.rpartition(":")
    name, kind = name.strip(), kind.strip().lower()
    if not name or not colon:
        raise CommandError(f"--request-parameter must be name:value:type, such as top_k:40:int, not {text!r}")
    if kind not in _TYPES:
        raise CommandError(f"--request-parameter {name}: the type must be {', '.join(_TYPES)}, not {kind!r}")
    try:
        return name, _TYPES[kind](value)
    except (ValueError, KeyError):
        raise CommandError(f"--request-parameter {name}: {value!r} is not a valid {kind}") from None


def _whole_numbers(option: str, text: str, separator: str, form: str, most: int) -> list[int]:
    try:
        numbers = [int(part) for part in text.split(separator)]
    except ValueError:
        raise CommandError(f"{option} must be {form}, in whole numbers, not {text!r}") from None
    if max(numbers) > most:
        raise CommandError(f"{option}: {max(numbers):,} is above the limit of {most:,}")
    return numbers


def _check_start(option: str, start: int) -> None:
    if start < 1:
        raise CommandError(f"{option} must start at 1 or more, not {start}")


def _span(option: str, start: int, end: int, step: int = 1) -> range:
    _check_start(option, start)
    if step < 1:
        raise CommandError(f"{option}: the step must be 1 or more, not {step}")
    if start > end:
        raise CommandError(f"{option}: the start ({start}) is above the end ({end})")
    return range(start, end + 1, step)


def _boolean(text: str) -> bool:
    words = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
    return words[text.strip().lower()]


def _finite(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError("JSON has no such number")
    return number


_TYPES: dict[str, Callable[[str], object]] = {"bool": _boolean, "int": int, "float": _finite, "string": str}
