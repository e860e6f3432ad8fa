"""How a mixture of experts (MoE) routes its tokens, in torch: the references for the fused kernels."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class ExpertGroups:
    """DeepSeek's limit: a token chooses only among the experts of its best few groups."""

    count: int
    kept: int
    ranked_by: int  # A group's rank is the sum of its best one or two experts' ranks.


@dataclass(frozen=True)
class RoutingRule:
    """How a router's logits become each token's experts and their weights."""

    top_k: int
    is_sigmoid: bool  # or else the scores are a softmax
    normalises: bool  # so that the chosen scores add up to 1
    scale: float = 1.0
    groups: ExpertGroups | None = None


def choose_experts(logits: Tensor, rule: RoutingRule, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The float32 weights and the experts, each [tokens, top_k]. `bias` sways the choice, not the weights."""
    scores = logits.float().sigmoid() if rule.is_sigmoid else logits.float().softmax(dim=-1)
    ranks = scores if bias is None else scores + bias
    if rule.groups:
        ranks = _within_best_groups(ranks, rule.groups)
    choices = ranks.sort(descending=True, stable=True).indices[:, : rule.top_k]
    weights = scores.gather(1, choices)
    if rule.normalises:
        weights = weights / (weights.sum(dim=-1, keepdim=True) + 1e-20)
    return weights * rule.scale, choices


def _within_best_groups(ranks: Tensor, groups: ExpertGroups) -> Tensor:
    by_group = ranks.view(len(ranks), groups.count, -1)
    group_ranks = by_group.topk(groups.ranked_by).values.sum(dim=-1)
    dropped = group_ranks.sort(descending=True, stable=True).indices[:, groups.kept :]
    return by_group.scatter(1, dropped[..., None].expand(-1, -1, by_group.shape[2]), -torch.inf).flatten(1)


def weighted_sum(products: Tensor, weights: Tensor) -> Tensor:
    """Each token's sum over its experts. `products` is [pairs, hidden], and `weights` [tokens, top_k]."""
    by_token = products.view(*weights.shape, -1)
    return (by_token * weights[..., None]).sum(dim=1).to(products.dtype)
