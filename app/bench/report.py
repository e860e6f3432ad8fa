"""The HTML report: one file that needs no network and runs no script."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from importlib.resources import files

from jinja2 import Template

from app.bench.plots import Plot
from app.bench.summary import summarize_run
from app.bench.tables import cells, headings, problems
from app.client.records import SECOND, Run


def report_text(
    runs: Sequence[Run], images: Mapping[Plot, bytes], left_out: str, stand_ins: Mapping[str, str]
) -> str:
    """`left_out` says which plots are missing. `stand_ins` are what legends show in place of some labels."""
    source = (files("app.bench") / "report.html").read_text(encoding="utf-8")
    template: Template = Template(source, autoescape=True, trim_blocks=True)
    figures = []
    for plot, wide in images.items():
        narrow = plot.png(runs, narrow=True) or wide
        figures.append((plot, _url(wide), _url(narrow)))
    return template.render(
        runs=runs,
        images=figures,
        left_out=left_out,
        stand_ins=stand_ins,
        summarize_run=summarize_run,
        headings=headings,
        cells=cells,
        problems=problems,
        started=_started,
    )


def _url(png: bytes) -> str:
    return f"data:image/png;base64,{b64encode(png).decode()}"


def _started(run: Run) -> str:
    return f"{datetime.fromtimestamp(run.records[0].sent / SECOND, UTC):%Y-%m-%d %H:%M} UTC"
