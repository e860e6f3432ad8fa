"""Everything about loading a model that can be decided before its weights are read."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from runner.checkpoint.contents import Checkpoint
from runner.errors import ModelLoadError
from runner.model.backends import native_attention
from runner.model.context import context_length, wanted_context
from runner.model.memory.budgets import (
    TIGHT_SHARE,
    Budgets,
    describe_budgets,
    device_name,
    gpus_of,
    memory_budgets,
)
from runner.model.memory.cache_costs import PADDED_COPIES
from runner.model.memory.device_maps import DeviceMap, describe_map, device_of
from runner.model.memory.footprint import Footprint, measure_footprint
from runner.model.memory.forecast import LEAST_CONTEXT, CacheGoal, Forecast
from runner.model.memory.placement import Placer
from runner.model.memory.tower_room import fit_on_gpus, forecast_beside
from runner.model.precision import Precision, arithmetic_dtype, quantization_at_load
from runner.model.resources import size_text
from runner.model.rope_scaling import rope_scaling
from runner.model.vision.plan import TowerPlan, plan_tower
from runner.model.weights.packing import Packing, PackingTarget, plan_packing
from runner.options import LoadOptions

logger = logging.getLogger(__name__)

_AMPLE_TOKENS = 64_000  # a cache that is not worth another card to enlarge


@dataclass(frozen=True)
class LoadPlan:
    """Where a model will go, and in what form."""

    skeleton: Any
    precision: Precision
    packing: Packing
    forecast: Forecast
    native_cpu: bool  # whether native CPU kernels will run it
    tower: TowerPlan | None = None

    @property
    def footprint(self) -> Footprint:
        return self.forecast.footprint

    @property
    def budgets(self) -> Budgets:
        """Of the devices that it uses."""
        return self.forecast.budgets

    @property
    def device_map(self) -> DeviceMap:
        return self.forecast.device_map

    @property
    def context(self) -> int:
        """Before it is fitted to the cache."""
        return self.forecast.context

    @property
    def host_experts(self) -> list[str]:
        return self.forecast.host_experts

    @property
    def loader_map(self) -> DeviceMap:
        """The device map with `host_experts` on their layers' devices, or accelerate would offload them."""
        experts = self.host_experts
        others = {name: device for name, device in self.device_map.items() if name not in experts}
        return others | {name: device_of(others, name.rpartition(".")[0]) for name in experts}

    @property
    def offloaded(self) -> list[str]:
        """The parts that are copied to a GPU at every step."""
        if not gpus_of(self.budgets):
            return []
        off_gpus = {name for name, device in self.device_map.items() if device in ("cpu", "disk")}
        return sorted(off_gpus.difference(self.host_experts))

    @property
    def shares(self) -> dict[str, str]:
        """What each device holds, in words."""
        return describe_map(self.device_map, self.footprint)

    @property
    def fits(self) -> bool:
        """It always does, unless the device map was given."""
        return self.forecast.holds(_least_cache(self.footprint, self.context))

    def expected_context(self) -> int:
        """What sizing should find that the cache holds."""
        least = _least_cache(self.footprint, self.context).context
        is_just_enough = self.fits and not self.forecast.options.kv_cache_bytes
        return max(self.forecast.longest_context(), least if is_just_enough else 0)


def plan_load(checkpoint: Checkpoint, options: LoadOptions, reserved: Budgets | None = None) -> LoadPlan:
    """Raises ModelLoadError if it cannot fit beside a draft's `reserved` bytes, or its files lack a part."""
    offered = memory_budgets(options, reserved=reserved)
    context = context_length(checkpoint, options.max_model_len)
    load_plan = _plan_with_tower(checkpoint, options, context, offered, reserved)
    _log_unused_gpus(load_plan, options, offered, reserved or {})
    _log_host_experts(load_plan)
    _warn_of_offloading(load_plan)
    return load_plan


def _plan_with_tower(
    checkpoint: Checkpoint, options: LoadOptions, context: int, budgets: Budgets, reserved: Budgets | None
) -> LoadPlan:
    alone = _plan(checkpoint, options, context, budgets, reserved)
    tower = plan_tower(checkpoint, alone.packing.target, context, options)
    if tower is None:
        return alone
    if not gpus_of(budgets) or options.device_map:  # It cannot move a layer, only cost context.
        return replace(alone, forecast=forecast_beside(tower, alone.forecast), tower=tower)

    placer = Placer(alone.footprint, budgets, context, options)
    tower = fit_on_gpus(tower, placer, _with_filled_cards(placer, reserved))
    if tower is None:
        return alone
    beside = _plan(checkpoint, options, context, budgets, reserved, tower.size)
    if beside.precision != alone.precision:  # It has brought in an older card.
        tower = plan_tower(checkpoint, beside.packing.target, context, options)
    return replace(beside, tower=tower)


