"""Deals attention layers into groups whose blocks are equally large, so that all can share one pool."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from runner.engine.cache.layout import Window
from runner.model.paged.layers import AttentionLayer, Layer

_MOST_GROUPS = 16  # each costs a table for each sequence
_MOST_WASTE = 0.15  # of a block, on average over the groups

_Members = tuple[Window | None, list[int]]  # a group's window and layers


class BlockPart(NamedTuple):
    """A layer's part of each block. `offset` is in bytes for each token."""

    group: int
    row: int
    offset: int


@dataclass(frozen=True)
class LayerGroups:
    """A device's memory is a few rows, each cut into blocks. A row serves about one layer of every group."""

    windows: tuple[Window | None, ...]
    places: dict[int, BlockPart]  # by layer
    rows: dict[tuple[torch.device, int], int]  # bytes for each token

    @property
    def token_bytes(self) -> Counter[torch.device]:
        """Of one block, for each of its tokens."""
        sizes: Counter[torch.device] = Counter()
        for (device, _), size in self.rows.items():
            sizes[device] += size
        return sizes


def group_layers(layers: Sequence[Layer], context: int) -> LayerGroups:
    """The fewest groups that waste little. Failing that, one group in which windows keep all their blocks."""
    attention = {index: layer for index, layer in enumerate(layers) if isinstance(layer, AttentionLayer)}
    stored = {index: layer for index, layer in attention.items() if not _borrows(layer, layers)}
    groups = _grouped_by_window(stored, context) or _arrange([(None, list(stored))], stored)
    for index, layer in attention.items():
        if index not in stored and layer.repeats is not None:
            groups.places[index] = groups.places[layer.repeats]
    return groups


def _grouped_by_window(layers: dict[int, AttentionLayer], context: int) -> LayerGroups | None:
    """Cuts the smallest kind of layer into ever more groups, and the others into groups of that size."""
    kinds: dict[Window | None, list[int]] = defaultdict(list)
    for index, layer in layers.items():
        frees_blocks = layer.window is not None and layer.window.size < context
        kinds[layer.window if frees_blocks else None].append(index)
    if not any(kinds):
        return None
    sizes = {kind: sum(layers[index].token_bytes for index in members) for kind, members in kinds.items()}

    for parts in range(1, _MOST_GROUPS):
        counts = {kind: -(-size * parts // min(sizes.values())) for kind, size in sizes.items()}
        if sum(counts.values()) > _MOST_GROUPS:
            break
        groups = _arrange(_deal(kinds, counts), layers)
        block_bytes = len(groups.windows) * groups.token_bytes.total()
        if sum(sizes.values()) >= (1 - _MOST_WASTE) * block_bytes:
            return groups
    return None


def _deal(kinds: dict[Window | None, list[int]], counts: dict[Window | None, int]) -> list[_Members]:
    """By turns, so that each group has layers of every device. Groups with no window come first."""
    groups = []
    for kind in sorted(kinds, key=lambda kind: kind is not None):
        for first in range(min(counts[kind], len(kinds[kind]))):
            groups.append((kind, kinds[kind][first :: counts[kind]]))
    return groups


def _borrows(layer: AttentionLayer, layers: Sequence[Layer]) -> bool:
    """Whether it reads an earlier layer's KV cache, and so needs none of its own."""
    return layer.repeats is not None and layers[layer.repeats].device == layer.device


def _arrange(members: list[_Members], layers: dict[int, AttentionLayer]) -> LayerGroups:
    """Lay each group's layers along the rows of their devices."""
    widest = max((layer.token_bytes for layer in layers.values()), default=0)
    places: dict[int, BlockPart] = {}
    rows: dict[tuple[torch.device, int], int] = {}
    for group, (_, indices) in enumerate(members):
        ends: dict[torch.device, tuple[int, int]] = {}
        for index in indices:
            device, size = layers[index].device, layers[index].token_bytes
            row, offset = ends.get(device, (0, 0))
            if offset + size > widest:
                row, offset = row + 1, 0
            places[index] = BlockPart(group, row, offset)
            ends[device] = row, offset + size
            rows[device, row] = max(rows.get((device, row), 0), offset + size)
    return LayerGroups(tuple(window for window, _ in members), places, rows)
