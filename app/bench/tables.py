"""Summaries as rows: for the terminal, the report and CSV."""

import csv
import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import fields

from rich import box
from rich.table import Table

from app.bench.summary import Percentiles, Summary, summarize_run
from app.client.records import Mode, Outcome, Run

LEVEL_NAMES = {Mode.STEADY: "Clients", Mode.POISSON: "Rate", Mode.RAMP: "Launched"}
_MOST_PROBLEMS = 5
_ONE_TABLE_WIDTH = 105
_AMOUNT_COLUMNS = range(5)
_TIME_COLUMNS = (0, 5, 6, 7)


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0f}" if value >= 99.95 else f"{value:.1f}"


def headings(mode: Mode) -> list[str]:
    return [
        LEVEL_NAMES[mode],
        "In\nflight",
        "Done/\nrefused/\nerrors",
        "Tok/s\nin all",
        "Tok/s\neach",
        "First token\nms\np50/p90/p99",
        "Gap\nms\np50/p90/p99",
        "Latency\nms\np50/p90/p99",
    ]


def cells(summary: Summary) -> list[str]:
    spreads = (summary.first_token_ms, summary.gap_ms, summary.latency_ms)
    return [
        f"{summary.level:g}",
        number(summary.in_flight),
        f"{summary.completed}/{summary.refused}/{summary.errors}",
        number(summary.tokens_per_second),
        number(summary.stream_tokens_per_second),
        *("/".join(map(number, spread)) for spread in spreads),
    ]


def terminal_tables(summaries: Sequence[Summary], width: int) -> list[Table]:
    """One table, or one of amounts and one of times where the terminal is narrow."""
    titles, rows = headings(summaries[0].mode), [cells(summary) for summary in summaries]
    layout: list[Sequence[int]] = (
        [range(len(titles))] if width >= _ONE_TABLE_WIDTH else [_AMOUNT_COLUMNS, _TIME_COLUMNS]
    )
    tables = []
    for columns in layout:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for column in columns:
            table.add_column(titles[column], justify="right", overflow="fold")
        for row in rows:
            table.add_row(*(row[column] for column in columns))
        tables.append(table)
    return tables


def problems(run: Run) -> list[str]:
    """What the figures alone would hide."""
    records = run.records
    causes = Counter(f"{record.outcome}: {record.detail}" for record in records if record.detail)
    lines = [f"{count} × {cause}" for cause, count in causes.most_common(_MOST_PROBLEMS)]
    if len(causes) > _MOST_PROBLEMS:
        lines.append(f"{len(causes) - _MOST_PROBLEMS} more causes are in the export file")
    interrupted = sum(record.outcome is Outcome.INTERRUPTED for record in records)
    if interrupted:
        lines.append(f"{interrupted} × interrupted: their tokens count only if the server had sent usage")
    completed = [record for record in records if record.outcome is Outcome.COMPLETED]
    uncounted = sum(record.completion_tokens is None for record in completed)
    if uncounted:
        lines.append(f"{uncounted} × completed without usage: their tokens are not counted")
    return lines


def csv_text(runs: Sequence[Run]) -> str:
    rows = [{"run": _as_text(run.label), **_flatten(row)} for run in runs for row in summarize_run(run)]
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _flatten(summary: Summary) -> dict[str, object]:
    row: dict[str, object] = {}
    for field in fields(summary):
        name, value = field.name, getattr(summary, field.name)
        if isinstance(value, Percentiles):
            row |= {f"{name}_{share}": figure for share, figure in value._asdict().items()}
        else:
            row[name] = value
    return {name: round(value, 3) if isinstance(value, float) else value for name, value in row.items()}


def _as_text(cell: str) -> str:
    """A label may come from the server, and a spreadsheet would run one that looks like a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