def _plan(
    checkpoint: Checkpoint,
    options: LoadOptions,
    context: int,
    budgets: Budgets,
    reserved: Budgets | None,
    tower_bytes: int = 0,
) -> LoadPlan:
    gpus = gpus_of(budgets)
    target = _packing_target(checkpoint, options, gpus)
    precision = _precision(checkpoint, target)
    packing = plan_packing(checkpoint, target)
    footprint = measure_footprint(checkpoint, packing, may_page=not _outgrows_rope(checkpoint, context))
    with_exact_cache = Placer(replace(footprint, tower_bytes=tower_bytes), budgets, context, options)
    placer = with_exact_cache
    if options.quantises_cache:
        placer = replace(placer, footprint=placer.footprint.with_quantised_cache())

    forecast: Forecast | None
    if options.device_map:
        forecast = _place_as_given(checkpoint, target, placer, options.device_map)
    elif not gpus:
        forecast = _place_on_cpu(placer)
    else:
        fewest = _fewest_gpus(placer)
        if fewest != budgets:  # Again, since an old card that is left out may have decided the precision.
            return _plan(checkpoint, options, context, fewest, reserved, tower_bytes)
        if _is_short_of_room(with_exact_cache):  # so that an 8-bit cache never gets a smaller budget
            placer = _with_filled_cards(placer, reserved)
        if footprint.experts and not placer.whole().holds(_cache_to_stay_whole(placer)):
            placer = _with_movable_experts(checkpoint, target, placer)
        forecast = _place_on_gpus(placer)
    if forecast is None:
        raise _too_large(placer, precision)
    return LoadPlan(checkpoint.skeleton, precision, packing, forecast, native_cpu=not gpus and target.native)


def _packing_target(checkpoint: Checkpoint, options: LoadOptions, gpus: list[int]) -> PackingTarget:
    model_type = checkpoint.skeleton.config.model_type
    arithmetic = arithmetic_dtype(
        _wanted_dtype(checkpoint, options), checkpoint.stated_dtype, gpus, model_type
    )
    if gpus:
        native = options.native_kernels != "off"
    else:
        native = arithmetic == torch.float32 and native_attention("cpu", options) is not None
    return PackingTarget(
        arithmetic,
        quantization_at_load(options.quantization, checkpoint.scheme.name),
        device="cuda" if gpus else "cpu",
        native=native,
        on_disk=tuple(name for name, device in (options.device_map or {}).items() if device == "disk"),
    )


def _wanted_dtype(checkpoint: Checkpoint, options: LoadOptions) -> str:
    """An encoder keeps its float32 on a card too: it is small, and its vectors meet stored ones."""
    keeps_float32 = checkpoint.is_encoder and checkpoint.stated_dtype in (None, torch.float32)
    return "float32" if keeps_float32 and options.dtype == "auto" else options.dtype


def _precision(checkpoint: Checkpoint, target: PackingTarget) -> Precision:
    if checkpoint.scheme.name == "none":
        return Precision(target.arithmetic, target.quantization)
    return Precision(target.arithmetic, checkpoint.scheme.name, is_stored_quantised=True)


def _outgrows_rope(checkpoint: Checkpoint, context: int) -> bool:
    """Past its trained length, dynamic RoPE needs padded batches."""
    scaling = rope_scaling(checkpoint.skeleton.config.get_text_config())
    return scaling is not None and scaling.dynamic and context > scaling.switch


def _least_cache(footprint: Footprint, context: int) -> CacheGoal:
    """A padded step's copies are left out: they are a guess at the worst, and offloading is slow for sure."""
    least = LEAST_CONTEXT if footprint.is_paged else LEAST_CONTEXT // PADDED_COPIES
    return CacheGoal(min(context, least), has_margin=False)


def _place_on_cpu(placer: Placer) -> Forecast | None:
    forecast = placer.forecast({"": "cpu"})
    return forecast if _least_bytes(forecast) <= placer.budgets["cpu"] else None


def _fewest_gpus(placer: Placer) -> Budgets:
    options = placer.options
    are_all_named = isinstance(options.max_memory, Mapping) and bool(options.max_memory)
    at_least = len(gpus_of(placer.budgets)) if are_all_named else options.pipeline_parallel_size
    ample = CacheGoal(placer.context, tokens=min(_AMPLE_TOKENS, options.max_num_seqs * placer.context))
    return placer.fewest_gpus(ample, at_least)


