"""Runs a step through an unmodified transformers model, over the paged cache."""

import gc
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor

from runner.engine.cache.private import PrivateCaches
from runner.engine.cost import Meter
from runner.engine.layout import Held
from runner.engine.plan import Plan, Span, has_adapters, wants_hidden_states
from runner.model.interface import StepOutput
from runner.model.layers.handover import rows_device
from runner.model.paged import saved_cache
from runner.model.paged.cache import KVCache
from runner.model.paged.collator import Collator, StepInputs, StepShape, prompt_chunks
from runner.model.paged.request_inputs import apply_embeddings, has_embeddings
from runner.model.paged.step import PagedStep
from runner.model.passes import callers_own, computing, filled_in, input_device


class PagedExecutor:
    """The `Executor` for models whose attention has been switched to `paged_attention`."""

    def __init__(self, model: Any, cache: KVCache, threads: int) -> None:
        self.model = model
        self.cache = cache
        self.threads = threads
        self.meter = Meter()
        self.private = PrivateCaches()
        self.device = input_device(model)
        self.rows_device = rows_device(model)
        layer_devices = [layer.device for layer in cache.layers]
        self.devices = list(dict.fromkeys([self.device, *layer_devices, self.rows_device]))
        self._collator = Collator(StepShape(1, 1, 1, 1, 1), cache.layout, self.devices)

    def forward(self, plan: Plan, drawn: Tensor | None = None) -> StepOutput:
        spans, shape = plan.spans, StepShape.of(plan.spans)
        with computing(self.threads), ExitStack() as undo:
            collator = self._collator_for(shape)
            collator.write(spans, shape)
            chunks, adapters = prompt_chunks(spans), has_adapters(spans)
            inputs = {
                device: collator.inputs(shape, device, chunks, adapters=adapters) for device in self.devices
            }
            if has_embeddings(spans):
                inputs = apply_embeddings(self.model, spans, inputs, undo)
            hidden_states: list[Tensor] = []
            if wants_hidden_states(spans):
                undo.enter_context(self.watching_hidden_states(hidden_states.append))
            logits = self.run(inputs, drawn)
        return callers_output(StepOutput(logits, *hidden_states[:1]), spans)

    def run(self, inputs: Mapping[torch.device, StepInputs], drawn: Tensor | None) -> Tensor:
        """One forward pass: the logits of `output_rows`, in the model's precision."""
        logits: Tensor = self.model(
            input_ids=filled_in(inputs[self.device].input_ids, drawn),
            position_ids=inputs[self.device].position_ids,
            use_cache=False,
            logits_to_keep=inputs[self.rows_device].output_rows,
            paged_step=PagedStep(self.cache, inputs),
        ).logits
        return logits[0]

    def watching_hidden_states(self, receive: Callable[[Tensor], object]) -> AbstractContextManager[object]:
        """Inside the block, `receive` gets the [outputs, hidden] that each pass gives its output layer."""

        def hook(_: Any, arguments: tuple[Tensor, ...]) -> None:
            receive(arguments[0][0])

        head = self.model.get_output_embeddings()
        return nullcontext() if head is None else head.register_forward_pre_hook(hook)

    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        with computing(self.threads):
            self.cache.copy_blocks(copies)

    def read_cache(self, held: Held) -> dict[str, Tensor]:
        return saved_cache.read_cache(self.cache, held)

    def write_cache(self, held: Held, tensors: dict[str, Tensor]) -> bool:
        with computing(self.threads):
            return saved_cache.write_cache(self.cache, held, tensors)

    def close(self) -> None:
        self.model = None
        self.cache.clear()
        del self._collator
        if self.device.type == "cuda":
            gc.collect()  # A module with a fused forward, or with accelerate's hook, refers to itself.
            torch.cuda.empty_cache()

    def _collator_for(self, shape: StepShape) -> Collator:
        """Its buffers grow to the largest step so far, rounded up so that they seldom grow."""
        capacity = self._collator.capacity
        if not capacity.holds(shape):
            sizes = (1 << (max(pair) - 1).bit_length() for pair in zip(capacity, shape, strict=True))
            self._collator = Collator(StepShape(*sizes), self.cache.layout, self.devices)
        return self._collator


def callers_output(output: StepOutput, spans: Sequence[Span], *, copy: bool = False) -> StepOutput:
    """Without the rows that only pad, in float32. With `copy`, it shares no memory with `output`."""
    rows = sum(span.outputs for span in spans)
    logits = callers_own(output.logits[:rows], copy=copy)
    if output.hidden_states is None or not wants_hidden_states(spans):
        return StepOutput(logits)
    return StepOutput(logits, callers_own(output.hidden_states[:rows], copy=copy))
