"""Runs a layer's experts as two grouped products, through transformers' interface for experts."""

import copy
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from runner.kernels.matrix import Matrix, Routes
from runner.kernels.routing import weighted_sum
from runner.kernels.weights import Weights
from runner.model.layers.packed import PackedModule

GATE_METHOD = "_apply_gate"  # of transformers' experts: the activation, from the gates and the ups
_IMPLEMENTATION = "llm_runner"


def expert_projections(module: nn.Module) -> tuple[str, str] | None:
    """The names of its up and down projections' parameters, if `module` is a layer's experts."""
    up = "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"
    held = dict(module.named_parameters(recurse=False))
    if not all(name in held and held[name].ndim == 3 for name in (up, "down_proj")):
        return None
    if is_given_routes(module) or _takes_all_tokens(module):
        return up, "down_proj"
    return None


def expert_weights(module: nn.Module, tensor: Tensor, bias: Tensor | None = None) -> list[Weights]:
    """Views of each expert in one of `module`'s projections, which is laid out as `module` holds it."""
    if getattr(module, "is_transposed", True):
        tensor = tensor.mT
    biases: Sequence[Tensor | None] = [None] * len(tensor) if bias is None else bias.unbind()
    return [Weights(*pair) for pair in zip(tensor.unbind(), biases, strict=True)]


def packed_experts(module: Any, up: Matrix, down: Matrix) -> nn.Module:
    """What to put in the place of `module`. The matrices hold the biases too, and `up` the gates."""
    if not is_given_routes(module):
        return _ExpertsOverAllTokens(up, down, module.act_fn)
    packed = copy.copy(module)
    packed._modules = module._modules | {"up": PackedModule(up), "down": PackedModule(down)}
    projections = expert_projections(module) or ()
    replaced = {*projections, *(f"{name}_bias" for name in projections)}
    packed._parameters = {name: it for name, it in module._parameters.items() if name not in replaced}
    # A copy, and not through its setter: other layers, offloaded ones for example, keep their own.
    packed.config = copy.copy(module.config)
    packed.config._experts_implementation_internal = _IMPLEMENTATION
    return cast(nn.Module, packed)


def routed_experts(module: Any, up: Matrix, down: Matrix) -> nn.Module:
    """As `packed_experts`, but the result is given routes even if `module` is not."""
    if is_given_routes(module):
        return packed_experts(module, up, down)
    return _GatedExperts(up, down, module.act_fn)


def is_given_routes(module: nn.Module) -> bool:
    """Whether these experts have transformers' interface: hidden states, choices and their weights."""
    return hasattr(module, GATE_METHOD) and hasattr(module, "is_transposed")


def has_packed_experts(module: nn.Module) -> bool:
    """Whether it is what `packed_experts` made of a module that is given routes."""
    return is_given_routes(module) and isinstance(getattr(module, "up", None), PackedModule)


def run_experts(module: Any, hidden: Tensor, routes: Routes) -> Tensor:
    """Each pair's output, before its weight: [pairs, hidden]."""
    inner = module.up.matrix.multiply_routed(hidden, routes)
    inner = module._apply_gate(inner) if module.has_gate else module.act_fn(inner)
    out: Tensor = module.down.matrix.multiply_routed(inner, routes)
    if getattr(module, "has_post_expert_norm", False):
        out = module._apply_post_expert_norm(out, routes.choices.flatten())
    return out


def _forward(module: Any, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    routes = Routes(top_k_index, module.up.matrix.count)
    return weighted_sum(run_experts(module, hidden, routes), top_k_weights)


ALL_EXPERTS_FUNCTIONS.register(_IMPLEMENTATION, _forward)


class _GatedExperts(nn.Module):
    """Llama 4's arithmetic, with the usual interface."""

    has_gate = True

    def __init__(self, up: Matrix, down: Matrix, activation: nn.Module) -> None:
        super().__init__()
        self.up, self.down, self.act_fn = PackedModule(up), PackedModule(down), activation

    def forward(self, hidden: Tensor, *routing: Tensor) -> Tensor:
        return _forward(self, hidden, *routing)

    def _apply_gate(self, products: Tensor) -> Tensor:
        gate, up = products.chunk(2, dim=-1)
        gated: Tensor = up * self.act_fn(gate)
        return gated


class _ExpertsOverAllTokens(_GatedExperts):
    """As in Llama 4, each expert is given every token, scaled by its score. Rows of zeros are skipped."""

    def forward(self, hidden: Tensor, *_: Tensor) -> Tensor:
        count = self.up.matrix.count
        is_routed = hidden.any(dim=-1).view(count, -1)  # [experts, tokens]
        experts = torch.arange(count, device=hidden.device)[:, None]
        choices = experts.where(is_routed, count)
        return run_experts(self, hidden, Routes(choices.view(-1, 1), count))


def _takes_all_tokens(module: nn.Module) -> bool:
    is_gated = hasattr(module, "act_fn") and len(list(module.parameters())) == 2
    takes_no_routes = type(module).forward.__code__.co_argcount == 2  # itself and the hidden states
    return is_gated and takes_no_routes
