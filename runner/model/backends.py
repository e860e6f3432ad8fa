"""Pick the fastest way of running a model that passes the probe, stepping down with a log line."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import torch

from runner.engine.cache.layout import CacheLayout
from runner.errors import ModelLoadError, summary
from runner.kernels.cut import Cut, reference_cut
from runner.kernels.paged import PagedAttention
from runner.kernels.recurrent import Recurrences, ReferenceRecurrences
from runner.kernels.reference import DecodeOnly, ReferenceAttention
from runner.kernels.timing import Trial, is_gathering, report
from runner.model.interface import Executor
from runner.model.kernel_checks import (
    attention_fault,
    cut_beats_reference,
    prompts_favour_reference,
    recurrence_fault,
)
from runner.model.padded.executor import PaddedExecutor
from runner.model.paged.cache import Kernels, KVCache
from runner.model.paged.executor import PagedExecutor
from runner.model.paged.groups import LayerGroups, group_layers
from runner.model.paged.layers import AttentionLayer, Layer, NotPageableError, RecurrentLayer
from runner.model.paged.seams import counts_cached_tokens
from runner.model.paged.survey import survey_layers
from runner.model.probe import Probe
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
        names = (
            f"{self.kernels[layer.device.type].attention.name} attention"
            if isinstance(layer, AttentionLayer)
            else f"{self.kernels[layer.device.type].recurrences.name} recurrences"
            for layer in self.layers
        )
        return sorted(set(names), key=lambda name: name.split()[::-1])

    @property
    def is_native(self) -> bool:
        return not any(name.startswith("reference") for name in self.names)

    @property
    def uses_triton(self) -> bool:
        return "cuda" in self.kernels and self.is_native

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
    # Such a layer would count a neighbour's padding, but only further in than the probe goes.
    may_pad = not any(map(counts_cached_tokens, model.modules()))
    for backend in (
        PaddedBackend(batches, chunks) for batches in {may_pad: 0, False: 0} for chunks in (True, False)
    ):
        if (fault := backend_fault(model, backend, probe, threads)) is None:
            logger.info("Falling back to %s with the model's own cache: %s", backend.names[0], obstacle)
            return backend
    advice = (
        "it cannot be served" if probe.is_float32 else "if rounding is the cause, DTYPE=float32 will help"
    )
    raise ModelLoadError(f"the model does not reproduce its own logits token by token ({fault}); {advice}")


def choose_cut(gpus: Sequence[int], vocab: int, options: LoadOptions) -> Cut:
    """For top-k and top-p. The logits may arrive on any of `gpus`."""
    kernel: Cut | None = _native("cut_kernel", "cuda", options) if gpus else None
    if kernel and all(cut_beats_reference(kernel, vocab, torch.device("cuda", gpu)) for gpu in gpus):
        return kernel
    return reference_cut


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
    for kind in {layer.device.type for layer in layers}:
        own = [layer for layer in layers if layer.device.type == kind]
        kernels[kind] = Kernels(_checked_attention(own, options), _checked_recurrences(own, options))
    backend = PagedBackend(layers, group_layers(layers, context), kernels)
    fault = backend_fault(model, backend, probe, threads)
    if (
        fault
        and backend.names != (reference := replace(backend, kernels=dict.fromkeys(kernels, _REFERENCE))).names
    ):
        fast, native_fault, backend = " and ".join(backend.names), fault, reference
        if (fault := backend_fault(model, backend, probe, threads)) is None:
            _passes(fast, [f"inside the model {native_fault}"])
    if fault:
        raise NotPageableError(f"on the paged path {fault}")
    return backend


def _checked_attention(layers: list[Layer], options: LoadOptions) -> PagedAttention:
    kinds = {replace(layer, repeats=None) for layer in layers if isinstance(layer, AttentionLayer)}
    if not kinds or any(layer.device.type == "cpu" and layer.dtype != torch.float32 for layer in kinds):
        return _REFERENCE.attention
    if (kernel := native_attention(layers[0].device.type, options)) is None:
        return _REFERENCE.attention
    faults = (attention_fault(kernel, layer, options.block_size) for layer in kinds)
    if not _passes(f"{kernel.name} attention", faults):
        return _REFERENCE.attention
    on_cards = [layer for layer in kinds if layer.device.type == "cuda"]
    oldest = min(on_cards, key=lambda layer: torch.cuda.get_device_capability(layer.device), default=None)
    is_in_doubt = oldest and (is_gathering() or torch.cuda.get_device_capability(oldest.device) < (8, 0))
    if oldest and is_in_doubt and prompts_favour_reference(kernel, oldest, options.block_size):
        return DecodeOnly(kernel)
    return kernel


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
