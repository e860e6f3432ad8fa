# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
# ruff: noqa: N803
"""The device code that writes keys and values to the paged cache, and copies a run of them out again."""

import triton
import triton.language as tl

from runner.kernels import layer_cache
from runner.kernels.cuda.attention_programs import (
    LARGEST_CODE,
    cache_offsets,
    scale_offsets,
    schedule_attention,
)

HEADS_AT_ONCE = tl.constexpr(4)
LEAST_PEAK = tl.constexpr(layer_cache.LEAST_PEAK)


@triton.jit
def _normalised_and_rotated(
    heads, real_heads, dim_stride, weight, epsilon, offset, cos, sin,
    DIM: tl.constexpr, PADDED_DIM: tl.constexpr, ROTARY_DIM: tl.constexpr,
):  # fmt: skip
    """`heads` is a column of pointers to one token's heads. Without a `weight` they are only rotated."""
    dims = tl.arange(0, PADDED_DIM)[None, :]
    real, rotates, first_half = dims < DIM, dims < ROTARY_DIM, dims < ROTARY_DIM // 2
    partner_dims = tl.where(first_half, dims + ROTARY_DIM // 2, dims - ROTARY_DIM // 2)
    own = tl.load(heads + dims * dim_stride, real_heads & real, other=0.0).to(tl.float32)
    partners = tl.load(heads + partner_dims * dim_stride, real_heads & rotates, other=0.0).to(tl.float32)
    if weight is not None:
        inverse_rms = tl.rsqrt(tl.sum(own * own, 1) / DIM + epsilon)[:, None]
        own *= inverse_rms * (tl.load(weight + dims, real, other=0.0).to(tl.float32) + offset)
        partners *= inverse_rms * (tl.load(weight + partner_dims, rotates, other=0.0).to(tl.float32) + offset)
    cosines = tl.load(cos + dims, rotates, other=1.0).to(tl.float32)
    sines = tl.load(sin + dims, rotates, other=0.0).to(tl.float32)
    return own * cosines + tl.where(first_half, -partners, partners) * sines


@triton.jit
def _quantise(row, wanted, scale_pointer):
    """Store the scale of the `wanted` part of `row`, and return that part's codes, with zeros elsewhere."""
    row = tl.where(wanted, row.to(tl.float32), 0.0)
    peak = tl.maximum(tl.max(tl.abs(row)), LEAST_PEAK)
    tl.store(scale_pointer, peak * (1 / LARGEST_CODE))
    return tl.floor(row * (LARGEST_CODE / peak) + 0.5).to(tl.int8)


@triton.jit(
    do_not_specialize=[
        "slot_mapping", "query_starts", "context_lens", "sequences", "window", "spare", "tile_tokens",
        "skip_from", "q_token_stride", "q_head_stride", "k_token_stride", "k_head_stride",
        "v_token_stride", "v_head_stride",
    ]
)  # fmt: skip
def store(
    key, value, key_cache, value_cache, slot_mapping,
    k_token_stride, k_head_stride, k_dim_stride, v_token_stride, v_head_stride, v_dim_stride,
    schedule, query_starts, context_lens, sequences, window, spare, tile_tokens, skip_from,
    query, rotated_query, q_token_stride, q_head_stride, q_dim_stride, cos, sin,
    q_weight, q_epsilon, q_offset, k_weight, k_epsilon, k_offset, scales,
    BLOCK_STRIDE: tl.constexpr, BLOCK_SIZE: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr, LATENT: tl.constexpr, GROUP: tl.constexpr, ROTARY_DIM: tl.constexpr,
):  # fmt: skip
    """Write one head of one token's key and value to its slot. The first program also schedules `attend`.

    Given `cos` and `sin`, it first normalises and rotates that key, and the GROUP query heads that read it.
    Given `scales`, it writes codes.
    """
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    dims = tl.arange(0, PADDED_DIM)[None, :]
    own_key = key + token * k_token_stride + head * k_head_stride + tl.zeros([1, 1], tl.int64)
    if cos is None:
        k = tl.load(own_key + dims * k_dim_stride, dims < DIM)
    else:
        cosines, sines = cos + token * ROTARY_DIM, sin + token * ROTARY_DIM
        k = _normalised_and_rotated(
            own_key, tl.full([1, 1], 1, tl.int1), k_dim_stride, k_weight, k_epsilon, k_offset, cosines, sines,
            DIM, PADDED_DIM, ROTARY_DIM,
        ).to(key.dtype.element_ty)  # fmt: skip
        for first in range(0, GROUP, HEADS_AT_ONCE):
            members = first + tl.arange(0, HEADS_AT_ONCE)[:, None]
            heads = head * GROUP + members
            q = _normalised_and_rotated(
                query + token * q_token_stride + heads * q_head_stride, members < GROUP, q_dim_stride,
                q_weight, q_epsilon, q_offset, cosines, sines, DIM, PADDED_DIM, ROTARY_DIM,
            )  # fmt: skip
            rows = token * tl.num_programs(1) * GROUP + heads
            tl.store(rotated_query + rows * DIM + dims, q, (members < GROUP) & (dims < DIM))

    slot = tl.load(slot_mapping + token)
    block, offset = slot // BLOCK_SIZE, slot % BLOCK_SIZE
    if scales is not None:
        key_scale = scales + scale_offsets(block, head, offset, BLOCK_STRIDE, BLOCK_SIZE)
        value_scale = key_scale + BLOCK_SIZE
        if LATENT:
            rotary_codes = _quantise(k, (dims >= VALUE_DIM) & (dims < DIM), key_scale)
            k = _quantise(k, dims < VALUE_DIM, value_scale) + rotary_codes
        else:
            k = _quantise(k, dims < DIM, key_scale)
    key_cell = cache_offsets(block, head, offset, BLOCK_STRIDE, BLOCK_SIZE, DIM)
    tl.store(key_cache + key_cell + dims, k, dims < DIM)
    if not LATENT:
        own_value = value + token * v_token_stride + head * v_head_stride
        v = tl.load(own_value + dims * v_dim_stride, dims < VALUE_DIM)
        if scales is not None:
            v = _quantise(v, dims < VALUE_DIM, value_scale)
        value_cell = cache_offsets(block, head, offset, BLOCK_STRIDE, BLOCK_SIZE, VALUE_DIM)
        tl.store(value_cache + value_cell + dims, v, dims < VALUE_DIM)
    if token + head == 0:
        schedule_attention(
            schedule, query_starts, context_lens, sequences, window, spare, tile_tokens, skip_from
        )


@triton.jit(do_not_specialize=["block_table", "start", "length", "last_position"])
def gather_cache(
    key_cache, value_cache, block_table, keys, values, start, length, last_position, scales,
    BLOCK_STRIDE: tl.constexpr, BLOCK_SIZE: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr,
):  # fmt: skip
    """Copy ROWS positions of one head to `keys` and `values`, both [length, kv_heads, DIM].

    Rows past `last_position` repeat it, since a slot that was never written may hold NaN.
    Given `scales`, it dequantises.
    """
    rows, head = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    dims = tl.arange(0, PADDED_DIM)[None, :]
    positions = tl.minimum(start + rows, last_position)
    blocks = tl.load(block_table + positions // BLOCK_SIZE)
    offsets = positions % BLOCK_SIZE
    sources = cache_offsets(blocks, head, offsets, BLOCK_STRIDE, BLOCK_SIZE, DIM)[:, None] + dims
    targets = (rows.to(tl.int64) * tl.num_programs(1) + head)[:, None] * DIM + dims
    real = (rows < length)[:, None] & (dims < DIM)
    k, v = tl.load(key_cache + sources, real), tl.load(value_cache + sources, real)
    if scales is not None:
        own_scales = scales + scale_offsets(blocks, head, offsets, BLOCK_STRIDE, BLOCK_SIZE)[:, None]
        k = k.to(tl.float32) * tl.load(own_scales)
        v = v.to(tl.float32) * tl.load(own_scales + BLOCK_SIZE)
    tl.store(keys + targets, k, real)
    tl.store(values + targets, v, real)
