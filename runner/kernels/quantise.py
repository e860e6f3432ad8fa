"""Quantises plain weights at load, with torch. On a card, bitsandbytes makes the int8 and nf4 codes."""

from dataclasses import replace

import torch
from torch import Tensor

from runner.kernels.weights import Weights

GROUPS = {"int8": 0, "int4": 32, "nf4": 64}  # inputs that share a scale; 0 is the whole row
# The levels of bitsandbytes' NF4: quantiles of a normal distribution.
NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941),
    *(0.7229568362236023, 1.0),
)


def quantise(weights: Weights, quantization: str) -> Weights:
    """`weights` as int8, int4 or nf4. Those that are quantised already stay as they are."""
    if quantization == "none" or weights.scales is not None:
        return weights
    quantiser = {"int8": _int8, "int4": _int4, "nf4": _nf4}[quantization]
    return replace(quantiser(weights.values), bias=weights.bias)


def _int8(values: Tensor) -> Weights:
    """bitsandbytes' codes, which it makes from float16."""
    if values.is_cuda:
        from bitsandbytes.functional import int8_vectorwise_quant

        codes, peaks, _ = int8_vectorwise_quant(values.half().contiguous())
        return Weights(codes.view(torch.uint8) ^ 128, scales=peaks[:, None] / 127)
    values = values.half().float()
    peaks = values.abs().amax(dim=1, keepdim=True)
    codes = (values * (127 / peaks.clamp(min=1e-30))).round() + 128
    return Weights(codes.to(torch.uint8), scales=peaks / 127)


def _nf4(values: Tensor) -> Weights:
    size = GROUPS["nf4"]
    levels = torch.tensor(NF4, device=values.device)
    if values.is_cuda and not values.shape[1] % size:  # otherwise its groups would run from row to row
        from bitsandbytes.functional import quantize_4bit

        pairs, state = quantize_4bit(values.contiguous(), blocksize=size, quant_type="nf4")
        codes = torch.cat([pairs >> 4, pairs & 15], dim=1)
        peaks = state.absmax
    else:
        groups = _groups(values, size)
        peaks = groups.abs().amax(dim=-1, keepdim=True)
        codes = torch.bucketize(groups * (1 / peaks.clamp(min=1e-30)), midpoints(levels), out_int32=True)
    return Weights(
        _rows(codes, values), scales=peaks.view(len(values), -1), bits=4, group=size, levels=levels
    )


def midpoints(levels: Tensor) -> Tensor:
    """Where the nearest of some rising levels changes."""
    return (levels[:-1] + levels[1:]) / 2


def _int4(values: Tensor) -> Weights:
    """Zero stays exact, since a model's largest inputs meet its smallest weights.

    Of a few step sizes it keeps the one that fits best by least squares, counting large weights for more.
    """
    size = GROUPS["int4"]
    groups = _groups(values, size)
    low, high = groups.aminmax(dim=-1, keepdim=True)
    low = low.clamp(max=0)
    extent = (high.clamp(min=0) - low).clamp(min=1e-30)
    importance = (groups.abs() + groups.abs().mean(dim=-1, keepdim=True)) / extent
    zero_point = (-low / extent * 15).round()

    best_fit = torch.full_like(zero_point, -1)
    codes = scales = zero_point
    for steps in (14, 14.5, 15, 15.5, 16):
        levels = (groups * (steps / extent)).round().clamp(-zero_point, 15 - zero_point)
        products = (importance * levels * groups).sum(dim=-1, keepdim=True)
        squares = (importance * levels * levels).sum(dim=-1, keepdim=True)
        scale = products / (squares + 1e-30)
        fit = scale * products  # how much of the weighted sum of squares it explains
        codes = torch.where(fit > best_fit, levels + zero_point, codes)
        scales = torch.where(fit > best_fit, scale, scales)
        best_fit = best_fit.maximum(fit)
    offsets = (8 - zero_point) * scales
    return Weights(_rows(codes, values), scales=scales[..., 0], offsets=offsets[..., 0], bits=4, group=size)


def _groups(values: Tensor, size: int) -> Tensor:
    """[outputs, groups, size], with zeros after a short last group."""
    padded = torch.nn.functional.pad(values.float(), (0, -values.shape[1] % size))
    return padded.reshape(len(values), -1, size)


def _rows(codes: Tensor, like: Tensor) -> Tensor:
    return codes.reshape(len(like), -1)[:, : like.shape[1]].to(torch.uint8)
