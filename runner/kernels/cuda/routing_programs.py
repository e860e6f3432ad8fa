# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
# ruff: noqa: N803
"""Triton programs that choose each token's experts, sort the pairs by expert, and add up their products."""

import triton
import triton.language as tl


@triton.jit
def _first_best(ranks, is_free):
    """The place of the highest free rank. It is a free place even if all ranks are minus infinity."""
    best = tl.max(tl.where(is_free, ranks, -float("inf")), 0)
    places = tl.arange(0, ranks.shape[0])
    return tl.min(tl.where(is_free & (ranks == best), places, ranks.shape[0]), 0)


@triton.jit
def _without_nan(ranks):
    return tl.where(ranks == ranks, ranks, -float("inf"))


@triton.jit
def _in_best_groups(
    ranks, GROUP_SIZE: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr, RANKED_BY: tl.constexpr
):
    experts = tl.arange(0, ranks.shape[0])
    groups = tl.arange(0, triton.next_power_of_2(GROUPS))
    is_member = experts[None, :] // GROUP_SIZE == groups[:, None]
    members = tl.where(is_member, ranks[None, :], -float("inf"))
    group_ranks = tl.max(members, 1)
    if RANKED_BY == 2:
        is_best = experts[None, :] == tl.argmax(members, 1)[:, None]
        group_ranks += tl.max(tl.where(is_best, -float("inf"), members), 1)
    group_ranks = _without_nan(group_ranks)

    is_free = groups < GROUPS
    is_kept = experts < 0
    for _ in range(KEPT):
        group = _first_best(group_ranks, is_free)
        is_free &= groups != group
        is_kept |= experts // GROUP_SIZE == group
    return is_kept


@triton.jit
def route_tokens(
    logits, bias, weights, choices, scale,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, IS_SIGMOID: tl.constexpr, NORMALISES: tl.constexpr,
    GROUPS: tl.constexpr, KEPT_GROUPS: tl.constexpr, RANKED_BY: tl.constexpr,
):  # fmt: skip
    """One program for each token. Whatever its logits hold, a token gets TOP_K different, real experts."""
    token = tl.program_id(0).to(tl.int64)
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    is_free = experts < EXPERTS
    row = tl.load(logits + token * EXPERTS + experts, mask=is_free, other=-float("inf")).to(tl.float32)
    if IS_SIGMOID:
        scores = tl.sigmoid(row)
    else:
        powers = tl.exp(row - tl.max(row, 0))
        scores = powers / tl.sum(powers, 0)

    ranks = scores
    if bias is not None:
        ranks += tl.load(bias + experts, mask=is_free, other=0.0).to(tl.float32)
    ranks = _without_nan(ranks)
    if GROUPS > 1:
        is_free = _in_best_groups(ranks, EXPERTS // GROUPS, GROUPS, KEPT_GROUPS, RANKED_BY)

    slots = tl.arange(0, triton.next_power_of_2(TOP_K))
    chosen = tl.zeros_like(slots)
    chosen_scores = tl.zeros(slots.shape, tl.float32)
    for slot in range(TOP_K):
        expert = _first_best(ranks, is_free)
        is_free &= experts != expert
        score = tl.sum(tl.where(experts == expert, scores, 0.0), 0)
        chosen = tl.where(slots == slot, expert, chosen)
        chosen_scores = tl.where(slots == slot, score, chosen_scores)

    if NORMALISES:
        chosen_scores /= tl.sum(chosen_scores, 0) + 1e-20
    tl.store(weights + token * TOP_K + slots, chosen_scores * scale, mask=slots < TOP_K)
    tl.store(choices + token * TOP_K + slots, chosen, mask=slots < TOP_K)


@triton.jit(do_not_specialize=["count", "block_rows"])
def sort_pairs(
    choices, pairs, block_experts, padded_count, count, block_rows,
    EXPERTS: tl.constexpr, BINS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """A counting sort, with one program for each expert. `block_rows` is at most LANES."""
    expert = tl.program_id(0)
    lanes = tl.arange(0, LANES)
    bins = tl.arange(0, BINS)

    # Every program counts all experts' pairs, to find where its own start without waiting for another.
    counts = tl.zeros((BINS,), tl.int32)
    for first in range(0, count, LANES):
        chosen = tl.load(choices + first + lanes, mask=first + lanes < count, other=EXPERTS)
        counts += tl.histogram(chosen.to(tl.int32), BINS)
    blocks = tl.where(bins < EXPERTS, tl.cdiv(counts, block_rows), 0)
    first_block = tl.sum(tl.where(bins < expert, blocks, 0), 0)
    own_blocks = tl.sum(tl.where(bins == expert, blocks, 0), 0)
    if expert == 0:
        tl.store(padded_count, tl.sum(blocks, 0) * block_rows)

    if own_blocks > 0:
        written = first_block * block_rows
        for first in range(0, count, LANES):
            is_own = tl.load(choices + first + lanes, mask=first + lanes < count, other=EXPERTS) == expert
            seen = tl.cumsum(is_own.to(tl.int32), 0)
            tl.store(pairs + written + seen - 1, first + lanes, mask=is_own)
            written += tl.max(seen, 0)
        end = (first_block + own_blocks) * block_rows
        tl.store(pairs + written + lanes, count, mask=written + lanes < end)
        for first in range(0, own_blocks, LANES):
            tl.store(block_experts + first_block + first + lanes, expert, mask=first + lanes < own_blocks)


@triton.jit
def sum_pairs(
    products, weights, choices, output, width,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Some columns of one token's weighted sum. The row of a pair with no expert is not read."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    real = columns < width
    total = tl.zeros((COLUMNS,), tl.float32)
    for slot in tl.static_range(TOP_K):
        pair = token * TOP_K + slot
        has_expert = tl.load(choices + pair) < EXPERTS
        product = tl.load(products + pair * width + columns, mask=real & has_expert, other=0.0)
        total += product.to(tl.float32) * tl.load(weights + pair).to(tl.float32)
    tl.store(output + token * width + columns, total, mask=real)
