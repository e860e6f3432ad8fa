"""The draw of `host.draw` for all rows at once, on the logits' own device, with one transfer back."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runner.sampling import host, mirostat
from runner.sampling.device_filters import truncate
from runner.sampling.host import BLOCK
from runner.sampling.logprobs import logprob_table, read_logprob
from runner.sampling.penalties import Edit
from runner.sampling.state import Draw, SamplingState

_SCORES_AT_ONCE = 2**23  # the filters need about 50 bytes of scratch memory for each


def draw_rows(logits: Tensor, states: Sequence[SamplingState]) -> list[Draw | Exception]:
    """The rows come from one model, and so share a token limit."""
    faults: dict[int, Exception] = {}
    edits: dict[int, list[Edit]] = {}
    masks: dict[int, NDArray[np.uint8]] = {}
    for row, state in enumerate(states):
        try:
            if row_edits := state.penalties.edits():
                edits[row] = row_edits
            if (allowed := state.allowed()) is not None:
                masks[row] = allowed
        except Exception as error:
            faults[row] = error

    scores = logits[:, : states[0].token_limit]
    if edits or masks:
        scores = scores.clone()
        _apply_edits(scores, edits)
        _apply_masks(scores, masks)
    peaks, tokens = scores.max(1)
    probabilities = torch.ones_like(peaks)
    sampled = [row for row, state in enumerate(states) if not state.greedy]
    at_once = max(1, _SCORES_AT_ONCE // scores.shape[1])
    for start in range(0, len(sampled), at_once):
        group = sampled[start : start + at_once]
        rows = _upload(group, scores)
        # A broken row is drawn from as if flat, so that no NaN can become an index; it fails below.
        sound = torch.where(peaks[rows, None].isfinite(), scores[rows], 0)
        tokens[rows], probabilities[rows] = _draw(sound, [states[row] for row in group])

    table = torch.stack([peaks, tokens.float(), probabilities], dim=1)
    if tops := [state.params.logprobs for state in states if state.params.logprobs is not None]:
        table = torch.cat([table, logprob_table(logits, tokens, max(tops))], dim=1)
    return [faults.get(row) or _read(values, states[row]) for row, values in enumerate(table.tolist())]


def _read(values: list[float], state: SamplingState) -> Draw | Exception:
    peak, token, probability = values[0], int(values[1]), values[2]
    top = state.params.logprobs
    try:
        host.check_peak(peak)
        mu = state.mu if state.greedy else mirostat.next_mu(state, probability)
        return Draw(token, mu, None if top is None else read_logprob(values[3:], token, top))
    except Exception as error:
        return error


def _apply_edits(scores: Tensor, edits: dict[int, list[Edit]]) -> None:
    for stage in zip_longest(*edits.values()):  # each row's first edit, then each row's second...
        rows, present = zip(
            *((row, edit) for row, edit in zip(edits, stage, strict=True) if edit), strict=True
        )
        sizes = [len(edit.tokens) for edit in present]
        tokens = _upload(np.concatenate([edit.tokens for edit in present]), scores)
        where = _upload(np.repeat(rows, sizes), scores), tokens
        factor = _upload(np.repeat(np.array([edit.factor for edit in present], np.float32), sizes), scores)
        shift = _upload(np.concatenate([edit.shift for edit in present]), scores)
        old = scores[where]
        scores[where] = torch.where(old > 0, old / factor, old * factor) + shift


def _apply_masks(scores: Tensor, masks: dict[int, NDArray[np.uint8]]) -> None:
    if masks:
        rows, bits = _upload(list(masks), scores), _upload(np.stack(list(masks.values())), scores)
        ceilings = _upload(host.CEILINGS, scores)[bits.long()].flatten(1)[:, : scores.shape[1]]
        scores[rows] = torch.minimum(scores[rows], ceilings)


def _draw(scores: Tensor, states: list[SamplingState]) -> tuple[Tensor, Tensor]:
    """Each row's token, and its probability among the tokens that the filters keep."""
    scale = _upload(np.array([1 / state.params.temperature for state in states], np.float32), scores)
    noise = _upload(np.stack([host.noise(state) for state in states]), scores)
    weights = (scores * scale[:, None]).softmax(1)
    tokens = _pick(weights, noise[:, 0])
    kept = truncate(weights, states)
    if kept is not weights:
        tokens = torch.where(kept.gather(1, tokens) > 0, tokens, _pick(kept, noise[:, 1]))
    return tokens[:, 0], kept.gather(1, tokens)[:, 0] / kept.sum(1)


def _pick(weights: Tensor, noise: Tensor) -> Tensor:
    blocks = torch.nn.functional.pad(weights, (0, -weights.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))
    block = torch.argmax(blocks.sum(2) / noise[:, BLOCK:], 1, keepdim=True)
    inside = blocks.take_along_dim(block[:, :, None], dim=1)[:, 0]
    return block * BLOCK + torch.argmax(inside / noise[:, :BLOCK], 1, keepdim=True)


def _upload(values: Any, like: Tensor) -> Tensor:
    # A blocking copy would wait for the forward pass, which the host's work here can overlap instead.
    return torch.as_tensor(values).to(like.device, non_blocking=True)
