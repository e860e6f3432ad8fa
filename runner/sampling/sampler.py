"""Turn a step's logits into one token for each sequence."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from runner.errors import GenerationError
from runner.replies import TokenLogprob
from runner.sampling import host
from runner.sampling.state import Draw, SamplingState

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


def sample(logits: Tensor, states: Sequence[SamplingState]) -> list[Draw | Exception]:
    """Draw a token from each row of `logits` ([rows, vocab], float32), changing neither argument."""
    logits = logits.detach().cpu()
    return [_sample_row(row, state) for row, state in zip(logits.numpy(), states, strict=True)]


def _sample_row(row: host.Floats, state: SamplingState) -> Draw | Exception:
    try:
        draw = host.draw(row, state)
        if state.params.logprobs is None:
            return draw
        return replace(
            draw, logprob=score(torch.from_numpy(row)[None], [draw.token], state.params.logprobs)[0]
        )
    except Exception as error:
        return error


def score(logits: Tensor, targets: Sequence[int], top: int) -> list[TokenLogprob]:
    """Each target's log-probability under its row, with the `top` likeliest tokens."""
    logprobs = logits.float().log_softmax(-1).clamp_(min=_LOWEST_LOGPROB)
    chosen = logprobs.gather(1, torch.tensor(targets, dtype=torch.long, device=logits.device)[:, None])
    if chosen.isnan().any():
        raise GenerationError("the model produced NaN or infinite logits; try another dtype")
    values, ids = logprobs.topk(min(top, logprobs.shape[1]))
    return [
        TokenLogprob(token_id=target, logprob=logprob, top=tuple(zip(i, v, strict=True)))
        for target, (logprob,), i, v in zip(
            targets, chosen.tolist(), ids.tolist(), values.tolist(), strict=True
        )
    ]
