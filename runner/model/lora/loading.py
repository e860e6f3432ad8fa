"""Gives a tuned model's linear layers their room for adapters. Every swap stays in place."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from runner.checkpoint.contents import Checkpoint
from runner.checkpoint.lora_modules import LayerShape
from runner.engine.plan import Plan, Span
from runner.kernels.lora import LoraStack, ReferenceLora
from runner.model.backends import PagedBackend
from runner.model.layers.lora_slots import AdaptedProduct, LoraLayers, StackPart, StepRoutes
from runner.model.layers.rebind import own_forward, replace_forward
from runner.model.lora.checks import choose_lora_kernel, lora_kernel_name
from runner.model.probe import spread
from runner.model.resources import size_text
from runner.model.swaps.decoder import FusedLayers
from runner.model.swaps.merging import MergedProduct, merged_product_of
from runner.model.tuning import TunedModel
from runner.options import LoadOptions

logger = logging.getLogger(__name__)

_WATCHED_TOKENS = 3
_CPU = torch.device("cpu")


class _Results(NamedTuple):
    """Where a layer's results are, and their type."""

    device: torch.device
    dtype: torch.dtype


class LoraLoading:
    """Made before the model is tuned, while its layers have the names that adapters know them by."""

    def __init__(self, model: nn.Module, checkpoint: Checkpoint, options: LoadOptions) -> None:
        assert checkpoint.lora_room is not None
        self._skeleton, self._room, self._options = checkpoint.skeleton, checkpoint.lora_room, options
        self._names = {model.get_submodule(name): name for name in self._room.layers}
        self._parts: dict[str, StackPart] = {}

    def attach(self, tuned: TunedModel) -> TunedModel:
        """A model on the fallback path stays as it is, since its steps say nothing of adapters."""
        if not isinstance(tuned.backend, PagedBackend):
            return tuned
        called = self._stack_called_layers(self._watch(tuned, tuned.backend))
        fused = next((it for it in tuned.model.modules() if isinstance(it, FusedLayers)), None)
        fused_stacks = self._stack_fused_layers(fused) if fused else {}
        stacks = [*called.values(), *fused_stacks.values()]
        kernels = {}
        for device in {stack.up.device for stack in stacks}:
            own = [stack for stack in stacks if stack.up.device == device]
            kernels[device] = choose_lora_kernel(device, own, self._options)

        step_routes = StepRoutes(tuned.model, self._room.count)
        for product, stack in called.items():
            adapted = partial(
                AdaptedProduct, stack=stack, kernel=kernels[stack.up.device], step_routes=step_routes
            )
            if isinstance(product, MergedProduct):
                product.multiply = adapted(product.multiply)
            else:
                replace_forward(product, adapted(own_forward(product)), ExitStack())
        if fused and fused_stacks:
            if isinstance(kernels[_CPU], ReferenceLora):
                return tuned  # The fused layers would run the kernel that has just failed its check.
            fused.decoder = fused.decoder.with_adapters(fused_stacks)

        names = sorted({lora_kernel_name(kernel) for kernel in kernels.values()})
        layers = LoraLayers(self._room, self._skeleton, self._parts)
        limits = self._room.max_loaded, self._room.max_rank, size_text(layers.nbytes)
        logger.info("Adapters: room for %d of up to rank %d, in %s", *limits)
        return replace(tuned, lora=layers, kernels=[*tuned.kernels, *names])

    def _watch(self, tuned: TunedModel, backend: PagedBackend) -> dict[nn.Module, _Results]:
        """The layers that a step calls with a row for each token. A model may read others' weights."""
        seen: dict[nn.Module, _Results] = {}
        unfit: set[nn.Module] = set()

        def note(layer: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            out = forward(*args, **kwargs)
            takes_only_rows = len(args) == 1 and not kwargs
            has_token_rows = isinstance(out, Tensor) and out.shape[:-1].numel() == _WATCHED_TOKENS
            if takes_only_rows and has_token_rows and out.device in executor.devices:
                seen[layer] = _Results(out.device, out.dtype)
            else:
                unfit.add(layer)
            return out

        layout = backend.probe_layout(tuned.probe)
        executor = backend.executor(tuned.model, layout, tuned.threads)
        blocks = range(layout.blocks_for(_WATCHED_TOKENS))
        span = Span.of(0, [0] * _WATCHED_TOKENS, 0, _WATCHED_TOKENS, blocks, outputs=1)
        with ExitStack() as undo:
            for layer in self._names:
                replace_forward(layer, partial(note, layer, own_forward(layer)), undo)
            executor.forward(Plan([spread(span, layout)]))
        return {layer: results for layer, results in seen.items() if layer not in unfit}

    def _stack_called_layers(
        self, called: Mapping[nn.Module, _Results]
    ) -> dict[nn.Module | MergedProduct, LoraStack]:
        """Merged layers share a stack, so that their adapters take no more launches than one layer's."""
        stacks: dict[nn.Module | MergedProduct, LoraStack] = {}
        for layer, results in called.items():
            shape, merged = self._shape(layer), merged_product_of(layer)
            product = merged or layer
            if product not in stacks:
                widths = merged.widths if merged else [shape.outputs]
                stacks[product] = self._stack(shape.inputs, widths, results)
            number = merged.layers.index(layer) if merged else 0
            self._parts[self._names[layer]] = StackPart(stacks[product], number)
        return stacks

    def _stack_fused_layers(self, fused: FusedLayers) -> dict[Any, LoraStack]:
        """By the matrices that the CPU's fused decoder multiplies in place of calling the layers."""
        stacks, matrices = {}, set(fused.decoder.matrices)
        for layer, name in self._names.items():
            matrix = getattr(layer, "matrix", None)
            if matrix in matrices:
                shape = self._shape(layer)
                stacks[matrix] = self._stack(shape.inputs, [shape.outputs], _Results(_CPU, torch.float32))
                self._parts[name] = StackPart(stacks[matrix], 0)
        return stacks

    def _shape(self, layer: nn.Module) -> LayerShape:
        return self._room.layers[self._names[layer]]

    def _stack(self, inputs: int, widths: list[int], results: _Results) -> LoraStack:
        count, max_rank = self._room.count, self._room.max_rank
        return LoraStack(
            inputs, widths, count=count, max_rank=max_rank, dtype=results.dtype, device=results.device
        )
