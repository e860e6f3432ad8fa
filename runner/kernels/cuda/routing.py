"""A mixture's routing on a card. Launches depend on shapes alone, so a CUDA graph can replay them."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from runner.kernels.cuda.launch import on_card_of
from runner.kernels.cuda.routing_programs import route_tokens, sort_pairs, sum_pairs
from runner.kernels.matrix import Routes
from runner.kernels.routing import ExpertGroups, RoutingRule

_ONE_GROUP = ExpertGroups(count=1, kept=1, ranked_by=1)
_SORT_LANES = 512  # pairs that a program reads at a time
_SUM_COLUMNS = 512  # for each program


class PairBlocks(NamedTuple):
    """Pairs sorted by expert, in blocks that each have one expert. Pairs with no expert are left out.

    All is int32. The tensors have room for the worst routing, and are unwritten past `padded_count`.
    """

    pairs: Tensor  # [blocks * block_rows]. An expert's last block is padded with the count of pairs.
    experts: Tensor  # [blocks]
    padded_count: Tensor  # [1]


def choose_experts(
    logits: Tensor, rule: RoutingRule, bias: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The weights, in `dtype`, and the experts: each [tokens, top_k]."""
    tokens, experts = logits.shape
    weights = logits.new_empty((tokens, rule.top_k), dtype=dtype)
    choices = logits.new_empty((tokens, rule.top_k), dtype=torch.int64)
    groups = rule.groups or _ONE_GROUP
    with on_card_of(logits, bias):
        route_tokens[(tokens,)](
            logits.contiguous(), bias, weights, choices, rule.scale,
            EXPERTS=experts, TOP_K=rule.top_k, IS_SIGMOID=rule.is_sigmoid, NORMALISES=rule.normalises,
            GROUPS=groups.count, KEPT_GROUPS=groups.kept, RANKED_BY=groups.ranked_by, num_warps=1,
        )  # fmt: skip
    return weights, choices


def pair_blocks(routes: Routes, block_rows: int) -> PairBlocks:
    """Sorted once for all the products that share `routes` and a size of block."""
    if block_rows not in routes.blocks:
        routes.blocks[block_rows] = _sort(routes.choices.long().contiguous(), routes.experts, block_rows)
    return PairBlocks(*routes.blocks[block_rows])


def _sort(choices: Tensor, experts: int, block_rows: int) -> PairBlocks:
    if block_rows > _SORT_LANES:
        raise ValueError(f"blocks of {block_rows} rows exceed the limit of {_SORT_LANES}")
    count = choices.numel()
    most_blocks = min(count, count // block_rows + experts)
    blocks = PairBlocks(
        pairs=choices.new_empty(most_blocks * block_rows, dtype=torch.int32),
        experts=choices.new_empty(most_blocks, dtype=torch.int32),
        padded_count=choices.new_empty(1, dtype=torch.int32),
    )
    bins = max(32, triton.next_power_of_2(experts + 1))  # one more for no expert, and at least a warp
    with on_card_of(choices):
        sort_pairs[(experts,)](
            choices, *blocks, count, block_rows, EXPERTS=experts, BINS=bins, LANES=_SORT_LANES
        )
    return blocks


def weighted_sum(products: Tensor, weights: Tensor, routes: Routes) -> Tensor:
    """Each token's sum over its experts. `products` is [pairs, hidden], and `weights` [tokens, top_k]."""
    tokens, top_k = routes.choices.shape
    if weights.shape != (tokens, top_k) or len(products) != tokens * top_k:
        raise ValueError(f"cannot weigh {tuple(products.shape)} by {tuple(weights.shape)}")
    width = products.shape[1]
    output = products.new_empty((tokens, width))
    with on_card_of(products, weights, routes.choices):
        sum_pairs[tokens, triton.cdiv(width, _SUM_COLUMNS)](
            products.contiguous(), weights.contiguous(), routes.choices.contiguous(), output, width,
            EXPERTS=routes.experts, TOP_K=top_k, COLUMNS=_SUM_COLUMNS, num_warps=2,
        )  # fmt: skip
    return output
