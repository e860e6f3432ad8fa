"""Runs a step of whole texts through an encoder, sorted by length into padded batches."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.checkpoint.pooling.modes import pool
from runner.engine.cache.private import PrivateCaches
from runner.engine.cost import Meter
from runner.engine.layout import Held
from runner.engine.plan import Plan, Span
from runner.kernels.transfer import upload
from runner.model.interface import StepOutput
from runner.model.passes import callers_own, computing, input_device


class EncoderMeter(Meter):
    splits_prompts = False


class EncoderExecutor:
    """The `Executor` for an encoder. Each span is a whole text, and has one row of output.

    That is its hidden states, pooled by `modes`. With no modes, it is the logits of the model's classifier.
    """

    def __init__(self, model: Any, modes: Sequence[str], threads: int, *, most_padding: int | None) -> None:
        """A batch holds at most `most_padding` tokens of padding. With None, each text runs alone."""
        self.meter: Meter = EncoderMeter()
        self.private = PrivateCaches()
        self._model = model
        self._modes = modes
        self._threads = threads
        self._most_padding = most_padding
        self._device = input_device(model)
        config = model.config.get_text_config()
        self._padding_token = getattr(config, "pad_token_id", None) or 0
        self._has_token_types = getattr(config, "type_vocab_size", 0) > 1

    def forward(self, plan: Plan, drawn: Tensor | None = None) -> StepOutput:
        batches = sort_into_batches(plan.spans, self._most_padding)
        sorted_spans = (span for batch in batches for span in batch)
        row_of = {span.key: row for row, span in enumerate(sorted_spans)}
        with computing(self._threads):
            rows = torch.cat([self._run(batch) for batch in batches])
            rows = rows[upload([row_of[span.key] for span in plan.spans], rows.device)]
        rows = callers_own(rows)
        if not self._modes:
            return StepOutput(logits=rows)
        return StepOutput(logits=rows[:, :0], hidden_states=rows)

    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        """There is no cache."""

    def read_cache(self, held: Held) -> dict[str, Tensor]:
        return {}

    def write_cache(self, held: Held, tensors: dict[str, Tensor]) -> bool:
        return False

    def close(self) -> None:
        self._model = None
        torch.cuda.empty_cache()

    def _run(self, batch: list[Span]) -> Tensor:
        token_ids, token_types, is_real, is_pooled = upload(self._collate(batch), self._device)
        inputs = {"input_ids": token_ids}
        if batch[-1].width < batch[0].width:  # Without a mask, attention has faster kernels.
            inputs["attention_mask"] = is_real
        if self._has_token_types:
            inputs["token_type_ids"] = token_types
        output = self._model(**inputs)
        if not self._modes:
            logits: Tensor = output.logits
            return logits
        hidden_states = output.last_hidden_state
        return pool(hidden_states, is_pooled.to(hidden_states.device), self._modes)

    def _collate(self, batch: list[Span]) -> np.ndarray:
        """Four arrays of [texts, tokens] in one, so that one copy takes them to a card."""
        arrays = np.zeros((4, len(batch), batch[0].width), np.int64)
        token_ids, token_types, is_real, is_pooled = arrays
        token_ids[:] = self._padding_token
        for row, span in enumerate(batch):
            token_ids[row, : span.width] = span.tokens
            is_real[row, : span.width] = is_pooled[row, : span.width] = 1
            own = span.request_inputs
            if own is not None:
                token_types[row, : len(own.token_types)] = own.token_types
                is_pooled[row, : own.unpooled_tokens] = 0
        return arrays


def sort_into_batches(spans: Sequence[Span], most_padding: int | None) -> list[list[Span]]:
    """Longest first. A new batch begins once the padding would cost more than another forward pass does."""
    if most_padding is None:
        return [[span] for span in spans]
    longest, *others = sorted(spans, key=lambda span: -span.width)
    batches, padding = [[longest]], 0
    for span in others:
        padding += batches[-1][0].width - span.width
        if padding > most_padding:
            batches.append([])
            padding = 0
        batches[-1].append(span)
    return batches
