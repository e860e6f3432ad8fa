"""What a comparison has measured, and its table."""

from collections.abc import Mapping, Sequence
from statistics import median

from dev.results import print_table, say

_Key = tuple[str, str, int]  # the figure, the workload and the contender's column


class Figures:
    """Ratios are to the first contender, within a round. The table has their median and range."""

    def __init__(self, labels: Sequence[str]) -> None:
        self.labels = labels
        self.failures = 0
        self._rounds: list[dict[_Key, float]] = []

    def begin_round(self) -> None:
        self._rounds.append({})

    def add(self, column: int, workload: str, measured: Mapping[str, float | None]) -> None:
        values = {figure: value for figure, value in measured.items() if value is not None}
        for figure, value in values.items():
            self._rounds[-1][figure, workload, column] = value
        text = "; ".join(f"{figure} {_number(value)}" for figure, value in values.items())
        if text:
            say(f"Round {len(self._rounds)}, {self.labels[column]}, {workload}: {text}")

    def fail(self, column: int, workload: str, error: Exception) -> None:
        self.failures += 1
        say(f"Round {len(self._rounds)}, {self.labels[column]}, {workload} DOES NOT COUNT: {error}")

    def median(self, figure: str, workload: str, column: int) -> float | None:
        key = figure, workload, column
        values = [measured[key] for measured in self._rounds if key in measured]
        return median(values) if values else None

    def ratios(self, figure: str, workload: str, column: int) -> list[float]:
        key, first = (figure, workload, column), (figure, workload, 0)
        return [each[key] / each[first] for each in self._rounds if key in each and each.get(first)]

    def print(self) -> None:
        workloads: dict[str, dict[str, None]] = {}  # of each figure, in the order in which they came
        for measured in self._rounds:
            for figure, workload, _ in measured:
                workloads.setdefault(figure, {})[workload] = None
        rows = []
        for figure in workloads:
            for workload in workloads[figure]:
                cells = [self._cell(figure, workload, column) for column in range(len(self.labels))]
                rows.append([figure, f"`{workload}`", *cells])
        print_table(("Median", "Workload", *self.labels), rows)
        if self.failures:
            say(f"\nRuns that do not count: {self.failures}")

    def _cell(self, figure: str, workload: str, column: int) -> str:
        value = self.median(figure, workload, column)
        if value is None:
            return ""
        ratios = self.ratios(figure, workload, column)
        if column == 0 or not ratios:
            return _number(value)
        spread = f" ({min(ratios):.3f}–{max(ratios):.3f})" if len(ratios) > 1 else ""
        return f"{_number(value)}, {median(ratios):.3f}×{spread}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"
