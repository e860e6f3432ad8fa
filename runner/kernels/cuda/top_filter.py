# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
# ruff: noqa: N803
"""The top-k and top-p filter in one launch. torch takes fifty, and moves five times the bytes."""

import triton
import triton.language as tl
from torch import Tensor

from runner.kernels.cuda.launch import on_card_of

_TILE = 2048


@triton.jit(do_not_specialize=["amounts", "row_stride", "vocab"])
def top_filter_rows(weights, amounts, row_stride, vocab, COUNT: tl.constexpr, TILE: tl.constexpr):
    """One program a row. A float's bits order as it does, so each pass finds four bits of the threshold."""
    row = weights + tl.program_id(0).to(tl.int64) * row_stride
    wanted = tl.load(amounts + tl.program_id(0)).to(tl.float32)
    columns, digits = tl.arange(0, TILE), tl.arange(0, 16)
    threshold = 0
    for place in range(8):
        shift = tl.maximum(26 - 4 * place, 0)  # a weight of at most 1 has 30 bits
        candidates = threshold + (digits << shift)
        sums = tl.zeros([16, TILE], tl.float32)
        for start in range(0, vocab, TILE):
            part = tl.load(row + start + columns, mask=start + columns < vocab, other=0.0)
            reaches = part.to(tl.int32, bitcast=True)[None, :] >= candidates[:, None]
            sums += reaches.to(tl.float32) if COUNT else tl.where(reaches, part[None, :], 0.0)
        masses = tl.sum(sums, 1)
        if not COUNT:  # the first pass's first candidate is 0, which the whole row reaches
            wanted = tl.where(place == 0, wanted * tl.max(masses, 0), wanted)
        threshold += tl.sum(((masses >= wanted) & (masses > 0) & (digits > 0)).to(tl.int32), 0) << shift
    for start in range(0, vocab, TILE):
        real = start + columns < vocab
        part = tl.load(row + start + columns, mask=real, other=0.0)
        is_kept = part.to(tl.int32, bitcast=True) >= threshold
        tl.store(row + start + columns, tl.where(is_kept, part, 0.0), mask=real)


def triton_top_filter(weights: Tensor, amounts: Tensor, *, count: bool) -> None:
    rows, vocab = weights.shape
    with on_card_of(weights, amounts):
        top_filter_rows[(rows,)](
            weights, amounts.contiguous(), weights.stride(0), vocab, count, _TILE, num_warps=16
        )