def _place_as_given(
    checkpoint: Checkpoint, target: PackingTarget, placer: Placer, device_map: DeviceMap
) -> Forecast:
    """Experts with an entry of their own for the CPU are computed there."""
    if gpus_of(placer.budgets) and any(device_map.get(name) == "cpu" for name in placer.footprint.experts):
        placer = _with_movable_experts(checkpoint, target, placer)
    return placer.forecast(device_map)


def _is_short_of_room(placer: Placer) -> bool:
    """A model's own cache is only estimated, so it keeps the cards' slack until weights would leave them."""
    goal = _wanted_cache(placer) if placer.footprint.is_paged else _cache_to_stay_whole(placer)
    return not placer.whole().holds(goal)


def _with_filled_cards(placer: Placer, reserved: Budgets | None) -> Placer:
    """Budgets that the operator has set stay as they are."""
    if placer.options.max_memory:
        return placer
    filled = memory_budgets(placer.options, TIGHT_SHARE, reserved)
    return replace(placer, budgets={device: filled[device] for device in placer.budgets})


def _wanted_cache(placer: Placer) -> CacheGoal:
    return CacheGoal(wanted_context(placer.context, placer.options.max_model_len))


def _cache_to_stay_whole(placer: Placer) -> CacheGoal:
    if placer.footprint.experts and placer.options.max_model_len:
        return CacheGoal(placer.context)
    return _least_cache(placer.footprint, placer.context)


def _with_movable_experts(checkpoint: Checkpoint, target: PackingTarget, placer: Placer) -> Placer:
    """Without the CPU's kernels none can move, since torch would take longer than copying them does."""
    if native_attention("cpu", placer.options) is None:
        return placer
    on_cpu = plan_packing(checkpoint, replace(target, device="cpu", arithmetic=torch.float32))
    return replace(placer, footprint=placer.footprint.with_host_experts(on_cpu))


def _place_on_gpus(placer: Placer) -> Forecast | None:
    """Experts leave the GPUs before whole layers do."""
    placed = placer.with_host_experts(_wanted_cache(placer))
    least = _least_cache(placer.footprint, placer.context)
    if placed.holds(least):
        return placed
    return placer.with_offloaded_layers(least._replace(has_margin=True))


def _least_bytes(forecast: Forecast) -> int:
    cache = forecast.cache_room(_least_cache(forecast.footprint, forecast.context))
    return forecast.footprint.weight_bytes + sum(cache.values())


def _too_large(placer: Placer, precision: Precision) -> ModelLoadError:
    needed, weights = _least_bytes(placer.forecast({"": "cpu"})), placer.footprint.weight_bytes
    return ModelLoadError(
        f"the model needs {size_text(needed)} ({size_text(weights)} of weights, and a cache of "
        f"{size_text(needed - weights)}) but the budget is {describe_budgets(placer.budgets)}; "
        f"raise MAX_MEMORY, or {precision.how_to_shrink}"
    )


def _log_unused_gpus(load_plan: LoadPlan, options: LoadOptions, offered: Budgets, reserved: Budgets) -> None:
    used = gpus_of(load_plan.budgets)
    idle = [gpu for gpu in gpus_of(offered) if gpu not in used and gpu not in reserved]
    if idle:
        logger.info(
            "Leaving %s idle. For a larger cache set PIPELINE_PARALLEL_SIZE=%d; for more speed run another "
            "worker there, with CUDA_VISIBLE_DEVICES",
            " and ".join(map(device_name, idle)),
            len(gpus_of(offered)),
        )
    if options.pipeline_parallel_size > max(1, len(used)):
        logger.warning(
            "PIPELINE_PARALLEL_SIZE is %d, but %d GPUs can be used", options.pipeline_parallel_size, len(used)
        )


def _log_host_experts(load_plan: LoadPlan) -> None:
    sizes = [load_plan.footprint.host_experts[name] for name in load_plan.host_experts]
    if not sizes:
        return
    cure = "A lower MAX_MODEL_LEN"
    if load_plan.footprint.is_paged and not load_plan.forecast.options.quantises_cache:
        cure += " or KV_CACHE_DTYPE=int8"
    logger.info(
        "Leaving %d layers' experts (%s) in host memory, for a context of about %s tokens. "
        "%s keeps more on the GPUs, which is faster",
        len(sizes),
        size_text(sum(sizes)),
        f"{load_plan.expected_context():,}",
        cure,
    )


def _warn_of_offloading(load_plan: LoadPlan) -> None:
    if load_plan.offloaded:
        logger.warning(
            "%d of the model's parts stay off the GPUs and are copied over at every step, which is many "
            "times slower; give it more GPU memory, or %s",
            len(load_plan.offloaded),
            load_plan.precision.how_to_shrink,
        )
