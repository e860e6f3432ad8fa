"""Where a run's results go: the terminal, and the files that were asked for."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from app.bench.export import export_text
from app.bench.summary import summarize_run
from app.bench.tables import csv_text, problems, terminal_tables
from app.client.errors import CommandError
from app.client.records import Run
from app.client.terminal import console


@dataclass(frozen=True, kw_only=True)
class Outputs:
    export: Path | None = None
    csv: Path | None = None
    html: Path | None = None
    plot_dir: Path | None = None

    def check(self, inputs: Sequence[Path]) -> None:
        """Fail before the run, not after it."""
        if (self.html or self.plot_dir) and not find_spec("matplotlib"):
            raise CommandError("--html and --plot-dir need matplotlib: pip install matplotlib")
        taken = {path.resolve() for path in inputs}
        for path in filter(None, (self.export, self.csv, self.html, self.plot_dir)):
            if path.resolve() in taken:
                raise CommandError(
                    f"{path} is named twice, and would be overwritten; give each file its own name"
                )
            taken.add(path.resolve())
            _check_writable(path, is_folder=path == self.plot_dir)

    def deliver(self, runs: Sequence[Run]) -> None:
        """Show and save every run. The export file holds the last one."""
        out = console()
        for run in runs:
            out.print(f"\n{run.label}", style="bold")
            out.print(*terminal_tables(summarize_run(run), out.width))
            for line in problems(run):
                out.print(line, soft_wrap=True)
        if self.export:
            _write(self.export, export_text(runs[-1]))
        if self.csv:
            _write(self.csv, csv_text(runs))
        if self.html or self.plot_dir:
            self._draw(runs)

    def _draw(self, runs: Sequence[Run]) -> None:
        from app.bench.legends import legend_of  # matplotlib is an extra
        from app.bench.plots import PLOTS
        from app.bench.report import report_text

        drawn = {plot: plot.png(runs) for plot in PLOTS}
        images = {plot: image for plot, image in drawn.items() if image}
        titles = [plot.title.lower() for plot in PLOTS if plot not in images]
        left_out = ""
        if titles:
            left_out = f"Too few requests produced tokens, so there is no plot of {'; '.join(titles)}."
            console(stderr=True).print(left_out, soft_wrap=True)
        stand_ins = legend_of([run.label for run in runs]).stand_ins
        for label, stand_in in stand_ins.items():
            cure = "Install one that can, such as Noto Sans CJK for Chinese"
            note = f'No installed font can draw "{label}", so the plots call it "{stand_in}". {cure}.'
            console(stderr=True).print(note, soft_wrap=True)
        if self.html:
            _write(self.html, report_text(runs, images, left_out, stand_ins))
        if self.plot_dir:
            for plot, image in images.items():
                _write(self.plot_dir / f"{plot.name}.png", image)


def _check_writable(path: Path, *, is_folder: bool) -> None:
    """`path` need not exist yet, nor the folders above it."""
    places = (path, *path.resolve().parents)
    nearest = next(place for place in places if os.path.exists(place))  # noqa: PTH110
    must_be_folder = is_folder or nearest != path
    if must_be_folder and not nearest.is_dir():
        raise CommandError(f"cannot write {path}: {nearest} is not a folder")
    if nearest.is_dir() and not must_be_folder:
        raise CommandError(f"cannot write {path}: {nearest} is a folder")
    if not os.access(nearest, os.W_OK):
        raise CommandError(f"cannot write {path}: {nearest} is read-only")


def _write(path: Path, content: str | bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from None
    console(stderr=True).print(f"Wrote {path}", soft_wrap=True)
