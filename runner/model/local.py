"""Loads a model, or one rank's shard of it, in this process: places it, tunes it and sizes its cache."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from runner.checkpoint.contents import Checkpoint, open_checkpoint
from runner.checkpoint.hub.download import resolve_model
from runner.engine.layout import CacheLayout
from runner.kernels.top_filter import TRITON_TOP_FILTER, reference_top_filter
from runner.model.backends import PagedBackend, choose_top_filter
from runner.model.cache_dtype import Measure
from runner.model.draft import DraftPlan, plan_draft
from runner.model.encoder.loading import serve_encoder
from runner.model.graphs.buckets import Buckets, GraphLimits
from runner.model.graphs.executor import GraphExecutor
from runner.model.graphs.recording import GRAPHS, graph_limits
from runner.model.host_experts.meter import HostExpertsMeter
from runner.model.host_experts.tuning import host_kernel_names, tune_host_experts
from runner.model.interface import Executor, ServedModel
from runner.model.layers.host_experts import most_cpu_tokens
from runner.model.layers.packer import Packer
from runner.model.lora.loading import LoraLoading
from runner.model.memory.budgets import describe_budgets
from runner.model.memory.forecast import cpu_room
from runner.model.memory.plan import LoadPlan, plan_load
from runner.model.memory.rehearsal import GpuAccount, cache_rooms, largest_plan, most_cached
from runner.model.memory.sizing import cache_costs, cache_layout
from runner.model.probe import Probe
from runner.model.resources import cpu_limit, size_text
from runner.model.rope import RopeGroups, steer_rope
from runner.model.step_limits import StepLimits, step_limits
from runner.model.tasks import with_tasks
from runner.model.tower_loading import TowerLoading
from runner.model.tuning import TunedModel, take_probe, tune
from runner.model.weights.network import load_network
from runner.options import LoadOptions
from runner.params import advised_sampling
from runner.status import ModelInfo

logger = logging.getLogger(__name__)

# Before we change it: the physical cores, or OMP_NUM_THREADS.
_TORCH_THREADS = torch.get_num_threads()


class Peers:
    """The ranks that hold the rest of a split model. A whole model has none, so here is nothing."""

    is_first = True  # Only that rank holds a vision tower.

    def meet(self, model: Any, make_probe: Callable[[], Probe]) -> None:
        """The weights have been read, and the model is still untouched."""

    def together(self) -> AbstractContextManager[None]:
        """Inside the block, a pass is that of the whole model."""
        return nullcontext()

    def mean(self, measure: Measure) -> list[float]:
        """Run `measure`, which may run the whole model, and average each of its figures over the ranks."""
        return measure()

    def settle(
        self, tuned: TunedModel, layout: CacheLayout, graphs: GraphLimits | None
    ) -> tuple[TunedModel, CacheLayout, GraphLimits | None]:
        """What all can do, given what this one can."""
        return tuned, layout, graphs

    def join(self, executor: Executor) -> Executor:
        return executor


def default_threads() -> int:
    return min(_TORCH_THREADS, cpu_limit())


def load_whole(model: str | Path, options: LoadOptions) -> ServedModel:
    checkpoint, load_plan, draft = plan_whole(model, options)
    served = load_planned(model, checkpoint, load_plan, options, Peers())
    return with_draft(served, draft) if draft else served


def plan_whole(
    model: str | Path, options: LoadOptions, find: Callable[[str | Path, LoadOptions], Path] = resolve_model
) -> tuple[Checkpoint, LoadPlan, DraftPlan | None]:
    """The plan without ranks, which leaves room for the draft model."""
    checkpoint = open_checkpoint(model, options, find)
    draft = plan_draft(checkpoint, options, find)
    return checkpoint, plan_load(checkpoint, options, draft.memory if draft else None), draft


def load_planned(
    model: str | Path, checkpoint: Checkpoint, load_plan: LoadPlan, options: LoadOptions, peers: Peers
) -> ServedModel:
    """Read the weights of a model, or of one rank's shard of it, and make it ready."""
    threads = options.threads or default_threads()
    torch.set_num_threads(threads)
    logger.info("Memory budget: %s; %d threads", describe_budgets(load_plan.budgets), threads)
    account = GpuAccount(load_plan.budgets)
    network = load_network(checkpoint, load_plan.packing, load_plan.loader_map, load_plan.host_experts)
    if checkpoint.is_encoder:
        encoder = serve_encoder(model, network, checkpoint, load_plan, options, threads)
        _log_summary(encoder.info, load_plan.context, options)
        return with_tasks(encoder, checkpoint, options)
    exact_products = Packer(load_plan.precision.arithmetic, native=load_plan.native_cpu).exact
    vision = TowerLoading(load_plan, options, reads_tower=peers.is_first)
    lora = LoraLoading(network, checkpoint, options) if checkpoint.lora_room else None
    with exact_products():
        peers.meet(network, partial(take_probe, network, load_plan, options))
        with peers.together():
            vision.take_probe(network)
        tuned = tune(network, load_plan, options, threads, peers.mean)
    tuned = lora.attach(tuned) if lora else tuned
    rope = steer_rope(network, load_plan.context)
    top_filter = choose_top_filter(account.gpus, tuned.probe.vocab_size, options)

    limits = step_limits(options, on_gpu=bool(account.gpus))
    expert_times = tune_host_experts(network, load_plan.precision.arithmetic, limits)
    layout, graphs = _fit_cache(tuned, load_plan, options, limits, account, vision)
    tuned, layout, graphs = peers.settle(tuned, layout, graphs)
    with exact_products():
        vision.check(tuned)
    sequences = min(limits.sequences, layout.seats or limits.sequences)
    context = layout.longest(load_plan.context)
    executor = tuned.executor(layout, Buckets(graphs, sequences, context) if graphs else None)
    if expert_times:
        executor.meter = HostExpertsMeter(executor.meter, expert_times, limits.tokens)

    kernels = [*tuned.kernels, *host_kernel_names(expert_times, limits)]
    if top_filter is not reference_top_filter:
        kernels.append(TRITON_TOP_FILTER)
    if isinstance(executor, GraphExecutor):
        kernels.append(GRAPHS)
    info = ModelInfo(
        model_id=str(model),
        dtype=str(load_plan.precision.arithmetic).removeprefix("torch."),
        quantization=load_plan.precision.quantization,
        device_map=load_plan.shares,
        kernels=tuple(kernels),
        paged=isinstance(tuned.backend, PagedBackend),
        vocab_size=tuned.probe.vocab_size,
        weight_bytes=tuned.weight_bytes + vision.weight_bytes,
        cache_bytes=cache_costs(tuned.backend, load_plan).sizes(layout).total(),
        cache_tokens=layout.tokens(context),
        kv_cache_dtype="int8" if tuned.has_quantised_cache else "auto",
        block_size=options.block_size,
        max_model_len=context,
        max_num_seqs=sequences,
        max_num_batched_tokens=limits.tokens,
        sampling_defaults=advised_sampling(checkpoint.generation),
        vision=vision.tower is not None,
    )
    _log_summary(info, load_plan.context, options)

    executor = peers.join(executor)
    rope_switch = None
    if rope is not None and context > rope.scaling.switch:
        executor = RopeGroups(executor, rope)
        rope_switch = None if rope.scaling.dynamic else rope.scaling.switch
    served = ServedModel(
        executor,
        checkpoint.tokenizer,
        info,
        layout,
        checkpoint.eos_token_ids,
        checkpoint.files,
        rope_switch,
        top_filter,
        tower=vision.tower,
        lora=tuned.lora,
    )
    return with_tasks(served, checkpoint, options)


