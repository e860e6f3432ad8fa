"""Turn a step's logits into one token for each sequence."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from runner.replies import TokenLogprob
from runner.sampling import device, host
from runner.sampling.logprobs import logprob_table, read_logprob
from runner.sampling.state import Draw, SamplingState


def sample(logits: Tensor, states: Sequence[SamplingState]) -> list[Draw | Exception]:
    """Draw a token from each row of `logits` ([rows, vocab], float32), changing neither argument.

    A row that cannot be drawn from gets its exception in place of a draw.
    """
    logits = logits.detach()
    if states and not logits.is_cpu:
        return _sample_on_device(logits, states)
    with np.errstate(all="ignore"):
        return [_sample_row(row, state) for row, state in zip(logits, states, strict=True)]


def score(logits: Tensor, targets: Sequence[int], top: int) -> list[TokenLogprob]:
    """Each target's log-probability under its row, with the `top` likeliest tokens."""
    table = logprob_table(logits, torch.tensor(targets, dtype=torch.long, device=logits.device), top)
    return [read_logprob(row, target, top) for row, target in zip(table.tolist(), targets, strict=True)]


def _sample_on_device(logits: Tensor, states: Sequence[SamplingState]) -> list[Draw | Exception]:
    """All rows together; if that fails, as for want of memory, one at a time."""
    try:
        return device.draw_rows(logits, states)
    except Exception as error:
        if len(states) == 1:
            return [error]
    return [_sample_on_device(row[None], [state])[0] for row, state in zip(logits, states, strict=True)]


def _sample_row(row: Tensor, state: SamplingState) -> Draw | Exception:
    try:
        draw = host.draw(row.numpy(), state)
        if state.params.logprobs is None:
            return draw
        return replace(draw, logprob=score(row[None], [draw.token], state.params.logprobs)[0])
    except Exception as error:
        return error
