"""Pads a step to its bucket, and replays that bucket's graph."""

from collections.abc import Sequence
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from runner.engine.plan import Plan, Span, has_adapters
from runner.kernels.capture import GraphRecorder
from runner.model.graphs.buckets import Buckets, GraphMeter
from runner.model.interface import StepOutput
from runner.model.paged.collator import Collator, StepShape
from runner.model.paged.executor import PagedExecutor, callers_output
from runner.model.passes import computing

_MOST_DRAWN = 4096  # ids that one step may leave for the next


class GraphExecutor(PagedExecutor):
    """Over the same model and cache as `eager`. A step that no bucket holds is launched from Python."""

    def __init__(self, eager: PagedExecutor, buckets: Buckets) -> None:
        super().__init__(eager.model, eager.cache, eager.threads)
        self.buckets = buckets
        self.meter = GraphMeter(buckets)
        # The graphs share one pool of memory, which is smallest if the largest is recorded first.
        shapes = sorted([*buckets.decode, *buckets.mixed], reverse=True)
        weights = chain(self.model.parameters(), self.model.buffers())
        cards = dict.fromkeys([*self.devices, *(tensor.device for tensor in weights if tensor.is_cuda)])
        record = GraphRecorder(*cards)
        with torch.inference_mode():
            self._fixed_inputs = Collator(buckets.capacity, self.cache.layout, self.devices)
            self._drawn = torch.zeros(_MOST_DRAWN, dtype=torch.int64, device=self.device)
            self._fixed_output = self._output_buffers(shapes[-1], buckets.capacity.outputs)
            self._graphs = {}
            for shape in shapes:
                self._fixed_inputs.write([], shape)  # all padding, so that no sequence's block is written
                for adapters in (True, False) if buckets.takes_adapters else (False,):
                    self._graphs[shape, adapters] = record(partial(self._step, shape, adapters=adapters))

    def forward(self, plan: Plan, drawn: Tensor | None = None) -> StepOutput:
        """Returns as soon as the step is launched; whoever reads the output waits for it."""
        bucket = self.buckets.for_step(plan.spans)
        if bucket is None or (drawn is not None and len(drawn) > _MOST_DRAWN):
            return super().forward(plan, drawn)
        return self.replay(bucket, plan.spans, drawn)

    def replay(self, bucket: StepShape, spans: Sequence[Span], drawn: Tensor | None = None) -> StepOutput:
        with computing(self.threads):
            self._fixed_inputs.write(spans, bucket)
            if drawn is not None:
                self._drawn[: len(drawn)] = drawn
            graph = self._graphs[bucket, has_adapters(spans)]
            graph(real_tokens=sum(span.width for span in spans))
        return callers_output(self._fixed_output, spans, copy=True)

    def close(self) -> None:
        self._graphs.clear()
        del self._fixed_inputs, self._fixed_output
        super().close()

    def _output_buffers(self, shape: StepShape, rows: int) -> StepOutput:
        """What every graph writes to. One step shows their widths, types and devices."""
        self._fixed_inputs.write([], shape)
        hidden_states: list[Tensor] = []
        with self.watching_hidden_states(hidden_states.append):
            logits = self._run_fixed(shape)
        return StepOutput(*(each.new_empty((rows, each.shape[1])) for each in (logits, *hidden_states[:1])))

    def _step(self, shape: StepShape, *, adapters: bool) -> None:
        def keep_hidden_states(
            rows: Tensor,
        ) -> None:  # at once, since the output layer may be on another card
            assert self._fixed_output.hidden_states is not None
            self._fixed_output.hidden_states[: len(rows)] = rows

        with self.watching_hidden_states(keep_hidden_states):
            self._fixed_output.logits[: shape.outputs] = self._run_fixed(shape, adapters=adapters)

    def _run_fixed(self, shape: StepShape, *, adapters: bool = False) -> Tensor:
        inputs = {
            device: self._fixed_inputs.inputs(shape, device, adapters=adapters) for device in self.devices
        }
        return self.run(inputs, self._drawn)
