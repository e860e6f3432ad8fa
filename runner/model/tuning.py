"""Finds the fastest backend and swaps under which a model still passes its probe."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from runner.engine.layout import CacheLayout
from runner.model.backends import PaddedBackend, PagedBackend, backend_fault, choose_backend
from runner.model.cache_dtype import MeanOverRanks, with_quantised_cache
from runner.model.graphs.buckets import Buckets
from runner.model.graphs.recording import with_graphs
from runner.model.interface import Executor
from runner.model.layers.lora_slots import LoraLayers
from runner.model.memory.plan import LoadPlan
from runner.model.probe import Probe, tolerance_for
from runner.model.rope_scaling import rope_scaling
from runner.model.swaps.cpu import tune_for_cpu
from runner.model.swaps.tuner import Tuner
from runner.model.weights.network import resident_bytes
from runner.options import LoadOptions


@dataclass(frozen=True)
class TunedModel:
    """A model, the backend that it passed the probe on, and the names of the kernels there."""

    model: Any
    probe: Probe
    backend: PagedBackend | PaddedBackend
    kernels: list[str]
    threads: int
    all_ranks_pass: Callable[[bool], bool] = bool  # given whether this one has passed a check
    lora: LoraLayers | None = None

    @property
    def weight_bytes(self) -> int:
        """As they are now held, with the room for adapters."""
        return resident_bytes(self.model) + (self.lora.nbytes if self.lora else 0)

    @property
    def has_quantised_cache(self) -> bool:
        return isinstance(self.backend, PagedBackend) and bool(self.backend.quantised_layers)

    def executor(self, layout: CacheLayout, buckets: Buckets | None = None) -> Executor:
        """With a new cache, and with a graph for each of `buckets` if they pass the probe."""
        if buckets is not None and isinstance(self.backend, PagedBackend):
            eager = self.backend.executor(self.model, layout, self.threads)
            buckets = buckets.with_adapters() if self.lora else buckets
            return with_graphs(eager, self.probe, buckets, self.all_ranks_pass)
        return self.backend.executor(self.model, layout, self.threads)


def take_probe(model: Any, load_plan: LoadPlan, options: LoadOptions) -> Probe:
    """Of the model as transformers made it."""
    scaling = rope_scaling(model.config.get_text_config())
    context = min(load_plan.context, scaling.switch) if scaling else load_plan.context
    tolerance = tolerance_for(load_plan.precision, load_plan.native_cpu)
    return Probe(model, context=max(context, 4), block_size=options.block_size, tolerance=tolerance)


def tune(
    model: Any, load_plan: LoadPlan, options: LoadOptions, threads: int, mean_over_ranks: MeanOverRanks
) -> TunedModel:
    """Changes `model` in place. Raises ModelLoadError if no backend gives its logits."""
    scaling = rope_scaling(model.config.get_text_config())
    obstacle = None
    if scaling and scaling.dynamic and load_plan.context > scaling.switch:
        obstacle = f"past {scaling.switch} tokens its cached keys depend on the prompt's length"
    probe = take_probe(model, load_plan, options)
    backend = exact = choose_backend(model, probe, options, threads, load_plan.context, obstacle)
    if options.quantises_cache:
        backend = with_quantised_cache(
            model,
            exact,
            probe,
            options,
            threads=threads,
            context=load_plan.context,
            mean_over_ranks=mean_over_ranks,
        )

    def swap_fault() -> str | None:
        """On the exact cache too, where no rounding hides a small error."""
        fault = backend_fault(model, exact, probe, threads)
        if fault or backend is exact:
            return fault
        return backend_fault(model, backend, probe, threads)

    tuner = Tuner(swap_fault)
    if isinstance(exact, PagedBackend) and exact.is_native:
        eager = exact.executor(model, exact.probe_layout(probe), threads)
        if exact.uses_triton:
            from runner.model.swaps.cuda import tune_for_gpu  # imports Triton

            tune_for_gpu(model, tuner, probe.step(eager))
        elif load_plan.native_cpu:
            tune_for_cpu(model, tuner, eager.cache)
    elif load_plan.native_cpu:
        tune_for_cpu(model, tuner)
    if _has_triton_matrices(load_plan):
        from runner.model.swaps.products import choose_product_kernels  # imports Triton

        choose_product_kernels(model, tuner)
    return TunedModel(model, probe, backend, [*backend.names, *tuner.kept], threads)


def _has_triton_matrices(load_plan: LoadPlan) -> bool:
    """Quantised weights and experts have kernels of their own, whichever backend the model runs on."""
    packing = load_plan.packing
    is_for_triton = packing.target.device == "cuda" and packing.target.native
    return is_for_triton and bool(packing.matrices) and find_spec("triton") is not None
