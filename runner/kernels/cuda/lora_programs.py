# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
# ruff: noqa: N803
"""Triton programs over a `LoraStack`. Each takes one of `PairBlocks`' blocks, whose tokens share an adapter.

`low_rank` is [parts, tokens, SPLITS, max_rank]. Only the cells within a token's own rank are ever touched.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["tokens", "adapters"])
def lora_shrink(
    x, down, low_rank, ranks, pairs, block_adapters, padded_count, tokens, adapters, max_rank, inputs,
    ROWS: tl.constexpr, RANKS: tl.constexpr, DEPTH: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    """A tile of `x @ down.T`, summed over every SPLITS-th run of DEPTH inputs."""
    block, part = tl.program_id(0), tl.program_id(2)
    first_rank, split = tl.program_id(1) // SPLITS * RANKS, tl.program_id(1) % SPLITS
    if block * ROWS >= tl.load(padded_count):
        return
    matrix = (part * adapters + tl.load(block_adapters + block)).to(tl.int64)
    rank = tl.load(ranks + matrix)
    if first_rank >= rank:
        return

    own = tl.load(pairs + block * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    rank_rows = first_rank + tl.arange(0, RANKS)
    is_token, is_in_rank = own < tokens, rank_rows < rank
    x += own[:, None] * inputs
    down += (matrix * max_rank + rank_rows)[:, None] * inputs
    sums = tl.zeros((ROWS, RANKS), tl.float32)
    for turn in range(split, tl.cdiv(inputs, DEPTH), SPLITS):
        depths = turn * DEPTH + tl.arange(0, DEPTH)[None, :]
        given = tl.load(x + depths, is_token[:, None] & (depths < inputs), 0.0)
        weights = tl.load(down + depths, is_in_rank[:, None] & (depths < inputs), 0.0)
        sums = tl.dot(given, tl.trans(weights), sums, input_precision="ieee")
    rows = (part * tokens + own) * SPLITS + split
    cells = low_rank + rows[:, None] * max_rank + rank_rows[None, :]
    tl.store(cells, sums, is_token[:, None] & is_in_rank[None, :])


@triton.jit(do_not_specialize=["tokens", "adapters"])
def lora_expand(
    low_rank, up, out, ranks, starts, pairs, block_adapters, padded_count,
    tokens, adapters, max_rank, outputs,
    ROWS: tl.constexpr, RANKS: tl.constexpr, COLUMNS: tl.constexpr, SPLITS: tl.constexpr,
    ALIGNED: tl.constexpr,
):  # fmt: skip
    """Add a tile of `low_rank @ up` to one part's columns of `out`. If ALIGNED, 8 divides their widths."""
    block, part = tl.program_id(0), tl.program_id(2)
    if block * ROWS >= tl.load(padded_count):
        return
    adapter = tl.load(block_adapters + block).to(tl.int64)
    rank = tl.load(ranks + part * adapters + adapter)
    start, end = tl.load(starts + part), tl.load(starts + part + 1)
    if ALIGNED:  # Told so, the compiler moves 16 bytes at a time.
        start, end = start // 8 * 8, end // 8 * 8
    first_column = start + tl.program_id(1) * COLUMNS
    if rank == 0 or first_column >= end:
        return

    own = tl.load(pairs + block * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    columns = first_column + tl.arange(0, COLUMNS)[None, :]
    is_token = (own < tokens)[:, None]
    low_rank += (part * tokens + own)[:, None] * SPLITS * max_rank
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for turn in range(tl.cdiv(rank, RANKS)):
        rank_rows = turn * RANKS + tl.arange(0, RANKS)
        is_in_rank = rank_rows < rank
        shrunk = tl.zeros((ROWS, RANKS), tl.float32)
        for split in tl.static_range(SPLITS):
            cells = low_rank + split * max_rank + rank_rows[None, :]
            shrunk += tl.load(cells, is_token & is_in_rank[None, :], 0.0)
        rows = (adapter * max_rank + rank_rows)[:, None]
        weights = tl.load(up + rows * outputs + columns, is_in_rank[:, None] & (columns < end), 0.0)
        sums = tl.dot(shrunk.to(weights.dtype), weights, sums, input_precision="ieee")
    results, is_result = out + own[:, None] * outputs + columns, is_token & (columns < end)
    tl.store(results, tl.load(results, is_result, 0.0).to(tl.float32) + sums, is_result)
