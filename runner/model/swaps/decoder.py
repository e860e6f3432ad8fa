"""Replaces a model's decoder layers with one native call, if they are seen to compute the same."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from runner.kernels.cpu.abi import Library
from runner.kernels.cpu.decoder import AllReduceResidual, Caches, DecoderLayer, FusedAttention, NativeDecoder
from runner.kernels.cpu.memory import Arena
from runner.model.paged.cache import KVCache
from runner.model.paged.step import PagedStep
from runner.model.swaps.layer_parts import LayerParts
from runner.model.swaps.trace import LayerCall, trace_layers

logger = logging.getLogger(__name__)

_TOLERANCE = 1e-4  # of what the layer adds to each token; rounding makes a tenth of this at most
_ENDS = (".o_proj", ".out_proj", ".down_proj", ".experts")


class FusedLayers(nn.Module):
    """Stands in the model's list of layers as its only entry."""

    def __init__(self, layers: nn.ModuleList, decoder: NativeDecoder) -> None:
        super().__init__()
        self.layers = layers
        self._decoder = decoder

    def forward(
        self,
        hidden: Tensor,
        *_: Any,
        position_embeddings: tuple[Tensor, Tensor],
        paged_step: PagedStep,
        wanted_rows: Tensor | None = None,
        **__: Any,
    ) -> Tensor:
        return self._decoder(hidden, *position_embeddings, _caches(paged_step), wanted_rows)


def fuse_layers(model: Any, library: Library, undo: ExitStack, cache: KVCache) -> bool:
    """Return whether the layers were fused. Closing `undo` puts the model's own back."""
    owner, arena = model.get_decoder(), Arena()
    layers = getattr(owner, "layers", None)
    try:
        if not isinstance(layers, nn.ModuleList):
            raise ValueError("the model has no list of layers")
        all_reduce_residual = _all_reduce_residual(layers)
        calls, step = trace_layers(model, layers, cache)
        described = []
        for layer, call in zip(layers, calls, strict=True):
            cached = [cache.layers[index] for index in call.cached]
            described.append(
                _checked(LayerParts(layer, library, arena).read(call.cached.start, cached), call, step)
            )
    except ValueError as reason:
        logger.info("The decoder layers stay unfused: %s.", reason)
        return False
    undo.callback(setattr, owner, "layers", layers)
    owner.layers = nn.ModuleList([FusedLayers(layers, NativeDecoder(described, all_reduce_residual))])
    undo.enter_context(model.register_forward_pre_hook(_pass_wanted_rows, with_kwargs=True))
    return True


def _all_reduce_residual(layers: nn.ModuleList) -> AllReduceResidual | None:
    """In a model that is split among ranks, the modules that end each half of a layer have this."""
    ends = (module for name, module in layers.named_modules() if name.endswith(_ENDS))
    functions = {getattr(module, "all_reduce_residual", None) for module in ends}
    if len(functions) > 1:
        raise ValueError("only some of their parts are split among ranks")
    return next(iter(functions), None)


def _pass_wanted_rows(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The model keeps `logits_to_keep` to itself, but hands unknown arguments on to its layers."""
    rows = kwargs.get("logits_to_keep")
    return args, (kwargs | {"wanted_rows": rows} if isinstance(rows, Tensor) else kwargs)


def _caches(step: PagedStep) -> Caches:
    cache, (inputs,) = step.cache, step.inputs.values()
    return Caches(inputs.batches, cache.attention, cache.group_of, inputs.states, cache.states)


def _checked(layer: DecoderLayer, call: LayerCall, step: PagedStep) -> DecoderLayer:
    """The layer, with or without its rotation, that reproduces the traced call."""
    rounding = 4 * torch.finfo(torch.float32).eps * call.output.norm(dim=-1)
    allowed = _TOLERANCE * (call.output - call.hidden).norm(dim=-1) + rounding
    candidates = [layer]
    if isinstance(layer.mixer, FusedAttention):
        candidates.append(replace(layer, mixer=replace(layer.mixer, rotates=False)))
    for candidate in candidates:
        error = NativeDecoder([candidate])(call.hidden, *call.angles, _caches(step)) - call.output
        if (error.norm(dim=-1) <= allowed).all():
            return candidate
    raise ValueError("a layer computes something else")
