"""The draw of `host.draw` for all rows at once, on the logits' own device, with no wait for it."""

from collections.abc import Sequence
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor

from runner.kernels.transfer import download, upload
from runner.sampling import host, mirostat
from runner.sampling.device_filters import filters_of, truncate
from runner.sampling.host import BLOCK
from runner.sampling.logprobs import logprob_table, read_logprob
from runner.sampling.penalties import Edit
from runner.sampling.rules import Mask
from runner.sampling.state import Draw, SamplingState

_SCORES_AT_ONCE = 2**23  # the filters need about 50 bytes of scratch memory for each


class QueuedDraws:
    """Queues the draws and the copy of their results. The rows share a token limit."""

    def __init__(self, logits: Tensor, states: Sequence[SamplingState]) -> None:
        self._states = states
        self._faults: dict[int, Exception] = {}
        scores = self._adjusted(logits[:, : states[0].token_limit])
        peaks, self.ids = scores.max(1)
        probabilities = torch.ones_like(peaks)
        sampled = [row for row, state in enumerate(states) if not state.greedy]
        at_once = max(1, _SCORES_AT_ONCE // scores.shape[1])
        for start in range(0, len(sampled), at_once):
            group = sampled[start : start + at_once]
            is_run = group[-1] - group[0] == len(group) - 1  # a slice copies nothing
            rows = slice(group[0], group[-1] + 1) if is_run else upload(group, scores.device)
            self.ids[rows], probabilities[rows] = _draw(scores[rows], [states[row] for row in group])
        # A broken row fails when it is read, but its id may have gone into the next step by then.
        self.ids.clamp_(max=scores.shape[1] - 1)

        table = torch.stack([peaks, self.ids.float(), probabilities], dim=1)
        if tops := [state.params.logprobs for state in states if state.params.logprobs is not None]:
            table = torch.cat([table, logprob_table(logits, self.ids, max(tops))], dim=1)
        self._table = download(table)

    def read(self) -> list[Draw | Exception]:
        """Only once the device has got past the draws."""
        rows = enumerate(zip(self._table.tolist(), self._states, strict=True))
        return [self._faults.get(row) or _read(values, state) for row, (values, state) in rows]

    def _adjusted(self, scores: Tensor) -> Tensor:
        edits: dict[int, list[Edit]] = {}
        masks: dict[int, Mask] = {}
        for row, state in enumerate(self._states):
            if state.rules.is_plain:
                continue
            try:
                if row_edits := state.penalties.edits():
                    edits[row] = row_edits
                if (allowed := state.allowed()) is not None:
                    masks[row] = allowed
            except Exception as error:
                self._faults[row] = error
        if edits or masks:
            scores = scores.clone()
            _apply_edits(scores, edits)
            _apply_masks(scores, masks)
        return scores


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
        places = np.stack([np.repeat(rows, sizes), np.concatenate([edit.tokens for edit in present])])
        factors = np.repeat(np.array([edit.factor for edit in present], np.float32), sizes)
        where = upload(places, scores.device).unbind()
        factor, shift = upload(np.stack([factors, np.concatenate([e.shift for e in present])]), scores.device)
        old = scores[where]
        scores[where] = torch.where(old > 0, old / factor, old * factor) + shift


def _apply_masks(scores: Tensor, masks: dict[int, Mask]) -> None:
    if masks:
        rows, bits = upload(list(masks), scores.device), upload(np.stack(list(masks.values())), scores.device)
        ceilings = upload(host.CEILINGS, scores.device)[bits.long()].flatten(1)[:, : scores.shape[1]]
        scores[rows] = torch.minimum(scores[rows], ceilings)


def _draw(scores: Tensor, states: list[SamplingState]) -> tuple[Tensor, Tensor]:
    """Each row's token, and its probability among the tokens that the filters keep."""
    scale = upload(np.array([[1 / state.params.temperature] for state in states], np.float32), scores.device)
    (rows, vocab), filtered = scores.shape, any(map(filters_of, states))
    noise = upload(host.noise(states, rounds=1 + filtered), scores.device)
    scaled = scores.new_empty((rows, vocab + -vocab % BLOCK))
    scaled[:, vocab:] = -torch.inf
    torch.mul(scores, scale, out=scaled[:, :vocab])
    weights = scaled.softmax(1)
    tokens, totals = _pick(weights, noise[:, 0])
    if filtered:
        truncate(weights[:, :vocab], states)
        second, totals = _pick(weights, noise[:, 1])
        tokens = torch.where(weights.gather(1, tokens) > 0, tokens, second)
    return tokens[:, 0], weights.gather(1, tokens)[:, 0] / totals.sum(1)


def _pick(weights: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The winner of each row's race, [rows, 1], and the blocks' totals."""
    blocks = weights.unflatten(1, (-1, BLOCK))
    totals = blocks.sum(2)
    block = torch.argmax(totals / noise[:, BLOCK:], 1, keepdim=True)
    inside = blocks.gather(1, block[:, :, None].expand(-1, 1, BLOCK))[:, 0]
    return torch.argmax(inside / noise[:, :BLOCK], 1, keepdim=True).add_(block, alpha=BLOCK), totals
