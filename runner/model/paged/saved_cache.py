"""Moves one sequence's KV cache and recurrent states to and from the tensors that docs/state.md lists."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from runner.engine.layout import Held, Table
from runner.model.paged.cache import KVCache
from runner.model.paged.layers import AttentionLayer, RecurrentLayer


class _Part(NamedTuple):
    """One layer's keys, values or scales, and where a sequence's positions lie in them."""

    name: str
    layer: AttentionLayer
    pages: Tensor  # [blocks, kv_heads, block_size, dim]
    blocks: Tensor  # [positions], as are the offsets
    offsets: Tensor


def read_cache(cache: KVCache, held: Held) -> dict[str, Tensor]:
    """See `Executor.read_cache`."""
    tensors = {}
    for part in _parts(cache, held):
        if part.layer.repeats is None:
            tensors[part.name] = part.pages[part.blocks, :, part.offsets].cpu().contiguous()
    for index, layer in _recurrent_layers(cache):
        assert held.state is not None
        state = layer.shape.read(cache.states[index], held.state)
        tensors[f"state.{index}"] = state.to("cpu", copy=True).contiguous()
    return tensors


def write_cache(cache: KVCache, held: Held, tensors: Mapping[str, Tensor]) -> bool:
    """See `Executor.write_cache`."""
    if not _has_same_form(cache, tensors):
        return False
    parts = list(_parts(cache, held))
    _check_shapes(cache, parts, tensors)
    _check_lengths(parts, tensors, held.length)
    if any(len(tensors[part.name]) < len(part.blocks) for part in parts):
        return False  # A window was saved from smaller blocks, which reach less far back.

    for part in parts:
        saved = tensors[part.name]
        newest = saved[len(saved) - len(part.blocks) :]
        part.pages[part.blocks, :, part.offsets] = newest.to(part.pages.device, part.pages.dtype)
    for index, layer in _recurrent_layers(cache):
        assert held.state is not None
        layer.shape.write(cache.states[index], held.state, tensors[f"state.{index}"].to(layer.device))
    return True


def _has_same_form(cache: KVCache, tensors: Mapping[str, Tensor]) -> bool:
    """Whether each layer was saved in 8 bits just if it is cached so, and a latent as a latent."""
    for index, layer in _attention_layers(cache):
        keys = tensors.get(f"keys.{index}")
        if keys is not None and (keys.dtype == torch.int8) != layer.quantised:
            return False
        if layer.shape.latent and f"values.{index}" in tensors:  # Version 1 expanded them.
            return False
    return True


def _check_shapes(cache: KVCache, parts: list[_Part], tensors: Mapping[str, Tensor]) -> None:
    """All but the count of positions must be this model's."""
    wanted = {f"state.{index}": tuple(layer.shape.state) for index, layer in _recurrent_layers(cache)}
    for part in parts:
        _, kv_heads, _, dim = part.pages.shape
        wanted[part.name] = (kv_heads, dim)

    copies = set()  # Version 1 has one for each layer that repeats another.
    for index, layer in _attention_layers(cache):
        if layer.repeats is not None:
            copies |= {f"keys.{index}", f"values.{index}"}
    found = {}
    for name in tensors.keys() - copies:
        shape = tuple(tensors[name].shape)
        found[name] = shape if name.startswith("state.") else shape[1:]
    if found != wanted:
        raise ValueError("the keys and values do not have this model's layers and heads")


def _check_lengths(parts: list[_Part], tensors: Mapping[str, Tensor], length: int) -> None:
    """Only a window may have fewer positions than there are tokens."""
    for part in parts:
        positions = len(tensors[part.name])
        if positions > length or (positions < length and part.layer.window is None):
            raise ValueError("its length is not that of the tokens")


def _parts(cache: KVCache, held: Held) -> Iterator[_Part]:
    """A layer that repeats another goes by that one's names."""
    slots = [_slots(table, held.length, cache.layout.block_size) for table in held.tables]
    for index, layer in _attention_layers(cache):
        number = index if layer.repeats is None else layer.repeats
        blocks, offsets = slots[cache.group_of[index]].to(layer.device)
        own = cache.attention[index]
        yield _Part(f"keys.{number}", layer, own.keys, blocks, offsets)
        if not own.latent:
            yield _Part(f"values.{number}", layer, own.values, blocks, offsets)
        if own.scales is not None:
            yield _Part(f"scales.{number}", layer, own.scales, blocks, offsets)


def _slots(table: Table, length: int, block_size: int) -> Tensor:
    """[2, positions]: the block and the offset of each position that the table still holds."""
    positions = torch.arange(max(0, length - table.first * block_size))
    blocks = torch.tensor(table.blocks, dtype=torch.int64)
    return torch.stack([blocks[positions // block_size], positions % block_size])


def _attention_layers(cache: KVCache) -> list[tuple[int, AttentionLayer]]:
    return [(index, layer) for index, layer in enumerate(cache.layers) if isinstance(layer, AttentionLayer)]


def _recurrent_layers(cache: KVCache) -> list[tuple[int, RecurrentLayer]]:
    return [(index, layer) for index, layer in enumerate(cache.layers) if isinstance(layer, RecurrentLayer)]
