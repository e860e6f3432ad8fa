"""How the scripts here report: lines as they go, then a Markdown table."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Check(NamedTuple):
    name: str
    measured: str
    wanted: str
    passed: bool


def say(line: str) -> None:
    print(line, flush=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (headings, *rows)]
    say("\n".join(["", lines[0], "|---" * len(headings) + "|", *lines[1:]]))


def conclude(checks: Sequence[Check]) -> int:
    """Print the checks, and return the exit status."""
    rows = [(*check[:3], "yes" if check.passed else "**no**") for check in checks]
    print_table(("Check", "Measured", "Wanted", "Met"), rows)
    return 0 if all(check.passed for check in checks) else 1
