# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
# ruff: noqa: N803
"""Triton programs that take a sequence's tokens one by one. `states.py` says how the states lie in memory."""

import triton
import triton.language as tl

# These differ from step to step, and must not cause a new compilation.
UNSPECIALISED = ["query_starts", "sources", "targets"]


@triton.jit
def _sequence_of(token, query_starts, sequences):
    """By binary search. A padding token gets the last sequence."""
    low, high = token * 0, sequences
    while high - low > 1:
        middle = (low + high) // 2
        has_begun = tl.load(query_starts + middle) <= token
        low = tl.where(has_begun, middle, low)
        high = tl.where(has_begun, high, middle)
    return low


@triton.jit(do_not_specialize=[*UNSPECIALISED, "sequences"])
def convolve_tokens(
    x, weight, bias, states, output, query_starts, sources, targets, sequences, x_stride,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, PART: tl.constexpr, ACTIVATE: tl.constexpr,
):  # fmt: skip
    """PART channels of one token. `bias` may be None."""
    token = tl.program_id(0)
    channels = tl.program_id(1) * PART + tl.arange(0, PART)
    real = channels < CHANNELS
    sequence = _sequence_of(token, query_starts, sequences)
    start = tl.load(query_starts + sequence)
    source, target = tl.load(sources + sequence).to(tl.int64), tl.load(targets + token).to(tl.int64)
    KEPT: tl.constexpr = TAPS - 1  # noqa: N806

    total = tl.zeros([PART], tl.float32)
    if bias is not None:
        total += tl.load(bias + channels, real).to(tl.float32)
    for tap in tl.static_range(TAPS):
        offset = token - start - KEPT + tap  # from the sequence's first token in this step
        in_step = x + (start + offset).to(tl.int64) * x_stride + channels
        in_state = states + (source * KEPT + KEPT + offset) * CHANNELS + channels
        inputs = tl.load(in_step, real & (offset >= 0), other=0.0).to(tl.float32)
        inputs += tl.load(in_state, real & (offset < 0) & (source >= 0), other=0.0)
        total += inputs * tl.load(weight + channels * TAPS + tap, real).to(tl.float32)
        if tap > 0:
            tl.store(states + (target * KEPT + tap - 1) * CHANNELS + channels, inputs, real & (target >= 0))
    if ACTIVATE:
        total *= tl.sigmoid(total)
    tl.store(output + token.to(tl.int64) * CHANNELS + channels, total, real)


@triton.jit
def locate(
    head_states, state, slots, rows, dims,
    SLOT_FLOATS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, DECAY_DIM: tl.constexpr,
):  # fmt: skip
    """The side of the state with that id, and pointers to these rows' parts of its `ScanSlots`."""
    side = (state >= slots).to(tl.int32)
    start = head_states + (state - side * slots).to(tl.int64) * SLOT_FLOATS
    matrix = start + rows[:, None] * KEY_DIM + dims[None, :]
    values = start + VALUE_DIM * KEY_DIM + rows
    keys = start + VALUE_DIM * KEY_DIM + 2 * VALUE_DIM
    key = keys + side * KEY_DIM + dims
    decay = keys + 2 * KEY_DIM + side * DECAY_DIM + dims % DECAY_DIM
    return side, matrix, values, values + VALUE_DIM, key, decay


@triton.jit
def load_state(
    head_states, source, slots, rows, dims,
    SLOT_FLOATS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, DECAY_DIM: tl.constexpr,
):  # fmt: skip
    """[rows, dims] of a state, with the pending update if that belongs to it. Zeros for NO_SLOT."""
    side, matrix_at, values_at, sides_at, key_at, decay_at = locate(
        head_states, source, slots, rows, dims, SLOT_FLOATS, KEY_DIM, VALUE_DIM, DECAY_DIM
    )
    real_rows, real_dims = (rows < VALUE_DIM) & (source >= 0), (dims < KEY_DIM) & (source >= 0)
    matrix = tl.load(matrix_at, real_rows[:, None] & real_dims[None, :], other=0.0)
    values = tl.load(values_at, real_rows, other=0.0)
    key = tl.load(key_at, real_dims, other=0.0)
    decay = tl.load(decay_at, real_dims, other=0.0)
    is_pending = tl.load(sides_at, real_rows, other=-1.0) == side
    return tl.where(is_pending[:, None], matrix * decay[None, :] + values[:, None] * key[None, :], matrix)


@triton.jit(do_not_specialize=[*UNSPECIALISED, "slots"])
def scan_tokens(
    query, key, value, log_decay, beta, states, output, query_starts, sources, targets,
    slots, q_stride, k_stride, v_stride,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    DECAY_DIM: tl.constexpr, HEAD_FLOATS: tl.constexpr, PADDED_DIM: tl.constexpr, ROWS: tl.constexpr,
    LEAST_CHUNKED: tl.constexpr, EPSILON: tl.constexpr,
):  # fmt: skip
    """ROWS rows of one head's state, which stay in registers through a short sequence. `beta` may be None."""
    part, head, sequence = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    token = tl.load(query_starts + sequence).to(tl.int64)
    end = tl.load(query_starts + sequence + 1)
    source = tl.load(sources + sequence)
    if (end == token) | (end - token >= LEAST_CHUNKED):
        return
    rows, dims = part * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED_DIM)
    real_rows, real_dims = rows < VALUE_DIM, dims < KEY_DIM
    key_cells = head // (HEADS // KEY_HEADS) * KEY_DIM + dims
    value_cells = head * VALUE_DIM + rows
    head_states = states + head * HEAD_FLOATS
    state = load_state(
        head_states, source, slots, rows, dims, HEADS * HEAD_FLOATS, KEY_DIM, VALUE_DIM, DECAY_DIM
    )
    while token < end:
        cell = token * HEADS + head
        q = tl.load(query + token * q_stride + key_cells, real_dims, other=0.0).to(tl.float32)
        k = tl.load(key + token * k_stride + key_cells, real_dims, other=0.0).to(tl.float32)
        added = tl.load(value + token * v_stride + value_cells, real_rows, other=0.0).to(tl.float32)
        decay = tl.exp(tl.load(log_decay + cell * DECAY_DIM + dims % DECAY_DIM).to(tl.float32))
        target = tl.load(targets + token)
        side, matrix_at, values_at, sides_at, key_at, decay_at = locate(
            head_states, target, slots, rows, dims, HEADS * HEAD_FLOATS, KEY_DIM, VALUE_DIM, DECAY_DIM
        )
        # The target gets the matrix from before this token, and this token's update as pending.
        tl.store(matrix_at, state, (target >= 0) & real_rows[:, None] & real_dims[None, :])
        state *= decay[None, :]
        if beta is not None:
            q *= tl.rsqrt((tl.sum(q * q, 0) + EPSILON) * KEY_DIM)
            k *= tl.rsqrt(tl.sum(k * k, 0) + EPSILON)
            added = (added - tl.sum(state * k[None, :], 1)) * tl.load(beta + cell).to(tl.float32)
        state += added[:, None] * k[None, :]
        tl.store(output + cell * VALUE_DIM + rows, tl.sum(state * q[None, :], 1), real_rows)
        tl.store(values_at, added, (target >= 0) & real_rows)
        tl.store(sides_at, side, (target >= 0) & real_rows)
        tl.store(key_at, k, (target >= 0) & (part == 0) & real_dims)
        tl.store(decay_at, decay, (target >= 0) & (part == 0) & (dims < DECAY_DIM))
        token += 1
