# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
# ruff: noqa: N803
"""Triton programs that scan a prompt a chunk of tokens at a time, in matrix products for the tensor cores.

Within a chunk that starts from the state S, let D[i, j] be the decay from token j to token i, and F[i] the
decay from the chunk's start. Each token adds the product of u[i] and its key to the state, and

    output = F q S' + scores u        scores = D * (q k'), where j <= i
    u = weights (v - F k S')          weights = inverse(I + L) beta, and L = beta D * (k k'), where j < i

Without the delta rule, u is v. `scores` and `weights` do not depend on S, so `prepare_chunks` computes them
for all chunks at once, and only `scan_chunks` goes through the chunks in order.

Chunks are cut from the step's row of tokens with no regard to sequences. Both matrices are triangular, so the
block of either that belongs to a run of tokens depends on those tokens alone.
"""

import triton
import triton.language as tl

from runner.kernels.cuda.recurrent_programs import UNSPECIALISED, load_state, locate

_SEARCHED = tl.constexpr(256)  # targets that are looked at together
# A stronger decay forgets everything just the same, and would drown the others in a running sum.
_LEAST_LOG_DECAY = tl.constexpr(-30.0)


@triton.jit
def _pairs_across(HALF: tl.constexpr, CHUNK: tl.constexpr):
    """Where, in blocks of 2 * HALF tokens, token i is in a block's second half and token j in its first."""
    halves = tl.arange(0, CHUNK) // HALF
    return (halves[:, None] == halves[None, :] + 1) & (halves[:, None] % 2 == 1)


@triton.jit
def _invert(lower, CHUNK: tl.constexpr, LEVELS: tl.constexpr, PRECISION: tl.constexpr):
    """The inverse of `I + lower`, from that of ever larger blocks on its diagonal.

    A series in the powers of `lower` is no cheaper, and its terms grow and cancel when keys are alike.
    """
    steps = tl.arange(0, CHUNK)
    inverse = tl.where(steps[:, None] == steps[None, :], 1.0, 0.0) - tl.where(
        _pairs_across(1, CHUNK), lower, 0.0
    )
    for level in tl.static_range(1, LEVELS):
        corners = tl.where(_pairs_across(1 << level, CHUNK), lower, 0.0)
        left = tl.dot(inverse, corners, input_precision=PRECISION)
        inverse -= tl.dot(left, inverse, input_precision=PRECISION)
    return inverse


@triton.jit
def _products_by_head(q, k, log_decay, real, CHUNK: tl.constexpr, PRECISION: tl.constexpr):
    """D * (q k') and D * (k k') below the diagonal, where a token has one decay."""
    steps = tl.arange(0, CHUNK)
    is_below = steps[:, None] > steps[None, :]
    logs = tl.load(log_decay, real, other=0.0).to(tl.float32)
    decays = tl.exp(tl.cumsum(tl.where(is_below, logs[:, None], 0.0), 0))
    by_query = decays * tl.dot(q, tl.trans(k), input_precision=PRECISION)
    by_key = decays * tl.dot(k, tl.trans(k), input_precision=PRECISION)
    return tl.where(is_below, by_query, 0.0), tl.where(is_below, by_key, 0.0)


