"""Pick the fastest way of running a model that passes the probe, stepping down with a log line."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import torch

from runner.engine.layout import CacheLayout
from runner.errors import ModelLoadError, summary
from runner.kernels.lora import LoraKernel
from runner.kernels.paged import PagedAttention, chunk_kernel_name
from runner.kernels.recurrent import Recurrences, ReferenceRecurrences
from runner.kernels.reference import ReferenceAttention
from runner.kernels.timing import Trial, report
from runner.kernels.top_filter import TopFilter, reference_top_filter
from runner.model.interface import Executor
from runner.model.kernel_checks import (
    attention_fault,
    recurrence_fault,
    top_filter_beats_reference,
)
from runner.model.padded.executor import PaddedExecutor
from runner.model.paged.cache import Kernels, KVCache
from runner.model.paged.executor import PagedExecutor
from runner.model.paged.groups import LayerGroups, group_layers
from runner.model.paged.layers import AttentionLayer, Layer, NotPageableError, RecurrentLayer
from runner.model.paged.seams import counts_cached_tokens
from runner.model.paged.survey import survey_layers
from runner.model.probe import Probe
from runner.model.step_limits import step_limits
from runner.options import LoadOptions

logger = logging.getLogger(__name__)

_REFERENCE = Kernels(ReferenceAttention(), ReferenceRecurrences())


@dataclass(frozen=True)
class PagedBackend:
    """A cache of the right kind for each layer, with kernels for each type of device."""

    layers: Sequence[Layer]
    groups: LayerGroups
    kernels: Mapping[str, Kernels]

    @property
    def names(self) -> list[str]:
        names = set()
        for layer in self.layers:
            kernels = self.kernels[layer.device.type]
            if isinstance(layer, RecurrentLayer):
                names.add(f"{kernels.recurrences.name} recurrences")
                continue
            names.add(f"{kernels.attention.name} attention")
            chunk_choice = kernels.attention_for(layer).chunk_choice
            if chunk_choice:
                names.add(chunk_kernel_name(chunk_choice.kernel))
        return sorted(names, key=lambda name: name.split()[::-1])

    @property
    def is_native(self) -> bool:
        """Whether no layer runs on a reference kernel."""
        return not any(self._runs_on_reference(layer) for layer in self.layers)

    @property
    def uses_triton(self) -> bool:
        return "cuda" in self.kernels and self.is_native

    @property
    def quantised_layers(self) -> dict[int, AttentionLayer]:
        """Those whose cache has 8 bits, by index."""
        layers = enumerate(self.layers)
        return {index: it for index, it in layers if isinstance(it, AttentionLayer) and it.quantised}

    @property
    def state_bytes(self) -> Counter[torch.device]:
        """Of one slot."""
        sizes: Counter[torch.device] = Counter()
        for layer in self.layers:
            if isinstance(layer, RecurrentLayer):
                sizes[layer.device] += layer.state_bytes
        return sizes

    def probe_layout(self, probe: Probe) -> CacheLayout:
        return probe.layout(self.groups.windows, has_states=bool(self.state_bytes))

    def executor(self, model: Any, layout: CacheLayout, threads: int) -> PagedExecutor:
        return PagedExecutor(model, KVCache(self.layers, self.groups, self.kernels, layout), threads)

    def _runs_on_reference(self, layer: Layer) -> bool:
        kernels = self.kernels[layer.device.type]
        if isinstance(layer, RecurrentLayer):
            return isinstance(kernels.recurrences, ReferenceRecurrences)
        return isinstance(kernels.attention, ReferenceAttention)


@dataclass(frozen=True)
class PaddedBackend:
    """The model's own attention and cache."""

    batches: bool
    chunks: bool

    @property
    def names(self) -> list[str]:
        return ["padded batches" if self.batches else "one sequence at a time"]

    def probe_layout(self, probe: Probe) -> CacheLayout:
        return probe.layout()

    def executor(self, model: Any, layout: CacheLayout, threads: int) -> Executor:
        return PaddedExecutor(model, threads, batches=self.batches, chunks=self.chunks)


def backend_fault(
    model: Any, backend: PagedBackend | PaddedBackend, probe: Probe, threads: int
) -> str | None:
    """Why the model, as it now is, cannot be trusted on that backend; None if it can."""
    return probe.fault(backend.executor(model, backend.probe_layout(probe), threads))


def native_attention(device_type: str, options: LoadOptions) -> PagedAttention | None:
    """The device's fast kernel, if it is wanted and can be built here."""
    kernel: PagedAttention | None = _native("attention_kernel", device_type, options)
    return kernel


def native_lora(device_type: str, options: LoadOptions) -> LoraKernel | None:
    kernel: LoraKernel | None = _native("lora_kernel", device_type, options)
    return kernel


def choose_backend(
    model: Any, probe: Probe, options: LoadOptions, threads: int, context: int, obstacle: str | None = None
) -> PagedBackend | PaddedBackend:
    """Leaves the model set for the backend that is returned. `obstacle` rules out paging."""
    if options.native_kernels == "auto" and any(
        weight.device.type == "cuda" for weight in model.parameters()
    ):
        logger.info(
            "Checking and tuning the GPU kernels; a first start compiles them, which can take minutes"
        )
    if obstacle is None:
        try:
            with ExitStack() as undo:
                paged = _paged_backend(model, _survey(model, undo), probe, options, threads, context)
                undo.pop_all()
            return paged
        except NotPageableError as error:
            obstacle = str(error)
    for backend in _padded_backends(model):
        fault = backend_fault(model, backend, probe, threads)
        if fault is None:
            logger.info("Falling back to %s with the model's own cache: %s", backend.names[0], obstacle)
            return backend
    advice = (
        "it cannot be served" if probe.is_float32 else "if rounding is the cause, DTYPE=float32 will help"
    )
    raise ModelLoadError(f"the model does not reproduce its own logits token by token ({fault}); {advice}")


