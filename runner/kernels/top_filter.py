"""The top-k and top-p filter for many rows at once, with no sort and no wait for the device."""

from typing import Protocol

import torch
from torch import Tensor

TRITON_TOP_FILTER = "triton top-p"
_MASS_UNIT = 2.0**48  # sums of integers come out the same in whatever order a GPU adds them
_DIGITS = ((20, 2048), (10, 1024), (0, 1024))  # (shift, radix) of a non-negative float32's 31 bits


class TopFilter(Protocol):
    def __call__(self, weights: Tensor, amounts: Tensor, *, count: bool) -> None:
        """Zero all but each row's likeliest tokens: that many, or that share of its mass. Ties all stay.

        `weights` is [rows, vocab], float32 from 0 to 1, with any stride between rows. `amounts` is [rows, 1].
        """


def reference_top_filter(weights: Tensor, amounts: Tensor, *, count: bool) -> None:
    keys = weights.view(torch.int32)
    if count:
        weights *= _largest(keys, torch.ones_like(weights, dtype=torch.long), amounts.long())
    else:
        weights *= largest_share(keys, weights, amounts)


def largest_share(keys: Tensor, weights: Tensor, share: Tensor) -> Tensor:
    """Mark the largest non-negative int32 keys whose weights reach `share` of the row's."""
    mass = (weights * _MASS_UNIT).ceil().long()
    return _largest(keys, mass, (share * mass.sum(1, keepdim=True)).ceil().long().clamp(min=1))


def _largest(keys: Tensor, mass: Tensor, wanted: Tensor) -> Tensor:
    """Mark the largest keys whose mass reaches `wanted`. Radix select finds the threshold digit by digit."""
    threshold = torch.zeros_like(wanted)
    for shift, radix in _DIGITS:
        digits = ((keys >> shift) & (radix - 1)).long()
        histogram = mass.new_zeros(len(keys), radix).scatter_add_(1, digits, mass)
        above = histogram.sum(1, keepdim=True) - histogram.cumsum(1)  # the mass of all larger digits
        digit = (above >= wanted).sum(1, keepdim=True).clamp(max=radix - 1)
        threshold |= digit << shift
        wanted = wanted - above.gather(1, digit)
        mass = mass * (digits == digit)
    return keys >= threshold