@triton.jit
def _sums_within(logs, HALF: tl.constexpr, REVERSE: tl.constexpr):
    """Running sums down the rows, which start again every HALF rows."""
    blocks = tl.reshape(logs, [logs.shape[0] // HALF, HALF, logs.shape[1]])
    return tl.reshape(tl.cumsum(blocks, 1, reverse=REVERSE), logs.shape)


@triton.jit
def _products_by_key(
    q, k, logs, next_logs, CHUNK: tl.constexpr, LEVELS: tl.constexpr, PRECISION: tl.constexpr
):  # fmt: skip
    """D * (q k') and D * (k k') below the diagonal, where each dimension of the keys has its own decay.

    The decay must then go into the factors. It is split at the middle of the smallest block that holds both
    tokens, so that neither part is above 1 and nothing can overflow.
    """
    steps = tl.arange(0, CHUNK)
    by_query, by_key = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([CHUNK, CHUNK], tl.float32)
    for level in tl.static_range(LEVELS):
        ends_half = (steps + 1) % (1 << level) == 0
        since_middle = tl.exp(_sums_within(logs, 1 << level, False))
        until_middle = tl.exp(_sums_within(tl.where(ends_half[:, None], 0.0, next_logs), 1 << level, True))
        earlier, pairs = tl.trans(k * until_middle), _pairs_across(1 << level, CHUNK)
        by_query = tl.where(pairs, tl.dot(q * since_middle, earlier, input_precision=PRECISION), by_query)
        by_key = tl.where(pairs, tl.dot(k * since_middle, earlier, input_precision=PRECISION), by_key)
    return by_query, by_key


@triton.jit(do_not_specialize=["query_starts", "sequences"])
def prepare_chunks(
    query, key, log_decay, beta, scores, weights, scales, query_starts, sequences, q_stride, k_stride,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, DECAY_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr, CHUNK: tl.constexpr, LEVELS: tl.constexpr, EPSILON: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """One head of one chunk. `scores` and `weights` are [tokens, HEADS, CHUNK], and CHUNK is 2 ** LEVELS.

    `scales`, [tokens, HEADS, 2], gives a query and a key the delta rule's lengths. Without that rule, `beta`,
    `weights` and `scales` are None.
    """
    first, head = tl.program_id(0).to(tl.int64) * CHUNK, tl.program_id(1)
    end = tl.load(query_starts + sequences)
    if first >= end:
        return
    steps, dims = tl.arange(0, CHUNK), tl.arange(0, PADDED_DIM)
    tokens = first + steps
    real, cells = tokens < end, tokens * HEADS + head
    real_dims = real[:, None] & (dims < KEY_DIM)[None, :]
    key_cells = head // (HEADS // KEY_HEADS) * KEY_DIM + dims[None, :]
    q = tl.load(query + tokens[:, None] * q_stride + key_cells, real_dims, other=0.0).to(tl.float32)
    k = tl.load(key + tokens[:, None] * k_stride + key_cells, real_dims, other=0.0).to(tl.float32)

    if DECAY_DIM == 1:
        by_query, by_key = _products_by_head(q, k, log_decay + cells, real, CHUNK, PRECISION)
    else:
        logs_at = log_decay + cells[:, None] * DECAY_DIM + dims[None, :]
        logs = tl.load(logs_at, real_dims, other=0.0).to(tl.float32)
        next_logs = tl.load(logs_at + HEADS * DECAY_DIM, real_dims & (tokens + 1 < end)[:, None], other=0.0)
        by_query, by_key = _products_by_key(q, k, logs, next_logs.to(tl.float32), CHUNK, LEVELS, PRECISION)
    by_query = tl.where(steps[:, None] == steps[None, :], tl.sum(q * k, 1)[:, None], by_query)

    pair_cells = cells[:, None] * CHUNK + steps[None, :]
    if beta is not None:
        q_scale = tl.rsqrt((tl.sum(q * q, 1) + EPSILON) * KEY_DIM)
        k_scale = tl.rsqrt(tl.sum(k * k, 1) + EPSILON)
        tl.store(scales + 2 * cells, q_scale, real)
        tl.store(scales + 2 * cells + 1, k_scale, real)
        by_query *= q_scale[:, None] * k_scale[None, :]
        rates = tl.load(beta + cells, real, other=0.0).to(tl.float32)
        lower = by_key * (rates * k_scale)[:, None] * k_scale[None, :]
        # Zero times NaN is NaN, so one sequence's NaN would spread to its neighbours in the chunk.
        lower = tl.where(lower == lower, lower, 0.0)
        tl.store(
            weights + pair_cells, _invert(lower, CHUNK, LEVELS, PRECISION) * rates[None, :], real[:, None]
        )
    tl.store(scores + pair_cells, by_query, real[:, None])


@triton.jit
def _end_of_run(targets, start, end):
    """One past the first token from `start` on that has a target, or else `end`."""
    stop, first = end, start
    while first < stop:
        tokens = first + tl.arange(0, _SEARCHED)
        has_target = tl.load(targets + tokens, tokens < end, other=-1) >= 0
        stop = tl.min(tl.where(has_target, tokens + 1, end), 0)
        first += _SEARCHED
    return stop


@triton.jit
def _recall(state, vectors, factors, PRECISION: tl.constexpr):
    """state (vectors * factors)'. One factor for each vector is applied afterwards, and so is not rounded."""
    if factors.shape[1] == 1:
        recalled = tl.dot(state, tl.trans(vectors), input_precision=PRECISION) * tl.trans(factors)
    else:
        recalled = tl.dot(state, tl.trans(vectors * factors), input_precision=PRECISION)
    return recalled


@triton.jit(do_not_specialize=[*UNSPECIALISED, "sequences", "slots"])
def scan_chunks(
    query, key, value, log_decay, scores, weights, scales, states, output, query_starts, sources, targets,
    sequences, slots, q_stride, k_stride, v_stride,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    DECAY_DIM: tl.constexpr, HEAD_FLOATS: tl.constexpr, PADDED_DIM: tl.constexpr, ROWS: tl.constexpr,
    CHUNK: tl.constexpr, LEAST_CHUNKED: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """ROWS rows of one head's state, for each long sequence that falls to this program.

    A sequence is taken in runs, each of which ends at a token whose state is saved.
    """
    rows, head = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    dims, head_states = tl.arange(0, PADDED_DIM), states + head * HEAD_FLOATS
    for sequence in range(tl.program_id(2), sequences, tl.num_programs(2)):
        start, end = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
        if end - start >= LEAST_CHUNKED:
            source = tl.load(sources + sequence)
            state = load_state(
                head_states, source, slots, rows, dims, HEADS * HEAD_FLOATS, KEY_DIM, VALUE_DIM, DECAY_DIM
            )
            while start < end:
                stop = _end_of_run(targets, start, end)
                for first in range(start // CHUNK * CHUNK, stop, CHUNK):
                    state = _scan_chunk(
                        state, query, key, value, log_decay, scores, weights, scales, output,
                        q_stride, k_stride, v_stride, head, rows, dims, first, start, stop,
                        HEADS, KEY_HEADS, KEY_DIM, VALUE_DIM, DECAY_DIM, CHUNK, PRECISION,
                    )  # fmt: skip
                target = tl.load(targets + stop - 1)
                _side, matrix_at, _values, sides_at, _key, _decay = locate(
                    head_states, target, slots, rows, dims, HEADS * HEAD_FLOATS, KEY_DIM, VALUE_DIM, DECAY_DIM
                )
                saved_rows = (rows < VALUE_DIM) & (target >= 0)
                tl.store(matrix_at, state, saved_rows[:, None] & (dims < KEY_DIM)[None, :])
                tl.store(sides_at, -1.0, saved_rows)  # NO_SIDE
                start = stop


@triton.jit
def _scan_chunk(
    state, query, key, value, log_decay, scores, weights, scales, output,
    q_stride, k_stride, v_stride, head, rows, dims, first, start, stop,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    DECAY_DIM: tl.constexpr, CHUNK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Write the outputs of the chunk's tokens from `start` to `stop`, and return the state after them.

    As in `state`, the values' dimension runs down the rows of `added` and `mixed`: they are [ROWS, CHUNK].
    """
    steps = tl.arange(0, CHUNK)
    tokens = (first + steps).to(tl.int64)
    own, cells = (tokens >= start) & (tokens < stop), tokens * HEADS + head
    own_dims = own[:, None] & (dims < KEY_DIM)[None, :]
    own_rows = (rows < VALUE_DIM)[:, None] & own[None, :]
    key_cells = head // (HEADS // KEY_HEADS) * KEY_DIM + dims[None, :]
    value_cells = head * VALUE_DIM + rows[:, None]
    q = tl.load(query + tokens[:, None] * q_stride + key_cells, own_dims, other=0.0).to(tl.float32)
    k = tl.load(key + tokens[:, None] * k_stride + key_cells, own_dims, other=0.0).to(tl.float32)
    added = tl.load(value + tokens[None, :] * v_stride + value_cells, own_rows, other=0.0).to(tl.float32)
    pair_cells, own_pairs = cells[:, None] * CHUNK + steps[None, :], own[:, None] & own[None, :]

    if DECAY_DIM == 1:
        logs = tl.load(log_decay + cells, own, other=0.0)[:, None]
    else:
        logs = tl.load(log_decay + cells[:, None] * DECAY_DIM + dims[None, :], own_dims, other=0.0)
    logs = tl.maximum(logs.to(tl.float32), _LEAST_LOG_DECAY)
    since_start, whole = tl.cumsum(logs, 0), tl.sum(logs, 0)[None, :]
    q_factors, until_end = tl.exp(since_start), tl.exp(whole - since_start)

    if weights is not None:
        k_scale = tl.load(scales + 2 * cells + 1, own, other=0.0)[:, None]
        added -= _recall(state, k, q_factors * k_scale, PRECISION)
        own_weights = tl.where(own_pairs, tl.load(weights + pair_cells, own[:, None]), 0.0)
        added = tl.dot(added, tl.trans(own_weights), input_precision=PRECISION)
        q_factors *= tl.load(scales + 2 * cells, own, other=0.0)[:, None]
        until_end *= k_scale
    own_scores = tl.where(own_pairs, tl.load(scores + pair_cells, own[:, None]), 0.0)
    mixed = _recall(state, q, q_factors, PRECISION)
    mixed = tl.dot(added, tl.trans(own_scores), mixed, input_precision=PRECISION)
    tl.store(output + cells[None, :] * VALUE_DIM + rows[:, None], mixed, own_rows)

    if DECAY_DIM == 1:
        added *= tl.trans(until_end)
    else:
        k *= until_end
    return tl.dot(added, k, state * tl.exp(whole), input_precision=PRECISION)
