"""Makes one matrix of several that are stored apart: experts, or a gate and its up projection."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from runner.checkpoint.formats.coded import Coded
from runner.kernels.weights import Weights, same


def stack(experts: Sequence[Coded]) -> Coded:
    """Each expert's matrix in turn."""
    if len(experts) == 1:
        return experts[0]

    def read(inputs: int, device: torch.device) -> Iterator[Weights]:
        for expert in experts:
            yield from expert.read(inputs, device)

    def outline(inputs: int) -> list[Weights]:
        return [weights for expert in experts for weights in expert.outline(inputs)]

    return Coded(read, outline, sum(expert.nbytes for expert in experts))


def join(parts: Sequence[Coded], *, interleaved: bool = False) -> Coded:
    """For each expert, the outputs of each part in turn; or if `interleaved`, one output of each in turn."""
    if len(parts) == 1:
        return parts[0]

    def read(inputs: int, device: torch.device) -> Iterator[Weights]:
        for expert in zip(*(part.read(inputs, device) for part in parts), strict=True):
            yield _joined(expert, interleaved)

    def outline(inputs: int) -> list[Weights]:
        experts = list(zip(*(part.outline(inputs) for part in parts), strict=True))
        return [_joined(experts[0], interleaved)] * len(experts)

    return Coded(read, outline, sum(part.nbytes for part in parts))


def _joined(parts: Sequence[Weights], interleaved: bool) -> Weights:
    whole = Weights.join(_in_one_form(parts))
    if not interleaved:
        return whole
    by_part = torch.arange(whole.outputs).view(len(parts), -1)
    return whole.take_outputs(by_part.T.flatten())


def _in_one_form(parts: Sequence[Weights]) -> Sequence[Weights]:
    """The same weights, as codes of the least width and the largest groups that hold them all exactly."""
    first = parts[0]
    if not all(_has_same_table(part, first) for part in parts):
        parts = [_without_table(part) for part in parts]
    if len({part.kind for part in parts}) == 1:
        return parts
    if not all(part.values.dtype == torch.uint8 and part.order is None for part in parts):
        return [Weights(part.dense().half()) for part in parts]

    bits = max(part.bits for part in parts)
    group = math.gcd(*(part.group for part in parts if part.group < part.inputs))
    parts = [_with_bits(part, bits).regrouped(group or first.inputs) for part in parts]
    if any(part.offsets is not None for part in parts):
        parts = [_with_offsets(part) for part in parts]
    return parts


def _has_same_table(one: Weights, other: Weights) -> bool:
    return (one.levels is None) == (other.levels is None) and same(one.levels, other.levels)


def _without_table(weights: Weights) -> Weights:
    """The levels themselves as codes. GGUF's are whole numbers or halves; any others are dequantised."""
    if weights.levels is None or weights.scales is None:
        return weights
    for unit in (1.0, 0.5):
        levels = weights.levels / unit
        if not levels.is_meta and levels.equal(levels.round()):
            bits = int(levels.abs().max()).bit_length() + 1
            table = (levels + 2 ** (bits - 1)).to(weights.values.device, torch.uint8)
            codes = table[weights.values.int()]
            return replace(weights, values=codes, scales=weights.scales * unit, bits=bits, levels=None)
    return Weights(weights.dense().half())


def _with_bits(weights: Weights, bits: int) -> Weights:
    """A code counts from the middle of its range, and a wider one's middle is higher."""
    rise = 2 ** (bits - 1) - 2 ** (weights.bits - 1)
    return replace(weights, values=weights.values + rise, bits=bits)


def _with_offsets(weights: Weights) -> Weights:
    if weights.offsets is not None or weights.scales is None:
        return weights
    return replace(weights, offsets=torch.zeros_like(weights.scales))
