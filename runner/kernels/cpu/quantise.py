"""Quantises weights with native code, a slice at a time so that the temporary copies stay small."""

from dataclasses import replace

import torch
from torch import Tensor

from runner.kernels import quantise as reference
from runner.kernels.cpu import abi
from runner.kernels.weights import GROUP_STEP, Weights

_SCHEMES = ("int8", "int4", "nf4")  # as pack.h numbers them
_SLICE_WEIGHTS = 2**18
_FP8_GROUP = 32


def quantise(library: abi.Library, weights: Weights, quantization: str) -> Weights:
    """As the reference does. FP8 becomes integers too, at a quarter of the error that it has already."""
    if weights.values.dtype == torch.float8_e4m3fn:
        return _quantise(library, weights, "int8", _FP8_GROUP)
    if quantization == "none" or weights.scales is not None:
        return weights
    return _quantise(library, weights, quantization, reference.GROUPS[quantization])


def _quantise(library: abi.Library, weights: Weights, scheme: str, group: int) -> Weights:
    outputs, inputs = weights.values.shape
    size = group or inputs + -inputs % GROUP_STEP
    device, width = weights.values.device, inputs + -inputs % size
    codes = torch.empty((outputs, width), dtype=torch.uint8, device=device)
    scales, offsets = torch.empty((2, outputs, width // size), dtype=torch.float32, device=device)
    levels = torch.tensor(reference.NF4, dtype=torch.float32)
    bounds = (levels[:-1] + levels[1:]) / 2
    step = max(1, _SLICE_WEIGHTS // width)
    floats = torch.zeros((min(step, outputs), width), dtype=torch.float32)
    for start in range(0, 0 if codes.is_meta else outputs, step):
        part = _values(weights, slice(start, start + step), scheme)
        floats[: len(part), :inputs] = part
        tensors = (floats, bounds, codes[start], scales[start], offsets[start])
        groups = abi.Groups(_SCHEMES.index(scheme), size, *(tensor.data_ptr() for tensor in tensors))
        library.quantise_groups(groups, len(part) * width // size, torch.get_num_threads())
    result = Weights(codes[:, :inputs], weights.bias, scales, group=group, bits=8 if scheme == "int8" else 4)
    return replace(
        result, offsets=offsets if scheme == "int4" else None, levels=levels if scheme == "nf4" else None
    )


def _values(weights: Weights, rows: slice, scheme: str) -> Tensor:
    if weights.scales is not None:
        return weights.take_outputs(rows).dense()
    return weights.values[rows].half() if scheme == "int8" else weights.values[rows]
