"""What a run shows on standard error."""

import time

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from app.batch.results import Results
from app.client.records import Body
from app.client.terminal import console, printable

_ERRORS_SHOWN = 5
_SECONDS_BETWEEN_LINES = 10


class BatchProgress(Progress):
    """A bar in a terminal; in a log, a line now and then."""

    def __init__(self, results: Results, total: int) -> None:
        columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn())
        super().__init__(*columns, console=console(stderr=True), refresh_per_second=2, transient=True)
        self._results = results
        self._total = total
        self._task = self.add_task("", total=total, completed=results.done)
        self._errors_shown = 0
        self._last_line_at = time.monotonic()

    @property
    def summary(self) -> str:
        return f"{self._results.done:,} of {self._total:,} rows done, {self._results.failed:,} failed"

    def note(self, text: str) -> None:
        self.console.print(printable(text), soft_wrap=True)

    def keep(self, result: Body) -> None:
        self._results.add(result)
        self.update(self._task, advance=1, description=f"{self._results.failed:,} failed")
        if result["error"] and self._errors_shown < _ERRORS_SHOWN:
            self._errors_shown += 1
            self.note(f"Row {result['row']} failed: {result['error']['message']}")
        if not self.console.is_terminal and time.monotonic() - self._last_line_at > _SECONDS_BETWEEN_LINES:
            self._last_line_at = time.monotonic()
            self.note(self.summary)
