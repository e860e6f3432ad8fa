"""Load a model: find it, place it, probe it, tune it, and size its cache."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from runner.checkpoint.contents import Checkpoint, open_checkpoint
from runner.checkpoint.hub.download import resolve_model
from runner.checkpoint.pretrained import quiet_libraries
from runner.engine.cache.layout import CacheLayout
from runner.kernels.cut import TRITON_CUT, reference_cut
from runner.kernels.timing import is_gathering, seconds
from runner.model.backends import PaddedBackend, PagedBackend, backend_fault, choose_backend, choose_cut
from runner.model.draft import DraftPlan, plan_draft
from runner.model.interface import Executor, ServedModel
from runner.model.layers.packer import Packer
from runner.model.memory.budgets import describe_budgets, gpus_of
from runner.model.memory.placement import describe_map
from runner.model.memory.plan import LoadPlan, plan_load
from runner.model.memory.sizing import (
    StepLimits,
    cache_bytes,
    cache_layout,
    cpu_room,
    gpu_rooms,
    largest_plan,
    most_cached,
    step_limits,
    token_bytes,
)
from runner.model.paged.graphs import GRAPHS, GraphExecutor, replay_seconds, with_graphs
from runner.model.probe import Probe, tolerance_for
from runner.model.resources import cpu_limit, size_text
from runner.model.rope import RopeGroups, rope_scaling
from runner.model.swaps.cpu import tune_for_cpu
from runner.model.swaps.tuner import Tuner
from runner.model.weights.network import load_network, resident_bytes
from runner.options import LoadOptions
from runner.params import advised_sampling
from runner.status import ModelInfo

logger = logging.getLogger(__name__)

# Before we change it: the physical cores, or OMP_NUM_THREADS.
_TORCH_THREADS = torch.get_num_threads()


@dataclass(frozen=True)
class Probed:
    """A model, the path that it passed the probe on, and the names of the kernels there."""

    model: Any
    probe: Probe
    backend: PagedBackend | PaddedBackend
    kernels: list[str]
    threads: int

    def executor(self, layout: CacheLayout, sequences: int, context: int, *, graphs: bool) -> Executor:
        backend = self.backend
        if graphs and isinstance(backend, PagedBackend) and backend.uses_triton:
            eager = backend.executor(self.model, layout, self.threads)
            return with_graphs(eager, self.probe, sequences, context)
        return backend.executor(self.model, layout, self.threads)


class Peers:
    """The ranks that hold the rest of a split model. A whole model has none, so here is nothing."""

    def meet(self, model: Any, make_probe: Callable[[], Probe]) -> None:
        """The weights have been read, and the model is still untouched."""

    def settle(self, probed: Probed, layout: CacheLayout, graphs: bool) -> tuple[Probed, CacheLayout, bool]:
        """What all can do, given what this one can."""
        return probed, layout, graphs

    def join(self, executor: Executor) -> Executor:
        return executor


def default_threads() -> int:
    return min(_TORCH_THREADS, cpu_limit())


def load_model(model: str | Path, options: LoadOptions) -> ServedModel:
    """Make `model`, a hub id or a folder, ready for steps. Raises ModelLoadError."""
    with quiet_libraries():
        if options.tensor_parallel_size > 1:
            from runner.model.parallel.ranks import load_on_ranks  # which builds on this module

            if served := load_on_ranks(model, options):
                return served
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
    """Read the weights of a model, or of one rank's share of it, and make it ready."""
    threads = options.threads or default_threads()
    torch.set_num_threads(threads)
    logger.info("Memory budget: %s; %d threads", describe_budgets(load_plan.budgets), threads)
    free = {gpu: torch.cuda.mem_get_info(gpu)[0] for gpu in gpus_of(load_plan.budgets)}
    network = load_network(checkpoint, load_plan.packing, load_plan.device_map)
    with Packer(load_plan.precision.arithmetic, native=load_plan.native_cpu).exact():
        peers.meet(network, partial(_probe, network, load_plan, options))
        probed = _probe_and_tune(network, load_plan, options, threads)
    cut = choose_cut(list(free), probed.probe.vocab_size, options)
    limits = step_limits(options, on_gpu=bool(free))
    probed, layout, graphs = peers.settle(probed, *_fit_cache(probed, load_plan, options, limits, free))
    sequences = min(limits.sequences, layout.seats or limits.sequences)
    context = layout.longest(load_plan.context)
    executor = probed.executor(layout, sequences, context, graphs=graphs)

    extras = {TRITON_CUT: cut is not reference_cut, GRAPHS: isinstance(executor, GraphExecutor)}
    info = ModelInfo(
        model_id=str(model),
        dtype=str(load_plan.precision.arithmetic).removeprefix("torch."),
        quantization=load_plan.precision.quantization,
        device_map=describe_map(load_plan.device_map, load_plan.footprint),
        kernels=(*probed.kernels, *filter(extras.get, extras)),
        paged=isinstance(probed.backend, PagedBackend),
        vocab_size=probed.probe.vocab_size,
        weight_bytes=resident_bytes(network),
        cache_bytes=cache_bytes(probed.backend, load_plan, layout),
        cache_tokens=layout.tokens(context),
        block_size=options.block_size,
        max_model_len=context,
        max_num_seqs=sequences,
        max_num_batched_tokens=limits.tokens,
        sampling_defaults=advised_sampling(checkpoint.generation),
    )
    _log_summary(info, load_plan.context)

    executor, rope_switch = peers.join(executor), None
    scaling = rope_scaling(network.config.get_text_config())
    if scaling and info.max_model_len > scaling.switch:
        executor = RopeGroups(executor, network, scaling)
        rope_switch = None if scaling.dynamic else scaling.switch
    return ServedModel(
        executor,
        checkpoint.tokenizer,
        info,
        layout,
        checkpoint.eos_token_ids,
        checkpoint.files,
        rope_switch,
        cut,
    )


