# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
# ruff: noqa: N803
"""Triton programs over a `RowMatrix`'s buffers. Absent buffers are None."""

import triton
import triton.language as tl


@triton.jit
def _bytes(source, rows, start, width, COUNT: tl.constexpr):
    columns = start + tl.arange(0, COUNT)
    return tl.load(source + rows[:, None] * width + columns[None, :], mask=columns[None, :] < width, other=0)


@triton.jit
def _fields(source, rows, turn, width, BITS: tl.constexpr, DEPTH: tl.constexpr):
    """DEPTH fields of 1, 2, 4 or 8 bits from each row. A byte has its first in its lowest bits."""
    fields = _bytes(source, rows, turn * (DEPTH * BITS // 8), width, DEPTH * BITS // 8).to(tl.int32)
    if BITS <= 4:
        fields = tl.interleave(fields & 15, fields >> 4)
    if BITS <= 2:
        fields = tl.interleave(fields & 3, fields >> 2)
    if BITS == 1:
        fields = tl.interleave(fields & 1, fields >> 1)
    return fields


@triton.jit
def _by_group(source, rows, start, groups, group, DEPTH: tl.constexpr, RUN: tl.constexpr):
    """Each weight's scale or offset, loaded once for each RUN inputs, which lie in one group."""
    columns = tl.minimum((start + tl.arange(0, DEPTH // RUN) * RUN) // group, groups - 1)
    found = tl.load(source + rows[:, None] * groups + columns[None, :]).to(tl.float32)
    spread = tl.broadcast_to(found[:, :, None], (rows.shape[0], DEPTH // RUN, RUN))
    return tl.reshape(spread, (rows.shape[0], DEPTH))


@triton.jit
def _weights(
    values, high, scales, offsets, levels, rows, turn, width, high_width, groups, group,
    BITS: tl.constexpr, IS_FP8: tl.constexpr, DEPTH: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """[rows, DEPTH] weights from input `turn * DEPTH` on, before their rows' factors."""
    if scales is None:
        weights = _bytes(values, rows, turn * DEPTH, width, DEPTH)
    else:
        if BITS > 6:
            codes = _fields(values, rows, turn, width, 8, DEPTH)
        else:
            low: tl.constexpr = 2 if BITS < 4 else 4
            codes = _fields(values, rows, turn, width, low, DEPTH)
            if high is not None:
                codes |= _fields(high, rows, turn, high_width, BITS - low, DEPTH) << low
        if levels is not None:
            table = tl.broadcast_to(tl.load(levels + tl.arange(0, 16))[None, :], (rows.shape[0], 16))
            weights = tl.gather(table, codes, 1)
        elif IS_FP8:  # by way of float16, since cards before Ada have no FP8
            halves = (codes & 128) << 8 | (codes & 127) << 7
            weights = halves.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256
        else:  # Setting the low bits of 2^23 is faster than a conversion.
            weights = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + 2 ** (BITS - 1))
        weights *= _by_group(scales, rows, turn * DEPTH, groups, group, DEPTH, RUN)
        if offsets is not None:
            weights += _by_group(offsets, rows, turn * DEPTH, groups, group, DEPTH, RUN)
    return weights


@triton.jit(do_not_specialize=["first", "count", "groups", "group"])
def dequantise_rows(
    out, ids, first, count,
    values, high, scales, offsets, levels, factors, inputs, width, high_width, groups, group,
    BITS: tl.constexpr, IS_FP8: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """Write `count` rows of weights: those from `first` on, or those that `ids` names."""
    places = tl.minimum(tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS), count - 1).to(tl.int64)
    rows = first + places if ids is None else tl.load(ids + places)
    turn = tl.program_id(1)
    weights = _weights(
        values, high, scales, offsets, levels, rows, turn, width, high_width, groups, group,
        BITS, IS_FP8, DEPTH, RUN,
    )  # fmt: skip
    columns = turn * DEPTH + tl.arange(0, DEPTH)[None, :]
    weights *= tl.load(factors + rows)[:, None]
    tl.store(out + places[:, None] * inputs + columns, weights, mask=columns < inputs)


@triton.jit(do_not_specialize=["count", "repeats", "experts", "groups", "group"])
def multiply_rows(
    x, out, choices, pairs, block_experts, padded_count, count, repeats, experts, outputs,
    values, high, scales, offsets, levels, factors, bias, inputs, width, high_width, groups, group,
    BITS: tl.constexpr, IS_FP8: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
    RUN: tl.constexpr,
):  # fmt: skip
    """A tile of `out[i] = expert(x[i // repeats])`, for `count` rows.

    The experts are given by `choices` if ROWS is 1, or as `PairBlocks`. With neither, there is one.
    """
    block = tl.program_id(0)
    own = (block * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    if pairs is not None:
        if block * ROWS >= tl.load(padded_count):
            return
        own = tl.load(pairs + own).to(tl.int64)
        expert = tl.load(block_experts + block).to(tl.int64)
    elif choices is not None:
        expert = tl.load(choices + block)
    else:
        expert = tl.zeros((), tl.int64)
    real = own < count
    has_expert = expert < experts
    columns = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    rows = tl.where(has_expert, expert, 0) * outputs + tl.minimum(columns, outputs - 1)
    sums = tl.zeros((OUTPUTS, DEPTH) if ROWS == 1 else (ROWS, OUTPUTS), tl.float32)
    x += own // repeats * inputs
    for turn in range(tl.where(has_expert, tl.cdiv(inputs, DEPTH), 0)):
        weights = _weights(
            values, high, scales, offsets, levels, rows, turn, width, high_width, groups, group,
            BITS, IS_FP8, DEPTH, RUN,
        )  # fmt: skip
        depths = turn * DEPTH + tl.arange(0, DEPTH)
        if ROWS == 1:
            sums += weights.to(tl.float32) * tl.load(x + depths, depths < inputs, 0.0).to(tl.float32)[None, :]
        else:
            given = tl.load(x[:, None] + depths[None, :], real[:, None] & (depths < inputs)[None, :], 0.0)
            sums = tl.dot(given, tl.trans(weights.to(given.dtype)), sums, input_precision="ieee")
    results = tl.sum(sums, 1)[None, :] if ROWS == 1 else sums
    if factors is not None:
        results *= tl.load(factors + rows)[None, :]
    if bias is not None:
        results += tl.load(bias + rows, mask=has_expert, other=0.0).to(tl.float32)[None, :]
    cells = out + own[:, None] * outputs + columns[None, :]
    tl.store(cells, results, mask=real[:, None] & (columns < outputs)[None, :])
