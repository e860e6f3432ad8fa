"""Chooses the cards, and plans a device map that leaves room for the cache."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from runner.model.memory.budgets import Budgets, Device, gpus_of
from runner.model.memory.cache_costs import PADDED_COPIES, states_beside
from runner.model.memory.device_maps import DeviceMap
from runner.model.memory.footprint import Footprint, LayerFootprint
from runner.model.memory.forecast import CacheGoal, Forecast
from runner.model.memory.step_memory import step_bytes
from runner.model.paged.layers import AttentionLayer, RecurrentLayer
from runner.model.step_limits import StepLimits, step_limits
from runner.options import LoadOptions

_GIB = 2**30
_MOST_TOKENS = 2**40  # more than any card holds, even at the one byte that an encoder is given


@dataclass(frozen=True)
class Placer:
    """Places one model within one set of budgets. A placement comes with its forecast."""

    footprint: Footprint
    budgets: Budgets
    context: int
    options: LoadOptions

    def forecast(self, device_map: DeviceMap) -> Forecast:
        return Forecast(self.footprint, device_map, self.budgets, self.context, self.options)

    def fewest_gpus(self, goal: CacheGoal, at_least: int) -> Budgets:
        """The budgets with only as many GPUs, the largest, as hold the whole model and `goal`."""
        by_size = sorted(gpus_of(self.budgets), key=lambda gpu: -round(self.budgets[gpu] / _GIB))
        for count in range(at_least, len(by_size)):
            chosen = {*by_size[:count], "cpu"}
            budgets = {device: size for device, size in self.budgets.items() if device in chosen}
            if replace(self, budgets=budgets).whole().holds(goal):
                return budgets
        return self.budgets

    def whole(self) -> Forecast:
        """With every weight on the GPUs, whether they have the room or not."""
        return self._spread(host_experts=(), offloaded=0)

    def with_host_experts(self, goal: CacheGoal) -> Forecast:
        """The experts of as few of the last layers as make room for `goal`, or of as many as can move."""
        placed = self.whole()
        host_experts: list[str] = []
        for layer in reversed(self.footprint.layers):
            movable = [name for name in layer.experts if name in self.footprint.host_experts]
            if not movable:
                continue
            if placed.holds(goal):
                break
            host_experts += movable
            with_more = self._spread(host_experts, offloaded=0)
            if not self._fits_host_memory(with_more):
                break
            placed = with_more
        return placed

    def with_offloaded_layers(self, goal: CacheGoal) -> Forecast | None:
        """As few of the last layers as make room for `goal`, once all experts that can move have."""
        for offloaded in range(1, len(self.footprint.layers) + 1):
            placed = self._spread(list(self.footprint.host_experts), offloaded)
            if not self._fits_host_memory(placed):
                break
            if placed.holds(goal):
                return placed
        return None

    def _fits_host_memory(self, placed: Forecast) -> bool:
        return placed.weights[torch.device("cpu")] <= self.budgets["cpu"]

    def _spread(self, host_experts: Sequence[str], offloaded: int) -> Forecast:
        """Deals the layers over the GPUs in order, so that the cache holds the most tokens."""
        gpus = gpus_of(self.budgets)
        layers = self.footprint.layers
        kept = len(layers) - offloaded
        cards = [gpus[0]] * kept
        if len(gpus) > 1:
            cards = _Dealer(self, frozenset(host_experts), kept).roomiest()

        device_map: dict[str, Device] = dict.fromkeys(self.footprint.first, gpus[0])
        device_map |= dict.fromkeys(self.footprint.last, gpus[-1])
        places: list[Device] = [*cards, *["cpu"] * offloaded]
        device_map |= {layer.name: place for layer, place in zip(layers, places, strict=True)}
        if set(device_map.values()) == {gpus[0]}:
            device_map = {"": gpus[0]}
        return self.forecast(device_map | dict.fromkeys(host_experts, "cpu"))


class _Dealer:
    """Fills several GPUs in order with the first `kept` layers. Its sizes need only be in proportion."""

    def __init__(self, placer: Placer, host_experts: frozenset[str], kept: int) -> None:
        footprint = self._footprint = placer.footprint
        self._host_experts = host_experts
        self._kept, self._offloaded = footprint.layers[:kept], footprint.layers[kept:]
        self._limits: StepLimits = step_limits(placer.options, on_gpu=True)

        self._gpus = gpus_of(placer.budgets)
        first, last = self._gpus[0], self._gpus[-1]
        heads_gpu = last if footprint.head in footprint.last else first
        self._rooms = {
            gpu: placer.budgets[gpu] - step_bytes(footprint, self._limits, has_logits=gpu == heads_gpu)
            for gpu in self._gpus
        }
        self._rooms[first] -= sum(footprint.first.values()) + footprint.tower_bytes
        self._rooms[first] -= max(map(self._weight_bytes, self._offloaded), default=0)
        self._rooms[first] -= sum(layer.adapter_bytes for layer in self._offloaded)
        self._rooms[last] -= sum(footprint.last.values())

        caches = [cache for layer in footprint.layers for cache in layer.caches]
        self._token_bytes = sum(it.token_bytes for it in caches if isinstance(it, AttentionLayer))
        self._state_bytes = sum(it.state_bytes for it in caches if isinstance(it, RecurrentLayer))

    def roomiest(self) -> list[int]:
        """Each layer's GPU. If they do not fit even without a cache, the last GPU takes what is over."""
        too_many = bisect_left(range(_MOST_TOKENS), True, key=lambda tokens: not self._deal(tokens)[1])
        return self._deal(max(0, too_many - 1))[0]

    def _deal(self, tokens: int) -> tuple[list[int], bool]:
        """Each layer's GPU beside a cache of `tokens`, and whether they fit."""
        left = dict(self._rooms)
        gpu, *later_gpus = self._gpus
        left[gpu] -= sum(self._cache_bytes(layer, tokens) for layer in self._offloaded)
        cards = []
        visiting = 0  # the bytes that `gpu` keeps for experts that are copied to it
        for layer in self._kept:
            size = self._weight_bytes(layer) + layer.adapter_bytes + self._cache_bytes(layer, tokens)
            moved = layer.size - self._weight_bytes(layer)
            while later_gpus and left[gpu] < size + max(0, moved - visiting):
                gpu, *later_gpus = later_gpus
                visiting = 0
            left[gpu] -= size + max(0, moved - visiting)
            visiting = max(visiting, moved)
            cards.append(gpu)
        return cards, min(left.values()) >= 0

    def _weight_bytes(self, layer: LayerFootprint) -> int:
        return layer.size - sum(size for name, size in layer.experts.items() if name in self._host_experts)

    def _cache_bytes(self, layer: LayerFootprint, tokens: int) -> int:
        """A window saves no bytes of its own card's, since all layers share one pool of blocks."""
        footprint = self._footprint
        if not footprint.is_paged:
            return tokens * max(1, footprint.own_cache_bytes * PADDED_COPIES // len(footprint.layers))
        all_states = states_beside(
            tokens * max(1, self._token_bytes), self._state_bytes, self._limits.sequences
        )
        size = 0
        for cache in layer.caches:
            if isinstance(cache, AttentionLayer):
                size += tokens * cache.token_bytes
            else:
                size += all_states * cache.state_bytes // self._state_bytes
        return size
