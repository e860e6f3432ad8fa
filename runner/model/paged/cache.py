"""The paged cache's tensors: each layer's lie on the device where that layer executes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod

import torch
from torch import Tensor

from runner.engine.cache.layout import CacheLayout, Held
from runner.kernels.cpu.memory import reserve_staggered
from runner.kernels.paged import LayerCache, PagedAttention
from runner.kernels.recurrent import Recurrences
from runner.kernels.states import StateShape
from runner.kernels.transfer import upload
from runner.model.paged.groups import LayerGroups
from runner.model.paged.layers import AttentionLayer, Layer, RecurrentLayer

_SLACK_BYTES = 256  # The native kernel reads up to two vectors past the end of a row.


@dataclass(frozen=True)
class Kernels:
    """Those of one type of device."""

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
        self.layers, self.groups, self.kernels, self.layout = layers, groups, kernels, layout
        self.group_of = {index: place.group for index, place in groups.places.items()}
        size = layout.block_size
        self._rows = {
            row: reserve((layout.blocks + 1, size * token_bytes), torch.uint8, row[0])
            for row, token_bytes in groups.rows.items()
        }
        self.attention: dict[int, LayerCache] = {}
        self.attention_kernels: dict[int, PagedAttention] = {}
        self.states: dict[int, Tensor] = {}
        self._state_shapes: dict[int, StateShape] = {}
        for index, layer in enumerate(layers):
            if isinstance(layer, RecurrentLayer):
                self._state_shapes[index] = layer.shape
                self.states[index] = reserve(
                    layer.shape.memory(layout.state_slots), torch.float32, layer.device
                )
            else:
                _, row, offset = groups.places[index]
                pages = self._rows[layer.device, row][:, size * offset : size * (offset + layer.token_bytes)]
                own = kernels[layer.device.type]
                self.attention[index] = own.attention.lay_out(pages.view(layer.dtype), layer.shape)
                self.attention_kernels[index] = own.attention_for(layer)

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

    def read(self, held: Held) -> dict[str, Tensor]:
        tensors = {
            name: tensor[block, :, offset].cpu() for name, tensor, (block, offset) in self._parts(held)
        }
        for index, shape in self._state_shapes.items():
            assert held.state is not None
            tensors[f"state.{index}"] = shape.read(self.states[index], held.state).to("cpu", copy=True)
        return {name: tensor.contiguous() for name, tensor in tensors.items()}

    def write(self, held: Held, tensors: Mapping[str, Tensor]) -> bool:
        """See `Executor.write_cache`."""
        attention = [
            (index, layer) for index, layer in enumerate(self.layers) if isinstance(layer, AttentionLayer)
        ]
        # Format version 1 has latents expanded, and a copy for each layer that repeats another.
        if any(layer.shape.latent and f"values.{index}" in tensors for index, layer in attention):
            return False
        copies = {
            f"{kind}.{index}"
            for index, it in attention
            if it.repeats is not None
            for kind in ("keys", "values")
        }
        parts = list(self._parts(held, repeats=True))
        wanted = {name: tensor.shape[1::2] for name, tensor, _ in parts}
        found = {
            name: tensor.shape[name in wanted :] for name, tensor in tensors.items() if name not in copies
        }
        wanted |= {f"state.{index}": torch.Size(shape.state) for index, shape in self._state_shapes.items()}
        if wanted != found:
            raise ValueError("the keys and values do not have this model's layers and heads")
        for index, layer in attention:
            lengths = {len(tensors.get(f"{kind}.{index}", range(held.length))) for kind in ("keys", "values")}
            if max(lengths) > held.length or (layer.window is None and lengths != {held.length}):
                raise ValueError("its length is not that of the tokens")
        if any(len(tensors[name]) < slots.shape[1] for name, _, slots in parts):
            return False
        for name, tensor, (block, offset) in parts:
            tensor[block, :, offset] = tensors[name][len(tensors[name]) - len(block) :].to(
                tensor.device, tensor.dtype
            )
        for index, shape in self._state_shapes.items():
            assert held.state is not None
            shape.write(
                self.states[index], held.state, tensors[f"state.{index}"].to(self.layers[index].device)
            )
        return True

    def _parts(self, held: Held, *, repeats: bool = False) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Each tensor of keys or values with its saved name, and its [2, positions] block ids and offsets."""
        size, slots = self.layout.block_size, []
        for table in held.tables:
            positions = torch.arange(max(0, held.length - table.first * size))
            blocks = torch.tensor(table.blocks, dtype=torch.int64)
            slots.append(torch.stack([blocks[positions // size], positions % size]))
        for index, layer in enumerate(self.layers):
            if isinstance(layer, AttentionLayer) and (layer.repeats is None or repeats):
                number, cache = index if layer.repeats is None else layer.repeats, self.attention[index]
                own = slots[self.groups.places[index].group].to(layer.device)
                yield f"keys.{number}", cache.keys, own
                if not cache.latent:
                    yield f"values.{number}", cache.values, own


def reserve(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Memory for a cache, which is not touched."""
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    size = prod(shape) * dtype.itemsize
    return reserve_staggered(size + _SLACK_BYTES)[:size].view(dtype).view(shape)