def choose_top_filter(gpus: Sequence[int], vocab: int, options: LoadOptions) -> TopFilter:
    """For top-k and top-p. The logits may arrive on any of `gpus`."""
    kernel: TopFilter | None = _native("top_filter_kernel", "cuda", options) if gpus else None
    if kernel and all(top_filter_beats_reference(kernel, vocab, torch.device("cuda", gpu)) for gpu in gpus):
        return kernel
    return reference_top_filter


def _padded_backends(model: Any) -> Iterator[PaddedBackend]:
    """The fastest first."""
    # Such a layer would count a neighbour's padding, but only further in than the probe goes.
    if not any(map(counts_cached_tokens, model.modules())):
        yield PaddedBackend(batches=True, chunks=True)
        yield PaddedBackend(batches=True, chunks=False)
    yield PaddedBackend(batches=False, chunks=True)
    yield PaddedBackend(batches=False, chunks=False)


def _survey(model: Any, undo: ExitStack) -> list[Layer]:
    try:
        return survey_layers(model, undo)
    except NotPageableError:
        raise
    except Exception as error:
        raise NotPageableError(f"it rejects paged attention ({summary(error)})") from error


def _paged_backend(
    model: Any, layers: list[Layer], probe: Probe, options: LoadOptions, threads: int, context: int
) -> PagedBackend:
    kernels = {}
    for device_type in {layer.device.type for layer in layers}:
        own = [layer for layer in layers if layer.device.type == device_type]
        attention = _checked_attention(own, options)
        has_rivals = device_type == "cuda" and attention is not _REFERENCE.attention
        tuned = tuned_attention(own, options, context) if has_rivals else {}
        kernels[device_type] = Kernels(attention, _checked_recurrences(own, options), tuned)
    backend = PagedBackend(layers, group_layers(layers, context), kernels)
    native_fault = backend_fault(model, backend, probe, threads)
    if native_fault is None:
        return backend

    reference = replace(backend, kernels=dict.fromkeys(kernels, _REFERENCE))
    is_another = reference.names != backend.names
    fault = backend_fault(model, reference, probe, threads) if is_another else native_fault
    if fault:
        raise NotPageableError(f"on the paged path {fault}")
    report(Trial.judged(" and ".join(backend.names), f"inside the model {native_fault}"))
    return reference


def _attention_kinds(layers: list[Layer]) -> set[AttentionLayer]:
    return {layer.kind for layer in layers if isinstance(layer, AttentionLayer)}


def _checked_attention(layers: list[Layer], options: LoadOptions) -> PagedAttention:
    kinds = _attention_kinds(layers)
    if not kinds or any(layer.device.type == "cpu" and layer.dtype != torch.float32 for layer in kinds):
        return _REFERENCE.attention
    kernel = native_attention(layers[0].device.type, options)
    if kernel is None:
        return _REFERENCE.attention
    faults = (attention_fault(kernel, layer, options.block_size) for layer in kinds)
    return kernel if _passes(f"{kernel.name} attention", faults) else _REFERENCE.attention


def tuned_attention(
    layers: list[Layer], options: LoadOptions, context: int
) -> dict[AttentionLayer, PagedAttention]:
    """For the kinds of layer on a GPU whose long prompts one of torch's kernels reads faster."""
    from runner.kernels.cuda.attention import TritonAttention  # These import Triton.
    from runner.model.chunk_choice import choose_chunk_kernel

    tuned: dict[AttentionLayer, PagedAttention] = {}
    step_tokens = step_limits(options, on_gpu=True).tokens
    for layer in _attention_kinds(layers):
        with suppress(torch.OutOfMemoryError):
            choice = choose_chunk_kernel(layer, options.block_size, step_tokens, context)
            if choice:
                tuned[layer] = TritonAttention(choice)
    return tuned


def _checked_recurrences(layers: list[Layer], options: LoadOptions) -> Recurrences:
    kinds = {layer for layer in layers if isinstance(layer, RecurrentLayer)}
    kernel: Recurrences | None = (
        _native("recurrence_kernel", layers[0].device.type, options) if kinds else None
    )
    if kernel is None:
        return _REFERENCE.recurrences
    faults = (recurrence_fault(kernel, layer) for layer in kinds)
    return kernel if _passes(f"{kernel.name} recurrences", faults) else _REFERENCE.recurrences


def _passes(name: str, faults: Iterable[str | None]) -> bool:
    fault = next(filter(None, faults), None)
    return report(Trial.judged(name, fault))


def _native(factory: str, device_type: str, options: LoadOptions) -> Any:
    if options.native_kernels == "off" or device_type not in ("cpu", "cuda"):
        return None
    try:
        return getattr(import_module(f"runner.kernels.{device_type}"), factory)()
    except Exception as error:
        logger.warning("The %s kernels cannot be used: %s", device_type, summary(error))
        return None
