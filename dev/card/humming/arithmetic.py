"""Humming's repacking and its product, on CPU tensors. The shapes are Humming's; the order within is ours."""

from collections.abc import Mapping

import numpy
import torch
from torch import Tensor
from torch.nn.functional import pad

from dev.card.humming.layer import Layer

_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def repack(layer: Layer, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    specs = layer.repacked_specs()
    groups = specs["weight_scale"][0][-2]

    def by_group(values: Tensor) -> Tensor:
        return _padded(values, layer.shape_n, groups).mT.contiguous()

    codes = _padded(from_words(given["weight"], layer.bits), *layer.stored_shape)
    tensors = {"weight": _to_words(codes, layer.bits).view(specs["weight"][0])}
    scales = given["weight_scale"]
    as_integers = torch.uint8 if scales.itemsize == 1 else torch.int16
    tensors["weight_scale"] = by_group(scales.view(as_integers)).view(scales.dtype)
    if layer.is_fp_zero_point:
        tensors["zero_point"] = by_group(given["zero_point"])
    elif layer.has_zero_point:
        zero_points = from_words(given["zero_point"].mT, layer.bits).mT
        tensors["zero_point"] = _to_words(by_group(zero_points), layer.zero_point_bits)
    if layer.has_bias:
        tensors["bias"] = pad(given["bias"], (0, layer.pad_shape_n))
    return tensors


def dequantise(layer: Layer, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """One expert's weights as the tensor cores get them, and a factor for each output, which comes later."""

    def by_weight(by_group: Tensor) -> Tensor:
        group = layer.weight_scale_group_size or layer.inputs
        return by_group.T.repeat_interleave(group, dim=1)[: layer.outputs, : layer.inputs]

    words = tensors["weight"].view(layer.stored_shape[0], -1)
    codes = from_words(words, layer.bits)[: layer.outputs, : layer.inputs]
    if layer.b_dtype == "float4e2m1":
        levels = _FP4[codes.long()]
    elif layer.b_dtype == "float8e4m3":
        levels = codes.view(torch.float8_e4m3fn).float()
    elif layer.is_fp_zero_point:
        levels = codes.float() - by_weight(tensors["zero_point"])
    elif layer.has_zero_point:
        levels = codes.float() - by_weight(from_words(tensors["zero_point"], layer.zero_point_bits))
    else:
        levels = codes.float() - 2 ** (layer.bits - 1)
    levels = levels.to(layer.dtype)
    scales = by_weight(tensors["weight_scale"].to(layer.dtype))
    if layer.weight_scale_group_size:
        return levels * scales, scales.new_ones(layer.outputs)
    return levels, scales[:, 0]


def multiply(layer: Layer, x: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
    """As in the kernel, the sum is rounded to 16 bits before a row's only scale and the bias are applied."""
    weights, factors = dequantise(layer, tensors)
    out = (x.float() @ weights.float().T).to(layer.dtype) * factors
    return out + tensors["bias"][: layer.outputs] if layer.has_bias else out


def _padded(values: Tensor, rows: int, columns: int) -> Tensor:
    return pad(values, (0, columns - values.shape[-1], 0, rows - values.shape[-2]))


def from_words(words: Tensor, bits: int) -> Tensor:
    """A row of int32 is one little-endian stream of codes."""
    octets = words.contiguous().flatten().view(torch.uint8)
    return _recut(octets, 8, bits).view(*words.shape[:-1], -1)


def _to_words(codes: Tensor, bits: int) -> Tensor:
    return _recut(codes.flatten(), bits, 8).view(torch.int32).view(*codes.shape[:-1], -1)


def _recut(numbers: Tensor, bits: int, new_bits: int) -> Tensor:
    """The same stream of bits, as numbers of another width."""
    if bits == new_bits:
        return numbers
    if (bits, new_bits) == (8, 4):  # Far quicker, and most tests' launches take this way.
        return torch.stack([numbers & 15, numbers >> 4], dim=1).flatten()
    stream = numpy.unpackbits(numbers.numpy()[:, None], axis=1, count=bits, bitorder="little")
    return torch.from_numpy(numpy.packbits(stream.reshape(-1, new_bits), axis=1, bitorder="little")).flatten()
