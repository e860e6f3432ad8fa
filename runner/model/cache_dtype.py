"""Puts the KV cache in 8 bits, in every layer that can bear it.

Keys have outliers in a few channels. In SmolLM2 and SmolLM3 these are up to eight times the median, and one
scale for a head does no harm. But where keys and queries carry huge biases, as in Qwen2.5, rounding drowns
the scores. In Pythia's such layers neither finer groups nor a Hadamard rotation helped. So each layer is
measured at load, and those stay exact.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from runner.kernels.layer_cache import dequantise_kv, quantise_kv
from runner.kernels.paged import AttentionBatch, LayerCache, Rotation, Scoring
from runner.kernels.reference import ReferenceAttention
from runner.kernels.timing import Trial, report
from runner.model.backends import PaddedBackend, PagedBackend, backend_fault, tuned_attention
from runner.model.kernel_checks import attention_fault
from runner.model.paged.groups import group_layers
from runner.model.paged.layers import AttentionLayer, Layer
from runner.model.probe import Probe
from runner.options import LoadOptions

logger = logging.getLogger(__name__)

QUANTISED_CACHE = "8-bit KV cache"
# The root mean square of what rounding may add to a layer's scores. SmolLM2's layers have 0.01 to 0.07.
_MOST_SCORE_NOISE = 0.15

Measure = Callable[[], list[float]]
MeanOverRanks = Callable[[Measure], list[float]]  # runs it on every rank's heads


def with_quantised_cache(
    model: Any,
    exact: PagedBackend | PaddedBackend,
    probe: Probe,
    options: LoadOptions,
    *,
    threads: int,
    context: int,
    mean_over_ranks: MeanOverRanks,
) -> PagedBackend | PaddedBackend:
    """`exact` itself, with a line in the log, if no layer can be quantised or the checks fail."""
    if isinstance(exact, PaddedBackend):
        logger.warning("Keeping an exact KV cache: KV_CACHE_DTYPE=int8 does not apply to a model's own cache")
        return exact
    variances = mean_over_ranks(partial(_score_variances, model, exact, probe, threads))
    layers = _quantise_quiet_layers(exact.layers, variances)
    backend = replace(exact, layers=layers, groups=group_layers(layers, context))

    exact_count = len(variances) - len(backend.quantised_layers)
    if exact_count:
        logger.warning(
            "Keeping an exact KV cache in %d of %d attention layers: 8 bits are too coarse for their keys",
            exact_count,
            len(variances),
        )
    if not backend.quantised_layers:
        return exact
    fault = _kernel_fault(backend, options.block_size) or backend_fault(model, backend, probe, threads)
    if not report(Trial.judged(QUANTISED_CACHE, fault)):
        return exact
    return _with_chunk_kernels(backend, options, context)


class _MeasuringAttention(ReferenceAttention):
    """Notes for each call the mean square of what 8-bit keys would add to its scores."""

    def __init__(self) -> None:
        self.variances: list[float] = []

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: LayerCache,
        batch: AttentionBatch,
        scoring: Scoring,
        rotation: Rotation | None = None,
    ) -> Tensor:
        assert rotation is None, "only a swap defers it"
        rounded_key, _ = dequantise_kv(*quantise_kv(key, value, latent=cache.latent), latent=cache.latent)
        errors = (rounded_key - key).transpose(0, 1)  # [kv_heads, tokens, dim]
        queries = query.float().transpose(0, 1).reshape(len(errors), -1, errors.shape[2])
        score_errors = queries @ errors.mT * scoring.scale
        self.variances.append(float(score_errors.square().mean()))
        return super().__call__(query, key, value, cache, batch, scoring)


def _score_variances(model: Any, exact: PagedBackend, probe: Probe, threads: int) -> list[float]:
    """Of each attention layer in turn. The probe's few random tokens give about the same as a long text."""
    attention = _MeasuringAttention()
    kernels = {
        device_type: replace(own, attention=attention, tuned_attention={})
        for device_type, own in exact.kernels.items()
    }
    executor = replace(exact, kernels=kernels).executor(model, exact.probe_layout(probe), threads)
    probe.step(executor)()
    return attention.variances


def _quantise_quiet_layers(layers: Sequence[Layer], variances: list[float]) -> list[Layer]:
    """Layers that share a cache stay exact together."""
    attention = {index: layer for index, layer in enumerate(layers) if isinstance(layer, AttentionLayer)}
    owners = {index: index if layer.repeats is None else layer.repeats for index, layer in attention.items()}
    noisy = set()
    for index, variance in zip(attention, variances, strict=True):
        logger.debug("8-bit keys would move the scores of layer %d by %.2g", index, variance**0.5)
        if variance > _MOST_SCORE_NOISE**2:
            noisy.add(owners[index])

    chosen = list(layers)
    for index, layer in attention.items():
        chosen[index] = replace(layer, quantised=owners[index] not in noisy)
    return chosen


def _kernel_fault(backend: PagedBackend, block_size: int) -> str | None:
    for layer in {layer.kind for layer in backend.quantised_layers.values()}:
        kernel = backend.kernels[layer.device.type].attention
        fault = None if isinstance(kernel, ReferenceAttention) else attention_fault(kernel, layer, block_size)
        if fault:
            return f"in {kernel.name} attention {fault}"
    return None


def _with_chunk_kernels(backend: PagedBackend, options: LoadOptions, context: int) -> PagedBackend:
    """Triton's rivals for long prompts are checked and timed again, since they read a dequantised copy."""
    own = backend.kernels.get("cuda")
    if own is None or isinstance(own.attention, ReferenceAttention):
        return backend
    on_cards: list[Layer] = [it for it in backend.quantised_layers.values() if it.device.type == "cuda"]
    tuned = {**own.tuned_attention, **tuned_attention(on_cards, options, context)}
    return replace(backend, kernels={**backend.kernels, "cuda": replace(own, tuned_attention=tuned)})
