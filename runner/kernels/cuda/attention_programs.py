# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
# ruff: noqa: N803, N806
"""The device code of paged attention. Capitalised arguments are fixed at compile time.

Triton compiles a kernel again when an integer becomes 1 or a multiple of 16, or when a pointer's
alignment changes, so everything that varies from step to step is listed in `do_not_specialize`.
"""

import triton
import triton.language as tl

from runner.kernels import layer_cache

LARGEST_CODE = tl.constexpr(float(layer_cache.LARGEST_CODE))
LOG2_E = tl.constexpr(1.4426950408889634)
LANES = tl.constexpr(256)  # sequences looked at together
MIN_SPLIT = tl.constexpr(64)  # positions; a shorter KV split is not worth a program
MAX_SPLITS = tl.constexpr(32)

# The rows of `schedule`, each with an entry for every sequence. Two totals follow them.
FIRST_PROGRAM = tl.constexpr(0)
SPLITS = tl.constexpr(1)  # how many programs share the context of each of its tiles
FIRST_PART = tl.constexpr(2)  # where those programs leave their results
FIRST_SPLIT_TOKEN = tl.constexpr(3)  # counting only the tokens whose context is split
TOTALS = tl.constexpr(4)  # of programs, and of split tokens


def schedule_size(sequences: int) -> int:
    return int(TOTALS.value * sequences + 2)


@triton.jit
def cache_offsets(
    block, head, offset, BLOCK_STRIDE: tl.constexpr, BLOCK_SIZE: tl.constexpr, DIM: tl.constexpr
):
    # One layer's cache can hold more than 2**31 elements.
    return block.to(tl.int64) * BLOCK_STRIDE + (head * BLOCK_SIZE + offset) * DIM


