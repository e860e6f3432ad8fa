"""Log-probabilities under the model's own distribution, before any sampling setting."""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from runner.errors import GenerationError
from runner.kernels.transfer import download, upload
from runner.replies import TokenLogprob

BAD_LOGITS = "the model produced NaN or infinite logits; try another dtype"
_LOWEST = -9999.0  # JSON has no infinity


def logprob_table(logits: Tensor, targets: Tensor, top: int) -> Tensor:
    """[rows, 1 + 2 * top]: the target's logprob, then (id, logprob) of each of the likeliest tokens."""
    logprobs = logits.float().log_softmax(-1)
    values, ids = logprobs.topk(min(top, logprobs.shape[1]))
    pairs = torch.stack([ids.float(), values], dim=2).flatten(1)  # float32 holds ids up to 16 million
    return torch.cat([logprobs.gather(1, targets[:, None]), pairs], dim=1).clamp(min=_LOWEST)


def read_logprob(row: Sequence[float], token: int, top: int) -> TokenLogprob:
    """Read a row of `logprob_table`."""
    if math.isnan(row[0]):
        raise GenerationError(BAD_LOGITS)
    pairs = row[1 : 1 + 2 * top]
    likeliest = zip(map(int, pairs[::2]), pairs[1::2], strict=True)
    return TokenLogprob(token_id=token, logprob=row[0], top=tuple(likeliest))


def prompt_logprob_table(logits: Tensor, targets: Sequence[int], top: int) -> Tensor:
    """Queue the table for a prompt's tokens, each of which follows one row of `logits`, and its download."""
    return download(logprob_table(logits[: len(targets)], upload(targets, logits.device), top))


class PromptScores:
    """A prompt's log-probabilities, put together from the tables of its chunks. None if `top` is None."""

    def __init__(self, prompt: Sequence[int], top: int | None) -> None:
        self._prompt = prompt
        self._top = top or 0
        self._entries: list[TokenLogprob] = []
        if top is not None:
            self._entries.append(TokenLogprob(token_id=prompt[0], logprob=None))

    def add(self, table: Tensor) -> None:
        for row in table.tolist():
            token = self._prompt[len(self._entries)]
            self._entries.append(read_logprob(row, token, self._top))

    @cached_property
    def entries(self) -> tuple[TokenLogprob, ...]:
        """Once every table has been added."""
        return tuple(self._entries)
