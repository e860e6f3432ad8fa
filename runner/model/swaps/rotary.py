"""Folds the norms and the rotation of queries and keys into the kernel that writes the cache."""

import inspect
from contextlib import ExitStack
from functools import partial
from types import MethodType

from torch import nn

from runner.kernels.cuda.fused import rotate
from runner.model.layers.rebind import own_forward, rebound, replace_forward
from runner.model.paged.deferred import normalise_later, rotate_later
from runner.model.passes import input_device
from runner.model.swaps.likeness import agree, random_input
from runner.model.swaps.norms import FusedNorm

_ROTARY_FUNCTION = "apply_rotary_pos_emb"


def fuse_rotary(model: nn.Module, undo: ExitStack) -> bool:
    """Let attention's own forward find our function under the name of its rotary one. Norms go first."""
    attentions = [module for module in model.modules() if _rotates_by_halves(module, model)]
    for attention in attentions:
        forward = rebound(type(attention).forward, {_ROTARY_FUNCTION: partial(rotate_later, rotate)})
        replace_forward(attention, MethodType(forward, attention), undo)
        for child in attention.children():
            fused = own_forward(child)
            if isinstance(fused, FusedNorm):
                replace_forward(child, partial(normalise_later, fused.norm, fused), undo)
    return bool(attentions)


def _rotates_by_halves(module: nn.Module, model: nn.Module) -> bool:
    forward = inspect.unwrap(type(module).forward)
    if _ROTARY_FUNCTION not in forward.__code__.co_names:
        return False
    cos, sin, query, key = random_input(6, 3, 16).to(input_device(model)).split([1, 1, 2, 2])
    return agree(forward.__globals__.get(_ROTARY_FUNCTION), rotate, query[None], key[None], cos, sin)