@triton.jit
def scale_offsets(block, head, offset, BLOCK_STRIDE: tl.constexpr, BLOCK_SIZE: tl.constexpr):
    """Of a key's scale; its value's is BLOCK_SIZE further on. BLOCK_STRIDE counts codes, four to a scale."""
    return block.to(tl.int64) * (BLOCK_STRIDE // 4) + 2 * head * BLOCK_SIZE + offset


@triton.jit
def _measure(query_starts, context_lens, ids, sequences, window, tile_tokens, skip_from):
    """These sequences' new tokens, their tiles, and the most positions that one of those tiles sees."""
    real = ids < sequences
    widths = tl.load(query_starts + ids + 1, real, other=0) - tl.load(query_starts + ids, real, other=0)
    tiles = tl.where(widths < skip_from, tl.cdiv(widths, tile_tokens), 0)
    seen = tl.minimum(tl.load(context_lens + ids, real, other=0), window)
    return widths, tiles, seen


@triton.jit
def _store_starts(row, ids, sequences, counts, before):
    """Store where each sequence's `counts` items begin, and return where the last one's end."""
    tl.store(row + ids, before + tl.cumsum(counts, 0) - counts, ids < sequences)
    return before + tl.sum(counts, 0)


@triton.jit
def schedule_attention(
    schedule, query_starts, context_lens, sequences, window, spare, tile_tokens, skip_from
):
    """Give each tile a program, and `spare` more to the longest contexts, so that none holds up the step.

    Sequences that are empty, or have `skip_from` new tokens or more, get none.
    Lengths are read here, on the device, so that one captured launch suits them all.
    """
    work = tl.zeros([], tl.int64)
    for base in range(0, sequences, LANES):
        ids = base + tl.arange(0, LANES)
        _, tiles, seen = _measure(query_starts, context_lens, ids, sequences, window, tile_tokens, skip_from)
        work += tl.sum(tiles.to(tl.int64) * seen, 0)
    split_length = tl.maximum(tl.cdiv(work, tl.maximum(spare, 1)), MIN_SPLIT).to(tl.int32)

    programs, parts, split_tokens = 0, 0, 0
    for base in range(0, sequences, LANES):
        ids = base + tl.arange(0, LANES)
        widths, tiles, seen = _measure(
            query_starts, context_lens, ids, sequences, window, tile_tokens, skip_from
        )
        splits = tl.where((spare > 0) & (tiles > 0), tl.minimum(tl.cdiv(seen, split_length), MAX_SPLITS), 1)
        split_widths = tl.where(splits > 1, widths, 0)
        tl.store(schedule + SPLITS * sequences + ids, splits, ids < sequences)
        programs = _store_starts(
            schedule + FIRST_PROGRAM * sequences, ids, sequences, tiles * splits, programs
        )
        parts = _store_starts(schedule + FIRST_PART * sequences, ids, sequences, split_widths * splits, parts)
        split_tokens = _store_starts(
            schedule + FIRST_SPLIT_TOKEN * sequences, ids, sequences, split_widths, split_tokens
        )
    tl.store(schedule + TOTALS * sequences, programs)
    tl.store(schedule + TOTALS * sequences + 1, split_tokens)


@triton.jit
def _owner(firsts, sequences, item):
    """The last sequence whose entry in the rising `firsts` is at most `item`."""
    owner = item * 0 - 1  # With a tensor carried through this loop, Triton fails to vectorise later loads.
    for base in range(0, sequences, LANES):
        ids = base + tl.arange(0, LANES)
        owner += tl.sum((tl.load(firsts + ids, ids < sequences, other=item + 1) <= item).to(tl.int32), 0)
    return owner


@triton.jit(
    do_not_specialize=[
        "query_starts", "context_lens", "block_tables",
        "q_token_stride", "q_head_stride", "table_stride", "sequences", "window",
    ]
)  # fmt: skip
def attend(
    query, key_cache, value_cache, sinks, output, parts, part_weights,
    schedule, query_starts, context_lens, block_tables, last_seen,
    q_token_stride, q_head_stride, q_dim_stride, table_stride, sequences, window, scale, softcap, scales,
    BLOCK_STRIDE: tl.constexpr, BLOCK_SIZE: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr, PADDED_VALUE: tl.constexpr, PADDED_REST: tl.constexpr, LATENT: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, CAPPED: tl.constexpr, CHUNKED: tl.constexpr, SINKS: tl.constexpr,
):  # fmt: skip
    """Attend from one tile of queries to one KV split of one key head, with a running softmax.

    A tile's rows are GROUP query heads of a few tokens, so a key is read once for all of them.
    A latent's key is read in two pieces: the one that is also its value, and the rest.
    Given `scales`, the cache holds codes, and the scores and weights are scaled in their place.
    """
    TOKENS: tl.constexpr = ROWS // GROUP
    MAIN_DIM: tl.constexpr = VALUE_DIM if LATENT else DIM
    BOOST: tl.constexpr = 1.0 if scales is None else LARGEST_CODE  # or scaled weights underflow in float16
    program, first_head = tl.program_id(0), tl.program_id(1) * GROUP
    kv_head = first_head // (HEADS // KV_HEADS)
    if program >= tl.load(schedule + TOTALS * sequences):
        return
    sequence = _owner(schedule + FIRST_PROGRAM * sequences, sequences, program)
    place = program - tl.load(schedule + FIRST_PROGRAM * sequences + sequence)
    splits = tl.load(schedule + SPLITS * sequences + sequence)
    start, end_token = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
    first_token = start + place // splits * TOKENS

    rows, dims = tl.arange(0, ROWS), tl.arange(0, PADDED_DIM)
    token_count = tl.minimum(TOKENS, end_token - first_token)
    real_rows = rows < token_count * GROUP
    value_dims, rest_dims = tl.arange(0, PADDED_VALUE)[None, :], MAIN_DIM + tl.arange(0, PADDED_REST)[None, :]
    real_dims, real_values, real_rest = (dims < MAIN_DIM)[None, :], value_dims < VALUE_DIM, rest_dims < DIM
    tokens = (first_token + rows // GROUP).to(tl.int64)
    heads = (first_head + rows % GROUP).to(tl.int64)
    queries = query + (tokens * q_token_stride + heads * q_head_stride)[:, None]
    q = tl.load(queries + dims[None, :] * q_dim_stride, real_rows[:, None] & real_dims, other=0.0)
    if LATENT:
        q_rest = tl.load(queries + rest_dims * q_dim_stride, real_rows[:, None] & real_rest, other=0.0)

    first_position = tl.load(context_lens + sequence) - (end_token - first_token)
    oldest = first_position // window * window if CHUNKED else tl.maximum(first_position - window + 1, 0)
    end = first_position + token_count
    if last_seen is not None:
        row_ends = tl.load(last_seen + tokens, real_rows, other=0) + 1
        end = tl.max(row_ends, 0)
    split_length = tl.cdiv(tl.cdiv(end - oldest, splits), COLUMNS) * COLUMNS
    low = oldest + place % splits * split_length
    high = tl.minimum(low + split_length, end)

    table = block_tables + sequence.to(tl.int64) * table_stride
    peak = tl.full([ROWS], -1e30, tl.float32)  # finite, so a row that sees nothing yet gives no NaN
    total = tl.zeros([ROWS], tl.float32)
    if SINKS:  # the first split counts it
        counts = place % splits == 0
        peak = tl.where(counts, tl.load(sinks + heads).to(tl.float32) * LOG2_E, peak)
        total += counts.to(tl.float32)
    mixed = tl.zeros([ROWS, PADDED_VALUE], tl.float32)
    for column in range(low, high, COLUMNS):
        positions = column + tl.arange(0, COLUMNS)
        written = positions < high  # later slots may hold NaN, which a weight of 0 would not hide
        blocks = tl.load(table + positions // BLOCK_SIZE, mask=written, other=0)
        offsets = positions % BLOCK_SIZE
        cells = cache_offsets(blocks, kv_head, offsets, BLOCK_STRIDE, BLOCK_SIZE, DIM)
        k = tl.load(key_cache + cells[:, None] + dims[None, :], written[:, None] & real_dims, other=0.0)
        if LATENT:
            v = k
            k_rest = tl.load(key_cache + cells[:, None] + rest_dims, written[:, None] & real_rest, other=0.0)
        else:
            if VALUE_DIM != DIM:
                cells += (kv_head * BLOCK_SIZE + offsets) * (VALUE_DIM - DIM)
            v = tl.load(value_cache + cells[:, None] + value_dims, written[:, None] & real_values, other=0.0)
        key_scales, value_scales = 1.0, 1.0
        if scales is not None:
            own_scales = scales + scale_offsets(blocks, kv_head, offsets, BLOCK_STRIDE, BLOCK_SIZE)
            key_scales = tl.load(own_scales, written, other=0.0)[None, :]
            value_scales = tl.load(own_scales + BLOCK_SIZE, written, other=0.0)[None, :]

        scores = tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee")  # [ROWS, COLUMNS]
        if LATENT:
            rest_scores = tl.dot(q_rest, tl.trans(k_rest.to(q.dtype)), input_precision="ieee")
            scores = scores * value_scales + rest_scores * key_scales
        else:
            scores *= key_scales
        scores *= scale
        if CAPPED:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # tanh
        own = first_position + rows // GROUP
        age = own[:, None] - positions[None, :]
        reach = (own % window + 1)[:, None] if CHUNKED else window
        in_sight = age >= 0 if last_seen is None else positions[None, :] < row_ends[:, None]
        scores = tl.where(written[None, :] & in_sight & (age < reach), scores * LOG2_E, -float("inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        weights *= value_scales * BOOST
        mixed = mixed * decay[:, None] + tl.dot(weights.to(q.dtype), v.to(q.dtype), input_precision="ieee")
        peak = new_peak

    total = tl.maximum(total, 1.0)  # only a row that saw nothing sums to less
    mixed = mixed / (total * BOOST)[:, None]
    if splits == 1:
        row_ids = first_token.to(tl.int64) * HEADS + first_head + (rows // GROUP * HEADS + rows % GROUP)
        tl.store(output + row_ids[:, None] * VALUE_DIM + value_dims, mixed, real_rows[:, None] & real_values)
    else:
        first_part = tl.load(schedule + FIRST_PART * sequences + sequence)
        first_part += (first_token - start) * splits + place % splits
        part_ids = (first_part + rows // GROUP * splits) * HEADS + first_head + rows % GROUP
        tl.store(parts + part_ids[:, None] * VALUE_DIM + value_dims, mixed, real_rows[:, None] & real_values)
        tl.store(part_weights + part_ids, peak + tl.log2(total), real_rows)


@triton.jit(do_not_specialize=["query_starts", "sequences"])
def combine(
    parts, part_weights, output, schedule, query_starts, sequences,
    HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
):  # fmt: skip
    """Average the KV splits of each head of each token that has some. The programs take those by turns.

    `part_weights` holds log2 of each split's softmax sum.
    """
    ids, dims = tl.arange(0, MAX_SPLITS), tl.arange(0, PADDED_DIM)
    split_tokens = tl.load(schedule + TOTALS * sequences + 1)
    for item in range(tl.program_id(0), split_tokens * HEADS, tl.num_programs(0)):
        split_token, head = item // HEADS, item % HEADS
        sequence = _owner(schedule + FIRST_SPLIT_TOKEN * sequences, sequences, split_token)
        index = split_token - tl.load(schedule + FIRST_SPLIT_TOKEN * sequences + sequence)  # in its sequence
        splits = tl.load(schedule + SPLITS * sequences + sequence)
        first_part = tl.load(schedule + FIRST_PART * sequences + sequence) + index * splits
        part_ids = (first_part + ids).to(tl.int64) * HEADS + head
        logs = tl.load(part_weights + part_ids, mask=ids < splits, other=-float("inf"))
        weights = tl.exp2(logs - tl.max(logs, 0))
        real = (ids < splits)[:, None] & (dims < DIM)[None, :]
        values = tl.load(parts + part_ids[:, None] * DIM + dims[None, :], mask=real, other=0.0)
        mixed = tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0)
        token = (tl.load(query_starts + sequence) + index).to(tl.int64)
        tl.store(output + (token * HEADS + head) * DIM + dims, mixed, mask=dims < DIM)
