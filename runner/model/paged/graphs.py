"""Replays decode steps as CUDA graphs: one launch in place of the hundreds that a forward pass makes."""

import logging
from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from runner.engine.cost import Meter, Work
from runner.engine.plan import Plan, Span
from runner.kernels.cuda.capture import GraphRecorder, UncapturableError
from runner.kernels.timing import Trial, is_gathering, raised, report, seconds
from runner.model.layers.handover import has_accelerate_hooks
from runner.model.paged.decode_inputs import MOST_DRAWN, DecodeInputs
from runner.model.paged.executor import PagedExecutor
from runner.model.probe import Probe
from runner.model.rope import rope_scaling

logger = logging.getLogger(__name__)

GRAPHS = "CUDA graphs"
BUCKETS = (1, 2, 4, *range(8, 64, 8), *range(64, 257, 16))  # tokens in a step
# Each token of a span reads the whole context again, which only a few guesses can afford.
_WIDEST_SPAN = 16
_TIMED_ROWS = 8


class GraphMeter(Meter):
    """A step that no graph covers is launched from Python, which can take longer than the step itself."""

    prefill_overhead = Work(eager=1)
    least_chunk = 128  # Among smaller ones, noise hides whether the launch or the tokens take the time.

    def __init__(self, most_tokens: int, context: int, widest: int = _WIDEST_SPAN) -> None:
        self._widest = widest
        self._most_tokens = most_tokens
        self._context = context

    def replayed_tokens(self, spans: Sequence[Span]) -> int:
        """The step's tokens if a graph covers it, and otherwise 0."""
        tokens = 0
        for span in spans:
            if (
                (width := span.width) != span.outputs
                or width > self._widest
                or span.start + width > self._context
            ):
                return 0
            tokens += width
        return tokens if tokens <= self._most_tokens else 0

    def step(self, spans: Sequence[Span]) -> Work:
        return super().step(spans)._replace(eager=not self.replayed_tokens(spans))

    def decode(self, sequences: int, context: int) -> Work:
        return super().decode(sequences, context)._replace(eager=sequences > self._most_tokens)


class GraphExecutor(PagedExecutor):
    """Pads a decode step to the next bucket and replays that bucket's graphs. Other steps run eagerly."""

    def __init__(self, eager: PagedExecutor, buckets: Sequence[int], context: int) -> None:
        super().__init__(eager.model, eager.cache, eager.threads)
        most, layout = buckets[-1], self.cache.layout
        self.buckets = buckets
        self.meter = self._coverage = GraphMeter(most, context, 1 if layout.state_slots else _WIDEST_SPAN)
        held = (tensor.device for tensor in chain(self.model.parameters(), self.model.buffers()))
        cards = list(dict.fromkeys([self.device, *(device for device in held if device.type == "cuda")]))
        self._inputs = DecodeInputs(most, context, layout, cards)
        self._inputs.send([], most)  # all padding, so that recording writes to no sequence's block
        record = GraphRecorder(*cards)
        with torch.inference_mode():
            self._logits = self._run_rows(1).repeat(most, 1)  # [most, vocab]; every graph writes here
            self._graphs = {rows: record(partial(self._step, rows)) for rows in reversed(buckets)}

    def forward(self, plan: Plan, drawn: Tensor | None = None) -> Tensor:
        """Returns as soon as the step is launched; whoever reads the logits waits for it."""
        tokens = self._coverage.replayed_tokens(plan.spans)
        if not tokens or (drawn is not None and len(drawn) > MOST_DRAWN):
            return super().forward(plan, drawn)
        rows = self.buckets[bisect_left(self.buckets, tokens)]
        self._inputs.send(plan.spans, rows, drawn)
        self._graphs[rows]()
        return self._logits[:tokens].to(torch.float32, copy=True)

    @torch.inference_mode()
    def time_step(self, *, replayed: bool = True) -> float:
        """The seconds of a step of a few padding tokens."""
        self._inputs.send([], _TIMED_ROWS)
        step = self._graphs[_TIMED_ROWS] if replayed else partial(self._step, _TIMED_ROWS)
        return seconds(step, self._logits.device, self.device)

    def close(self) -> None:
        self._graphs.clear()
        del self._inputs, self._logits
        super().close()

    def _step(self, rows: int) -> None:
        self._logits[:rows] = self._run_rows(rows)

    def _run_rows(self, rows: int) -> Tensor:
        return self.run(self._inputs.views(rows, self.rows_device))


def graph_obstacle(model: Any) -> str | None:
    """Why the model's steps cannot be recorded, where that is known without trying."""
    if has_accelerate_hooks(model):
        return "its weights are offloaded, or accelerate moves tensors between its cards"
    if rope_scaling(model.config.get_text_config()):
        return "its rotary frequencies depend on the sequence's length"
    return None


def replay_seconds(eager: PagedExecutor) -> float:
    """How long a small decode step takes in a graph, with the model as it now is."""
    if obstacle := graph_obstacle(eager.model):
        raise UncapturableError(obstacle)
    return GraphExecutor(eager, [_TIMED_ROWS], eager.cache.layout.block_size).time_step()


def with_graphs(eager: PagedExecutor, probe: Probe, sequences: int, context: int) -> PagedExecutor:
    """A `GraphExecutor` over the same cache if every graph passes the probe; otherwise `eager`."""
    obstacle = graph_obstacle(eager.model)
    if eager.cache.layout.blocks < probe.layout(eager.cache.layout.windows).blocks:
        obstacle = "the cache is too small to check them in"
    if obstacle:
        logger.info("Running without %s: %s", GRAPHS, obstacle)
        return eager
    buckets = BUCKETS[: bisect_left(BUCKETS, max(sequences, _WIDEST_SPAN)) + 1]
    try:
        executor = GraphExecutor(eager, buckets, context)
        # The fewest tokens that reach each bucket, and so the most padding.
        fault = probe.crowd_fault(executor, [below + 1 for below in (0, *buckets[:-1])])
        times = [executor.time_step(replayed=each) for each in (True, False) if is_gathering()]
        trial = Trial.judged(GRAPHS, fault, *times)
    except Exception as error:
        trial = Trial.judged(GRAPHS, raised(error))
    return executor if report(trial) else eager
