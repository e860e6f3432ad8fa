"""The paged cache's tensors: each layer's lie on the device where that layer executes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod

import torch
from torch import Tensor

from runner.engine.layout import CacheLayout
from runner.kernels.cpu.memory import reserve_staggered
from runner.kernels.layer_cache import lay_out_cache
from runner.kernels.paged import LayerCache, PagedAttention
from runner.kernels.recurrent import Recurrences
from runner.kernels.transfer import upload
from runner.model.paged.groups import LayerGroups
from runner.model.paged.layers import AttentionLayer, Layer, RecurrentLayer

_SLACK_BYTES = 256  # The native kernel reads up to two vectors past the end of a row.
_NAN_BYTE = 255  # repeated, in every type of float


@dataclass(frozen=True)
class Kernels:
    """The kernels of one type of device."""

    attention: PagedAttention
    recurrences: Recurrences
    # For kinds of layer whose wide prompt chunks go elsewhere. These lay the cache out as `attention` does.
    tuned_attention: Mapping[AttentionLayer, PagedAttention] = field(default_factory=dict)

    def attention_for(self, layer: AttentionLayer) -> PagedAttention:
        return self.tuned_attention.get(layer.kind, self.attention)


class KVCache:
    """The layout's blocks and states, and one more block that padding tokens write to."""

    def __init__(
        self,
        layers: Sequence[Layer],
        groups: LayerGroups,
        kernels: Mapping[str, Kernels],
        layout: CacheLayout,
    ) -> None:
        self.layers = layers
        self.groups = groups
        self.kernels = kernels
        self.layout = layout
        self.group_of = {index: place.group for index, place in groups.places.items()}
        self._rows: dict[tuple[torch.device, int], Tensor] = {}
        for (device, row), token_bytes in groups.rows.items():
            shape = (layout.blocks + 1, layout.block_size * token_bytes)
            self._rows[device, row] = reserve(shape, torch.uint8, device)

        self.attention: dict[int, LayerCache] = {}
        self.attention_kernels: dict[int, PagedAttention] = {}
        self.states: dict[int, Tensor] = {}
        for index, layer in enumerate(layers):
            if isinstance(layer, RecurrentLayer):
                memory = layer.shape.memory(layout.state_slots)
                self.states[index] = reserve(memory, torch.float32, layer.device)
            else:
                kernel = kernels[layer.device.type].attention_for(layer)
                pages = self._pages(index, layer)
                self.attention[index] = lay_out_cache(kernel, pages, layer.shape, layer.cache_dtype)
                self.attention_kernels[index] = kernel

    @property
    def is_quantised(self) -> bool:
        """In any layer."""
        return any(cache.scales is not None for cache in self.attention.values())

    def clear(self) -> None:
        for tensors in (self._rows, self.attention, self.states):
            tensors.clear()

    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        """Make each (source, target) copy, with the result of making them in order."""
        origins: dict[int, int] = {}
        for source, target in copies:
            origins[target] = origins.get(source, source)
        pairs = torch.tensor([list(origins), list(origins.values())])
        moved = {device: upload(pairs, device) for device in self.groups.token_bytes}
        for (device, _), row in self._rows.items():
            targets, sources = moved[device]
            row[targets] = row[sources]

    def _pages(self, index: int, layer: AttentionLayer) -> Tensor:
        """The layer's bytes of each block."""
        place, block_size = self.groups.places[index], self.layout.block_size
        row = self._rows[layer.device, place.row]
        return row.narrow(1, block_size * place.offset, block_size * layer.token_bytes)


def trial_cache(kernel: PagedAttention, layer: AttentionLayer, layout: CacheLayout) -> LayerCache:
    """For trying a kernel on one layer. Unwritten slots hold NaN, so that reading one shows."""
    shape = (layout.blocks + 1, layout.block_size * layer.token_bytes)
    pages = reserve(shape, torch.uint8, layer.device).fill_(_NAN_BYTE)
    return lay_out_cache(kernel, pages, layer.shape, layer.cache_dtype)


def reserve(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Memory for a cache, which is not touched."""
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    size = prod(shape) * dtype.itemsize
    return reserve_staggered(size + _SLACK_BYTES)[:size].view(dtype).view(shape)
