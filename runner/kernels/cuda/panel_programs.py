# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
# ruff: noqa: N803
"""Triton's program that turns the CPU's panels of codes (cpu/native/codes.h) into a `RowMatrix`'s rows."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["count", "outputs", "width", "matrix_words", "panel_words", "group_steps"])
def panels_to_rows(
    panels, rows, count, outputs, width,
    matrix_words, panel_words, group_steps, header_words, block_words, plane_start,
    BITS: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """One plane of BITS, for `count` rows of `width` words. Both tensors are int32.

    A step is four inputs. A word of a panel has a step of one lane, with the fields of several vectors.
    """
    per_byte: tl.constexpr = 8 // BITS
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    is_real = (row < count) & (column < width)

    output = row % outputs
    panel = panels + row // outputs * matrix_words + output // (2 * LANES) * panel_words
    lane = panel + plane_start + output % LANES
    half = output // LANES % 2

    packed = tl.zeros((ROWS, COLUMNS), tl.int32)
    for turn in tl.static_range(per_byte):
        step = column * per_byte + turn
        block = (step // group_steps + 1) * header_words + step // 4 * block_words
        vector = 2 * (step % 4) + half
        word = tl.load(lane + block + vector // per_byte * LANES, mask=is_real, other=0)
        word >>= vector % per_byte * BITS
        for place in tl.static_range(4):
            field = (word >> (8 * place)) & (2**BITS - 1)
            packed |= field << ((4 * turn + place) * BITS)
    tl.store(rows + row * width + column, packed, mask=is_real)
