"""Run a step through an unmodified transformers model, over the paged cache."""

import gc
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from runner.engine.cache.layout import Held
from runner.engine.cache.private import PrivateCaches
from runner.engine.cost import Meter
from runner.engine.plan import Plan
from runner.kernels.transfer import upload
from runner.model.layers.handover import rows_device
from runner.model.paged.cache import KVCache
from runner.model.paged.collator import StepInputs, collate
from runner.model.paged.step import PagedStep
from runner.model.passes import callers_own, computing, filled_in, input_device


class PagedExecutor:
    """The `Executor` for models whose attention has been switched to `paged_attention`."""

    def __init__(self, model: Any, cache: KVCache, threads: int) -> None:
        self.model = model
        self.cache = cache
        self.device = input_device(model)
        self.rows_device = rows_device(model)
        self.threads = threads
        self.meter = Meter()
        self.private = PrivateCaches()

    def forward(self, plan: Plan, drawn: Tensor | None = None) -> Tensor:
        with computing(self.threads):
            logits = self.run(collate(plan.spans, self.cache.layout), drawn)
        return callers_own(logits)

    def run(self, inputs: StepInputs, drawn: Tensor | None = None) -> Tensor:
        """One forward pass: the logits of `inputs.output_rows`, in the model's precision."""
        outputs = len(inputs.output_rows)
        logits: Tensor = self.model(
            input_ids=filled_in(upload(inputs.input_ids, self.device), drawn),
            position_ids=upload(inputs.position_ids, self.device),
            use_cache=False,
            # A step with no outputs computes one and drops it. Given a number, Gemma 4 would drop tokens.
            logits_to_keep=upload(inputs.output_rows if outputs else [0], self.rows_device),
            paged_step=PagedStep(self.cache, inputs.batches, inputs.states, inputs.copies),
        ).logits
        return logits[0, :outputs]

    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        with computing(self.threads):
            self.cache.copy_blocks(copies)

    def read_cache(self, held: Held) -> dict[str, Tensor]:
        return self.cache.read(held)

    def write_cache(self, held: Held, tensors: dict[str, Tensor]) -> bool:
        with computing(self.threads):
            return self.cache.write(held, tensors)

    def close(self) -> None:
        self.model = None
        self.cache.clear()
        if self.device.type == "cuda":
            gc.collect()  # A module with a fused forward, or with accelerate's hook, refers to itself.
            torch.cuda.empty_cache()
