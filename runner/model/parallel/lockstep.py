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

_TOKENS = 3  # in the pass that is recorded


class StepFaultError(RuntimeError):
    """Raised on every rank, for what failed on any. They are still in step."""


def together(link: Link, work: Callable[[], T], recover: Callable[[str], None] | None = None) -> T:
    """The result of `work`, if every rank's succeeds. One whose work fails calls `recover`."""
    own_fault = None
    try:
        result = work()
    except EngineError:
        raise
    except Exception as error:
        own_fault = f"rank {link.rank} failed: {summary(error)}"
    if own_fault and recover:  # Only out here has the traceback let go of the work's tensors.
        recover(own_fault)
    for fault in link.all_gather_object(own_fault):
        if fault:
            raise StepFaultError(fault)
    return result


def collectives_of(executor: PagedExecutor, collectives: Collectives) -> list[Collective]:
    """Those of any pass, in order. Their `rows` are for each token, or 0 where they count its outputs."""
    layout = executor.cache.layout
    span = Span.of(0, [0] * _TOKENS, 0, _TOKENS, range(layout.blocks_for(_TOKENS)), outputs=1)
    with collectives.recorded() as record:
        executor.forward(Plan([spread(span, layout)]))
    return [collective._replace(rows=collective.rows // _TOKENS) for collective in record]


class Lockstep(ExecutorWrapper):
    """The `Executor` of one rank's shard. Every rank must make the same calls to `forward`."""

    def __init__(
        self, executor: PagedExecutor, collectives: Collectives, of_a_pass: list[Collective]
    ) -> None:
        super().__init__(executor)
        self._collectives = collectives
        self._of_a_pass = of_a_pass

    def forward(self, plan: Plan, drawn: Tensor | None = None) -> StepOutput:
        link = self._collectives.link
        if isinstance(self.meter, GraphMeter) and self.meter.buckets.for_step(plan.spans):
            try:  # A replay allocates next to nothing, so it is not worth asking who has failed.
                return self._executor.forward(plan, drawn)
            except Exception as error:
                link.lose(f"rank {link.rank} failed in a CUDA graph ({summary(error)})")
        recover = partial(self._finish_with_zeros, plan.spans, self._collectives.count)
        return together(link, partial(self._executor.forward, plan, drawn), recover)

    def _finish_with_zeros(self, spans: Sequence[Span], count_before: int, fault: str) -> None:
        """Join the collectives that are left of a failed pass, in which the other ranks are waiting."""
        done = self._collectives.count - count_before
        tokens = sum(span.width for span in spans)
        outputs = max(1, sum(span.outputs for span in spans))
        try:
            if self._collectives.device.type == "cuda":
                torch.cuda.empty_cache()
            for collective in self._of_a_pass[done:]:
                rows = collective.rows * tokens if collective.rows else outputs
                self._collectives.join_with_zeros(collective._replace(rows=rows))
        except Exception:
            self._collectives.link.lose(fault)
