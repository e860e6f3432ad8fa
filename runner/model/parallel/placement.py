"""Gives a rank its device, and its part of the machine's threads and memory."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import torch

from runner.checkpoint.contents import open_checkpoint
from runner.checkpoint.hub.download import resolve_model
from runner.errors import ModelLoadError
from runner.model.draft import DraftPlan, plan_draft
from runner.model.local import default_threads
from runner.model.memory.budgets import TIGHT_SHARE, Budgets, describe_budgets, gpus_of, memory_budgets
from runner.model.memory.plan import LoadPlan, plan_load
from runner.model.parallel.launch import Seat
from runner.model.parallel.shards import Shard, take_shard
from runner.model.resources import cpu_limit, size_text
from runner.options import LoadOptions


def rank_options(options: LoadOptions, seat: Seat) -> LoadOptions:
    """The options that load a rank's shard as a model of its own. Raises ModelLoadError without a device."""
    if options.device_map:
        raise ModelLoadError("device_map places the model")
    if options.lora_modules or options.enable_lora:
        raise ModelLoadError("ranks take no LORA_MODULES or ENABLE_LORA; they take one adapter as MODEL_ID")
    threads = options.threads or max(1, default_threads() // seat.local_size)
    own = replace(options, tensor_parallel_size=1, pipeline_parallel_size=1, threads=threads)
    if options.kv_cache_bytes:
        own = replace(own, kv_cache_bytes=math.ceil(options.kv_cache_bytes / seat.size))
    usable = _usable_gpus(options)
    if usable:
        if len(usable) < seat.local_size:
            raise ModelLoadError(f"{seat.local_size} ranks need a GPU each, and {len(usable)} can be used")
        return replace(own, device_map={"": usable[seat.local_rank]})
    if not options.threads and cpu_limit() < seat.local_size:
        raise ModelLoadError(f"{seat.local_size} ranks need a processor each, and {cpu_limit()} can be used")
    return replace(own, max_memory={"cpu": memory_budgets(options)["cpu"] // seat.local_size})


def plan_first_rank(
    model: str | Path,
    options: LoadOptions,
    seat: Seat,
    find: Callable[[str | Path, LoadOptions], Path] = resolve_model,
) -> tuple[LoadOptions, Shard, LoadPlan, DraftPlan | None]:
    """Rank 0's options, shard and plan. It needs the most room, since it also holds the draft model."""
    own = rank_options(options, seat)
    shard = take_shard(open_checkpoint(model, own, find), 0, seat.size)
    draft_options = replace(own, threads=options.threads)  # It runs while the other ranks wait.
    draft = plan_draft(shard.checkpoint, draft_options, find)
    load_plan = plan_shard(shard, own, seat.size, reserved=draft.memory if draft else None)
    return own, shard, load_plan, draft


def plan_shard(shard: Shard, options: LoadOptions, size: int, reserved: Budgets | None = None) -> LoadPlan:
    """Raises ModelLoadError unless all of it fits on its device, beside a draft's `reserved` bytes."""
    load_plan = plan_load(shard.checkpoint, options, reserved)
    if shard.splits_cache:
        footprint = load_plan.footprint.with_kv_heads_split(size)
        load_plan = replace(load_plan, forecast=replace(load_plan.forecast, footprint=footprint))
    if not gpus_of(load_plan.budgets) or load_plan.fits:
        return load_plan
    if not (options.max_memory or options.gpu_memory_utilization):
        return plan_shard(shard, replace(options, gpu_memory_utilization=TIGHT_SHARE), size, reserved)
    raise ModelLoadError(
        f"a shard of {size_text(load_plan.footprint.weight_bytes)} and its cache do not fit in "
        f"{describe_budgets(load_plan.budgets)}"
    )


def _usable_gpus(options: LoadOptions) -> list[int]:
    """Not from the budgets: asking a card for its free memory takes hundreds of megabytes of it."""
    if not torch.cuda.is_available():
        return []
    gpus = range(torch.cuda.device_count())
    if isinstance(options.max_memory, Mapping) and options.max_memory:
        return [gpu for gpu in gpus if options.max_memory.get(gpu)]
    return list(gpus)
