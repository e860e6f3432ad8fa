"""Quantises weights with native code, a slice at a time so that the temporary copies stay small."""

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
    """A `group` of 0 is the whole row."""
    outputs, inputs = weights.values.shape
    group_size = group or inputs + -inputs % GROUP_STEP
    width = inputs + -inputs % group_size  # Native code takes whole groups.
    device = weights.values.device
    codes = torch.empty((outputs, width), dtype=torch.uint8, device=device)
    scales, offsets = torch.empty((2, outputs, width // group_size), dtype=torch.float32, device=device)
    levels = torch.tensor(reference.NF4, dtype=torch.float32)

    if not codes.is_meta:
        bounds = reference.midpoints(levels)
        slice_rows = max(1, _SLICE_WEIGHTS // width)
        floats = torch.zeros((min(slice_rows, outputs), width), dtype=torch.float32)
        for start in range(0, outputs, slice_rows):
            rows = _plain_rows(weights, slice(start, start + slice_rows), scheme)
            floats[: len(rows), :inputs] = rows
            addresses = [
                it.data_ptr() for it in (floats, bounds, codes[start], scales[start], offsets[start])
            ]
            groups = abi.Groups(_SCHEMES.index(scheme), group_size, *addresses)
            library.quantise_groups(groups, len(rows) * width // group_size, torch.get_num_threads())
    return Weights(
        codes[:, :inputs],
        bias=weights.bias,
        scales=scales,
        offsets=offsets if scheme == "int4" else None,
        bits=8 if scheme == "int8" else 4,
        group=group,
        levels=levels if scheme == "nf4" else None,
    )


def _plain_rows(weights: Weights, rows: slice, scheme: str) -> Tensor:
    if weights.scales is not None:
        return weights.take_outputs(rows).dense()
    if scheme == "int8":  # which bitsandbytes makes from float16
        return weights.values[rows].half()
    return weights.values[rows]