def with_draft(served: ServedModel, plan: DraftPlan) -> ServedModel:
    if served.can_rewind:
        logger.info("Loading the draft model %s", plan.model)
        draft = load_whole(plan.model, plan.options)
        if draft.can_rewind:
            return replace(served, draft=draft, info=replace(served.info, draft_model=str(plan.model)))
        draft.executor.close()
    logger.warning("Serving without DRAFT_MODEL: both models must be paged, and have no recurrent layers")
    return served


def _fit_cache(
    tuned: TunedModel,
    load_plan: LoadPlan,
    options: LoadOptions,
    limits: StepLimits,
    account: GpuAccount,
    vision: TowerLoading,
) -> tuple[CacheLayout, GraphLimits | None]:
    """The largest cache that fits beside the graphs and the tower, and which steps the graphs replay."""
    if load_plan.tower is not None:  # An image that cannot be cut may overfill a step.
        limits = replace(limits, tokens=max(limits.tokens, load_plan.tower.indivisible_tokens))
    gpu_rooms, graphs = _rehearse(tuned, load_plan, limits, account) if account.gpus else ({}, None)
    weight_bytes = tuned.weight_bytes
    costs = cache_costs(tuned.backend, load_plan)

    def layout_without(tower_bytes: int) -> CacheLayout:
        if gpu_rooms:
            rooms = cpu_room(load_plan.budgets, weight_bytes, options) | gpu_rooms
            rooms[vision.device] -= tower_bytes
        else:
            rooms = cpu_room(load_plan.budgets, weight_bytes + tower_bytes, options)
        return cache_layout(costs, rooms, load_plan.context, limits, options)

    return vision.load(tuned, layout_without), graphs


