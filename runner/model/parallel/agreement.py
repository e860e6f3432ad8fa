"""What the ranks must agree on while they load, and the probe that they pass together."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch

from runner.engine.layout import CacheLayout
from runner.errors import ModelLoadError
from runner.model.backends import PagedBackend, backend_fault
from runner.model.cache_dtype import Measure
from runner.model.graphs.buckets import GraphLimits
from runner.model.graphs.executor import GraphExecutor
from runner.model.interface import Executor
from runner.model.layers.packer import Packer
from runner.model.local import Peers
from runner.model.memory.budgets import gpus_of
from runner.model.memory.plan import LoadPlan
from runner.model.paged.executor import PagedExecutor
from runner.model.parallel.collectives import Collective, Collectives
from runner.model.parallel.link import Link
from runner.model.parallel.lockstep import Lockstep, collectives_of
from runner.model.parallel.shards import Shard
from runner.model.probe import Probe
from runner.model.tuning import TunedModel
from runner.options import LoadOptions

_LOAD_SECONDS = 3600.0  # that one rank may lag, as it does if it must download the model
_LOADING_SILENCE = 120.0  # seconds; reading a tokenizer or a library holds the GIL
_CHECK_SECONDS = 180.0  # that one may lag in the probe, or in recording graphs
_SPARE_SECONDS = 5.0  # past the step timeout, so that the engine's watchdog speaks first
LONGEST_SILENCE = 10.0


class Agreement(Peers):
    """Each rank chooses its kernels alone, by its own device's timings. Then they check the whole."""

    def __init__(self, link: Link, shard: Shard, load_plan: LoadPlan, options: LoadOptions) -> None:
        self._link, self._shard, self._plan = link, shard, load_plan
        self.is_first = link.rank == 0
        self._timeout = options.step_timeout_seconds + _SPARE_SECONDS
        self._collectives_of_a_pass: list[Collective] = []
        link.timeout = _LOAD_SECONDS
        if link.rank == 0:
            link.heartbeat.longest_silence = _LOADING_SILENCE
        gpus = gpus_of(load_plan.budgets)
        self._require_same(
            {
                "model's files": sorted(file.sample() for file in shard.checkpoint.files),
                "kind of device": bool(gpus),
                "DTYPE or QUANTIZATION": str(load_plan.precision),
                "MAX_MODEL_LEN": load_plan.context,
                "HF_OVERRIDES": options.hf_overrides,
                "VISION": load_plan.tower is not None,
                "KV_CACHE_DTYPE": options.quantises_cache,
                "BLOCK_SIZE": options.block_size,
                "MAX_NUM_SEQS": options.max_num_seqs,
                "MAX_NUM_BATCHED_TOKENS": options.max_num_batched_tokens,
            }
        )
        self.collectives = Collectives(link, torch.device(f"cuda:{gpus[0]}" if gpus else "cpu"))

    def meet(self, model: Any, make_probe: Callable[[], Probe]) -> None:
        self.collectives.attach(model, self._shard.styles)
        self._link.barrier()
        with self.together():
            self._probe = make_probe()
        if self.collectives.uncalled:
            raise ModelLoadError(f"the model does not call {min(self.collectives.uncalled)} as a module")

    @contextmanager
    def together(self) -> Iterator[None]:
        self.collectives.are_joined = True
        yield
        self.collectives.are_joined = False

    def mean(self, measure: Measure) -> list[float]:
        self._link.barrier()
        with self.together():
            own = measure()
        return [fmean(figures) for figures in zip(*self._link.all_gather_object(own), strict=True)]

    def settle(
        self, tuned: TunedModel, layout: CacheLayout, graphs: GraphLimits | None
    ) -> tuple[TunedModel, CacheLayout, GraphLimits | None]:
        backend = tuned.backend
        if not isinstance(backend, PagedBackend):
            raise ModelLoadError("a shard of it does not run on the paged cache")
        small = backend.executor(tuned.model, backend.probe_layout(self._probe), tuned.threads)
        self._collectives_of_a_pass = collectives_of(small, self.collectives)
        self._require_same(
            {
                "kernels": str(self._collectives_of_a_pass),
                "groups of layers": str(layout.windows),
                "layers with an 8-bit cache": list(backend.quantised_layers),
            }
        )
        self._link.timeout = max(self._timeout, _CHECK_SECONDS)
        self.collectives.are_joined = True
        with Packer(self._plan.precision.arithmetic, native=self._plan.native_cpu).exact():
            fault = backend_fault(tuned.model, backend, self._probe, tuned.threads)
        if fault:
            raise ModelLoadError(f"together they fail the probe: {fault}")
        tuned = replace(tuned, probe=self._probe, all_ranks_pass=self._all_pass)
        return tuned, self._smallest_cache(layout), self._fewest_graphs(graphs)

    def join(self, executor: Executor) -> Executor:
        assert isinstance(executor, PagedExecutor)
        graphs = executor.buckets.limits if isinstance(executor, GraphExecutor) else None
        self._require_same({"CUDA graphs": graphs})
        self._link.timeout = self._timeout
        if self._link.rank == 0:
            self._link.heartbeat.longest_silence = LONGEST_SILENCE
        return Lockstep(executor, self.collectives, self._collectives_of_a_pass)

    def _smallest_cache(self, own: CacheLayout) -> CacheLayout:
        layouts = self._link.all_gather_object(own)
        blocks = min(layout.blocks for layout in layouts)
        state_slots = min(layout.state_slots for layout in layouts)
        return replace(own, blocks=blocks, state_slots=state_slots)

    def _fewest_graphs(self, own: GraphLimits | None) -> GraphLimits | None:
        """Ranks that padded a step differently would bring different sizes to a collective."""
        limits = self._link.all_gather_object(own)
        return None if None in limits else min(limits)

    def _all_pass(self, has_passed: bool) -> bool:
        return all(self._link.all_gather_object(has_passed))

    def _require_same(self, facts: dict[str, object]) -> None:
        first, *others = self._link.all_gather_object(facts)
        differing = [name for name in facts if any(other[name] != first[name] for other in others)]
        if differing:
            raise ModelLoadError(f"the ranks differ in their {' and '.join(differing)}")
