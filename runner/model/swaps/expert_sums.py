"""Swaps one Triton kernel in for the weighted sum of each token's experts."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from runner.kernels.cuda.routing import weighted_sum
from runner.kernels.matrix import Routes
from runner.model.layers.experts import has_packed_experts, run_experts
from runner.model.layers.rebind import replace_forward


def fuse_expert_sums(model: nn.Module, undo: ExitStack) -> bool:
    layers = [module for module in model.modules() if has_packed_experts(module)]
    for experts in layers:
        replace_forward(experts, partial(_forward, experts), undo)
    return bool(layers)


def _forward(experts: Any, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    routes = Routes(top_k_index, experts.up.matrix.count, needs_zeros=False)
    return weighted_sum(run_experts(experts, hidden, routes), top_k_weights, routes)
