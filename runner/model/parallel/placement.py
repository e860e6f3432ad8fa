"""Gives a rank its device, and its part of the machine's threads and memory."""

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
from runner.model.memory.placement import fits_on_gpus
from runner.model.memory.plan import LoadPlan, plan_load
from runner.model.parallel.launch import Seat
from runner.model.parallel.shares import Share, take_share
from runner.model.resources import cpu_limit, size_text
from runner.options import LoadOptions

_LEAST_TOKENS = 2048  # of cache


def rank_options(options: LoadOptions, seat: Seat) -> LoadOptions:
    """Those that load its share as a model of its own. Raises ModelLoadError if it has no device."""
    if options.device_map:
        raise ModelLoadError("device_map places the model")
    own = replace(
        options,
        tensor_parallel_size=1,
        pipeline_parallel_size=1,
        threads=options.threads or max(1, default_threads() // seat.local_size),
        kv_cache_bytes=options.kv_cache_bytes and -(-options.kv_cache_bytes // seat.size),
    )
    # Not from the budgets: asking a card for its free memory takes hundreds of megabytes of it.
    named = options.max_memory if isinstance(options.max_memory, Mapping) else None
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    if usable := [gpu for gpu in gpus if not named or named.get(gpu)]:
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
) -> tuple[LoadOptions, Share, LoadPlan, DraftPlan | None]:
    """Rank 0's options, share and plan. It needs the most room, since it also holds the draft model."""
    own = rank_options(options, seat)
    share = take_share(open_checkpoint(model, own, find), 0, seat.size)
    draft = plan_draft(share.checkpoint, replace(own, threads=options.threads), find)  # which runs alone
    return own, share, plan_share(share, own, seat.size, draft.memory if draft else None), draft


def plan_share(share: Share, options: LoadOptions, size: int, reserved: Budgets | None = None) -> LoadPlan:
    """Raises ModelLoadError unless all of it fits on its device, beside a draft's `reserved` bytes."""
    load_plan = plan_load(share.checkpoint, options, reserved)
    tokens = min(load_plan.context, _LEAST_TOKENS) // size  # A footprint counts every rank's heads.
    if not gpus_of(load_plan.budgets) or fits_on_gpus(load_plan.footprint, load_plan.budgets, tokens):
        return load_plan
    if not (options.max_memory or options.gpu_memory_utilization):
        return plan_share(share, replace(options, gpu_memory_utilization=TIGHT_SHARE), size, reserved)
    raise ModelLoadError(
        f"a share of {size_text(load_plan.footprint.weight_bytes)} and its cache do not fit in "
        f"{describe_budgets(load_plan.budgets)}"
    )
