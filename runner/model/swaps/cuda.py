"""The swaps for a model on GPUs, in the order in which they are tried."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import MethodType

from torch import nn

from runner.kernels.cuda.fused import rotate
from runner.model.layers.handover import hand_over_directly
from runner.model.layers.rebind import rebound, replace_forward
from runner.model.passes import input_device
from runner.model.swaps.dataflow import watch
from runner.model.swaps.likeness import agree, random_input
from runner.model.swaps.merging import merge_linears
from runner.model.swaps.norms import fuse_norms, fuse_residuals
from runner.model.swaps.tuner import Tuner

_ROTARY_FUNCTION = "apply_rotary_pos_emb"


def tune_for_gpu(
    model: nn.Module, tuner: Tuner, step: Callable[[], object], replay_seconds: Callable[[], float]
) -> None:
    """`step` runs the model on a few tokens. Without graphs nothing is timed: fewer launches always win."""
    tuner.attempt("direct handover", partial(hand_over_directly, model))
    tuner.time_with(replay_seconds)
    tuner.attempt("fused norm", partial(fuse_norms, model))
    tuner.attempt("fused rotary", partial(fuse_rotary, model))
    tuner.attempt("merged projections", lambda undo: merge_linears(model, watch(model, step), undo))
    tuner.attempt("fused residual", lambda undo: fuse_residuals(watch(model, step), undo))


def fuse_rotary(model: nn.Module, undo: ExitStack) -> bool:
    """Let attention's own forward find our function under the name of its rotary one."""
    fused_any = False
    for module in model.modules():
        own = inspect.unwrap(type(module).forward)
        if _ROTARY_FUNCTION not in own.__code__.co_names:
            continue
        inputs = random_input(6, 3, 16).to(input_device(model))
        cos, sin, query, key = inputs.split([1, 1, 2, 2])
        if agree(own.__globals__.get(_ROTARY_FUNCTION), rotate, query[None], key[None], cos, sin):
            forward = rebound(type(module).forward, {_ROTARY_FUNCTION: rotate})
            replace_forward(module, MethodType(forward, module), undo)
            fused_any = True
    return fused_any
