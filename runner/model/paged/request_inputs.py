"""Brings the embeddings and rotary positions that spans carry into one forward pass."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from runner.engine.plan import Span
from runner.kernels.transfer import upload
from runner.model.paged.collator import StepInputs


def has_embeddings(spans: Sequence[Span]) -> bool:
    return any(span.request_inputs is not None and span.request_inputs.embeddings for span in spans)


def apply_request_inputs(
    model: Any, spans: Sequence[Span], inputs: StepInputs, undo: ExitStack
) -> StepInputs:
    """Until `undo` is closed, `model` takes the spans' embeddings in place of their tokens' own."""
    if not has_embeddings(spans):
        return inputs
    hook = partial(_replace_rows, _placed_rows(spans))
    undo.enter_context(model.get_input_embeddings().register_forward_hook(hook))
    positions = _rotary_positions(spans)
    if len(positions) == 1:
        return inputs  # The collator writes one axis.
    return replace(inputs, position_ids=upload(positions[:, None], inputs.position_ids.device))


def _placed_rows(spans: Sequence[Span]) -> list[tuple[int, Tensor]]:
    """The embeddings that this step reads, each with the index of its first token in the step."""
    placed, first_token = [], 0
    for span in spans:
        for run in span.request_inputs.embeddings if span.request_inputs else ():
            start, stop = max(run.start, span.start), min(run.stop, span.end)
            if start < stop:
                placed.append(
                    (first_token + start - span.start, run.rows[start - run.start : stop - run.start])
                )
        first_token += span.width
    return placed


def _replace_rows(placed: list[tuple[int, Tensor]], _: Any, __: Any, embeddings: Tensor) -> None:
    for first_token, rows in placed:
        embeddings[0, first_token : first_token + len(rows)] = upload(rows, embeddings.device)


def _rotary_positions(spans: Sequence[Span]) -> np.ndarray:
    """[axes, tokens]. Text has the same position on every axis."""
    parts = []
    for span in spans:
        if span.request_inputs is None:
            parts.append(np.arange(span.start, span.end)[None])
        else:
            parts.append(span.request_inputs.rotary_positions(span.start, span.end))
    axes = max(len(part) for part in parts)
    return np.concatenate([np.broadcast_to(part, (axes, part.shape[1])) for part in parts], axis=1)
