"""Times experts in host memory on the CPU against copying them to their card, and keeps the faster way."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import cycle

import numpy as np
import torch
from torch import Tensor, nn

from runner.kernels import timing
from runner.kernels.cpu.matrix import PackedMatrix
from runner.kernels.timing import Trial, mismatch, raised, report
from runner.model.host_experts.meter import ExpertTimes, copies_experts
from runner.model.layers.host_experts import HostExperts
from runner.model.step_limits import StepLimits

logger = logging.getLogger(__name__)

ON_CPU = "experts on the CPU"
COPIED = "experts copied for long prompts"

_CHECKED_TOKENS = 32
_TOLERANCE = 0.1  # The CPU's rounding and bfloat16's make a fifth of this, and a fault about 1.

_Way = Callable[[HostExperts, Tensor, Tensor, Tensor], Tensor]


@torch.inference_mode()
def tune_host_experts(model: nn.Module, dtype: torch.dtype, limits: StepLimits) -> list[ExpertTimes]:
    """For each card that has such layers, since cards differ in their links. The model must have run."""
    by_card = defaultdict(list)
    for module in model.modules():
        if isinstance(module, HostExperts) and module.top_k:
            by_card[module.card].append(module)
    return [_tune(layers, dtype, limits) for layers in by_card.values()]


def host_kernel_names(times: Sequence[ExpertTimes], limits: StepLimits) -> list[str]:
    if copies_experts(times, limits.tokens):
        return [ON_CPU, COPIED]
    return [ON_CPU] if times else []


def _tune(layers: list[HostExperts], dtype: torch.dtype, limits: StepLimits) -> ExpertTimes:
    """A step with no more tokens than there can be streams stays on the CPU, so decoding never copies."""
    copy_seconds = np.inf
    if limits.sequences < limits.tokens and _prepare_copies(layers, dtype):
        copy_seconds = _seconds(HostExperts.on_card, layers, limits.sequences, dtype)

    tokens, seconds = [0], [0.0]
    for count in _token_counts(limits.tokens):
        tokens.append(count)
        seconds.append(max(seconds[-1], _seconds(HostExperts.on_cpu, layers, count, dtype)))
        if count >= limits.sequences and seconds[-1] > copy_seconds:
            break

    if seconds[-1] <= copy_seconds:
        for layer in layers:
            layer.visit_with(None, None)  # which frees the card's room for them
        logger.info("The CPU computes the experts in host memory for %s at every step", layers[0].card)
        return ExpertTimes(tokens, seconds, most_cpu_tokens=limits.tokens)

    break_even = int(np.interp(copy_seconds, seconds, tokens))
    most_cpu_tokens = max(break_even, limits.sequences)
    for layer in layers:
        layer.most_cpu_tokens = most_cpu_tokens
    logger.info(
        "A step of over %d tokens copies the experts in host memory to %s, in about %.2g s",
        most_cpu_tokens,
        layers[0].card,
        copy_seconds,
    )
    return ExpertTimes(tokens, seconds, most_cpu_tokens)


def _token_counts(most: int) -> Iterator[int]:
    count = 1
    while count < most:
        yield count
        count *= 2
    yield most


def _seconds(way: _Way, layers: list[HostExperts], tokens: int, dtype: torch.dtype) -> float:
    """Of all the layers. Each call takes the next one, whose weights no cache holds."""
    inputs = _random_inputs(layers[0], tokens, dtype)
    turns = cycle(layer for layer in layers if _shape(layer) == _shape(layers[0]))
    return len(layers) * timing.seconds(lambda: way(next(turns), *inputs), layers[0].card)


def _shape(layer: HostExperts) -> tuple[int, int]:
    up, _ = layer.matrices
    return up.count, up.inputs


def _random_inputs(layer: HostExperts, tokens: int, dtype: torch.dtype) -> list[Tensor]:
    generator = torch.Generator().manual_seed(tokens)
    experts, width = _shape(layer)
    hidden = torch.randn((tokens, width), generator=generator)
    weights, choices = torch.rand((tokens, experts), generator=generator).topk(layer.top_k)
    return [hidden.to(layer.card, dtype), choices.to(layer.card), weights.to(layer.card, dtype)]


def _prepare_copies(layers: list[HostExperts], dtype: torch.dtype) -> bool:
    """Whether the card can compute these experts, and does so as the CPU does."""
    matrices = [matrix for layer in layers for matrix in layer.matrices]
    if not find_spec("triton") or not all(isinstance(matrix, PackedMatrix) for matrix in matrices):
        return False
    from runner.kernels.cuda.panels import can_rearrange  # imports Triton

    if not all(map(can_rearrange, matrices)):
        return False
    try:
        _attach_buffers(layers, dtype)
        fault = _copy_fault(layers, dtype)
    except Exception as error:
        fault = raised(error)
    return report(Trial.judged(COPIED, fault))


def _attach_buffers(layers: list[HostExperts], dtype: torch.dtype) -> None:
    """One for each projection, so that a layer's next weights arrive while it multiplies the last."""
    from runner.kernels.cuda.matrix import ConfigsByShape
    from runner.kernels.cuda.visiting import SharedBuffer, Uploader, VisitingMatrix

    ups, downs = zip(*(layer.matrices for layer in layers), strict=True)
    uploader = Uploader(ups + downs, layers[0].card)
    up_buffer, down_buffer = SharedBuffer(ups, uploader, dtype), SharedBuffer(downs, uploader, dtype)
    known: ConfigsByShape = {}
    up_buffer.autotune(known)
    down_buffer.autotune(known)
    for layer, up, down in zip(layers, ups, downs, strict=True):
        layer.visit_with(VisitingMatrix(up, up_buffer), VisitingMatrix(down, down_buffer))


def _copy_fault(layers: list[HostExperts], dtype: torch.dtype) -> str | None:
    """One layer of each kind is checked."""
    from runner.kernels.cuda.visiting import kind_of

    examples = {tuple(map(kind_of, layer.matrices)): layer for layer in layers}
    for layer in examples.values():
        inputs = _random_inputs(layer, _CHECKED_TOKENS, dtype)
        fault = mismatch(partial(layer.on_card, *inputs), layer.on_cpu(*inputs), _TOLERANCE)
        if fault:
            return fault
    return None