def with_draft(served: ServedModel, plan: DraftPlan) -> ServedModel:
    if served.can_rewind:
        logger.info("Loading the draft model %s", plan.model)
        draft = load_model(plan.model, plan.options)
        if draft.can_rewind:
            return replace(served, draft=draft, info=replace(served.info, draft_model=str(plan.model)))
        draft.executor.close()
    logger.warning("Serving without DRAFT_MODEL: both models must be paged, and have no recurrent layers")
    return served


def _probe(model: Any, load_plan: LoadPlan, options: LoadOptions) -> Probe:
    scaling = rope_scaling(model.config.get_text_config())
    context = min(load_plan.context, scaling.switch) if scaling else load_plan.context
    tolerance = tolerance_for(load_plan.precision, load_plan.native_cpu)
    return Probe(model, context=max(context, 4), block_size=options.block_size, tolerance=tolerance)


def _probe_and_tune(model: Any, load_plan: LoadPlan, options: LoadOptions, threads: int) -> Probed:
    scaling = rope_scaling(model.config.get_text_config())
    obstacle = None
    if scaling and scaling.dynamic and load_plan.context > scaling.switch:
        obstacle = f"past {scaling.switch} tokens its cached keys depend on the prompt's length"
    probe = _probe(model, load_plan, options)
    backend = choose_backend(model, probe, options, threads, load_plan.context, obstacle)
    tuner = Tuner(partial(backend_fault, model, backend, probe, threads))
    if isinstance(backend, PagedBackend) and backend.is_native:
        eager = backend.executor(model, backend.probe_layout(probe), threads)
        if backend.uses_triton:
            from runner.model.swaps.cuda import tune_for_gpu  # imports Triton

            tune_for_gpu(model, tuner, probe.step(eager), partial(replay_seconds, eager))
        elif load_plan.native_cpu:
            # Only for a report: the native layers always win, and a CPU's times are noisy.
            if is_gathering():
                tuner.time_with(partial(seconds, probe.step(eager), eager.device))
            tune_for_cpu(model, tuner, eager.cache)
    elif load_plan.native_cpu:
        tune_for_cpu(model, tuner)
    return Probed(model, probe, backend, [*backend.names, *tuner.kept], threads)


def _fit_cache(
    probed: Probed, load_plan: LoadPlan, options: LoadOptions, limits: StepLimits, free: Mapping[int, int]
) -> tuple[CacheLayout, bool]:
    """The largest cache that fits, and whether graphs can be used.

    `free` has each GPU's free bytes from before the weights were read.
    """
    costs = token_bytes(probed.backend, load_plan)
    rooms = cpu_room(load_plan, resident_bytes(probed.model), options)
    graphs = False
    if free:
        # The fallback would compute all of a trial's context, so its trial is one step long.
        reach = most_cached(costs) if isinstance(probed.backend, PagedBackend) else limits.tokens
        small = probed.backend.probe_layout(probed.probe)
        trial = largest_plan(limits, min(load_plan.context, reach), small)
        # With graphs, so that their memory is measured.
        sample = probed.executor(small, limits.sequences, load_plan.context, graphs=True)
        graphs = isinstance(sample, GraphExecutor)
        rooms |= gpu_rooms(sample, trial, {gpu: load_plan.budgets[gpu] for gpu in free}, free)
        del sample
    return cache_layout(probed.backend, load_plan, rooms, limits, options), graphs


def _log_summary(info: ModelInfo, wanted_context: int) -> None:
    logger.info("Device map: %s", "; ".join(f"{device}: {part}" for device, part in info.device_map.items()))
    form = "" if info.quantization == "none" else f" ({info.quantization})"
    logger.info("Weights: %s%s; arithmetic in %s", size_text(info.weight_bytes), form, info.dtype)
    logger.info("Kernels: %s", ", ".join(info.kernels))
    logger.info("Cache: %s tokens in %s", f"{info.cache_tokens:,}", size_text(info.cache_bytes))
    if info.max_model_len < wanted_context:
        logger.info(
            "Context: %d tokens, all that the cache holds, not %d", info.max_model_len, wanted_context
        )
