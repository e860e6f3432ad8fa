"""Replaces a model's decoder layers with one native call, if they are seen to compute the same."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from runner.engine.plan import Span
from runner.kernels.cpu.abi import Library
from runner.kernels.cpu.decoder import AllReduceResidual, NativeDecoder
from runner.kernels.cpu.decoder_layer import Caches, DecoderLayer, FusedAttention
from runner.kernels.cpu.memory import Arena
from runner.model.paged.cache import KVCache
from runner.model.paged.collator import collate
from runner.model.paged.layers import AttentionLayer, Layer
from runner.model.paged.step import PagedStep
from runner.model.probe import spread
from runner.model.swaps.dataflow import Call, watch
from runner.model.swaps.layer_parts import LayerParts

logger = logging.getLogger(__name__)

_TOLERANCE = 1e-4  # of what the layer adds to each token; rounding makes a tenth of this at most
_TOKENS = 6  # in the pass that the layers are checked on
_ANGLES = "position_embeddings"  # the argument that holds the rotary cosines and sines
_ENDS = (".o_proj", ".out_proj", ".down_proj", ".experts")


class FusedLayers(nn.Module):
    """Stands in the model's list of layers as its only entry."""

    adds_deepstack = True  # since no hook can come between its layers

    def __init__(self, layers: nn.ModuleList, decoder: NativeDecoder) -> None:
        super().__init__()
        self.layers = layers
        self.decoder = decoder

    def forward(
        self,
        hidden: Tensor,
        *_: Any,
        position_embeddings: tuple[Tensor, Tensor],
        paged_step: PagedStep,
        wanted_rows: Tensor | None = None,
        **__: Any,
    ) -> Tensor:
        (inputs,), caches = paged_step.inputs.values(), _caches(paged_step)
        decoder = self.decoder
        for add_features in inputs.deepstack:
            first, rest = decoder.first_and_rest
            hidden = add_features(first(hidden, *position_embeddings, caches))
            if rest is None:
                return hidden
            decoder = rest
        return decoder(hidden, *position_embeddings, caches, wanted_rows)


def fuse_layers(model: Any, library: Library, undo: ExitStack, cache: KVCache) -> bool:
    """Return whether the layers were fused. Closing `undo` puts the model's own back."""
    owner, arena = model.get_decoder(), Arena()
    layers = getattr(owner, "layers", None)
    try:
        if not isinstance(layers, nn.ModuleList):
            raise ValueError("the model has no list of layers")
        all_reduce_residual = _all_reduce_residual(layers)
        step = _trial_step(cache)
        calls = _layer_calls(model, layers, step)
        described, index = [], 0
        for call in calls:
            cached = _cached_by_next_mixer(cache, index)
            layer = LayerParts(call.module, library, arena).read(index, cached)
            described.append(_checked(layer, call, step))
            index += len(cached)
        if index != len(cache.layers):
            raise ValueError("its layers keep more in the cache than one mixer each")
    except ValueError as reason:
        logger.info("The decoder layers stay unfused: %s.", reason)
        return False
    undo.callback(setattr, owner, "layers", layers)
    owner.layers = nn.ModuleList([FusedLayers(layers, NativeDecoder(described, all_reduce_residual))])
    undo.enter_context(model.register_forward_pre_hook(_pass_wanted_rows, with_kwargs=True))
    return True


def _trial_step(cache: KVCache) -> PagedStep:
    span = Span.of(0, [0] * _TOKENS, 0, _TOKENS, range(cache.layout.blocks_for(_TOKENS)), outputs=_TOKENS)
    inputs = collate([spread(span, cache.layout)], cache.layout)
    return PagedStep(cache, {inputs.input_ids.device: inputs})


@torch.inference_mode()
def _layer_calls(model: Any, layers: nn.ModuleList, step: PagedStep) -> list[Call]:
    """Each layer's call in one pass. Raises ValueError unless they form a plain chain."""
    config = model.config.get_text_config()
    ids = torch.linspace(0, config.vocab_size - 1, _TOKENS + 2)[1:-1].long()
    # Some models scale their queries only far into the context.
    positions = torch.linspace(0, getattr(config, "max_position_embeddings", _TOKENS) - 1, _TOKENS).long()
    run = partial(model, input_ids=ids[None], position_ids=positions[None], use_cache=False, paged_step=step)
    calls = [call for call in watch(model, run).calls if any(call.module is layer for layer in layers)]
    if [call.module for call in calls] != list(layers):
        raise ValueError("its layers are not called once each")
    for call in calls:
        if not (
            call.args and isinstance(call.kwargs.get(_ANGLES), tuple) and isinstance(call.result, Tensor)
        ):
            raise ValueError("a layer is not called with hidden states and rotary angles")
    for before, call in pairwise(calls):
        if call.args[0] is not before.result or call.kwargs[_ANGLES] is not before.kwargs[_ANGLES]:
            raise ValueError("the model changes the hidden states or the angles between layers")
    return calls


def _cached_by_next_mixer(cache: KVCache, index: int) -> Sequence[Layer]:
    """Attention keeps one layer of the cache. The delta rule keeps two: a convolution's, and a scan's."""
    rest = cache.layers[index:]
    return rest[:1] if rest and isinstance(rest[0], AttentionLayer) else rest[:2]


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
    return Caches(
        inputs.batches, cache.attention, cache.group_of, inputs.states, cache.states, inputs.adapter_indices
    )


def _checked(layer: DecoderLayer, call: Call, step: PagedStep) -> DecoderLayer:
    """The layer, with or without its rotation, that reproduces the watched call."""
    hidden, (cos, sin) = call.args[0], call.kwargs[_ANGLES]
    rounding = 4 * torch.finfo(torch.float32).eps * call.output.norm(dim=-1)
    allowed = _TOLERANCE * (call.output - hidden).norm(dim=-1) + rounding
    candidates = [layer]
    if isinstance(layer.mixer, FusedAttention):
        candidates.append(replace(layer, mixer=replace(layer.mixer, rotates=False)))
    for candidate in candidates:
        error = NativeDecoder([candidate])(hidden, cos, sin, _caches(step)) - call.output
        if (error.norm(dim=-1) <= allowed).all():
            return candidate
    raise ValueError("a layer computes something else")
