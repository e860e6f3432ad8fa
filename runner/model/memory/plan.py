"""Everything about loading a model that can be decided before its weights are read."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from runner.checkpoint.contents import Checkpoint
from runner.checkpoint.pooling.encoders import reserved_positions
from runner.model.backends import native_attention
from runner.model.memory.budgets import TIGHT_SHARE, Budgets, Device, device_name, gpus_of, memory_budgets
from runner.model.memory.footprint import Footprint, measure_footprint
from runner.model.memory.placement import fewest_gpus, fits_on_gpus, plan_device_map
from runner.model.precision import Precision, arithmetic_dtype, quantization_at_load
from runner.model.rope import stretched_context
from runner.model.vision.plan import TowerPlan, plan_tower
from runner.model.vision.room import has_room_on_gpus
from runner.model.weights.packing import Packing, PackingTarget, plan_packing
from runner.options import LoadOptions

logger = logging.getLogger(__name__)

_CONTEXT_NAMES = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "context_length")
_USUAL_CONTEXT = 2048  # for models that state none; also the least cache that a plan leaves room for
_AMPLE_TOKENS = 64_000  # a cache that is not worth another card to enlarge


@dataclass(frozen=True)
class LoadPlan:
    """Where a model will go, and in what form."""

    skeleton: Any
    precision: Precision
    packing: Packing
    footprint: Footprint
    budgets: Budgets  # of the devices that it uses
    device_map: Mapping[str, Device]
    context: int  # before it is fitted to the cache
    native_cpu: bool  # whether native CPU kernels will run it
    tower: TowerPlan | None = None


def plan_load(checkpoint: Checkpoint, options: LoadOptions, reserved: Budgets | None = None) -> LoadPlan:
    """Raises ModelLoadError if it cannot fit beside a draft's `reserved` bytes, or its files lack a part."""
    offered = memory_budgets(options, reserved=reserved)
    load_plan = _plan_with_tower(checkpoint, options, offered, reserved)
    if idle := [gpu for gpu in gpus_of(offered) if gpu not in {*load_plan.budgets, *(reserved or ())}]:
        logger.info(
            "Leaving %s idle. For a larger cache set PIPELINE_PARALLEL_SIZE=%d; for more speed run another "
            "worker there, with CUDA_VISIBLE_DEVICES",
            " and ".join(map(device_name, idle)),
            len(gpus_of(offered)),
        )
    if options.pipeline_parallel_size > max(1, used := len(gpus_of(load_plan.budgets))):
        logger.warning(
            "PIPELINE_PARALLEL_SIZE is %d, but %d GPUs can be used", options.pipeline_parallel_size, used
        )
    offloaded = [name for name, device in load_plan.device_map.items() if device in ("cpu", "disk")]
    if offloaded and used:
        logger.warning(
            "%d of the model's parts stay off the GPUs and are copied over at every step, which is many "
            "times slower; give it more GPU memory, or %s",
            len(offloaded),
            load_plan.precision.how_to_shrink,
        )
    return load_plan


def _plan_with_tower(
    checkpoint: Checkpoint, options: LoadOptions, budgets: Budgets, reserved: Budgets | None
) -> LoadPlan:
    alone = _plan(checkpoint, options, budgets, reserved)
    tower = plan_tower(checkpoint, alone.packing.target, alone.context, options)
    if tower is None or not gpus_of(budgets) or options.device_map:
        return replace(alone, tower=tower)  # It cannot move a layer. The cache is sized around it later.
    if not has_room_on_gpus(tower, alone.footprint, budgets, options):
        return alone
    beside = _plan(checkpoint, options, budgets, reserved, tower.size)
    if beside.precision != alone.precision:  # It has brought in an older card.
        tower = plan_tower(checkpoint, beside.packing.target, beside.context, options)
    return replace(beside, tower=tower)


def _plan(
    checkpoint: Checkpoint,
    options: LoadOptions,
    budgets: Budgets,
    reserved: Budgets | None,
    tower_bytes: int = 0,
) -> LoadPlan:
    skeleton, config, stored = checkpoint.skeleton, checkpoint.skeleton.config, checkpoint.scheme.name
    gpus = gpus_of(budgets)
    arithmetic = arithmetic_dtype(
        _wanted_dtype(checkpoint, options), checkpoint.stated_dtype, gpus, config.model_type
    )
    native_cpu = not gpus and arithmetic == torch.float32 and native_attention("cpu", options) is not None
    target = PackingTarget(
        arithmetic,
        quantization_at_load(options.quantization, stored),
        device="cuda" if gpus else "cpu",
        native=options.native_kernels != "off" if gpus else native_cpu,
        on_disk=tuple(name for name, device in (options.device_map or {}).items() if device == "disk"),
    )
    precision = Precision(arithmetic, target.quantization)
    if stored != "none":
        precision = Precision(arithmetic, stored, is_stored_quantised=True)
    packing = plan_packing(checkpoint, target)
    cache_dtype = torch.int8 if options.quantises_cache else arithmetic
    footprint = measure_footprint(skeleton, packing.sizes, arithmetic, cache_dtype)
    footprint = replace(footprint, tower_bytes=tower_bytes)
    context = _context(checkpoint, options.max_model_len)

    least = min(context, _USUAL_CONTEXT)
    ample = max(context, min(_AMPLE_TOKENS, options.max_num_seqs * context))
    if options.kv_cache_bytes:
        least = ample = options.kv_cache_bytes // (footprint.token_bytes * len(footprint.layers))
    if gpus and not options.device_map:
        is_named = isinstance(options.max_memory, Mapping) and options.max_memory
        fewest = fewest_gpus(
            footprint, budgets, ample, len(gpus) if is_named else options.pipeline_parallel_size
        )
        if fewest != budgets:  # Again, since an old card that is left out may have decided the precision.
            return _plan(checkpoint, options, fewest, reserved, tower_bytes)
        if not options.max_memory and not fits_on_gpus(footprint, budgets, least):
            budgets = memory_budgets(options, TIGHT_SHARE, reserved)
    device_map = options.device_map or plan_device_map(footprint, budgets, least, precision.how_to_shrink)
    return LoadPlan(skeleton, precision, packing, footprint, budgets, device_map, context, native_cpu)


def _wanted_dtype(checkpoint: Checkpoint, options: LoadOptions) -> str:
    """An encoder keeps its float32 on a card too: it is small, and its vectors meet stored ones."""
    keeps_float32 = checkpoint.is_encoder and checkpoint.stated_dtype in (None, torch.float32)
    return "float32" if keeps_float32 and options.dtype == "auto" else options.dtype


def _context(checkpoint: Checkpoint, requested: int | None) -> int:
    config = checkpoint.skeleton.config.get_text_config()
    context = _context_length(config, requested)
    if checkpoint.pooler is None or checkpoint.generates:
        return context
    reserved = reserved_positions(checkpoint.skeleton)
    if reserved:
        context = min(context, config.max_position_embeddings - reserved)
    return min(context, requested or checkpoint.pooler.text.max_length)


def _context_length(config: Any, requested: int | None) -> int:
    stated = next((value for name in _CONTEXT_NAMES if (value := getattr(config, name, None))), 0)
    if stated <= 0:
        return requested or _USUAL_CONTEXT
    limit = max(int(stated), stretched_context(config))
    if requested and requested > limit:
        logger.info("Context: %d tokens, the model's limit, not the %d asked for", limit, requested)
    return min(requested or int(stated), limit)
