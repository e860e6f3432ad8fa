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
class Plot:
    name: str
    title: str
    x_label: str
    y_label: str
    note: str
    draw: Callable[[Axes, Run, str], None]

    def png(self, runs: Sequence[Run], *, narrow: bool = False) -> bytes | None:
        """None if there is nothing to draw. `narrow` is for a phone, where the usual text would be tiny."""
        size, dpi, legend_width = ((3.8, 3.2), 200, 40) if narrow else ((7, 4.2), 120, 80)
        legend = legend_of([run.label for run in runs])
        labels = legend.wrapped(legend_width)
        height = size[1] + 0.16 * sum(label.count("\n") + 1 for label in labels)
        with rc_context(
            {"text.parse_math": False, "font.family": legend.families}
        ):  # Labels are users' text.
            figure = Figure(figsize=(size[0], height), dpi=dpi, layout="constrained")
            figure.suptitle(self.title, fontsize=10 if narrow else 12)
            axes = figure.add_subplot(xlabel=self.x_label, ylabel=self.y_label)
            colours = [f"C{index}" for index in range(len(runs))]
            for run, colour in zip(runs, colours, strict=True):
                self.draw(axes, run, colour)
            if not axes.collections and not any(len(line.get_path()) for line in axes.lines):
                return None
            axes.update_datalim([(0, 0)])
            axes.autoscale_view()
            axes.set_xlim(left=0)
            axes.set_ylim(bottom=0)
            axes.grid(alpha=0.25)
            axes.spines[["top", "right"]].set_visible(False)
            keys = [Line2D([], [], color=colour, linewidth=3) for colour in colours]
            figure.legend(keys, labels, loc="outside lower center", frameon=False, fontsize=9)
            image = io.BytesIO()
            figure.savefig(image, format="png")
        return image.getvalue()


def _timeline(axes: Axes, run: Run, colour: str) -> None:
    records = run.records
    rows = range(1, len(records) + 1)
    sent = [(record.sent - records[0].sent) / SECOND for record in records]
    ended = [(record.ended - records[0].sent) / SECOND for record in records]
    first = [
        start + (record.latency_ms if record.first_token_ms is None else record.first_token_ms) / 1000
        for start, record in zip(sent, records, strict=True)
    ]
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
    few = len(points) <= _MOST_LABELLED_POINTS
    axes.plot(
        [p[0] for p in points], [p[1] for p in points], "o-" if few else "o", color=colour, markersize=4
    )
    for x, y, level in points if few else []:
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
