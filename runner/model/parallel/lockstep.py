"""Makes a pass that fails on one rank fail on all, so that they can retry it together."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from runner.engine.plan import Plan, Span
from runner.errors import EngineError, summary
from runner.model.graphs.buckets import GraphMeter
from runner.model.interface import ExecutorWrapper, StepOutput
from runner.model.paged.executor import PagedExecutor
from runner.model.parallel.collectives import Collective, Collectives
from runner.model.parallel.link import Link
from runner.model.probe import spread

T = TypeVar("T")

_TOKENS = 3


class StepFaultError(RuntimeError):
    """Raised on every rank, for what failed on any. They are still in step."""


def together(link: Link, work: Callable[[], T], recover: Callable[[str], None] | None = None) -> T:
    """The result of `work`, if every rank's succeeds. One whose work fails calls `recover`."""
    fault = None
    try:
        result = work()
    except EngineError:
        raise
    except Exception as error:
        fault = f"rank {link.rank} failed: {summary(error)}"
    if fault and recover:  # Only out here has the traceback let go of the work's tensors.
        recover(fault)
    if faults := list(filter(None, link.poll(fault))):
        raise StepFaultError(faults[0])
    return result


def collectives_of(executor: PagedExecutor, collectives: Collectives) -> list[Collective]:
    """Those of any pass, in order. Their `rows` are for each token, or 0 where they count its outputs."""
    layout = executor.cache.layout
    span = Span.of(0, [0] * _TOKENS, 0, _TOKENS, range(layout.blocks_for(_TOKENS)), outputs=1)
    with collectives.recorded() as record:
        executor.forward(Plan([spread(span, layout)]))
    return [each._replace(rows=each.rows // _TOKENS) for each in record]


class Lockstep(ExecutorWrapper):
    """The `Executor` of one rank's share. Every rank must make the same calls to `forward`."""

    def __init__(self, executor: PagedExecutor, collectives: Collectives, course: list[Collective]) -> None:
        super().__init__(executor)
        self._collectives = collectives
        self._course = course

    def forward(self, plan: Plan, drawn: Tensor | None = None) -> StepOutput:
        link, began = self._collectives.link, self._collectives.count
        if isinstance(self.meter, GraphMeter) and self.meter.buckets.for_step(plan.spans):
            try:  # A replay allocates next to nothing, so it is not worth a poll.
                return self._executor.forward(plan, drawn)
            except Exception as error:
                link.lose(f"rank {link.rank} failed in a CUDA graph ({summary(error)})")

        def attend_the_rest(fault: str) -> None:
            self._attend(self._course[self._collectives.count - began :], plan.spans, fault)

        return together(link, partial(self._executor.forward, plan, drawn), attend_the_rest)

    def _attend(self, left: list[Collective], spans: Sequence[Span], fault: str) -> None:
        """The others are waiting in these, or have queued them."""
        tokens, outputs = sum(span.width for span in spans), sum(span.outputs for span in spans)
        try:
            if self._collectives.device.type == "cuda":
                torch.cuda.empty_cache()
            for each in left:
                self._collectives.attend(each._replace(rows=each.rows * tokens or max(1, outputs)))
        except Exception:
            self._collectives.link.lose(fault)
