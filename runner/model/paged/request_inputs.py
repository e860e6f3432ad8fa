"""Brings the images that spans carry into one forward pass: features, rotary positions and what they see."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from runner.engine.inputs import Embeddings
from runner.engine.plan import Span
from runner.kernels.transfer import upload
from runner.model.paged.collator import StepInputs


class _Placed(NamedTuple):
    """The part of an image that a step reads."""

    run: Embeddings
    tokens: np.ndarray  # the indices of its placeholders in the step's row of tokens


def has_embeddings(spans: Sequence[Span]) -> bool:
    return any(span.request_inputs is not None and span.request_inputs.embeddings for span in spans)


def apply_embeddings(
    model: Any, spans: Sequence[Span], inputs: Mapping[torch.device, StepInputs], undo: ExitStack
) -> dict[torch.device, StepInputs]:
    """Until `undo` is closed, `model` takes the spans' features in place of their tokens' embeddings."""
    placed = list(_place(spans))
    changes: dict[str, Any] = {}
    if placed:
        changes["deepstack"] = _hook_features(model, placed, undo)
        changes["bidirectional"] = placed[0].run.bidirectional
    arrays = _changed_arrays(spans, placed)
    changed = {}
    for device, own in inputs.items():
        tensors: dict[str, Any] = {name: upload(array, device) for name, array in arrays.items()}
        changed[device] = replace(own, **changes, **tensors)
    return changed


def _place(spans: Sequence[Span]) -> Iterator[_Placed]:
    first_token = 0
    for span in spans:
        for run in span.request_inputs.embeddings if span.request_inputs else ():
            positions = run.positions[run.within(span.start, span.end)]
            if len(positions):
                yield _Placed(run, positions - span.start + first_token)
        first_token += span.width


def _hook_features(model: Any, placed: list[_Placed], undo: ExitStack) -> list[partial[Tensor]]:
    """Returns what adds Qwen3-VL's further features (deepstack) to the output of each of the first layers."""
    tokens = torch.from_numpy(np.concatenate([part.tokens for part in placed]))
    rows = torch.cat([part.run.rows[: len(part.tokens)] for part in placed])  # A retry reads fewer.
    embeddings, *deeper = (depth.contiguous() for depth in rows.unbind(1))
    hook = _on_output(partial(_replace_rows, tokens, embeddings))
    undo.enter_context(model.get_input_embeddings().register_forward_hook(hook))

    deepstack = [partial(_add_rows, tokens, features) for features in deeper]
    for layer, add in zip(model.get_decoder().layers if deepstack else (), deepstack, strict=False):
        if not getattr(layer, "adds_deepstack", False):
            undo.enter_context(layer.register_forward_hook(_on_output(add)))
    return deepstack


def _on_output(change: partial[Tensor]) -> Any:
    return lambda module, arguments, output: change(output)


def _replace_rows(tokens: Tensor, rows: Tensor, hidden: Tensor) -> Tensor:  # hidden: [1, tokens, size]
    rows = upload(rows, hidden.device).to(hidden.dtype)
    return hidden.index_copy(1, upload(tokens, hidden.device), rows[None])


def _add_rows(tokens: Tensor, rows: Tensor, hidden: Tensor) -> Tensor:
    """Not in place: a fused residual has computed the next norm already, for this very tensor."""
    rows = upload(rows, hidden.device).to(hidden.dtype)
    return hidden.index_add(1, upload(tokens, hidden.device), rows[None])


def _changed_arrays(spans: Sequence[Span], placed: list[_Placed]) -> dict[str, np.ndarray]:
    """The fields of `StepInputs` that the collator's own values will not do for."""
    arrays = {}
    rotary = _rotary_positions(spans)
    if len(rotary) > 1:
        arrays["position_ids"] = rotary[:, None]
    if any(part.run.input_id is not None for part in placed):
        ids = np.array([token for span in spans for token in span.inputs])
        for part in placed:
            ids[part.tokens] = part.run.input_id
        arrays["input_ids"] = ids[None]
    if any(part.run.bidirectional != "none" for part in placed):
        last_seen = np.concatenate([np.arange(span.start, span.end, dtype=np.int32) for span in spans])
        for part in placed:
            last_seen[part.tokens] = part.run.stop - 1
        arrays["last_seen"] = last_seen
    return arrays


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
