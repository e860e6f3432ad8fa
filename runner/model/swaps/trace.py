"""Watches one forward pass, to learn what each decoder layer is given, asks of the cache and returns."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from runner.engine.plan import Span
from runner.model.paged.cache import KVCache
from runner.model.paged.collator import collate
from runner.model.paged.step import PagedStep
from runner.model.probe import spread

_TOKENS = 6


@dataclass(frozen=True)
class LayerCall:
    hidden: Tensor
    angles: tuple[Tensor, Tensor]  # cosines and sines
    output: Tensor
    cached: range  # which of the cache's layers it used


def trace_layers(model: Any, layers: nn.ModuleList, cache: KVCache) -> tuple[list[LayerCall], PagedStep]:
    """Each layer's call, and a step to repeat them with. Raises ValueError unless they form a plain chain."""
    config = model.config.get_text_config()
    ids = torch.linspace(0, config.vocab_size - 1, _TOKENS + 2)[1:-1].long().tolist()
    span = Span.of(0, ids, 0, _TOKENS, range(cache.layout.blocks_for(_TOKENS)), outputs=_TOKENS)
    inputs = collate([spread(span, cache.layout)], cache.layout)
    step = PagedStep(cache, {inputs.input_ids.device: inputs})
    calls: list[LayerCall] = []

    def record(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        angles = kwargs.get("position_embeddings")
        if not (args and isinstance(angles, tuple) and isinstance(output, Tensor)):
            raise ValueError("a layer is not called with hidden states and rotary angles")
        if calls and not (args[0] is calls[-1].output and angles is calls[-1].angles):
            raise ValueError("the model changes the hidden states or the angles between layers")
        calls.append(
            LayerCall(args[0], angles, output, range(calls[-1].cached.stop if calls else 0, step.calls))
        )

    # Some models scale their queries only far into the context.
    positions = torch.linspace(0, getattr(config, "max_position_embeddings", _TOKENS) - 1, _TOKENS).long()
    with ExitStack() as hooks, torch.inference_mode():
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(record, with_kwargs=True))
        model(input_ids=inputs.input_ids, position_ids=positions[None], use_cache=False, paged_step=step)
    if len(calls) != len(layers):
        raise ValueError("its layers are not called once each")
    return calls, step
