"""One forward pass over the cache: what the model's layers call in place of their own operations."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from runner.kernels.paged import AttentionBatch, LayerCache
from runner.kernels.recurrent import StateBatch
from runner.model.paged.cache import KVCache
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

    def __init__(
        self,
        cache: KVCache,
        batches: Sequence[AttentionBatch],
        states: StateBatch | None,
        copies: Mapping[Any, Any] | None = None,
    ) -> None:
        self.cache = cache
        self.batches = batches  # one for each group
        self.states = states
        self.calls = 0
        self._copies: dict[tuple[int, torch.device], Any] = dict(copies or {})

    def attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, settings: dict[str, Any]
    ) -> Tensor:
        index, layer = self._next()
        if mask is not None or not isinstance(layer, AttentionLayer):
            raise NotPageableError("its layers make their own mask")
        memory: LayerCache = self.cache.attention[index]
        return self.cache.kernels[layer.device.type].attention(
            query,
            key,
            value,
            memory,
            self._on(layer.device, self.batches[self.cache.group_of[index]]),
            scale=layer.scale,
            window=layer.window.size if layer.window else None,
            chunked=layer.window.chunked if layer.window else False,
            softcap=layer.softcap,
            sinks=settings.get("s_aux"),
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
        return self.cache.states[index], self._on(layer.device, self.states)

    def _on(self, device: torch.device, batch: Any) -> Any:
        """`batch` on `device`, copied there once a step."""
        if (key := (id(batch), device)) not in self._copies:
            self._copies[key] = batch.to(device)
        return self._copies[key]
