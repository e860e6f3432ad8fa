"""The draw of `host.draw` for all rows at once, on the logits' own device, with no wait for it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from runner.kernels.transfer import download, upload
from runner.sampling import host, mirostat
from runner.sampling.device_filters import apply_filters, filters_of
from runner.sampling.host import BLOCK
from runner.sampling.logprobs import logprob_table, read_logprob
from runner.sampling.penalties import Edit
from runner.sampling.rules import Mask
from runner.sampling.state import Draw, SamplingState

SCORES_AT_ONCE = 2**23  # the filters need about 50 bytes of scratch memory for each


class QueuedDraws:
    """Queues the draws and the copy of their results. The rows share a token limit."""

    def __init__(self, logits: Tensor, states: Sequence[SamplingState]) -> None:
        self._states = states
        self._errors: dict[int, Exception] = {}
        scores = self._adjusted(logits[:, : states[0].token_limit])
        peaks, self.ids = scores.max(1)  # which is all that a greedy row needs
        probabilities = torch.ones_like(peaks)
        sampled = [row for row, state in enumerate(states) if not state.greedy]
        at_once = max(1, SCORES_AT_ONCE // scores.shape[1])
        for start in range(0, len(sampled), at_once):
            group = sampled[start : start + at_once]
            rows = row_index(group, scores.device)
            self.ids[rows], probabilities[rows] = _draw(scores[rows], [states[row] for row in group])
        # A broken row fails when it is read, but its id may have gone into the next step by then.
        self.ids.clamp_(max=scores.shape[1] - 1)

        table = torch.stack([peaks, self.ids.float(), probabilities], dim=1)
        tops = [state.params.logprobs for state in states if state.params.logprobs is not None]
        if tops:
            table = torch.cat([table, logprob_table(logits, self.ids, max(tops))], dim=1)
        self._table = download(table)

    def read(self) -> list[Draw | Exception]:
        """Only once the device has got past the draws."""
        outcomes = [_read(row, state) for row, state in zip(self._table.tolist(), self._states, strict=True)]
        for row, error in self._errors.items():
            outcomes[row] = error
        return outcomes

    def _adjusted(self, scores: Tensor) -> Tensor:
        """With each row's bias, penalties and mask."""
        edits: dict[int, list[Edit]] = {}
        masks: dict[int, Mask] = {}
        for row, state in enumerate(self._states):
            if state.rules.is_plain:
                continue
            try:
                row_edits = state.penalties.edits()
                if row_edits:
                    edits[row] = row_edits
                allowed = state.allowed()
                if allowed is not None:
                    masks[row] = allowed
            except Exception as error:
                self._errors[row] = error
        if edits or masks:
            scores = scores.clone()
            _apply_edits(scores, edits)
            _apply_masks(scores, masks)
        return scores


def row_index(rows: list[int], device: torch.device) -> slice | Tensor:
    """Selects these rows of a tensor: by a slice if they are consecutive, since that copies nothing."""
    if rows == list(range(rows[0], rows[0] + len(rows))):
        return slice(rows[0], rows[-1] + 1)
    return upload(rows, device)


def _read(values: list[float], state: SamplingState) -> Draw | Exception:
    peak, token, probability = values[0], int(values[1]), values[2]
    top = state.params.logprobs
    try:
        host.check_peak(peak)
        mu = state.mu if state.greedy else mirostat.next_mu(state, probability)
        logprob = None if top is None else read_logprob(values[3:], token, top)
        return Draw(token, mu, logprob)
    except Exception as error:
        return error


def _apply_edits(scores: Tensor, edits: dict[int, list[Edit]]) -> None:
    """Each row's first edit at once, then each row's second, and so on."""
    for stage in range(max(map(len, edits.values()), default=0)):
        rows = [row for row, row_edits in edits.items() if stage < len(row_edits)]
        _apply_stage(scores, rows, [edits[row][stage] for row in rows])


def _apply_stage(scores: Tensor, rows: list[int], edits: list[Edit]) -> None:
    sizes = [len(edit.tokens) for edit in edits]
    tokens = np.concatenate([edit.tokens for edit in edits])
    factors = np.repeat(np.array([edit.factor for edit in edits], np.float32), sizes)
    shifts = np.concatenate([edit.shift for edit in edits])
    where = upload(np.stack([np.repeat(rows, sizes), tokens]), scores.device).unbind()
    factor, shift = upload(np.stack([factors, shifts]), scores.device)
    old = scores[where]
    scores[where] = torch.where(old > 0, old / factor, old * factor) + shift


def _apply_masks(scores: Tensor, masks: dict[int, Mask]) -> None:
    if not masks:
        return
    rows = upload(list(masks), scores.device)
    bits = upload(np.stack(list(masks.values())), scores.device)
    ceilings = upload(host.CEILINGS, scores.device)[bits.long()].flatten(1)
    scores[rows] = torch.minimum(scores[rows], ceilings[:, : scores.shape[1]])


def _draw(scores: Tensor, states: list[SamplingState]) -> tuple[Tensor, Tensor]:
    """Each row's token, and its probability among the tokens that the filters keep."""
    rows, vocab = scores.shape
    has_filters = any(map(filters_of, states))
    scale = upload(np.array([[1 / state.params.temperature] for state in states], np.float32), scores.device)
    noise = upload(host.noise(states, rounds=2 if has_filters else 1), scores.device)
    scaled = scores.new_empty((rows, vocab + -vocab % BLOCK))  # padded to whole blocks
    scaled[:, vocab:] = -torch.inf
    torch.mul(scores, scale, out=scaled[:, :vocab])
    weights = scaled.softmax(1)
    tokens, totals = _pick(weights, noise[:, 0])
    if has_filters:
        apply_filters(weights[:, :vocab], states)
        second_tokens, totals = _pick(weights, noise[:, 1])
        is_kept = weights.gather(1, tokens) > 0
        tokens = torch.where(is_kept, tokens, second_tokens)
    return tokens[:, 0], weights.gather(1, tokens)[:, 0] / totals.sum(1)


def _pick(weights: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """As `host._pick`. Returns each row's token, [rows, 1], and the blocks' totals."""
    blocks = weights.unflatten(1, (-1, BLOCK))
    totals = blocks.sum(2)
    block = torch.argmax(totals / noise[:, BLOCK:], 1, keepdim=True)
    inside = blocks.gather(1, block[:, :, None].expand(-1, 1, BLOCK))[:, 0]
    offset = torch.argmax(inside / noise[:, :BLOCK], 1, keepdim=True)
    return offset.add_(block, alpha=BLOCK), totals
