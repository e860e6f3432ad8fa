"""Deals attention layers into groups whose blocks are equally large, so that all can share one pool."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil, floor
from typing import NamedTuple

import torch

from runner.engine.layout import Window
from runner.model.paged.layers import AttentionLayer, Layer

_MOST_GROUPS = 16  # each costs a table for each sequence
_MOST_WASTE = 0.15  # of a block, on average over the groups
_MOST_WASTE_IF_MIXED = 0.4  # Those layers fit less well, and an 8-bit cache is meant for long contexts.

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
    kinds: dict[Window | None, list[int]] = defaultdict(list)
    for index, layer in layers.items():
        frees_blocks = layer.window is not None and layer.window.size < context
        kinds[layer.window if frees_blocks else None].append(index)
    if not any(kinds):
        return None
    sizes = {kind: sum(layers[index].token_bytes for index in members) for kind, members in kinds.items()}

    def waste(groups: LayerGroups) -> float:
        return 1 - sum(sizes.values()) / (len(groups.windows) * groups.token_bytes.total())

    wasteful = []
    for counts in _group_counts(sizes):
        groups = _arrange(_deal(kinds, counts, layers), layers)
        if waste(groups) <= _MOST_WASTE:
            return groups
        if _is_mixed(layers) and waste(groups) <= _MOST_WASTE_IF_MIXED:
            wasteful.append(groups)
    return min(wasteful, key=waste, default=None)


def _is_mixed(layers: dict[int, AttentionLayer]) -> bool:
    """Whether some have an 8-bit cache, and others an exact one."""
    return len({layer.quantised for layer in layers.values()}) > 1


def _group_counts(sizes: dict[Window | None, int]) -> Iterator[dict[Window | None, int]]:
    """Cuts the smallest kind of layer into ever more groups, and the others into groups of about that size.

    At first no group is larger than the smallest kind's, so that its blocks are full.
    """
    smallest = min(sizes.values())
    for rounded in (ceil, floor):
        for parts in range(1, _MOST_GROUPS):
            counts = {kind: rounded(size * parts / smallest) for kind, size in sizes.items()}
            if sum(counts.values()) <= _MOST_GROUPS:
                yield counts


def _deal(
    kinds: dict[Window | None, list[int]], counts: dict[Window | None, int], layers: dict[int, AttentionLayer]
) -> list[_Members]:
    """Each layer joins its kind's lightest group, the largest layers first. Groups with no window come first.

    So equal layers are dealt by turns, and each group has layers of every device.
    """
    groups: list[_Members] = []
    for kind in sorted(kinds, key=lambda kind: kind is not None):
        hands: list[list[int]] = [[] for _ in range(counts[kind])]
        for index in sorted(kinds[kind], key=lambda index: -layers[index].token_bytes):
            min(hands, key=partial(_weight, layers, layers[index].device)).append(index)
        groups += [(kind, hand) for hand in hands if hand]
    return groups


def _weight(layers: dict[int, AttentionLayer], device: torch.device, hand: list[int]) -> tuple[int, int]:
    """A group's bytes on that device, and then in all."""
    members = [layers[index] for index in hand]
    on_device = sum(layer.token_bytes for layer in members if layer.device == device)
    return on_device, sum(layer.token_bytes for layer in members)


def _borrows(layer: AttentionLayer, layers: Sequence[Layer]) -> bool:
    """Whether it reads an earlier layer's KV cache, and so needs none of its own."""
    return layer.repeats is not None and layers[layer.repeats].device == layer.device


def _arrange(members: list[_Members], layers: dict[int, AttentionLayer]) -> LayerGroups:
    """Lay each group's layers along the rows of their devices."""
    sizes = [layer.token_bytes for layer in layers.values()]
    # Two 8-bit layers would just overflow the row of an exact one, so a mix has a single row.
    row_limit = sum(sizes) if _is_mixed(layers) else max(sizes, default=0)
    places: dict[int, BlockPart] = {}
    rows: dict[tuple[torch.device, int], int] = {}
    for group, (_, indices) in enumerate(members):
        ends: dict[torch.device, tuple[int, int]] = {}
        for index in indices:
            device, size = layers[index].device, layers[index].token_bytes
            row, offset = ends.get(device, (0, 0))
            if offset + size > row_limit:
                row, offset = row + 1, 0
            places[index] = BlockPart(group, row, offset)
            ends[device] = row, offset + size
            rows[device, row] = max(rows.get((device, row), 0), offset + size)
    return LayerGroups(tuple(window for window, _ in members), places, rows)
