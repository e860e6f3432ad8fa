"""Predicts what sizing will find under one device map: the room for a cache, and what a cache costs."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch

from runner.model.memory.budgets import Budgets, gpus_of
from runner.model.memory.cache_costs import CacheCosts, DeviceBytes
from runner.model.memory.device_maps import DeviceMap, device_of, gpu_of
from runner.model.memory.footprint import Footprint, LayerFootprint
from runner.model.memory.step_memory import graph_bytes, step_bytes
from runner.model.paged.groups import group_layers
from runner.model.step_limits import StepLimits, step_limits
from runner.options import LoadOptions

LEAST_CONTEXT = 2048  # With room for less, a model does not fit.

_CPU = torch.device("cpu")
_CPU_CACHE_BYTES = 4 * 2**30  # or half of what is left, if that is less: the host has other tenants
_MARGIN = 0.02  # of a GPU's budget: for libraries' workspaces, and the allocator's rounding


class CacheGoal(NamedTuple):
    """A cache to leave room for. KV_CACHE_BYTES replaces it."""

    context: int
    tokens: int = 0  # in all of its sequences, if that is more
    has_margin: bool = True


@dataclass(frozen=True)
class Forecast:
    footprint: Footprint
    device_map: DeviceMap
    budgets: Budgets
    context: int  # the longest that will be served
    options: LoadOptions

    @cached_property
    def limits(self) -> StepLimits:
        is_encoder = self.footprint.head is None
        return step_limits(self.options, on_gpu=bool(gpus_of(self.budgets)), is_encoder=is_encoder)

    @property
    def host_experts(self) -> list[str]:
        """The modules that the CPU's kernels will compute."""
        return [name for layer in self.footprint.layers for name in self._host_experts(layer)]

    @cached_property
    def weights(self) -> Counter[torch.device]:
        """The bytes that each device holds."""
        footprint = self.footprint
        weights: Counter[torch.device] = Counter()
        for name, size in (footprint.first | footprint.last).items():
            weights[self._held_on(name)] += size
        for layer in footprint.layers:
            weights[self._held_on(layer.name)] += self._size_without_host_experts(layer)
            weights[self._runs_on(layer.name)] += layer.adapter_bytes
            weights[_CPU] += sum(footprint.host_experts[name] for name in self._host_experts(layer))
        return weights

    @cached_property
    def costs(self) -> CacheCosts:
        if not self.footprint.is_paged:
            return CacheCosts.padded(self.footprint.own_cache_bytes, gpus_of(self.budgets))
        caches = [
            replace(cache, device=self._runs_on(layer.name))
            for layer in self.footprint.layers
            for cache in layer.caches
        ]
        return CacheCosts.paged(caches, group_layers(caches, self.context))

    @property
    def token_bytes(self) -> int:
        """Of cache, for a token that every layer still holds."""
        return len(self.costs.windows) * sum(self.costs.token_bytes.values())

    @cached_property
    def rooms(self) -> DeviceBytes:
        """The bytes that are left for the cache."""
        if not gpus_of(self.budgets):
            return cpu_room(self.budgets, self.weights[_CPU] + self.footprint.tower_bytes, self.options)
        cards = [torch.device("cuda", gpu) for gpu in gpus_of(self.budgets)]
        return {card: self._room_on(card) for card in cards}

    def cache_room(self, goal: CacheGoal) -> DeviceBytes:
        """The bytes that such a cache needs."""
        needed = self._room_for(goal)
        if not self.options.kv_cache_bytes:
            return needed
        total = max(1, needed.total())
        return {device: size * self.options.kv_cache_bytes // total for device, size in needed.items()}

    def holds(self, goal: CacheGoal) -> bool:
        return self._has_room(self.cache_room(goal), goal.has_margin)

    def longest_context(self) -> int:
        def is_too_long(length: int) -> bool:
            needed = self._room_for(CacheGoal(length))
            if self.options.kv_cache_bytes and needed.total() > self.options.kv_cache_bytes:
                return True
            return not self._has_room(needed, has_margin=True)

        return bisect_left(range(1, self.context + 1), True, key=is_too_long)

    def _room_for(self, goal: CacheGoal) -> Counter[torch.device]:
        return self.costs.room_for(goal.context, goal.tokens, self.limits, self.options.block_size)

    def _has_room(self, needed: DeviceBytes, has_margin: bool) -> bool:
        for device, room in self.rooms.items():
            margin = _MARGIN * self.budgets[device.index] if has_margin and device != _CPU else 0
            if needed.get(device, 0) + margin > room:
                return False
        return True

    def _room_on(self, card: torch.device) -> int:
        footprint = self.footprint
        room = self.budgets[card.index] - self.weights[card] - self._visiting_bytes(card)
        has_logits = footprint.head is not None and self._runs_on(footprint.head) == card
        if self._has_graphs:
            room -= graph_bytes(footprint, self.limits, room, has_logits=has_logits)
        if card.index == gpus_of(self.budgets)[0]:
            room -= footprint.tower_bytes
        return room - step_bytes(footprint, self.limits, has_logits=has_logits)

    def _visiting_bytes(self, card: torch.device) -> int:
        """For weights that are copied over as they are needed: one offloaded layer, and one's experts."""
        offloaded = experts = 0
        for layer in self.footprint.layers:
            if self._runs_on(layer.name) != card:
                continue
            if self._held_on(layer.name) == _CPU:
                offloaded = max(offloaded, self._size_without_host_experts(layer))
            for name in self._host_experts(layer):
                size = max(layer.experts[name], self.footprint.host_experts[name])
                experts = max(experts, size + self.footprint.chunk_bytes)
        return offloaded + experts

    @property
    def _has_graphs(self) -> bool:
        is_offloaded = any(self._held_on(layer.name) == _CPU for layer in self.footprint.layers)
        return self.footprint.is_paged and self.options.native_kernels != "off" and not is_offloaded

    def _host_experts(self, layer: LayerFootprint) -> list[str]:
        movable = [name for name in layer.experts if name in self.footprint.host_experts]
        return [name for name in movable if self.device_map.get(name) == "cpu"]

    def _size_without_host_experts(self, layer: LayerFootprint) -> int:
        return layer.size - sum(layer.experts[name] for name in self._host_experts(layer))

    def _held_on(self, module: str) -> torch.device:
        gpu = gpu_of(device_of(self.device_map, module))
        return _CPU if gpu is None else torch.device("cuda", gpu)

    def _runs_on(self, module: str) -> torch.device:
        """An offloaded module executes on the first GPU, and its cache is there."""
        device, gpus = self._held_on(module), gpus_of(self.budgets)
        return torch.device("cuda", gpus[0]) if device == _CPU and gpus else device


def cpu_room(budgets: Budgets, weight_bytes: int, options: LoadOptions) -> dict[torch.device, int]:
    """The bytes that a cache on the CPU may take. An operator's own map may keep the weights elsewhere."""
    left = budgets["cpu"] - (0 if options.device_map else weight_bytes)
    return {_CPU: left if options.kv_cache_bytes else min(left // 2, _CPU_CACHE_BYTES)}
