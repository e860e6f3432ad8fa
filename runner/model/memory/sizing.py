"""Sizes the cache from the memory that the weights have left."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from runner.engine.layout import CacheLayout
from runner.errors import ModelLoadError
from runner.model.backends import PaddedBackend, PagedBackend
from runner.model.memory.budgets import gpus_of
from runner.model.memory.cache_costs import FEWEST_STATES, CacheCosts, DeviceBytes, most_states
from runner.model.memory.plan import LoadPlan
from runner.model.resources import size_text
from runner.model.step_limits import StepLimits
from runner.options import LoadOptions

logger = logging.getLogger(__name__)

# Past what the running sequences can fill, a cache only keeps old prefixes; this many tokens are plenty.
_PREFIX_TOKENS = 65_536
_MORE_ROOM = "raise KV_CACHE_BYTES if it is set, or else MAX_MEMORY or GPU_MEMORY_UTILIZATION"


def cache_costs(backend: PagedBackend | PaddedBackend, load_plan: LoadPlan) -> CacheCosts:
    if isinstance(backend, PagedBackend):
        return CacheCosts.paged(backend.layers, backend.groups)
    return CacheCosts.padded(load_plan.footprint.own_cache_bytes, gpus_of(load_plan.budgets))


def cache_layout(
    costs: CacheCosts, rooms: DeviceBytes, context: int, limits: StepLimits, options: LoadOptions
) -> CacheLayout:
    """The largest cache that fits. Recurrent states come first, and blocks get the rest."""
    slots = _count_states(rooms, costs, limits.sequences, options) if costs.state_bytes else 0
    rooms = {device: room - slots * costs.state_bytes.get(device, 0) for device, room in rooms.items()}
    if options.kv_cache_bytes:
        for_blocks = options.kv_cache_bytes - slots * sum(costs.state_bytes.values())
        options = replace(options, kv_cache_bytes=max(1, for_blocks))

    groups = len(costs.windows)
    most_tokens = (limits.sequences * context + _PREFIX_TOKENS) * groups
    if costs.token_bytes:
        blocks = count_blocks(rooms, costs.token_bytes, most_tokens, options)
    else:  # A model without attention has blocks all the same, which hold nothing.
        blocks = most_tokens // options.block_size
    layout = CacheLayout(blocks, options.block_size, costs.windows, slots, limits.tokens)
    if not layout.longest(context):
        raise ModelLoadError(
            f"the cache has no room for a block of each of its {groups} groups; {_MORE_ROOM}"
        )
    return layout


def _count_states(rooms: DeviceBytes, costs: CacheCosts, sequences: int, options: LoadOptions) -> int:
    """They leave half of the cache to the blocks."""
    slot_bytes = sum(costs.state_bytes.values())
    fitting = min(rooms[device] // size for device, size in costs.state_bytes.items())
    if options.kv_cache_bytes:
        fitting = min(fitting, options.kv_cache_bytes // slot_bytes)
    if fitting < FEWEST_STATES:
        need = size_text(FEWEST_STATES * slot_bytes)
        raise ModelLoadError(
            f"the cache has no room for the {need} of one sequence's recurrent states; {_MORE_ROOM}"
        )
    allowed = fitting // 2 if costs.token_bytes else fitting
    return max(FEWEST_STATES, min(allowed, most_states(sequences)))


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
