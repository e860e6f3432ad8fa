"""Reads fields from GGUF's blocks, which are given as [..., bytes of a block]."""

from typing import NamedTuple

import torch
from torch import Tensor


class Fields(NamedTuple):
    """A block's contents as `Weights` has them: a weight is `scale * level(code) + offset`."""

    codes: Tensor
    scales: Tensor
    offsets: Tensor | None = None


def float16_at(blocks: Tensor, at: int) -> Tensor:
    """As float32, of shape [..., 1]."""
    return as_words(blocks[..., at : at + 2], torch.float16).float()


def as_words(octets: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy, since a block's fields are not aligned."""
    return octets.clone(memory_format=torch.contiguous_format).view(dtype)


def split_bits(octets: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes hold `run` values in their lowest `bits`, the next `run` above those, and so on."""
    runs, mask = octets.unflatten(-1, (-1, run)), 2**bits - 1
    if run % 8 == 0:  # Eight bytes at a time.
        runs, mask = as_words(runs, torch.int64), mask * 0x0101010101010101
    shifts = torch.arange(0, 8, bits, dtype=runs.dtype, device=runs.device)
    shifted: Tensor = runs[..., None, :] >> shifts[:, None]
    return shifted.bitwise_and_(mask).view(torch.uint8).flatten(-3)
