"""One forward pass over the cache: what the model's layers call in place of their own operations."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from runner.kernels.recurrent import StateBatch
from runner.model.paged.cache import KVCache
from runner.model.paged.collator import StepInputs
from runner.model.paged.layers import AttentionLayer, NotPageableError


class Step(Protocol):
    """Reaches every layer as the forward's `paged_step` argument. Shapes are those of the kernels.

    accelerate's hooks would move a dict's or a tuple's tensors at every layer; they leave an object alone.
    """

    def attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, settings: dict[str, Any]
    ) -> Tensor: ...

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, *, activate: bool) -> Tensor: ...

    def scan(
        self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor | None
    ) -> Tensor: ...


class PagedStep:
    """Layers are told apart by the order of their calls, so one module may serve as several."""

    def __init__(self, cache: KVCache, inputs: Mapping[torch.device, StepInputs]) -> None:
        self.cache = cache
        self.inputs = inputs  # a copy on each layer's device
        self.calls = 0

    def attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, settings: dict[str, Any]
    ) -> Tensor:
        index, layer = self._next()
        if mask is not None or not isinstance(layer, AttentionLayer):
            raise NotPageableError("its layers make their own mask")
        inputs = self.inputs[layer.device]
        batch = inputs.batches[self.cache.group_of[index]]
        if inputs.bidirectional == "all" or (inputs.bidirectional == "sliding" and layer.window):
            batch = replace(batch, last_seen=inputs.last_seen)
        kernel, scoring = self.cache.attention_kernels[index], layer.scoring(settings.get("s_aux"))
        return kernel(
            query, key, value, self.cache.attention[index], batch, scoring, settings.get("rotation")
        )

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, *, activate: bool) -> Tensor:
        kernels = self.cache.kernels[x.device.type].recurrences
        return kernels.convolve(x, weight, bias, *self._next_states(), activate=activate)

    def scan(
        self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor | None
    ) -> Tensor:
        return self.cache.kernels[value.device.type].recurrences.scan(
            query, key, value, log_decay, beta, *self._next_states()
        )

    def _next(self) -> tuple[int, Any]:
        self.calls += 1
        return self.calls - 1, self.cache.layers[self.calls - 1]

    def _next_states(self) -> tuple[Tensor, StateBatch]:
        index, layer = self._next()
        batch = self.inputs[layer.device].states
        assert batch is not None
        return self.cache.states[index], batch