def _rehearse(
    tuned: TunedModel, load_plan: LoadPlan, limits: StepLimits, account: GpuAccount
) -> tuple[dict[torch.device, int], GraphLimits | None]:
    """What each GPU has left beside the largest step and the graphs, and which steps those replay."""
    backend, context = tuned.backend, load_plan.context
    small = backend.probe_layout(tuned.probe)
    graphs = None
    if isinstance(backend, PagedBackend):
        costs = backend.groups.token_bytes
        if costs:  # A model with recurrent layers alone caches nothing for a token.
            context = min(context, most_cached(costs))
        plan = largest_plan(limits, context, small)
        if backend.uses_triton:
            eager = backend.executor(tuned.model, small, tuned.threads)
            step_tokens = min(limits.tokens, most_cpu_tokens(tuned.model))  # No graph copies experts.
            graphs = graph_limits(eager, step_tokens, context, account.rooms())
            del eager  # or its cache would count as held
    else:
        plan = largest_plan(limits, min(context, limits.tokens), small, resumes=False)
    # All graphs share the memory of the largest, so those alone are recorded here.
    sample = tuned.executor(small, Buckets(graphs, limits.sequences, context).largest() if graphs else None)
    rooms = cache_rooms(sample, plan, account)
    if isinstance(backend, PagedBackend):  # The sample's cache makes way for the real one.
        for device, size in cache_costs(backend, load_plan).sizes(small).items():
            if device in rooms:
                rooms[device] += size
    return rooms, sample.buckets.limits if isinstance(sample, GraphExecutor) else None


def _log_summary(info: ModelInfo, wanted_context: int, options: LoadOptions) -> None:
    logger.info("Device map: %s", "; ".join(f"{device}: {part}" for device, part in info.device_map.items()))
    form = "" if info.quantization == "none" else f" ({info.quantization})"
    logger.info("Weights: %s%s; arithmetic in %s", size_text(info.weight_bytes), form, info.dtype)
    logger.info("Kernels: %s", ", ".join(info.kernels))
    if info.cache_tokens:
        form = "" if info.kv_cache_dtype == "auto" else f" ({info.kv_cache_dtype})"
        logger.info("Cache: %s tokens in %s%s", f"{info.cache_tokens:,}", size_text(info.cache_bytes), form)
    if info.max_model_len < wanted_context:
        can_shrink = info.paged and not options.quantises_cache
        cure = "; KV_CACHE_DTYPE=int8 makes room for more" if can_shrink else ""
        logger.info(
            "Context: %d tokens, all that the cache holds, not %d%s", info.max_model_len, wanted_context, cure
        )
