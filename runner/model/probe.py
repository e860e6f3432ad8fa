"""Check at load, on the operator's own device, that a way of running the model gives the right logits."""

from collections.abc import Callable, Sequence
from functools import partial
from math import hypot
from typing import Any

import torch
from torch import Tensor

from runner.engine.layout import CacheLayout, StateSlots, Table, Window
from runner.engine.plan import Plan, Span
from runner.errors import ModelLoadError, summary
from runner.kernels.timing import mismatch
from runner.model.interface import Executor, StepOutput
from runner.model.paged.executor import PagedExecutor
from runner.model.passes import input_device
from runner.model.precision import Precision

# Errors are root mean squares, as a share of the spread of the right values. A wrong path is off by
# about 1; in half precision, or with quantised activations, a change of batch shape alone moves logits.
_EXACT, _DEQUANTISED, _ROUNDED, _QUANTISED = 2e-3, 0.02, 0.12, 0.25
_QUANTISED_CACHE = 0.2  # a further error, independent of those; a mixture may route a token elsewhere

_PROBE_TOKENS = 40
_STATE_SLOTS = 4  # each sequence writes two by turns
_OUTPUTS = 4  # of a prompt

RunStep = Callable[[Sequence[Span]], StepOutput]


class Probe:
    """Two sequences, and the logits that the untouched model gives for each alone."""

    def __init__(self, model: Any, *, context: int, block_size: int, tolerance: float) -> None:
        vocabulary = min(model.config.get_text_config().vocab_size, 5000)  # clear of image placeholders
        length = min(_PROBE_TOKENS, context)
        generator = torch.Generator().manual_seed(0)
        long, short = (
            torch.randint(vocabulary // 10, vocabulary, (size,), generator=generator).tolist()
            for size in (length, max(3, length // 4))
        )
        self._block_size, self._blocks_each = block_size, -(-length // block_size)
        self._tolerance = tolerance
        self._steps = probe_steps(long, short, self._blocks_each)
        self._long = long
        self._alone = [_own_logits(model, tokens) for tokens in (long, short)]
        self.vocab_size = self._alone[0].shape[1]
        self.is_float32 = self._alone[0].dtype == torch.float32

    def layout(
        self, windows: tuple[Window | None, ...] = (None,), *, has_states: bool = False
    ) -> CacheLayout:
        """The smallest cache that it can run in."""
        blocks = 2 * self._blocks_each * len(windows)
        return CacheLayout(blocks, self._block_size, windows, _STATE_SLOTS * has_states)

    def tolerance_on(self, executor: Executor) -> float:
        if isinstance(executor, PagedExecutor) and executor.cache.is_quantised:
            return hypot(self._tolerance, _QUANTISED_CACHE)
        return self._tolerance

    def fault(self, executor: Executor) -> str | None:
        """Why `executor`, whose cache is no smaller than `layout`, cannot be trusted; None if it can."""
        steps = [self._spans(executor, turn) for turn in range(len(self._steps))]
        try:
            return self._steps_fault(executor, lambda spans: executor.forward(Plan(spans)), steps)
        finally:
            executor.private.forget(0)
            executor.private.forget(1)

    def streams_fault(self, executor: PagedExecutor, run: RunStep, streams: int) -> str | None:
        """After `fault`: whether `run` gets the last step right, with its two spans repeated to that many."""
        last = self._spans(executor, len(self._steps) - 1)
        return self._steps_fault(executor, run, [[last[row % 2] for row in range(streams)]])

    def prompt_fault(self, executor: PagedExecutor, run: RunStep, most_tokens: int) -> str | None:
        """Whether `run` gets a step with one prompt right."""
        width = min(len(self._long), most_tokens)
        (table,) = self._steps[0][0].tables
        span = Span.of(0, self._long, 0, width, table.blocks, outputs=min(_OUTPUTS, width))
        return self._steps_fault(executor, run, [[spread(span, executor.cache.layout)]])

    def step(self, executor: Executor) -> Callable[[], StepOutput]:
        """A small step that can be run again and again."""
        return partial(executor.forward, Plan(self._spans(executor, 0)))

    def _steps_fault(self, executor: Executor, run: RunStep, steps: list[list[Span]]) -> str | None:
        spans = [span for step in steps for span in step]
        expected = torch.cat([self._alone[span.key][span.end - span.outputs : span.end] for span in spans])

        def actual() -> Tensor:
            return centred(torch.cat([run(step).logits for step in steps]))

        return mismatch(actual, centred(expected), self.tolerance_on(executor))

    def _spans(self, executor: Executor, turn: int) -> list[Span]:
        if isinstance(executor, PagedExecutor):
            return [spread(span, executor.cache.layout, turn) for span in self._steps[turn]]
        return self._steps[turn]


def tolerance_for(precision: Precision, native_cpu: bool) -> float:
    """While they are probed, the native CPU kernels leave a quantised layer's inputs unrounded."""
    if precision.quantization != "none":
        return _DEQUANTISED if native_cpu else _QUANTISED
    return _EXACT if precision.arithmetic == torch.float32 else _ROUNDED


def spread(span: Span, layout: CacheLayout, turn: int = 0) -> Span:
    """A span that was made without the scheduler, with one table, as the `turn`th of its sequence."""
    count, (table, *_) = len(layout.windows), span.tables
    tables = tuple(Table(tuple(block * count + group for block in table.blocks)) for group in range(count))
    if not layout.state_slots:
        return span._replace(tables=tables)
    source, target = (2 * (span.key % (layout.state_slots // 2)) + (turn + side) % 2 for side in (0, 1))
    return span._replace(tables=tables, states=StateSlots(source if span.start else None, target))


def probe_steps(
    long: Sequence[int], short: Sequence[int], blocks_each: int, cut: int = 0
) -> list[list[Span]]:
    """Prompts side by side, a later chunk from `cut` beside a single token, then two single tokens."""
    tables = [list(range(key, 2 * blocks_each, 2))[::-1] for key in (0, 1)]
    cuts = [
        (0, cut or len(long) // 2, len(long) - 1, len(long)),
        (0, len(short) - 2, len(short) - 1, len(short)),
    ]
    steps: list[list[Span]] = [[], [], []]
    for key, tokens in enumerate((long, short)):
        for spans, start, stop in zip(steps, cuts[key], cuts[key][1:], strict=False):
            spans.append(Span.of(key, tokens, start, stop, tables[key], outputs=min(_OUTPUTS, stop - start)))
    return steps


def centred(rows: Tensor) -> Tensor:
    return rows.float() - rows.float().mean(1, keepdim=True)


@torch.inference_mode()
def _own_logits(model: Any, tokens: list[int]) -> Tensor:
    try:
        ids = torch.tensor([tokens], device=input_device(model))
        logits: Tensor = model(input_ids=ids, use_cache=False).logits[0]
    except Exception as error:
        raise ModelLoadError(
            f"the model's own forward pass fails ({summary(error)}); try another DTYPE or QUANTIZATION"
        ) from error
    if not logits.isfinite().all():
        raise ModelLoadError(
            "the model's logits are not finite; set DTYPE=float32, or download it again if it is damaged"
        )
    return logits
