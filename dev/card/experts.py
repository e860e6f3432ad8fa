"""Stand-ins for the gated activation and for a mixture's routing."""

from typing import Any

import torch
from torch import Tensor

from dev.card.memory import spoil
from dev.card.stand_ins import stands_in
from runner.kernels.activations import ACTIVATIONS, clamped_swiglu
from runner.kernels.routing import ExpertGroups, RoutingRule, choose_experts, weighted_sum


@stands_in
def activate_and_multiply(
    gate: Tensor, up: Tensor, output: Tensor, alpha: float, limit: float, **fixed: Any
) -> None:
    gate, up = gate.float(), up.float()
    if fixed["ACTIVATION"] == "clamped_swiglu":
        result = clamped_swiglu(torch.stack([gate, up], dim=-1).flatten(1), alpha=alpha, limit=limit)
    else:
        result = ACTIVATIONS[fixed["ACTIVATION"]](gate) * up
    output.copy_(result.view(output.shape))


@stands_in
def route_tokens(
    logits: Tensor, bias: Tensor | None, weights: Tensor, choices: Tensor, scale: float, **fixed: Any
) -> None:
    groups = ExpertGroups(fixed["GROUPS"], fixed["KEPT_GROUPS"], fixed["RANKED_BY"])
    rule = RoutingRule(fixed["TOP_K"], fixed["IS_SIGMOID"], fixed["NORMALISES"], scale, groups)
    weights[:], choices[:] = choose_experts(logits, rule, bias)


@stands_in
def sort_pairs(
    choices: Tensor, pairs: Tensor, block_experts: Tensor, padded_count: Tensor, block_rows: int, **fixed: Any
) -> None:
    spoil(pairs)
    spoil(block_experts)
    choices, written = choices.flatten(), 0
    for expert in choices[choices < fixed["EXPERTS"]].unique().tolist():
        own = (choices == expert).nonzero()[:, 0]
        end = written + len(own) + -len(own) % block_rows
        pairs[written:end] = len(choices)
        pairs[written : written + len(own)] = own
        block_experts[written // block_rows : end // block_rows] = expert
        written = end
    padded_count.fill_(written)


@stands_in
def sum_pairs(products: Tensor, weights: Tensor, choices: Tensor, output: Tensor, **fixed: Any) -> None:
    products = products.float().where(choices.view(-1, 1) < fixed["EXPERTS"], 0)
    output.copy_(weighted_sum(products, weights.float()))


def experts_of_pairs(
    pairs: Tensor, block_experts: Tensor, padded_count: Tensor, block_rows: int, count: int
) -> Tensor:
    """Read sorted blocks as a kernel does. Returns each of `count` pairs' expert, or -1 if it is in none."""
    blocks = -(-int(padded_count) // block_rows)
    listed = pairs[: blocks * block_rows].long()
    experts = block_experts[:blocks].repeat_interleave(block_rows).long()
    is_real = listed < count
    return torch.full((count,), -1).index_put_((listed[is_real],), experts[is_real])
