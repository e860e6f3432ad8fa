"""What every executor does around a forward pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor


def input_device(model: Any) -> torch.device:
    """Where token ids go. Offloaded weights are on `meta`; accelerate's hook then moves the ids itself."""
    device: torch.device = next(chain(model.parameters(), model.buffers())).device
    return torch.device("cpu") if device.type == "meta" else device


@contextmanager
def computing(threads: int) -> Iterator[None]:
    """Inference mode with `threads` threads. torch keeps both settings for each thread apart."""
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
    with torch.inference_mode():
        yield


def filled_in(token_ids: Tensor, drawn: Tensor | None) -> Tensor:
    """With each placeholder ~i replaced by `drawn[i]`, which the host has not seen yet."""
    if drawn is None:
        return token_ids
    drawn = drawn.to(token_ids.device, non_blocking=token_ids.is_cuda)
    return torch.where(token_ids < 0, drawn[(~token_ids).clamp_(min=0)], token_ids)


def callers_own(rows: Tensor, *, copy: bool = False) -> Tensor:
    """As float32 that the caller may change in place, which outside inference mode takes a copy."""
    return rows.to(torch.float32, copy=copy or not torch.is_inference_mode_enabled())
