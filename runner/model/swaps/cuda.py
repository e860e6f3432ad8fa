"""The swaps for a model on GPUs, in the order in which they are tried."""

from collections.abc import Callable
from functools import partial

from torch import nn

from runner.model.layers.handover import hand_over_directly
from runner.model.swaps.activations import fuse_activations
from runner.model.swaps.dataflow import watch
from runner.model.swaps.expert_sums import fuse_expert_sums
from runner.model.swaps.merging import merge_linears
from runner.model.swaps.norms import fuse_norms, fuse_residuals
from runner.model.swaps.recurrent import fuse_gated_norms, fuse_gates
from runner.model.swaps.rotary import fuse_rotary
from runner.model.swaps.routers import fuse_routers
from runner.model.swaps.tuner import Tuner


def tune_for_gpu(model: nn.Module, tuner: Tuner, step: Callable[[], object]) -> None:
    """`step` runs the model on a few tokens."""
    tuner.attempt("direct handover", partial(hand_over_directly, model))
    tuner.attempt("fused norm", partial(fuse_norms, model))
    tuner.attempt("fused rotary", partial(fuse_rotary, model))
    tuner.attempt("merged projections", lambda undo: merge_linears(model, watch(model, step), undo))
    tuner.attempt("fused gated norm", partial(fuse_gated_norms, model))
    tuner.attempt("fused gates", partial(fuse_gates, model, step))
    tuner.attempt("fused activation", lambda undo: fuse_activations(watch(model, step), undo))
    tuner.attempt("fused routing", partial(fuse_routers, model))
    tuner.attempt("fused expert sum", partial(fuse_expert_sums, model))
    tuner.attempt("fused residual", lambda undo: fuse_residuals(watch(model, step), undo))
