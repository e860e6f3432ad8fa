"""The report's plots. Each one overlays every run, in a colour of its own."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from app.bench.legends import legend_of
from app.bench.summary import summarize_run
from app.client.records import SECOND, Mode, Outcome, Run

_MOST_LABELLED_POINTS = 12


@dataclass(frozen=True)
class _Size:
    width: float  # inches
    height: float  # without the legend
    dpi: int
    title_points: int
    legend_characters: int  # in a line


_WIDE = _Size(width=7, height=4.2, dpi=120, title_points=12, legend_characters=80)
_NARROW = _Size(width=3.8, height=3.2, dpi=200, title_points=10, legend_characters=40)
_LEGEND_LINE_INCHES = 0.16


@dataclass(frozen=True)
class Plot:
    name: str
    title: str
    x_label: str
    y_label: str
    note: str
    draw: Callable[[Axes, Run, str], None]

    def png(self, runs: Sequence[Run], *, narrow: bool = False) -> bytes | None:
        """None if there is nothing to draw. `narrow` is for a phone, where the usual text would be tiny."""
        size = _NARROW if narrow else _WIDE
        legend = legend_of([run.label for run in runs])
        labels = legend.wrapped(size.legend_characters)
        legend_lines = sum(label.count("\n") + 1 for label in labels)
        height = size.height + _LEGEND_LINE_INCHES * legend_lines
        # A label is a user's text, and no formula.
        with rc_context({"font.family": legend.families, "text.parse_math": False}):
            figure = Figure(figsize=(size.width, height), dpi=size.dpi, layout="constrained")
            figure.suptitle(self.title, fontsize=size.title_points)
            axes = figure.add_subplot(xlabel=self.x_label, ylabel=self.y_label)
            colours = [f"C{index}" for index in range(len(runs))]
            for run, colour in zip(runs, colours, strict=True):
                self.draw(axes, run, colour)
            if not axes.collections and not any(len(line.get_path()) for line in axes.lines):
                return None
            _style(axes)
            keys = [Line2D([], [], color=colour, linewidth=3) for colour in colours]
            figure.legend(keys, labels, loc="outside lower center", frameon=False, fontsize=9)
            image = io.BytesIO()
            figure.savefig(image, format="png")
        return image.getvalue()


def _style(axes: Axes) -> None:
    """Both axes start at zero."""
    axes.update_datalim([(0, 0)])
    axes.autoscale_view()
    axes.set_xlim(left=0)
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _timeline(axes: Axes, run: Run, colour: str) -> None:
    records = run.records
    rows = range(1, len(records) + 1)
    sent = [(record.sent - records[0].sent) / SECOND for record in records]
    ended = [(record.ended - records[0].sent) / SECOND for record in records]
    waits = [
        record.latency_ms if record.first_token_ms is None else record.first_token_ms for record in records
    ]
    first = [start + wait / 1000 for start, wait in zip(sent, waits, strict=True)]
    width = min(5, max(0.5, 130 / len(records)))
    axes.hlines(rows, sent, first, colors=colour, linewidth=width, alpha=0.25)
    axes.hlines(rows, first, ended, colors=colour, linewidth=width, alpha=0.8)
    for outcome, marker in ((Outcome.REFUSED, "o"), (Outcome.ERROR, "x")):
        marked = [index for index, record in enumerate(records) if record.outcome is outcome]
        x, y = [ended[index] for index in marked], [rows[index] for index in marked]
        axes.plot(x, y, marker, color=colour, fillstyle="none", markersize=5)
    axes.locator_params(axis="y", integer=True)


def _gap(axes: Axes, run: Run, colour: str) -> None:
    rows = sorted(summarize_run(run), key=lambda row: row.in_flight)
    points = [(row.in_flight, row.gap_ms.p50, row.gap_ms.p99) for row in rows if row.gap_ms.p50 is not None]
    if not points:
        return
    x, median, worst = zip(*points, strict=True)
    joined = rows[0].mode is not Mode.RAMP  # A ramp comes back to the same concurrency many times.
    axes.plot(x, median, "o-" if joined else "o", color=colour, markersize=4)
    axes.plot(x, worst, "^:" if joined else "^", color=colour, markersize=4, alpha=0.4)


def _throughput(axes: Axes, run: Run, colour: str) -> None:
    rows = summarize_run(run)
    points = [
        (row.stream_tokens_per_second, row.tokens_per_second, row.level)
        for row in rows
        if row.stream_tokens_per_second and row.tokens_per_second
    ]
    speeds = [speed for speed, _, _ in points]
    throughputs = [throughput for _, throughput, _ in points]
    if len(points) > _MOST_LABELLED_POINTS:
        axes.plot(speeds, throughputs, "o", color=colour, markersize=4)
        return
    axes.plot(speeds, throughputs, "o-", color=colour, markersize=4)
    for x, y, level in points:
        axes.annotate(f"{level:g}", (x, y), xytext=(4, 4), textcoords="offset points", color=colour, size=8)


def _first_token(axes: Axes, run: Run, colour: str) -> None:
    _scatter(axes, [(record.prompt_tokens, record.first_token_ms) for record in run.records], colour)


def _latency(axes: Axes, run: Run, colour: str) -> None:
    completed = [record for record in run.records if record.outcome is Outcome.COMPLETED]
    _scatter(axes, [(record.completion_tokens, record.latency_ms) for record in completed], colour)


def _scatter(axes: Axes, points: Sequence[tuple[int | None, float | None]], colour: str) -> None:
    known = [(x, y) for x, y in points if x is not None and y is not None]
    axes.plot([x for x, _ in known], [y for _, y in known], "o", color=colour, markersize=4, alpha=0.6)


PLOTS = (
    Plot(
        "timeline",
        "Each request's timeline",
        "Seconds from the start",
        "Request",
        "Pale while it waits for its first token, then solid. A ring is a refusal, a cross an error.",
        _timeline,
    ),
    Plot(
        "gap",
        "Gap between tokens against concurrency",
        "Mean requests in flight",
        "Gap, ms (● p50, ▲ p99)",
        "One pair of points for each level or segment.",
        _gap,
    ),
    Plot(
        "throughput",
        "Throughput against speed per stream",
        "Tokens a second for the median stream",
        "Tokens a second in all",
        "More load moves up and to the left. Choose the highest point that is still fast enough.",
        _throughput,
    ),
    Plot(
        "first-token",
        "Time to first token against prompt length",
        "Prompt tokens",
        "Time to first token, ms",
        "One point for each request. --prompt-tokens LOW:HIGH spreads them out.",
        _first_token,
    ),
    Plot(
        "latency",
        "Latency against generation length",
        "Generated tokens",
        "Request latency, ms",
        "One point for each completed request. --max-tokens LOW:HIGH spreads them out.",
        _latency,
    ),
)
