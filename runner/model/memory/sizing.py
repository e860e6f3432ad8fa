"""Sizes the cache from the memory that the weights have left."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from runner.engine.cache.layout import CacheLayout, Window
from runner.errors import ModelLoadError
from runner.model.backends import PaddedBackend, PagedBackend
from runner.model.memory.budgets import gpus_of
from runner.model.memory.plan import LoadPlan
from runner.model.resources import size_text
from runner.model.step_limits import StepLimits
from runner.options import LoadOptions

logger = logging.getLogger(__name__)

_CPU = torch.device("cpu")
_CPU_CACHE_BYTES = 4 * 2**30  # or half of what is left, if that is less: the host has other tenants
# Past what the running sequences can fill, a cache only keeps old prefixes; this many tokens are plenty.
_PREFIX_TOKENS = 65_536
_FEWEST_STATES = 4
_MORE_ROOM = "raise KV_CACHE_BYTES if it is set, or else MAX_MEMORY or GPU_MEMORY_UTILIZATION"
_PADDED_COPIES = 4  # a padded step holds the cache twice, and as much again in padding


def token_bytes(backend: PagedBackend | PaddedBackend, load_plan: LoadPlan) -> dict[torch.device, int]:
    """What one token costs in one group's blocks, on each device."""
    if isinstance(backend, PagedBackend):
        return backend.groups.token_bytes
    gpus = [torch.device("cuda", device) for device in gpus_of(load_plan.budgets)]
    total = load_plan.footprint.exact_token_bytes * len(load_plan.footprint.layers) * _PADDED_COPIES
    return dict.fromkeys(gpus or [_CPU], total // max(1, len(gpus)))


def cpu_room(load_plan: LoadPlan, weight_bytes: int, options: LoadOptions) -> dict[torch.device, int]:
    """The bytes that a cache on the CPU may take. An operator's own map may keep the weights elsewhere."""
    left = load_plan.budgets["cpu"] - (0 if options.device_map else weight_bytes)
    return {_CPU: left if options.kv_cache_bytes else min(left // 2, _CPU_CACHE_BYTES)}


def cache_layout(
    backend: PagedBackend | PaddedBackend,
    load_plan: LoadPlan,
    rooms: Mapping[torch.device, int],
    limits: StepLimits,
    options: LoadOptions,
) -> CacheLayout:
    """The largest cache that fits. Recurrent states come first, and blocks get the rest."""
    windows: tuple[Window | None, ...] = (None,)
    state_bytes: Mapping[torch.device, int] = {}
    if isinstance(backend, PagedBackend):
        windows, state_bytes = backend.groups.windows, backend.state_bytes
    costs, slots = token_bytes(backend, load_plan), 0
    if state_bytes:
        slots = _count_states(rooms, state_bytes, limits.sequences, options, share=2 if costs else 1)
        rooms = {device: room - slots * state_bytes.get(device, 0) for device, room in rooms.items()}
        if options.kv_cache_bytes:
            options = replace(
                options, kv_cache_bytes=max(1, options.kv_cache_bytes - slots * sum(state_bytes.values()))
            )
    most_tokens = (limits.sequences * load_plan.context + _PREFIX_TOKENS) * len(windows)
    blocks = count_blocks(rooms, costs, most_tokens, options) if costs else most_tokens // options.block_size
    layout = CacheLayout(blocks, options.block_size, windows, slots, limits.tokens)
    if not layout.longest(load_plan.context):
        raise ModelLoadError(
            f"the cache has no room for a block of each of its {len(windows)} groups; {_MORE_ROOM}"
        )
    return layout


def cache_bytes(backend: PagedBackend | PaddedBackend, load_plan: LoadPlan, layout: CacheLayout) -> int:
    states = backend.state_bytes.total() * layout.state_slots if isinstance(backend, PagedBackend) else 0
    return states + layout.blocks * layout.block_size * sum(token_bytes(backend, load_plan).values())


def _count_states(
    rooms: Mapping[Any, int], sizes: Mapping[Any, int], sequences: int, options: LoadOptions, share: int
) -> int:
    """Three for each sequence, within one `share`th of the cache."""
    fitting = min(rooms[device] // size for device, size in sizes.items())
    if options.kv_cache_bytes:
        fitting = min(fitting, options.kv_cache_bytes // sum(sizes.values()))
    if fitting < _FEWEST_STATES:
        need = size_text(_FEWEST_STATES * sum(sizes.values()))
        raise ModelLoadError(
            f"the cache has no room for the {need} of one sequence's recurrent states; {_MORE_ROOM}"
        )
    return max(_FEWEST_STATES, min(fitting // share, 3 * sequences + _FEWEST_STATES))


def count_blocks(
    rooms: Mapping[Any, int], costs: Mapping[Any, int], most_tokens: int, options: LoadOptions
) -> int:
    """How many blocks every device has room for; without a set size, no more than `most_tokens` fill."""
    size = options.block_size
    fitting = min(rooms[device] // (cost * size) - 1 for device, cost in costs.items())  # 1 for padding
    block_bytes = sum(costs.values()) * size
    if fitting < 1:
        raise ModelLoadError(
            "the weights leave no room for the cache; raise MAX_MEMORY or GPU_MEMORY_UTILIZATION, "
            "or choose a smaller model or format"
        )
    if options.kv_cache_bytes is None:
        return min(fitting, -(-most_tokens // size))
    if options.kv_cache_bytes < block_bytes:
        raise ModelLoadError(
            f"KV_CACHE_BYTES ({options.kv_cache_bytes:,}) is less than one block ({block_bytes:,}); raise it"
        )
    if options.kv_cache_bytes // block_bytes > fitting:
        logger.warning("KV_CACHE_BYTES is over the budget; using %s", size_text(fitting * block_bytes))
    return min(fitting, options.kv_cache_bytes // block_bytes)
