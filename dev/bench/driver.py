"""Runs each workload on each contender, in turns, so that a noisy spell falls on all of them alike."""

import random
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from app.client.errors import CommandError
from dev.bench.contenders import Contender, Running
from dev.bench.figures import Figures
from dev.bench.workloads import Load, Perplexity
from dev.results import say
from dev.servers import StartError

Workloads = Mapping[str, Load | Perplexity]


def compare(
    contenders: Sequence[Contender], model: str, workloads: Workloads, *, rounds: int, alone: bool = False
) -> Figures:
    """Prints each figure as it comes, and a table at the end, even after Ctrl-C."""
    figures = Figures([contender.label for contender in contenders])
    order = list(enumerate(contenders))
    with tempfile.TemporaryDirectory() as scratch:
        try:
            for _ in range(rounds):
                figures.begin_round()
                seed = random.randrange(10**9)  # new prompts, since a running peer has cached the last ones
                groups = [[entry] for entry in order] if alone else [order]
                for group in groups:
                    _run_side_by_side(dict(group), model, workloads, seed, Path(scratch), figures)
                order.reverse()  # so that none always goes first
        finally:
            figures.print()
    return figures


def _run_side_by_side(
    contenders: dict[int, Contender],
    model: str,
    workloads: Workloads,
    seed: int,
    scratch: Path,
    figures: Figures,
) -> None:
    """`contenders` are keyed by their columns in `figures`."""
    with ExitStack() as stack:
        servers: dict[int, Running] = {}
        for column, contender in contenders.items():
            try:
                servers[column] = stack.enter_context(contender.running(model, scratch))
            except StartError as error:
                figures.fail(column, "start", error)
                continue
            say(f"{contender.label}: {servers[column].kernels()}")
            figures.add(column, "start", servers[column].start_figures())
        for name, workload in workloads.items():
            for column, server in servers.items():
                try:
                    figures.add(column, name, workload.measure(server, name, seed))
                except CommandError as error:
                    figures.fail(column, name, error)
